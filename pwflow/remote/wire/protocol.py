"""The wire format, and the channel that carries it: one JSON object a line, of bounded size, with its type under "op".

`messages.py` declares the messages. Nothing here blocks.
"""

from __future__ import annotations

import json
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Any

    from pwflow.remote.wire.loop import Loop


VERSION = 1
UPWARD_LIMIT = 16 << 20
DOWNWARD_LIMIT = 1 << 30

LEASE_BEATS = 4  # a worker's tasks may run this long after it sent the last beat that the master echoed
LOST_BEATS = 6  # the master waits this long before it gives a silent host's tasks to others
ABANDON_SECONDS = 3600.0  # how long paused tasks wait for a silent master before they are killed
OUTPUT_WINDOW = 1 << 20  # bytes of task output that a worker may have on their way before it stops reading more
PIECE_COST = 256  # what each piece of output counts for beside its bytes, since many tiny ones take memory too

_encoder = json.JSONEncoder(separators=(",", ":"), check_circular=False)
_parse = json.JSONDecoder().raw_decode
try:
    # JSONEncoder sets this up anew for each object, which takes longer than writing a short one.
    _chunks = vars(json.encoder)["c_make_encoder"](
        None, _encoder.default, json.encoder.encode_basestring_ascii, None, ":", ",", False, False, True
    )
except (KeyError, TypeError):
    _chunks = _encoder.iterencode


def to_json(value: object) -> str:
    return "".join(_chunks(value, 0))


class ProtocolError(Exception):
    """The other side has sent something that the protocol does not allow."""


def encode(message: Mapping[str, object]) -> bytes:
    # Everything but ASCII is escaped, the surrogates that stand for non-UTF-8 bytes included.
    return "".join(_chunks(message, 0)).encode("ascii") + b"\n"


def decode(line: bytes, key: str = "op", kind: type = str) -> Any:
    """The object on a line, which must have a `key` of this kind. The caller knows which types to expect."""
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


class Channel:
    """Lines over a pair of descriptors. What is sent in one turn of the loop goes out in one write.

    `on_end` is called once: with None at the end of the input, else with what was wrong.
    """

    closed = True
    _filter: Callable[[bytes], bytes] | None = None  # takes from the input what is not yet part of the protocol

    def __init__(
        self,
        loop: Loop,
        read_fd: int,
        write_fd: int,
        limit: int,
        on_line: Callable[[bytes], object],
        on_end: Callable[[str | None], object],
    ) -> None:
        """With descriptors of -1, the channel stays closed until a subclass opens it."""
        self._loop = loop
        self._limit = limit
        self.on_line = on_line
        self._on_end = on_end
        self._unsent = bytearray()
        if read_fd >= 0:
            self._open(read_fd, write_fd)

    def _open(self, read_fd: int, write_fd: int) -> None:
        self._read_fd, self._write_fd = read_fd, write_fd
        self._splitter = LineSplitter(self._limit)
        self.closed = self._blocked = False
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        self._loop.on_readable(read_fd, self._read)

    @property
    def backlog(self) -> int:
        return len(self._unsent)

    def send(self, data: bytes) -> None:
        if self.closed:
            return
        if not self._unsent:
            self._loop.before_waiting.append(self.flush)
        self._unsent += data

    def flush(self) -> None:
        if not self._unsent:
            return
        try:
            del self._unsent[: os.write(self._write_fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the reading side reports the end, after the last lines of the other process
        if self._blocked != bool(self._unsent):
            self._blocked = not self._blocked
            self._loop.on_writable(self._write_fd, self.flush if self._blocked else None)

    def pause(self, paused: bool) -> None:
        """Stop reading, which makes the other side wait, or go on."""
        if not self.closed:
            self._loop.on_readable(self._read_fd, None if paused else self._read)

    def _read(self) -> None:
        try:
            data = os.read(self._read_fd, 65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data and self._filter and not (data := self._filter(data)):
            return
        problem = None
        try:
            if data:
                for line in self._splitter.feed(data):
                    if self.closed:
                        break
                    self.on_line(line)
                return
            self._splitter.finish()
        except ProtocolError as error:
            problem = str(error)
        if not self.closed:
            self.close()
            self._on_end(problem)

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._unsent.clear()
            self._loop.on_readable(self._read_fd, None)
            self._loop.on_writable(self._write_fd, None)
            for fd in {self._read_fd, self._write_fd}:
                os.close(fd)


def take_standard_streams() -> tuple[int, int]:
    """Move the connection to private descriptors, where a stray `print` or a child cannot reach it."""
    read_fd, write_fd = os.dup(0), os.dup(1)
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    os.dup2(2, 1)
    return read_fd, write_fd


def exit_with(problem: str | None, status: int) -> None:
    """End this process at once. The master shows the problem as the cause."""
    try:
        os.write(2, (problem or "").encode())
    finally:
        os._exit(status)
