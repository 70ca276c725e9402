"""Gfarm on a host: telling a folder on gfarm2fs, mounting that where it is missing, and clearing what a crash left."""

from __future__ import annotations

import os

_MOUNTING_TIME = 45
_PREFIX = "pwflow-gfarm-"
# Lazily, since a task that was just killed may not have let go yet. Only `rmdir` follows: nothing in Gfarm can be lost.
_UNMOUNT = 'fusermount -u -z "$files" || fusermount3 -u -z "$files"; rmdir "$files"'


def attribute(path: str, name: str) -> str | None:
    """gfarm2fs gives each file's `path` and `url` in Gfarm. None for a file that is not in a working mount."""
    try:
        return os.fsdecode(os.getxattr(path, "gfarm2fs." + name))
    except (OSError, AttributeError):  # only Linux has the function
        return None


def reach(workdir: str, inside: str, environment: dict[str, str], janitor_fd: int) -> str:
    """The working folder, whose path in Gfarm is `inside`. A mount that is made for it goes with this process."""
    if attribute(workdir, "path") is not None:
        return workdir
    import subprocess

    from pwflow.remote.tenancy import Tenancy

    mounts = Tenancy(_parent(), _PREFIX, _UNMOUNT)
    mounts.clear_abandoned()
    point = mounts.move_in(janitor_fd)
    try:
        done = subprocess.run(
            ["gfarm2fs", point], env=environment, cwd="/", capture_output=True, timeout=_MOUNTING_TIME
        )
    except FileNotFoundError:
        raise OSError("Gfarm is not mounted there, and gfarm2fs is not installed") from None
    except subprocess.TimeoutExpired:
        raise OSError(f"gfarm2fs did not mount within {_MOUNTING_TIME} s") from None
    if attribute(point, "path") is None:
        said = "; ".join(done.stderr.decode(errors="replace").strip().splitlines()[-2:])
        raise OSError(f"gfarm2fs did not mount: {said or f'it ended with status {done.returncode}'}")
    return os.path.join(point, inside.lstrip("/"))


def clear_mounts() -> tuple[list[str], list[str]]:
    """The mount points of dead workers: those that are now gone, and those that are stuck."""
    from pwflow.remote.tenancy import INSIDE, Tenancy

    cleared: list[str] = []
    stuck: list[str] = []
    for folder, process in Tenancy(_parent(), _PREFIX, _UNMOUNT).clear_abandoned().items():
        process.wait()
        (stuck if os.path.lexists(folder) else cleared).append(os.path.join(folder, INSIDE))
    return cleared, stuck


def _parent() -> str:
    return os.environ.get("TMPDIR") or "/tmp"
