"""Cheap evidence that a file is unchanged, besides its size and mtime, which an edit may keep.

For a small file that is its ctime: when that moves, the file is simply read again. A large file also gets a digest of
a sample of its content, and what tells an edit in place from a copy, a move or a `chmod`, which all move the ctime too.
"""

from __future__ import annotations

import os
from stat import S_ISDIR, S_ISREG

from pwflow.remote.stamps import digest, joint_ctime, new_hasher, walk
from pwflow.remote.uncached import current_stat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.stamps import Entries

WHOLE_UP_TO = 16
"""A large file of up to this many times `hash_limit` is its own sample."""
_BLOCKS = 16
_MOST_SAMPLED = 1 << 20
_MOST_FILES = 256


def evidence_of(path: str, hash_limit: int) -> str:
    """`CTIME` for a small file, and `CTIME PLACE ATTRIBUTES SAMPLE` for a large one. Empty if it cannot be had."""
    try:
        status = current_stat(path)
        is_directory = S_ISDIR(status.st_mode)
        if status.st_size <= hash_limit and not is_directory:
            return str(status.st_ctime_ns)
        entries: Entries = walk(path) if is_directory else [("", status)]
        files = [(name, inner) for name, inner in entries if inner]
        size = sum(inner.st_size for _, inner in files) + len(entries) * is_directory
        if size <= hash_limit:
            return str(joint_ctime(entries))
        place = f"{os.stat(folder_of(path)).st_ino}/{status.st_ino}"
        attributes = digest(str([attributes_of(inner) for _, inner in files]))
        return f"{joint_ctime(entries)} {place} {attributes} {_sample(path, files, size, hash_limit)}"
    except OSError:
        return ""


def attributes_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """What `chmod`, `chown` and `ln` change."""
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def folder_of(path: str) -> str:
    return os.path.dirname(os.path.realpath(path))


def _sample(path: str, files: list[tuple[str, os.stat_result]], size: int, hash_limit: int) -> str:
    """It starts with `w` if it covers the whole content, else with `p`; then comes the limit that it was taken for."""
    is_whole = size <= WHOLE_UP_TO * hash_limit
    hasher = new_hasher()
    hasher.update(ascii([(name, status.st_size) for name, status in files]).encode())
    chosen = files if is_whole else files[:: 1 + len(files) // _MOST_FILES]
    for name, status in chosen:
        if S_ISREG(status.st_mode):
            budget = status.st_size if is_whole else min(hash_limit, _MOST_SAMPLED) // len(chosen)
            with open(os.path.join(path, name) if name else path, "rb", buffering=0) as file:
                length = -(-min(budget, status.st_size) // _BLOCKS)
                for block in range(_BLOCKS if length > 0 else 0):
                    hasher.update(os.pread(file.fileno(), length, (status.st_size - length) * block // (_BLOCKS - 1)))
    return f"{'w' if is_whole else 'p'}{hash_limit}:{hasher.hexdigest()}"
