"""One workflow's declarations, indexed by what they make. Two declarations of one name are refused here."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import compress, filterfalse
from types import FrameType
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError, show_place, suggest
from pwflow.frontends.workflowfile.commands.placeholders import MAY_BE_WILDCARDS, NODE_PLACEHOLDERS, RESERVED
from pwflow.frontends.workflowfile.declaring.declaration import (
    DEFAULTS,
    LONG_LIST,
    CallSite,
    Declaration,
    Entries,
    Later,
    Properties,
    ScriptCommand,
    Spans,
    read_entries,
    wildcards_in,
    with_own_values,
)
from pwflow.model.paths import check_output, folder_of, key_of, large_table
from pwflow.remote.patterns import Pattern, escape
from pwflow.remote.python.script import PythonScript

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.declaring.parts import Part

Fits = tuple[list[str], list[Any]]
"""The keys that fit a rule, and the match of each."""
Candidate = tuple[Pattern, "Rule"]
_ByEnds = dict[tuple[str, str], list[Candidate]]
_FEW_ENDS = 4  # up to here, trying each pattern on a whole batch is quicker than sorting the batch by its ends

_ONLY_AS_JOB = "echo 'this task has only worker_pool_specs, which need a vertex section in the hosts file' >&2; exit 1"


class Registry:
    """Takes the calls of the public API. `files` and `directories` are by key, and `named` is by full name."""

    def __init__(self) -> None:
        self.root = os.getcwd()
        self.files: dict[str, Declaration] = large_table()
        self.directories: dict[str, Declaration] = {}
        self.named: dict[str, Declaration] = {}
        self.rules = RuleIndex()
        self.first: Declaration | None = None
        self._around_first: dict[int, CallSite] = {}
        """The calls that were under way at the first declaration, by the id of their code."""
        self.scope = ""
        self.has_later = False
        self.part: Part | None = None
        """The included workflow that is declaring now, if any."""
        self.parts: dict[str, list[Declaration]] = {}
        """The default targets of the included workflows, by their scopes."""
        self.part_of: dict[Declaration, Part] = {}
        self.logs: dict[str, str] = {}
        """For the `log` of each `file`, that file."""
        self.rule_logs: list[tuple[Pattern, Pattern]] = []
        """The same for rules."""
        self.hooks: list[tuple[str, Callable[..., object]]] = []
        self.uses_gpus = self.uses_vertex = self.has_partial_temps = False
        self.sources: list[str] = []
        """The Workflowfile and what it includes."""
        self.tables: dict[str, bool] = {}
        """The keys of the files that `table` has read, and whether that was before planning."""
        self.parameters: dict[str, dict[str, object]] = {}
        """What `param` has returned, by scope: the workflow's own values, then those that each part was given."""
        self._sites: dict[tuple[int, int], CallSite] = {}
        self._last_site: CallSite | None = None
        self._sites_of_names: dict[str, CallSite] = {}
        self._long_lists: dict[Entries, Entries] = {}

    def copy(self) -> Registry:
        """A copy for one run, so that what `later` functions declare does not reach the next run."""
        other = Registry()
        for name, value in vars(self).items():
            setattr(other, name, value.copy() if isinstance(value, dict | list | RuleIndex) else value)
        return other

    @property
    def default(self) -> Declaration | None:
        """A workflow that only includes others builds what those would."""
        default = self.named.get("default") or self.first
        if default is None and (targets := [target for listed in self.parts.values() for target in listed]):
            default = self.named["default"] = self._read("task", targets[0].site, "default", targets, None, {})
        return default

    @property
    def has_directories(self) -> bool:
        return bool(self.directories or self.rules.directories)

    def rule_names(self) -> dict[str, None]:
        """The names of rules and files, and the patterns of rules."""
        rules = [rule.declaration for rule in self.rules.all]
        names = [declaration.name for declaration in (*rules, *self.files.values())]
        return dict.fromkeys([*filter(None, names), *[text for rule in rules for text in rule.output if "{" in text]])

    def full_name(self, word: str, scope: str) -> str | None:
        """The name of the task that `word` means, in the innermost namespace that has it. None if it is no task."""
        bare = word.partition("[")[0] if word[-1] == "]" else word
        while scope + bare not in self.named:
            if not scope:
                return None
            scope = "".join(scope[:-1].rpartition(":")[:2])
        return scope + word

    def read_call(self, name: str) -> tuple[Declaration, dict[str, str] | None]:
        """The declaration behind a full name such as `name[1,2]`, and the arguments that the name gives it."""
        bare, _, listed = name[:-1].partition("[") if name[-1] == "]" else (name, "", "")
        declaration = self.named[bare]
        names = declaration.properties.args
        values = [value.strip() for value in listed.split(",")] if listed else []
        if len(values) != len(names):
            usage = f"{bare}[{','.join(names)}]" if names else f"{bare}, with no arguments"
            raise PwflowError(f"'{name}' does not fit this task, which is called as {usage}", declaration.site.place)
        return declaration, dict(zip(names, values, strict=True)) or None

    def site(self) -> CallSite:
        """The user's call of the public function that has called this method's caller."""
        frame = sys._getframe(3)
        site = self._last_site
        if site is None or site.offset != frame.f_lasti or site.code is not frame.f_code:
            key = id(frame.f_code), frame.f_lasti
            site = self._last_site = self._sites.get(key) or self._sites.setdefault(key, CallSite(frame.f_code, key[1]))
        return site

    def file(self, output: Any, input: Any, run: Any, given: dict[str, Any]) -> Declaration:
        site = self.site()
        if type(output) is type(run) is str and not given and output and "\0" not in output and output[0] != "~":
            # One path from at most one other needs no `_read`. A workflow may declare a million of these.
            is_path = type(input) is str and input and input[0] != "~" and "\0" not in input
            if (is_path or (type(input) is tuple and not input)) and not self.part:
                input = (input,) if input else ()
                declaration = Declaration("file", site, self.scope, (output,), None, input, None, run, DEFAULTS)
                if key_of(output, self.root) is output and self.first and output not in self.named:
                    if self.files.setdefault(output, declaration) is declaration:
                        return declaration
                if "://" not in output:
                    return self._add_file(declaration)
        return self._add_file(self._read("file", site, output, input, run, given))

    def _add_file(self, declaration: Declaration) -> Declaration:
        for path in declaration.output:
            key = key_of(path, self.root)
            other = self.files.setdefault(key, declaration)
            if other is not declaration:
                if _same(other, declaration):
                    return other
                raise claimed_twice(path, declaration, other)
            if key in self.named:
                raise claimed_twice(path, declaration, self.named[key])
            if path[-1] == "/":
                self.directories[key] = declaration
        if (log := declaration.properties.log) and log != os.devnull:
            self.logs[key_of(log, self.root)] = key_of(declaration.output[0], self.root)
        self._note_if_first(declaration)
        return declaration

    def _note_if_first(self, declaration: Declaration) -> None:
        """Keep `first` at the declaration that is written first, which is the default target.

        In `task("all", [file(a), file(b)])` that is the task, although Python evaluates the files before it.
        """
        site = declaration.site
        if self.first is None:
            self.first = declaration
            frame: FrameType | None = sys._getframe()
            while frame:
                self._around_first[id(frame.f_code)] = CallSite(frame.f_code, frame.f_lasti)
                frame = frame.f_back
        elif (inner := self._around_first.get(id(site.code))) and site.offset > inner.offset:
            if site.start > inner.start:
                del self._around_first[id(site.code)]
            elif declaration.input:
                self.first = declaration

    def rule(self, output: Any, input: Any, run: Any, given: dict[str, Any]) -> Declaration:
        declaration = self._read("rule", self.site(), output, input, run, given)
        try:
            rule = Rule(declaration, self.root)
            _check_wildcards(declaration, rule.names)
        except ValueError as error:
            raise PwflowError(str(error), declaration.site.place) from None
        self.rules.add(rule)
        with suppress(ValueError):  # a mistake in the log is reported for the task that has it
            if (log := declaration.properties.log) and set((pattern := Pattern(log)).names) == set(rule.names):
                self.rule_logs.append((_for_keys(pattern, self.root), rule.keys[0]))
        return declaration

    def outputs_with_log(self, key: str) -> list[str]:
        """The outputs whose tasks would have this file as their `log`."""
        if key in self.logs:
            return [self.logs[key]]
        return [output.fill(values) for log, output in self.rule_logs if (values := log.match(key)) is not None]

    def task(self, name: Any, input: Any, run: Any, given: dict[str, Any]) -> Declaration:
        site = self.site()
        if not isinstance(name, str) or not name or name.endswith("]"):
            raise PwflowError(f"{name!r} cannot be a task's name; arguments are declared with args=[...]", site.place)
        name = self.scope + name
        declaration = self._read("task", site, name, input, run, given)
        if name in self.files:
            raise claimed_twice(name, declaration, self.files[name])
        earlier = self.named.get(name)
        if earlier:
            declaration = _merge(earlier, declaration)
        if earlier and self.first is earlier:
            self.first = declaration
        self._note_if_first(declaration)
        self.named[name] = declaration
        return declaration

    def later(self, after: Any, function: Any) -> Later:
        site = self.site()
        if not callable(function):
            raise PwflowError(f"later needs a function that returns the paths, not {function!r}", site.place)
        self.has_later = True
        return Later(site, after, with_own_values(function))

    def _read(self, kind: str, site: CallSite, output: Any, input: Any, run: Any, given: dict[str, Any]) -> Declaration:
        """Check the arguments of a call and make its declaration."""
        try:
            if given and any(map(callable, given.values())):
                given = {name: with_own_values(value) for name, value in given.items()}
            if isinstance(run, Declaration):
                run = run.run
            if isinstance(run, ScriptCommand | PythonScript):
                given = {**given, "needs": [given.get("needs") or (), escape(run.path) if kind == "rule" else run.path]}
            elif callable(run):
                run = with_own_values(run)
            properties = Properties(given, kind) if given else DEFAULTS
            patterns = kind == "rule" or bool(properties.args)
            outputs, output_spans = ((output,), None) if kind == "task" else read_entries(output)
            if not outputs or any(type(path) is not str or "\0" in path for path in outputs):
                raise ValueError(f"{output!r} is not a path or a list of paths")
            if kind != "task":
                for path in outputs:
                    if "://" in path:
                        check_output(path, bool(properties.temp))
            if len(outputs) > 1 and len({key_of(path, self.root) for path in outputs}) < len(outputs):
                raise ValueError("one output is listed twice")
            inputs, input_spans = read_entries(() if input is None else input, patterns)
            if len(inputs) > LONG_LIST:
                inputs = self._long_lists.setdefault(inputs, inputs)
            if given:
                properties.needs = read_entries(properties.needs, patterns)[0]
                properties.after = read_entries(properties.after, patterns)[0]
                self.uses_gpus |= bool(properties.gpus or (properties.first and properties.first.get("gpus")))
                if properties.vertex is not None:
                    self.uses_vertex = True
                    run = _ONLY_AS_JOB if run is None and "worker_pool_specs" in properties.vertex else run
                if isinstance(names := vars(properties).get("temp"), tuple):
                    properties.temp, properties.temp_at = _temps_among(outputs, output_spans, names)
                    self.has_partial_temps |= bool(properties.temp_at)
            if not (run is None or isinstance(run, str) or callable(run)):
                raise ValueError(f"run must be a command or a function, not {run!r}")
            declaration = Declaration(
                kind, site, self.scope, outputs, output_spans, inputs, input_spans, run, properties
            )
            if properties.args:
                _check_wildcards(declaration, properties.args)
            if properties.name:
                first = self._sites_of_names.setdefault(declaration.name, site)
                if first is not site and first.place != site.place:
                    raise ValueError(f"the name '{declaration.name}' is taken already, at {show_place(first.place)}")
            if self.part:
                self.part.add(declaration)
            return declaration
        except ValueError as error:
            raise PwflowError(str(error), site.place) from None


