"""Splits a graph over hosts so that few bytes cross, and each host has its share of every stage.

This is multi-constraint partitioning, after Tanaka and Tatebe (CCGrid 2012): each stage is a weight of its own. With
one weight for all, a host could get only early tasks and another only late ones, and they would work in turns.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from math import ceil, inf
from random import Random
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.spec import HostSpec
from pwflow.data.metis import Metis
from pwflow.model.frontend import DeclaredFiles, TaskId, TaskSpec
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.state.events import Emit

# A graph's stages, and how much of each a host may take.


_SLACK = 1.1
_FEW_WAVES = 2


class Stage(NamedTuple):
    members: list[int]
    """Indices of its tasks."""
    work: list[float]
    """Each task's share of the stage."""
    limits: list[float]
    """The share that each host may take."""


def depths_of(nodes: Sequence[TaskSpec]) -> list[int]:
    """The number of tasks on the longest path that ends with each. It is 0 for a group."""
    depths: dict[TaskId, int] = {}
    for node in nodes:
        depths[node.id] = max((depths.get(dep, 0) for dep in node.deps), default=0) + (not node.rule.group)
    return [0 if node.rule.group else depths[node.id] for node in nodes]


def wide_stages(nodes: Sequence[TaskSpec], cores: Sequence[int]) -> list[Stage]:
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


# Finishes a partition. METIS treats balance as a wish, and with several weights on a small graph it can be far off.


_PASSES = 4


class Split:
    def __init__(self, neighbours: list[dict[int, int]], stages: Sequence[Stage], parts: list[int]) -> None:
        self._neighbours = neighbours
        self._stages = stages
        self.parts = parts
        self._work = [0.0] * len(parts)
        self._room: list[list[float] | None] = [None] * len(parts)
        """For each task, how much more of its stage each host may take. A stage's tasks share the list."""
        for stage in stages:
            room = list(stage.limits)
            for vertex, work in zip(stage.members, stage.work, strict=True):
                self._work[vertex], self._room[vertex] = work, room
                room[parts[vertex]] -= work

    @property
    def cut(self) -> int:
        parts = self.parts
        ends = enumerate(self._neighbours)
        return sum(size for one, edges in ends for other, size in edges.items() if parts[other] != parts[one]) // 2

    def _pulls(self, vertex: int) -> Counter[int]:
        """The weight of its edges into each part."""
        pulls: Counter[int] = Counter()
        for other, size in self._neighbours[vertex].items():
            pulls[self.parts[other]] += size
        return pulls

    def _move(self, vertex: int, part: int) -> None:
        if room := self._room[vertex]:
            room[self.parts[vertex]] += self._work[vertex]
            room[part] -= self._work[vertex]
        self.parts[vertex] = part

    def _is_surplus(self, vertex: int) -> bool:
        room = self._room[vertex]
        return room is not None and room[self.parts[vertex]] < 0

    def balance(self) -> None:
        """Take tasks from hosts that have too many, first those whose leaving costs least."""
        for stage in self._stages:
            for vertex in sorted(filter(self._is_surplus, stage.members), key=self._way_out):
                if self._is_surplus(vertex):
                    self._move(vertex, self._way_out(vertex)[1])

    def _way_out(self, vertex: int) -> tuple[float, int]:
        """What it costs to move it, and where to. It stays if any other host would be worse off than its own is."""
        pulls, own, work, room = self._pulls(vertex), self.parts[vertex], self._work[vertex], self._room[vertex]
        assert room
        emptiest = max(range(len(room)), key=room.__getitem__)
        choices = [part for part in pulls if part != own and room[part] >= work]
        if room[emptiest] - work > room[own]:
            choices.append(emptiest)
        return min(((pulls[own] - pulls[part], part) for part in choices), default=(float("inf"), own))

    def refine(self) -> None:
        """Move tasks to where more of their bytes are, if there is room, or to make room for such moves."""
        for _ in range(_PASSES):
            before = self.parts[:]
            for vertex, room in enumerate(self._room):
                pulls, own, work = self._pulls(vertex), self.parts[vertex], self._work[vertex]
                for part, pull in pulls.most_common():
                    if part != own and (room is None or room[part] >= work):
                        if pull > pulls[own] or (pull == pulls[own] and room and room[part] - work > room[own]):
                            self._move(vertex, part)
                        break
            if self.parts == before:
                return


_MOST_WEIGHTS = 16
_RESOLUTION = 1 << 28
"""What all weights of one kind add up to, at most. METIS may count in 32 bits."""
_MOST_TRIES = 60
_TOLERANCES = (1.03, 1.01, 1.06, 1.1, 1.2)
_EFFORT = 300_000
"""Vertices and edges in all tries together."""


def partition(
    nodes: Sequence[TaskSpec], sizes: Sequence[int | None], cores: Sequence[int], metis: Metis
) -> dict[TaskId, int]:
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
    homes = {nodes[index].id: parts[index] for stage in stages for index in stage.members}
    free = list(cores)
    for node, part, edges in zip(nodes, parts, neighbours, strict=True):
        # With no inputs to follow, it joins its readers.
        if edges and not (node.deps or node.rule.group or node.id in homes) and free[part]:
            homes[node.id] = part
            free[part] -= 1
    return homes


