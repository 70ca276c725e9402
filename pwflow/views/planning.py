"""Signs of life while a large workflow is read and planned, which happens before there are events."""

from __future__ import annotations

import _thread
from collections.abc import Sized
from time import monotonic

from pwflow.units import show_duration
from pwflow.views.console import Console
from pwflow.views.footer import has_terminal_alone, is_in_front, size_of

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
