"""The records of one attempt's start and end. For a multi-node task, the first member keeps them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pwflow.graph.frontend import Seat
from pwflow.remote.outputs import private_path
from pwflow.remote.stamps import stamp
from pwflow.store.records import Output, Success, Unfinished
from pwflow.workflow.building.input_watch import InputWatch
from pwflow.workflow.building.irreplaceable import irreplaceable_inputs
from pwflow.workflow.building.order import Order
from pwflow.workflow.building.reading import Reading
from pwflow.workflow.planning.task import FILE, Task
from pwflow.workflow.reruns.times import dependable_ctime

_OF_EARLIER_ATTEMPTS = ("ours", "sources", "debris", "litter")

NoteMade = Callable[[Task, list[Output], Seat, bool], None]


class Job:
    _record: Success | None
    _earlier: Unfinished | None
    _reading: Reading

    def __init__(self, order: Order, watch: InputWatch, note_made: NoteMade) -> None:
        self._watch = watch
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
        self._record = record = records.success(task.makes)
        self._reading = Reading(self._study, self._watch, task, record)
        if sources := irreplaceable_inputs(self._study, task):
            self.order["sources"] = sources
        if record and not (task.declaration.properties.keep or task in self._study.freshness.irreplaceable):
            altered = self._study.freshness.tampered
            self.order["ours"] = {path: made for path, made in record.made_files.items() if path not in altered}
        self._earlier = earlier = records.unfinished(task.makes)
        before, private = {}, []
        debris = earlier.outputs if earlier and earlier.has_debris else ()
        if earlier and debris:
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
        at_risk = self.order.get("sources", ()) if private else ()
        self._started = Unfinished(self._order.common.run, host, task.makes, before, private, "started", at_risk)
        records.put_unfinished(self._started)

    def _private_folders(self) -> list[str]:
        private = self.order["private"]
        return list(dict.fromkeys(os.path.dirname(private_path(key, private)) for key in self._task.makes))

    def _record_copy(self, rival: Job) -> None:
        """All attempts of a race share one record, and what was known before the first began."""
        assert rival._started
        self._record, self._earlier, self._reading = rival._record, rival._earlier, rival._reading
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
        evidence = result.get("evidence") or [""] * len(task.makes)
        outputs = [
            self._output(key, stamp, proof, made.get(key))
            for key, stamp, proof in zip(task.makes, result["stamps"], evidence, strict=True)
        ]
        side_files = result.get("side", {})
        if result.get("took_source"):  # these files may be its only copy, so they must never be deleted
            outputs, side_files = [output._replace(ours=False) for output in outputs], {}
        if self._record and self._record.side_files:  # those that it no longer makes are still ours to clean
            side_files = self._record.side_files | side_files
        written, undeclared, disturbed = self._reading.end(result)
        action, settings, inputs = freshness.success(task, outputs)[:3]
        success = Success(
            action, settings, inputs, outputs, side_files, result["seconds"], self._seat.host, written, undeclared
        )
        freshness.quick.record(task, success, disturbed)
        is_same = self._same_again and all(
            output.path in made and output.version == made[output.path].version for output in outputs
        )
        self._note_made(task, outputs, self._seat, is_same)

    def _output(self, key: str, stamp: list[Any], evidence: str, earlier: Output | None) -> Output:
        size, mtime, content, link = stamp
        has_same_sample = None if content else self._study.freshness.stock.large.note(key, size, mtime, evidence)
        if earlier is None:
            is_same = False
        elif not self._same_again:  # an empty output is a marker, and a large one is not read: both count as changed
            is_same = bool(size and content) and content == earlier.content
        elif not earlier.mtime:  # the temp was gone before it had a record, so there is nothing to compare
            is_same = True
        elif content and earlier.content:
            is_same = content == earlier.content
        else:
            is_same = size == earlier.size and has_same_sample is not False
        version = earlier.version if earlier and is_same else content if size and content else self._order.token
        ctime = evidence.partition(" ")[0]
        return Output(
            key, size, mtime, content, link, version, True, dependable_ctime(int(ctime)) if ctime.isdecimal() else 0
        )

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
