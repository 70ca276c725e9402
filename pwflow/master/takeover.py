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
from pwflow.master.handover import NAMED, key_of
from pwflow.model.frontend import CheckResult, PreparedAction, ResourceGrant, Stale, TaskSpec
from pwflow.model.paths import show_name
from pwflow.model.resources import CORE, Request
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import KILLING, WORKING
from pwflow.state import lingering
from pwflow.state.records import Unfinished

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
    is_stopping = takes_room = False
    is_watched = False  # True if this run has seen it running

    def __init__(self, record: Unfinished) -> None:
        self.record = record
        self.key = record.outputs[0]


class Takeover:
    def __init__(self, context: MasterContext, tasks: Tasks, attempts: Attempts) -> None:
        assert context.files
        self._context, self._tasks, self._attempts = context, tasks, attempts
        self._folder, self._records, self._files = context.folder, context.folder.records, context.files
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
            if self._folder.command_of(run) == self._files.command():
                self._ours.add(run)
        for record in self._records.all_unfinished() if new else ():
            if record.run in new and record.state == "started":
                self._orphans[record.outputs[0]] = Orphan(record)

    def _occupy(self, orphan: Orphan) -> None:
        """Keep what the orphan uses from the tasks of this run."""
        record, specs = orphan.record, self._context.registry.specs
        if (about := record.handover) and orphan.record.run in self._ours and self._may_run(orphan):
            is_here = self._folder.is_from_here(record.run)
            hosts = (n for n, spec in enumerate(specs) if spec.name == about["host"] and (is_here or not spec.is_local))
            uses = tuple((name, units) for name, units in about["uses"])
            request = Request(cores=about["cores"], mem=about["mem"], uses=uses)
            self._context.post(m.Occupied(orphan.key, next(hosts, None), request, about["gpus"]))
            orphan.takes_room = True

    def _vacate(self, orphan: Orphan) -> None:
        if orphan.takes_room:
            orphan.takes_room = False
            self._context.post(m.Vacated(orphan.key))

    def _worker_of(self, orphan: Orphan) -> lingering.LingeringWorker | None:
        handover = orphan.record.handover
        return self._workers[orphan.record.run].get(handover["worker"]) if handover else None

    def _may_run(self, orphan: Orphan) -> bool:
        record, worker = orphan.record, self._worker_of(orphan)
        if not (worker and record.handover):  # a worker ends what needs a master before it says what it holds
            number = int(record.attempts[0].rpartition(".")[2]) if record.attempts else 0
            return any(worker.may_run(number) for worker in self._workers[record.run].values())
        if worker.is_over and not (worker.is_swept or record.handover["id"] in worker.results):
            return self._folder.lease_left(record.run) > 0
        return worker.may_run(record.handover["id"])

    @property
    def has_strangers(self) -> bool:
        """Whether orphans of another command may be running, and reading any temp."""
        return any(each.record.run not in self._ours and self._may_run(each) for each in self._orphans.values())

    def has_orphan(self, task: TaskSpec) -> bool:
        return self._orphan_of(task) is not None

    def _orphan_of(self, task: TaskSpec) -> Orphan | None:
        if not task.outputs:
            return next(filter(None, (self._orphans.get(key_of(task, run)) for run in self._ours)), None)
        record = self._records.unfinished(task.outputs) if self._orphans else None
        orphan = self._orphans.get(record.outputs[0]) if record else None
        return orphan if orphan and record and record.attempts == orphan.record.attempts else None

    def screen(self, task: TaskSpec, stale: Stale) -> CheckResult | None:
        """Returns None if the task has to wait."""
        orphan = self._orphan_of(task)
        if orphan is None:
            return stale
        orphan.task, record = task, orphan.record
        if (about := record.handover) and not orphan.is_stopping:
            cores, remote = -(-about["cores"] // CORE), "" if self._is_local(orphan) else about["host"]
            grant = ResourceGrant(about["id"], about["number"], about["host"], remote, False, cores, about["mem"], ())
            with self._context.background:
                orphan.prepared = self._files.adopt(task, grant._replace(gpus=about["gpus"]), record)
        if not orphan.prepared:
            self._stop(orphan, "its action or inputs are no longer those that are wanted")
        elif self._may_run(orphan) and (worker := self._worker_of(orphan)) and worker.held is None:
            self._note(f"{show_name(task.name)} waits to hear from run {record.run}, whose master is gone")
        self._follow(orphan)
        return None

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
            lingering.ask_to_stop(record.run, int(record.attempts[0].rpartition(".")[2]))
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
        if not any(spec.awaits_expansion and not status(spec.id).is_done for spec in specs):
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
        is_left = any(each.task or (each.is_stopping and self._may_run(each)) for each in self._orphans.values())
        return is_left and self._context.clock() < self._gives_up_at

    def _follow(self, orphan: Orphan) -> None:
        record, worker, task = orphan.record, self._worker_of(orphan), orphan.task
        now = self._records.unfinished(record.outputs)
        if not now or (now.attempts, now.state) != (record.attempts, "started"):  # a rival has dealt with it
            return self._drop(orphan)
        number = record.handover["id"] if record.handover else 0
        result = worker.results.get(number) if worker else None
        may_run = self._may_run(orphan)
        if task and orphan.prepared and worker and (result or (may_run and worker.has_missed_master)):
            if orphan.attempt is None:
                self._next_id += 1
                orphan.attempt = self._attempts.adopt(
                    self._start_of(self._next_id, task, record), orphan.prepared, record
                )
            for output in worker.printed.pop(number, ()):
                with suppress(ValueError, LookupError):
                    self._attempts.show_adopted(orphan.attempt, output["stream"], binascii.a2b_base64(output["data"]))
        orphan.is_watched |= may_run
        if may_run:
            return
        self._vacate(orphan)
        if task or orphan.is_stopping:
            self._conclude(orphan, self._checked(orphan, result))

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
                is_accepted = result["cause"] == "ok" and self._files.accepts(prepared, result, record)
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
        if not task.outputs:
            self._context.post(m.UpToDate(task.id))
            return
        self._tasks.count_as_run(task.id)
        check, stamps = self._context.scheduler.check_of(task.id), result.get("stamps", ())
        files = [(path, *stamp[:2]) for path, stamp in zip(prepared.work["outputs"]["paths"], stamps, strict=True)]
        may_lag = orphan.is_watched and not self._is_local(orphan)
        self._tasks.await_files(files if may_lag else [], lambda _: self._tasks.asked.append(check))

    def _drop(self, orphan: Orphan) -> None:
        del self._orphans[orphan.key]
        self._vacate(orphan)
        if orphan.attempt:
            self._attempts.end_adopted(orphan.attempt, None, again=True)
        if orphan.task and self._context.scheduler.state == WORKING:
            self._tasks.asked.append(self._context.scheduler.check_of(orphan.task.id))
