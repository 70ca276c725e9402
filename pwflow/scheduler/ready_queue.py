"""The ready tasks, and which of them a free host takes next.

There is one queue for each kind of request, so choosing costs by kinds and not by tasks. So that wide and multi-node
tasks do not starve, a queue that is passed over often enough reserves what it is short of: room on one host, or units
of a named limit. Other queues may still use the rest. A queue ignores the reservations of a lower priority, and those
that are younger than its own, so one reservation can always be met.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import OrderedDict, deque
from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import count
from math import frexp, inf, ldexp
from operator import attrgetter

from pwflow.model.resources import CORE, Request
from pwflow.scheduler.graph import Entry, TaskState
from pwflow.scheduler.hosts import UP, HostSet, HostState, choose_members
from pwflow.scheduler.messages import HostId

QueueKey = tuple[Request, frozenset[HostId]]
QueuesByHost = dict[HostId, dict["ReadyQueue", None]]
Shares = dict[HostState, Request]  # the hosts of a multi-node task by rank, each with what the task takes there

_PATIENCE_WHEN_OUTRANKED = 8
_FEW_QUEUES = 16
_NO_HOST = -1
_CACHE_SHARE = 0.5
_head_of = attrgetter("head")


class ReadyQueue:
    """Tasks that ask for the same, but for a few percent of memory or time, and have failed on the same hosts."""

    def __init__(self, key: QueueKey, first: Entry) -> None:
        self.key = key
        self.largest, self.avoid = key
        self.head = first
        self.size = 0
        self.in_order: deque[Entry] = deque()  # most tasks arrive in their order, and cost far less here than in a heap
        self.heap: list[Entry] = []  # the others
        self.removed: set[int] = set()  # ids of entries taken from below the top, dropped when they come up
        self.stages: StageIndex | None = None
        self.locality: LocalityIndex | None = None  # made once any of the queue's tasks has a host to prefer
        self.passed_over = 0  # how often other tasks have taken what this queue is short of, since it was last served
        self.reserved_since = 0  # zero, or the queue's place in the order in which reservations were made
        self.reserved_host: HostState | None = None
        self.reserves_limits = False
        self.shares: dict[HostState, Request] | None = None  # what a queue of gangs has reserved on each host
        self.hosts_wasted = 0  # how many allocations have come and gone unused since a queue of gangs was last served

    @property
    def request(self) -> Request:
        return self.head[3].request

    def wanted_of(self, host: HostState) -> Request:
        """What the queue waits for on a host that it has reserved."""
        return self.shares[host] if self.shares else self.head[3].request

    def entries(self) -> list[Entry]:
        return [entry for entry in (*self.in_order, *self.heap) if id(entry) not in self.removed]


class ReadyQueues:
    def __init__(self, order: str, hosts: HostSet) -> None:
        self._order = order
        self._hosts = hosts
        self._arrivals = 0
        self.singles: dict[QueueKey, ReadyQueue] = {}  # the queues of tasks that need one host
        self.gangs: dict[QueueKey, ReadyQueue] = {}
        self.unbound: list[ReadyQueue] = []  # the single queues whose tasks may be stolen, the best head first
        self.using: dict[str, dict[ReadyQueue, None]] = {}  # the single queues that take units of each name
        self.near: QueuesByHost = {}  # for each host, the queues with tasks whose inputs it holds
        self.announced: dict[ReadyQueue, None] = {}  # the queues that may suit a host which found nothing before

    def all(self) -> list[ReadyQueue]:
        return [*self.singles.values(), *self.gangs.values()]

    def open_to(self, host: HostState, unbound: list[ReadyQueue]) -> list[ReadyQueue]:
        """Tasks that may not be stolen have a queue for each set of hosts, which no other host has to look at."""
        return unbound + [queue for queue in self.near.get(host.id, ()) if queue.largest.only]

    def find(self, request: Request, avoid: frozenset[HostId] = frozenset()) -> ReadyQueue | None:
        rounded = _rounded(request) if request.mem or request.time else request
        return (self.singles if request.nodes == 1 else self.gangs).get((rounded, avoid))

    def push(self, task: TaskState, queue: ReadyQueue | None) -> ReadyQueue:
        """`queue` is what `find` returns for the task."""
        self._arrivals += 1
        if task.avoid:
            order = -inf  # a host may be idle until this retry shows whether the host is to blame
        elif self._order == "critical":
            order = -task.rank
        else:
            order = self._arrivals if self._order == "fifo" else -self._arrivals
        entry = task.entry = -task.priority, order, task.id, task
        request = task.request
        queue = queue or self._open((_rounded(request), task.avoid), entry)
        if request.mem > queue.largest.mem:
            queue.largest = queue.largest._replace(mem=request.mem)
        if request.time > queue.largest.time:
            queue.largest = queue.largest._replace(time=request.time)
        if task.near and not queue.locality:
            queue.locality = LocalityIndex(queue, self.near, self._hosts.by_id, by_rank=self._order == "critical")
        if queue.locality:
            queue.locality.add(entry)
        if queue.stages:
            queue.stages.add(entry)
        if queue.in_order and entry < queue.in_order[-1]:
            heappush(queue.heap, entry)
        else:
            queue.in_order.append(entry)
        queue.size += 1
        if queue.stages or entry < queue.head:
            self.find_head(queue)
        return queue

    def _open(self, key: QueueKey, first: Entry) -> ReadyQueue:
        queue = ReadyQueue(key, first)
        if self._order == "lifo-hrf" and not queue.avoid:
            queue.stages = StageIndex()
        if queue.largest.nodes > 1:
            self.gangs[key] = queue
            return queue
        self.singles[key] = queue
        self.announced[queue] = None
        if not queue.largest.only:
            insort(self.unbound, queue, key=_head_of)
        for name, _ in queue.largest.uses:
            self.using.setdefault(name, {})[queue] = None
        return queue

    def pop(self, queue: ReadyQueue, entry: Entry) -> TaskState:
        del entry[3].entry
        if queue.in_order and entry is queue.in_order[0]:
            queue.in_order.popleft()
        elif queue.heap and entry is queue.heap[0]:
            heappop(queue.heap)
        else:
            queue.removed.add(id(entry))
        queue.size -= 1
        if queue.stages:
            queue.stages.remove(entry)
        if queue.locality:
            queue.locality.remove(entry)
        if queue.size:
            self.find_head(queue)
        elif queue.largest.nodes > 1:
            del self.gangs[queue.key]
        else:
            del self.singles[queue.key]
            self.announced.pop(queue, None)
            if not queue.largest.only:
                del self.unbound[bisect_left(self.unbound, queue.head, key=_head_of)]
            for name, _ in queue.largest.uses:
                del self.using[name][queue]
        return entry[3]

    def find_head(self, queue: ReadyQueue) -> None:
        """Announce the queue if its new head may suit a host that the old one did not."""
        before, in_order, heap, removed, hosts = queue.head, queue.in_order, queue.heap, queue.removed, self._hosts
        while removed and in_order and id(in_order[0]) in removed:
            removed.remove(id(in_order.popleft()))
        while removed and heap and id(heap[0]) in removed:
            removed.remove(id(heappop(heap)))
        head = heap[0] if heap and not (in_order and in_order[0] < heap[0]) else in_order[0]
        if queue.stages:
            head = queue.stages.due(hosts.cores) or head
        if len(self.unbound) > 1 and queue.largest.nodes == 1 and not queue.largest.only:
            del self.unbound[bisect_left(self.unbound, before, key=_head_of)]
            self.unbound.insert(bisect_left(self.unbound, head, key=_head_of), queue)
        queue.head = head
        old, new = before[3].request, head[3].request
        if head[0] < before[0]:
            self.announce(queue)
        elif old is not new and (
            new.time < old.time or (old.mem and hosts.size_class(old.mem) != hosts.size_class(new.mem))
        ):
            self.announce(queue)

    def announce(self, queue: ReadyQueue) -> None:
        if queue.largest.nodes == 1:
            self.announced[queue] = None


def _rounded(request: Request) -> Request:
    """Computed sizes and times would give every task a queue of its own, so only their first four bits count."""
    if request.mem:
        dropped = max(0, request.mem.bit_length() - 4)
        request = Request(request.cores, request.mem >> dropped << dropped, *request[2:])
    if request.time:
        fraction, exponent = frexp(request.time)
        request = request._replace(time=ldexp(int(fraction * 16), exponent - 4))
    return request


class StageIndex:
    """One queue's tasks by their depth in the graph, for the order lifo-hrf.

    LIFO reads files while they are still cached, but leaves a stage's last tasks to run alone at the end. So the
    deepest stage goes first once it has no more tasks than there are cores.
    """

    def __init__(self) -> None:
        self._stacks: dict[tuple[float, int], OrderedDict[TaskState, Entry]] = {}
        self._stages: list[tuple[float, int]] = []

    def add(self, entry: Entry) -> None:
        stage = entry[0], -entry[3].depth
        if stage not in self._stacks:
            self._stacks[stage] = OrderedDict()
            heappush(self._stages, stage)
        self._stacks[stage][entry[3]] = entry

    def remove(self, entry: Entry) -> None:
        del self._stacks[entry[0], -entry[3].depth][entry[3]]

    def due(self, cores: int) -> Entry | None:
        """The newest task of the deepest stage, if that stage goes first."""
        while not self._stacks[self._stages[0]]:
            del self._stacks[heappop(self._stages)]
        deepest = self._stacks[self._stages[0]]
        return next(reversed(deepest.values())) if len(deepest) <= cores else None


class _LocalTasks:
    """The tasks of one queue whose inputs one host holds."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.heap: list[Entry] = []
        self.fresh: list[tuple[Entry, int]] = []  # tasks with new inputs, newest last, and the host's `written` then
        self.size = 0
        self.seconds = 0.0


