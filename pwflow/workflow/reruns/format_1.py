"""Compares a directory with a record of format 1, whose stamps covered other files than today's do."""

from __future__ import annotations

from pwflow.remote.stamps import same_time, stamp_directory, walk


def is_directory_unchanged(path: str, size: int, mtime: int, content: str) -> bool:
    try:
        found = stamp_directory(path, walk(path, as_format_1=True), size if content else -1)
    except OSError:
        return False
    return found[0] == size and (found[2] == content if content else same_time(found[1], mtime))
