"""The wire format: one JSON object a line, of bounded size, with its kind under "op".

Towards a worker: setup, echo, run, recall, cancel, verdict, go, credit, library, action, stage, software, sync, bye.
From a worker: hello, refuse, beat, output, returned, visible, member, finished, ended, leaving, piece, names, mounts,
software, synced, swept. `master/reports.py` has their fields.
On a gateway's connection each line starts with the number of the worker's connection, or 0 for the branch itself.
"""

from __future__ import annotations

import json

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Message = dict[str, Any]

VERSION = 1
UPWARD_LIMIT = 16 << 20
DOWNWARD_LIMIT = 1 << 30

LEASE_BEATS = 4
"""A worker's tasks may run this long after it sent the last beat that the master echoed."""
LOST_BEATS = 6
"""The master waits this long before it gives a silent host's tasks to others."""
ABANDON_SECONDS = 3600.0
OUTPUT_WINDOW = 1 << 20
"""Bytes of task output that a worker may have on their way before it stops reading more."""
PIECE_COST = 256
"""What each piece of output counts for beside its bytes, since many tiny ones take memory too."""

_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_parse = json.JSONDecoder().raw_decode
try:
    # `encode` sets this up anew for each object, which takes longer than writing a short one.
    _chunks = vars(json.encoder)["c_make_encoder"](
        None, _encoder.default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
    )
except (KeyError, TypeError):
    _chunks = _encoder.iterencode


def to_json(value: object) -> str:
    return "".join(_chunks(value, 0))


class ProtocolError(Exception):
    """The other side sent what it must not."""


def encode(message: Message) -> bytes:
    # Everything but ASCII is escaped, the surrogates that stand for non-UTF-8 bytes included.
    return to_json(message).encode("ascii") + b"\n"


def decode(line: bytes, key: str = "op", kind: type = str) -> Message:
    """The object on a line, which must have a `key` of this kind."""
    try:
        message, end = _parse(line.decode("ascii"))
    except (ValueError, RecursionError):
        message, end = None, 0
    if end != len(line) or type(message) is not dict or type(message.get(key)) is not kind:
        raise ProtocolError(f"not a message: {line[:80]!r}")
    return message


class LineSplitter:
    """Takes bytes as they come and gives whole lines."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._partial = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        self._partial += rest
        if len(self._partial) > self._limit or (lines and max(map(len, lines)) > self._limit):
            raise ProtocolError(f"a message is over the limit of {self._limit:,} bytes")
        return lines

    def finish(self) -> None:
        if self._partial:
            raise ProtocolError("the connection ended in the middle of a message")
