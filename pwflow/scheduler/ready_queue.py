"""The ready tasks, in one queue for each kind of request, so that choosing costs by kinds and not by tasks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import chain
from math import frexp, inf, ldexp

from pwflow.model.resources import Request
from pwflow.scheduler.graph import Entry, TaskState
from pwflow.scheduler.hosts import HostSet
from pwflow.scheduler.messages import HostId
from pwflow.scheduler.state import UP, HostState

QueueKey = tuple[Request, frozenset[HostId]]
QueuesByHost = dict[HostId, dict["ReadyQueue", None]]

_NO_HOST = -1
_CACHE_SHARE = 0.5


class ReadyQueue:
    """Tasks that ask for the same, but for a few percent of memory or time, and have failed on the same hosts."""

    def __init__(self, key: QueueKey, first: Entry) -> None:
        self.key = key
        self.largest, self.avoid = key
        self.head = first
        self.size = 0
        self.heap: list[Entry] = []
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
        return [entry for entry in self.heap if id(entry) not in self.removed]


class ReadyQueues:
    def __init__(self, order: str, hosts: HostSet) -> None:
        self._order = order
        self._hosts = hosts
        self._arrivals = 0
        self.singles: dict[QueueKey, ReadyQueue] = {}  # the queues of tasks that need one host
        self.gangs: dict[QueueKey, ReadyQueue] = {}
        self._unbound: dict[ReadyQueue, None] = {}  # the single queues whose tasks may be stolen
        self.near: QueuesByHost = {}  # for each host, the queues with tasks whose inputs it holds
        self.announced: dict[ReadyQueue, None] = {}  # the queues that may suit a host which found nothing before

    def all(self) -> list[ReadyQueue]:
        return [*self.singles.values(), *self.gangs.values()]

    def open_to(self, host: HostState) -> Iterable[ReadyQueue]:
        """Tasks that may not be stolen have a queue for each set of hosts, which no other host has to look at."""
        if len(self._unbound) == len(self.singles):
            return self._unbound
        return chain(self._unbound, (queue for queue in self.near.get(host.id, ()) if queue.largest.only))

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
        heappush(queue.heap, entry)
        queue.size += 1
        if queue.stages or queue.heap[0] is not queue.head:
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
            self._unbound[queue] = None
        return queue

    def pop(self, queue: ReadyQueue, entry: Entry) -> TaskState:
        if entry is queue.heap[0]:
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
        else:
            del (self.singles if queue.largest.nodes == 1 else self.gangs)[queue.key]
            self._unbound.pop(queue, None)
            self.announced.pop(queue, None)
        return entry[3]

    def find_head(self, queue: ReadyQueue) -> None:
        """Announce the queue if its new head may suit a host that the old one did not."""
        before, heap, hosts = queue.head, queue.heap, self._hosts
        while queue.removed and id(heap[0]) in queue.removed:
            queue.removed.remove(id(heappop(heap)))
        head = queue.head = (queue.stages and queue.stages.due(hosts.cores)) or heap[0]
        old, new = before[3].request, head[3].request
        is_other_size = old.mem and hosts.size_class(old.mem) != hosts.size_class(new.mem)
        if head[0] < before[0] or is_other_size or new.time < old.time:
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
