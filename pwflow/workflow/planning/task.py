"""A task of one run: a declaration with its wildcards filled in and its inputs found."""

from __future__ import annotations

from typing import Any, NamedTuple

from pwflow.errors import Place
from pwflow.workflow.declaring.declaration import Declaration, Spans

FILE, NAMED, GROUP, OPTIONAL, GATE = "file", "named", "group", "optional", "gate"

UNLISTED, LISTING, UNSETTLED, FRESH, DORMANT, ABANDONED = range(6)
"""FRESH is known to be up to date without the core. So is DORMANT, but it is, or stands for, a temp that is gone."""

NO_DEPS: list[Task] = []  # shared, and never changed


class Parts(NamedTuple):
    """Inputs that include tasks which stand for others. Each item is a path or such a task."""

    input: list[Any]
    spans: Spans | None
    needs: list[Any]


class Task:
    """`output` and `input` are spelled as the user did. `makes` and `reads` are keys; `reads` ends with the `needs`.

    While `parts` is set, `input`, `spans` and `reads` are valid only after `Plan.flatten`.
    """

    __slots__ = (
        "name",
        "role",
        "has_action",
        "declaration",
        "wildcards",
        "output",
        "makes",
        "input",
        "spans",
        "reads",
        "deps",
        "parts",
        "status",
    )

    def __init__(
        self,
        name: str,
        role: str,
        declaration: Declaration,
        wildcards: dict[str, str] | None,
        output: tuple[str, ...],
        makes: tuple[str, ...],
        input: tuple[str, ...],
        spans: Spans | None,
        reads: tuple[str, ...],
        deps: list[Task],
        parts: Parts | None = None,
    ) -> None:
        self.name = name
        self.role = role
        self.has_action = role is FILE or role is NAMED
        self.declaration = declaration
        self.wildcards = wildcards
        self.output = output
        self.makes = makes
        self.input = input
        self.spans = spans
        self.reads = reads
        self.deps = deps
        self.parts = parts
        self.status = UNLISTED

    def __repr__(self) -> str:
        return f"<{self.role} {self.name}>"

    @property
    def place(self) -> Place:
        return self.declaration.site.place

    @property
    def is_temp(self) -> bool:
        return self.role is FILE and self.declaration.properties.temp

    def file_deps(self) -> list[Task]:
        """The file tasks that it waits for, directly or through tasks that stand for others."""
        found, seen, pending = [], set(), self.deps[::-1]
        while pending:
            dep = pending.pop()
            if dep not in seen and dep.status != ABANDONED:
                seen.add(dep)
                if dep.role is FILE:
                    found.append(dep)
                else:
                    pending += dep.deps[::-1]
        return found


def upstream(tasks: list[Task]) -> dict[Task, list[Task]]:
    """These tasks and all that they wait for, each with those among them that wait for it directly."""
    readers: dict[Task, list[Task]] = {task: [] for task in tasks}
    pending = list(readers)
    while pending:
        task = pending.pop()
        for dep in task.deps:
            if dep not in readers:
                pending.append(dep)
            readers.setdefault(dep, []).append(task)
    return readers


def without_files(
    name: str,
    role: str,
    declaration: Declaration,
    deps: list[Task],
    parts: Parts | None = None,
    wildcards: dict[str, str] | None = None,
) -> Task:
    """A task of any role but FILE."""
    return Task(name, role, declaration, wildcards, (), (), (), None, (), deps, parts)
