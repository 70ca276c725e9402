"""The Makefile targets whose recipes have begun and not succeeded: one empty file for each, named `TARGET@MARK`.

Nested makes share a folder, so this needs no lock. `MARK` is in the environment of the recipe's processes, which tells
a make that runs within a recipe from one that comes after it. With no such target left, nothing stays behind.
"""

from __future__ import annotations

import os
import re
import signal
from contextlib import suppress
from time import monotonic, sleep

from pwflow.remote import processes
from pwflow.remote.processes import MARK, read_proc

FOLDER = ".pwflow/unfinished-1"
_LONGEST_NAME = 200
_escape = re.compile(r"[^\w.,+=-]", re.ASCII).sub


def _key(target: str) -> str:
    key = _escape(lambda found: f"%{ord(found[0]) & 0xFF:02X}", target)
    if len(key) <= _LONGEST_NAME:
        return key
    from pwflow.remote.stamps import digest

    return f"{key[: _LONGEST_NAME - 20]}~{digest(key)}"


class _Found:
    def __init__(self) -> None:
        self.files: dict[str, list[str]] = {}

    def __contains__(self, target: str) -> bool:
        return bool(self.files) and _key(target) in self.files


class UnfinishedTargets:
    def __init__(self) -> None:
        self.found = _Found()
        """Left by earlier runs, and not yet taken up by this one."""
        self._run = f"make{os.getpid()}x{os.urandom(3).hex()}"
        self._count = 0
        self._has_written = False
        self._inherited: dict[str, list[str]] = {}
        around_us = os.environ.get(MARK, "").split()
        with suppress(OSError):
            for name in os.listdir(FOLDER):
                key, _, mark = name.rpartition("@")
                if mark not in around_us:
                    self.found.files.setdefault(key, []).append(name)

    def begin(self, targets: list[str]) -> str:
        """Returns the mark for the recipe's processes."""
        self._count += 1
        mark = f"{self._run}.{self._count}."
        for key in map(_key, targets):
            for name in self.found.files.pop(key, ()):
                self._inherited.setdefault(mark, []).append(name)
                _end_orphans(name.rpartition("@")[2])
            self._create(f"{FOLDER}/{key}@{mark}")
        return mark

    def _create(self, path: str) -> None:
        """In a folder that cannot be written to, as for `make install`, the recipe runs all the same."""
        self._has_written = True
        for _ in range(5):  # another make may just be removing the folder
            try:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666))
                return
            except FileNotFoundError:
                with suppress(OSError):
                    os.makedirs(FOLDER, exist_ok=True)
            except OSError:
                return

    def end(self, targets: list[str], mark: str, succeeded: bool | None) -> None:
        """`succeeded` is None if it never began. A failure that has left no file needs no record."""
        for target in targets:
            path = f"{FOLDER}/{_key(target)}@{mark}"
            if succeeded is not False or not (os.path.lexists(target) or target.endswith(")")):
                _remove(path)
            elif not os.path.exists(path):  # the recipe has cleaned the folder
                self._create(path)
        for name in self._inherited.pop(mark, ()) if succeeded is not None else ():
            _remove(f"{FOLDER}/{name}")

    def forget(self, target: str) -> None:
        self._has_written = True
        for name in self.found.files.pop(_key(target), ()):
            _remove(f"{FOLDER}/{name}")

    def close(self) -> None:
        if self._has_written:
            with suppress(OSError):
                os.rmdir(FOLDER)
                os.rmdir(os.path.dirname(FOLDER))


def _remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        pass


def _end_orphans(mark: str) -> None:
    """A recipe may outlive its make, and still be writing."""
    owner = re.match(r"make(\d{1,9})x", mark)
    if owner is None or _is_alive(int(owner[1])):
        return
    deadline = monotonic() + 10
    while (left := processes.find(mark)) and monotonic() < deadline:
        processes.send(left, signal.SIGKILL)
        sleep(0.005)


def _is_alive(pid: int) -> bool:
    return read_proc(pid, "stat").rpartition(b")")[2].split()[:1] not in ([], [b"Z"])
