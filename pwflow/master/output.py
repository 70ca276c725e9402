"""What tasks print. All of it goes to the console, at the console's pace, and a bounded part to the run log."""

from __future__ import annotations

import binascii
import os
from collections import Counter, deque
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Protocol

from pwflow.cluster.connections import Connections
from pwflow.remote.files.aside import make_folders
from pwflow.remote.wire.protocol import OUTPUT_WINDOW, PIECE_COST, ProtocolError

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import TaskOutput
    from pwflow.state.events import Emit, OutputEvent

_FAR_OVER_THE_WINDOW = 256 * OUTPUT_WINDOW
_LEAST_CREDIT = OUTPUT_WINDOW // 4

_HEAD = 32 << 10
_TAIL = 16 << 10
_EVENT_COST = 64
_RUN_LIMIT = 128 << 20
_PLAIN = bytes(range(32, 127)) + b"\n\t"
_FIRST_SAMPLE = 2.0
_SAMPLE_SHARE = 0.05
"""The pause between samples is this share of an attempt's age, so a week of printing leaves about 250 of them."""


class Sink(Protocol):
    """Where tasks' output is shown."""

    def write(self, stream: int, data: bytes, source: object, done: Callable[[], object] | None = None) -> None:
        """Must not block. `done` may be called from any thread."""


class OutputRelay:
    """Hands output to the sink, and lets each worker send as much again as has really been written."""

    def __init__(self, connections: Connections, sink: Sink) -> None:
        self._connections = connections
        self._sink = sink
        self._unwritten: Counter[int] = Counter()
        """The bytes that the sink still holds, by host."""
        self._owed: dict[int, tuple[int | None, int]] = {}
        """For each host, the connection that has earned credit, and how much."""
        self._written: deque[tuple[int, int | None, int]] = deque()
        self._is_posted = False

    def show(self, host: int, message: TaskOutput, is_muted: bool) -> bytes:
        """Return what was shown. Raises ProtocolError."""
        try:
            data = binascii.a2b_base64(message["data"])
        except ValueError:
            raise ProtocolError("output that cannot be decoded") from None
        cost = len(data) + PIECE_COST
        if self._unwritten[host] + cost > _FAR_OVER_THE_WINDOW:
            raise ProtocolError("far more output than it had credit for")
        self._unwritten[host] += cost
        done = partial(self._note_written, host, self._connections.number_of(host), cost)
        if is_muted:
            done()
            return b""
        self._sink.write(message["stream"], data, (message["id"], message["stream"]), done)
        return data

    def _note_written(self, host: int, connection: int | None, cost: int) -> None:
        # This runs on the sink's thread. It posts rarely, since each post gives up the interpreter for a long time.
        self._written.append((host, connection, cost))
        if not self._is_posted:
            self._is_posted = True
            self._connections.loop.post(self._give_credit)

    def _give_credit(self) -> None:
        self._is_posted = False
        while self._written:
            host, connection, cost = self._written.popleft()
            self._unwritten[host] -= cost
            if connection != self._connections.number_of(host):
                continue
            earner, owed = self._owed.get(host, (None, 0))
            owed = cost + (owed if earner == connection else 0)
            # An answer to each piece would wake the worker as often, and pile up here if it reads nothing.
            if owed >= _LEAST_CREDIT:
                self._connections.send(host, {"op": "credit", "bytes": owed})
                owed = 0
            self._owed[host] = connection, owed


def write_to_log(path: str, piece: TaskOutput) -> None:
    """Under staged storage, keep the master's copy of a task's `log` as its host has it. Raises OSError."""
    make_folders(os.path.dirname(path))
    with open(path, "ab") as log:
        if 0 <= piece["offset"] < log.tell():
            log.truncate(piece["offset"])
        log.write(binascii.a2b_base64(piece["data"]))


class _Printed:
    """The state of one attempt's transcript."""

    def __init__(self, attempt: int, secrets: Mapping[str, str] | None, now: float) -> None:
        self.attempt = attempt
        self.secrets = secrets
        self.head_room = _HEAD
        self.tail = b""
        self.skipped = 0
        """The bytes between what was last logged and `tail`."""
        self.began = self.sampled = now


class Transcript:
    """Logs the start and the end of each attempt's output, and samples from between them."""

    def __init__(self, emit: Emit, clock: Callable[[], float]) -> None:
        self._emit = emit
        self._clock = clock
        self._room = _RUN_LIMIT
        self.open: dict[int, _Printed] = {}
        """The attempts that have printed anything, until they are closed."""

    def add(self, attempt: int, data: bytes, secrets: Mapping[str, str] | None = None) -> None:
        if self._room <= 0:
            return
        printed = self.open.get(attempt) or self.open.setdefault(attempt, _Printed(attempt, secrets, self._clock()))
        if printed.head_room > 0:
            # The head ends with a whole line, so that no secret is cut in two.
            size = len(data) if len(data) <= printed.head_room else data.rfind(b"\n", 0, printed.head_room) + 1
            printed.head_room = printed.head_room - size - _EVENT_COST if size == len(data) else 0
            self._write(printed, data[:size])
            data = data[size:]
        printed.skipped += max(0, len(printed.tail) + len(data) - _TAIL)
        printed.tail = (printed.tail + data[-_TAIL:])[-_TAIL:]

    def flush(self) -> None:
        """Log the samples that are due."""
        now = self._clock()
        for printed in self.open.values():
            if printed.tail and now - printed.sampled > max(_FIRST_SAMPLE, (now - printed.began) * _SAMPLE_SHARE):
                self._write(printed, printed.tail)
                printed.tail, printed.skipped, printed.sampled = b"", 0, now

    def close(self, attempt: int) -> None:
        if printed := self.open.pop(attempt, None):
            self._write(printed, printed.tail)

    def _write(self, printed: _Printed, data: bytes) -> None:
        if not data or self._room <= 0:
            return
        event: OutputEvent = {"event": "output", "id": printed.attempt, "text": data.decode("utf-8", "replace")}
        if printed.skipped:
            event["skipped"] = printed.skipped
        if printed.secrets:
            event["secrets"] = printed.secrets
        self._emit(event)
        # As JSON, a control character or a stray byte takes six.
        self._room -= _EVENT_COST + len(data) + 5 * len(data.translate(None, _PLAIN))
        if self._room <= 0:
            self._emit({"event": "output_full"})
