"""Speculation: which running tasks get a copy, which of a task's attempts may publish, and how much time that saved.

A copy takes only cores that no ready task has a use for. Each attempt writes in private, and asks before it touches the
outputs' paths. The first to succeed may publish, and the last one left may fail. Every other attempt is eliminated. It
can then no longer publish, so the loss of its host needs no fence.
"""

from __future__ import annotations

from collections import defaultdict, deque
from heapq import heappop, heappush
from itertools import count
from math import inf, sqrt

from pwflow.config.copy_table import MOST_COPIES
from pwflow.model.resources import CORE, Request
from pwflow.scheduler.graph import RUNNING, TaskState
from pwflow.scheduler.hosts import AttemptState, CopySet, HostSet, HostState
from pwflow.scheduler.messages import Action, CopyPolicy, Dismiss, Policy, Saving, Verdict
from pwflow.scheduler.placement import Placement

_LATE = 1.5
_LEAST_DELAY = 0.5
_PEERS = 15
_MOST_LATE_COPIES = 2
_LEAST_MARGIN = 0.001
_LOSSES_OF_A_SLOW_HOST = 2


class _Family:
    """The tasks of one family that may be copied."""

    def __init__(self) -> None:
        self.paces: deque[float] = deque(maxlen=_PEERS)  # recent times, as multiples of what was expected
        self.pace: float | None = None  # the median of `paces`
        self.pace_when_timed = inf  # the pace with which the running attempts were last given their due times
        self.running: dict[AttemptState, None] = {}
        self.size = 0


