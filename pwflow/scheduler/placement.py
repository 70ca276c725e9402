"""Puts ready tasks on hosts, at a cost that follows what has changed and not the number of hosts or tasks.

A lane gets a backlog only of tasks that have proved short, and only from surplus. It is recalled when a host idles.
When nothing else is ready, a chain of short tasks is sent ahead too, each to follow the one before.
With `lookahead`, one task waits in each lane however long it is, so that its inputs can be sent meanwhile.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, islice
from math import inf

from pwflow.model.resources import Request
from pwflow.scheduler.accounting import Accounting
from pwflow.scheduler.gangs import GangScheduler
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.messages import Action
from pwflow.scheduler.ready_queue import Entry, Line, ReadyQueue
from pwflow.scheduler.reservations import Chooser
from pwflow.scheduler.state import CHECKING, UP, WAITING, Attempt, Host, Node, Policy, SlotGroup, States
from pwflow.scheduler.timers import Timetable

# Which task of a line a host takes: one whose inputs it holds, or nobody's, and only then another host's.
#
# A host that runs dry waits before it steals, for a small share of the time that the run has taken. That bounds what
# waiting can cost, and spares the many short tasks whose theft would move much and gain little. It also leaves a host's
# last few tasks, and those of a host that is still logging in, alone for a moment: they are about to run at home.


_SHARE_OF_THE_RUN, _SHARE_WITH_A_PARTITION = 0.02, 0.08
_LONGEST_PATIENCE = 120.0
_PATIENCE = 3.0
_PATIENCE_WITH_LOGINS = 5.0


class Affinity:
    def __init__(self, pool: Pool, chooser: Chooser) -> None:
        self._pool = pool
        self._chooser = chooser
        self.hesitant: Timetable[Host] = Timetable()

    def pick(self, line: Line, host: Host, own_first: bool = False, into: Request | None = None) -> Entry:
        """From a line whose head fits."""
        return (
            self._if_it_fits(line.locality_index.pick(host, own_first), line, host, into)
            if line.locality_index
            else line.head
        )

    def _if_it_fits(self, entry: Entry, line: Line, host: Host, into: Request | None = None) -> Entry:
        """It may ask for a little more memory or time than the head."""
        request = entry[3].request
        if request == line.request or request == into:
            return entry
        fits = self._pool.admits(host, request, line.avoid) and self._chooser.has_room(host, line, request)
        return entry if fits else line.head

    def pick_or_steal(self, line: Line, host: Host) -> Entry | None:
        """None if the host is to wait a little."""
        entry = self.pick(line, host)
        node, now = entry[3], self._pool.now
        if not node.near or host.id in node.near or line.reserved_since or not line.locality_index:
            return entry
        surplus = line.locality_index.surplus()
        if surplus:
            entry = self._if_it_fits(surplus, line, host)
        if not any(self._pool.by_id[number].is_expected for number in entry[3].near):
            return entry
        if host.dry_since is None:
            host.dry_since = now
        since = max(host.dry_since, line.locality_index.waiting_since(entry[3]))
        due = self._when_to_steal(entry[3], since, is_among_the_last=not surplus)
        if now >= due:
            return entry
        self.hesitant.add(host, due)
        return None

    def _when_to_steal(self, node: Node, since: float, is_among_the_last: bool) -> float:
        share = _SHARE_OF_THE_RUN if node.home is None else _SHARE_WITH_A_PARTITION
        patience = min(share * (since - self._pool.began_at), _LONGEST_PATIENCE)
        if is_among_the_last:
            is_awaited = any(self._pool.by_id[number].is_arriving for number in node.near)
            patience = max(patience, _PATIENCE_WITH_LOGINS if is_awaited else min(_PATIENCE, node.seconds))
        return since + patience


_SHORT = 0.05
_SURPLUS = 16
_BACKLOG_SECONDS = 0.2
_BACKLOG_PER_PLACE = 256
_LARGEST_BACKLOG = 512
_FEW_WAITERS = 4
_LONGEST_CHAIN = 32


class Placement:
    def __init__(self, pool: Pool, states: States, actions: list[Action], policy: Policy) -> None:
        self._pool = pool
        self._states = states
        self.ready = ReadyQueue(policy.queue, pool)
        self.chooser = Chooser(pool, self.ready, dict(policy.limits))
        self.affinity = Affinity(pool, self.chooser)
        self._lookahead = policy.lookahead
        self.accounting = Accounting(pool, states, actions, self.chooser)
        self._gang_scheduler = GangScheduler(pool, self.ready, self.chooser, self.accounting, self.wake)
        # Dicts serve as ordered sets: no decision may depend on the order of a set.
        self._awake: OrderedDict[Host, None] = OrderedDict()
        self.asleep: OrderedDict[Host, None] = OrderedDict()
        """Hosts with free cores that found nothing to take when they last looked."""
        self._durations: dict[object, float] = {}

    def offer(self, node: Node) -> None:
        line = self.ready.push(node)
        if line.reserved_since:
            self.chooser.review(line)
        if self.affinity.hesitant.times and not node.near:
            self._stop_hesitating(inf)
        for number in node.near:
            if self._pool.by_id[number] in self.asleep:
                self.wake(self._pool.by_id[number])

    def _stop_hesitating(self, until: float) -> None:
        for host in self.affinity.hesitant.take_due(until):
            self.wake(host)

    def take_out(self, node: Node) -> None:
        line = self.ready.find(node)
        assert line
        if line.size == 1:
            self.chooser.served(line)
        self.ready.pop(line, node.entry)
        if line.size:
            self.ready.announce(line)
            if line.reserved_since:
                self.chooser.review(line)

    def withdraw(self, line: Line) -> list[Node]:
        self.chooser.served(line)
        return [self.ready.pop(line, line.head) for _ in range(line.size)]

    def wake(self, host: Host) -> None:
        """Call when a host has more room, or another state."""
        self.asleep.pop(host, None)
        if host.state == UP and host.free_cores:
            self._awake[host] = None
        else:
            self._awake.pop(host, None)

    def hosts_with_room(self) -> Iterator[Host]:
        """Those that are up and have free cores, the longest idle first."""
        return chain(self.asleep, self._awake)

    def reconsider(self) -> None:
        """Call when a change to some host may alter where any task is admitted."""
        for line in self.ready.all_lines():
            self.ready.find_head(line)
            self.ready.announce(line)
            if line.reserved_since:
                self.chooser.review(line)

    def notice_time(self) -> None:
        """A host may have become too late for a task: one that has reserved it, or that counted on it for a retry."""
        for line in self.ready.lines.values():
            if line.largest.time and line.reserved_since:
                self.chooser.review(line)
            if line.largest.time and line.avoid:
                self.ready.announce(line)

    def observe(self, node: Node, seconds: float) -> None:
        """One long attempt ends a family's backlogs at once; short ones win them back by degrees."""
        self._durations[node.family] = max(seconds, self._durations.get(node.family, 0.0) * 0.5)

    def dispatch(self) -> None:
        if self.affinity.hesitant.earliest <= self._pool.now:
            self._stop_hesitating(self._pool.now)
        if self.ready.gangs:
            self._gang_scheduler.start(min((line.head[0] for line in self.ready.lines.values()), default=inf))
        self._give_out()
        if self.ready.gangs:
            self._gang_scheduler.start(inf)
        begun, self.accounting.begun = self.accounting.begun, []
        for attempt in begun:
            if attempt.id in self.accounting.attempts and attempt.host.state == UP and _may_go_ahead(attempt.request):
                if self.ready.lines:
                    self._fill(attempt.slot_group, self._durations.get(attempt.node.family, _SHORT))
                elif attempt.node.waiters and not self._states.count[CHECKING]:
                    self._send_followers(attempt)
        if self.ready.news or self.chooser.released:
            self._give_out()
        if self.accounting.spare and (self._awake or self.asleep):
            self._rebalance()

    def _give_out(self) -> None:
        """Hosts take one task each in turn, which spreads the work."""
        awake, ready, chooser = self._awake, self.ready, self.chooser
        while ready.lines:
            while chooser.released:
                self.wake(chooser.released.pop())
            if self.asleep:
                self._spread_news()
            else:
                ready.news.clear()
            if not awake:
                return
            if ready.near and len(awake) > 1:
                self._give_out_at_home()
            while awake and ready.lines:
                host = awake.popitem(last=False)[0]
                line = chooser.choose(host)
                entry = (
                    None
                    if line is None
                    else self.affinity.pick_or_steal(line, host)
                    if line.locality_index
                    else line.head
                )
                if line is None or entry is None:
                    self.asleep[host] = None
                    continue
                self._send(line, entry, host, ahead=False)
                if host.free_cores:
                    awake[host] = None

    def _give_out_at_home(self) -> None:
        """Free hosts take the tasks whose inputs they hold, before any of them may steal."""
        awake, near = self._awake, self.ready.near
        turns = deque(awake if len(awake) < len(near) else map(self._pool.by_id.__getitem__, near))
        while turns:
            host = turns.popleft()
            if host in awake and host.id in near and (line := self.chooser.choose(host, own_first=True)):
                entry = self.affinity.pick(line, host, own_first=True)
                if host.id in entry[3].near:
                    self._send(line, entry, host, ahead=False)
                    self.wake(host)
                    turns.append(host)

    def _spread_news(self) -> None:
        """Wake no more hosts for a line than it has tasks for. It stays news until all have been considered."""
        for line in list(self.ready.news):
            places = self.chooser.places(line)
            sleepers, hesitant = self._sleepers(line.request, line.avoid), self.affinity.hesitant.times
            takers = (host for host in sleepers if host not in hesitant and self.chooser.fits(host, line))
            woken = list(islice(takers, places))
            for host in woken:
                self.wake(host)
            if not 0 < places == len(woken):
                del self.ready.news[line]

    def _sleepers(self, request: Request, avoid: frozenset[int]) -> Iterator[Host]:
        """Those that admit the request and are not plainly too full for it."""
        asleep, suited = self.asleep, self._pool.suited(request)
        cores, mem, gpus = request.cores, request.mem, request.gpus
        for host in suited if len(suited) < len(asleep) else asleep:
            if host.free_cores >= cores and host.free_mem >= mem and (not gpus or host.free_gpus):
                if host in asleep and self._pool.admits(host, request, avoid):
                    yield host

    def _send(self, line: Line, entry: Entry, host: Host, ahead: bool) -> None:
        self.chooser.served(line)
        if host.dry_since is not None and host.id in entry[3].near:
            host.dry_since = None
        self.accounting.send(self.ready.pop(line, entry), host, ahead)

    def _is_short(self, node: Node) -> bool:
        return not (node.temp or node.was_stranded) and self._durations.get(node.family, _SHORT) < _SHORT

    def _fill(self, slot_group: SlotGroup, seconds: float) -> None:
        host, request = slot_group.host, slot_group.request
        per_place = min(_BACKLOG_PER_PLACE, 1 + int(_BACKLOG_SECONDS / max(seconds, 1e-6)))
        depth = min(per_place * slot_group.running, _LARGEST_BACKLOG)
        # Topping up only a half-empty backlog lets one journal sync cover many starts.
        if len(slot_group.backlog) > depth // 2 or slot_group.recalled or slot_group.followers:
            return
        line = self.ready.plain_line(request)
        while line and line.size and len(slot_group.backlog) < depth and host not in self.chooser.reserved:
            entry = self.affinity.pick(line, host, into=request) if line.locality_index else line.head
            node = entry[3]
            if node.request != request or (node.near and host.id not in node.near):
                return
            is_next = self._lookahead and not (slot_group.backlog or node.was_stranded or request.time)
            if not (is_next or (line.size > _SURPLUS and self._is_short(node))):
                return
            if self.chooser.choose(host, request) is not line or (
                request.time and not self._pool.has_time(host, request)
            ):
                return
            if host not in self.chooser.reserved:
                self._send(line, entry, host, ahead=True)

    def _send_followers(self, first: Attempt) -> None:
        slot_group, last, length = first.slot_group, first, 0
        while last.follower:
            last, length = last.follower, length + 1
        if (
            length > _LONGEST_CHAIN // 2
            or slot_group.backlog
            or slot_group.host.on_probation
            or slot_group.host in self.chooser.reserved
        ):
            return
        while length < _LONGEST_CHAIN and len(last.node.waiters) <= _FEW_WAITERS:
            # Others may wait for more than this link, as does a target that names them all.
            freed = [node for node in last.node.waiters if node.unmet <= 1]
            if len(freed) != 1 or freed[0].state != WAITING or not self._may_follow(freed[0], slot_group):
                return
            last, length = self.accounting.send_follower(freed[0], last), length + 1

    def _may_follow(self, node: Node, slot_group: SlotGroup) -> bool:
        request = node.sure_request
        if request and request.time:
            if self._pool.is_timed:
                return False
            request = request._replace(time=0)
        return (
            request == slot_group.request
            and self._is_short(node)
            and node.steal
            and node.home in (None, slot_group.host.id)
        )

    def _rebalance(self) -> None:
        self.asleep.update(self._awake)  # a host is still awake only if nothing is ready
        self._awake.clear()
        for request, slot_groups in list(self.accounting.spare.items()):
            idle = self._sleepers(request, frozenset())
            if any(host.has_room(request) and host not in self.chooser.reserved for host in idle):
                for slot_group in list(slot_groups):
                    self.accounting.recall(slot_group, (len(slot_group.backlog) + 1) // 2)


def _may_go_ahead(request: Request) -> bool:
    return not (request.gpus or request.uses or request.exclusive)
