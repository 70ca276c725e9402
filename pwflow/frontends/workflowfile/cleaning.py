"""The two modes that tidy a project without running a task.

--clean deletes what tasks made, but never a file that was adopted or has been altered since. -t records the outputs
that exist as up to date, and changes no file.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, NAMED, Task
from pwflow.frontends.workflowfile.preview import Preview
from pwflow.model.paths import addresses, show_some
from pwflow.remote.files.aside import remove
from pwflow.remote.files.stamps import is_as_made

KEPT = "it is marked keep"
STUCK = "it cannot be removed"

Verdicts = dict[str, str | None]
"""Files, each with the reason why it stays, or None if it may go."""


def clean(loaded: LoadedWorkflow, dry: bool) -> Iterator[tuple[str, str | None]]:
    """Yields each existing file of the targets' tasks, with the reason why it stays, or None once it is removed."""
    for task, later in Preview(loaded).unknown.items():  # this expands what `later` can
        if task is later:
            yield f"what {later.name} would add", "it is unknown while that input is not up to date"
    for key in loaded.plan.source_targets:
        if key not in loaded.plan.directories or not loaded.plan.directories[key].deps:
            yield key, "no task makes it"
    # All files are judged first, since a link cannot be told from its target's stamp once the target is gone.
    verdicts = [(task, _sort_out(loaded, task)) for task in reversed(loaded.plan.tasks) if task.role is FILE]
    for task, files in verdicts:
        yield from delete(loaded, files, dry)
        if not dry and not any(files.values()):
            loaded.records.forget(task.makes)


def delete(loaded: LoadedWorkflow, files: Verdicts, dry: bool) -> Iterator[tuple[str, str | None]]:
    """A file that cannot be removed gets that as its reason."""
    for path, reason in files.items():
        if not (dry or reason):
            try:
                if path in addresses and loaded.plan.known.urls.is_ours(path):
                    loaded.plan.known.urls.remove(path)
                remove(path)
            except OSError as error:
                files[path] = reason = f"{STUCK}: {error.strerror}"
        yield path, reason


def _sort_out(loaded: LoadedWorkflow, task: Task) -> Verdicts:
    made = record.made_files if (record := loaded.records.success(task.makes)) else {}
    unfinished = loaded.records.unfinished(task.makes)
    files: Verdicts = {}
    for path in dict.fromkeys([*task.makes, *made]):
        if not os.path.lexists(path) or loaded.plan.producers.get(path, task) is not task:
            continue
        if task.declaration.properties.keep:
            files[path] = KEPT
        elif path in made and is_as_made(path, made[path]):
            files[path] = None
        elif unfinished and unfinished.has_partial_outputs:
            files[path] = "its task did not finish, so who wrote it is not known"
        else:
            files[path] = "it was altered after it was made" if path in made else "pwflow did not make it"
    if not task.declaration.properties.keep:
        leftovers = list(unfinished.private if unfinished else ())
        if loaded.records.checkpoint(task.name)[1]:
            leftovers.append(str(loaded.actions.checkpoint(task) or ""))
        files |= {path: None for path in leftovers if os.path.lexists(path)}
    return files


def accept_existing(loaded: LoadedWorkflow) -> tuple[list[Task], list[tuple[Task, str]]]:
    """Record stale outputs as up to date. Returns the tasks accepted, and those that could not be, with the cause."""
    accepted: list[Task] = []
    refused: dict[Task, str] = {}

    def accept(task: Task) -> bool:
        if task.role is NAMED:
            return True
        unfinished = loaded.records.unfinished(task.makes)
        if missing := [key for key in task.makes if not (key in task.temps or os.path.exists(key))]:
            refused[task] = f"{show_some(missing)} does not exist"
        elif blocked := [dep.name for dep in task.file_deps() if dep in refused]:
            refused[task] = f"its input {show_some(blocked)} is not accepted"
        elif unfinished and unfinished.has_partial_outputs and not loaded.plan.is_named(task):
            refused[task] = "it may be half written; name it to accept it all the same"
        else:
            loaded.freshness.accept_existing(task)
            accepted.append(task)
        return task not in refused

    loaded.freshness.spares_kept = False
    Preview(loaded, on_stale=accept)
    return accepted, list(refused.items())
