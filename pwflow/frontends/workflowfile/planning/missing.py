"""Why a name could not be found: every rule that was tried, and what each of them lacked."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError, show_place, suggest
from pwflow.frontends.workflowfile.declaring.declaration import Declaration
from pwflow.frontends.workflowfile.declaring.registry import Rule
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import show_circle, show_name
from pwflow.remote.finding import glob
from pwflow.remote.machine import find_program
from pwflow.remote.patterns import Pattern
from pwflow.state.records import Records

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.declaring.registry import Registry


# Recognises a glob, a wildcard or a shell variable that was written where a path belongs.


_SIGNS = "*?[{$"


def advice_for(path: str) -> str | None:
    """None for a name that merely holds such a character, as HLA-A*02:01 or x[1] does."""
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


def refuse_patterns(tasks: list[Task]) -> None:
    """No task makes a file of such a name, unless the name comes from an input or the file is there already."""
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


_MOST_LINES = 20
_MOST_CANDIDATES = 2000


class Missing:
    def __init__(self, name: str, circular: str | None = None) -> None:
        self.name = name
        self.circular = circular
        """The name that the search came back to."""
        self.tried: list[tuple[Declaration, Missing]] = []

    def note(self, declaration: Declaration, lacked: Missing) -> Missing:
        self.tried.append((declaration, lacked))
        if lacked.circular != self.name:
            self.circular = self.circular or lacked.circular
        return self

    def error(self, reader: str | None, declaration: Declaration | None, registry: Registry) -> PwflowError:
        """`reader` is the task that needs the name; None for the command line."""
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
    folder = os.path.dirname(name)
    try:
        beside = [os.path.join(folder, entry) for entry in os.listdir(folder or ".")[:_MOST_CANDIDATES]]
    except OSError:
        beside = []
    if os.path.islink(name):
        return " (it is a link to nothing)"
    if " " not in name and (advice := advice_for(name)):
        return f" ({advice})"
    if inner := next((task for task in registry.named if task.endswith(":" + name)), None):
        return f" (did you mean '{inner}'?)"
    program, _, arguments = name.partition(" ")
    if arguments and find_program(program):
        return " (if this is the command, pass it as run=...)"
    patterns = [text for rule in registry.rules.all for text in rule.declaration.output]
    candidates = [*registry.named, *list(registry.files)[:_MOST_CANDIDATES], *beside, *patterns]
    return suggest(name, [candidate for candidate in candidates if candidate != name])


# Notices that a file which a rule has made has lost an input, so that it is no source and no other rule's output.


def refuse_as_source(spellings: list[str], missing: Missing, records: Records) -> PwflowError | None:
    """For a file that exists, and whose rules all lack an input."""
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
    """For a file that `task` would make because `rule` lacks an input.

    `is_general` says that the task's own rule is the less specific. One that is as specific may take over if it has an
    input of its own, as when a.fq has become a.fq.gz, or if the file is gone.
    """
    if lacked.circular or not (is_general or os.path.exists(key)):
        return None
    if records.success([key]):
        read = _recorded_inputs(key, records)
        is_loss = lacked.name in read and (is_general or (not task.parts and read.issuperset(task.reads)))
    else:  # the rule's other inputs for this very file are the sign that it was meant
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
