"""Which machines hold each file, and the sending of files to the hosts that wait for them, once for each host."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from time import time
from typing import TYPE_CHECKING, Protocol

from pwflow.cluster.validation import Message
from pwflow.data.transfers import HOME, Failure, Transfer, Transfers
from pwflow.model.frontend import StagedFile
from pwflow.model.paths import parents_of, show_name
from pwflow.remote.files.outputs import Outputs
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import FilesToRead, FilesToWrite, OutputPolicy

_CLOCK_TICK = 0.02
"""By so much a file's times may lag behind the clock."""
_BATCH_BYTES = 8 << 20
_BATCH_FILES = 500
_versions = count()


class Waiter(Protocol):
    @property
    def is_waiting(self) -> bool: ...
    def got(self) -> None: ...

    def missed(self, problem: str | None) -> None:
        """With None, the file is gone and has to be made again."""


class File:
    """One version of a file or directory. One that lies in a known directory is also wherever that is."""

    def __init__(self, staged_file: StagedFile, holder: int | None, within: File | None = None) -> None:
        self.path, self.name, self.size = staged_file
        self.version = next(_versions)
        self.known_since = time()
        self.within = within
        self.inner: list[File] = []
        self.stamp: list[int] | None = None
        """The size and mtime that a task on a host gave it."""
        self.is_coming_home = False
        self.holders: set[int] = set() if holder is None else {holder}
        self.waiters: dict[int, list[Waiter]] = {}
        self.sendings: dict[int, _Sending] = {}

    @property
    def whole(self) -> File:
        return self.within or self

    @property
    def places(self) -> set[int]:
        return self.holders | self.within.holders if self.within else self.holders


class _Sending:
    transfer: Transfer

    def __init__(self, files: list[File]) -> None:
        self.files = files


