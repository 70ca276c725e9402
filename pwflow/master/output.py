"""Hands tasks' output to the console, and gives each worker credit for what has really been written."""

from __future__ import annotations

import binascii
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from pwflow.master.fleet import Fleet
from pwflow.master.reports import Message
from pwflow.remote.loop import Loop
from pwflow.remote.protocol import OUTPUT_WINDOW, PIECE_COST, ProtocolError

_FAR_OVER_THE_WINDOW = 256 * OUTPUT_WINDOW


class Sink(Protocol):
    def write(self, stream: int, data: bytes, source: object, done: Callable[[], object] | None = None) -> None:
        """Must not block. `done` may be called from any thread."""


class Output:
    def __init__(self, loop: Loop, fleet: Fleet, sink: Sink) -> None:
        self._loop = loop
        self._fleet = fleet
        self._sink = sink
        self._unwritten: Counter[int] = Counter()

    def show(self, index: int, message: Message) -> None:
        try:
            data = binascii.a2b_base64(message["data"])
        except ValueError:
            raise ProtocolError("output that cannot be decoded") from None
        cost = len(data) + PIECE_COST
        self._unwritten[index] += cost
        if self._unwritten[index] > _FAR_OVER_THE_WINDOW:
            self._unwritten[index] -= cost
            raise ProtocolError("far more output than it had credit for")
        connection = self._fleet.number_of(index)

        def give_credit() -> None:
            self._unwritten[index] -= cost
            if self._fleet.number_of(index) == connection:
                self._fleet.send(index, {"op": "credit", "bytes": cost})

        self._sink.write(message["stream"], data, message["id"], lambda: self._loop.post(give_credit))
