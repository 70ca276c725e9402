"""Tells whether a power cut may have emptied the targets that a make had just written, at the cost of no sync.

The kernel stores names and times within seconds, but contents up to half a minute later, the oldest first. So a run
keeps an empty *witness* file, and ends by writing a new one. If that comes back empty, or the machine was restarted
while the first was there, the contents of the last minute's targets may be lost as well.
"""

from __future__ import annotations

import os
from contextlib import suppress
from stat import S_ISREG
from time import monotonic

_FOLDER = ".pwflow/runs"
_OPEN, _ENDED = "witness-1.open.", "witness-1.ended."
_AT_RISK_NS = 60 * 10**9
_TOUCH_SECONDS = 1
_BLOCK = 4096

Period = tuple[int, int]


def _machine() -> str:
    from pwflow.state.lock import machine_id

    return f"{machine_id().split()[0]}@{os.uname().nodename}"


class Witness:
    """It is kept only where there are run logs, so that it is no trace of its own."""

    def __init__(self, run: str) -> None:
        self._run = run
        self._touched_at: float | None = None
        self._is_kept = os.geteuid() != 0 or os.stat(".").st_uid == 0  # `sudo make install` leaves nothing of root's

    def touch(self) -> None:
        if self._is_kept and (self._touched_at is None or monotonic() > self._touched_at + _TOUCH_SECONDS):
            with suppress(OSError), open(f"{_FOLDER}/{_OPEN}{self._run}@{_machine()}", "wb"):
                self._touched_at = monotonic()

    def close(self) -> None:
        """The new witness speaks for the earlier ones that show no cut."""
        self.touch()
        if self._touched_at is None:
            return
        new = f"{_FOLDER}/witness-1.new.{self._run}"
        with suppress(OSError):
            earlier = [name for name in _witnesses(_FOLDER) if not _lost_period(_FOLDER, name)]
            try:
                with open(new, "wb") as file:
                    file.write(b"ended\n")
                os.rename(new, f"{_FOLDER}/{_ENDED}{self._run}")
            finally:
                for path in (new, *(f"{_FOLDER}/{name}" for name in earlier)):
                    with suppress(OSError):
                        os.unlink(path)


def _witnesses(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.startswith((_OPEN, _ENDED))]
    except OSError:
        return []


def _lost_period(folder: str, name: str) -> Period | None:
    try:
        status = os.stat(f"{folder}/{name}")
    except OSError:
        return None
    end = status.st_mtime_ns
    if name.startswith(_ENDED):
        return None if status.st_size else (end - _AT_RISK_NS, end)
    was_restarted = name.endswith("@" + os.uname().nodename) and not name.endswith(_machine())
    return (end - _AT_RISK_NS, end + 2 * _TOUCH_SECONDS * 10**9) if was_restarted else None


def lost_periods(homes: list[str]) -> list[Period]:
    """The mtimes, from and to, of the files that runs in these folders may have lost."""
    folders = [f"{home}/{_FOLDER}" for home in homes]
    return [period for folder in folders for name in _witnesses(folder) if (period := _lost_period(folder, name))]


def may_be_lost(file: str, periods: list[Period]) -> bool:
    """Content is stored in whole blocks, so a damaged file ends at a block's edge, or in zeros."""
    with suppress(OSError):
        status = os.lstat(file)
        if S_ISREG(status.st_mode) and any(start <= status.st_mtime_ns <= end for start, end in periods):
            with open(file, "rb") as stream:
                return status.st_size % _BLOCK == 0 or os.pread(stream.fileno(), 1, status.st_size - 1) == b"\0"
    return False
