"""The tasks that a run's targets need, each after its inputs. It grows when a `later` is expanded."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property

from pwflow.errors import PwflowError, show_place
from pwflow.graph.paths import key_of, parents_of
from pwflow.workflow.declaration import Declaration, Site
from pwflow.workflow.entries import read_entries
from pwflow.workflow.flattening import Flattener
from pwflow.workflow.missing import Missing
from pwflow.workflow.properties import DEFAULTS
from pwflow.workflow.registry import Registry, claimed_twice
from pwflow.workflow.search import Search
from pwflow.workflow.task import FILE, LISTING, NAMED, UNLISTED, UNSETTLED, Parts, Task
from pwflow.workflow.user_code import explain


class Plan:
    def __init__(self, registry: Registry, targets: Sequence[object]) -> None:
        self.registry = registry
        self.root = registry.root
        self._search = Search(registry)
        self.producers = self._search.known.producers
        self.tokens = self._search.known.tokens
        self.flatten = Flattener(self.root).flatten
        self.open_gates = self._search.gates
        self.tasks: list[Task] = []
        self._failed_gates: dict[Task, PwflowError] = {}
        self._directories: dict[str, Task] = {}
        self._folders_of_outputs: dict[str, Task] = {}
        self.targets_were_named = bool(targets)
        self.source_targets: list[str] = []
        self.targets = self._find_targets(targets)
        self._list(self.targets)

    def _find_targets(self, targets: Sequence[object]) -> list[Task]:
        registry = self.registry
        default = registry.default
        if not targets and default is None:
            if registry.rules.all:
                raise PwflowError("the workflow has only rules; name a target, or declare a task called 'default'")
            return []
        try:
            entries = read_entries(list(targets) or default)[0]
        except ValueError as error:
            raise PwflowError(f"bad target: {error}") from None
        owner = Declaration("task", Site(_NOWHERE, 0), "", (), None, (), None, None, DEFAULTS)
        found = self._search.resolve(entries, owner)
        if isinstance(found, Missing):
            raise found.error(None, None, registry)
        keys = [key_of(item, self.root) for item in found[0] if isinstance(item, str)]
        self.source_targets = [key for key in keys if self.producers[key] is None]
        return list(dict.fromkeys(found[1]))

    def expand(self, gate: Task) -> tuple[list[Task], list[Task]]:
        """Call a gate's function. Returns the tasks that are new, and those that the gate now waits for."""
        if gate in self._failed_gates:
            del self.open_gates[gate]
            raise self._failed_gates.pop(gate)
        registry, declaration = self.registry, gate.declaration
        declared = len(registry.files)
        outer, registry.scope = registry.scope, declaration.scope
        try:
            result = self.open_gates.pop(gate)()
            entries = read_entries(() if result is None else result)[0]
        except (Exception, SystemExit) as error:
            raise explain(error, f"while expanding {gate.name}", gate.place) from None
        finally:
            registry.scope = outer
        for key, _ in zip(reversed(registry.files), range(len(registry.files) - declared), strict=False):
            self._check_unclaimed(key, registry.files[key])
        found = self._search.resolve(entries, declaration)
        if isinstance(found, Missing):
            raise found.error(gate.name, declaration, registry)
        deps = list(dict.fromkeys(found[1]))
        added = self._list(deps)
        gate.parts = Parts(found[0], None, [])
        gate.deps = gate.deps + deps
        return added, deps

    def fail_again(self, gate: Task, error: PwflowError) -> None:
        """Open a gate whose expansion has failed. The next one raises the same error, with no call of the function."""
        self.open_gates[gate] = tuple
        self._failed_gates[gate] = error

    def _check_unclaimed(self, key: str, declaration: Declaration) -> None:
        if key in self.producers:
            other = self.producers[key]
            if other is None:
                message = f"'{key}' is declared by `later`, but this run has already taken it for a source file"
                raise PwflowError(message, declaration.site.place)
            if other.status != UNLISTED:
                raise claimed_twice(key, declaration, other.declaration)
            del self.producers[key]

    def _list(self, roots: list[Task]) -> list[Task]:
        added: list[Task] = []
        pending = roots[::-1]
        while pending:
            task = pending.pop()
            if task.status == UNLISTED:
                if task.deps:
                    task.status = LISTING
                    pending.append(task)
                    pending += task.deps[::-1]
                    continue
            elif task.status != LISTING:
                continue
            task.status = UNSETTLED
            added.append(task)
        try:
            self._check(added)
        except PwflowError:
            self.unlist(added)
            raise
        self.tasks += added
        return added

    def unlist(self, tasks: list[Task]) -> None:
        """Take back the tasks that were listed last, so that whatever wants one of them next meets the same error."""
        for task in tasks:
            task.status = UNLISTED
        while self.tasks and self.tasks[-1].status == UNLISTED:
            self.tasks.pop()

    def count_actions(self) -> int:
        roles = [task.role for task in self.tasks]
        return roles.count(FILE) + roles.count(NAMED)

    def is_named(self, task: Task) -> bool:
        return self.targets_were_named and task in self.targets

    def _check(self, tasks: list[Task]) -> None:
        problems, has_directories = self._search.problems, self.registry.has_directories
        for task in tasks:
            if problems and task in problems:
                raise problems[task]
            if len(task.makes) > 1:
                self._check_side_outputs(task)
            if has_directories:
                self._check_directories(task)

    def _check_side_outputs(self, task: Task) -> None:
        """A rule that was chosen for one of its outputs may have another that is some other task's."""
        for key in task.makes:
            other = self.producers[key]
            if other is task or other is None or other.status == UNLISTED:
                self.producers[key] = task
                rival = self.registry.files.get(key, task.declaration)
            else:
                rival = other.declaration
            if rival is not task.declaration or self.producers[key] is not task:
                raise claimed_twice(key, task.declaration, rival)

    @cached_property
    def _declared_folders(self) -> dict[str, str]:
        return {parent: key for key in self.registry.files for parent in parents_of(key)}

    def _check_directories(self, task: Task) -> None:
        """A directory output is moved aside as a whole, so it must hold nothing that is not its own."""
        for path, key in zip(task.output, task.makes, strict=True):
            for parent in parents_of(key):
                holder = self._directories.get(parent)
                outer = holder.declaration if holder else self.registry.directories.get(parent)
                if outer:
                    raise _holds(parent, outer, f"{key}, the output of the task at {show_place(task.place)}")
                self._folders_of_outputs.setdefault(parent, task)
            if path[-1] != "/":
                continue
            self._directories[key] = task
            if inner := self._folders_of_outputs.get(key):
                raise _holds(key, task.declaration, f"the output of the task at {show_place(inner.place)}")
            if declared := self._declared_folders.get(key):
                place = show_place(self.registry.files[declared].site.place)
                raise _holds(key, task.declaration, f"{declared}, the output of the task at {place}")
            real = os.path.realpath(key).rstrip("/") + "/"
            for precious in [*self.registry.sources, ".pwflow"]:
                if (os.path.realpath(precious) + "/").startswith(real):
                    raise _holds(key, task.declaration, key_of(precious, self.root))


def _holds(key: str, declaration: Declaration, what: str) -> PwflowError:
    return PwflowError(f"the directory output {key}/ would hold {what}", declaration.site.place)


_NOWHERE = compile("", "the command line", "exec")
