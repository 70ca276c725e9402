"""Guesses which files a task reads by names that its script computes, or in the folders that it gives to a program.

The computed part of a name such as `f"meta/{sample}.txt"` usually comes from the task: a wildcard, a param, an
argument, or the name of an input or output. If none of those gives a file, the task may read any that fits.
"""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto
from functools import cache, partial
from itertools import islice, product

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import UNKNOWN
from pwflow.frontends.workflowfile.discovery.scanner import Keys, References
from pwflow.frontends.workflowfile.freshness.places import Places
from pwflow.frontends.workflowfile.planning.lists import PerList
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import Task, upstream
from pwflow.model.paths import parents_of
from pwflow.remote.patterns import Pattern

_WORD = re.compile(r"\w[\w./+-]{0,200}")
_BETWEEN_WORDS = re.compile(r"(?=[/._-])|(?<=[/._-])")
_MOST_TRIED = 200


class Word(Enum):
    """What the word that names a place may be instead, and so what counts there for one task of many."""

    PATH = auto()  # everything
    SUBCOMMAND = auto()  # as in `tool stats`: sources, and the outputs of earlier steps
    LABEL = auto()  # as in `-O bam`: all but the files of other samples


class Completions:
    def __init__(
        self, plan: Plan, places: Places, is_there: Callable[[str], bool], is_made: Callable[[str], bool]
    ) -> None:
        self._plan = plan
        self._places = places
        self._is_there = is_there
        self._is_made = is_made
        self._made_before: PerList[Keys] = PerList()
        self._named_after: PerList[Keys] = PerList()
        self._sample_patterns = cache(self._find_sample_patterns)
        self._of_no_sample = cache(_fitting_none)
        self._made_up_to = cache(self._outputs_up_to)

    def of(self, task: Task, params: Sequence[str], named: References) -> tuple[set[Keys], set[str]]:
        """The files behind the computed names, and those of the names that stand for all the files that fit."""
        wildcards = [*(task.wildcards or {}).values()]
        paths = [*task.reads[:4], *task.makes[:4]]
        stems = [stem for path in paths for stem in (os.path.splitext(path)[0], os.path.basename(path).split(".")[0])]
        stems += map(os.path.basename, paths)
        arguments = _WORD.findall(task.declaration.run) if isinstance(task.declaration.run, str) else []
        # A bare number would give a file by chance, where the script in fact counts through all of them.
        others = [
            word for word in (*params, *paths, *stems, *arguments) if _WORD.fullmatch(word) and not word.isdigit()
        ]
        words = [*dict.fromkeys(wildcards + others)]
        found, open_ended = set[Keys](), set[str]()
        for pattern, parts in named.worked_out:  # the task's words fill only the other parts
            globs = (path.replace(UNKNOWN, "*") for path in _filled(parts, [*map(glob.escape, wildcards or words)]))
            open_ended.update([each for each in globs if self._places.contents(each).by_line] or [pattern])
        for pattern in named.computed.difference(pattern for pattern, _ in named.worked_out):
            keys = frozenset(filter(self._is_there, _filled(pattern, words)))
            if not keys and pattern[0] != "*":
                keys = frozenset(_filled(pattern, wildcards))  # the task's own file may yet appear
                open_ended.add(pattern)
            found.add(keys)
        for pattern in open_ended:
            found.update(self.in_place(task, pattern))
        return found, open_ended

    def named_after_inputs(self, task: Task, pieces: frozenset[tuple[str, bool]]) -> set[Keys]:
        """The files whose paths are an input's with a part replaced by one of the pieces, as a mate's is."""

        def among(keys: Sequence[str]) -> Keys:
            if len(keys) > LONG_LIST and not among(keys[:LONG_LIST]):  # the rest are named alike
                return frozenset()
            paths = {path for key in keys for piece in pieces for path in _edited(key, *piece)}
            return frozenset(filter(self._is_or_will_be_file, paths))

        return set(self._named_after.each(task.reads, among, pieces))

    def _is_or_will_be_file(self, key: str) -> bool:
        """Any path in a directory output counts as made, so there only the disk can tell."""
        if os.path.lexists(key):
            return os.path.isfile(key)
        return self._is_there(key) and not any(map(self._is_made, parents_of(key)))

    def in_place(self, task: Task, place: str) -> list[Keys]:
        """The sources there, and the outputs of lines other than the task's own and those that come after that.

        A Python action reports the outputs that it opens.
        """
        site, found = task.declaration.site, []
        for line, keys in self._places.contents(place).by_line.items():
            maker = self._plan.producers.get(next(iter(keys)))
            if not (
                maker and (line is site or callable(task.declaration.run) or site in self._plan.lines_above(maker))
            ):
                found.append(keys)
        return found

    def given(self, task: Task, place: str, word: Word, is_destination: bool) -> list[Keys]:
        """As `in_place`, where the task's text leaves doubt. Of a destination, only outputs made before it count."""
        found, wildcards = [], task.wildcards or {}
        for keys in self.in_place(task, place):
            maker = self._plan.producers.get(next(iter(keys)))
            if maker and is_destination:
                continue
            if maker and word is Word.SUBCOMMAND and maker.declaration.site not in self._plan.lines_above(task):
                continue
            if word is Word.LABEL and (not maker or maker.has_wildcards or len(keys) > len(maker.makes)):
                patterns = self._sample_patterns(frozenset(wildcards))
                own = (pattern.fill(wildcards) for pattern in patterns if wildcards.keys() >= set(pattern.names))
                found.append(keys.intersection(own))
                keys = frozenset() if maker else self._of_no_sample(keys, patterns)
            found.append(keys)
        if is_destination and self._places.contents(place).by_line.keys() - {None, task.declaration.site}:
            found += self._made_before.each(task.reads, partial(self._outputs_before, place), place)
        return found

    def _find_sample_patterns(self, names: frozenset[str]) -> tuple[Pattern, ...]:
        """The inputs and outputs of all rules that vary with one of these wildcards."""
        paths = (path for rule in self._plan.registry.rules.all for path in (*rule.keys, *rule.declaration.input))
        return tuple(path for path in paths if isinstance(path, Pattern) and not names.isdisjoint(path.names))

    def may_read_beside_outputs(self, task: Task, place: str, is_destination: bool) -> bool:
        """For a place that holds the task's outputs. A destination is there to tell the program where to write."""
        sources = [key for key in task.reads[:4] if is_in(place, key) and not self._plan.producers.get(key)]
        if is_destination and not _is_named_after(task, place) and any(_is_named_after(task, key) for key in sources):
            return False  # its rule has declared what it reads there
        if is_destination or all(keys is self._places.contents(place).sources for keys in self.in_place(task, place)):
            self._places.keep_for_outputs(place)
        return True

    def _outputs_before(self, place: str, reads: Sequence[str]) -> Keys:
        makers = set(filter(None, map(self._plan.producers.get, reads)))
        return self._made_up_to(place, *makers) if len(makers) == 1 else self._outputs_up_to(place, *makers)

    @staticmethod
    def _outputs_up_to(place: str, *makers: Task) -> Keys:
        """What these tasks, and those that they wait for, make in a place."""
        made = (key for task in upstream([*makers]) for key in task.makes if key not in task.temps)
        return frozenset(key for key in made if is_in(place, key))


