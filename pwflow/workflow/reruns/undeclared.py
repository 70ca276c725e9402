"""The files and variables that a task depends on without declaring them: how they are recorded, and compared.

A record refers to a shared value, `{"files": [...], "globs": {...}, "variables": {...}}`, since most tasks of a rule
have the same. It has the key "made" first if another task makes one of the files. A file that tasks write, such as a
shared log, is listed in the records of those tasks, and counts for nobody.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from pwflow.graph.paths import parents_of
from pwflow.remote.finding import glob
from pwflow.remote.stamps import digest
from pwflow.store.records import Input, Records, Success
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.discovery.scanner import Named
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import NAMED, Task
from pwflow.workflow.reruns.mentions import Mentions
from pwflow.workflow.reruns.stock import ABSENT, TO_BE_MADE, Stock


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
        self, plan: Plan, records: Records, stock: Stock, mentions: Mentions, portable: Callable[[str], str]
    ) -> None:
        self._plan = plan
        self._records = records
        self._stock = stock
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
        if generation != self._stock.generation:
            files, globs, variables, links = self.recorded(reference)
            parts = [self._stock.token_if_any(entry[0]) for entry in files]
            parts += [self._plan.locations.chain(link)[-1] for link in links]
            token = digest(str([reference, parts, [*map(self._matches, globs)], [*map(self._value, variables)]]))
            self._tokens[reference] = self._stock.generation, token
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
        """Whether some task writes this file without declaring it."""
        if self._plan.producers.get(key):
            return False
        if key in self.mentions.written:
            return True
        registry = self._plan.registry
        return any(name in registry.files or registry.rules.matches(name) for name in self._writers.get(key, ()))

    @cached_property
    def _writers(self) -> dict[str, list[str]]:
        for task in self._plan.tasks:
            if task.role is NAMED:  # it has no record
                self.mentions.of(task)
        return self._records.writers()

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
            keys.difference_update(task.reads, task.makes, named.written)
            if len(task.reads) <= LONG_LIST:  # a declared directory covers the files in it
                inside = tuple(key + "/" for key in (*task.reads, *task.makes))
                keys = {key for key in keys if not key.startswith(inside)}
        return [key for key in sorted(keys) if self._counts(task, key)]

    def store(self, task: Task, files: list[str], globs: Iterable[str], variables: Iterable[str]) -> str:
        """Returns the reference for the task's record, which is empty if there is nothing to store."""
        written, producers = self.mentions.written, self._plan.producers
        files = [key for key in files if key not in written or producers.get(key)]
        value: dict[str, Any] = {"made": True} if any(map(self.mentions.is_made, files)) else {}
        if files:
            value["files"] = [[key, *self._stock.state_if_any(key)] for key in files]
            if links := {link: key for key in files for link in sorted(self.mentions.links.get(key, ()))}:
                value["links"] = links
        if patterns := [pattern for pattern in sorted(globs) if not self.mentions.is_untracked(task, pattern)]:
            value["globs"] = {pattern: self._matches(pattern) for pattern in patterns}
        if names := [name for name in sorted(variables) if self.counts_variable(task, name)]:
            value["variables"] = {name: self._value(name) for name in names}
        return self._records.share(value) if value else ""

    def counts_variable(self, task: Task, name: str) -> bool:
        return name not in (task.declaration.properties.env or ()) and not self.mentions.is_untracked(task, "$" + name)

    def store_again(self, task: Task, record: Success | None) -> str:
        """For a task that is taken as up to date. What its action was seen to read stays on record."""
        named = self.mentions.of(task)
        before = self.recorded(record.undeclared) if record and callable(task.declaration.run) else _NOTHING
        files = self.files(task, named, [entry[0] for entry in before.files])
        if record and record.written:
            files = [key for key in files if key not in record.written]
        return self.store(task, files, {*named.globs, *before.globs}, {*named.variables, *before.variables})

    def basis(self, task: Task) -> str:
        """A digest of the undeclared files and variables that the task's text names. Empty if it names none."""
        named = self.mentions.of(task)
        files = [(key, self._stock.state_if_any(key)[2]) for key in self.files(task, named) if not self.is_written(key)]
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
            state = self._stock.state_if_any(key, entry)
            if state is TO_BE_MADE:
                to_be_made.append(key)
            elif state is ABSENT and any(map(self._records.knows, [key, *parents_of(key)])):
                continue  # a temp, or the output of a task that this run does not need
            elif self._stock.has_changed(entry, state) and not self.is_written(key):
                changed.append(key)
        changed += [link for link, output in links.items() if output not in self._plan.locations.chain(link)]
        for pattern, matches in globs.items():
            if matches != self._matches(pattern) and not self.mentions.is_untracked(task, pattern):
                changed.append(pattern)
        names = [name for name, value in variables.items() if value != self._value(name)]
        return Differences(changed, to_be_made, [name for name in names if self.counts_variable(task, name)])

    def unrecorded(self, task: Task, record: Success | None) -> list[str]:
        """The sources that the task names, and of which its record says nothing."""
        known = {entry[0] for entry in self.recorded(record.undeclared).files} if record else set()
        files = self.files(task, self.mentions.of(task))
        return [key for key in files if key not in known and os.path.isfile(key) and not self.is_written(key)]
