"""The records of one attempt's start and end. For a multi-node task, the first member keeps them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pwflow.graph.frontend import Seat
from pwflow.remote.outputs import private_path
from pwflow.remote.stamps import stamp
from pwflow.store.records import Output, Success, Unfinished
from pwflow.workflow.building.order import Order
from pwflow.workflow.planning.task import FILE, Task

_OF_EARLIER_ATTEMPTS = ("ours", "failed_before", "debris", "litter")

NoteMade = Callable[[Task, list[Output], Seat, bool], None]


class Job:
    _record: Success | None
    _earlier: Unfinished | None

    def __init__(self, order: Order, note_made: NoteMade) -> None:
        self._study = study = order.common.study
        self._order = order
        self._note_made = note_made
        self._task, self._seat = task, seat = order.task, order.seat
        self.order, self.parcels = order.fields, order.parcels
        self._same_again = task in study.freshness.revived
        self._started: Unfinished | None = None
        self._race: list[Job] = []
        if isinstance(seat.rival, Job):
            self._record_copy(seat.rival)
        elif task.role is FILE and not seat.rank:
            self._record_start()

    def show(self) -> str:
        return self._order.show()

    def _record_start(self) -> None:
        task, records = self._task, self._study.records
        if task.reads:
            self._study.freshness.stock.read_sources(task.reads)
        self._record = record = records.success(task.makes)
        if record and not task.declaration.properties.keep:
            self.order["ours"] = record.made_files
        self._earlier = earlier = records.unfinished(task.makes)
        before, private = {}, []
        debris = earlier.outputs if earlier and earlier.has_debris else ()
        if earlier and not debris:
            self.order["failed_before"] = True
        elif earlier:
            self.order["debris"] = {path: earlier.before.get(path) for path in debris}
            self.order["litter"] = earlier.private
            before, private = dict(earlier.before), list(earlier.private)
        for key in task.makes:
            if key not in debris and (seen := stamp(key, -1)):
                before[key] = list(seen[:2])
        if "private" in self.order:
            private += self._private_folders()
        host = self._seat.remote_host
        if self._seat.others:  # this names no host, since a sweep of one would not show that nothing writes any more
            host = f"{self._seat.host} and {len(self._seat.others)} more"
        self._started = Unfinished(self._order.common.run, host, task.makes, before, private, "started")
        records.put_unfinished(self._started)

    def _private_folders(self) -> list[str]:
        private = self.order["private"]
        return list(dict.fromkeys(os.path.dirname(private_path(key, private)) for key in self._task.makes))

    def _record_copy(self, rival: Job) -> None:
        """All attempts of a race share one record, and what was known before the first began."""
        assert rival._started
        self._record, self._earlier = rival._record, rival._earlier
        self._race = rival._race = rival._race or [rival]
        self.order.update({key: rival.order[key] for key in _OF_EARLIER_ATTEMPTS if key in rival.order})
        host = rival._started.host + "," + self._seat.remote_host
        started = rival._started._replace(host=host, private=rival._started.private + self._private_folders())
        self._race.append(self)
        for job in self._race:
            job._started = started
        self._study.records.put_unfinished(started)

    def accept(self, result: dict[str, Any]) -> None:
        task, freshness = self._task, self._study.freshness
        if not self._started:
            return
        made = {output.path: output for output in self._record.outputs} if self._record else {}
        outputs = []
        for key, (size, mtime, content, link) in zip(task.makes, result["stamps"], strict=True):
            earlier = made.get(key)
            if earlier and (self._same_again or (size and content and content == earlier.content)):
                version = earlier.version
            else:  # an empty output is a marker, and a large one is not read: both count as changed
                version = content if size and content else self._order.token
            outputs.append(Output(key, size, mtime, content, link, version, True))
        side_files = result.get("side", {})
        if self._record and self._record.side_files:  # those that it no longer makes are still ours to clean
            side_files = self._record.side_files | side_files
        success = freshness.success(task, outputs, side_files, result["seconds"], self._seat.host)
        freshness.quick.record(task, success)
        self._note_made(task, outputs, self._seat, self._same_again)

    def reject(self, gone: bool, cleared: bool) -> None:
        if self._started and gone:
            self._study.records.put_unfinished(self._started._replace(state="cleared" if cleared else "ended"))

    def withdraw(self) -> None:
        if self._race:  # a rival has run, and its private folders may be left
            self.reject(gone=True, cleared=False)
        elif self._started and self._earlier:
            self._study.records.put_unfinished(self._earlier)
        elif self._started:
            self._study.records.withdraw(self._task.name)
