"""The master's loop: it turns what happens into events for the core, and performs what the core answers."""

from __future__ import annotations

import os
from collections import Counter, deque
from collections.abc import Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.cluster.autoscale.provisioning import Provisioning
from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.spec import Cluster
from pwflow.config.settings import Settings
from pwflow.data.tracking import Data
from pwflow.errors import PwflowError, show_place
from pwflow.master.attempts import Attempts
from pwflow.master.checks import BackgroundLoop, Checks
from pwflow.master.interrupts import Interrupts
from pwflow.master.policy import policy_of
from pwflow.master.races import why_no_copies
from pwflow.master.recording import AttemptLog, GraphRecorder, Output, Sink
from pwflow.master.safeguards import Safeguards
from pwflow.model.frontend import CheckResult, DeclaredFiles, Expanded, Fresh, FrontEnd, Stale, TaskId, TaskSpec
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, WORKING, Scheduler
from pwflow.state.folder import StateFolder, cannot_write

if TYPE_CHECKING:
    from pwflow.data.transfers import Transfers
    from pwflow.software.readiness import SoftwareReadiness


_LOG_DELAY = 0.25
_MOST_RETURNS = 1000


class Master:
    def __init__(
        self,
        front: FrontEnd,
        cluster: Cluster,
        settings: Settings,
        folder: StateFolder,
        sink: Sink,
        emit: Callable[..., object],
        flush_log: Callable[[], object],
        files: DeclaredFiles | None = None,
    ) -> None:
        self._front = front
        self._files = files
        self._is_open_ended = self._expects_tasks = False
        self._cluster = cluster
        self._settings = settings
        self._folder = folder
        self._emit = emit
        self._flush_log = flush_log
        self.loop = loop = Loop()
        self._events: deque[m.Event] = deque()
        self._host_registry = host_registry = HostRegistry(cluster, lambda event: emit(**event), self._events.append)
        policy = policy_of(settings, lookahead=cluster.storage == "staged")
        retries = (not cluster.is_one_host) if settings.retry is None else settings.retry
        self.core = Scheduler(host_registry.shapes, policy._replace(retries=retries))
        witness = os.path.relpath(folder.lock.path)
        self._connections = Connections(
            loop, host_registry.cluster, settings, self, folder.run, witness, folder.dead_runs
        )
        self._tasks: list[TaskSpec] = []
        self._recorder = GraphRecorder(emit)
        self._transfers: Transfers | None = None
        self._data = data = Data(
            loop,
            front,
            files,
            cluster,
            host_registry,
            settings,
            folder.journal,
            self._connections.send,
            self._stop,
            self._open_transfers,
            self.core,
        )
        self._background = background = BackgroundLoop(loop, settings.heartbeat)
        self._safeguards = Safeguards(loop, self._connections, folder, settings.file_wait, cluster.is_one_host)
        self.checks = Checks(loop, front, files, settings.file_wait, self._checked, self._warn, data, background)
        self._output = Output(loop, self._connections, sink)
        self._readiness: SoftwareReadiness | None = None
        self.log = AttemptLog(emit, host_registry.specs, data, self._software)
        self.attempts = attempts = Attempts(
            front,
            self._connections,
            data,
            settings,
            self.log,
            host_registry,
            self._software,
            self._safeguards,
            background,
            self.core.has_running_partners,
        )
        self.interrupts = Interrupts(loop, settings.grace, self._events.append, self._connections.drop_all, emit)
        self._provisioning = Provisioning(self._connections, host_registry, self.interrupts, self._stop)
        self.error: PwflowError | None = None
        """What stopped the run, other than a task."""
        self.failed: list[str] = []
        self.excused: list[str] = []
        self._found_fresh: set[TaskId] = set()
        self._returns: Counter[int | None] = Counter()
        """For each connection, how often it has handed tasks back since it last ran one."""
        self._lock_checked_at = monotonic()
        self._performers: dict[type, Callable[[Any], object]] = {
            m.Check: self.checks.ask,
            m.Start: self._start,
            m.Began: lambda action: attempts.began(action.start),
            m.Recall: attempts.recall,
            m.Cancel: attempts.cancel,
            m.Verdict: attempts.verdict,
            m.Dismiss: attempts.dismiss,
            m.Accept: self._accept,
            m.Reject: attempts.reject,
            m.Withdraw: lambda action: attempts.withdraw(action.start),
            m.Fail: self._fail,
            m.Abandon: self._abandon,
            m.Delete: lambda action: self.checks.delete(action.task),
            m.Connect: lambda action: self._connections.connect(action.host),
            m.Retire: lambda action: emit(
                "host_retired", host=host_registry.specs[action.host].name, failures=action.failures
            ),
            m.Drained: lambda action: data.when_emptied(action.host, lambda: self._provisioning.drained(action)),
            m.GiveUp: lambda _: self._stop(host_registry.no_host_left()),
        }
        self.host_up = host_registry.host_up

    def finished_tasks(self) -> list[TaskId]:
        return [task.id for task in self._tasks if self.core.task_status(task.id).is_done]

    def run(self) -> None:
        self._background.start()
        try:
            self._folder.open_run()
            self._write_log()
            self._provisioning.open()
            self._performers |= self._provisioning.performers
            self._handle(self._plan())
            self._is_open_ended = self._expects_tasks
            if self._settings.speculate and (why := why_no_copies(self._tasks, self._cluster)):
                self._warn(why)
            while self._step():
                deadline = self.core.deadline()
                busy = self._events or (self.checks.has_work and self._is_working())
                self.loop.turn(0 if busy else 60 if deadline is None else deadline - monotonic())
            self._tidy_up()
        except BaseException:
            self._connections.drop_all("the master is stopping")
            raise
        finally:
            self._background.stop()
            self._safeguards.record_syncs()
            self._connections.close(sweep=self.interrupts.signal is not None)
            self._provisioning.close()
            self._data.close()
            if self._transfers:
                self._transfers.close()
            self.loop.close()
            if saving := self.core.savings():
                self._emit("savings", **saving._asdict())
            self._recorder.close()
        if not self._connections.may_have_orphans:
            self._folder.close_run()

    def _plan(self) -> m.Planned:
        tasks, targets, self._expects_tasks = self._front.plan()
        return m.Planned(self._add(tasks), targets, self._expects_tasks)

    def _take_new_tasks(self) -> None:
        expected = self._expects_tasks
        if self._is_open_ended and ((planned := self._plan()).tasks or planned.more != expected):
            self._events.append(planned)

    def call_off(self, tasks: Sequence[TaskId], kill: bool) -> None:
        """Those that have not begun are abandoned. With `kill`, so are the others."""
        self._take_new_tasks()
        self._events.extend(m.Unwanted(task, kill) for task in tasks)

    def _open_transfers(self) -> Transfers:
        if self._transfers is None:
            from pwflow.data.transfers import Transfers

            self._transfers = Transfers(self.loop, self._connections.send, self._settings.heartbeat)
        return self._transfers

    def _software(self) -> SoftwareReadiness:
        if self._readiness is None:
            from pwflow.software.readiness import SoftwareReadiness

            self._readiness = SoftwareReadiness(
                self.loop, self._connections, self._host_registry, self._settings, self._open_transfers
            )
            self._performers |= self._readiness.performers
            self._provisioning.busy_hosts = self._readiness.busy_hosts
        return self._readiness

    def _is_working(self) -> bool:
        return self.core.state == WORKING and not self.interrupts.signal

    def _step(self) -> bool:
        """Returns whether the run goes on."""
        self._check_lock()
        self._take_new_tasks()
        while self._events:
            self._handle(self._events.popleft())
        if (lost := self._data.catch_up()) and not (self.error or self.interrupts.signal):
            temps = [task for task in lost.tasks if self._tasks[task].temp and task not in lost.wanted]
            unneeded = {task for task in temps if not self.core.task_status(task).is_wanted}
            self.log.total += len(lost.tasks) - len(unneeded)
            self._found_fresh |= unneeded
            self._handle(lost)
        self.checks.work(self._is_working)
        self._handle(m.Tick(monotonic()))
        self._check_lock()  # again, since user code may have taken any time
        try:
            self._folder.journal.flush(sync=bool(self.attempts.unsynced))
        except OSError as error:
            self._stop(cannot_write(error))
        if self.error:
            self._events.extend(map(m.Returned, self.attempts.hold_back()))
        self.attempts.send()
        if self.core.state != OVER or self._data.has_work_left():
            return True
        return bool(self._readiness and not self.interrupts.signal and self._readiness.has_work_left())

    def _check_lock(self) -> None:
        if monotonic() - self._lock_checked_at > self._settings.heartbeat:
            self._lock_checked_at = monotonic()
            if not self._folder.lock.is_held:
                raise PwflowError("this run's lock is gone: .pwflow/ was removed, or another pwflow has taken over")

    def _tidy_up(self) -> None:
        """The user, and the next run, will look at the results from here, so wait until they can be seen."""
        self._safeguards.await_syncs(lambda: self.interrupts.signal)
        self.error = self._safeguards.check_outputs_at_risk(self._tasks, self.attempts.ran) or self.error
        is_shared = self._host_registry.all_share_the_folder
        unseen = self._files.unseen_results() if self._files and is_shared and not self.error else []
        looked: list[object] = []
        if unseen:
            self.checks.await_files(unseen, looked.append)
        self._data.inquiry.ask()
        while self.checks.deleting or not self._data.inquiry.is_idle or (unseen and not looked):
            if self.interrupts.signal and not self.checks.deleting:
                break
            self.loop.turn()

    def _write_log(self) -> None:
        self._recorder.flush()
        self.log.transcript.flush()
        self._flush_log()
        self.loop.call_later(_LOG_DELAY, self._write_log)

    def _handle(self, event: m.Event) -> None:
        for action in self.core.handle(event):
            self._performers[type(action)](action)

    def _stop(self, error: PwflowError) -> None:
        if self.error is None:
            self.error = error
            self._events.appendleft(m.Stop("wait"))

    def _warn(self, text: str) -> None:
        self._emit("warning", text=text)

    def _add(self, tasks: Sequence[TaskSpec]) -> Sequence[TaskSpec]:
        nodes = tasks
        self._tasks += tasks
        self._recorder.added(nodes)
        self._data.added(nodes)
        self.log.total += sum(not node.rule.group for node in nodes)
        return nodes

    def _checked(self, node: TaskSpec, outcome: CheckResult) -> None:
        if isinstance(outcome, Stale):
            self.log.reasons[node.id] = outcome.reason
            if node.id in self._found_fresh:  # a temp that is needed after all
                self._found_fresh.remove(node.id)
                self.log.total += 1
            fence = self._host_registry.fence(node, *outcome.orphan) if outcome.orphan else None
            self._handle(m.MustRun(node.id, outcome.request, outcome.seconds, fence, *self._data.nearness(node)))
        elif isinstance(outcome, Fresh):
            if not (node.rule.group or node.id in self._found_fresh):
                self._found_fresh.add(node.id)
                self._recorder.up_to_date.append(node.id)
                self.log.total -= 1
            self._handle(m.UpToDate(node.id, outcome.present))
        elif isinstance(outcome, Expanded):
            grew = m.Grew(node.id, self._add(outcome.tasks), outcome.deps)
            self._tasks[node.id] = node._replace(deps=[*node.deps, *outcome.deps])
            self._recorder.grew(node, grew.deps)
            self._handle(grew)
        elif isinstance(outcome, PwflowError):
            self._handle(m.CheckFailed(node.id, str(outcome) if outcome.place != node.rule.place else outcome.message))

    def _start(self, action: m.Start) -> None:
        try:
            self.attempts.start(action)
        except PwflowError as error:
            self._stop(error)

    def _accept(self, action: m.Accept) -> None:
        self._recorder.took(action.start.task, self.attempts.accept(action))

    def _abandon(self, action: m.Abandon) -> None:
        self._front.abandoned(action.task)
        self._data.abandoned(action.task)
        self._recorder.abandoned.append(action.task.id)

    def _fail(self, action: m.Fail) -> None:
        node = action.task
        (self.excused if action.excused else self.failed).append(node.name)
        self._emit(
            "task_failed",
            task=node.name,
            node=node.id,
            place=show_place(node.rule.place),
            cause=action.cause,
            optional=action.excused,
        )

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        self._safeguards.host_lost(index, is_out_of_reach=safe_at is not None)
        self._host_registry.host_lost(index, cause, safe_at, for_good)

    def heard(self, index: int, message: Any) -> None:
        op = message["op"]
        if op == "ended":
            if self.attempts.owned_by(message["id"], index):
                self._data.ended(self.attempts.ended(message), message)
                if self._returns:
                    del self._returns[self._connections.number_of(index)]
        elif op == "output":
            printed = self._output.show(index, message, is_muted=message["id"] in self.attempts.speculative.beaten)
            if self.attempts.owned_by(message["id"], index):
                self.log.transcript.add(message["id"], printed)
        elif op == "finished":
            if self.attempts.owned_by(message["id"], index):
                self._events.append(self.attempts.speculative.finished(message))
        elif op == "leaving":
            self._provisioning.host_leaving(index)
        elif op == "synced":
            self._safeguards.synced(index, message)
        elif op == "visible":
            self._events.append(m.Visible(message["id"]))
        elif op == "piece" and self._transfers:
            self._transfers.heard(index, message)
        elif op.startswith("software_"):
            self._software().heard(index, message)
            if op == "software_ready":
                self.attempts.on_software_ready(index)
        elif op == "member":
            if self.attempts.owned_by(message["id"], index):
                self.attempts.member_said(message)
        elif op == "returned":
            connection = self._connections.number_of(index)
            self._returns[connection] += 1
            if self._returns[connection] > _MOST_RETURNS:
                raise ProtocolError("every task back, and ran none")
            self._events.extend(m.Returned(n) for n in reversed(message["ids"]) if self.attempts.owned_by(n, index))
        else:
            self._data.heard(index, message)
