"""Notices files that change while a run goes on, and tells the user's edits from what the tasks write themselves.

`Reading` looks at an attempt's inputs before and after it, so that no result is recorded as made from a file that
changed meanwhile, even if the file was put back. Directories and long lists of inputs would take too long for that.
`recheck` looks at those, and at all other files, once at the end of a pass.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import chain
from stat import S_ISREG
from time import monotonic, time_ns
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import INPUT, affects_result, may_be_script
from pwflow.frontends.workflowfile.discovery.programs import is_settings_file
from pwflow.frontends.workflowfile.discovery.scanner import References
from pwflow.frontends.workflowfile.freshness.check import Freshness
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.freshness.places import CLOCK_TICK
from pwflow.frontends.workflowfile.freshness.stat_cache import StatCache, ctime_shows_edit
from pwflow.frontends.workflowfile.freshness.task_text import names_nothing
from pwflow.frontends.workflowfile.freshness.undeclared import NOT_RECORDED
from pwflow.frontends.workflowfile.freshness.writes import LOG, NAMED_LIKE_LOG, left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.lists import PerList
from pwflow.frontends.workflowfile.planning.sources import look_through_links, times_in, token_of_status
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import addresses, key_of, parents_of
from pwflow.remote.files.caching import current_stat
from pwflow.remote.files.side_files import starts_of
from pwflow.remote.files.stamps import attributes_of, same_time, stamp_directory, walk
from pwflow.state.records import Success

if TYPE_CHECKING:
    from pwflow.data.result_cache import CacheEntry
    from pwflow.remote.wire.messages import AttemptResult

Snapshot = dict[str, "os.stat_result | None"]
"""The files of one attempt as they were when it began. None for one that was not there."""

_REUSED_FOR = 1.0
"""Seconds for which one look at a file, such as a script that all tasks run, serves the attempts that start."""
_MOST_TIED = 10
_COMPARED = ("st_size", "st_mtime_ns", "st_ctime_ns", "st_ino", "st_mode", "st_uid", "st_gid", "st_nlink")


class Reading:
    """What one attempt reads and writes besides its outputs."""

    def __init__(
        self, loaded: LoadedWorkflow, watch: InputWatch, task: Task, record: Success | None, began: int
    ) -> None:
        self._loaded = loaded
        self._watch = watch
        self._task = task
        self._record = record
        self._began = began
        self._mentions = loaded.freshness.mentions
        self._modules = self._mentions.modules.of(task) if callable(task.declaration.run) else ()
        self._visited: Iterable[str] = ()
        self.snapshot: Snapshot = {}
        self._versions: dict[str, str] = {}
        """The version of each source in the snapshot."""

    def begin(self) -> list[list[Any]]:
        """Call just before the attempt starts. Returns the `sources` of its output policy."""
        task, record, cache = self._task, self._record, self._loaded.stat_cache
        undeclared, named = self._loaded.freshness.undeclared, self._visit_places()
        files = undeclared.expected(task, record, named)
        declared = task.reads if len(task.reads) <= LONG_LIST else ()
        self.snapshot = self._watch.snapshot([*declared, *files, *self._modules])
        # The sources are read now, so that an edit made while the task runs cannot pass for what it read.
        cache.read_sources(task.reads)
        if named.lists:
            undeclared.store_lists(task, named.lists)
        recorded = {entry[0]: entry for entry in undeclared.recorded(record).files} if files else {}
        for key, status in self.snapshot.items():
            if status and key not in self._modules and cache.is_source(key):
                self._versions[key] = cache.state_if_any(key, recorded.get(key))[2]
        return self._irreplaceable(named)

    def _visit_places(self, is_late: bool = False) -> References:
        """Returns what the task names, once its places have been listed anew."""
        named = self._mentions.of(self._task)
        if named.gathered or named.guessed or (named.files and self._mentions.listed.missing):
            self._visited = self._mentions.visited(named)
            self._mentions.places.begin(self._task, self._visited, named.is_opaque, self._began, is_late)
            return self._mentions.of(self._task)
        return named

    def saved(self) -> dict[str, list[Any] | None]:
        """What `begin` has seen, for a later master."""
        variables = self._mentions.of(self._task).variables
        values = self._loaded.freshness.undeclared.only_values(self._task, self.snapshot, variables)
        return {
            key: status and [self._versions.get(key), *(getattr(status, name) for name in _COMPARED)]
            for key, status in self.snapshot.items()
            if key not in values
        }

    def resume(self, saved: dict[str, list[Any] | None]) -> bool:
        """In place of `begin`. Returns False if a file that the attempt may have read has been changed by another."""
        for key, values in saved.items():
            status: Any = values and SimpleNamespace(**dict(zip(_COMPARED, values[1:], strict=True)))
            self.snapshot[key] = status
            if values and values[0] is not None:
                self._versions[key] = values[0]
        named, is_written = self._visit_places(is_late=True), self._loaded.freshness.undeclared.is_written
        changed = self._watch.changed_since(self.snapshot, self._versions)
        # `end` judges the rest, as for any attempt.
        return all(
            key in named.written or key in named.appended or is_written(key) or self._is_own_writing(key, named)
            for key in changed
            if self.snapshot[key] and key not in self._task.reads
        )

    def _irreplaceable(self, named: References) -> list[list[Any]]:
        """The path and size of each input that no task could make again. Moving one may make an output its only copy.

        A directory ends in "/". Long `needs`, which many tasks may share, are left out.
        """
        task, cache, producers = self._task, self._loaded.stat_cache, self._loaded.plan.producers
        declared = task.reads if len(task.reads) <= LONG_LIST else task.reads[: len(task.input)]
        found = [
            [key + "/" if key in cache.directories else key, cache.state(key)[0]]
            for keys in self._watch.irreplaceable.each(declared, self._not_made_here)
            for key in keys
        ]
        if named.files or named.written:
            # A file that the task only names may be a log, which it is free to empty. With size 0, only a loss counts.
            others = {*named.files, *named.written}.difference(task.reads, task.makes)
            found += [[key, 0] for key in sorted(others) if not producers.get(key) and os.path.exists(key)]
        return found

    def _not_made_here(self, keys: Sequence[str]) -> list[str]:
        producers, has_adopted = self._loaded.plan.producers, self._loaded.records.has_adopted
        return [
            key
            for key in keys
            if ((producer := producers.get(key)) is None or has_adopted(producer.makes)) and key not in addresses
        ]

    def end(self, result: AttemptResult, cached: CacheEntry | None = None) -> tuple[dict[str, str], str, list[str]]:
        """Returns `written` and `undeclared` for the record, and the inputs that changed while the attempt ran."""
        task, undeclared, is_python = (
            self._task,
            self._loaded.freshness.undeclared,
            callable(self._task.declaration.run),
        )
        if (named := self._named(result)).gathered or self._visited:
            places, visited = self._mentions.places, self._mentions.visited(named)
            places.begin(task, visited, named.is_opaque, self._began, is_late=True)
            places.end(task, visited)
            named = self._named(result)
        changed = self._watch.changed_since(self.snapshot, self._versions)
        # An unknown program may consume its input, as a compressor does. A Python action reports what it removes.
        if named.is_opaque and ("commands" in result or not is_python):
            gone = [key for key, status in self.snapshot.items() if status and not os.path.lexists(key)]
            self._watch.edited_by_tasks.update(gone)
        if not (changed or is_python or "opened" in result) and names_nothing(named):
            return {}, "", []
        opened, shown = self._accesses(result, named)
        self._watch.edited_by_tasks.update(task.reads if INPUT in shown else shown.intersection(task.reads))
        files = undeclared.files(task, named, opened)
        unwatched = {*files, *shown}.difference(self.snapshot)
        new = [key for key in unwatched if self._is_new(key, 0 if key in opened else CLOCK_TICK)]
        own = [
            key
            for key in [key for key in changed if key in files] + new
            if key in shown or (key not in opened and self._is_own_writing(key, named))
        ]
        written = self._note_written(own, named)
        counted = {*files, *self._modules, *(() if INPUT in shown else task.reads)} - shown
        # What was written just before the attempt, as by the task that it waited for, has not disturbed it.
        during = changed + [key for key in new if self._is_new(key, 0)]
        disturbed = [key for key in during if key in counted and (key in task.reads or not undeclared.is_written(key))]
        disturbed += self._mentions.modules.edited(self._modules)
        variables = {*named.variables, *filter(affects_result, result.get("variables", ()))}
        before = NOT_RECORDED
        if uses := cached and cached.uses:
            named = named._replace(globs=named.globs.union(uses.globs), gathered=named.gathered.union(uses.places))
            before = before._replace(unseen=[*uses.unseen], absent=[*uses.absent])
        reference = undeclared.store(task, files, named.globs, variables, named, before)
        return written, reference, list(dict.fromkeys(disturbed))

    def _named(self, result: AttemptResult) -> References:
        mentions, task = self._mentions, self._task
        return mentions.of_commands(task, result["commands"]) if "commands" in result else mentions.of(task)

    def _accesses(self, result: AttemptResult, named: References) -> tuple[set[str], frozenset[str]]:
        """The files that a Python action has read, and those that the task is shown to write, by it or by its text."""
        root = self._loaded.plan.root
        wrote = {key_of(path, root) for path in result.get("wrote", ())}
        opened = {key_of(path, root) for path in result.get("opened", ())}
        opened.update(key for key in wrote if os.path.isfile(key) and not self._is_new(key))  # as with the mode "r+"
        return opened, named.written | wrote

    def _note_written(self, own: list[str], named: References) -> dict[str, str]:
        """Returns the undeclared files that this attempt wrote, and those of earlier ones that are unchanged."""
        plan, earlier = self._loaded.plan, self._record.written if self._record else {}
        written = {key: left for key, left in earlier.items() if (now := left_state(key)) and left in (now, LOG)}
        for key in sorted([*own, *named.appended]):
            is_made = plan.producers.get(key) and plan.known.logs.get(key, self._task) is self._task
            if not (is_made or key in self._task.reads) and (state := left_state(key)):
                is_unseen_log = key not in named.written and re.search(NAMED_LIKE_LOG, key)
                is_log = key in named.appended or named.appends_unseen or is_unseen_log or written.get(key) == LOG
                written[key] = LOG if is_log else state
        self._mentions.writes.note(self._task, written)
        for key in own:
            self._watch.look(key)
        return written

    def _is_new(self, key: str, slack: int = CLOCK_TICK) -> bool:
        """Whether a file that is not in the snapshot was written since the attempt began."""
        try:
            status = os.stat(key)
        except OSError:
            return False
        return S_ISREG(status.st_mode) and self._began - slack < status.st_ctime_ns <= time_ns()

    def _is_own_writing(self, key: str, named: References) -> bool:
        """Whether the task wrote an undeclared file that changed during the attempt, although no text shows that.

        In doubt the answer is no. The task then runs once more, and a file that changes again is taken for its own.
        """
        if not named.is_opaque or self._loaded.plan.producers.get(key):
            return False
        before = self.snapshot.get(key)
        if self._record and key in self._record.written:
            return True
        if before is None:  # it has appeared, unless only a command that the action ran has told of it
            may_be_older = callable(self._task.declaration.run) and key in self._loaded.stat_cache.tokens
            return key in self.snapshot or not (may_be_older or is_settings_file(key))
        if os.access(key, os.X_OK) or is_settings_file(key) or ("." in os.path.basename(key) and may_be_script(key)):
            return False
        if re.search(NAMED_LIKE_LOG, key) or key in self._loaded.passes.changed:
            return True
        made = filter(self._loaded.plan.producers.get, self._task.reads[:LONG_LIST])
        if before.st_ctime_ns > self._mentions.writes.began and key.startswith(starts_of(made)):
            return True  # this run has written it beside an input, as an index that several tasks make
        now = self._watch.look(key)
        if not (named.appends_unseen and now and now.st_ino == before.st_ino):
            return False
        return now.st_size > before.st_size or key.endswith((".db", ".sqlite", ".sqlite3"))  # pages are reused


class InputWatch:
    """Looks at files for all attempts of a pass, and keeps the stat cache up to date with the sources among them."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self._cache = loaded.stat_cache
        self._recent: Snapshot = {}
        self._recent_since = 0.0
        self._without_old_bytecode: set[str | None] = set()
        self.edited_by_tasks: set[str] = set()
        """Inputs that a task of this pass plainly edits or moves by itself."""
        self.irreplaceable: PerList[list[str]] = PerList()
        mentions, first_tokens = loaded.freshness.mentions, self._cache.first_tokens
        mentions.places.changed_before = loaded.passes.changed
        self._cache.large.excuses_ctime = lambda key: key in first_tokens and mentions.changes_status
        large = mentions.places.large
        large.evidence.excuses_ctime = lambda name: name in large.seen and mentions.changes_status

    def snapshot(self, keys: Iterable[str]) -> Snapshot:
        if (now := monotonic()) > self._recent_since + _REUSED_FOR:
            self._recent, self._recent_since = {}, now
        recent, directories = self._recent, self._cache.directories
        snapshot = {key: recent.get(key) or self.look(key) for key in keys if key not in directories}
        if modules := [key for key in snapshot if key.endswith(".py")]:
            self._remove_old_bytecode(modules)
        return snapshot

    def _remove_old_bytecode(self, modules: list[str]) -> None:
        """Python would take a module's cache for current after an edit that keeps the size and the mtime's second."""
        from pwflow.remote.python.isolation import remove_outdated

        tokens = {key: self._cache.token_if_any(key) for key in modules}
        remove_outdated([key for key, token in tokens.items() if token and token not in self._without_old_bytecode])
        self._without_old_bytecode.update(tokens.values())

    def look(self, key: str) -> os.stat_result | None:
        """The status of a regular file. A source that has changed gets its new token."""
        try:
            status = current_stat(key)
        except OSError:
            return None
        if not S_ISREG(status.st_mode):
            return None
        if self._cache.is_source(key) and key not in addresses:
            self._recent[key] = status
            if (token := token_of_status(key, status)) != (known := self._cache.tokens.get(key)):
                if known is None:
                    self._cache.tokens[key] = token
                elif times_in(known) != (status.st_size, status.st_mtime_ns, 0):
                    self._cache.note_changed(key, token)
                    self._loaded.freshness.mentions.forget(key)
        return status

    def changed_since(self, snapshot: Snapshot, versions: dict[str, str]) -> list[str]:
        """The files that have changed since a snapshot. One that is gone does not count: the task may have moved it."""
        found, cache = [], self._cache
        for key, before in snapshot.items():
            if now := self.look(key):
                differs = self._differs if cache.is_source(key) else self._is_altered
                if differs(key, before, now):
                    found.append(key)
                elif key in cache.first_tokens and key in versions:  # an excused ctime may hide other content
                    if cache.state_if_any(key)[2] not in ("", versions[key]):
                        found.append(key)
        return found

    def _differs(self, key: str, before: os.stat_result | None, now: os.stat_result) -> bool:
        if before is None or (before.st_size, before.st_mtime_ns) != (now.st_size, now.st_mtime_ns):
            return True
        return before.st_ctime_ns != now.st_ctime_ns and self._was_put_back(
            key,
            before.st_ctime_ns,
            now.st_ctime_ns,
            attributes_of(before) != attributes_of(now),
            before.st_ino != now.st_ino,
        )

    def _is_altered(self, key: str, before: os.stat_result | None, now: os.stat_result) -> bool:
        """`_differs` for another task's output. This machine may see that late: not at all, or as an older file."""
        plan = self._loaded.plan
        producer = plan.producers[key]
        if not (producer and plan.aliases.get(key, key) in producer.makes and self._cache.token_if_any(key)):
            return False
        size, mtime, _, ctime = self._cache.state(key)
        # It may have been edited before the attempt began, and put back since.
        looks = filter(None, (before, now))
        if unlike := [seen for seen in looks if seen.st_size != size or not same_time(seen.st_mtime_ns, mtime)]:
            return any(0 < ctime < seen.st_ctime_ns and not same_time(ctime, seen.st_ctime_ns) for seen in unlike)
        if not before or before.st_mtime_ns != now.st_mtime_ns:
            return False
        return self._differs(key, before, now) or self._has_hidden_edit(plan.aliases.get(key, key), now)

    def _has_hidden_edit(self, key: str, now: os.stat_result) -> bool:
        """Whether an output has got other content during this pass, but kept its size and mtime."""
        record = self._old_ctime(key, now) and self._loaded.records.success([key])
        outputs = [made for made in record.outputs if made.path == key] if record else []
        return any(not self._cache.has_same_content(made, now.st_mtime_ns) for made in outputs)

    def _old_ctime(self, key: str, now: os.stat_result) -> int | None:
        """The ctime with which an output was made, if that has moved during this pass."""
        ctime = self._cache.fetched_at.get(key) or self._cache.state(key)[3]
        is_later = now.st_ctime_ns > max(ctime, self._loaded.freshness.mentions.writes.began)
        return ctime if is_later and S_ISREG(now.st_mode) and not same_time(ctime, now.st_ctime_ns) else None

    def _was_put_back(self, key: str, old: int, new: int, has_new_status: bool, is_replaced: bool = False) -> bool:
        """During a run a ctime is also excused by a task that sets modes, and for a file that has caused this pass."""
        loaded = self._loaded
        is_excused = has_new_status or loaded.freshness.mentions.changes_status or key in loaded.passes.changed
        return ctime_shows_edit(key, old, new, is_excused=is_excused, is_replaced=is_replaced)

    def was_edited(self, key: str, now: StatCache) -> bool:
        """Whether a file has been edited since this pass first looked at it or made it, even if it was put back."""
        if key in self.edited_by_tasks:
            return False
        try:
            if not (first := self._cache.first_token(key)):
                return self._was_output_put_back(key)
            then, present = times_in(first), times_in(now.joint_token((key,)))
            if then[:2] != present[:2] or then[2] == present[2]:
                return then[:2] != present[:2]
            is_linked = key not in self._cache.directories and os.stat(key).st_nlink > 1
        except (OSError, PwflowError):
            return False
        return self._was_put_back(key, then[2], present[2], is_linked)

    def _was_output_put_back(self, key: str) -> bool:
        producer = self._loaded.plan.producers.get(key)
        if not producer or key not in producer.makes or not self._cache.token_if_any(key):
            return False
        ctime = self._old_ctime(key, status := os.stat(key))
        return ctime is not None and self._was_put_back(key, ctime, status.st_ctime_ns, status.st_nlink > 1)

    def is_changed_by_tasks(self, key: str) -> bool:
        """Whether tasks write, move or remove this file, or a folder above it."""
        paths, written = [key, *parents_of(key)], self._loaded.freshness.mentions.writes.expected
        return not (self.edited_by_tasks.isdisjoint(paths) and written.isdisjoint(paths))


