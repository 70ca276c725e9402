"""Guesses which files a task reads by names that its script computes, as in `open(f"meta/{sample}.txt")`.

The computed part usually comes from the task: a wildcard, a param, an argument, or the name of an input or output. If
none of those gives a file, the task may read any that fits. It may also read any file in a folder that it passes on.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import filterfalse, islice, product

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import (
    ProjectFiles,
    is_incidental,
    language_of_suffix,
    lists_top_folder,
)
from pwflow.frontends.workflowfile.discovery.scanner import Keys
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import parents_of
from pwflow.remote.finding import Listings, fits, is_set_aside

_WORD = re.compile(r"\w[\w./+-]{0,200}")
_MOST_TRIED = 200
_FEW_NAMES, _MOST_IN_FOLDER = 200, 10_000

ByLine = dict[object, Keys]
"""Files by the line of the workflow that makes them. The sources are under None."""


class Completions:
    def __init__(
        self,
        plan: Plan,
        disk: ProjectFiles,
        is_there: Callable[[str], bool],
        is_made: Callable[[str], bool],
        is_filled: Callable[[str], bool],
    ) -> None:
        """`is_filled` says of a folder, a start of names or a file whether `newly_filled` has ever given it."""
        self._plan = plan
        self._disk = disk
        self._is_there = is_there
        self._is_made = is_made
        self._is_filled = is_filled
        self._listings = Listings()
        self._long: dict[str, ByLine] = {}
        """What `_fitting` gave for the patterns that many files fit, so that their readers share it."""
        self.behind = cache(self._find_behind)
        self.planned = cache(self._find_planned)

    def of(self, task: Task, params: Sequence[str], patterns: Iterable[str]) -> tuple[set[Keys], set[str]]:
        """`patterns` have a `*` for each computed part. Also returns those that stand for all the files that fit."""
        wildcards = [*(task.wildcards or {}).values()]
        paths = [*task.reads[:4], *task.makes[:4]]
        stems = [stem for path in paths for stem in (os.path.splitext(path)[0], os.path.basename(path).split(".")[0])]
        arguments = _WORD.findall(task.declaration.run) if isinstance(task.declaration.run, str) else []
        # A bare number would give a file by chance, where the script in fact counts through all of them.
        others = [
            word for word in (*params, *paths, *stems, *arguments) if _WORD.fullmatch(word) and not word.isdigit()
        ]
        words = [*dict.fromkeys(wildcards + others)]
        found, open_ended = set[Keys](), set[str]()
        for pattern in patterns:
            keys = frozenset(filter(self._is_there, _filled(pattern, words)))
            if not keys and pattern[0] != "*":
                keys = frozenset(_filled(pattern, wildcards))  # the task's own file may yet appear
                found.update(for_task(task, self._fitting(pattern)))
                open_ended.add(pattern)
            found.add(keys)
        return found, open_ended

    def _fitting(self, pattern: str) -> ByLine:
        if pattern in self._long:
            return self._long[pattern]
        keys = set(filter(os.path.isfile, self._listings.glob(pattern))).union(*self.planned(pattern).values())
        # A script that opens a file beside itself does not mean the other scripts.
        found = self._by_line(key for key in keys if not (pattern.endswith("*") and language_of_suffix(key)))
        return self._long.setdefault(pattern, found) if len(keys) > LONG_LIST else found

    def _find_planned(self, pattern: str) -> ByLine:
        """The outputs that fit a glob or hold its matches, of the tasks that are planned when this is first asked."""
        if lists_top_folder(pattern) or not re.search(r"[*?]|\[[^]]{2}", pattern):
            return {}
        start, end = re.split(r"[*?[]", pattern)[0], re.split(r"[*?\]]", pattern)[-1].strip("/")
        keys = [key for key in self._plan.outputs_like(start, end) if fits(key, pattern)]
        return self._by_line([*keys, *filter(self._plan.producers.get, parents_of(start + "*"))])

    def _find_behind(self, key: str) -> ByLine:
        """The files in a folder, or those whose names start so, as they are when this is first asked."""
        if self._is_made(key) or self._is_filled(key):
            return {}
        present, planned = self._present(key), self._plan.outputs_like(key + "/")
        if not (planned or os.path.isdir(key)):
            present, planned = self._disk.with_endings(key), self._plan.outputs_like(key + ".")
            if "/" not in key and len({*present, *planned}) < 2:  # a bare word may fit one name by chance
                return {}
        return self._by_line({*filterfalse(self._is_filled, present), *planned})

    def _present(self, folder: str) -> list[str]:
        """The project's files under a folder, or none if they are too many."""
        walked = (f"{at}/{name}" for at, _, names in os.walk(folder) for name in names)
        paths = [*islice(walked, _MOST_IN_FOLDER + 1)]
        own = (path for path in paths if self._disk.key(path, self._disk.root) and os.path.isfile(path))
        return [] if len(paths) > _MOST_IN_FOLDER else [*filterfalse(is_set_aside, filterfalse(is_incidental, own))]

    def newly_filled(self, keys: Iterable[str], were_missing: Container[str]) -> Iterator[str]:
        """After an attempt, what tasks have put behind these keys: the key if nothing was there, or else the files."""
        names_in = cache(_few_names)
        for key in keys:
            if os.path.isfile(key) or self._is_filled(key) or self._is_made(key):
                continue
            before, (folder, name) = {} if key in were_missing else self.behind(key), os.path.split(key)
            if os.path.isdir(key):
                now = self._present(key)
            elif (names := names_in(folder)) is None:  # too costly to tell, but the task has done without
                now = [] if before else [key]
            else:
                now = [os.path.join(folder, each) for each in names if each.startswith(name + ".")]
            new = [path for path in now if path not in before.get(None, ())]
            new = [path for path in new if not (self._is_filled(path) or self._is_made(path))]
            yield from [key] if new and not before else new

    def _by_line(self, keys: Iterable[str]) -> ByLine:
        by_line: dict[object, list[str]] = defaultdict(list)
        for key in keys:
            maker = self._plan.producers.get(key)
            if key in maker.makes and key not in maker.temps if maker else not self._is_made(key):
                by_line[maker and maker.declaration.site].append(key)
        return {line: frozenset(some) for line, some in by_line.items()}


def _few_names(folder: str) -> list[str] | None:
    """None for a large folder."""
    with suppress(OSError), os.scandir(folder or ".") as entries:
        names = [entry.name for entry in islice(entries, _FEW_NAMES + 1)]
        return names if len(names) <= _FEW_NAMES else None
    return []


def for_task(task: Task, by_line: ByLine) -> list[Keys]:
    """The tasks of one line do not read each other's outputs, and a Python action reports those that it opens."""
    site, is_action = task.declaration.site, callable(task.declaration.run)
    return [keys for line, keys in by_line.items() if line is None or not (line is site or is_action)]


def _filled(pattern: str, words: Sequence[str]) -> Iterator[str]:
    template = pattern.replace("%", "%%").replace("*", "%s")
    for values in islice(product(words, repeat=pattern.count("*")), _MOST_TRIED):
        yield os.path.normpath(template % values)
