"""Puts in what the tasks among a task's inputs stand for: groups, named tasks, `optional` and `later`."""

from __future__ import annotations

from typing import Any, NamedTuple

from pwflow.graph.paths import key_of
from pwflow.workflow.declaring.entries import LONG_LIST, respan
from pwflow.workflow.planning.task import ABANDONED, OPTIONAL, Parts, Task


class _Flat(NamedTuple):
    input: tuple[str, ...]
    lengths: list[int]
    """How many paths each item of the input became."""
    reads: tuple[str, ...]


class Flattener:
    def __init__(self, root: str) -> None:
        self._root = root
        self._long: dict[tuple[Any, ...], _Flat] = {}
        """So that the many readers of one large group share one list."""
        self._met_optional = False

    def flatten(self, task: Task) -> None:
        """Set a task's `input`, `spans` and `reads`. Call it when the tasks among its inputs are done."""
        parts = task.parts
        if not parts:
            return
        key = (*parts.input, None, *parts.needs)
        flat = self._long.get(key)
        if flat is None:
            self._met_optional = False
            flat = self._flat(parts)
            if len(flat.reads) > LONG_LIST and not self._met_optional:  # which may yet fail
                self._long[key] = flat
        task.input, task.reads, task.spans = flat.input, flat.reads, respan(parts.spans, flat.lengths)
        for name, span in (parts.spans or {}).items():
            if task.spans and len(task.spans[name]) == 1 and type(parts.input[span[0]]) is not str:
                task.spans[name].append(task.spans[name][0] + 1)  # a list, even if this time it holds one path

    def _flat(self, parts: Parts) -> _Flat:
        needs: list[str] = []
        lists = [self._stood_for(item, needs) for item in parts.input]
        for item in parts.needs:
            needs += self._stood_for(item, needs)
        input = tuple([path for paths in lists for path in paths])
        reads = tuple([key_of(path, self._root) for path in (*input, *needs)])
        return _Flat(input, [len(paths) for paths in lists], reads)

    def _stood_for(self, item: str | Task, needs: list[str]) -> list[str]:
        """The paths that take an item's place. What the tasks on the way have as `needs` is added to `needs`."""
        paths: list[str] = []
        seen = set()
        pending: list[tuple[str | Task, list[str]]] = [(item, paths)]
        while pending:
            item, into = pending.pop()
            if isinstance(item, str):
                into.append(item)
            elif item not in seen and item.parts:
                seen.add(item)
                if item.role is OPTIONAL:
                    self._met_optional = True
                    if any(dep.status == ABANDONED for dep in item.deps):
                        continue
                pending += [(inner, needs) for inner in reversed(item.parts.needs)]
                pending += [(inner, into) for inner in reversed(item.parts.input)]
        return paths
