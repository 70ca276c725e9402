"""Simulates each scenario under each seed, on all cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
from collections.abc import Sequence
from itertools import cycle, product
from multiprocessing.connection import Connection
from statistics import fmean, stdev
from typing import NamedTuple

from pwflow.errors import PwflowError
from pwflow.remote.machine import is_nested, usable_cores
from pwflow.simulate.scenario import Scenario
from pwflow.simulate.simulator import Outcome, Simulator
from pwflow.simulate.workload import Workload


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
    jobs = list(product(cases, seeds))
    processes = min(len(jobs), int(os.environ["PWFLOW_CORES"]) if is_nested() else usable_cores())
    outcomes = _in_parallel(workload, jobs, processes) if processes > 1 else [_simulate(workload, *job) for job in jobs]
    return [Finding(case, outcomes[n * len(seeds) : (n + 1) * len(seeds)]) for n, case in enumerate(cases)]


def _simulate(workload: Workload, case: Case, seed: int) -> Outcome:
    try:
        return Simulator(workload, case.scenario, seed).run()
    except PwflowError as error:
        raise PwflowError(f"{case.cluster}: {error}") from None


def _in_parallel(workload: Workload, jobs: list[tuple[Case, int]], processes: int) -> list[Outcome]:
    """Forked, since a workload may be large and need not pickle. A Pool would wait for ever for one that is killed."""
    context = multiprocessing.get_context("fork")
    children, readers = [], []
    try:
        for first in range(processes):
            reader, writer = context.Pipe(duplex=False)
            readers.append(reader)
            child = context.Process(target=_serve, args=(workload, jobs[first::processes], readers, writer))
            child.start()
            children.append(child)
            writer.close()
        return [_receive(reader) for _, reader in zip(jobs, cycle(readers))]
    finally:
        for child in children:
            child.kill()
            child.join()


def _serve(workload: Workload, jobs: list[tuple[Case, int]], readers: list[Connection], writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # or this does, if the parent was killed
    for reader in readers:
        reader.close()
    try:
        for job in jobs:
            writer.send(_simulate(workload, *job))
    except PwflowError as error:
        writer.send(str(error))


def _receive(reader: Connection) -> Outcome:
    try:
        answer: Outcome | str = reader.recv()
    except EOFError:
        answer = "a process of the simulation has died; if that was for lack of memory, allow fewer cores with taskset"
    if isinstance(answer, str):
        raise PwflowError(answer)
    return answer
