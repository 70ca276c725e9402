"""The master's loop: it turns what happens into events for the scheduler, and carries out the scheduler's actions.

The master decides nothing itself. Each turn of `run` is one `_step`, and then a wait for hosts, timers and threads.
`_performers` says which part carries out each action but Start, and `heard` which gets each message from a worker.
"""

from __future__ import annotations

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from pwflow.cluster.connections import Connections
from pwflow.cluster.provisioning import Provisioning
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.spec import Cluster
from pwflow.config.settings import Settings
from pwflow.data.storage import StorageContext
from pwflow.errors import PwflowError
from pwflow.master.attempts import Attempts
from pwflow.master.context import MasterContext, MasterIO
from pwflow.master.output import Sink
from pwflow.master.safeguards import Safeguards
from pwflow.master.tasks import Tasks
from pwflow.model.frontend import DeclaredFiles, FrontEnd, TaskId, TaskSpec
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, WORKING
from pwflow.state.folder import StateFolder
from pwflow.state.lock import lock_is_gone

if TYPE_CHECKING:
    from pwflow.data.transfers import Transfers
    from pwflow.master.digests import HostDigests
    from pwflow.master.handover import Handovers
    from pwflow.master.rivals import Rivals
    from pwflow.remote.wire.messages import FromWorker, SoftwareReport
    from pwflow.software.builds import SoftwareReadiness
    from pwflow.state.events import Emit

_CHECK_SLICE = 0.01
"""The seconds that one step may spend on checks."""
_LOG_DELAY = 0.25
_LAST_WAIT = 5.0  # the seconds beyond the grace period that an interrupted run waits for its hosts
_REAL_IO = MasterIO()


class RunReport(NamedTuple):
    """How a run has gone. Tasks are given by their names."""

    ran: Sequence[str] = ()
    """The tasks that succeeded, in the order in which they ended."""
    failed: Sequence[str] = ()
    excused: Sequence[str] = ()
    """The tasks that failed, but that no target needed."""
    due: int = 0
    """The number of tasks that have run or would have had to."""
    target_lost: bool = False
    signal: int | None = None
    error: PwflowError | None = None
    """What stopped the run, other than a task or a signal."""


