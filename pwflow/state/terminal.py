"""How a run parts from its terminal: when it is asked to with `--detach`, or when the terminal goes away."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from types import FrameType

from pwflow.state.lock import interrupting_signal

_CLOSING_TIME = 0.5  # a terminal program may send HUP a moment before it closes the terminal


class Terminal:
    """The terminal that this process was started on, if any."""

    is_detached = False
    run: str | None = None  # after `fork`, the name that the run has to take

    def __init__(self) -> None:
        self._fds = [fd for fd in (0, 1, 2) if os.isatty(fd)]
        self._was_in_control = _controls_a_terminal()
        self._to_parent: int | None = None

    def fork(self, run: str) -> int | None:
        """The child goes on with the run, and gets None. The parent gets its exit status, or 0 once it has left."""
        from_child, to_parent = os.pipe()
        if not (child := os.fork()):
            os.close(from_child)
            self.run, self._to_parent = run, to_parent
            signal.signal(signal.SIGINT, signal.default_int_handler)
            return None
        os.close(to_parent)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the terminal sends it to both
        signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if os.read(from_child, 1):
            print(run)
            return 0
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        return status if status >= 0 else 128 - status

    @property
    def is_leaving(self) -> bool:
        return self._to_parent is not None

    def leave(self, output: str = os.devnull) -> None:
        """After `fork`, let go of the terminal, and of whatever pipes the caller waits on. Otherwise do nothing."""
        if self.is_leaving and not self.is_detached:
            self.is_detached = True
            os.setsid()
            source, sink = os.open(os.devnull, os.O_RDONLY), os.open(output, os.O_WRONLY | os.O_CREAT, 0o600)
            for number, fd in enumerate((source, sink, sink)):
                os.dup2(fd, number)
            os.close(source)
            os.close(sink)

    def release_parent(self) -> None:
        """Call after `leave`, once the run's log has begun."""
        if self._to_parent is not None:
            with suppress(OSError):
                os.write(self._to_parent, b".")
        self.leave_parent_to_child()

    def leave_parent_to_child(self) -> None:
        """A process that was forked from this one calls `release_parent` in its place."""
        if self._to_parent is not None:
            os.close(self._to_parent)
            self._to_parent = None

    def look(self) -> bool:
        """Returns `is_detached`, which the loss of the terminal sets."""
        if not (self.is_detached or self.is_leaving):
            is_cut_off = self._was_in_control and not _controls_a_terminal()
            self.is_detached = is_cut_off or not all(map(os.isatty, self._fds))
        return self.is_detached

    def outlast(self) -> None:
        """Have HUP do what it does now, unless it means that the terminal has gone."""
        previous = signal.getsignal(signal.SIGHUP)

        def hung_up(number: int, frame: FrameType | None) -> None:
            deadline = time.monotonic() + _CLOSING_TIME
            while not self.look() and time.monotonic() < deadline:
                time.sleep(0.02)
            if self.is_detached:
                return
            if callable(previous):
                previous(number, frame)
            else:
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)

        if (self._fds or self._was_in_control) and self.run is None and previous != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, hung_up)


def cancelling_signal() -> int:
    """What `--cancel` sends a make. One with a terminal would think that its recipes had got INT too."""
    return signal.SIGTERM if _controls_a_terminal() else interrupting_signal()


def _controls_a_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
