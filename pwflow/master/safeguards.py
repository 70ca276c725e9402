"""Looks after outputs once their tasks have succeeded: until they are on disk, and while a lost host may write them."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, count
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.cluster.connections import Connections
from pwflow.cluster.validation import Message
from pwflow.errors import PwflowError
from pwflow.model.frontend import TaskId, TaskSpec
from pwflow.model.paths import show_some
from pwflow.remote.files.aside import answer_sync, fewest_paths
from pwflow.remote.files.stamps import is_as_made, is_visible, stamp
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import to_json
from pwflow.scheduler import messages as m
from pwflow.state.folder import StateFolder
from pwflow.state.journal import FAILED_COPIES
from pwflow.state.records import Output

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import RunTask, TaskWork

_SYNC_EVERY = 30.0
_SYNC_PATIENCE = 2.0
"""A disk that others keep busy must not hold up the run's end. What is not synced by then, the next run checks."""
_STAGED = -1
"""In place of a host, for outputs that are sent to the master. They are synced here, once all have come."""


class Safeguards:
    def __init__(
        self, loop: Loop, connections: Connections, folder: StateFolder, file_wait: float, is_one_host: bool
    ) -> None:
        self._loop = loop
        self._connections = connections
        self._folder = folder
        self._file_wait = file_wait
        self._failed_copies = folder.journal.tables[FAILED_COPIES]
        self._unsynced: dict[int, list[TaskSpec]] = defaultdict(list)
        """By the host that wrote their outputs."""
        self._side_files: dict[TaskId, list[str]] = {}
        self._request_ids = count()
        self._requests: dict[int, tuple[int, list[TaskSpec]]] = {}
        """For each host that is syncing, the request's id and the tasks that it covers."""
        self._never_synced: list[TaskSpec] = []
        self._at_risk: dict[TaskId, TaskSpec] = {}
        """Tasks whose outputs a lost host may have written again, or taken with it in a power cut."""
        self._has_other_hosts = not is_one_host
        self._replaced: dict[str, int] = {}
        """The mtime of each earlier output that this run has replaced. Another host may still be seeing that file."""
        self._may_have_orphans = bool(folder.dead_runs)
        loop.call_later(_SYNC_EVERY, self._sync_regularly)

    def replaced(self, work: TaskWork) -> dict[str, int]:
        return {path: self._replaced[path] for path, _, _ in work["awaited"] if path in self._replaced}

    def starting(self, name: str, work: TaskWork) -> dict[str, str] | None:
        """Returns the marks of the copies that the task's last failure left."""
        if work["outputs"]["paths"]:
            self._folder.back_up_starts()
            if self._failed_copies and name in self._failed_copies:
                return dict(json.loads(self._failed_copies[name]))
        return None

    def failed(self, name: str, work: TaskWork, result: Message) -> None:
        paths = work["outputs"]["paths"]
        copies = {path.rstrip("/"): mark for path, mark in zip(paths, result["failed_copies"], strict=False)}
        self._folder.journal.put(FAILED_COPIES, name, to_json(copies))

    def succeeded(self, attempt: m.Start, task: RunTask, result: Message) -> None:
        policy = task["outputs"]
        if not policy["paths"]:
            return
        if "failed_copies" in policy:
            self._folder.journal.remove(FAILED_COPIES, task["attempt"]["task"])
        if "partial_outputs" in policy and self._may_have_orphans:
            self._at_risk[attempt.task.id] = attempt.task
        if "ours" in policy and self._has_other_hosts:
            self._replaced.update((path, made[1]) for path, made in policy["ours"].items())
        if "side" in result:
            self._side_files[attempt.task.id] = list(result["side"])
        self._unsynced[_STAGED if task.get("staging") else attempt.host].append(attempt.task)

    def host_lost(self, index: int, is_out_of_reach: bool) -> None:
        nodes = self._unsynced.pop(index, []) + self._requests.pop(index, (0, []))[1]
        self._never_synced += nodes
        self._may_have_orphans = True  # even after a sweep, which finds nothing on a host without /proc
        if is_out_of_reach:
            self._at_risk.update({node.id: node for node in nodes})

    def _sync_regularly(self) -> None:
        self._ask_for_syncs(self._unsynced.keys() - {_STAGED})
        self._loop.call_later(_SYNC_EVERY, self._sync_regularly)

    def _ask_for_syncs(self, hosts: set[int]) -> None:
        for index in hosts - self._requests.keys():
            request_id, nodes = self._requests[index] = next(self._request_ids), self._unsynced.pop(index)
            paths = [path for node in nodes for path in node.outputs]
            if self._side_files:
                paths += [path for node in nodes for path in self._side_files.pop(node.id, ())]
            request: Any = {"op": "sync", "id": request_id, "paths": fewest_paths(paths)}
            if index == _STAGED:
                answer_sync(self._loop, request, lambda answer: self.synced(_STAGED, dict(answer)))
            else:
                self._connections.send(index, request)

    def synced(self, index: int, answer: Message) -> None:
        if index in self._requests and self._requests[index][0] == answer["id"]:
            nodes = self._requests.pop(index)[1]
            if not answer["ok"]:
                self._never_synced += nodes
            if not self._requests:
                self.record_syncs()

    def record_syncs(self) -> None:
        waiting = chain(self._never_synced, *self._unsynced.values(), *(nodes for _, nodes in self._requests.values()))
        self._folder.mark_synced(but=[node.name for node in waiting])

    def await_syncs(self, is_interrupted: Callable[[], object]) -> None:
        deadline = monotonic() + _SYNC_PATIENCE
        while (self._unsynced or self._requests) and monotonic() < deadline and not is_interrupted():
            self._ask_for_syncs(set(self._unsynced))
            self._loop.turn(deadline - monotonic())

    def check_outputs_at_risk(self, nodes: Sequence[TaskSpec], ran: Iterable[str]) -> PwflowError | None:
        """For the end of a run. What has changed is recorded as unfinished, with all that this run made from it."""
        records, deadline = self._folder.records, monotonic() + self._file_wait
        made = [(node, records.success(node.outputs)) for node in self._at_risk.values()]
        changed = [(node, output) for node, record in made if record for output in record.outputs]
        while changed := [(node, output) for node, output in changed if _differs(output)]:
            # This machine may still be seeing an earlier state of the file.
            if monotonic() > deadline or any(_is_later(output) for _, output in changed):
                break
            self._loop.turn(0.2)
        if not changed:
            return None
        from pwflow.state.recovery import distrust

        names = set(ran)
        for node in _with_readers({node.id for node, _ in changed}, nodes):
            if node.name in names and records.success(node.outputs):
                distrust(records, node.outputs)
        return PwflowError(
            f"{show_some([output.path for _, output in changed])} changed after it was made, perhaps by a task on a "
            "host that was lost; run again to redo it and what was made from it"
        )


def _differs(output: Output) -> bool:
    try:
        if not os.path.lexists(output.path):
            return False
        is_untouched = output.link or is_visible(output.path, output.size, output.mtime)
        return not (is_untouched and is_as_made(output.path, output.as_made))
    except OSError:
        return True


def _is_later(output: Output) -> bool:
    seen = os.path.isfile(output.path) and stamp(output.path, -1)
    return bool(seen and seen[1] >= output.mtime)


def _with_readers(found: set[TaskId], nodes: Sequence[TaskSpec]) -> list[TaskSpec]:
    size = 0
    while size < len(found):  # more than once, since a `later` comes before the tasks that it adds
        size = len(found)
        for node in nodes:
            if not found.isdisjoint(node.deps):
                found.add(node.id)
    return [node for node in nodes if node.id in found]
