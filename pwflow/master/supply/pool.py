"""One pool's jobs: when to submit another, when to give one back, and when to stop trying."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.core import messages as m
from pwflow.core.host import Host, Prospect
from pwflow.hosts.batch.pools import margin
from pwflow.hosts.spec import PoolSpec
from pwflow.units import show_duration

if TYPE_CHECKING:
    from pwflow.master.supply.keeper import Keeper
    from pwflow.master.supply.supply import Supply

_MOST_FAILURES = 5
_LONGEST_PAUSE = 300.0
_FIRST_HOLD = 10
"""Times `idle`, for which a job is kept for a multi-node task that awaits other jobs."""


class Job:
    def __init__(self, pool: Pool, stem: str, cancel_command: str) -> None:
        self.pool = pool
        self.stem = stem
        """Starts the names of its files, and stands for it until it has an id."""
        self.cancel_command = cancel_command
        self.id: str | None = None
        self.submitted_at = monotonic()
        self.has_started = False
        self.has_worked = False
        self.hosts: list[Host] = []
        self.idle_since = inf
        self.held_since = inf
        """Since when it has been empty while another job is queued."""
        self.times_missed = 0

    @property
    def is_awaited(self) -> bool:
        """Whether the core has yet to count it."""
        return not any(host.was_up for host in self.hosts)


class Pool:
    def __init__(self, spec: PoolSpec, supply: Supply, keeper: Keeper) -> None:
        self.spec = spec
        self.name = spec.shape.name
        self._supply = supply
        self._keeper = keeper
        shape, lifetime = spec.shape, spec.time and spec.time - margin(supply.settings)
        most = spec.max_jobs * spec.nodes
        self.prospect = Prospect(self.name, shape.cores, shape.mem, shape.gpus, shape.labels, lifetime, most)
        self.jobs: list[Job] = []
        self.has_given_up = False
        self._failures = 0
        self._next_try = self.failed_at = 0.0
        self._hold = _FIRST_HOLD * max(spec.idle, 0.1)
        self._surplus_since = inf
        supply.roster.post(m.Expect(self.prospect))

    @property
    def is_full(self) -> bool:
        return len(self.jobs) >= self.spec.max_jobs

    def adjust(self, hosts_wanted: int) -> None:
        now = monotonic()
        awaited = [job for job in self.jobs if job.is_awaited]
        wanted = -(-hosts_wanted // self.spec.nodes)
        # After a failure, one job has to show that it works before more are asked for.
        is_held_back = now < self._next_try or (self._failures and awaited) or any(not job.id for job in awaited)
        if wanted > len(awaited) and not (self.is_full or is_held_back or self.has_given_up):
            self._keeper.submit(self)

        # A place in the queue is worth keeping through a lull.
        queued = [job for job in awaited if job.id and not job.has_started]
        self._surplus_since = min(self._surplus_since, now) if queued and wanted < len(awaited) else inf
        if now - self._surplus_since >= self.spec.idle:
            self.close(queued[-1], "no longer needed")

    def give_back(self, idle: set[Host], is_any_queued: bool) -> None:
        """A job that is held for a multi-node task may be just what keeps that task's other jobs in the queue.

        So those go back too, after twice as long each time, in case the queue is merely slow.
        """
        now, busy = monotonic(), self._supply.busy_hosts()
        for job in self.jobs:
            is_empty = job.hosts and all(
                host.is_connected and not host.attempts and host.id not in busy for host in job.hosts
            )
            job.idle_since = min(job.idle_since, now) if is_empty and idle.issuperset(job.hosts) else inf
            job.held_since = min(job.held_since, now) if is_empty and is_any_queued else inf
            if now - job.idle_since >= self.spec.idle:
                self._drain(job, "it is idle")
        held = [job for job in self.jobs if job.held_since < inf]
        if held and now - max(job.held_since for job in held) >= self._hold:
            self._hold *= 2
            for job in held:
                self._drain(job, "it may be keeping the other hosts of a multi-node task in the queue")

    def _drain(self, job: Job, cause: str) -> None:
        for host in job.hosts:
            self._supply.roster.drain(host.id, cause)

    def worked(self, job: Job) -> None:
        job.has_worked = True
        self._failures = 0

    def close(self, job: Job, cause: str) -> None:
        self.jobs.remove(job)
        self._keeper.cancel(job)
        if job.id:
            self._supply.roster.emit("job_ended", pool=self.name, job=job.id, cause=cause)

    def failed(self, job: Job, cause: str) -> None:
        """It was refused, or gave no worker."""
        self.close(job, cause)
        self._failures += 1
        self.failed_at = monotonic()
        supply = self._supply
        if self._failures >= _MOST_FAILURES and not self.jobs:
            self.has_given_up = True
            supply.warn(f"pool {self.name} is given up after {self._failures} failures in a row: {cause}")
            supply.roster.note_cause(f"pool {self.name}", cause)
            supply.roster.post(m.Unexpect(self.prospect))
        else:
            pause = min(supply.settings.heartbeat / 3 * 2 ** min(self._failures - 1, 20), _LONGEST_PAUSE)
            self._next_try = monotonic() + pause
            supply.warn(f"pool {self.name} tries again in {show_duration(pause)}: {cause}")
