"""Which ready queue a free host serves next, and the reservations that keep wide and multi-node tasks from starving.

A queue that is passed over often enough reserves what it is short of: room on one host, or units of a named limit.
Other queues may still use the rest. A queue ignores the reservations of a lower priority, and those that are younger
than its own, so one reservation can always be met.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from math import inf

from pwflow.model.resources import CORE, Request
from pwflow.scheduler.graph import Entry, TaskState
from pwflow.scheduler.hosts import HostSet, choose_members
from pwflow.scheduler.ready_queue import ReadyQueue, ReadyQueues
from pwflow.scheduler.state import UP, HostState

Shares = dict[HostState, Request]  # the hosts of a multi-node task by rank, each with what the task takes there

_PATIENCE_WHEN_OUTRANKED = 8


class QueueChooser:
    def __init__(self, hosts: HostSet, ready: ReadyQueues, limits: dict[str, int]) -> None:
        self._hosts = hosts
        self._ready = ready
        self.limits = limits
        self.free_units = dict(limits)
        self.reserved: dict[HostState, ReadyQueue] = {}
        self.reserving_limits: list[ReadyQueue] = []
        self._seniority = count(1)
        self.released: list[HostState] = []  # the hosts whose reservation has ended, for the caller to wake

    def choose(self, host: HostState, into: Request | None = None, own_first: bool = False) -> ReadyQueue | None:
        """The queue to take a task from. With `into`, tasks that ask for that need no room: they join a backlog.

        A task whose inputs the host holds goes before one whose inputs lie elsewhere, and with `own_first` also
        before one that prefers no host.
        """
        while True:
            best, blocked = self._survey(host, into)
            if best and host.id in self._ready.near and (own_first or best.head[3].near):
                best = self._nearest(host, best, into)
            if best is None or best.reserved_since or not blocked:
                return best
            winner = best.head
            if into and any(queue.head < winner and self._admits(host, queue) for queue in blocked):
                return None
            if not self._pass_over(host, blocked, winner):
                return best

    def _survey(self, host: HostState, into: Request | None) -> tuple[ReadyQueue | None, list[ReadyQueue]]:
        """The best queue that fits, and the queues that may not. There can be many, so most are judged inline."""
        best: ReadyQueue | None = None
        blocked: list[ReadyQueue] = []
        cores, mem, top = host.free_cores, host.free_mem, -inf
        if rival := self.reserved.get(host):
            cores, mem, _ = host.room_beside(rival.wanted_of(host))
            top = rival.head[0]
        for queue in self._ready.open_to(host):
            head = queue.head
            request = head[3].request
            is_plain = not queue.reserved_since and head[0] >= top
            if is_plain and (request.cores > cores or request.mem > mem) and request != into:
                blocked.append(queue)
            elif is_plain and best and best.head < head:
                if request.gpus or request.uses or request.exclusive or request.cores <= 0:
                    blocked.append(queue)
            elif self._hosts.admits(host, request, queue.avoid):
                if not (request == into or self.fits(host, queue)):
                    blocked.append(queue)
                elif best is None or (_standing(queue), head) < (_standing(best), best.head):
                    best = queue
        return best, blocked

    def _nearest(self, host: HostState, best: ReadyQueue, into: Request | None) -> ReadyQueue:
        """A queue of the same priority as `best` with a task whose inputs the host holds, or else `best`."""
        queues = self._ready.near[host.id]
        if best in queues or best.reserved_since or best.avoid:
            return best
        equals = (queue for queue in queues if queue.head[0] == best.head[0] and self._admits(host, queue))
        fitting = (queue for queue in equals if queue.request == into or self.fits(host, queue))
        return min(fitting, key=lambda queue: queue.head, default=best)

    def _admits(self, host: HostState, queue: ReadyQueue) -> bool:
        return self._hosts.admits(host, queue.head[3].request, queue.avoid)

    def fits(self, host: HostState, queue: ReadyQueue) -> bool:
        request = queue.head[3].request
        if request.uses and not self.startable(queue):
            return False
        return self.has_room(host, queue, request)

    def has_room(self, host: HostState, queue: ReadyQueue, request: Request) -> bool:
        rival = self.reserved.get(host)
        return host.has_room(request, rival.wanted_of(host) if rival and _yields(queue, rival) else None)

    def startable(self, queue: ReadyQueue) -> int:
        """How many of a queue's tasks the named limits would let start."""
        places = queue.size
        for name, units in queue.largest.uses:
            if units and name in self.limits:
                rivals = [rival for rival in self.reserving_limits if _yields(queue, rival)]
                held = max((dict(rival.largest.uses).get(name, 0) for rival in rivals), default=0)
                places = min(places, max(0, self.free_units[name] - held) // units)
        return places

    def _pass_over(self, host: HostState, blocked: list[ReadyQueue], winner: Entry) -> bool:
        """Count a pass for each queue that is short of what the winner takes. True if one now reserves that."""
        taken, cores = winner[3].request, host.total_cores // CORE
        has_reservation = host in self.reserved
        impatient: list[ReadyQueue] = []
        for queue in blocked:
            head = queue.head
            request = head[3].request
            if head[0] > winner[0] or ((has_reservation or queue.reserved_host) and not request.uses):
                continue
            if self._harms(host, queue, request, taken) and self._hosts.admits(host, request, queue.avoid):
                queue.passed_over += 1
                if request.reserve or queue.passed_over > cores * (1 if head < winner else _PATIENCE_WHEN_OUTRANKED):
                    impatient.append(queue)
        if not impatient:
            return False
        # The longest wait wins, or a stream of tasks that rank higher could have every reservation.
        queue = min(impatient, key=lambda queue: (queue.head[0], -queue.passed_over, queue.head))
        queue.reserved_since = queue.reserved_since or next(self._seniority)
        if self.short_of(queue.request):
            queue.reserves_limits = True
            self.reserving_limits.append(queue)
        else:
            queue.reserved_host = host
            self.reserved[host] = queue
        return True

    def reserve_for_gang(self, queue: ReadyQueue, shares: Shares) -> None:
        """Replace a gang's reservations. A host that another queue holds stays with that queue until it is served."""
        shares = {host: share for host, share in shares.items() if self.reserved.get(host, queue) is queue}
        queue.reserved_since = queue.reserved_since or next(self._seniority)
        for host, share in (queue.shares or {}).items():
            if shares.get(host) != share:
                del self.reserved[host]
                self.released.append(host)
        queue.shares = shares
        self.reserved.update(dict.fromkeys(shares, queue))
        if not queue.reserves_limits and self.short_of(queue.request):
            queue.reserves_limits = True
            self.reserving_limits.append(queue)

    def short_of(self, request: Request) -> list[str]:
        """The named limits that have too few free units for the request."""
        return [name for name, units in request.uses if units > self.free_units.get(name, units)]

    def _harms(self, host: HostState, queue: ReadyQueue, request: Request, taken: Request) -> bool:
        """Whether a task that asks for `taken` would use what the blocked queue is waiting for."""
        if request.uses and (short := self.short_of(request)):
            return not queue.reserves_limits and any(name in short for name, _ in taken.uses)
        if queue.reserved_host or host in self.reserved or host.has_room(request):
            return False
        if request.reserve:
            return True
        if request in host.slot_groups:
            return False  # a task of its own kind will leave just the room that it needs
        if request.gpus > len(host.free_gpus):
            return taken.gpus > 0
        return request.mem <= host.free_mem or taken.mem > 0

    def served(self, queue: ReadyQueue) -> None:
        queue.passed_over = 0
        if queue.reserved_since:
            self.end_reservations(queue)

    def review(self, queue: ReadyQueue) -> None:
        """End a reservation that can no longer be met."""
        if queue.shares is not None:
            if any(host.state != UP for host in queue.shares):
                self.reserve_for_gang(queue, {host: share for host, share in queue.shares.items() if host.state == UP})
            return
        hosts = [queue.reserved_host] if queue.reserved_host else self._hosts.suited(queue.request)
        if not any(host.state == UP and self._admits(host, queue) for host in hosts):
            self.end_reservations(queue)

    def end_reservations(self, queue: ReadyQueue) -> None:
        for host in [queue.reserved_host] if queue.reserved_host else queue.shares or ():
            del self.reserved[host]
            self.released.append(host)
        if queue.reserves_limits:
            self.reserving_limits.remove(queue)
            self._announce_units()
        queue.reserved_since, queue.reserved_host, queue.shares, queue.reserves_limits = 0, None, None, False

    def count_units(self, request: Request, sign: int) -> None:
        for name, units in request.uses:
            if name in self.limits:
                self.free_units[name] += sign * units
        if sign > 0:
            self._announce_units()

    def _announce_units(self) -> None:
        self._ready.announced.update((queue, None) for queue in self._ready.singles.values() if queue.largest.uses)


def _standing(queue: ReadyQueue) -> tuple[float, float]:
    """Orders queues by priority, and then by the age of their reservations. Lower goes first."""
    return queue.head[0], queue.reserved_since or inf


def _yields(queue: ReadyQueue, rival: ReadyQueue) -> bool:
    return _standing(rival) < _standing(queue)


class GangScheduler:
    """Finds the hosts of multi-node tasks: all that a task needs at once, or none.

    Only one queue of gangs holds hosts back at a time, so no two can wait for each other. It does so from when its
    turn comes, and keeps the hosts that it has, so that single tasks cannot starve it. The queues take turns.
    """

    def __init__(self, hosts: HostSet, ready: ReadyQueues, chooser: QueueChooser) -> None:
        self._hosts = hosts
        self._ready = ready
        self._chooser = chooser

    def startable(self, rival: float) -> Iterator[tuple[TaskState, Shares]]:
        """Dequeue and yield each task that can start now. The caller must send one before it asks for the next.

        `rival` is minus the highest priority of a single task. A queue of a lower priority may only reserve.
        """
        while True:
            queues = list(self._ready.gangs.values())
            queues.sort(key=lambda queue: (queue.head[0], not queue.reserved_since, -queue.passed_over, queue.head))
            holder = None
            for queue in queues:
                may_start = queue.head[0] <= rival and self._chooser.startable(queue)
                if may_start and (shares := self._choose(queue, now=True)):
                    for other in queues:
                        other.passed_over += 1
                    self._chooser.served(queue)
                    queue.hosts_wasted = 0
                    yield self._ready.pop(queue, queue.head), shares
                    break
                if holder is None and (shares := self._choose(queue, now=False)):
                    holder = queue
                    for other in queues:
                        if other.reserved_since and other is not queue:
                            self._chooser.end_reservations(other)
                    self._chooser.reserve_for_gang(queue, shares)
                elif queue.reserved_since:  # too few hosts are up, and holding some would only waste them
                    self._chooser.end_reservations(queue)
                    break
            else:
                return

    def _choose(self, queue: ReadyQueue, now: bool) -> Shares | None:
        """The hosts to start on `now`, or else the ones to wait for."""
        request = queue.request
        first, other = request.share(0), request.share(1)
        others = self._candidates(queue, other, now)
        if len(others) < request.nodes - 1:
            return None
        hosts = choose_members(self._candidates(queue, first, now) if request.first else others, others, request.nodes)
        return {host: other if rank else first for rank, host in enumerate(hosts)} if hosts else None

    def _candidates(self, queue: ReadyQueue, share: Request, now: bool) -> list[HostState]:
        """The hosts that could take a share, best first."""
        hosts = [host for host in self._hosts.able(share) if host.state == UP]
        trusted = [host for host in hosts if host.id not in queue.avoid and not host.on_probation]
        # With a first member of another kind, leaving a host out might leave no way to place them all.
        if len(trusted) >= share.nodes and not queue.request.first:
            hosts = trusted
        roomy = {host: self._chooser.has_room(host, queue, share) for host in hosts}
        held = queue.shares or {}
        hosts.sort(key=lambda host: (not roomy[host], host not in held, host.id in queue.avoid, -host.free_cores))
        return [host for host in hosts if roomy[host] or not now]
