"""The conditions of one simulation, and the options that name them. Mistakes raise ValueError."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from random import Random
from statistics import fmean
from typing import NamedTuple

from pwflow.cluster.host_entries import MAX_GPUS
from pwflow.cluster.spec import HostSpec
from pwflow.config.copy_table import MOST_COPIES
from pwflow.config.settings import CHOICES, Settings, convert_setting, whole_number
from pwflow.config.units import parse_size
from pwflow.master.policy import policy_of
from pwflow.model.frontend import Read
from pwflow.model.resources import CORE, Request
from pwflow.scheduler.messages import Policy

_MOST_HOSTS = 100_000
_MOST_SEEDS = 100_000
_FORMS = {"pareto": "MIN,SHAPE", "lognormal": "SIGMA", "uniform": "LOW,HIGH", "hosts": "N,FACTOR"}


class Slowdown(NamedTuple):
    """What each attempt's time is multiplied by. With `hosts`, that goes by where it runs and not by chance."""

    kind: str = "uniform"
    first: float = 1.0
    second: float = 1.0

    def draw(self, random: Random) -> float:
        if self.kind == "pareto":
            return self.first * random.paretovariate(self.second)
        if self.kind == "lognormal":
            return random.lognormvariate(0, self.first)
        return 1.0 if self.kind == "hosts" else random.uniform(self.first, self.second)

    def on_host(self, number: int) -> float:
        return self.second if self.kind == "hosts" and number < self.first else 1.0

    @property
    def is_random(self) -> bool:
        return self.kind != "hosts" and self != Slowdown()


class Scenario(NamedTuple):
    hosts: tuple[HostSpec, ...]
    policy: Policy = Policy()
    bandwidth: float = math.inf
    failure_rate: float = 0.0
    slowdown: Slowdown = Slowdown()
    load: float | None = None
    """Of the arrivals, if the tasks are not all there at the start."""
    partition: bool = False
    keeps_copies: bool = False
    """A host keeps what it has read, as under staged storage."""
    knows_times: bool = True

    @property
    def is_random(self) -> bool:
        return bool(self.failure_rate or self.load or self.slowdown.is_random)

    @property
    def cores(self) -> int:
        return sum(host.cores or 0 for host in self.hosts)


def read_number(text: str, least: float, below: float) -> float:
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not least <= number < below:
        raise ValueError(f"{text!r} is not a number from {least:g} to below {below:g}")
    return number


def read_slowdown(text: str) -> Slowdown:
    found = re.fullmatch(r"\s*(\w+)\s*[:(](.*?)\)?\s*", text.lower())
    kind, values = (found[1], found[2].split(",")) if found else ("", [])
    if kind not in _FORMS or len(values) != len(_FORMS[kind].split(",")):
        raise ValueError(f"{text!r} is not one of {', '.join(map(':'.join, _FORMS.items()))}")
    numbers = [read_number(value, 1e-3, 10 if kind == "lognormal" else 1e6) for value in values]
    if kind == "pareto" and numbers[1] <= 1:
        raise ValueError("a Pareto distribution has no mean unless its shape is over 1")
    return Slowdown(kind, *numbers)


def read_cluster(text: str) -> tuple[HostSpec, ...]:
    found = re.fullmatch(r"(\d+)[x*](\d+)(?::([^:]*)(?::(\d+))?)?", text.lower())
    if not found:
        raise ValueError(f"{text!r} is not HOSTSxCORES[:MEMORY[:GPUS]], like 8x16 or 8x16:64G:2")
    cores, mem = whole_number(found[2], 1, 1 << 20), parse_size(found[3]) if found[3] else None
    gpus = whole_number(found[4], 0, MAX_GPUS) if found[4] else None
    return tuple(HostSpec(f"host{n + 1}", cores, mem, gpus) for n in range(whole_number(found[1], 1, _MOST_HOSTS)))


def read_seeds(text: str) -> range:
    first, dash, last = text.partition("-")
    start = whole_number(first, 0) if dash else 1
    seeds = range(start, whole_number(last if dash else first, start) + 1)
    if len(seeds) > _MOST_SEEDS:
        raise ValueError(f"that is over the limit of {_MOST_SEEDS:,} seeds")
    return seeds


def read_policy(text: str, settings: Settings) -> Policy:
    """A queue, a speculation, or both with `+` between them. What it leaves out is as in the settings."""
    queue, speculate = settings.queue, settings.speculate
    for part in filter(None, text.split("+", 1)):
        if part.lower() in CHOICES["queue"]:
            queue = part.lower()
            continue
        try:
            value = convert_setting("speculate", part)[1]
        except ValueError as error:
            raise ValueError(f"{error}, nor of {', '.join(CHOICES['queue'])}") from None
        speculate = value if isinstance(value, str) else None
    return policy_of(settings._replace(queue=queue, speculate=speculate))


# What is simulated, whichever source it is from, and the least time that it could take.


