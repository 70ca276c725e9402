"""Lists the files in a *place*, any of which a task may read, and tells sources there from what tasks have left.

A place is a folder or a start of names that a program is given, as in `-x index/hg38`, or else a glob. The program may
as well write there. So a file that appears while its attempts run is taken for the tasks' own until it is edited.
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from stat import S_ISREG
from time import monotonic, time_ns
from typing import NamedTuple

from pwflow.frontends.workflowfile.discovery.process import (
    ProjectFiles,
    is_incidental,
    language_of_suffix,
    lists_top_folder,
)
from pwflow.frontends.workflowfile.discovery.programs import is_settings_file
from pwflow.frontends.workflowfile.discovery.scanner import Keys
from pwflow.frontends.workflowfile.freshness.large_places import MOST_LISTED, LargePlace, LargePlaces
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import parents_of
from pwflow.remote.files.stamps import digest, walk
from pwflow.remote.finding import Listings, fits
from pwflow.remote.wire.protocol import to_json
from pwflow.state.journal import PLACES
from pwflow.state.records import Records

CLOCK_TICK = 10_000_000
"""A file's times come from a clock that may be this many nanoseconds behind."""
_FREE_SECONDS, _SHARE = 1.0, 0.05
"""Looks that could wait for the end of the pass may take this long, and then this share of the time."""
_is_placeholder = re.compile(r"(?i)(?<![^/])(?:\.|readme)[^/]*$").search

ByLine = dict[object, Keys]
"""Files by the line of the workflow that makes them. The sources are under None."""


class Contents(NamedTuple):
    by_line: ByLine
    sources: Keys
    loose: Keys  # the files there that no task makes or has left, whether or not they count as sources
    large: LargePlace | None  # the sources, if they are too many to be in `by_line`
    token: str  # it changes with the stamp, and when a file joins the place
    is_filled: bool  # True if it holds undeclared files that tasks have left

    @property
    def stamp(self) -> str:
        return self.large.version if self.large else ""


class _Visit(NamedTuple):
    """A place in which attempts may be writing. The journal has it too, in case the master is killed."""

    since: int
    loose: Keys  # as in `Contents`, at that time


