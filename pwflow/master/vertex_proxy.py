"""The process that stands for a Vertex AI job: it sends the inputs, follows the job and its log, and gets the outputs.

A worker on the master's machine runs it as the task's command. TERM cancels the job, whereas a kill leaves it running,
and the next attempt finds it by its labels. The last line that it prints of a failure is taken for the cause.
"""

from __future__ import annotations

import json
import os
import random
import re
import shlex
import signal
import sys
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any, TypedDict

from pwflow.cluster.backends.base import BackendBusy, BackendError, BatchJob, JobStatus
from pwflow.cluster.backends.vertex import OVER_QUOTA, TASK_LABEL, VARIABLES, WORK_LABEL, FoundJob, VertexBackend
from pwflow.cluster.spec import HostSpec, PoolSpec
from pwflow.data.object_store import ObjectStore, open_object_store
from pwflow.errors import PwflowError
from pwflow.model.paths import show_some
from pwflow.remote.files.stamps import digest, stamp, walk

_UNCLAIMED = "unclaimed"  # a file in a job's folder, until an attempt has taken the job's result
_FOLDER_MARK = ".pwflow-folder"  # a bucket has no empty folders
_HASH_LIMIT = 16 << 20
_TRANSFERS = 8
_MOST_REFUSALS = 7
_LONGEST_PAUSE = 60.0
_LONGEST_OUTAGE = 3600.0
_MAY_FREE_QUOTA = 'state="JOB_STATE_RUNNING" OR state="JOB_STATE_PENDING"'


class JobOrder(TypedDict):
    """What the front end asks of a proxy. Files are given by their names in the job's work folder, with paths here."""

    pool: dict[str, str]
    request: dict[str, Any]
    token: str  # the part of the request that differs between attempts
    texts: dict[str, str]
    variables: list[str]  # only their names, since this is written to a file
    inputs: dict[str, str]
    outputs: dict[str, str]
    checkpoint: dict[str, str]
    was_cut_off: bool  # the task's last attempt has no recorded end


