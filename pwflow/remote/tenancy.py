"""A folder that lasts as long as its worker, however that ends.

A small shell process waits on a pipe from the worker, and clears the folder when the pipe closes. If the whole machine
goes down, the folder stays with its lock file unlocked, which is how a later worker knows that it may clear it. The
lock names its machine, since a network file system may show other machines the file but not the lock.
"""

from __future__ import annotations

import fcntl
import os
import subprocess
import tempfile

LOCK = "pwflow.lock"
INSIDE = "files"
# It keeps the worker's stderr open, so that the login lasts, and the master waits, until the folder is gone.
_SCRIPT = """trap '' HUP INT TERM
exec 9>&2 2>/dev/null
read -r line
files="$1/{inside}"
{clear}
[ -e "$files" ] || [ -L "$files" ] || {{ rm -f "$1/{lock}" && rmdir "$1"; }}
"""


class Tenancy:
    """`clear` is shell code that gets rid of the folder `$files`, which lies in `$1` beside the lock."""

    def __init__(self, parent: str, prefix: str, clear: str) -> None:
        self._parent = os.path.abspath(parent)
        self._prefix = prefix
        self._script = _SCRIPT.format(inside=INSIDE, lock=LOCK, clear=clear)

    def move_in(self, janitor_fd: int) -> str:
        """Returns a new, empty folder. Its janitor keeps that descriptor open until it is done."""
        os.makedirs(self._parent, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=self._prefix, dir=self._parent)
        self._janitor(folder, os.pipe()[0], janitor_fd)  # the other end stays open until this process ends
        # Locked before it has its name, or another worker could take it for a dead one's.
        fd = os.open(os.path.join(folder, "new"), os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, _machine())
        os.rename(os.path.join(folder, "new"), os.path.join(folder, LOCK))
        os.mkdir(os.path.join(folder, INSIDE))
        return os.path.join(folder, INSIDE)

    def clear_abandoned(self) -> dict[str, subprocess.Popen[bytes]]:
        """Starts on each folder of this user's whose worker is gone, and returns them with their processes."""
        names = sorted(os.listdir(self._parent)) if os.path.isdir(self._parent) else []
        folders = [os.path.join(self._parent, name) for name in names if name.startswith(self._prefix)]
        return {folder: self._janitor(folder, subprocess.DEVNULL) for folder in folders if _is_abandoned(folder)}

    def _janitor(self, folder: str, stdin: int, *held: int) -> subprocess.Popen[bytes]:
        argv = ["/bin/sh", "-c", self._script, "pwflow-janitor", folder]
        return subprocess.Popen(argv, stdin=stdin, pass_fds=held, cwd="/", start_new_session=True)


def _machine() -> bytes:
    return os.fsencode(os.uname().nodename)


def _is_abandoned(folder: str) -> bool:
    try:
        if os.path.islink(folder) or os.stat(folder).st_uid != os.getuid():
            return False
        with open(os.path.join(folder, LOCK), "r+b") as lock:
            if lock.read(1024) != _machine():
                return False
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
