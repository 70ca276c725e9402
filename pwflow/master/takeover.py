"""Takes over the attempts that have outlived the master of a detached run: its *orphans*.

A task with an orphan waits for it, as for a rival's attempt. If the orphan does the work that is wanted now, it is
logged as this run's and its success is recorded. Otherwise it is stopped, and the task is checked again.
"""

from __future__ import annotations

import binascii
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING

from pwflow.cluster import validation
from pwflow.master.context import MasterContext
from pwflow.master.handover import NAMED, named_key
from pwflow.model.frontend import CheckResult, PreparedAction, ResourceGrant, Stale, TaskSpec
from pwflow.model.paths import show_name
from pwflow.model.resources import CORE, Request
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import KILLING, WORKING
from pwflow.state import lingering
from pwflow.state.records import HandoverPart, Unfinished, lasting_id

if TYPE_CHECKING:
    from pwflow.master.attempts import Attempts, OpenAttempt
    from pwflow.master.tasks import Tasks
    from pwflow.remote.wire.messages import AttemptResult

_FIRST_ID = 10**9  # the ids that orphans have in this run's log lie beyond any that the scheduler gives out
_LOOK_EVERY = 0.2
_LAST_WAIT = 5.0


class Orphan:
    task: TaskSpec | None = None  # the task that waits for it
    prepared: PreparedAction | None = None  # set if it is adopted
    attempt: OpenAttempt | None = None  # set once it is in this run's log
    is_stopping = False
    is_watched = False  # True if this run has seen it running

    def __init__(self, record: Unfinished) -> None:
        self.record = record
        self.key = record.outputs[0]
        self.ids = [int(each.rpartition(".")[2]) for each in record.attempts]
        self.room: list[str] = []  # the keys under which its parts occupy this run's hosts
        about = record.handover
        self.parts: list[HandoverPart] = [about, *about.get("members", ()), *about.get("copies", ())] if about else []


