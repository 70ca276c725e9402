"""Standard output and error during a run. A slow, unread or closed stream never holds up the master.

Pieces from different sources never share a line: a line that was left open is ended before another source writes.
On a terminal, a footer of lines that can be redrawn stays below all else.
"""

from __future__ import annotations

import _thread
import os
import stat
import sys
import time
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pwflow.config.units import show_duration, show_size
from pwflow.errors import LostOutput

if TYPE_CHECKING:
    from queue import SimpleQueue
    from threading import Thread

ERASE = b"\x1b7\x1b[B\r\x1b[J\x1b8"  # erases the footer
_PAUSE = 0.02  # between two writes, in which pieces gather
_STALL, _AT_ONCE = 2.0, 4096  # a terminal has stalled if it takes so many seconds for so many bytes
_ON_A_TERMINAL = (1.0, 0.25)  # the seconds before PlanningDisplay's first line, and between its later ones
_IN_A_LOG = (10.0, 30.0)  # the same where lines cannot be redrawn

Piece = str | tuple[bytes, object, Callable[[], object] | None]
"""A whole line of pwflow's own, without its newline; or bytes, their source, and what to call once they are written."""
_NOTHING = (b"", None, None)


class Console:
    """Both streams. If they lead to one file they share a writer, so that their order is kept."""

    def __init__(self) -> None:
        self.stdout, self.stderr = StreamWriter(sys.stdout), StreamWriter(sys.stderr)
        out, err = self.stdout.fd, self.stderr.fd
        if out is not None and err is not None and os.path.sameopenfile(out, err):
            self.stdout = self.stderr

    def detach(self) -> None:
        """From now on, write on threads."""
        for writer in {self.stdout, self.stderr}:
            writer.start_thread()

    def write(self, stream: int, data: bytes, source: object, done: Callable[[], object] | None = None) -> None:
        writer = self.stdout if stream == 1 else self.stderr
        if not writer.is_stalled:
            writer.put((data, source, done))
        else:
            writer.skipped += len(data)
            if done:
                done()

    def say(self, text: str) -> None:
        self.stderr.put(text)

    def pass_over_stalls(self) -> None:
        """Call several times a second. Tasks do not wait for a terminal that is frozen, as by Ctrl-S or a dead link."""
        self.stdout.shed_if_stalled()
        self.stderr.shed_if_stalled()

    def set_footer(self, lines: list[str] | None) -> None:
        """Keeps these lines below all else on standard error, a terminal. None forgets them without a write."""
        drawn = None if lines is None else draw(lines) if lines else b""
        if drawn != self.stderr.footer:
            self.stderr.footer = drawn
            if not self.stderr.backlog():
                self.stderr.put(_NOTHING)

    def forget_footer(self) -> None:
        """This takes no lock, so a signal's handler may call it."""
        self.stderr.footer = None

    def close(self, patience: float | None = None) -> None:
        """Waits until all is written, but for no more than `patience` seconds a stream."""
        for writer in {self.stdout, self.stderr}:
            writer.close(patience)

    def check_output(self) -> None:
        """Call after `close`. Raises LostOutput if some of standard output could not be written."""
        if self.stdout.error:
            raise LostOutput(self.stdout.error)


