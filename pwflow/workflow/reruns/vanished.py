"""Protects a gathered result when its inputs have vanished, as they do when a data folder is not mounted."""

from __future__ import annotations

import os
from collections.abc import Callable

from pwflow.errors import PwflowError
from pwflow.graph.paths import show_name, show_some
from pwflow.store.records import Input
from pwflow.workflow.planning.task import OPTIONAL, Task
from pwflow.workflow.reruns.stock import Stock


def vanished_inputs(task: Task, recorded: list[Input], stock: Stock, was_made: Callable[[str], bool]) -> list[str]:
    """The recorded inputs of which the task has no more of that kind, and the input directories that are empty now.

    Raises PwflowError if the task is left with no input at all.
    """
    endings = {os.path.splitext(key)[1] for key in task.reads}
    emptied = [
        entry[0] for entry in recorded if entry[1] and entry[0] in stock.directories and not stock.state(entry[0])[0]
    ]
    vanished = emptied + [entry[0] for entry in recorded if os.path.splitext(entry[0])[1] not in endings]
    inputs = task.reads[: len(task.input)]
    if not inputs:
        vanished = [entry[0] for entry in recorded if entry[0] not in task.reads]
    # Sources that are all still there have been taken out of the workflow on purpose.
    is_deliberate = not emptied and all(os.path.exists(key) and not was_made(key) for key in vanished)
    if not is_deliberate and set(inputs) <= set(emptied) and not any(dep.role is OPTIONAL for dep in task.deps):
        raise PwflowError(
            f"it was made from {show_some(vanished)}, and now it would be made from nothing, so it is left as it is. "
            f"If those inputs are gone for good, run with --force {show_name(task.name)}",
            task.place,
        )
    return vanished