class Proxy:
    def __init__(self, order: JobOrder) -> None:
        self._order, self._backend = order, VertexBackend()
        self._request = request = order["request"]
        values = {name: os.environ.get(f"_pwflow_{name}", os.environ.get(name, "")) for name in order["variables"]}
        self._variables = "".join(f"_pwflow_{name}={shlex.quote(value)}\n" for name, value in values.items())
        stamps = [stamp(path, _HASH_LIMIT) or (0, 0, "") for path in order["inputs"].values()]
        work = json.dumps([request, values, order["texts"], order["inputs"], [each[2] or each[:2] for each in stamps]])
        request["labels"][WORK_LABEL] = "w" + digest(work.replace(order["token"], ""))
        self._pool = PoolSpec("vertex", HostSpec("vertex"), {**order["pool"], "request": request})
        self._folder: str = request["jobSpec"]["baseOutputDirectory"]["outputUriPrefix"]
        self._store = _store_at(self._folder)
        self._id: str | None = None
        self._shown: Counter[str] = Counter()  # how much of each replica's output has been passed on
        self._may_stop = self._must_stop = False

    def run(self) -> int:
        """Returns the exit status. Raises BackendError and OSError."""
        try:
            with self._stoppable():
                self._take_over()
                if not self._id:
                    self._send_inputs()
            return self._take_result(self._submit_and_follow())
        except KeyboardInterrupt:
            self._cancel()
            return 128 + signal.SIGTERM
        finally:
            if self._variables:
                _remove_variables(self._folder)

    def stop(self, *_: object) -> None:
        self._must_stop = True
        if self._may_stop:
            self._may_stop = False
            raise KeyboardInterrupt

    @contextmanager
    def _stoppable(self) -> Iterator[None]:
        """A request for a job is never cut short, since nobody would then know what to cancel."""
        self._may_stop = True
        try:
            if self._must_stop:
                self.stop()
            yield
        finally:
            self._may_stop = False

    def _job(self, name: str | None) -> BatchJob:
        return BatchJob(self._pool, "", 0, 0, None, None, name)

    def _jobs_of_task(self) -> list[FoundJob]:
        """The labels are checked again, not left to the service's filter, since these jobs may get cancelled."""
        task = self._request["labels"][TASK_LABEL]
        found = self._backend.find(self._pool, f"labels.{TASK_LABEL}={task}")
        return [job for job in found if job.labels.get(TASK_LABEL) == task]

    def _take_over(self) -> None:
        """Adopts the job of an earlier attempt at the same work, if its result has yet to reach a record."""
        was_cut_off = self._order["was_cut_off"]
        for age, job in enumerate(jobs := self._jobs_of_task()):
            if job.status.state in ("CANCELLING", "CANCELLED", OVER_QUOTA):
                continue
            if job.labels.get(WORK_LABEL) != self._request["labels"][WORK_LABEL]:
                if was_cut_off and not job.status.is_over:
                    _say(f"cancelling {job.id}, since the task or its inputs have changed")
                    self._backend.cancel(self._job(job.id))
            elif not self._id and (not job.status.is_over or age == 0):
                store = _store_at(job.folder)
                if not job.status.is_over or store.stat(_UNCLAIMED) or self._is_unrecorded(job, store):
                    _say(f"found {job.id} again")
                    self._id, self._folder, self._store = job.id, job.folder, store
        if was_cut_off:
            _in_parallel(_remove_variables, {job.folder for job in jobs} - {self._folder})

    def _is_unrecorded(self, job: FoundJob, store: ObjectStore) -> bool:
        """Whether the master was killed between a proxy's taking this result and the record of that."""
        return self._order["was_cut_off"] and job.status.state == "SUCCEEDED" and bool(store.list("work/", deep=True))

    def _files_to_send(self, paths: dict[str, str]) -> dict[str, str]:
        files: dict[str, str] = {}
        for name, path in paths.items():
            if os.path.isdir(path):
                files |= {f"{name}/{inner}": f"{path}/{inner}" for inner, status in walk(path) if status}
            else:
                files[name] = path
        outputs = tuple(os.path.normpath(name) + "/" for name in self._order["outputs"])
        named = {os.path.normpath(name): path for name, path in files.items()}
        return {"work/" + name: path for name, path in named.items() if not (name + "/").startswith(outputs)}

    def _send_inputs(self) -> None:
        order, store = self._order, self._store
        checkpoint = {name: path for name, path in order["checkpoint"].items() if os.path.exists(path)}
        store.write(_UNCLAIMED, b"")
        folders = {"", *map(os.path.dirname, order["outputs"]), *filter(os.path.isdir, order["inputs"])}
        for name, text in (order["texts"] | {os.path.join(folder, _FOLDER_MARK): "" for folder in folders}).items():
            store.write("work/" + os.path.normpath(name), os.fsencode(text))
        files = self._files_to_send(order["inputs"] | checkpoint)
        _in_parallel(store.put, files.values(), files)
        if self._variables:
            store.write(VARIABLES, os.fsencode(self._variables))

    def _submit_and_follow(self) -> JobStatus:
        """Submits the job, and again while the service has no quota or gives no answer. Returns its last status."""
        refusals, pause = 0, 1.0
        while True:
            try:
                self._id = self._id or self._backend.submit(self._job(None))
                with self._stoppable():
                    status = self._follow()
                if status.state != OVER_QUOTA:
                    return status
                self._id, cause = None, status.detail
            except BackendBusy as error:
                if self._id:
                    raise BackendError(
                        f"{self._id} may still run, and the next attempt will find it: {error}"
                    ) from None
                cause = str(error)
            with self._stoppable():
                is_taken = "quota" in cause.lower() and bool(self._backend.find(self._pool, _MAY_FREE_QUOTA))
                if (refusals := 0 if is_taken else refusals + 1) == _MOST_REFUSALS:
                    raise BackendError(cause)
                _say(f"trying again in {pause:g} s: {cause}")
                time.sleep(pause * random.uniform(0.8, 1.2))
                pause = min(2 * pause, _LONGEST_PAUSE)
                made = [job for job in self._jobs_of_task() if job.folder == self._folder]  # its answer may be lost
                self._id = next((job.id for job in made if job.status.state != OVER_QUOTA), None)

    def _follow(self) -> JobStatus:
        began = answered_at = time.monotonic()
        state = None
        while True:
            try:
                [status], answered_at = self._backend.poll([self._job(self._id)]), time.monotonic()
            except BackendBusy as error:
                if time.monotonic() - answered_at > _LONGEST_OUTAGE:
                    raise
                status = JobStatus("unknown", f"out of reach ({error})")
            if status.phase != "queued":
                with suppress(OSError):
                    self._show_log(status.is_over)
            if status.is_over:
                return status
            if state != (state := status.state):
                _say(f"{self._id} is {state.lower() if state.isupper() else state}")
            time.sleep(min(1 + (time.monotonic() - began) / 20, _LONGEST_PAUSE / 2))

    def _show_log(self, is_whole: bool) -> None:
        for name, stored in self._store.list("log/").items():
            stream = sys.stdout.buffer if name.endswith(".1") else sys.stderr.buffer
            unfinished = b""
            for piece in self._store.pieces("log/" + name, self._shown[name], stored):
                lines, end, unfinished = (unfinished + piece).rpartition(b"\n")
                self._shown[name] += stream.write(lines + end)
            if is_whole and unfinished:
                stream.write(unfinished + b"\n")
            stream.flush()

    def _take_result(self, status: JobStatus) -> int:
        has_succeeded = status.state == "SUCCEEDED"
        with self._stoppable():
            self._fetch(self._order["outputs"] if has_succeeded else self._order["checkpoint"])
            self._tidy()
        if has_succeeded:
            outputs = tuple(os.path.normpath(name) + "/" for name in self._order["outputs"])
            with suppress(OSError):
                left = [name for name in self._store.list("work/", deep=True) if not (name + "/").startswith(outputs)]
                if left := [name for name in left if ".pwflow" not in name]:
                    _say(f"the job also made {show_some(left)}, which only {self._folder}/work has")
            return 0
        first, _, more = status.detail.partition("\n")
        if more:
            print(more, file=sys.stderr)
        state = status.state.lower().replace("_", " ")
        _say(f"{self._id} {'was' if state == 'cancelled' else 'has'} {state}" + f": {first}" * bool(first))
        found = re.search(r"non-zero status (?:of|code) ([0-9]+)", first)
        return int(found[1]) % 256 or 1 if found else 1

    def _fetch(self, paths: dict[str, str]) -> None:
        """What the job has not made stays missing, which the worker then reports."""
        files = {}
        for name, path in paths.items():
            name = "work/" + os.path.normpath(name)
            if self._store.stat(name):
                files[name] = path
                continue
            if path.endswith("/"):
                os.makedirs(path, exist_ok=True)
            for inner in self._store.list(name + "/", deep=True):
                if {"..", ""} & set(inner.split("/")):
                    raise OSError(f"the name {name}/{inner} leads out of its folder")
                if os.path.basename(inner) != _FOLDER_MARK:
                    files[f"{name}/{inner}"] = os.path.join(path, inner)
        for folder in {os.path.dirname(path) or "." for path in files.values()}:
            os.makedirs(folder, exist_ok=True)
        _in_parallel(self._store.get, files, files.values())

    def _tidy(self) -> None:
        """Removes the inputs from the bucket. What the job has written stays there."""
        self._store.remove([_UNCLAIMED])
        with suppress(OSError):
            _in_parallel(self._store.remove, [[name] for name in self._files_to_send(self._order["inputs"])])

    def _cancel(self) -> None:
        """The job may yet succeed, so it keeps its inputs, and its result stays for the next run to take."""
        for name in [self._id] if self._id else [job.id for job in self._jobs_of_task() if not job.status.is_over]:
            try:
                self._backend.cancel(self._job(name))
                _say(f"cancelled {name}")
            except BackendError as error:
                if not self._backend.poll([self._job(name)])[0].is_over:
                    raise BackendError(f"{name} could not be cancelled, and still runs: {error}") from None


