"""Carries out what the pools want: has the clerk submit and cancel, and makes hosts of the jobs that start."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from itertools import count
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.autoscale.joining import TICKET
from pwflow.cluster.backends import slurm
from pwflow.cluster.backends import submitter as submissions
from pwflow.cluster.backends.pools import margin
from pwflow.cluster.backends.slurm import Refused, last_words, run
from pwflow.cluster.backends.submitter import Submitter, fill
from pwflow.cluster.spec import HostSpec, PoolSpec, child_command
from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.remote.wire import protocol
from pwflow.remote.wire.protocol import Channel
from pwflow.scheduler import messages as m
from pwflow.scheduler.state import Host, Prospect
from pwflow.state.folder import FOLDER

if TYPE_CHECKING:
    from pwflow.cluster.autoscale.provisioning import Provisioning


# One pool's jobs: when to submit another, when to give one back, and when to stop trying.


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
    def __init__(self, spec: PoolSpec, provisioning: Provisioning, autoscaler: Autoscaler) -> None:
        self.spec = spec
        self.name = spec.shape.name
        self._provisioning = provisioning
        self._autoscaler = autoscaler
        shape, lifetime = spec.shape, spec.time and spec.time - margin(provisioning.settings)
        most = spec.max_jobs * spec.nodes
        self.prospect = Prospect(self.name, shape.cores, shape.mem, shape.gpus, shape.labels, lifetime, most)
        self.jobs: list[Job] = []
        self.has_given_up = False
        self._failures = 0
        self._next_try = self.failed_at = 0.0
        self._hold = _FIRST_HOLD * max(spec.idle, 0.1)
        self._surplus_since = inf
        provisioning.host_registry.post(m.Expect(self.prospect))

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
            self._autoscaler.submit(self)

        # A place in the queue is worth keeping through a lull.
        queued = [job for job in awaited if job.id and not job.has_started]
        self._surplus_since = min(self._surplus_since, now) if queued and wanted < len(awaited) else inf
        if now - self._surplus_since >= self.spec.idle:
            self.close(queued[-1], "no longer needed")

    def give_back(self, idle: set[Host], is_any_queued: bool) -> None:
        """A job that is held for a multi-node task may be just what keeps that task's other jobs in the queue.

        So those go back too, after twice as long each time, in case the queue is merely slow.
        """
        now, busy = monotonic(), self._provisioning.busy_hosts()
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
            self._provisioning.host_registry.drain(host.id, cause)

    def worked(self, job: Job) -> None:
        job.has_worked = True
        self._failures = 0

    def close(self, job: Job, cause: str) -> None:
        self.jobs.remove(job)
        self._autoscaler.cancel(job)
        if job.id:
            self._provisioning.host_registry.emit(
                {"event": "job_ended", "pool": self.name, "job": job.id, "cause": cause}
            )

    def failed(self, job: Job, cause: str) -> None:
        """It was refused, or gave no worker."""
        self.close(job, cause)
        self._failures += 1
        self.failed_at = monotonic()
        provisioning = self._provisioning
        if self._failures >= _MOST_FAILURES and not self.jobs:
            self.has_given_up = True
            provisioning.warn(f"pool {self.name} is given up after {self._failures} failures in a row: {cause}")
            provisioning.host_registry.note_cause(f"pool {self.name}", cause)
            provisioning.host_registry.post(m.Unexpect(self.prospect))
        else:
            pause = min(provisioning.settings.heartbeat / 3 * 2 ** min(self._failures - 1, 20), _LONGEST_PAUSE)
            self._next_try = monotonic() + pause
            provisioning.warn(f"pool {self.name} tries again in {show_duration(pause)}: {cause}")


# Finds out, off the loop, what has become of the pools' jobs. The longer they have waited, the less often it asks.


_SHORTEST_PAUSE = 0.2
_MISSES = 3
"""A status command also fails when the scheduler is merely busy."""


class _News(NamedTuple):
    job: Job
    state: slurm.JobState
    hosts: list[HostSpec] | None = None


class QueueWatch:
    def __init__(self, provisioning: Provisioning, autoscaler: Autoscaler) -> None:
        self._provisioning = provisioning
        self._autoscaler = autoscaler
        self._looked_at = 0.0
        self._is_looking = False
        self._has_warned = False

    def look_if_due(self) -> None:
        now = monotonic()
        # The worker of a batch job speaks for itself once it has joined.
        jobs = [job for job in self._autoscaler.jobs.values() if job.id and (_is_slurm(job) or not job.has_started)]
        pauses = [max(_SHORTEST_PAUSE, (now - job.submitted_at) / 5) for job in jobs if not job.has_started]
        if (
            jobs
            and not self._is_looking
            and now - self._looked_at >= min([2 * self._provisioning.settings.heartbeat, *pauses])
        ):
            self._is_looking = True
            self._provisioning.loop.in_thread(lambda: _ask(jobs), self._heard)

    def _heard(self, news: list[_News] | None, error: Exception | None) -> None:
        self._is_looking, self._looked_at = False, monotonic()
        if error and not self._has_warned:
            self._provisioning.warn(f"cannot learn the state of the jobs, and will keep asking: {error}")
        self._has_warned = error is not None
        for job, state, hosts in news or ():
            if job.stem in self._autoscaler.jobs and not self._provisioning.connections.is_closing:
                if job.has_started:
                    self._follow(job, state)
                else:
                    self._await(job, state, hosts)

    def _await(self, job: Job, state: slurm.JobState, hosts: list[HostSpec] | None) -> None:
        job.times_missed = job.times_missed + 1 if state.state == "UNLISTED" else 0
        if hosts:
            self._autoscaler.start(job, hosts, state.ends_at)
        elif state.can_never_start:
            job.pool.failed(job, f"Slurm will never start job {job.id}, for the reason {state.reason}")
        elif state.state == "CANCELLED" and job.submitted_at < job.pool.failed_at:
            job.pool.close(job, "it was cancelled")  # along with another, and one scancel is one failure
        elif state.is_over and (state.state != "UNLISTED" or job.times_missed >= _MISSES):
            why = "; ".join(filter(None, [state.state * _is_slurm(job), state.reason * (state.reason != "None")]))
            job.pool.failed(job, f"job {job.id} ended before its worker started ({why}){log_of(job)}")

    def _follow(self, job: Job, state: slurm.JobState) -> None:
        host_registry = self._provisioning.host_registry
        for host in job.hosts if _is_slurm(job) else ():
            if state.is_over or state.is_waiting:
                host_registry.drain(host.id, f"its job is {state.state}", evict=True)
            elif state.state == "RUNNING":
                host_registry.set_end(host.id, state.ends_at - margin(self._provisioning.settings))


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


_INTERVAL = 0.25
_LAST_WAIT = 30.0


class Autoscaler:
    def __init__(self, provisioning: Provisioning) -> None:
        self._provisioning = provisioning
        # A task asks the first pool that fits it, and GPUs are too dear for one that needs none.
        specs = sorted(provisioning.host_registry.cluster.pools, key=lambda spec: spec.shape.gpus != 0)
        self._pools = [Pool(spec, provisioning, self) for spec in specs]
        self.jobs: dict[str, Job] = {}
        self.has_ticket = False
        self._job_of: dict[int, Job] = {}
        self._numbers = count(1)
        self._folder = os.path.join(FOLDER, "jobs", provisioning.connections.run)
        (its_input, orders), (answers, its_output) = os.pipe(), os.pipe()
        argv = [*child_command("pwflow.cluster.backends.submitter"), self._folder]
        self._process = subprocess.Popen(argv, stdin=its_input, stdout=its_output, start_new_session=True)
        os.close(its_input)
        os.close(its_output)
        self._submitter_process = Channel(
            provisioning.loop, answers, orders, protocol.UPWARD_LIMIT, self._answered, self._submitter_ended
        )
        self._watch = QueueWatch(provisioning, self)
        provisioning.host_registry.on_up.append(self._host_up)
        provisioning.host_registry.on_gone.append(self._host_gone)
        provisioning.loop.call_later(_INTERVAL, self._adjust)

    def _adjust(self) -> None:
        provisioning = self._provisioning
        if provisioning.connections.is_closing or self._submitter_process.closed:
            return
        idle = set(provisioning.core.idle_hosts())
        is_any_queued = any(not job.has_started for job in self.jobs.values())
        for position, pool in enumerate(self._pools):
            earlier = [other for other in self._pools[:position] if not other.has_given_up]
            preferred = [other.prospect for other in earlier if pool.spec.shape.gpus != 0 or not other.is_full]
            demand = provisioning.core.demand(pool.prospect, preferred)
            can_submit = self.has_ticket or pool.spec.kind == "slurm"
            pool.adjust(demand * can_submit)
            pool.give_back(idle, is_any_queued)
        self._watch.look_if_due()
        provisioning.loop.call_later(_INTERVAL, self._adjust)

    def submit(self, pool: Pool) -> None:
        connections, spec = self._provisioning.connections, pool.spec
        stem = os.path.join(self._folder, str(next(self._numbers)))
        if spec.kind == "slurm":
            lock = connections.witness if self._provisioning.host_registry.cluster.storage == "shared" else None
            submission = submissions.slurm_job(spec, connections.run, stem, lock, self._provisioning.settings.heartbeat)
        else:
            submission = submissions.batch_job(spec, connections.run, stem, TICKET)
        self.jobs[stem] = Job(pool, stem, submission.cancel)
        pool.jobs.append(self.jobs[stem])
        self._tell("submit", stem, kind=spec.kind, pattern=spec.id_pattern, **submission._asdict())

    def cancel(self, job: Job) -> None:
        del self.jobs[job.stem]
        self._tell("cancel", job.stem)

    def _tell(self, op: str, stem: str, **details: object) -> None:
        self._submitter_process.send(protocol.encode({"op": op, "stem": stem, **details}))

    def _answered(self, line: bytes) -> None:
        answer = protocol.decode(line)
        job = self.jobs.get(answer["stem"])
        if job and answer["op"] == "submitted":
            job.id = answer["id"]
            self._provisioning.host_registry.emit({"event": "job_submitted", "pool": job.pool.name, "job": job.id})
            if not self._provisioning.settings.silent:
                self._provisioning.note(f"submitted job {job.id} for pool {job.pool.name}")
        elif job and not job.has_started:
            job.pool.failed(job, answer["cause"])

    def _submitter_ended(self, _: str | None) -> None:
        self._provisioning.stop(PwflowError("the process that submits jobs has died"))

    def joined(self, token: str, spec: HostSpec, ends_at: float, age: float) -> None:
        """The worker of a batch job has knocked. Raises ValueError."""
        job = self.jobs.get(token)
        if job is None or job.has_started or job.pool.spec.kind != "batch":
            raise ValueError("its job is not awaited; it may be of an earlier run")
        pool = job.pool.spec
        if pool.time:
            ends_at = min(ends_at, monotonic() + pool.time - age)
        stated = {key: value for key in ("cores", "mem", "gpus") if (value := getattr(pool.shape, key)) is not None}
        if not self.start(job, [spec._replace(**stated)], ends_at):
            raise ValueError("its job has no time left")

    def start(self, job: Job, hosts: list[HostSpec], ends_at: float) -> bool:
        provisioning, shape = self._provisioning, job.pool.spec.shape
        self._tell("started", job.stem)
        ends_at -= margin(provisioning.settings)
        if ends_at <= monotonic():
            job.pool.failed(job, f"job {job.id} ends too soon for any task; ask for more time, or lower --grace")
            return False
        job.has_started = True
        for spec in hosts:
            workdir = spec.workdir or shape.workdir
            spec = spec._replace(labels=shape.labels, python=shape.python, workdir=workdir, job=job.id)
            index = provisioning.host_registry.add(spec, job.pool.prospect, ends_at)
            self._job_of[index] = job
            job.hosts.append(provisioning.host_registry.hosts[index])
            provisioning.connections.add(provisioning.host_registry.specs[index])
        provisioning.host_registry.emit(
            {
                "event": "job_started",
                "pool": job.pool.name,
                "job": job.id or "",
                "hosts": [host.name for host in job.hosts],
            }
        )
        return True

    def _host_up(self, index: int) -> None:
        if job := self._job_of.get(index):
            job.pool.worked(job)

    def _host_gone(self, index: int, cause: str) -> None:
        if job := self._job_of.pop(index, None):
            job.hosts.remove(self._provisioning.host_registry.hosts[index])
            if job.hosts:
                return
            if job.has_worked:
                job.pool.close(job, cause)
            else:
                job.pool.failed(job, f"job {job.id} gave no worker: {cause}{log_of(job)}")

    def close(self) -> None:
        self._submitter_process.flush()
        self._submitter_process.close()
        with suppress(subprocess.TimeoutExpired):  # it then goes on without us
            if self._process.wait(_LAST_WAIT):
                self._cancel_for_dead_submitter()

    def _cancel_for_dead_submitter(self) -> None:
        submitter_process = Submitter(self._folder)
        for job in self.jobs.values():
            if job.id:
                submitter_process.take_on(job.stem, job.cancel_command, job.id, job.has_started)
        submitter_process.finish()
