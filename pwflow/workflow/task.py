"""A task of one run: a declaration with its wildcards filled in and its inputs found."""

from __future__ import annotations

from typing import Any, NamedTuple

from pwflow.errors import Place
from pwflow.graph.paths import key_of
from pwflow.workflow.declaration import Declaration, Spans
from pwflow.workflow.entries import respan

FILE, NAMED, GROUP, OPTIONAL, GATE = "file", "named", "group", "optional", "gate"

UNLISTED, LISTING, UNSETTLED, FRESH, DORMANT, ABANDONED = range(6)
"""FRESH is known to be up to date without the core. So is DORMANT, but it is, or stands for, a temp that is gone."""


class Parts(NamedTuple):
    """Inputs that include tasks which stand for others. Each item is a path or such a task."""

    input: list[Any]
    spans: Spans | None
    needs: list[Any]


class Task:
    """`output` and `input` are spelled as the user did. `makes` and `reads` are keys; `reads` ends with the `needs`.

    While `parts` is set, `input`, `spans` and `reads` are valid only after `flatten`.
    """

    __slots__ = (
        "name",
        "role",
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
    def has_action(self) -> bool:
        return self.role is FILE or self.role is NAMED

    @property
    def is_temp(self) -> bool:
        return self.role is FILE and self.declaration.properties.temp

    def flatten(self, root: str) -> None:
        """Put in what the tasks among its inputs stand for. Call it when those are done."""
        if self.parts:
            needs: list[str] = []
            lists = [_stood_for(item, needs) for item in self.parts.input]
            for item in self.parts.needs:
                needs += _stood_for(item, needs)
            self.input = tuple([path for paths in lists for path in paths])
            self.spans = respan(self.parts.spans, [len(paths) for paths in lists])
            for name, span in (self.parts.spans or {}).items():
                if self.spans and len(self.spans[name]) == 1 and type(self.parts.input[span[0]]) is not str:
                    self.spans[name].append(self.spans[name][0] + 1)  # a list, even if this time it holds one path
            self.reads = tuple([key_of(path, root) for path in (*self.input, *needs)])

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


def _stood_for(item: str | Task, needs: list[str]) -> list[str]:
    paths: list[str] = []
    seen = set()
    pending: list[tuple[str | Task, list[str]]] = [(item, paths)]
    while pending:
        item, into = pending.pop()
        if isinstance(item, str):
            into.append(item)
        elif item not in seen and item.parts:
            seen.add(item)
            if not (item.role is OPTIONAL and any(dep.status == ABANDONED for dep in item.deps)):
                pending += [(inner, needs) for inner in reversed(item.parts.needs)]
                pending += [(inner, into) for inner in reversed(item.parts.input)]
    return paths
