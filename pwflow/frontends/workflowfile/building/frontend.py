"""The Workflowfile front end as a master uses it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from pwflow.errors import PwflowError, cannot_look
from pwflow.frontends.workflowfile.building.job import Job, prepare_checkpoint
from pwflow.frontends.workflowfile.building.order import Common, Order
from pwflow.frontends.workflowfile.building.reading import InputWatch
from pwflow.frontends.workflowfile.building.shipping import Shipping
from pwflow.frontends.workflowfile.building.upkeep import StrayCopies, TempLinks
from pwflow.frontends.workflowfile.cleaning import remove_made
from pwflow.frontends.workflowfile.declaring.declaration import COMPUTABLE, DEFAULTS, LONG_LIST
from pwflow.frontends.workflowfile.freshness.check import ALWAYS_RUNS
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.passes import Passes
from pwflow.frontends.workflowfile.planning.task import ABANDONED, FILE, OPTIONAL, Task
from pwflow.frontends.workflowfile.preview import sure_readers
from pwflow.model.frontend import (
    CheckRequest,
    CheckResult,
    Deferred,
    Ending,
    Expanded,
    Fresh,
    Read,
    ResourceGrant,
    RuleSpec,
    Stale,
    TaskBatch,
    TaskId,
    TaskSpec,
)
from pwflow.model.paths import key_of
from pwflow.model.resources import Request
from pwflow.remote.files.stamps import times_of
from pwflow.state.folder import StateFolder
from pwflow.state.records import Output

# How long a task is expected to take: as declared, else as last time, else as others of its line of the workflow.


_SAMPLES = 8


class Durations:
    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._records = loaded.records
        self._samples: dict[object, list[float]] = {}
        for task in loaded.plan.tasks if self._records.done else ():
            if task.role is FILE and len(self._samples.get(task.declaration.site, ())) < _SAMPLES:
                if (seconds := self._records.seconds(task.name)) is not None:
                    self._samples.setdefault(task.declaration.site, []).append(seconds)
        known = [seconds for samples in self._samples.values() for seconds in samples]
        self.usual = sum(known) / len(known) if known else 1.0

    def is_timed(self, task: Task) -> bool:
        return task.declaration.site in self._samples or isinstance(task.declaration.properties.time, int | float)

    def expected(self, task: Task) -> float:
        seconds = task.declaration.properties.time
        if seconds is None or callable(seconds):
            seconds = self._records.seconds(task.name)
        if seconds is None:
            samples = self._samples.get(task.declaration.site)
            seconds = sum(samples) / len(samples) if samples else self.usual
        return max(float(seconds), 1e-4)


# A task's inputs as placement needs them: their sizes, and the hosts that wrote them in earlier runs.


class Inputs:
    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self._writers: dict[Task, str | None] = {}
        self._long_lists: dict[int, tuple[object, list[Read]]] = {}
        """By the id of a list, which is kept beside the value so that the id stays its own."""

    def of(self, task: Task) -> list[Read]:
        if len(task.reads) <= LONG_LIST:
            return self._describe(task.reads) if task.reads else []
        if id(task.reads) not in self._long_lists:
            self._long_lists[id(task.reads)] = task.reads, self._describe(task.reads)
        return self._long_lists[id(task.reads)][1]

    def _describe(self, keys: tuple[str, ...]) -> list[Read]:
        state, producers = self._loaded.freshness.stat_cache.state, self._loaded.plan.producers
        return [(key, state(key)[0], self._writer(key, producers.get(key))) for key in keys]

    def _writer(self, key: str, producer: Task | None) -> str | None:
        if producer is None or (producer in self._loaded.freshness.remade and key in producer.makes):
            return None  # the master knows who wrote it
        if producer not in self._writers:
            record = self._loaded.records.success(producer.makes)
            self._writers[producer] = record.host if record else None
        return self._writers[producer]


# Which host wrote what in this run, and who has seen it since. A shared file system may show a new file late.


Expected = tuple[str, int, int]
MASTER = ""
"""As `Seat.remote_host` has it."""
_MOST_RESULTS = 1000


class Visibility:
    def __init__(self) -> None:
        self._written: dict[Task, tuple[list[Output], str]] = {}
        self._seen_on: dict[Task, set[str]] = {}
        """Besides the writer."""
        self._unread: dict[Task, None] = {}
        self._writers: set[str] = set()

    def written(self, task: Task, outputs: list[Output], host: str) -> None:
        self._written[task] = outputs, host
        self._seen_on.pop(task, None)
        self._writers.add(host)
        if host != MASTER and not task.is_temp:
            self._unread[task] = None

    def any_from_others(self, host: str) -> bool:
        return len(self._writers) > (host in self._writers)

    def unseen(self, tasks: list[Task], host: str) -> list[Expected]:
        return [
            (output.path + ("/" if path[-1] == "/" else ""), output.size, output.mtime)
            for task in tasks
            if (written := self._written.get(task)) and host != written[1] and host not in self._seen_on.get(task, ())
            for path, output in zip(task.output, written[0], strict=True)
        ]

    def seen(self, tasks: list[Task], host: str) -> None:
        for task in tasks:
            if task in self._written:
                if host != self._written[task][1]:
                    self._seen_on.setdefault(task, set()).add(host)
                self._unread.pop(task, None)

    def deleted(self, task: Task) -> None:
        self._written.pop(task, None)
        self._seen_on.pop(task, None)

    def results(self) -> list[Expected]:
        """The last files that other hosts wrote and no task has read. What a task has read, it may have moved."""
        return self.unseen(list(self._unread)[-_MOST_RESULTS:], MASTER)


class Build:
    def __init__(
        self, loaded: LoadedWorkflow, folder: StateFolder, say: Callable[[str], object], passes: Passes
    ) -> None:
        self._loaded = loaded
        self._folder = folder
        self._say = say
        self._plan = loaded.plan
        self._records = loaded.records
        self._actions = loaded.actions
        self._freshness = loaded.freshness
        self._stat_cache = loaded.freshness.stat_cache
        for name in self._plan.sought:
            if key_of(name, self._plan.root) not in self._records.done:
                say(f"no task makes {name} yet, so each `later` is asked for it in turn")
        self._passes = passes
        self._watch = InputWatch(loaded, passes.changed)
        self.made_elsewhere: set[Task] = set()
        self._visibility = Visibility()
        self._inputs = Inputs(loaded)
        self._common = Common(loaded, folder.run)
        self._temp_links = TempLinks(loaded)
        self._stray_copies = StrayCopies(loaded, say)
        self._has_temps = False
        self._timeouts: dict[Task, float] = {}
        self._durations = Durations(loaded)
        self.tasks: list[Task] = []
        """By their ids."""
        self._ids: dict[Task, TaskId] = {}
        self._rules: dict[tuple[int, str, bool], RuleSpec] = {}

    def plan(self) -> TaskBatch:
        return TaskBatch(self._specs(self._loaded.unsettled), self._ids_of(self._plan.targets))

    def _ids_of(self, tasks: Sequence[Task]) -> list[TaskId]:
        """Tasks that are plainly up to date have no id, and are left out."""
        return [self._ids[task] for task in tasks if task in self._ids]

    def _specs(self, tasks: Sequence[Task]) -> list[TaskSpec]:
        temps = {task for task in tasks if task.declaration.properties.temp and task.role is FILE}
        self._has_temps |= bool(temps)
        # These temps need not wait for their reader's other inputs to say that it will run.
        wanted = {dep for reader in sure_readers(tasks) for dep in reader.deps} if self._has_temps else set()
        specs = []
        for task in tasks:
            key = id(task.declaration), task.role, bool(task.wildcards)
            spec = TaskSpec(
                len(self.tasks),
                task.name,
                self._rules.get(key) or self._rules.setdefault(key, self._rule(task)),
                self._ids_of(task.deps) if task.deps else (),
                task.makes,
                self._durations.expected(task) if task.has_action else 0.0,
                self._sure_request(task) if task.deps else None,
                awaits_expansion=task in self._plan.open_gates,
                temp=task in temps and task not in self._loaded.read_by_later,
                wanted=task in wanted,
            )
            self._ids[task] = spec.id
            self.tasks.append(task)
            specs.append(spec)
        return specs

    def _rule(self, task: Task) -> RuleSpec:
        declaration, properties = task.declaration, task.declaration.properties
        for name, _ in properties.uses:
            if name not in dict(self._loaded.settings.limit):
                self._loaded.warn(f"'{name}' has no limit, so it holds nothing back; set --limit {name}=N", task.place)
        return RuleSpec(
            task.place,
            family=declaration.site,
            pattern=declaration.output[0] if task.wildcards and declaration.output else None,
            group=not task.has_action,
            stands_for_inputs=task.role is not FILE,
            tolerant=task.role is OPTIONAL,
            priority=properties.priority,
            retries=properties.retry,
            steal=properties.steal,
            may_copy=properties.may_copy,
            is_timed=self._durations.is_timed(task),
        )

    def _sure_request(self, task: Task) -> Request | None:
        """For a plain command whose output is missing: nothing in its order depends on how its inputs come out."""
        properties, producers = task.declaration.properties, self._plan.producers
        if task.role is not FILE or task.parts or len(task.reads) > LONG_LIST or callable(task.declaration.run):
            return None
        if properties is not DEFAULTS and (
            properties.temp
            or properties.checkpoint
            or properties.timeout
            or properties.nodes
            or any(callable(getattr(properties, name)) for name in COMPUTABLE)
        ):
            return None
        if any(dep.role is not FILE or dep.is_temp for dep in task.deps):
            return None
        for key in task.reads:
            producer = producers.get(key)
            if key not in (producer.makes if producer else self._stat_cache.tokens):  # a directory, or a file in one
                return None
        if os.path.lexists(task.name) or (self._records.started and self._records.unfinished(task.makes)):
            return None
        return self._actions.request(task, 1)

    def check(self, requests: Sequence[CheckRequest], deadline: float) -> list[CheckResult]:
        results: list[CheckResult] = []
        for spec, attempt, wanted in requests:
            task = self.tasks[spec.id]
            if unseen := self._unseen(task):
                results.append(Deferred(partial(self._read_and_check, task, attempt, wanted), unseen))
            else:
                results.append(self._read_and_check(task, attempt, wanted))
            if monotonic() > deadline:
                break
        return results

    def _read_and_check(self, task: Task, attempt: int, wanted: bool) -> CheckResult:
        if read := self._reading_ahead(task):
            return Deferred(partial(self._check, task, attempt, wanted), read=read)
        return self._check(task, attempt, wanted)

    def _unseen(self, task: Task) -> list[Expected]:
        if not (task.deps and self._visibility.any_from_others(MASTER)):
            return []
        return self._visibility.unseen(self._looked_into(task), MASTER)

    def _looked_into(self, task: Task) -> list[Task]:
        if task in self._plan.open_gates:
            return task.file_deps()
        if not (task.has_action and (self._plan.registry.has_directories or self._plan.directories)):
            return []
        self._plan.flatten(task)
        if not self._plan.directories.keys().isdisjoint(task.reads):
            return task.file_deps()
        inside = (key for key in task.reads if key not in self._stat_cache.tokens and self._stat_cache.is_source(key))
        return list({producer: None for key in inside if (producer := self._plan.producers.get(key))})

    def unseen_results(self) -> list[Expected]:
        return self._visibility.results()

    def _reading_ahead(self, task: Task) -> Callable[[], object] | None:
        if not task.has_action:
            return None
        if task.parts:
            self._plan.flatten(task)
        has_directory = task.output != task.makes and any(path[-1] == "/" for path in task.output)
        if not (has_directory or (task.reads and self._stat_cache.has_unread(task.reads))):
            return None
        record = self._records.success(task.makes)
        recorded = {entry[0]: entry for entry in self._records.load_inputs(record.inputs)} if record else {}
        sources = [key for key in task.reads if self._stat_cache.is_source(key)]

        def read() -> None:
            for key in sources:
                self._stat_cache.state(key, recorded.get(key))
            if has_directory:
                self._freshness.stamped[task] = [times_of(key) for key in task.makes]

        return read

    def _check(self, task: Task, attempt: int, wanted: bool) -> CheckResult:
        try:
            return self._judge(task, attempt, wanted)
        except PwflowError as error:
            return error

    def _judge(self, task: Task, attempt: int, wanted: bool) -> Fresh | Stale | Expanded:
        if task.deps and self._visibility.any_from_others(MASTER):
            self._visibility.seen(self._looked_into(task), MASTER)
        if task in self._plan.open_gates:
            tasks, deps = self._loaded.expand(task)
            return Expanded(self._specs(tasks), self._ids_of(deps))
        if not task.has_action:
            return Fresh(True)
        try:
            reason, orphan = ALWAYS_RUNS, None
            if task.role is FILE:
                verdict = self._freshness.judge(task, wanted)
                if not verdict.reasons:
                    if not verdict.present and len(task.makes) > 1:  # part of a temp is of no use
                        remove_made(self._records.success(task.makes))
                    if self._has_temps and verdict.present and (record := self._records.success(task.makes)):
                        self._temp_links.note(task, record.outputs)
                    return Fresh(verdict.present)
                reason = "; ".join(verdict.reasons)
                if verdict.same_again:
                    self._freshness.revived.add(task)
                if self._folder.dead_runs and (unfinished := self._records.unfinished(task.makes)):
                    orphan = self._folder.orphan_of(unfinished)
            self._stat_cache.joint_token(
                task.reads
            )  # stamps the inputs before it starts, and raises for one that is gone
            if task.parts:
                self._loaded.validation.check(task)
            properties = task.declaration.properties
            if properties.timeout and (timeout := self._actions.computed(task, "timeout", attempt)):
                self._timeouts[task] = timeout
            seconds = properties.time and self._actions.computed(task, "time", attempt)
            request = self._actions.request(task, attempt)
            if seconds and seconds != request.time:  # it is a function of `t`
                request = request._replace(time=seconds)
            return Stale(reason, request, seconds, orphan)
        except OSError as error:
            raise cannot_look(error) from None

    def action(self, spec: TaskSpec, grant: ResourceGrant) -> Job:
        task = self.tasks[spec.id]
        properties, kind = task.declaration.properties, Order
        if properties.nodes:
            from pwflow.frontends.workflowfile.building.order import MemberOrder

            kind = MemberOrder
        try:
            if properties.checkpoint and not grant.rank and (moved_to := prepare_checkpoint(self._loaded, task)):
                self._say(f"{task.name} starts anew; its checkpoint is now {moved_to}")
            self._stray_copies.clear_inputs(task)
            order = kind(self._common, task, grant, self._timeouts.get(task))
            job = Job(order, self._watch, self._note_made)
        except OSError as error:
            raise PwflowError(f"cannot prepare {task.name}: {error}", task.place) from None
        host = grant.remote_host
        if task.deps and self._visibility.any_from_others(host):
            if awaited := self._visibility.unseen(task.file_deps(), host):
                job.work["awaited"] = awaited
        return job

    def finished(self, action: Job, ending: Ending, result: dict[str, Any] | None) -> None:
        if result:
            action.accept(result)
        elif ending == "withdrawn":
            action.withdraw()
        else:
            action.reject(gone=ending != "lost", cleared=ending == "cleared")

    def _note_made(self, task: Task, outputs: list[Output], grant: ResourceGrant, same_again: bool) -> None:
        host = grant.remote_host
        if not same_again:
            self._freshness.remade.add(task)
            if task in self._freshness.revived:
                self._passes.held_temps[task.name] = task.makes
        if host:
            self.made_elsewhere.add(task)
        for output in outputs:
            self._loaded.mentions.forget(output.path)
        if self._has_temps:
            self._temp_links.note(task, outputs, is_from_other_host=bool(host))
        if not grant.is_alone:
            if task.deps:
                self._visibility.seen(task.file_deps(), host)
            self._visibility.written(task, outputs, host)

    def inputs(self, spec: TaskSpec) -> Sequence[Read]:
        return self._inputs.of(self.tasks[spec.id])

    def output_bytes(self, spec: TaskSpec) -> int | None:
        record = self._records.success(spec.outputs)
        return sum(output.size for output in record.outputs) if record else None

    def staged_paths(self) -> Shipping:
        self._common.shipping = Shipping(self._loaded, self.tasks)
        return self._common.shipping

    def abandoned(self, spec: TaskSpec) -> None:
        self.tasks[spec.id].status = ABANDONED

    def deletion(self, spec: TaskSpec) -> Callable[[], object]:
        task = self.tasks[spec.id]
        if task.name in self._passes.held_temps:
            return self._temp_links.unless_linked(task, lambda: self._passes.unneeded.add(task.name))
        self._visibility.deleted(task)
        return self._temp_links.unless_linked(task, partial(remove_made, self._records.success(task.makes)))
