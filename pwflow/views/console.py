"""Standard output and error during a run. A slow, unread or closed one never holds up the master.

Pieces from different sources never share a line: a line that was left open is ended before another source writes.
"""

from __future__ import annotations

import _thread
import os
import stat
import sys
import time
from collections import deque
from collections.abc import Callable, Sized
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.config.units import show_duration
from pwflow.errors import LostOutput

if TYPE_CHECKING:
    import threading


# Lines that stay below a terminal's cursor and can be redrawn.
#
# The cursor is always put back and never hidden. So whatever else writes, be it a task with an open line, the shell
# after Ctrl-Z or ssh, loses nothing, and a killed master leaves the terminal as it should be.


ERASE = b"\x1b7\x1b[B\r\x1b[J\x1b8"


def draw(lines: list[str]) -> bytes:
    make_room = "\x1bD" * len(lines) + f"\x1b[{len(lines)}A"
    text = "".join(f"\r\n{line}\x1b[K" for line in lines)
    return f"{make_room}\x1b7{text}\x1b[J\x1b8".encode("utf-8", "backslashreplace")


def can_redraw(fd: int) -> bool:
    return os.isatty(fd) and os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")


def has_terminal_alone() -> bool:
    """Standard error is a terminal, and standard output leads to no pager or `tee` that may write there too."""
    return can_redraw(2) and not stat.S_ISFIFO(os.fstat(1).st_mode)


def is_in_front(fd: int) -> bool:
    try:
        return os.tcgetpgrp(fd) == os.getpgrp()
    except OSError:
        return True  # it is not this process's own terminal, so there is no job control


def size_of(fd: int) -> tuple[int, int]:
    """The columns and lines that may be used. The last column is not, since terminals differ on when it wraps."""
    try:
        columns, lines = os.get_terminal_size(fd)
    except OSError:
        columns = lines = 0
    return max(1, (columns or 80) - 1), lines or 24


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
        erase = ERASE if self._has_footer and drawn is not None and (whole or not drawn) else b""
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
        writer, drawn = self._writers[2], None if lines is None else draw(lines) if lines else b""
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


# Signs of life while a large workflow is read and planned, which happens before there are events.


_ON_A_TERMINAL = (1.0, 0.25)
_IN_A_LOG = (10.0, 30.0)
"""The seconds before the first word, and between the later ones."""


class Planning:
    def __init__(self, console: Console, silent: bool) -> None:
        self._console = console
        self._began = monotonic()
        self._stage: tuple[str, Sized | None, str] = ("starting", None, "")
        # `threading` would take a quick run longer to import than all this takes.
        self._going, self._serving = _thread.allocate_lock(), _thread.allocate_lock()
        self._is_on = not silent
        if self._is_on:
            self._going.acquire()
            self._serving.acquire()
            try:
                _thread.start_new_thread(self._serve, ())
            except RuntimeError:  # a low limit on processes or memory, under which planning can still succeed
                self._is_on = False

    def stage(self, doing: str, counted: Sized | None = None, noun: str = "") -> None:
        """`counted` may grow meanwhile."""
        self._stage = doing, counted, noun

    def say(self, text: str) -> None:
        self._console.say("pwflow: " + text)

    def stop(self) -> None:
        if self._is_on:
            self._is_on = False
            self._going.release()
            self._serving.acquire()

    def _serve(self) -> None:
        try:
            redraws = has_terminal_alone()
            pause, later = _ON_A_TERMINAL if redraws else _IN_A_LOG
            while not self._going.acquire(timeout=pause):
                doing, counted, noun = self._stage
                amount = f": {len(counted):,} {noun}" if counted else ""
                line = f"pwflow: {doing}{amount} ({show_duration(round(monotonic() - self._began))})"
                if redraws:
                    self._console.set_footer([line[: size_of(2)[0]]] if is_in_front(2) else None)
                else:
                    self._console.say(line)
                pause = later
            self._console.set_footer([])
        finally:
            self._serving.release()
