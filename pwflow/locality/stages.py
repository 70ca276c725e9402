"""A graph's stages, and how much of each a host may take."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from pwflow.core.state import Node

_SLACK = 1.1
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


def wide_stages(nodes: Sequence[Node], cores: Sequence[int]) -> list[Stage]:
    """Those with a task for each host. A host may take a tenth over its share, or that rounded up to whole tasks."""
    by_depth: dict[int, list[int]] = {}
    for index, depth in enumerate(depths_of(nodes)):
        if depth:
            by_depth.setdefault(depth, []).append(index)
    total = sum(cores)
    stages = []
    for _, members in sorted(by_depth.items()):
        if (tasks := len(members)) < len(cores):
            continue
        seconds = [max(nodes[index].seconds, 1e-4) for index in members]
        work = sum(seconds)
        limits = [max(_SLACK * each / total, ceil(tasks * each / total) / tasks) for each in cores]
        # In a wave or two, one task more than a host has cores for costs more than any difference in their times.
        shares = [1 / tasks] * tasks if tasks <= _FEW_WAVES * total else [each / work for each in seconds]
        stages.append(Stage(members, shares, [limit + 1e-9 for limit in limits]))
    return stages
