"""A file's token is its key, size, mtime and ctime as text. It changes whenever the file may have."""

from __future__ import annotations

import os
from collections.abc import Iterable
from stat import S_ISREG

from pwflow.remote.uncached import CACHES_STAT, revalidated


def token_of(key: str, size: int, mtime: int, ctime: int) -> str:
    return f"\0{key}\0{size} {mtime} {ctime}"


def token_of_status(key: str, status: os.stat_result) -> str:
    """For a file that is no directory. Raises OSError if a network file system says that it is gone after all."""
    if CACHES_STAT[status.st_dev]:
        status = revalidated(key, status)
    return f"\0{key}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def token_of_made(key: str, versions: str = "") -> str:
    """For an output, as its readers know it from its task's record. With no `versions`, for a temp that is gone."""
    return f"\0{key}\0{versions}"


def times_in(token: str) -> tuple[int, int, int]:
    size, mtime, ctime = token.rpartition("\0")[2].split()
    return int(size), int(mtime), int(ctime)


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
                tokens[key] = f"\0{key}\0{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"  # spares a call
        except (OSError, ValueError):
            continue
