"""The clock, the disk and the network, and the truths that are checked on them without asking the core."""

from collections import Counter, deque
from collections.abc import Callable
from heapq import heappop, heappush
from random import Random

from pwflow.model.resources import CORE
from tests.simulation.races import Races
from tests.simulation.workflow import FILE, LIMITS, Task, Workflow, random_machines

HEARTBEAT = 2.0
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
        self.races = Races(seed, self.workflow.tasks)
        self.latency = self.random.choice((0.001, 0.01, 0.2, 0.5))
        self.now = 0.0
        self.skew = 0.0
        """Of the host whose code is running."""
        self._agenda: list[tuple] = []
        self._entries = 0
        self.disk: dict[Task, int | None] = {}
        self.lost_files: set[Task] = set()
        """Those that have gone with a host in this run, so that a reader which is on its way may miss them."""
        self.processes: list = []
        self.reached: Counter[str] = Counter()
        self.log: list[str] | None = [] if verbose else None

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

    def advance(self) -> None:
        if not self._agenda:
            raise Violation("hang: nothing is left to happen")
        when, _, callback, arguments = heappop(self._agenda)
        self.now = max(self.now, when)
        callback(*arguments)

    def start(self, process) -> None:
        task, run = process.task, process.worker.run
        self.note(process.worker.machine.name, "starts", task.name)
        self.processes.append(process)
        self._check_resources(process)
        # A loser, or what an earlier run left behind, may read anything, since its result goes nowhere.
        if not (run.has_ended or "out" in process.order):
            self.check_whole(process.inputs, task)
        process.read = tuple(self.disk.get(file) for file in process.inputs)
        if "asks" in process.order:
            self.races.folders[process.order["private"]] = process.order
        else:
            self.take_over(process, ())

    def take_over(self, process, folders: tuple) -> None:
        """From now on it writes at the output's own path."""
        task = process.task
        process.is_writing = True
        self.check_sole_writer(process)
        if task.kind == FILE and not process.order["rank"]:
            self.disk[task] = HALF_WRITTEN
            self.races.sweep((*process.order["stale_folders"], *folders))
            if task.may_copy and self.races.left_by(task):
                raise Violation(f"an attempt of {task.name} has left its private folder for good", task)

    def check_whole(self, files: list[Task], reader: Task) -> None:
        for file in files:
            if self.disk.get(file) is HALF_WRITTEN:
                raise Violation(f"{reader.name} starts before its input {file.name} is whole", reader)

    def check_sole_writer(self, process) -> None:
        task = process.task
        for other in self.processes:
            is_rival = other.task is task and other.order["team"] != process.order["team"]
            if (
                is_rival
                and task.kind == FILE
                and process.is_writing
                and other.is_writing
                and not other.worker.is_paused
            ):
                raise Violation(f"two attempts write {task.name} at once", task)

    def _check_resources(self, process) -> None:
        machine, task = process.worker.machine, process.task
        if not machine.suits(process.request):
            raise Violation(f"{task.name} runs on {machine.name}, which does not suit it", task)
        here = [other for other in self.processes if other.worker.machine is machine]
        cores = sum(machine.cores_taken_by(other.request) for other in here)
        if cores > machine.cores * CORE or sum(other.order["mem"] for other in here) > machine.mem:
            raise Violation(f"{machine.name} runs more than it has", task)
        if process.request.gpus:
            gpus = [gpu for other in here for gpu in other.order["gpus"]]
            if len(set(gpus) & set(machine.gpus)) != sum(other.request.gpus for other in here):
                raise Violation(f"a GPU of {machine.name} is shared", task)
        for name, _ in task.request.uses:
            heard = [
                other.task.request for other in self.processes if not (other.worker.is_given_up or other.order["rank"])
            ]
            if sum(dict(request.uses).get(name, 0) for request in heard) > LIMITS[name]:
                raise Violation(f"the limit {name} is exceeded", task)

    def delete(self, temp: Task) -> None:
        for process in self.processes:
            worker = process.worker
            is_written_off = worker.run.has_ended or (worker.is_given_up and worker.is_paused) or "out" in process.order
            if temp in process.inputs and not is_written_off:
                raise Violation(f"the temp {temp.name} is deleted under its reader {process.task.name}", temp)
        self.note("deleted", temp.name)
        self.disk.pop(temp, None)


class Link:
    """One direction of a connection. It keeps the order of what it is given, and delays it."""

    def __init__(self, world: World, deliver: Callable[[object], object]) -> None:
        self._world = world
        self._deliver = deliver
        self._on_the_way: deque[object] = deque()
        self.stalled_until = 0.0

    def send(self, message: object) -> None:
        self._on_the_way.append(message)
        self._world.within(self._world.latency, self._arrive)

    def _arrive(self) -> None:
        if self._world.now < self.stalled_until:
            self._world.at(self.stalled_until, self._arrive)
        elif self._on_the_way:
            self._deliver(self._on_the_way.popleft())

    def lose_the_rest(self) -> None:
        self._on_the_way.clear()