def stakes_of(
    nodes: Sequence[TaskSpec], sizes: Sequence[int | None], placed: Collection[TaskId]
) -> dict[TaskId, float]:
    """For each placed task that reads only files that exist already, the bytes that may cross if it goes elsewhere."""
    readers = Counter(dep for node in nodes if node.id in placed for dep in set(node.deps))
    planned = {node.id for node in nodes}
    return {
        node.id: readers[node.id] and readers[node.id] * (inf if size is None else size)
        for node, size in zip(nodes, sizes, strict=True)
        if node.id in placed and planned.isdisjoint(node.deps)
    }


def _link(nodes: Sequence[TaskSpec], sizes: Sequence[int | None]) -> list[dict[int, int]]:
    """Each edge weighs what its producer makes. One that has never run is taken to be like others of its kind."""
    usual: dict[object, list[int]] = {}
    for node, size in zip(nodes, sizes, strict=True):
        if size is not None:
            usual.setdefault(node.rule.family, []).append(size)
    means = {family: sum(known) / len(known) for family, known in usual.items()}
    overall = sum(means.values()) / len(means) if means else 1.0
    numbers = {node.id: number for number, node in enumerate(nodes)}
    made = [0.0] * len(nodes)
    edges = []
    feeding = _groups_that_feed_tasks(nodes)
    for number, (node, size) in enumerate(zip(nodes, sizes, strict=True)):
        if node.rule.group and node.id not in feeding:
            continue
        producers = [numbers[dep] for dep in dict.fromkeys(node.deps) if dep in numbers]
        edges += [(producer, number) for producer in producers]
        if node.rule.group:
            made[number] = sum(made[producer] for producer in producers)
        else:
            made[number] = means.get(node.rule.family, overall) if size is None else size
    scale = _RESOLUTION / (sum(made[producer] for producer, _ in edges) or 1)
    neighbours: list[dict[int, int]] = [{} for _ in nodes]
    for producer, reader in edges:
        neighbours[producer][reader] = neighbours[reader][producer] = max(1, round(made[producer] * scale))
    return neighbours


def _groups_that_feed_tasks(nodes: Sequence[TaskSpec]) -> set[TaskId]:
    """No bytes pass through the others, such as a list of targets."""
    feeding: set[TaskId] = set()
    for node in reversed(nodes):
        if not node.rule.group or node.id in feeding:
            feeding.update(node.deps)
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


# `--partition`: holds the first tasks back until the hosts' cores are known and the graph is split over them.


_LONGEST_WAIT = 10.0


class Partitioning:
    def __init__(
        self,
        loop: Loop,
        front: DeclaredFiles,
        listed: Sequence[HostSpec],
        emit: Emit,
        post: Callable[[m.Partitioned], object],
        status: Callable[[TaskId], m.TaskStatus],
    ) -> None:
        """Raises PwflowError if METIS is missing."""
        self._metis = Metis()
        self._loop = loop
        self._front = front
        self._emit = emit
        self._post = post
        self._status = status
        self._cores = {index: spec.cores for index, spec in enumerate(listed) if spec.cores}
        self._unheard = set(range(len(listed))) - self._cores.keys()
        self._names = {index: spec.name for index, spec in enumerate(listed)}
        self._held: list[Callable[[], object]] = []
        self._has_begun = self._are_logins_begun = False
        self.nodes: list[TaskSpec] = []
        self.is_done = False

    def when_done(self, is_local: bool, then: Callable[[], object]) -> None:
        if self.is_done or is_local:
            then()
        elif self._unheard and not self._are_logins_begun:
            # Hosts are only logged into once a task needs one, so this one goes ahead.
            self._are_logins_begun = True
            self._loop.call_later(_LONGEST_WAIT, self._begin)
            then()
        else:
            self._held.append(then)
            if not self._unheard:
                self._begin()

    def host_answered(self, index: int, cores: int | None) -> None:
        """With None, it is lost."""
        if index in self._names:
            self._unheard.discard(index)
            self._cores.pop(index, None)
            if cores:
                self._cores[index] = cores
            if self._are_logins_begun and not self._unheard:
                self._begin()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        nodes = [node for node in self.nodes if not self._status(node.id).is_done]
        sizes = [None if node.rule.group else self._front.output_bytes(node) for node in nodes]
        hosts = sorted(self._cores)
        cores = [self._cores[host] for host in hosts]

        def done(parts: dict[TaskId, int], error: Exception | None) -> None:
            if not self._names:
                self._emit(
                    {"event": "warning", "text": "the graph is not partitioned: no host is known before the run starts"}
                )
            elif error:
                self._emit({"event": "warning", "text": f"the graph is not partitioned: {error}"})
            else:
                counts = dict.fromkeys([self._names[host] for host in hosts], 0)
                for part in parts.values():
                    counts[self._names[hosts[part]]] += 1
                homes = {task: hosts[part] for task, part in parts.items()}
                self._post(m.Partitioned(homes, stakes_of(nodes, sizes, parts)))
                self._emit({"event": "partitioned", "tasks": counts})
            self.is_done, self.nodes = True, []
            for then in self._held:
                then()

        self._loop.in_thread(lambda: partition(nodes, sizes, cores, self._metis), done)
