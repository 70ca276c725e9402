"""Where the inputs of tasks are said to lie, and files that are lost with the only host that had them."""

from math import inf

from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import TaskState as Node
from tests.simulation.workflow import FILE, Task
from tests.simulation.world import HALF_WRITTEN, Violation, World


class Places:
    def __init__(self, world: World, run) -> None:
        self._world = world
        self._run = run
        self._is_on = world.random.random() < 0.4
        self._holder: dict[Node, int] = {}

    def _random_near(self, node: Node) -> tuple[tuple[int, int], ...]:
        random, hosts = self._world.random, len(self._run.core.hosts.by_id)
        near = {random.randrange(hosts): random.choice((10, 80, 100)) for _ in range(random.choice((0, 1, 1, 2)))}
        return tuple(near.items())

    def _note(self, node: Node, near: tuple[tuple[int, int], ...]) -> None:
        self._holder.pop(node, None)
        if node.home is not None or len(near) == 1:
            self._holder[node] = near[0][0] if node.home is None else node.home

    def of(self, node: Node) -> tuple[tuple[tuple[int, int], ...], bool]:
        """The last two fields of Stale."""
        random = self._world.random
        if not self._is_on:
            return (), False
        node.spec = node.spec._replace(rule=node.spec.rule._replace(steal=random.random() < 0.8))
        node.home = random.randrange(len(self._run.core.hosts.by_id)) if random.random() < 0.1 else None
        near = self._random_near(node)
        self._note(node, near)
        if random.random() < 0.1:
            self._world.within(1.0, self._run.post, m.Moved(node.id, self._random_near(node)))
        return near, random.random() < 0.5

    def moved(self, event: m.Moved) -> None:
        if (node := self._run.core.graph.tasks[event.task]).state == "ready":
            self._note(node, event.near)

    def check(self, attempt: m.Start, inputs: list[Task]) -> None:
        core, world = self._run.core, self._world
        node, task = core.graph.tasks[attempt.task.id], self._run.front.tasks[attempt.task.id]
        for file in inputs if not attempt.follows else ():
            if file in world.lost_files and world.disk.get(file) is HALF_WRITTEN:
                raise Violation(f"{task.name} is sent although its input {file.name} is lost", task)
        if node not in self._holder or not core.policy.affinity or node.avoid or attempt.gang or attempt.follows:
            return
        holder = core.hosts.by_id[self._holder[node] if node.home is None else node.home]
        if holder.id == attempt.host:
            world.reached["placed with its inputs"] += 1
        elif node.spec.rule.steal and core.policy.steal:
            world.reached["stolen"] += 1
        elif holder.state == "up" and holder.ends_at == inf and not (holder.losses or node.mem_floor):
            if self._run.connections.machines[holder.id].suits(task.request) and holder.id not in self._run.ever_lost:
                raise Violation(f"{task.name} is stolen although it may not be", task)

    def strike(self) -> None:
        tasks = self._run.front.tasks
        made = [node.id for node in self._run.core.graph.tasks if node.tries and tasks[node.id].kind == FILE]
        if made and not self._run.has_ended:
            self._run.post(m.FilesLost(self._world.random.sample(made, min(len(made), 3))))

    def lose(self, ids: list[int]) -> m.FilesLost:
        """They go as the core hears of it. The master reads what a gate needs from its own disk, so that stays."""
        if any(node.awaits_expansion for node in self._run.core.graph.tasks):
            return m.FilesLost([])
        nodes = self._run.core.graph.tasks
        lost = [number for number in ids if nodes[number].state == "done" and nodes[number].present]
        for task in map(self._run.front.tasks.__getitem__, lost):
            self._world.reached["only copy lost"] += 1
            self._world.lost_files.add(task)
            del self._world.disk[task]
        return m.FilesLost(lost)
