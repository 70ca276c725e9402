"""What the search has found at each path so far: the task that makes it, or a source file with its token.

A file's token is its key, size, mtime and ctime as text, so it changes whenever the file may have. A source is looked
at once in a run. Where that proves slow, as on NFS, threads look at many sources ahead of the search.
"""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from itertools import filterfalse, islice, repeat
from stat import S_ISDIR, S_ISLNK, S_ISREG
from time import perf_counter
from typing import TYPE_CHECKING

from pwflow.errors import cannot_look
from pwflow.frontends.workflowfile.declaring.declaration import COMMAND_LINE, Entries
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.planning.task import GROUP, Task, without_files
from pwflow.model.paths import key_of, large_table
from pwflow.remote.files.caching import CACHES_STAT, MAY_LAG, current_stat, refresh_name, revalidated

if TYPE_CHECKING:
    from pwflow.data.urls import UrlFiles

_SAMPLE = 9
_SLOW_SECONDS = 1e-4
_THREADS = 32
_STEPS_PER_ENTRY = 64
_PROBED_ENTRIES = 32


def token_of(key: str, size: int, mtime: int, ctime: int) -> str:
    """The ctime is written as its distance from the mtime. That is mostly 0, and so quick to write and to hash."""
    return f"\0{key}\0{size} {mtime} {ctime - mtime}"


