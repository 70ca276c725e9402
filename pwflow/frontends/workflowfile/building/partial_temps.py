"""Shows the scheduler a task with `temp=[names]` as two: the task, and after it a temp that stands for those outputs.

Only the readers of those outputs wait for the temp, so it is held, deleted and remade as any other. To remake it is to
run the task again.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.frontend import CheckResult, Deferred, Fresh, TaskId, TaskSpec

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.building.multihost import Visibility


class TempNodes:
    def __init__(self, loaded: LoadedWorkflow, tasks: list[Task]) -> None:
        """`tasks` is the front end's list by ids, in which each temp gets a place."""
        self._loaded = loaded
        self._temps = loaded.freshness.partial_temps
        self._tasks = tasks
        self._ids: dict[Task, TaskId] = {}
        self._may_be_remade: set[Task] = set()
        self.is_present: dict[Task, bool] = {}
        """For each task that is done, whether its temporary outputs are there."""

    def prepare(self, tasks: Sequence[Task]) -> None:
        """Call before `specs_for` any of these."""
        makers = {maker for task in tasks for maker in self._temps.read_by(task)}.union(self._temps.asked_for())
        known = [maker for maker in makers if self._loaded.records.knows(maker.name) or os.path.exists(maker.name)]
        self._may_be_remade.update(maker for maker in known if not all(map(os.path.exists, maker.temps)))

    def specs_for(self, task: Task, spec: TaskSpec) -> list[TaskSpec]:
        """A task's other outputs are replaced when its temp is remade, so their readers then wait for that too."""
        makers = [dep for dep in task.file_deps() if dep in self._may_be_remade] if task.has_action else []
        if more := self.read_by(task) + [self._ids[maker] for maker in makers if maker in self._ids]:
            spec = spec._replace(deps=list(dict.fromkeys([*spec.deps, *more])))
        if not task.is_partly_temp:
            return [spec]
        self._ids[task] = len(self._tasks)
        self._tasks.append(task)
        kept = [key for key in task.makes if key not in task.temps]
        temp = spec._replace(id=self._ids[task], deps=[*spec.deps, spec.id], wanted=False, kept=kept)
        is_read_by_later = not self._loaded.plan.read_by_later.isdisjoint(task.temps)
        return [spec, temp._replace(temp=not is_read_by_later)]

    def read_by(self, task: Task) -> list[TaskId]:
        return [self._ids[maker] for maker in self._temps.read_by(task) if maker in self._ids]

    def targets(self) -> list[TaskId]:
        return [self._ids[maker] for maker in self._temps.asked_for() if maker in self._ids]

    def check(self, spec: TaskSpec, wanted: bool, visibility: Visibility | None) -> CheckResult | None:
        """None if this is not such a temp, or if it is gone and wanted."""
        if not spec.kept:
            return None
        task = self._tasks[spec.id]
        if not self.is_present[task]:
            return None if wanted else Fresh(False)
        unseen = visibility.before_deletion(task) if visibility else []
        return Deferred(lambda: Fresh(True), unseen) if unseen else Fresh(True)
