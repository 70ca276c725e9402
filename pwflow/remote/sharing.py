"""In a folder that a group may write to, what pwflow makes for itself and for outputs is the group's too."""

from __future__ import annotations

import os
from stat import S_IMODE, S_IRGRP, S_ISDIR, S_ISGID, S_ISVTX, S_IWGRP, S_IWUSR


def make_folders(path: str) -> None:
    """As `os.makedirs` with `exist_ok`, and each new folder is shared."""
    path = path.rstrip("/")
    if not path or os.path.isdir(path):
        return
    make_folders(os.path.dirname(path))
    try:
        os.mkdir(path)
    except FileExistsError:
        if not os.path.isdir(path):
            raise
    else:
        share(path)


def share(path: str) -> None:
    """Let the group of its folder write to a new file or folder, unless the umask has hidden it from that group."""
    try:
        parent = os.stat(os.path.dirname(path) or ".")
        if not parent.st_mode & S_IWGRP or parent.st_mode & S_ISVTX:
            return
        status = os.stat(path)
        if status.st_mode & S_IRGRP:
            if status.st_gid != parent.st_gid:
                os.chown(path, -1, parent.st_gid)
            inherited = parent.st_mode & S_ISGID if S_ISDIR(status.st_mode) else 0
            os.chmod(path, S_IMODE(status.st_mode) | S_IWGRP | inherited)
    except OSError:
        pass  # this user is not in the group, or the file system has no modes


def share_inner_folders(path: str) -> None:
    """For those that a task made in a shared directory output. Else no colleague could replace or clean it."""
    if os.path.islink(path) or not os.stat(path).st_mode & S_IWGRP:
        return
    for folder, names, _ in os.walk(path):
        for inner in [os.path.join(folder, name) for name in names]:
            if S_ISDIR(mode := os.lstat(inner).st_mode) and mode & (S_IWUSR | S_IWGRP) == S_IWUSR:
                share(inner)


def copy_access(model: os.stat_result, fd: int) -> None:
    """Give a new file the mode of the one that it replaces, and its group and owner where this user may."""
    for owner, group in ((-1, model.st_gid), (model.st_uid, -1)):
        try:
            os.fchown(fd, owner, group)
        except OSError:
            pass
    try:
        os.fchmod(fd, S_IMODE(model.st_mode))
    except OSError:
        pass  # the file system has no modes
