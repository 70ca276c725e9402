"""Takes the walk's jobs as slots become free, and sees each to its end: on this machine, or through the dispatcher.

A make's graph is not known ahead, and its capacity is a pipe that other programs share. So the walk is asked for one
job at a time, and there is no queue to schedule. On a cluster, the dispatcher's scheduler places and retries the jobs.
"""

from __future__ import annotations

import os
import re
import signal
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from stat import S_ISREG
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.errors import Interrupted
from pwflow.frontends.makefile.building.jobs import MakeJob
from pwflow.frontends.makefile.building.updating import Remaker
from pwflow.frontends.makefile.context import Jobserver, MakeContext
from pwflow.frontends.makefile.names import split_member
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.running.local import LocalAttempt, LocalExecutor
from pwflow.model.resources import CORE, Request
from pwflow.remote import machine
from pwflow.remote.processes import MARK
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    from pwflow.state.claims import ClaimEnding

_LOG_DELAY = 0.25
_COUNT_AFTER = 1.0  # nobody asks how far a shorter run has got
_POLL_SECONDS = 0.05
_SIGNAL_LAG = 0.5
"""A batch system signals a job's processes one by one, so a recipe may exit on its signal this long before ours."""
_MOST_IN_ONE_TURN = 200
_LAUNCHER = (
    r"(?<![\w.-])(srun|mpirun|mpiexec|qrsh|blaunch|pbsdsh|aprun|jsrun|ibrun)(\.(hydra|mpich|openmpi))?(?![\w./-])"
)
_MOST_SUBMAKES = 16  # on a cluster, nested makes only read and wait, so they take memory but no core
_PLAIN = Request()
_FEW_JOBS = 8  # this many jobs fit any usable limit on files and processes, so the limits are looked up only for more
_LOAD_OF_A_NEW_JOB = 0.25  # for each job of the last second, since the kernel's load average lags by seconds


class _Running:
    """A job from its start to the end of its last attempt."""

    attempt: LocalAttempt | None = None

    def __init__(self, job: MakeJob) -> None:
        self.began = monotonic()
        # A sibling's mtime may not have been looked up yet.
        self.mtimes = {made: made.mtime if made is job.target else _file_mtime(made.name) for made in job.files}


