"""Decides whether a run needs another pass, and holds what its earlier passes hand on to the next."""

from __future__ import annotations

import os
from collections.abc import Collection, Container, Iterator
from typing import NamedTuple

from pwflow.config.units import count, show_duration
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.freshness.check import Freshness
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.freshness.stat_cache import is_explained_by_folder
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.sources import look_through_links, times_in
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import parents_of, show_some
from pwflow.remote.files.stamps import stamp_directory, walk
from pwflow.state.records import Records

_MOST_PASSES_AFTER_EDITS = 3


class Passes:
    def __init__(self) -> None:
        self.changed: set[str] = set()
        """The files for whose sake a pass has been added."""
        self._after_edits = 0
        self.have_run: set[str] = set()
        """The named tasks that have run."""
        self.held_temps: dict[str, tuple[str, ...]] = {}
        """Temps that were made again with other content. They stay until their other readers have caught up."""
        self.unneeded: set[str] = set()
        """Those of them that would have been deleted by now."""

    def add(self, outdated: list[Task], changed: list[str], records: Records, ask_over: float) -> str:
        """Returns the reason for one more pass. Raises PwflowError where that would not end, or would cost too much."""
        results = f"{count(len(outdated), 'result')} ({outdated[0].name})" if outdated else "the results made from it"
        place = outdated[0].place if outdated else None
        temps = {key for keys in self.held_temps.values() for key in keys}
        edited = [key for key in changed if key not in temps]
        self._after_edits += bool(edited)
        if self.changed.issuperset(changed) or self._after_edits > _MOST_PASSES_AFTER_EDITS:
            raise PwflowError(
                f"{show_some(changed)} changed again during the run, and outdated {results}. Repeat the command; "
                "if a task writes that file, declare it as an output or name it in `untracked`",
                place,
            )
        self.changed.update(changed)
        if not edited:
            return f"the temp {show_some(changed)} came out otherwise than before, so its other readers run again"
        # The user may be half way through an edit, and would not want days of work begun on it unasked.
        if (seconds := sum(records.seconds(task.name) or 0.0 for task in outdated)) > ask_over:
            raise PwflowError(
                f"{show_some(edited)} changed during the run, and outdated {results}. "
                f"Repeat the command to redo that work of {show_duration(seconds)}, or accept it with -t",
                place,
            )
        return f"{show_some(edited)} changed during the run, so what was made from it is checked again"

    def delete_held_temps(self, records: Records) -> None:
        """Call when no pass follows."""
        for name in self.unneeded:
            from pwflow.frontends.workflowfile.cleaning import remove_made

            remove_made(records.success(self.held_temps[name]))


# After a run that did work: finds the results that are already out of date, because something changed during it.


class Outdated(NamedTuple):
    tasks: list[Task]
    changed: list[str]
    """The files whose change has outdated them."""


def recheck(
    loaded: LoadedWorkflow, done: list[Task], made_elsewhere: Collection[Task], changed_before: Container[str]
) -> Outdated:
    """`done` are the file tasks that ran or were up to date. This machine may not yet see what was `made_elsewhere`."""
    before = loaded.freshness.stat_cache
    sources = [key for key in before.tokens if key not in before.directories and before.is_source(key)]
    tokens, removed = look_through_links(sources), []
    for key in sources if len(tokens) < len(sources) else ():
        if key not in tokens:
            if os.path.lexists(key) or _is_changed_by_tasks(loaded, key):
                tokens[key] = before.tokens[key]
            elif key in loaded.plan.producers:
                removed.append(key)
    freshness = loaded.new_freshness(tokens, Forcing(loaded.plan))
    freshness.trusted = made_elsewhere
    freshness.stat_cache.take_made_from(before)
    freshness.stat_cache.large.trusts_ctime = not loaded.mentions.changes_status
    loaded.edited_by_tasks.update(_indexed_directories(loaded))
    _mark_disturbed(loaded, freshness, changed_before)
    outdated, changed = [], dict.fromkeys(loaded.modules.edited() + removed + _edited_for_later(loaded, freshness))
    for task in done:
        try:
            if task in made_elsewhere or not freshness.quick.passes(task):
                keys = [] if task.declaration.properties.keep else freshness.judge(task, False).changed
                if keys := [key for key in keys if key not in loaded.edited_by_tasks]:
                    outdated.append(task)
                    changed.update(dict.fromkeys(keys))
        except (OSError, PwflowError):
            pass  # a task has moved or removed what another one read, which the next run reports
    return Outdated(outdated, list(changed))


