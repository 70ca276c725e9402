"""The inputs that no task could make again. An attempt that moves or removes one may have written its only copy."""

from __future__ import annotations

import os
from typing import Any

from pwflow.store.records import Records
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.task import Task
from pwflow.workflow.study import Study


def irreplaceable_inputs(study: Study, task: Task) -> list[list[Any]]:
    """Each as [path, size], where a directory ends in "/". Long `needs`, which many tasks may share, are left out."""
    stock, producers = study.freshness.stock, study.plan.producers
    keys = task.reads if len(task.reads) <= LONG_LIST else task.reads[: len(task.input)]
    found = [
        [key + "/" if key in stock.directories else key, stock.state(key)[0]]
        for key in keys
        if (producer := producers.get(key)) is None or not _is_ours(study.records, producer)
    ]
    if any(named := study.mentions.of(task)):
        # A file that the task only names may be a log, which it is free to empty. With size 0, only its loss counts.
        others = {*named.files, *named.written}.difference(task.reads, task.makes)
        found += [[key, 0] for key in sorted(others) if not producers.get(key) and os.path.exists(key)]
    return found


def _is_ours(records: Records, task: Task) -> bool:
    if "false" not in records.done.get(task.name, ""):  # this spares parsing nearly all records
        return True
    record = records.success(task.makes)
    return record is None or all(output.ours for output in record.outputs)
