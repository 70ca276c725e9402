"""The mistakes that planning refuses, and their messages: missing inputs, lost inputs and colliding outputs."""

from __future__ import annotations

import os
import re
from functools import cached_property
from itertools import chain

from pwflow.errors import PwflowError, show_place, suggest
from pwflow.frontends.workflowfile.declaring.declaration import Declaration
from pwflow.frontends.workflowfile.declaring.registry import Registry, Rule, claimed_twice
from pwflow.frontends.workflowfile.planning.lists import PerList
from pwflow.frontends.workflowfile.planning.sources import KnownPaths
from pwflow.frontends.workflowfile.planning.task import FILE, UNLISTED, Task
from pwflow.model.paths import Locations, folder_of, folders_above, key_of, parents_of, show_circle, show_name
from pwflow.remote.finding import glob
from pwflow.remote.machine import find_program
from pwflow.remote.patterns import Pattern
from pwflow.state.records import Records

_SIGNS = "*?[{$"
_MOST_LINES = 20
_MOST_CANDIDATES = 2000


class Missing:
    """The search's result for a name that cannot be had. `tried` has each rule that fits, and what that lacked."""

    def __init__(self, name: str, circular: str | None = None) -> None:
        self.name = name
        self.circular = circular
        """The name at which the search met a cycle, if it did."""
        self.tried: list[tuple[Declaration, Missing]] = []

    def note(self, declaration: Declaration, lacked: Missing) -> Missing:
        self.tried.append((declaration, lacked))
        if lacked.circular != self.name:
            self.circular = self.circular or lacked.circular
        return self

    def error(self, reader: str | None, declaration: Declaration | None, registry: Registry) -> PwflowError:
        """The error to show. `reader` is the task that needs the name, or None for the command line."""
        if reader and self.circular == reader:
            names, step = [reader, self.name], self
            while lacked := next((lacked for _, lacked in step.tried if lacked.circular == reader), None):
                names.append(lacked.name)
                step = lacked
            message = f"'{show_name(reader)}' depends on itself: {show_circle(names)}"
        else:
            who = f"'{show_name(reader)}' needs" if reader else "you asked for"
            message = f"{who} '{show_name(self.name)}', which does not exist, and no task can make it"
            message += "".join(f"\n  {line}" for line in self._lines(registry)) or _hint(self.name, registry)
        return PwflowError(message, declaration.site.place if declaration else None)

    def _lines(self, registry: Registry) -> list[str]:
        """The tree of the rules that were tried, indented."""
        lines: list[str] = []
        pending = [(0, self.name, *pair) for pair in reversed(self.tried)]
        while pending and len(lines) < _MOST_LINES:
            depth, name, declaration, lacked = pending.pop()
            line = f"{'  ' * depth}{show_place(declaration.site.place)} would make {show_name(name)} from "
            line += show_name(lacked.name)
            if not lacked.tried:
                line += ", which needs it in turn" if lacked.circular else ", which does not exist"
                line += "" if lacked.circular else _hint(lacked.name, registry)
            lines.append(line)
            pending += [(depth + 1, lacked.name, *pair) for pair in reversed(lacked.tried)]
        return lines + ["..."] * bool(pending)


def _hint(name: str, registry: Registry) -> str:
    """A guess in parentheses at what the user meant, or nothing."""
    folder = os.path.dirname(name)
    try:
        beside = [os.path.join(folder, entry) for entry in os.listdir(folder or ".")[:_MOST_CANDIDATES]]
    except OSError:
        beside = []
    if os.path.islink(name):
        return " (it is a link to nothing)"
    if " " not in name and (advice := advice_for(name)):
        return f" ({advice})"
    names = [*registry.named, *registry.rule_names()]
    if inner := next((task for task in names if task.endswith(":" + name)), None):
        return f" (did you mean '{inner}'?)"
    program, _, arguments = name.partition(" ")
    if arguments and find_program(program):
        return " (if this is the command, pass it as run=...)"
    candidates = [*names, *list(registry.files)[:_MOST_CANDIDATES], *beside]
    return suggest(name, [candidate for candidate in candidates if candidate != name])