def _is_changed_by_tasks(loaded: LoadedWorkflow, key: str) -> bool:
    paths = [key, *parents_of(key)]
    return not (loaded.edited_by_tasks.isdisjoint(paths) and loaded.mentions.writes.expected.isdisjoint(paths))


def _indexed_directories(loaded: LoadedWorkflow) -> Iterator[str]:
    """The input directories that have gained only files which extend the name of another, as x.fa.fai does x.fa."""
    cache = loaded.freshness.stat_cache
    made = [
        key
        for task in loaded.freshness.remade
        for key, path in zip(task.makes, task.output, strict=True)
        if path[-1] == "/"
    ]
    for key in (*cache.directories, *made):
        try:
            size, mtime, _, ctime = cache.state(key)
            entries = walk(key)
        except (OSError, PwflowError):
            continue
        old = [(name, status) for name, status in entries if not status or status.st_ctime_ns <= ctime]
        stems = {os.path.splitext(name)[0] for name, _ in old} | {name for name, _ in old}
        new = [name for name, status in entries if status and status.st_ctime_ns > ctime]
        if new and all(os.path.splitext(name)[0] in stems for name in new):
            if stamp_directory(key, old, -1)[:2] == (size, mtime):
                yield key


def _edited_for_later(loaded: LoadedWorkflow, freshness: Freshness) -> list[str]:
    """No record lists the sources that `later` functions read."""
    before, edited = loaded.freshness.stat_cache, []
    for key in loaded.plan.read_by_gates:
        first = before.first_tokens.get(key) or before.tokens.get(key)
        if first and before.is_source(key) and not _is_changed_by_tasks(loaded, key):
            if first != freshness.stat_cache.token_if_any(key) and times_in(first)[2] and key not in before.directories:
                edited.append(key)
    return edited


def _mark_disturbed(loaded: LoadedWorkflow, freshness: Freshness, changed_before: Container[str]) -> None:
    """Distrust what ran on a directory or a long list of inputs, if that has been edited and put back."""
    before, now = loaded.freshness.stat_cache, freshness.stat_cache
    by_list: dict[int, list[str]] = {}

    def was_edited(key: str) -> bool:
        first = before.first_tokens.get(key) or before.tokens.get(key)
        if not (first and before.is_source(key)) or key in loaded.edited_by_tasks:
            return False
        try:
            then, present = times_in(first), times_in(now.joint_token((key,)))
            if then[:2] != present[:2] or then[2] in (0, present[2]):
                return then[:2] != present[:2]
            # Only the ctime has moved: the file was put back with its mtime, or its status has changed.
            is_linked = key not in before.directories and os.stat(key).st_nlink > 1
            is_excused = is_linked or loaded.mentions.changes_status or key in changed_before
            return not (is_excused or is_explained_by_folder(key, then[2], 0))
        except (OSError, PwflowError):
            return False

    for task in loaded.freshness.remade:
        if task.role is not FILE or not task.reads:
            continue
        if len(task.reads) > LONG_LIST:
            if id(task.reads) not in by_list:
                by_list[id(task.reads)] = list(filter(was_edited, task.reads))
            edited = by_list[id(task.reads)]
        else:
            edited = [key for key in task.reads if key in before.directories and was_edited(key)]
        if edited and (record := loaded.records.success(task.makes)):
            freshness.quick.record(task, record, edited[:1])
