"""Finds the entry that a task would come out as: by a key of all that makes it stale, and by what it was seen to use.

What a Python action opens is known only once it has run. So an entry lists the names that its task used, and serves
only where each of those has the same content again.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache, cached_property, partial
from hashlib import sha256
from threading import Lock
from time import time_ns
from typing import TYPE_CHECKING, NamedTuple

from pwflow.data.result_cache import PROJECT, CacheEntry, Damaged, Item, ResultCache, Uncacheable, Uses, name_of
from pwflow.frontends.workflowfile.caching.surroundings import Guess, Surroundings, is_system_path
from pwflow.frontends.workflowfile.freshness.large_places import LargePlace
from pwflow.frontends.workflowfile.freshness.side_files import companions_of_entry
from pwflow.frontends.workflowfile.freshness.stat_cache import ABSENT, TO_BE_MADE, State, dependable_ctime
from pwflow.frontends.workflowfile.freshness.writes import left_state
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE, Task, upstream
from pwflow.frontends.workflowfile.steps import Steps, Wait, run_now
from pwflow.model.paths import addresses, key_of, parents_of, show_name
from pwflow.remote.files.stamps import digest, odd_modes, same_time, stamp, times_of, whole_digest
from pwflow.state.journal import DIGESTS
from pwflow.state.records import COMPANIONS, LEFT, NEVER_FRESH, Label, Output, Success

if TYPE_CHECKING:
    from pwflow.remote.files.stamps import Times
    from pwflow.remote.wire.messages import AttemptResult

Contents = dict[str, tuple[State, str]]
"""Each file's state and digest. The digest is empty if there is no such file."""
LEFT_SIDE_FILE = "left "
"""In `Success.written`, comes before the digest of a file that was left in the cache."""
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
        orders = "".join(recipes.orders(task).values())  # even one that may be accidental
        recipe = recipes.action(task), sorted(settings.items()), orders, properties.untracked
        paths = [recipes.portable(path) for path in (*task.output, "", *task.input)]
        text = ascii([_FORMAT, os.uname()[::4], recipe, paths, sorted((task.wildcards or {}).items()), reads])
        named, guess = self._around.named(task), self._seen[task].guess
        text += self._around.home(task, named) + self._around.circumstances(task, named)
        text += ascii([guess, guess.is_partial and self._loaded.plan.root])
        if self._loaded.freshness.mentions.reads_hidden_results(task):
            raise Uncacheable
        states = (self._loaded.stat_cache.state(key) for key in task.reads if self._loaded.plan.producers.get(key))
        text += "".join(version.partition(COMPANIONS)[2] for _, _, version, _ in states)
        return Keying(text, self.digests.reader(reads, guess.inside, has_run), guess.outside)

    def variant(self, task: Task, uses: Uses, has_run: bool = False) -> Keying:
        """Prepares the variant: a digest of what the files, globs and variables in `uses` hold now."""
        undeclared, own = self._loaded.freshness.undeclared, {*task.makes, *uses.ignored}
        matches = [[key for key in self._matches(task, pattern) if key not in own] for pattern in uses.globs]
        values = [undeclared.value(name) for name in uses.variables]
        guess = self._around.behind(task, self._around.named(task), uses.leads)
        text = ascii([matches, values, self._loaded.settings.pass_env if values else None, guess])
        places = [*map(self._loaded.freshness.mentions.places.contents, uses.places)]
        names = [None if contents.large else sorted(contents.sources - own) for contents in places]
        text += ascii([names, [undeclared.find(path.rstrip("/")) for path in (*uses.unseen, *uses.absent)]])
        files = dict.fromkeys([*uses.files, *(key for keys in matches for key in keys), *guess.inside])
        large = [contents.large for contents in places if contents.large]
        return Keying(text, self.digests.reader((), files, has_run, large), guess.outside)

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
        may_take = may_take and not self._has_log_with_reader(task)  # no entry holds a log
        if not may_take or (loaded.forcing.is_active and loaded.forcing.reason(task)):
            return None
        try:
            return (yield from self._search(task, key))
        except OSError as error:
            self.give_up(task, error)
            return None
        finally:
            self.flush()

    def _has_log_with_reader(self, task: Task) -> bool:
        appended = self._loaded.freshness.mentions.of(task).appended
        return self._loaded.plan.log_has_reader(task) or bool(appended and appended & self._files_read)

    @cached_property
    def _files_read(self) -> set[str]:
        """The files that the plan's tasks name, other than to write them."""
        named = (self._loaded.freshness.mentions.of(task) for task in self._loaded.plan.tasks if task.has_action)
        return {key for each in named for key in each.files - each.written}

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
        if not {*freshness.mentions.large_places(named)} <= {*uses.places}:
            return False
        files = {*freshness.undeclared.all_files(task, named), *self._seen[task].outside}
        return not any(map(freshness.stat_cache.token_if_any, files.difference(uses.files, uses.ignored)))

    def has_leads(self, task: Task) -> bool:
        """Whether the task may open files that it does not name."""
        return task in self._seen and any(self._seen[task].guess)

    def strays(self, task: Task) -> list[str]:
        return self._around.strays(task, self._around.named(task), self._seen[task].when)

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
        outputs = record.outputs if record else []
        versions = {made.content: made.version.partition(COMPANIONS)[0] for made in outputs if made.size}
        ending = companions_of_entry(loaded, task, entry)
        outputs = [
            Output(key, size, LEFT, content, "", (versions.get(content, content) if size else entry.id) + ending, False)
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


class Reader(NamedTuple):
    read: Callable[[], Contents]
    """Call it on a thread."""
    large: list[str]
    """The large files that it may have to read, which a host had better do first."""


class ContentDigests:
    """Digests of the whole content of files of any size. The journal remembers them, so a large file is read once."""

    ask_a_host: Callable[[str, Times, Callable[[str], object]], object] | None = None
    """`HostDigests.ask`, if the run has hosts that share the folder."""

    def __init__(self, loaded: LoadedWorkflow, usual_readers: int) -> None:
        self._usual_readers = usual_readers
        self._loaded = loaded
        self._journal = loaded.records.journal
        self._found: dict[str, str] = {}
        """As in the journal, each file's size, mtime and ctime, and then its digest, for an output with its modes."""
        self._unsaved: list[str] = []
        self._locks: dict[str, Lock] = {}
        self._asked: dict[tuple[str, Times], list[Callable[[], object]]] = {}
        """The files that hosts are reading, each with what to call afterwards."""

    def reader(
        self,
        declared: Sequence[str],
        others: Iterable[str],
        checks_outputs: bool = False,
        places: Sequence[LargePlace] = (),
    ) -> Reader:
        """Prepares to digest these files. Both steps raise Uncacheable for a file that is not as this run knows it.

        Other tasks' outputs are known from their records, and only with `checks_outputs` compared with the disk.
        """
        stat_cache = self._loaded.stat_cache
        jobs = []
        for number, key in enumerate((*declared, *others)):
            path, inner = self._whole(key)
            state = stat_cache.state(path) if number < len(declared) else stat_cache.state_if_any(path)
            if state is TO_BE_MADE:
                raise Uncacheable
            jobs.append((key, path, inner, state, not stat_cache.is_source(path), state is ABSENT and self._left(path)))

        def read() -> Contents:
            contents = {}
            for key, path, inner, state, is_made, left in jobs:
                found = self._of_output(path, state, checks_outputs) if is_made else self._of_source(path, state)
                contents[key] = state, (found + inner if found else left or "")
            # No file has a place's name, so the stat cache has it as absent.
            return contents | {place.name: (ABSENT, self._of_place(place, checks_outputs)) for place in places}

        if not self.ask_a_host:
            return Reader(read, [])
        large = [job[1] for job in jobs if self._may_be_long(job[1], job[3])]
        unread = (place for place in places if not self._recall(place.name, *place.times))
        return Reader(read, large + [key for place in unread for key in place.large])

    def _may_be_long(self, path: str, state: State) -> bool:
        known = self._loaded.plan.known
        if path in known.url_tokens:
            return not known.urls.is_pinned(path)
        size, mtime, _, ctime = state
        return size > self._loaded.stat_cache.hash_limit and not self._recall(path, size, mtime, ctime)

    def read_ahead(self, large: list[str]) -> Steps[None]:
        if large and (unread := (yield partial(self.unread, large))):
            yield Wait(partial(self.ask_hosts, unread))

    def unread(self, large: list[str]) -> dict[str, Times]:
        """Those of the files whose digests are not known, with their times. Any thread may call this."""
        limit, looks = self._loaded.stat_cache.hash_limit, zip(large, map(times_of, large), strict=True)
        found = {path: times for path, times in looks if times and times[0] > limit and dependable_ctime(times[2])}
        return {path: times for path, times in found.items() if not self._recall(path, *times)}

    def ask_hosts(self, unread: dict[str, Times], then: Callable[[], object]) -> None:
        """Have hosts digest these files, and call `then`. A digest counts only while its file has the given times."""
        awaited = {path for path, times in unread.items() if not self._recall(path, *times)}

        def answered(path: str, times: Times, found: str) -> None:
            if found:
                self._note(path, *times, found)
            for waiter in self._asked.pop((path, times)):
                waiter()

        def count_off(path: str) -> None:
            awaited.remove(path)
            if not awaited:
                then()

        if not awaited:
            then()
        for path, times in unread.items():
            if path in awaited:
                waiters = self._asked.setdefault((path, times), [])
                waiters.append(partial(count_off, path))
                if len(waiters) == 1 and self.ask_a_host:
                    self.ask_a_host(path, times, partial(answered, path, times))

    def _whole(self, key: str) -> tuple[str, str]:
        """A file in a directory output may not be there to read, so that output and the file's path stand for it."""
        plan = self._loaded.plan
        path, producer = plan.aliases.get(key, key), plan.producers.get(key)
        if producer is None or path in producer.makes:
            return path, ""
        return next((folder for folder in parents_of(path) if folder in producer.makes), path), path

    def are_current(self, contents: Contents) -> bool:
        """Whether this run has seen no change to these files since, other than that one was fetched from the cache."""
        for key, ((_, mtime, version, _), _) in contents.items():
            now = self._loaded.stat_cache.state_if_any(self._whole(key)[0])
            if version != now[2] or mtime not in (LEFT, now[1]):
                return False
        return True

    def _left(self, key: str) -> str:
        states = self._loaded.freshness.mentions.writes.writers_of(key).values()
        return "".join({state.removeprefix(LEFT_SIDE_FILE) for state in states if state.startswith(LEFT_SIDE_FILE)})

    def _of_source(self, path: str, state: State) -> str:
        if state is ABSENT:  # which an undeclared directory counts as
            return ""
        if path in addresses and self._loaded.plan.known.urls.is_pinned(path):  # it need not be fetched to be known
            return state[2]
        with self._locks.setdefault(path, Lock()):
            times = times_of(path)
            is_fetched = path in self._loaded.plan.known.url_tokens and self._loaded.plan.known.urls.is_here(path)
            if times is None or not (is_fetched or (times[0] == state[0] and same_time(times[1], state[1]))):
                raise Uncacheable
            if found := self._recall(path, *times):
                return self._with_modes(path, found)
            is_dependable = dependable_ctime(times[2])
            if not (found := whole_digest(path, times)):
                raise Uncacheable
            if is_dependable:
                self._note(path, *times, found, lasts=times[0] > self._loaded.stat_cache.hash_limit)
            return self._with_modes(path, found)

    def _of_place(self, place: LargePlace, is_checked: bool) -> str:
        """One digest for all its files. The journal has that, and not those of the small ones."""

        def state_of(key: str) -> State:
            if not (times := times_of(key)) or times[2] > place.times[2]:
                raise Uncacheable
            return times[0], times[1], "", times[2]

        with self._locks.setdefault(place.name, Lock()):
            if not (found := self._recall(place.name, *place.times)):
                each = [(key, self._of_source(key, state_of(key))) for key in place.keys]
                self._note(place.name, *place.times, found := sha256(ascii(each).encode()).hexdigest())
                return found
        for key in place.keys if is_checked else ():
            state_of(key)
        return found

    def _with_modes(self, path: str, found: str) -> str:
        return f"{found.partition('+')[0]}+{odd_modes(path, self._usual_readers)}"

    def _of_output(self, path: str, state: State, is_checked: bool) -> str:
        if state is ABSENT:
            return ""
        size, mtime, version, ctime = state
        times = times_of(path)
        is_here = times and times[0] == size and same_time(times[1], mtime)
        if is_checked and times and not is_here:
            raise Uncacheable
        if found := self._recall(path, size, mtime, ctime):
            return self._with_modes(path, found) if times and is_here and times[2] != ctime else found
        # A marker's content says nothing. It has changed whenever its task has run.
        return self._of_source(path, state) if size else version

    def _recall(self, path: str, *times: int) -> str:
        known, _, found = (self._found.get(path) or self._journal.tables[DIGESTS].get(path, "")).rpartition(" ")
        return found if known == " ".join(map(str, times)) else ""

    def _note(self, path: str, size: int, mtime: int, ctime: int, found: str, lasts: bool = True) -> None:
        self._found[path] = f"{size} {mtime} {ctime} {found}"
        if lasts:
            self._unsaved.append(path)

    def note_outputs(self, outputs: list[Output], items: list[Item], origin: str) -> None:
        """`origin` tells the run of the task that made them from all others, and stands for an empty output."""
        for output, item in zip(outputs, items, strict=True):
            found = item if output.size else item._replace(content=origin)
            self._note(output.path, output.size, output.mtime, output.ctime, found.digest)
        self.save()

    def save(self) -> None:
        """Threads must not write to the journal, so call this from the loop."""
        while self._unsaved:
            path = self._unsaved.pop()
            self._journal.put(DIGESTS, path, self._found[path])
