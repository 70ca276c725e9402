"""The one interface through which the master learns where files are, and has them moved.

`Storage` also does what is the same for all storages: it adds up a stale task's input bytes by host, tells the
scheduler when that changes while the task is queued, and holds the first tasks back for `--partition`. A subclass knows
where each file is. `SharedStorage` is the default, and `open_storage` in `master/context.py` chooses among them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.scheduler import messages as m
from pwflow.state.journal import LOCATION

if TYPE_CHECKING:
    from pwflow.cluster.registry import HostRegistry
    from pwflow.cluster.spec import Cluster
    from pwflow.config.settings import Settings
    from pwflow.data.partitioning import Partitioning
    from pwflow.data.transfers import Transfers
    from pwflow.errors import PwflowError
    from pwflow.model.frontend import DeclaredFiles, FrontEnd, Read, TaskId, TaskSpec
    from pwflow.model.resources import Request
    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import AttemptResult, OutputPolicy, ReleaseAttempt, StagingPlan
    from pwflow.scheduler.scheduler import Scheduler
    from pwflow.state.events import LocalityFields
    from pwflow.state.journal import Journal

_LONG_LIST = 256  # more inputs than this are added up once for all the tasks that share the list
_REVIEW_DELAY = 0.02


class StorageContext(NamedTuple):
    """What the master gives a storage. A storage reads the scheduler's state, but changes it only by events."""

    loop: Loop
    settings: Settings
    cluster: Cluster
    registry: HostRegistry  # the hosts, with `post` for the scheduler's events and `emit` for the run log's
    front: FrontEnd
    files: DeclaredFiles | None
    journal: Journal
    scheduler: Scheduler
    send: Callable[[int, ReleaseAttempt], object]
    transfers: Callable[[], Transfers]
    stop: Callable[[PwflowError], object]


class Holdings(NamedTuple):
    """Where the bytes of one task's inputs are."""

    by_host: dict[int, int]
    known: int  # the bytes of the inputs whose hosts are known
    is_fresh: bool  # most of those bytes were written in this run

    @property
    def near(self) -> m.InputBytes:
        """Leaves out the master's folder under staged storage, since every file comes there in the end."""
        return tuple(sorted([pair for pair in self.by_host.items() if pair[0] >= 0]))


def holdings_of(
    inputs: Sequence[Read], hosts_of: Callable[[str, str | None], Collection[int] | None], new_files: Container[str]
) -> Holdings:
    by_host: dict[int, int] = {}
    known = fresh = 0
    for path, size, writer in inputs:
        hosts = hosts_of(path, writer) if size else None
        if hosts is not None:
            known += size
            fresh += size * (path in new_files)
            for host in hosts:
                by_host[host] = by_host.get(host, 0) + size
    return Holdings(by_host, known, 2 * fresh > known)


