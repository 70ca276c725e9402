"""The run log of a make that runs its jobs itself. Only the outermost make keeps one, and only if it runs a job."""

from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any

from pwflow.errors import show_place
from pwflow.graph.resources import CORE
from pwflow.makefile.building.jobs import Job
from pwflow.makefile.text import to_system

if TYPE_CHECKING:
    from pwflow.makefile.running.children import Child
    from pwflow.store.runlog import RunLog

_FLUSH_EVERY = 0.25


class History:
    def __init__(self, is_kept: bool, keep_runs: int, goals: list[str]) -> None:
        self._is_kept = is_kept
        self._keep_runs = keep_runs
        self._goals = goals
        self.cores = 1
        self._log: RunLog | None = None
        self._began = self._flushed_at = time.monotonic()
        self._attempts: dict[Job, tuple[int, float]] = {}
        self._count = self._tasks = self._ran = 0
        self._failed: list[str] = []

    def _open(self) -> None:
        from pwflow.store.folder import FOLDER, new_run_id
        from pwflow.store.runlog import RunLog

        self._is_kept = False
        try:
            if os.stat(".").st_uid == os.geteuid():  # `sudo make install` is to leave nothing of root's
                self._log = RunLog(FOLDER, new_run_id(), self._keep_runs)
        except OSError:
            return
        self._emit("run_started", targets=list(map(to_system, self._goals[:100])))
        self._emit("planned", to_check=0, hosts=["localhost"])
        details = {"python": "", "workdir": os.getcwd(), "shared": True, "again": False}
        self._emit("host_up", host="localhost", cores=self.cores, mem=0, gpus=0, **details)

    def _emit(self, event: str, **details: Any) -> None:
        if self._log:
            self._log.write({"event": event, "time": round(time.time(), 4), **details})

    def began(self, job: Job, attempt: int) -> None:
        if self._is_kept:
            self._open()
        if self._log is None:
            return
        self._count += 1
        self._tasks += attempt == 1
        self._attempts[job] = self._count, time.monotonic()
        cores = job.properties.request.cores / CORE if job.properties else 1
        details = {"cores": cores, "reason": to_system(job.reason), "total": self._tasks}
        self._emit("attempt_started", **self._identify(job, self._count, attempt), **details)

    def ended(self, child: Child, attempt: int, again: bool, is_cancelled: bool) -> None:
        if self._log is None:
            return
        job = child.job
        number, began = self._attempts.pop(job)
        details = self._identify(job, number, attempt) | {"seconds": round(time.monotonic() - began, 4)}
        if not (child.status or child.timed_out):
            self._ran += 1
            self._emit("attempt_ended", cause="ok", **details)
            return
        place = to_system(show_place(job.place))
        details |= {"again": again, "status": child.status, "place": place, "mem": 0, "advanced": False}
        details |= {"command": to_system(" ".join(child.command.argv))[:4000]}
        details |= {"timeout": job.properties.timeout if job.properties else None}
        cause = "cancelled" if is_cancelled else "timeout" if child.timed_out else "exit"
        self._emit("attempt_ended", cause=cause, **details)
        if not (again or is_cancelled):
            self._failed.append(to_system(job.target.name))
            self._emit("task_failed", task=details["task"], place=place, cause=None, optional=job.is_optional)

    def _identify(self, job: Job, number: int, attempt: int) -> dict[str, Any]:
        return {"id": number, "task": to_system(job.target.name), "host": "localhost", "attempt": attempt}

    def flush_if_due(self) -> None:
        if self._log and time.monotonic() - self._flushed_at > _FLUSH_EVERY:
            self._flushed_at = time.monotonic()
            self._log.flush()

    def close(self, outcome: str) -> None:
        counts = {"ran": self._ran, "up_to_date": 0, "not_run": 0, "failed": self._failed, "optional_failed": []}
        self._emit("run_ended", outcome=outcome, seconds=round(time.monotonic() - self._began, 3), **counts)
        if self._log:
            self._log.close()
