"""What one make keeps while its makefiles are remade and read anew: its jobserver, claims, log and dispatcher."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from stat import S_ISFIFO
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from pwflow.cluster.choice import hint_for_serial_make
from pwflow.config.settings import Settings
from pwflow.frontends.makefile import DISPATCHER
from pwflow.frontends.makefile.commands import find_program
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import MakeError, Printer
from pwflow.frontends.makefile.text import from_system
from pwflow.remote.machine import own_job
from pwflow.state.unfinished import Mark, UnfinishedTargets, Witness

if TYPE_CHECKING:
    from pwflow.frontends.makefile.running.client import DispatcherClient
    from pwflow.frontends.makefile.running.recording import JobLog
    from pwflow.state.claims import TargetClaims
    from pwflow.state.terminal import Terminal

_MOST_DISPATCHED = 20_000
_LARGEST_MAKE = 4 << 20
_MOST_TOKENS = 4096  # the smallest pipe holds this many


class Dispatch(NamedTuple):
    """How a make reaches a cluster."""

    dispatcher: Callable[[int], int] | tuple[int, str]
    """A function that serves a listening socket and returns an exit status, or a running one's socket and folder."""
    is_limited: bool  # True if the recipes on hosts take the slots of -j too


class MakeContext:
    """The state of one make's process. `program` is what $(MAKE) gives."""

    def __init__(
        self, program: str, printer: Printer, options: MakeOptions, settings: Settings, dispatch: Dispatch | None
    ) -> None:
        self.program = program
        self.printer = printer
        self.settings = settings
        self.unfinished = UnfinishedTargets()
        self.jobserver: Jobserver | None = None
        self.main: Callable[[], NoReturn] | None = None  # runs `sys.argv` as a new command, in a forked nested make
        self.dispatch_here: Callable[[], Dispatch] | None = None  # only a worker can run a job in its software
        self.announces_directory = False  # stays False for a listing such as -T
        self.has_own_jobs = False  # True if the command line itself has a -j
        self.most_dispatched = _MOST_DISPATCHED  # the number of jobs that may be with the dispatcher at once
        self._jobs: int | None = None
        self._options = options
        self._began = monotonic()
        self._outer_dispatcher = _inherited_dispatcher()
        self.dispatch = dispatch or self._outer_dispatcher
        self.has_cluster = bool(self.dispatch)
        running = self.dispatch and self.dispatch.dispatcher
        self.top = running[1] if isinstance(running, tuple) else os.getcwd()  # the dispatcher's folder
        self.is_outermost = not printer.level and "PWFLOW_TASK" not in os.environ
        self._keeps_log = self.is_outermost and not (options.is_pretending or self.has_cluster)
        self.leaving: Terminal | None = None  # set by --detach
        self.client: DispatcherClient | None = None
        self.log: JobLog | None = None
        self.witness: Witness | None = None
        self._failures: list[Mark] = []  # from before the first job

    @cached_property
    def claims(self) -> TargetClaims:
        from pwflow.state.claims import TargetClaims

        complain = self.printer.complain
        return TargetClaims(self.unfinished, self.settings.heartbeat, lambda text: complain(from_system(text)))

    @property
    def has_claims(self) -> bool:
        return "claims" in self.__dict__

    def settle_directory(self, options: MakeOptions) -> None:
        """Decide whether "Entering directory" is printed."""
        if self.announces_directory and not self.printer.has_entered:
            self.printer.directory = directory_to_announce(options, self.printer.level)

    def join_jobserver(self, options: MakeOptions, has_own_jobs: bool) -> None:
        """Join the parent make's jobserver, unless the command line has a -j of its own."""
        self.has_own_jobs = has_own_jobs
        if self._outer_dispatcher and has_own_jobs and options.jobs:
            self.most_dispatched = options.jobs
        if options.jobserver is None:
            return
        if has_own_jobs:
            self.printer.complain(f"warning: -j{options.jobs} forced in submake: resetting jobserver mode.")
        else:
            self.jobserver = Jobserver.join(options.jobserver, self.printer)
            if self.jobserver is None:
                self.printer.complain("warning: jobserver unavailable: using -j1.  Add '+' to parent make rule.")
                options.jobs = 1
        self._jobs = options.jobs
        options.jobserver = self.jobserver.auth if self.jobserver else None

    def settle_jobs(self, options: MakeOptions) -> None:
        """Create the jobserver if one is needed. Call this after the makefiles are read, since they may set -j."""
        if self.jobserver and options.jobs != self._jobs:
            self.printer.complain(f"warning: -j{options.jobs} forced in makefile: resetting jobserver mode.")
            self.jobserver.close()
            self.jobserver = None
        if self.jobserver is None and options.jobs not in (None, 0, 1):
            self.jobserver = Jobserver.create(options.jobs or 0, options.jobserver_style, self.printer)
        self._jobs = options.jobs
        options.jobserver = self.jobserver.auth if self.jobserver else None

    def prepare_for_jobs(self, options: MakeOptions, names_software: bool) -> None:
        """Set up what only a make that runs a job needs, so that one with nothing to do imports none of it."""
        has_default = self.is_outermost and (self.settings.software or self.settings.container_rules)
        if (names_software or has_default) and self.dispatch_here and not (self.dispatch or options.is_pretending):
            self.dispatch, self.has_cluster, self._keeps_log = self.dispatch_here(), True, False
        if self.leaving and not self.leaving.is_detached:
            self._detach(self.leaving)
        if not self.client and self.dispatch:
            from pwflow.frontends.makefile.running.client import DispatcherClient

            self.client = DispatcherClient(self.printer, *self.dispatch)
            if self.leaving:
                self.leaving.leave_parent_to_child()
        if self._keeps_log and not self.log:
            from pwflow.frontends.makefile.running.recording import JobLog

            cores = (os.cpu_count() or 1) if self._jobs == 0 else self._jobs or 1
            run = self.leaving.run if self.leaving else None
            self.log = JobLog(self._options, self.settings, cores, self._began, run)
            if self.leaving:
                self.leaving.release_parent()
            if self._jobs is None and not options.silent and own_job() and (hint := hint_for_serial_make()):
                self.printer.complain(hint)
        if self.is_outermost and not (options.is_pretending or self.witness):
            self.witness, self._failures = Witness(self.unfinished.run), self.unfinished.failures_here()

    def _detach(self, terminal: Terminal) -> None:
        from pwflow.remote.files.aside import make_folders
        from pwflow.state.runlog import PRINTED
        from pwflow.state.user_folder import make_cluster_logs, make_project_logs

        try:
            make_folders(folder := f"{make_cluster_logs() if self.dispatch else make_project_logs()}/runs")
            output = f"{folder}/{terminal.run}{PRINTED}"
            self.printer.complain(from_system(f"what the run prints goes to {output}"))
            terminal.leave(output)
        except OSError as error:
            raise MakeError(from_system(f"cannot detach: {error.filename}: {error.strerror}")) from None

    def close(self, outcome: str) -> None:
        if self.leaving and outcome == "done":
            self.prepare_for_jobs(self._options, False)  # `--wait` has to find a log, even with nothing to do
        if self.client:
            self.client.close(outcome)
        if self.log:
            self.log.close(outcome)
        if self.witness:
            self.witness.close()
        for mark in self._failures:
            if not os.path.lexists(mark.file):  # a recipe such as `clean` has deleted it
                self.claims.discard(mark)
        if self.has_claims:
            self.claims.close()
        if self.jobserver:
            self.jobserver.close()