def refuse_as_source(spellings: list[str], missing: Missing, records: Records) -> PwflowError | None:
    """The error for an existing file that a rule once made, now that all its rules lack an input."""
    tried = [(rule, lacked) for rule, lacked in missing.tried if not lacked.circular]
    key = next(filter(records.knows, spellings), None)
    if not (tried and key):
        return None
    read = _recorded_inputs(key, records)
    rule, lacked = next((pair for pair in tried if pair[1].name in read), tried[0])
    return _error(key, rule, lacked, f"To use it as it is, declare it with no action: file({key!r})")


def refuse_fallback(
    key: str, task: Task, rule: Rule, wildcards: dict[str, str], lacked: Missing, is_general: bool, records: Records
) -> PwflowError | None:
    """The error for a file that `task` would take over only because `rule` has lost an input.

    `is_general` says that the task's own rule is the less specific. A rule that is as specific may take over if it has
    an input of its own, as when a.fq has become a.fq.gz, or if the file is gone.
    """
    if lacked.circular or not (is_general or os.path.exists(key)):
        return None
    if records.success([key]):
        read = _recorded_inputs(key, records)
        is_loss = lacked.name in read and (is_general or (not task.parts and read.issuperset(task.reads)))
    else:  # if the rule's other inputs for this file exist, the user meant that rule
        own = [entry.fill(wildcards) for entry in rule.declaration.input if isinstance(entry, Pattern)]
        is_loss = is_general and os.path.exists(key) and any(map(os.path.exists, own))
    remedy = "declare it with `file`" if is_general else "delete it"
    advice = f"To make it as the rule at {show_place(task.place)} would, {remedy}"
    return _error(key, rule.declaration, lacked, advice) if is_loss else None


def _recorded_inputs(key: str, records: Records) -> set[str]:
    record = records.success([key])
    return {entry[0] for entry in records.load_inputs(record.inputs)} if record else set()


def _error(key: str, rule: Declaration, lacked: Missing, advice: str) -> PwflowError:
    lost = f"'{show_name(lacked.name)}', which does not exist" + " and cannot be made" * bool(lacked.tried)
    message = f"'{show_name(key)}' is made from {lost}. {advice}"
    return PwflowError(message, rule.site.place)


