"""The Workflowfile front end as a master uses it."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial

from pwflow.errors import PwflowError, cannot_look
from pwflow.graph.frontend import Expanded, MustRun, Read, Seat, Traits, UpToDate
from pwflow.graph.paths import key_of
from pwflow.graph.resources import Request
from pwflow.remote.stamps import times_of
from pwflow.store.folder import StateFolder
from pwflow.store.records import Output
from pwflow.workflow.building.checkpoints import prepare_checkpoint
from pwflow.workflow.building.durations import Durations
from pwflow.workflow.building.input_watch import InputWatch
from pwflow.workflow.building.inputs import Inputs
from pwflow.workflow.building.job import Job
from pwflow.workflow.building.order import Common, Order
from pwflow.workflow.building.shipping import Shipping
from pwflow.workflow.building.sightings import MASTER, Expected, Sightings
from pwflow.workflow.building.stray_copies import StrayCopies
from pwflow.workflow.building.temp_links import TempLinks
from pwflow.workflow.cleaning import remove_made
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.declaring.properties import COMPUTABLE, DEFAULTS
from pwflow.workflow.passes import Passes
from pwflow.workflow.planning.task import ABANDONED, FILE, OPTIONAL, Task
from pwflow.workflow.reruns.freshness import ALWAYS_RUNS
from pwflow.workflow.reruns.temps import sure_readers
from pwflow.workflow.study import Study


class Build:
    def __init__(self, study: Study, folder: StateFolder, say: Callable[[str], object], passes: Passes) -> None:
        self._study = study
        self._folder = folder
        self._say = say
        self._plan = study.plan
        self._records = study.records
        self._actions = study.actions
        self._freshness = study.freshness
        self._stock = study.freshness.stock
        for name in self._plan.sought:
            if key_of(name, self._plan.root) not in self._records.done:
                say(f"no task makes {name} yet, so each `later` is asked for it in turn")
        self._passes = passes
        self._watch = InputWatch(study, passes.changed)
        self.made_elsewhere: set[Task] = set()
        self._sightings = Sightings()
        self._inputs = Inputs(study)
        self._common = Common(study, folder.run)
        self._temp_links = TempLinks(study)
        self._stray_copies = StrayCopies(study, say)
        self._has_temps = False
        self._timeouts: dict[Task, float] = {}
        self._durations = Durations(study)

    def traits(self, tasks: Sequence[Task]) -> list[Traits]:
        temps = {task for task in tasks if task.declaration.properties.temp and task.role is FILE}
        self._has_temps |= bool(temps)
        # These temps need not wait for their reader's other inputs to say that it will run.
        wanted = {dep for reader in sure_readers(tasks) for dep in reader.deps} if self._has_temps else set()
        traits = []
        for task in tasks:
            properties = task.declaration.properties
            for name, _ in properties.uses:
                if name not in dict(self._study.settings.limit):
                    self._study.warn(
                        f"'{name}' has no limit, so it holds nothing back; set --limit {name}=N", task.place
                    )
            traits.append(
                Traits(
                    group=not task.has_action,
                    stands_for_inputs=task.role is not FILE,
                    tolerant=task.role is OPTIONAL,
                    open_gate=task in self._plan.open_gates,
                    temp=task in temps and task not in self._study.read_by_later,
                    wanted=task in wanted,
                    priority=properties.priority,
                    seconds=self._durations.expected(task) if task.has_action else 0.0,
                    family=task.declaration.site,
                    retries=properties.retry,
                    sure_request=self._sure_request(task) if task.deps else None,
                    steal=properties.steal,
                    may_copy=properties.may_copy,
                )
            )
        return traits

    def label(self, task: Task) -> str:
        return task.declaration.output[0] if task.wildcards else task.name

    def is_timed(self, task: Task) -> bool:
        return self._durations.is_timed(task)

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
            if key not in (producer.makes if producer else self._stock.tokens):  # a directory, or a file in one
                return None
        if os.path.lexists(task.name) or (self._records.started and self._records.unfinished(task.makes)):
            return None
        return self._actions.request(task, 1)

    def unseen(self, task: Task) -> list[Expected]:
        if not (task.deps and self._sightings.any_from_others(MASTER)):
            return []
        return self._sightings.unseen(self._looked_into(task), MASTER)

    def _looked_into(self, task: Task) -> list[Task]:
        if task in self._plan.open_gates:
            return task.file_deps()
        if not (task.has_action and (self._plan.registry.has_directories or self._plan.directories)):
            return []
        self._plan.flatten(task)
        if not self._plan.directories.keys().isdisjoint(task.reads):
            return task.file_deps()
        inside = (key for key in task.reads if key not in self._stock.tokens and self._stock.is_source(key))
        return list({producer: None for key in inside if (producer := self._plan.producers.get(key))})

    def unseen_results(self) -> list[Expected]:
        return self._sightings.results()

    def reading_ahead(self, task: Task) -> Callable[[], object] | None:
        if not task.has_action:
            return None
        if task.parts:
            self._plan.flatten(task)
        has_directory = task.output != task.makes and any(path[-1] == "/" for path in task.output)
        if not (has_directory or (task.reads and self._stock.has_unread(task.reads))):
            return None
        record = self._records.success(task.makes)
        recorded = {entry[0]: entry for entry in self._records.load_inputs(record.inputs)} if record else {}
        sources = [key for key in task.reads if self._stock.is_source(key)]

        def read() -> None:
            for key in sources:
                self._stock.state(key, recorded.get(key))
            if has_directory:
                self._freshness.stamped[task] = [times_of(key) for key in task.makes]

        return read

    def check(self, task: Task, attempt: int, wanted: bool) -> UpToDate | MustRun | Expanded:
        """Call `reading_ahead` first."""
        if task.deps and self._sightings.any_from_others(MASTER):
            self._sightings.seen(self._looked_into(task), MASTER)
        if task in self._plan.open_gates:
            return Expanded(*self._study.expand(task))
        if not task.has_action:
            return UpToDate(True)
        try:
            reason, orphan = ALWAYS_RUNS, None
            if task.role is FILE:
                verdict = self._freshness.judge(task, wanted)
                if not verdict.reasons:
                    if not verdict.present and len(task.makes) > 1:  # part of a temp is of no use
                        remove_made(self._records.success(task.makes))
                    if self._has_temps and verdict.present and (record := self._records.success(task.makes)):
                        self._temp_links.note(task, record.outputs)
                    return UpToDate(verdict.present)
                reason = "; ".join(verdict.reasons)
                if verdict.same_again:
                    self._freshness.revived.add(task)
                if self._folder.dead_runs and (unfinished := self._records.unfinished(task.makes)):
                    orphan = self._folder.orphan_of(unfinished)
            self._stock.joint_token(task.reads)  # stamps the inputs before it starts, and raises for one that is gone
            if task.parts:
                self._study.validation.check(task)
            properties = task.declaration.properties
            if properties.timeout and (timeout := self._actions.computed(task, "timeout", attempt)):
                self._timeouts[task] = timeout
            seconds = properties.time and self._actions.computed(task, "time", attempt)
            request = self._actions.request(task, attempt)
            if seconds and seconds != request.time:  # it is a function of `t`
                request = request._replace(time=seconds)
            return MustRun(reason, request, seconds, orphan)
        except OSError as error:
            raise cannot_look(error) from None

    def start(self, task: Task, seat: Seat) -> Job:
        properties, kind = task.declaration.properties, Order
        if properties.nodes:
            from pwflow.workflow.building.member_order import MemberOrder

            kind = MemberOrder
        try:
            if properties.checkpoint and not seat.rank and (moved_to := prepare_checkpoint(self._study, task)):
                self._say(f"{task.name} starts anew; its checkpoint is now {moved_to}")
            self._stray_copies.clear_inputs(task)
            order = kind(self._common, task, seat, self._timeouts.get(task))
            job = Job(order, self._watch, self._note_made)
        except OSError as error:
            raise PwflowError(f"cannot prepare {task.name}: {error}", task.place) from None
        host = seat.remote_host
        if task.deps and self._sightings.any_from_others(host):
            if awaited := self._sightings.unseen(task.file_deps(), host):
                job.order["awaited"] = awaited
        return job

    def _note_made(self, task: Task, outputs: list[Output], seat: Seat, same_again: bool) -> None:
        host = seat.remote_host
        if not same_again:
            self._freshness.remade.add(task)
            if task in self._freshness.revived:
                self._passes.held_temps[task.name] = task.makes
        if host:
            self.made_elsewhere.add(task)
        for output in outputs:
            self._study.mentions.forget(output.path)
        if self._has_temps:
            self._temp_links.note(task, outputs, is_from_other_host=bool(host))
        if not seat.is_alone:
            if task.deps:
                self._sightings.seen(task.file_deps(), host)
            self._sightings.written(task, outputs, host)

    def reads(self, task: Task) -> Sequence[Read]:
        return self._inputs.of(task)

    def made_bytes(self, task: Task) -> int | None:
        record = self._records.success(task.makes)
        return sum(output.size for output in record.outputs) if record else None

    def shipping(self) -> Shipping:
        self._common.shipping = Shipping(self._study)
        return self._common.shipping

    def abandon(self, task: Task) -> None:
        task.status = ABANDONED

    def deletion(self, task: Task) -> Callable[[], object]:
        if task.name in self._passes.held_temps:
            return self._temp_links.unless_linked(task, lambda: self._passes.unneeded.add(task.name))
        self._sightings.deleted(task)
        return self._temp_links.unless_linked(task, partial(remove_made, self._records.success(task.makes)))
