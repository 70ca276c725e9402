"""Looks after outputs once their attempts have ended: until they are on disk, and while a lost host may write them.

It also keeps the two things that a worker must be told of an output's past: which file the output has replaced, and
which copy its last failure has left.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, count
from typing import TYPE_CHECKING

from pwflow.errors import PwflowError
from pwflow.master.context import MasterContext
from pwflow.model.frontend import ExpectedFile, TaskId, TaskSpec
from pwflow.model.paths import show_some
from pwflow.remote.files.aside import answer_sync, fewest_paths
from pwflow.remote.wire.protocol import to_json
from pwflow.scheduler import messages as m
from pwflow.state.journal import FAILED_COPIES
from pwflow.state.records import Success

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, FilesSynced, RunTask, SyncFiles

_SYNC_EVERY = 30.0
_SYNC_PATIENCE = 2.0
"""A disk that others keep busy must not hold up the run's end. What is not synced by then, the next run checks."""
_STAGED = -1
"""Stands in for a host, for outputs that are sent to the master. They are synced here, once all have come."""


class Safeguards:
    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self._folder = context.folder
        self.accepted: list[tuple[m.Start, RunTask, AttemptResult]] = []
        """The master appends successes here, and calls `take_accepted` before it next starts an attempt or waits."""
        self.failed_copies = context.folder.journal.tables[FAILED_COPIES]
        """The tasks whose last failure has left copies of their outputs."""
        self._replaced: dict[str, int] = {}
        """The mtime of each earlier output that this run has replaced. Another host may still be seeing that file."""
        self._unsynced: dict[int, list[TaskSpec]] = defaultdict(list)
        """By the host that wrote their outputs."""
        self._side_files: dict[TaskId, list[str]] = {}
        self._request_ids = count()
        self._requests: dict[int, tuple[int, list[TaskSpec]]] = {}
        """For each host that is syncing, the request's id and the tasks that it covers."""
        self._never_synced: list[TaskSpec] = []
        self._at_risk: dict[TaskId, TaskSpec] = {}
        """Tasks whose outputs a lost host may have written again, or taken with it in a power cut."""
        self._has_lost_a_host = False
        context.loop.call_later(_SYNC_EVERY, self._sync_regularly)

    def take_accepted(self) -> None:
        for start, message, result in self.accepted:
            task, policy = start.task, message["outputs"]
            if not policy["paths"]:
                continue
            if "failed_copies" in policy:
                self._folder.journal.remove(FAILED_COPIES, task.name)
            if "partial_outputs" in policy and (self._has_lost_a_host or self._folder.dead_runs):
                self._at_risk[task.id] = task
            if "ours" in policy and not self._context.is_one_host:
                self._replaced.update({path: stamp[1] for path, stamp in policy["ours"].items()})
            if "side" in result:
                self._side_files[task.id] = list(result["side"])
            self._unsynced[_STAGED if message.get("staging") else start.host].append(task)
        self.accepted.clear()

    def replaced(self, awaited: Sequence[ExpectedFile]) -> dict[str, int]:
        return {path: self._replaced[path] for path, _, _ in awaited if path in self._replaced}

    def note_failed_copies(self, message: RunTask, marks: list[str]) -> None:
        copies = {path.rstrip("/"): mark for path, mark in zip(message["outputs"]["paths"], marks, strict=False)}
        self._folder.journal.put(FAILED_COPIES, message["attempt"]["task"], to_json(copies))

    def failed_marks(self, task: str) -> dict[str, str]:
        return dict(json.loads(self.failed_copies[task]))

    def host_lost(self, host: int, is_out_of_reach: bool) -> None:
        tasks = self._unsynced.pop(host, []) + self._requests.pop(host, (0, []))[1]
        self._never_synced += tasks
        self._has_lost_a_host = True  # even after a sweep, which finds nothing on a host without /proc
        if is_out_of_reach:
            self._at_risk.update({task.id: task for task in tasks})

    def _sync_regularly(self) -> None:
        self._ask_for_syncs(self._unsynced.keys() - {_STAGED})
        self._context.loop.call_later(_SYNC_EVERY, self._sync_regularly)

    def _ask_for_syncs(self, hosts: set[int]) -> None:
        for host in hosts - self._requests.keys():
            number, tasks = self._requests[host] = next(self._request_ids), self._unsynced.pop(host)
            paths = [path for task in tasks for path in task.outputs]
            if self._side_files:
                paths += [path for task in tasks for path in self._side_files.pop(task.id, ())]
            request: SyncFiles = {"op": "sync", "id": number, "paths": fewest_paths(paths)}
            if host == _STAGED:
                answer_sync(self._context.loop, request, lambda answer: self.on_synced(_STAGED, answer))
            else:
                self._context.connections.send(host, request)

    def on_synced(self, host: int, answer: FilesSynced) -> None:
        if host in self._requests and self._requests[host][0] == answer["id"]:
            tasks = self._requests.pop(host)[1]
            if not answer["ok"]:
                self._never_synced += tasks
            if not self._requests:
                self.record_syncs()

    def record_syncs(self) -> None:
        self.take_accepted()  # the run may be ending with an exception
        waiting = chain(self._never_synced, *self._unsynced.values(), *(tasks for _, tasks in self._requests.values()))
        self._folder.mark_synced(but=[task.name for task in waiting])

    def await_syncs(self, is_interrupted: Callable[[], object]) -> None:
        clock = self._context.clock
        deadline = clock() + _SYNC_PATIENCE
        while (self._unsynced or self._requests) and clock() < deadline and not is_interrupted():
            self._ask_for_syncs(set(self._unsynced))
            self._context.loop.turn(deadline - clock())

    def check_outputs_at_risk(self, with_readers: Callable[[set[TaskId]], list[TaskSpec]], ran: Sequence[str]) -> None:
        """For the end of a run. An output that has changed is distrusted, with all that this run made from it.

        Raises PwflowError if there is one.
        """
        context, records = self._context, self._folder.records
        deadline = context.clock() + context.settings.file_wait

        def trusted(task: TaskSpec) -> Success | None:
            # A task that was started again keeps its start record, by which the next run fences that attempt.
            return None if records.unfinished(task.outputs) else records.success(task.outputs)

        made = [(task, trusted(task)) for task in self._at_risk.values()]
        changed = [(task, output) for task, record in made if record for output in record.outputs]
        while changed := [(task, output) for task, output in changed if context.disk.differs(output)]:
            if context.clock() > deadline or any(context.disk.has_caught_up(output) for _, output in changed):
                break
            context.loop.turn(0.2)
        if not changed:
            return
        from pwflow.state.folder import distrust

        names = set(ran)
        for task in with_readers({task.id for task, _ in changed}):
            if task.name in names and trusted(task):
                distrust(records, task.outputs)
        raise PwflowError(
            f"{show_some([output.path for _, output in changed])} changed after it was made, perhaps by a task on a "
            "host that was lost; run again to redo it and what was made from it"
        )
