"""What the run log needs beyond the bare events: the graph, and each attempt's command and usage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pwflow.core.state import Attempt, Node
from pwflow.errors import show_place
from pwflow.graph.frontend import FrontEnd, Job
from pwflow.graph.grouping import Grouping
from pwflow.graph.resources import CORE

_LONGEST_COMMAND = 30_000
_MOST_WORDS = 3000


class GraphRecorder:
    """It writes whole lists at a time, which costs a task far less than an event of its own."""

    def __init__(self, front: FrontEnd, emit: Callable[..., object]) -> None:
        self._front = front
        self._emit = emit
        self._grouping = Grouping()
        self._timed: list[bool] = []
        self._rules: list[int | None] = []
        self._seconds: dict[int | None, list[float]] = {}
        self._last_added = 0
        self.up_to_date: list[int] = []
        self.abandoned: list[int] = []

    def added(self, nodes: Sequence[Node]) -> None:
        self._last_added = len(nodes)
        if not nodes:
            return
        grouping, label = self._grouping, self._front.label
        actions = [node for node in nodes if not node.group]
        numbers = grouping.add([node.family for node in actions], [label(node.task) for node in actions])
        examples = dict(zip(numbers, actions, strict=True))
        for number in range(len(self._timed), len(grouping.labels)):
            task = examples[number].task
            self._timed.append(self._front.is_timed(task))
            place = "" if number in grouping.by_name else show_place(task.place)
            self._emit("rule", rule=number, label=grouping.labels[number], place=place)
        in_turn = iter(numbers)
        rules = [None if node.group else next(in_turn) for node in nodes]
        self._rules += rules
        needs = [[dep.id for dep in node.deps] if node.deps else () for node in nodes]
        details: dict[str, Any] = {"first": nodes[0].id, "rules": rules, "needs": needs}
        if any(self._timed):
            details["expected_ms"] = [
                int(node.seconds * 1000) if rule is not None and self._timed[rule] else None
                for node, rule in zip(nodes, rules, strict=True)
            ]
        self._emit("tasks", **details)

    def grew(self, gate: Node, deps: Sequence[Node]) -> None:
        """Call after `added`."""
        self._emit("task_grew", node=gate.id, needs=[dep.id for dep in deps], added=self._last_added)

    def took(self, node: Node, seconds: float) -> None:
        sums = self._seconds.get(self._rules[node.id]) or self._seconds.setdefault(self._rules[node.id], [0, 0])
        sums[0] += seconds
        sums[1] += 1

    def close(self) -> None:
        """Leaves each rule's mean time at the end of the log, where a later run finds it without reading the rest."""
        self.flush()
        labels = self._grouping.labels
        means = {labels[rule]: round(total / n, 4) for rule, (total, n) in self._seconds.items() if rule is not None}
        self._emit("rule_times", seconds=means)

    def flush(self) -> None:
        if self.up_to_date or self.abandoned:
            self._emit("tasks_settled", up_to_date=self.up_to_date, abandoned=self.abandoned)
            self.up_to_date, self.abandoned = [], []


def recipe_of(job: Job) -> dict[str, Any]:
    """What it takes to repeat an attempt by hand."""
    order = job.order
    command = order.get("command")
    if command is None:
        return {"action": job.show()[:_LONGEST_COMMAND]}
    if "private" in order:  # that folder will be gone
        private = order["private"] + "/"
        command = command.replace(private, "") if type(command) is str else [w.replace(private, "") for w in command]
    if len(command) > (_MOST_WORDS if type(command) is list else _LONGEST_COMMAND):
        return {"action": "a command that is too long to keep"}
    recipe = {"run": command}
    if "env" in order:
        recipe["env"] = order["env"]
    if "input_list" in order:
        recipe["input_list"] = order["input_list"]
    if len(outputs := order["out"]) > 1 or (outputs and outputs[0] != order["task"]):
        recipe["outputs"] = outputs
    return recipe


def members_in_log(members: Sequence[Attempt]) -> dict[str, Any]:
    """For a task on several hosts."""
    return {
        "hosts": [member.host.name for member in members],
        "ids": [member.id for member in members],
        "host_cores": [member.cores / CORE for member in members],
    }


def add_usage(details: dict[str, Any], result: dict[str, Any]) -> None:
    if "usage" in result:
        details["clock_us"], details["cpu_us"], peak, read, written = result["usage"]
        if peak:
            details["peak_mem"] = peak
        if read >= 0:
            details["read"], details["written"] = read, written
    if stamps := result.get("stamps"):
        details["output_bytes"] = stamps[0][0] if len(stamps) == 1 else sum(stamp[0] for stamp in stamps)
