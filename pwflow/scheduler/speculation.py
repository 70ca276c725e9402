"""Which running tasks get a copy, and where. A copy takes only cores that no ready task has a use for."""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict, deque
from heapq import heappop, heappush
from itertools import count
from math import inf, sqrt
from typing import NamedTuple, Protocol

from pwflow.model.resources import CORE, Request
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.placement import Placement
from pwflow.scheduler.state import Attempt, Host, Node

# Estimates how much sooner copies made their tasks end. Nobody sees a beaten attempt end, so peers have to tell.
#
# The yardstick is what tasks of the same family took on the same host with no copy. The winners' own times would not
# do:
# each is the least of several, and their spread may be in the nature of their tasks, which no copy can help.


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


# Policies that start copies of a task together with it. `demand` is its cores times its expected seconds.


MOST_COPIES = 3


class FromTheStart(Protocol):
    def copies(self, node: Node, demand: float, load: float) -> int:
        """Besides the first attempt. `load` is the share of the cores that are busy."""


class Small(NamedTuple):
    threshold: float

    def copies(self, node: Node, demand: float, load: float) -> int:
        return int(demand < self.threshold)


class Table(NamedTuple):
    """Each row holds from its load on, and each column from its demand on. Both start at 0."""

    loads: tuple[float, ...]
    demands: tuple[float, ...]
    rows: tuple[tuple[int, ...], ...]

    def cell(self, demand: float, load: float) -> tuple[int, int]:
        return bisect_right(self.loads, load) - 1, bisect_right(self.demands, demand) - 1

    def copies(self, node: Node, demand: float, load: float) -> int:
        row, column = self.cell(demand, load)
        return self.rows[row][column]


_LATE = 1.5
_LEAST_DELAY = 0.5
_PEERS = 15
_MOST_LATE_COPIES = 2


class _Family:
    def __init__(self) -> None:
        self.paces: deque[float] = deque(maxlen=_PEERS)
        """What its last few tasks took, each as a multiple of what was expected of it."""
        self.pace: float | None = None
        self.pace_when_timed = inf
        self.running: dict[Attempt, None] = {}
        self.size = 0


