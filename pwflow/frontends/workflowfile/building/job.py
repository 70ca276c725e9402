"""The records of one attempt's start and end. For a multi-node task, the first member keeps them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from pwflow.frontends.workflowfile.building.order import Order
from pwflow.frontends.workflowfile.building.reading import InputWatch, Reading
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.freshness.stat_cache import dependable_ctime
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.frontend import ResourceGrant
from pwflow.remote.files.aside import make_folders, set_aside
from pwflow.remote.files.outputs import private_path
from pwflow.remote.files.stamps import last_written, stamp
from pwflow.state.records import Output, Records, Success, Unfinished

# The inputs that no task could make again. An attempt that moves or removes one may have written its only copy.


def irreplaceable_inputs(loaded: LoadedWorkflow, task: Task) -> list[list[Any]]:
    """Each as [path, size], where a directory ends in "/". Long `needs`, which many tasks may share, are left out."""
    stat_cache, producers = loaded.freshness.stat_cache, loaded.plan.producers
    keys = task.reads if len(task.reads) <= LONG_LIST else task.reads[: len(task.input)]
    found = [
        [key + "/" if key in stat_cache.directories else key, stat_cache.state(key)[0]]
        for key in keys
        if (producer := producers.get(key)) is None or not _is_ours(loaded.records, producer)
    ]
    if any(named := loaded.mentions.of(task)):
        # A file that the task only names may be a log, which it is free to empty. With size 0, only its loss counts.
        others = {*named.files, *named.written}.difference(task.reads, task.makes)
        found += [[key, 0] for key in sorted(others) if not producers.get(key) and os.path.exists(key)]
    return found


def _is_ours(records: Records, task: Task) -> bool:
    if "false" not in records.done.get(task.name, ""):  # this spares parsing nearly all records
        return True
    record = records.success(task.makes)
    return record is None or all(output.ours for output in record.outputs)


NoteMade = Callable[[Task, list[Output], ResourceGrant, bool], None]


class Job:
    _record: Success | None
    _earlier: Unfinished | None
    _reading: Reading

    def __init__(self, order: Order, watch: InputWatch, note_made: NoteMade) -> None:
        self._watch = watch
        self._loaded = loaded = order.common.loaded
        self._order = order
        self._note_made = note_made
        self._task, self._grant = task, grant = order.task, order.grant
        self.work, self.attachments = order.work, order.attachments
        self._policy = order.work["outputs"]
        self._same_again = task in loaded.freshness.revived
        self._started: Unfinished | None = None
        self._race: list[Job] = []
        if isinstance(grant.rival, Job):
            self._record_copy(grant.rival)
        elif task.role is FILE and not grant.rank:
            self._record_start()

    def show(self) -> str:
        return self._order.show()

    def _record_start(self) -> None:
        task, records = self._task, self._loaded.records
        self._record = record = records.success(task.makes)
        self._reading = Reading(self._loaded, self._watch, task, record)
        if sources := irreplaceable_inputs(self._loaded, task):
            self._policy["sources"] = sources
        if record and not (task.declaration.properties.keep or task in self._loaded.freshness.irreplaceable):
            altered = self._loaded.freshness.tampered
            self._policy["ours"] = {path: made for path, made in record.made_files.items() if path not in altered}
        self._earlier = earlier = records.unfinished(task.makes)
        before, private = {}, []
        partial_outputs = earlier.outputs if earlier and earlier.has_partial_outputs else ()
        if earlier and partial_outputs:
            self._policy["partial_outputs"] = {path: earlier.before.get(path) for path in partial_outputs}
            self._policy["stale_folders"] = earlier.private
            before, private = dict(earlier.before), list(earlier.private)
        for key in task.makes:
            if key not in partial_outputs and (seen := stamp(key, -1)):
                before[key] = list(seen[:2])
        if "private" in self._policy:
            private += self._private_folders()
        host = self._grant.remote_host
        if self._grant.others:  # this names no host, since a sweep of one would not show that nothing writes any more
            host = f"{self._grant.host} and {len(self._grant.others)} more"
        at_risk = self._policy.get("sources", ()) if private else ()
        self._started = Unfinished(self._order.common.run, host, task.makes, before, private, "started", at_risk)
        records.put_unfinished(self._started)

    def _private_folders(self) -> list[str]:
        private = self._policy["private"]
        return list(dict.fromkeys(os.path.dirname(private_path(key, private)) for key in self._task.makes))

    def _record_copy(self, rival: Job) -> None:
        """All attempts of a race share one record, and what was known before the first began."""
        assert rival._started
        self._record, self._earlier, self._reading = rival._record, rival._earlier, rival._reading
        self._race = rival._race = rival._race or [rival]
        self.work["outputs"] = self._policy = {**rival._policy, "private": self._policy["private"]}
        host = rival._started.host + "," + self._grant.remote_host
        started = rival._started._replace(host=host, private=rival._started.private + self._private_folders())
        self._race.append(self)
        for job in self._race:
            job._started = started
        self._loaded.records.put_unfinished(started)

    def accept(self, result: dict[str, Any]) -> None:
        task, freshness = self._task, self._loaded.freshness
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
            action, settings, inputs, outputs, side_files, result["seconds"], self._grant.host, written, undeclared
        )
        freshness.quick.record(task, success, disturbed)
        is_same = self._same_again and all(
            output.path in made and output.version == made[output.path].version for output in outputs
        )
        self._note_made(task, outputs, self._grant, is_same)

    def _output(self, key: str, stamp: list[Any], evidence: str, earlier: Output | None) -> Output:
        size, mtime, content, link = stamp
        has_same_sample = None if content else self._loaded.freshness.stat_cache.large.note(key, size, mtime, evidence)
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
            self._loaded.records.put_unfinished(self._started._replace(state="cleared" if cleared else "ended"))

    def withdraw(self) -> None:
        if self._race:  # a rival has run, and its private folders may be left
            self.reject(gone=True, cleared=False)
        elif self._started and self._earlier:
            self._loaded.records.put_unfinished(self._earlier)
        elif self._started:
            self._loaded.records.withdraw(self._task.name)


# A task resumes only from a checkpoint that the same action and inputs have led to.


def prepare_checkpoint(loaded: LoadedWorkflow, task: Task) -> str | None:
    """Call before an attempt starts. Returns where an outdated one was set aside, if one was."""
    path, declared = str(loaded.actions.checkpoint(task)), loaded.freshness.basis(task)
    basis = declared + loaded.freshness.undeclared.basis(task)
    (recorded, is_ours), moved_to = loaded.records.checkpoint(task.name), None
    if recorded == declared != basis:  # a record of format 1 covers only what is declared
        loaded.records.put_checkpoint(task.name, basis, is_ours)
    elif recorded != basis:
        if os.path.exists(path):
            inputs = [last_written(key) for key in task.reads if os.path.exists(key)]
            if recorded or max(inputs, default=0) > last_written(path):
                moved_to = set_aside(path.rstrip("/"))
        loaded.records.put_checkpoint(task.name, basis, ours=not os.path.exists(path))
    make_folders(os.path.dirname(path))
    return moved_to
