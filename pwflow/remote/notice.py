"""How long to wait, in a batch job, before an attempt's end is believed.

A scheduler signals a job's processes one by one. So a task may die of that, or save half its work and exit with 0,
before its worker is told. A failure always waits for the notice. A success waits as long as there is reason to, since
most tasks cannot exit with 0 on a signal, and a short one must not be slowed.
"""

from __future__ import annotations

import signal

from pwflow.remote.processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.execution import Execution
    from pwflow.remote.pace import Pace

LONGEST_WAIT = 0.5
_FIRST_LOOK = 0.02
_NOTICES = sum(1 << (number - 1) for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2))
_CRASH = 1 << (signal.SIGSEGV - 1)
# The wait as a share of the task's time, by the handlers that its processes have.
_NO_HANDLER, _HANDLES_ALL, _HANDLES_NOTICE = 0.05, 0.5, 4.0
_CAUGHT = 31
"""In /proc/PID/stat, counted from the field after the program's name."""
_MOST_PROCESSES = 64


class SignalHandlers:
    """Looks, less and less often, at which signals an attempt's processes catch."""

    def __init__(self, pace: Pace, execution: Execution) -> None:
        self._pace = pace
        self._execution = execution
        self._share = 0.0
        pace.after(_FIRST_LOOK, lambda: self._look(_FIRST_LOOK))

    def wait_after(self, seconds: float) -> float:
        """For a success that took this long."""
        return min(LONGEST_WAIT, seconds * self._share)

    def _look(self, age: float) -> None:
        pids = [self._execution.group] if self._execution.group else []
        for pid in pids:
            self._share = max(self._share, _share_for(pid))
            if len(pids) < _MOST_PROCESSES:
                pids += map(int, read_proc(pid, f"task/{pid}/children").split())
        if not pids or self.wait_after(age) < LONGEST_WAIT:
            self._pace.after(age / 2, lambda: self._look(age * 1.5))


def _share_for(pid: int) -> float:
    fields = read_proc(pid, "stat").rpartition(b")")[2].split()
    caught = int(fields[_CAUGHT]) if fields else 0
    if not caught & _NOTICES:
        return _NO_HANDLER
    # Go, Java and a shell with a trap for EXIT catch even a crash, and most often only to tidy up before they die.
    return _HANDLES_ALL if caught & _CRASH else _HANDLES_NOTICE
