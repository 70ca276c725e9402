"""Deleting what tasks made, and only that: never a file that was adopted, or that has been altered since."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from pwflow.remote.aside import remove
from pwflow.remote.stamps import is_as_made
from pwflow.store.records import Success
from pwflow.workflow.planning.task import FILE, Task
from pwflow.workflow.preview import Preview
from pwflow.workflow.study import Study

KEPT = "it is marked keep"


def _made(record: Success | None) -> dict[str, list[Any]]:
    return record.made_files if record else {}


def remove_made(record: Success | None) -> None:
    for path, made in _made(record).items():
        if is_as_made(path, made):
            remove(path)


def clean(study: Study, dry: bool) -> Iterator[tuple[str, str | None]]:
    """Yields each existing file of the targets' tasks, with the reason why it stays, or None once it is removed."""
    for task, gate in Preview(study).unknown.items():  # this expands what `later` can
        if task is gate:
            yield f"what {gate.name} would add", "it is unknown while that input is not up to date"
    for key in study.plan.source_targets:
        if key not in study.plan.directories or not study.plan.directories[key].deps:
            yield key, "no task makes it"
    # Judged first, since a link cannot be told from its target's stamp once the target is gone.
    verdicts = [(task, _sort_out(study, task)) for task in reversed(study.plan.tasks) if task.role is FILE]
    for task, files in verdicts:
        for path, reason in files.items():
            if not (dry or reason):
                try:
                    remove(path)
                except OSError as error:
                    files[path] = reason = f"it cannot be removed: {error.strerror}"
            yield path, reason
        if not dry and not any(files.values()):
            study.records.forget(task.makes)


def _sort_out(study: Study, task: Task) -> dict[str, str | None]:
    made = _made(study.records.success(task.makes))
    unfinished = study.records.unfinished(task.makes)
    files: dict[str, str | None] = {}
    for path in dict.fromkeys([*task.makes, *made]):
        if not os.path.lexists(path) or study.plan.producers.get(path, task) is not task:
            continue
        if task.declaration.properties.keep:
            files[path] = KEPT
        elif path in made and is_as_made(path, made[path]):
            files[path] = None
        elif unfinished and unfinished.has_debris:
            files[path] = "its task did not finish, so who wrote it is not known"
        else:
            files[path] = "it was altered after it was made" if path in made else "pwflow did not make it"
    if not task.declaration.properties.keep:
        leftovers = list(unfinished.private if unfinished else ())
        if study.records.checkpoint(task.name)[1]:
            leftovers.append(str(study.actions.checkpoint(task) or ""))
        files |= {path: None for path in leftovers if os.path.lexists(path)}
    return files