class Rule:
    """A rule's declaration with its patterns. `outputs` are as written, and `keys` are those in normal spelling."""

    def __init__(self, declaration: Declaration, root: str) -> None:
        self.declaration = declaration
        self.number = 0  # its place among the workflow's rules
        self.outputs = [Pattern(text) for text in declaration.output]
        self.names = self.outputs[0].names
        if any(set(output.names) != set(self.names) for output in self.outputs):
            raise ValueError("all outputs of a rule must have the same wildcards")
        self.keys = [_for_keys(output, root) for output in self.outputs]
        properties = declaration.properties
        self.computes_inputs = not all(type(entry) in (str, Pattern) for entry in declaration.input)
        self.is_plain = (
            len(self.outputs) == 1
            and self.keys[0] is self.outputs[0]
            and not (properties.needs or properties.after)
            and not self.computes_inputs
            and len(declaration.input) <= LONG_LIST
        )
        """True if the rule makes one file, spelled as its key, from a few paths that no function computes."""

    def may_write_in(self, folder: str) -> bool:
        """False only if no output can lie in this folder, which is given as a key and a slash."""
        for output, pattern in zip(self.outputs, self.keys, strict=True):
            if folder.startswith(folder_of(pattern.prefix)):
                if any(map(pattern.may_hold_slash, pattern.names)):
                    return True
                depth = "".join(pattern.literals).count("/")
                is_directory = output.text.endswith("/")
                if folder.count("/") == depth or (is_directory and folder.count("/") > depth):
                    if folder.startswith("/") == pattern.prefix.startswith("/"):
                        return True
        return False

    def fill_outputs(self, wildcards: dict[str, str]) -> tuple[str, ...]:
        return tuple([pattern.fill(wildcards) for pattern in self.outputs])

    def fill_inputs(self, wildcards: dict[str, str]) -> tuple[str, ...]:
        """The inputs of one task, for a rule with no input function."""
        entries = self.declaration.input
        if len(entries) == 1:
            return entries if type(entries[0]) is str else (entries[0].fill(wildcards),)
        return tuple([entry if type(entry) is str else entry.fill(wildcards) for entry in entries])

    def fill_all_inputs(self, matches: list[Any]) -> Iterable[tuple[str, ...]]:
        """The result of `fill_inputs` for each of many tasks."""
        entries = self.declaration.input
        columns = [[entry] * len(matches) if type(entry) is str else map(entry.fill, matches) for entry in entries]
        return zip(*columns, strict=True) if columns else [()] * len(matches)


