"""One run of the real master, with a simulated loop, disk and state folder in place of the machine's own."""

import os
import signal
from collections.abc import Callable
from contextlib import nullcontext, suppress
from math import ceil, inf
from types import SimpleNamespace

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.copy_table import CopyIfSmall, CopyTable
from pwflow.config.settings import Settings
from pwflow.data.storage import Storage, StorageContext
from pwflow.master.context import MasterIO, open_storage
from pwflow.master.master import Master
from pwflow.scheduler.messages import HostShape, Policy
from pwflow.state.journal import RUN, Journal
from pwflow.state.records import Output, Records, Unfinished
from tests.simulation.batch_system import BatchSystem
from tests.simulation.frontend import FrontEnd
from tests.simulation.network import Network
from tests.simulation.referee import Referee, WatchedScheduler
from tests.simulation.storage import RandomStorage
from tests.simulation.worker import sweep
from tests.simulation.workflow import LIMITS
from tests.simulation.world import GRACE, HEARTBEAT, SILENCE, Violation, World

_QUEUES = ("critical", "lifo", "fifo", "lifo-hrf")
_COPY_POLICIES = (None, None, CopyIfSmall(2), CopyTable((0,), (0,), ((3,),)))
_LONGEST_RUN = 2000.0
_NO_SINK = None  # simulated tasks print nothing


class Killed(BaseException):
    """Unwinds the master's stack. What the master does on the way out has no effect, as after a real kill."""


class SimulatedLoop:
    """A turn lets the world go on until something reaches the master."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._gives_up_at = world.now + _LONGEST_RUN
        self._ends_at = 0.0
        self.signal_handlers: dict[int, Callable] = {}
        self.is_closed = False

    def turn(self, timeout: float = 60.0) -> None:
        world = self._world
        self._ends_at = world.now + max(timeout, 1e-6)
        while not self.is_closed and world.advance(self._ends_at):
            pass
        if self.is_closed:
            raise Killed
        if world.now > self._gives_up_at:
            raise Violation("hang: the run does not end")

    def wake(self, callback: Callable, *arguments: object) -> None:
        """Call the master's code. It takes a moment to wake, so that it often finds several things to do."""
        if not self.is_closed:
            self._ends_at = min(self._ends_at, self._world.now + 0.002)
            callback(*arguments)

    def call_later(self, delay: float, callback: Callable) -> None:
        world = self._world
        world.at(ceil((world.now + delay) / world.timer_grain) * world.timer_grain, self.wake, callback)

    def in_thread(self, work: Callable, done: Callable) -> None:
        self._world.within(0.05, self.wake, lambda: done(work(), None))

    def on_signal(self, number: int, callback: Callable) -> None:
        self.signal_handlers[number] = callback

    def close(self) -> None:
        self.is_closed = True


class NoBackground(nullcontext):
    """The front end takes no simulated time, so no second thread has to turn the loop."""

    start = stop = staticmethod(int)


class SimulatedDisk:
    def __init__(self, world: World) -> None:
        self._world = world

    def shows(self, file: object) -> bool:
        return self._world.random.random() < 0.8

    def differs(self, output: Output) -> bool:
        made = int(output.content, 16)
        return self._world.disk.get(self._world.workflow.by_name[output.path], made) != made

    def has_caught_up(self, output: Output) -> bool:
        return True


class VolatileJournal(Journal):
    """The real journal in a real file. It only notes how much of that would be on disk."""

    synced_size = 0

    def flush(self, sync: bool = False) -> None:
        super().flush()
        if sync:
            self.synced_size = os.path.getsize(self.path)


class SimulatedFolder:
    """Stands in for `StateFolder`, whose lock and sweep need a real clock and real processes."""

    is_detached, lingering_runs = False, frozenset()
    lock = SimpleNamespace(path="lock", is_held=True, has_turn=True, has_company=False)

    def __init__(self, world: World, journal_path: str) -> None:
        self._world = world
        self.run = f"run{len(world.ended_runs)}"
        self.journal = VolatileJournal(journal_path)
        self.journal.open()
        self.journal.flush(sync=True)
        self.records = Records(self.journal)
        open_runs = list(self.journal.tables[RUN])
        for machine in world.machines:
            if machine.is_local:
                sweep(machine, [run + "." for run in open_runs])
        unfinished = {record.run for record in self.records.all_unfinished() if record.state == "started"}
        self.dead_runs = self.runs_to_sweep = [run for run in open_runs if run in unfinished]

    def orphan_of(self, record: Unfinished) -> tuple[str, float] | None:
        if record.state != "started" or record.run not in self.dead_runs:
            return None
        hosts = ",".join(filter(None, record.host.split(",")))
        left = self._world.ended_runs[record.run] + SILENCE - self._world.now
        return (hosts, left) if hosts and left > 0 else None

    def open_run(self) -> None:
        self.journal.put(RUN, self.run, "{}")

    def close_run(self) -> None:
        self.journal.remove(RUN, self.run)

    def mark_synced(self, but: list[str]) -> None:
        self.journal.mark_synced(but)

    def back_up_starts(self) -> None:
        """No one deletes the simulated journal, so it needs no backup."""

    def cut_power(self) -> bool:
        """Lose the journal from some byte on that was not synced. Return whether anything written was lost."""
        self.journal.abandon()
        size = os.path.getsize(self.journal.path)
        os.truncate(self.journal.path, kept := self._world.random.randint(self.journal.synced_size, size))
        return kept < size


