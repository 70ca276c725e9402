"""A Workflowfile's side of staged storage: which files a task needs, and what they are called on a host.

A host's work folder mirrors the project's. What lies outside the project is mirrored under `.pwflow/outside/`.
"""

from __future__ import annotations

import os
import re
import sys
from functools import cached_property
from typing import Any

from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.frontend import StagedFile, TaskSpec
from pwflow.model.paths import key_of
from pwflow.remote.files.outputs import OUTSIDE

_is_every_hosts_own = re.compile(r"/(dev/(?!shm/)|proc/|sys/)").match
_MODULE = "the module "


class Shipping:
    def __init__(self, loaded: LoadedWorkflow, tasks: list[Task]) -> None:
        self._tasks = tasks
        self._loaded = loaded
        self._plan = loaded.plan
        self._modules: dict[int, list[StagedFile]] = {}

    def name_on_hosts(self, key: str) -> str:
        if not (key + "/").startswith(("/", "../")) or _is_every_hosts_own(key):
            return key
        return OUTSIDE + os.path.normpath(os.path.join(self._plan.root, key))

    def respell(self, paths: tuple[str, ...]) -> tuple[str, ...]:
        """Paths as the user wrote them, for a command on a host."""
        return tuple(
            self.name_on_hosts(key_of(path, self._plan.root)) + "/" * path.endswith("/")
            if path[0] == "/" or ".." in path.split("/")
            else path
            for path in paths
        )

    def inputs(self, spec: TaskSpec) -> list[StagedFile]:
        task = self._tasks[spec.id]
        state = self._loaded.freshness.stat_cache.state
        files = [
            StagedFile(key, self.name_on_hosts(key), state(key)[0])
            for key in task.reads
            if not _is_every_hosts_own(key)
        ]
        producers = self._plan.producers
        for key in self._loaded.undeclared_files(task, self._loaded.records.success(task.makes)):
            if producers.get(key) in task.deps:
                files.append(StagedFile(key, self.name_on_hosts(key), state(key)[0]))
            elif os.path.isfile(key) and not self._loaded.freshness.undeclared.is_written(key):
                files.append(StagedFile(key, self.name_on_hosts(key), os.path.getsize(key)))
        run = task.declaration.run
        if callable(run):
            if id(run) not in self._modules:
                self._modules[id(run)] = self._find_modules(run)
            files += self._modules[id(run)]
        return files

    def checkpoint(self, spec: TaskSpec) -> StagedFile | None:
        path = self._loaded.actions.checkpoint(self._tasks[spec.id])
        if not path or path[0] == "/" or ".." in path.split("/"):  # outside the project, it is each host's own
            return None
        key = key_of(path, self._plan.root)
        return StagedFile(key, key, os.path.getsize(key) if os.path.exists(key) else -1)

    def needed_at_home(self, spec: TaskSpec) -> list[str]:
        """A `later` function reads its inputs. A directory's stamp covers what other tasks have put in it."""
        task = self._tasks[spec.id]
        if task in self._plan.open_gates:
            return [key for dep in task.file_deps() for key in dep.makes]
        if not (task.has_action and task.deps):
            return []
        self._plan.flatten(task)
        reads = set(task.reads)
        return [key for dep in task.file_deps() if not dep.is_temp and reads.isdisjoint(dep.makes) for key in dep.makes]

    @cached_property
    def _loaded_modules(self) -> list[str]:
        """Params, too, may hold objects of the project's classes."""
        from pwflow.frontends.workflowfile.python.source import Project

        root = self._plan.root
        project = Project(root, Project(root).folders_outside(self._plan.registry.sources))
        return [project.label(name) for name in list(sys.modules) if project.file_of(name)]

    def _find_modules(self, action: Any) -> list[StagedFile]:
        """The project's own, each under the name that it has below the project or below the folder that it is from."""
        parts = self._loaded.recipes.fingerprinter.action(action).parts
        used = [label.removeprefix(_MODULE) for label in parts if label.startswith(_MODULE)]
        found = []
        for name in dict.fromkeys(used + self._loaded_modules):
            paths = (os.path.join(folder, name) for folder in (self._plan.root, *sys.path))
            if path := next(filter(os.path.isfile, paths), None):
                found.append(StagedFile(key_of(path, self._plan.root), name, os.path.getsize(path)))
        return found
