"""Random workflows and clusters, and what a serial build makes of them."""

from dataclasses import dataclass, field
from itertools import permutations
from math import inf
from random import Random

from pwflow.model.resources import CORE, Request

FILE, GROUP, NAMED, OPTIONAL, LATER = "file", "group", "named", "optional", "later"
LIMITS = {"licence": 2, "database": 1}
_PLAIN = Request()
_REQUESTS = [
    *(Request(cores=cores) for cores in (CORE // 2, CORE // 4, 2 * CORE, 2 * CORE, 3 * CORE, 0, -CORE)),
    *(Request(mem=mem) for mem in (300, 500, 970, 990, 1010, 1500)),
    Request(gpus=1),
    Request(gpus=1),
    Request(gpus=2, mem=400),
    Request(uses=(("licence", 1),)),
    Request(uses=(("licence", 1),)),
    Request(uses=(("licence", 2),)),
    Request(cores=2 * CORE, uses=(("licence", 1), ("database", 1))),
    Request(exclusive=True),
    Request(cores=2 * CORE, reserve=True),
    Request(allow=("h[01]",)),
    Request(deny=("h0",)),
    Request(labels=frozenset({"fast"})),
    Request(local=True),
]
_GANGS = [
    Request(nodes=2),
    Request(nodes=2, cores=0),
    Request(nodes=2, mem=500, uses=(("licence", 1),)),
    Request(nodes=2, first=Request(cores=2 * CORE)),
    Request(nodes=3),
    Request(nodes=3, exclusive=True),
    Request(nodes=3, cores=CORE // 2, first=Request(labels=frozenset({"fast"}))),
]
_LONGER_THAN_ANY_ALLOCATION = 40.0


@dataclass(eq=False)
class Task:
    name: str
    kind: str
    deps: list["Task"]
    late: list["Task"] = field(default_factory=list)
    """What a later() turns out to stand for."""
    temp: bool = False
    request: Request = _PLAIN
    seconds: float = 0.0
    family: str = ""
    priority: int = 0
    retries: int = 0
    version: int = 0
    is_broken: bool = False
    """Its command always fails."""
    mishaps: list[str] = field(default_factory=list)
    """What becomes of its next attempts: failed, memory, advanced, late, or crash for taking the host down."""
    saved: float = 0.0
    """The seconds of work in its checkpoint."""
    may_copy: bool = False
    steal: bool = True
    has_replicas: bool = False
    """On several hosts, each runs the action. Otherwise all but the first only hold cores."""

    @property
    def has_action(self) -> bool:
        return self.kind in (FILE, NAMED)

    def content(self, inputs: tuple) -> int:
        return hash((int(self.name[1:]), self.version, inputs)) % 16**12


@dataclass(eq=False)
class Machine:
    name: str
    cores: int
    mem: int
    gpus: list[str]
    labels: frozenset[str]
    is_local: bool = False
    only_local_tasks: bool = False
    lifetime: float = inf
    """If it has one, it can be had only as an allocation."""
    is_allocated: bool = False
    is_bad: bool = False
    """It fails everything at once."""
    slowness: float = 1.0
    down_until: float = 0.0
    stalled_until: float = 0.0
    workers: list = field(default_factory=list)

    def suits(self, request: Request) -> bool:
        return (
            (self.is_local if request.local else not self.only_local_tasks)
            and not (request.allow and self.name not in ("h0", "h1"))
            and self.name not in request.deny
            and request.labels <= self.labels
            and request.cores <= self.cores * CORE
            and request.mem <= self.mem
            and request.gpus <= len(self.gpus)
        )

    def cores_taken_by(self, request: Request) -> int:
        if request.exclusive:
            return self.cores * CORE
        return request.cores if request.cores > 0 else max(CORE, self.cores * CORE + request.cores)


def random_machines(random: Random) -> list[Machine]:
    """Those of the hosts file, and then perhaps a pool of equal ones."""
    machines = _listed_machines(random)
    if random.random() < 0.25:
        if random.random() < 0.5:
            machines = [Machine("localhost", 1, 1000, [], frozenset(), is_local=True, only_local_tasks=True)]
        shape = random.randint(1, 4), 1000, ["0"][: random.randrange(2)], frozenset(["fast"][: random.randrange(2)])
        lifetime = random.choice((8.0, 15.0))
        machines += [Machine(f"p{number}", *shape, lifetime=lifetime) for number in range(random.randint(1, 3))]
    return machines


def _listed_machines(random: Random) -> list[Machine]:
    machines = [
        Machine(
            f"h{number}",
            random.choice((1, 1, 2, 2, 3, 4)),
            random.choice((1000, 1000, 2000)),
            ["0", "1"][: random.choice((0, 0, 1, 2))],
            frozenset(["fast"][: random.randrange(2)]),
        )
        for number in range(random.choice((1, 2, 2, 3, 3, 4)))
    ]
    if random.random() < 0.7:
        machines[0].is_local = True
    else:
        machines.append(Machine("localhost", 1, 1000, [], frozenset(), is_local=True, only_local_tasks=True))
    return machines


class Workflow:
    """One of four shapes: a tangle of everything, a contest for resources, a swarm of short tasks, or short chains."""

    def __init__(self, random: Random, machines: list[Machine]) -> None:
        self._random = random
        self._machines = machines
        self.tasks: list[Task] = []
        self._retries = random.choice((0, 1, 1, 2))
        self._requests = [_PLAIN]
        self._has_gangs, self._has_times = random.random() < 0.3, random.random() < 0.4
        self.has_atomic_tasks = random.random() < 0.3
        random.choices((self._tangle, self._contest, self._swarm, self._chains), (54, 18, 17, 11))[0]()
        read = {dep for task in self.tasks for dep in task.deps + task.late}
        self.targets = [task for task in self.tasks if task not in read or random.random() < 0.05]
        self.files = [task for task in self.tasks if task.kind == FILE]
        self.by_name = {task.name: task for task in self.tasks}

    def _add(self, kind: str, deps: list[Task], short: bool = False) -> Task:
        random = self._random
        task = Task(f"t{len(self.tasks)}", kind, deps)
        self.tasks.append(task)
        if task.has_action:
            task.family = "short" if short else random.choice("ab")
            task.seconds = random.random() * (0.02 if short and random.random() < 0.93 else 3.0)
            task.request = random.choice(self._requests)
            if self._has_gangs and random.random() < (0.04 if short else 0.3):
                possible = [gang for gang in _GANGS if can_place(gang, self._machines) or random.random() < 0.03]
                task.request = random.choice(possible or [task.request])
            if self._has_times:
                self._give_a_time(task, short)
            if self.has_atomic_tasks and kind == FILE and task.request.nodes == 1 and not task.request.resumes:
                task.may_copy = random.random() < 0.85
            task.steal, task.has_replicas = random.random() < 0.8, random.random() < 0.5
            task.retries = self._retries
            task.priority = random.choice((-1, 1, 2)) if random.random() < 0.06 else 0
            task.is_broken = random.random() < (0.015 if short else 0.025)
        return task

    def _give_a_time(self, task: Task, short: bool) -> None:
        random = self._random
        if not short and task.request.nodes == 1 and random.random() < 0.07:
            task.seconds = _LONGER_THAN_ANY_ALLOCATION
            task.request = task.request._replace(resumes=random.random() < 0.5)
        if random.random() < 0.6:
            task.request = task.request._replace(time=task.seconds + 1 if not short else 1.0)

    def _pick_requests(self, number: int) -> None:
        possible = [request for request in _REQUESTS if any(machine.suits(request) for machine in self._machines)]
        self._requests += self._random.sample(_REQUESTS if self._random.random() < 0.05 else possible, number)

    def _some(self, least: int, most: int) -> list[Task]:
        recent = self.tasks[-5:]
        return self._random.sample(recent, min(len(recent), self._random.randint(least, most)))

    def _tangle(self) -> None:
        random = self._random
        self._pick_requests(random.randrange(3))
        temps, short = random.choice((0, 0.4, 0.7)), random.random() < 0.3
        for _ in range(random.randint(1, 10)):
            kind = random.choices((FILE, GROUP, NAMED, OPTIONAL, LATER), (66, 6, 5, 13, 10))[0] if self.tasks else FILE
            least, most = {FILE: (0, 2), OPTIONAL: (1, 1), LATER: (1, 1)}.get(kind, (1, 3))
            late = self._some(0, 3) if kind == LATER else []
            task = self._add(kind, self._some(least, most), short)
            task.late = late
            task.temp = kind == FILE and random.random() < temps

    def _contest(self) -> None:
        self._pick_requests(4)
        if self._random.random() < 0.6:
            self._requests[:2] = [Request(uses=(("licence", units),)) for units in (1, 1, 1, 2)]
        for _ in range(self._random.randint(8, 16)):
            self._add(FILE, self._some(0, 1) if self._random.random() < 0.2 else [])

    def _swarm(self) -> None:
        random = self._random
        self._pick_requests(2)
        others, self._requests = self._requests, [random.choice((_PLAIN, _PLAIN, Request(mem=300), Request(cores=0)))]
        for _ in range(random.randint(22, 38) + sum(machine.cores for machine in self._machines)):
            self._add(FILE, [], short=True)
        self._requests = others
        for _ in range(random.randrange(3)):
            self._add(FILE, [random.choice(self.tasks)], short=True)

    def _chains(self) -> None:
        self._pick_requests(self._random.random() < 0.2)
        for _ in range(self._random.randint(1, 2)):
            deps = self._some(0, 1)
            for _ in range(self._random.randint(3, 6)):
                deps = [self._add(FILE, deps, short=True)]

    def cannot_run(self, task: Task) -> bool:
        machines = [each for each in self._machines if task.request.resumes or task.seconds < each.lifetime]
        return task.has_action and (task.is_broken or not can_place(task.request, machines))

    def serial_build(self) -> tuple[dict[Task, int], set[Task]]:
        """The content of each file that can be made, and the tasks that cannot be done."""
        contents: dict[Task, int] = {}
        lost: set[Task] = set()
        for task in self.tasks:
            if self.cannot_run(task) or (task.kind != OPTIONAL and not lost.isdisjoint(task.deps + task.late)):
                lost.add(task)
            elif task.kind == FILE:
                contents[task] = task.content(tuple(contents[file] for file in files_behind(task.deps, lost)))
        return contents, lost


def share_of(request: Request, rank: int) -> Request:
    return request.first if request.first and not rank else request


def can_place(request: Request, machines: list[Machine]) -> bool:
    return any(
        all(machine.suits(share_of(request, rank)) for rank, machine in enumerate(chosen))
        for chosen in permutations(machines, request.nodes)
    )


def files_behind(tasks: list[Task], lost: set[Task], optional: bool = False) -> list[Task]:
    """The files that a reader of these tasks is given."""
    files = []
    for task in tasks:
        if optional and task in lost:
            continue
        if task.kind == FILE:
            files.append(task)
        else:
            inner = task.late if task.kind == LATER else task.deps
            files += files_behind(inner, lost, optional or task.kind == OPTIONAL)
    return files
