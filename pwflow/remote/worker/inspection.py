"""Looks through /proc at attempts' processes: what they use, which signals they catch, and whether they still work.

A worker imports this module only in a batch job, or once an attempt has lasted a while.
"""

from __future__ import annotations

import os
import re
import signal
from time import monotonic, thread_time

from pwflow.remote.processes import read_proc, stat_fields
from pwflow.remote.worker.watchdog import JOB_NOTICES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from pwflow.remote.wire.loop import Stepper

# Positions in `stat_fields`.
_PARENT, _GROUP, _SESSION, _TIMES, _RSS, _CAUGHT = 1, 2, 3, slice(11, 15), 21, 31
_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class TreeSampler:
    """Measures the process tree of each attempt."""

    def __init__(self) -> None:
        self._unrelated: set[int] = set()
        """Processes that are no descendants of this one. A large host has thousands, and each is read only once."""
        self._roots: dict[int, int] = {}
        """Remembered, since a process whose parent has ended no longer shows where it came from."""

    def measure(self, peaks: dict[int, int]) -> tuple[dict[int, list[int]], float]:
        """`peaks` has each tree's first process with its peak so far. Returns the totals, and the seconds spent."""
        began = thread_time()
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._unrelated &= pids
        stats = {pid: stat_fields(pid) for pid in pids - self._unrelated}
        stats = {pid: fields for pid, fields in stats.items() if len(fields) > _RSS}
        members: dict[int, list[int]] = {}
        roots = {pid: self._root_of(pid, stats) for pid in stats}
        for pid, root in roots.items():
            if root in peaks:
                members.setdefault(root, []).append(pid)
            elif not root and pid != os.getpid():
                self._unrelated.add(pid)
        self._roots = roots
        totals = {root: _add_up({pid: stats[pid] for pid in tree}, peaks[root]) for root, tree in members.items()}
        return totals, thread_time() - began

    def _root_of(self, pid: int, stats: dict[int, list[bytes]]) -> int:
        """The child of this process that `pid` descends from, or 0."""
        me, group = os.getpid(), 0
        for _ in stats:  # a bound, since ids that were used again can make a circle
            if pid not in stats or pid == me:
                break
            if self._roots.get(pid):
                return self._roots[pid]
            if int(stats[pid][_PARENT]) == me:
                return pid
            if int(stats[pid][_SESSION]) == os.getsid(0):
                group = int(stats[pid][_GROUP])
            pid = int(stats[pid][_PARENT])
        return group


def _add_up(stats: dict[int, list[bytes]], peak: int) -> list[int]:
    resident = {pid: int(fields[_RSS]) * _PAGE for pid, fields in stats.items()}
    memory = sum(resident.values())
    if len(stats) > 1 and memory > peak:  # pages that forked processes share must count once
        memory = max(*resident.values(), sum(_proportional_size(pid, size) for pid, size in resident.items()))
    io = [words for words in (read_proc(pid, "io").split() for pid in stats) if words]
    cpu = sum(int(ticks) for fields in stats.values() for ticks in fields[_TIMES]) * 1_000_000 // _TICKS_A_SECOND
    return [cpu, memory, sum(int(words[1]) for words in io), sum(int(words[3]) for words in io)]


def _proportional_size(pid: int, resident: int) -> int:
    words = read_proc(pid, "smaps_rollup").partition(b"\nPss:")[2].split(None, 1)
    return int(words[0]) * 1024 if words else resident


_FIRST_LOOK = 0.02
_MOST_PROCESSES = 64
_NOTICE_BITS = sum(1 << (number - 1) for number in JOB_NOTICES)
_CRASH_BIT = 1 << (signal.SIGSEGV - 1)
# The wait as a share of the task's time, by the handlers that its processes have.
_NO_HANDLER, _HANDLES_ALL, _HANDLES_NOTICE = 0.05, 0.5, 4.0


