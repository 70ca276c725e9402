"""What runs where, and what waits there. A host never runs more than it has.

A worker starts a lane's attempts in the order in which they were sent, each as soon as another ends. The books do the
same on hearing of that end, so the two agree without a message for each start.
"""

from __future__ import annotations

from itertools import count

from pwflow.model.resources import Request
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.messages import Action, Began, Recall, Start
from pwflow.scheduler.reservations import Chooser
from pwflow.scheduler.state import RECALLING, RUNNING, SENT, WAITING, Attempt, Gang, Host, Node, Race, SlotGroup, States


class Accounting:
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
        self.spare: dict[Request, dict[SlotGroup, None]] = {}
        """Lanes that have a backlog, and no recall to answer."""

    def send(self, node: Node, host: Host, ahead: bool) -> None:
        slot_group = host.slot_groups.get(node.request) or self._open_slot_group(host, node.request)
        attempt = self._new_attempt(node, slot_group, ahead)
        slot_group.backlog.append(attempt)
        if not ahead:
            self._begin(slot_group.backlog[0])
        elif len(slot_group.backlog) == 1:
            self._note_spare(slot_group)
        attempt.width = slot_group.running

    def _open_slot_group(self, host: Host, request: Request) -> SlotGroup:
        slot_group = host.slot_groups[request] = SlotGroup(next(self._ids), host, request)
        return slot_group

    def send_gang(self, node: Node, shares: dict[Host, Request]) -> None:
        """Every member begins at once: none is ever sent ahead."""
        node.tries += 1
        gang = Gang()
        for host, share in shares.items():
            slot_group = host.slot_groups.get(share) or self._open_slot_group(host, share)
            attempt = Attempt(next(self._ids), node, host, slot_group, ahead=False)
            self.attempts[attempt.id] = host.attempts[attempt.id] = attempt
            self._occupy(attempt)
            attempt.width, attempt.gang = slot_group.running, gang
            gang.add(attempt)
        self._states.move(node, SENT)
        self._states.move(node, RUNNING)
        self._actions += [*map(Start, gang.members), Began(gang.members[0])]

    def send_copy(self, original: Attempt, host: Host) -> Attempt:
        slot_group = host.slot_groups.get(original.request) or self._open_slot_group(host, original.request)
        copy = Attempt(next(self._ids), original.node, host, slot_group, ahead=False)
        self.attempts[copy.id] = host.attempts[copy.id] = copy
        self._occupy(copy)
        race = copy.race = original.race = original.race or Race(original)
        race.runners.append(copy)
        race.hosts.append(host)
        copy.width, copy.is_copy = slot_group.running, True
        self._actions += Start(copy), Began(copy)
        return copy

    def send_follower(self, node: Node, leader: Attempt) -> Attempt:
        slot_group = leader.slot_group
        node.request = slot_group.request
        leader.follower = attempt = self._new_attempt(node, slot_group, ahead=True)
        attempt.follows, attempt.width = leader, slot_group.running
        slot_group.followers += 1
        return attempt

    def _new_attempt(self, node: Node, slot_group: SlotGroup, ahead: bool) -> Attempt:
        node.tries += 1
        attempt = Attempt(next(self._ids), node, slot_group.host, slot_group, ahead)
        self.attempts[attempt.id] = slot_group.host.attempts[attempt.id] = attempt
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
        slot_group = attempt.slot_group
        slot_group.running += 1
        slot_group.host.take(attempt)
        self.busy_cores += attempt.cores
        if slot_group.request.uses:
            self._chooser.count_units(slot_group.request, -1)
        attempt.began_at = self._pool.now

    def _stop_waiting(self, attempt: Attempt) -> None:
        slot_group = attempt.slot_group
        if attempt.follows:
            attempt.follows.follower = None
            attempt.follows = None
            slot_group.followers -= 1
            return
        slot_group.backlog.remove(attempt)
        if attempt.node.state == RECALLING:
            slot_group.recalled -= 1
            self._note_spare(slot_group)
        elif self.spare and not slot_group.backlog:
            self._note_spare(slot_group)

    def _note_spare(self, slot_group: SlotGroup) -> None:
        if slot_group.backlog and not slot_group.recalled:
            self.spare.setdefault(slot_group.request, {})[slot_group] = None
        elif slot_group in self.spare.get(slot_group.request, ()):
            del self.spare[slot_group.request][slot_group]
            if not self.spare[slot_group.request]:
                del self.spare[slot_group.request]

    def remove(self, attempt: Attempt) -> None:
        """A follower that has not been cut, or else the first of the backlog, takes the place of a running attempt."""
        host, slot_group = attempt.host, attempt.slot_group
        del self.attempts[attempt.id], host.attempts[attempt.id]
        if attempt.node.state != RUNNING:
            self._stop_waiting(attempt)
            return
        slot_group.running -= 1
        host.release(attempt)
        self.busy_cores -= attempt.cores
        if slot_group.request.uses:
            self._chooser.count_units(slot_group.request, 1)
        if attempt.follower:
            attempt.follower.node.unmet = 0
            self._begin(attempt.follower)
        elif slot_group.backlog:
            self._begin(slot_group.backlog[0])
        elif not slot_group.running:
            del host.slot_groups[slot_group.request]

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

    def recall(self, slot_group: SlotGroup, number: int) -> None:
        """A question only: each stays here until the worker returns it, or it turns out to have started."""
        self.recall_these(slot_group, list(slot_group.backlog)[len(slot_group.backlog) - number :])

    def recall_these(self, slot_group: SlotGroup, backlog: list[Attempt]) -> None:
        attempts = [attempt for attempt in backlog if attempt.node.state == SENT]
        for attempt in attempts:
            self._states.move(attempt.node, RECALLING)
        slot_group.recalled += len(attempts)
        self._note_spare(slot_group)
        if attempts:
            self._actions.append(Recall(slot_group.host, [attempt.id for attempt in attempts]))

    def recall_all(self, host: Host) -> None:
        for slot_group in host.slot_groups.values():
            self.recall(slot_group, len(slot_group.backlog))
        if followers := [attempt.id for attempt in host.attempts.values() if attempt.follows]:
            self._actions.append(Recall(host, followers))
