"""What one attempt has read: its undeclared files and variables, and the inputs that changed while it ran."""

from __future__ import annotations

import os
import re
from time import time_ns
from typing import Any, NamedTuple

from pwflow.graph.paths import key_of
from pwflow.store.records import Success
from pwflow.workflow.building.input_watch import InputWatch
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.discovery.disk import may_be_script
from pwflow.workflow.discovery.scanner import INPUT, counts
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.mentions import NOTHING
from pwflow.workflow.study import Study

_is_named_like_log = re.compile(r"(?i)(?:\b|_)logs?(?:\b|_|file)|\.(?:out|err)$").search


class Outcome(NamedTuple):
    written: list[str]
    undeclared: str
    """These two are as in `Success`."""
    disturbed: list[str]
    """The inputs that changed while it ran, so that the result is not known to be made from any version of them."""


_PLAIN = Outcome([], "", [])


class Reading:
    """Made just before the attempt starts."""

    def __init__(self, study: Study, watch: InputWatch, task: Task, record: Success | None) -> None:
        self._study = study
        self._watch = watch
        self._task = task
        self._record = record
        self._began = time_ns()
        self._modules = study.modules.of(task) if callable(task.declaration.run) else ()
        self.files = study.undeclared_files(task, record)
        """The undeclared files that it is expected to read."""
        declared = task.reads if len(task.reads) <= LONG_LIST else ()
        self._snapshot = (
            watch.begin([*declared, *self.files, *self._modules]) if declared or self.files or self._modules else {}
        )
        if sources := [key for key in self._snapshot if key.endswith(".py")]:
            watch.remove_old_bytecode(sources)
        stock = study.freshness.stock
        if task.reads:
            stock.read_sources(task.reads)
        if self.files:
            recorded = {
                entry[0]: entry for entry in study.freshness.undeclared.recorded(record and record.undeclared).files
            }
            for key in filter(stock.is_source, self.files):
                stock.state_if_any(key, recorded.get(key))

    def end(self, result: dict[str, Any]) -> Outcome:
        study, task = self._study, self._task
        disturbed = self._watch.disturbed(self._snapshot) if self._snapshot else []
        named = (
            study.mentions.of_commands(task, result["commands"]) if "commands" in result else study.mentions.of(task)
        )
        if result.get("took_source"):
            study.edited_by_tasks.update(task.reads)
        if named is NOTHING and not (disturbed or callable(task.declaration.run)):
            return _PLAIN
        undeclared, root = study.freshness.undeclared, study.plan.root
        written = {*named.written, *(key_of(path, root) for path in result.get("wrote", ()))}
        opened = {key_of(path, root) for path in result.get("opened", ())}.difference(self._modules)
        files = [key for key in undeclared.files(task, named, opened) if key not in written]
        disturbed += [key for key in files if key not in self._snapshot and self._is_new(key)]
        written.update(key for key in disturbed if key in files and self._is_own_writing(key))
        counted = {*files, *self._modules} if INPUT in written else {*files, *self._modules, *task.reads}
        disturbed = [
            key for key in disturbed if key in counted and key not in written and not undeclared.is_written(key)
        ]
        disturbed += study.modules.edited(self._modules)
        if INPUT in written or not written.isdisjoint(task.reads):
            study.edited_by_tasks.update(task.reads if INPUT in written else written.intersection(task.reads))
        lasting = sorted(key for key in written if not study.plan.producers.get(key) and os.path.isfile(key))
        lasting = [key for key in lasting if key not in task.reads]
        study.mentions.written.update(lasting)
        variables = {*named.variables, *filter(counts, result.get("variables", ()))}
        reference = undeclared.store(task, [key for key in files if key not in written], named.globs, variables)
        return Outcome(lasting, reference, list(dict.fromkeys(disturbed)))

    def _is_new(self, key: str) -> bool:
        """For a file that was not looked at before the attempt: whether it was written since that began."""
        try:
            return (
                self._began < os.stat(key).st_mtime_ns <= time_ns()
                or self._began < os.stat(key).st_ctime_ns <= time_ns()
            )
        except OSError:
            return False

    def _is_own_writing(self, key: str) -> bool:
        """For an undeclared file that changed during the attempt: whether a task wrote it, rather than the user.

        In doubt the answer is no. The task then runs once more, and a file that changes again is taken for its own.
        """
        if self._study.plan.producers.get(key):
            return False
        if self._snapshot.get(key, True) is None or (self._record and key in self._record.written):
            return True
        is_script = "." in os.path.basename(key) and may_be_script(key)
        return not (is_script or os.access(key, os.X_OK)) and bool(
            _is_named_like_log(key) or key in self._watch.changed_before
        )
