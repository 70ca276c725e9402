"""A journal whose unsynced tail can be lost, and a front end that judges freshness by it."""

from random import Random
from typing import NamedTuple

from pwflow.model.frontend import RuleSpec, TaskSpec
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
        self.tasks: list[Task] = []
        self.ids: dict[Task, int] = {}
        self.abandoned: set[Task] = set()
        self.known: dict[Task, int] = {}
        """What each finished file holds, or held before it was deleted."""

    def plan(self, roots: list[Task]) -> list[TaskSpec]:
        """Specs for the tasks that have none yet, each after its inputs."""
        first = len(self.tasks)
        self._number(roots)
        new = self.tasks[first:]
        wanted = {dep for task in new if self._is_missing(task) or task.kind == NAMED for dep in task.deps}
        return [self._spec(task, task in wanted) for task in new]

    def _number(self, roots: list[Task]) -> None:
        for task in roots:
            if task not in self.ids:
                self._number(task.deps)
                self.ids[task] = len(self.tasks)
                self.tasks.append(task)

    def _is_missing(self, task: Task) -> bool:
        return task.kind == FILE and not task.temp and task not in self._world.disk

    def _spec(self, task: Task, wanted: bool) -> TaskSpec:
        may_copy = self._speculates and task.may_copy
        rule = RuleSpec(("", 0), task.family, None, not task.has_action, task.kind != FILE, task.kind == OPTIONAL)
        rule = rule._replace(priority=task.priority, retries=task.retries, may_copy=may_copy)
        rule = rule._replace(is_timed=may_copy and self._world.races.random.random() < 0.6)
        is_sure = self._is_missing(task) and all(dep.kind == FILE and not dep.temp for dep in task.deps)
        request = task.request if is_sure and not isinstance(self._records.get(task), Unfinished) else None
        deps = [self.ids[dep] for dep in task.deps]
        return TaskSpec(
            self.ids[task], task.name, rule, deps, (), task.seconds, request, task.kind == GATE, task.temp, wanted
        )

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