class LocalityIndex:
    """One queue's tasks by the hosts that hold their inputs.

    A task is listed under each such host, or else under _NO_HOST. An entry that has left the queue stays in the lists
    until it comes to the top.
    """

    def __init__(self, queue: ReadyQueue, near: QueuesByHost, hosts: list[HostState], by_rank: bool) -> None:
        self._queue = queue
        self._near = near
        self._hosts = hosts
        self._by_rank = by_rank
        self._by_host: dict[HostId, _LocalTasks] = {}
        self._live: dict[TaskState, Entry] = {}
        for entry in queue.entries():
            self.add(entry)

    def add(self, entry: Entry) -> None:
        task = entry[3]
        self._live[task] = entry
        for host in task.near or (_NO_HOST,):
            local = self._by_host.get(host)
            if local is None:
                local = self._by_host[host] = _LocalTasks(task.queued_at)
                if task.near:
                    self._near.setdefault(host, {})[self._queue] = None
            heappush(local.heap, entry)
            local.size += 1
            local.seconds += task.seconds
            if task.fresh and task.near and self._by_rank:
                local.fresh.append((entry, self._hosts[host].written))

    def remove(self, entry: Entry) -> None:
        task = entry[3]
        del self._live[task]
        for host in task.near or (_NO_HOST,):
            local = self._by_host[host]
            local.size -= 1
            local.seconds -= task.seconds
            if not local.size:
                del self._by_host[host]
                if task.near:
                    del self._near[host][self._queue]
                    if not self._near[host]:
                        del self._near[host]

    def pick(self, host: HostState, own_first: bool) -> Entry:
        """The better of the host's own first task and the first that prefers no host, or else the queue's head.

        Priority goes before all of that.
        """
        head, own, free = self._queue.head, self._first(host.id), self._first(_NO_HOST)
        if own and own[0] == head[0] and (own_first or free is None or own < free):
            return self._still_cached(host, own) or own
        return free if free and free[0] == head[0] else head

    def _first(self, host: HostId) -> Entry | None:
        local = self._by_host.get(host)
        if local is None:
            return None
        while self._live.get(local.heap[0][3]) is not local.heap[0]:
            heappop(local.heap)
        return local.heap[0]

    def _still_cached(self, host: HostState, first: Entry) -> Entry | None:
        """The task with the newest inputs, if the host has so much to do that `first` can wait at no cost."""
        local = self._by_host[host.id]
        fresh = local.fresh
        while fresh and self._live.get(fresh[-1][0][3]) is not fresh[-1][0]:
            fresh.pop()
        if fresh and host.written - fresh[-1][1] > _CACHE_SHARE * (host.mem or 0):
            fresh.clear()
        if not fresh or fresh[-1][0][0] != first[0] or first[3].frees:
            return None
        return fresh[-1][0] if local.seconds / _slots(host, first) > 2 * first[3].rank else None

    def surplus(self) -> Entry | None:
        """A task to steal from a host that has more of them than it can start at once. The head is preferred."""
        head = self._queue.head
        if all(self._waves(host, head) > 1 for host in head[3].near):
            return head
        fullest = max((host for host in self._by_host if host != _NO_HOST), key=lambda host: self._waves(host, head))
        first = self._first(fullest)
        return first if first and first[0] == head[0] and self._waves(fullest, head) > 1 else None

    def waiting_since(self, task: TaskState) -> float:
        """Since when one of this task's hosts has had tasks waiting without a break."""
        return min((self._by_host[host].since for host in task.near), default=0.0)

    def _waves(self, number: HostId, entry: Entry) -> float:
        """How many times a host would have to fill its cores to run all its tasks."""
        host = self._hosts[number]
        if host.state != UP or host.on_probation:
            return 0 if host.is_arriving else inf
        return self._by_host[number].size / _slots(host, entry)


