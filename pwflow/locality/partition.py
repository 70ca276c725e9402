"""Splits a graph over hosts so that few bytes cross, and each host has its share of every stage.

This is multi-constraint partitioning, after Tanaka and Tatebe (CCGrid 2012): each stage is a weight of its own. With
one weight for all, a host could get only early tasks and another only late ones, and they would work in turns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from random import Random

from pwflow.core.state import Node
from pwflow.locality.balance import Split, Weight
from pwflow.locality.metis import Metis

_MOST_WEIGHTS = 16
_RESOLUTION = 1 << 28
"""What all weights of one kind add up to, at most. METIS may count in 32 bits."""
_MOST_TRIES = 40
_EFFORT = 200_000
"""Vertices and edges in all tries together."""


def partition(
    nodes: Sequence[Node], sizes: Sequence[int | None], cores: Sequence[int], metis: Metis
) -> dict[Node, int]:
    """Each task's host, as an index into `cores`. `nodes` come after their inputs; `sizes` are their outputs' bytes.

    A stage with fewer tasks than there are hosts cannot be balanced. Its tasks are left out, to follow their inputs.
    """
    stages = stages_of(nodes)
    tasks_in = Counter(stage for stage in stages if stage)
    wide = sorted(stage for stage, tasks in tasks_in.items() if tasks >= len(cores))
    if len(cores) < 2 or not wide:
        return {}
    weights = _weigh(nodes, stages, {stage: rank for rank, stage in enumerate(wide)})
    neighbours = _link(nodes, sizes)
    tries = max(1, min(_MOST_TRIES, _EFFORT // (len(nodes) + sum(map(len, neighbours)))))
    splits = (_try(neighbours, weights, cores, metis, seed) for seed in range(tries))
    best = min(splits, key=lambda split: split.cut)
    return {node: part for node, part, weight in zip(nodes, best.parts, weights, strict=True) if weight}


def stages_of(nodes: Sequence[Node]) -> list[int]:
    """The number of tasks on the longest path that ends with each. It is 0 for a group."""
    depths: dict[Node, int] = {}
    for node in nodes:
        depths[node] = max((depths.get(dep, 0) for dep in node.deps), default=0) + (not node.group)
    return [0 if node.group else depths[node] for node in nodes]


def _weigh(nodes: Sequence[Node], stages: list[int], ranks: dict[int, int]) -> list[Weight | None]:
    seconds: Counter[int] = Counter()
    for node, stage in zip(nodes, stages, strict=True):
        seconds[stage] += max(1, round(node.seconds * 1000))
    whole = _RESOLUTION // len(ranks)
    return [
        Weight(ranks[stage], max(1, round(whole * node.seconds * 1000 / seconds[stage]))) if stage in ranks else None
        for node, stage in zip(nodes, stages, strict=True)
    ]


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


def _try(
    neighbours: list[dict[int, int]], weights: list[Weight | None], cores: Sequence[int], metis: Metis, seed: int
) -> Split:
    """METIS's answer depends on the order of the vertices, so each try has another."""
    order = list(range(len(weights)))
    Random(seed).shuffle(order)
    places = {vertex: place for place, vertex in enumerate(order)}
    stages = 1 + max(weight.stage for weight in weights if weight)
    kinds = min(stages, _MOST_WEIGHTS)  # in a deep graph neighbouring stages share one, and are balanced afterwards
    rows = [[0] * kinds for _ in order]
    for row, vertex in zip(rows, order, strict=True):
        if weight := weights[vertex]:
            row[weight.stage * kinds // stages] = weight.work
    shuffled = [{places[other]: size for other, size in neighbours[vertex].items()} for vertex in order]
    parts = metis.split(shuffled, rows, cores)
    split = Split(neighbours, weights, cores, [parts[places[vertex]] for vertex in range(len(order))])
    split.balance()
    split.refine()
    return split
