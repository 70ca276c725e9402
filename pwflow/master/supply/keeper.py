"""Carries out what the pools want: has the clerk submit and cancel, and makes hosts of the jobs that start."""

from __future__ import annotations

import os
import subprocess
from contextlib import suppress
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.hosts.batch import submissions
from pwflow.hosts.batch.clerk import Clerk
from pwflow.hosts.batch.pools import margin
from pwflow.hosts.children import child_command
from pwflow.hosts.spec import HostSpec
from pwflow.master.supply.door import TICKET
from pwflow.master.supply.pool import Job, Pool
from pwflow.master.supply.queue_watch import QueueWatch, log_of
from pwflow.remote import protocol
from pwflow.remote.channel import Channel
from pwflow.store.folder import FOLDER

if TYPE_CHECKING:
    from pwflow.master.supply.supply import Supply

_INTERVAL = 0.25
_LAST_WAIT = 30.0


class Keeper:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        # A task asks the first pool that fits it, and GPUs are too dear for one that needs none.
        specs = sorted(supply.roster.cluster.pools, key=lambda spec: spec.shape.gpus != 0)
        self._pools = [Pool(spec, supply, self) for spec in specs]
        self.jobs: dict[str, Job] = {}
        self.has_ticket = False
        self._job_of: dict[int, Job] = {}
        self._numbers = count(1)
        self._folder = os.path.join(FOLDER, "jobs", supply.fleet.run)
        (its_input, orders), (answers, its_output) = os.pipe(), os.pipe()
        argv = [*child_command("pwflow.hosts.batch.clerk"), self._folder]
        self._process = subprocess.Popen(argv, stdin=its_input, stdout=its_output, start_new_session=True)
        os.close(its_input)
        os.close(its_output)
        self._clerk = Channel(supply.loop, answers, orders, protocol.UPWARD_LIMIT, self._answered, self._clerk_ended)
        self._watch = QueueWatch(supply, self)
        supply.roster.on_up.append(self._host_up)
        supply.roster.on_gone.append(self._host_gone)
        supply.loop.call_later(_INTERVAL, self._adjust)

    def _adjust(self) -> None:
        supply = self._supply
        if supply.fleet.is_closing or self._clerk.closed:
            return
        idle = set(supply.core.idle_hosts())
        is_any_queued = any(not job.has_started for job in self.jobs.values())
        for position, pool in enumerate(self._pools):
            earlier = [other for other in self._pools[:position] if not other.has_given_up]
            preferred = [other.prospect for other in earlier if pool.spec.shape.gpus != 0 or not other.is_full]
            demand = supply.core.demand(pool.prospect, preferred)
            can_submit = self.has_ticket or pool.spec.kind == "slurm"
            pool.adjust(demand * can_submit)
            pool.give_back(idle, is_any_queued)
        self._watch.look_if_due()
        supply.loop.call_later(_INTERVAL, self._adjust)

    def submit(self, pool: Pool) -> None:
        fleet, spec = self._supply.fleet, pool.spec
        stem = os.path.join(self._folder, str(next(self._numbers)))
        if spec.kind == "slurm":
            lock = fleet.witness if self._supply.roster.cluster.storage == "shared" else None
            submission = submissions.slurm_job(spec, fleet.run, stem, lock, self._supply.settings.heartbeat)
        else:
            submission = submissions.batch_job(spec, fleet.run, stem, TICKET)
        self.jobs[stem] = Job(pool, stem, submission.cancel)
        pool.jobs.append(self.jobs[stem])
        self._tell("submit", stem, kind=spec.kind, pattern=spec.id_pattern, **submission._asdict())

    def cancel(self, job: Job) -> None:
        del self.jobs[job.stem]
        self._tell("cancel", job.stem)

    def _tell(self, op: str, stem: str, **details: object) -> None:
        self._clerk.send(protocol.encode({"op": op, "stem": stem, **details}))

    def _answered(self, line: bytes) -> None:
        answer = protocol.decode(line)
        job = self.jobs.get(answer["stem"])
        if job and answer["op"] == "submitted":
            job.id = answer["id"]
            self._supply.roster.emit("job_submitted", pool=job.pool.name, job=job.id)
            if not self._supply.settings.silent:
                self._supply.note(f"submitted job {job.id} for pool {job.pool.name}")
        elif job and not job.has_started:
            job.pool.failed(job, answer["cause"])

    def _clerk_ended(self, _: str | None) -> None:
        self._supply.stop(PwflowError("the process that submits jobs has died"))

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
        supply, shape = self._supply, job.pool.spec.shape
        self._tell("started", job.stem)
        ends_at -= margin(supply.settings)
        if ends_at <= monotonic():
            job.pool.failed(job, f"job {job.id} ends too soon for any task; ask for more time, or lower --grace")
            return False
        job.has_started = True
        for spec in hosts:
            workdir = spec.workdir or shape.workdir
            spec = spec._replace(labels=shape.labels, python=shape.python, workdir=workdir, job=job.id)
            index = supply.roster.add(spec, job.pool.prospect, ends_at)
            self._job_of[index] = job
            job.hosts.append(supply.roster.hosts[index])
            supply.fleet.add(supply.roster.specs[index])
        supply.roster.emit("job_started", pool=job.pool.name, job=job.id, hosts=[host.name for host in job.hosts])
        return True

    def _host_up(self, index: int) -> None:
        if job := self._job_of.get(index):
            job.pool.worked(job)

    def _host_gone(self, index: int, cause: str) -> None:
        if job := self._job_of.pop(index, None):
            job.hosts.remove(self._supply.roster.hosts[index])
            if job.hosts:
                return
            if job.has_worked:
                job.pool.close(job, cause)
            else:
                job.pool.failed(job, f"job {job.id} gave no worker: {cause}{log_of(job)}")

    def close(self) -> None:
        self._clerk.flush()
        self._clerk.close()
        with suppress(subprocess.TimeoutExpired):  # it then goes on without us
            if self._process.wait(_LAST_WAIT):
                self._cancel_for_dead_clerk()

    def _cancel_for_dead_clerk(self) -> None:
        clerk = Clerk(self._folder)
        for job in self.jobs.values():
            if job.id:
                clerk.take_on(job.stem, job.cancel_command, job.id, job.has_started)
        clerk.finish()
