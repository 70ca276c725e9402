"""Brings outputs to the disk, so that a power cut cannot leave them with the right size and the wrong content."""

from __future__ import annotations

import errno
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pwflow.remote.loop import Loop
    from pwflow.remote.protocol import Message

FEW_FILES = 16
"""For more, one sync of their whole file system is quicker."""


def sync_paths(paths: Sequence[str]) -> None:
    """A folder stands for its whole file system. What is gone needs no sync. Raises OSError if data is not written."""
    devices = set()
    for path in paths:
        try:
            if os.path.isdir(path):
                device = os.stat(path).st_dev
                if device not in devices:
                    _sync_open(path, _sync_file_system)
                    devices.add(device)
            elif os.path.isfile(path):
                _sync_open(path, os.fsync)
        except FileNotFoundError:
            pass
        except PermissionError:
            os.sync()
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):  # this file system has no sync
                raise


def _sync_open(path: str, sync: Callable[[int], object]) -> None:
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
    if len(paths) <= FEW_FILES:
        return list(paths)
    return [folder or "." for folder in {path.rpartition("/")[0] for path in paths}]


def answer_sync(loop: Loop, request: Message, send: Callable[[Message], object]) -> None:
    loop.in_thread(
        lambda: sync_paths(request["paths"]),
        lambda _, error: send({"op": "synced", "id": request["id"], "ok": error is None}),
    )
