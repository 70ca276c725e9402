"""A history of masters that share a folder, are killed, and take over from each other.

Here the state folder is the real one too, with its lock, turns and needs, and so is a worker's lingering. Their
files lie in memory, stamped by the simulated clock. Each master has a thread, of which only one runs at a time.
"""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from math import inf
from types import SimpleNamespace
from unittest.mock import patch

from pwflow.remote import processes
from pwflow.remote.worker import lingering as workers_side
from pwflow.remote.worker import partners, watchdog
from pwflow.state import folder, lingering, lock
from tests.simulation.history import IN_MEMORY, History
from tests.simulation.run import Killed, Run, SimulatedLoop
from tests.simulation.workflow import FILE, Task
from tests.simulation.world import HEARTBEAT, SILENCE, Violation, World

_EPOCH = 2e9 + 1e-4  # later than any real mtime, and never a whole second
_LINGER = 100.0
_LONGEST = 3000.0


class Baton:
    """Lets one thread run at a time. The one that waits lets the world go on, until some thread is due.

    That is most often itself, which saves two changes of thread.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.due: threading.Lock | None = None
        """The gate of the thread that runs next."""
        self.error: BaseException | None = None
        self._history_gate = _closed_gate()
        self._is_over: Callable[[], object] = bool
        self._until = 0.0

    def wait_for(self, is_over: Callable[[], object], until: float) -> None:
        """For the history's own thread, which also gets the errors of the others."""
        self._is_over, self._until = is_over, until
        self.wait_at(self._history_gate)
        error, self.error = self.error, None
        if error:
            raise error

    def wait_at(self, gate: "threading.Lock | None") -> None:
        """A thread that has ended gives no gate."""
        try:
            while not (self.due or self.error or self._is_over()) and self.world.advance(self._until):
                pass
        except BaseException as error:
            self.error = error
        due, self.due = self.due or self._history_gate, None
        if due is not gate:
            due.release()
            if gate:
                gate.acquire()


def _closed_gate() -> "threading.Lock":
    gate = threading.Lock()
    gate.acquire()
    return gate


