"""Writes the records of one attempt: that it has started, and then how it ended."""

from __future__ import annotations

import os
from collections.abc import Sequence
from time import time_ns
from typing import TYPE_CHECKING, Any

from pwflow.frontends.workflowfile.actions import TaskAction
from pwflow.frontends.workflowfile.building.watch import InputWatch, Reading
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.freshness.stat_cache import dependable_ctime
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE
from pwflow.model.frontend import Ending
from pwflow.model.paths import folders_of
from pwflow.remote.files.stamps import stamp
from pwflow.state.records import LEFT, Output, Provenance, Success, Unfinished, lasting_id

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, OutputStamp


class RecordedAttempt:
    """An action together with its records. Making one writes the start record, and completes the output policy."""

    started: Unfinished | None = None
    """The start record. None for a named task, and for a member of a multi-node task other than the first."""
    _record: Success | None = None
    _earlier: Unfinished | None = None
    """These two are the task's records from before this attempt."""
    _reading: Reading | None = None
    """None for a command that has no input and names nothing."""
    _is_taken_over = False
    _copies: Sequence[RecordedAttempt] = ()
    """For a task with speculative copies, all its attempts."""
    also_wrote: dict[str, str] | None = None
    also_listed: Sequence[str] = ()
    """These two are for the record: undeclared files and globs that neither the task's text nor its result shows."""
    doubtful: Sequence[str] = ()
    """Files that changed beside the outputs, by this attempt or by someone else."""

    def __init__(self, loaded: LoadedWorkflow, watch: InputWatch, run: str | None, action: TaskAction) -> None:
        """With no `run`, the attempt is a dead master's, and `resume` follows."""
        self._loaded = loaded
        self._watch = watch
        self.action = action
        self._token = action.token
        self._began = time_ns()
        self.task, self.grant = task, grant = action.task, action.grant
        self.work, self.attachments, self.show = action.work, action.attachments, action.show
        self._same_again = task in loaded.freshness.revived
        if run and isinstance(grant.rival, RecordedAttempt):
            self._record_copy(run, grant.rival)
        elif run and task.role is FILE and not grant.rank:
            self._record_start(run)

    def folders_read(self) -> list[str]:
        """Of the inputs, and of the files that the task only names, but for long `needs`, which many may share."""
        reads = self.task.reads
        declared = reads if len(reads) <= LONG_LIST else reads[: len(self.task.input)]
        return [*filter(None, folders_of([*declared, *(self._reading.snapshot if self._reading else ())]))]

    @property
    def earlier_written(self) -> dict[str, str]:
        return self._record.written if self._record else {}

    def saved(self) -> list[Any]:
        """The arguments with which a later master can `resume`."""
        return [self._began, self._same_again, self._reading and self._reading.saved()]

    def resume(self, started: Unfinished, began: int, same_again: bool, seen: dict[str, Any] | None) -> bool:
        """Returns False if what the attempt has read is out of date."""
        self._began, self._same_again, self._is_taken_over = began, same_again, True
        if self.task.role is FILE:
            self.started, self._record = started._replace(handover=None), self._loaded.records.success(self.task.makes)
        if seen is not None:
            self._reading = Reading(self._loaded, self._watch, self.task, self._record, began)
        return not self._reading or self._reading.resume(seen or {})

    def _record_start(self, run: str) -> None:
        task, grant, policy = self.task, self.grant, self.work["outputs"]
        records, freshness = self._loaded.records, self._loaded.freshness
        name = task.name
        if name in records.done or name in records.started or name in records.aliases or len(task.makes) > 1:
            self._record, self._earlier = records.success(task.makes), records.unfinished(task.makes)
        record, earlier = self._record, self._earlier
        if task.reads or task.declaration not in freshness.mentions.plain_rules:
            self._reading = Reading(self._loaded, self._watch, task, record, self._began)
            if sources := self._reading.begin():
                policy["sources"] = sources
        if record and not (task.declaration.properties.keep or task in freshness.irreplaceable):
            policy["ours"] = {key: made for key, made in record.made_files.items() if key not in freshness.altered_at}
        before, private = {}, []
        partial_outputs = earlier.outputs if earlier and earlier.has_partial_outputs else ()
        if earlier and partial_outputs:
            policy["partial_outputs"] = {path: earlier.before.get(path) for path in partial_outputs}
            policy["stale_folders"] = earlier.private
            before, private = dict(earlier.before), list(earlier.private)
        for key in task.makes:
            try:
                os.stat(key)  # most outputs are missing, and this is the cheapest test that raises other errors
            except (FileNotFoundError, NotADirectoryError):
                continue
            if key not in partial_outputs and (seen := stamp(key, -1)):
                before[key] = list(seen[:2])
        if "private" in policy:
            private += self._private_folders()
        # A multi-node task names no host, since a sweep of one would not show that nothing writes any more.
        host = f"{grant.host} and {len(grant.others)} more" if grant.others else grant.remote_host
        at_risk = policy.get("sources", ()) if private else ()
        ids = [lasting_id(run, grant.attempt_id)]
        self.started = Unfinished(run, host, task.makes, before, private, "started", at_risk, ids)
        records.put_unfinished(self.started)

    def _record_copy(self, run: str, rival: RecordedAttempt) -> None:
        """All attempts of a task that run at once share one start record, and what was known before the first began."""
        assert rival.started
        self._record, self._earlier, self._reading = rival._record, rival._earlier, rival._reading
        self._began = rival._began
        self.work["outputs"] = {**rival.work["outputs"], "private": self.work["outputs"]["private"]}
        started = rival.started._replace(
            host=f"{rival.started.host},{self.grant.remote_host}",
            private=rival.started.private + self._private_folders(),
            attempts=[*rival.started.attempts, lasting_id(run, self.grant.attempt_id)],
        )
        copies = [*(rival._copies or [rival]), self]
        for attempt in copies:
            attempt.started, attempt._copies = started, copies
        self._loaded.records.put_unfinished(started)

    def _private_folders(self) -> list[str]:
        from pwflow.remote.files.outputs import private_path

        private = self.work["outputs"]["private"]
        return list(dict.fromkeys(os.path.dirname(private_path(key, private)) for key in self.task.makes))

    def record_success(self, result: AttemptResult, how: Provenance) -> list[Output]:
        task, record, freshness = self.task, self._record, self._loaded.freshness
        if self._is_taken_over:  # it may have ended long before this master came
            how["ended"] = min(how["ended"], int(self._began / 1e9 + result["seconds"]))
        evidence = result.get("evidence") or [""] * len(task.makes)
        made = {output.path: output for output in record.outputs} if record else {}
        digests = result.get("digests") or [""] * len(task.makes)
        outputs = list(map(self._output, task.makes, result["stamps"], evidence, digests, map(made.get, task.makes)))
        side_files: dict[str, Sequence[Any]] = dict(result.get("side", ()))
        if result.get("took_source"):  # these files may be its only copy, so they must never be deleted
            outputs, side_files = [output._replace(ours=False) for output in outputs], {}
        if record and record.side_files:  # those that it no longer makes are still ours to clean
            side_files = record.side_files | side_files
        if not self._reading and task.declaration not in freshness.mentions.plain_rules:
            # A word of the command has become a file while the attempt ran.
            self._reading = Reading(self._loaded, self._watch, task, record, self._began)
        written, undeclared, disturbed = self._reading.end(result, self.also_listed) if self._reading else ({}, "", [])
        if self.also_wrote:
            written = self.also_wrote | written
            freshness.mentions.writes.note(task, written)
        freshness.record(
            task, outputs, side_files, result["seconds"], self.grant.host, written, undeclared, how, disturbed
        )
        if not (
            self._same_again and all(new.path in made and new.version == made[new.path].version for new in outputs)
        ):
            freshness.remade.add(task)
            if task in freshness.revived:
                self._loaded.passes.held_temps[task.name] = task.makes
        return outputs

    def _output(self, key: str, reported: OutputStamp, evidence: str, digest: str, earlier: Output | None) -> Output:
        """An output keeps its earlier version if it has come out the same, so that its readers need not run."""
        size, mtime, content, link = reported
        has_same_sample = None if content else self._loaded.stat_cache.large.note(key, size, mtime, evidence)
        if earlier is None:
            is_same = False
        elif not self._same_again:  # an empty output is a marker, and a large one is not read: both count as changed
            is_same = bool(size and content) and content == earlier.content
        elif not earlier.mtime:  # the temp was gone before it had a record, so there is nothing to compare
            is_same = True
        elif earlier.content and (content or earlier.mtime == LEFT):
            is_same = (content or digest) == earlier.content
        else:
            is_same = size == earlier.size and has_same_sample is not False
        version = earlier.version if earlier and is_same else (size and (content or digest)) or self._token
        text = evidence.partition(" ")[0]
        ctime = dependable_ctime(int(text)) if text.isdecimal() else 0
        return Output(key, size, mtime, content, link, version, True, ctime)

    def record_failure(self, ending: Ending) -> None:
        """A lost attempt may still be running, so its start record stays as it is."""
        assert self.started
        records = self._loaded.records
        if ending == "withdrawn" and not self._copies:  # otherwise a rival has run, and may have left private folders
            if self._earlier:
                records.put_unfinished(self._earlier)
            else:
                records.withdraw(self.task.name)
        elif ending != "lost":
            records.put_unfinished(self.started._replace(state="cleared" if ending == "cleared" else "ended"))
