"""Makes a task from a declaration, once the search has found what each of its inputs is."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator
from typing import Any

from pwflow.graph.paths import key_of
from pwflow.workflow.declaring.declaration import Declaration, Spans
from pwflow.workflow.declaring.entries import LONG_LIST, Entries, fill
from pwflow.workflow.declaring.user_code import explain
from pwflow.workflow.planning.known import Known
from pwflow.workflow.planning.missing import Missing
from pwflow.workflow.planning.task import FILE, GROUP, NAMED, Parts, Task, without_files

Steps = Generator[Any, Any, Any]
"""A part of the search. It yields the parts whose results it needs, and is sent those."""
FindItems = Callable[[Entries, Declaration, list[Task]], Steps]


class SharedList:
    """A long list of paths. Its readers all wait for one group, or there would be an edge for every pair."""

    def __init__(self, paths: Entries, keys: tuple[str, ...], group: Task) -> None:
        self.paths = paths
        self.keys = keys
        self.group = group


class Assembly:
    def __init__(self, root: str, known: Known, find_items: FindItems) -> None:
        self._root = root
        self._known = known
        self._find_items = find_items
        self._shared: dict[tuple[str, Entries], SharedList] = {}

    def task(self, name: str, declaration: Declaration, wildcards: Any, output: tuple[str, ...]) -> Steps:
        """Results in the task, or in the first input that is Missing. A named task has no `output`."""
        input, spans, needs, after = _entries(name, declaration, wildcards)
        deps: list[Task] = []
        found: list[Any] = []
        for entries in (input, needs, after):
            if len(entries) > LONG_LIST and declaration.run is not None:
                items = yield from self._long_list(name, entries, declaration, deps)
            else:
                items = (yield from self._find_items(entries, declaration, deps)) if entries else []
            if type(items) is Missing:
                return items
            found.append(items)
        given, needed, _ = found
        if len(deps) > 1:
            deps = list(dict.fromkeys(deps))

        if declaration.run is None or not output:
            parts = Parts(_items(given), spans, _items(needed))
            if len(output) == 1 and os.path.isfile(name) and self._known.add_source(name, follow=True):
                parts = Parts(list(output), None, parts.input + parts.needs)  # a header that stands for its includes
            return without_files(name, GROUP if declaration.run is None else NAMED, declaration, deps, parts, wildcards)
        makes = self._keys(output)
        if not (_are_paths(given) and _are_paths(needed)):
            parts = Parts(_items(given), spans, _items(needed))
            return Task(makes[0], FILE, declaration, wildcards, output, makes, (), None, (), deps, parts)
        input = given.paths if type(given) is SharedList else input
        reads = self._keys(given) + self._keys(needed)
        return Task(makes[0], FILE, declaration, wildcards, output, makes, input, spans, reads, deps)

    def _long_list(self, name: str, entries: Entries, owner: Declaration, deps: list[Task]) -> Steps:
        """Results in a SharedList if the entries are all paths, else as `find_items` does."""
        shared = self._shared.get((owner.scope, entries))
        if shared is None:
            makers: list[Task] = []
            items = yield from self._find_items(entries, owner, makers)
            if type(items) is Missing or not _are_paths(items):
                deps += makers
                return items
            group = without_files(f"the inputs of {name}", GROUP, owner, list(dict.fromkeys(makers)))
            shared = self._shared[owner.scope, entries] = SharedList(entries, self._keys(entries), group)
        deps.append(shared.group)
        return shared

    def _keys(self, paths: Any) -> tuple[str, ...]:
        return paths.keys if type(paths) is SharedList else tuple([key_of(path, self._root) for path in paths])


def _items(found: list[Any] | SharedList) -> list[Any]:
    return list(found.paths) if isinstance(found, SharedList) else found


def _are_paths(found: list[Any] | SharedList) -> bool:
    return isinstance(found, SharedList) or all(type(item) is str for item in found)


def _entries(name: str, declaration: Declaration, wildcards: Any) -> tuple[Entries, Spans | None, Entries, Entries]:
    """The input with its spans, `needs` and `after`, with the wildcards filled in."""
    properties = declaration.properties
    if wildcards is None:
        return declaration.input, declaration.input_spans, properties.needs, properties.after
    try:
        input, spans = fill(declaration.input, declaration.input_spans, wildcards)
        return input, spans, fill(properties.needs, None, wildcards)[0], fill(properties.after, None, wildcards)[0]
    except Exception as error:
        raise explain(error, f"while finding the inputs of {name}", declaration.site.place) from None
