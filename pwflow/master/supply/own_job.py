"""The batch job that the master itself runs in. The run stops ahead of its end, while tasks can save their work."""

from __future__ import annotations

import os
from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.hosts.batch.commands import Refused
from pwflow.hosts.batch.pools import margin
from pwflow.hosts.batch.slurm import JobState, job_states
from pwflow.remote.loop import Timer
from pwflow.units import show_duration

if TYPE_CHECKING:
    from pwflow.master.supply.supply import Supply

_FIRST_PATIENCE = 10
_AHEAD_OF_THE_HOSTS = 0.1


class OwnJob:
    """Only Slurm is asked for the time of the end. Other schedulers announce it with a signal."""

    def __init__(self, supply: Supply, job: str) -> None:
        self._supply = supply
        self.job = job
        self._state = JobState("RUNNING")
        self._alarm: Timer | None = None
        self._next_look: Timer | None = None
        supply.interrupts.watch_job(job)
        if os.environ.get("SLURM_JOB_ID"):
            try:
                state = job_states([job], _FIRST_PATIENCE)[job]
            except Refused:
                state = None
            if not (state and state.is_over):  # else the variable is left over, as in an old tmux
                self._seen(state, None)
                supply.roster.on_gone.append(lambda *_: self._look())

    def end(self, how: str) -> None:
        self._supply.interrupts.job_ends(f"job {self.job} {how}")

    def needs_a_new_job(self, seconds: float) -> bool:
        """Whether a task of this length would fit in a job like this one, but not in the rest of it."""
        return self._state.ends_at - monotonic() < seconds + margin(self._supply.settings) < self._state.limit

    def _look(self) -> None:
        if self._next_look:  # else a question is on its way
            self._next_look.cancel()
            self._next_look = None
            self._supply.loop.in_thread(lambda: job_states([self.job])[self.job], self._seen)

    def _seen(self, state: JobState | None, _: Exception | None) -> None:
        supply = self._supply
        if supply.fleet.is_closing:
            return
        if state and state.is_over:
            self.end(f"is over ({state.state})")
            return
        pause = 2 * supply.settings.heartbeat
        if state:
            self._state = state
            ahead = margin(supply.settings)
            for index in range(supply.roster.listed):
                supply.roster.set_end(index, state.ends_at - ahead)
            if self._alarm:
                self._alarm.cancel()
            if state.ends_at < inf:
                left = state.ends_at - ahead - monotonic() - _AHEAD_OF_THE_HOSTS
                self._alarm = supply.loop.call_later(left, lambda: self._run_out(state.ends_at))
                pause = min(pause, max(left / 2, 1))  # the limit may be raised at the last minute
        self._next_look = supply.loop.call_later(pause, self._look)

    def _run_out(self, ends_at: float) -> None:
        self.end(f"reaches its time limit in {show_duration(max(0, ends_at - monotonic()))}")
