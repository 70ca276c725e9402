"""The files and variables that a task depends on without declaring them: how they are recorded, and compared.

A record refers to a shared value, `{"files": [...], "globs": {...}, "variables": {...}}`, since most tasks of a rule
have the same. It has the key "made" first if another task makes one of the files. `writes.py` tells the
files that tasks write from those that the user edits.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import copy
from fnmatch import fnmatchcase
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST, Declaration, fill
from pwflow.frontends.workflowfile.discovery.actions import text_of
from pwflow.frontends.workflowfile.discovery.scanner import INPUT, OUTPUT, Named, Scanner
from pwflow.frontends.workflowfile.freshness.recipes import Recipes, Templates, fill_text, filled_env, filled_setup
from pwflow.frontends.workflowfile.freshness.stat_cache import ABSENT, TO_BE_MADE, StatCache
from pwflow.frontends.workflowfile.freshness.writes import Writes
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of, parents_of
from pwflow.remote.files.stamps import digest
from pwflow.remote.finding import glob
from pwflow.remote.view import Paths
from pwflow.state.records import Input, Records, Success

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.python.source import Sources

# What a task's own text names: its command, `setup`, `params` and `env`, and the scripts among its inputs.


NOTHING = Named(frozenset(), frozenset(), frozenset())
_WILDCARD = re.compile(r"pwflow_(\d+)_wild(?:\.x(?![a-z]))?")
_MOST_VALUES = 10_000
_MOST_CACHED = 10_000


class Mentions:
    def __init__(self, plan: Plan, records: Records, recipes: Recipes, templates: Templates) -> None:
        self._records = records
        self._plan = plan
        self._recipes = recipes
        self._templates = templates
        self.scanner = Scanner(plan.root, self.output_at)
        self._by_text: dict[object, Named] = {}
        self._by_rule: dict[Declaration, Named] = {}
        self._patterns: dict[Declaration, tuple[Named, list[str], list[str]] | None] = {}
        self._long_lists: dict[int, tuple[object, Named]] = {}
        self._left_out: tuple[Task | None, set[str]] = None, set()
        """For the task that was asked about last, the paths that it does not track."""
        self.writes = Writes(plan, records, lambda task: self.of(task).written)
        self.links: dict[str, set[str]] = {}
        """For an output, the other paths by which tasks name it."""
        self.changes_status = False
        """Whether a task of this run sets modes or makes hard links, either of which moves a file's ctime."""
        self.comes_before: dict[str, set[str]] = {}
        """For a task, the tasks that name its output although it depends on them. They cannot be reading it."""

    def of(self, task: Task) -> Named:
        named = self._by_rule.get(task.declaration) or self._in_text(task)
        if len(task.reads) > LONG_LIST:
            if id(task.reads) not in self._long_lists:
                self._long_lists[id(task.reads)] = task.reads, self._join([*map(self.scanner.script, task.reads)])
            named = named._replace(files=frozenset(key for key in named.files if INPUT not in key))
            return self._join([named, self._long_lists[id(task.reads)][1]])
        runs = named.runs
        if beside := [key for key in named.files if INPUT in key]:  # such as {input}.bai
            filled = {key.replace(INPUT, path) for key in beside for path in task.reads[: len(task.input)]}
            named = named._replace(files=named.files.difference(beside).union(filter(self._is_there, filled)))
        for key in task.reads:
            if any(script := self.scanner.script(key, runs)):
                named = self._join([named, script])
        return named

    def modules_of(self, action: Callable[..., object]) -> list[str]:
        return [key_of(path, self._plan.root) for path in self._recipes.fingerprinter.files(action)]

    def _is_there(self, key: str) -> bool:
        return os.path.lexists(key) or self.is_made(key)

    def of_commands(self, task: Task, commands: list[str | list[str]]) -> Named:
        """For the commands that a Python action has run."""
        env = filled_env(task)
        return self._join([self.of(task), *(self.scanner.command(command, env) for command in commands)])

    def forget(self, key: str) -> None:
        """Call when a file has been made or edited. If it is a script, it may name other files now."""
        if self.scanner.forget(key):
            self._by_text.clear()
            self._by_rule.clear()
            self._patterns.clear()
            self._long_lists.clear()

    def _in_text(self, task: Task) -> Named:
        """One scan serves all tasks of a rule, but for those whose wildcards spell the name of a file."""
        declaration, wildcards = task.declaration, task.wildcards
        if isinstance(declaration.run, str) and "dirname" in declaration.run:  # its paths' folders matter
            return self._scan(task) or NOTHING
        if not wildcards:  # many `file` declarations have one command, and no properties
            key = declaration.run if isinstance(declaration.run, str) else id(declaration.run), declaration.properties
            if key not in self._by_text:
                self._by_text[key] = self._scan(task) or NOTHING
            return self._by_text[key]
        if callable(declaration.properties.params):
            return self._scan(task) or NOTHING
        if declaration not in self._patterns:
            self._patterns[declaration] = self._scan_pattern(task)
        pattern = self._patterns[declaration]
        if pattern is None:
            return self._scan(task) or NOTHING
        fixed, files, written = pattern
        if not (files or written):
            self._by_rule[declaration] = fixed
            return fixed
        if any(map(self._is_there, self._filled(files, wildcards))):
            return self._scan(task) or NOTHING
        written, appended = self._filled(written, wildcards), self._filled([*fixed.appended], wildcards)
        return self._join([fixed._replace(written=fixed.written.union(written), appended=frozenset(appended))])

    def _filled(self, patterns: list[str], wildcards: dict[str, str]) -> list[str]:
        values = list(wildcards.values())
        return [key_of(_WILDCARD.sub(lambda found: values[int(found[1])], text), self._plan.root) for text in patterns]

    def _scan_pattern(self, task: Task) -> tuple[Named, list[str], list[str]] | None:
        """What the rule names whatever its wildcards are, then the read and the written paths that hold one.

        Each wildcard is tried as a plain word and as a file's name. None if such text cannot stand in its place.
        """
        scans = []
        for ending in ("", ".x"):
            probe = copy(task)
            probe.wildcards = {name: f"pwflow_{index}_wild{ending}" for index, name in enumerate(task.wildcards or ())}
            try:
                scans.append(self._scan(probe))
            except PwflowError:
                return None
        if None in scans:
            return None
        named, varies = self._join([scan for scan in scans if scan]), _WILDCARD.search
        if any(map(varies, named.globs | named.variables)):
            return None
        files, written = set(filter(varies, named.files)), set(filter(varies, named.written))
        fixed = named._replace(files=named.files - files, written=named.written - written)
        return self._join([fixed]), list(files), list(written)

    def _scan(self, task: Task) -> Named | None:
        """None if the command cannot be filled in, which validation reports."""
        run, properties = task.declaration.run, task.declaration.properties
        env, setup = filled_env(task), filled_setup(task)
        params = self._recipes.params(task) if properties.params else {}
        commands = [setup] if setup else []
        try:
            if isinstance(run, str):
                commands.append(self._command(task, first=False))
                params = params if "params" in self._templates.of(task).uses else {}
            if properties.first and "run" in properties.first:
                commands.append(self._command(task, first=True))
        except ValueError:
            return None
        texts = (*env.values(), *_strings(params))
        code = text_of(run, self._sources) if callable(run) else ""
        key = "\n".join(commands), texts, tuple(env), code
        named = self._by_text.get(key)
        if named is None:
            if len(self._by_text) > _MOST_CACHED:
                self._by_text.clear()
            found = [self.scanner.command(key[0], env)] if commands else []
            if code:
                found.append(self.scanner.command(["python", "-c", code], env))
            named = self._by_text[key] = self._join(found + [*map(self.scanner.value, texts)])
        return named

    @cached_property
    def _sources(self) -> Sources:
        from pwflow.frontends.workflowfile.python.source import Sources

        return Sources()

    def _command(self, task: Task, first: bool) -> str:
        template = self._templates.of(task, first)
        if not template.uses:
            return template.text
        values: dict[str, object] = dict.fromkeys(template.uses, "1")
        values.update(task.wildcards or (), input=_AnyPart(INPUT), output=_AnyPart(OUTPUT), mpirun="mpirun")
        if "dirname" in template.text:
            values["output"] = _AnyPart(os.path.join(os.path.dirname(task.name), OUTPUT))
        if "params" in template.uses:
            values["params"] = self._recipes.params(task)
        return template.script(values)

    def _join(self, parts: list[Named]) -> Named:
        parts = [part for part in parts if any(part)]
        if not parts:
            return NOTHING
        files, written, variables, globs, changes_status, runs, appended, is_opaque, appends_unseen = zip(
            *parts, strict=True
        )
        joint = Named(
            frozenset(key for keys in files for key in keys if key != INPUT and OUTPUT not in key),
            frozenset(key for keys in written for key in keys if key == INPUT or not (INPUT in key or OUTPUT in key)),
            frozenset().union(*variables),
            frozenset(key for keys in globs for key in keys if INPUT not in key and OUTPUT not in key),
            any(changes_status),
            frozenset().union(*runs),
            frozenset(key for keys in appended for key in keys if INPUT not in key and OUTPUT not in key),
            any(is_opaque),
            any(appends_unseen),
        )
        self.writes.expected |= joint.written
        self.writes.logs |= joint.appended
        self.changes_status |= joint.changes_status
        return joint if any(joint) else NOTHING

    def is_untracked(self, task: Task, name: str) -> bool:
        """`name` is a key, or a variable with its `$`. A file in `after`, and the task's checkpoint, never count."""
        properties = task.declaration.properties
        if name.startswith("$"):
            return any(
                fnmatchcase(name, "$" + entry[1:].strip("{}")) for entry in properties.untracked if entry[:1] == "$"
            )
        if not (properties.untracked or properties.after or properties.checkpoint):
            return False
        if self._left_out[0] is not task:
            after = fill(properties.after, None, task.wildcards)[0] if task.wildcards else properties.after
            own = [fill_text(text, task.wildcards) for text in (*properties.untracked, properties.checkpoint) if text]
            paths = [os.path.expanduser(path) for path in (*own, *after) if isinstance(path, str)]
            self._left_out = task, {key_of(path, self._plan.root) for path in paths}
        if not self._left_out[1].isdisjoint([name, ".", *parents_of(name)]):
            return True
        return any(fnmatchcase(name, key_of(entry, self._plan.root)) for entry in properties.untracked if entry)

    def output_at(self, key: str) -> str | None:
        """The output that a path is, or leads to through links."""
        if self.is_made(key):
            return key
        if output := next(filter(self.is_made, self._plan.locations.chain(key)), None):
            self.links.setdefault(output, set()).add(key)
        return output

    def is_made(self, key: str) -> bool:
        """Whether a task that is declared, planned or on record makes this file, or the directory that it lies in."""
        registry, producers = self._plan.registry, self._plan.producers
        paths = [key, *parents_of(key)] if registry.has_directories else [key]
        return any(
            path in registry.files
            or producers.get(path)
            or (self._records.knows(path) and registry.rules.matches(path))
            for path in paths
        )


