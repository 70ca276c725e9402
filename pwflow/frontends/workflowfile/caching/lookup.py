"""Finds the entry that a task would come out as: by a key of all that makes it stale, and by what it was seen to use.

What a Python action opens is known only once it has run. So an entry lists the names that its task used, and serves
only where each of those has the same content again.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cache, partial
from hashlib import sha256
from time import time_ns
from typing import TYPE_CHECKING, NamedTuple

from pwflow.data.result_cache import PROJECT, CacheEntry, Damaged, ResultCache, Uncacheable, Uses, name_of
from pwflow.frontends.workflowfile.caching.digests import LEFT_SIDE_FILE, ContentDigests, Contents, Reader
from pwflow.frontends.workflowfile.caching.surroundings import Guess, Surroundings, is_system_path
from pwflow.frontends.workflowfile.freshness.mentions import left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, Task, upstream
from pwflow.frontends.workflowfile.steps import Steps, run_now
from pwflow.model.paths import key_of, show_name
from pwflow.remote.files.stamps import digest, stamp, times_of
from pwflow.state.records import LEFT, NEVER_FRESH, Label, Output, Success

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult

_FORMAT = 1
_MOST_KINDS_OF_USE = 16


class Keyed(NamedTuple):
    """A key or a variant, with the files whose content has entered it."""

    digest: str
    contents: Contents


class Keying:
    """What a key or a variant is made from. Call it on a thread."""

    def __init__(self, text: str, files: Reader, by_times: Sequence[str] = ()) -> None:
        self.text = text
        self.files = files
        self._by_times = by_times
        """Files outside the project that are only guessed at. They may be huge, and colleagues see the same times."""

    def __call__(self) -> Keyed:
        contents = self.files.read()
        digests = [*(found for _, found in contents.values()), *map(times_of, self._by_times)]
        return Keyed(sha256(f"{self.text}{digests!a}".encode()).hexdigest(), contents)


class _Seen(NamedTuple):
    """A task's surroundings as they were before it ran."""

    when: int
    guess: Guess
    outside: dict[str, object]
    """The times of the outside files that it names."""


class Hit(NamedTuple):
    entry: CacheEntry
    contents: Contents


