"""A file's stamp: its size, its mtime, and a digest of its content if it is small.

A directory's stamp covers everything under it. Its size is its bytes plus its entries, and its "mtime" is a digest of
their names, sizes and mtimes, which can be compared for equality and nothing else.
"""

from __future__ import annotations

import os
from stat import S_ISDIR, S_ISREG

from pwflow.remote.files.aside import FAILED, OLD
from pwflow.remote.files.caching import current_stat

try:
    from _blake2 import blake2b  # hashlib would load OpenSSL as well
except ImportError:
    from hashlib import blake2b

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import DigestFile, FileDigested

    Stamp = tuple[int, int, str]
    Times = tuple[int, int, int]
    Entries = list[tuple[str, "os.stat_result | None"]]

_SECOND = 1_000_000_000
new_short_hasher = blake2b(digest_size=8).copy  # twice as quick as making one
new_hasher = blake2b(digest_size=12).copy
_EMPTY = new_hasher().hexdigest()


def digest(text: str) -> str:
    hasher = new_short_hasher()
    hasher.update(text.encode("utf-8", "surrogatepass"))
    return hasher.hexdigest()


def stamp(path: str, hash_limit: int) -> Stamp | None:
    """None if there is no such file. The digest is empty for a file over `hash_limit`, or one that cannot be read."""
    try:
        status = current_stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if S_ISDIR(status.st_mode):
        return stamp_directory(path, walk(path), hash_limit)
    small = status.st_size <= hash_limit and S_ISREG(status.st_mode)
    return status.st_size, status.st_mtime_ns, content_digest(path, status.st_size) if small else ""


def times_of(path: str) -> Times | None:
    """The size, mtime and ctime, or None if there is no such file. An edit can restore the mtime, but not the ctime."""
    try:
        status = current_stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if not S_ISDIR(status.st_mode):
        return status.st_size, status.st_mtime_ns, status.st_ctime_ns
    entries = walk(path)
    return (*stamp_directory(path, entries, -1)[:2], joint_ctime(entries))


def joint_ctime(entries: Entries) -> int:
    """A directory's "ctime" is the latest of its files'. Unlike the digest of their mtimes, it is a real time."""
    return max([status.st_ctime_ns for _, status in entries if status], default=1)


def content_digest(path: str, size: int) -> str:
    if not size:
        return _EMPTY
    hasher = new_hasher()
    try:
        fd = os.open(path, os.O_RDONLY)  # a file object would double the cost of a small file
        try:
            while size > 0:
                block = os.read(fd, min(size, 1 << 20))
                hasher.update(block)
                size -= len(block) or size
        finally:
            os.close(fd)
    except OSError:
        return ""
    return hasher.hexdigest()


def whole_digest(path: str, times: Times) -> str:
    """Empty unless the file can be read, and has these times both before and after."""

    def is_as_expected() -> bool:
        seen = times_of(path)
        return bool(seen and seen[0] == times[0] and same_time(seen[1], times[1]) and same_time(seen[2], times[2]))

    try:
        found = stamp(path, times[0]) if is_as_expected() else None
        return found[2] if found and is_as_expected() else ""
    except OSError:
        return ""


def odd_modes(path: str, readers: int) -> str:
    """A digest of the modes that a copy would carry over. Empty if no file is executable or lacks these read bits."""
    status = current_stat(path)
    entries: Entries = walk(path) if S_ISDIR(status.st_mode) else [("", status)]
    modes = [(name, inner.st_mode & (0o100 | readers)) for name, inner in entries if inner and S_ISREG(inner.st_mode)]
    odd = [(name, mode ^ readers) for name, mode in modes if mode != readers]
    return digest(str(odd)) if odd else ""


def answer_digest(loop: Loop, request: DigestFile, send: Callable[[FileDigested], object]) -> None:
    """This may take hours, so it has a thread of its own and leaves the loop's to the tasks."""
    from threading import Thread

    def read() -> None:
        found = whole_digest(request["path"], request["times"])
        loop.post(lambda: send({"op": "digested", "id": request["id"], "digest": found}))

    Thread(target=read, daemon=True).start()


