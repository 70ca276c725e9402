"""Has Linux itself kill the tasks when their worker dies, for the case that the guardian dies with it.

Only the worker holds the write end of a pipe, and nothing is ever written. Each task inherits a read end that is set
to signal the task's process group on any news, with SIGKILL in place of SIGIO. The only news is the worker's end.
"""

from __future__ import annotations

import fcntl
import os
import signal

_INHERITED_AS = 47  # clear of the numbers that scripts name, and of those that bash hands out from 10 up and 63 down
_F_SETSIG = 10


class Lifeline:
    """It serves one process group at a time, and does nothing on other systems."""

    def __init__(self, read_fd: int) -> None:
        self.file_actions: list[tuple[int, int, int]] = []
        try:
            # Opened anew, since duplicates would share the group that they signal.
            self._fd = os.open(f"/proc/self/fd/{read_fd}", os.O_RDONLY)
            fcntl.fcntl(self._fd, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            return
        self.file_actions.append((os.POSIX_SPAWN_DUP2, self._fd, _INHERITED_AS))

    def tie(self, group: int) -> None:
        if self.file_actions:
            try:
                fcntl.fcntl(self._fd, fcntl.F_SETOWN, -group)
            except OSError:
                pass  # it has ended already
