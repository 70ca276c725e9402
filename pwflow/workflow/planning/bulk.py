"""Finds the plain tasks behind a list, a stage at a time, at a fraction of the full search's cost for each.

A plain task has one output, one way to be made, and a few inputs that are sources or plain in turn. Whatever is not,
or might lead in a circle, is left for the full search, which finds the rest in `Known`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import chain, filterfalse, repeat
from typing import Any

from pwflow.graph.paths import are_keys, key_of
from pwflow.workflow.declaring.declaration import Declaration
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.declaring.properties import DEFAULTS
from pwflow.workflow.declaring.registry import Registry
from pwflow.workflow.declaring.rules import Rule
from pwflow.workflow.planning.known import Known
from pwflow.workflow.planning.task import FILE, Task

BATCH = 500
"""Paths at a time: enough to spread the cost of a call, and few enough to stay in the processor's cache."""
FEWEST = 3
"""For fewer, the full search is as quick."""
_MOST_STAGES = 32
_UNKNOWN: Any = object()
_NO_DEPS: list[Task] = []  # shared, and never changed

_Candidate = tuple[str, Declaration, "dict[str, str] | None", tuple[Any, ...]]
"""A key, what would make it, the wildcards and the inputs."""


class Bulk:
    """Only for a workflow with no directory outputs."""

    def __init__(self, registry: Registry, known: Known, open_keys: set[str]) -> None:
        self._registry = registry
        self._known = known
        self._open = open_keys

    def find(self, entries: Sequence[Any], in_chain: Collection[Rule]) -> None:
        """`in_chain` are the rules that have led here."""
        # A graph that is too deep is tried again from each short list on the way down, so those must not look far.
        self._find(entries, in_chain, _MOST_STAGES if len(entries) > LONG_LIST else 1)

    def _find(self, entries: Iterable[Any], in_chain: Collection[Rule], stages: int) -> None:
        keys = self._new_keys(entries)
        if not keys:
            return
        files = self._registry.files
        declared = [] if files.keys().isdisjoint(keys) else [key for key in keys if key in files]
        if len(declared) == len(keys):
            others = []
        else:
            others = list(filterfalse(files.__contains__, keys)) if declared else keys
        fits, sources = self._registry.rules.sort_out(others)
        self._known.add_sources(sources)
        if stages:
            if declared:
                self._add_tasks(self._declared(declared), in_chain, stages)
            for rule, (paths, wildcards) in fits.items():
                declaration = rule.declaration
                if rule.is_plain and rule not in in_chain and declaration.run is not None and not declaration.scope:
                    candidates = zip(paths, repeat(declaration), wildcards, rule.fill_all_inputs(wildcards))
                    self._add_tasks(list(candidates), [*in_chain, rule], stages)

    def _new_keys(self, entries: Iterable[Any]) -> list[str]:
        """The entries that are surely paths, are spelled as keys, and have not been met."""
        keys = list(filterfalse(self._known.producers.__contains__, dict.fromkeys(entries)))
        named, root = self._registry.named, self._registry.root
        if set(map(type, keys)) == {str} and are_keys(keys) and "]" not in "".join(keys):
            if self._open.isdisjoint(keys) and named.keys().isdisjoint(keys):
                return keys
        paths = (key for key in keys if type(key) is str and key and key[-1] != "]")
        return [path for path in paths if key_of(path, root) == path and path not in named and path not in self._open]

    def _declared(self, keys: list[str]) -> list[_Candidate]:
        return [
            (key, each, None, each.input)
            for key, each in zip(keys, map(self._registry.files.__getitem__, keys), strict=True)
            if len(each.output) == 1 and len(each.input) <= LONG_LIST and each.run is not None and not each.scope
            if each.properties is DEFAULTS or not (each.properties.needs or each.properties.after)
        ]

    def _add_tasks(self, candidates: Sequence[_Candidate], in_chain: Collection[Rule], stages: int) -> None:
        producers, named = self._known.producers, self._registry.named
        if inputs := list(chain.from_iterable([candidate[3] for candidate in candidates])):
            keys = [candidate[0] for candidate in candidates]
            self._open.update(keys)
            self._find(inputs, in_chain, stages - 1)
            self._open.difference_update(keys)
            if not named.keys().isdisjoint(inputs):
                candidates = [candidate for candidate in candidates if named.keys().isdisjoint(candidate[3])]
        for key, declaration, wildcards, input in candidates:
            deps = _NO_DEPS
            for path in input:
                if found := producers.get(path, _UNKNOWN):
                    if found is _UNKNOWN or found.role is not FILE:
                        break
                    if found not in deps:
                        deps = [*deps, found]
            else:
                output, spans = declaration.output, declaration.input_spans
                makes = output if output[0] == key else (key,)
                output = output if wildcards is None else makes
                task = Task(key, FILE, declaration, wildcards, output, makes, input, spans, input, deps)
                producers.setdefault(key, task)  # the inputs of another rule may have led to it meanwhile
