"""The tasks that are simulated, whichever source they come from, and the least time that they could take."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pwflow.cluster.spec import HostSpec
from pwflow.model.frontend import Read
from pwflow.model.resources import CORE, Request


class SimulatedTask(NamedTuple):
    name: str
    family: Hashable
    seconds: float
    """0 for a group, which only stands for its inputs."""
    needs: Sequence[int]
    """The positions of its dependencies, which come earlier in the workload."""
    reads: Sequence[Read] = ()
    makes: Sequence[tuple[str, int]] = ()
    request: Request = Request()
    may_copy: bool = True
    temp: bool = False
    priority: float = 0
    steal: bool = True


class Overheads(NamedTuple):
    start: float = 0.0
    """The seconds before the first task begins."""
    task: float = 0.0
    """The seconds for which each attempt holds its cores beyond its own time."""


class Workload(NamedTuple):
    origin: str
    tasks: list[SimulatedTask]
    hosts: tuple[HostSpec, ...] = ()
    """The hosts that the tasks ran on, or would run on."""
    overheads: Overheads = Overheads()


def _cores_of(request: Request, smallest_host: int) -> float:
    """The fewest cores that a task takes on all its hosts together."""
    shares = [request.share(0), *[request.share(1)] * (request.nodes - 1)] if request.nodes > 1 else [request]
    whole = smallest_host * CORE
    return sum(whole if s.exclusive else s.cores if s.cores > 0 else max(CORE, whole + s.cores) for s in shares) / CORE


def demands_of(tasks: Sequence[SimulatedTask], seconds: Sequence[float], hosts: Sequence[HostSpec]) -> list[float]:
    """Each task's core seconds."""
    smallest = min(host.cores or 1 for host in hosts)
    cores = {request: _cores_of(request, smallest) for request in {task.request for task in tasks}}
    return [cores[task.request] * its for task, its in zip(tasks, seconds, strict=True)]


def earliest_ends(tasks: Sequence[SimulatedTask], seconds: Sequence[float], arrivals: Sequence[float]) -> list[float]:
    """When each task would end on a cluster with no limits."""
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
    """Leave out targets such as `default`, which no work waits for, since they would join independent parts."""
    kept: set[int] = set()
    for number in reversed(range(len(tasks))):
        if tasks[number].seconds or number in kept:
            kept.update((number, *tasks[number].needs))
    positions = {number: position for position, number in enumerate(sorted(kept))}
    return [tasks[number]._replace(needs=[positions[need] for need in tasks[number].needs]) for number in positions]