def _for_keys(pattern: Pattern, root: str) -> Pattern:
    """Bring a pattern to the normal spelling of keys."""
    slots = [f"\0{index}\0" for index in range(len(pattern.slots))]
    path = "".join(literal + slot for literal, slot in zip(pattern.literals, [*slots, ""], strict=True))
    text = key_of(path, root).replace("{", "{{").replace("}", "}}")
    for slot, name in zip(slots, pattern.slots, strict=True):
        text = text.replace(slot, pattern.spell(name))
    return pattern if text == pattern.text else Pattern(text)


class RuleIndex:
    """Rules by the text before and after their wildcards, so that a path is tried only against likely patterns."""

    def __init__(self) -> None:
        self.all: list[Rule] = []
        self.directories: list[Candidate] = []
        self._tables: dict[str | None, dict[tuple[int, int], _ByEnds]] = {}
        """By the patterns' extension, if they have one, and then by the lengths of their two ends."""

    def copy(self) -> RuleIndex:
        other = RuleIndex()
        for rule in self.all:
            other.add(rule)
        return other

    def add(self, rule: Rule) -> None:
        rule.number = len(self.all)
        self.all.append(rule)
        for output, pattern in zip(rule.outputs, rule.keys, strict=True):
            prefix, suffix = pattern.prefix, pattern.suffix
            _, dot, extension = suffix.rpartition(".")
            table = self._tables.setdefault(extension if dot else None, {}).setdefault((len(prefix), len(suffix)), {})
            table.setdefault((prefix, suffix), []).append((pattern, rule))
            if output.text.endswith("/"):
                self.directories.append((pattern, rule))

    def matches(self, key: str) -> list[tuple[Pattern, Rule, dict[str, str]]]:
        """The rules that fit, the most specific first."""
        found = []
        for extension in (key.rpartition(".")[2], None):
            for (before, after), table in self._tables[extension].items() if extension in self._tables else ():
                for pattern, rule in table.get((key[:before], key[len(key) - after :]), ()):
                    if (wildcards := pattern.match(key)) is not None:
                        found.append((pattern, rule, wildcards))
        if len(found) > 1:
            found.sort(key=lambda match: (-match[0].literal_count, match[1].number))
        return found

    def match_all(self, keys: list[str]) -> tuple[dict[Rule, Fits], list[str]] | None:
        """Match many keys at once. Returns the keys that each rule fits, and those that no rule fits.

        Returns None if a key fits two rules, or one rule in two ways.
        """
        fits: dict[Rule, Fits] = {}
        taken: set[str] = set()
        for candidates, group in self._by_candidates(keys):
            for pattern, rule in candidates:
                found = pattern.match_all(group)
                if fitting := list(compress(group, found)):
                    if not taken.isdisjoint(fitting) or pattern.is_in_doubt(fitting):
                        return None
                    taken.update(fitting)
                    its_keys, its_matches = fits.setdefault(rule, ([], []))
                    its_keys += fitting
                    its_matches += filter(None, found)
        return fits, list(filterfalse(taken.__contains__, keys)) if taken else keys

    def _by_candidates(self, keys: list[str]) -> Iterator[tuple[list[Candidate], list[str]]]:
        """Yield patterns, each time with the keys that may fit them."""
        groups: dict[str | None, list[str]] = {None: keys}
        for key in keys if self._tables.keys() - {None} else ():
            groups.setdefault(key.rpartition(".")[2], []).append(key)
        for extension, group in groups.items():
            text = "\0" + "\0".join(group) + "\0"
            for (before, after), table in self._tables.get(extension, {}).items():
                if len(table) <= _FEW_ENDS:
                    for (prefix, suffix), candidates in table.items():
                        if "\0" + prefix in text and suffix + "\0" in text:
                            yield candidates, group
                    continue
                by_ends: dict[tuple[str, str], list[str]] = {}
                for key in group:
                    by_ends.setdefault((key[:before], key[len(key) - after :]), []).append(key)
                yield from ((table[ends], some) for ends, some in by_ends.items() if ends in table)

    def has_closer_fit(self, key: str, declaration: Declaration) -> bool:
        """Whether another rule is more specific for the path than this declaration."""
        matches = self.matches(key)
        return len(matches) > 1 and matches[0][1].declaration is not declaration


