"""What each attempt uses: CPU time, peak memory, and bytes read and written, over its whole process tree.

The kernel's own sums cost a short task three system calls. They miss processes that nobody waited for, and know the
peak of only the largest process, so an attempt that lasts is also sampled from /proc.
"""

from __future__ import annotations

import os
import resource
import sys
from time import monotonic

from pwflow.remote.processes import read_proc

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.processes import Reaped
    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.worker.inspection import TreeSampler

    Totals = list[int]  # CPU microseconds, peak bytes, bytes read, bytes written


RSS_UNIT = 1 if sys.platform == "darwin" else 1024
_NOTHING = [0, 0, 0, 0]
_UNKNOWN = -1
_RSS_DRIFT = 1.1  # the kernel's count of a process's pages is not exact
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 1.0
_PAUSE_PER_COST = 50  # sampling takes at most one part in this many of a core


class _IOCounter:
    """This process's bytes read and written. Those of a child are added when it is waited for."""

    def __init__(self) -> None:
        self._own_reads = 0  # the bytes that reading the counter has added to it
        try:
            self._fd = os.open("/proc/self/io", os.O_RDONLY)
        except OSError:
            self._fd = -1
        self.is_known = self._fd >= 0

    def so_far(self) -> tuple[int, int]:
        try:
            text = os.pread(self._fd, 512, 0)
            words = text.split(None, 4)
            counts = int(words[1]) - self._own_reads, int(words[3])
        except (OSError, ValueError, IndexError):
            self.is_known = False
            return 0, 0
        self._own_reads += len(text)
        return counts


class OwnUsage:
    """The usage of a runner, which forks a child for one attempt after another."""

    def __init__(self) -> None:
        self._io = _IOCounter()

    def totals(self, largest: int) -> Totals:
        """The sums are since the process began. `largest` is the `ru_maxrss` of the last child."""
        own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        return [int(cpu * 1e6), largest * RSS_UNIT, *self._io.so_far()]


class Meter:
    """The usage of one attempt, whose first process is a command or a runner."""

    sampled_peak = 0
    sampled = _NOTHING  # the most that any sample of the process tree has shown
    reaped = _NOTHING  # the kernel's sums for the first process, once that has been waited for
    pid = 0
    before = _NOTHING  # what a runner had used for earlier attempts

    def __init__(self) -> None:
        self.began = monotonic()


class Meters:
    """Feeds the meters of a worker's attempts, from the children that it reaps and from samples."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._io = _IOCounter()
        self._followed: dict[int, Meter] = {}
        self._runners: dict[int, Totals] = {}  # what each runner had used when its last attempt ended
        self._sampler: TreeSampler | None = None
        self._is_sampling = False
        self._sampled_at = self._rest_until = self._inherited = 0.0

    def _may_be_inherited(self, peak: int) -> bool:
        """A new process starts with its parent's peak, so a figure that is no higher says nothing about the task."""
        if peak > self._inherited:
            # The figure of getrusage would hold what this process has inherited in turn, perhaps from a large master.
            words = read_proc(os.getpid(), "status").partition(b"\nVmHWM:")[2].split(None, 1)
            own = int(words[0]) * 1024 if words else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RSS_UNIT
            self._inherited = own * _RSS_DRIFT
        return peak <= self._inherited

    def follow(self, pid: int, meter: Meter) -> None:
        self._followed[pid] = meter
        meter.pid, meter.before = pid, self._runners.get(pid, _NOTHING)
        if not self._is_sampling:
            self._is_sampling = True
            self._loop.call_later(_SHORTEST_PAUSE, self._sample)

    def end(self, meter: Meter, reported: Totals | None) -> tuple[int, int, int, int, int]:
        """The `usage` of an AttemptResult, with a peak of 0 if that is not known. `reported` is from a runner."""
        totals = meter.reaped
        if self._followed.get(meter.pid) is meter:
            del self._followed[meter.pid]
            if reported:
                totals = self._runners[meter.pid] = reported
        if meter.sampled is not _NOTHING:
            totals = list(map(max, totals, meter.sampled))
        cpu, peak, read, written = totals
        if meter.before is not _NOTHING:
            cpu, _, read, written = (max(0, now - before) for now, before in zip(totals, meter.before))
        if self._may_be_inherited(peak):
            peak = 0
        if not self._io.is_known:
            read = written = _UNKNOWN
        return int(meter.began * 1e6), cpu, max(peak, meter.sampled_peak), read, written

    def account(self, reaped: Reaped) -> None:
        """Add what each child used to its meter. The kernel adds a child's I/O to ours at the moment it is reaped."""
        read, written = self._io.so_far()
        for pid, used in reaped:
            self._runners.pop(pid, None)
            read_before, written_before = read, written
            read, written = self._io.so_far()
            if meter := self._followed.pop(pid, None):
                cpu = int((used.ru_utime + used.ru_stime) * 1e6)
                meter.reaped = [cpu, used.ru_maxrss * RSS_UNIT, read - read_before, written - written_before]

    def _sample(self) -> None:
        now = monotonic()
        ages = {pid: now - meter.began for pid, meter in self._followed.items() if now - meter.began > _SHORTEST_PAUSE}
        pause = min(_LONGEST_PAUSE, min(ages.values(), default=0) / 10)
        if not self._followed:
            self._is_sampling = False
        elif not ages or now < max(self._sampled_at + pause, self._rest_until):
            self._loop.call_later(_SHORTEST_PAUSE, self._sample)
        else:
            from pwflow.remote.worker.inspection import TreeSampler

            sampler = self._sampler = self._sampler or TreeSampler()
            meters = {pid: self._followed[pid] for pid in ages}
            peaks = {pid: meter.sampled_peak for pid, meter in meters.items()}
            # On a thread, since the kernel takes long to add up a large process's pages.
            self._loop.in_thread(lambda: sampler.measure(peaks), lambda found, _: self._on_samples(meters, found))

    def _on_samples(self, meters: dict[int, Meter], found: tuple[dict[int, Totals], float] | None) -> None:
        samples, cost = found or ({}, _LONGEST_PAUSE)
        for pid, (cpu, memory, read, written) in samples.items():
            meter = meters[pid]
            if self._followed.get(pid) is meter:
                meter.sampled_peak = max(meter.sampled_peak, memory)
                meter.sampled = list(map(max, meter.sampled, (cpu, 0, read, written)))
        self._sampled_at = monotonic()
        self._rest_until = self._sampled_at + _PAUSE_PER_COST * cost
        self._loop.call_later(_SHORTEST_PAUSE, self._sample)
