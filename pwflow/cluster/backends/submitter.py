"""The process that submits and cancels a run's jobs, and the master's handle on that process.

The submitter outlives the master by as long as it takes to cancel the remaining jobs. Since it does the submitting
itself, there is no moment at which a job exists that it does not know of. It reads pickled requests from a pipe that
only the master holds, and the end of that pipe means that the master is gone.
"""

from __future__ import annotations

import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypedDict

from pwflow.cluster.backends.base import BACKENDS, BackendBusy, BackendError, BatchJob, JobStatus, backend_named
from pwflow.cluster.spec import child_command
from pwflow.remote.files.aside import make_folders
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import decode
from pwflow.state.lingering import granted, run_of
from pwflow.state.lock import locked_runs

_EXIT_PATIENCE = 30.0


class SubmitRequest(NamedTuple):
    job: BatchJob


class StartedNotice(NamedTuple):
    job: int


class CancelRequest(NamedTuple):
    job: int


class JobAccepted(TypedDict):
    op: Literal["submitted"]
    job: int
    id: str


class JobRefused(TypedDict):
    op: Literal["refused"]
    job: int
    cause: str
    is_busy: bool


SubmitterRequest = SubmitRequest | StartedNotice | CancelRequest
SubmitAnswer = JobAccepted | JobRefused


class SubmitterProcess:
    """All that the master asks of batch systems goes through here, so a simulation replaces only this class."""

    def __init__(
        self, loop: Loop, folder: str, on_answer: Callable[[SubmitAnswer], object], on_death: Callable[[], object]
    ) -> None:
        self._folder = folder
        (its_input, requests), (answers, its_output) = os.pipe(), os.pipe()
        argv = [*child_command(__name__), folder]
        self._process = subprocess.Popen(argv, stdin=its_input, stdout=its_output, start_new_session=True)
        os.close(its_input)
        os.close(its_output)
        self._channel = protocol.Channel(
            loop, answers, requests, protocol.UPWARD_LIMIT, lambda line: on_answer(decode(line)), lambda _: on_death()
        )

    @property
    def has_ended(self) -> bool:
        return self._channel.closed

    def send(self, request: SubmitterRequest) -> None:
        self._channel.send(pickle.dumps(request))

    def poll(self, jobs: Sequence[BatchJob]) -> dict[int, JobStatus]:
        """Blocks, so it is called off the loop. It bypasses the process, which a slow submission may be holding up."""
        statuses: dict[int, JobStatus] = {}
        for pool in dict.fromkeys(job.pool.shape.name for job in jobs):
            own = [job for job in jobs if job.pool.shape.name == pool]
            try:
                answers = backend_named(own[0].pool.kind).poll(own)
            except BackendError as error:
                answers = [JobStatus("unknown", detail=str(error))] * len(own)
            statuses |= {job.number: status for job, status in zip(own, answers, strict=True)}
        return statuses

    def close(self, jobs: Sequence[BatchJob]) -> None:
        """Waits for the submitter to cancel the remaining `jobs`, and cancels them itself if the submitter has died."""
        self._channel.flush()
        self._channel.close()
        with suppress(subprocess.TimeoutExpired):  # the submitter then goes on after the master's exit
            if self._process.wait(_EXIT_PATIENCE):
                Submitter(self._folder, jobs).finish()


class Submitter:
    def __init__(self, folder: str, jobs: Sequence[BatchJob] = ()) -> None:
        self._folder = folder
        self._jobs = {job.number: job for job in jobs}
        self._in_doubt: set[str] = set()  # the back ends that may have queued a job without telling its id

    def handle(self, request: SubmitterRequest) -> None:
        if isinstance(request, SubmitRequest):
            _write(1, protocol.encode(self._submit(request.job)))
        elif job := self._jobs.get(request.job):
            if isinstance(request, StartedNotice):
                self._jobs[job.number] = job._replace(has_started=True)
            else:
                with suppress(BackendError):  # `finish` tries again
                    self._cancel(job)

    def _submit(self, job: BatchJob) -> SubmitAnswer:
        try:
            make_folders(self._folder)
            open(os.path.join(self._folder, job.pool.kind), "w").close()  # tells `_clear` which back ends were used
            backend = backend_named(job.pool.kind)
            if job.pool.kind in self._in_doubt:
                for stray in {*backend.queued_ids(job.run)} - {known.id for known in self._jobs.values()}:
                    backend.cancel(job._replace(id=stray))
            job_id = backend.submit(job)
        except (BackendError, OSError) as error:
            if is_busy := isinstance(error, BackendBusy):
                self._in_doubt.add(job.pool.kind)
            return {"op": "refused", "job": job.number, "cause": str(error), "is_busy": is_busy}
        self._jobs[job.number] = job._replace(id=job_id)
        return {"op": "submitted", "job": job.number, "id": job_id}

    def _cancel(self, job: BatchJob) -> None:
        try:
            backend_named(job.pool.kind).cancel(job)
        except BackendError:
            if not job.has_started:  # a job that has started ends with its worker, and may be over already
                raise
        del self._jobs[job.number]

    def clear_earlier_runs(self) -> None:
        """Cancels the jobs of runs that died with their submitters."""
        parent, own = os.path.split(self._folder)
        with suppress(OSError):
            for name in set(os.listdir(parent)) - {own, *locked_runs(os.path.dirname(parent)), *map(run_of, granted())}:
                _clear(os.path.join(parent, name))

    def finish(self) -> None:
        """Jobs with workers that outlive the master are spared. Each ends by itself with the last of those."""
        spared = {name.partition("@")[2] for name in granted(os.path.basename(self._folder))} - {""}
        for job in [job for job in self._jobs.values() if job.id not in spared]:
            try:
                self._cancel(job)
            except BackendError as error:
                _write(2, os.fsencode(f"pwflow: warning: {error}\n"))
        if not spared:
            _clear(self._folder)


def _clear(folder: str) -> None:
    """If a batch system does not answer, the folder stays for the next run to try again."""
    with suppress(BackendError):
        for kind in BACKENDS:
            if os.path.exists(os.path.join(folder, kind)):
                backend_named(kind).cancel_run(os.path.basename(folder))
        shutil.rmtree(folder, ignore_errors=True)


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):  # the reader may be the dead master
        os.write(fd, data)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # a batch system signals every process of the master's job
    submitter = Submitter(sys.argv[1])
    submitter.clear_earlier_runs()
    try:
        with suppress(EOFError, pickle.UnpicklingError):  # the master may die in the middle of a request
            while True:
                submitter.handle(pickle.load(sys.stdin.buffer))
    finally:
        submitter.finish()