class SimulatedTask(NamedTuple):
    name: str
    family: Hashable
    seconds: float
    """0 for one that only stands for its inputs."""
    needs: Sequence[int]
    """Positions of earlier tasks."""
    reads: Sequence[Read] = ()
    makes: Sequence[tuple[str, int]] = ()
    request: Request = Request()
    may_copy: bool = True
    temp: bool = False
    priority: float = 0
    steal: bool = True


class Overheads(NamedTuple):
    start: float = 0.0
    """Before the first task."""
    task: float = 0.0
    """For which each attempt holds its cores beyond its own time."""


class Workload(NamedTuple):
    origin: str
    tasks: list[SimulatedTask]
    hosts: tuple[HostSpec, ...] = ()
    """Those that it ran on, or would."""
    overheads: Overheads = Overheads()


def _cores_of(request: Request, smallest_host: int) -> float:
    """On all its hosts, at the least."""
    shares = [request.share(0), *[request.share(1)] * (request.nodes - 1)] if request.nodes > 1 else [request]
    whole = smallest_host * CORE
    return sum(whole if s.exclusive else s.cores if s.cores > 0 else max(CORE, whole + s.cores) for s in shares) / CORE


def demands_of(tasks: Sequence[SimulatedTask], seconds: Sequence[float], hosts: Sequence[HostSpec]) -> list[float]:
    """Each task's core seconds."""
    smallest = min(host.cores or 1 for host in hosts)
    cores = {request: _cores_of(request, smallest) for request in {task.request for task in tasks}}
    return [cores[task.request] * its for task, its in zip(tasks, seconds, strict=True)]


def earliest_ends(tasks: Sequence[SimulatedTask], seconds: Sequence[float], arrivals: Sequence[float]) -> list[float]:
    """On a cluster with no limits."""
    ends: list[float] = []
    for number, task in enumerate(tasks):
        ready = max(map(ends.__getitem__, task.needs), default=arrivals[number])
        ends.append(ready + seconds[number])
    return ends


def parts_of(tasks: Sequence[SimulatedTask]) -> list[list[int]]:
    """The sets of tasks that have nothing to do with each other, in order."""
    leaders = list(range(len(tasks)))

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = number = leaders[leaders[number]]
        return number

    for number, task in enumerate(tasks):
        for need in task.needs:
            leaders[leader(need)] = leader(number)
    parts: dict[int, list[int]] = {}
    for number in range(len(tasks)):
        parts.setdefault(leader(number), []).append(number)
    return list(parts.values())


def without_last_groups(tasks: list[SimulatedTask]) -> list[SimulatedTask]:
    """Targets such as `default`, which no work waits for, would join parts that are otherwise independent."""
    kept: set[int] = set()
    for number in reversed(range(len(tasks))):
        if tasks[number].seconds or number in kept:
            kept.update((number, *tasks[number].needs))
    positions = {number: position for position, number in enumerate(sorted(kept))}
    return [tasks[number]._replace(needs=[positions[need] for need in tasks[number].needs]) for number in positions]


# All that a seed decides. It does not depend on the policy, so policies meet the same luck and can be compared.


_SAMPLE = 20_000


class Chance:
    def __init__(self, workload: Workload, scenario: Scenario, seed: int) -> None:
        self._workload = workload
        self._scenario = scenario
        self._seed = seed
        self._rounds: list[list[tuple[float, float | None]]] = []

    def draw(self, task: int, attempt: int) -> tuple[float, float | None]:
        """An attempt's slowdown, and the share of its time after which it fails, if it does."""
        scenario = self._scenario
        if not (scenario.failure_rate or scenario.slowdown.is_random):
            return 1.0, None
        while attempt >= len(self._rounds):
            random, rate = Random(f"{self._seed} {len(self._rounds)}"), scenario.failure_rate
            draws = ((scenario.slowdown.draw(random), random.random()) for _ in self._workload.tasks)
            self._rounds.append([(factor, point / rate if point < rate else None) for factor, point in draws])
        return self._rounds[attempt][task]

    def best_luck(self, task: int) -> float:
        return min(self.draw(task, attempt)[0] for attempt in range(1 + MOST_COPIES))

    def arrivals(self) -> list[tuple[float, list[int]]]:
        """When each set of tasks comes. With no copies and no failures, they would keep the load's share busy."""
        scenario, tasks = self._scenario, self._workload.tasks
        if not scenario.load:
            return [(0.0, list(range(len(tasks))))]
        parts, sample = parts_of(tasks), Random(0)
        slowdown = fmean(scenario.slowdown.draw(sample) for _ in range(_SAMPLE))
        work = sum(demands_of(tasks, [task.seconds * slowdown for task in tasks], scenario.hosts))
        rate = scenario.load * scenario.cores * len(parts) / work
        random, now, arrivals = Random(f"{self._seed} arrivals"), 0.0, []
        for part in random.sample(parts, len(parts)):
            arrivals.append((now, part))
            now += random.expovariate(rate)
        return arrivals
