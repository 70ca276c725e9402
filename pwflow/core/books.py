"""What runs where, and what waits there. A host never runs more than it has.

A worker starts a lane's attempts in the order in which they were sent, each as soon as another ends. The books do the
same on hearing of that end, so the two agree without a message for each start.
"""

from __future__ import annotations

from itertools import count

from pwflow.core.choice import Chooser
from pwflow.core.gang import Gang
from pwflow.core.host import Host, Lane
from pwflow.core.messages import Action, Began, Recall, Start
from pwflow.core.pool import Pool
from pwflow.core.state import RECALLING, RUNNING, SENT, WAITING, Attempt, Node, Race, States
from pwflow.graph.resources import Request


class Books:
    def __init__(self, pool: Pool, states: States, actions: list[Action], chooser: Chooser) -> None:
        self._pool = pool
        self._states = states
        self._actions = actions
        self._chooser = chooser
        self._ids = count(1)
        self.attempts: dict[int, Attempt] = {}
        self.begun: list[Attempt] = []
        """Since the last dispatch."""
        self.copyable: list[Attempt] = []
        """Those of them that speculation has yet to look at."""
        self.busy_cores = 0
        self.spare: dict[Request, dict[Lane, None]] = {}
        """Lanes that have a backlog, and no recall to answer."""

    def send(self, node: Node, host: Host, ahead: bool) -> None:
        lane = host.lanes.get(node.request) or self._open_lane(host, node.request)
        attempt = self._new_attempt(node, lane, ahead)
        lane.backlog.append(attempt)
        if not ahead:
            self._begin(lane.backlog[0])
        elif len(lane.backlog) == 1:
            self._note_spare(lane)
        attempt.width = lane.running

    def _open_lane(self, host: Host, request: Request) -> Lane:
        lane = host.lanes[request] = Lane(next(self._ids), host, request)
        return lane

    def send_gang(self, node: Node, shares: dict[Host, Request]) -> None:
        """Every member begins at once: none is ever sent ahead."""
        node.tries += 1
        gang = Gang()
        for host, share in shares.items():
            lane = host.lanes.get(share) or self._open_lane(host, share)
            attempt = Attempt(next(self._ids), node, host, lane, ahead=False)
            self.attempts[attempt.id] = host.attempts[attempt.id] = attempt
            self._occupy(attempt)
            attempt.width, attempt.gang = lane.running, gang
            gang.add(attempt)
        self._states.move(node, SENT)
        self._states.move(node, RUNNING)
        self._actions += [*map(Start, gang.members), Began(gang.members[0])]

    def send_copy(self, original: Attempt, host: Host) -> Attempt:
        lane = host.lanes.get(original.request) or self._open_lane(host, original.request)
        copy = Attempt(next(self._ids), original.node, host, lane, ahead=False)
        self.attempts[copy.id] = host.attempts[copy.id] = copy
        self._occupy(copy)
        race = copy.race = original.race = original.race or Race(original)
        race.runners.append(copy)
        race.hosts.append(host)
        copy.width, copy.is_copy = lane.running, True
        self._actions += Start(copy), Began(copy)
        return copy

    def send_follower(self, node: Node, leader: Attempt) -> Attempt:
        lane = leader.lane
        node.request = lane.request
        leader.follower = attempt = self._new_attempt(node, lane, ahead=True)
        attempt.follows, attempt.width = leader, lane.running
        lane.followers += 1
        return attempt

    def _new_attempt(self, node: Node, lane: Lane, ahead: bool) -> Attempt:
        node.tries += 1
        attempt = Attempt(next(self._ids), node, lane.host, lane, ahead)
        self.attempts[attempt.id] = lane.host.attempts[attempt.id] = attempt
        self._states.move(node, SENT)
        self._actions.append(Start(attempt))
        return attempt

    def _begin(self, attempt: Attempt) -> None:
        self._stop_waiting(attempt)
        self._occupy(attempt)
        self._states.move(attempt.node, RUNNING)
        self._actions.append(Began(attempt))
        self.begun.append(attempt)
        if attempt.node.may_copy:
            self.copyable.append(attempt)

    def _occupy(self, attempt: Attempt) -> None:
        lane = attempt.lane
        lane.running += 1
        lane.host.take(attempt)
        self.busy_cores += attempt.cores
        if lane.request.uses:
            self._chooser.count_units(lane.request, -1)
        attempt.began_at = self._pool.now

    def _stop_waiting(self, attempt: Attempt) -> None:
        lane = attempt.lane
        if attempt.follows:
            attempt.follows.follower = None
            attempt.follows = None
            lane.followers -= 1
            return
        lane.backlog.remove(attempt)
        if attempt.node.state == RECALLING:
            lane.recalled -= 1
            self._note_spare(lane)
        elif self.spare and not lane.backlog:
            self._note_spare(lane)

    def _note_spare(self, lane: Lane) -> None:
        if lane.backlog and not lane.recalled:
            self.spare.setdefault(lane.request, {})[lane] = None
        elif lane in self.spare.get(lane.request, ()):
            del self.spare[lane.request][lane]
            if not self.spare[lane.request]:
                del self.spare[lane.request]

    def remove(self, attempt: Attempt) -> None:
        """A follower that has not been cut, or else the first of the backlog, takes the place of a running attempt."""
        host, lane = attempt.host, attempt.lane
        del self.attempts[attempt.id], host.attempts[attempt.id]
        if attempt.node.state != RUNNING:
            self._stop_waiting(attempt)
            return
        lane.running -= 1
        host.release(attempt)
        self.busy_cores -= attempt.cores
        if lane.request.uses:
            self._chooser.count_units(lane.request, 1)
        if attempt.follower:
            attempt.follower.node.unmet = 0
            self._begin(attempt.follower)
        elif lane.backlog:
            self._begin(lane.backlog[0])
        elif not lane.running:
            del host.lanes[lane.request]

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

    def clear(self, host: Host) -> list[Attempt]:
        """Take the attempts off a lost host whose followers are cut: the backlog first, so that none of it begins."""
        attempts = sorted(host.attempts.values(), key=lambda attempt: attempt.node.state == RUNNING)
        for attempt in attempts:
            self.remove(attempt)
        return attempts

    def recall(self, lane: Lane, number: int) -> None:
        """A question only: each stays here until the worker returns it, or it turns out to have started."""
        self.recall_these(lane, list(lane.backlog)[len(lane.backlog) - number :])

    def recall_these(self, lane: Lane, backlog: list[Attempt]) -> None:
        attempts = [attempt for attempt in backlog if attempt.node.state == SENT]
        for attempt in attempts:
            self._states.move(attempt.node, RECALLING)
        lane.recalled += len(attempts)
        self._note_spare(lane)
        if attempts:
            self._actions.append(Recall(lane.host, [attempt.id for attempt in attempts]))

    def recall_all(self, host: Host) -> None:
        for lane in host.lanes.values():
            self.recall(lane, len(lane.backlog))
        if followers := [attempt.id for attempt in host.attempts.values() if attempt.follows]:
            self._actions.append(Recall(host, followers))