class SignalHandlers:
    """Looks, less and less often, at whether an attempt could exit with 0 on a batch system's notice."""

    def __init__(self, stepper: Stepper, first_process: Callable[[], int | None], longest_wait: float) -> None:
        self._stepper = stepper
        self._first_process = first_process
        self._longest_wait = longest_wait
        self._share = 0.0
        stepper.after(_FIRST_LOOK, lambda: self._look(_FIRST_LOOK))

    def wait_after(self, seconds: float) -> float:
        """How long to wait for a notice after a success that took this long."""
        return min(self._longest_wait, seconds * self._share)

    def _look(self, age: float) -> None:
        pids = [first] if (first := self._first_process()) else []
        for pid in pids:
            self._share = max(self._share, _share_for(pid))
            if len(pids) < _MOST_PROCESSES:
                pids += map(int, read_proc(pid, f"task/{pid}/children").split())
        if not pids or self.wait_after(age) < self._longest_wait:
            self._stepper.after(age / 2, lambda: self._look(age * 1.5))


def _share_for(pid: int) -> float:
    caught = int(fields[_CAUGHT]) if (fields := stat_fields(pid)) else 0
    if not caught & _NOTICE_BITS:
        return _NO_HANDLER
    # Go, Java and a shell with a trap for EXIT catch even a crash, and most often only to tidy up before they die.
    return _HANDLES_ALL if caught & _CRASH_BIT else _HANDLES_NOTICE


_BUSY = 0.1 * _TICKS_A_SECOND
_MEASURED_OVER = 0.5
_BACKGROUND = re.compile(r"(?<![&|<>])&(?![&>])")
_ENDLESS = re.compile(r"\b(while|until|watch|infinity)\b|\btail\b[^;|&]* -[fF]")


class LateWriters:
    """Tells background processes that have yet to write an output from those that would never end by themselves.

    A command may end without a `wait`. Killing its writers would pass off part of an output as the whole.
    """

    def __init__(self, outputs: Sequence[str]) -> None:
        names = "(" + "|".join(map(re.escape, outputs)) + r")(?![\w.-])" if outputs else "(?!)"
        self._names_output = re.compile(r"(?<![\w.-])" + names).search
        self._writes_output = re.compile(r"(>\s*|\b(tee|mv|cp|touch)\s([^;&|\n]*\s)?)['\"]?(\./)?" + names).search
        self._ticks: dict[int, int] = {}
        self._measured_at = monotonic()
        self._is_busy = False

    def are_among(self, pids: list[int]) -> bool:
        commands = [os.fsdecode(read_proc(pid, "cmdline")).split("\0") for pid in pids]
        if not any(self._names_output(word) for words in commands for word in words[1:]):
            return False
        scripts = {word for words in commands if "-c" in words for word in words[words.index("-c") + 1 :]}
        return self._are_busy(pids) or any(map(self._writes_in_background, scripts))

    def _are_busy(self, pids: list[int]) -> bool:
        if (seconds := monotonic() - self._measured_at) > _MEASURED_OVER:
            ticks = {pid: sum(map(int, stat_fields(pid)[_TIMES])) for pid in pids}
            used = sum(max(0, now - self._ticks.get(pid, 0)) for pid, now in ticks.items())
            self._ticks, self._measured_at, self._is_busy = ticks, monotonic(), used > _BUSY * seconds
        return self._is_busy

    def _writes_in_background(self, script: str) -> bool:
        """A subshell shows the whole script of its parent, so it may be running any of the background parts."""
        parts = [_command_before(script, found.start()) for found in _BACKGROUND.finditer(script)]
        return any(map(self._writes_output, parts)) and not any(map(_ENDLESS.search, parts))


def _command_before(script: str, end: int) -> str:
    """The command, group or loop that ends at this position in the script."""
    depth = 0
    for token in reversed(list(re.finditer(r"[(){};\n]|\b(?:for|while|until|done)\b", script[:end]))):
        if token[0] in (")", "}", "done"):
            depth += 1
        elif not depth:
            return script[token.end() : end]
        elif token[0] not in (";", "\n"):
            depth -= 1
    return script[:end]
