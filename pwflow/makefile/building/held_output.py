"""For -O: a job's output waits in temporary files, and comes out in one piece."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from pwflow.makefile.voice import Voice


class HeldOutput:
    def __init__(self) -> None:
        import tempfile

        # Where both streams lead to one place, their lines keep their order.
        self._files = [
            tempfile.TemporaryFile("a+b", buffering=0) for _ in range(1 if os.path.sameopenfile(1, 2) else 2)
        ]
        for file in self._files:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        self.streams = self._files[0].fileno(), self._files[-1].fileno()

    def release(self, voice: Voice) -> None:
        if not any(os.fstat(fd).st_size for fd in self.streams):
            return
        directory = voice.directory if voice.announces_each_piece else None
        _lock(fcntl.LOCK_EX)
        if directory:
            voice.announce("Entering", directory)
        for fd, file in enumerate(self._files, 1):
            file.seek(0)
            while data := file.read(1 << 16):
                voice.write(fd, data)
            file.truncate(0)
        if directory:
            voice.announce("Leaving", directory)
        _lock(fcntl.LOCK_UN)


def _lock(how: int) -> None:
    """Makes of every kind that share an output take turns by a lock on its first byte."""
    with suppress(OSError):
        fcntl.lockf(1, how, 1)
