"""Decides when a pool submits a batch job, when it gives one back, and when it is given up.

It also decides whether a task that is too long for the rest of the master's own job counts as failed.

This is a state machine with no clock and no I/O: events report what the batch system did, and actions say what to ask
of it. A job is *awaited* from its submission until one of its hosts is up, and only awaited jobs count against demand.
Every job that is submitted ends with exactly one `CancelJob`, unless the run ends first. Events about it are then
ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import count
from math import ceil, inf
from typing import Any

from pwflow.model.resources import Request
from pwflow.scheduler import provisioning_messages as p
from pwflow.scheduler.hosts import UP, ExpectedHost, HostSet, HostState
from pwflow.scheduler.messages import AddPool, HostId, Prospect
from pwflow.scheduler.placement import Placement

_NO_LIMIT = 1 << 30
_MOST_FAILURES = 5
_LONGEST_PAUSE = 300.0
_FIRST_HOLD = 10  # an empty job is first kept for a multi-node task for this many times the pool's `idle`
_MOST_MISSES = 3  # a new job may be listed late, so one miss does not end it
_LONGEST_OUTAGE = 3600.0


class _Pool:
    def __init__(self, limits: AddPool) -> None:
        self.limits = limits
        self.name = limits.prospect.name
        self.jobs: list[_Job] = []
        self.siblings = [self]  # the pools that differ only in their image share this list, and `max_jobs`
        self.lacks_room = False  # True while tasks wait for it, and it cannot have a job
        self.is_given_up = False
        self.failures = 0  # counts failures since a job last gave a worker
        self.busy_answers = 0  # counts these since the batch system last took a job
        self.busy_since = inf
        self.failed_at = self.paused_until = -inf
        self.hold = _FIRST_HOLD * max(limits.idle, 0.1)  # how long an empty job is kept for a multi-node task
        self.surplus_since = inf  # since when more jobs have been awaited than the waiting tasks could use

    @property
    def is_full(self) -> bool:
        return sum(len(pool.jobs) for pool in self.siblings) >= self.limits.max_jobs


class _Job:
    def __init__(self, number: int, pool: _Pool, submitted_at: float) -> None:
        self.number = number
        self.pool = pool
        self.submitted_at = submitted_at
        self.is_accepted = self.has_started = self.had_worker = False
        self.hosts: list[HostState] = []
        self.misses = 0
        self.idle_since = inf
        self.held_since = inf  # since when its hosts have been empty while another job is queued


class Autoscaling:
    def __init__(self, hosts: HostSet, placement: Placement, actions: list[Any]) -> None:
        self._hosts = hosts
        self._placement = placement
        self._act: Callable[[p.ScalingAction | p.LeaveToNextJob], None] = actions.append
        self._pools: list[_Pool] = []
        self._jobs: dict[int, _Job] = {}
        self._numbers = count(1)
        self._review: p.ReviewPools | None = None
        self._own_job = p.OwnJobTimed(inf, inf)

    def handle(self, event: AddPool | p.ScalingEvent) -> None:
        if isinstance(event, AddPool):
            pool = _Pool(event)
            for sibling in [other for other in self._pools if other.name == event.sibling]:
                pool.siblings = sibling.siblings
                pool.siblings.append(pool)
            self._pools.append(pool)
        elif isinstance(event, p.ReviewPools):
            self._review = event
        elif isinstance(event, p.OwnJobTimed):
            self._own_job = event
        elif job := self._jobs.get(event.job):
            self._on_job_event(job, event)

    def _on_job_event(self, job: _Job, event: p.ScalingEvent) -> None:
        match event:
            case p.JobQueued():
                job.is_accepted, job.pool.busy_answers, job.pool.busy_since = True, 0, inf
            case p.JobPolled(_, phase, failure, now) if not job.has_started:
                job.misses = job.misses + 1 if phase == "unlisted" else 0
                if phase == "cancelled" and job.submitted_at < job.pool.failed_at:
                    self._cancel(job, "it was cancelled")  # one scancel of several jobs counts as one failure
                elif phase in ("stuck", "cancelled", "ended") or job.misses >= _MOST_MISSES:
                    self._fail(job, failure, now)
            case p.JobFailed(_, cause, now, is_busy) if not job.has_started:
                self._fail(job, cause, now, is_busy)
            case p.JobStarted(_, hosts):
                job.has_started, job.hosts = True, [self._hosts.by_id[host] for host in hosts]
            case p.JobHostUp():
                job.had_worker, job.pool.failures = True, 0
            case p.JobHostGone(_, gone, cause, failure, now):
                job.hosts = [host for host in job.hosts if host.id != gone]
                if not job.hosts and job.had_worker:
                    self._cancel(job, cause)
                elif not job.hosts:
                    self._fail(job, failure, now)

    def leave_to_next_job(self, seconds: float, now: float) -> bool:
        """Stops the run, and returns True, if a task of this length fits in a new job but not in the rest of this one.

        The scheduler asks only when nothing is running and the run has made progress. Without progress the next job
        would do no better, and a script that submits itself again would never end.
        """
        if seconds and self._own_job.ends_at - now < seconds < self._own_job.limit:
            self._act(p.LeaveToNextJob())
            return True
        return False

    def tick(self, now: float, is_working: bool) -> None:
        review, self._review = self._review, None
        if review is None:
            return
        idle = set(idle_hosts(self._hosts, self._placement, is_working))
        any_queued = any(not job.has_started for job in self._jobs.values())
        for position, pool in enumerate(self._pools):
            # A full pool passes its tasks on to the next, but not to one with GPUs, which are too dear for that.
            preferred = [
                other.limits.prospect
                for other in self._pools[:position]
                if not other.is_given_up and (pool.limits.has_gpus or not other.is_full)
            ]
            may_submit = is_working and pool.name not in review.blocked_pools
            hosts = hosts_wanted(self._hosts, self._placement, pool.limits.prospect, preferred) if may_submit else 0
            pool.lacks_room = bool(hosts and (pool.is_full or pool.failures)) and not pool.is_given_up
            self._match_demand(pool, ceil(hosts / pool.limits.nodes), now)
            self._give_back(pool, idle, review.busy_hosts, any_queued, now)

    def _match_demand(self, pool: _Pool, jobs_wanted: int, now: float) -> None:
        awaited = [job for job in pool.jobs if not any(host.was_up for host in job.hosts)]
        # Jobs are submitted one at a time. After a failure, one job has to give a worker before more are submitted.
        must_wait = now < pool.paused_until or any(pool.failures or not job.is_accepted for job in awaited)
        if jobs_wanted > len(awaited) and not (must_wait or pool.is_full or pool.is_given_up):
            job = _Job(next(self._numbers), pool, now)
            self._jobs[job.number] = job
            pool.jobs.append(job)
            self._act(p.SubmitJob(job.number, pool.name))

        # A place in the queue is worth keeping through a short lull.
        queued = [job for job in awaited if job.is_accepted and not job.has_started]
        pool.surplus_since = min(pool.surplus_since, now) if queued and jobs_wanted < len(awaited) else inf
        if now - pool.surplus_since >= pool.limits.idle:
            self._cancel(queued[-1], "no longer needed")

    def _give_back(self, pool: _Pool, idle: set[HostId], busy: Collection[int], any_queued: bool, now: float) -> None:
        for job in pool.jobs:
            in_use = [host for host in job.hosts if host.attempts or host.id in busy or not host.is_connected]
            is_empty = job.hosts and not in_use
            is_idle = is_empty and all(host.id in idle for host in job.hosts)
            job.idle_since = min(job.idle_since, now) if is_idle else inf
            job.held_since = min(job.held_since, now) if is_empty and any_queued else inf
            is_in_the_way = is_idle and any(other.lacks_room for other in pool.siblings if other is not pool)
            if is_in_the_way or now - job.idle_since >= pool.limits.idle:
                self._drain(job, "it is idle")

        # A job that is held for a multi-node task may be just what keeps that task's other jobs in the queue. So held
        # jobs go back too, after twice as long each time, in case the queue is merely slow.
        held = [job for job in pool.jobs if job.held_since < inf]
        if held and now - max(job.held_since for job in held) >= pool.hold:
            pool.hold *= 2
            for job in held:
                self._drain(job, "it may be keeping the other hosts of a multi-node task in the queue")

    def _drain(self, job: _Job, cause: str) -> None:
        for host in job.hosts:
            self._act(p.GiveBackHost(host.id, cause))

    def _cancel(self, job: _Job, cause: str) -> None:
        del self._jobs[job.number]
        job.pool.jobs.remove(job)
        self._act(p.CancelJob(job.number, cause))

    def _fail(self, job: _Job, cause: str, now: float, is_busy: bool = False) -> None:
        self._cancel(job, cause)
        pool = job.pool
        if is_busy:
            pool.busy_answers += 1
            pool.busy_since = min(pool.busy_since, now)
        else:
            pool.failures += 1
            pool.failed_at = now
        tries = pool.failures + pool.busy_answers
        is_hopeless = now - pool.busy_since >= _LONGEST_OUTAGE if is_busy else pool.failures >= _MOST_FAILURES
        pools = [pool] if job.is_accepted else pool.siblings  # a refusal may be for a quota that their jobs fill
        if is_hopeless and not any(each.jobs for each in pools):
            pool.is_given_up = True
            self._act(p.PoolGivenUp(pool.name, tries, cause))
        else:
            pause = min(pool.limits.first_pause * 2 ** min(tries - 1, 20), _LONGEST_PAUSE)
            pool.paused_until = now + pause
            self._act(p.PoolPaused(pool.name, pause, cause))


def hosts_wanted(host_set: HostSet, placement: Placement, source: Prospect, preferred: Sequence[Prospect]) -> int:
    """How many more hosts of `source` would run at once the ready tasks that fit them and none of `preferred`."""
    prospect, others = host_set.stand_in(source), [*map(host_set.stand_in, preferred)]
    hosts = 0.0
    for queue in placement.ready.all():
        request = queue.request
        shares = [request.share(0), request.share(1)] if request.nodes > 1 else [request]
        fitting = [share for share in shares if not prospect.lacks(share)]
        large_enough = [other for other in others if (other.most or request.nodes) >= request.nodes]
        if any(not any(map(other.lacks, shares)) for other in large_enough):
            continue
        waiting = placement.chooser.startable(queue) if fitting else 0
        if not waiting:
            continue
        if request.nodes == 1:
            hosts += waiting / _slots(prospect, request)
            continue
        # A gang's members need a host each, and those that stand idle for it count.
        members = sum(request.nodes - 1 if rank else 1 for rank in (0, 1) if not prospect.lacks(shares[rank]))
        idle = sum(host.state == UP and not host.attempts for host in host_set.able(fitting[-1]))
        hosts += max(1, members * ceil(waiting / _slots(prospect, fitting[-1])) - idle)
    return max(ceil(hosts - 1e-9), 1) if hosts else 0


def _slots(prospect: ExpectedHost, request: Request) -> int:
    """How many such tasks one host would run. Of a size that is not known yet, one host is asked for at a time."""
    model = prospect.samples[-1] if prospect.samples else prospect
    if request.exclusive or request.cores <= 0:
        return 1
    sizes = (model.cores, request.cores), (model.mem, request.mem), (model.gpu_count, request.gpus)
    return max(1, min((has // asks for has, asks in sizes if has and asks), default=_NO_LIMIT))


def idle_hosts(host_set: HostSet, placement: Placement, is_working: bool) -> list[HostId]:
    """The empty hosts, but for those that a waiting multi-node task could use and those that are about to steal."""
    wanted = set(placement.stealing.delays.times if placement.ready.singles else ())
    for queue in placement.ready.gangs.values() if is_working else ():
        for share in queue.request.share(0), queue.request.share(1):
            able = sorted(host_set.able(share), key=lambda host: (host.state != UP, bool(host.attempts)))
            wanted.update(able[: share.nodes])
    return [host.id for host in host_set.present if host.is_connected and not host.attempts and host not in wanted]
