"""Who needs a temp: where only some outputs of a task are temporary, and where all its readers are kept anyway."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator

from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import GROUP, LATER, OPTIONAL, Task
from pwflow.model.paths import key_of, parents_of


class PartialTemps:
    """For tasks with `temp=[names]`. Only a task that names one of those outputs needs it to be there."""

    def __init__(self, plan: Plan, undeclared: Callable[[Task], Iterable[str]]) -> None:
        self._plan = plan
        self._undeclared = undeclared

    def read_by(self, task: Task) -> list[Task]:
        """The tasks whose temporary outputs this one reads."""
        if task.role is GROUP or task.role is OPTIONAL or not any(dep.is_partly_temp for dep in task.file_deps()):
            return []
        keys = [*self._named_by(task), *(self._undeclared(task) if task.has_action else ())]
        if task.role is LATER:
            keys += [key for dep in task.file_deps() for key in dep.makes if key in self._plan.read_by_later]
        return list({maker: None for maker, is_temp in self._makers(keys) if is_temp})

    def needed_by(self, task: Task) -> list[Task]:
        """`file_deps`, without those of which the task reads only outputs that stay."""
        return [dep for dep in task.file_deps() if not dep.is_partly_temp] + self.read_by(task)

    def asked_for(self) -> list[Task]:
        """The tasks of which the targets name a temporary output. To name the others too is to name just the task."""
        groups = [target for target in self._plan.targets if not target.has_action]
        found = set(
            self._makers([*self._plan.target_keys, *(key for group in groups for key in self._named_by(group))])
        )
        return [maker for maker, is_temp in found if is_temp and (maker, False) not in found]

    def _named_by(self, task: Task) -> Iterator[str]:
        """The keys of its inputs, as far as they are known before it is flattened."""
        if not task.parts:
            yield from task.reads
        pending, seen = [task], {task}
        while pending:
            parts = pending.pop().parts
            for item in (*parts.input, *parts.needs) if parts else ():
                if isinstance(item, str):
                    yield key_of(item, self._plan.root)
                elif item not in seen:
                    seen.add(item)
                    pending.append(item)

    def _makers(self, keys: Iterable[str]) -> Iterator[tuple[Task, bool]]:
        for key in keys:
            if (maker := self._plan.producers.get(key)) and maker.is_partly_temp:
                key = self._plan.aliases.get(key, key)
                yield maker, not {key, *parents_of(key)}.isdisjoint(maker.temps)


def read_only_by_kept(plan: Plan, must_run: Callable[[Task], object]) -> set[Task]:
    """The temps that lead only to `keep` results which are there, and would thus be made for nothing."""
    pending = list(plan.targets)
    for task in plan.tasks:
        if task.is_temp:
            pending += [task] if must_run(task) else []
        elif task.has_action:
            is_kept = task.declaration.properties.keep and not must_run(task) and all(map(os.path.exists, task.makes))
            pending += [] if is_kept else task.deps
    needed = set()
    while pending:
        if (task := pending.pop()) not in needed:
            needed.add(task)
            pending += task.deps if task.is_temp or not task.has_action else []
    return {task for task in plan.tasks if task.is_temp and task not in needed}