class Copies:
    def __init__(
        self,
        transfers: Transfers,
        name_of: Callable[[int], str],
        on_sent: Callable[[Transfer, Sequence[File]], object],
    ) -> None:
        self._transfers = transfers
        self._name_of = name_of
        self._on_sent = on_sent
        self.files: dict[str, File] = {}
        """By their names on the hosts."""
        self._sendings: set[_Sending] = set()

    def find(self, staged_file: StagedFile) -> File:
        """A file that no host has made in this run is the master's."""
        file = self.files.get(staged_file.name)
        if file is None:
            within = self._around(staged_file.name)
            if within and within.stamp is None and _has_changed(staged_file.path, within.known_since):
                within = None  # the master's directory may have been sent without this version
            file = self.files[staged_file.name] = File(staged_file, None if within else HOME, within)
            if within:
                within.inner.append(file)
        file.size = staged_file.size
        return file

    def _around(self, name: str) -> File | None:
        return next((self.files[parent].whole for parent in parents_of(name) if parent in self.files), None)

    def places(self, name: str) -> set[int]:
        file = self.files.get(name) or self._around(name)
        return file.places if file else {HOME}

    def add(self, staged_file: StagedFile, holder: int) -> File:
        """A new version. Forget the one before it first."""
        file = self.files[staged_file.name] = File(staged_file, holder)
        for name in parents_of(staged_file.name):
            if folder := self.files.get(name):  # a source directory, whose copies lack this now
                folder.holders &= {HOME}
        return file

    def forget(self, name: str) -> set[int]:
        """Those that wait for it are told that it is gone. Returns the hosts that may hold any of it."""
        file = self.files.pop(name, None)
        if file is None:
            return set()
        if file.within:
            file.within.inner.remove(file)
        hosts: set[int] = set()
        broken: set[_Sending] = set()
        for each in (file, *file.inner):
            self.files.pop(each.name, None)
            hosts.update(each.holders, each.sendings)
            broken.update(each.sendings.values())
            for host in list(each.waiters):
                self._fail(each, host, None)
        self._start_over(broken)
        return hosts - {HOME}

    def wait(self, file: File, host: int, waiter: Waiter) -> None:
        file.waiters.setdefault(host, []).append(waiter)

    def supply(self, files: Iterable[File]) -> None:
        """Start whatever can be started for those that wait for these files."""
        batches: dict[tuple[int, int], list[File]] = {}
        for file in dict.fromkeys(files):
            places = file.places
            for host, waiters in list(file.waiters.items()):
                if host in places:
                    for waiter in file.waiters.pop(host):
                        waiter.got()
                elif not any(waiter.is_waiting for waiter in waiters):
                    del file.waiters[host]
                elif places and host != HOME and host not in file.sendings and not file.whole.is_coming_home:
                    batches.setdefault((min(places), host), []).append(file)  # the master, if it has it
        for (source, target), batch in batches.items():
            for part in _in_parts(batch):
                self._send(source, target, part)

    def drop_unwanted(self, files: Iterable[File], host: int) -> None:
        """Stop sending what nothing waits for any more."""
        for sending in {file.sendings[host] for file in files if host in file.sendings}:
            if not any(waiter.is_waiting for file in sending.files for waiter in file.waiters.get(host, ())):
                self._stop(sending)

    def host_lost(self, host: int) -> None:
        for file in self.files.values():
            file.holders.discard(host)
            file.waiters.pop(host, None)
        self._start_over([each for each in self._sendings if host in (each.transfer.source, each.transfer.target)])

    def _start_over(self, sendings: Iterable[_Sending]) -> None:
        files = []
        for sending in sendings:
            self._stop(sending)
            files += sending.files
        self.supply(files)

    def _send(self, source: int, target: int, files: list[File]) -> None:
        sending = _Sending(files)
        names = [file.name for file in files]
        reading: FilesToRead = {
            "paths": [file.path for file in files] if source == HOME else names,
            "stamps": [None if source == HOME else file.stamp for file in files],
            "may_lack": False,
            "follow": source == HOME,
        }
        writing: FilesToWrite = {"paths": names, "limit": None, "in_store": False}
        size = sum(file.size for file in files)
        sending.transfer = Transfer(source, target, reading, writing, size, lambda end: self._ended(sending, end))
        self._sendings.add(sending)
        for file in files:
            file.sendings[target] = sending
        self._transfers.start(sending.transfer)

    def _stop(self, sending: _Sending) -> None:
        self._transfers.abort(sending.transfer)
        self._sendings.remove(sending)
        for file in sending.files:
            del file.sendings[sending.transfer.target]

    def _ended(self, sending: _Sending, failure: Failure | None) -> None:
        self._stop(sending)
        files, host = sending.files, sending.transfer.target
        if failure is None:
            for file in files:
                file.holders.add(host)
            self._on_sent(sending.transfer, files)
            self.supply(files)
        elif len(files) > 1:  # halving finds the one that is at fault, so that only its readers fail
            self.supply(files[: len(files) // 2])
            self.supply(files[len(files) // 2 :])
        else:
            doing = "stored on" if failure[0] == host else "read on"
            where = self._name_of(failure[0]) or "the master"
            self._fail(files[0], host, f"its input {show_name(files[0].path)} cannot be {doing} {where}: {failure[1]}")

    def _fail(self, file: File, host: int, problem: str | None) -> None:
        for waiter in file.waiters.pop(host, ()):
            waiter.missed(problem)


def _has_changed(path: str, since: float) -> bool:
    try:
        return os.stat(path).st_ctime >= since - _CLOCK_TICK
    except OSError:
        return True


def _in_parts(files: list[File]) -> list[list[File]]:
    parts: list[list[File]] = []
    room = 0
    for file in files:
        if not parts or file.size > room or len(parts[-1]) == _BATCH_FILES:
            parts.append([])
            room = _BATCH_BYTES
        parts[-1].append(file)
        room -= file.size
    return parts


# One attempt's wait for its inputs to reach its host.


class Delivery:
    def __init__(
        self, attempt: m.Start, place: int, policy: OutputPolicy, send: Callable[[int, Message], object]
    ) -> None:
        self.attempt = attempt
        self.policy = policy
        self._send = send
        self.place = place
        self.outputs: list[str] = []
        """Their names in a work folder. A task on the master's machine has none."""
        self._versions: dict[str, int] = {}
        self.files: list[File] = []
        """The inputs that were not there yet."""
        self._missing = 0
        self.is_waiting = True
        self.is_unfed = False
        """An input was lost before it came, which is no fault of the task's."""
        self.checkpoint: StagedFile | None = None
        self.care: Outputs | None = None
        """Set once what lay at its outputs on the master has been set aside."""
        self.stamps: list[list[int]] = []

    def expect(self, files: list[File]) -> None:
        if self.place != HOME:
            self._versions = {file.name: file.version for file in files}
        self.files = [file for file in dict.fromkeys(files) if self.place not in file.places]
        self._missing = len(self.files) + 1
        self.got()

    def got(self) -> None:
        self._missing -= 1
        if not self._missing:
            self._release("")

    def missed(self, problem: str | None) -> None:
        self.is_unfed |= self.is_waiting and problem is None
        self._release(problem or "one of its inputs was lost with another host")

    def _release(self, problem: str) -> None:
        if self.is_waiting:
            self.is_waiting = False
            release = {"op": "stage", "do": "release", "id": self.attempt.id, "problem": problem}
            self._send(self.attempt.host, release | {"inputs": self._versions, "outputs": self.outputs})
