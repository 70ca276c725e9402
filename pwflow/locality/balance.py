"""Finishes a partition. METIS treats balance as a wish, and with several weights on a small graph it can be far off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pwflow.locality.stages import Stage

_PASSES = 4


class Split:
    def __init__(self, neighbours: list[dict[int, int]], stages: Sequence[Stage], parts: list[int]) -> None:
        self._neighbours = neighbours
        self._stages = stages
        self.parts = parts
        self._work = [0.0] * len(parts)
        self._room: list[list[float] | None] = [None] * len(parts)
        """For each task, how much more of its stage each host may take. A stage's tasks share the list."""
        for stage in stages:
            room = list(stage.limits)
            for vertex, work in zip(stage.members, stage.work, strict=True):
                self._work[vertex], self._room[vertex] = work, room
                room[parts[vertex]] -= work

    @property
    def cut(self) -> int:
        parts = self.parts
        ends = enumerate(self._neighbours)
        return sum(size for one, edges in ends for other, size in edges.items() if parts[other] != parts[one]) // 2

    def _pulls(self, vertex: int) -> Counter[int]:
        """The weight of its edges into each part."""
        pulls: Counter[int] = Counter()
        for other, size in self._neighbours[vertex].items():
            pulls[self.parts[other]] += size
        return pulls

    def _move(self, vertex: int, part: int) -> None:
        if room := self._room[vertex]:
            room[self.parts[vertex]] += self._work[vertex]
            room[part] -= self._work[vertex]
        self.parts[vertex] = part

    def _is_surplus(self, vertex: int) -> bool:
        room = self._room[vertex]
        return room is not None and room[self.parts[vertex]] < 0

    def balance(self) -> None:
        """Take tasks from hosts that have too many, first those whose leaving costs least."""
        for stage in self._stages:
            for vertex in sorted(filter(self._is_surplus, stage.members), key=self._way_out):
                if self._is_surplus(vertex):
                    self._move(vertex, self._way_out(vertex)[1])

    def _way_out(self, vertex: int) -> tuple[float, int]:
        """What it costs to move it, and where to. It stays if any other host would be worse off than its own is."""
        pulls, own, work, room = self._pulls(vertex), self.parts[vertex], self._work[vertex], self._room[vertex]
        assert room
        emptiest = max(range(len(room)), key=room.__getitem__)
        choices = [part for part in pulls if part != own and room[part] >= work]
        if room[emptiest] - work > room[own]:
            choices.append(emptiest)
        return min(((pulls[own] - pulls[part], part) for part in choices), default=(float("inf"), own))

    def refine(self) -> None:
        """Move tasks to where more of their bytes are, if there is room, or to make room for such moves."""
        for _ in range(_PASSES):
            before = self.parts[:]
            for vertex, room in enumerate(self._room):
                pulls, own, work = self._pulls(vertex), self.parts[vertex], self._work[vertex]
                for part, pull in pulls.most_common():
                    if part != own and (room is None or room[part] >= work):
                        if pull > pulls[own] or (pull == pulls[own] and room and room[part] - work > room[own]):
                            self._move(vertex, part)
                        break
            if self.parts == before:
                return
