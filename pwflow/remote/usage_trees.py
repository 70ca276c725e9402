"""One look, through /proc, at what the process trees of a worker's attempts use."""

from __future__ import annotations

import os
from time import thread_time

from pwflow.remote.processes import read_proc

_PAGE = os.sysconf("SC_PAGE_SIZE")
_TICK = 1_000_000 // os.sysconf("SC_CLK_TCK")
# In /proc/PID/stat, counted from the field after the program's name.
_PARENT, _GROUP, _SESSION, _TIMES, _RSS = 1, 2, 3, slice(11, 15), 21


class Trees:
    def __init__(self) -> None:
        self._strangers: set[int] = set()
        """Processes that are no descendants of this one. A large host has thousands, and each is read only once."""
        self._roots: dict[int, int] = {}
        """Remembered, since a process whose parent has ended no longer shows where it came from."""

    def measure(self, peaks: dict[int, int]) -> tuple[dict[int, list[int]], float]:
        """`peaks` has each tree's first process with its peak so far. Returns the totals, and the seconds spent."""
        began = thread_time()
        pids = {int(name) for name in os.listdir("/proc") if name.isdigit()}
        self._strangers &= pids
        stats = {pid: read_proc(pid, "stat").rpartition(b")")[2].split() for pid in pids - self._strangers}
        stats = {pid: fields for pid, fields in stats.items() if len(fields) > _RSS}
        members: dict[int, list[int]] = {}
        roots = {pid: self._root_of(pid, stats) for pid in stats}
        for pid, root in roots.items():
            if root in peaks:
                members.setdefault(root, []).append(pid)
            elif not root and pid != os.getpid():
                self._strangers.add(pid)
        self._roots = roots
        totals = {root: _add_up({pid: stats[pid] for pid in tree}, peaks[root]) for root, tree in members.items()}
        return totals, thread_time() - began

    def _root_of(self, pid: int, stats: dict[int, list[bytes]]) -> int:
        """The child of this process that it descends from, or 0."""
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
        memory = max(*resident.values(), sum(_share(pid, size) for pid, size in resident.items()))
    traffic = [words for words in (read_proc(pid, "io").split() for pid in stats) if words]
    cpu = sum(int(ticks) for fields in stats.values() for ticks in fields[_TIMES]) * _TICK
    return [cpu, memory, sum(int(words[1]) for words in traffic), sum(int(words[3]) for words in traffic)]


def _share(pid: int, resident: int) -> int:
    words = read_proc(pid, "smaps_rollup").partition(b"\nPss:")[2].split(None, 1)
    return int(words[0]) * 1024 if words else resident