def recheck(
    loaded: LoadedWorkflow, watch: InputWatch, done: Sequence[Task], writers: Mapping[Task, str]
) -> tuple[list[Task], list[str]]:
    """After a pass that did work: the tasks of `done` that are already out of date, and the files that made them so.

    This machine may not yet see what other hosts among the `writers` have made, so that is taken from the records.
    """
    before, mentions = loaded.stat_cache, loaded.freshness.mentions
    sources = before.source_files()
    tokens, removed = look_through_links(sources), []
    are_all_there = len(tokens) == len(sources)
    tokens.update(loaded.plan.known.url_tokens)
    for key in () if are_all_there else sorted(set(sources) - tokens.keys()):
        if os.path.lexists(key) or watch.is_changed_by_tasks(key):
            tokens[key] = before.tokens[key]
        elif key in loaded.plan.producers:
            removed.append(key)
    freshness = loaded.freshness.fork(tokens, Forcing(loaded.plan))
    freshness.trusted = writers
    freshness.stat_cache.take_made_from(before)
    freshness.stat_cache.large.excuses_ctime = lambda key: mentions.changes_status
    watch.edited_by_tasks.update(_indexed_directories(loaded))
    _distrust_readers(loaded, watch, freshness)
    for place in [*mentions.places.large.seen.values()]:  # only this pass can tell of an edit that was put back
        mentions.places.contents(place)
    changed = dict.fromkeys(mentions.modules.edited() + removed)
    for key in loaded.plan.read_by_later:  # no record lists the sources that `later` functions read
        if (first := before.first_token(key)) and key not in before.directories and not watch.is_changed_by_tasks(key):
            if times_in(first)[2] and first != freshness.stat_cache.token_if_any(key):
                changed[key] = None
    outdated = []
    for task in freshness.failing(done):
        try:
            if not task.declaration.properties.keep:
                if keys := [key for key in freshness.judge(task, False).changed if key not in watch.edited_by_tasks]:
                    outdated.append(task)
                    changed.update(dict.fromkeys(keys))
                    # The next pass checks this task before a `later` has declared those outputs again.
                    made = [key for key in keys if loaded.plan.producers.get(key) and key not in task.makes]
                    if made and loaded.plan.registry.has_later and mentions.of(task).gathered:
                        if record := loaded.records.success(task.makes):
                            freshness.record_disturbed(record, made[:1])
        except (OSError, PwflowError):
            pass  # a task has moved or removed what another one read, which the next run reports
    return outdated, list(changed)


