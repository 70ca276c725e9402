"""Ctrl-C, TERM and HUP. The first signal gives tasks their grace period, and a further Ctrl-C kills them at once."""

from __future__ import annotations

import signal
from contextlib import suppress
from functools import partial

from pwflow.master.context import MasterContext
from pwflow.scheduler.messages import Stop

_LAST_WAIT = 5.0


class Interrupts:
    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self.signal: int | None = None
        """The first one that was caught."""
        self._job: str | None = None
        self._catch(signal.SIGINT)
        self._catch(signal.SIGTERM)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
            self._catch(signal.SIGHUP)

    def _catch(self, number: int) -> None:
        with suppress(ValueError):  # off the main thread, signals are left to the calling program
            self._context.loop.on_signal(number, partial(self._caught, number))

    def watch_job(self, job: str) -> None:
        """The master runs in this batch job, so TERM likely means its end. USR1 and USR2 may warn of that."""
        self._job = job
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) == signal.SIG_DFL:
                self._catch(number)

    def job_ends(self, why: str) -> None:
        self._caught(signal.SIGTERM, why)

    def _caught(self, number: int, why: str | None = None) -> None:
        context, is_first = self._context, self.signal is None
        if not is_first and number != signal.SIGINT:
            return  # a closing terminal, `timeout` and Slurm each send theirs twice
        if number in (signal.SIGTERM, signal.SIGHUP) and context.folder.is_detached and _is_machine_stopping():
            signal.raise_signal(signal.SIGKILL)  # nobody has asked for the tasks to stop, so they are left to an heir
        self.signal = self.signal or number
        if self._job and number not in (signal.SIGINT, signal.SIGHUP):
            why = why or f"job {self._job} is told to stop"
            context.emit({"event": "note", "text": f"{why}; submit it again to go on from here"})
        grace = context.settings.grace if is_first else 0
        context.emit({"event": "interrupted", "signal": number, "grace": grace})
        context.post(Stop("kill" if is_first else "now"))
        # A host that does not answer must not keep the user waiting. Its tasks end when it finds the connection closed.
        context.loop.call_later(grace + _LAST_WAIT, lambda: context.connections.drop_all("it did not stop in time"))


def _is_machine_stopping() -> bool:
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):
        return (
            subprocess.run(["systemctl", "is-system-running"], capture_output=True, timeout=2).stdout == b"stopping\n"
        )
    return False
