"""Refuses tasks whose outputs are in each other's way, or in the way of their own inputs."""

from __future__ import annotations

import os
from functools import cached_property

from pwflow.errors import PwflowError, show_place
from pwflow.graph.locations import Locations, folder_of, folders_above
from pwflow.graph.paths import key_of, parents_of
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.declaring.registry import Registry, claimed_twice
from pwflow.workflow.planning.known import Known
from pwflow.workflow.planning.task import UNLISTED, Task


class Claims:
    def __init__(self, registry: Registry, known: Known, locations: Locations) -> None:
        self._registry = registry
        self._locations = locations
        self._producers = known.producers
        self._source_directories = known.directories
        self._directories: dict[str, Task] = {}
        self._folders_of_outputs: dict[str, Task] = {}
        self._last_list: tuple[object, tuple[str, ...]] = None, ()

    def check(self, tasks: list[Task]) -> None:
        has_directories = self._registry.has_directories
        for task in tasks:
            if len(task.makes) > 1:
                self._check_side_outputs(task)
            if has_directories:
                self._check_directories(task)
            if self._source_directories and task.deps:
                self._check_own_inputs(task)

    def _check_own_inputs(self, task: Task) -> None:
        reads = task.reads if len(task.reads) <= LONG_LIST else self._long_list(task.reads)
        for folder in filter(self._source_directories.__contains__, reads):
            location = self._locations.of_folder(folder + "/")
            for key in task.makes:
                if folder in parents_of(key) or location in folders_above(self._locations.of_folder(folder_of(key))):
                    raise PwflowError(
                        f"the output {key} lies in the input {folder}/, so the task could never be up to date; "
                        "list the files that it reads, with `glob`",
                        task.place,
                    )

    def _long_list(self, reads: tuple[str, ...]) -> tuple[str, ...]:
        """Only its directories. Many tasks may share the list, so the last one is remembered."""
        if reads is not self._last_list[0]:
            self._last_list = reads, tuple(filter(self._source_directories.__contains__, reads))
        return self._last_list[1]

    def _parents(self, key: str) -> list[str]:
        """The folders above a key, both as it is spelled and where it really lies."""
        location = self._locations.of(key)
        return parents_of(key) + parents_of(location) * (location != key)

    def _check_side_outputs(self, task: Task) -> None:
        """A rule that was chosen for one of its outputs may have another that is some other task's."""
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
        """A directory output is moved aside as a whole, so it must hold nothing that is not its own."""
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
            for precious in [*self._registry.sources, ".pwflow"]:
                if (os.path.realpath(precious) + "/").startswith(real):
                    raise _holds(key, task.declaration, key_of(precious, self._registry.root))


def _holds(key: str, declaration: Declaration, what: str) -> PwflowError:
    return PwflowError(f"the directory output {key}/ would hold {what}", declaration.site.place)
