"""What is simulated, whichever source it is from, and the least time that it could take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pwflow.graph.frontend import Read
from pwflow.graph.resources import CORE, Request
from pwflow.hosts.spec import HostSpec


class Task(NamedTuple):
    name: str
    family: object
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
    tasks: list[Task]
    hosts: tuple[HostSpec, ...] = ()
    """Those that it ran on, or would."""
    overheads: Overheads = Overheads()


def _cores_of(request: Request, smallest_host: int) -> float:
    """On all its hosts, at the least."""
    shares = [request.share(0), *[request.share(1)] * (request.nodes - 1)] if request.nodes > 1 else [request]
    whole = smallest_host * CORE
    return sum(whole if s.exclusive else s.cores if s.cores > 0 else max(CORE, whole + s.cores) for s in shares) / CORE


def demands_of(tasks: Sequence[Task], seconds: Sequence[float], hosts: Sequence[HostSpec]) -> list[float]:
    """Each task's core seconds."""
    smallest = min(host.cores or 1 for host in hosts)
    cores = {request: _cores_of(request, smallest) for request in {task.request for task in tasks}}
    return [cores[task.request] * its for task, its in zip(tasks, seconds, strict=True)]


def earliest_ends(tasks: Sequence[Task], seconds: Sequence[float], arrivals: Sequence[float]) -> list[float]:
    """On a cluster with no limits."""
    ends: list[float] = []
    for number, task in enumerate(tasks):
        ready = max(map(ends.__getitem__, task.needs), default=arrivals[number])
        ends.append(ready + seconds[number])
    return ends


def parts_of(tasks: Sequence[Task]) -> list[list[int]]:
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


def without_last_groups(tasks: list[Task]) -> list[Task]:
    """Targets such as `default`, which no work waits for, would join parts that are otherwise independent."""
    kept: set[int] = set()
    for number in reversed(range(len(tasks))):
        if tasks[number].seconds or number in kept:
            kept.update((number, *tasks[number].needs))
    positions = {number: position for position, number in enumerate(sorted(kept))}
    return [tasks[number]._replace(needs=[positions[need] for need in tasks[number].needs]) for number in positions]
