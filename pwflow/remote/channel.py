"""Lines over a pair of descriptors. Nothing here blocks, and what is sent in one turn goes out in one write."""

from __future__ import annotations

import os

from pwflow.remote.protocol import LineSplitter, ProtocolError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.loop import Loop


class Channel:
    """`on_end` is called once: with None at the end of the input, else with what was wrong."""

    def __init__(
        self,
        loop: Loop,
        read_fd: int,
        write_fd: int,
        limit: int,
        on_line: Callable[[bytes], object],
        on_end: Callable[[str | None], object],
    ) -> None:
        self._loop = loop
        self._read_fd = read_fd
        self._write_fd = write_fd
        self._splitter = LineSplitter(limit)
        self._on_line = on_line
        self._on_end = on_end
        self._unsent = bytearray()
        self._blocked = False
        self.closed = False
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.on_readable(read_fd, self._read)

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
        if self.closed or not self._unsent:
            return
        try:
            del self._unsent[: os.write(self._write_fd, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # the reading side reports the end, after the other's last words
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
        self.receive(data)

    def receive(self, data: bytes) -> None:
        """Take bytes as if they had been read; none at all mean the end."""
        problem = None
        try:
            if data:
                for line in self._splitter.feed(data):
                    if self.closed:
                        break
                    self._on_line(line)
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
