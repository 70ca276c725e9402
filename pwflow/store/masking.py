"""Takes the values of environment variables out of text that is about to be stored, and puts `${NAME}` there."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SHORTEST = 6
"""Shorter values, such as `1` and `true`, turn up in any text by chance."""
_SHORTEST_SECRET = 3
_SOUNDS_SECRET = re.compile("TOKEN|SECRET|PASS|KEY|CRED|AUTH|(^|_)(PIN|PW|PWD)$", re.IGNORECASE)
# Quoting, `repr` and decoding each change a value at these characters, and leave the parts between them alone.
_UNSTABLE = re.compile("[\0-\x1f'\"\\\\\udc80-\udcff]")
_CUT = "..."


class Mask:
    def __init__(self, environment: Mapping[str, str]) -> None:
        self._names: dict[str, str] = {}
        for name, value in sorted(environment.items()):
            if len(value) >= (_SHORTEST_SECRET if _SOUNDS_SECRET.search(name) else _SHORTEST):
                self._names.setdefault(value, name)
            for part in _UNSTABLE.split(value):
                if len(part.strip()) >= _SHORTEST:
                    self._names.setdefault(part, name)

    def apply(self, text: str) -> str:
        """`text` may be the end of a longer one, or a start with " ..." after it, cut in the middle of a value."""
        spans = [span for value in self._names for span in _find(value, text)]
        pieces, done = [], 0
        for start, end, value in sorted(spans, key=lambda span: (span[0], -span[1])):
            if end > done:
                pieces += [text[done:start], "${" + self._names[value] + "}"]
                done = end
        return "".join(pieces) + text[done:]


def _find(value: str, text: str) -> list[tuple[int, int, str]]:
    spans = []
    start = text.find(value)
    while start >= 0:
        spans.append((start, start + len(value), value))
        start = text.find(value, start + len(value))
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
