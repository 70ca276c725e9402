"""Takes the values of environment variables out of text that is about to be stored, and puts `${NAME}` there."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

from pwflow.remote.protocol import to_json

Span = tuple[int, int, str]

_SHORTEST = 6
"""Shorter values, such as `1` and `true`, turn up in any text by chance."""
_SHORTEST_SECRET = 3
_MOST_VALUES = 16
SOUNDS_SECRET = re.compile("TOKEN|SECRET|PASS|KEY|CRED|AUTH|(^|_)(PIN|PW|PWD)$", re.IGNORECASE)
# Quoting, `repr` and decoding each change a value at these characters, and leave the parts between them alone.
_UNSTABLE = re.compile("[\0-\x1f'\"\\\\\udc80-\udcff]")
_CUT = "..."
_OF_THE_MOMENT = ("PWD", "OLDPWD", "_")
"""Paths that another shell has other values for, so that they could not be put back into a command."""


class Mask:
    def __init__(self, environment: Mapping[str, str], of_tasks: Iterable[tuple[str, str]] = ()) -> None:
        """`of_tasks` are names and values from tasks' `env`."""
        pairs = sorted(environment.items(), key=lambda item: (item[0] in _OF_THE_MOMENT, item[0]))
        pairs += [(stand_in_name(name, value), value) for name, value in of_tasks]
        self._pairs = set(pairs)
        self._names: dict[str, str] = {}
        for name, value in pairs:
            if len(value) >= (_SHORTEST_SECRET if SOUNDS_SECRET.search(name) else _SHORTEST):
                self._names.setdefault(value, name)
            for part in _UNSTABLE.split(value):
                if len(part.strip()) >= _SHORTEST:
                    self._names.setdefault(part, name)

    def __contains__(self, value: str) -> bool:
        return value in self._names and self._names[value] not in _OF_THE_MOMENT

    def apply(self, text: str) -> str:
        """`text` may be the end of a longer one, or a start with " ..." after it, cut in the middle of a value."""
        return _replace(text, [span for value in self._names for span in _find(value, text)], self._named)

    def apply_to_cut(self, text: str) -> str:
        """For a piece from the middle of a longer text."""
        return self.apply(f"{_CUT}{text} {_CUT}").removeprefix(_CUT).removesuffix(" " + _CUT)

    def found_in(self, json_text: str) -> list[str]:
        """The values that occur. One search of many texts, written as JSON, spares a search of each."""
        return [value for value, escaped in self._escaped if escaped in json_text]

    @cached_property
    def _escaped(self) -> list[tuple[str, str]]:
        return [(value, to_json(value)[1:-1]) for value in self._names]

    def hide(self, text: str, values: list[str]) -> str:
        """For a whole text, which holds none but these values."""
        return _replace(text, [span for value in values for span in _find_whole(value, text)], self._named)

    def hide_exactly(self, text: str, values: list[str]) -> str:
        """For a command, which may say `${NAME}` itself. The name goes between two NULs, with `*` for a part."""
        values = [value for value in values if self._names[value] not in _OF_THE_MOMENT]
        pieces = text.split("\0")  # every other one is a name that another mask has put there
        pieces[::2] = [
            _replace(piece, [span for value in values for span in _find_whole(value, piece)], self._fenced)
            for piece in pieces[::2]
        ]
        return "\0".join(pieces)

    def _named(self, value: str) -> str:
        return "${" + self._names[value] + "}"

    def _fenced(self, value: str) -> str:
        name = self._names[value]
        return f"\0{name}{'*' * ((name, value) not in self._pairs)}\0"


def stand_in_name(name: str, value: str) -> str:
    """A logged command must not take a task's value from a shell in which that name means something else."""
    return name if os.environ.get(name, value) == value else "TASK_" + name


def lasting_secrets(environments: Iterable[Mapping[str, str]]) -> list[tuple[str, str]]:
    """Of a workflow's `env` values, those to mask in all texts. The rest are masked in their own task's only."""
    values: dict[str, dict[str, None]] = {}
    for environment in environments:
        for name, value in environment.items():
            values.setdefault(name, {})[value] = None
    most = {name: _MOST_VALUES if SOUNDS_SECRET.search(name) else 1 for name in values}
    return [(name, value) for name in values if len(values[name]) <= most[name] for value in values[name]]


def _replace(text: str, spans: list[Span], stand_in: Callable[[str], str]) -> str:
    pieces, done = [], 0
    for start, end, value in sorted(spans, key=lambda span: (span[0], -span[1])):
        if end > done:
            pieces += [text[done:start], stand_in(value)]
            done = end
    return "".join(pieces) + text[done:]


def _find_whole(value: str, text: str) -> list[Span]:
    spans = []
    start = text.find(value)
    while start >= 0:
        spans.append((start, start + len(value), value))
        start = text.find(value, start + len(value))
    return spans


def _find(value: str, text: str) -> list[Span]:
    spans = _find_whole(value, text)
    first = len(_CUT) * text.startswith(_CUT)
    if size := _overlap(value, text[first:]):
        spans.append((first, first + size, value))
    if text.endswith(" " + _CUT):
        last = len(text) - len(_CUT) - 1
        if size := _overlap(text[:last], value):
            spans.append((last - size, last, value))
    return spans


def _overlap(left: str, right: str) -> int:
    """The length of the longest end of `left` that `right` starts with, if that is too long to be chance."""
    start = left.find(right[:_SHORTEST]) if len(right) >= _SHORTEST else -1
    while start >= 0 and not right.startswith(left[start:]):
        start = left.find(right[:_SHORTEST], start + 1)
    return len(left) - start if start >= 0 else 0
