"""Turns a local make's jobs into the events of a run log.

Only the outermost make keeps a log, and only if it runs a job. The log is in the user's own folder.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic, time
from typing import TYPE_CHECKING

from pwflow.config.settings import Settings
from pwflow.errors import PwflowError, show_place
from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.rules.database import Target
from pwflow.frontends.makefile.text import to_system
from pwflow.model.frontend import RuleSpec, TaskSpec
from pwflow.model.resources import CORE
from pwflow.state.lock import Lock
from pwflow.state.runlog import GraphLog, RunLog, new_run_id
from pwflow.state.terminal import cancelling_signal
from pwflow.state.user_folder import make_project_logs, project_logs

if TYPE_CHECKING:
    from pwflow.frontends.makefile.running.local import LocalAttempt
    from pwflow.state.events import AttemptEndedEvent, AttemptStartedEvent, LogEvent

_HOST = "localhost"
_LONGEST_COMMAND = 30_000


def end_log(log: RunLog, outcome: str, began: float, ran: int, failed: list[str], not_run: int) -> None:
    log.emit({
        "event": "run_ended", "outcome": outcome, "seconds": round(monotonic() - began, 3),
        "ran": ran, "up_to_date": 0, "not_run": not_run, "failed": failed, "optional_failed": [],
    })  # fmt: skip
    log.close()


class JobLog:
    """`began` is when the make started, on the monotonic clock."""

    def __init__(self, options: MakeOptions, settings: Settings, cores: int, began: float, run: str | None) -> None:
        self._options = options
        self._began = began
        self._log: RunLog | None = None
        self._due: list[Callable[[], None]] = []
        """Events are put together at the next flush. Just after a fork, each page that this touches would be copied."""
        self._held: list[LogEvent] = []
        self._unlisted: list[TaskSpec] = []
        self._task_ids: dict[Target, int] = {}
        self._attempt_ids: dict[MakeJob, tuple[int, float]] = {}  # each running job's attempt id and start
        self._attempt_count = self.task_count = self._ran = 0
        self._failed: list[str] = []
        run = run or new_run_id()
        self._lock = Lock(project_logs(), run, settings.heartbeat)  # it takes no turns, and only shows life
        self._lock.on_cancel = lambda: os.kill(os.getpid(), cancelling_signal())
        with suppress(OSError, PwflowError):
            folder = make_project_logs()
            self._lock.announce()
            self._lock.look()  # which removes the locks of killed makes
            self._log = RunLog(folder, run, settings.keep_runs)
            self._graph = GraphLog(self._log.emit)
            self._announce(self._log, cores)

    def started(self, job: MakeJob, number: int) -> None:
        self.task_count += number == 1
        self._due.append(partial(self._started, job, number, self.task_count, time(), monotonic()))

    def ended(self, attempt: LocalAttempt, again: bool, is_cancelled: bool) -> None:
        self._due.append(partial(self._ended, attempt, again, is_cancelled, time(), monotonic()))

    def _started(self, job: MakeJob, number: int, total: int, when: float, clock: float) -> None:
        command, name, now = job.by_hand, to_system(job.target.name), round(when, 4)
        if number == 1:
            rule = RuleSpec((to_system(job.place[0]), job.place[1]), job.place, to_system(job.target.label or ""))
            deps = [self._task_ids[need] for need in job.needs if need in self._task_ids]
            self._unlisted.append(TaskSpec(total - 1, name, rule, deps))
            self._task_ids.update(dict.fromkeys(job.owners, total - 1))
        self._attempt_count += 1
        self._attempt_ids[job] = self._attempt_count, clock
        event: AttemptStartedEvent = {
            "event": "attempt_started", "time": now, "node": self._task_ids[job.target.entry_of or job.target],
            "cores": job.properties.request.cores / CORE if job.properties else 1,
            "reason": to_system(job.reason), "total": total,
            "id": self._attempt_count, "task": name, "host": _HOST, "attempt": number,
        }  # fmt: skip
        if len(command) < _LONGEST_COMMAND:
            event["run"] = command
        if secrets := job.secrets_in(command):
            event["secrets"] = secrets
        self._held.append(event)

    def _ended(self, attempt: LocalAttempt, again: bool, is_cancelled: bool, when: float, clock: float) -> None:
        job, name, now = attempt.job, to_system(attempt.job.target.name), round(when, 4)
        attempt_id, began = self._attempt_ids.pop(job)
        event: AttemptEndedEvent = {
            "event": "attempt_ended", "time": now, "cause": "ok",
            "id": attempt_id, "task": name, "host": _HOST, "attempt": attempt.number,
            "seconds": round(clock - began, 4), "cpu_us": int(attempt.cpu_seconds * 1e6),
        }  # fmt: skip
        if attempt.peak_memory:
            event["peak_mem"] = attempt.peak_memory
        self._held.append(event)
        if not attempt.has_failed:
            self._ran += 1
            return
        place, timeout = to_system(show_place(job.place)), job.properties.timeout if job.properties else None
        event["cause"] = "cancelled" if is_cancelled else "timeout" if attempt.timed_out else "exit"
        event.update({"again": again, "status": attempt.status, "place": place, "mem": 0, "advanced": False})
        event.update({"command": job.by_hand[:4000], "timeout": timeout, "secrets": job.secrets_in(job.by_hand)})
        if not (again or is_cancelled):
            self._failed += [] if job.is_optional else [name]
            self._held.append({
                "event": "task_failed", "time": now, "task": name, "node": self._task_ids[job.owners[0]],
                "place": place, "cause": None, "optional": job.is_optional,
            })  # fmt: skip

    def flush(self) -> None:
        """Write what is held, with the new tasks listed before what has become of them."""
        due, self._due = self._due, []
        for note in due:
            note()
        tasks, events, self._unlisted, self._held = self._unlisted, self._held, [], []
        if self._log:
            self._graph.add(tasks)
            for event in events:
                self._log.emit(event)
            self._log.flush()

    def expect(self, total: int) -> None:
        self._due.append(lambda: self._held.append({"event": "planned", "to_check": total, "hosts": [_HOST]}))

    def close(self, outcome: str) -> None:
        self.flush()
        if self._log:
            end_log(self._log, outcome, self._began, self._ran, self._failed, not_run=0)
        self._lock.release()

    def _announce(self, log: RunLog, cores: int) -> None:
        when, goals = round(time(), 4), list(map(to_system, self._options.goals[:100]))
        log.start(goals, sys.argv[1:], self._options.assigned_values())
        log.emit({"event": "planned", "time": when, "to_check": 0, "hosts": [_HOST]})
        log.emit({
            "event": "host_up", "time": when, "host": _HOST, "cores": cores, "mem": 0, "gpus": 0,
            "python": "", "workdir": os.getcwd(), "shared": True, "again": False,
        })  # fmt: skip
        log.flush()
