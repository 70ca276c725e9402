"""Guesses which files a task reads by names that its script computes, as in `open(f"meta/{sample}.txt")`.

The computed part usually comes from the task: a wildcard, a param, an argument, or the name of an input or output. If
none of those gives a file, the task may read any that fits. So it may any file in a folder that it gives to a program.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import filterfalse, islice, product

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import ProjectFiles, is_incidental, language_of_suffix
from pwflow.frontends.workflowfile.discovery.scanner import Keys
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.remote.finding import Listings, is_set_aside

_WORD = re.compile(r"\w[\w./+-]{0,200}")
_MOST_TRIED = 200
_MOST_IN_FOLDER = 10_000

ByLine = dict[object, Keys]
"""Files by the line of the workflow that makes them. The sources are under None."""


class Completions:
    def __init__(
        self, plan: Plan, disk: ProjectFiles, is_there: Callable[[str], bool], is_made: Callable[[str], bool]
    ) -> None:
        self._plan = plan
        self._disk = disk
        self._is_there = is_there
        self._is_made = is_made
        self._listings = Listings()
        self._long: dict[str, ByLine] = {}
        """What `_fitting` gave for the patterns that many files fit, so that their readers share it."""
        self.behind = cache(self._find_behind)

    def of(self, task: Task, params: Sequence[str], patterns: Iterable[str]) -> set[Keys]:
        """`patterns` have a `*` for each computed part."""
        wildcards = [*(task.wildcards or {}).values()]
        paths = [*task.reads[:4], *task.makes[:4]]
        stems = [stem for path in paths for stem in (os.path.splitext(path)[0], os.path.basename(path).split(".")[0])]
        arguments = _WORD.findall(task.declaration.run) if isinstance(task.declaration.run, str) else []
        # A bare number would give a file by chance, where the script in fact counts through all of them.
        others = [
            word for word in (*params, *paths, *stems, *arguments) if _WORD.fullmatch(word) and not word.isdigit()
        ]
        words = [*dict.fromkeys(wildcards + others)]
        found: set[Keys] = set()
        for pattern in patterns:
            keys = frozenset(filter(self._is_there, _filled(pattern, words)))
            if not keys and pattern[0] != "*":
                keys = frozenset(_filled(pattern, wildcards))  # the task's own file may yet appear
                found.update(for_task(task, self._fitting(pattern)))
            found.add(keys)
        return found

    def _fitting(self, pattern: str) -> ByLine:
        if pattern in self._long:
            return self._long[pattern]
        planned = self._plan.outputs_from(pattern.partition("*")[0])
        keys = {key for key in planned if fnmatchcase(key, pattern) and key.count("/") == pattern.count("/")}
        keys.update(filter(os.path.isfile, self._listings.glob(pattern)))
        # A script that opens a file beside itself does not mean the other scripts.
        found = self._by_line(key for key in keys if not (pattern.endswith("*") and language_of_suffix(key)))
        return self._long.setdefault(pattern, found) if len(keys) > LONG_LIST else found

    def _find_behind(self, key: str) -> ByLine:
        """The files in a folder, or those whose names start so, as they are when this is first asked."""
        if self._is_made(key):
            return {}
        if os.path.isdir(key) or self._plan.outputs_from(key + "/"):
            walked = (f"{folder}/{name}" for folder, _, names in os.walk(key) for name in names)
            present, planned = [*islice(walked, _MOST_IN_FOLDER + 1)], self._plan.outputs_from(key + "/")
        else:
            present, planned = self._disk.with_endings(key), self._plan.outputs_from(key + ".")
            if "/" not in key and len({*present, *planned}) < 2:  # a bare word may fit one name by chance
                return {}
        own = (path for path in present if self._disk.key(path, self._disk.root) and os.path.isfile(path))
        present = [] if len(present) > _MOST_IN_FOLDER else [path for path in own if not is_set_aside(path)]
        return self._by_line({*filterfalse(is_incidental, present), *planned})

    def _by_line(self, keys: Iterable[str]) -> ByLine:
        by_line: dict[object, list[str]] = defaultdict(list)
        for key in keys:
            maker = self._plan.producers.get(key)
            if key in maker.makes and key not in maker.temps if maker else not self._is_made(key):
                by_line[maker and maker.declaration.site].append(key)
        return {line: frozenset(some) for line, some in by_line.items()}


def for_task(task: Task, by_line: ByLine) -> list[Keys]:
    """The tasks of one line do not read each other's outputs, and a Python action reports those that it opens."""
    site, is_action = task.declaration.site, callable(task.declaration.run)
    return [keys for line, keys in by_line.items() if line is None or not (line is site or is_action)]


def _filled(pattern: str, words: Sequence[str]) -> Iterator[str]:
    template = pattern.replace("%", "%%").replace("*", "%s")
    for values in islice(product(words, repeat=pattern.count("*")), _MOST_TRIED):
        yield os.path.normpath(template % values)
