"""The conditions of one simulation, the options that name them, and its random draws. Bad options raise ValueError."""

from __future__ import annotations

import math
import re
from random import Random
from statistics import fmean
from typing import NamedTuple

from pwflow.cluster.host_entries import MAX_GPUS
from pwflow.cluster.spec import HostSpec
from pwflow.config.copy_table import MOST_COPIES
from pwflow.config.settings import CHOICES, Settings, convert_setting, whole_number
from pwflow.config.units import parse_size
from pwflow.scheduler.messages import Policy, policy_of
from pwflow.simulate.workload import Workload, demands_of, parts_of

_MOST_HOSTS = 100_000
_MOST_SEEDS = 100_000
_SAMPLE = 20_000
_FORMS = {"pareto": "MIN,SHAPE", "lognormal": "SIGMA", "uniform": "LOW,HIGH", "hosts": "N,FACTOR"}


class Slowdown(NamedTuple):
    """What each attempt's time is multiplied by. With `hosts`, the factor goes by the host and not by chance."""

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
    """The share of the cores that arriving tasks would keep busy, or None if all tasks are there at the start."""
    partition: bool = False
    keeps_copies: bool = False  # True if a host keeps what it has read, as under staged storage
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
    """Read a queue, a kind of speculation, or both joined by `+`. What is left out is as in the settings."""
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


class Chance:
    """All that a seed decides. It does not depend on the policy, so policies meet the same luck and can be compared."""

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
        """The least slowdown among a task's first attempt and all the copies that it could get."""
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
