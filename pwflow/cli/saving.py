"""Writes a report, an export or a picture: whole or not at all, and never over a file that pwflow did not write."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.model.paths import key_of
from pwflow.views.graph import FORMATS, FRESH, GROUP, SOURCE, STALE, UNKNOWN, Vertex, build

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.planning.plan import Plan
    from pwflow.frontends.workflowfile.planning.task import Task
    from pwflow.frontends.workflowfile.preview import Preview


# Every format but CSV has room near its start to name its maker.
_OURS = rb'made by pwflow|"generator": ?"pwflow"|"runtimeSystem": ?\{\s*"name": ?"pwflow"|\Atask,rule,attempt,host,'


def ending_of(path: str, endings: Collection[str], flag: str) -> str:
    """Also refuses, before any work is done, a path that could not be written."""
    ending = next((ending for ending in endings if path.lower().endswith(ending)), None)
    if ending is None:
        raise PwflowError(f"{flag}: '{path}' must end in one of {', '.join(endings)}")
    try:
        if os.path.exists(path) and not os.path.isfile(path):
            raise PwflowError(f"{flag}: {path} is there, and is not a plain file")
        with open(path, "rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        return ending
    except OSError as error:
        raise PwflowError(f"cannot write {path}: {error.strerror}") from None
    if start and not re.search(_OURS, start):
        raise PwflowError(f"{flag}: {path} is there, and pwflow did not write it; remove it, or choose another name")
    return ending


def save(path: str, content: str | bytes) -> None:
    folder, name = os.path.split(os.path.realpath(path))
    draft = os.path.join(folder, f".pwflow-{os.urandom(6).hex()}")
    try:
        os.makedirs(folder, exist_ok=True)
        with open(draft, "xb") as file:
            file.write(content.encode("utf-8", "backslashreplace") if isinstance(content, str) else content)
        os.replace(draft, os.path.join(folder, name))
    except OSError as error:
        raise PwflowError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            os.unlink(draft)


# `--graph FILE`.


_FOLD_OVER = 60


def draw(path: str, vertices: Sequence[Vertex], fold_over: int | None = None) -> None:
    convert = FORMATS[ending_of(path, FORMATS, "--graph")]
    save(path, convert(build(vertices, _FOLD_OVER if fold_over is None else fold_over)))


def workflow_vertices(plan: Plan, preview: Preview) -> list[Vertex]:
    """A Workflowfile's tasks, and then the sources that they read."""
    reasons = dict(preview.steps())
    numbers = {task: number for number, task in enumerate(plan.tasks)}
    sources: dict[str, int] = {}
    vertices = []
    for task in plan.tasks:
        needs = [numbers[dep] for dep in task.deps if dep in numbers]
        needs += [sources.setdefault(key, len(numbers) + len(sources)) for key in _sources(task, plan)]
        state = STALE if task in preview.stale else UNKNOWN if task in reasons else FRESH if task.has_action else GROUP
        label = task.declaration.output[0] if task.wildcards and task.has_action else task.name
        family = task.declaration.site, task.role
        vertices.append(Vertex(task.name, family, label, state, reasons.get(task, ""), needs))
    return vertices + [Vertex(key, None, key, SOURCE, "", ()) for key in sources]


def _sources(task: Task, plan: Plan) -> list[str]:
    items = task.parts.input + task.parts.needs if task.parts else task.reads
    keys = (key_of(item, plan.root) for item in items if isinstance(item, str))
    return [key for key in keys if plan.producers.get(key) is None]