def _store_at(url: str) -> ObjectStore:
    return open_object_store(url, "output_uri_prefix")


def _remove_variables(folder: str) -> None:
    try:
        _store_at(folder).remove([VARIABLES])
    except OSError as error:
        _say(f"could not remove {folder}/{VARIABLES}, which holds the values of the task's variables: {error}")


def _in_parallel(work: Any, *arguments: Any) -> None:
    pool = ThreadPoolExecutor(_TRANSFERS)
    try:
        list(pool.map(work, *arguments))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _say(text: str) -> None:
    print(f"Vertex AI: {text}", file=sys.stderr, flush=True)


def main() -> None:
    early: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: early.append(number))
    if "STORAGE_EMULATOR_HOST" in os.environ:  # as Google's own client does
        os.environ.setdefault("FSSPEC_GS_TOKEN", "anon")
    try:
        with open(sys.argv[1]) as file:
            proxy = Proxy(json.load(file))
        import google.cloud.aiplatform_v1  # noqa: F401  # now, since an import that is cut short cannot be repeated

        signal.signal(signal.SIGTERM, proxy.stop)
        if early:
            proxy.stop()
        status = proxy.run()
    except (BackendError, OSError, PwflowError) as error:
        _say(str(error))
        status = 1
    os._exit(status)  # without waiting for transfers that were given up
