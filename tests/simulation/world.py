"""The simulated clock, disk and processes, and what must hold of them whatever the master believes."""

from collections import Counter
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from random import Random

from pwflow.model.resources import CORE
from pwflow.remote.wire.protocol import LOST_BEATS
from tests.simulation.workflow import FILE, LIMITS, Task, Workflow, random_machines

HEARTBEAT = 2.0
SILENCE = LOST_BEATS * HEARTBEAT
GRACE = 1.0
HALF_WRITTEN = None


class Violation(AssertionError):
    def __init__(self, text: str, task: Task | None = None) -> None:
        super().__init__(text)
        self.task = task


class World:
    def __init__(self, seed: int, verbose: bool) -> None:
        self.random = Random(seed)
        self.machines = random_machines(self.random)
        self.workflow = Workflow(self.random, self.machines)
        # Jobs that are submitted late would seldom be there together, as a multi-node task needs them to be.
        has_gangs = any(task.request.nodes > 1 for task in self.workflow.tasks)
        is_punctual = seed % 20 == 0 or (has_gangs and self.machines[-1].lifetime < inf)
        self.timer_grain = 0.25 if is_punctual else HEARTBEAT
        """The master's timers fire late, at multiples of this. Most find nothing to do, so that saves many turns."""
        self.latency = self.random.choice((0.001, 0.01, 0.2, 0.5))
        self.now = 0.0
        self.skew = 0.0
        """The offset of the clock of the host whose code is running."""
        self._agenda: list[tuple] = []
        self._entries = 0
        self.disk: dict[Task, int | None] = {}
        self.lost_files: set[Task] = set()
        """The files that have gone with a host in this run. A reader that is already on its way may miss them."""
        self.private_folders: dict[str, object] = {}
        """Those that exist, each with the process that made it."""
        self._swept_folders: set[str] = set()
        self.processes: list = []
        self.ended_runs: dict[str, float] = {}
        """When each run's master ended or was killed."""
        self.mtimes: dict[Task, float] = {}
        self.has_rivals = False
        self.successes: Counter[Task] = Counter()
        self.reached: Counter[str] = Counter()
        self.log: list[str] | None = [] if verbose else None

    def clock(self) -> float:
        return self.now

    def host_clock(self) -> float:
        return self.now + self.skew

    def note(self, *words: object) -> None:
        if self.log is not None:
            self.log.append(f"{self.now:9.3f}  " + " ".join(map(str, words)))

    def at(self, when: float, callback: Callable, *arguments: object) -> None:
        self._entries += 1
        heappush(self._agenda, (when, self._entries, callback, arguments))

    def within(self, seconds: float, callback: Callable, *arguments: object) -> None:
        self.at(self.now + self.random.random() * seconds, callback, *arguments)

    def advance(self, until: float) -> bool:
        """Let the next thing happen. If nothing is due by `until`, let that time come, and return False."""
        if not self._agenda or self._agenda[0][0] > until:
            self.now = max(self.now, until)
            return False
        when, _, callback, arguments = heappop(self._agenda)
        if when > self.now:
            self.now = when
        callback(*arguments)
        return True

    def start(self, process) -> None:
        task, policy = process.task, process.message["outputs"]
        self.note(process.worker.machine.name, "starts", task.name)
        self.processes.append(process)
        self._check_resources(process)
        # A loser, or what an earlier run has left, may read anything, since its result goes nowhere.
        if not (process.worker.run.has_ended or process.facts.has_lost):
            self.check_whole(process.inputs, task)
        process.content = task.content(tuple(self.disk.get(file) for file in process.inputs))
        if process.is_speculative:
            self.private_folders[policy["private"]] = process
        else:
            self.take_over(process, [])

    def take_over(self, process, rivals_folders: list[str]) -> None:
        """From now on the process writes at its output's own path."""
        task = process.task
        process.is_writing = True
        self.check_sole_writer(process)
        if task.kind != FILE or process.rank:
            return
        if self.has_rivals:
            self._check_unread(task, "is rewritten", but_by=process.worker.run)
        self.disk[task], self.mtimes[task] = HALF_WRITTEN, self.now
        for folder in (*process.message["outputs"].get("stale_folders", ()), *rivals_folders):
            self._swept_folders.add(folder)
            self.private_folders.pop(folder, None)
        # A folder that was made after it was swept can be removed only by its own host.
        if any(maker.task is task and name not in self._swept_folders for name, maker in self.private_folders.items()):
            raise Violation(f"an attempt of {task.name} has left its private folder for good", task)

    def check_whole(self, files: list[Task], reader: Task) -> None:
        for file in files:
            if self.disk.get(file) is HALF_WRITTEN:
                raise Violation(f"{reader.name} starts before its input {file.name} is whole", reader)

    def check_sole_writer(self, process) -> None:
        task = process.task
        for other in self.processes if task.kind == FILE and process.is_writing else ():
            is_rival = other.task is task and other.facts.gang is not process.facts.gang
            if is_rival and other.is_writing and not other.worker.is_paused:
                raise Violation(f"two attempts write {task.name} at once", task)

    def _check_resources(self, process) -> None:
        machine, run, task = process.worker.machine, process.worker.run, process.task
        if not machine.suits(process.request):
            raise Violation(f"{task.name} runs on {machine.name}, which does not suit it", task)
        # A dead run's processes are swept only if they may write. The others die when their worker notices.
        here = [other for other in self.processes if other.worker.machine is machine and other.worker.run is run]
        cores = sum(machine.cores_taken_by(other.request) for other in here)
        if cores > machine.cores * CORE or sum(other.mem for other in here) > machine.mem:
            raise Violation(f"{machine.name} runs more than it has", task)
        if process.request.gpus:
            gpus = {gpu for other in here for gpu in other.gpus}
            if len(gpus.intersection(machine.gpus)) != sum(other.request.gpus for other in here):
                raise Violation(f"a GPU of {machine.name} is shared", task)
        for name, _ in task.request.uses:
            ours = [other for other in self.processes if other.worker.run is run and not other.worker.is_given_up]
            users = [other.task for other in ours if not other.rank]
            if sum(dict(user.request.uses).get(name, 0) for user in users) > LIMITS[name]:
                raise Violation(f"the limit {name} is exceeded", task)

    def _check_unread(self, file: Task, deed: str, but_by: object = None) -> None:
        for process in self.processes:
            worker = process.worker
            is_written_off = worker.run.has_ended or (worker.is_given_up and worker.is_paused) or process.facts.has_lost
            if file in process.inputs and not is_written_off and worker.run is not but_by:
                raise Violation(
                    f"{'the temp ' * file.temp}{file.name} {deed} under its reader {process.task.name}", file
                )

    def delete(self, temp: Task) -> None:
        self._check_unread(temp, "is deleted")
        self.note("deleted", temp.name)
        self.disk.pop(temp, None)