def _check_wildcards(declaration: Declaration, names: tuple[str, ...]) -> None:
    for name in names:
        if name in RESERVED - MAY_BE_WILDCARDS or (declaration.properties.nodes and name in NODE_PLACEHOLDERS):
            raise ValueError(
                f"a wildcard or argument cannot be called '{name}', since {{{name}}} has a meaning already"
            )
    properties = declaration.properties
    for name in sorted(wildcards_in(declaration.input + properties.needs + properties.after).difference(names)):
        where = "among the task's args" if properties.args else "in the output"
        raise ValueError(f"an input has the wildcard {{{name}}}, which is not {where}{suggest(name, names)}")


def _temps_among(outputs: Entries, spans: Spans | None, names: Any) -> tuple[bool, tuple[int, ...]]:
    """`temp` and `temp_at`, for a `temp` that lists outputs by their names or their paths."""
    positions = {path: [index] for index, path in enumerate(outputs)}
    positions |= {name: span if len(span) == 1 else list(range(*span)) for name, span in (spans or {}).items()}
    found: set[int] = set()
    for name in names:
        if name not in positions:
            known = list(spans or outputs)
            raise ValueError(
                f"temp: there is no output '{name}'{suggest(name, known) or '; there are ' + ', '.join(known)}"
            )
        found.update(positions[name])
    return (True, ()) if len(found) == len(outputs) else (False, tuple(sorted(found)))


