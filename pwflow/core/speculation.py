"""Which running tasks get a copy, and where. A copy takes only cores that no ready task has a use for."""

from __future__ import annotations

from collections import deque
from heapq import heappop, heappush
from itertools import count
from math import inf

from pwflow.core.copying import MOST_COPIES, FromTheStart
from pwflow.core.host import Host
from pwflow.core.placement import Placement
from pwflow.core.pool import Pool
from pwflow.core.savings import Savings
from pwflow.core.state import Attempt, Node
from pwflow.graph.resources import CORE, Request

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
        self._books = placement.books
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
        if attempt.id not in self._books.attempts or attempt.node.lost_input:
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
        begun, self._books.copyable = self._books.copyable, []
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
        load = self._books.busy_cores / (max(self._pool.cores, 1) * CORE)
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
            lane = host.lanes.get(request)
            if not (lane and (lane.backlog or lane.followers)) and self._pool.admits(host, request, attempt.node.avoid):
                copy = self._books.send_copy(attempt, host)
                self._placement.wake(host)
                return copy
        return None


def _late_after(expected: float) -> float:
    return max(_LATE * expected, expected + _LEAST_DELAY)
