"""Standard output and error during a run. A slow, unread or closed one never holds up the master.

Pieces from different sources never share a line: a line that was left open is ended before another source writes.
"""

from __future__ import annotations

import _thread
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pwflow.errors import LostOutput
from pwflow.views import footer

if TYPE_CHECKING:
    import threading

_GATHERING = 0.02
_MOST_WAITING = 10_000

Piece = tuple[bytes, object, Callable[[], object] | None]


class _Writer:
    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.fd = _descriptor(stream)
        self._is_terminal = self.fd is not None and os.isatty(self.fd)
        self.error: OSError | None = None
        self.waiting: deque[Piece] = deque()
        self._open_line: object = None
        self._thread: threading.Thread | None = None
        self._closing = False
        self._draining = _thread.allocate_lock()
        self.footer: bytes | None = b""
        """None while another program has the terminal, when not even the old one may be erased."""
        self._has_footer = False

    def start(self) -> None:
        import threading

        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def put(self, piece: Piece) -> None:
        self.waiting.append(piece)
        if self._thread is None:
            self._drain()
        elif not self._wake.is_set():
            self._wake.set()

    def _serve(self) -> None:
        while self.waiting or not self._closing:
            self._wake.wait()
            # Waking for each short line would take the interpreter from the master as often.
            if self._drain() < 65536 and not self._closing:
                time.sleep(_GATHERING)
            self._wake.clear()
            if self.waiting or self._closing:
                self._wake.set()

    def _drain(self) -> int:
        with self._draining:
            return self._write_waiting()

    def _write_waiting(self) -> int:
        pieces = [self.waiting.popleft() for _ in range(len(self.waiting))]
        chunks = []
        for data, source, _ in pieces:
            if data:
                chunks.append(data if self._open_line in (None, source) else b"\n" + data)
                self._open_line = None if data.endswith(b"\n") else source
        whole, drawn = b"".join(chunks), self.footer
        erase = footer.ERASE if self._has_footer and drawn is not None and (whole or not drawn) else b""
        self._has_footer = bool(drawn)
        self._write(erase + whole + (drawn or b""))
        for _, _, done in pieces:
            if done:
                done()
        return len(whole)

    def _write(self, data: bytes) -> None:
        try:
            if self.fd is None:
                self._stream.write(data.decode("utf-8", "replace"))
                return
            left = memoryview(data)
            while left:
                try:
                    left = left[os.write(self.fd, left) :]
                except BlockingIOError:
                    time.sleep(_GATHERING)
        except (ValueError, AttributeError):
            pass  # the stream has been closed
        except OSError as error:  # which is no reason to lose work
            if not (isinstance(error, ConnectionError) or self._is_terminal):  # else nobody is listening any more
                self.error = error

    def close(self, patience: float | None) -> None:
        if self._thread:
            self._closing = True
            self._wake.set()
            self._thread.join(patience)
        if self._open_line is not None and self.fd is not None and os.isatty(self.fd):
            self._write(b"\n")


class Console:
    def __init__(self) -> None:
        out, err = _Writer(sys.stdout), _Writer(sys.stderr)
        if out.fd is not None and err.fd is not None and os.path.sameopenfile(out.fd, err.fd):
            out = err
        self._writers = {1: out, 2: err}

    def detach(self) -> None:
        """From now on, write on threads."""
        for writer in set(self._writers.values()):
            writer.start()

    def write(self, stream: int, data: bytes, source: object, done: Callable[[], object] | None = None) -> None:
        self._writers[stream].put((data, source, done))

    def say(self, text: str, may_drop: bool = False) -> None:
        if not (may_drop and len(self._writers[2].waiting) > _MOST_WAITING):
            self.write(2, (text + "\n").encode("utf-8", "backslashreplace"), self)

    def set_footer(self, lines: list[str] | None) -> None:
        """Keep these lines below all else on standard error, a terminal. None forgets them without a write."""
        writer, drawn = self._writers[2], None if lines is None else footer.draw(lines) if lines else b""
        if drawn != writer.footer:
            writer.footer = drawn
            if not writer.waiting:
                writer.put((b"", self, None))

    def forget_footer(self) -> None:
        """It takes no lock, so a signal's handler may call it."""
        self._writers[2].footer = None

    def close(self, patience: float | None = None) -> None:
        for writer in set(self._writers.values()):
            writer.close(patience)

    def check_output(self) -> None:
        """After `close`: raise if some of standard output could not be written."""
        if error := self._writers[1].error:
            raise LostOutput(error)


def _descriptor(stream: Any) -> int | None:
    """None for a stream that a notebook or a test has put in place of the real one."""
    try:
        stream.flush()
        os.fstat(stream.fileno())
        return int(stream.fileno()) if stream in (sys.__stdout__, sys.__stderr__) else None
    except (OSError, ValueError, AttributeError):
        return None
