"""Tells which of the files that an attempt read were changed while it ran, even if they were put back since.

Directories and long lists of inputs would take too long to look at for each attempt. `recheck.py` looks at them once.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterable
from stat import S_ISREG
from time import monotonic

from pwflow.remote.evidence import attributes_of
from pwflow.remote.stamps import same_time
from pwflow.remote.uncached import current_stat
from pwflow.workflow.planning.tokens import times_in, token_of_status
from pwflow.workflow.reruns.large_files import is_explained_by_folder
from pwflow.workflow.study import Study

Snapshot = dict[str, "os.stat_result | None"]
"""The files of one attempt as they were when it began. None for one that was not there."""

_REUSED_FOR = 1.0
"""Seconds for which one look at a file, such as a script that all tasks run, serves the attempts that start."""


class InputWatch:
    def __init__(self, study: Study, changed_before: Container[str]) -> None:
        """`changed_before` are the files for whose sake this pass is made."""
        self._study = study
        self._stock = study.freshness.stock
        self.changed_before = changed_before
        self._recent: Snapshot = {}
        self._recent_since = 0.0
        self._without_old_bytecode: set[str | None] = set()

    def begin(self, keys: Iterable[str]) -> Snapshot:
        if (now := monotonic()) > self._recent_since + _REUSED_FOR:
            self._recent, self._recent_since = {}, now
        recent, directories = self._recent, self._stock.directories
        return {key: recent.get(key) or self._look(key) for key in keys if key not in directories}

    def remove_old_bytecode(self, sources: list[str]) -> None:
        """Python would take a module's cache for current after an edit that keeps the size and the mtime's second."""
        from pwflow.remote.bytecode import remove_outdated

        tokens = {key: self._stock.tokens.get(key) for key in sources}
        remove_outdated([key for key, token in tokens.items() if token and token not in self._without_old_bytecode])
        self._without_old_bytecode.update(tokens.values())

    def _look(self, key: str) -> os.stat_result | None:
        """Also brings the run's knowledge of a source up to date."""
        try:
            status = current_stat(key)
        except OSError:
            return None
        if not S_ISREG(status.st_mode):
            return None
        stock = self._stock
        if stock.is_source(key):
            self._recent[key] = status
            if (token := token_of_status(key, status)) != (known := stock.tokens.get(key)):
                if known is None:
                    stock.tokens[key] = token
                elif times_in(known) != (status.st_size, status.st_mtime_ns, 0):
                    stock.note_changed(key, token)
                    self._study.mentions.forget(key)
        return status

    def disturbed(self, snapshot: Snapshot) -> list[str]:
        """A file that is gone does not count: the task may have moved it."""
        found = []
        for key, before in snapshot.items():
            now = self._look(key)
            if before and not now:
                self._study.edited_by_tasks.add(key)
            if now and (
                self._differs(key, before, now) if self._stock.is_source(key) else self._is_altered(key, before, now)
            ):
                found.append(key)
        return found

    def _differs(self, key: str, before: os.stat_result | None, now: os.stat_result) -> bool:
        if before is None or (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            return True
        if before.st_ctime_ns == now.st_ctime_ns:
            return False
        # Either the file was put back with its mtime, or only its status has changed.
        if attributes_of(before) != attributes_of(now) or self._study.mentions.changes_status:
            return False
        is_chmod_of_folder = before.st_ino == now.st_ino and is_explained_by_folder(key, before.st_ctime_ns, 0)
        return not (is_chmod_of_folder or key in self.changed_before)

    def _is_altered(self, key: str, before: os.stat_result | None, now: os.stat_result) -> bool:
        """For another task's output. This machine may see it late, and then sees nothing, or an older file."""
        producer = self._study.plan.producers[key]
        if not (producer and key in producer.makes and self._stock.token_if_any(key)):
            return False
        size, mtime, _, ctime = self._stock.state(key)
        if now.st_size != size or not same_time(now.st_mtime_ns, mtime):
            return 0 < ctime < now.st_ctime_ns and not same_time(ctime, now.st_ctime_ns)
        return bool(before and before.st_mtime_ns == now.st_mtime_ns and self._differs(key, before, now))
