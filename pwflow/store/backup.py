"""A second record of the unfinished attempts, outside `.pwflow/`, since people delete that folder after a crash.

It has the journal's format. It exists only while tasks run, or while an output may be half written.
"""

from __future__ import annotations

import os
from contextlib import suppress

from pwflow.store.journal import RUN, STARTED, Journal, write_journal

BACKUP = ".pwflow-unfinished"
_MOST_ADDED = 16 << 20


class Backup:
    """It raises no OSError: a folder in which it cannot be written is no reason to stop a run."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._fd: int | None = None
        self._added = 0

    def start(self) -> None:
        """From now on, what is written to the journal is written here too."""
        self._journal.on_write = self._append
        self._write(self._journal.tables[STARTED])
        with suppress(OSError):
            self._fd = os.open(BACKUP, os.O_WRONLY)
            os.lseek(self._fd, 0, os.SEEK_END)

    def _append(self, data: bytes | bytearray) -> None:
        self._added += len(data)
        if self._added > _MOST_ADDED:
            self.start()
        elif self._fd is not None:
            with suppress(OSError):
                os.write(self._fd, data)

    def _write(self, started: dict[str, str]) -> None:
        self.stop()
        self._added = 0
        with suppress(OSError):
            write_journal(BACKUP, {RUN: self._journal.tables[RUN], STARTED: started}, self._access(), sync=False)

    def _access(self) -> os.stat_result:
        """Those who may not enter the journal's folder may not read this file either."""
        status, folder = os.stat(self._journal.path), os.stat(os.path.dirname(self._journal.path))
        kept_out = (0 if folder.st_mode & 0o010 else 0o070) | (0 if folder.st_mode & 0o001 else 0o007)
        return os.stat_result((status.st_mode & ~kept_out, *status[1:]))

    def stop(self) -> None:
        if self._fd is not None:
            fd, self._fd = self._fd, None
            with suppress(OSError):
                os.close(fd)

    def finish(self, started: dict[str, str]) -> None:
        """Keep just these records, or remove the file if there are none."""
        self._journal.on_write = None
        self.stop()
        if started:
            self._write(started)
        else:
            with suppress(OSError):
                os.unlink(BACKUP)
