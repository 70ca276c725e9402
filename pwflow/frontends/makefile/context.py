"""What lasts for as long as the process does, also when the makefiles are remade and read anew."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from pwflow.config.settings import Settings
from pwflow.frontends.makefile import DISPATCHER
from pwflow.frontends.makefile.options import MakeOptions
from pwflow.frontends.makefile.output import Printer
from pwflow.frontends.makefile.running.recording import Recorder
from pwflow.frontends.makefile.running.slots import Jobserver
from pwflow.frontends.makefile.text import from_system
from pwflow.state.unfinished import UnfinishedTargets, Witness

if TYPE_CHECKING:
    from pwflow.frontends.makefile.running.client import DispatcherClient, Ended
    from pwflow.remote.wire.loop import Loop
    from pwflow.state.claims import TargetClaims

_MOST_DISPATCHED = 20_000

Dispatch = Callable[[int], int]
"""Serves the makes that come to this socket, until the first of them is done. Returns an exit status."""


class MakeContext:
    def __init__(
        self,
        program: str,
        level: int,
        printer: Printer,
        options: MakeOptions,
        settings: Settings,
        dispatch: Dispatch | None,
    ) -> None:
        self.program = program
        self.level = level
        self.printer = printer
        self.settings = settings
        self.unfinished = UnfinishedTargets()
        self.jobserver: Jobserver | None = None
        self.has_own_jobs = False
        self.most_dispatched = _MOST_DISPATCHED
        """Jobs that may be with the dispatcher at once."""
        self._jobs: int | None = None
        self._dispatch = dispatch
        self._link: DispatcherClient | None = None
        self._invitation = _usable_invitation()
        self.has_cluster = bool(dispatch or self._invitation)
        is_outermost = not level and "PWFLOW_TASK" not in os.environ
        keeps_log = is_outermost and not (options.is_pretending or self.has_cluster)
        self.recorder = Recorder(keeps_log, settings.keep_runs, options)
        self.is_outermost = is_outermost
        self.witness: Witness | None = None
        self.top = self._invitation[1] if self._invitation else os.getcwd()
        """The dispatcher's working folder."""

    @cached_property
    def claims(self) -> TargetClaims:
        from pwflow.state.claims import TargetClaims

        return TargetClaims(
            self.unfinished, self.settings.heartbeat, lambda text: self.printer.complain(from_system(text))
        )

    def settle_directory(self, options: MakeOptions) -> None:
        options.print_directory |= bool(options.directories or self.level) and not options.silent
        options.print_directory &= not options.no_print_directory
        if options.print_directory:
            self.printer.directory = from_system(os.getcwd())

    def join_jobserver(self, options: MakeOptions, has_own_jobs: bool) -> None:
        """`has_own_jobs`: the command line has a -j."""
        self.has_own_jobs = has_own_jobs
        if self._invitation and has_own_jobs and options.jobs:
            self.most_dispatched = options.jobs
        if options.jobserver is None:
            return
        if has_own_jobs:
            self.printer.complain(f"warning: -j{options.jobs} forced in submake: resetting jobserver mode.")
        else:
            self.jobserver = Jobserver.join(options.jobserver)
            if self.jobserver is None:
                self.printer.complain("warning: jobserver unavailable: using -j1.  Add '+' to parent make rule.")
                options.jobs = 1
        self._jobs = options.jobs
        options.jobserver = self.jobserver.auth if self.jobserver else None

    def settle_jobs(self, options: MakeOptions) -> None:
        """Once the makefiles have had their say about -j."""
        if self.jobserver and options.jobs != self._jobs:
            self.printer.complain(f"warning: -j{options.jobs} forced in makefile: resetting jobserver mode.")
            self.jobserver = None
        if self.jobserver is None and options.jobs not in (None, 0, 1):
            self.jobserver = Jobserver.create(options.jobs or 0)
        self._jobs = options.jobs
        options.jobserver = self.jobserver.auth if self.jobserver else None
        self.recorder.cores = (os.cpu_count() or 1) if options.jobs == 0 else options.jobs or 1

    def link(self, loop: Loop, on_end: Ended) -> DispatcherClient:
        from pwflow.frontends.makefile.running.client import DispatcherClient

        self._link = self._link or DispatcherClient(self.printer, self._invitation, self._dispatch)
        self._link.attach(loop, on_end)
        return self._link

    def handed_down(self) -> tuple[int, ...]:
        return (*(self.jobserver.fds if self.jobserver else ()), *([self._link.door] if self._link else ()))

    def close(self, outcome: str) -> None:
        if self._link:
            self._link.close(outcome)
        self.recorder.close(outcome)
        if self.witness:
            self.witness.close()
        if "claims" in vars(self):
            self.claims.close()


def _usable_invitation() -> tuple[int, str] | None:
    """The descriptor of the dispatcher's socket, and its working folder. The variable may have outlived them."""
    fd, _, rest = os.environ.pop(DISPATCHER, "").partition(" ")
    inode, _, folder = rest.partition(" ")
    try:
        if os.fstat(int(fd)).st_ino == int(inode):
            os.set_inheritable(int(fd), False)
            return int(fd), folder
    except (OSError, ValueError, OverflowError):
        pass
    return None
