"""Hands tasks' output to the console, and gives each worker credit for what has really been written."""

from __future__ import annotations

import binascii
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Protocol

from pwflow.master.fleet import Fleet
from pwflow.master.reports import Message
from pwflow.remote.loop import Loop
from pwflow.remote.protocol import OUTPUT_WINDOW, PIECE_COST, ProtocolError

_FAR_OVER_THE_WINDOW = 256 * OUTPUT_WINDOW
_LEAST_CREDIT = OUTPUT_WINDOW // 4


class Sink(Protocol):
    def write(self, stream: int, data: bytes, source: object, done: Callable[[], object] | None = None) -> None:
        """Must not block. `done` may be called from any thread."""


class Output:
    def __init__(self, loop: Loop, fleet: Fleet, sink: Sink) -> None:
        self._loop = loop
        self._fleet = fleet
        self._sink = sink
        self._unwritten: Counter[int] = Counter()
        self._owed: dict[int, tuple[int | None, int]] = {}
        """For each host, the connection that has earned credit, and how much."""
        self._written: deque[tuple[int, int | None, int]] = deque()
        self._is_called = False

    def show(self, index: int, message: Message, is_muted: bool = False) -> bytes:
        """Returns what was shown."""
        try:
            data = binascii.a2b_base64(message["data"])
        except ValueError:
            raise ProtocolError("output that cannot be decoded") from None
        cost = len(data) + PIECE_COST
        if self._unwritten[index] + cost > _FAR_OVER_THE_WINDOW:
            raise ProtocolError("far more output than it had credit for")
        self._unwritten[index] += cost
        done = partial(self._note_written, index, self._fleet.number_of(index), cost)
        if is_muted:
            done()
            return b""
        self._sink.write(message["stream"], data, (message["id"], message["stream"]), done)
        return data

    def _note_written(self, index: int, connection: int | None, cost: int) -> None:
        # On the console's thread. Each call to the loop gives up the interpreter, and waits long to get it back.
        self._written.append((index, connection, cost))
        if not self._is_called:
            self._is_called = True
            self._loop.post(self._settle)

    def _settle(self) -> None:
        self._is_called = False
        while self._written:
            self._give_credit(*self._written.popleft())

    def _give_credit(self, index: int, connection: int | None, cost: int) -> None:
        self._unwritten[index] -= cost
        if connection != self._fleet.number_of(index):
            return
        earner, owed = self._owed.get(index, (None, 0))
        owed = cost + (owed if earner == connection else 0)
        # An answer to each piece would wake the worker as often, and pile up here if it reads nothing.
        if owed >= _LEAST_CREDIT:
            self._fleet.send(index, {"op": "credit", "bytes": owed})
            owed = 0
        self._owed[index] = connection, owed
