"""Guesses which files a task reads by names that its script computes, as in `open(f"meta/{sample}.txt")`.

The computed part usually comes from the task: a wildcard, a param, an argument, or the name of an input or output. If
none of those gives a file, the task may read any that fits.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice, product

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import language_of_suffix
from pwflow.frontends.workflowfile.discovery.scanner import Keys
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.remote.finding import Listings

_WORD = re.compile(r"\w[\w./+-]{0,200}")
_MOST_TRIED = 200


class Completions:
    def __init__(self, plan: Plan, is_there: Callable[[str], bool], is_made: Callable[[str], bool]) -> None:
        self._plan = plan
        self._is_there = is_there
        self._is_made = is_made
        self._listings = Listings()
        self._long: dict[str, dict[object, Keys]] = {}
        """What `_fitting` gave for the patterns that many files fit, so that their readers share it."""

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
                for line, fitting in self._fitting(pattern).items():
                    # A Python action reports the outputs that it opens, and need not wait for all that fit.
                    if line is None or not (line is task.declaration.site or callable(task.declaration.run)):
                        found.add(fitting)
            found.add(keys)
        return found

    def _fitting(self, pattern: str) -> dict[object, Keys]:
        """The files that fit, by the line of the workflow that makes them. The sources are under None."""
        if pattern in self._long:
            return self._long[pattern]
        planned = self._plan.outputs_from(pattern.partition("*")[0])
        keys = {key for key in planned if fnmatchcase(key, pattern) and key.count("/") == pattern.count("/")}
        keys.update(filter(os.path.isfile, self._listings.glob(pattern)))
        by_line: dict[object, list[str]] = defaultdict(list)
        for key in keys:
            maker = self._plan.producers.get(key)
            # A script that opens a file beside itself does not mean the other scripts.
            if pattern.endswith("*") and language_of_suffix(key):
                continue
            if key in maker.makes and key not in maker.temps if maker else not self._is_made(key):
                by_line[maker and maker.declaration.site].append(key)
        found = {line: frozenset(some) for line, some in by_line.items()}
        return self._long.setdefault(pattern, found) if len(keys) > LONG_LIST else found


def _filled(pattern: str, words: Sequence[str]) -> Iterator[str]:
    template = pattern.replace("%", "%%").replace("*", "%s")
    for values in islice(product(words, repeat=pattern.count("*")), _MOST_TRIED):
        yield os.path.normpath(template % values)