class OutputChecker:
    """Refuses new tasks whose outputs collide with other outputs, or with the task's own inputs."""

    def __init__(self, registry: Registry, known: KnownPaths, locations: Locations) -> None:
        self._registry = registry
        self._locations = locations
        self._producers = known.producers
        self._source_directories = known.directories
        self._directories: dict[str, Task] = {}
        self._folders_of_outputs: dict[str, Task] = {}
        self._long_lists: PerList[list[str]] = PerList()

    def check(self, tasks: list[Task]) -> None:
        _refuse_patterns(tasks)
        has_directories = self._registry.has_directories
        checks_all = has_directories or self._source_directories
        for task in tasks if checks_all else [task for task in tasks if len(task.makes) > 1]:
            if len(task.makes) > 1:
                self._check_side_outputs(task)
            if has_directories:
                self._check_directories(task)
            if self._source_directories and task.deps:
                self._check_own_inputs(task)

    def _check_own_inputs(self, task: Task) -> None:
        each = self._long_lists.each(task.reads, lambda keys: [*filter(self._source_directories.__contains__, keys)])
        for folder in chain.from_iterable(each):
            location = self._locations.of_folder(folder + "/")
            for key in task.makes:
                if folder in parents_of(key) or location in folders_above(self._locations.of_folder(folder_of(key))):
                    raise PwflowError(
                        f"the output {key} lies in the input {folder}/, so the task could never be up to date; "
                        "list the files that it reads, with `glob`",
                        task.place,
                    )

    def _parents(self, key: str) -> list[str]:
        """The folders above a key, both as it is spelled and where it really lies."""
        location = self._locations.of(key)
        return parents_of(key) + parents_of(location) * (location != key)

    def _check_side_outputs(self, task: Task) -> None:
        """Refuse a task of several outputs if one of them belongs to another task."""
        for key in task.makes:
            other = self._producers.get(key)
            if other is task or other is None or other.status == UNLISTED:
                self._producers[key] = task
                rival = self._registry.files.get(key, task.declaration)
            else:
                rival = other.declaration
            if rival is not task.declaration or self._producers[key] is not task:
                raise claimed_twice(key, task.declaration, rival)

    @cached_property
    def _declared_folders(self) -> dict[str, str]:
        return {parent: key for key in self._registry.files for parent in self._parents(key)}

    def _check_directories(self, task: Task) -> None:
        """Refuse a directory output that holds anything but its own files, since it is moved aside as a whole."""
        for path, key in zip(task.output, task.makes, strict=True):
            for parent in self._parents(key):
                holder = self._directories.get(parent)
                outer = holder.declaration if holder else self._registry.directories.get(parent)
                if outer:
                    raise _holds(parent, outer, f"{key}, the output of the task at {show_place(task.place)}")
                self._folders_of_outputs.setdefault(parent, task)
            if path[-1] != "/":
                continue
            location = self._locations.of(key)
            self._directories[key] = self._directories[location] = task
            if inner := self._folders_of_outputs.get(key) or self._folders_of_outputs.get(location):
                raise _holds(key, task.declaration, f"the output of the task at {show_place(inner.place)}")
            if declared := self._declared_folders.get(key) or self._declared_folders.get(location):
                place = show_place(self._registry.files[declared].site.place)
                raise _holds(key, task.declaration, f"{declared}, the output of the task at {place}")
            real = os.path.realpath(key).rstrip("/") + "/"
            for protected in [*self._registry.sources, ".pwflow"]:
                if (os.path.realpath(protected) + "/").startswith(real):
                    raise _holds(key, task.declaration, key_of(protected, self._registry.root))


def _holds(key: str, declaration: Declaration, what: str) -> PwflowError:
    return PwflowError(f"the directory output {key}/ would hold {what}", declaration.site.place)


def _refuse_patterns(tasks: list[Task]) -> None:
    """Refuse an output that looks like a pattern, unless the file exists or its name comes from an input."""
    text = "".join([key for task in tasks for key in task.makes])
    if not any(sign in text for sign in _SIGNS):
        return
    for task in tasks:
        for key in task.makes if task.role is FILE else ():
            signs = {sign for sign in _SIGNS if sign in key}
            if task.declaration.kind == "rule":  # its own braces are doubled, and so are meant
                signs -= {"{"} - set("".join((task.wildcards or {}).values()))
            inputs = [item for item in task.parts.input if type(item) is str] if task.parts else task.input
            if signs and signs.isdisjoint("".join(inputs)) and not os.path.lexists(key) and (advice := advice_for(key)):
                raise PwflowError(f"this task would make a file called '{show_name(key)}': {advice}", task.place)


def advice_for(path: str) -> str | None:
    """Advice for a glob, wildcard or variable in a path. None for a name such as HLA-A*02:01 or x[1]."""
    if re.match(r"\$(\w+|\{\w+\})/", path):
        return "variables are not filled in; use os.environ, or ~ for the home folder"
    if re.search(r"\{[A-Za-z_][\w.]*(:[^/]*)?\}|\{\}", path):
        return "only a `rule` has wildcards; for one file use an f-string, and for several `expand`"
    if re.search(r"\{[^/{}]*(,|\.\.)[^/{}]*\}", path):
        return "braces are not expanded; list the paths, or use `expand`"
    if re.search(r"(?<![^\W_])\*|\*(?![^\W_])", path) or (re.search(r"[*?\[]", path) and _fits_others(path)):
        return "a glob is not expanded; name the files, with `glob` or `expand`, or make the output a folder"
    return None


def _fits_others(path: str) -> bool:
    try:
        return bool(glob(path))
    except OSError:
        return False
