"""Writes a run's graph to the run log: its rules, its tasks, and which tasks did not run.

It emits whole lists at a time, which costs a task far less than an event of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.errors import show_place
from pwflow.model.grouping import Grouping

if TYPE_CHECKING:
    from pwflow.model.frontend import TaskId, TaskSpec
    from pwflow.state.events import Emit, TasksEvent


class GraphLog:
    """Append to `up_to_date`, `abandoned` and `durations` as tasks are settled. `flush` takes them from there."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._grouping = Grouping()
        self._is_timed: list[bool] = []
        """By the number of a rule."""
        self._rule_of: list[int | None] = []
        """By the id of a task. None for a task with no action."""
        self._totals: dict[int | None, tuple[float, int]] = {}
        """For each rule, the seconds and the number of its successes."""
        self.up_to_date: list[TaskId] = []
        self.abandoned: list[TaskId] = []
        self.durations: list[tuple[TaskId, float]] = []
        """The seconds of each success."""

    def add(self, tasks: Sequence[TaskSpec]) -> None:
        if not tasks:
            return
        rules = self._number_rules(tasks)
        self._rule_of += rules
        needs = [task.deps for task in tasks]
        event: TasksEvent = {"event": "tasks", "first": tasks[0].id, "rules": rules, "needs": needs}
        if any(self._is_timed):
            event["expected_ms"] = [
                int(task.seconds * 1000) if rule is not None and self._is_timed[rule] else None
                for task, rule in zip(tasks, rules, strict=True)
            ]
        self._emit(event)

    def _number_rules(self, tasks: Sequence[TaskSpec]) -> list[int | None]:
        """Return each task's rule, and log the rules that are new."""
        grouping = self._grouping
        with_actions = [task for task in tasks if not task.rule.group]
        families = [task.rule.family for task in with_actions]
        numbers = grouping.add(families, [task.rule.pattern or task.name for task in with_actions])
        examples = dict(zip(numbers, with_actions, strict=True))
        for number in range(len(self._is_timed), len(grouping.labels)):
            rule = examples[number].rule
            self._is_timed.append(rule.is_timed)
            place = "" if number in grouping.by_name else show_place(rule.place)
            self._emit({"event": "rule", "rule": number, "label": grouping.labels[number], "place": place})
        in_turn = iter(numbers)
        return [None if task.rule.group else next(in_turn) for task in tasks]

    def flush(self) -> None:
        for task, seconds in self.durations:
            total, count = self._totals.get(self._rule_of[task], (0.0, 0))
            self._totals[self._rule_of[task]] = total + seconds, count + 1
        self.durations.clear()
        if self.up_to_date or self.abandoned:
            self._emit({"event": "tasks_settled", "up_to_date": self.up_to_date, "abandoned": self.abandoned})
            self.up_to_date, self.abandoned = [], []

    def close(self) -> None:
        """Log each rule's mean duration last, where a later run finds it without reading the rest."""
        self.flush()
        labels = self._grouping.labels
        means = {labels[rule]: round(total / n, 4) for rule, (total, n) in self._totals.items() if rule is not None}
        self._emit({"event": "rule_times", "seconds": means})
