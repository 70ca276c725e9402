"""The search's one fast path: plans a batch of a long list of paths, a stage of the pipeline at a time.

It handles only a plain batch: sources, and tasks with one output, one way to be made, and a few inputs that are plain
in turn. For any other batch it undoes its work, since what the search finds can depend on what is already known. A test
checks that both give the same plan.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterable, Sequence
from itertools import filterfalse, repeat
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
        given = dict.fromkeys(entries).keys()  # a view's `isdisjoint` goes through the smaller side
        if not (given.isdisjoint(self._registry.named.keys()) and given.isdisjoint(self._known.directories.keys())):
            raise _NotPlain
        keys = list(filterfalse(self._known.producers.__contains__, given))
        for stage in waiting:
            keys = keys if stage.isdisjoint(keys) else list(filterfalse(stage.__contains__, keys))
        is_searched_for = not (given.isdisjoint(self._searched_for) or self._searched_for.isdisjoint(keys))
        if is_searched_for or not self._spellings.are_plain(keys):
            raise _NotPlain
        files = self._registry.files
        others = list(filterfalse(files.__contains__, keys)) if files else keys
        fits = self._registry.rules.match_all(others)
        has_logs = self._registry.logs or self._registry.rule_logs
        if fits is None or (has_logs and any(map(self._registry.outputs_with_log, fits[1]))):
            raise _NotPlain
        if not self._known.add_sources(fits[1]):
            raise _NotPlain
        if len(others) < len(keys):
            self._add_tasks(_declared(filter(files.__contains__, keys) if others else keys, files), in_chain, waiting)
        for rule, (paths, matches) in fits[0].items():
            if not rule.is_plain or rule in in_chain or rule.declaration.run is None or rule.declaration.scope:
                raise _NotPlain
            each, spans = rule.declaration, rule.declaration.input_spans
            wildcards: Any = rule.keys[0] if rule.names else {}
            tasks = [
                Task(makes[0], FILE, each, wildcards, makes, makes, input, spans, input, NO_DEPS)
                for makes, input in zip(zip(paths), rule.fill_all_inputs(matches), strict=True)
            ]
            self._add_tasks(tasks, [*in_chain, rule], waiting)

    def _are_plain_paths(self, entries: Sequence[Any]) -> bool:
        """True if every entry is a path that is spelled as its key, and none can be a task with arguments."""
        root = self._registry.root
        if set(map(type, entries)) != {str} or "]" in "".join(entries):
            return False
        return are_keys(entries) or all(path and key_of(path, root) == path for path in entries)

    def _add_tasks(self, tasks: list[Task], in_chain: Collection[Rule], waiting: tuple[set[str], ...]) -> None:
        """Find the inputs of these new tasks, and add the tasks with their dependencies."""
        producers, keys = self._known.producers, [task.name for task in tasks]
        if inputs := [path for task in tasks for path in task.input]:
            self._find(inputs, in_chain, (*waiting, set(keys)))
        if any(map(producers.get, inputs, repeat(True))):  # else all are sources
            for task in tasks:
                for path in task.input:
                    if path not in producers:  # a cycle, or an input that comes later in the same stage
                        raise _NotPlain
                    if (found := producers[path]) and found not in task.deps:
                        if found.role is not FILE:
                            raise _NotPlain
                        task.deps = [*task.deps, found]
                producers.setdefault(task.name, task)  # another rule's inputs may have added it meanwhile
        else:
            deque(map(producers.setdefault, keys, tasks), 0)


def _declared(keys: Iterable[str], files: dict[str, Declaration]) -> list[Task]:
    """The tasks for keys that a `file` declares, as yet without dependencies."""
    tasks = []
    for key in keys:
        each = files[key]
        output, input = each.output, each.input
        if len(output) > 1 or len(input) > LONG_LIST or each.run is None or each.scope:
            raise _NotPlain
        if each.properties is not DEFAULTS and (each.properties.needs or each.properties.after):
            raise _NotPlain
        makes = output if output[0] == key else (key,)
        tasks.append(Task(key, FILE, each, None, output, makes, input, each.input_spans, input, NO_DEPS))
    return tasks
