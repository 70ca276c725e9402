"""Ctrl-C, TERM and HUP. The first gives tasks their grace period; a further Ctrl-C does not wait."""

from __future__ import annotations

import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pwflow.remote.wire.loop import Loop
from pwflow.scheduler.messages import Stop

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
        self._job: str | None = None
        try:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    loop.on_signal(number, partial(self._caught, number))
        except ValueError:
            pass  # off the main thread, signals are the program's to handle

    def watch_job(self, job: str) -> None:
        """The master runs in this batch job, so TERM is likely its end. Schedulers can be told to warn with others."""
        self._job = job
        with suppress(ValueError):
            for number in (signal.SIGUSR1, signal.SIGUSR2):
                if signal.getsignal(number) == signal.SIG_DFL:
                    self._loop.on_signal(number, partial(self._caught, number))

    def job_ends(self, why: str) -> None:
        self._caught(signal.SIGTERM, why)

    def _caught(self, number: int, why: str | None = None) -> None:
        is_first = self.signal is None
        if not is_first and number != signal.SIGINT:
            return  # a closing terminal, `timeout` and Slurm each send theirs twice
        self.signal = self.signal or number
        if self._job and number not in (signal.SIGINT, signal.SIGHUP):
            why = why or f"job {self._job} is told to stop"
            self._emit("note", text=f"{why}; submit it again to go on from here")
        self._emit("interrupted", signal=number, grace=self._grace if is_first else 0)
        self._post(Stop("kill" if is_first else "now"))
        # A host that does not answer must not keep the user waiting. Its tasks end when it finds the connection closed.
        self._loop.call_later(self._grace * is_first + _LAST_WAIT, lambda: self._drop_hosts("it did not stop in time"))
