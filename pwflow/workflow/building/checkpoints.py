"""A task resumes only from a checkpoint that the same action and inputs have led to."""

from __future__ import annotations

import os

from pwflow.remote.aside import set_aside
from pwflow.remote.sharing import make_folders
from pwflow.remote.stamps import last_written
from pwflow.workflow.planning.task import Task
from pwflow.workflow.study import Study


def prepare_checkpoint(study: Study, task: Task) -> str | None:
    """Call before an attempt starts. Returns where an outdated one was set aside, if one was."""
    path, declared = str(study.actions.checkpoint(task)), study.freshness.basis(task)
    basis = declared + study.freshness.undeclared.basis(task)
    (recorded, is_ours), moved_to = study.records.checkpoint(task.name), None
    if recorded == declared != basis:  # a record of format 1 covers only what is declared
        study.records.put_checkpoint(task.name, basis, is_ours)
    elif recorded != basis:
        if os.path.exists(path):
            inputs = [last_written(key) for key in task.reads if os.path.exists(key)]
            if recorded or max(inputs, default=0) > last_written(path):
                moved_to = set_aside(path.rstrip("/"))
        study.records.put_checkpoint(task.name, basis, ours=not os.path.exists(path))
    make_folders(os.path.dirname(path))
    return moved_to
