"""Tells the files that tasks write undeclared, such as logs and scratch files, from those that the user edits."""

from __future__ import annotations

import os
from collections.abc import Callable, Container
from functools import cached_property
from time import time_ns

from pwflow.frontends.workflowfile.commands.filling import filled_path
from pwflow.frontends.workflowfile.freshness.places import Places
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import NAMED, Task
from pwflow.model.paths import key_of
from pwflow.state.records import Records

LOG = "log"
"""In `Success.written`, for a file that tasks append to."""
NAMED_LIKE_LOG = r"(?i)(?:\b|_)logs?(?:\b|_|file)|\.(?:out|err)$"


class UndeclaredWrites:
    """A success record lists the undeclared files that its task wrote, with the size and mtime that it left.

    A file that no longer has them was edited by hand. A file that tasks append to is marked as a log
    instead, and never counts.
    """

    def __init__(
        self, plan: Plan, records: Records, places: Places, written_by_text: Callable[[Task], Container[str]]
    ) -> None:
        self._places = places
        self._plan = plan
        self._records = records
        self._written_by_text = written_by_text
        self.expected: set[str] = set()
        """The files that the text of this run's tasks writes or removes."""
        self.logs: set[str] = set()
        """The files that the text of this run's tasks appends to."""
        self.began = time_ns()

    @cached_property
    def _writers(self) -> dict[str, dict[str, str]]:
        """For each file, the tasks that have written it, and what each left."""
        return self._records.writers()

    @cached_property
    def _of_named_tasks(self) -> list[Container[str]]:
        """Named tasks have no records, so their text has to tell."""
        return [self._written_by_text(task) for task in self._plan.tasks if task.role is NAMED]

    @cached_property
    def _declared_logs(self) -> set[str]:
        paths = (filled_path(task, "log") for task in self._plan.tasks if task.declaration.properties.log)
        return {key_of(path, self._plan.root) for path in paths if path}

    def note(self, task: Task, written: dict[str, str]) -> None:
        for key, left in written.items():
            self._writers.setdefault(key, {})[task.name] = left

    def writers_of(self, key: str) -> dict[str, str]:
        """The tasks that have written a file, with what each left. Those no longer in the workflow are left out."""
        registry = self._plan.registry
        writers = self._writers.get(key, {})
        return {name: left for name, left in writers.items() if name in registry.files or registry.rules.matches(name)}

    def last_writer(self, key: str) -> str | None:
        """The task that has left the file as it is, whether or not the workflow still has that task."""
        writers = self._writers.get(key, {})
        now = left_state(key) if writers else None
        return next((name for name, left in writers.items() if left == now), None)

    def is_log(self, key: str) -> bool:
        if self._plan.producers.get(key):  # a task's `log` counts, unless others append to it
            return key in self._plan.known.logs and LOG in self.writers_of(key).values()
        if any(key in written for written in self._of_named_tasks):
            return True
        return key in self.logs or key in self._declared_logs or LOG in self.writers_of(key).values()

    def explains(self, key: str) -> bool:
        """Whether the file is as tasks have left it, or is gone after tasks had written it."""
        if self._plan.producers.get(key):
            return self.is_log(key)
        if self.is_log(key) or self._places.owns(key):
            return True
        writers = self.writers_of(key)
        if not (writers or key in self.expected):
            return False
        now = left_state(key)
        if now is None or now in writers.values():
            return True
        return key in self.expected and int(now.split()[1]) > self.began  # a task that is still running may write it


def left_state(key: str) -> str | None:
    """The size and mtime of a file, as a record holds them. None if it is not a file."""
    try:
        status = os.stat(key)
    except OSError:
        return None
    return None if os.path.isdir(key) else f"{status.st_size} {status.st_mtime_ns}"
