"""Starts a nested make by forking this one, which spares it the start of Python and the import of pwflow.

The child is put in the state that `exec` would leave, and then runs the same `main` as any other make.
"""

from __future__ import annotations

import atexit
import gc
import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import pwflow.state.claims  # noqa: F401 - else each child that runs a recipe would import it
from pwflow.frontends.makefile.commands import (
    COMMAND,
    STANDARD_SHELL,
    Environment,
    find_program,
    own_environment,
    simple_words,
)
from pwflow.frontends.makefile.text import encode, to_system
from pwflow.remote.processes import MARK, stat_fields
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    import signal
else:
    import _signal as signal  # the wrapper's enums would cost each fork page faults

_HELD_BACK = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2)
_after_cd = re.compile(r"(?s)cd +(?!-)([\w./+-]+) *(?:&&|;) *(.*)").fullmatch


class NestedMake(NamedTuple):
    """A command that only starts pwflow."""

    argv: list[str]
    environment: Environment
    folder: str | None = None

    @classmethod
    def of(cls, argv: list[str], environment: Environment) -> NestedMake | None:
        """Returns None for any other command, and where a fork could not be told apart from its parent."""
        folder = None
        if argv[:-1] == [STANDARD_SHELL, "-c"] and (found := _after_cd(argv[-1])):
            folder, argv = found[1], simple_words(found[2]) or [""]
            if ".." in folder or b"CDPATH" in environment or not ("/" not in argv[0] or argv[0][0] == "/"):
                return None
        with suppress(OSError):
            program = argv[0] if "/" in argv[0] else os.fsdecode(find_program(encode(argv[0]), environment))
            is_ours = os.path.samefile(program, COMMAND) and (not folder or os.access(folder + "/", os.X_OK))
            if is_ours and len(_mark_entry(environment)) <= len(_first_environment()):
                return cls([program, *map(to_system, argv[1:])], environment, folder)
        return None

    def fork(self, main: Callable[[], NoReturn], loop: Loop, stdin: int, streams: tuple[int, int]) -> int:
        """Returns the child's pid. Raises OSError."""
        ours = own_environment()
        gone, changed = ours.keys() - self.environment.keys(), self.environment.items() - ours.items()
        private = _private_descriptors()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _HELD_BACK)
        try:
            if pid := os.fork():
                return pid
            try:
                gc.freeze()  # the parent's garbage must not close descriptors whose numbers are used again
                atexit._clear()
                loop.close()
                _set_descriptors((stdin, *streams), private)
                self._set_environment(gone, changed)
                sys.argv = self.argv
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                main()
            except Exception:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(2)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _set_environment(self, gone: set[bytes], changed: set[tuple[bytes, bytes]]) -> None:
        for name in gone:
            del os.environb[name]
        for name, value in changed:  # `update` would first search all classes to see whether a set is a mapping
            os.environb[name] = value
        memory = os.open("/proc/self/mem", os.O_WRONLY)
        os.pwrite(memory, _mark_entry(self.environment), _first_environment().start)
        os.close(memory)
        if self.folder:
            before = os.environ.get("PWD", "")
            if not (before.startswith("/") and os.path.isdir(before) and os.path.samefile(before, ".")):
                before = os.getcwd()
            os.chdir(self.folder)
            os.environ["OLDPWD"], os.environ["PWD"] = before, os.path.normpath(os.path.join(before, self.folder))


def _mark_entry(environment: Environment) -> bytes:
    return b"%s=%s\0" % (MARK.encode(), environment[MARK.encode()])


@cache
def _first_environment() -> range:
    """The addresses of what /proc shows as our environment, or none if a child could not write its mark there.

    That is where others look for a recipe's processes, and it does not follow changes to `os.environ`.
    """
    try:
        start, end = map(int, stat_fields(os.getpid())[47:49])
        with open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), os.pread(memory.fileno(), 1, start), start)
    except (OSError, ValueError):
        return range(0)
    for name, value in os.environb.items():
        if name:
            os.putenv(name, value)  # the C library now has copies, and no longer reads that memory
    return range(start, end)


def _private_descriptors() -> list[int]:
    """Those that `exec` would close. The parent lists them, since the kernel would set up a child's /proc anew."""
    private = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing's own
            if fd > 2 and not os.get_inheritable(fd):
                private.append(fd)
    return private


def _set_descriptors(standard: tuple[int, int, int], private: list[int]) -> None:
    for number, fd in enumerate(standard):
        if fd != number:
            os.dup2(fd, number)
    for fd in private:
        os.closerange(fd, fd + 1)  # the loop has closed its own