class Master:
    def __init__(
        self,
        front: FrontEnd,
        cluster: Cluster,
        settings: Settings,
        folder: StateFolder,
        sink: Sink,
        emit: Emit,
        flush_log: Callable[[], object],
        files: DeclaredFiles | None = None,
        io: MasterIO = _REAL_IO,
    ) -> None:
        self._cluster, self._settings, self._folder, self._files = cluster, settings, folder, files
        self._emit, self._flush_log, self._clock = emit, flush_log, io.clock
        self._events: list[m.Event] = []
        self._error: PwflowError | None = None
        self._expects_tasks = self._asks_for_tasks = False
        self._lock_checked_at = io.clock()
        self._may_linger = bool(settings.linger and cluster.storage == "shared")
        self._rivals: Rivals | None = None
        self._handovers: Handovers | None = None
        self._transfers: Transfers | None = None
        self._software: SoftwareReadiness | None = None
        self._digests: HostDigests | None = None

        self.loop = loop = io.make_loop()
        post = self._events.append
        self._registry = registry = HostRegistry(cluster, emit, post, io.clock)
        retries = (not cluster.is_one_host) if settings.retry is None else settings.retry
        policy = m.policy_of(settings, lookahead=cluster.storage == "staged")
        policy = policy._replace(retries=retries, limits=(*policy.limits, *cluster.limits))
        self._scheduler = scheduler = io.make_scheduler(registry.shapes, policy)
        witness, dead_runs = os.path.relpath(folder.lock.path), folder.runs_to_sweep
        self._connections = connections = Connections(
            loop, registry.cluster, settings, self, folder.run, witness, dead_runs, io.make_launcher, io.clock
        )
        journal, send, transfers, stop = folder.journal, connections.send, self._open_transfers, self._stop
        self._storage = storage = io.open_storage(
            StorageContext(loop, settings, cluster, registry, front, files, journal, scheduler, send, transfers, stop)
        )
        self._background = io.make_background(loop, settings.heartbeat)
        self._context = context = MasterContext(
            front, files, cluster.is_one_host, settings, folder, io.clock, loop, io.disk, self._background,
            registry, connections, storage, scheduler, post, emit, stop,
        )  # fmt: skip
        self._tasks = tasks = Tasks(context)
        self._safeguards = Safeguards(context)
        self._attempts = attempts = Attempts(context, tasks, self._safeguards, sink, self._open_software)
        self._interrupts = Interrupts(context)
        self._provisioning = Provisioning(connections, registry, self._interrupts, stop, io.start_submitter)
        tasks.pools_for = self._provisioning.pools_for
        self._performers: dict[type, Callable[[Any], object]] = {
            m.Check: tasks.asked.append,
            m.Fail: tasks.fail,
            m.Abandon: tasks.abandon,
            m.Delete: tasks.delete,
            m.Began: attempts.began,
            m.Recall: attempts.recall,
            m.Cancel: attempts.cancel,
            m.Verdict: attempts.give_verdict,
            m.Accept: attempts.accept,
            m.Reject: attempts.reject,
            m.Withdraw: attempts.withdraw,
            m.Dismiss: attempts.dismiss,
            m.Connect: lambda action: connections.connect(action.host),
            m.Retire: self._retire,
            m.Drained: lambda action: storage.evacuate(action.host, lambda: self._provisioning.drained(action)),
            m.GiveUp: lambda _: self._stop(registry.no_host_left()),
        }
        self.host_up = registry.host_up
        self.await_files = tasks.await_files

    def run(self) -> RunReport:
        """Returns when no process of the run is left, or none that can be reached."""
        self._background.start()
        try:
            self._begin()
            while self._step():
                self.loop.turn(self._time_to_wait())
            self._await_results()
        except BaseException:
            self._connections.drop_all("the master is stopping")
            raise
        finally:
            self._close()
        if not self._connections.may_have_orphans:
            self._folder.close_run()
        return self.report()

    def report(self) -> RunReport:
        """Also for a run that has ended with an exception."""
        tasks, is_lost, signal = self._tasks, self._scheduler.target_lost, self._interrupts.signal
        return RunReport(self._attempts.ran, tasks.failed, tasks.excused, tasks.due, is_lost, signal, self._error)

    def done_tasks(self) -> list[TaskId]:
        """The tasks that have succeeded, or were found to be up to date."""
        return self._scheduler.done_tasks()

    def call_off(self, tasks: Sequence[TaskId], kill: bool) -> None:
        """Abandon those of these tasks that have not begun, and with `kill` the others too."""
        if kill and tasks:
            self._interrupts.die_at_shutdown()
            self._tasks.killed.update(tasks)
        self._take_new_tasks()
        self._events += [m.Unwanted(task, kill) for task in tasks]

    def _begin(self) -> None:
        self._folder.open_run()
        self._write_log()
        self._provisioning.open()
        self._performers |= self._provisioning.performers
        planned = self._tasks.plan()
        self._expects_tasks = self._asks_for_tasks = planned.more
        self._handle(planned)
        if self._settings.speculate and (why := _why_no_copies(planned.tasks, self._cluster)):
            self._emit({"event": "warning", "text": why})

    def _step(self) -> bool:
        """Tell the scheduler what has happened, and send what it starts. Return whether the run goes on."""
        self._check_lock()
        if self._asks_for_tasks:
            self._take_new_tasks()
        lock = self._folder.lock
        if lock.has_turn and not (self._rivals or lock.has_company or self._folder.lingering_runs):
            return self._decide()
        if not self._rivals:
            from pwflow.master.rivals import Rivals

            self._rivals = self._tasks.rivals = Rivals(self._context, self._tasks, self._attempts)
        # A run that is interrupted starts nothing, so it need not wait for a rival that may be stopped or slow.
        if not (self._rivals.begin_turn(has_work=self._time_to_work() <= 0) or self._interrupts.signal):
            return True
        goes_on = self._decide() or self._rivals.has_work_left(self._interrupts.signal is not None)
        if not self._tasks.deleting:  # a newcomer must not count on a temp that is about to go
            self._folder.give_turn()
        return goes_on

    def _decide(self) -> bool:
        if self._folder.is_detached and self._may_linger:
            from pwflow.master.handover import Handovers

            self._may_linger, self._handovers = False, Handovers(self._context, self._attempts)
        while events := self._events[:]:
            self._events.clear()
            self._handle(*self._handovers.with_tokens(events) if self._handovers else events)
        if self._safeguards.accepted:
            self._safeguards.take_accepted()
        if (lost := self._storage.catch_up()) and not (self._error or self._interrupts.signal):
            self._tasks.note_lost(lost)
            self._handle(lost)
        deadline = self._clock() + _CHECK_SLICE
        while self._has_checks() and self._clock() < deadline:
            self._handle(*self._tasks.check_some(deadline))
        self._handle(m.Tick(self._clock()))
        self._check_lock()  # again, since the user's code may have taken any time
        if self._handovers:
            with self._background:
                self._handovers.update()
        self._attempts.flush_journal()
        if self._handovers:  # what outlives this master must be in its log, or --status would not show it
            self._tasks.log.flush()
            self._flush_log()
        if self._error:
            self._attempts.hold_back()
        self._attempts.send()
        if self._scheduler.state != OVER or self._storage.has_work_left():
            return True
        digests = None if self._error or self._scheduler.target_lost else self._digests
        return not self._interrupts.signal and any(part and part.has_work_left() for part in (self._software, digests))

    def _handle(self, *events: m.Event) -> None:
        for kind, actions in groupby(self._scheduler.handle(*events), type):
            if kind is m.Start:
                self._attempts.start(cast("Iterable[m.Start]", actions))
            else:
                for action in actions:
                    self._performers[kind](action)

    def _has_checks(self) -> bool:
        return self._tasks.has_checks and self._scheduler.state == WORKING and not self._interrupts.signal

    def _time_to_wait(self) -> float:
        return (self._rivals and self._rivals.pause()) or self._time_to_work()

    def _time_to_work(self) -> float:
        if self._events or self._has_checks():
            return 0
        deadline = self._scheduler.deadline()
        return 60 if deadline is None else deadline - self._clock()

    def _take_new_tasks(self) -> None:
        planned = self._tasks.plan()
        if planned.tasks or planned.more != self._expects_tasks:
            self._expects_tasks = planned.more
            self._events.append(planned)

    def _check_lock(self) -> None:
        if self._clock() - self._lock_checked_at > self._settings.heartbeat:
            self._lock_checked_at = self._clock()
            if not self._folder.lock.is_held:
                raise lock_is_gone()

    def _write_log(self) -> None:
        self._tasks.log.flush()
        self._attempts.transcript.flush()
        self._storage.flush()
        self._flush_log()
        self.loop.call_later(_LOG_DELAY, self._write_log)

    def _stop(self, error: PwflowError) -> None:
        if self._error is None:
            self._error = error
            self._events.insert(0, m.Stop("wait"))

    def _retire(self, action: m.Retire) -> None:
        name = self._registry.specs[action.host].name
        self._emit({"event": "host_retired", "host": name, "failures": action.failures})

    def heard(self, host: int, message: FromWorker) -> None:
        """Raises ProtocolError, which ends the connection."""
        if message["op"] == "ended":
            self._attempts.on_result(host, message)
        elif message["op"] == "output":
            self._attempts.on_output(host, message)
        elif message["op"] == "returned":
            self._attempts.on_returned(host, message)
        elif message["op"] == "finished":
            self._attempts.on_publish_request(host, message)
        elif message["op"] == "member":
            self._attempts.on_gang_progress(host, message)
        elif message["op"] == "visible":
            self._events.append(m.Visible(message["id"]))
        elif message["op"] == "synced":
            self._safeguards.on_synced(host, message)
        elif message["op"] == "digested" and self._digests:
            self._digests.heard(host, message)
        elif message["op"] == "leaving":
            self._provisioning.host_leaving(host)
        elif message["op"] == "names":
            self._storage.host_is_called(host, message["names"])
        elif message["op"] == "stranded":
            self._storage.stranded(host, message["paths"], message["count"])
        elif message["op"] == "piece" and self._transfers:
            self._transfers.heard(host, message)
        elif message["op"].startswith("software_"):
            self._open_software().heard(host, cast("SoftwareReport", message))
            if message["op"] == "software_ready":
                self._attempts.on_software_ready(host)
        else:
            raise ProtocolError(f"{message['op']!r} out of turn")

    def host_lost(self, host: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        if self._handovers:
            safe_at = self._handovers.revoke(host, safe_at)
        self._safeguards.host_lost(host, is_out_of_reach=safe_at is not None)
        self._registry.host_lost(host, cause, safe_at, for_good)

    def _open_transfers(self) -> Transfers:
        if self._transfers is None:
            from pwflow.data.transfers import Transfers

            self._transfers = Transfers(self.loop, self._connections.send, self._settings.heartbeat)
        return self._transfers

    def _open_software(self) -> SoftwareReadiness:
        if self._software is None:
            from pwflow.software.builds import SoftwareReadiness

            self._software = SoftwareReadiness(
                self.loop, self._connections, self._registry, self._settings, self._open_transfers
            )
            self._performers |= self._software.performers
            self._provisioning.busy_hosts.append(self._software.busy_hosts)
        return self._software

    def open_digests(self) -> HostDigests:
        """For a run whose hosts share the folder."""
        if self._digests is None:
            from pwflow.master.digests import HostDigests

            self._digests = HostDigests(self._context)
            self._provisioning.busy_hosts.append(self._digests.busy_hosts)
        return self._digests

    def _await_results(self) -> None:
        """The user, and the next run, will look at the results from this machine, so wait until they can be seen."""
        self._safeguards.await_syncs(lambda: self._interrupts.signal)
        try:
            self._safeguards.check_outputs_at_risk(self._tasks.with_readers, self._attempts.ran)
        except PwflowError as error:
            self._error = error
        awaited = []
        if self._files and self._registry.all_share_the_folder and not self._error:
            awaited = self._files.unseen_results()
        if awaited:
            self._tasks.await_files(awaited[:], lambda _: awaited.clear())
        while not self._storage.flush() or self._tasks.deleting or awaited:
            if self._interrupts.signal and not self._tasks.deleting:
                break
            self.loop.turn()

    def _close(self) -> None:
        self._background.stop()
        if self._digests:
            self._digests.close()
        self._safeguards.record_syncs()
        if self._handovers:
            self._handovers.close()
        self._connections.close(sweep=self._interrupts.signal is not None)
        self._provisioning.close()
        self._storage.close()
        if self._transfers:
            self._transfers.close()
        self.loop.close()
        if saving := self._scheduler.savings():
            self._emit(
                {"event": "savings", "seconds": saving.seconds, "margin": saving.margin, "unjudged": saving.unjudged}
            )
        self._tasks.log.close()


def _why_no_copies(tasks: Sequence[TaskSpec], cluster: Cluster) -> str | None:
    if not any(task.rule.may_copy or task.awaits_expansion for task in tasks):
        return "no task of this run is atomic, so --speculate has nothing to copy"
    return "this run has only one host, so --speculate can start no copy" if cluster.is_one_host else None


class Interrupts:
    """Ctrl-C, TERM and HUP. The first gives tasks their grace period, and a further Ctrl-C kills them at once."""

    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self.signal: int | None = None
        """The first one that was caught."""
        self._job: str | None = None
        self._catch(signal.SIGINT)
        self._catch(signal.SIGTERM)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            self._catch(signal.SIGHUP)

    def _catch(self, number: int) -> None:
        with suppress(ValueError):  # off the main thread, signals are left to the calling program
            self._context.loop.on_signal(number, partial(self._caught, number))

    def watch_job(self, job: str) -> None:
        """The master runs in this batch job, so TERM likely means its end. USR1 and USR2 may warn of that."""
        self._job = job
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) == signal.SIG_DFL:
                self._catch(number)

    def job_ends(self, why: str) -> None:
        self._caught(signal.SIGTERM, why)

    def die_at_shutdown(self) -> None:
        """Nobody has asked the tasks to stop then, so the next master adopts them."""
        if self._context.folder.is_detached and _is_machine_stopping():
            signal.raise_signal(signal.SIGKILL)

    def _caught(self, number: int, why: str | None = None) -> None:
        context, is_first = self._context, self.signal is None
        if not is_first and number != signal.SIGINT:
            return  # a closing terminal, `timeout` and Slurm each send theirs twice
        if number in (signal.SIGTERM, signal.SIGHUP):
            self.die_at_shutdown()
        self.signal = self.signal or number
        if self._job and number not in (signal.SIGINT, signal.SIGHUP):
            why = why or f"job {self._job} is told to stop"
            context.emit({"event": "note", "text": f"{why}; submit it again to go on from here"})
        grace = context.settings.grace if is_first else 0
        context.emit({"event": "interrupted", "signal": number, "grace": grace})
        context.post(m.Stop("kill" if is_first else "now"))
        # A host that does not answer must not keep the user waiting. Its tasks end when it finds the connection closed.
        context.loop.call_later(grace + _LAST_WAIT, lambda: context.connections.drop_all("it did not stop in time"))


def _is_machine_stopping() -> bool:
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):
        return (
            subprocess.run(["systemctl", "is-system-running"], capture_output=True, timeout=2).stdout == b"stopping\n"
        )
    return False
