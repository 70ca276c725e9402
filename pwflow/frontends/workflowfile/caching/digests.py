"""Digests of the whole content of files of any size. The journal remembers them, so a large file is read once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

from pwflow.data.result_cache import Item, Uncacheable
from pwflow.frontends.workflowfile.freshness.stat_cache import ABSENT, TO_BE_MADE, State, dependable_ctime
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.steps import Steps, Wait
from pwflow.model.paths import addresses, parents_of
from pwflow.remote.files.stamps import odd_modes, same_time, times_of, whole_digest
from pwflow.state.journal import DIGESTS
from pwflow.state.records import LEFT, Output

if TYPE_CHECKING:
    from pwflow.remote.files.stamps import Times

Contents = dict[str, tuple[State, str]]
"""Each file's state and digest. The digest is empty if there is no such file."""
LEFT_SIDE_FILE = "left "
"""In `Success.written`, comes before the digest of a file that was left in the cache."""


class Reader(NamedTuple):
    read: Callable[[], Contents]
    """Call it on a thread."""
    large: list[str]
    """The large files that it may have to read, which a host had better do first."""


class ContentDigests:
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

    def reader(self, declared: Sequence[str], others: Iterable[str], checks_outputs: bool = False) -> Reader:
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
            return contents

        return Reader(read, [job[1] for job in jobs if self._may_be_long(job[1], job[3])] if self.ask_a_host else [])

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
