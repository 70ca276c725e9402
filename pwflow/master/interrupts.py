"""Ctrl-C, TERM and HUP. The first gives tasks their grace period; a further Ctrl-C does not wait."""

from __future__ import annotations

import signal
from collections.abc import Callable
from functools import partial

from pwflow.core.messages import Stop
from pwflow.remote.loop import Loop

_LAST_WAIT = 5.0


class Interrupts:
    def __init__(
        self,
        loop: Loop,
        grace: float,
        post: Callable[[Stop], object],
        drop_hosts: Callable[[str], object],
        emit: Callable[..., object],
    ) -> None:
        self._loop = loop
        self._grace = grace
        self._post = post
        self._drop_hosts = drop_hosts
        self._emit = emit
        self.signal: int | None = None
        try:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    loop.on_signal(number, partial(self._caught, number))
        except ValueError:
            pass  # off the main thread, signals are the program's to handle

    def _caught(self, number: int) -> None:
        is_first = self.signal is None
        if not is_first and number != signal.SIGINT:
            return  # a closing terminal, `timeout` and Slurm each send theirs twice
        self.signal = self.signal or number
        self._emit("interrupted", signal=number, grace=self._grace if is_first else 0)
        self._post(Stop("kill" if is_first else "now"))
        # A host that does not answer must not keep the user waiting. Its tasks end when it finds the connection closed.
        self._loop.call_later(self._grace * is_first + _LAST_WAIT, lambda: self._drop_hosts("it did not stop in time"))