class Jobserver:
    """The pipe of tokens by which all the makes and compilers of one build share its cores.

    Each of them may run one job without a token, and needs a token for each further one.
    """

    _own_fifo: str | None = None

    def __init__(self, auth: str, read_fd: int, write_fd: int, inherited_fds: tuple[int, ...]) -> None:
        self.auth = auth
        self.fds = inherited_fds  # the descriptors that a recursive command has to inherit
        self._write_fd = write_fd
        self._held = bytearray()
        for fd in inherited_fds:
            os.set_inheritable(fd, False)
        try:
            # Opened anew, so that the other members' reads go on blocking, if that is what they expect.
            self.read_fd = os.open(f"/proc/self/fd/{read_fd}", os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            self.read_fd = read_fd
            os.set_blocking(read_fd, False)

    @classmethod
    def create(cls, jobs: int, style: str | None, printer: Printer) -> Jobserver:
        if style not in (None, "fifo", "pipe"):
            raise MakeError(f"unknown jobserver auth style '{style}'")
        server = cls._named(printer) if style == "fifo" or not (style or _has_old_make()) else None
        if server is None:
            read_fd, write_fd = os.pipe()
            server = cls(f"{read_fd},{write_fd}", read_fd, write_fd, (read_fd, write_fd))
        os.write(server._write_fd, b"+" * min(jobs - 1, _MOST_TOKENS))
        return server

    @classmethod
    def _named(cls, printer: Printer) -> Jobserver | None:
        folder = os.environ.get("MAKE_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
        path = os.path.abspath(f"{folder}/pwflow-jobs-{os.urandom(6).hex()}")
        try:
            os.mkfifo(path, 0o600)
        except OSError as error:
            text = f"cannot make a named pipe in {folder}, so using a plain one: {error.strerror}"
            printer.complain(from_system(text))
            return None
        fd = os.open(path, os.O_RDWR)
        server = cls("fifo:" + from_system(path), fd, fd, ())
        server._own_fifo = path
        return server

    def close(self) -> None:
        if self._own_fifo:
            with suppress(OSError):
                os.unlink(self._own_fifo)

    @classmethod
    def join(cls, auth: str, printer: Printer) -> Jobserver | None:
        """Returns None if the parent make has not passed its pipe on to us."""
        if auth.startswith("fifo:"):
            try:
                fd = os.open(auth.removeprefix("fifo:"), os.O_RDWR)
            except OSError as error:
                printer.complain(f"cannot open jobserver {auth.removeprefix('fifo:')}: {error.strerror}")
                return None
            return cls(auth, fd, fd, ()) if S_ISFIFO(os.fstat(fd).st_mode) else None
        with suppress(OSError):
            found = re.fullmatch(r"(\d{1,6}),(\d{1,6})", auth)
            fds = tuple(map(int, found.groups())) if found else ()
            if fds and all(S_ISFIFO(os.fstat(fd).st_mode) and os.get_inheritable(fd) for fd in fds):
                return cls(auth, fds[0], fds[1], fds)
        return None

    def gather(self, count: int) -> bool:
        """Try to hold this many tokens."""
        if len(self._held) < count:
            with suppress(BlockingIOError):
                self._held += os.read(self.read_fd, count - len(self._held))
        return len(self._held) >= count

    def keep_only(self, count: int) -> None:
        if len(self._held) > count:
            os.write(self._write_fd, self._held[count:])
            del self._held[count:]


def _has_old_make() -> bool:
    """Whether `make` is a GNU make before 4.4. Recipes and compilers may start it, and a named pipe would stop it."""
    with suppress(OSError):
        path = find_program(b"make", os.environb)
        if not os.path.samefile(path, sys.argv[0]):
            with open(path, "rb") as file:
                program = file.read(_LARGEST_MAKE)
            return b"--jobserver-" in program and b"jobserver-style" not in program
    return False


def _inherited_dispatcher() -> Dispatch | None:
    """An outer make's dispatcher. The variable may have outlived it."""
    with suppress(OSError, ValueError, OverflowError):
        is_limited, fd, inode, folder = os.environ.pop(DISPATCHER, "").split(" ", 3)
        if os.fstat(int(fd)).st_ino == int(inode):
            os.set_inheritable(int(fd), False)
            return Dispatch((int(fd), folder), is_limited == "1")
    return None


def directory_to_announce(options: MakeOptions, level: int) -> str | None:
    is_implied = (options.directories or level) and not options.silent
    is_wanted = options.print_directory or (is_implied and "not print_directory" not in options.switches)
    return from_system(os.getcwd()) if is_wanted else None
