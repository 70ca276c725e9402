"""Splits a graph over hosts so that few bytes cross, and each host has its share of every stage.

This is multi-constraint partitioning, after Tanaka and Tatebe (CCGrid 2012): each stage is a weight of its own. With
one weight for all, a host could get only early tasks and another only late ones, and they would work in turns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from math import inf
from random import Random

from pwflow.core.state import Node
from pwflow.locality.balance import Split
from pwflow.locality.metis import Metis
from pwflow.locality.stages import Stage, wide_stages

_MOST_WEIGHTS = 16
_RESOLUTION = 1 << 28
"""What all weights of one kind add up to, at most. METIS may count in 32 bits."""
_MOST_TRIES = 60
_TOLERANCES = (1.03, 1.01, 1.06, 1.1, 1.2)
_EFFORT = 300_000
"""Vertices and edges in all tries together."""


def partition(
    nodes: Sequence[Node], sizes: Sequence[int | None], cores: Sequence[int], metis: Metis
) -> dict[Node, int]:
    """Each task's host, as an index into `cores`. `nodes` come after their inputs; `sizes` are their outputs' bytes.

    A stage with fewer tasks than there are hosts cannot be balanced. Its tasks are left out, to follow their inputs.
    """
    stages = wide_stages(nodes, cores) if len(cores) > 1 else []
    if not stages:
        return {}
    neighbours = _link(nodes, sizes)
    tries = max(1, min(_MOST_TRIES, _EFFORT // (len(nodes) + sum(map(len, neighbours)))))
    splits = (_try(neighbours, stages, cores, metis, seed) for seed in range(tries))
    parts = min(splits, key=lambda split: split.cut).parts
    homes = {nodes[index]: parts[index] for stage in stages for index in stage.members}
    free = list(cores)
    for node, part, edges in zip(nodes, parts, neighbours, strict=True):
        # With no inputs to follow, it joins its readers.
        if edges and not (node.deps or node.group or node in homes) and free[part]:
            homes[node] = part
            free[part] -= 1
    return homes


def stakes_of(nodes: Sequence[Node], sizes: Sequence[int | None], placed: Collection[Node]) -> dict[Node, float]:
    """For each placed task that reads only files that exist already, the bytes that may cross if it goes elsewhere."""
    readers = Counter(dep for node in placed for dep in set(node.deps))
    planned = set(nodes)
    return {
        node: readers[node] and readers[node] * (inf if size is None else size)
        for node, size in zip(nodes, sizes, strict=True)
        if node in placed and planned.isdisjoint(node.deps)
    }


def _link(nodes: Sequence[Node], sizes: Sequence[int | None]) -> list[dict[int, int]]:
    """Each edge weighs what its producer makes. One that has never run is taken to be like others of its kind."""
    usual: dict[object, list[int]] = {}
    for node, size in zip(nodes, sizes, strict=True):
        if size is not None:
            usual.setdefault(node.family, []).append(size)
    means = {family: sum(known) / len(known) for family, known in usual.items()}
    overall = sum(means.values()) / len(means) if means else 1.0
    numbers = {node: number for number, node in enumerate(nodes)}
    made = [0.0] * len(nodes)
    edges = []
    feeding = _groups_that_feed_tasks(nodes)
    for number, (node, size) in enumerate(zip(nodes, sizes, strict=True)):
        if node.group and node not in feeding:
            continue
        producers = [numbers[dep] for dep in dict.fromkeys(node.deps) if dep in numbers]
        edges += [(producer, number) for producer in producers]
        if node.group:
            made[number] = sum(made[producer] for producer in producers)
        else:
            made[number] = means.get(node.family, overall) if size is None else size
    scale = _RESOLUTION / (sum(made[producer] for producer, _ in edges) or 1)
    neighbours: list[dict[int, int]] = [{} for _ in nodes]
    for producer, reader in edges:
        neighbours[producer][reader] = neighbours[reader][producer] = max(1, round(made[producer] * scale))
    return neighbours


def _groups_that_feed_tasks(nodes: Sequence[Node]) -> set[Node]:
    """No bytes pass through the others, such as a list of targets."""
    feeding: set[Node] = set()
    for node in reversed(nodes):
        if not node.group or node in feeding:
            feeding.update(dep for dep in node.deps if dep.group)
    return feeding


def _try(neighbours: list[dict[int, int]], stages: list[Stage], cores: Sequence[int], metis: Metis, seed: int) -> Split:
    """METIS's answer depends on the order of the vertices, so each try has another."""
    order = list(range(len(neighbours)))
    Random(seed).shuffle(order)
    places = {vertex: place for place, vertex in enumerate(order)}
    kinds = min(len(stages), _MOST_WEIGHTS)  # in a deep graph neighbours share one, and are balanced afterwards
    rows = [[0] * kinds for _ in order]
    for rank, stage in enumerate(stages):
        for vertex, work in zip(stage.members, stage.work, strict=True):
            rows[places[vertex]][rank * kinds // len(stages)] = max(1, round(work * _RESOLUTION / len(stages)))
    shuffled = [{places[other]: size for other, size in neighbours[vertex].items()} for vertex in order]
    parts = metis.split(shuffled, rows, cores, _TOLERANCES[seed % len(_TOLERANCES)])
    split = Split(neighbours, stages, [parts[places[vertex]] for vertex in range(len(order))])
    split.balance()
    split.refine()
    return split
