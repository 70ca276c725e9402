"""Estimates how much sooner copies made their tasks end. Nobody sees a beaten attempt end, so peers have to tell.

The yardstick is what tasks of the same family took on the same host with no copy. The winners' own times would not do:
each is the least of several, and their spread may be in the nature of their tasks, which no copy can help.
"""

from __future__ import annotations

from collections import defaultdict
from math import sqrt
from typing import NamedTuple

from pwflow.core.host import Host
from pwflow.core.state import Attempt, Node

_LEAST_MARGIN = 0.001
_NO_MERE_LUCK = 2


class Saving(NamedTuple):
    seconds: float
    """Summed over tasks. It is 0 unless it exceeds the margin."""
    margin: float | None
    """What chance could make of nothing, in about one run of 40. None for copies of late tasks."""
    unjudged: int
    """Wins that nothing could be compared with."""


class _Sums:
    def __init__(self) -> None:
        self.count = 0
        self.total = self.squares = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value
        self.squares += value * value

    @property
    def mean(self) -> float:
        return self.total / self.count if self.count else 0.0

    @property
    def scatter(self) -> float:
        """The sum of the squared deviations, as shares of the mean."""
        return max(0.0, self.squares / self.mean**2 - self.count) if self.total else 0.0


class _Peers:
    """The tasks of one family that began on one host."""

    def __init__(self) -> None:
        self.paces = _Sums()
        """Of those with no copy: their time as a multiple of the expected."""
        self.expected = _Sums()
        """This and the rest are of those that began together with copies."""
        self.took = 0.0
        self.wins = 0


class Savings:
    def __init__(self, from_the_start: bool) -> None:
        self._from_the_start = from_the_start
        self._peers: defaultdict[object, defaultdict[Host, _Peers]] = defaultdict(lambda: defaultdict(_Peers))
        self._losing: dict[Host, tuple[int, float]] = {}
        """How often a host has lost since its last success, and its last head start as a multiple of the expected."""
        self._of_the_late = 0.0
        self._unjudged = 0

    def beaten(self, first: Attempt, winner: Attempt, now: float) -> None:
        """A late attempt needed as long as is usual on its host or, once past that, its head start over again."""
        if not winner.race or self._from_the_start:
            return
        expected, head_start = _expected(winner.node), winner.began_at - first.began_at
        losses, lag = self._losing.get(first.host, (0, 0.0))
        if not head_start and losses >= _NO_MERE_LUCK:  # it was copied at once, since its host is known to be slow
            head_start = lag * expected
        self._losing[first.host] = losses + 1, head_start / expected or lag
        left = self._peers[winner.node.family][first.host].paces.mean * expected - (now - first.began_at)
        winner.race.saved = left if left > 0 else head_start

    def succeeded(self, attempt: Attempt, seconds: float) -> None:
        node, race = attempt.node, attempt.race
        self._losing.pop(attempt.host, None)
        peers = self._peers[node.family][race.hosts[0] if race else attempt.host]
        if race is None or len(race.hosts) == 1:
            peers.paces.add(seconds / _expected(node))
        elif self._from_the_start:
            # Races that the first attempt won count too. Without them, the sample would be chosen by its outcome.
            peers.expected.add(_expected(node))
            peers.took += seconds
            peers.wins += attempt.is_copy
        else:
            self._of_the_late += race.saved
            self._unjudged += attempt.is_copy and not race.saved

    def estimate(self) -> Saving:
        if not self._from_the_start:
            return Saving(self._of_the_late, None, self._unjudged)
        seconds = squared_margin = 0.0
        unjudged = 0
        for by_host in self._peers.values():
            measured = [peers for peers in by_host.values() if peers.paces.count]
            freedom = sum(peers.paces.count - 1 for peers in measured)
            unjudged += sum(peers.wins for peers in by_host.values() if not (freedom and peers.paces.count))
            if freedom and any(peers.wins for peers in measured):
                seconds += sum(peers.paces.mean * peers.expected.total - peers.took for peers in measured)
                squared_margin += _margin(measured, freedom) ** 2
        margin = max(sqrt(squared_margin), _LEAST_MARGIN)
        return Saving(seconds if seconds > margin else 0.0, margin, unjudged)


def _expected(node: Node) -> float:
    return max(node.seconds, 1e-9)


def _margin(measured: list[_Peers], freedom: int) -> float:
    """If copies were of no use, the copied tasks would scatter as the others do. Each host's mean is uncertain too."""
    scatter = sum(peers.paces.scatter for peers in measured) / freedom
    weight = sum(p.paces.mean**2 * (p.expected.squares + p.expected.total**2 / p.paces.count) for p in measured)
    return (2 + 10 / freedom**2) * sqrt(scatter * weight)  # the factor is within 7% of Student's t for 97.5%