class CacheLookup:
    """The cache of one pass. Making one raises PwflowError if its URL needs a package that is missing."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self.cache = ResultCache(loaded.settings.cache or "")
        self.digests = ContentDigests(loaded, self.cache.usual_readers)
        self.keys: dict[Task, Keyed] = {}
        """The key of each task that has to run, from before it began."""
        self._around = Surroundings(loaded)
        self._seen: dict[Task, _Seen] = {}
        self.is_reachable = True
        self._warnings: deque[str] = deque()
        self._has_warned: set[object] = set()

    def serves(self, task: Task) -> bool:
        return self.is_reachable and task.role is FILE and task.declaration.properties.cache

    def warn(self, kind: object, text: str) -> None:
        """For any thread. Only the first warning of a kind is shown, at the next `flush`."""
        if kind not in self._has_warned:
            self._has_warned.add(kind)
            self._warnings.append(text)

    def flush(self) -> None:
        self.digests.save()
        while self._warnings:
            self._loaded.warn(self._warnings.popleft(), None)

    def give_up(self, task: Task, error: OSError) -> None:
        """Deal with an error from reading the cache."""
        if isinstance(error, Damaged):
            self.warn(task, f"{show_name(task.name)} is not taken from the cache {self.cache.name}: {error}")
        else:
            self.is_reachable = False
            self.warn(None, f"going on without the cache {self.cache.name}: {error.strerror or error}")

    def key(self, task: Task, has_run: bool = False) -> Keying:
        """Prepares a task's key. It covers the task's paths, which an output may hold, but not the project's path."""
        recipes, properties = self._loaded.recipes, task.declaration.properties
        settings, reads = recipes.settings(task), task.reads
        if software := recipes.software_of(task):
            from pwflow.remote.software.engines import file_of

            # These two only count the changes that this project has seen. Entries hold the versions themselves.
            settings = {key: text for key, text in settings.items() if key not in (Label.IMAGE, Label.PACKAGE_VERSIONS)}
            settings |= (
                {"$" + name: os.environ.get(name, "") for name in software.spec.filled_in} if software.spec else {}
            )
            if software.container and os.path.isfile(image := file_of(software.container.image or "") or ""):
                reads = (*reads, key_of(image, self._loaded.plan.root))
        recipe = recipes.action(task), sorted(settings.items()), recipes.written_orders(task), properties.untracked
        paths = [recipes.portable(path) for path in (*task.output, "", *task.input)]
        text = ascii([_FORMAT, os.uname()[::4], recipe, paths, sorted((task.wildcards or {}).items()), reads])
        named, guess = self._around.named(task), self._seen[task].guess
        text += self._around.home(task, named) + self._around.circumstances(task, named)
        text += ascii([guess, guess.is_partial and self._loaded.plan.root])
        return Keying(text, self.digests.reader(reads, guess.inside, has_run), guess.outside)

    def variant(self, task: Task, uses: Uses, has_run: bool = False) -> Keying:
        """Prepares the variant: a digest of what the files, globs and variables in `uses` hold now."""
        undeclared, own = self._loaded.freshness.undeclared, {*task.makes, *uses.ignored}
        matches = [[key for key in self._matches(task, pattern) if key not in own] for pattern in uses.globs]
        values = [undeclared.value(name) for name in uses.variables]
        guess = self._around.behind(task, self._around.named(task), uses.leads)
        text = ascii([matches, values, self._loaded.settings.pass_env if values else None, guess])
        files = dict.fromkeys([*uses.files, *(key for keys in matches for key in keys), *guess.inside])
        return Keying(text, self.digests.reader((), files, has_run), guess.outside)

    def _matches(self, task: Task, pattern: str) -> list[str]:
        """The files that a glob matches: sources, and the outputs that are made before its task."""
        made = [key for dep in upstream([task]) for key in dep.makes if fnmatchcase(key, pattern.rstrip("/"))]
        return sorted({*self._loaded.freshness.undeclared.sources_matching(pattern), *made})

    def software(self, task: Task) -> dict[str, str]:
        """The versions of the task's image and environment, as far as this project knows them."""
        recipes = self._loaded.recipes
        return recipes.software_envs.known_versions(task) if recipes.may_have_software(task) else {}

    def find(self, task: Task, may_take: bool = True) -> Steps[Hit | None]:
        """Looks a task up, and notes its key for storing its result. A forced task is never found."""
        loaded = self._loaded
        self.keys.pop(task, None)
        self._seen.pop(task, None)
        if not self.serves(task) or self._reads_partial_folder(task):
            return None
        try:
            named = self._around.named(task)
            outside = filter(os.path.isfile, self._around.outside(task, named))
            self._seen[task] = _Seen(
                time_ns(), self._around.guess(task, named), {key: times_of(key) for key in outside}
            )
            keying = self.key(task)
            yield from self.digests.read_ahead(keying.files.large)
            self.keys[task] = key = yield keying
        except (Uncacheable, OSError):
            return None
        self.digests.save()
        if not may_take or (loaded.forcing.is_active and loaded.forcing.reason(task)):
            return None
        try:
            return (yield from self._search(task, key))
        except OSError as error:
            self.give_up(task, error)
            return None
        finally:
            self.flush()

    def _reads_partial_folder(self, task: Task) -> bool:
        """Whether it reads a folder of which some files have yet to be fetched."""
        left, directories = self._loaded.freshness.left, self._loaded.plan.directories
        return bool(left) and any(not left.isdisjoint(directories[key].deps) for key in directories.keys() & task.reads)

    def _search(self, task: Task, key: Keyed) -> Steps[Hit | None]:
        names: list[str] = []
        read, software = cache(self.cache.read), self.software(task) | {PROJECT: digest(self._loaded.plan.root)}
        record = self._loaded.records.success(task.makes)

        def newest(start: str) -> CacheEntry | None:
            entries = filter(None, (read(name) for name in names if name.startswith(start)))
            return next((e for e in entries if all(e.software.get(k, v) == v for k, v in software.items())), None)

        def kinds_of_use() -> list[Uses]:
            names.extend(self.cache.names(key.digest) if self.is_reachable else ())
            starts = list(dict.fromkeys(name.partition("-")[0] for name in names))[:_MOST_KINDS_OF_USE]
            return [entry.uses for entry in map(newest, starts) if entry]

        def match(uses: Uses, find_variant: Keying) -> Hit | None:
            try:
                variant = find_variant()
            except OSError:
                raise Uncacheable from None
            entry = newest(name_of(key.digest, uses, variant.digest))
            return Hit(entry, key.contents | variant.contents) if entry and _has_room(entry, record) else None

        for uses in (yield kinds_of_use):
            try:
                if self._covers(task, uses):
                    keying = self.variant(task, uses)
                    yield from self.digests.read_ahead(keying.files.large)
                    if hit := (yield partial(match, uses, keying)):
                        return hit  # type: ignore[no-any-return]
            except Uncacheable:
                continue
        return None

    def _covers(self, task: Task, uses: Uses) -> bool:
        """Whether an entry takes account of all that the task's text names here."""
        freshness = self._loaded.freshness
        named = freshness.mentions.of(task)
        files = set(freshness.undeclared.files(task, named)).union(self._seen[task].outside)
        return not any(map(freshness.stat_cache.token_if_any, files.difference(uses.files, uses.ignored)))

    def has_leads(self, task: Task) -> bool:
        """Whether the task may open files that it does not name."""
        return task in self._seen and any(self._seen[task].guess)

    def strays(self, task: Task) -> list[str]:
        named = self._around.named(task)
        return self._around.strays(task, named, self._seen[task].when) if named.is_opaque else []

    def complete(self, task: Task, uses: Uses, result: AttemptResult, is_staged: bool) -> tuple[Uses, bool]:
        """Adds the outside files and leads of a task that has run, and says whether it serves only this project.

        That is so if its action came to a file that no lookup could foresee, since elsewhere it may come to another.
        And a staged host has seen neither the files that were not sent, nor the master's outside ones.
        """
        around, (began, guess, before) = self._around, self._seen[task]
        named, opened = around.named(task), result.get("outside", ())
        outside = around.outside(task, named)
        files = set(filter(os.path.isfile, outside))
        own = {path for path in files if times_of(path) != before.get(path)}
        is_all_observed = callable(task.declaration.run) and "commands" not in result
        if any(path in opened or (path in before and not is_all_observed) for path in own):  # it may have been edited
            raise Uncacheable
        leads, is_cut = around.listed(task, named)
        listed = around.behind(task, named, leads, is_cut)
        late, is_partial = {key_of(path, self._loaded.plan.root) for path in opened}, False
        if "commands" in result:
            run = around.named(task, result["commands"])
            inside, beyond, is_partial = around.guess(task, run)
            late.update(inside, beyond, filter(os.path.isfile, around.outside(task, run)))
        known = [*task.reads, *task.makes, *files, *uses.files, *uses.ignored, *guess.inside, *guess.outside]
        known += listed.inside + listed.outside
        late = around.unaccounted(task, late, {*known, *(os.path.realpath(key) for key in known if late)})
        unwatched = filter(self._loaded.stat_cache.is_source, (*late, *listed.inside, *listed.outside))
        if any(times and times[2] > began for times in map(times_of, unwatched)):
            raise Uncacheable
        is_own = is_partial or listed.is_partial or bool(late)
        if is_staged:
            is_written = self._loaded.freshness.undeclared.is_written
            unsent = [key for key in uses.files if key not in named.files or is_written(key)]
            unsent += around.tested(task, named)
            is_own |= (
                any((*guess, *listed)) or any(map(os.path.lexists, unsent)) or not all(map(is_system_path, outside))
            )
        files = {*uses.files, *files - own, *late}
        return uses._replace(files=sorted(files), ignored=sorted({*uses.ignored, *own}), leads=leads), is_own

    def foresee(self, task: Task) -> float | None:
        """For a preview: the seconds that the cache would save, if it has the task. Its readers can then be judged."""
        hit = run_now(self.find(task))
        if hit is None:
            return None
        entry, loaded = hit.entry, self._loaded
        record = loaded.records.success(task.makes)
        versions = {made.content: made.version for made in record.outputs if made.size} if record else {}
        outputs = [
            Output(key, size, LEFT, content, "", versions.get(content, content) if size else entry.id, False)
            for key, (_, size, content, *_) in zip(task.makes, entry.outputs, strict=True)
        ]
        loaded.stat_cache.store(NEVER_FRESH, Success("", {}, [], outputs, {}, entry.seconds, None))
        loaded.freshness.mentions.writes.note(task, left_side_files(entry))
        self.digests.note_outputs(outputs, entry.outputs, entry.id)
        return entry.seconds


def left_side_files(entry: CacheEntry) -> dict[str, str]:
    return {item.path: LEFT_SIDE_FILE + item.digest for item in entry.side + entry.written}


def _has_room(entry: CacheEntry, record: Success | None) -> bool:
    """False if an undeclared file would replace one that the task has not written. Only the task may do that."""
    return all(
        not os.path.lexists(path)
        or (record and record.written.get(path) == (left_state(path) or "?"))
        or (os.path.isfile(path) and (stamp(path, size) or "???")[2] == content)
        for path, size, content, *_ in entry.written
    )
