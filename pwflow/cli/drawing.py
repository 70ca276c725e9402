"""`--graph FILE`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.cli.saving import ending_of, save
from pwflow.graph.paths import key_of
from pwflow.views.graph.formats import FORMATS
from pwflow.views.graph.model import FRESH, GROUP, SOURCE, STALE, UNKNOWN, Vertex, build

if TYPE_CHECKING:
    from pwflow.workflow.planning.plan import Plan
    from pwflow.workflow.planning.task import Task
    from pwflow.workflow.preview import Preview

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