def _indexed_directories(loaded: LoadedWorkflow) -> Iterator[str]:
    """The input directories that have gained only files which extend the name of another, as x.fa.fai does x.fa."""
    remade = [task for task in loaded.freshness.remade if task.output != task.makes]
    made = [key for task in remade for key, path in zip(task.makes, task.output, strict=True) if path[-1] == "/"]
    for key in (*loaded.stat_cache.directories, *made):
        try:
            size, mtime, _, ctime = loaded.stat_cache.state(key)
            entries = walk(key)
        except (OSError, PwflowError):
            continue
        ctimes = {name: status.st_ctime_ns for name, status in entries if status}
        # An index that is written within one tick of the clock has its file's ctime, but a longer name.
        tied = sorted((name for name in ctimes if ctimes[name] == ctime), key=len, reverse=True)
        later = [name for name in ctimes if ctimes[name] > ctime]
        for count in range(not later, min(len(tied), _MOST_TIED) + 1):
            new = {*later, *tied[:count]}
            old = [entry for entry in entries if entry[0] not in new]
            stems = {os.path.splitext(name)[0] for name, _ in old} | {name for name, _ in old}
            if all(os.path.splitext(name)[0] in stems for name in new):
                if stamp_directory(key, old, -1)[:2] == (size, mtime):
                    yield key


def _distrust_readers(loaded: LoadedWorkflow, watch: InputWatch, freshness: Freshness) -> None:
    """Mark the records of tasks that ran on a directory or a long list of inputs which has been edited meanwhile."""
    now, directories = freshness.stat_cache, loaded.stat_cache.directories
    by_list: PerList[list[str]] = PerList()
    undeclared = loaded.freshness.undeclared
    edited_in = cache(
        lambda keys: [key for key in keys if watch.was_edited(key, now) and not undeclared.is_written(key)]
    )
    for task in chain(loaded.freshness.remade, loaded.freshness.revived - loaded.freshness.remade):
        lists = undeclared.lists_of.get(task, ())
        if not (directories or lists or len(task.reads) > LONG_LIST) or task.role is not FILE:
            continue
        if len(task.reads) <= LONG_LIST:
            edited = [key for key in task.reads if key in directories and watch.was_edited(key, now)]
        else:
            each = by_list.each(task.reads, lambda reads: [key for key in reads if watch.was_edited(key, now)])
            edited = next(filter(None, each), [])
        edited = edited or [key for keys in lists for key in edited_in(keys) if undeclared.counts(task, key)]
        if edited and (record := loaded.records.success(task.makes)):
            freshness.record_disturbed(record, edited[:1])