class Speculation:
    """Copies attempts as `policy.from_the_start` says or, without that, once they are late against their family."""

    def __init__(self, hosts: HostSet, placement: Placement, actions: list[Action], policy: Policy) -> None:
        self._hosts = hosts
        self._placement = placement
        self._accounting = placement.accounting
        self._actions = actions
        self._policy = policy.from_the_start
        self.savings = SavingsEstimator(from_the_start=self._policy is not None)
        self._families: defaultdict[object, _Family] = defaultdict(_Family)
        self._due: list[tuple[float, int, AttemptState]] = []  # a heap, by when each attempt counts as late
        self._order = count()
        self._late: dict[AttemptState, None] = {}
        # The hosts that were late for their last task. What starts there is late at once, and no copy goes there.
        self._slow: set[HostState] = set()

    @property
    def earliest(self) -> float:
        return self._due[0][0] if self._due else inf

    def added(self, tasks: list[TaskState]) -> None:
        for task in tasks:
            if task.spec.rule.may_copy:
                task.may_copy, task.is_timed = True, task.spec.rule.is_timed
                self._families[task.family].size += 1

    def _expected(self, task: TaskState) -> float | None:
        pace = self._families[task.family].pace
        return task.seconds * pace if pace is not None else task.seconds if task.is_timed else None

    def succeeded(self, attempt: AttemptState, seconds: float) -> None:
        task, family = attempt.task, self._families[attempt.task.family]
        family.running.pop(attempt, None)
        self.savings.succeeded(attempt, seconds)
        expected = self._expected(task)
        if expected is None or seconds <= _late_after(expected):
            self._slow.discard(attempt.host)
        family.paces.append(seconds / max(task.seconds, 1e-9))
        family.pace = sorted(family.paces)[(len(family.paces) - 1) // 2]
        # Only earlier due times need setting now. A later one is noticed when the old due time comes.
        if family.pace * _LATE < family.pace_when_timed:
            family.pace_when_timed = family.pace
            for other in list(family.running):
                self._set_due_time(other)

    def give_verdicts(self, attempt: AttemptState, succeeded: bool) -> None:
        """Answer an attempt that has run and asks to publish."""
        copies = attempt.copies = attempt.copies or CopySet(attempt)
        if attempt not in copies.candidates or copies.is_decided:
            return
        others = [other for other in copies.candidates if other is not attempt]
        copies.is_decided = succeeded or not others
        for loser in others if copies.is_decided else [attempt]:
            self._eliminate(loser, copies)
            self._actions.append(Verdict(loser.start, may_publish=False, is_beaten=copies.is_decided))
        if copies.is_decided:
            self._actions.append(Verdict(attempt.start, may_publish=True, is_beaten=False))
            for loser in others:
                self._beaten(loser, attempt)

    def dismiss(self, attempt: AttemptState, outcome: str) -> bool:
        """Take an attempt that has ended off its host. False, and nothing is done, if its task's fate hangs on it."""
        copies = attempt.copies
        if copies is None or copies.candidates == [attempt]:
            return False
        if attempt in copies.candidates:
            self._eliminate(attempt, copies)
        self._actions.append(Dismiss(attempt.start, outcome, attempt.began_at))
        if attempt.id in self._accounting.attempts:
            self._accounting.remove(attempt)
        return True

    def _eliminate(self, attempt: AttemptState, copies: CopySet) -> None:
        """The attempt keeps its slot until it ends, under a stand-in for its task that stays `running`."""
        copies.candidates.remove(attempt)
        self._accounting.withdraw_followers(attempt)
        attempt.task = TaskState(attempt.task.spec, [])
        attempt.task.state, attempt.task.family = RUNNING, None
        if not copies.is_decided:
            self._accounting.copyable.append(copies.candidates[-1])  # the task may need another copy

    def _beaten(self, attempt: AttemptState, winner: AttemptState) -> None:
        if self._hosts.now - attempt.began_at > _late_after(self._hosts.now - winner.began_at):
            self._slow.add(attempt.host)
        self._slow.discard(winner.host)
        if not attempt.is_copy:
            self.savings.beaten(attempt, winner, self._hosts.now)

    def _due_at(self, attempt: AttemptState) -> float:
        if attempt.host in self._slow:
            return attempt.began_at
        expected, family = self._expected(attempt.task), self._families[attempt.task.family]
        if expected is not None:
            return attempt.began_at + _late_after(expected)
        # A chain that starts on a slow host would stay there unnoticed, so it gets a copy to be compared with.
        is_alone = all(other.host is attempt.host for other in family.running)
        return attempt.began_at + _LEAST_DELAY if is_alone and family.size > 1 and not attempt.copies else inf

    def _set_due_time(self, attempt: AttemptState) -> None:
        if not self._may_copy(attempt):
            self._families[attempt.task.family].running.pop(attempt, None)
        elif (due := self._due_at(attempt)) < inf:
            heappush(self._due, (due, next(self._order), attempt))

    def _may_copy(self, attempt: AttemptState) -> bool:
        """Whether a running attempt may get another copy. Only the newest of a task's attempts may."""
        if attempt.id not in self._accounting.attempts or attempt.task.needs_check:
            return False
        copies, most = attempt.copies, MOST_COPIES if self._policy else _MOST_LATE_COPIES
        return not copies or (copies.candidates[-1] is attempt and not copies.is_decided and len(copies.hosts) <= most)

    def _watch(self, attempts: list[AttemptState]) -> None:
        for attempt in attempts:
            self._families[attempt.task.family].running[attempt] = None
        for attempt in attempts:
            self._set_due_time(attempt)

    def start_copies(self) -> None:
        """Call once the ready tasks have been given out."""
        begun, self._accounting.copyable = self._accounting.copyable, []
        if self._policy:
            for attempt in begun:
                self._copy_at_once(attempt, self._policy)
            return
        self._watch(begun)
        while self._due and (self._due[0][0] <= self._hosts.now or not self._may_copy(self._due[0][2])):
            attempt = heappop(self._due)[2]
            if self._is_late(attempt):
                self._late[attempt] = None
            else:
                self._set_due_time(attempt)
        if self._late and any(self._placement.hosts_with_room()):
            self._copy_the_late()

    def _is_late(self, attempt: AttemptState) -> bool:
        return self._may_copy(attempt) and self._due_at(attempt) <= self._hosts.now

    def _copy_at_once(self, attempt: AttemptState, policy: CopyPolicy) -> None:
        task = attempt.task
        # A known time is better than the family's pace, which includes the very delays that copies are to hide.
        expected = task.seconds if task.is_timed else self._expected(task)
        if expected is None or attempt.copies or not self._may_copy(attempt):
            return
        load = self._accounting.busy_cores / (max(self._hosts.cores, 1) * CORE)
        for _ in range(min(MOST_COPIES, policy.copies(task.id, attempt.slot_group.cores / CORE * expected, load))):
            if not self._copy(attempt):
                return

    def _copy_the_late(self) -> None:
        unplaced: set[tuple[Request, float, HostState]] = set()
        for attempt in sorted(self._late, key=lambda attempt: (-attempt.task.priority, -attempt.task.rank)):
            if self._is_late(attempt):
                kind = attempt.request, attempt.task.time if self._hosts.is_timed else 0, attempt.host
                if kind in unplaced or not (copy := self._copy(attempt)):
                    unplaced.add(kind)
                    continue
                self._watch([copy])
            del self._late[attempt]
            self._set_due_time(attempt)

    def _copy(self, attempt: AttemptState) -> AttemptState | None:
        request, chooser = attempt.request, self._placement.chooser
        if request.uses and (chooser.reserving_limits or chooser.short_of(request)):
            return None
        taken = attempt.copies.hosts if attempt.copies else [attempt.host]
        for host in self._placement.hosts_with_room():
            if host in taken or host in self._slow or host in chooser.reserved or not host.has_room(request):
                continue
            if attempt.task.time > host.ends_at - self._hosts.now:  # its request may be from before any host had an end
                continue
            group = host.slot_groups.get(request)
            has_waiting = group and (group.backlog or group.followers)
            if not has_waiting and self._hosts.admits(host, request, attempt.task.avoid):
                copy = self._accounting.send_copy(attempt, host)
                self._placement.wake(host)
                return copy
        return None


def _late_after(expected: float) -> float:
    return max(_LATE * expected, expected + _LEAST_DELAY)


class _Sums:
    """The count, sum and sum of squares of some numbers."""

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
        self.paces = _Sums()  # the times of the tasks that had no copy, each as a multiple of its expected time
        self.expected = _Sums()  # this, `took` and `wins` are of the tasks that began together with copies
        self.took = 0.0
        self.wins = 0


class SavingsEstimator:
    """Estimates how much sooner copies made their tasks end, although nobody sees a beaten attempt end.

    The yardstick is what tasks of the same family took on the same host with no copy. The winners' own times would not
    do: each is the least of several, and their spread may be in the nature of their tasks, which no copy can help.
    """

    def __init__(self, from_the_start: bool) -> None:
        self._from_the_start = from_the_start
        self._peers: defaultdict[object, defaultdict[HostState, _Peers]] = defaultdict(lambda: defaultdict(_Peers))
        # How often a host has lost since its last success, and its last head start as a multiple of the expected.
        self._losing: dict[HostState, tuple[int, float]] = {}
        self._of_the_late = 0.0
        self._unjudged = 0

    def beaten(self, first: AttemptState, winner: AttemptState, now: float) -> None:
        """Assume that a late attempt needed its host's usual time or, once past that, its head start over again."""
        if not winner.copies or self._from_the_start:
            return
        expected, head_start = _expected(winner.task), winner.began_at - first.began_at
        losses, lag = self._losing.get(first.host, (0, 0.0))
        if not head_start and losses >= _LOSSES_OF_A_SLOW_HOST:  # the host is known to be slow, so was copied at once
            head_start = lag * expected
        self._losing[first.host] = losses + 1, head_start / expected or lag
        left = self._peers[winner.task.family][first.host].paces.mean * expected - (now - first.began_at)
        winner.copies.saved = left if left > 0 else head_start

    def succeeded(self, attempt: AttemptState, seconds: float) -> None:
        task, copies = attempt.task, attempt.copies
        self._losing.pop(attempt.host, None)
        peers = self._peers[task.family][copies.hosts[0] if copies else attempt.host]
        if copies is None or len(copies.hosts) == 1:
            peers.paces.add(seconds / _expected(task))
        elif self._from_the_start:
            # Tasks that the first attempt won count too. Without them, the sample would be chosen by its outcome.
            peers.expected.add(_expected(task))
            peers.took += seconds
            peers.wins += attempt.is_copy
        else:
            self._of_the_late += copies.saved
            self._unjudged += attempt.is_copy and not copies.saved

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


def _expected(task: TaskState) -> float:
    return max(task.seconds, 1e-9)


def _margin(measured: list[_Peers], freedom: int) -> float:
    """If copies were of no use, the copied tasks would scatter as the others do. Each host's mean is uncertain too."""
    scatter = sum(peers.paces.scatter for peers in measured) / freedom
    weight = sum(p.paces.mean**2 * (p.expected.squares + p.expected.total**2 / p.paces.count) for p in measured)
    return (2 + 10 / freedom**2) * sqrt(scatter * weight)  # the factor is within 7% of Student's t for 97.5%
