"""Which files go into a run's archive."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any

from pwflow.graph.paths import key_of, parents_of
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task


def chosen_outputs(
    patterns: Sequence[str], plan: Plan, done: Iterable[Task], warn: Callable[[str], object]
) -> list[dict[str, Any]]:
    """Only those of tasks that are `done`: any other file is half written, or of other parameters."""
    if not patterns:
        return []
    patterns = [key_of(pattern, plan.root) for pattern in patterns]

    def matches(pattern: str, key: str) -> bool:
        return pattern == "." or any(path == pattern or fnmatchcase(path, pattern) for path in (key, *parents_of(key)))

    files = [
        path
        for task in done
        for key, spelled in zip(task.makes, task.output, strict=True)
        for path in _files_of(key, spelled[-1] == "/")
        if any(matches(pattern, path) for pattern in patterns)
    ]
    for pattern in patterns:
        known = (key for task in plan.tasks for key in task.makes)
        if not any(matches(pattern, key) for keys in (files, known) for key in keys):
            warn(f"archive_outputs: '{pattern}' matches no output of this run")
    return [_entry(path) for path in sorted(set(files)) if os.path.isfile(path)]  # a temp may be gone


def _files_of(output: str, is_declared_folder: bool) -> list[str]:
    """A link to a folder is followed only if the output is declared as a folder."""
    if is_declared_folder or (os.path.isdir(output) and not os.path.islink(output)):
        return [os.path.join(parent, name) for parent, _, names in os.walk(output) for name in names]
    return [output]


def _entry(path: str) -> dict[str, Any]:
    status = os.stat(path)
    name = "outside" + os.path.abspath(path) if path.startswith(("/", "../")) else "outputs/" + path
    return {"path": path, "name": name, "size": status.st_size, "mtime_ns": status.st_mtime_ns}