def _same(one: Declaration, other: Declaration) -> bool:
    """True if one line has declared the same twice, as a `later` function does that is called for two tasks."""
    return (
        one.site is other.site
        and one.run is not None
        and (one.output, one.input, one.run) == (other.output, other.input, other.run)
        and vars(one.properties.declared or one.properties) == vars(other.properties)
    )


def _merge(earlier: Declaration, added: Declaration) -> Declaration:
    """Join two declarations of one named task."""
    if earlier.run is not None and added.run is not None:
        message = f"the task '{added}' already has an action, from {show_place(earlier.site.place)}"
        raise PwflowError(message, added.site.place)
    properties = Properties({}, "task")
    vars(properties).update(vars(earlier.properties) | vars(added.properties))
    properties.needs = earlier.properties.needs + added.properties.needs
    properties.after = earlier.properties.after + added.properties.after
    moved = {name: [len(earlier.input) + at for at in span] for name, span in (added.input_spans or {}).items()}
    return Declaration(
        "task",
        earlier.site if added.run is None else added.site,
        added.scope,
        added.output,
        None,
        earlier.input + added.input,
        (earlier.input_spans or {}) | moved or None,
        earlier.run if added.run is None else added.run,
        properties,
    )


def claimed_twice(name: str, second: Declaration, first: Declaration) -> PwflowError:
    message = f"two tasks claim '{name}': this one, and the one at {show_place(first.site.place)}"
    return PwflowError(message, second.site.place)