def token_of_status(key: str, status: os.stat_result, may_be_link: bool = True) -> str:
    """The token of a file that is no directory. Raises OSError if a network file system finds it gone after all."""
    if CACHES_STAT[status.st_dev]:
        status = revalidated(key, status)
    token = token_of_source if may_be_link else token_of
    return token(key, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def token_of_source(key: str, size: int, mtime: int, ctime: int) -> str:
    """A link's own ctime counts too, since it may be pointed at another file that has the same size and times."""
    try:
        own = os.lstat(key)
    except OSError:
        return token_of(key, size, mtime, ctime)
    return token_of(key, size, mtime, max(ctime, own.st_ctime_ns) if S_ISLNK(own.st_mode) else ctime)


def token_of_made(key: str, versions: str = "") -> str:
    """The token of an output, from its task's record. With no `versions`, that of a temp file that is gone."""
    return f"\0{key}\0{versions}"


def times_in(token: str) -> tuple[int, int, int]:
    """The size, mtime and ctime in a token."""
    size, mtime, offset = map(int, token.rpartition("\0")[2].split())
    return size, mtime, mtime + offset


def look_through_links(keys: list[str]) -> dict[str, str]:
    """The present tokens of the files that exist, following links."""
    tokens: dict[str, str] = large_table()
    look_ahead(left := iter(keys), tokens)
    look_at_files(left, tokens)
    for key in filterfalse(tokens.__contains__, keys) if len(tokens) < len(keys) else ():
        try:
            if S_ISREG((status := current_stat(key)).st_mode):
                tokens[key] = token_of_status(key, status)
        except OSError:
            continue
    return tokens


def look_at_files(keys: Iterable[str], tokens: dict[str, str]) -> None:
    """Add the tokens of these files to `tokens`. Directories, links and paths that give an error are skipped."""
    stat = os.lstat
    for key in keys:
        if MAY_LAG:
            refresh_name(key)
        try:
            status = stat(key)
            if S_ISREG(status.st_mode):
                if MAY_LAG and CACHES_STAT[status.st_dev]:
                    status = revalidated(key, status)
                tokens[key] = f"\0{key}\0{status.st_size} {(mtime := status.st_mtime_ns)} {status.st_ctime_ns - mtime}"
        except (OSError, ValueError):
            continue


class KnownPaths:
    """The search's results by key."""

    def __init__(self) -> None:
        self.producers: dict[str, Task | None] = large_table()
        """For each key, the task that makes it or the directory that it lies in; None for a source."""
        self.tokens: dict[str, str] = large_table()
        """The token of each source file."""
        self.directories: dict[str, Task] = {}
        """The sources that are directories, each with the group of its writers, which its readers wait for."""
        self.aliases: dict[str, str] = {}
        """For a link or another spelling of what a task makes, the key under which it is made."""
        self.logs: dict[str, Task] = {}
        """The logs that other tasks read, each with its task. Like a file in a directory output, each is a source."""
        self.ahead: dict[str, str] = {}
        """The tokens of files that the present search is likely to take for sources."""
        self.url_tokens: dict[str, str] = {}
        """The tokens of the sources that are URLs. They go by what the server says, whatever the local copy holds."""

    @cached_property
    def urls(self) -> UrlFiles:
        from pwflow.data.urls import UrlFiles

        return UrlFiles()

    def add_url(self, key: str) -> bool:
        """As `add_source`. Raises PwflowError if its server cannot say."""
        if self.urls.stat(key) is None:
            return False
        self.tokens[key] = self.url_tokens[key] = token_of(key, 0, 0, int(self.urls.state(key)[2], 16))
        self.producers[key] = None
        return True

    def add_source(self, key: str, follow: bool = False) -> bool:
        """Take the path for a source if it exists, and return whether it does. A link counts only with `follow`."""
        if self.ahead and key in self.ahead:
            self.tokens[key], self.producers[key] = self.ahead.pop(key), None
            return True
        if MAY_LAG:
            refresh_name(key)
        try:
            status = current_stat(key) if follow else os.lstat(key)
            if S_ISLNK(status.st_mode):
                return False
            if S_ISDIR(status.st_mode):
                self.add_directory(key)
            else:
                self.tokens[key] = token_of_status(key, status, may_be_link=follow)
        except PermissionError as error:
            raise cannot_look(error) from None
        except OSError:
            return False
        self.producers[key] = None
        return True

    def add_directory(self, key: str) -> None:
        self.producers[key] = None
        if key not in self.directories:
            self.directories[key] = without_files(key + "/", GROUP, COMMAND_LINE, [])

    def add_alias(self, key: str, other: str) -> None:
        self.aliases[key] = self.aliases.get(other, other)

    def add_sources(self, keys: list[str]) -> bool:
        """Take the paths that are plain files for sources, and return whether all are."""
        found = {key: self.ahead.pop(key) for key in keys if key in self.ahead} if self.ahead else {}
        look_at_files([key for key in keys if key not in found] if found else keys, found)
        self.tokens.update(found.items())  # given a dict, an empty one would become its copy
        self.producers.update(zip(found, repeat(None)))
        return len(found) == len(keys)

    def shrink_to(self, size: int) -> None:
        """Forget all but the first `size` results. Tokens go back to `ahead`, so no file needs a second look."""
        while len(self.producers) > size:
            if (key := self.producers.popitem()[0]) in self.tokens:
                self.ahead[key] = self.tokens.pop(key)

    def forget_source(self, key: str) -> None:
        del self.producers[key]
        self.tokens.pop(key, None)


def look_ahead(keys: Iterator[str], tokens: dict[str, str]) -> bool:
    """Add the tokens of the first few files to `tokens`, and if that was slow, of all. Returns whether it was.

    On a local disk threads would only cost time.
    """
    waits = []
    for key in islice(keys, _SAMPLE):
        began = perf_counter()
        look_at_files([key], tokens)
        waits.append(perf_counter() - began)
    if len(waits) < _SAMPLE or sorted(waits)[_SAMPLE // 2] < _SLOW_SECONDS:
        return False
    import threading

    rest, threads = iter(list(keys)), []
    for _ in range(_THREADS):
        thread = threading.Thread(target=look_at_files, args=(rest, tokens), daemon=True)
        try:
            thread.start()
        except RuntimeError:  # a login node's limit; what is left is looked at when it is needed
            break
        threads.append(thread)
    for thread in threads:
        thread.join()
    return True


def likely_sources(entries: Entries, registry: Registry, known: Container[str]) -> Iterator[str]:
    """Guess the sources behind the entries, without calling the user's functions.

    If entries from all over the list lead to no source, the others are not tried.
    """
    if any(_sources_behind(entries[:: len(entries) // _PROBED_ENTRIES + 1], registry, known)):
        yield from _sources_behind(entries, registry, known)


def _sources_behind(entries: Entries, registry: Registry, known: Container[str]) -> Iterator[str]:
    pending, seen = list(entries[::-1]), set()
    for _ in range(_STEPS_PER_ENTRY * len(entries)):  # rules may lead on for ever
        if not pending:
            return
        entry = pending.pop()
        if type(entry) is not str or not entry or (key := key_of(entry, registry.root)) in seen or key in known:
            continue
        seen.add(key)
        if declaration := registry.files.get(key) or registry.named.get(entry):
            pending += declaration.input
        elif matches := registry.rules.matches(key):
            rule, wildcards = matches[0][1:]
            if not rule.computes_inputs:
                pending += rule.fill_inputs(wildcards)
        else:
            yield key
