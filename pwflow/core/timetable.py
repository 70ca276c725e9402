"""Things that each wait for a time to come."""

from __future__ import annotations

from math import inf
from typing import Generic, TypeVar

T = TypeVar("T")


class Timetable(Generic[T]):
    def __init__(self) -> None:
        self.times: dict[T, float] = {}
        self.earliest = inf

    def add(self, item: T, when: float) -> None:
        self.discard(item)
        self.times[item] = when
        self.earliest = min(self.earliest, when)

    def discard(self, item: T) -> None:
        if item in self.times:
            self.take([item])

    def take(self, items: list[T]) -> list[T]:
        if items:
            for item in items:
                del self.times[item]
            self.earliest = min(self.times.values(), default=inf)
        return items

    def take_due(self, now: float) -> list[T]:
        return self.take([item for item, when in self.times.items() if when <= now])