class Storage:
    """Where a run's files are kept. No method blocks, and the defaults suit a storage on which no file has to move.

    A subclass gives `_hosts_of`, adds to `_new_files`, and calls `_files_moved`. The three flags say which methods the
    master must call for a task, so a plain task costs no call at all.
    """

    locates_inputs = True  # call `nearness` and `bytes_read` for a task that has inputs
    holds_tasks = False  # call `hold_placement`
    stages_files = False  # call the methods from `hold_check` to `deleted`, and send no task before its check

    def __init__(self, context: StorageContext, files_may_move: bool) -> None:
        self._context = context
        self._post, self._emit = context.registry.post, context.registry.emit
        self._files_may_move = files_may_move
        self.written: list[tuple[Sequence[str], str]] = []
        """Unless files are staged, the master appends the outputs of each success, with the name of its host."""
        self._new_files: dict[str, str] = {}  # those of this run, each with the host that wrote it if that matters
        self._queued: dict[TaskId, tuple[Sequence[Read], m.InputBytes]] = {}  # inputs, and what the scheduler was told
        self._readers: dict[str, list[TaskId]] = {}
        self._to_review: dict[TaskId, None] = {}
        self._long_lists: dict[int, tuple[Sequence[Read], Holdings]] = {}  # by id; keeping the list keeps its id unique
        self._partitioning: Partitioning | None = None
        if context.files and context.settings.partition and context.settings.affinity:
            from pwflow.data.partitioning import Partitioning

            self._partitioning = Partitioning(
                context.loop, context.registry, context.scheduler, context.files, context.cluster
            )
        self.holds_tasks = files_may_move or self._partitioning is not None

    def added(self, tasks: Sequence[TaskSpec]) -> None:
        """The front end has handed over these tasks."""
        if self._partitioning:
            self._partitioning.added(tasks)

    def hold_placement(self, task: TaskSpec, request: Request, then: Callable[[], object]) -> bool:
        """Returns True, and calls back later, if a stale task cannot be queued yet. May raise PwflowError."""
        return self._partitioning is not None and not request.local and self._partitioning.hold(then)

    def nearness(self, task: TaskSpec, inputs: Sequence[Read]) -> tuple[m.InputBytes, bool]:
        """Returns `near` and `fresh` for a stale task, as the scheduler takes them. Moved events follow any change."""
        if not self._context.settings.affinity:
            return (), False
        found = self._holdings(inputs)
        near = found.near if found.by_host else ()
        if self._files_may_move and len(inputs) <= _LONG_LIST:
            self._queued[task.id] = inputs, near
            for path, _, _ in inputs:
                self._readers.setdefault(path, []).append(task.id)
        return near, found.is_fresh

    def bytes_read(self, start: m.Start, inputs: Sequence[Read]) -> LocalityFields:
        """An attempt has begun. Returns what the run log says of its inputs."""
        return self._bytes_at(start.host, start.task, inputs)

    def hold_check(self, task: TaskSpec, then: Callable[[PwflowError | None], object]) -> bool:
        """Returns True, and calls back later, if a task's check needs files that the master does not have yet."""
        return False

    def stage_in(self, start: m.Start, outputs: OutputPolicy) -> StagingPlan:
        """Sends an attempt's inputs to its host, where the attempt waits for them."""
        return {}

    def stage_out(self, ended: m.Ended, result: AttemptResult) -> None:
        """Amends `result`, and posts `ended` once the master's folder is as a shared one would be after the attempt."""
        self._post(ended)

    def accepted(self, start: m.Start) -> None:
        """The attempt has succeeded, and its outputs are the task's."""

    def given_up(self, start: m.Start) -> None:
        """The attempt has ended in any other way, or was withdrawn."""

    def abandoned(self, task: TaskSpec) -> None:
        """This run will not make the task's outputs."""

    def deleted(self, task: TaskSpec) -> None:
        """A temp's outputs are being deleted."""

    def catch_up(self) -> m.FilesLost | None:
        """Returns the event for outputs that were lost with hosts. Call it once the scheduler has heard of those."""
        if self._partitioning:
            self._partitioning.catch_up()
        return None

    def host_is_called(self, host: int, names: Sequence[str]) -> None:
        """A host has said by which names a file system may know it."""

    def stranded(self, host: int, paths: Sequence[str], count: int) -> None:
        """A worker exits, and `count` files that tasks wrote are deleted with its work folder. `paths` are a few."""

    def evacuate(self, host: int, then: Callable[[], object]) -> None:
        """Calls back once a host that is to leave holds no file's only copy."""
        then()

    def has_work_left(self) -> bool:
        """Whether results have yet to reach the master. Ask once the scheduler has nothing left to do."""
        return False

    def flush(self) -> bool:
        """Records where the `written` files are. Returns False while some answer about that is outstanding."""
        return True

    def close(self) -> None:
        """Ends all that the storage has started."""

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        """Returns the hosts that hold a file, or None if that is unknown. `writer` is the host in its record."""
        raise NotImplementedError

    def _bytes_at(self, place: int, task: TaskSpec, inputs: Sequence[Read]) -> LocalityFields:
        self._queued.pop(task.id, None)
        found = self._holdings(inputs)
        return {"input_bytes": found.known, "local_bytes": found.by_host.get(place, 0)} if found.known else {}

    def _holdings(self, inputs: Sequence[Read]) -> Holdings:
        if len(inputs) <= _LONG_LIST:
            return holdings_of(inputs, self._hosts_of, self._new_files)
        if id(inputs) not in self._long_lists:
            if len(self._long_lists) > _LONG_LIST:
                self._long_lists.clear()
            self._long_lists[id(inputs)] = inputs, holdings_of(inputs, self._hosts_of, self._new_files)
        return self._long_lists[id(inputs)][1]

    def _files_moved(self, paths: list[str] | None) -> None:
        """With None, any file may have moved."""
        self._long_lists.clear()
        was_due = bool(self._to_review)
        if paths is None:
            self._to_review = dict.fromkeys(self._queued)
        for path in paths or ():
            if path in self._readers:
                self._readers[path] = [task for task in self._readers[path] if task in self._queued]
                self._to_review.update(dict.fromkeys(self._readers[path]))
        if self._to_review and not was_due:
            self._context.loop.call_later(_REVIEW_DELAY, self._review)

    def _review(self) -> None:
        tasks, self._to_review = self._to_review, {}
        for task in filter(self._queued.__contains__, tasks):
            inputs, told = self._queued[task]
            if self._context.scheduler.task_status(task).is_ready and (near := self._holdings(inputs).near) != told:
                self._queued[task] = inputs, near
                self._post(m.Moved(task, near))


