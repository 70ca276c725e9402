"""Lets a thread wait for files that another host has written, before it copies them to the cache or to a URL."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from math import inf

from pwflow.remote.files.stamps import is_visible, stamp

_PAUSE = 0.05
_LAST_WAIT = 1.0


class Arrivals:
    """A shared file system shows a file within `file_wait`. A staged one comes at any time until the master is done."""

    def __init__(self, file_wait: float, is_staged: bool) -> None:
        self._file_wait = file_wait
        self._is_staged = is_staged
        self._end = inf

    def await_files(self, stamps: Mapping[str, Sequence[int]]) -> bool:
        """Whether all have come, each with its size and mtime."""
        deadline = inf if self._is_staged else time.monotonic() + self._file_wait
        for path, (size, mtime) in stamps.items():
            while not is_visible(path, size, mtime):
                seen = None if os.path.isdir(path) else stamp(path, -1)
                if (seen and seen[1] > mtime) or time.monotonic() > min(deadline, self._end):
                    return False
                time.sleep(_PAUSE)
        return True

    def master_is_done(self) -> None:
        """It has waited for the run's results itself, so what is still missing was moved or lost."""
        self._end = time.monotonic() + _LAST_WAIT
