"""Which of two files was written later, in the few cases where no record can tell.

An mtime may come from any host's clock, or be set at will. A ctime cannot be set, and on most file systems one clock
makes them all; but a copy or a `chmod` renews it. So an mtime counts while it is plausible, and else the ctime.
"""

from __future__ import annotations

import os
from stat import S_ISDIR
from time import time_ns

from pwflow.remote.stamps import last_written

_SECOND = 1_000_000_000


def dependable_ctime(ctime: int) -> int:
    """0 for a ctime in whole seconds that is so recent that another edit could still be given the same one."""
    return 0 if not ctime % _SECOND and abs(time_ns() - ctime) < 3 * _SECOND else ctime


def changed_at(path: str) -> int:
    """No earlier than the last write to the file, or to the newest one in the directory. 0 if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return max(status.st_ctime_ns, last_written(path)) if S_ISDIR(status.st_mode) else status.st_ctime_ns


def is_newer(path: str, written: int, changed: int) -> bool:
    """Whether an input is newer than an output with this `last_written` and `changed_at`."""
    mtime = last_written(path)
    # An output from the future must not hide what was plainly written after it.
    return mtime > written or changed < mtime <= changed_at(path)