class SharedStorage(Storage):
    """A folder that all hosts share. No file has to move, and each is taken to be on the host that wrote it.

    That is true of a node's own disk, and at least of its page cache otherwise.
    """

    def __init__(self, context: StorageContext, has_provider: bool = False) -> None:
        super().__init__(context, files_may_move=has_provider)
        self.locates_inputs = has_provider or not context.cluster.is_one_host
        self._unrecorded: dict[str, str] = {}  # the paths taken from `written` since the last flush, with their hosts
        self._names = HostNames()
        self._hosts_named = 0

    def flush(self) -> bool:
        self._take_written()
        new, self._unrecorded = self._unrecorded, {}
        if new:
            self._locate(new)
        return True

    def _take_written(self) -> dict[str, str]:
        new = {path: host for paths, host in self.written for path in paths}
        self.written.clear()
        self._unrecorded |= new
        if self.locates_inputs:
            self._new_files.update(new)
        return new

    def _locate(self, writers: dict[str, str]) -> None:
        """Records where new files are, given the host that wrote each."""
        # A task's record names that host, so the journal needs no entry, and a provider's earlier one is out of date.
        journal = self._context.journal
        for path in writers.keys() & journal.tables[LOCATION].keys():
            journal.remove(LOCATION, path)
        self._emit({"event": "located", "files": {path: [host] for path, host in writers.items()}})

    def _holdings(self, inputs: Sequence[Read]) -> Holdings:
        if self.written:
            self._take_written()
        if self._hosts_named < len(self._context.registry.specs):
            self._name_new_hosts()
        return super()._holdings(inputs)

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        name = self._new_files.get(path, writer)
        return self._names.match(name) if name else None

    def _name_new_hosts(self) -> None:
        specs = self._context.registry.specs
        for index, spec in enumerate(specs[self._hosts_named :], self._hosts_named):
            for name in {spec.name, spec.machine}:
                self._names.add(index, name, is_listed=True)
            if spec.is_local:
                self._names.add(index, os.uname().nodename, is_listed=False)
        self._hosts_named = len(specs)


_is_address = re.compile(r"[0-9.]+|.*:.*").fullmatch


class HostNames:
    """Tells which of a run's hosts a record or a provider means, by whichever name or address it calls them.

    A name in the hosts file wins over one that a host gives itself; a whole name over a short one, and that over an
    address that two names share. A short name that would fit several hosts in different domains fits none.
    """

    def __init__(self) -> None:
        self._listed: dict[str, set[int]] = {}
        self._own: dict[str, set[int]] = {}
        self._by_short_name: dict[str, set[str]] = {}
        self._addresses: dict[str, set[str]] = {}
        self._matches: dict[str, frozenset[int]] = {}

    def add(self, host: int, name: str, is_listed: bool) -> None:
        name = _plain(name)
        (self._listed if is_listed else self._own).setdefault(name, set()).add(host)
        if not _is_address(name):
            self._by_short_name.setdefault(name.partition(".")[0], set()).add(name)
        self._matches.clear()

    def add_addresses(self, addresses: dict[str, set[str]]) -> None:
        self._addresses |= addresses
        self._matches.clear()

    def to_look_up(self, names: Iterable[str]) -> list[str]:
        """Returns what has to be resolved to addresses before these names can be called unknown."""
        unknown = [name for name in map(_plain, names) if name not in self._addresses and not self.match(name)]
        others = [name for name in self._listed if name not in self._addresses] if unknown else []
        return list(dict.fromkeys(unknown + others))

    def match(self, name: str) -> frozenset[int]:
        if name not in self._matches:
            plain = _plain(name)
            self._matches[name] = frozenset(self._named(plain) or self._by_short(plain) or self._by_address(plain))
        return self._matches[name]

    def _named(self, name: str) -> set[int]:
        return self._listed.get(name) or self._own.get(name) or set()

    def _by_short(self, name: str) -> set[int]:
        short, dot, _ = name.partition(".")
        if _is_address(name):
            return set()
        if dot:
            return self._named(short)
        hosts = {frozenset(self._named(full)) for full in self._by_short_name.get(name, ())}
        return set(hosts.pop()) if len(hosts) == 1 else set()

    def _by_address(self, name: str) -> set[int]:
        addresses = self._addresses.get(name, set()) | {name}
        known = (*self._listed, *self._own)
        same = [other for other in known if other in addresses or addresses & self._addresses.get(other, set())]
        return {host for other in same for host in self._named(other)}


def _plain(name: str) -> str:
    return name.lower().rstrip(".")