class Strand(threading.Thread):
    """Runs a function that may sleep in simulated time."""

    def __init__(self, baton: Baton, function: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self._baton, self._world, self._function = baton, baton.world, function
        self._gate, self._wakes_at = _closed_gate(), inf
        self.is_over = self.is_killed = False
        self.start()
        self.wake_by(self._world.now)

    def run(self) -> None:
        self._gate.acquire()
        try:
            if not self.is_killed:
                self._function()
        except Killed:
            pass
        except BaseException as error:
            self._baton.error = error
        self.is_over = True
        self._baton.wait_at(None)

    def wake_by(self, when: float) -> None:
        if when < self._wakes_at:
            self._wakes_at = when
            self._world.at(when, self._resume, when)

    def _resume(self, when: float) -> None:
        if when == self._wakes_at and not self.is_over:
            self._baton.due = self._gate

    def sleep(self, seconds: float) -> None:
        if not self.is_killed:
            self._wakes_at = inf
            self.wake_by(self._world.now + max(seconds, 1e-6))
            self._baton.wait_at(self._gate)
        if self.is_killed:
            raise Killed

    def kill(self) -> None:
        """Its stack is unwound before anything else happens."""
        self.is_killed = True
        self._resume(self._wakes_at)


class StrandLoop(SimulatedLoop):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._strand = threading.current_thread()

    def turn(self, timeout: float = 60.0) -> None:
        self._strand.sleep(timeout)

    def wake(self, callback: Callable, *arguments: object) -> None:
        if not self.is_closed:
            self._strand.wake_by(self._world.now + 0.002)
            callback(*arguments)


class Command:
    """One `pwflow`, from its lock to its end."""

    run: Run | None = None

    def __init__(self, baton: Baton, name: str, targets: list[Task], is_detached: bool, validate_every: int) -> None:
        self._world, self.targets, self._validate_every = baton.world, targets, validate_every
        self._folder = folder.StateFolder(HEARTBEAT, self._world.note, may_share=True, run=name)
        self._folder.is_detached = is_detached
        self.strand = Strand(baton, self._play)

    def _play(self) -> None:
        self._folder.announce()
        self._keep_watch()
        self._folder.__enter__()
        world, loop = self._world, StrandLoop(self._world)
        self.run = Run(world, self._folder, "continue", self._validate_every, loop, self.targets, _LINGER)
        self.run.play(lambda: self._folder.__exit__(None))

    def _keep_watch(self) -> None:
        if not (self.strand.is_over or self.strand.is_killed):
            self._folder.lock._watch_once()
            self._world.at(self._world.now + HEARTBEAT / 2, self._keep_watch)

    def kill(self, is_silent: bool) -> None:
        """With `is_silent` its machine is lost, so that no connection is closed."""
        if run := self.run:
            for worker in run.network.workers.values() if is_silent else ():
                worker.stall(self._world.now + _LONGEST)
            run.forget_grants()
            run.loop.close()
            run.end()
            self._folder.journal.abandon()
            self._folder.journal._is_paused = True
        self.strand.kill()
        if self._folder._needs:
            self._folder._needs.file.abandon()


class SharedHistory(History):
    def play(self) -> None:
        world = self.world
        world.machines[:] = [machine for machine in world.machines if machine.lifetime == inf]
        world.timer_grain, world.has_rivals = 0.5, True
        self._names = (f"run{number:03}" for number in count())
        self._commands: list[Command] = []
        self._baton = Baton(world)
        with self._simulated_folder():
            try:
                self._rivals()
                self._edit()
                self._heirs()
                self._partners()
                self._settle()
                self._calm_runs()
                self._await(lambda: not world.processes, "a task is left after `linger`", _LINGER + 2 * SILENCE)
            finally:
                for command in self._commands:
                    if not command.strand.is_over:
                        self._kill(command, is_silent=False)

    @contextmanager
    def _simulated_folder(self) -> Iterator[None]:
        world, utime, machines = self.world, os.utime, count()

        def sleep(seconds: float) -> None:
            threading.current_thread().sleep(seconds)

        clock = SimpleNamespace(monotonic=world.clock, time=lambda: _EPOCH + world.now, sleep=sleep)
        replacements = [
            (watchdog, "monotonic", world.host_clock),
            (workers_side, "monotonic", world.host_clock),
            (partners, "monotonic", world.host_clock),
            *((module, "time", clock) for module in (lock, folder, lingering)),
            *((module, "machine_id", lambda: str(next(machines))) for module in (lock, folder, lingering)),
            (lock, "_thread", SimpleNamespace(allocate_lock=threading.Lock, start_new_thread=lambda *_: None)),
            (processes, "sweep", lambda marks: True),
            (os, "utime", lambda path: utime(path, (clock.time(),) * 2)),
            (os, "urandom", world.random.randbytes),
            (os, "environ", {}),
        ]
        with ExitStack() as stack:
            stack.callback(os.chdir, os.getcwd())
            os.chdir(stack.enter_context(tempfile.TemporaryDirectory(prefix="pwflow-folder-", dir=IN_MEMORY)))
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield

    def _start(self, targets: list[Task], is_detached: bool) -> Command:
        name = next(self._names)
        self.world.note(name, "begins", *(task.name for task in targets), "detached" * is_detached)
        self._commands.append(Command(self._baton, name, targets, is_detached, self._validate_every))
        return self._commands[-1]

    def _await(self, is_over: Callable[[], object], problem: str = "", patience: float = _LONGEST) -> None:
        try:
            self._baton.wait_for(is_over, self.world.now + patience)
            if problem and not is_over():
                raise Violation(problem)
        finally:
            self.run = next((command.run for command in reversed(self._commands) if command.run), None)

    def _kill(self, command: Command, is_silent: bool) -> None:
        command.kill(is_silent)
        self._await(lambda: command.strand.is_over, "a killed master goes on")

    def _settle(self) -> None:
        for command in self._commands:
            self._await(lambda strand=command.strand: strand.is_over, "hang: a run does not end")

    def _moment(self) -> float:
        work = sum(task.seconds for task in self._workflow.tasks)
        return self._random.random() * (4 * self.world.latency + work * self._random.choice((0.1, 0.3, 1)))

    def _rivals(self) -> None:
        """Up to four runs for some of the tasks each, of which some are struck."""
        world, random = self.world, self._random
        is_calm = random.random() < 0.5
        world.successes.clear()
        for _ in range(random.randint(2, 4)):
            targets = random.choice((self._workflow.targets, random.choices(self._workflow.files, k=3)))
            command = self._start(list(dict.fromkeys(targets)), is_detached=random.random() < 0.5)
            for _ in range(0 if is_calm else random.randrange(3)):
                world.at(world.now + self._moment(), self._strike_at, command)
            self._await(lambda: False, patience=self._moment() * random.choice((0, 0.5)))
        self._settle()
        if is_calm:
            self._check_once("by rival runs")

    def _strike_at(self, command: Command) -> None:
        if command.run and not command.run.has_ended:
            command.run.kill = lambda: command.kill(is_silent=False)
            self._strike(command.run)

    def _heirs(self) -> None:
        """A detached run whose master is killed up to three times, perhaps with an edit or a long pause in between."""
        world, random, targets = self.world, self._random, self._workflow.targets
        for machine in world.machines:
            machine.down_until = min(machine.down_until, world.now)
        self._await(lambda: not world.processes, "a task is left after `linger`", _LINGER + 5 * SILENCE)
        self._await(lambda: False, patience=3 * SILENCE)  # the last faults pass
        if random.random() < 0.8:
            world.disk.clear()
        world.successes.clear()
        is_calm = random.random() < 0.6
        for _ in range(random.randint(1, 3)):
            command = self._start(targets, is_detached=True)
            self._await(lambda command=command: command.run, "hang: the lock is not taken over")
            self._await(lambda command=command: command.strand.is_over, patience=self._moment())
            if not command.strand.is_over:
                world.note("the master is killed")
                world.reached["detached master killed"] += 1
                self._kill(command, is_silent=random.random() < 0.4)
            if not is_calm:
                self._await(lambda: False, patience=2)  # no file is deleted under a task that is about to open it
                self._edit()
            self._await(lambda: False, patience=random.choice((0, 0, 5, 40) if is_calm else (0, 5, 2 * _LINGER)))
        last = self._start(targets, is_detached=random.random() < 0.5)
        self._settle()
        if last.run.has_succeeded:
            self._check_success(last.run)
        if is_calm:
            self._check_once("across the masters' deaths")

    def _partners(self) -> None:
        """While a multi-node task or a copy runs, its master is killed, or falls silent and is heard again."""
        world, random, targets = self.world, self._random, self._workflow.targets
        if not any(task.request.nodes > 1 or task.may_copy for task in self._workflow.tasks):
            return
        self._await(lambda: not world.processes, "a task is left after `linger`", _LINGER + 5 * SILENCE)
        world.disk.clear()
        command = self._start(targets, is_detached=True)

        def has_partners() -> bool:
            return any(process.rank or process.facts.start.copy_of for process in world.processes)

        for _ in range(3):
            self._await(lambda command=command: command.strand.is_over or has_partners())
            self._await(lambda: False, patience=4 * world.latency * random.random())
            if command.strand.is_over or not command.run:
                break
            is_killed = random.random() < 0.4
            for worker in () if is_killed else command.run.network.workers.values():
                worker.stall(world.now + SILENCE * random.choice((0.6, 0.75, 0.8, 1.5)))
            if is_killed:
                self._kill(command, is_silent=random.random() < 0.4)
                if world.processes and random.random() < 0.4:
                    random.choice(world.processes).task.version += 1
            self._await(lambda: False, patience=SILENCE * random.choice((0, 1, 2)))
            command = self._start(targets, is_detached=True) if is_killed else command
        self._settle()

    def _check_once(self, how: str) -> None:
        """A temp may be needed again."""
        tasks = self._workflow.tasks
        if not any(self._workflow.cannot_run(task) for task in tasks):
            self.world.reached[f"each made once {how}"] += 1
            for task, times in self.world.successes.items():
                if times > 1 and task.kind == FILE and not task.temp:
                    raise Violation(f"{task.name} is made {times} times {how}", task)

    def _play_calmly(self) -> Run:
        command = self._start(self._workflow.targets, is_detached=False)
        self._settle()
        return command.run
