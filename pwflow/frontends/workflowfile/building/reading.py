"""What one attempt has read: its undeclared files and variables, and the inputs that changed while it ran."""

from __future__ import annotations

import os
import re
from collections.abc import Container, Iterable
from stat import S_ISREG
from time import monotonic, time_ns
from typing import Any, NamedTuple

from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import may_be_script
from pwflow.frontends.workflowfile.discovery.scanner import INPUT, Named, counts
from pwflow.frontends.workflowfile.freshness.stat_cache import is_explained_by_folder
from pwflow.frontends.workflowfile.freshness.undeclared import NOTHING
from pwflow.frontends.workflowfile.freshness.writes import LOG, left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.sources import times_in, token_of_status
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import key_of
from pwflow.remote.files.stamps import attributes_of, current_stat, same_time
from pwflow.state.records import Success

# Tells which of the files that an attempt read were changed while it ran, even if they were put back since.
#
# Directories and long lists of inputs would take too long to look at for each attempt. `recheck.py` looks at them once.


Snapshot = dict[str, "os.stat_result | None"]
"""The files of one attempt as they were when it began. None for one that was not there."""

_REUSED_FOR = 1.0
"""Seconds for which one look at a file, such as a script that all tasks run, serves the attempts that start."""


class InputWatch:
    def __init__(self, loaded: LoadedWorkflow, changed_before: Container[str]) -> None:
        """`changed_before` are the files for whose sake this pass is made."""
        self._loaded = loaded
        self._stat_cache = loaded.freshness.stat_cache
        self.changed_before = changed_before
        self._recent: Snapshot = {}
        self._recent_since = 0.0
        self._without_old_bytecode: set[str | None] = set()

    def begin(self, keys: Iterable[str]) -> Snapshot:
        if (now := monotonic()) > self._recent_since + _REUSED_FOR:
            self._recent, self._recent_since = {}, now
        recent, directories = self._recent, self._stat_cache.directories
        return {key: recent.get(key) or self.look(key) for key in keys if key not in directories}

    def remove_old_bytecode(self, sources: list[str]) -> None:
        """Python would take a module's cache for current after an edit that keeps the size and the mtime's second."""
        from pwflow.remote.python.isolation import remove_outdated

        tokens = {key: self._stat_cache.tokens.get(key) for key in sources}
        remove_outdated([key for key, token in tokens.items() if token and token not in self._without_old_bytecode])
        self._without_old_bytecode.update(tokens.values())

    def look(self, key: str) -> os.stat_result | None:
        """Also brings the run's knowledge of a source up to date."""
        try:
            status = current_stat(key)
        except OSError:
            return None
        if not S_ISREG(status.st_mode):
            return None
        stat_cache = self._stat_cache
        if stat_cache.is_source(key):
            self._recent[key] = status
            if (token := token_of_status(key, status)) != (known := stat_cache.tokens.get(key)):
                if known is None:
                    stat_cache.tokens[key] = token
                elif times_in(known) != (status.st_size, status.st_mtime_ns, 0):
                    stat_cache.note_changed(key, token)
                    self._loaded.mentions.forget(key)
        return status

    def disturbed(self, snapshot: Snapshot) -> list[str]:
        """A file that is gone does not count: the task may have moved it."""
        found = []
        for key, before in snapshot.items():
            now = self.look(key)
            if now and (
                self._differs(key, before, now)
                if self._stat_cache.is_source(key)
                else self._is_altered(key, before, now)
            ):
                found.append(key)
        return found

    def _differs(self, key: str, before: os.stat_result | None, now: os.stat_result) -> bool:
        if before is None or (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            return True
        if before.st_ctime_ns == now.st_ctime_ns:
            return False
        # Either the file was put back with its mtime, or only its status has changed.
        if attributes_of(before) != attributes_of(now) or self._loaded.mentions.changes_status:
            return False
        is_chmod_of_folder = before.st_ino == now.st_ino and is_explained_by_folder(key, before.st_ctime_ns, 0)
        return not (is_chmod_of_folder or key in self.changed_before)

    def _is_altered(self, key: str, before: os.stat_result | None, now: os.stat_result) -> bool:
        """For another task's output. This machine may see it late, and then sees nothing, or an older file."""
        producer = self._loaded.plan.producers[key]
        if not (
            producer
            and self._loaded.plan.aliases.get(key, key) in producer.makes
            and self._stat_cache.token_if_any(key)
        ):
            return False
        size, mtime, _, ctime = self._stat_cache.state(key)
        if now.st_size != size or not same_time(now.st_mtime_ns, mtime):
            return 0 < ctime < now.st_ctime_ns and not same_time(ctime, now.st_ctime_ns)
        return bool(before and before.st_mtime_ns == now.st_mtime_ns and self._differs(key, before, now))


_CLOCK_TICK = 10_000_000
"""A file's times come from a clock that may be this many nanoseconds behind."""
_is_named_like_log = re.compile(r"(?i)(?:\b|_)logs?(?:\b|_|file)|\.(?:out|err)$").search


class Outcome(NamedTuple):
    written: dict[str, str]
    undeclared: str
    """These two are as in `Success`."""
    disturbed: list[str]
    """The inputs that changed while it ran, so that the result is not known to be made from any version of them."""


_PLAIN = Outcome({}, "", [])


class Reading:
    """Made just before the attempt starts."""

    def __init__(self, loaded: LoadedWorkflow, watch: InputWatch, task: Task, record: Success | None) -> None:
        self._loaded = loaded
        self._watch = watch
        self._task = task
        self._record = record
        self._began = time_ns()
        self._modules = loaded.modules.of(task) if callable(task.declaration.run) else ()
        self.files = loaded.undeclared_files(task, record)
        """The undeclared files that it is expected to read."""
        declared = task.reads if len(task.reads) <= LONG_LIST else ()
        self._snapshot = (
            watch.begin([*declared, *self.files, *self._modules]) if declared or self.files or self._modules else {}
        )
        if sources := [key for key in self._snapshot if key.endswith(".py")]:
            watch.remove_old_bytecode(sources)
        stat_cache = loaded.freshness.stat_cache
        if task.reads:
            stat_cache.read_sources(task.reads)
        if self.files:
            recorded = {
                entry[0]: entry for entry in loaded.freshness.undeclared.recorded(record and record.undeclared).files
            }
            for key in filter(stat_cache.is_source, self.files):
                stat_cache.state_if_any(key, recorded.get(key))

        self._versions = {
            key: stat_cache.state(key)[2]
            for key, was in self._snapshot.items()
            if was and stat_cache.is_source(key) and key not in self._modules
        }

    def end(self, result: dict[str, Any]) -> Outcome:
        loaded, task = self._loaded, self._task
        disturbed = self._watch.disturbed(self._snapshot) if self._snapshot else []
        named = (
            loaded.mentions.of_commands(task, result["commands"]) if "commands" in result else loaded.mentions.of(task)
        )
        # An unknown program may consume its input, as a compressor does. A Python action reports what it removes.
        if named.is_opaque and ("commands" in result or not callable(task.declaration.run)):
            loaded.edited_by_tasks.update(
                key for key, was in self._snapshot.items() if was and not os.path.lexists(key)
            )
        cache = loaded.freshness.stat_cache
        for key in cache.first_tokens.keys() & self._versions.keys() if cache.first_tokens else ():
            if cache.state_if_any(key)[2] not in ("", self._versions[key]):
                disturbed.append(key)
        if named is NOTHING and not (disturbed or callable(task.declaration.run)):
            return _PLAIN
        undeclared, root, writes = loaded.freshness.undeclared, loaded.plan.root, loaded.mentions.writes
        wrote = {key_of(path, root) for path in result.get("wrote", ())}
        opened = {key_of(path, root) for path in result.get("opened", ())}
        opened.update(key for key in wrote if os.path.isfile(key) and not self._is_new(key))  # as with the mode "r+"
        shown = named.written | wrote
        if INPUT in shown or not shown.isdisjoint(task.reads):
            loaded.edited_by_tasks.update(task.reads if INPUT in shown else shown.intersection(task.reads))
        files = undeclared.files(task, named, opened)
        changed = [key for key in disturbed if key in files]
        changed += [
            key
            for key in {*files, *shown}
            if key not in self._snapshot and self._is_new(key, 0 if key in opened else _CLOCK_TICK)
        ]
        own = [key for key in changed if key in shown or self._is_own_writing(key, named, was_opened=key in opened)]
        written = self._written([*own, *named.appended], named)
        writes.note(task, written)
        for key in own:
            self._watch.look(key)
        counted = {*files, *self._modules} if INPUT in shown else {*files, *self._modules, *task.reads}
        disturbed = [key for key in (*disturbed, *changed) if key in counted and key not in shown]
        disturbed = [key for key in disturbed if key in task.reads or not writes.explains(key)]
        disturbed += loaded.modules.edited(self._modules)
        variables = {*named.variables, *filter(counts, result.get("variables", ()))}
        return Outcome(written, undeclared.store(task, files, named.globs, variables), list(dict.fromkeys(disturbed)))

    def _written(self, own: list[str], named: Named) -> dict[str, str]:
        """For the record: the undeclared files that this attempt wrote, and those of earlier ones that are unchanged."""
        earlier = self._record.written if self._record else {}
        written = {
            key: left for key, left in earlier.items() if left == left_state(key) or (left == LOG and left_state(key))
        }
        for key in sorted(own):
            if not (self._loaded.plan.producers.get(key) or key in self._task.reads) and (left := left_state(key)):
                is_unseen_log = key not in named.written and _is_named_like_log(key)
                is_log = key in named.appended or named.appends_unseen or is_unseen_log or written.get(key) == LOG
                written[key] = LOG if is_log else left
        return written

    def _is_new(self, key: str, slack: int = _CLOCK_TICK) -> bool:
        """For a file that was not looked at before the attempt: whether it was written since that began."""
        try:
            return self._began - slack < os.stat(key).st_ctime_ns <= time_ns()
        except OSError:
            return False

    def _is_own_writing(self, key: str, named: Named, was_opened: bool) -> bool:
        """For an undeclared file that changed during the attempt, where no text shows that: whether the task wrote it.

        In doubt the answer is no. The task then runs once more, and a file that changes again is taken for its own.
        """
        if not named.is_opaque or was_opened or self._loaded.plan.producers.get(key):
            return False
        before = self._snapshot.get(key)
        if before is None or (self._record and key in self._record.written):
            return True
        if os.access(key, os.X_OK) or ("." in os.path.basename(key) and may_be_script(key)):
            return False
        now = os.stat(key)
        has_grown = now.st_ino == before.st_ino and now.st_size >= before.st_size
        return bool(
            (has_grown and named.appends_unseen) or _is_named_like_log(key) or key in self._watch.changed_before
        )
