"""`--partition`: splits a graph over hosts so that few bytes cross, and each host has its share of each stage.

This is multi-constraint partitioning, after Tanaka and Tatebe (CCGrid 2012): each stage is a weight of its own. With
one weight for all, a host could get only early tasks and another only late ones, and they would work in turns.
"""

from __future__ import annotations

import ctypes
import os
import sys
from array import array
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate
from math import ceil, inf
from random import Random
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import PwflowError
from pwflow.model.frontend import DeclaredFiles, TaskId, TaskSpec
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.cluster.registry import HostRegistry
    from pwflow.cluster.spec import Cluster
    from pwflow.remote.wire.loop import Loop
    from pwflow.scheduler.scheduler import Scheduler

_LONGEST_WAIT = 10.0
_SLACK = 1.1
_FEW_WAVES = 2
_PASSES = 4
_MOST_WEIGHTS = 16
_RESOLUTION = 1 << 28  # all weights of one kind add up to at most this, since METIS may count in 32 bits
_MOST_TRIES = 60
_TOLERANCES = (1.03, 1.01, 1.06, 1.1, 1.2)
_EFFORT = 300_000  # the most vertices and edges in all tries together

_Edges = list[dict[int, int]]  # for each vertex, the weight of the edge to each of its neighbours
_Weights = list[list[int]]  # for each vertex, its weight of each kind
_Sizes = Sequence[int | None]  # for each task, the bytes of its outputs, if they are known


class Partitioning:
    """Holds a run's first tasks back until the hosts' cores are known and the graph is split over them."""

    def __init__(
        self, loop: Loop, registry: HostRegistry, scheduler: Scheduler, files: DeclaredFiles, cluster: Cluster
    ) -> None:
        """Raises PwflowError if METIS is missing."""
        self._metis = Metis()
        self._loop, self._registry, self._scheduler, self._files = loop, registry, scheduler, files
        self._hosts = cluster.hosts
        # A first task may leave its host for one that holds large inputs. But not if they are staged, since the first
        # host to get a common input would draw all its readers.
        self._weighs_sources = cluster.storage != "staged"
        self._cores = {index: spec.cores for index, spec in enumerate(self._hosts) if spec.cores}
        self._unheard = set(range(len(self._hosts))) - self._cores.keys()
        self._changes: list[tuple[int, bool]] = []  # the hosts that have come up or gone since `catch_up`
        registry.on_up.append(lambda index: self._changes.append((index, True)))
        registry.on_gone.append(lambda index, _: self._changes.append((index, False)))
        self._tasks: list[TaskSpec] = []
        self._held: list[Callable[[], object]] = []
        self._are_logins_begun = self._has_begun = self._is_done = False

    def added(self, tasks: Sequence[TaskSpec]) -> None:
        if not self._has_begun:
            self._tasks += tasks

    def hold(self, then: Callable[[], object]) -> bool:
        """Returns True, and calls back once the graph is split, unless the task may be queued now."""
        if self._is_done:
            return False
        if self._unheard and not self._are_logins_begun:
            # Hosts are logged into only once a task needs one, so the first task goes ahead.
            self._are_logins_begun = True
            self._loop.call_later(_LONGEST_WAIT, self._begin)
            return False
        self._held.append(then)
        if not self._unheard:
            self._begin()
        return True

    def catch_up(self) -> None:
        while self._changes:
            index, is_up = self._changes.pop(0)
            if index < len(self._hosts):
                self._unheard.discard(index)
                self._cores.pop(index, None)
                if is_up and (cores := self._scheduler.host_status(index).cores):
                    self._cores[index] = cores
                if self._are_logins_begun and not self._unheard:
                    self._begin()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        registry, status = self._registry, self._scheduler.task_status
        tasks, self._tasks = [task for task in self._tasks if not status(task.id).is_done], []
        sizes = [None if task.rule.group else self._files.output_bytes(task) for task in tasks]
        hosts = sorted(self._cores)
        cores = [self._cores[host] for host in hosts]

        def done(parts: dict[TaskId, int], error: Exception | None) -> None:
            if cause := error if self._hosts else "no host is known before the run starts":
                registry.emit({"event": "warning", "text": f"the graph is not partitioned: {cause}"})
            else:
                homes = {task: hosts[part] for task, part in parts.items()}
                registry.post(m.Partitioned(homes, stakes_of(tasks, sizes, parts) if self._weighs_sources else {}))
                counts = Counter(homes.values())
                registry.emit({"event": "partitioned", "tasks": {self._hosts[h].name: counts[h] for h in hosts}})
            self._is_done = True
            for then in self._held:
                then()

        self._loop.in_thread(lambda: partition(tasks, sizes, cores, self._metis), done)


