"""Under staged storage: which machines hold each file, and the transfers that bring it to those that need it.

`Copies` sends each input once to each host. `RemoteOutputs` follows what tasks have made on hosts until that is in the
master's folder, deleted, or lost. Only the master says where a file goes, and a file appears there only whole.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count
from stat import S_IMODE, S_IRWXU
from time import monotonic, time
from typing import TYPE_CHECKING, Protocol

from pwflow.data.storage import StorageContext
from pwflow.data.transfers import MASTER, Failure, Transfer, Transfers, files_to_read, files_to_write
from pwflow.errors import PwflowError
from pwflow.model.frontend import StagedFile, TaskSpec
from pwflow.model.paths import parents_of, show_name
from pwflow.remote.files.aside import make_folders, remove, set_aside
from pwflow.remote.files.outputs import Outputs
from pwflow.remote.files.stamps import digest
from pwflow.state.folder import INCOMING

if TYPE_CHECKING:
    from pwflow.state.events import StagedEvent

_EVACUATION_PAUSE = 0.1
_CLOCK_TICK = 0.02  # a file's times may lag behind the clock by so many seconds
_BATCH_BYTES = 8 << 20
_BATCH_FILES = 500
_versions = count()


class Waiter(Protocol):
    """An attempt that waits for files."""

    @property
    def is_waiting(self) -> bool: ...

    def got(self) -> None:
        """One of the files has arrived."""

    def missed(self, problem: str | None) -> None:
        """One of the files will not arrive. With None it was lost, and has to be made again."""


class FileVersion:
    """One version of a file or directory. If it lies `within` a known directory, it is also wherever that is."""

    def __init__(self, staged_file: StagedFile, holder: int | None, within: FileVersion | None = None) -> None:
        self.path, self.name, self.size = staged_file
        self.version = next(_versions)
        self.known_since = time()
        self.within = within
        self.inner: list[FileVersion] = []
        self.stamp: list[int] | None = None  # the size and mtime that a task on a host gave it
        self.is_being_fetched = False
        self.holders = set() if holder is None else {holder}  # `places` adds those that hold the directory around it
        self.waiters: dict[int, list[Waiter]] = {}  # by the host that is to get it
        self.sendings: dict[int, Transfer] = {}  # likewise

    @property
    def whole(self) -> FileVersion:
        return self.within or self

    @property
    def places(self) -> set[int]:
        return self.holders | self.within.holders if self.within else self.holders


class Copies:
    """Every file that a run has sent or made, with the machines that hold it and the attempts that wait for it."""

    def __init__(self, context: StorageContext, on_moved: Callable[[list[str]], object]) -> None:
        self.transfers = context.transfers()
        self._registry = context.registry
        self._on_moved = on_moved
        self.files: dict[str, FileVersion] = {}  # the current versions, by their names on the hosts
        self._sendings: dict[Transfer, list[FileVersion]] = {}

    def name_of(self, place: int) -> str:
        return "" if place == MASTER else self._registry.specs[place].name

    def report_sent(self, transfer: Transfer, files: Sequence[FileVersion]) -> None:
        paths = [file.path for file in files]
        event: StagedEvent = {
            "event": "staged",
            "source": self.name_of(transfer.source),
            "target": self.name_of(transfer.target),
            "files": len(paths),
            "paths": paths[:10],
            "bytes": transfer.size,
            "seconds": round(monotonic() - transfer.began, 4),
        }
        self._registry.emit(event)
        self._on_moved(paths)

    def find(self, staged_file: StagedFile) -> FileVersion:
        """Returns a file's current version. One that no host has made in this run is in the master's folder."""
        file = self.files.get(staged_file.name)
        if file is None:
            within = self._around(staged_file.name)
            if within and within.stamp is None and _has_changed(staged_file.path, within.known_since):
                within = None  # the master's directory may have been sent without this version
            file = self.files[staged_file.name] = FileVersion(staged_file, None if within else MASTER, within)
            if within:
                within.inner.append(file)
        file.size = staged_file.size
        return file

    def _around(self, name: str) -> FileVersion | None:
        return next((self.files[parent].whole for parent in parents_of(name) if parent in self.files), None)

    def places(self, name: str) -> set[int]:
        file = self.files.get(name) or self._around(name)
        return file.places if file else {MASTER}

    def add(self, staged_file: StagedFile, holder: int) -> FileVersion:
        """Adds a new version of a file. The one before must have been forgotten."""
        file = self.files[staged_file.name] = FileVersion(staged_file, holder)
        for name in parents_of(staged_file.name):
            if folder := self.files.get(name):  # a source directory, whose copies lack this now
                folder.holders &= {MASTER}
        return file

    def forget(self, name: str) -> set[int]:
        """Tells a file's waiters that it is gone. Returns the hosts that may hold any of it."""
        file = self.files.pop(name, None)
        if file is None:
            return set()
        if file.within:
            file.within.inner.remove(file)
        hosts: set[int] = set()
        broken: set[Transfer] = set()
        for each in (file, *file.inner):
            self.files.pop(each.name, None)
            hosts.update(each.holders, each.sendings)
            broken.update(each.sendings.values())
            for host in list(each.waiters):
                self._fail(each, host, None)
        self._start_over(broken)
        return hosts - {MASTER}

    def send_awaited(self, files: Iterable[FileVersion]) -> None:
        """Starts each transfer that is possible now for the waiters of these files."""
        batches: dict[tuple[int, int], list[FileVersion]] = {}
        for file in dict.fromkeys(files):
            places = file.places
            for host, waiters in list(file.waiters.items()):
                if host in places:
                    for waiter in file.waiters.pop(host):
                        waiter.got()
                elif not any(waiter.is_waiting for waiter in waiters):
                    del file.waiters[host]
                elif places and host != MASTER and host not in file.sendings and not file.whole.is_being_fetched:
                    batches.setdefault((min(places), host), []).append(file)  # from the master, if it has the file
        for (source, target), batch in batches.items():
            for part in _in_parts(batch):
                self._send(source, target, part)

    def drop_unwanted(self, files: Iterable[FileVersion], host: int) -> None:
        """Stops sending what nothing waits for any more."""
        for transfer in {file.sendings[host] for file in files if host in file.sendings}:
            if not any(waiter.is_waiting for file in self._sendings[transfer] for waiter in file.waiters.get(host, ())):
                self._stop(transfer)

    def host_lost(self, host: int) -> None:
        for file in self.files.values():
            file.holders.discard(host)
            file.waiters.pop(host, None)
        self._start_over([each for each in self._sendings if host in (each.source, each.target)])

    def _start_over(self, transfers: Iterable[Transfer]) -> None:
        self.send_awaited([file for transfer in transfers for file in self._stop(transfer)])

    def _send(self, source: int, target: int, files: list[FileVersion]) -> None:
        names = [file.name for file in files]
        if source == MASTER:
            reading = files_to_read([file.path for file in files], follow=True)
        else:
            reading = files_to_read(names, [file.stamp for file in files])
        size = sum(file.size for file in files)
        transfer: Transfer = Transfer(
            source, target, reading, files_to_write(names), size, lambda failure: self._ended(transfer, failure)
        )
        self._sendings[transfer] = files
        for file in files:
            file.sendings[target] = transfer
        self.transfers.start(transfer)

    def _stop(self, transfer: Transfer) -> list[FileVersion]:
        self.transfers.abort(transfer)
        for file in (files := self._sendings.pop(transfer)):
            del file.sendings[transfer.target]
        return files

    def _ended(self, transfer: Transfer, failure: Failure | None) -> None:
        files, host = self._stop(transfer), transfer.target
        if failure is None:
            for file in files:
                file.holders.add(host)
            self.report_sent(transfer, files)
            self.send_awaited(files)
        elif len(files) > 1:  # halving finds the file that is at fault, so that only its readers fail
            self.send_awaited(files[: len(files) // 2])
            self.send_awaited(files[len(files) // 2 :])
        else:
            doing = "stored on" if failure[0] == host else "read on"
            where = self.name_of(failure[0]) or "the master"
            self._fail(files[0], host, f"its input {show_name(files[0].path)} cannot be {doing} {where}: {failure[1]}")

    def _fail(self, file: FileVersion, host: int, problem: str | None) -> None:
        for waiter in file.waiters.pop(host, ()):
            waiter.missed(problem)


def _has_changed(path: str, since: float) -> bool:
    try:
        return os.stat(path).st_ctime >= since - _CLOCK_TICK
    except OSError:
        return True


def _in_parts(files: list[FileVersion]) -> list[list[FileVersion]]:
    parts: list[list[FileVersion]] = []
    room = 0
    for file in files:
        if not parts or file.size > room or len(parts[-1]) == _BATCH_FILES:
            parts.append([])
            room = _BATCH_BYTES
        parts[-1].append(file)
        room -= file.size
    return parts


class _TaskOutputs:
    """One task's outputs, which travel together and are lost together."""

    def __init__(self, task: TaskSpec, files: list[FileVersion], on_master: Outputs) -> None:
        self.task = task
        self.files = files
        self.on_master = on_master  # their paths in the master's folder, with what was set aside there
        self.stage_out: StageOut | None = None

    @property
    def holders(self) -> set[int]:
        return set.intersection(*(file.holders for file in self.files))


class RemoteOutputs:
    """The outputs that exist only on hosts. A temp's stay until the master needs them, and others are fetched at once.

    What lay at an output's path is set aside before the task's success is recorded. So if the master is killed with
    the output still on its way, the next run finds it missing, and never takes the old file for it.
    """

    def __init__(self, context: StorageContext, copies: Copies, on_arrival: Callable[[str], object]) -> None:
        self._context = context
        self._copies = copies
        self._on_arrival = on_arrival
        self.away: dict[str, _TaskOutputs] = {}  # the outputs that the master does not have yet, by each of their paths
        self.lost: dict[str, TaskSpec] = {}  # the task that makes each file whose only copy was lost with a host
        self.unfinished = 0  # the stage-outs in progress, and the removals of the old files that they replace
        self._watchers: dict[str, list[Callable[[bool], object]]] = {}

    def made(self, task: TaskSpec, outputs: list[StagedFile], host: int, mtimes: list[int], on_master: Outputs) -> None:
        files = [self._copies.add(staged_file, host) for staged_file in outputs]
        result = _TaskOutputs(task, files, on_master)
        for file, mtime in zip(files, mtimes, strict=True):
            file.stamp = [file.size, mtime]
            self.lost.pop(file.path, None)
            self.away[file.path] = result
        is_needed_here = not task.temp or task.kept or len(files) > len(task.outputs)  # side files may outlast a temp
        if is_needed_here or self._context.scheduler.task_status(task.id).is_pinned or self.is_awaited(task):
            self.fetch(files[0].path)
        else:
            self._drop_old_copies(result)

    def made_on_master(self, outputs: list[StagedFile]) -> None:
        for staged_file in outputs:
            self._copies.add(staged_file, MASTER)
            self.lost.pop(staged_file.path, None)
            self.tell_watchers(staged_file.path, True)

    def watch(self, path: str, callback: Callable[[bool], object]) -> None:
        """Calls back with True once the master has a file that is away or lost, or with False if it never will."""
        self._watchers.setdefault(path, []).append(callback)

    def is_awaited(self, task: TaskSpec) -> bool:
        return not self._watchers.keys().isdisjoint(task.outputs)

    def tell_watchers(self, path: str, has_come: bool) -> None:
        for callback in self._watchers.pop(path, ()):
            callback(has_come)

    def fetch(self, path: str) -> None:
        """Starts fetching the outputs that include `path`, if they are away."""
        result = self.away.get(path)
        if not result or result.stage_out:
            return
        files = [StagedFile(file.path, file.name, file.size) for file in result.files]
        stamps, limit = [file.stamp for file in result.files], sum(file.size for file in files)
        try:
            on_end = partial(self._arrived, result)
            result.stage_out = StageOut(self._copies.transfers, min(result.holders), files, stamps, limit, on_end)
        except OSError as error:
            self._fail(result, (MASTER, error.strerror or str(error)))
        else:
            self._set_fetching(result, True)

    def fetch_pinned(self) -> None:
        """Fetches the temps that a target has come to need since they were made."""
        for path, result in list(self.away.items()):
            if self._context.scheduler.task_status(result.task.id).is_pinned:
                self.fetch(path)

    def _set_fetching(self, result: _TaskOutputs, is_fetching: bool) -> None:
        self.unfinished += 1 if is_fetching else -1
        for file in result.files:
            file.is_being_fetched = is_fetching
        if not is_fetching:
            result.stage_out = None

    def _arrived(self, result: _TaskOutputs, failure: Failure | None) -> None:
        stage_out = result.stage_out
        assert stage_out
        try:
            if failure is None:
                stage_out.publish()
        except OSError as error:
            failure = MASTER, error.strerror or str(error)
        if failure:
            self._fail(result, failure)
            return
        self._set_fetching(result, False)
        self._copies.report_sent(stage_out.transfer, result.files)
        self._drop_old_copies(result)
        for file in result.files:
            file.holders.add(MASTER)
            del self.away[file.path]
            self._on_arrival(file.path)
            self.tell_watchers(file.path, True)
        self._copies.send_awaited(each for file in result.files for each in (file, *file.inner))

    def _fail(self, result: _TaskOutputs, failure: Failure) -> None:
        where = "written on the master" if failure[0] == MASTER else f"read on {self._copies.name_of(failure[0])}"
        name = show_name(result.task.name)
        self._context.stop(PwflowError(f"{name} was made, but cannot be {where}: {failure[1]}"))
        self._lose(result)

    def _drop_old_copies(self, result: _TaskOutputs) -> None:
        def done(*_: object) -> None:  # a copy that cannot be removed does no harm
            self.unfinished -= 1

        if result.on_master.replaces_any:
            self.unfinished += 1
            paths = [file.path for file in result.files]
            self._context.loop.in_thread(partial(result.on_master.drop_old_copies, paths), done)

    def discard(self, paths: Sequence[str]) -> None:
        """Forgets outputs that are deleted or made anew."""
        for path in paths:
            result = self.away.pop(path, None)
            if result and result.stage_out:
                result.stage_out.abort()
                self._set_fetching(result, False)

    def _lose(self, result: _TaskOutputs) -> None:
        self.discard([file.path for file in result.files])
        for file in result.files:
            self.lost[file.path] = result.task
            self._copies.forget(file.name)

    def evacuate(self, host: int, then: Callable[[], object]) -> None:
        """Calls back once each output that only hosts have, and that this host has, is fetched or gone."""
        for path in [path for path, result in self.away.items() if host in result.holders]:
            self.fetch(path)
        if any(host in result.holders for result in self.away.values()):
            self._context.loop.call_later(_EVACUATION_PAUSE, lambda: self.evacuate(host, then))
        else:
            then()

    def host_lost(self, host: int) -> list[TaskSpec]:
        """Returns the tasks whose outputs went with the host."""
        self._copies.host_lost(host)
        tasks = []
        for result in dict.fromkeys(self.away.values()):
            if not result.holders:
                self._lose(result)
                tasks.append(result.task)
            elif result.stage_out and result.stage_out.transfer.source == host:
                result.stage_out.abort()
                self._set_fetching(result, False)
                self.fetch(result.files[0].path)
        return tasks


class StageOut:
    """Brings files from a host to the master. Once `on_end` is called with no failure, `publish` puts them in place.

    With no `stamps`, the host need not have the files. `limit` bounds their size. Creating one may raise OSError.
    """

    def __init__(
        self,
        transfers: Transfers,
        host: int,
        files: list[StagedFile],
        stamps: list[list[int] | None] | None,
        limit: int | None,
        on_end: Callable[[Failure | None], object],
    ) -> None:
        self._transfers = transfers
        self._paths = [file.path for file in files]
        self._stamps = stamps
        self._spools = [_spool_for(path) for path in self._paths]
        reading = files_to_read([file.name for file in files], stamps, may_lack=stamps is None)
        size = sum(file.size for file in files)
        self.transfer = Transfer(host, MASTER, reading, files_to_write(self._spools, limit), size, on_end)
        self._clear()
        transfers.start(self.transfer)

    def abort(self) -> None:
        self._transfers.abort(self.transfer)
        self._clear()

    def _clear(self) -> None:
        self._transfers.remove(MASTER, [*map(os.path.dirname, self._spools)])

    def publish(self, replace: bool = False) -> None:
        """Moves the files into place, setting aside what has appeared there unless `replace`. Raises OSError."""
        for spool, made in zip(self._spools, self._stamps or (), strict=False):
            if made and not (os.path.isdir(spool) or (os.path.isfile(spool) and os.path.getsize(spool) == made[0])):
                raise OSError("its host sent something other than what the task had made")
        for spool, path in zip(self._spools[::-1], self._paths[::-1], strict=True):  # side files before outputs
            if os.path.lexists(spool):
                copy = os.path.lexists(path) and set_aside(path)
                _move(spool, path)
                if copy and replace:
                    remove(copy)


def _spool_for(path: str) -> str:
    """Returns a path from which a rename reaches `path`. The next try clears what a kill leaves there."""
    folder = os.path.dirname(path) or "."
    make_folders(folder)
    make_folders(INCOMING)
    if os.stat(folder).st_dev == os.stat(INCOMING).st_dev:
        return os.path.join(INCOMING, os.urandom(8).hex(), "file")
    return os.path.join(folder, f".pwflow-incoming-{digest(path)}", "file")


def _move(spool: str, path: str) -> None:
    mode = S_IMODE(os.stat(spool).st_mode)
    is_closed = os.path.isdir(spool) and mode & S_IRWXU != S_IRWXU
    if is_closed:  # moving a directory writes to it
        os.chmod(spool, mode | S_IRWXU)
    os.rename(spool, path)
    if is_closed:
        os.chmod(path, mode)
    with suppress(OSError):
        os.rmdir(os.path.dirname(spool))
