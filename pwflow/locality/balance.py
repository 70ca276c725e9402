"""Finishes a partition. METIS treats balance as a wish, and with several weights on a small graph it can be far off."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

SLACK = 1.1
"""A host may have this much of its share of a stage, or that share rounded up to whole tasks."""
_PASSES = 4


class Weight(NamedTuple):
    stage: int
    work: int


class Split:
    def __init__(
        self, neighbours: list[dict[int, int]], weights: list[Weight | None], cores: Sequence[int], parts: list[int]
    ) -> None:
        self._neighbours = neighbours
        self._weights = weights
        self.parts = parts
        self._members: dict[int, list[tuple[int, int]]] = {}
        for vertex, weight in enumerate(weights):
            if weight:
                self._members.setdefault(weight.stage, []).append((vertex, weight.work))
        self._room: dict[int, list[float]] = {}
        """For each stage and host, how much more work it may take."""
        for stage, members in self._members.items():
            total = sum(work for _, work in members)
            shares = [total * each / sum(cores) for each in cores]
            task = total / len(members)
            room = self._room[stage] = [
                max(share * SLACK, -(-share * 0.9999 // task) * task * 1.0001) for share in shares
            ]
            for vertex, work in members:
                room[parts[vertex]] -= work

    @property
    def cut(self) -> int:
        parts = self.parts
        ends = enumerate(self._neighbours)
        return (
            sum(size for vertex, edges in ends for other, size in edges.items() if parts[other] != parts[vertex]) // 2
        )

    def _pulls(self, vertex: int) -> Counter[int]:
        """The weight of its edges into each part."""
        pulls: Counter[int] = Counter()
        for other, size in self._neighbours[vertex].items():
            pulls[self.parts[other]] += size
        return pulls

    def _move(self, vertex: int, part: int) -> None:
        if weight := self._weights[vertex]:
            self._room[weight.stage][self.parts[vertex]] += weight.work
            self._room[weight.stage][part] -= weight.work
        self.parts[vertex] = part

    def balance(self) -> None:
        """Take tasks from hosts that have too many, first those whose leaving costs least."""
        for stage in sorted(self._members):
            room = self._room[stage]
            surplus = [(vertex, work) for vertex, work in self._members[stage] if room[self.parts[vertex]] < 0]
            for vertex, work in sorted(surplus, key=lambda member: self._way_out(member[0], member[1], room)[0]):
                if room[self.parts[vertex]] < 0:
                    self._move(vertex, self._way_out(vertex, work, room)[1])

    def _way_out(self, vertex: int, work: int, room: list[float]) -> tuple[float, int]:
        """What it costs to move it, and where to. It stays if any other host would be worse off than its own is."""
        pulls, own = self._pulls(vertex), self.parts[vertex]
        emptiest = max(range(len(room)), key=room.__getitem__)
        choices = [part for part in pulls if part != own and room[part] >= work]
        if room[emptiest] - work > room[own]:
            choices.append(emptiest)
        return min(((pulls[own] - pulls[part], part) for part in choices), default=(float("inf"), own))

    def refine(self) -> None:
        """Move tasks to where more of their bytes are, if there is room."""
        for _ in range(_PASSES):
            before = self.parts[:]
            for vertex, weight in enumerate(self._weights):
                pulls = self._pulls(vertex)
                for part, pull in pulls.most_common():
                    if pull > pulls[self.parts[vertex]] and (
                        not weight or self._room[weight.stage][part] >= weight.work
                    ):
                        self._move(vertex, part)
                        break
            if self.parts == before:
                return
