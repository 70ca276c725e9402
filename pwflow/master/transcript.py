"""Puts what tasks print into the run log, within bounds: an attempt's start, its end, and glimpses between."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

_HEAD = 32 << 10
_TAIL = 16 << 10
_EVENT_COST = 64
_RUN_LIMIT = 128 << 20
_PLAIN = bytes(range(32, 127)) + b"\n\t"
_FIRST_GLIMPSE = 2.0
_GLIMPSE_SHARE = 0.05
"""Glimpses grow rarer with an attempt's age, so a week of printing leaves about 250."""


class _Printed:
    def __init__(self) -> None:
        self.room = _HEAD
        self.tail = b""
        self.skipped = 0
        self.began = self.glimpsed = monotonic()


class Transcript:
    def __init__(self, emit: Callable[..., object]) -> None:
        self._emit = emit
        self._printed: dict[int, _Printed] = {}
        self._room = _RUN_LIMIT

    def add(self, attempt_id: int, data: bytes) -> None:
        if self._room <= 0:
            return
        printed = self._printed.get(attempt_id) or self._printed.setdefault(attempt_id, _Printed())
        if printed.room > 0:
            # The head ends with a whole line, so that no secret is cut in two.
            size = len(data) if len(data) <= printed.room else data.rfind(b"\n", 0, printed.room) + 1
            printed.room = printed.room - size - _EVENT_COST if size == len(data) else 0
            self._write(attempt_id, data[:size], 0)
            data = data[size:]
        printed.skipped += max(0, len(printed.tail) + len(data) - _TAIL)
        printed.tail = (printed.tail + data[-_TAIL:])[-_TAIL:]

    def flush(self) -> None:
        now = monotonic()
        for attempt_id, printed in self._printed.items():
            if printed.tail and now - printed.glimpsed > max(_FIRST_GLIMPSE, (now - printed.began) * _GLIMPSE_SHARE):
                self._write(attempt_id, printed.tail, printed.skipped)
                printed.tail, printed.skipped, printed.glimpsed = b"", 0, now

    def close(self, attempt_id: int) -> None:
        if printed := self._printed.pop(attempt_id, None):
            self._write(attempt_id, printed.tail, printed.skipped)

    def _write(self, attempt_id: int, data: bytes, skipped: int) -> None:
        if not data or self._room <= 0:
            return
        text = data.decode("utf-8", "replace")
        self._emit("output", id=attempt_id, text=text, **({"skipped": skipped} if skipped else {}))
        # As JSON, a control character or a stray byte takes six.
        self._room -= _EVENT_COST + len(data) + 5 * len(data.translate(None, _PLAIN))
        if self._room <= 0:
            self._emit("output_full")