class Run:
    def __init__(
        self, world: World, folder, on_failure: str, validate_every: int, loop=None, targets=None, linger=0.0
    ) -> None:
        """With `targets`, the run is one of a `SharedHistory`."""
        self._world = world
        random = world.random
        world.lost_files.clear()
        self.loop = loop or SimulatedLoop(world)
        self._folder, self.name = folder, folder.run
        self.front = FrontEnd(world, folder, targets or world.workflow.targets)
        self.network = Network(world, self)
        self.batch_system = BatchSystem(world, self)
        self.referee = Referee(world, self, validate_every)
        self.storage: RandomStorage | None = None
        self.has_ended = self.has_succeeded = False
        self._open_attempts: set[int] = set()
        settings = Settings(
            queue=random.choice(_QUEUES),
            on_failure=on_failure,
            host_failures=random.choice((0, 1, 2)),
            limit=tuple(LIMITS.items()),
            affinity=random.random() < 0.9,
            steal=random.random() < 0.8,
            heartbeat=HEARTBEAT,
            grace=GRACE,
            linger=linger,
        )
        io = MasterIO(
            clock=world.clock,
            make_loop=lambda: self.loop,
            make_background=lambda *_: NoBackground(),
            disk=SimulatedDisk(world),
            open_storage=self._open_storage,
            make_launcher=self.network.attach,
            start_submitter=self.batch_system.attach,
            make_scheduler=self._make_scheduler,
        )
        front, cluster = self.front, self._cluster()
        self._master = Master(front, cluster, settings, self._folder, _NO_SINK, self._on_log_event, int, front, io)

    def _cluster(self) -> Cluster:
        hosts = []
        for machine in self._world.machines:
            if machine.lifetime == inf and not machine.only_local_tasks:
                sizes = (machine.cores, machine.mem, len(machine.gpus)) if self._world.random.random() < 0.5 else ()
                launcher = "local" if machine.is_local else "ssh"
                hosts.append(HostSpec(machine.name, *sizes, labels=machine.labels, launcher=launcher))
        return Cluster(tuple(hosts), pools=self.batch_system.pools())

    def _make_scheduler(self, hosts: list[HostShape], policy: Policy) -> WatchedScheduler:
        """Some policies would need a file or staged storage to be chosen through the settings."""
        world, random = self._world, self._world.random
        policy = policy._replace(lookahead=random.random() < 0.15)
        if world.workflow.has_atomic_tasks and random.random() < 0.9:
            policy = policy._replace(speculate=True, from_the_start=random.choice(_COPY_POLICIES))
        world.note("a run begins:", policy._replace(from_the_start=type(policy.from_the_start).__name__))
        self.scheduler = WatchedScheduler(hosts, policy, self.referee, stories=world.log is not None)
        return self.scheduler

    def _open_storage(self, context: StorageContext) -> Storage:
        self.registry = context.registry
        if self._world.has_rivals or self._world.random.random() < 0.4:
            return open_storage(context)
        self.storage = RandomStorage(self._world, self, context)
        return self.storage

    def _on_log_event(self, event: dict) -> None:
        if event["event"] == "attempt_started":
            self._open_attempts.add(event["id"])
            if "taken_from" in event:
                self._world.reached["taken over"] += 1
                self.referee.started.append(self.front.tasks[event["node"]])
        elif event["event"] == "task_waits":
            self._world.note(self.name, event["text"].partition(", pid")[0])
            self._world.reached["waits for a rival" + "'s end" * ("uses it" in event["text"])] += 1
        elif event["event"] == "note" and event["text"].startswith("stopping"):
            self._world.reached["orphan stopped"] += 1
        elif event["event"] in ("attempt_ended", "attempt_withdrawn"):
            self._open_attempts.discard(event["id"])
        elif event["event"] == "host_lost" and "its worker sent" in event["cause"]:
            raise Violation(f"{event['host']} is dropped, since {event['cause']}")

    def play(self, close_folder: Callable | None = None) -> None:
        """Returns when the master has ended or has been killed."""
        try:
            with suppress(Killed):
                report = self._master.run()
                (close_folder or self._folder.journal.close)()
                self.end()
                self.referee.check_nothing_is_left()
                if self._open_attempts:
                    raise Violation(f"the log has no end for the attempts {sorted(self._open_attempts)}")
                if report.error and not report.error.message.startswith("no host is left"):
                    raise Violation(f"the run stops, since {report.error}")
                self.has_succeeded = not (report.error or report.signal or report.target_lost)
        finally:
            self._folder.journal.abandon()

    def end(self) -> None:
        self.has_ended = True
        self._world.ended_runs[self._folder.run] = self._world.now
        for worker in list(self.network.workers.values()):
            self.network.give_up(worker)

    def kill(self) -> None:
        self.loop.close()
        self.end()
        self._world.reached["journal tail lost"] += self._folder.cut_power()

    def forget_grants(self) -> None:
        """A master that is killed revokes nothing, though its stack is unwound here."""
        if handovers := self._master._handovers:
            handovers._grants.clear()

    def interrupt(self) -> None:
        self.loop.wake(self.loop.signal_handlers[signal.SIGINT])

    def drain(self, host: HostSpec) -> None:
        """What `pwflow --drain` asks for."""
        if host.name in self.registry.present:
            self.loop.wake(self.registry.drain, self.registry.present[host.name], "it was asked to")
