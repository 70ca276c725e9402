"""Puts ready tasks on hosts, and keeps the books of what runs where. A host never runs more than it has.

A lane gets a backlog only of tasks that have proved short, and only from surplus. It is recalled when a host idles.
When nothing else is ready, a chain of short tasks is sent ahead too, each to follow the one before.
"""

from __future__ import annotations

from itertools import count

from pwflow.core.choice import Chooser
from pwflow.core.host import UP, Host, Lane
from pwflow.core.messages import Action, Began, Recall, Start
from pwflow.core.ready import Line, ReadyQueue
from pwflow.core.state import CHECKING, RECALLING, RUNNING, SENT, WAITING, Attempt, Node, States
from pwflow.graph.resources import CORE, Request

_SHORT = 0.05
_SURPLUS = 16
_BACKLOG_SECONDS = 0.2
_BACKLOG_PER_PLACE = 64
_LARGEST_BACKLOG = 512
_LONGEST_CHAIN = 32


class Placement:
    def __init__(
        self, hosts: list[Host], states: States, actions: list[Action], policy: str, limits: dict[str, int]
    ) -> None:
        self._hosts = hosts
        self._states = states
        self._actions = actions
        self._ids = count(1)
        self._cores = 0
        self.ready = ReadyQueue(policy, lambda: self._cores)
        self.chooser = Chooser(hosts, self.ready, limits)
        self.attempts: dict[int, Attempt] = {}
        # Dicts serve as ordered sets: no decision may depend on the order of a set.
        self._awake: dict[Host, None] = {}
        self._asleep: dict[Host, None] = {}
        """Hosts with free cores that found nothing to take when they last looked."""
        self._begun: list[Attempt] = []
        self._backlogged: dict[Lane, None] = {}
        self._durations: dict[object, float] = {}

    def offer(self, node: Node) -> None:
        if self._asleep and (node.request.mem or self.ready.find(node) is None):
            self.wake_all()
        self.ready.push(node)

    def wake_all(self) -> None:
        self._awake.update(self._asleep)
        self._asleep.clear()

    def hosts_changed(self) -> None:
        up = [host for host in self._hosts if host.state == UP]
        self._cores = sum(host.total_cores for host in up) // CORE
        self._awake = dict.fromkeys(host for host in up if host.free_cores)
        self._asleep.clear()
        for line in self.ready.lines.values():
            self.chooser.served(line)

    def dispatch(self) -> None:
        """Hosts take one task each in turn, which spreads the work."""
        awake = self._awake
        while awake and self.ready.lines:
            host = next(iter(awake))
            del awake[host]
            line = self.chooser.choose(host)
            if line is None:
                self._asleep[host] = None
                continue
            self._send(line, host, ahead=False)
            if host.free_cores:
                awake[host] = None
        begun, self._begun = self._begun, []
        for attempt in begun:
            if attempt.id in self.attempts and attempt.host.state == UP and _may_go_ahead(attempt.request):
                if self.ready.lines:
                    self._fill(attempt.lane, self._durations.get(attempt.node.family, _SHORT))
                elif attempt.node.waiters and not self._states.count[CHECKING]:
                    self._send_followers(attempt)
        if self._backlogged and (awake or self._asleep):
            self._rebalance()

    def _send(self, line: Line, host: Host, ahead: bool) -> None:
        node = self.ready.pop(line)
        if self.chooser.served(line):
            self.wake_all()
        lane = host.lanes.get(node.request)
        if lane is None:
            lane = host.lanes[node.request] = Lane(next(self._ids), host, node.request)
        attempt = self._new_attempt(node, lane, ahead)
        lane.backlog.append(attempt)
        if ahead:
            self._backlogged[lane] = None
        else:
            self._begin(lane.backlog[0])  # the worker starts a lane's attempts in the order in which they were sent
        attempt.width = lane.running

    def _new_attempt(self, node: Node, lane: Lane, ahead: bool) -> Attempt:
        node.tries += 1
        attempt = Attempt(next(self._ids), node, lane.host, lane, ahead)
        self.attempts[attempt.id] = lane.host.attempts[attempt.id] = attempt
        self._states.move(node, SENT)
        self._actions.append(Start(attempt))
        return attempt

    def _send_followers(self, first: Attempt) -> None:
        lane, last, length = first.lane, first, 0
        while last.follower:
            last, length = last.follower, length + 1
        if length > _LONGEST_CHAIN // 2 or lane.backlog or lane.host.on_probation:
            return
        while length < _LONGEST_CHAIN and len(last.node.waiters) == 1:
            node = last.node.waiters[0]
            if node.state != WAITING or node.unmet > 1 or node.sure_request != lane.request or not self._is_short(node):
                return
            node.request = lane.request
            last.follower = attempt = self._new_attempt(node, lane, ahead=True)
            attempt.follows, attempt.width = last, lane.running
            lane.followers += 1
            last, length = attempt, length + 1

    def cut_followers(self, attempt: Attempt) -> list[Attempt]:
        """Whatever was to follow an attempt that has not succeeded goes back to waiting for its inputs."""
        cut = []
        while attempt.follower:
            attempt = attempt.follower
            cut.append(attempt)
            self.remove(attempt)
            self._states.move(attempt.node, WAITING)
            attempt.node.tries -= 1
        return cut

    def _is_short(self, node: Node) -> bool:
        return not node.temp and self._durations.get(node.family, _SHORT) < _SHORT

    def _begin(self, attempt: Attempt) -> None:
        lane = attempt.lane
        self._leave_backlog(attempt)
        lane.running += 1
        lane.host.take(attempt)
        self.chooser.count_units(lane.request, -1)
        self._states.move(attempt.node, RUNNING)
        self._actions.append(Began(attempt))
        self._begun.append(attempt)

    def _leave_backlog(self, attempt: Attempt) -> None:
        lane = attempt.lane
        if attempt.follows:
            attempt.follows.follower = None
            attempt.follows = None
            lane.followers -= 1
            return
        lane.backlog.remove(attempt)
        lane.recalled -= attempt.node.state == RECALLING
        if not lane.backlog:
            self._backlogged.pop(lane, None)

    def _fill(self, lane: Lane, seconds: float) -> None:
        host, request = lane.host, lane.request
        per_place = min(_BACKLOG_PER_PLACE, 1 + int(_BACKLOG_SECONDS / max(seconds, 1e-6)))
        depth = min(per_place * lane.running, _LARGEST_BACKLOG)
        # Topping up only a half-empty backlog lets one journal sync cover many starts.
        if len(lane.backlog) > depth // 2 or lane.recalled or lane.followers:
            return
        while len(lane.backlog) < depth:
            line = self.chooser.choose(host, into=request)
            if line is None or line.size <= _SURPLUS or line.avoid or host in self.chooser.reserved:
                return
            node = line.head()[3]
            if node.request != request or not self._is_short(node):
                return
            self._send(line, host, ahead=True)

    def _rebalance(self) -> None:
        idle = [*self._awake, *self._asleep]
        for lane in self._backlogged:
            request = lane.request
            if not lane.recalled and any(
                host.has_room(request)
                and host not in self.chooser.reserved
                and self.chooser.admits(host, request, frozenset())
                for host in idle
            ):
                self._recall(lane, (len(lane.backlog) + 1) // 2)

    def recall_all(self, host: Host) -> None:
        for lane in host.lanes.values():
            self._recall(lane, len(lane.backlog))
        if followers := [attempt.id for attempt in host.attempts.values() if attempt.follows]:
            self._actions.append(Recall(host, followers))

    def _recall(self, lane: Lane, number: int) -> None:
        """A question only: each stays here until the worker returns it, or it turns out to have started."""
        attempts = [
            attempt for attempt in list(lane.backlog)[len(lane.backlog) - number :] if attempt.node.state == SENT
        ]
        for attempt in attempts:
            self._states.move(attempt.node, RECALLING)
        lane.recalled += len(attempts)
        if attempts:
            self._actions.append(Recall(lane.host, [attempt.id for attempt in attempts]))

    def observe(self, node: Node, seconds: float) -> None:
        """One long attempt ends a family's backlogs at once; short ones win them back by degrees."""
        self._durations[node.family] = max(seconds, self._durations.get(node.family, 0.0) * 0.5)

    def remove(self, attempt: Attempt) -> None:
        """A follower that has not been cut takes the place of a running attempt."""
        host, lane = attempt.host, attempt.lane
        del self.attempts[attempt.id], host.attempts[attempt.id]
        if attempt.node.state == RUNNING:
            lane.running -= 1
            host.release(attempt)
            if lane.request.uses:
                self.chooser.count_units(lane.request, 1)
                self.wake_all()
            if attempt.follower:
                attempt.follower.node.unmet = 0
                self._begin(attempt.follower)
            elif lane.backlog:
                self._begin(lane.backlog[0])
            elif host.state == UP:
                self._asleep.pop(host, None)
                self._awake[host] = None
        else:
            self._leave_backlog(attempt)
        if not lane.running:
            del host.lanes[lane.request]
        if not host.free_cores:
            self._awake.pop(host, None)
            self._asleep.pop(host, None)

    def clear(self, host: Host) -> list[Attempt]:
        """Take the attempts off a lost host whose followers are cut: the backlog first, so that none of it begins."""
        attempts = sorted(host.attempts.values(), key=lambda attempt: attempt.node.state == RUNNING)
        for attempt in attempts:
            self.remove(attempt)
        return attempts


def _may_go_ahead(request: Request) -> bool:
    return not (request.gpus or request.uses or request.exclusive)