class _AnyPart(Paths):
    """One path that also answers for each part of a list of paths, by name or by position."""

    class _AllNames:
        def __contains__(self, name: str) -> bool:
            return True

    def __init__(self, path: str) -> None:
        super().__init__([path])
        self._spans = self._AllNames()  # type: ignore[assignment]

    def __getitem__(self, index: object) -> _AnyPart:  # type: ignore[override]
        return self


def _strings(params: Mapping[str, object]) -> Iterator[str]:
    pending = list(params.values())
    for _ in range(_MOST_VALUES):
        if not pending:
            return
        value = pending.pop()
        if isinstance(value, str | os.PathLike):
            yield str(os.fspath(value))
        elif isinstance(value, Mapping):
            pending += value.values()
        elif isinstance(value, list | tuple):
            pending += value


class Recorded(NamedTuple):
    files: list[Input]
    globs: dict[str, str]
    variables: dict[str, str]
    links: dict[str, str]
    """The paths by which it named other tasks' outputs through links, each with the output."""


class Differences(NamedTuple):
    changed: list[str]
    to_be_made: list[str]
    variables: list[str]


_NOTHING = Recorded([], {}, {}, {})


class Undeclared:
    def __init__(
        self, plan: Plan, records: Records, stat_cache: StatCache, mentions: Mentions, portable: Callable[[str], str]
    ) -> None:
        self._plan = plan
        self._records = records
        self._stat_cache = stat_cache
        self.mentions = mentions
        self._portable = portable
        self._recorded: dict[str, Recorded] = {"": _NOTHING}
        self._tokens: dict[str, tuple[int, str]] = {}
        """By reference, each with the generation of the stock for which it holds."""

    def recorded(self, reference: str | None) -> Recorded:
        if (reference := reference or "") not in self._recorded:
            value = self._records.shared(reference) or {}
            self._recorded[reference] = Recorded(
                value.get("files", []), value.get("globs", {}), value.get("variables", {}), value.get("links", {})
            )
        return self._recorded[reference]

    def token(self, reference: str) -> str:
        """Text that changes whenever anything that the reference lists may have."""
        generation, token = self._tokens.get(reference, (-1, ""))
        if generation != self._stat_cache.generation:
            files, globs, variables, links = self.recorded(reference)
            parts = [self._stat_cache.token_if_any(entry[0]) for entry in files]
            parts += [self._plan.locations.chain(link)[-1] for link in links]
            token = digest(str([reference, parts, [*map(self._matches, globs)], [*map(self._value, variables)]]))
            self._tokens[reference] = self._stat_cache.generation, token
        return token

    def _value(self, variable: str) -> str:
        value = os.environ.get(variable)
        return "" if value is None else digest(self._portable(value))

    def _sources_matching(self, pattern: str) -> list[str]:
        """The outputs of tasks come and go during a build, so they are no reason to run."""
        try:
            paths = glob(pattern)
        except (OSError, ValueError):
            return []
        producers, knows = self._plan.producers, self._records.knows
        return [path for path in paths if not (producers.get(path) or knows(path) or self.is_written(path))]

    def _matches(self, pattern: str) -> str:
        return digest(str(self._sources_matching(pattern)))

    def is_written(self, key: str) -> bool:
        """Whether tasks write this file without declaring it, and nobody has edited it since."""
        return self.mentions.writes.explains(key)

    def _counts(self, task: Task, key: str) -> bool:
        producer = self._plan.producers.get(key)
        if producer is task or self.mentions.is_untracked(task, key):
            return False
        return not (producer and task.name in self.mentions.comes_before.get(producer.name, ()))

    def files(self, task: Task, named: Named, opened: Iterable[str] = ()) -> list[str]:
        """The undeclared files that a flattened task reads, or would read if they were there."""
        keys = {*named.files, *(self.mentions.output_at(key) or key for key in opened)}
        for pattern in named.globs:
            keys.update(self._sources_matching(pattern))
        if keys:
            keys.difference_update(task.reads, task.makes, named.appended)
            keys.difference_update([key for key in named.written if self.mentions.is_made(key)])
            if callable(run := task.declaration.run):  # its fingerprint covers these, and passes over comments
                keys.difference_update(self.mentions.modules_of(run))
            if len(task.reads) <= LONG_LIST:  # a declared directory covers the files in it
                inside = tuple(key + "/" for key in (*task.reads, *task.makes))
                keys = {key for key in keys if not key.startswith(inside)}
        return [key for key in sorted(keys) if self._counts(task, key)]

    def store(self, task: Task, files: list[str], globs: Iterable[str], variables: Iterable[str]) -> str:
        """Returns the reference for the task's record, which is empty if there is nothing to store."""
        writes = self.mentions.writes
        files = [key for key in files if not (writes.is_log(key) or (key in writes.expected and self._is_absent(key)))]
        inside = tuple(key + "/" for key in (*task.reads[:LONG_LIST], *task.makes))
        globs = [pattern for pattern in globs if not pattern.startswith(inside)]
        value: dict[str, Any] = {"made": True} if any(map(self.mentions.is_made, files)) else {}
        if files:
            value["files"] = [[key, *self._stat_cache.state_if_any(key)] for key in files]
            if links := {link: key for key in files for link in sorted(self.mentions.links.get(key, ()))}:
                value["links"] = links
        if patterns := [pattern for pattern in sorted(globs) if not self.mentions.is_untracked(task, pattern)]:
            value["globs"] = {pattern: self._matches(pattern) for pattern in patterns}
        if names := [name for name in sorted(variables) if self.counts_variable(task, name)]:
            value["variables"] = {name: self._value(name) for name in names}
        return self._records.share(value) if value else ""

    def _is_absent(self, key: str) -> bool:
        return not self._stat_cache.token_if_any(key)

    def counts_variable(self, task: Task, name: str) -> bool:
        return name not in (task.declaration.properties.env or ()) and not self.mentions.is_untracked(task, "$" + name)

    def store_again(self, task: Task, record: Success | None) -> str:
        """For a task that is taken as up to date. What its action was seen to read stays on record."""
        named = self.mentions.of(task)
        before = self.recorded(record.undeclared) if record and callable(task.declaration.run) else _NOTHING
        files = self.files(task, named, [entry[0] for entry in before.files])
        return self.store(task, files, {*named.globs, *before.globs}, {*named.variables, *before.variables})

    def basis(self, task: Task) -> str:
        """A digest of the undeclared files and variables that the task's text names. Empty if it names none."""
        named = self.mentions.of(task)
        files = [
            (key, self._stat_cache.state_if_any(key)[2]) for key in self.files(task, named) if not self.is_written(key)
        ]
        values = [(name, self._value(name)) for name in sorted(named.variables) if self.counts_variable(task, name)]
        found = [pair for pair in files if pair[1]] + values
        return digest(str(found)) if found else ""

    def differences(self, task: Task, record: Success) -> Differences:
        files, globs, variables, links = self.recorded(record.undeclared)
        changed, to_be_made = [], []
        for entry in files:
            key = entry[0]
            if not self._counts(task, key) or key in task.reads:
                continue
            state = self._stat_cache.state_if_any(key, entry)
            if state is TO_BE_MADE:
                to_be_made.append(key)
            elif state is ABSENT and any(map(self._records.knows, [key, *parents_of(key)])):
                continue  # a temp, or the output of a task that this run does not need
            elif state is ABSENT and entry[2] > self.mentions.writes.began:
                continue  # it has come and gone within this run, so tasks made and removed it
            elif self._stat_cache.has_changed(entry, state) and self._change_counts(task, key, state is ABSENT):
                changed.append(key)
        changed += [link for link, output in links.items() if output not in self._plan.locations.chain(link)]
        for pattern, matches in globs.items():
            if matches != self._matches(pattern) and not self.mentions.is_untracked(task, pattern):
                changed.append(pattern)
        names = [name for name, value in variables.items() if value != self._value(name)]
        return Differences(changed, to_be_made, [name for name in names if self.counts_variable(task, name)])

    def _change_counts(self, task: Task, key: str, is_gone: bool) -> bool:
        """An edit by hand counts. So does a new version of a side file that one of the task's own inputs came with."""
        writes = self.mentions.writes
        if not writes.explains(key):
            return True
        writers = writes.writers_of(key)
        if is_gone or len(writers) != 1 or writes.is_log(key):
            return False
        return any(dep.name in writers for dep in task.file_deps())

    def unrecorded(self, task: Task, record: Success | None) -> list[str]:
        """The sources that the task names, and of which its record says nothing."""
        known = {entry[0] for entry in self.recorded(record.undeclared).files} if record else set()
        files = self.files(task, self.mentions.of(task))
        return [key for key in files if key not in known and os.path.isfile(key) and not self.is_written(key)]