class JobRunner:
    """Runs the jobs of one walk."""

    def __init__(self, context: MakeContext, remaker: Remaker) -> None:
        self._options = options = remaker.options
        context.prepare_for_jobs(options, remaker.database.names_software)
        self._context = context
        self._printer = context.printer
        self._settings = settings = context.settings
        self._client = context.client
        self._remaker = remaker
        self._walk = remaker.walk
        self._marks = remaker.marks
        self._loop = Loop()
        self._executor = LocalExecutor(self._loop, context, options, self._attempt_ended)
        jobs = 1 if options.jobs is None else options.jobs
        self._is_serial = remaker.database.serial or (jobs == 1 and not context.jobserver)
        self._slots = JobSlots(jobs, context.jobserver, options.load, dict(settings.limit))
        self._outer_tags = "".join(tag + " " for tag in os.environ.get(MARK, "").split())
        self._running: dict[MakeJob, _Running] = {}
        self._local_count = 0
        self._next: MakeJob | None = None  # the job that the walk has handed out, and that waits for a slot
        self._blocked: list[MakeJob] = []  # the jobs that wait for other recipes to finish with their files
        self._is_in_batch_job = bool(machine.job_id())
        self._in_doubt: deque[tuple[float, MakeJob]] = deque()
        """In a batch job, the latest successes, each with the time until which a signal undoes it."""
        self._signal: int | None = None
        self._has_stopped = self._has_run_locally = False
        self.is_aborted = False  # an error in the makefiles has ended the walk, and has been reported

    def run(self, first: MakeJob) -> None:
        """Raises Interrupted after a signal, once every job has ended."""
        self._next = first
        if self._client:
            self._client.attach(self._loop, self._job_ended)
        time_is_up = (signal.SIGUSR1, signal.SIGUSR2) if self._client or self._is_in_batch_job else ()
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, *time_is_up):
            if signal.getsignal(number) != signal.SIG_IGN:
                self._loop.on_signal(number, partial(self._interrupt, number))
        self._tick()
        try:
            while (has_more := self._start_jobs()) or self._running or self._blocked:
                self._slots.turn(self._loop, 0 if has_more else _LOG_DELAY)
            while self._in_doubt and (left := max(until for until, _ in self._in_doubt) - monotonic()) > 0:
                self._loop.turn(left)
        finally:
            self._slots.lacks_tokens = False
            self._slots.return_spare_tokens()
            if self._client:
                self._client.detach()
            self._loop.close()
        if self._signal:
            raise Interrupted(self._signal)

    def count_later(self, count_ahead: Callable[[], int]) -> None:
        """Have a fork work out the run's total for --status. `count_ahead` gives the jobs that have yet to end."""
        if self._context.is_outermost:
            self._loop.call_later(_COUNT_AFTER, partial(self._count, count_ahead))

    def _count(self, count_ahead: Callable[[], int]) -> None:
        sink = self._client or self._context.log
        if sink is None or (self._client and self._has_run_locally):  # a cluster's log has nested makes' jobs too
            return

        def take_total() -> None:
            if total := int(os.read(read_fd, 32) or 0):
                sink.expect(total)
            self._loop.on_readable(read_fd, None)
            os.close(read_fd)

        with suppress(OSError):
            read_fd, write_fd = os.pipe()
            if not os.fork():
                try:
                    os.dup2(write_fd, 0)
                    for fd in (1, 2):
                        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)
                    os.closerange(3, machine.file_limit())  # others take the closing of some as the make's end
                    os.write(0, b"%d" % (sink.task_count - len(self._running) + count_ahead()))
                finally:
                    os._exit(0)
            os.close(write_fd)
            self._loop.on_readable(read_fd, take_total)

    def _tick(self) -> None:
        if self._context.log:
            self._context.log.flush()
        if self._context.witness:
            self._context.witness.touch()
        if self._next and self._running:  # a make within a running recipe may be waiting for that job's file
            self._marks.suspend(self._next)
        self._loop.call_later(_LOG_DELAY, self._tick)

    def _start_jobs(self) -> bool:
        """Returns True if more jobs may be ready, and it has only paused to let the loop turn."""
        try:
            for _ in range(_MOST_IN_ONE_TURN):
                if self._walk.is_stopped or (self._is_serial and (self._running or self._blocked)):
                    break
                job = self._next = self._next or self._walk.next_job()
                if job is None or not (job.must_wait or self._take_slot(job)):
                    break
                self._next = None
                if job.must_wait or not self._marks.may_start(job):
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

    def _is_local(self, job: MakeJob) -> bool:
        return self._client is None or (not job.properties and (job.runs_make or self._launches(job)))

    def _launches(self, job: MakeJob) -> bool:
        """Whether the job starts processes in the batch job by itself. It needs all that make's own place gives it."""
        return self._is_in_batch_job and any(re.search(_LAUNCHER, " ".join(each.argv)) for each in job.commands)

    def _take_slot(self, job: MakeJob) -> bool:
        dispatch = self._context.dispatch
        if dispatch is None or (self._launches(job) and self._is_local(job)):
            return self._slots.take(job)
        if dispatch.is_limited:
            return self._slots.take(job, self._is_local(job))
        is_crowded = self._is_local(job) and self._local_count >= _MOST_SUBMAKES
        return not is_crowded and len(self._running) < self._context.most_dispatched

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

    def _start(self, job: MakeJob) -> None:
        is_local, own = self._is_local(job), job.properties
        if is_local and own and (own.software or own.container) and not self._options.is_pretending:
            raise MakeError("write 'software=' or 'container=' in the comment itself, not in a variable", job.place)
        tag = self._marks.start(job, is_local)
        self._running[job] = _Running(job)
        if self._client and not is_local:
            self._printer.enter()
            self._client.submit(job, self._outer_tags + tag, self._options)
            return
        job.environment[MARK.encode()] = os.fsencode(self._outer_tags + tag)
        if self._client:
            job.environment |= self._client.variables
        elif self._remaker.database.leases_gpus and not (job.runs_make or (own and own.request.gpus)):
            job.environment[b"CUDA_VISIBLE_DEVICES"] = b""
        self._local_count += 1
        self._has_run_locally = True
        self._start_attempt(LocalAttempt(job, tag, 1))

    def _start_attempt(self, attempt: LocalAttempt) -> None:
        self._running[attempt.job].attempt = attempt
        if self._context.log:
            self._context.log.started(attempt.job, attempt.number)
        self._executor.start(attempt)

    def _attempt_ended(self, attempt: LocalAttempt) -> None:
        job, failed = attempt.job, attempt.has_failed
        retries = job.properties.retry if job.properties and job.properties.retry is not None else self._settings.retry
        again = failed and attempt.number <= (retries or 0) and not (self._walk.is_stopped or job.runs_make)
        if self._context.log:
            self._context.log.ended(attempt, again, is_cancelled=bool(self._signal))
        if failed and self._options.question and attempt.command.recursive and attempt.status == 1:
            failed, job.has_more = False, True
        if failed and not job.is_optional:
            self._remaker.before_complaint(job)
            if self._signal:
                self._put_away(job, was_killed=True)
            text = attempt.describe_failure() + f" shuffle={self._options.shuffle}" * bool(self._options.shuffle)
            self._printer.complain_in(job.held, f"{text} (trying again)" if again else f"*** {text}")
        if again:
            self._put_away(job, was_killed=attempt.status < 0)
            attempt.signal(signal.SIGKILL)
            for mark in job.claim.held_marks if job.claim else ():
                mark.start_attempt(is_repeat=True)
            self._start_attempt(LocalAttempt(job, attempt.tag, attempt.number + 1))
            return
        self._local_count -= 1
        if self._is_in_batch_job and not failed and job.claim:
            self._doubt(job)
        was_killed = attempt.status < 0 or self._signal
        self._job_ended(job, "succeeded" if not failed else "killed" if was_killed else "failed")

    def _doubt(self, job: MakeJob) -> None:
        """Keep a success open to a late signal: for as long as the job ran, or a tenth of that in a nested make."""
        now = monotonic()
        while self._in_doubt and self._in_doubt[0][0] < now:
            self._in_doubt.popleft()
        seconds = (now - self._running[job].began) / (1 if self._context.is_outermost else 10)
        self._in_doubt.append((now + min(_SIGNAL_LAG, seconds), job))

    def _job_ended(self, job: MakeJob, ending: ClaimEnding) -> None:
        if ending in ("failed", "killed"):
            self._put_away(job, was_killed=ending == "killed")
        del self._running[job]
        self._slots.give_back(job)
        if job.held:
            job.held.release(self._printer)
        job.succeeded = ending == "succeeded"
        self._marks.end(job, ending)
        self._walk.job_ended(job)

    def _put_away(self, job: MakeJob, was_killed: bool) -> None:
        """Delete or rename the targets that a failed job has changed, if make or the settings call for that."""
        how = "delete" if was_killed or self._remaker.database.delete_on_error else self._settings.failed_target
        say = partial(self._printer.complain_in, job.held)
        for target, mtime in self._running[job].mtimes.items() if how != "leave" else ():
            name, behalf = target.name, f"[{job.target.name}] " * (target is not job.target)
            if target.precious or split_member(name) or _file_mtime(name) in (None, mtime):
                continue
            try:
                if how == "rename":
                    from pwflow.remote.files.aside import put_away_failed

                    say(f"*** {behalf}Renaming file '{name}' to '{put_away_failed(name, name, replace=False)}'")
                else:
                    say(f"*** {behalf}Deleting file '{name}'")
                    os.unlink(name)
            except OSError as error:
                say(f"unlink: {name}: {error.strerror}")

    def _stop(self) -> None:
        """Start nothing more, since the walk has stopped."""
        self._has_stopped, self._slots.lacks_tokens = True, False
        self._blocked.clear()
        if self._next:
            self._marks.end(self._next, "withdrawn")
            self._next = None
        kills = self._settings.on_failure == "kill"
        if self._client:
            self._client.withdraw(kill=kills or bool(self._signal))
        if kills:
            self._stop_attempts(signal.SIGTERM)
        elif self._running and not self._signal:
            self._printer.complain("*** Waiting for unfinished jobs....")

    def _interrupt(self, number: int) -> None:
        if self._signal:
            return
        self._signal = number
        self._walk.is_stopped, self._has_stopped = True, False
        while self._in_doubt:
            until, job = self._in_doubt.pop()
            if monotonic() < until:  # its success may have been an exit on this signal
                self._marks.end(job, "killed")
        self._stop_attempts(number, have_got_it=number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground())

    def _stop_attempts(self, number: int, have_got_it: bool = False) -> None:
        for running in self._running.values():
            if running.attempt:
                self._executor.stop(running.attempt, number, have_got_it)