def _is_named_after(task: Task, path: str) -> bool:
    """Whether a path holds the value of one of the task's wildcards, as a word or at the end of one."""
    values = "|".join(map(re.escape, filter(None, (task.wildcards or {}).values())))
    return bool(values and re.search(rf"(?:(?<![A-Za-z0-9])|(?<=[A-Za-z])(?=\d))(?:{values})(?![A-Za-z0-9])", path))


def _fitting_none(keys: Keys, patterns: Sequence[Pattern]) -> Keys:
    return frozenset(key for key in keys if all(pattern.match(key) is None for pattern in patterns))


def is_in(place: str, key: str) -> bool:
    return key.startswith((place + "/", place + "."))


def _filled(pattern: str, words: Sequence[str]) -> Iterator[str]:
    template = pattern.replace("%", "%%").replace("*", "%s")
    for values in islice(product(words, repeat=pattern.count("*")), _MOST_TRIED):
        yield os.path.normpath(template % values)


def _edited(key: str, piece: str, is_inside: bool) -> Iterator[str]:
    """Each path in which the piece replaces the end of the key or, with `is_inside`, any run of the key's words."""
    if piece[0] == "/" and not is_inside:  # the start is the input's folder
        yield os.path.normpath((os.path.dirname(key) or ".") + piece)
        return
    cuts = [0, *(cut.start() for cut in _BETWEEN_WORDS.finditer(key)), len(key)]
    for start in cuts:
        for end in (end for end in cuts if end > start) if is_inside else [len(key)] * bool(start):
            yield os.path.normpath(key[:start] + piece + key[end:])
