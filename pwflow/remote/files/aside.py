"""Careful changes to the project's folder, on the master and on hosts.

Files are set aside under names that `glob` and `match` skip. In a folder that a group may write to, what pwflow makes
is the group's too. Outputs are synced, so that a power cut cannot leave them with the right size and the wrong content.
"""

from __future__ import annotations

import errno
import os
from contextlib import suppress
from itertools import count
from stat import S_IMODE, S_IRGRP, S_ISDIR, S_ISGID, S_ISVTX, S_IWGRP, S_IWUSR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import FilesSynced, SyncFiles


OLD, FAILED = "._old_", "._fail_"
_USUAL_LIMIT = 255  # bytes in a file's name
_SHORT_NAME = 100  # a name that every file system allows
_DIGITS = 4  # room for the number that `numbered` adds
_FEW_FILES = 16  # for more files than this, one sync of their whole file system is quicker


def numbered(name: str) -> Iterator[str]:
    """NAME, NAME2, NAME3 and so on."""
    yield name
    for number in count(2):
        yield f"{name}{number}"


def free_name(name: str) -> str:
    return next(candidate for candidate in numbered(name) if not os.path.lexists(candidate))


def copy_name(path: str, ending: str) -> str:
    """`path` with OLD or FAILED. Where the file system would find that too long, a digest replaces the name's end."""
    folder, name = os.path.split(path)
    encoded = os.fsencode(name)
    room = (_longest_name(folder) if len(encoded) > _SHORT_NAME else _USUAL_LIMIT) - len(ending) - _DIGITS
    if len(encoded) <= room:
        return path + ending
    from zlib import crc32

    checksum = f"~{crc32(encoded):08x}"
    return os.path.join(folder, encoded[: room - len(checksum)].decode("utf-8", "ignore") + checksum + ending)


def _longest_name(folder: str) -> int:
    try:
        limit = os.pathconf(folder or ".", "PC_NAME_MAX")
    except OSError:
        return _USUAL_LIMIT
    return limit if _SHORT_NAME < limit < _USUAL_LIMIT else _USUAL_LIMIT


def _move_to_free_name(path: str, name: str) -> str:
    free = free_name(name)
    os.rename(path, free)
    return free


def set_aside(path: str) -> str:
    """Move `path` to the first free old name, and return that."""
    return _move_to_free_name(path, copy_name(path, OLD))


def put_away_failed(written: str, path: str, replace: bool) -> str:
    """Give what was written for the output `path` its failed name. What had that name moves on, unless `replace`."""
    name = copy_name(path, FAILED)
    if os.path.lexists(name) and not replace:
        _move_to_free_name(name, name)
    if os.path.lexists(written):
        remove(name)
        os.rename(written, name)
    return name


def keep_private_folder(folder: str, output: str) -> str:
    """Give an atomic attempt's whole folder a failed name, and return that."""
    name = os.path.join(os.path.dirname(folder), os.path.basename(output))
    return _move_to_free_name(folder, copy_name(name, FAILED))


def remove(path: str) -> None:
    """Remove a file, link or whole directory, if it is there."""
    if os.path.isdir(path) and not os.path.islink(path):
        import shutil

        try:
            shutil.rmtree(path)
        except PermissionError:  # some tools leave read-only folders
            os.chmod(path, 0o700)
            for folder, inner, _ in os.walk(path):
                for name in inner:
                    if not os.path.islink(os.path.join(folder, name)):
                        os.chmod(os.path.join(folder, name), 0o700)
            shutil.rmtree(path)
    else:
        with suppress(FileNotFoundError, NotADirectoryError):
            os.unlink(path)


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
    with suppress(OSError):  # this user is not in the group, or the file system has no modes
        parent = os.stat(os.path.dirname(path) or ".")
        if not parent.st_mode & S_IWGRP or parent.st_mode & S_ISVTX:
            return
        status = os.stat(path)
        if status.st_mode & S_IRGRP:
            if status.st_gid != parent.st_gid:
                os.chown(path, -1, parent.st_gid)
            inherited = parent.st_mode & S_ISGID if S_ISDIR(status.st_mode) else 0
            os.chmod(path, S_IMODE(status.st_mode) | S_IWGRP | inherited)


def share_inner_folders(path: str) -> None:
    """Share the folders that a task made in a shared directory output, or no colleague could replace or clean it."""
    if os.path.islink(path) or not os.stat(path).st_mode & S_IWGRP:
        return
    for folder, names, _ in os.walk(path):
        for inner in [os.path.join(folder, name) for name in names]:
            if S_ISDIR(mode := os.lstat(inner).st_mode) and mode & (S_IWUSR | S_IWGRP) == S_IWUSR:
                share(inner)


def copy_access(model: os.stat_result, fd: int) -> None:
    """Give a new file the mode of the one that it replaces, and its group and owner where this user may."""
    for owner, group in ((-1, model.st_gid), (model.st_uid, -1)):
        with suppress(OSError):
            os.fchown(fd, owner, group)
    with suppress(OSError):  # the file system has no modes
        os.fchmod(fd, S_IMODE(model.st_mode))


def sync_paths(paths: Sequence[str]) -> None:
    """Sync these files, and the whole file system of each folder. Raises OSError if data could not be written."""
    devices = set()
    for path in paths:
        try:
            if os.path.isdir(path):
                device = os.stat(path).st_dev
                if device not in devices:
                    _open_and_sync(path, _sync_file_system)
                    devices.add(device)
            elif os.path.isfile(path):
                _open_and_sync(path, os.fsync)
        except FileNotFoundError:
            pass
        except PermissionError:
            os.sync()
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # this file system has no sync
                raise


def _open_and_sync(path: str, sync: Callable[[int], object]) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    finally:
        os.close(fd)


def _sync_file_system(fd: int) -> None:
    try:
        import ctypes

        syncfs = ctypes.CDLL(None, use_errno=True).syncfs
    except (ImportError, AttributeError, OSError):  # only Linux has it, and some Pythons lack ctypes
        os.sync()
        return
    if syncfs(fd):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def fewest_paths(paths: Sequence[str]) -> list[str]:
    """What to give `sync_paths` for these outputs."""
    if len(paths) <= _FEW_FILES:
        return list(paths)
    return [folder or "." for folder in {path.rpartition("/")[0] for path in paths}]


def answer_sync(loop: Loop, request: SyncFiles, send: Callable[[FilesSynced], object]) -> None:
    """Sync the files off the loop, and then report."""
    loop.in_thread(
        lambda: sync_paths(request["paths"]),
        lambda _, error: send({"op": "synced", "id": request["id"], "ok": error is None}),
    )
