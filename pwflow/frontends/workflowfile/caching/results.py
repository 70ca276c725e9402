"""Puts a task's result in place from the cache, and stores what tasks have made. Threads move all the bytes."""

from __future__ import annotations

import os
import shutil
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cached_property
from threading import Event
from typing import TYPE_CHECKING, Any

from pwflow.data.result_cache import PROJECT, CacheEntry, Item, Uncacheable, Uses, name_of, new_id
from pwflow.frontends.workflowfile.caching.lookup import CacheLookup, Hit, left_side_files
from pwflow.frontends.workflowfile.discovery.process import INPUT
from pwflow.frontends.workflowfile.freshness.undeclared import concealed
from pwflow.frontends.workflowfile.freshness.writes import LOG, left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.frontends.workflowfile.steps import Arrivals, Steps
from pwflow.model.paths import addresses, key_of, parents_of, show_name, show_some
from pwflow.remote.files.aside import make_folders
from pwflow.remote.files.outputs import OutputError, Outputs, private_path
from pwflow.remote.files.stamps import digest, is_visible, odd_modes, stamp, times_of
from pwflow.state.records import DISTURBED, LEFT, Success

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.building.recording import RecordedAttempt
    from pwflow.remote.wire.messages import AttemptResult
    from pwflow.state.events import Emit

_THREADS = 4


