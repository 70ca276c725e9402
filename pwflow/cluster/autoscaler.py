"""Runs the pools' batch jobs: submits and cancels them as the scheduler says, polls them, and adds their hosts.

It decides nothing about scaling. It reports what the batch system does to `scheduler/autoscaling.py`, and carries out
the answers.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pwflow.cluster.backends import submitter
from pwflow.cluster.backends.base import BatchJob, JobStatus, backend_named, folder_of_jobs, last_words
from pwflow.cluster.backends.submitter import CancelRequest, StartedNotice, SubmitRequest, SubmitterProcess
from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry, prospect_of
from pwflow.cluster.spec import HostSpec, PoolSpec, stop_margin
from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.scheduler import messages as m
from pwflow.scheduler import provisioning_messages as scaling

_REVIEW_INTERVAL = 0.25
_SHORTEST_POLL_INTERVAL = 2.0  # or a fifth of the heartbeat, if that is shorter


class _TrackedJob:
    def __init__(self, batch_job: BatchJob, submitted_at: float) -> None:
        self.batch_job, self.number, self.pool = batch_job, batch_job.number, batch_job.pool
        self.workers_join = backend_named(self.pool.kind).workers_join
        self.submitted_at = submitted_at
        self.hosts: list[int] = []
        self.is_suspended = False

    def log_tail(self) -> str:
        """The end of what the job has printed, worded to follow a sentence."""
        with suppress(OSError), open(self.batch_job.stem + ".log", "rb") as file:
            file.seek(max(0, os.fstat(file.fileno()).st_size - 4000))
            if said := last_words(file.read(4000).decode(errors="replace")):
                return f"; it said: {said}"
        return ""


class Autoscaler:
    def __init__(
        self,
        connections: Connections,
        registry: HostRegistry,
        busy_hosts: Callable[[], set[int]],
        stop: Callable[[PwflowError], object],
        start_submitter: Callable[..., SubmitterProcess] | None,
    ) -> None:
        self._connections = connections
        self._registry = registry
        self._busy_hosts = busy_hosts
        self._loop, self._clock, self._settings = connections.loop, connections.clock, connections.settings
        self._margin = stop_margin(self._settings.grace)
        self._post = registry.post
        self.ticket: str | None = None  # jobs whose workers join have to wait until the listener has written this file
        self._jobs: dict[int, _TrackedJob] = {}
        self._job_of_host: dict[int, _TrackedJob] = {}
        self._polled_at = 0.0
        self._is_polling = self._poll_has_failed = False
        self._reasons_shown: set[tuple[str, str]] = set()  # each with its pool's name
        self._folder = folder_of_jobs(connections.run)
        on_death = partial(stop, PwflowError("the process that submits jobs has died"))
        self._submitter = (start_submitter or SubmitterProcess)(self._loop, self._folder, self._on_answer, on_death)

        # A task asks the first pool that fits it, and GPUs are too dear for a task that needs none.
        self._declared = sorted(registry.cluster.pools, key=lambda pool: pool.shape.gpus != 0)
        self._pools: dict[str, PoolSpec] = {}
        self._prospects: dict[str, m.Prospect] = {}
        self._images: set[str] = set()
        for event in [event for pool in self._declared for event in self._add_pool(pool)]:
            self._post(event)
        registry.on_up.append(self._on_host_up)
        registry.on_gone.append(self._on_host_gone)
        self._loop.call_later(_REVIEW_INTERVAL, self._review)

    def _add_pool(self, pool: PoolSpec, sibling: str = "") -> tuple[m.Expect, m.AddPool]:
        shape, prospect = pool.shape, prospect_of(pool, self._margin)
        self._pools[shape.name], self._prospects[shape.name] = pool, prospect
        limits = pool.max_jobs, pool.nodes, pool.idle
        return m.Expect(prospect), m.AddPool(prospect, *limits, shape.gpus != 0, self._settings.heartbeat / 3, sibling)

    def pools_for(self, image: str) -> list[m.Event]:
        """What the scheduler has to hear before it gets a task with this image."""
        events: list[m.Event] = []
        for pool in () if image in self._images else self._declared:
            if variant := backend_named(pool.kind).with_image(pool, image):
                events += self._add_pool(variant, pool.shape.name)
        self._images.add(image)
        return events

    def _review(self) -> None:
        if self._connections.is_closing or self._submitter.has_ended:
            return
        joining = [name for name, pool in self._pools.items() if backend_named(pool.kind).workers_join]
        self._post(scaling.ReviewPools(self._busy_hosts(), () if self.ticket else joining))
        self._poll_if_due()
        self._loop.call_later(_REVIEW_INTERVAL, self._review)

    def perform(self, action: scaling.ScalingAction) -> None:
        match action:
            case scaling.SubmitJob(number, pool):
                self._submit(number, pool)
            case scaling.CancelJob(number, cause):
                job = self._jobs.pop(number).batch_job
                self._submitter.send(CancelRequest(job.number))
                if job.id:
                    pool = job.pool.shape.name
                    self._registry.emit({"event": "job_ended", "pool": pool, "job": job.id, "cause": cause})
            case scaling.GiveBackHost(host, cause):
                self._registry.drain(host, cause)
            case scaling.PoolPaused(pool, seconds, cause):
                self._warn(f"pool {pool} tries again in {show_duration(seconds)}: {cause}")
            case scaling.PoolGivenUp(pool, failures, cause):
                self._warn(f"pool {pool} is given up after {failures} failures in a row: {cause}")
                self._registry.note_cause(f"pool {pool}", cause)
                self._post(m.Unexpect(self._prospects[pool], cause))

    def _warn(self, text: str) -> None:
        self._registry.emit({"event": "warning", "text": text})

    def _note(self, text: str) -> None:
        if not self._settings.silent:
            self._registry.emit({"event": "note", "text": text})

    def _submit(self, number: int, pool: str) -> None:
        lock = self._connections.witness if self._registry.cluster.storage == "shared" else None
        job = BatchJob(self._pools[pool], self._folder, number, self._settings.heartbeat, lock, self.ticket)
        job = job._replace(grace=self._settings.grace)
        self._jobs[number] = _TrackedJob(job, self._clock())
        self._submitter.send(SubmitRequest(job))

    def _on_answer(self, answer: submitter.SubmitAnswer) -> None:
        job = self._jobs.get(answer["job"])
        if job and answer["op"] == "submitted":
            job.batch_job = job.batch_job._replace(id=answer["id"])
            pool = job.pool.shape.name
            self._registry.emit({"event": "job_submitted", "pool": pool, "job": answer["id"]})
            self._note(f"submitted job {answer['id']} for pool {pool}")
            self._post(scaling.JobQueued(job.number))
        elif job and answer["op"] == "refused":
            self._post(scaling.JobFailed(job.number, answer["cause"], self._clock(), answer["is_busy"]))

    def _poll_if_due(self) -> None:
        """The longer the queued jobs have waited, the less often they are polled."""
        now, beat = self._clock(), self._settings.heartbeat
        jobs = [job for job in self._jobs.values() if job.batch_job.id]
        waits = [now - job.submitted_at for job in jobs if not job.batch_job.has_started]
        interval = min([2 * beat, *(max(min(_SHORTEST_POLL_INTERVAL, beat / 5), wait / 5) for wait in waits)])
        if jobs and not self._is_polling and now - self._polled_at >= interval:
            self._is_polling = True
            batch_jobs = [job.batch_job for job in jobs]
            self._loop.in_thread(lambda: self._submitter.poll(batch_jobs), self._on_polled)

    def _on_polled(self, statuses: dict[int, JobStatus] | None, error: Exception | None) -> None:
        self._is_polling, self._polled_at = False, self._clock()
        problem = error or next((each.detail for each in (statuses or {}).values() if each.phase == "unknown"), None)
        if problem and not self._poll_has_failed:
            self._warn(f"cannot learn the state of the jobs, and will keep asking: {problem}")
        self._poll_has_failed = bool(problem)
        for number, status in (statuses or {}).items():
            if (job := self._jobs.get(number)) and status.phase != "unknown" and not self._connections.is_closing:
                if job.batch_job.has_started:
                    self._on_status_of_started(job, status)
                else:
                    self._on_status_of_queued(job, status)

    def _on_status_of_queued(self, job: _TrackedJob, status: JobStatus) -> None:
        if status.hosts:
            self._start(job, status.hosts, status.ends_at)
            return
        job_id, pool, failure = job.batch_job.id or "", job.pool.shape.name, status.detail
        waited = self._clock() - job.submitted_at
        if status.is_over:
            failure = f"job {job_id} ended before its worker started ({failure}){job.log_tail()}"
        elif status.phase == "queued" and waited > 2 * self._settings.heartbeat:
            reason = pool, status.detail.replace(job_id, "")
            if reason not in self._reasons_shown:
                self._reasons_shown.add(reason)
                text = f"job {job_id} of pool {pool} has been queued for {show_duration(waited)}"
                self._note(f"{text}: {status.detail}" if status.detail else text)
        self._post(scaling.JobPolled(job.number, status.phase, failure, self._clock()))

    def _on_status_of_started(self, job: _TrackedJob, status: JobStatus) -> None:
        is_suspended = status.phase == "suspended"
        if is_suspended and not job.is_suspended:
            self._note(f"job {job.batch_job.id} is suspended; its tasks go on when it is resumed")
        for host in job.hosts:
            if is_suspended or job.is_suspended:
                self._connections.excuse(host, is_suspended)
            if job.workers_join:  # such a worker reports the end of its job by itself
                continue
            if status.phase in ("running", "suspended"):
                self._registry.set_end(host, status.ends_at - self._margin)
            else:
                self._registry.drain(host, f"its job is {status.state}", evict=True)
        job.is_suspended = is_suspended

    def admit(self, token: str, host: HostSpec, ends_at: float, age: float) -> None:
        """Adds the worker of a pool's job that has asked to join. Raises ValueError to refuse it."""
        job = next((job for job in self._jobs.values() if job.batch_job.stem == token), None)
        if job is None or job.batch_job.has_started or not job.workers_join:
            raise ValueError("its job is not awaited; it may be of an earlier run")
        if job.pool.time:
            ends_at = min(ends_at, self._clock() + job.pool.time - age)
        stated = {key: value for key in ("cores", "mem", "gpus") if (value := getattr(job.pool.shape, key)) is not None}
        if not self._start(job, (host._replace(**stated),), ends_at):
            raise ValueError("its job has no time left")

    def _start(self, job: _TrackedJob, hosts: tuple[HostSpec, ...], ends_at: float) -> bool:
        """Returns False if the job ends too soon to be of use."""
        registry, shape, job_id = self._registry, job.pool.shape, job.batch_job.id
        self._submitter.send(StartedNotice(job.number))
        ends_at -= self._margin
        if ends_at <= self._clock():
            cause = f"job {job_id} ends too soon for any task; ask for more time, or lower --grace"
            self._post(scaling.JobFailed(job.number, cause, self._clock()))
            return False
        job.batch_job = job.batch_job._replace(has_started=True)
        for host in hosts:
            workdir = host.workdir or shape.workdir
            host = host._replace(labels=shape.labels, images=shape.images, python=shape.python)
            host = host._replace(workdir=workdir, scratch=shape.scratch, job=job_id)
            index = registry.add(host, self._prospects[shape.name], ends_at)
            self._job_of_host[index] = job
            job.hosts.append(index)
            self._connections.add(registry.specs[index])
        names = [registry.specs[index].name for index in job.hosts]
        registry.emit({"event": "job_started", "pool": shape.name, "job": job_id or "", "hosts": names})
        self._post(scaling.JobStarted(job.number, tuple(job.hosts)))
        return True

    def _on_host_up(self, index: int) -> None:
        if job := self._job_of_host.get(index):
            self._post(scaling.JobHostUp(job.number))

    def _on_host_gone(self, index: int, cause: str) -> None:
        if job := self._job_of_host.pop(index, None):
            job.hosts.remove(index)
            failure = f"job {job.batch_job.id} gave no worker: {cause}{'' if job.hosts else job.log_tail()}"
            self._post(scaling.JobHostGone(job.number, index, cause, failure, self._clock()))

    def close(self) -> None:
        """Returns once the run's jobs are cancelled."""
        self._submitter.close([job.batch_job for job in self._jobs.values() if job.batch_job.id])
