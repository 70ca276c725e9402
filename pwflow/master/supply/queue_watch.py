"""Finds out, off the loop, what has become of the pools' jobs. The longer they have waited, the less often it asks."""

from __future__ import annotations

import os
from contextlib import suppress
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from pwflow.hosts.batch import slurm
from pwflow.hosts.batch.commands import Refused, last_words, run
from pwflow.hosts.batch.pools import margin
from pwflow.hosts.batch.submissions import fill
from pwflow.hosts.spec import HostSpec
from pwflow.master.supply.pool import Job

if TYPE_CHECKING:
    from pwflow.master.supply.keeper import Keeper
    from pwflow.master.supply.supply import Supply

_SHORTEST_PAUSE = 0.2
_MISSES = 3
"""A status command also fails when the scheduler is merely busy."""


class _News(NamedTuple):
    job: Job
    state: slurm.JobState
    hosts: list[HostSpec] | None = None


class QueueWatch:
    def __init__(self, supply: Supply, keeper: Keeper) -> None:
        self._supply = supply
        self._keeper = keeper
        self._looked_at = 0.0
        self._is_looking = False
        self._has_warned = False

    def look_if_due(self) -> None:
        now = monotonic()
        # The worker of a batch job speaks for itself once it has joined.
        jobs = [job for job in self._keeper.jobs.values() if job.id and (_is_slurm(job) or not job.has_started)]
        pauses = [max(_SHORTEST_PAUSE, (now - job.submitted_at) / 5) for job in jobs if not job.has_started]
        if (
            jobs
            and not self._is_looking
            and now - self._looked_at >= min([2 * self._supply.settings.heartbeat, *pauses])
        ):
            self._is_looking = True
            self._supply.loop.in_thread(lambda: _ask(jobs), self._heard)

    def _heard(self, news: list[_News] | None, error: Exception | None) -> None:
        self._is_looking, self._looked_at = False, monotonic()
        if error and not self._has_warned:
            self._supply.warn(f"cannot learn the state of the jobs, and will keep asking: {error}")
        self._has_warned = error is not None
        for job, state, hosts in news or ():
            if job.stem in self._keeper.jobs and not self._supply.fleet.is_closing:
                if job.has_started:
                    self._follow(job, state)
                else:
                    self._await(job, state, hosts)

    def _await(self, job: Job, state: slurm.JobState, hosts: list[HostSpec] | None) -> None:
        job.times_missed = job.times_missed + 1 if state.state == "UNLISTED" else 0
        if hosts:
            self._keeper.start(job, hosts, state.ends_at)
        elif state.can_never_start:
            job.pool.failed(job, f"Slurm will never start job {job.id}, for the reason {state.reason}")
        elif state.state == "CANCELLED" and job.submitted_at < job.pool.failed_at:
            job.pool.close(job, "it was cancelled")  # along with another, and one scancel is one failure
        elif state.is_over and (state.state != "UNLISTED" or job.times_missed >= _MISSES):
            why = "; ".join(filter(None, [state.state * _is_slurm(job), state.reason * (state.reason != "None")]))
            job.pool.failed(job, f"job {job.id} ended before its worker started ({why}){log_of(job)}")

    def _follow(self, job: Job, state: slurm.JobState) -> None:
        roster = self._supply.roster
        for host in job.hosts if _is_slurm(job) else ():
            if state.is_over or state.is_waiting:
                roster.drain(host.id, f"its job is {state.state}", evict=True)
            elif state.state == "RUNNING":
                roster.set_end(host.id, state.ends_at - margin(self._supply.settings))


def _is_slurm(job: Job) -> bool:
    return job.pool.spec.kind == "slurm"


def _ask(jobs: list[Job]) -> list[_News]:
    news = [_News(job, _batch_state(job)) for job in jobs if not _is_slurm(job)]
    by_id = {job.id or "": job for job in jobs if _is_slurm(job)}
    for number, state in slurm.job_states(by_id).items() if by_id else ():
        is_new = state.state == "RUNNING" and not by_id[number].has_started
        news.append(_News(by_id[number], state, slurm.granted_hosts(number) if is_new else None))
    return news


def _batch_state(job: Job) -> slurm.JobState:
    with suppress(OSError), open(job.stem + ".ended", errors="replace") as file:
        if status := file.read(10).strip():
            return slurm.JobState("ENDED", f"exit status {status}")
    command = job.pool.spec.status
    try:
        if command and not run(fill(command, id=job.id))[0].strip():
            return slurm.JobState("UNLISTED", "the status command does not list it")
    except Refused as refusal:
        return slurm.JobState("UNLISTED", str(refusal))
    return slurm.JobState("PENDING")


def log_of(job: Job) -> str:
    """The end of what the job has printed, to follow a sentence."""
    with suppress(OSError), open(job.stem + ".log", "rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - 4000))
        if said := last_words(file.read(4000).decode(errors="replace")):
            return f"; it said: {said}"
    return ""