# Makes a task wait for the outputs of other tasks that it names without declaring them.


class NamedOutputs:
    def __init__(self, plan: Plan, records: Records, undeclared: Undeclared) -> None:
        self._plan = plan
        self._records = records
        self._undeclared = undeclared
        self._asked: set[tuple[Task, str]] = set()

    def wait_for_recorded(self, tasks: list[Task]) -> list[Task]:
        """Goes by the tasks' records, so that no command has to be read. Returns as `Plan.add_after` does."""
        recorded, reference_of = self._undeclared.recorded, self._records.undeclared
        references = ((task, reference_of(task.name)) for task in tasks)
        return self._wait(tasks, ((task, [entry[0] for entry in recorded(to).files]) for task, to in references if to))

    def wait_for_named(self, tasks: list[Task], unsettled: list[Task]) -> list[Task]:
        """Goes by the text of those that may have to run."""
        of = self._undeclared.mentions.of
        found = ((task, of(task)) for task in unsettled if task.has_action)
        return self._wait(tasks, ((task, named.files - named.written) for task, named in found if named.files))

    def _wait(self, tasks: list[Task], named: Iterable[tuple[Task, Iterable[str]]]) -> list[Task]:
        mentions, producers = self._undeclared.mentions, self._plan.producers
        wanted: dict[Task, list[str]] = {}
        for task, keys in named:
            for key in filter(mentions.is_made, keys):
                is_declared = key in task.reads or key in task.makes
                if not (is_declared or (task, key) in self._asked or mentions.is_untracked(task, key)):
                    self._asked.add((task, key))
                    wanted.setdefault(task, []).append(key)
        if not wanted:
            return tasks
        tasks = self._plan.add_after(tasks, wanted)
        for task, keys in wanted.items():
            for producer in filter(None, map(producers.get, keys)):
                if producer not in task.deps:
                    mentions.comes_before.setdefault(producer.name, set()).add(task.name)
        return tasks