def partition(tasks: Sequence[TaskSpec], sizes: _Sizes, cores: Sequence[int], metis: Metis) -> dict[TaskId, int]:
    """Returns each task's host, as an index into `cores`. `tasks` come after their inputs.

    A stage with fewer tasks than there are hosts cannot be balanced. Its tasks are left out, to follow their inputs.
    """
    stages = _wide_stages(tasks, cores) if len(cores) > 1 else []
    if not stages:
        return {}
    neighbours = _link(tasks, sizes)
    tries = max(1, min(_MOST_TRIES, _EFFORT // (len(tasks) + sum(map(len, neighbours)))))
    splits = (_try(neighbours, stages, cores, metis, seed) for seed in range(tries))
    parts = min(splits, key=lambda split: split.cut).parts
    homes = {tasks[index].id: parts[index] for stage in stages for index in stage.members}
    free = list(cores)
    for task, part, edges in zip(tasks, parts, neighbours, strict=True):
        # A task with no inputs to follow joins its readers.
        if edges and not (task.deps or task.rule.group or task.id in homes) and free[part]:
            homes[task.id] = part
            free[part] -= 1
    return homes


def stakes_of(tasks: Sequence[TaskSpec], sizes: _Sizes, placed: Collection[TaskId]) -> dict[TaskId, float]:
    """Returns, for each placed task that reads only existing files, the bytes that may cross if it runs elsewhere."""
    readers = Counter(dep for task in tasks if task.id in placed for dep in set(task.deps))
    planned = {task.id for task in tasks}
    return {
        task.id: readers[task.id] and readers[task.id] * (inf if size is None else size)
        for task, size in zip(tasks, sizes, strict=True)
        if task.id in placed and planned.isdisjoint(task.deps)
    }


def _link(tasks: Sequence[TaskSpec], sizes: _Sizes) -> _Edges:
    """Returns each task's edges, which weigh what their producers make. An unknown size is its family's mean."""
    usual: dict[object, list[int]] = {}
    for task, size in zip(tasks, sizes, strict=True):
        if size is not None:
            usual.setdefault(task.rule.family, []).append(size)
    means = {family: sum(known) / len(known) for family, known in usual.items()}
    overall = sum(means.values()) / len(means) if means else 1.0
    numbers = {task.id: number for number, task in enumerate(tasks)}
    made = [0.0] * len(tasks)
    edges = []
    feeding = _groups_that_feed_tasks(tasks)
    for number, (task, size) in enumerate(zip(tasks, sizes, strict=True)):
        if task.rule.group and task.id not in feeding:
            continue
        producers = [numbers[dep] for dep in dict.fromkeys(task.deps) if dep in numbers]
        edges += [(producer, number) for producer in producers]
        if task.rule.group:
            made[number] = sum(made[producer] for producer in producers)
        else:
            made[number] = means.get(task.rule.family, overall) if size is None else size
    scale = _RESOLUTION / (sum(made[producer] for producer, _ in edges) or 1)
    neighbours: _Edges = [{} for _ in tasks]
    for producer, reader in edges:
        neighbours[producer][reader] = neighbours[reader][producer] = max(1, round(made[producer] * scale))
    return neighbours


def _groups_that_feed_tasks(tasks: Sequence[TaskSpec]) -> set[TaskId]:
    """No bytes pass through other groups, such as a list of targets."""
    feeding: set[TaskId] = set()
    for task in reversed(tasks):
        if not task.rule.group or task.id in feeding:
            feeding.update(task.deps)
    return feeding


def _try(neighbours: _Edges, stages: list[_Stage], cores: Sequence[int], metis: Metis, seed: int) -> _Split:
    """The result depends on the order of the vertices, so each try shuffles them anew."""
    order = list(range(len(neighbours)))
    Random(seed).shuffle(order)
    places = {vertex: place for place, vertex in enumerate(order)}
    kinds = min(len(stages), _MOST_WEIGHTS)  # neighbouring stages may share a weight, and are balanced afterwards
    rows = [[0] * kinds for _ in order]
    for rank, stage in enumerate(stages):
        for vertex, work in zip(stage.members, stage.work, strict=True):
            rows[places[vertex]][rank * kinds // len(stages)] = max(1, round(work * _RESOLUTION / len(stages)))
    shuffled = [{places[other]: size for other, size in neighbours[vertex].items()} for vertex in order]
    parts = metis.split(shuffled, rows, cores, _TOLERANCES[seed % len(_TOLERANCES)])
    split = _Split(neighbours, stages, [parts[places[vertex]] for vertex in range(len(order))])
    split.balance()
    split.refine()
    return split


class _Stage(NamedTuple):
    """The tasks at one depth of the graph."""

    members: list[int]  # the indices of its tasks
    work: list[float]  # each task's share of the stage
    limits: list[float]  # the share that each host may take


def depths_of(tasks: Sequence[TaskSpec]) -> list[int]:
    """Returns the number of tasks on the longest path that ends with each. It is 0 for a group."""
    depths: dict[TaskId, int] = {}
    for task in tasks:
        depths[task.id] = max((depths.get(dep, 0) for dep in task.deps), default=0) + (not task.rule.group)
    return [0 if task.rule.group else depths[task.id] for task in tasks]


def _wide_stages(tasks: Sequence[TaskSpec], cores: Sequence[int]) -> list[_Stage]:
    """Returns the stages with a task for each host. A host may take a tenth over its share, or that rounded up."""
    by_depth: dict[int, list[int]] = {}
    for index, depth in enumerate(depths_of(tasks)):
        if depth:
            by_depth.setdefault(depth, []).append(index)
    total = sum(cores)
    stages = []
    for _, members in sorted(by_depth.items()):
        if (count := len(members)) < len(cores):
            continue
        seconds = [max(tasks[index].seconds, 1e-4) for index in members]
        work = sum(seconds)
        limits = [max(_SLACK * each / total, ceil(count * each / total) / count) for each in cores]
        # In a wave or two, one task more than a host has cores for costs more than any difference in their times.
        shares = [1 / count] * count if count <= _FEW_WAVES * total else [each / work for each in seconds]
        stages.append(_Stage(members, shares, [limit + 1e-9 for limit in limits]))
    return stages


class _Split:
    """Finishes a partition. METIS treats balance as a wish, and with several weights on a small graph is far off."""

    def __init__(self, neighbours: _Edges, stages: Sequence[_Stage], parts: list[int]) -> None:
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
        """Returns the weight of a vertex's edges into each part."""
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
        """Takes tasks from hosts that have too many, first those whose leaving costs least."""
        for stage in self._stages:
            for vertex in sorted(filter(self._is_surplus, stage.members), key=self._way_out):
                if self._is_surplus(vertex):
                    self._move(vertex, self._way_out(vertex)[1])

    def _way_out(self, vertex: int) -> tuple[float, int]:
        """Returns the cost of moving a vertex, and where to. It stays if any other host would then be worse off."""
        pulls, own, work, room = self._pulls(vertex), self.parts[vertex], self._work[vertex], self._room[vertex]
        assert room
        emptiest = max(range(len(room)), key=room.__getitem__)
        choices = [part for part in pulls if part != own and room[part] >= work]
        if room[emptiest] - work > room[own]:
            choices.append(emptiest)
        return min(((pulls[own] - pulls[part], part) for part in choices), default=(inf, own))

    def refine(self) -> None:
        """Moves tasks to where more of their bytes are, if there is room, or to make room for such moves."""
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


_METIS_VARIABLE = "PWFLOW_METIS"
_METIS_NAMES = ("libmetis.so.5", "libmetis.so", "libmetis.dylib")
_METIS_NOPTIONS = 40
_METIS_OK = 1
_FEW_VERTICES = 8


class Metis:
    """METIS 5, called through ctypes, since pymetis ignores all weights but the first."""

    def __init__(self) -> None:
        named = os.environ.get(_METIS_VARIABLE)
        beside_python = [os.path.join(sys.prefix, "lib", name) for name in _METIS_NAMES]
        for name in [named] if named else [*_METIS_NAMES, *beside_python]:
            try:
                library = ctypes.CDLL(name)
                set_defaults, self._split = library.METIS_SetDefaultOptions, library.METIS_PartGraphRecursive
                break
            except (OSError, AttributeError):
                continue
        else:
            problem = f"{_METIS_VARIABLE} names {named}, which is not that" if named else "it is not installed"
            raise PwflowError(
                f"--partition needs the METIS 5 library, and {problem}. Install libmetis5 (Debian, Ubuntu) or metis "
                f"(conda-forge, Fedora), or give the path of libmetis.so in {_METIS_VARIABLE}"
            )
        # The library was built with integers of 32 or 64 bits. How much of this array it fills with -1 tells which.
        options = (ctypes.c_int32 * (2 * _METIS_NOPTIONS))()
        set_defaults(options)
        self._integer = "q" if options[-1] else "i"

    def split(self, neighbours: _Edges, weights: _Weights, shares: Sequence[float], tolerance: float) -> list[int]:
        """Returns each vertex's part. Each kind of weight is spread over the parts by `shares`, within `tolerance`."""
        if len(shares) == 1 or not weights:
            return [0] * len(weights)
        if len(shares) == 2 or len(weights) * min(shares) >= _FEW_VERTICES * sum(shares):
            return self._call(neighbours, weights, shares, tolerance)
        # A part may come out empty, and METIS would complain of that on standard output. So halve the parts here.
        middle = len(shares) // 2
        sides = self._call(neighbours, weights, [sum(shares[:middle]), sum(shares[middle:])], tolerance)
        parts = [0] * len(weights)
        for side, its_shares in enumerate((shares[:middle], shares[middle:])):
            places = {vertex: place for place, vertex in enumerate(v for v, s in enumerate(sides) if s == side)}
            edges = [{places[v]: size for v, size in neighbours[vertex].items() if v in places} for vertex in places]
            inner = self.split(edges, [weights[vertex] for vertex in places], its_shares, tolerance)
            for vertex, part in zip(places, inner, strict=True):
                parts[vertex] = side * middle + part
        return parts

    def _call(self, neighbours: _Edges, weights: _Weights, shares: Sequence[float], tolerance: float) -> list[int]:
        kinds, total = len(weights[0]), sum(shares)
        parts = self._integers([0] * len(weights))
        arguments: list[array[Any] | None] = [
            self._integers([len(weights)]),
            self._integers([kinds]),
            self._integers(accumulate(map(len, neighbours), initial=0)),
            self._integers([other for edges in neighbours for other in edges] or [0]),
            self._integers(weight for vertex in weights for weight in vertex),
            None,
            self._integers([weight for edges in neighbours for weight in edges.values()] or [0]),
            self._integers([len(shares)]),
            array("f", [share / total for share in shares for _ in range(kinds)]),
            array("f", [tolerance] * kinds),
            None,
            self._integers([0]),
            parts,
        ]
        status = self._split(*(ctypes.c_void_p(each.buffer_info()[0] if each else None) for each in arguments))
        if status != _METIS_OK:
            raise PwflowError(f"METIS could not partition the graph (its status was {status})")
        return parts.tolist()

    def _integers(self, values: Iterable[int]) -> array[int]:
        return array(self._integer, values)