class Speculation:
    """With no `policy`, it copies what is late."""

    def __init__(self, pool: Pool, placement: Placement, policy: FromTheStart | None) -> None:
        self._pool = pool
        self._placement = placement
        self._accounting = placement.accounting
        self._policy = policy
        self.savings = Savings(from_the_start=policy is not None)
        self._families: dict[object, _Family] = {}
        self._due: list[tuple[float, int, Attempt]] = []
        self._order = count()
        self._late: dict[Attempt, None] = {}
        self._slow: set[Host] = set()
        """Hosts that were late for their last task. What starts there is late at once, and no copy goes there."""

    @property
    def earliest(self) -> float:
        return self._due[0][0] if self._due else inf

    def _family(self, node: Node) -> _Family:
        return self._families.get(node.family) or self._families.setdefault(node.family, _Family())

    def added(self, nodes: list[Node]) -> None:
        for node in nodes:
            if node.may_copy:
                self._family(node).size += 1

    def _expected(self, node: Node) -> float | None:
        pace = self._family(node).pace
        return node.seconds * pace if pace is not None else node.seconds if node.is_timed else None

    def succeeded(self, attempt: Attempt, seconds: float) -> None:
        node, family = attempt.node, self._family(attempt.node)
        self._forget(attempt)
        self.savings.succeeded(attempt, seconds)
        expected = self._expected(node)
        if expected is None or seconds <= _late_after(expected):
            self._slow.discard(attempt.host)
        family.paces.append(seconds / max(node.seconds, 1e-9))
        family.pace = sorted(family.paces)[(len(family.paces) - 1) // 2]
        if family.pace * _LATE < family.pace_when_timed:  # a time that has grown is noticed when the old one comes
            family.pace_when_timed = family.pace
            for other in list(family.running):
                self._time(other)

    def beaten(self, attempt: Attempt, winner: Attempt) -> None:
        if self._pool.now - attempt.began_at > _late_after(self._pool.now - winner.began_at):
            self._slow.add(attempt.host)
        self._slow.discard(winner.host)
        if not attempt.is_copy:
            self.savings.beaten(attempt, winner, self._pool.now)

    def _forget(self, attempt: Attempt) -> None:
        self._family(attempt.node).running.pop(attempt, None)

    def _due_at(self, attempt: Attempt) -> float:
        if attempt.host in self._slow:
            return attempt.began_at
        expected, family = self._expected(attempt.node), self._family(attempt.node)
        if expected is not None:
            return attempt.began_at + _late_after(expected)
        # A chain that starts on a slow host would stay there, with nothing to show it. So a copy serves as its peer.
        is_alone = family.size > 1 and not attempt.race and all(other.host is attempt.host for other in family.running)
        return attempt.began_at + _LEAST_DELAY if is_alone else inf

    def _time(self, attempt: Attempt) -> None:
        if not self._may_copy(attempt):
            self._forget(attempt)
        elif (due := self._due_at(attempt)) < inf:
            heappush(self._due, (due, next(self._order), attempt))

    def _may_copy(self, attempt: Attempt) -> bool:
        """Only the newest of a task's attempts is watched."""
        if attempt.id not in self._accounting.attempts or attempt.node.lost_input:
            return False
        race, most = attempt.race, MOST_COPIES if self._policy else _MOST_LATE_COPIES
        return race is None or (race.runners[-1] is attempt and not race.is_decided and len(race.hosts) <= most)

    def _watch(self, attempts: list[Attempt]) -> None:
        for attempt in attempts:
            self._family(attempt.node).running[attempt] = None
        for attempt in attempts:
            self._time(attempt)

    def act(self) -> None:
        """Call once the ready tasks have been given out."""
        begun, self._accounting.copyable = self._accounting.copyable, []
        if self._policy:
            for attempt in begun:
                self._copy_at_once(attempt, self._policy)
            return
        self._watch(begun)
        while self._due and (self._due[0][0] <= self._pool.now or not self._may_copy(self._due[0][2])):
            attempt = heappop(self._due)[2]
            if self._is_late(attempt):
                self._late[attempt] = None
            else:
                self._time(attempt)
        if self._late and any(self._placement.hosts_with_room()):
            self._copy_the_late()

    def _is_late(self, attempt: Attempt) -> bool:
        return self._may_copy(attempt) and self._due_at(attempt) <= self._pool.now

    def _copy_at_once(self, attempt: Attempt, policy: FromTheStart) -> None:
        node = attempt.node
        # A pace would hold the very delays that copies are to hide.
        expected = node.seconds if node.is_timed else self._expected(node)
        if expected is None or attempt.race or not self._may_copy(attempt):
            return
        load = self._accounting.busy_cores / (max(self._pool.cores, 1) * CORE)
        for _ in range(min(MOST_COPIES, policy.copies(node, attempt.cores / CORE * expected, load))):
            if not self._copy(attempt):
                return

    def _copy_the_late(self) -> None:
        unplaced: set[tuple[Request, float, Host]] = set()
        for attempt in sorted(self._late, key=lambda attempt: (-attempt.node.priority, -attempt.node.rank)):
            if self._is_late(attempt):
                wish = attempt.request, attempt.node.time if self._pool.is_timed else 0, attempt.host
                if wish in unplaced or not (copy := self._copy(attempt)):
                    unplaced.add(wish)
                    continue
                self._watch([copy])
            del self._late[attempt]
            self._time(attempt)

    def _copy(self, attempt: Attempt) -> Attempt | None:
        request, chooser = attempt.request, self._placement.chooser
        if request.uses and (chooser.reserving_limits or chooser.short_of(request)):
            return None
        taken = attempt.race.hosts if attempt.race else [attempt.host]
        for host in self._placement.hosts_with_room():
            if host in taken or host in self._slow or host in chooser.reserved or not host.has_room(request):
                continue
            if attempt.node.time > host.ends_at - self._pool.now:  # its request may be from before any host had an end
                continue
            slot_group = host.slot_groups.get(request)
            if not (slot_group and (slot_group.backlog or slot_group.followers)) and self._pool.admits(
                host, request, attempt.node.avoid
            ):
                copy = self._accounting.send_copy(attempt, host)
                self._placement.wake(host)
                return copy
        return None


def _late_after(expected: float) -> float:
    return max(_LATE * expected, expected + _LEAST_DELAY)
