"""Simulates each scenario under each seed, on all cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from pwflow.remote.machine import is_nested, usable_cores
from pwflow.simulate.scenario import Scenario
from pwflow.simulate.simulator import Outcome, Simulator
from pwflow.simulate.workload import Workload

_inherited: tuple[Workload, Sequence[Scenario]]
"""By the forked processes, since a workload may be large and need not pickle."""


class Case(NamedTuple):
    cluster: str
    policy: str
    scenario: Scenario


class Finding(NamedTuple):
    case: Case
    outcomes: list[Outcome]

    @property
    def mean(self) -> Outcome:
        return Outcome(*map(fmean, zip(*self.outcomes, strict=True)))

    @property
    def ratio(self) -> float:
        return fmean(outcome.makespan / outcome.bound for outcome in self.outcomes)

    def spread(self, field: str) -> float:
        """The standard deviation between seeds."""
        return stdev(float(getattr(outcome, field)) for outcome in self.outcomes) if self.outcomes[1:] else 0.0


def compare(workload: Workload, cases: Sequence[Case], seeds: range) -> list[Finding]:
    global _inherited
    _inherited = workload, [case.scenario for case in cases]
    jobs = [(number, seed) for number in range(len(cases)) for seed in seeds]
    processes = min(len(jobs), int(os.environ["PWFLOW_CORES"]) if is_nested() else usable_cores())
    if processes > 1:
        ignoring = signal.SIGINT, signal.SIG_IGN  # the parent ends them
        with multiprocessing.get_context("fork").Pool(processes, signal.signal, ignoring) as pool:
            outcomes = list(pool.imap(_simulate, jobs))
    else:
        outcomes = list(map(_simulate, jobs))
    return [Finding(case, outcomes[n * len(seeds) : (n + 1) * len(seeds)]) for n, case in enumerate(cases)]


def _simulate(job: tuple[int, int]) -> Outcome:
    workload, scenarios = _inherited
    return Simulator(workload, scenarios[job[0]], job[1]).run()
