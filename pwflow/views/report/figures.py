"""The sums that a report shows, for the run as a whole, each rule and each host."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from statistics import median
from typing import TypeVar

from pwflow.views.history import Attempt, History
from pwflow.views.status import Status

K = TypeVar("K", bound=Hashable)


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _total(figures: Iterable[int | None]) -> int | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


class Sums:
    """Over some attempts. What none of them has a figure for is None."""

    def __init__(self, attempts: list[Attempt]) -> None:
        self.attempts = attempts
        self.done = [attempt for attempt in attempts if attempt.cause == "ok"]
        self.failed = sum(attempt.has_failed for attempt in attempts)
        self.retried = [attempt for attempt in attempts if attempt.again and attempt.has_failed]
        self.seconds = sum(attempt.seconds for attempt in attempts)
        self.core_seconds = sum(attempt.seconds * attempt.all_cores for attempt in attempts)
        self.median = median(attempt.seconds for attempt in self.done) if self.done else None
        self.slowest = max(attempts, key=lambda attempt: attempt.seconds, default=None)
        self.cores = _ratio(self.core_seconds, self.seconds)
        # Of a task on several hosts, only the first host's processes are seen.
        measured = [attempt for attempt in attempts if attempt.cpu is not None and len(attempt.hosts) == 1]
        cpu = sum(attempt.cpu or 0 for attempt in measured)
        self.cores_used = _ratio(cpu, sum(attempt.seconds for attempt in measured))
        self.efficiency = _ratio(cpu, sum(attempt.seconds * attempt.cores for attempt in measured))
        self.mem = max((attempt.mem for attempt in attempts if attempt.mem), default=None)
        self.peak_mem = max((attempt.peak_mem for attempt in attempts if attempt.peak_mem), default=None)
        self.read = _total(attempt.read for attempt in attempts)
        self.written = _total(attempt.written for attempt in attempts)
        self.input_bytes = _total(attempt.input_bytes for attempt in attempts) or 0
        self.local = _ratio(_total(attempt.local_bytes for attempt in attempts) or 0, self.input_bytes)


def sums_by(attempts: Iterable[Attempt], keys: Callable[[Attempt], Iterable[K]]) -> dict[K, Sums]:
    """The one that took most first."""
    members: dict[K, list[Attempt]] = {}
    for attempt in attempts:
        for key in keys(attempt):
            members.setdefault(key, []).append(attempt)
    sums = {key: Sums(some) for key, some in members.items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1].core_seconds))


class Figures:
    def __init__(self, history: History, status: Status) -> None:
        self.history = history
        self.status = status
        self.all = Sums(list(history.attempts.values()))
        # A beaten attempt held its host's cores, but says nothing of what its rule's tasks take.
        self.rules = sums_by(self.all.attempts, lambda attempt: [] if attempt.is_dismissed else [attempt.rule])
        self.hosts = sums_by(self.all.attempts, lambda attempt: attempt.hosts)
        self.path = history.critical_path()
        self.path_seconds = sum(attempt.seconds for attempt in self.path)
        self.busy = _ratio(self.all.core_seconds, history.core_seconds())
        """The share of the hosts' cores that tasks held."""
        self.most_cores = max((cores for _, cores in history.capacity), default=0)
