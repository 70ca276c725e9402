"""For -O: a job's output waits in temporary files, and comes out in one piece."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress
from typing import IO

from pwflow.makefile.voice import Voice


class HeldOutput:
    """Its files are open only from the use of `streams` to `release`, since a job is remembered long after its end."""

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
        return self._files[0].fileno(), self._files[-1].fileno()

    def release(self, voice: Voice) -> None:
        if any(os.fstat(file.fileno()).st_size for file in self._files):
            self._show(voice)
        while self._files:
            self._files.pop().close()

    def _show(self, voice: Voice) -> None:
        directory = voice.directory if voice.announces_each_piece else None
        _lock(fcntl.LOCK_EX)
        if directory:
            voice.announce("Entering", directory)
        for fd, file in enumerate(self._files, 1):
            file.seek(0)
            while data := file.read(1 << 16):
                voice.write(fd, data)
        if directory:
            voice.announce("Leaving", directory)
        _lock(fcntl.LOCK_UN)


def _lock(how: int) -> None:
    """Makes of every kind that share an output take turns by a lock on its first byte."""
    with suppress(OSError):
        fcntl.lockf(1, how, 1)
