"""Guesses which files a task reads by names that its script computes, as in `open(f"meta/{sample}.txt")`.

The computed part usually comes from the task: a wildcard, a param, an argument, or the name of an input or output. If
none of those gives a file, the task may read any that fits.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, product

from pwflow.frontends.workflowfile.discovery.process import language_of_suffix
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.remote.finding import Listings

_WORD = re.compile(r"\w[\w./+-]{0,200}")
_MOST_TRIED = 200
_FEW, _MOST_PAIRS = 100, 100_000
"""A pattern is dropped if it fits over `_FEW` files and tasks times files exceed `_MOST_PAIRS`, to bound the cost."""


class Completions:
    def __init__(self, plan: Plan, is_there: Callable[[str], bool], is_made: Callable[[str], bool]) -> None:
        self._plan = plan
        self._is_there = is_there
        self._is_made = is_made
        self._listings = Listings()
        self._too_wide: set[tuple[str, object]] = set()

    def of(self, task: Task, params: Sequence[str], patterns: Iterable[str]) -> set[str]:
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
        found: set[str] = set()
        for pattern in patterns:
            keys = [key for key in _filled(pattern, words) if self._is_there(key)]
            if not keys and pattern[0] != "*":
                keys = self._fitting(pattern, task.declaration.site)
                keys += _filled(pattern, wildcards)  # the task's own file may yet appear
            found.update(keys)
        return found

    @cached_property
    def _tasks_by_line(self) -> Counter[object]:
        return Counter(task.declaration.site for task in self._plan.tasks)

    def _fitting(self, pattern: str, line: object) -> list[str]:
        keys = [] if (pattern, line) in self._too_wide else self._listings.glob(pattern)
        if len(keys) > _FEW and (tasks := self._tasks_by_line[line]) > 1 and tasks * len(keys) > _MOST_PAIRS:
            self._too_wide.add((pattern, line))
            return []
        if pattern.endswith("*"):  # a script that opens a file beside itself does not mean the other scripts
            keys = [key for key in keys if not language_of_suffix(key)]
        return [key for key in keys if os.path.isfile(key) and not self._is_made(key)]


def _filled(pattern: str, words: Sequence[str]) -> Iterator[str]:
    template = pattern.replace("%", "%%").replace("*", "%s")
    for values in islice(product(words, repeat=pattern.count("*")), _MOST_TRIED):
        yield os.path.normpath(template % values)
