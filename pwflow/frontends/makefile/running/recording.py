"""The run log of a make that runs its jobs itself. Only the outermost make keeps one, and only if it runs a job."""

from __future__ import annotations

import os
import re
import sys
import time
from stat import S_ISVTX, S_IWGRP
from typing import TYPE_CHECKING, Any

from pwflow.errors import show_place
from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.rules.database import Target
from pwflow.frontends.makefile.text import to_system
from pwflow.model.grouping import Grouping
from pwflow.model.resources import CORE

if TYPE_CHECKING:
    from pwflow.frontends.makefile.running.local import LocalAttempt
    from pwflow.state.runlog import RunLog

_LONGEST_COMMAND = 30_000
_FIRST_FLUSH = 1.0
"""Phony recipes alone get no log for so many seconds, so that a `dist` in a fresh folder packs none."""
_PACKS = r"\b(g?tar|zip|rsync)\b"
"""Nor is the log begun while such a program runs. tar fails if the folder changes under it."""


def assigned_values(options: MakeOptions) -> dict[str, str]:
    """Those of the command line, which are exported like the environment's."""
    pairs = (to_system(text).partition("=") for text in options.assignments)
    return {name.strip(":+?! "): value for name, _, value in pairs}


def _secrets_in(command: str, job: MakeJob) -> dict[str, dict[str, str]]:
    """A makefile may export hundreds of variables, and the log's own search for each is slow."""
    secrets = {name: value for name, value in job.secrets.items() if value.strip("'\"\\ ")[:3] in command}
    return {"secrets": secrets} if secrets else {}


class Recorder:
    def __init__(self, is_kept: bool, keep_runs: int, options: MakeOptions) -> None:
        self._is_kept = is_kept
        self._keep_runs = keep_runs
        self._goals = options.goals
        self._assigned = assigned_values(options)
        self.cores = 1
        self._log: RunLog | None = None
        self._began = time.monotonic()
        self._grouping = Grouping()
        self._nodes: dict[Target, int] = {}
        self._unlisted: list[tuple[MakeJob, list[int]]] = []
        self._attempts: dict[MakeJob, tuple[dict[str, Any], float]] = {}
        self._attempt_count = self._task_count = self._ran = 0
        self._failed: list[str] = []
        self._held: list[Any] = []
        self._packing: set[MakeJob] = set()
        self._opening: list[Any] = []

    def _open(self) -> None:
        from pwflow.state.claims import keeping_mtime
        from pwflow.state.folder import FOLDER, hide_from_git, new_run_id
        from pwflow.state.runlog import RunLog

        self._is_kept = False
        try:
            folder = os.stat(".")
            is_shared = folder.st_mode & (S_IWGRP | S_ISVTX) == S_IWGRP and os.geteuid() != 0
            if folder.st_uid == os.geteuid() or is_shared:  # `sudo make install` is to leave nothing of root's
                with keeping_mtime("."):
                    self._log = RunLog(FOLDER, new_run_id(), self._keep_runs)
                hide_from_git()
        except OSError:
            return
        self.flush()

    def _announce(self) -> None:
        from pwflow.state.lock import machine_id

        owner = {"pid": os.getpid(), "machine": machine_id(), "arguments": sys.argv[1:], "secrets": self._assigned}
        self._emit("run_started", targets=list(map(to_system, self._goals[:100])), **owner)
        self._emit("planned", to_check=0, hosts=["localhost"])
        details = {"python": "", "workdir": os.getcwd(), "shared": True, "again": False}
        self._emit("host_up", host="localhost", cores=self.cores, mem=0, gpus=0, **details)
        self._opening, self._held = self._held, []

    def _emit(self, event: str, **details: Any) -> None:
        self._held.append({"event": event, "time": round(time.time(), 4), **details})

    def began(self, job: MakeJob, attempt: int) -> None:
        if self._is_kept and not self._attempt_count:
            self._announce()
        command = job.by_hand
        if self._is_kept and re.search(_PACKS, command):
            self._packing.add(job)
        if self._is_kept and job.files and not self._packing:
            self._open()
        if not (self._is_kept or self._log):
            return
        if attempt == 1:
            self._unlisted.append((job, [self._nodes[need] for need in job.needs if need in self._nodes]))
            self._nodes.update(dict.fromkeys(job.owners, self._task_count))
            self._task_count += 1
        self._attempt_count += 1
        names = {"id": self._attempt_count, "task": to_system(job.target.name), "host": "localhost", "attempt": attempt}
        self._attempts[job] = names, time.monotonic()
        self._emit(
            "attempt_started",
            node=self._nodes[job.owners[0]],
            cores=job.properties.request.cores / CORE if job.properties else 1,
            reason=to_system(job.reason),
            total=self._task_count,
            **_secrets_in(command, job),
            **names,
            **({"run": command} if len(command) < _LONGEST_COMMAND else {}),
        )

    def ended(self, child: LocalAttempt, again: bool, is_cancelled: bool) -> None:
        if not (self._is_kept or self._log):
            return
        job = child.job
        self._packing.discard(job)
        names, began = self._attempts.pop(job)
        details = names | {"seconds": round(time.monotonic() - began, 4), "cpu_us": int(child.cpu_seconds * 1e6)}
        if child.peak_memory:
            details["peak_mem"] = child.peak_memory
        if not (child.status or child.timed_out):
            self._ran += 1
            self._emit("attempt_ended", cause="ok", **details)
            return
        place = to_system(show_place(job.place))
        details |= {"again": again, "status": child.status, "place": place, "mem": 0, "advanced": False}
        details |= {"command": job.by_hand[:4000], "timeout": job.properties.timeout if job.properties else None}
        details |= _secrets_in(job.by_hand, job)
        cause = "cancelled" if is_cancelled else "timeout" if child.timed_out else "exit"
        self._emit("attempt_ended", cause=cause, **details)
        if not (again or is_cancelled):
            self._failed += [] if job.is_optional else [names["task"]]
            node = self._nodes[job.owners[0]]
            self._emit("task_failed", task=names["task"], node=node, place=place, cause=None, optional=job.is_optional)

    def flush(self) -> None:
        """The new tasks are listed all at once, before what has become of them."""
        if (
            self._is_kept
            and self._attempt_count
            and not self._packing
            and time.monotonic() > self._began + _FIRST_FLUSH
        ):
            self._open()
        if self._log is None:
            return
        later, self._held, self._opening = self._held, self._opening, []
        if self._unlisted:
            self._list_tasks()
        for event in self._held + later:
            self._log.emit(event)
        self._held.clear()
        self._log.flush()

    def _list_tasks(self) -> None:
        (jobs, needs), self._unlisted = zip(*self._unlisted, strict=True), []
        grouping, known = self._grouping, len(self._grouping.labels)
        rules = grouping.add(
            [job.place for job in jobs], [to_system(job.target.label or job.target.name) for job in jobs]
        )
        examples = dict(zip(rules, jobs, strict=True))
        for rule in range(known, len(grouping.labels)):
            place = "" if rule in grouping.by_name else to_system(show_place(examples[rule].place))
            self._emit("rule", rule=rule, label=grouping.labels[rule], place=place)
        self._emit("tasks", first=self._task_count - len(jobs), rules=rules, needs=needs)

    def close(self, outcome: str) -> None:
        if self._is_kept and self._attempt_count:
            self._open()
        if self._log:
            counts = {"ran": self._ran, "up_to_date": 0, "not_run": 0, "failed": self._failed, "optional_failed": []}
            self._emit("run_ended", outcome=outcome, seconds=round(time.monotonic() - self._began, 3), **counts)
            self.flush()
            self._log.close()
