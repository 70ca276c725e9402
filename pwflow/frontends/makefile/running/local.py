"""Runs jobs' commands as children of this process, on its terminal and in its process group, as make does.

The supervisor is the one that workers use. A job's processes have no group of their own, so a tag finds them.
"""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from pwflow.frontends.makefile import MAKE_PROGRAMS, SUBMAKE, commands
from pwflow.frontends.makefile.building.jobs import JobCommand, MakeJob
from pwflow.frontends.makefile.context import MakeContext
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import CLOSED
from pwflow.remote.processes import Supervisor, signal_attempt
from pwflow.remote.wire.loop import Loop, Timer
from pwflow.remote.worker.usage import RSS_UNIT

if TYPE_CHECKING:
    from pwflow.remote.processes import Reaped


class LocalAttempt:
    """One run of a job's commands, one after another."""

    pid = 0  # the process of the running command, or 0 between commands
    status = 0  # the status of the command that failed, or minus the number of the signal that killed it
    timed_out = False
    stopped_by = 0  # the signal that the attempt was sent, by us or by the terminal
    cpu_seconds = 0.0
    peak_memory = 0  # the peak of the largest process, if that is more than it has inherited from us
    timer: Timer | None = None
    command: JobCommand

    def __init__(self, job: MakeJob, tag: str, number: int) -> None:
        self.job = job
        self.tag = tag
        self.number = number
        self.remaining = iter(job.commands)

    @property
    def has_failed(self) -> bool:
        return bool(self.status or self.timed_out)

    def describe_failure(self) -> str:
        timeout = self.timed_out and self.job.properties and self.job.properties.timeout
        cause = f"Timed out after {timeout:g} s" if timeout else _failure_text(self.status)
        return f"{self.command.describe(self.job.target.name)} {cause}"

    def signal(self, number: int) -> None:
        signal_attempt(number, self.tag, self.pid, has_group=False)


class LocalExecutor:
    """Starts, times and stops attempts, and calls `on_end` once for each."""

    def __init__(
        self, loop: Loop, context: MakeContext, options: MakeOptions, on_end: Callable[[LocalAttempt], object]
    ) -> None:
        self._loop = loop
        self._printer = context.printer
        self._main = context.main
        self._options = options
        self._grace = context.settings.grace
        self._inherited_fds = [*(context.jobserver.fds if context.jobserver else ())]  # by recursive commands
        self._inherited_fds += [context.client.listener] if context.client else []
        self._on_end = on_end
        self._supervisor = Supervisor(loop, self._account)
        self._by_pid: dict[int, LocalAttempt] = {}
        self._has_stdin: LocalAttempt | None = None  # only one attempt at a time may read the standard input

    @cached_property
    def _no_input(self) -> int:
        return os.open(os.devnull, os.O_RDONLY)

    def start(self, attempt: LocalAttempt) -> None:
        self._has_stdin = self._has_stdin or attempt
        if attempt.job.properties and (timeout := attempt.job.properties.timeout):
            attempt.timer = self._loop.call_later(timeout, partial(self._time_out, attempt))
        self._go_on(attempt)

    def stop(self, attempt: LocalAttempt, number: int, has_got_it: bool = False) -> None:
        """Send the signal, unless the terminal has done so, and KILL after the grace period."""
        attempt.stopped_by = number
        if not has_got_it:
            attempt.signal(number)
        self._loop.call_later(self._grace, partial(attempt.signal, signal.SIGKILL))

    def _time_out(self, attempt: LocalAttempt) -> None:
        attempt.timed_out = True
        self.stop(attempt, signal.SIGTERM)

    def _go_on(self, attempt: LocalAttempt) -> None:
        """Start the attempt's next command, or end the attempt."""
        while not attempt.status and (command := next(attempt.remaining, None)):
            attempt.command = command
            if attempt.stopped_by:
                attempt.status = -attempt.stopped_by
            elif self._launch(attempt, command):
                return
        if self._has_stdin is attempt:
            self._has_stdin = None
        if attempt.timer:
            attempt.timer.cancel()
        if attempt.stopped_by:
            attempt.signal(signal.SIGKILL)  # nothing that it started may go on writing
        self._on_end(attempt)

    def _launch(self, attempt: LocalAttempt, command: JobCommand) -> bool:
        """Echo and start a command. Returns whether a process is now running."""
        printer, held, sync = self._printer, attempt.job.held, self._options.output_sync
        if held and (sync == "line" or (command.recursive and sync != "recurse")):
            held.release(printer)
        printer.streams = held.streams if held and (sync == "recurse" or not command.recursive) else (1, 2)
        try:
            printer.enter()
            if command.echo is not None:
                printer.print(command.echo)
            if command.argv:
                attempt.pid = self._spawn(attempt, command)
                self._by_pid[attempt.pid] = attempt
                if self._options.shows("j"):
                    printer.print(f"Putting child ({attempt.job.target.name}) PID {attempt.pid} on the chain.")
                # The exit is posted, so that a signal which reached us together with the child is handled first.
                on_exit = partial(self._exited, attempt)
                self._supervisor.watch(attempt.pid, lambda status: self._loop.post(partial(on_exit, status)))
            return bool(command.argv)
        except (OSError, ValueError) as error:
            printer.complain(f"{command.argv[0]}: {getattr(error, 'strerror', error)}")
            self._command_failed(attempt, commands.NOT_FOUND)
            return False
        finally:
            printer.streams = (1, 2)

    def _spawn(self, attempt: LocalAttempt, command: JobCommand) -> int:
        environment, fds = attempt.job.environment, self._inherited_fds if command.recursive else ()
        if command.recursive and attempt.job.runs_make:
            environment = environment | {SUBMAKE.encode(): b"1"}
        for fd in fds:
            os.set_inheritable(fd, True)
        try:
            stdin = 0 if self._has_stdin is attempt else self._no_input
            may_be_make = attempt.job.runs_make or os.path.basename(command.argv[0]) in MAKE_PROGRAMS
            if self._main and may_be_make and not CLOSED:
                from pwflow.frontends.makefile.running.forking import NestedMake

                if nested := NestedMake.of(command.argv, environment):
                    return nested.fork(self._main, self._loop, stdin, self._printer.streams)
            return commands.spawn(command.argv, environment, self._printer.streams, stdin)
        finally:
            for fd in fds:
                os.set_inheritable(fd, False)

    def _account(self, reaped: Reaped) -> None:
        for pid, usage in reaped:
            if attempt := self._by_pid.pop(pid, None):
                attempt.pid = 0
                attempt.cpu_seconds += usage.ru_utime + usage.ru_stime
                if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
                    attempt.peak_memory = max(attempt.peak_memory, usage.ru_maxrss * RSS_UNIT)

    def _exited(self, attempt: LocalAttempt, status: int) -> None:
        """A command that was told to stop has not done its work, even if it exits with 0."""
        if status := status or -attempt.stopped_by:
            self._command_failed(attempt, status)
        self._go_on(attempt)

    def _command_failed(self, attempt: LocalAttempt, status: int) -> None:
        command, job = attempt.command, attempt.job
        if not command.may_fail or attempt.stopped_by:
            attempt.status = status
        elif not self._options.silent:
            text = f"{command.describe(job.target.name)} {_failure_text(status)} (ignored)"
            self._printer.complain_in(job.held, text)


def _failure_text(status: int) -> str:
    return f"Error {status}" if status > 0 else str(signal.strsignal(-status))
