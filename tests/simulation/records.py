"""A journal whose unsynced tail can be lost, and a front end that judges freshness by it."""

from random import Random
from typing import NamedTuple

from pwflow.scheduler.state import Node
from tests.simulation.workflow import FILE, GATE, NAMED, OPTIONAL, Task, files_behind
from tests.simulation.world import World


class Success(NamedTuple):
    version: int
    inputs: tuple
    content: int


class Unfinished(NamedTuple):
    run: object
    hosts: tuple[str, ...]
    """Empty once its processes are known to have ended."""
    private: tuple = ()


class Journal:
    def __init__(self) -> None:
        self.records: dict[Task, Success | Unfinished | None] = {}
        self._unsynced: list[tuple[Task, Success | Unfinished | None]] = []

    def put(self, task: Task, record: Success | Unfinished | None) -> None:
        self._unsynced.append((task, self.records.get(task)))
        self.records[task] = record

    def sync(self) -> None:
        self._unsynced.clear()

    def lose_tail(self, random: Random) -> int:
        lost = random.randint(0, len(self._unsynced))
        for _ in range(lost):
            task, earlier = self._unsynced.pop()
            self.records[task] = earlier
        self.sync()
        return lost


class FrontEnd:
    """It sees whether a file exists but not what it holds, so a wrong record ends as a wrong file."""

    def __init__(self, world: World, journal: Journal, speculates: bool) -> None:
        self._speculates = speculates
        self._world = world
        self._records = journal.records
        self.nodes: dict[Task, Node] = {}
        self.abandoned: set[Task] = set()
        self.known: dict[Task, int] = {}
        """What each finished file holds, or held before it was deleted."""

    def plan(self, roots: list[Task]) -> list[Node]:
        """Nodes for the tasks that have none yet, each after its inputs."""
        added: list[Node] = []
        for task in roots:
            if task not in self.nodes:
                added += self.plan(task.deps)
                added.append(self._node_for(task))
        return added

    def _node_for(self, task: Task) -> Node:
        node = self.nodes[task] = Node(len(self.nodes), task.name, [self.nodes[dep] for dep in task.deps], task)
        node.group, node.stands_for_inputs = not task.has_action, task.kind != FILE
        node.tolerant, node.awaits_expansion, node.temp = task.kind == OPTIONAL, task.kind == GATE, task.temp
        node.priority, node.seconds, node.family, node.retries = task.priority, task.seconds, task.family, task.retries
        if self._speculates and task.may_copy:
            node.may_copy, node.is_timed = True, self._world.races.random.random() < 0.6
        is_missing = task.kind == FILE and not task.temp and task not in self._world.disk
        if is_missing or task.kind == NAMED:
            for dep in node.deps:
                dep.wanted |= dep.state == "waiting"
        if is_missing and all(dep.kind == FILE and not dep.temp for dep in task.deps):
            if not isinstance(self._records.get(task), Unfinished):
                node.sure_request = task.request
        return node

    def inputs(self, task: Task) -> list[Task]:
        return files_behind(task.deps, self.abandoned) if task.deps else []

    def versions(self, files: list[Task]) -> tuple:
        return tuple(self.known.get(file) for file in files)

    def is_fresh(self, task: Task) -> bool:
        record = self._records.get(task)
        if not isinstance(record, Success) or not (task.temp or task in self._world.disk):
            return False
        if record[:2] != (task.version, self.versions(self.inputs(task))):
            return False
        self.known[task] = record.content
        return True
