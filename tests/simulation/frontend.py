"""A front end for a simulated workflow. It keeps real records, as frontends/workflowfile/building/ does.

It sees whether a file exists but not what the file holds, so a wrong record ends as a wrong file.
"""

from collections.abc import Callable, Sequence
from functools import partial

from pwflow.model.frontend import (
    WANTS,
    CheckRequest,
    CheckResult,
    Deferred,
    Ending,
    Expanded,
    Fresh,
    ResourceGrant,
    RuleSpec,
    Stale,
    TaskBatch,
    TaskSpec,
)
from pwflow.state.records import DIGEST, Output, Success, Unfinished, lasting_id
from tests.simulation.workflow import FILE, LATER, NAMED, OPTIONAL, Task, files_behind
from tests.simulation.world import World


class Prepared:
    attachments = ()

    def __init__(self, task: Task, inputs: list[Task], work: dict) -> None:
        self.task = task
        self.inputs = inputs
        self.work = work
        self.earlier: Unfinished | None = None
        """The task's start record before this attempt, and before any that it is a copy of."""
        self.rivals = [self]
        """All attempts that share its start record."""

    def show(self) -> str:
        return self.task.name


class FrontEnd:
    def __init__(self, world: World, folder, targets: list[Task]) -> None:
        self._targets = targets
        self._declared = 0
        self._world = world
        self._folder = folder
        self._records = folder.records
        self._is_slow = world.random.random() < 0.33
        self.tasks: list[Task] = []
        """By their ids."""
        self._ids: dict[Task, int] = {}
        self.abandoned_tasks: set[Task] = set()
        self.unexpanded: set[Task] = set()
        self._versions: dict[Task, int] = {}
        """What each finished file holds, or held before it was deleted."""

    def plan(self) -> TaskBatch:
        return TaskBatch(*self._add(self._targets))

    def _add(self, roots: list[Task]) -> tuple[list[TaskSpec], list[int]]:
        """Specs for the tasks that have none yet, each after its dependencies, and the ids of `roots`."""
        first = len(self.tasks)
        for task in roots:
            self._number(task)
        new = self.tasks[first:]
        wanted = {dep for task in new if task.kind == NAMED or self._is_missing(task) for dep in task.deps}
        return [self._spec(task, task in wanted) for task in new], [self._ids[task] for task in roots]

    def _number(self, task: Task) -> None:
        if task not in self._ids:
            for dep in task.deps:
                self._number(dep)
            self._ids[task] = len(self.tasks)
            self.tasks.append(task)

    def _is_missing(self, task: Task) -> bool:
        return task.kind == FILE and not task.temp and task not in self._world.disk

    def _spec(self, task: Task, wanted: bool) -> TaskSpec:
        if task.kind == LATER:
            self.unexpanded.add(task)
        rule = RuleSpec(
            ("simulated", 1),
            task.family,
            group=not task.has_action,
            stands_for_inputs=task.kind != FILE,
            tolerant=task.kind == OPTIONAL,
            priority=task.priority,
            retries=task.retries,
            steal=task.steal,
            may_copy=task.may_copy,
            is_timed=task.may_copy and self._world.random.random() < 0.6,
        )
        is_sure = not self._folder.is_detached and self._is_missing(task) and task.name not in self._records.started
        sure_request = task.request if is_sure and all(dep.kind == FILE and not dep.temp for dep in task.deps) else None
        deps, outputs = [self._ids[dep] for dep in task.deps], [task.name] * (task.kind == FILE)
        is_later = task.kind == LATER
        return TaskSpec(
            self._ids[task], task.name, rule, deps, outputs, task.seconds, sure_request, is_later, task.temp, wanted
        )

    def check(self, requests: Sequence[CheckRequest], deadline: float) -> list[CheckResult]:
        """A slow front end answers only some of the requests, and those after a wait."""
        if not self._is_slow:
            return [self._check(self.tasks[spec.id], wanted) for spec, _, wanted in requests]
        random = self._world.random
        return [
            Deferred(partial(self._check, self.tasks[spec.id], wanted), [("input", 1, 1)] * random.randrange(2), int)
            for spec, _, wanted in requests[: random.randint(1, len(requests))]
        ]

    def _check(self, task: Task, wanted: bool) -> CheckResult:
        world = self._world
        if task in self.unexpanded:
            self.unexpanded.remove(task)
            world.check_whole(self.files_read_by(task), task)
            world.reached["later expanded"] += 1
            return Expanded(*self._add(task.late))
        if not task.has_action:
            return Fresh()
        if task.kind == FILE and self._is_fresh(task):
            present = task in world.disk
            if not present:
                world.reached["temp revived" if wanted else "temp dormant"] += 1
            if present or not wanted:
                return Fresh(present)
        unfinished = self._records.unfinished([task.name]) if self._folder.dead_runs else None
        seconds = task.seconds / 2 if task.family == "b" else None
        return Stale("it is stale", task.request, seconds, unfinished and self._folder.orphan_of(unfinished))

    def _is_fresh(self, task: Task) -> bool:
        records = self._records
        if task.name in records.started or not (task.temp or task in self._world.disk):
            return False
        if records.done.get(task.name, "")[:DIGEST] != self._digest(task, self.files_read_by(task)):
            return False
        self._versions[task] = int(records.success([task.name]).outputs[0].content, 16)
        return True

    def _digest(self, task: Task, inputs: list[Task]) -> str:
        return f"{task.content(tuple(self._versions.get(file) for file in inputs)):0{DIGEST}x}"

    def files_read_by(self, task: Task) -> list[Task]:
        return files_behind(task.deps, self.abandoned_tasks) if task.deps else []

    def inputs(self, spec: TaskSpec) -> list[tuple[str, int, None]]:
        return [("source", 1, None), *((file.name, 300, None) for file in self.files_read_by(self.tasks[spec.id]))]

    def action(self, spec: TaskSpec, grant: ResourceGrant) -> Prepared:
        task = self.tasks[spec.id]
        inputs = self.files_read_by(task)
        command = [str(grant.mem), " ".join(grant.gpus), *(file.name for file in inputs)]
        work = {"action": {"command": command}, "outputs": {"paths": () if grant.rank else spec.outputs}}
        if task.request.resumes or "advanced" in task.mishaps:
            work["outputs"]["checkpoint"] = "checkpoint"
        if "late" in task.mishaps:
            work["awaited"] = [("input", 1, 1)]
        if task.request.nodes > 1:
            holds = bool(grant.rank) and not task.has_replicas
            work["member"] = {"rank": grant.rank, "folder": "/tmp/x", "holds": holds, "replica": task.has_replicas}
        prepared = Prepared(task, inputs, work)
        if work["outputs"]["paths"]:
            self._record_start(prepared, grant)
        return prepared

    def _record_start(self, prepared: Prepared, grant: ResourceGrant) -> None:
        task, policy = prepared.task, prepared.work["outputs"]
        prepared.earlier = latest = self._records.unfinished(policy["paths"])
        host = "several" if grant.others else grant.remote_host
        if grant.original:
            prepared.earlier, prepared.rivals = grant.original.earlier, grant.original.rivals
            prepared.rivals.append(prepared)
            host = f"{latest.host},{host}"
        if prepared.earlier and prepared.earlier.has_partial_outputs:
            policy["partial_outputs"], policy["stale_folders"] = {task.name: None}, prepared.earlier.private
        private = list(latest.private) if latest and latest.has_partial_outputs else []
        if task.may_copy:
            policy["private"] = f"{self._folder.run}-{grant.attempt_id}"
            private.append(policy["private"])
        run = self._folder.run
        ids = [
            *(latest.attempts if grant.original else ()),
            *(lasting_id(run, n) for n in (grant.attempt_id, *grant.others)),
        ]
        self._records.put_unfinished(Unfinished(run, host, policy["paths"], {}, private, "started", (), ids))

    def needs(self) -> list[tuple[str, str, str]]:
        new, self._declared = self.tasks[self._declared :], len(self.tasks)
        return [(task.name, str(task.version), WANTS) for task in new if task.kind == FILE]

    def recorded_elsewhere(self, keys: set[str]) -> None:
        for task in self.tasks:
            if task.name in keys and (record := self._records.success([task.name])):
                self._versions[task] = int(record.outputs[0].content, 16)

    def record_keys(self, spec: TaskSpec) -> Sequence[str]:
        return spec.outputs

    def may_want_more(self) -> bool:
        return False

    def command(self) -> str:
        return str([task.name for task in self._targets])

    def basis_of(self, prepared: Prepared) -> list[str]:
        return [self._digest(prepared.task, prepared.inputs), str(list(map(self._world.mtimes.get, prepared.inputs)))]

    def adopt(self, spec: TaskSpec, grant: ResourceGrant, record: Unfinished) -> Prepared | None:
        task = self.tasks[spec.id]
        work = {"action": {"command": [task.name]}, "outputs": {"paths": spec.outputs, "checkpoint": "checkpoint"}}
        prepared = Prepared(task, self.files_read_by(task), work)
        return prepared if record.handover["basis"] == self.basis_of(prepared) else None

    def accepts(self, prepared: Prepared, result: dict, record: Unfinished) -> bool:
        return True

    def finished(self, prepared: Prepared, ending: Ending, result: dict | None) -> None:
        task, records = prepared.task, self._records
        if task.kind != FILE or ending == "lost":
            return
        if ending == "succeeded":
            size, mtime, content, link = result["stamps"][0]
            self._versions[task] = int(content, 16)
            outputs = [Output(task.name, size, mtime, content, link, content, True)]
            records.put_success(self._digest(task, prepared.inputs), Success("", {}, [], outputs, {}, None, None))
        elif ending != "withdrawn" or len(prepared.rivals) > 1:
            state = "cleared" if ending == "cleared" else "ended"
            records.put_unfinished(records.unfinished([task.name])._replace(state=state))
        elif prepared.earlier:
            records.put_unfinished(prepared.earlier)
        else:
            records.withdraw(task.name)

    def abandoned(self, spec: TaskSpec) -> None:
        self.abandoned_tasks.add(self.tasks[spec.id])

    def deletion(self, spec: TaskSpec) -> Callable[[], None]:
        return partial(self._world.delete, self.tasks[spec.id])

    def unseen_results(self) -> list:
        return [("result", 1, 1)] * self._is_slow
