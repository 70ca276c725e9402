"""A graph's stages, and how much of each a host may take without holding the run up."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from pwflow.core.state import Node

_SLACK = 1.1
_AFFORDABLE = 0.03
"""The share of the run's time that uneven stages may cost in all."""
_FEW_WAVES = 2


class Stage(NamedTuple):
    members: list[int]
    """Indices of its tasks."""
    work: list[float]
    """Each task's share of the stage."""
    limits: list[float]
    """The share that each host may take."""


def depths_of(nodes: Sequence[Node]) -> list[int]:
    """The number of tasks on the longest path that ends with each. It is 0 for a group."""
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = max((depths.get(dep, 0) for dep in node.deps), default=0) + (not node.group)
    return [0 if node.group else depths[node] for node in nodes]


def wide_stages(nodes: Sequence[Node], cores: Sequence[int], are_timed: bool) -> list[Stage]:
    """Those with a task for each host. A host may take a tenth over its share, or that rounded up to whole tasks.

    Where the times are known, it may also take what it can run at once, and more of a stage that is soon over.
    """
    by_depth: dict[int, list[int]] = {}
    for index, depth in enumerate(depths_of(nodes)):
        if depth:
            by_depth.setdefault(depth, []).append(index)
    total = sum(cores)
    times = {depth: [max(nodes[index].seconds, 1e-4) for index in members] for depth, members in by_depth.items()}
    wide = sorted(depth for depth, members in by_depth.items() if len(members) >= len(cores))
    whole_run = sum(max(*seconds, sum(seconds) / total) for seconds in times.values())
    stages = []
    for depth in wide:
        seconds, tasks = times[depth], len(times[depth])
        work = sum(seconds)
        limits = [max(_SLACK * each / total, ceil(tasks * each / total) / tasks) for each in cores]
        if are_timed:
            spare = _AFFORDABLE * whole_run / len(wide)
            limits = [
                max(limit, each / tasks, each / total + each * spare / work if spare > work / tasks else 0)
                for limit, each in zip(limits, cores, strict=True)
            ]
        # In a wave or two, one task more than a host has cores for costs more than any difference in their times.
        shares = [1 / tasks] * tasks if tasks <= _FEW_WAVES * total else [each / work for each in seconds]
        stages.append(Stage(by_depth[depth], shares, [limit + 1e-9 for limit in limits]))
    return stages