def _file_mtime(path: str) -> int | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_mtime_ns if S_ISREG(status.st_mode) else None


def _is_in_foreground() -> bool:
    """Whether a key pressed on the terminal signals our whole process group."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class JobSlots:
    """Decides whether one more job may start on this machine: by -j, by -l, and by its `# pwflow:` comment."""

    def __init__(self, jobs: int, jobserver: Jobserver | None, load: float | None, limits: dict[str, int]) -> None:
        """`jobs` is 0 for no limit."""
        self._jobserver = jobserver
        self._jobs = jobs
        self._load = load
        self._limits = limits
        self._taken: dict[MakeJob, tuple[Request, list[str]]] = {}
        self._cores = self._mem = 0
        self._units: Counter[str] = Counter()
        self._is_exclusive = False
        self._recent_starts: deque[float] = deque()
        self.lacks_tokens = False

    @cached_property
    def _memory(self) -> int:
        return machine.usable_memory()

    @cached_property
    def _free_gpus(self) -> list[str]:
        return machine.usable_gpus()

    @cached_property
    def _most_jobs(self) -> int:
        """The bound from open files, of which -O takes two a job, and from processes, about four a job."""
        return min((machine.file_limit() - 32) // 2, machine.spare_processes() // 4 + _FEW_JOBS)

    def take(self, job: MakeJob, is_here: bool = True) -> bool:
        """Take a slot if one is free. A job that asks for more than the machine has runs by itself, as under make."""
        request: Request = job.properties.request if job.properties and is_here else _PLAIN
        if request is not _PLAIN:
            total = (self._jobs or os.cpu_count() or 1) * CORE
            cores = request.cores if request.cores > 0 else max(CORE, total + request.cores)
            request = request._replace(cores=min(cores, total) if self._jobs else cores)
        self.lacks_tokens = False
        if self._taken and is_here and not self._has_room(request):
            return False
        if self._jobserver and not self._jobserver.gather(self._tokens_for(self._cores + request.cores)):
            # With nothing running here, the missing tokens may be with makes that wait for ours.
            self.lacks_tokens = bool(self._taken)
            if self._taken:
                return False
        self._taken[job] = request, self._lease_gpus(job, request) if request.gpus else []
        self._count(request, 1)
        if self._load is not None:
            self._recent_starts.append(monotonic())
        return True

    def _lease_gpus(self, job: MakeJob, request: Request) -> list[str]:
        free = self._free_gpus
        if request.gpus > len(free):
            text = f"'{job.target.name}' needs {request.gpus} GPUs, and this machine has {len(free)}"
            raise MakeError(text, job.place)
        leased, free[:] = free[: request.gpus], free[request.gpus :]
        job.environment[b"CUDA_VISIBLE_DEVICES"] = ",".join(leased).encode()
        return leased

    def _has_room(self, request: Request) -> bool:
        if len(self._taken) >= _FEW_JOBS and len(self._taken) >= self._most_jobs:
            return False
        if self._is_exclusive or (self._load is not None and self._present_load() >= self._load):
            return False
        if request is _PLAIN:
            return True
        if request.exclusive or (request.mem and self._mem + request.mem > self._memory):
            return False
        if request.gpus and request.gpus > len(self._free_gpus):
            return False
        limits = self._limits
        return all(self._units[name] + units <= limits[name] for name, units in request.uses if name in limits)

    def _present_load(self) -> float:
        while self._recent_starts and self._recent_starts[0] < monotonic() - 1:
            self._recent_starts.popleft()
        return os.getloadavg()[0] + _LOAD_OF_A_NEW_JOB * len(self._recent_starts)

    def give_back(self, job: MakeJob) -> None:
        request, gpus = self._taken.pop(job, (None, []))
        if request:
            self._count(request, -1)
        if gpus:
            self._free_gpus.extend(gpus)

    def _count(self, request: Request, sign: int) -> None:
        self._cores += sign * request.cores
        self._mem += sign * request.mem
        self._is_exclusive = request.exclusive and sign > 0
        for name, units in request.uses:
            self._units[name] += sign * units

    def turn(self, loop: Loop, timeout: float) -> None:
        """Let the loop turn. If a job lacks tokens, one that comes back ends the wait."""
        self.return_spare_tokens()
        awaited = self._jobserver if self.lacks_tokens else None
        if awaited:
            loop.on_readable(awaited.read_fd, lambda: None)
        loop.turn(timeout)
        if awaited:
            loop.on_readable(awaited.read_fd, None)

    def return_spare_tokens(self) -> None:
        if self._jobserver and not self.lacks_tokens:
            self._jobserver.keep_only(self._tokens_for(self._cores))

    @staticmethod
    def _tokens_for(cores: int) -> int:
        return max(0, (cores - 1) // CORE)