def stamp_directory(path: str, entries: Entries, hash_limit: int) -> Stamp:
    files = [(name, status) for name, status in entries if status]
    size = _size_of(entries)
    names = "\0".join(name for name, _ in entries)
    # Seconds and fractions are digested apart, so that `same_time` works for directories too.
    seconds = digest(names + str([(status.st_size, status.st_mtime_ns // _SECOND) for _, status in files]))
    fractions = [status.st_mtime_ns % _SECOND for _, status in files]
    mtime = int(seconds[:12], 16) * _SECOND
    if any(fractions):
        mtime += 1 + int(digest(str(fractions)), 16) % (_SECOND - 1)
    if size > hash_limit:
        return size, mtime, ""
    contents = [
        content_digest(os.path.join(path, name), status.st_size) for name, status in files if S_ISREG(status.st_mode)
    ]
    return size, mtime, digest(names + str(contents)) if all(contents) else ""


def _size_of(entries: Entries) -> int:
    return sum([bool(name) + (status.st_size if status else 0) for name, status in entries])


def walk(root: str, as_format_1: bool = False, only_readable: bool = False) -> Entries:
    """Everything under `root` in order of name, with None for directories. Links are followed where they can be.

    The records of format 1 were made from walks that entered no linked folder, and left out only `.pwflow*`.
    """
    found: Entries = []
    folders = [""]
    entered: set[str] = set()
    while folders:
        folder = folders.pop()
        if only_readable and not os.access(os.path.join(root, folder), os.R_OK | os.X_OK):
            continue
        with os.scandir(os.path.join(root, folder)) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            name = folder + entry.name
            if entry.name.startswith(".pwflow") or not (as_format_1 or _is_content(entry.name)):
                continue
            if entry.is_dir(follow_symlinks=False) or (
                entry.is_symlink() and not as_format_1 and _leads_to_new_folder(entry.path, root, entered)
            ):
                folders.append(name + "/")
                found.append((name, None))
                continue
            try:
                is_file = os.path.isfile(entry.path) if entry.is_symlink() else entry.is_file()
                found.append((name, current_stat(entry.path) if is_file else entry.stat(follow_symlinks=False)))
            except FileNotFoundError:
                pass
    found.sort(key=lambda pair: pair[0])
    return found


def _is_content(name: str) -> bool:
    """False for Python's bytecode cache, and for the copies that pwflow sets aside."""
    return name != "__pycache__" and not name.rstrip("0123456789").endswith((OLD, FAILED))


def _leads_to_new_folder(link: str, root: str, entered: set[str]) -> bool:
    """False for a link into the walked tree or to a folder above it, which would make the walk go in circles."""
    if not (os.path.isdir(link) and os.access(link, os.R_OK | os.X_OK)):
        return False
    target, top = os.path.join(os.path.realpath(link), ""), os.path.join(os.path.realpath(root), "")
    if target in entered or target.startswith(top) or top.startswith(target):
        return False
    entered.add(target)
    return True


def last_written(path: str) -> int:
    """The mtime of a file, or of the newest file under a directory."""
    status = os.stat(path)
    if not S_ISDIR(status.st_mode):
        return status.st_mtime_ns
    return max((inner.st_mtime_ns for _, inner in walk(path) if inner), default=status.st_mtime_ns)


def same_time(one: int, other: int) -> bool:
    """Equal, allowing for a mount that shows only whole seconds."""
    return one == other or (one // _SECOND == other // _SECOND and not (one % _SECOND and other % _SECOND))


def is_visible(path: str, size: int, mtime: int) -> bool:
    """Whether this machine sees the file as the host that wrote it did."""
    try:
        seen = stamp(path, -1)
    except OSError:
        return False
    return seen is not None and seen[0] == size and same_time(seen[1], mtime)


def link_target(path: str) -> str:
    try:
        return os.readlink(path.rstrip("/"))
    except OSError:
        return ""


def is_as_made(path: str, made: Sequence[Any]) -> bool:
    """Whether `path` still is what a task left there. `made` is [size, mtime, digest, link target]."""
    size, mtime, content, link = made
    target = link_target(path)
    if link or target:
        return bool(link == target)
    seen = stamp(path, size if content else -1)
    if seen is None or seen[0] != size:
        return False
    return bool(seen[2] == content) if content else same_time(seen[1], mtime)


_WHOLE_UP_TO = 16  # a large file of up to this many times `hash_limit` is its own sample
_BLOCKS = 16
_MOST_SAMPLED = 1 << 20
_MOST_FILES = 256


def evidence_of(path: str, hash_limit: int) -> str:
    """Cheap evidence that a file is unchanged, since an edit may keep its size and mtime. Empty if it cannot be had.

    For a small file it is `CTIME`: when that moves, the file is simply read again. For a large one it is
    `CTIME PLACE ATTRIBUTES SAMPLE`, which tells an edit in place from a copy, a move or a `chmod`, though all four move
    the ctime.
    """
    try:
        status = current_stat(path)
        is_directory = S_ISDIR(status.st_mode)
        if status.st_size <= hash_limit and not is_directory:
            return str(status.st_ctime_ns)
        entries: Entries = walk(path) if is_directory else [("", status)]
    except OSError:
        return ""
    if is_directory and _size_of(entries) <= hash_limit:
        return str(joint_ctime(entries))
    return evidence_of_files(path, entries, hash_limit)


def evidence_of_files(path: str, entries: Entries, hash_limit: int) -> str:
    """The large form of `evidence_of`, for these entries of a directory, or for a file as one entry with no name."""
    files = [(name, status) for name, status in entries if status]
    attributes = digest(str([attributes_of(status) for _, status in files]))
    try:
        place = f"{os.stat(folder_of(path)).st_ino}/{os.stat(path).st_ino}"
        return f"{joint_ctime(entries)} {place} {attributes} {_sample(path, files, _size_of(entries), hash_limit)}"
    except OSError:
        return ""


def attributes_of(status: os.stat_result) -> tuple[int, int, int, int]:
    """What `chmod`, `chown` and `ln` change."""
    return status.st_mode, status.st_uid, status.st_gid, status.st_nlink


def folder_of(path: str) -> str:
    return os.path.dirname(os.path.realpath(path))


def _sample(path: str, files: list[tuple[str, os.stat_result]], size: int, hash_limit: int) -> str:
    """A digest of some blocks, after `w` if they are the whole content or else `p`, and the limit that chose them."""
    is_whole = size <= _WHOLE_UP_TO * hash_limit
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
