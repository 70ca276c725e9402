"""The files that a task writes beside its outputs: which those are, and how they enter the outputs' versions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from pwflow.frontends.workflowfile.commands.filling import filled_path
from pwflow.frontends.workflowfile.freshness.writes import NAMED_LIKE_LOG
from pwflow.model.paths import key_of, parents_of
from pwflow.remote.files.side_files import starts_of
from pwflow.remote.files.stamps import digest
from pwflow.state.records import COMPANIONS

if TYPE_CHECKING:
    from pwflow.data.result_cache import CacheEntry
    from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
    from pwflow.frontends.workflowfile.planning.plan import Plan
    from pwflow.frontends.workflowfile.planning.task import Task
    from pwflow.remote.wire.messages import AttemptResult

_is_pickle = re.compile(r"\.(?:pkl|pickle|joblib|dill|pth?|ckpt)(?:\.[gx]z)?$").search


def companions_of(
    loaded: LoadedWorkflow, task: Task, files: Sequence[tuple[str, int, str]], read: Iterable[str]
) -> str:
    """The ending of the versions of a task's outputs, by which they are new if what readers may take with them is.

    That is the other `files` that it wrote, each with its size and digest, and for a pickle the modules that it `read`.
    """
    cache, inside = loaded.stat_cache, tuple(key + "/" for key in task.makes)
    limit = companion_limit(loaded, len(files))
    found = [(key, content if size <= limit else str(size)) for key, size, content in files]
    if any(map(_is_pickle, task.makes)):
        found += [(key, cache.state_if_any(key)[2]) for key in read if key.endswith(".py") and key[0] != "/"]
    found = sorted((key, version) for key, version in found if version and not key.startswith(inside))
    return COMPANIONS + digest(str(found)) if found else ""


def companion_limit(loaded: LoadedWorkflow, count: int) -> int:
    """The size up to which each of so many files counts by its content. The master reads them while tasks wait."""
    return loaded.stat_cache.hash_limit // (1 + count // 16)


def companions_of_entry(loaded: LoadedWorkflow, task: Task, entry: CacheEntry) -> str:
    return companions_of(loaded, task, [item[:3] for item in entry.side + entry.written], entry.uses.files)


def side_files_of(loaded: LoadedWorkflow, task: Task, result: AttemptResult, is_staged: bool) -> dict[str, bool]:
    """Those of the result's `beside` that the task may have written, each with whether it surely has. Logs are none.

    In a shared folder the user may have saved a file meanwhile. In a staged work folder only tasks write.
    """
    plan, mentions, record = loaded.plan, loaded.freshness.mentions, loaded.records.success(task.makes)
    named, own_starts = mentions.of(task), starts_of(task.makes)
    known = {*(record.written if record else ()), *named.written, *result.get("wrote", ())}
    is_opaque = "commands" in result if callable(task.declaration.run) else named.is_opaque
    own = [key_of(path, plan.root) for name in ("checkpoint", "log") if (path := filled_path(task, name))]
    others = {*plan.registry.sources, *own}
    found = {}
    for path, (_, _, is_new, _) in result.get("beside", {}).items():
        extended = {path[: dot.start()] for dot in re.finditer(r"(?<=[^/.])\.|$", path)}
        if path in plan.producers or path in others or mentions.writes.is_log(path):
            continue
        if path not in known and any(map(mentions.is_made, extended.difference(task.makes))):
            continue
        is_named_after_it = path.startswith(own_starts) and (is_new or not extended.isdisjoint(task.makes))
        if is_staged or path in known or is_named_after_it:
            found[path] = True
        elif path in named.files or path in mentions.writes.expected or re.search(NAMED_LIKE_LOG, path):
            continue  # the attempt's `Reading` judges what the text names
        elif is_opaque:
            if path.startswith(own_starts) or _places(plan, len(plan.tasks)).isdisjoint(starts_of([path])):
                found[path] = False
    return found


@lru_cache(maxsize=1)
def _places(plan: Plan, _size: int) -> set[str]:
    """How the names start that belong to the plan's outputs, and to their folders."""
    return {start for task in plan.tasks for key in task.makes for start in starts_of([key, *parents_of(key)])}
