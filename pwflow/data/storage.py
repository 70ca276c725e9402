"""The one interface through which the master learns where files are, and has them moved.

`Storage` also does what is the same for all storages: it adds up a stale task's input bytes by host, tells the
scheduler when that changes while the task is queued, and holds the first tasks back for `--partition`. A new storage
is a module with a subclass, which knows where each file is, and one branch in `choice.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.scheduler import messages as m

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


def tally(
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
        """A worker that exits has named the first of the files that go with its work folder."""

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
            return tally(inputs, self._hosts_of, self._new_files)
        if id(inputs) not in self._long_lists:
            if len(self._long_lists) > _LONG_LIST:
                self._long_lists.clear()
            self._long_lists[id(inputs)] = inputs, tally(inputs, self._hosts_of, self._new_files)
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
