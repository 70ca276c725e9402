"""Looks for a target that no task makes yet, by calling `later` functions one after another until one declares it.

Only what those functions wait for is built on the way, not the tasks that they return.
"""

from __future__ import annotations

import heapq
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from pwflow.errors import PwflowError, suggest
from pwflow.graph.paths import key_of
from pwflow.workflow.declaring.declaration import Declaration, Later, Optional
from pwflow.workflow.declaring.registry import Registry
from pwflow.workflow.planning.missing import Missing
from pwflow.workflow.planning.search import Search
from pwflow.workflow.planning.task import GATE, Task


class Seeker:
    """For one target. `asked` is the `later` whose function is to be called next."""

    asked: Task

    def __init__(self, name: str, owner: Declaration, registry: Registry, search: Search) -> None:
        self.name = name
        self.owner = owner
        self._key = key_of(name, registry.root)
        self._registry = registry
        self._search = search
        self._roots = _roots(registry)
        self._levels: dict[Task, int] = {}
        """For each task, the length of the longest row of gates that ends with it."""
        self._gates: list[tuple[int, int, int, Task]] = []
        self._numbers = count()

    def is_worth_it(self) -> bool:
        """Seeking builds files, which a mere slip of the hand should not set off."""
        if self.is_declared() or self._key in self._search.known.producers:
            return False
        records = self._search.records
        if records.success([self._key]) or records.unfinished([self._key]):
            return True
        if os.path.lexists(self._key) or self._registry.rules.matches(self._key):
            return False
        return "." in self._key or "/" in self._key or not suggest(self.name, list(self._registry.named))

    def is_declared(self) -> bool:
        """Whether some task makes it by now. If not it is left open, even if such a file exists."""
        known = self._search.known
        was_known = self._key in known.producers
        found = self._search.resolve((self.name,), self.owner)
        if isinstance(found, Missing):
            return False
        is_source = not found[1] or self._key in known.directories
        if is_source and not was_known:
            known.forget_source(self._key)
        return not is_source

    def advance(self) -> bool:
        """Choose the next `later`, if any is left: first those that wait for no other, and of these the most alike."""
        while not self._gates:
            root = next(self._roots, None)
            if root is None:
                return False
            with suppress(PwflowError):  # a mistake there is for the run that needs those tasks
                found = self._search.resolve((root if root.kind == "task" else root.output[0],), self.owner)
                self.note([] if isinstance(found, Missing) else found[1])
        self.asked = heapq.heappop(self._gates)[-1]
        return True

    def note(self, tasks: list[Task]) -> None:
        """Queue each `later` that these tasks lead to."""
        levels, words = self._levels, _words(self.name)
        pending = [(task, False) for task in reversed(tasks)]
        while pending:
            task, deps_are_noted = pending.pop()
            if deps_are_noted:
                levels[task] = max((levels[dep] for dep in task.deps), default=0)
                if task.role is GATE:
                    levels[task] += 1
                    likeness = len(words & _words(task.name))
                    heapq.heappush(self._gates, (levels[task], -likeness, next(self._numbers), task))
            elif task not in levels:
                levels[task] = 0
                pending += [(task, True), *[(dep, False) for dep in reversed(task.deps)]]


def _words(name: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", name))


def _roots(registry: Registry) -> Iterator[Declaration]:
    """What may lead to a `later`, the likeliest first."""
    named = [task for task in registry.named.values() if not task.properties.args]
    if registry.default and not registry.default.properties.args:
        yield registry.default
    yield from [each for each in (*registry.files.values(), *named) if _has_later(each)]
    yield from named


def _has_later(declaration: Declaration) -> bool:
    entries = (*declaration.input, *declaration.properties.needs, *declaration.properties.after)
    return any(isinstance(entry.input if isinstance(entry, Optional) else entry, Later) for entry in entries)
