"""When a run waited for something other than its tasks: a batch queue, or the copying of files."""

from __future__ import annotations

from collections.abc import Iterable

from pwflow.views.history import Span


def merged(spans: Iterable[Span], gap: float = 0.0) -> list[Span]:
    """In order. Those that overlap, or are at most `gap` apart, become one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def seconds_stalled(waits: list[Span], work: list[Span]) -> float:
    """The time within `waits` that lies outside `work`."""
    return _length(waits + work) - _length(work) if waits else 0.0


def _length(spans: list[Span]) -> float:
    return sum(end - start for start, end in merged(spans))
