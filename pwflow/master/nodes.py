"""Makes the core's nodes from a front end's tasks."""

from __future__ import annotations

from collections.abc import Sequence

from pwflow.core.state import DONE, Node
from pwflow.graph.frontend import FrontEnd, Task


class Nodes:
    def __init__(self, front: FrontEnd, retries: int, speculates: bool) -> None:
        self._front = front
        self._retries = retries
        self._speculates = speculates
        self._by_task: dict[Task, Node] = {}

    def of(self, tasks: Sequence[Task]) -> list[Node]:
        """Tasks that are plainly up to date have no node, and are left out."""
        return [self._by_task[task] for task in tasks if task in self._by_task]

    def finished(self) -> list[Task]:
        return [task for task, node in self._by_task.items() if node.state == DONE]

    def add(self, tasks: Sequence[Task]) -> list[Node]:
        nodes = []
        for task, traits in zip(tasks, self._front.traits(tasks), strict=True):
            node = self._by_task[task] = Node(len(self._by_task), task.name, self.of(task.deps), task)
            if traits.stands_for_inputs or traits.temp:
                node.group, node.stands_for_inputs, node.tolerant, node.open_gate, node.temp, node.wanted = traits[:6]
            node.priority, node.seconds, node.family = traits.priority, traits.seconds, traits.family
            node.retries = self._retries if traits.retries is None else traits.retries
            node.sure_request = traits.sure_request
            if not traits.steal:
                node.steal = False
            if traits.may_copy and self._speculates:
                node.may_copy, node.is_timed = True, self._front.is_timed(task)
            nodes.append(node)
        return nodes
