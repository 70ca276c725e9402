"""A file's token is its key, size and mtime as text. Records hold digests of tokens, so the spelling is fixed."""

from __future__ import annotations

import os
from collections.abc import Iterable
from stat import S_ISDIR


def token_of(key: str, size: int, mtime: int) -> str:
    return f"\0{key}\0{size} {mtime}"


def token_of_made(key: str, versions: str = "") -> str:
    """For an output, as its readers know it from its task's record. With no `versions`, for a temp that is gone."""
    return f"\0{key}\0{versions}"


def size_and_mtime(token: str) -> tuple[int, int]:
    size, mtime = token.rpartition("\0")[2].split()
    return int(size), int(mtime)


def look_at_files(keys: Iterable[str], tokens: dict[str, str]) -> None:
    """Add the tokens of these files. Directories, and paths that cannot be looked at, are passed over."""
    stat = os.stat
    for key in keys:
        try:
            status = stat(key)
        except (OSError, ValueError):
            continue
        if not S_ISDIR(status.st_mode):
            tokens[key] = f"\0{key}\0{status.st_size} {status.st_mtime_ns}"  # a call would add a tenth


def token_of_status(key: str, status: os.stat_result) -> str:
    return token_of(key, status.st_size, status.st_mtime_ns)
