"""Prices, before a run starts, the recorded work that it would redo only because an action or parameter changed."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate

from pwflow.workflow.planning.task import FILE, Task
from pwflow.workflow.preview import Preview
from pwflow.workflow.reruns.changes import WILL_BE_REMADE
from pwflow.workflow.study import Study


def costly_redo(study: Study) -> tuple[list[Task], float, str] | None:
    """The tasks, their recorded seconds and the first reason, if that is over `ask_over`.

    To see behind a `later` this may expand it, which adds to `study.unsettled`.
    """
    limit = study.settings.ask_over
    at_most: Iterable[float] = (study.records.seconds(task.name) or 0.0 for task in study.unsettled)
    if study.plan.open_gates:
        at_most = study.records.all_seconds()
    if not any(total > limit for total in accumulate(at_most)):
        return None
    preview = Preview(study, before_run=True)
    study.unsettled = preview.order
    redone = _redone(preview)
    seconds = {task: taken for task in redone if (taken := study.records.seconds(task.name)) is not None}
    if sum(seconds.values()) <= limit:
        return None
    reason = f"{redone[0].name}: {preview.stale[redone[0]].reasons[0]}"
    return list(seconds), sum(seconds.values()), reason


def _redone(preview: Preview) -> list[Task]:
    """The tasks whose recipe changed, those that run only because of them, and the temps that these need again."""
    redone: dict[Task, None] = {}
    for task in preview.order:
        verdict = preview.stale.get(task)
        if task.role is not FILE:
            continue
        if verdict and not verdict.same_again:
            has_own_cause = not all(reason.endswith(WILL_BE_REMADE) for reason in verdict.reasons)
            if verdict.recipe_only or not has_own_cause:
                if all(dep in redone for dep in _stale_inputs(preview, task, same_again=False)):
                    redone[task] = None
        elif task in preview.unknown and any(dep in redone for dep in task.file_deps()):
            redone[task] = None
    pending = list(redone)
    while pending:
        temps = [temp for temp in _stale_inputs(preview, pending.pop(), same_again=True) if temp not in redone]
        redone.update(dict.fromkeys(temps))
        pending += temps
    return list(redone)


def _stale_inputs(preview: Preview, task: Task, same_again: bool) -> list[Task]:
    return [dep for dep in task.file_deps() if dep in preview.stale and preview.stale[dep].same_again == same_again]
