"""Tasks' output on its way to the master: in whole lines, and no faster than the master can show it."""

from __future__ import annotations

import os
import select
from binascii import b2a_base64
from functools import partial

from pwflow.remote.protocol import OUTPUT_WINDOW, PIECE_COST

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.loop import Loop
    from pwflow.remote.protocol import Message

_LINE_LIMIT = 1 << 20
_TAIL = 4096


class Relay:
    """All of a worker's pipes. When the window is full none is read, and a task that prints has to wait."""

    def __init__(self, loop: Loop, send: Callable[[Message], object]) -> None:
        self._loop = loop
        self._send = send
        self._spare: list[Pipes] = []
        self._readers: dict[int, Callable[[], object]] = {}
        self._reading = True
        self.on_the_way = 0

    def take(self) -> Pipes:
        return self._spare.pop() if self._spare else Pipes(self)

    def give_back(self, pipes: Pipes) -> None:
        self._spare.append(pipes)

    def watch(self, fd: int, reader: Callable[[], object]) -> None:
        self._readers[fd] = reader
        if self._reading:
            self._loop.on_readable(fd, reader)

    def forward(self, attempt: int, stream: int, data: bytearray) -> None:
        text = b2a_base64(data, newline=False).decode("ascii")
        self._send({"op": "output", "id": attempt, "stream": stream, "data": text})
        self.credit(-len(data) - PIECE_COST)

    def credit(self, size: int) -> None:
        self.on_the_way -= size
        if self._reading != (self.on_the_way < OUTPUT_WINDOW):
            self._reading = not self._reading
            for fd, reader in self._readers.items():
                self._loop.on_readable(fd, reader if self._reading else None)


class Pipes:
    """A standard output and a standard error. They serve one attempt after another, which spares a dozen calls each."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._pipes = {1: os.pipe(), 2: os.pipe()}
        self._partial = {1: bytearray(), 2: bytearray()}
        self._overlong: set[int] = set()
        self._tail = b""
        self._unread = select.poll()
        self.attempt = 0
        self.file_actions = [(os.POSIX_SPAWN_DUP2, pipe[1], stream) for stream, pipe in self._pipes.items()]
        for stream, (read_fd, _) in self._pipes.items():
            os.set_blocking(read_fd, False)
            self._unread.register(read_fd, select.POLLIN)
            relay.watch(read_fd, partial(self._read, stream, 65536))

    def _read(self, stream: int, size: int) -> None:
        try:
            data = os.read(self._pipes[stream][0], size)
        except BlockingIOError:
            return
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        # A carriage return ends a line too, or a progress bar would show only once it is full.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end:
            self._overlong.discard(stream)
        elif stream in self._overlong or len(self._partial[stream]) + len(data) > _LINE_LIMIT:
            # This line cannot be kept whole. Gathering more of it would only cost fresh pages for every copy.
            self._overlong.add(stream)
            end = len(data)
        if end:
            self._partial[stream] += data[:end]
            self._forward(stream)
        self._partial[stream] += data[end:]

    def _forward(self, stream: int) -> None:
        self._relay.forward(self.attempt, stream, self._partial[stream])
        self._partial[stream].clear()

    def finish(self) -> str:
        """Forward what is left, and return the end of all that the attempt printed."""
        for stream in (1, 2) if self._unread.poll(0) else ():
            self._read(stream, 65536)
        if not self._tail:
            return ""
        for stream, (_, write_fd) in self._pipes.items():
            self._read(stream, 1 << 20)  # the task may have enlarged the pipe
            os.set_blocking(write_fd, True)  # or made it non-blocking, as Node.js does
            if self._partial[stream]:
                self._forward(stream)
        self._overlong.clear()
        tail, self._tail = self._tail, b""
        return tail.decode("utf-8", "replace")
