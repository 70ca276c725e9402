"""What each attempt uses: CPU time, peak memory, and bytes read and written, over its whole process tree.

The kernel's own sums cost a short task three system calls. They miss processes that nobody waited for, and know the
peak of only the largest process, so an attempt that lasts is also sampled from /proc.
"""

from __future__ import annotations

import os
import resource
import sys
from time import monotonic, thread_time

from pwflow.remote.processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pwflow.remote.processes import Reaped
    from pwflow.remote.wire.loop import Loop

    Totals = list[int]
    """CPU microseconds, peak bytes, bytes read, bytes written."""


_RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_NOTHING = [0, 0, 0, 0]
_UNKNOWN = -1
_RSS_DRIFT = 1.1
"""The kernel's count of a process's pages is not exact."""
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 1.0
_REST = 50
"""Sampling takes at most one part in this many of a core."""


class _Traffic:
    """This process's bytes read and written. Those of a child are added when it is waited for."""

    def __init__(self) -> None:
        self._looked_at = 0
        try:
            self._fd = os.open("/proc/self/io", os.O_RDONLY)
        except OSError:
            self._fd = -1
        self.is_known = self._fd >= 0

    def so_far(self) -> tuple[int, int]:
        try:
            text = os.pread(self._fd, 512, 0)
            words = text.split(None, 4)
            counts = int(words[1]) - self._looked_at, int(words[3])
        except (OSError, ValueError, IndexError):
            self.is_known = False
            return 0, 0
        self._looked_at += len(text)
        return counts


class OwnUsage:
    """For a process that forks a child for one attempt after another."""

    def __init__(self) -> None:
        self._traffic = _Traffic()

    def totals(self, largest: int) -> Totals:
        """The sums are since the process began. `largest` is the `ru_maxrss` of the last child."""
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        return [int(cpu * 1e6), largest * _RSS_UNIT, *self._traffic.so_far()]


class Meter:
    """One attempt. It may follow several processes, one after another."""

    sampled_peak = 0
    sampled = _NOTHING
    """The most that a sample of the present process's tree has shown."""
    _before = _sum = _NOTHING
    _pid = 0

    def __init__(self, meters: Meters) -> None:
        self._meters = meters
        self.began = monotonic()

    def follow(self, pid: int) -> None:
        self._pid = pid
        self._before = self._meters.watch(pid, self)

    def add(self, totals: Totals) -> None:
        """The last word on the process that it follows."""
        self._meters.followed.pop(self._pid, None)
        self._pid = 0
        if self.sampled is not _NOTHING:
            totals = [max(pair) for pair in zip(totals, self.sampled)]
            self.sampled = _NOTHING
        if self._before is not _NOTHING or self._sum is not _NOTHING:
            peak = max(totals[1], self._sum[1])
            totals = [had + max(0, now - before) for had, now, before in zip(self._sum, totals, self._before)]
            totals[1] = peak
        self._sum = totals

    def end(self, reported: Totals | None = None) -> list[int]:
        """Its start in microseconds of this host's clock, then its totals, with a peak of 0 if that is not known.

        `reported` is from a lasting process.
        """
        meters = self._meters
        if self._pid:
            if reported:
                meters.lasting[self._pid] = reported
            self.add(reported or _NOTHING)
        cpu, peak, read, written = self._sum
        if meters.may_be_inherited(peak):
            peak = 0
        if not meters.traffic.is_known:
            read = written = _UNKNOWN
        return [int(self.began * 1e6), cpu, max(peak, self.sampled_peak), read, written]


class Meters:
    """A worker's."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self.traffic = _Traffic()
        self.followed: dict[int, Meter] = {}
        self.lasting: dict[int, Totals] = {}
        """What each lasting process had used when its last attempt ended."""
        self._trees: Any = None
        self._is_sampling = False
        self._sampled_at = self._rest_until = self._inherited = 0.0

    def begin(self) -> Meter:
        return Meter(self)

    def may_be_inherited(self, peak: int) -> bool:
        """A new process starts with its parent's peak, so a figure that is no higher says nothing about the task."""
        if peak > self._inherited:
            # The figure of getrusage would hold what this process has inherited in turn, perhaps from a large master.
            words = read_proc(os.getpid(), "status").partition(b"\nVmHWM:")[2].split(None, 1)
            own = int(words[0]) * 1024 if words else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT
            self._inherited = own * _RSS_DRIFT
        return peak <= self._inherited

    def watch(self, pid: int, meter: Meter) -> Totals:
        self.followed[pid] = meter
        if not self._is_sampling:
            self._is_sampling = True
            self._loop.call_later(_SHORTEST_PAUSE, self._sample)
        return self.lasting.get(pid, _NOTHING)

    def account(self, reaped: Reaped) -> None:
        """Add what each child used to its meter. The kernel adds a child's I/O to ours at the moment it is reaped."""
        read, written = self.traffic.so_far()
        for pid, used in reaped:
            self.lasting.pop(pid, None)
            read_before, written_before = read, written
            read, written = self.traffic.so_far()
            if pid in self.followed:
                cpu = int((used.ru_utime + used.ru_stime) * 1e6)
                self.followed[pid].add([cpu, used.ru_maxrss * _RSS_UNIT, read - read_before, written - written_before])

    def _sample(self) -> None:
        now = monotonic()
        ages = {pid: now - meter.began for pid, meter in self.followed.items() if now - meter.began > _SHORTEST_PAUSE}
        pause = min(_LONGEST_PAUSE, min(ages.values(), default=0) / 10)
        if not self.followed:
            self._is_sampling = False
        elif not ages or now < max(self._sampled_at + pause, self._rest_until):
            self._loop.call_later(_SHORTEST_PAUSE, self._sample)
        else:
            if self._trees is None:
                self._trees = Trees()
            meters = {pid: self.followed[pid] for pid in ages}
            peaks = {pid: meter.sampled_peak for pid, meter in meters.items()}
            # On a thread, since the kernel takes long to add up a large process's pages.
            self._loop.in_thread(lambda: self._trees.measure(peaks), lambda found, _: self._note(meters, found))

    def _note(self, meters: dict[int, Meter], found: tuple[dict[int, Totals], float] | None) -> None:
        samples, cost = found or ({}, _LONGEST_PAUSE)
        for pid, (cpu, memory, read, written) in samples.items():
            meter = meters[pid]
            if self.followed.get(pid) is meter:
                meter.sampled_peak = max(meter.sampled_peak, memory)
                meter.sampled = [max(pair) for pair in zip(meter.sampled, (cpu, 0, read, written))]
        self._sampled_at = monotonic()
        self._rest_until = self._sampled_at + _REST * cost
        self._loop.call_later(_SHORTEST_PAUSE, self._sample)


# One look, through /proc, at what the process trees of a worker's attempts use.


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
