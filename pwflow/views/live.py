"""The display of a run on its own terminal. It works on a thread: the master only hands it the events."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections import deque
from contextlib import suppress

from pwflow.store.runlog import Event
from pwflow.views.console import Console
from pwflow.views.footer import ERASE, is_in_front, size_of

_DELAY = 0.5
"""A run that is over by then never imports rich."""
_SHORTEST_PAUSE = 0.25
_LONGEST_PAUSE = 1.0
_REST = 100
_MOST_LINES = 24
_STANDARD_ERROR = 2


class Live:
    def __init__(self, console: Console, run: str, events: deque[Event]) -> None:
        self._console = console
        self._run = run
        self._events = events
        self._over = threading.Event()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        self._sees_ctrl_z = signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL
        if self._sees_ctrl_z:
            signal.signal(signal.SIGTSTP, self._suspend)

    def _suspend(self, *_: object) -> None:
        """The shell's prompt would land among the lines."""
        self._console.forget_footer()
        if is_in_front(_STANDARD_ERROR):
            with suppress(OSError):
                os.write(_STANDARD_ERROR, ERASE)
        signal.signal(signal.SIGTSTP, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTSTP)
        signal.signal(signal.SIGTSTP, self._suspend)

    def close(self) -> None:
        """Leaves the bars, as they ended, among the printed lines."""
        self._over.set()
        self._thread.join()
        if self._sees_ctrl_z:
            signal.signal(signal.SIGTSTP, signal.SIG_DFL)

    def _serve(self) -> None:
        if self._over.wait(_DELAY):
            return
        from pwflow.views.estimate import Estimate
        from pwflow.views.panel import Painter, panel, rule_lines
        from pwflow.views.tally import Tally

        tally, painter = Tally(self._run), Painter(is_terminal=True)
        estimate = Estimate(tally)
        pause = 0.0
        try:
            while True:
                is_over = self._over.wait(pause)
                began = time.thread_time()
                for _ in range(len(self._events)):
                    tally.take(self._events.popleft())
                width, height = size_of(_STANDARD_ERROR)
                height = min(_MOST_LINES, height * 2 // 3)
                if is_over:
                    break
                now = time.time()
                lines = panel(tally, now, estimate.seconds_left(now), width, height)
                self._console.set_footer(painter.paint(lines, width) if is_in_front(_STANDARD_ERROR) else None)
                pause = min(_LONGEST_PAUSE, max(_SHORTEST_PAUSE, _REST * (time.thread_time() - began)))
        finally:
            self._console.set_footer([])
        if tally.end and (lines := rule_lines(tally, width, height)):
            self._console.say("\n".join(["", *painter.paint(lines, width)]))