class Takeover:
    def __init__(self, context: MasterContext, tasks: Tasks, attempts: Attempts) -> None:
        self._context, self._tasks, self._attempts = context, tasks, attempts
        self._folder, self._records, self._front = context.folder, context.folder.records, context.front
        self._workers: dict[str, dict[str, lingering.LingeringWorker]] = {}  # by their runs and their names
        self._orphans: dict[str, Orphan] = {}
        self._ours: set[str] = set()  # the dead runs that had this run's command
        self._next_id = _FIRST_ID
        self._next_look = self._next_touch = 0.0
        self._gives_up_at = inf
        self._find_orphans()
        for orphan in () if context.scheduler.hosts.cores else self._orphans.values():
            self._occupy(orphan)

    def _find_orphans(self) -> None:
        """Also those of a rival that dies during this run."""
        new = self._folder.lingering_runs - self._workers.keys()
        for run in new:
            now = self._folder.lock.now
            self._workers[run] = {name: lingering.LingeringWorker(name, now) for name in lingering.granted(run)}
            if self._folder.command_of(run) == self._front.command():
                self._ours.add(run)
        for record in self._records.all_unfinished() if new else ():
            if record.run in new and record.state == "started":
                self._orphans[record.outputs[0]] = Orphan(record)

    def _occupy(self, orphan: Orphan) -> None:
        """Keep what the orphan uses from the tasks of this run."""
        record, specs = orphan.record, self._context.registry.specs
        if (about := record.handover) and orphan.record.run in self._ours and self._may_run(orphan):
            is_here, uses = self._folder.is_from_here(record.run), tuple((name, units) for name, units in about["uses"])
            for part in orphan.parts:
                hosts = (
                    n for n, spec in enumerate(specs) if spec.name == part["host"] and (is_here or not spec.is_local)
                )
                is_charged = part is about or "copies" in about
                request = Request(cores=part["cores"], mem=part["mem"], uses=uses if is_charged else ())
                orphan.room.append(key := lasting_id(record.run, part["id"]))
                self._context.post(m.Occupied(key, next(hosts, None), request, part["gpus"]))

    def _vacate(self, orphan: Orphan) -> None:
        while orphan.room:
            self._context.post(m.Vacated(orphan.room.pop()))

    def _workers_of(self, orphan: Orphan) -> list[tuple[int, lingering.LingeringWorker]]:
        """The id of each part, with its worker. The file of one that its master had given up is gone."""
        workers = self._workers[orphan.record.run]
        for name in {part["worker"] for part in orphan.parts} - workers.keys():
            workers[name] = lingering.LingeringWorker(name)
        return [(part["id"], workers[part["worker"]]) for part in orphan.parts]

    def _may_run(self, orphan: Orphan) -> bool:
        run = orphan.record.run
        if not orphan.parts:  # a worker ends what needs a master before it says what it holds
            return any(worker.may_run(number) for worker in self._workers[run].values() for number in orphan.ids or [0])
        has_lease = self._folder.lease_left(run) > 0
        return any(
            worker.may_run(number)
            or (has_lease and worker.is_over and not (worker.is_swept or number in worker.results))
            for number, worker in self._workers_of(orphan)
        )

    @property
    def has_strangers(self) -> bool:
        """Whether orphans of another command may be running, and reading any temp."""
        return any(each.record.run not in self._ours and self._may_run(each) for each in self._orphans.values())

    def has_orphan(self, task: TaskSpec) -> bool:
        return self._orphan_of(task) is not None

    def _orphan_of(self, task: TaskSpec) -> Orphan | None:
        if not (keys := self._front.record_keys(task)):
            return next(filter(None, (self._orphans.get(named_key(task, run)) for run in self._ours)), None)
        record = self._records.unfinished(keys) if self._orphans else None
        orphan = self._orphans.get(record.outputs[0]) if record else None
        return orphan if orphan and record and record.attempts == orphan.record.attempts else None

    def screen(self, task: TaskSpec, stale: Stale) -> CheckResult | None:
        """Returns None if the task has to wait."""
        orphan = self._orphan_of(task)
        if orphan is None:
            return stale
        orphan.task, record = task, orphan.record
        if record.handover and not orphan.is_stopping:
            orphan.prepared = self._adopt(orphan, task, record.handover)
        if not orphan.prepared:
            self._stop(orphan, "its action or inputs are no longer those that are wanted")
        elif self._may_run(orphan) and all(worker.held is None for _, worker in self._workers_of(orphan)):
            self._note(f"{show_name(task.name)} waits to hear from run {record.run}, whose master is gone")
        self._follow(orphan)
        return None

    def _adopt(self, orphan: Orphan, task: TaskSpec, part: HandoverPart) -> PreparedAction | None:
        assert orphan.record.handover
        number, host, cores = orphan.record.handover["number"], part["host"], -(-part["cores"] // CORE)
        remote = "" if self._is_local(orphan) else host
        grant = ResourceGrant(part["id"], number, host, remote, False, cores, part["mem"], part["gpus"])
        with self._context.background:
            return self._front.adopt(task, grant, orphan.record)

    def _is_local(self, orphan: Orphan) -> bool:
        return not orphan.record.host and self._folder.is_from_here(orphan.record.run)

    def _note(self, text: str) -> None:
        self._context.emit({"event": "note", "text": text})

    def _stop(self, orphan: Orphan, why: str | None) -> None:
        record, was_stopping, orphan.is_stopping = orphan.record, orphan.is_stopping, True
        if was_stopping or not self._may_run(orphan):
            return
        name = show_name(orphan.key.removeprefix(f"{NAMED}{record.run}:"))
        try:
            for number in orphan.ids:
                lingering.ask_to_stop(record.run, number)
        except OSError as error:
            self._note(f"{name} is still running for run {record.run}, which cannot be stopped: {error.strerror}")
        else:
            if why:
                self._note(f"stopping {name}, which run {record.run} has left running, since {why}")

    def look(self) -> None:
        """Call in the run's turn."""
        now, context = self._context.clock(), self._context
        self._find_orphans()
        if now < self._next_look or not self._orphans:
            return
        self._next_look = now + _LOOK_EVERY
        for workers in self._workers.values():
            for worker in workers.values():
                worker.refresh()
        if context.scheduler.state == KILLING:
            self._stop_all()
        elif any(not (each.task or each.is_stopping) for each in self._orphans.values()):
            self._stop_unplanned()
        for orphan in list(self._orphans.values()):
            self._follow(orphan)
        if now > self._next_touch:
            self._next_touch = now + min(context.settings.heartbeat, context.settings.linger / 4)
            for run in {
                each.record.run for each in self._orphans.values() if each.task or each.record.run in self._ours
            }:
                lingering.keep_wanted(run)

    def _stop_unplanned(self) -> None:
        specs, status = self._tasks.specs, self._context.scheduler.task_status
        if not (
            self._front.may_want_more() or any(spec.awaits_expansion and not status(spec.id).is_done for spec in specs)
        ):
            planned = {self._orphan_of(spec) for spec in specs if not spec.outputs or spec.name in self._orphans}
            for orphan in self._orphans.values():
                if orphan not in planned and not orphan.task and orphan.record.run in self._ours:
                    self._stop(orphan, "the workflow no longer asks for it")

    def _stop_all(self) -> None:
        self._gives_up_at = min(self._gives_up_at, self._context.clock() + self._context.settings.grace + _LAST_WAIT)
        for orphan in self._orphans.values():
            if orphan.task or orphan.record.run in self._ours:
                self._stop(orphan, None)

    def has_work_left(self, is_killing: bool) -> bool:
        """For a run whose own attempts are over. It sees to the end those that it has adopted or is stopping."""
        if is_killing:
            self._stop_all()
        else:
            self._stop_unplanned()
        if self._context.clock() < self._gives_up_at:
            return any(each.task or (each.is_stopping and self._may_run(each)) for each in self._orphans.values())
        # Their hosts do not answer. Their start records stay, so the next run deals with them.
        for orphan in self._orphans.values():
            if orphan.attempt:
                self._attempts.end_adopted(orphan.attempt, None, again=True)
            orphan.attempt = orphan.prepared = None
        return False

    def _follow(self, orphan: Orphan) -> None:
        record, workers, task = orphan.record, self._workers_of(orphan), orphan.task
        now = self._records.unfinished(record.outputs)
        if not now or (now.attempts, now.state) != (record.attempts, "started"):  # a rival has dealt with it
            return self._drop(orphan)
        may_run = self._may_run(orphan)
        if (
            task
            and orphan.prepared
            and any(n in each.results or (may_run and each.has_missed_master) for n, each in workers)
        ):
            if orphan.attempt is None:
                self._next_id += 1
                orphan.attempt = self._attempts.adopt(
                    self._start_of(self._next_id, task, record), orphan.prepared, record
                )
            for output in [output for number, worker in workers for output in worker.printed.pop(number, ())]:
                with suppress(ValueError, LookupError):
                    self._attempts.show_adopted(orphan.attempt, output["stream"], binascii.a2b_base64(output["data"]))
        if task and task.id in self._tasks.killed:
            self._stop(orphan, None)
        orphan.is_watched |= may_run
        if may_run:
            return
        self._vacate(orphan)
        if task or orphan.is_stopping:
            self._conclude(orphan, self._checked(orphan, self._result_of(orphan)))

    def _result_of(self, orphan: Orphan) -> AttemptResult | None:
        """A success is that of rank 0 or of the copy that has published. Otherwise a failure of any part tells why."""
        results = [worker.results.get(number) for number, worker in self._workers_of(orphan)]
        is_gang = "members" in (orphan.record.handover or ())
        for at, result in enumerate(results[:1] if is_gang else results):
            if result and result["cause"] == "ok":
                if at and orphan.task and orphan.prepared and orphan.attempt:
                    orphan.prepared = self._adopt(orphan, orphan.task, orphan.parts[at])
                    orphan.attempt.prepared = orphan.prepared or orphan.attempt.prepared
                    orphan.attempt.host = orphan.parts[at]["host"]
                return result
        failures = [result for result in results if result and result["cause"] != "ok"]
        return min(failures, key=lambda result: result["cause"] == "cancelled", default=None)

    @staticmethod
    def _start_of(number: int, task: TaskSpec, record: Unfinished) -> m.Start:
        """The start that the scheduler would have made, on no host of this run."""
        about = record.handover
        assert about
        share = about["cores"], about["mem"], tuple(about["gpus"])
        return m.Start(number, task, about["number"], -1, *share, 0, 1, False, None, False, False, None, ())

    def _checked(self, orphan: Orphan, result: AttemptResult | None) -> AttemptResult | None:
        if result and orphan.prepared:
            with suppress(ProtocolError):
                validation.check(result)
                validation.check_against({"slot": {"may_defer": True}, **orphan.prepared.work}, result)  # type: ignore[typeddict-item]
                return result
        return None

    def _conclude(self, orphan: Orphan, result: AttemptResult | None) -> None:
        record, task, prepared, context = orphan.record, orphan.task, orphan.prepared, self._context
        if task and prepared and result and orphan.attempt:
            with context.background:
                is_accepted = result["cause"] == "ok" and self._front.accepts(prepared, result, record)
            retries = context.scheduler.policy.retries if task.rule.retries is None else task.rule.retries
            # One that failed before this run began is redone, as any task that the last run left failed.
            has_failed = result["cause"] not in ("ok", "cancelled", "late") and orphan.is_watched and not retries
            if is_accepted or result["cause"] != "ok":
                self._attempts.end_adopted(orphan.attempt, result, again=not has_failed)
                orphan.attempt = None
            if is_accepted:
                self._check_result(orphan, task, prepared, result)
            elif has_failed:
                context.post(m.CheckFailed(task.id, None))
            if is_accepted or has_failed:
                orphan.task = None
        if orphan.key.startswith(NAMED + record.run):
            self._records.withdraw(orphan.key)
        elif record.handover and self._records.unfinished(record.outputs):
            self._folder.note_ended(record)
        self._drop(orphan)

    def _check_result(self, orphan: Orphan, task: TaskSpec, prepared: PreparedAction, result: AttemptResult) -> None:
        """Its outputs may have been deleted or edited while no master was there."""
        if not self._front.record_keys(task):
            self._context.post(m.UpToDate(task.id))
            return
        self._tasks.count_as_run(task.id)
        check, stamps = self._context.scheduler.check_of(task.id), result.get("stamps", ())
        files = [(path, *stamp[:2]) for path, stamp in zip(prepared.work["outputs"]["paths"], stamps, strict=True)]
        files += [(path, *stamp[:2]) for path, stamp in result.get("watched", {}).items() if stamp]
        may_lag = orphan.is_watched and not self._is_local(orphan)
        self._tasks.await_files(files if may_lag else [], lambda _: self._tasks.asked.append(check))

    def _drop(self, orphan: Orphan) -> None:
        del self._orphans[orphan.key]
        self._vacate(orphan)
        if orphan.attempt:
            self._attempts.end_adopted(orphan.attempt, None, again=True)
        if orphan.task and self._context.scheduler.state == WORKING:
            self._tasks.asked.append(self._context.scheduler.check_of(orphan.task.id))
