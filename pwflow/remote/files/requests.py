"""Requests that reach a run through the shared folder, as files. Only those of the run's owner count."""

from __future__ import annotations

import errno
import os


def put_request(path: str, owned: str) -> None:
    """`owned` is a file that the run has made. Raises PermissionError if it is another user's."""
    draft = f"{os.path.dirname(path)}/.request-{os.urandom(6).hex()}"
    with open(draft, "x") as file:
        file.write(os.path.basename(path))
    try:
        # New files are compared, since a file server may know users by other ids than this machine does.
        if os.stat(draft).st_uid not in (os.stat(owned).st_uid, 0):
            raise PermissionError(errno.EPERM, "it is another user's")
        os.rename(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def is_own_request(path: str, owned: str) -> bool:
    """A request holds its own name, since a colleague could rename any file of the owner's to it."""
    name = os.path.basename(path).encode()
    try:
        status = os.lstat(path)
        if status.st_size != len(name) or status.st_uid not in (os.stat(owned).st_uid, 0):
            return False
        with open(path, "rb") as file:
            return file.read() == name
    except OSError:
        return False
