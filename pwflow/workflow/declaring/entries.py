"""Turns whatever a user gives as `input` or `output` into a flat tuple of entries. Mistakes raise ValueError.

An entry is a path or task name, a named task's declaration, a `Later` or an `Optional` of one entry. In a rule it may
also be a `Pattern` or a function of the wildcards. Names from a dict are kept beside the tuple, as spans of it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pwflow.graph.paths import with_home
from pwflow.remote.patterns import Pattern
from pwflow.remote.view import Values
from pwflow.workflow.declaring.declaration import Declaration, Later, Optional, Spans, with_own_values

Entries = tuple[Any, ...]
LONG_LIST = 16
"""The work on a list with more entries than this is shared by all the tasks that read it."""


def read_entries(value: Any, patterns: bool = False) -> tuple[Entries, Spans | None]:
    """With `patterns`, text may hold wildcards and functions are allowed."""
    entries: list[Any] = []
    if not isinstance(value, Mapping):
        _gather(value, entries, patterns)
        return tuple(entries), None
    spans: Spans = {}
    for name, part in value.items():
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise ValueError(f"{name!r} cannot name a path; use letters, digits and _, starting with a letter")
        start = len(entries)
        _gather(part, entries, patterns)
        is_list = isinstance(part, Iterable) and not isinstance(part, str) and not hasattr(part, "path")
        spans[name] = [start, len(entries)] if is_list or len(entries) != start + 1 else [start]
    return tuple(entries), spans or None


def _gather(value: Any, entries: list[Any], patterns: bool) -> None:
    if isinstance(value, str):
        if not value or "\0" in value:
            raise ValueError(f"{value!r} is not a path")
        if value[0] == "~":
            value = with_home(value)
        if patterns and ("{" in value or "}" in value):
            pattern = Pattern(value)
            entries.append(pattern if pattern.names else pattern.fill({}))
        else:
            entries.append(value if type(value) is str else str.__str__(value))
    elif isinstance(value, list | tuple):
        kinds = set() if patterns else set(map(type, value))  # long lists are nearly always of one of these two
        if kinds == {str} and all(value) and "\0" not in (text := "".join(value)) and "~" not in text:
            entries += value
        elif kinds == {Declaration} and {item.kind for item in value} == {"file"}:
            entries += [path for item in value for path in item.output]
        else:
            for item in value:
                _gather(item, entries, patterns)
    elif isinstance(value, Declaration):
        if value.kind == "rule" and not patterns:
            raise ValueError(f"the rule for {value} is no one file; name the paths that you want, with `expand`")
        if value.kind == "task":
            entries.append(value)
        else:
            _gather(value.output, entries, value.kind == "rule")
    elif isinstance(value, os.PathLike):
        _gather(os.fsdecode(value), entries, patterns)
    elif isinstance(value, Later):
        entries.append(Later(value.site, read_entries(value.after, patterns)[0], value.function))
    elif isinstance(value, Optional):
        entries += map(Optional, read_entries(value.input, patterns)[0])
    elif callable(value):
        if not patterns:
            raise ValueError("only a rule's input may be a function; for inputs that are known later, use `later`")
        entries.append(with_own_values(value))
    elif isinstance(value, set | frozenset):
        _gather(sorted(value, key=str), entries, patterns)  # a set's own order changes from run to run
    elif isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        _gather(list(value), entries, patterns)
    else:
        raise ValueError(f"{value!r} is not a path, a task or a list of them")


def wildcards_in(entries: Entries) -> set[str]:
    names: set[str] = set()
    for entry in entries:
        if isinstance(entry, Pattern):
            names.update(entry.names)
        elif isinstance(entry, Later | Optional):
            names |= wildcards_in(entry.after if isinstance(entry, Later) else (entry.input,))
    return names


def fill(entries: Entries, spans: Spans | None, wildcards: dict[str, str]) -> tuple[Entries, Spans | None]:
    """A rule's entries for one task. This calls the user's input functions."""
    if not entries or (len(entries) > LONG_LIST and set(map(type, entries)) == {str}):
        return entries, spans
    if spans is None and len(entries) == 1 and _is_function(entries[0]):
        return read_entries(entries[0](Values(wildcards)))
    parts = [_fill_one(entry, wildcards) for entry in entries]
    return tuple([entry for part in parts for entry in part]), respan(spans, [len(part) for part in parts])


def _fill_one(entry: Any, wildcards: dict[str, str]) -> Entries:
    if type(entry) is str:
        return (entry,)
    if type(entry) is Pattern:
        return (entry.fill(wildcards),)
    if isinstance(entry, Later):
        return (Later(entry.site, fill(entry.after, None, wildcards)[0], _given(entry.function, wildcards)),)
    if isinstance(entry, Optional):
        return tuple(map(Optional, _fill_one(entry.input, wildcards)))
    return read_entries(entry(Values(wildcards)))[0] if _is_function(entry) else (entry,)


def _is_function(entry: object) -> bool:
    return callable(entry) and not isinstance(entry, Declaration)


def _given(function: Callable[..., Any], wildcards: dict[str, str]) -> Callable[[], Any]:
    code = getattr(function, "__code__", None)
    if code and not code.co_argcount and not code.co_flags & 0x04:  # no parameter, not even *args
        return function
    return lambda: function(Values(wildcards))


def respan(spans: Spans | None, lengths: list[int]) -> Spans | None:
    """The spans after each entry has been replaced by this many."""
    if spans is None:
        return None
    starts = [0]
    for length in lengths:
        starts.append(starts[-1] + length)
    moved = {}
    for name, span in spans.items():
        start, stop = starts[span[0]], starts[span[1] if len(span) == 2 else span[0] + 1]
        moved[name] = [start] if len(span) == 1 and stop == start + 1 else [start, stop]
    return moved
