"""The half of a storage that is the same for all: telling the scheduler which hosts hold each task's inputs.

It adds up a stale task's input bytes by host, posts a Moved event when that changes while the task is queued, and
holds the first tasks back for `--partition`. Where each file is, only the storage knows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.data.partitioning import Partitioning
    from pwflow.data.storage import Near, StorageContext
    from pwflow.model.frontend import Read, TaskId, TaskSpec
    from pwflow.model.resources import Request
    from pwflow.state.events import LocalityFields

_LONG_LIST = 256
_REVIEW_DELAY = 0.02


class Holdings(NamedTuple):
    """Where the bytes of one task's inputs are."""

    by_host: dict[int, int]
    known: int
    """The bytes of the inputs whose hosts are known."""
    is_fresh: bool
    """Most of those bytes were written in this run."""

    @property
    def near(self) -> Near:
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


class Affinity:
    """A base for storages. A subclass gives `_hosts_of`, adds to `_new_files`, and calls `_files_moved`."""

    def __init__(self, context: StorageContext, files_may_move: bool, weighs_sources: bool = True) -> None:
        """With `weighs_sources`, a partition lets a first task leave its host for one that holds large inputs."""
        self._context = context
        self._post, self._emit = context.registry.post, context.registry.emit
        self._files_may_move = files_may_move
        self._new_files: set[str] = set()
        self._queued: dict[TaskId, tuple[Sequence[Read], Near]] = {}
        """The inputs of each task that has yet to start, and what the scheduler was last told of them."""
        self._readers: dict[str, list[TaskId]] = {}
        self._to_review: dict[TaskId, None] = {}
        self._long_lists: dict[int, tuple[Sequence[Read], Holdings]] = {}
        """By the id of a list of inputs that many tasks share. The list is kept so that the id stays its own."""
        self._partitioning: Partitioning | None = None
        if context.files and context.settings.partition and context.settings.affinity:
            from pwflow.data import partitioning

            self._partitioning = partitioning.Partitioning(context, context.files, weighs_sources)
        self.holds_tasks = files_may_move or self._partitioning is not None

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        """Returns the hosts that hold a file, or None if that is unknown. `writer` is the host in its record."""
        raise NotImplementedError

    def added(self, tasks: Sequence[TaskSpec]) -> None:
        if self._partitioning:
            self._partitioning.added(tasks)

    def hold_placement(self, task: TaskSpec, request: Request, then: Callable[[], object]) -> bool:
        return self._partitioning is not None and not request.local and self._partitioning.hold(then)

    def catch_up(self) -> m.FilesLost | None:
        if self._partitioning:
            self._partitioning.catch_up()
        return None

    def nearness(self, task: TaskSpec, inputs: Sequence[Read]) -> tuple[Near, bool]:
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
        return self._bytes_at(start.host, start.task, inputs)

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
