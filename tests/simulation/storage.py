"""A storage that puts tasks' inputs on random hosts, moves them, and loses files with the only host that had them."""

from collections.abc import Sequence

from pwflow.data.storage import Storage, StorageContext
from pwflow.model.frontend import TaskSpec
from pwflow.scheduler import messages as m
from tests.simulation.workflow import FILE
from tests.simulation.world import World


class RandomStorage(Storage):
    stages_files = True
    holds_tasks = False

    def __init__(self, world: World, run, context: StorageContext) -> None:
        self._world = world
        self._run = run
        self._registry = context.registry
        self.locates_inputs = world.random.random() < 0.7
        self._made: dict[int, None] = {}
        self._doomed: list[int] = []

    def added(self, tasks: Sequence[TaskSpec]) -> None:
        random, hosts = self._world.random, len(self._registry.specs)
        if self.locates_inputs and tasks[0].id == 0:
            homes = {task.id: random.randrange(hosts) for task in tasks if random.random() < 0.1}
            self._registry.post(m.Partitioned(homes, {}))

    def nearness(self, task: TaskSpec, inputs: Sequence) -> tuple[m.InputBytes, bool]:
        world = self._world
        if world.random.random() < 0.1:
            world.within(1.0, self._run.loop.wake, self._registry.post, m.Moved(task.id, self._random_places()))
        return self._random_places(), world.random.random() < 0.5

    def _random_places(self) -> m.InputBytes:
        random, hosts = self._world.random, len(self._registry.specs)
        sizes = {random.randrange(hosts): random.choice((10, 80, 100)) for _ in range(random.choice((0, 1, 1, 2)))}
        return tuple(sizes.items())

    def bytes_read(self, start: m.Start, inputs: Sequence) -> dict:
        return {}

    def stage_out(self, ended: m.Ended, result: dict) -> None:
        self._registry.post(ended._replace(outcome="unfed") if result.get("detail") == "unfed" else ended)

    def accepted(self, start: m.Start) -> None:
        if self._run.front.tasks[start.task.id].kind == FILE:
            self._made[start.task.id] = None

    def strike(self) -> None:
        doomed = self._world.random.sample(list(self._made), min(len(self._made), 3))
        self._run.loop.wake(self._doomed.extend, doomed)

    def catch_up(self) -> m.FilesLost | None:
        """The files go as the scheduler hears of it. What a later() reads is on the master's disk, so that stays."""
        doomed, self._doomed = self._doomed, []
        world, run = self._world, self._run
        if not doomed or run.front.unexpanded:
            return None
        states = run.scheduler.graph.tasks
        lost = [task for task in dict.fromkeys(doomed) if states[task].state == "done" and states[task].present]
        for task in map(run.front.tasks.__getitem__, lost):
            world.reached["only copy lost"] += 1
            world.lost_files.add(task)
            world.disk.pop(task, None)  # a master that is stopping has ignored an earlier loss
        return m.FilesLost(lost)
