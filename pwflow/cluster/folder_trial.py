"""`--check-hosts` tries the shared folder: whether hosts can write there, how late files show, and its clock.

The master and each host look in vain for a file that the other then writes, which is the worst case for a cache. They
wait for it as a run does, so the delay that is found is what each step between two machines would cost.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING

from pwflow.config.units import show_duration
from pwflow.remote.files.stamps import is_visible
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, RunTask, WrittenFile

_SECOND = 1_000_000_000
_SLOW = 2.0
_SKEW = 2.0
_TOUCHES = 20
_MOUNT_ADVICE = "mount NFS without nocto or with lookupcache=positive, and FUSE with shorter cache timeouts"


class FolderTrial:
    """One host's trial. `on_end` is called once, when `delay` or `problem` has been found."""

    delay = 0.0
    problem: str | None = None
    has_whole_seconds = False

    def __init__(
        self, loop: Loop, stem: str, patience: float, send: Callable[[RunTask], object], on_end: Callable[[], object]
    ) -> None:
        self._loop, self._patience, self._send, self._on_end = loop, patience, send, on_end
        self._up, self._down = stem + "-up", stem + "-down"
        os.path.exists(self._up)
        self._run(1, f"[ -e {self._down} ] || echo > {self._up}", [self._up], [])

    def _run(self, number: int, command: str, outputs: list[str], awaited: list[WrittenFile]) -> None:
        self._began = time.monotonic()
        self._send(
            {
                "op": "run",
                "attempt": {"id": number, "task": "--check-hosts", "number": 1},
                "slot": {"group": 0, "width": 1, "cores": 1},
                "action": {"command": command},
                "outputs": {"paths": (), "watched": outputs},
                "awaited": awaited,
            }
        )

    def heard(self, result: AttemptResult) -> None:
        if result["id"] == 2:
            self.delay = max(self.delay, time.monotonic() - self._began - result["seconds"])
            self._end(None if result["cause"] == "ok" else self._too_late("the master", "there"))
        elif stamp := result.get("watched", {}).get(self._up):
            self.has_whole_seconds = not stamp[1] % _SECOND
            self._began = time.monotonic()
            self._await((self._up, stamp[0], stamp[1]))
        else:
            said = (result.get("detail") or result.get("tail", "")).strip().rpartition(": ")[2]
            self._end(f"it cannot write in the working folder: {said}; check the mount, and the user's id there")

    def _await(self, file: WrittenFile) -> None:
        self.delay = time.monotonic() - self._began
        if is_visible(*file):
            with open(self._down, "w") as down:
                down.write("\n")
            self._run(2, "true", [], [(self._down, 1, os.stat(self._down).st_mtime_ns)])
        elif self.delay > self._patience:
            self._end(self._too_late("it", "on the master"))
        else:
            self._loop.call_later(0.02, lambda: self._await(file))

    def _too_late(self, writer: str, where: str) -> str:
        wait = show_duration(self._patience)
        return f"a file that {writer} wrote did not show {where} within {wait}; raise file_wait, or {_MOUNT_ADVICE}"

    def _end(self, problem: str | None) -> None:
        self.problem = problem
        self._on_end()

    def clean_up(self) -> None:
        for path in (self._up, self._down):
            with suppress(OSError):
                os.unlink(path)


def remarks(trials: dict[str, FolderTrial], own_file: str) -> Iterator[str]:
    """What the trials of these hosts and a file of the master's show of the folder, and what to change."""
    times = []
    for _ in range(_TOUCHES):
        time.sleep(0.001)
        os.utime(own_file)
        times.append(os.stat(own_file).st_mtime_ns)
    skew = times[-1] / _SECOND - time.time()
    is_coarse = not any(each % _SECOND for each in times) or any(trial.has_whole_seconds for trial in trials.values())
    step = min((later - earlier for earlier, later in pairwise(times) if later > earlier), default=_SECOND // 10)
    clock = "its clock counts whole seconds" if is_coarse else f"its clock tells {max(1, round(step / 1e6))} ms apart"
    slowest = max(trials, key=lambda name: trials[name].delay, default=None)
    if slowest is None:
        yield f"the working folder: {clock}"
    else:
        delay = trials[slowest].delay
        yield f"the shared folder: a new file shows within {max(delay, 0.1):.1f}s (slowest: {slowest}); {clock}"
        if delay > _SLOW:
            yield f"each step from one host to another may wait that long; {_MOUNT_ADVICE}"
    if is_coarse:
        yield "a Makefile may miss an edit made in the second of a build; use a finer file system, or a Workflowfile"
    if abs(skew) > _SKEW:
        side = "ahead of" if skew > 0 else "behind"
        yield f"the folder's clock is {show_duration(abs(skew))} {side} the master's; set both by NTP, for Makefiles"