def _slots(host: HostState, entry: Entry) -> int:
    return max(1, host.total_cores // host.claim_of(entry[3].request))


class QueueChooser:
    """Chooses the queue that a host serves next, and keeps the reservations and the named limits."""

    def __init__(self, hosts: HostSet, ready: ReadyQueues, limits: dict[str, int]) -> None:
        self._hosts = hosts
        self._ready = ready
        self.limits = limits
        self.free_units = dict(limits)
        self.reserved: dict[HostState, ReadyQueue] = {}
        self.reserving_limits: list[ReadyQueue] = []
        self._seniority = count(1)
        self._turn = 0  # where in a long list of queues the next survey takes its sample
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
        if reserver := self.reserved.get(host):
            cores, mem, _ = host.room_beside(reserver.wanted_of(host))
            top = reserver.head[0]
        queues = self._ready.unbound if len(self._ready.unbound) <= _FEW_QUEUES else self._sample(host, into)
        for queue in self._ready.open_to(host, queues) if self._ready.near else queues:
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

    def _sample(self, host: HostState, into: Request | None) -> list[ReadyQueue]:
        """Of many queues: all up to the best that fits, those with a reservation, and a few others in turn.

        The others cannot be chosen now, but have to count that they are passed over, or they would never reserve.
        """
        unbound, queues = self._ready.unbound, []
        for queue in unbound:
            queues.append(queue)
            if self._admits(host, queue) and (queue.request == into or self.fits(host, queue)):
                break
        self._turn = self._turn + _FEW_QUEUES if self._turn + _FEW_QUEUES < len(unbound) else 0
        queues += unbound[self._turn : self._turn + _FEW_QUEUES]
        for queue in (*self.reserved.values(), *self.reserving_limits):
            if queue.size and queue.largest.nodes == 1 and not queue.largest.only:
                queues.append(queue)
        return list(dict.fromkeys(queues))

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
        reserver = self.reserved.get(host)
        return host.has_room(request, reserver.wanted_of(host) if reserver and _yields(queue, reserver) else None)

    def startable(self, queue: ReadyQueue) -> int:
        """How many of a queue's tasks the named limits would let start."""
        places = queue.size
        for name, units in queue.largest.uses:
            if units and name in self.limits:
                reservers = [reserver for reserver in self.reserving_limits if _yields(queue, reserver)]
                held = max((dict(reserver.largest.uses).get(name, 0) for reserver in reservers), default=0)
                places = min(places, max(0, self.free_units[name] - held) // units)
        return places

    def _pass_over(self, host: HostState, blocked: list[ReadyQueue], winner: Entry) -> bool:
        """Count a pass for each queue that is short of what the winner takes. True if one now reserves that."""
        taken, cores = winner[3].request, host.total_cores // CORE
        has_reservation = host in self.reserved
        sampled_every = max(1, len(self._ready.unbound) // _FEW_QUEUES)
        impatient: list[ReadyQueue] = []
        for queue in blocked:
            head = queue.head
            request = head[3].request
            if head[0] > winner[0] or ((has_reservation or queue.reserved_host) and not request.uses):
                continue
            if self._harms(host, queue, request, taken) and self._hosts.admits(host, request, queue.avoid):
                queue.passed_over += 1 if head < winner else sampled_every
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
            self._announce_units(queue.largest)
        queue.reserved_since, queue.reserved_host, queue.shares, queue.reserves_limits = 0, None, None, False

    def count_units(self, request: Request, sign: int) -> None:
        for name, units in request.uses:
            if name in self.limits:
                self.free_units[name] += sign * units
        if sign > 0:
            self._announce_units(request)

    def _announce_units(self, request: Request) -> None:
        for name, _ in request.uses:
            if name in self.limits:
                self._ready.announced.update(self._ready.using.get(name, ()))


def _standing(queue: ReadyQueue) -> tuple[float, float]:
    """Orders queues by priority, and then by the age of their reservations. Lower goes first."""
    return queue.head[0], queue.reserved_since or inf


def _yields(queue: ReadyQueue, reserver: ReadyQueue) -> bool:
    return _standing(reserver) < _standing(queue)


class GangScheduler:
    """Finds the hosts of multi-node tasks: all that a task needs at once, or none.

    Only one queue of gangs holds hosts back at a time, so no two can wait for each other. It does so from when its
    turn comes, and keeps the hosts that it has, so that single tasks cannot starve it. The queues take turns.
    """

    def __init__(self, hosts: HostSet, ready: ReadyQueues, chooser: QueueChooser) -> None:
        self._hosts = hosts
        self._ready = ready
        self._chooser = chooser

    def startable(self, best_single: float) -> Iterator[tuple[TaskState, Shares]]:
        """Dequeue and yield each task that can start now. The caller must send one before it asks for the next.

        `best_single` is minus the highest priority of a single task. A queue of a lower priority may only reserve.
        """
        while True:
            queues = list(self._ready.gangs.values())
            queues.sort(key=lambda queue: (queue.head[0], not queue.reserved_since, -queue.passed_over, queue.head))
            holder = None
            for queue in queues:
                may_start = queue.head[0] <= best_single and self._chooser.startable(queue)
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
