"""Runs jobs' commands as children of this process, on its terminal and in its process group, as make does."""

from __future__ import annotations

import os
import resource
import signal
from collections.abc import Callable
from functools import cached_property, partial

from pwflow.frontends.makefile import SUBMAKE, commands
from pwflow.frontends.makefile.building.jobs import JobCommand, MakeJob
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import Printer
from pwflow.remote import processes
from pwflow.remote.wire.loop import Loop


class LocalAttempt:
    """One attempt at a job."""

    pid = 0
    status = 0
    """Of the command that failed, or minus the number of the signal that killed it."""
    timed_out = False
    stopped_by = 0
    """The signal that it was sent, by us or by the terminal."""
    cpu_seconds = 0.0
    peak_memory = 0
    """Of its largest process, if that is more than it has inherited from us."""
    command: JobCommand

    def __init__(self, job: MakeJob, mark: str) -> None:
        self.job = job
        self.mark = mark
        self.rest = iter(job.commands)

    def signal(self, number: int) -> None:
        """It has no process group of its own, so its processes are found by their mark."""
        processes.signal_attempt(number, self.mark, self.pid, has_group=False)


def failure_text(status: int) -> str:
    return f"Error {status}" if status > 0 else str(signal.strsignal(-status))


class LocalExecutor:
    def __init__(
        self, loop: Loop, printer: Printer, options: MakeOptions, on_end: Callable[[LocalAttempt], object]
    ) -> None:
        self._loop = loop
        self._printer = printer
        self._options = options
        self._on_end = on_end
        self._by_pid: dict[int, LocalAttempt] = {}
        self._has_stdin: LocalAttempt | None = None
        self.handed_down: tuple[int, ...] = ()
        """The descriptors that a recursive command inherits."""
        self._supervisor = processes.Supervisor(loop, self._account)

    @cached_property
    def _no_input(self) -> int:
        return os.open(os.devnull, os.O_RDONLY)

    def start(self, child: LocalAttempt) -> None:
        """Only one job at a time may read the standard input."""
        self._has_stdin = self._has_stdin or child
        self._go_on(child)

    def _go_on(self, child: LocalAttempt) -> None:
        for command in child.rest:
            child.command = command
            if child.stopped_by:
                child.status = -child.stopped_by
                break
            if self._launch(child, command):
                return
            if child.status:
                break
        self._end(child)

    def _end(self, child: LocalAttempt) -> None:
        if self._has_stdin is child:
            self._has_stdin = None
        self._on_end(child)

    def _launch(self, child: LocalAttempt, command: JobCommand) -> bool:
        printer, held, sync = self._printer, child.job.held, self._options.output_sync
        if held and (sync == "line" or (command.recursive and sync != "recurse")):
            held.release(printer)
        printer.streams = held.streams if held and (sync == "recurse" or not command.recursive) else (1, 2)
        try:
            printer.enter()
            if command.echo is not None:
                printer.print(command.echo)
            if command.argv:
                child.pid = self._spawn(child, command)
                self._by_pid[child.pid] = child
                # The exit is posted, so that a signal which reached us together with the child is handled first.
                self._supervisor.watch(child.pid, lambda status: self._loop.post(partial(self._exited, child, status)))
            return bool(command.argv)
        except (OSError, ValueError) as error:
            printer.complain(f"{command.argv[0]}: {getattr(error, 'strerror', error)}")
            self._judge(child, commands.NOT_FOUND)
            return False
        finally:
            printer.streams = (1, 2)

    def _spawn(self, child: LocalAttempt, command: JobCommand) -> int:
        environment, fds = child.job.environment, self.handed_down if command.recursive else ()
        if command.recursive and child.job.runs_make:
            environment = environment | {SUBMAKE.encode(): b"1"}
        for fd in fds:
            os.set_inheritable(fd, True)
        try:
            stdin = 0 if self._has_stdin is child else self._no_input
            return commands.spawn(command.argv, environment, self._printer.streams, stdin)
        finally:
            for fd in fds:
                os.set_inheritable(fd, False)

    def _account(self, reaped: processes.Reaped) -> None:
        for pid, usage in reaped:
            if child := self._by_pid.pop(pid, None):
                child.pid = 0
                child.cpu_seconds += usage.ru_utime + usage.ru_stime
                if usage.ru_maxrss > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss:
                    child.peak_memory = max(child.peak_memory, usage.ru_maxrss << 10)

    def _exited(self, child: LocalAttempt, status: int) -> None:
        """A command that was told to stop has not done its work, even if it makes a clean exit."""
        if status := status or -child.stopped_by:
            self._judge(child, status)
        if child.status:
            self._end(child)
        else:
            self._go_on(child)

    def _judge(self, child: LocalAttempt, status: int) -> None:
        command, job = child.command, child.job
        if not command.may_fail or child.stopped_by:
            child.status = status
        elif not self._options.silent:
            say(self._printer, job, f"{command.describe(job.target.name)} {failure_text(status)} (ignored)")


def say(printer: Printer, job: MakeJob, text: str) -> None:
    """Among the job's own output, if that is held back."""
    outer, printer.streams = printer.streams, job.held.streams if job.held else printer.streams
    printer.complain(text)
    printer.streams = outer
