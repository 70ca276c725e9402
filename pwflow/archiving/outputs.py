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
    patterns = [key_of(pattern, plan.root) for pattern in patterns]

    def matches(pattern: str, key: str) -> bool:
        return pattern == "." or any(path == pattern or fnmatchcase(path, pattern) for path in (key, *parents_of(key)))

    files = [
        path
        for task in done
        for key, spelled in zip(task.makes, task.output, strict=True)
        for path in (_files_in(key) if spelled[-1] == "/" else [key])
        if any(matches(pattern, path) for pattern in patterns)
    ]
    for pattern in patterns:
        known = (key for task in plan.tasks for key in task.makes)
        if not any(matches(pattern, key) for keys in (files, known) for key in keys):
            warn(f"archive_outputs: '{pattern}' matches no output of this run")
    return [entry for path in sorted(set(files)) for entry in _entries(path)]


def _files_in(folder: str) -> list[str]:
    return [os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in names]


def _entries(path: str) -> list[dict[str, Any]]:
    if os.path.isdir(path) and not os.path.islink(path):
        return [entry for inner in sorted(_files_in(path)) for entry in _entries(inner)]
    if not os.path.isfile(path):  # a temp
        return []
    status = os.stat(path)
    name = "outside" + os.path.abspath(path) if path.startswith(("/", "../")) else "outputs/" + path
    return [{"path": path, "name": name, "size": status.st_size, "mtime_ns": status.st_mtime_ns}]