class CachedResults:
    """The cache during one pass of a run. Call `finish` when the master is done."""

    def __init__(self, loaded: LoadedWorkflow, emit: Emit, is_staged: bool) -> None:
        self._loaded = loaded
        self._emit = emit
        self._is_staged = is_staged
        self.lookup = CacheLookup(loaded)
        self._cache = self.lookup.cache
        self.saved: dict[str, float] = {}
        """The tasks that the cache has stood in for, each with the seconds that it took when it ran."""
        self.output_policy: Any = {"usual_readers": self._cache.usual_readers, "wants_side_files": True}
        """What is added to the output policy of a task whose result may be stored."""
        self._storing: dict[Task, Future[None]] = {}
        self._arrivals = Arrivals(loaded.settings.file_wait, is_staged)

    @cached_property
    def _threads(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(_THREADS)

    def may_leave(self, task: Task, entry: CacheEntry) -> bool:
        """Whether a result that nothing wants may stay in the cache. No file of an earlier one may pass for it."""
        if task.declaration.properties.keep or any(
            path in addresses or os.path.lexists(path) for path, *_ in entry.items
        ):
            return False
        return not any(task in group.deps for group in self._loaded.plan.directories.values())

    def leave(self, hit: Hit, attempt: RecordedAttempt) -> Steps[AttemptResult | None]:
        """Returns a result in which the outputs are known by their digests alone."""
        yield lambda: self._cache.note_use(hit.entry)
        attempt.also_wrote = left_side_files(hit.entry)
        result = self._result(hit, attempt)
        if result:
            result["stamps"] = [(item.size, LEFT, item.content, "") for item in hit.entry.outputs]
        return result

    def restore(self, hit: Hit, attempt: RecordedAttempt) -> Steps[AttemptResult | None]:
        """Put the files in place as an atomic attempt would. Returns its result, or None if the task has to run."""
        entry, task, policy = hit.entry, attempt.task, attempt.work["outputs"]
        outputs = Outputs(policy, self._loaded.settings.hash_limit, "delete")
        spare = os.path.join(os.path.dirname(outputs.written[0]), ".pwflow-written-")
        spares = {item.path: f"{spare}{number}" for number, item in enumerate(entry.written)}
        targets = [*outputs.written, *(private_path(item.path, policy["private"]) for item in entry.side)]

        def fetch() -> None:
            self._cache.fetch(entry, [*targets, *spares.values()])
            self._cache.note_use(entry)

        try:
            outputs.prepare(is_speculative=True)
            try:
                yield fetch
            except OSError as error:
                self.lookup.give_up(task, error)
                return None
            if not (result := self._result(hit, attempt)):
                return None
            outputs.make_way()
            for path, fetched in spares.items():
                make_folders(os.path.dirname(path))
                shutil.move(fetched, path)
            result.update(outputs.accept())  # type: ignore[typeddict-item]
        except (Uncacheable, OutputError, OSError):  # the task will meet what is in the way, and report it
            return None
        finally:
            outputs.discard(policy["private"])
            self.lookup.flush()
        result["wrote"], result["kept"] = list(spares), outputs.kept
        attempt.also_wrote = {path: state for path in spares if (state := left_state(path))}
        return result

    def _result(self, hit: Hit, attempt: RecordedAttempt) -> AttemptResult | None:
        """What the task would have reported. None if an input has changed since it was digested."""
        entry = hit.entry
        if not self.lookup.digests.are_current(hit.contents):
            return None
        result: AttemptResult = {"op": "ended", "id": 0, "cause": "ok", "seconds": entry.seconds}
        result["digests"] = [item.content for item in entry.outputs]
        # A list or script that names these may itself have been left in the cache.
        is_action = callable(attempt.task.declaration.run)
        result["opened"] = [key for key in entry.uses.files if is_action or key[0] != "/"]
        result["variables"], attempt.cached = entry.uses.variables, entry
        return result

    def note_taken(self, task: Task, entry: CacheEntry, result: AttemptResult) -> None:
        """Call once the result is recorded."""
        record = self._loaded.records.success(task.makes)
        assert record
        self.lookup.digests.note_outputs(record.outputs, entry.outputs, entry.id)
        self.saved[task.name] = entry.seconds
        is_fetched, kept = record.outputs[0].mtime != LEFT, result.get("kept", [])
        self._emit({"event": "cached", "task": task.name, "saved": entry.seconds, "fetched": is_fetched, "kept": kept})

    def store(self, attempt: RecordedAttempt, result: AttemptResult) -> None:
        """Call once a task's own success is recorded. The result is stored in the background."""
        task, lookup = attempt.task, self.lookup
        record, before, origin = self._loaded.records.success(task.makes), lookup.keys.pop(task, None), new_id()
        assert record
        made = zip(record.outputs, result["digests"], result["modes"], strict=True)
        outputs = [Item(output.path, output.size, content, modes) for output, content, modes in made]
        lookup.digests.note_outputs(record.outputs, outputs, origin)
        lookup.flush()
        if not (before and lookup.digests.are_current(before.contents) and self._may_store(attempt, record, result)):
            return
        is_elsewhere, inside = bool(attempt.grant.remote_host), tuple(key + "/" for key in task.makes)
        stamps = {output.path: (output.size, output.mtime) for output in record.outputs}
        side = {path: (size, mtime) for path, (size, mtime, _, _) in result.get("side", {}).items()}
        # The record also lists what an earlier run of the task has left, which this one can only have read.
        wrote = {
            path: left
            for path, left in record.written.items()
            if left == LOG or left != attempt.earlier_written.get(path)
        }
        written = {
            path: (int(left.split()[0]), int(left.split()[1]))
            for path, left in wrote.items()
            if not (left == LOG or path in side or path.startswith(inside))
        }
        try:
            uses = self._uses(task, record, result, {*wrote, *side, *result.get("wrote", ())})
            uses, is_own = lookup.complete(task, uses, result, self._is_staged and is_elsewhere)
            key, variant = lookup.key(task, has_run=True), lookup.variant(task, uses, has_run=True)
            is_read = Event()
            lookup.digests.ask_hosts(lookup.digests.unread(variant.files.large), is_read.set)
        except (Uncacheable, OSError):
            return
        software = lookup.software(task) | ({PROJECT: digest(self._loaded.plan.root)} if is_own else {})
        entry = CacheEntry("", uses, software, result["seconds"], time.time(), outputs, [], [])
        stamps |= side | written

        def add() -> None:
            is_read.wait()
            if is_elsewhere:
                self._arrivals.await_files(stamps)
            times = [times_of(path) for path in stamps]
            if not all(is_visible(path, *made) for path, made in stamps.items()) or key().digest != before.digest:
                return
            name = name_of(before.digest, uses, variant().digest, origin)
            whole = entry._replace(name=name, side=[*map(self._item, side)], written=[*map(self._item, written)])
            self._cache.add(whole, self._loaded.plan.root, lambda: times == [times_of(path) for path in stamps])

        self._storing[task] = self._threads.submit(self._guarded, task, add)

    def _item(self, path: str) -> Item:
        size, _, content = stamp(path, sys.maxsize) or (0, 0, "")
        return Item(path, size, content, odd_modes(path, self._cache.usual_readers))

    def _may_store(self, attempt: RecordedAttempt, record: Success, result: AttemptResult) -> bool:
        task = attempt.task
        if result.get("took_source") or any(label.startswith(DISTURBED) for label in record.settings):
            return False
        if not any(output.size for output in record.outputs):  # markers stand for work that is done elsewhere
            return False
        if self._is_staged and attempt.grant.remote_host and (task.is_temp or self._strands_files(task, result)):
            return False
        if doubtful := attempt.doubtful or self.lookup.strays(task):
            cause = f"it may also have written {show_some(doubtful)}; if so, declare that as an output"
            self.lookup.warn(task.declaration.site, f"{show_name(task.name)} is not stored in the cache: {cause}")
        return not doubtful

    def _strands_files(self, task: Task, result: AttemptResult) -> bool:
        """Whether the task writes undeclared files, other than logs, that do not come back from a staged host."""
        mentions = self._loaded.freshness.mentions
        named = mentions.of_commands(task, result.get("commands", []))
        folders, outputs = set(map(os.path.dirname, task.makes)), {*task.makes, *result.get("beside", ())}
        return any(
            os.path.dirname(key) not in folders
            and outputs.isdisjoint(parents_of(key))
            and not mentions.writes.is_log(key)
            for key in named.written.union(result.get("wrote", ())) - {INPUT, "."} - folders
        )

    def _uses(self, task: Task, record: Success, result: AttemptResult, own: set[str]) -> Uses:
        """What a task used undeclared: no file that it wrote or removed, but, unlike in a record, others' logs."""
        freshness, root = self._loaded.freshness, self._loaded.plan.root
        named, recorded = freshness.mentions.of(task), freshness.undeclared.recorded(record)
        opened = [entry[0] for entry in recorded.files] + [key_of(path, root) for path in result.get("opened", ())]
        opened += [key for keys in freshness.undeclared.lists_of.get(task, ()) for key in keys]
        files = set(freshness.undeclared.all_files(task, named, opened))
        # A lookup notices by itself that a file which the task's text names has appeared. It would miss any other.
        if {*recorded.absent}.difference(map(concealed, named.files)):
            raise Uncacheable
        files -= freshness.undeclared.only_values(task, files, recorded.variables)
        own = own | {key for key in named.written if key not in named.files or not os.path.lexists(key)}
        uses = Uses(sorted(files - own), sorted(recorded.globs), sorted(recorded.variables), sorted(files & own))
        places = set(freshness.mentions.large_places(named))
        if "commands" in result or freshness.mentions.reads_generated_text(task):  # a lookup may not see what they name
            uses = uses._replace(unseen=recorded.unseen, absent=[*recorded.absent, *recorded.listed])
            places.update(recorded.places)
        return uses._replace(places=sorted(places))

    def _guarded(self, task: Task, add: Callable[[], None]) -> None:
        try:
            with suppress(Uncacheable):
                if self.lookup.is_reachable:
                    add()
        except OSError as error:
            # A later task may have moved the outputs, or --cache-trim the entry's folder.
            if not (isinstance(error, FileNotFoundError) and error.errno):
                what = f"{show_name(task.name)} is not stored in the cache {self._cache.name}"
                self.lookup.warn(error.errno or type(error), f"{what}: {error.strerror or error}")

    def after_storing(self, task: Task, then: Callable[[], object]) -> Callable[[], object]:
        """A function for a thread, by which a temp stays until it is stored."""
        stored = [self._storing[task]] if task in self._storing else []
        return lambda: wait(stored) and then()

    def finish(self, is_interrupted: bool) -> None:
        self._arrivals.master_is_done()
        if self._storing:
            try:
                for future in () if is_interrupted else self._storing.values():
                    future.result()
            finally:
                self._threads.shutdown(wait=False, cancel_futures=True)
        self.lookup.flush()
