"""make's test of freshness: the steps by which one target is brought up to date, once its prerequisites are."""

from __future__ import annotations

import time
from collections.abc import Generator
from functools import partial
from typing import Any

from pwflow.makefile.building.remaking import Remaker
from pwflow.makefile.building.walk import Steps
from pwflow.makefile.rules.database import Database
from pwflow.makefile.rules.files import SECOND, Files
from pwflow.makefile.rules.implicit import Search
from pwflow.makefile.rules.targets import (
    BUSY,
    FINISHED,
    MISSING,
    NEWEST,
    OLDEST,
    ORDER_ONLY,
    UNVISITED,
    Edge,
    Target,
    distinct_needs,
)
from pwflow.makefile.voice import Voice


class _Probe(Target):
    """Stands for an intermediate file, which is made only if something that it is made from calls for that."""

    def __init__(self, subject: Target) -> None:
        super().__init__(subject.name)
        self.subject = subject


class Updater:
    def __init__(self, database: Database, files: Files, search: Search, remaker: Remaker, voice: Voice) -> None:
        self._database = database
        self._files = files
        self._search = search
        self._remaker = remaker
        self._voice = voice
        self._now = time.time_ns()
        self.saw_future = False

    def examine(self, target: Target) -> Target:
        """Find its file and its rule. Returns the target that stands for it."""
        if target.mtime is None:
            mtime = self._files.mtime(target)
            if self._remaker.recipes_begun:
                target.examined_after = self._remaker.recipes_begun
            if mtime > self._now:
                self._note_future(target, mtime)
            if mtime != MISSING and target.intermediate and not target.searched:
                target.intermediate = False
        if target.alias:
            target.alias.parent = target.alias.parent or target.parent
            return self.examine(target.alias)
        if not (target.recipe or target.entries):
            if not (target.phony or target.searched):
                self._search.find_recipe(target)
            if not (target.recipe or target.is_target) and (default := self._database.targets.get(".DEFAULT")):
                target.recipe = default.recipe
        if not (target.edges or target.recipe or target.entries or target.maker or target.mtime == MISSING):
            if not self._remaker.marking.is_unfinished(target):
                target.state = FINISHED
        return target

    def _note_future(self, target: Target, mtime: int) -> None:
        self._now = time.time_ns()
        if self._now < mtime < NEWEST and not self.saw_future:
            self.saw_future = True
            ahead = (mtime - self._now) / SECOND
            shown = f"{ahead:.0f}" if ahead >= 99 else f"{ahead:.2g}"
            self._voice.complain(f"Warning: File '{target.path}' has modification time {shown} s in the future")

    def update(self, target: Target) -> Steps:
        if isinstance(target, _Probe):
            return self._look_through(target)
        return self._update_entries(target, target.entries) if target.entries else self._update(target)

    def _update_entries(self, head: Target, entries: list[Target]) -> Steps:
        """Each double-colon rule judges by the file as it was before any of them ran."""
        is_unfinished = self._remaker.marking.is_unfinished(head, entries[0].recipe)
        for entry in entries:
            if not entry.maker:
                entry.mtime, entry.path, entry.parent = head.mtime, head.path, head.parent
                entry.is_unfinished = is_unfinished or None
            if self.examine(entry).state == UNVISITED:
                head.is_open = True
                yield entry
                yield [entry]
            head.failed |= entry.failed
            if head.failed and not self._remaker.options.keep_going:
                break
        head.recipe = entries[0].recipe
        for entry in entries:
            if entry.was_made:
                head.was_made = True
                head.changed |= entry.changed
                head.mtime, head.path = entry.mtime, entry.path

    def _update(self, target: Target) -> Steps:
        remaker, own = self._remaker, _mtime(target)
        if own != MISSING and (target.low_resolution or target.name[-1] == ")"):
            own = self._to_end_of_second(target, own)
        is_stale = own == MISSING or remaker.is_forced(target)
        needs: list[Edge] = []
        for owner in () if target.maker else (target, *(target.siblings or ())):
            needs += yield from self._visit(target, owner.edges, own)
        is_stale = is_stale or _calls_for_update(needs, own)
        if not is_stale and (busy := [need for need, _ in needs if need.state == BUSY]):
            yield busy
            is_stale = _calls_for_update(needs, own)
        for need, _ in needs[:] if is_stale else ():
            subject = need.subject if isinstance(need, _Probe) else need
            if subject.intermediate and (remaker.options.keep_going or not needs[-1][0].failed) and not need.failed:
                needs.append((subject, ORDER_ONLY))
                if subject.failed_quietly:
                    remaker.recall_failure(subject, target)
                if subject.state == UNVISITED:
                    subject.parent = target
                    yield subject
        if busy := [need for need, _ in needs if need.state == BUSY]:
            yield busy
        if target.maker:
            yield [target.maker]
            target.failed, target.was_made = target.maker.failed, True
        elif any(need.failed for need, _ in needs):
            remaker.give_up(target)
        elif not target.recipe and remaker.marking.is_unfinished(target):
            yield from remaker.await_maker(target)
        elif is_stale or (target.entry_of and not target.edges):
            if target.recipe or own == MISSING or any(_has_changed(need) for need, _ in needs):
                newer = partial(self._newer, target)
                yield from remaker.remake(target, own, newer, partial(_calls_for_update, needs))

    def _visit(self, target: Target, edges: list[Edge], own: int) -> Generator[Target, Any, list[Edge]]:
        """Returns what has to be waited for and compared."""
        needs = []
        for edge in edges[:]:
            need, kind = edge
            # Behind a missing intermediate file, even one that exists is only looked through, as make does it.
            is_behind = own == NEWEST and need.intermediate
            if need.state == UNVISITED and not need.is_open:
                need.parent = target
                need = self.examine(need)
            need = need.alias or need
            if (need.intermediate or is_behind) and not (need.phony or need.is_open or _mtime(need) > own):
                need.probe = need.probe or _Probe(need)
                need = need.probe
            if need.is_open:
                self._voice.complain(f"Circular {target.name} <- {need.name} dependency dropped.")
                edges.remove(edge)
                continue
            if need.failed_quietly:
                self._remaker.recall_failure(need, target)
            if need.state == UNVISITED and not (need.intermediate and not need.phony):
                yield need
            needs.append((need, kind))
            if need.failed and not self._remaker.options.keep_going:
                break
        return needs

    def _look_through(self, probe: _Probe) -> Steps:
        subject = probe.subject
        needs: list[Edge] = []
        for entry in subject.entries or [subject]:
            needs += yield from self._visit(subject, entry.edges, NEWEST)
        yield [need for need, _ in needs]
        times = [NEWEST if need.mtime == MISSING else _mtime(need) for need, kind in needs if kind != ORDER_ONLY]
        probe.mtime = max(OLDEST, _mtime(subject), *times)
        probe.failed = any(need.failed for need, _ in needs)
        if any(need.failed_quietly for need, _ in needs):
            probe.failed_quietly, probe.edges = True, needs

    def _to_end_of_second(self, target: Target, mtime: int) -> int:
        if not OLDEST < mtime < NEWEST:
            return mtime
        if mtime % SECOND:
            self._voice.complain(
                f"*** Warning: .LOW_RESOLUTION_TIME file '{target.path}' has a high resolution time stamp"
            )
        return mtime - mtime % SECOND + SECOND - 1

    def _newer(self, target: Target, own: int) -> list[Target]:
        needs = distinct_needs(target.edges)
        if own == MISSING or self._remaker.is_forced(target):
            return needs
        return [
            need
            for need in needs
            if _mtime(need) > own
            or (need.mtime == MISSING and not need.intermediate)
            or (need.changed and need.parent is target)
        ]


def _mtime(target: Target) -> int:
    return MISSING if target.mtime is None else target.mtime


def _has_changed(need: Target) -> bool:
    return need.changed or need.mtime == MISSING


def _calls_for_update(needs: list[Edge], own: int) -> bool:
    for need, kind in needs:
        if kind != ORDER_ONLY and need.state != BUSY and (need.mtime == MISSING or _mtime(need) > own):
            return True
    return False
