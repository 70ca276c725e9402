"""`stat` that sees what another client of a network file system has just written.

An NFS client answers `stat` from its cache for up to a minute, but asks the server whenever a file is opened.
"""

from __future__ import annotations

import os
from stat import S_ISDIR, S_ISREG

_CACHING_TYPES = ("nfs", "nfs4", "cifs", "smb3")


class _Devices(dict):  # type: ignore[type-arg]
    def __missing__(self, device: int) -> bool:
        self[device] = found = not os.major(device) and _type_of(device) in _CACHING_TYPES
        return found


CACHES_STAT: dict[int, bool] = _Devices()
"""For each `st_dev`, whether its `stat` may be out of date."""


def _type_of(device: int) -> str:
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        with open("/proc/self/mountinfo", errors="replace") as mounts:
            for line in mounts:
                if line.split()[2] == number:
                    return line.partition(" - ")[2].split()[0]
    except OSError:
        pass
    return ""


def current_stat(path: str) -> os.stat_result:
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
