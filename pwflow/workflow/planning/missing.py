"""Why a name could not be found: every rule that was tried, and what each of them lacked."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError, show_place, suggest
from pwflow.graph.paths import show_circle, show_name
from pwflow.remote.machine import find_program
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.planning.not_paths import advice_for

if TYPE_CHECKING:
    from pwflow.workflow.declaring.registry import Registry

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
