"""All that a seed decides. It does not depend on the policy, so policies meet the same luck and can be compared."""

from __future__ import annotations

from random import Random
from statistics import fmean

from pwflow.core.copying import MOST_COPIES
from pwflow.simulate.scenario import Scenario
from pwflow.simulate.workload import Workload, demands_of, parts_of

_SAMPLE = 20_000


class Chance:
    def __init__(self, workload: Workload, scenario: Scenario, seed: int) -> None:
        self._workload = workload
        self._scenario = scenario
        self._seed = seed
        self._rounds: list[list[tuple[float, float | None]]] = []

    def fate(self, task: int, attempt: int) -> tuple[float, float | None]:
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
        return min(self.fate(task, attempt)[0] for attempt in range(1 + MOST_COPIES))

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
