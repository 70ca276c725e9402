"""Everything that a make prints, in GNU make's words and on its streams, and the output that -O holds back."""

from __future__ import annotations

import fcntl
import os
import sys
from contextlib import suppress
from typing import IO

from pwflow.errors import Place
from pwflow.frontends.makefile.text import encode

CLOSED = [fd for fd, stream in enumerate((sys.__stdin__, sys.__stdout__, sys.__stderr__)) if stream is None]
"""The standard streams that were closed at the start. We hold /dev/null there, but commands find them closed."""


class MakeError(Exception):
    """An error that ends the make, and that is printed as `*** message.  Stop.`"""

    def __init__(self, message: str, place: Place | None = None) -> None:
        super().__init__(message)
        self.place = place


class Printer:
    """Writes a make's messages, with "Entering directory" before the first of them."""

    def __init__(self, program: str, level: int) -> None:
        self.level = level  # MAKELEVEL
        self.name = f"{program}[{level}]" if level else program
        self.streams = (1, 2)  # standard output and error at present; a job whose output is held back has its own
        self.directory: str | None = None  # to announce before the first output
        self.announces_each_piece = False  # under -O, the directory is announced around each piece of output instead
        self.lost_output = False  # a write to standard output has failed
        self.has_entered = False

    def enter(self) -> None:
        if self.directory and not (self.has_entered or self.announces_each_piece):
            self.has_entered = True
            self.announce("Entering", self.directory)

    def leave(self) -> None:
        if self.has_entered and self.directory:
            self.has_entered = False
            self.announce("Leaving", self.directory)

    def announce(self, verb: str, directory: str) -> None:
        self._say(1, f"{self.name}: {verb} directory '{directory}'")

    def print(self, text: str) -> None:
        self.enter()
        self._say(self.streams[0], text)

    def remark(self, text: str) -> None:
        self.print(f"{self.name}: {text}")

    def complain(self, text: str, place: Place | None = None) -> None:
        self.enter()
        source = f"{place[0]}:{place[1]}" if place else self.name
        self._say(self.streams[1], f"{source}: {text}")

    def complain_in(self, held: HeldOutput | None, text: str) -> None:
        """Complain within a job's own output, if that is held back."""
        outer, self.streams = self.streams, held.streams if held else self.streams
        self.complain(text)
        self.streams = outer

    def report(self, error: MakeError | RecursionError) -> None:
        stop = error if isinstance(error, MakeError) else MakeError("a $(call) or a chain of rules goes on without end")
        self.complain(f"*** {stop}.  Stop.", stop.place)

    def final_status(self, status: int) -> int:
        if not self.lost_output:
            return status
        self.complain("write error: stdout")
        return status or 1

    def _say(self, fd: int, line: str) -> None:
        if fd not in CLOSED:  # make takes no offence if only its own words are lost that way
            self.write(fd, encode(line + "\n"))

    def write(self, fd: int, data: bytes) -> None:
        self.lost_output |= fd == 1 and fd in CLOSED
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                import select

                select.select([], [fd], [])
            except OSError as error:
                self.lost_output |= fd == 1 and not isinstance(error, BrokenPipeError)  # `| head` has seen enough
                return


class HeldOutput:
    """For -O: a job's output waits in temporary files, and comes out in one piece.

    The files are open only from the use of `streams` to `release`, since a job is remembered long after its end.
    """

    def __init__(self) -> None:
        self._files: list[IO[bytes]] = []

    @property
    def streams(self) -> tuple[int, int]:
        if not self._files:
            import tempfile

            # Where both streams lead to one place, their lines keep their order.
            for _ in range(1 if os.path.sameopenfile(1, 2) else 2):
                self._files.append(tempfile.TemporaryFile("a+b", buffering=0))
                fcntl.fcntl(self._files[-1], fcntl.F_SETFL, os.O_APPEND)
        return 1 if 1 in CLOSED else self._files[0].fileno(), 2 if 2 in CLOSED else self._files[-1].fileno()

    def release(self, printer: Printer) -> None:
        if any(os.fstat(file.fileno()).st_size for file in self._files):
            self._show(printer)
        while self._files:
            self._files.pop().close()

    def _show(self, printer: Printer) -> None:
        directory = printer.directory if printer.announces_each_piece else None
        _lock(fcntl.LOCK_EX)
        if directory:
            printer.announce("Entering", directory)
        for fd, file in enumerate(self._files, 1):
            file.seek(0)
            while data := file.read(1 << 16):
                printer.write(fd, data)
        if directory:
            printer.announce("Leaving", directory)
        _lock(fcntl.LOCK_UN)


def _lock(how: int) -> None:
    """Makes of every kind that share an output take turns by a lock on its first byte."""
    with suppress(OSError):
        fcntl.lockf(1, how, 1)
