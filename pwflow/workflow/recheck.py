"""After a run that did work: finds the results that are already out of date, because something changed during it."""

from __future__ import annotations

import os
from collections.abc import Collection, Container
from typing import NamedTuple

from pwflow.errors import PwflowError
from pwflow.graph.paths import parents_of
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.task import FILE, Task
from pwflow.workflow.planning.tokens import look_through_links, times_in
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.freshness import Freshness
from pwflow.workflow.reruns.large_files import is_explained_by_folder
from pwflow.workflow.study import Study


class Outdated(NamedTuple):
    tasks: list[Task]
    changed: list[str]
    """The files whose change has outdated them."""


def recheck(
    study: Study, done: list[Task], made_elsewhere: Collection[Task], changed_before: Container[str]
) -> Outdated:
    """`done` are the file tasks that ran or were up to date. This machine may not yet see what was `made_elsewhere`."""
    before = study.freshness.stock
    sources = [key for key in before.tokens if key not in before.directories and before.is_source(key)]
    tokens, removed = look_through_links(sources), []
    for key in sources if len(tokens) < len(sources) else ():
        if key not in tokens:
            if os.path.lexists(key) or _is_changed_by_tasks(study, key):
                tokens[key] = before.tokens[key]
            elif key in study.plan.producers:
                removed.append(key)
    freshness = study.new_freshness(tokens, Forcing(study.plan))
    freshness.trusted = made_elsewhere
    freshness.stock.take_made_from(before)
    freshness.stock.large.trusts_ctime = not study.mentions.changes_status
    _mark_disturbed(study, freshness, changed_before)
    outdated, changed = [], dict.fromkeys(study.modules.edited() + removed + _edited_for_later(study, freshness))
    for task in done:
        try:
            if task in made_elsewhere or not freshness.quick.passes(task):
                keys = [] if task.declaration.properties.keep else freshness.judge(task, False).changed
                if keys := [key for key in keys if key not in study.edited_by_tasks]:
                    outdated.append(task)
                    changed.update(dict.fromkeys(keys))
        except (OSError, PwflowError):
            pass  # a task has moved or removed what another one read, which the next run reports
    return Outdated(outdated, list(changed))


def _is_changed_by_tasks(study: Study, key: str) -> bool:
    paths = [key, *parents_of(key)]
    return not (study.edited_by_tasks.isdisjoint(paths) and study.mentions.written.isdisjoint(paths))


def _edited_for_later(study: Study, freshness: Freshness) -> list[str]:
    """No record lists the sources that `later` functions read."""
    before, edited = study.freshness.stock, []
    for key in study.plan.read_by_gates:
        first = before.first_tokens.get(key) or before.tokens.get(key)
        if first and before.is_source(key) and not _is_changed_by_tasks(study, key):
            if first != freshness.stock.token_if_any(key) and times_in(first)[2] and key not in before.directories:
                edited.append(key)
    return edited


def _mark_disturbed(study: Study, freshness: Freshness, changed_before: Container[str]) -> None:
    """Distrust what ran on a directory or a long list of inputs, if that has been edited and put back."""
    before, now = study.freshness.stock, freshness.stock
    by_list: dict[int, list[str]] = {}

    def was_edited(key: str) -> bool:
        first = before.first_tokens.get(key) or before.tokens.get(key)
        if not (first and before.is_source(key)) or key in study.edited_by_tasks:
            return False
        try:
            then, present = times_in(first), times_in(now.joint_token((key,)))
            if then[:2] != present[:2] or then[2] in (0, present[2]):
                return then[:2] != present[:2]
            # Only the ctime has moved: the file was put back with its mtime, or its status has changed.
            is_linked = key not in before.directories and os.stat(key).st_nlink > 1
            is_excused = is_linked or study.mentions.changes_status or key in changed_before
            return not (is_excused or is_explained_by_folder(key, then[2], 0))
        except (OSError, PwflowError):
            return False

    for task in study.freshness.remade:
        if task.role is not FILE or not task.reads:
            continue
        if len(task.reads) > LONG_LIST:
            if id(task.reads) not in by_list:
                by_list[id(task.reads)] = list(filter(was_edited, task.reads))
            edited = by_list[id(task.reads)]
        else:
            edited = [key for key in task.reads if key in before.directories and was_edited(key)]
        if edited and (record := study.records.success(task.makes)):
            freshness.quick.record(task, record, edited[:1])
