"""Makes' jobs as a master's front end. Each is ready when it comes, and is known to be out of date."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from pwflow.errors import Place, PwflowError
from pwflow.graph.frontend import MustRun, Read, Seat, Traits
from pwflow.makefile.reading.properties import properties_from
from pwflow.remote.stamps import is_visible
from pwflow.store.claims import add_facts, clear_own
from pwflow.store.folder import FOLDER, StateFolder
from pwflow.store.records import Unfinished

if TYPE_CHECKING:
    from pwflow.dispatching.clients import Client

Stamped = tuple[str, int, int]
_RECORD_PREFIX = "make:"
"""Keeps these records, which serve only to fence a dead master's attempts, apart from a Workflowfile's."""


class Recipe:
    has_begun = was_killed = had_orphan = False

    def __init__(self, client: Client, message: dict[str, Any], deps: list[Recipe]) -> None:
        self.client = client
        self.number: int = message["id"]
        self.name: str = message["name"]
        self.label: str = message["label"]
        self.place: Place = tuple(message["place"])
        self.reason: str = message["reason"]
        self.makes: list[str] = message["makes"]
        self.reads: list[str] = message["reads"]
        self.credentials: dict[str, str] = message["credentials"]
        self.marks: list[tuple[str, str, bool]] = message["marks"]
        self.stops_its_make: bool = message["stops"]
        preamble = client.preamble(message["folder"])
        self.script: str = preamble + message["script"]
        self.by_hand: str = preamble + message["by_hand"]
        self.variables = client.variables
        self.properties = properties_from(message["properties"])
        self.deps = deps
        self.record = _RECORD_PREFIX + self.name


class Recipes:
    def __init__(
        self, folder: StateFolder, await_files: Callable[[list[Stamped], Callable[..., object]], object]
    ) -> None:
        self.records = folder.records
        self.run = folder.run
        self.log = os.path.abspath(f"{FOLDER}/runs/{folder.run}.jsonl")
        self.running: dict[int, Recipe] = {}
        self._folder = folder
        self._await_files = await_files
        self._written: dict[str, tuple[Stamped, str, set[str]]] = {}
        """Each file that this run has made, with the host that wrote it and those that have seen it."""

    def traits(self, tasks: Sequence[Recipe]) -> list[Traits]:
        return [
            Traits(
                *(False,) * 6,
                priority=task.properties.priority,
                seconds=task.properties.time or 1.0,
                family=task.place,
                retries=task.properties.retry,
                sure_request=None,
                steal=task.properties.steal,
            )
            for task in tasks
        ]

    def label(self, task: Recipe) -> str:
        return task.label

    def is_timed(self, task: Recipe) -> bool:
        return task.properties.time is not None

    def check(self, task: Recipe, attempt: int, wanted: bool) -> MustRun:
        earlier = self.records.unfinished([task.record]) if self._folder.dead_runs else None
        orphan = earlier and self._folder.orphan_of(earlier)
        task.had_orphan |= bool(earlier)
        return MustRun(task.reason, task.properties.request, task.properties.time, orphan)

    def start(self, task: Recipe, seat: Seat) -> _Attempt:
        unseen = [self._written[path] for path in task.reads if path in self._written]
        # A later recipe may have changed or moved a file, and then there is nothing to wait for.
        awaited = [file for file, _, seen_on in unseen if seat.host not in seen_on and is_visible(*file)]
        return _Attempt(self, task, seat, awaited)

    def succeeded(self, task: Recipe, seat: Seat, watched: dict[str, Any]) -> None:
        """Its make hears of that once this machine sees the files, since it will go by their mtimes."""
        for path in task.reads:
            if path in self._written:
                self._written[path][2].add(seat.host)
        files = [(path, watched[path][0], watched[path][1]) for path in task.makes if watched.get(path)]
        self._written.update({file[0]: (file, seat.host, {seat.host}) for file in files})
        if seat.is_local or not files:
            task.client.ended(task, True)
        else:
            self._await_files(files, lambda unseen: task.client.sighted(task, unseen))

    def abandon(self, task: Recipe) -> None:
        task.client.abandoned(task)

    def reads(self, task: Recipe) -> list[Read]:
        return [self._read(path) for path in task.reads]

    def _read(self, path: str) -> Read:
        if path in self._written:
            (_, size, _), host, _ = self._written[path]
            return path, size, host
        return path, os.path.getsize(path) if os.path.isfile(path) else 0, None

    # The makes look after the files themselves.

    def unseen(self, task: Recipe) -> list[Stamped]:
        return []

    def unseen_results(self) -> list[Stamped]:
        return []

    def reading_ahead(self, task: Recipe) -> None:
        return None

    def made_bytes(self, task: Recipe) -> None:
        return None

    def deletion(self, task: Recipe) -> Callable[[], object]:
        return lambda: None

    def shipping(self) -> NoReturn:
        raise PwflowError(NO_STAGING)


NO_STAGING = "staged storage needs a Workflowfile, since a Makefile's recipes do not declare all their files"


class _Attempt:
    parcels = ()

    def __init__(self, front: Recipes, task: Recipe, seat: Seat, awaited: list[Stamped]) -> None:
        self._front = front
        self._task = task
        self._seat = seat
        self._had_begun, task.has_begun = task.has_begun, True
        variables = task.variables | ({"CUDA_VISIBLE_DEVICES": ",".join(seat.gpus)} if seat.gpus else {})
        self.order: dict[str, Any] = {"task": task.name, "try": seat.number, "cores": seat.cores, "out": []}
        self.order |= {"command": task.script, "env": variables, "watched": task.makes}
        if awaited:
            self.order["awaited"] = awaited
        if task.properties.timeout:
            self.order["timeout"] = task.properties.timeout
        for path, file, is_cleared in task.marks:
            if is_cleared and (self._had_begun or task.had_orphan):
                clear_own(path, file)
            add_facts(path, {"host": seat.remote_host, "log": front.log})
        front.running[seat.attempt_id] = task
        front.records.put_unfinished(Unfinished(front.run, seat.remote_host, [task.record], {}, [], "started"))

    def show(self) -> str:
        return self._task.by_hand

    def accept(self, result: dict[str, Any]) -> None:
        self.reject(gone=True, cleared=False)
        self._front.succeeded(self._task, self._seat, result.get("watched", {}))

    def reject(self, gone: bool, cleared: bool) -> None:
        del self._front.running[self._seat.attempt_id]
        self._task.was_killed = gone and self._task.client.is_killing
        if gone:
            self._front.records.withdraw(self._task.record)
            for path, _, _ in self._task.marks:
                add_facts(path, {"host": None})

    def withdraw(self) -> None:
        self.reject(gone=True, cleared=False)
        self._task.has_begun = self._had_begun
