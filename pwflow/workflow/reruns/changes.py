"""What differs between a task's record and the present, in words."""

from __future__ import annotations

from typing import Any, NamedTuple

from pwflow.graph.paths import show_some
from pwflow.store.records import DISTURBED, Records, Success
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.recipes import ORDER, SHAPE, Recipes, is_reordered
from pwflow.workflow.reruns.stock import TO_BE_MADE, Stock

WILL_BE_REMADE = "will be remade"


class InputChanges(NamedTuple):
    reasons: list[str]
    changed: list[str]
    """The files whose content is not what the task read."""


class Changes:
    def __init__(self, records: Records, recipes: Recipes, stock: Stock) -> None:
        self._records = records
        self._recipes = recipes
        self._stock = stock
        self._long_lists: dict[tuple[int, tuple[Any, ...]], tuple[object, InputChanges]] = {}

    def in_inputs(self, task: Task, record: Success) -> InputChanges:
        if disturbed := [label.removeprefix(DISTURBED) for label in record.settings if label.startswith(DISTURBED)]:
            return InputChanges([f"its input {show_some(disturbed)} changed while it ran"], disturbed)
        if len(task.reads) <= LONG_LIST or not record.inputs or type(record.inputs[0]) is not str:
            return self._compare_inputs(task, record)
        pair = id(task.reads), tuple(record.inputs)
        if pair not in self._long_lists:
            self._long_lists[pair] = task.reads, self._compare_inputs(task, record)
        return self._long_lists[pair][1]

    def _compare_inputs(self, task: Task, record: Success) -> InputChanges:
        recorded = self._records.load_inputs(record.inputs)
        before = {entry[0]: entry for entry in recorded}
        added, changed, coming = [], [], []
        for key in task.reads:
            entry = before.get(key)
            if entry is None:
                added.append(key)
                continue
            state = self._stock.state(key, entry)
            if state is TO_BE_MADE:
                coming.append(key)
            elif self._stock.has_changed(entry, state):
                changed.append(key)
        reasons = [f"its input {show_some(changed)} changed"] if changed else []
        if added:
            reasons.append(f"its input {show_some(added)} was added")
        if [entry[0] for entry in recorded] != list(task.reads):
            reads = set(task.reads)
            if removed := [key for key in before if key not in reads]:
                reasons.append(f"its input {show_some(removed)} was removed")
            elif not added:
                reasons.append("the order of its inputs changed")
        if coming:
            reasons.append(f"its input {show_some(coming)} {WILL_BE_REMADE}")
        return InputChanges(reasons, changed)

    def in_recipe(self, task: Task, record: Success, inputs_changed: bool) -> list[str]:
        labels = []
        if self._recipes.action(task) != record.action:
            before = self._records.shared("#" + record.action)
            if isinstance(task.declaration.run, str) or before is None:
                labels.append("its command" if isinstance(task.declaration.run, str) else "its action")
            else:
                parts = _differing(before, self._recipes.fingerprint(task).parts)
                # New code brings its own values and helpers, and naming those would only be noise.
                labels += ["its code"] if "its code" in parts else parts or ["its action"]
        settings = {
            label: value for label, value in record.settings.items() if not label.startswith((ORDER, DISTURBED))
        }
        for label in _differing(settings, self._recipes.settings(task)):
            if not ((label == SHAPE and inputs_changed) or (labels and label.startswith("the wildcard"))):
                labels.append(label)
        if not labels:
            orders = self._recipes.orders(task).items()
            labels = [label for label, order in orders if is_reordered(record.settings.get(label), order)]
            labels = [label.replace(ORDER + "the text of ", "") for label in labels]
        return [f"{label} changed" for label in labels[:4]]


def _differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [label for label in sorted(one.keys() | other.keys()) if one.get(label) != other.get(label)]
