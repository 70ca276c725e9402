"""Finds the entry that a task would come out as: by a key of all that makes it stale, and by what it was seen to use.

What a Python action opens is known only once it has run. So an entry lists the names that its task used, and serves
only where each of those has the same content again.
"""

from __future__ import annotations

import os
from collections import deque
from fnmatch import fnmatchcase
from functools import cache, partial
from hashlib import sha256
from typing import NamedTuple

from pwflow.data.result_cache import PROJECT, Damaged, Entry, ResultCache, Uncacheable, Uses, name_of
from pwflow.frontends.workflowfile.caching.digests import LEFT_SIDE_FILE, ContentDigests, Contents, Reader
from pwflow.frontends.workflowfile.caching.outside import OutsideFiles
from pwflow.frontends.workflowfile.freshness.mentions import left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, Task, upstream
from pwflow.frontends.workflowfile.steps import Steps, run_now
from pwflow.model.paths import key_of, show_name
from pwflow.remote.files.stamps import digest, stamp, times_of
from pwflow.state.records import LEFT, NEVER_FRESH, Label, Output, Success

_FORMAT = 1
_MOST_KINDS_OF_USE = 16


class Keyed(NamedTuple):
    """A key or a variant, with the files whose content has entered it."""

    digest: str
    contents: Contents


class Keying:
    """What a key or a variant is made from. Call it on a thread."""

    def __init__(self, text: str, files: Reader) -> None:
        self.text = text
        self.files = files

    def __call__(self) -> Keyed:
        contents = self.files.read()
        digests = [found for _, found in contents.values()]
        return Keyed(sha256(f"{self.text}{digests!a}".encode()).hexdigest(), contents)


class Hit(NamedTuple):
    entry: Entry
    contents: Contents


class CacheLookup:
    """The cache of one pass. Making one raises PwflowError if its URL needs a package that is missing."""

    def __init__(self, loaded: LoadedWorkflow) -> None:
        self._loaded = loaded
        self.cache = ResultCache(loaded.settings.cache or "")
        self.digests = ContentDigests(loaded)
        self.keys: dict[Task, Keyed] = {}
        """The key of each task that has to run, from before it began."""
        self._outside = OutsideFiles(loaded)
        self._outside_times: dict[Task, dict[str, object]] = {}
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
        """Paths are in the key, since an output may hold them, but not the project's."""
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
                reads += (key_of(image, self._loaded.plan.root),)
        recipe = recipes.action(task), sorted(settings.items()), recipes.written_orders(task), properties.untracked
        paths = [recipes.portable(path) for path in (*task.output, "", *task.input)]
        text = ascii([_FORMAT, os.uname()[::4], recipe, paths, sorted((task.wildcards or {}).items()), reads])
        text += self._outside.home_of(task) + self._outside.circumstances_of(task)
        return Keying(text, self.digests.reader(reads, True, has_run))

    def variant(self, task: Task, uses: Uses, has_run: bool = False) -> Keying:
        """For what these names stand for now."""
        undeclared, own = self._loaded.freshness.undeclared, {*task.makes, *uses.ignored}
        matches = [[key for key in self._matches(task, pattern) if key not in own] for pattern in uses.globs]
        values = [undeclared.value(name) for name in uses.variables]
        text = ascii([matches, values, self._loaded.settings.pass_env if values else None])
        files = dict.fromkeys([*uses.files, *(key for keys in matches for key in keys)])
        return Keying(text, self.digests.reader(files, False, has_run))

    def _matches(self, task: Task, pattern: str) -> list[str]:
        """Of other tasks' outputs, a glob can count on those that are made before its task."""
        made = [key for dep in upstream([task]) for key in dep.makes if fnmatchcase(key, pattern.rstrip("/"))]
        return sorted({*self._loaded.freshness.undeclared.sources_matching(pattern), *made})

    def software(self, task: Task) -> dict[str, str]:
        """The versions of the task's image and environment, as far as this project knows them."""
        recipes = self._loaded.recipes
        return recipes.software_envs.known_versions(task) if recipes.may_have_software(task) else {}

    def find(self, task: Task, may_take: bool = True) -> Steps[Hit | None]:
        """Also notes the task's key, for storing its result. A forced task is never found."""
        loaded = self._loaded
        self.keys.pop(task, None)
        if not self.serves(task) or self._reads_partial_folder(task):
            return None
        if outside := self._outside.of(task):
            self._outside_times[task] = {path: times_of(path) for path in outside if os.path.isfile(path)}
        try:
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

        def newest(start: str) -> Entry | None:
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
        files = set(freshness.undeclared.files(task, named)).union(self._outside_times.get(task, ()))
        return not any(map(freshness.stat_cache.token_if_any, files.difference(uses.files, uses.ignored)))

    def with_outside_files(self, task: Task, uses: Uses) -> Uses:
        """Adds those that a task which has run names. One that has changed meanwhile is taken for its own."""
        before = self._outside_times.pop(task, {})
        files = set(filter(os.path.isfile, self._outside.of(task)))
        own = {path for path in files if times_of(path) != before.get(path)}
        return uses._replace(files=sorted({*uses.files, *files - own}), ignored=sorted({*uses.ignored, *own}))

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
            for key, (_, size, content, _) in zip(task.makes, entry.outputs, strict=True)
        ]
        loaded.stat_cache.store(NEVER_FRESH, Success("", {}, [], outputs, {}, entry.seconds, None))
        loaded.freshness.mentions.writes.note(task, left_side_files(entry))
        self.digests.note_outputs(outputs, [item.content for item in entry.outputs], entry.id)
        return entry.seconds


def left_side_files(entry: Entry) -> dict[str, str]:
    return {item.path: LEFT_SIDE_FILE + item.content for item in entry.side + entry.written}


def _has_room(entry: Entry, record: Success | None) -> bool:
    """False if an undeclared file would replace one that the task has not written. Only the task may do that."""
    return all(
        not os.path.lexists(path)
        or (record and record.written.get(path) == (left_state(path) or "?"))
        or (os.path.isfile(path) and (stamp(path, size) or "???")[2] == content)
        for path, size, content, _ in entry.written
    )