class StreamWriter:
    """Writes pieces to one stream: at once, or after `start_thread` in batches on a thread."""

    is_stalled = False
    skipped = 0  # the bytes of tasks' output that a stalled terminal has missed
    _blocked_since: float | None = None

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self.fd = _descriptor(stream)
        self._is_terminal = self.fd is not None and os.isatty(self.fd)
        self.put: Callable[[Piece], object] = lambda piece: self._write_pieces([piece])
        self.backlog: Callable[[], int] = lambda: 0  # gives the number of pieces that wait to be written
        self.error: OSError | None = None
        self.footer: bytes | None = b""
        """None while another program has the terminal, when not even the old footer may be erased."""
        self._has_footer = False
        self._open_line: object = None  # the source whose last piece did not end with a newline
        self._writing = _thread.allocate_lock()
        self._thread: Thread | None = None
        self._is_closing = False
        self._resting = _thread.allocate_lock()  # held until the close, which thus cuts a pause short
        self._resting.acquire()
        self._callbacks: list[Callable[[], object]] = []  # what to call for the pieces that are being written

    def start_thread(self) -> None:
        from queue import SimpleQueue
        from threading import Thread

        self._queue: SimpleQueue[Piece] = SimpleQueue()
        queue = self._queue
        self._thread = Thread(target=self._serve, args=(queue,), daemon=True)
        self._thread.start()
        self.put, self.backlog = queue.put, queue.qsize

    def shed_if_stalled(self) -> None:
        since = self._blocked_since
        self.is_stalled = self._is_terminal and since is not None and time.monotonic() - since > _STALL
        if self.is_stalled and self._thread:
            from queue import Empty

            own_lines = []
            with suppress(Empty):
                while piece := self._queue.get_nowait():
                    if isinstance(piece, str):
                        own_lines.append(piece)
                    elif piece[2]:
                        self.skipped += len(piece[0])
                        self._callbacks.append(piece[2])
            for line in own_lines:
                self.put(line)
            self._call_back()

    def _call_back(self) -> None:
        with suppress(IndexError):  # two threads may be at it
            while True:
                self._callbacks.pop()()

    def _serve(self, queue: SimpleQueue[Piece]) -> None:
        from queue import Empty

        while not (self._is_closing and queue.empty()):
            pieces = [queue.get()]
            with suppress(Empty):
                for _ in range(queue.qsize()):
                    pieces.append(queue.get_nowait())
            if self.skipped and not self.is_stalled:
                pieces.insert(
                    0, f"pwflow: the terminal stalled, and missed {show_size(self.skipped)} of output; see --log"
                )
                self.skipped = 0
            # Waking for each short line would take the interpreter from the master as often.
            if self._write_pieces(pieces) < 65536 and not self._is_closing:
                self._resting.acquire(timeout=_PAUSE)

    def _write_pieces(self, pieces: list[Piece]) -> int:
        with self._writing:
            chunks = []
            for piece in pieces:
                if isinstance(piece, str):
                    piece = (piece + "\n").encode("utf-8", "backslashreplace"), None, None
                data, source, done = piece
                if data:
                    chunks.append(data if self._open_line in (None, source) else b"\n" + data)
                    self._open_line = None if data.endswith(b"\n") else source
                if done:
                    self._callbacks.append(done)
            whole, drawn = b"".join(chunks), self.footer
            erase = ERASE if self._has_footer and drawn is not None and (whole or not drawn) else b""
            self._has_footer = bool(drawn)
            self._write(erase + whole + (drawn or b""))
            self._blocked_since, self.is_stalled = None, False
            self._call_back()
        return len(whole)

    def _write(self, data: bytes) -> None:
        try:
            if self.fd is None:
                self._stream.write(data.decode("utf-8", "replace"))
                return
            left = memoryview(data)
            while left:
                self._blocked_since = time.monotonic()
                try:
                    left = left[os.write(self.fd, left[:_AT_ONCE] if self._is_terminal else left) :]
                except BlockingIOError:
                    time.sleep(_PAUSE)
        except (ValueError, AttributeError):
            pass  # the stream has been closed
        except OSError as error:  # a stream that fails is no reason to lose work
            if not (isinstance(error, ConnectionError) or self._is_terminal):  # else nobody is listening any more
                self.error = error

    def close(self, patience: float | None) -> None:
        if self._thread:
            if not self._is_closing:
                self._is_closing = True
                self._resting.release()
            self.put(_NOTHING)
            self._thread.join(patience)
        if self._open_line is not None and self.fd is not None and os.isatty(self.fd):
            self._write(b"\n")


def _descriptor(stream: Any) -> int | None:
    """The stream's file descriptor, or None for a stream that a notebook or a test has put in place of the real one."""
    try:
        stream.flush()
        os.fstat(stream.fileno())
        return int(stream.fileno()) if stream in (sys.__stdout__, sys.__stderr__) else None
    except (OSError, ValueError, AttributeError):
        return None


class PlanningDisplay:
    """Shows signs of life while a large workflow is read and planned, which happens before there are events."""

    def __init__(self, console: Console, silent: bool) -> None:
        self._console = console
        self._began = time.monotonic()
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
        """Names the present stage. The size of `counted` is shown as it grows."""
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
                line = f"pwflow: {doing}{amount} ({show_duration(round(time.monotonic() - self._began))})"
                if redraws:
                    self._console.set_footer([line[: size_of(2)[0]]] if is_in_front(2) else None)
                else:
                    self._console.say(line)
                pause = later
            self._console.set_footer([])
        finally:
            self._serving.release()


def draw(lines: list[str]) -> bytes:
    """The bytes that draw a footer below the cursor.

    The cursor is always put back and never hidden. So whatever else writes, be it a task with an open line, the shell
    after Ctrl-Z or ssh, loses nothing, and a killed master leaves the terminal as it should be.
    """
    make_room = "\x1bD" * len(lines) + f"\x1b[{len(lines)}A"
    text = "".join(f"\r\n{line}\x1b[K" for line in lines)
    return f"{make_room}\x1b7{text}\x1b[J\x1b8".encode("utf-8", "backslashreplace")


def can_redraw(fd: int) -> bool:
    return os.isatty(fd) and os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")


def has_terminal_alone() -> bool:
    """Whether standard error is a terminal, and standard output leads to no pager or `tee` that writes there."""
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