class Places:
    """Each place is listed when it is first asked for, and again when the tasks of another line start on it."""

    def __init__(
        self, plan: Plan, records: Records, hash_limit: int, disk: ProjectFiles, is_made: Callable[[str], bool]
    ) -> None:
        self._plan = plan
        self._journal = records.journal
        self._table = records.journal.tables[PLACES]
        self.large = LargePlaces(records, hash_limit)
        self._disk = disk
        self._is_made = is_made
        self._listings = Listings()
        self._contents: dict[str, Contents] = {}
        self._visits: dict[str, _Visit] = {}
        self._visitors: dict[str, dict[object, bool]] = defaultdict(dict)
        """For each place, the lines whose tasks have started on it, and whether each may be writing there."""
        self._ended: dict[str, set[object]] = defaultdict(set)
        """The places that are due for a look, each with the lines of which a task has succeeded there."""
        self._in_doubt: set[str] = set()
        """Files that have appeared since a killed run began. They count as sources unless tasks write them again."""
        self._began: dict[Task, int] = {}
        self._spent, self._first_asked = 0.0, monotonic()
        self.changed_before: Container[str] = ()
        """Files that changed in an earlier pass. If one of a place changes again, tasks write it."""
        self.planned = cache(self._find_planned)

    def contents(self, place: str) -> Contents:
        if place not in self._contents:
            if place not in self._visits and (saved := self._table.get(_visit_key(place))):
                since, loose = json.loads(saved)
                self._end_dead_visit(place, _Visit(since, frozenset(loose)))
            self._contents[place] = self._list(place)
        return self._contents[place]

    def _end_dead_visit(self, place: str, visit: _Visit) -> None:
        present = self._present(place).keys()
        if present.isdisjoint(self._table.keys()):
            self._in_doubt |= present - visit.loose
        else:
            self._claim_new(place, visit)
        self._journal.remove(PLACES, _visit_key(place))

    def is_filled(self, place: str) -> bool:
        """As in `contents`, but with all that has ended so far."""
        if place in self._ended:
            self._look_at_ended()
        return self.contents(place).is_filled

    def is_for_outputs(self, place: str) -> bool:
        return _output_key(place) in self._table and self.contents(place).is_filled

    def exists(self, place: str) -> bool:
        return bool(self.contents(place).by_line) or os.path.isdir(start_of(place) or ".")

    def _list(self, place: str) -> Contents:
        if self._is_made(place):
            return Contents({}, frozenset(), frozenset(), None, "", False)
        present = self._present(place)
        own = set(filter(self.owns, present if place in self._visits else self._table.keys() & present))
        is_chance = False
        if "*" in place:
            planned = [key for keys in self.planned(place).values() for key in keys]
        elif not ((planned := self._plan.outputs_like(place + "/")) or os.path.isdir(place)):
            planned = self._plan.outputs_like(place + ".")
            is_chance = "/" not in place and len({*present, *planned}) < 2  # a bare word may well fit one name
        by_line = self._by_line({*present, *planned} - own)
        sources = loose = by_line.pop(None, frozenset())
        large, by_line = None, {} if is_chance else by_line
        if is_chance or (_output_key(place) in self._table and (own or by_line)):
            sources = frozenset()
        if len(sources) > MOST_LISTED:
            large = self.large.look(place, {key: present[key] for key in sources})
        elif sources:
            by_line[None] = sources
        token = digest(str([large and large.version, sorted(key for keys in by_line.values() for key in keys)]))
        return Contents(by_line, sources, loose, large, token, bool(own))

    def _present(self, place: str) -> dict[str, os.stat_result]:
        found: list[tuple[str, os.stat_result | None]] = []
        if "*" in place:
            # A script that opens a file beside itself does not mean the other scripts.
            keys = [key for key in self._listings.glob(place) if not (place[-1] == "*" and language_of_suffix(key))]
            found = [(key, _status(key)) for key in keys]
        elif os.path.isdir(place):
            with suppress(OSError):  # a task has just removed it
                found = [(f"{place}/{name}", status) for name, status in walk(place, only_readable=True)]
        else:
            found = [(key, _status(key)) for key in self._disk.with_endings(place)]
        files = ((key, status) for key, status in found if status and S_ISREG(status.st_mode))
        return {key: status for key, status in files if self._disk.key(key, self._disk.root) and not is_incidental(key)}

    def _find_planned(self, pattern: str) -> ByLine:
        """The outputs that fit a glob or hold its matches, of the tasks that are planned when this is first asked."""
        if lists_top_folder(pattern) or not re.search(r"[*?]|\[[^]]{2}", pattern):
            return {}
        start, end = re.split(r"[*?[]", pattern)[0], re.split(r"[*?\]]", pattern)[-1].strip("/")
        keys = [key for key in self._plan.outputs_like(start, end) if fits(key, pattern)]
        return self._by_line([*keys, *filter(self._plan.producers.get, parents_of(start + "*"))])

    def _by_line(self, keys: Iterable[str]) -> ByLine:
        by_line: dict[object, list[str]] = defaultdict(list)
        for key in keys:
            maker = self._plan.producers.get(key)
            if key in maker.makes and key not in maker.temps if maker else not self._is_made(key):
                by_line[maker and maker.declaration.site].append(key)
        return {line: frozenset(some) for line, some in by_line.items()}

    def owns(self, key: str) -> bool:
        """Whether tasks have left this file in a place, and nobody has edited it since. A copy keeps only its size."""
        visits = [*filter(None, map(self._visits.get, (*parents_of(key), *stems_of(key))))] if self._visits else []
        if not (left := self._table.get(key)):  # the next look may be going to claim it
            status = _status(key) if visits else None
            return status is not None and any(self._is_new(key, status, visit) for visit in visits)
        if visits or (now := _state(key)) in ("", left):
            return True
        (size, _, folder), (old_size, _, old_folder) = now.split(), left.split()
        return size == old_size and folder != old_folder

    def _is_new(self, key: str, status: os.stat_result, visit: _Visit) -> bool:
        """Whether tasks have written this file during a visit."""
        is_doubted = key in self._in_doubt or (key in self.changed_before and not is_settings_file(key))
        if key in visit.loose and not is_doubted:
            return False
        return S_ISREG(status.st_mode) and visit.since < status.st_ctime_ns <= time_ns() and not self._is_made(key)

    def claim(self, key: str) -> None:
        """Note that tasks have left this file as it is."""
        if (state := _state(key)) and self._table.get(key) != state:
            self._journal.put(PLACES, key, state)

    def keep_for_outputs(self, place: str) -> None:
        """Note that tasks write in a place that holds no source, so that what the user saves there later is none."""
        if self._mark_for_outputs(place, self.contents(place).sources):
            self._contents[place] = self._list(place)

    def _mark_for_outputs(self, place: str, sources: Keys) -> bool:
        """Returns whether the mark is new."""
        if is_new := _output_key(place) not in self._table and all(map(_is_placeholder, sources)):
            self._journal.put(PLACES, _output_key(place), "")
        return is_new

    def begin(self, task: Task, places: Iterable[str], may_write: bool, began: int, is_late: bool = False) -> None:
        """Call before an attempt starts, or with `is_late` for one that is under way or has ended."""
        line, self._began[task] = task.declaration.site, began
        for place in places:
            if line in self._visitors[place]:
                continue
            if self._has_time() and not is_late:  # the tasks before it may have left files
                self._look_at_ended()
                with self._timed():
                    self._disk.forget_listings()
                    if (now := self._list(place)) != self.contents(place):
                        self._contents[place] = now
            self._visitors[place][line] = may_write
            if may_write and place not in self._visits:
                visit = _Visit(began - CLOCK_TICK, self.contents(place).loose)
                if is_late:
                    visit = visit._replace(loose=frozenset(key for key in visit.loose if self.was_there(key, task)))
                self._visits[place] = visit
                self._journal.put(PLACES, _visit_key(place), to_json([visit.since, sorted(visit.loose)]))
                if is_late and self.contents(place).large:  # its stamp may cover what the attempt has written
                    self._contents[place] = self._list(place)

    def end(self, task: Task, places: Iterable[str]) -> None:
        """Call when an attempt has succeeded."""
        for place in self._visits.keys() & places:
            self._ended[place].add(task.declaration.site)
        if self._has_time():
            self._look_at_ended()

    def end_pass(self) -> None:
        """Call when no attempt runs any more. The places are then listed anew."""
        self._disk.forget_listings()
        for place in [*self._visits]:
            self._claim_new(place, self._visits[place])
            self._leave(place)
        self._contents.clear()

    def was_there(self, key: str, task: Task) -> bool:
        """Whether the task has run in this pass, and this file has not changed since before that."""
        return (status := _status(key)) is not None and status.st_ctime_ns < self._began.get(task, 0) - CLOCK_TICK

    def _look_at_ended(self) -> None:
        """Once its tasks are seen to leave a place as it was, a file that appears there is the user's."""
        with self._timed():
            self._disk.forget_listings()
            while self._ended:
                place, lines = self._ended.popitem()
                if not self._claim_new(place, self._visits[place]):
                    self._visitors[place].update(dict.fromkeys(lines, False))
                    if not any(self._visitors[place].values()):
                        self._leave(place)

    def _leave(self, place: str) -> None:
        del self._visits[place]
        self._ended.pop(place, None)
        self._journal.remove(PLACES, _visit_key(place))

    def _claim_new(self, place: str, visit: _Visit) -> bool:
        """Claim what was written in a place during a visit. Returns whether it holds any file of the tasks' own."""
        is_filled = False
        for key, status in self._present(place).items():
            if self._is_new(key, status, visit):
                self.claim(key)
            is_filled |= key in self._table
        if is_filled and "*" not in place:
            self._mark_for_outputs(place, visit.loose - self._in_doubt)
        if is_filled and place in self._contents:
            self._contents[place] = self._contents[place]._replace(is_filled=True)
        return is_filled

    def _has_time(self) -> bool:
        return self._spent < _FREE_SECONDS + _SHARE * (monotonic() - self._first_asked)

    @contextmanager
    def _timed(self) -> Iterator[None]:
        start = monotonic()
        yield
        self._spent += monotonic() - start


def start_of(place: str) -> str:
    """The path up to the name that has the first wildcard."""
    return re.sub(r"(?s)/?[^/]*[*?[].*", "", place)


def _visit_key(place: str) -> str:
    """The keys of a place hold a digest, since a word that only looks like a path may be a secret."""
    return f"visit {digest(place)}/"


def _output_key(place: str) -> str:
    return f"output {digest(place)}/"


def stems_of(key: str) -> list[str]:
    """The path up to each of its dots."""
    return [key[:dot] for dot, sign in enumerate(key) if sign == "."]


def _status(key: str) -> os.stat_result | None:
    try:
        return os.stat(key)
    except OSError:
        return None


def _state(key: str) -> str:
    """A file's size and mtime, and its folder's inode. Empty if it is gone."""
    status, folder = _status(key), _status(os.path.dirname(key) or ".")
    return f"{status.st_size} {status.st_mtime_ns} {folder.st_ino}" if status and folder else ""
