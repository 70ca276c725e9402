"""-t: takes the outputs that exist for up to date, and changes no file."""

from __future__ import annotations

import os

from pwflow.graph.paths import show_some
from pwflow.workflow.planning.task import NAMED, Task
from pwflow.workflow.preview import Preview
from pwflow.workflow.study import Study


def accept_existing(study: Study) -> tuple[list[Task], list[tuple[Task, str]]]:
    """Record stale outputs as up to date. Returns the tasks accepted, and those that could not be, with the cause."""
    accepted: list[Task] = []
    refused: dict[Task, str] = {}

    def accept(task: Task) -> bool:
        if task.role is NAMED:
            return True
        unfinished = study.records.unfinished(task.makes)
        if missing := [key for key in task.makes if not (task.is_temp or os.path.exists(key))]:
            refused[task] = f"{show_some(missing)} does not exist"
        elif blocked := [dep.name for dep in task.file_deps() if dep in refused]:
            refused[task] = f"its input {show_some(blocked)} is not accepted"
        elif unfinished and unfinished.has_debris and not study.plan.is_named(task):
            refused[task] = "it may be half written; name it to accept it all the same"
        else:
            study.freshness.accept_existing(task)
            accepted.append(task)
        return task not in refused

    study.freshness.spares_kept = False
    Preview(study, on_stale=accept)
    return accepted, list(refused.items())
