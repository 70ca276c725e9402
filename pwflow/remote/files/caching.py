"""Seeing at once what another client of a network file system has written.

For up to a minute, an NFS client answers from its cache both what a name leads to, if anything, and what `stat` says of
it. It asks the server whenever something is opened, though. So opening a folder renews its names, and opening a file
renews its size and times.
"""

from __future__ import annotations

import os
from stat import S_ISDIR, S_ISREG
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_CACHING_TYPES = ("nfs", "nfs4", "cifs", "smb3")
_RECENT = 0.1  # a folder that was opened so few seconds ago is not opened again for each file in it
_opened_at: dict[str, float] = {}


def _mounts() -> list[tuple[str, str, str]]:
    """The device number, place and type of each mount."""
    try:
        with open("/proc/self/mountinfo", "rb") as file:
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return []
    return [(words[2], words[4], words[words.index("-", 6) + 1]) for words in (line.split(" ") for line in lines)]


MAY_LAG = any(kind in _CACHING_TYPES or (kind == "autofs" and place[:6] != "/proc/") for _, place, kind in _mounts())
"""Whether this machine has such a file system, or may mount one on demand."""


def _type_of(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    return next((kind for mounted, _, kind in _mounts() if mounted == number), "")


def is_on_fuse(path: str) -> bool:
    """Whether the file's folder is on sshfs or the like, whose cache no `open` renews."""
    try:
        return _type_of(os.stat(os.path.dirname(path) or ".").st_dev).startswith("fuse")
    except OSError:
        return False


class _Devices(dict):  # type: ignore[type-arg]
    def __missing__(self, device: int) -> bool:
        self[device] = found = MAY_LAG and not os.major(device) and _type_of(device) in _CACHING_TYPES
        return found


CACHES_STAT: dict[int, bool] = _Devices()  # for each `st_dev`, whether its `stat` may be out of date


def refresh_name(path: str) -> None:
    """Renew the names on the way to `path`, in each folder for which that has not just been done."""
    if not MAY_LAG:
        return
    way: list[str] = []
    folder, since = os.path.dirname(path.rstrip("/")), monotonic() - _RECENT
    while folder not in way and _opened_at.get(folder, since) <= since:
        way.append(folder)
        folder = os.path.dirname(folder)
    for folder in reversed(way):
        _open_folder(folder)


def refresh_folders(folders: Iterable[str]) -> None:
    """Renew the names in these folders now. The working folder is ""."""
    for folder in folders if MAY_LAG else ():
        refresh_name(folder)
        _open_folder(folder)


def _open_folder(folder: str) -> None:
    began = monotonic()
    try:
        os.close(os.open(folder or ".", os.O_RDONLY | os.O_DIRECTORY))
    except (OSError, ValueError):
        pass  # the look that follows says what is wrong
    _opened_at[folder] = began


def current_stat(path: str) -> os.stat_result:
    """A `stat` that no cache answers."""
    if not MAY_LAG:
        return os.stat(path)
    refresh_name(path)
    if os.path.islink(path):
        refresh_name(os.path.realpath(path))
    status = os.stat(path)
    return revalidated(path, status) if CACHES_STAT[status.st_dev] else status


def revalidated(path: str, status: os.stat_result) -> os.stat_result:
    """Ask the server again for a `status` that came from a device in CACHES_STAT."""
    if not (S_ISREG(status.st_mode) or S_ISDIR(status.st_mode)):
        return status
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except PermissionError:
        return status
    try:
        return os.fstat(fd)
    finally:
        os.close(fd)
