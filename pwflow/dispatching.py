"""One run of a Makefile on a cluster, from the lock to the end of the log: a master that serves one or more makes.

This is the counterpart of `running.py`. It runs in the dispatcher, a process that the outermost make forks.
"""

from __future__ import annotations

import gc
import os
import signal
import sys
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.cluster.spec import Cluster
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.running.frontend import MakeFrontEnd
from pwflow.frontends.makefile.running.recording import end_log
from pwflow.frontends.makefile.text import to_system
from pwflow.master.master import Master
from pwflow.state import FOLDER
from pwflow.state.claims import hide_from_git, remove_if_unused
from pwflow.state.folder import StateFolder
from pwflow.state.terminal import Terminal, cancelling_signal
from pwflow.views.console import Console
from pwflow.views.failures import cause_of
from pwflow.views.progress import Progress

if TYPE_CHECKING:
    from pwflow.state.events import LogEvent


def check_cluster(cluster: Cluster, settings: Settings) -> None:
    if cluster.storage == "staged":
        reason = "a Makefile's recipes do not declare all their files"
        raise PwflowError(f"staged storage needs a Workflowfile, since {reason}")
    if settings.partition:
        raise PwflowError("--partition needs a Workflowfile, since a Makefile's graph is found as the run goes")


def serve(cluster: Cluster, settings: Settings, options: MakeOptions, leaving: Terminal | None, listener: int) -> int:
    """Returns the exit status. `leaving` is the terminal of a make with `--detach`."""
    gc.freeze()
    gc.enable()
    console = Console()
    try:
        with StateFolder(
            settings.heartbeat, lambda text: console.say("pwflow: " + text), True, leaving.run if leaving else None
        ) as folder:
            folder.lock.on_cancel = partial(os.kill, os.getppid(), cancelling_signal())
            folder.is_detached, folder.is_for_make = bool(leaving), True
            hide_from_git(FOLDER)
            # A recipe need not name its files, so nothing would show that it has run in another copy of the project.
            cluster = cluster._replace(must_share=True)
            # Each make decides for itself what a failure stops.
            dispatcher = _Dispatcher(cluster, settings._replace(on_failure="continue"), folder, console)
            console.detach()
            dispatcher.run(options, leaving, listener)
        remove_if_unused(FOLDER)
    except PwflowError as error:
        console.say(f"pwflow: {error}")
        return 2
    finally:
        console.close(2.0)
    return 0


class _Dispatcher:
    def __init__(self, cluster: Cluster, settings: Settings, folder: StateFolder, console: Console) -> None:
        self._hosts = [spec.name for spec in cluster.hosts]
        self._log = folder.open_log(settings.keep_runs)
        self._log.listener = self._show
        self._progress = Progress(console, silent=True)
        in_own_job = {spec.name for spec in cluster.hosts if spec.launcher == "srun"}
        self._front = front = MakeFrontEnd(folder, settings, in_own_job)
        front.on_total = lambda total: self._log.emit({"event": "planned", "to_check": total, "hosts": self._hosts})
        make_ignores_ctrl_c = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
        front.master = Master(front, cluster, settings, folder, front, self._emit, self._log.flush)
        if make_ignores_ctrl_c:  # a master catches it even then, and would stop the jobs of a make that goes on
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        self._make_pid = os.getppid()
        self._last_failures: dict[str, str] = {}
        self._credentials: dict[int, dict[str, str]] = {}  # the credentials of each attempt that has any, by its id

    def run(self, options: MakeOptions, leaving: Terminal | None, listener: int) -> None:
        master, log, began = self._front.master, self._log, monotonic()
        self._front.asked = options.files, sorted(options.goals), options.assignments
        log.start(list(map(to_system, options.goals)), sys.argv[1:], options.assigned_values(), pid=self._make_pid)
        log.emit({"event": "planned", "to_check": 0, "hosts": self._hosts})
        if leaving:
            log.flush()
            leaving.release_parent()
        self._front.listen(listener)
        try:
            if error := master.run().error:
                raise error
        finally:
            outcome = self._front.close()
            report = master.report()
            not_run = max(0, report.due - len(report.ran) - len(report.failed))
            end_log(log, "interrupted" if report.signal else outcome, began, len(report.ran), [*report.failed], not_run)

    def _emit(self, event: LogEvent) -> None:
        """Log a job's bare commands in place of its script, and have the makefile's credentials masked."""
        if event["event"] == "attempt_started":
            job = self._front.jobs[event["node"]]
            if "taken_from" in event:
                self._front.running[event["id"]] = job
            if "run" in event:
                event["run"] = job.by_hand
            if job.credentials:
                self._credentials[event["id"]] = job.credentials
        if event["event"] == "attempt_started" or event["event"] == "attempt_ended" or event["event"] == "output":
            running = self._front.running.get(event["id"])  # output may come before the attempt's start is logged
            if credentials := running.credentials if running else self._credentials.get(event["id"]):
                event["secrets"] = {**event.get("secrets", {}), **credentials}
        self._log.emit(event)

    def _show(self, event: LogEvent) -> None:
        """A job's script reports its own failure as make would, so only the host and other causes are added."""
        if event["event"] == "interrupted":
            self._interrupt_make(event["signal"])
        if event["event"] == "attempt_ended" and not event.get("again", True) and "command" in event:
            self._last_failures[event["task"]] = f" on {event['host']}: {cause_of(event)}"
        elif event["event"] == "task_failed":
            job, how = self._front.jobs[event["node"]], self._last_failures.pop(event["task"], None)
            job.make.say(job, "failed" + (how or f": {event['cause'] or 'it was stopped'}"))
        elif event["event"] != "run_ended":
            self._progress.show(event)

    def _interrupt_make(self, number: int) -> None:
        """Only this process learns that a batch job is ending, whereas a terminal signals the make as well."""
        is_alive = self._front.has_outermost_make and os.getppid() == self._make_pid
        if is_alive and number not in (signal.SIGINT, signal.SIGHUP):
            os.kill(self._make_pid, signal.SIGTERM)
