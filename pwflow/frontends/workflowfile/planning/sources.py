"""What the search has found at each path so far: the task that makes it, or a source file with its stamp."""

from __future__ import annotations

import os
from collections.abc import Container, Iterable, Iterator
from itertools import islice
from stat import S_ISDIR, S_ISLNK, S_ISREG
from time import perf_counter

from pwflow.errors import cannot_look
from pwflow.frontends.workflowfile.declaring.declaration import COMMAND_LINE, Entries
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.planning.task import GROUP, Task, without_files
from pwflow.model.paths import key_of
from pwflow.remote.files.stamps import CACHES_STAT, revalidated

# A file's token is its key, size, mtime and ctime as text. It changes whenever the file may have.


def token_of(key: str, size: int, mtime: int, ctime: int) -> str:
    """The ctime is written as its distance from the mtime. That is mostly 0, and so quick to write and to hash."""
    return f"\0{key}\0{size} {mtime} {ctime - mtime}"


def token_of_status(key: str, status: os.stat_result) -> str:
    """For a file that is no directory. Raises OSError if a network file system says that it is gone after all."""
    if CACHES_STAT[status.st_dev]:
        status = revalidated(key, status)
    return f"\0{key}\0{status.st_size} {(mtime := status.st_mtime_ns)} {status.st_ctime_ns - mtime}"


def token_of_made(key: str, versions: str = "") -> str:
    """For an output, as its readers know it from its task's record. With no `versions`, for a temp that is gone."""
    return f"\0{key}\0{versions}"


def times_in(token: str) -> tuple[int, int, int]:
    size, mtime, offset = map(int, token.rpartition("\0")[2].split())
    return size, mtime, mtime + offset


def look_through_links(keys: Iterable[str]) -> dict[str, str]:
    """The present tokens of those of the files that exist."""
    tokens = {}
    for key in keys:
        try:
            if S_ISREG((status := os.stat(key)).st_mode):
                tokens[key] = token_of_status(key, status)
        except OSError:
            continue
    return tokens


def look_at_files(keys: Iterable[str], tokens: dict[str, str]) -> None:
    """Add the tokens of these files. Directories, links and paths that cannot be looked at are passed over."""
    stat = os.lstat
    for key in keys:
        try:
            status = stat(key)
            if S_ISREG(status.st_mode):
                if CACHES_STAT[status.st_dev]:
                    status = revalidated(key, status)
                tokens[key] = f"\0{key}\0{status.st_size} {(mtime := status.st_mtime_ns)} {status.st_ctime_ns - mtime}"
        except (OSError, ValueError):
            continue


class Known:
    def __init__(self) -> None:
        self.producers: dict[str, Task | None] = {}
        """For each key, the task that makes it or the directory that it lies in; None for a source."""
        self.tokens: dict[str, str] = {}
        """For each source file, its key, size and mtime as text. This is its one `stat` in a run."""
        self.directories: dict[str, Task] = {}
        """The sources that are directories, each with the group of its writers, which its readers wait for."""
        self.aliases: dict[str, str] = {}
        """For a link or another spelling of what a task makes, the key under which it is made."""
        self.ahead: dict[str, str] = {}
        """The tokens of files that the present search is likely to take for sources."""

    def add_source(self, key: str, follow: bool = False) -> bool:
        """Take the path for a source if it exists, and return whether it does. A link counts only with `follow`."""
        if self.ahead and key in self.ahead:
            self.tokens[key], self.producers[key] = self.ahead.pop(key), None
            return True
        try:
            status = os.stat(key) if follow else os.lstat(key)
            if S_ISLNK(status.st_mode):
                return False
            if S_ISDIR(status.st_mode):
                self.add_directory(key)
            else:
                self.tokens[key] = token_of_status(key, status)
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
        """Add those that are files, and return whether all are."""
        found = {key: self.ahead.pop(key) for key in keys if key in self.ahead} if self.ahead else {}
        look_at_files([key for key in keys if key not in found] if found else keys, found)
        self.tokens.update(found)
        self.producers.update(dict.fromkeys(found))
        return len(found) == len(keys)

    def shrink_to(self, size: int) -> None:
        """Forget what was found last. Files need no second look."""
        while len(self.producers) > size:
            if (key := self.producers.popitem()[0]) in self.tokens:
                self.ahead[key] = self.tokens.pop(key)

    def forget_source(self, key: str) -> None:
        del self.producers[key]
        self.tokens.pop(key, None)


# Looks at many files at once where each look proves slow, as on NFS. On a local disk threads would only slow it.


_SAMPLE = 9
_SLOW_SECONDS = 1e-4
_THREADS = 32
_STEPS_FOR_EACH = 64
_STEPS_WITH_NO_SOURCE = 1000


def look_ahead(keys: Iterator[str], tokens: dict[str, str]) -> bool:
    """Put the tokens of the first few files in `tokens`, and if that was slow, of all. Returns whether it was."""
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
    """A guess at the sources behind the entries, which calls none of the user's functions."""
    pending, seen, has_found = list(entries[::-1]), set(), False
    for step in range(_STEPS_FOR_EACH * len(entries)):  # rules may lead on for ever
        if not pending or (step > _STEPS_WITH_NO_SOURCE and not has_found):
            return
        entry = pending.pop()
        if type(entry) is not str or not entry or (key := key_of(entry, registry.root)) in seen or key in known:
            continue
        seen.add(key)
        if declaration := registry.files.get(key) or registry.named.get(entry):
            pending += declaration.input
        elif matches := registry.rules.matches(key):
            _, rule, wildcards = matches[0]
            if not rule.computes_inputs:
                pending += rule.fill_inputs(wildcards)
        else:
            has_found = True
            yield key
