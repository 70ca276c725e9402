"""The search's one fast path: plans a batch of a long list of paths, a stage of the pipeline at a time.

It handles only a plain batch: sources, and tasks with one output, one way to be made, and a few inputs that are plain
in turn. For any other batch it undoes its work, since what the search finds can depend on what is already known. A test
checks that both give the same plan.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, filterfalse, repeat
from typing import Any

from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, LONG_LIST, Declaration
from pwflow.frontends.workflowfile.declaring.registry import Registry, Rule
from pwflow.frontends.workflowfile.planning.sources import KnownPaths
from pwflow.frontends.workflowfile.planning.spellings import Spellings
from pwflow.frontends.workflowfile.planning.task import FILE, NO_DEPS, Task
from pwflow.model.paths import are_keys, key_of

BATCH = 500
"""Paths at a time: enough to spread the cost of a call, and few enough to stay in the processor's cache."""
_MOST_STAGES = 32

_Candidate = tuple[str, Declaration, "dict[str, str] | None", tuple[Any, ...]]
"""An output's key, the declaration that would make it, the wildcards and the inputs."""


class _NotPlain(Exception):
    """The batch has to go through the general search."""


class BulkPlanner:
    """Plans plain batches, in a workflow with no directory outputs. `searched_for` has the search's open paths."""

    def __init__(self, registry: Registry, known: KnownPaths, spellings: Spellings, searched_for: set[str]) -> None:
        self._registry = registry
        self._known = known
        self._spellings = spellings
        self._searched_for = searched_for

    def tasks_of(self, batch: Sequence[Any], in_chain: Collection[Rule]) -> list[Task] | None:
        """The tasks that make the paths, or None if the batch is not plain. `in_chain` are the rules that led here."""
        producers = self._known.producers
        size = len(producers)
        try:
            self._find(batch, in_chain, ())
            tasks = list(filter(None, map(producers.__getitem__, batch)))
            if {task.role for task in tasks} <= {FILE}:
                return tasks
        except _NotPlain:
            pass
        self._known.shrink_to(size)
        return None

    def _find(self, entries: Sequence[Any], in_chain: Collection[Rule], waiting: tuple[set[str], ...]) -> None:
        """Add the entries' sources and tasks. `waiting` has the keys of the stages that led here, to be skipped."""
        if len(waiting) > _MOST_STAGES or not self._are_plain_paths(entries):
            raise _NotPlain
        keys = list(filterfalse(self._known.producers.__contains__, dict.fromkeys(entries)))
        for stage in waiting:
            keys = keys if stage.isdisjoint(keys) else list(filterfalse(stage.__contains__, keys))
        directories = self._known.directories
        if not self._spellings.are_plain(keys) or (directories and not directories.keys().isdisjoint(entries)):
            raise _NotPlain
        files = self._registry.files
        declarations = list(map(files.get, keys))
        others = [key for key, declaration in zip(keys, declarations, strict=True) if declaration is None]
        fits = self._registry.rules.match_all(others)
        if fits is None or not self._searched_for.isdisjoint(keys) or not self._known.add_sources(fits[1]):
            raise _NotPlain
        if len(others) < len(keys):
            self._add_tasks(_declared(keys, declarations), in_chain, waiting)
        for rule, (paths, wildcards) in fits[0].items():
            if not rule.is_plain or rule in in_chain or rule.declaration.run is None or rule.declaration.scope:
                raise _NotPlain
            candidates = zip(paths, repeat(rule.declaration), wildcards, rule.fill_all_inputs(wildcards))
            self._add_tasks(list(candidates), [*in_chain, rule], waiting)

    def _are_plain_paths(self, entries: Sequence[Any]) -> bool:
        """True if every entry is a path that is spelled as its key, and none can be a task's name."""
        named, root = self._registry.named, self._registry.root
        if set(map(type, entries)) != {str} or "]" in "".join(entries) or not named.keys().isdisjoint(entries):
            return False
        return are_keys(entries) or all(path and key_of(path, root) == path for path in entries)

    def _add_tasks(
        self, candidates: list[_Candidate], in_chain: Collection[Rule], waiting: tuple[set[str], ...]
    ) -> None:
        producers = self._known.producers
        if inputs := list(chain.from_iterable([candidate[3] for candidate in candidates])):
            self._find(inputs, in_chain, (*waiting, {candidate[0] for candidate in candidates}))
        for key, declaration, wildcards, input in candidates:
            deps = NO_DEPS
            for path in input:
                if path not in producers:  # a cycle, or an input that comes later in the same stage
                    raise _NotPlain
                if (found := producers[path]) and found not in deps:
                    if found.role is not FILE:
                        raise _NotPlain
                    deps = [*deps, found]
            output, spans = declaration.output, declaration.input_spans
            makes = output if output[0] == key else (key,)
            output = output if wildcards is None else makes
            task = Task(key, FILE, declaration, wildcards, output, makes, input, spans, input, deps)
            producers.setdefault(key, task)  # another rule's inputs may have added it meanwhile


def _declared(keys: list[str], declarations: Iterable[Declaration | None]) -> list[_Candidate]:
    """The candidates among these keys that a `file` declares."""
    candidates: list[_Candidate] = []
    for key, each in zip(keys, declarations, strict=True):
        if each is not None:
            if len(each.output) > 1 or len(each.input) > LONG_LIST or each.run is None or each.scope:
                raise _NotPlain
            if each.properties is not DEFAULTS and (each.properties.needs or each.properties.after):
                raise _NotPlain
            candidates.append((key, each, None, each.input))
    return candidates
