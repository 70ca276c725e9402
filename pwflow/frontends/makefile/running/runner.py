"""Takes the walk's jobs as there is room for them, and sees each to its end: here, or through the dispatcher."""

from __future__ import annotations

import os
import signal
from collections import deque
from collections.abc import Callable
from functools import partial
from stat import S_ISREG
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.errors import Interrupted
from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.building.marking import TargetMarks
from pwflow.frontends.makefile.building.updating import Walk
from pwflow.frontends.makefile.names import split_member
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.rules.database import RuleDatabase, Target
from pwflow.frontends.makefile.running.local import LocalAttempt, LocalExecutor, failure_text, say
from pwflow.frontends.makefile.running.slots import JobSlots
from pwflow.remote.machine import job_id
from pwflow.remote.processes import MARK
from pwflow.remote.wire.loop import Loop, Timer
from pwflow.state.unfinished import Witness

if TYPE_CHECKING:
    from pwflow.frontends.makefile.context import MakeContext


# The files that go: what a failed recipe has half written, and intermediate files once the run is over.


def mtimes_of(job: MakeJob) -> dict[Target, int | None]:
    """Before it starts. A sibling's may not have been looked up yet."""
    return {target: target.mtime if target is job.target else _file_mtime(target.name) for target in job.files}


def _file_mtime(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns if S_ISREG(status.st_mode) else None


def put_away(job: MakeJob, before: dict[Target, int | None], how: str) -> list[str]:
    """Deletes or renames the targets that the job has changed. Returns what there is to say."""
    remarks = []
    for target, mtime in before.items():
        name, behalf = target.name, f"[{job.target.name}] " * (target is not job.target)
        if target.precious or split_member(name) or _file_mtime(name) in (None, mtime):
            continue
        try:
            if how == "rename":
                from pwflow.remote.files.aside import put_away_failed

                remarks.append(f"*** {behalf}Renaming file '{name}' to '{put_away_failed(name, name, replace=False)}'")
            else:
                remarks.append(f"*** {behalf}Deleting file '{name}'")
                os.unlink(name)
        except OSError as error:
            remarks.append(f"unlink: {name}: {error.strerror}")
    return remarks


_LOG_DELAY = 0.25
_POLL_SECONDS = 0.05
_NOTICE = 0.5
"""A scheduler signals a job's processes one by one, so a recipe may exit on its signal this long before we get ours."""
_MOST_IN_ONE_TURN = 200
_MOST_SUBMAKES = 16
"""On a cluster they only read and wait, so they take no core. They do take memory."""


class _Running:
    child: LocalAttempt | None = None
    timer: Timer | None = None
    tries = 1

    def __init__(self, job: MakeJob, mark: str) -> None:
        self.mark = mark
        self.began = monotonic()
        self.before = mtimes_of(job)


class JobRunner:
    """For one walk."""

    def __init__(
        self,
        context: MakeContext,
        options: MakeOptions,
        database: RuleDatabase,
        marks: TargetMarks,
        before_complaint: Callable[[MakeJob], object],
    ) -> None:
        self._context = context
        self._printer = context.printer
        self._settings = context.settings
        self._options = options
        self._database = database
        self._marks = marks
        self._before_complaint = before_complaint
        jobs = 1 if options.jobs is None else options.jobs
        self._is_serial = database.serial or (jobs == 1 and not context.jobserver)
        self._slots = JobSlots(jobs, context.jobserver, options.load, dict(context.settings.limit))
        self._running: dict[MakeJob, _Running] = {}
        self._outer_marks = "".join(mark + " " for mark in os.environ.get(MARK, "").split())
        self._submakes = 0
        self._waiting: MakeJob | None = None
        self._blocked: list[MakeJob] = []
        """They wait for the recipes of other makes."""
        self._is_in_batch_job = bool(job_id())
        self._in_doubt: deque[tuple[float, MakeJob]] = deque()
        """What has just succeeded here in a batch job, each with the time until which a signal undoes that."""
        self._signal: int | None = None
        self._has_stopped = False
        self.is_aborted = False
        """A mistake has ended it, and has been reported."""

    def run(self, walk: Walk, first: MakeJob) -> None:
        self._walk, self._waiting, self._loop = walk, first, Loop()
        self._link = self._context.link(self._loop, self._ended) if self._context.has_cluster else None
        self._children = LocalExecutor(self._loop, self._printer, self._options, self._child_ended)
        warnings = (signal.SIGUSR1, signal.SIGUSR2) if self._link or self._is_in_batch_job else ()  # of the job's end
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, *warnings):
            if signal.getsignal(number) != signal.SIG_IGN:
                self._loop.on_signal(number, partial(self._interrupt, number))
        self._children.handed_down = self._context.handed_down()
        if self._context.is_outermost and not self._options.is_pretending:
            self._context.witness = self._context.witness or Witness(self._context.unfinished.run)
        self._write_log()
        try:
            while (has_more := self._feed()) or self._running or self._blocked:
                self._wait(0 if has_more else _LOG_DELAY)
            self._await_notice()
        finally:
            self._slots.lacks_tokens = False
            self._slots.return_spare_tokens()
            if self._link:
                self._link.detach()
            self._loop.close()
        if self._signal:
            raise Interrupted(self._signal)

    def _wait(self, timeout: float) -> None:
        jobserver, wants_token = self._slots.jobserver, self._slots.lacks_tokens
        self._slots.return_spare_tokens()
        # A token comes back only when a job ends, and our own jobs' ends wake the loop anyway.
        if jobserver and wants_token:
            self._loop.on_readable(jobserver.read_fd, lambda: None)
        self._loop.turn(timeout)
        if jobserver and wants_token:
            self._loop.on_readable(jobserver.read_fd, None)

    def _await_notice(self) -> None:
        while self._in_doubt and (left := max(until for until, _ in self._in_doubt) - monotonic()) > 0:
            self._loop.turn(left)

    def _write_log(self) -> None:
        self._context.recorder.flush()
        if self._context.witness:
            self._context.witness.touch()
        if self._waiting and self._running:  # a make within a running recipe may be waiting for that file
            self._marks.suspend(self._waiting)
        self._loop.call_later(_LOG_DELAY, self._write_log)

    def _feed(self) -> bool:
        """Returns whether it has only paused, to let the loop turn."""
        try:
            for _ in range(_MOST_IN_ONE_TURN):
                if self._walk.is_stopped or (self._is_serial and (self._running or self._blocked)):
                    break
                job = self._waiting = self._waiting or self._walk.next_job()
                if job is None or not (job.must_wait or self._has_room(job)):
                    break
                self._waiting = None
                if job.must_wait or not self._marks.resume(job):
                    self._block(job)
                else:
                    self._start(job)
            else:
                return True
        except (MakeError, RecursionError) as error:
            self._printer.report(error)
            self.is_aborted = self._walk.is_stopped = True
        if self._walk.is_stopped and not self._has_stopped:
            self._stop()
        return False

    def _block(self, job: MakeJob) -> None:
        job.must_wait = True
        self._slots.give_back(job)
        if job.held:
            job.held.release(self._printer)
        if not self._blocked:
            self._poll_later()
        self._blocked.append(job)

    def _poll_later(self) -> None:
        """The pause varies, so that two makes which have both stepped back do not meet again."""
        self._loop.call_later(_POLL_SECONDS * (1 + os.urandom(1)[0] / 255 + len(self._blocked) / 20), self._poll)

    def _poll(self) -> None:
        blocked, self._blocked = self._blocked, []
        for job in blocked:
            if self._marks.may_try_again(job):
                self._walk.resume(job)
            else:
                self._blocked.append(job)
        if self._blocked:
            self._poll_later()

    def _stays_here(self, job: MakeJob) -> bool:
        return self._link is None or (job.runs_make and not job.properties)

    def _has_room(self, job: MakeJob) -> bool:
        if self._link is None:
            return self._slots.take(job)
        is_crowded = self._stays_here(job) and self._submakes >= _MOST_SUBMAKES
        return not is_crowded and len(self._running) < self._context.most_dispatched

    def _start(self, job: MakeJob) -> None:
        mark = self._marks.start(job, self._stays_here(job))
        running = self._running[job] = _Running(job, mark)
        marks = self._outer_marks + mark
        if self._link and not self._stays_here(job):
            self._printer.enter()
            self._link.submit(job, marks, self._options)
            return
        job.environment[MARK.encode()] = os.fsencode(marks)
        if self._link:
            job.environment |= self._link.invitation
        self._submakes += 1
        self._attempt(job, running)

    def _attempt(self, job: MakeJob, running: _Running) -> None:
        child = running.child = LocalAttempt(job, running.mark)
        if job.properties and job.properties.timeout:
            running.timer = self._loop.call_later(job.properties.timeout, lambda: self._time_out(child))
        self._context.recorder.began(job, running.tries)
        self._children.start(child)

    def _time_out(self, child: LocalAttempt) -> None:
        child.timed_out = True
        self._terminate(child, signal.SIGTERM)

    def _terminate(self, child: LocalAttempt, number: int, has_got_it: bool = False) -> None:
        child.stopped_by = number
        if not has_got_it:
            child.signal(number)
        self._loop.call_later(self._settings.grace, lambda: child.signal(signal.SIGKILL))

    def _child_ended(self, child: LocalAttempt) -> None:
        job, running = child.job, self._running[child.job]
        if running.timer:
            running.timer.cancel()
        if child.stopped_by:
            child.signal(signal.SIGKILL)  # nothing that it started may go on writing
        retries = job.properties.retry if job.properties and job.properties.retry is not None else self._settings.retry
        failed = bool(child.status or child.timed_out)
        again = failed and running.tries <= (retries or 0) and not (self._walk.is_stopped or job.runs_make)
        self._context.recorder.ended(child, again, is_cancelled=bool(self._signal))
        if failed and self._options.question and child.command.recursive and child.status == 1:
            failed, job.has_more = False, True
        if failed and not job.is_optional:
            self._before_complaint(job)
            cause = f"Timed out after {job.properties.timeout:g} s" if child.timed_out else failure_text(child.status)
            text = f"{child.command.describe(job.target.name)} {cause}"
            if self._signal:
                self._put_away(job, running, was_killed=True)
            say(self._printer, job, f"{text} (trying again)" if again else f"*** {text}")
        if again:
            self._put_away(job, running, was_killed=child.status < 0)
            child.signal(signal.SIGKILL)
            self._marks.clear_for_retry(job)
            running.tries += 1
            self._attempt(job, running)
        else:
            self._submakes -= 1
            if self._is_in_batch_job and not failed and job.claim:
                self._doubt(job, running)
            self._ended(job, not failed, was_killed=child.status < 0 or bool(self._signal))

    def _doubt(self, job: MakeJob, running: _Running) -> None:
        """A short recipe is unlikely to have met the signal, and nested makes are many, so those wait less."""
        now = monotonic()
        while self._in_doubt and self._in_doubt[0][0] < now:
            self._in_doubt.popleft()
        seconds = (now - running.began) / (1 if self._context.is_outermost else 10)
        self._in_doubt.append((now + min(_NOTICE, seconds), job))

    def _ended(self, job: MakeJob, succeeded: bool | None, was_killed: bool = False) -> None:
        """`succeeded` is None for a job that never began."""
        running = self._running.pop(job)
        self._slots.give_back(job)
        if succeeded is False:
            self._put_away(job, running, was_killed)
        if job.held:
            job.held.release(self._printer)
        job.succeeded = bool(succeeded)
        self._marks.end(job, succeeded, was_killed)
        self._walk.job_ended(job)

    def _put_away(self, job: MakeJob, running: _Running, was_killed: bool) -> None:
        how = "delete" if was_killed or self._database.delete_on_error else self._settings.failed_target
        for remark in put_away(job, running.before, how) if how != "leave" else ():
            say(self._printer, job, remark)

    @property
    def _is_killing(self) -> bool:
        return self._has_stopped and self._settings.on_failure == "kill"

    def _stop(self) -> None:
        self._has_stopped, self._slots.lacks_tokens = True, False
        self._blocked.clear()
        if self._waiting:
            self._marks.end(self._waiting, None)
            self._waiting = None
        if self._link:
            self._link.withdraw(kill=self._is_killing or bool(self._signal))
        if self._is_killing:
            for running in self._running.values():
                if running.child:
                    self._terminate(running.child, signal.SIGTERM)
        elif self._running and not self._signal:
            self._printer.complain("*** Waiting for unfinished jobs....")

    def _interrupt(self, number: int) -> None:
        if self._signal:
            return
        self._signal = number
        self._walk.is_stopped, self._has_stopped = True, False
        while self._in_doubt:
            until, job = self._in_doubt.pop()
            if monotonic() < until:
                self._marks.revoke(job)
        is_known_to_all = number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()
        for running in self._running.values():
            if running.child:
                self._terminate(running.child, number, has_got_it=is_known_to_all)


def _is_in_foreground() -> bool:
    """A key that is pressed on the terminal signals the whole process group."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
