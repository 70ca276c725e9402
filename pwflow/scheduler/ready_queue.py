"""The ready tasks, in one line for each kind of request, so that choosing costs by kinds and not by tasks."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import chain
from math import frexp, inf, ldexp

from pwflow.model.resources import Request
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.state import UP, Host, Node

# An index into one line of ready tasks, by the hosts that hold their inputs.
#
# A task is on the shelf of each of its hosts, or on nobody's. When it is taken, it stays on the others until it comes
# up.


Entry = tuple[float, float, int, Node]
"""Lower goes first. The third part is unique, so that nodes are never compared."""
LinesByHost = dict[int, dict["Line", None]]

_NOBODY = (-1,)
_CACHE_SHARE = 0.5


class _Shelf:
    def __init__(self, since: float) -> None:
        self.since = since
        self.heap: list[Entry] = []
        self.fresh: list[tuple[Entry, int]] = []
        """Newest last, each with what its host had written by then."""
        self.size = 0
        self.seconds = 0.0


class LocalityIndex:
    def __init__(self, line: Line, index: LinesByHost, hosts: list[Host], by_rank: bool) -> None:
        self._line = line
        self._index = index
        self._hosts = hosts
        self._by_rank = by_rank
        self._locality_index: dict[int, _Shelf] = {}
        self._live: dict[Node, Entry] = {}
        for entry in line.entries():
            self.add(entry)

    def add(self, entry: Entry) -> None:
        node = entry[3]
        self._live[node] = entry
        for number in node.near or _NOBODY:
            shelf = self._locality_index.get(number)
            if shelf is None:
                shelf = self._locality_index[number] = _Shelf(node.queued_at)
                if node.near:
                    self._index.setdefault(number, {})[self._line] = None
            heappush(shelf.heap, entry)
            shelf.size += 1
            shelf.seconds += node.seconds
            if node.fresh and node.near and self._by_rank:
                shelf.fresh.append((entry, self._hosts[number].written))

    def remove(self, entry: Entry) -> None:
        node = entry[3]
        del self._live[node]
        for number in node.near or _NOBODY:
            shelf = self._locality_index[number]
            shelf.size -= 1
            shelf.seconds -= node.seconds
            if not shelf.size:
                del self._locality_index[number]
                if node.near:
                    del self._index[number][self._line]
                    if not self._index[number]:
                        del self._index[number]

    def pick(self, host: Host, own_first: bool) -> Entry:
        """The better of the host's own and nobody's, else the line's head. Priority goes before all of that."""
        head, own, free = self._line.head, self._first(host.id), self._first(_NOBODY[0])
        if own and own[0] == head[0] and (own_first or free is None or own < free):
            return self._still_cached(host, own) or own
        return free if free and free[0] == head[0] else head

    def _first(self, number: int) -> Entry | None:
        shelf = self._locality_index.get(number)
        if shelf is None:
            return None
        while self._live.get(shelf.heap[0][3]) is not shelf.heap[0]:
            heappop(shelf.heap)
        return shelf.heap[0]

    def _still_cached(self, host: Host, first: Entry) -> Entry | None:
        """The task with the newest inputs, if the host has so much to do that `first` can wait at no cost."""
        shelf = self._locality_index[host.id]
        fresh = shelf.fresh
        while fresh and self._live.get(fresh[-1][0][3]) is not fresh[-1][0]:
            fresh.pop()
        if fresh and host.written - fresh[-1][1] > _CACHE_SHARE * (host.mem or 0):
            fresh.clear()
        if not fresh or fresh[-1][0][0] != first[0] or first[3].frees:
            return None
        return fresh[-1][0] if shelf.seconds / _places(host, first) > 2 * first[3].rank else None

    def surplus(self) -> Entry | None:
        """A task to steal, from a host that has more of them than it starts in one wave: the head, if that is one."""
        head = self._line.head
        if all(self._waves(number, head) > 1 for number in head[3].near):
            return head
        fullest = max(
            (number for number in self._locality_index if number >= 0), key=lambda number: self._waves(number, head)
        )
        first = self._first(fullest)
        return first if first and first[0] == head[0] and self._waves(fullest, head) > 1 else None

    def waiting_since(self, node: Node) -> float:
        """Since when a host of this task has had a queue without a break."""
        return min((self._locality_index[number].since for number in node.near), default=0.0)

    def _waves(self, number: int, entry: Entry) -> float:
        host = self._hosts[number]
        if host.state != UP or host.on_probation:
            return 0 if host.is_arriving else inf
        return self._locality_index[number].size / _places(host, entry)


def _places(host: Host, entry: Entry) -> int:
    return max(1, host.total_cores // host.claim_of(entry[3].request))


# The ready tasks of one kind, in the order in which they are to run.


Key = tuple[Request, frozenset[int]]


class Line:
    """Tasks that ask for the same, but for a few percent of memory or time, and have failed on the same hosts."""

    head: Entry
    locality_index: LocalityIndex | None = None
    """Once any of its tasks has had a host to prefer."""
    shares: dict[Host, Request] | None = None
    """Of a gang: what it has reserved on each host."""
    hosts_wasted = 0
    """Of a gang: allocations that have come and gone unused since it was last served."""

    def __init__(self, key: Key) -> None:
        self.key = key
        self.largest, self.avoid = key
        self.size = 0
        self.passed_over = 0
        self.reserved_since = 0
        """Zero, or its place in the order in which lines have made reservations."""
        self.reserved_host: Host | None = None
        self.reserves_limits = False
        self.heap: list[Entry] = []
        self._left: set[int] = set()
        """The identities of entries that were taken from below the top. They are dropped when they come up."""

    @property
    def request(self) -> Request:
        return self.head[3].request

    def wanted_of(self, host: Host) -> Request:
        """What it waits for on a host that it has reserved."""
        return self.shares[host] if self.shares else self.head[3].request

    def entries(self) -> list[Entry]:
        return [entry for entry in self.heap if id(entry) not in self._left]

    def push(self, entry: Entry) -> None:
        heappush(self.heap, entry)

    def pop(self, entry: Entry) -> None:
        if entry is self.heap[0]:
            heappop(self.heap)
        else:
            self._left.add(id(entry))

    def find_head(self) -> None:
        while self._left and id(self.heap[0]) in self._left:
            self._left.remove(id(heappop(self.heap)))
        self.head = self.heap[0]


class LifoHrfLine(Line):
    """Last in, first out, until the deepest stage has no more tasks than there are cores; then that stage first.

    LIFO reads files while they are still cached, but on its own it leaves a stage's last tasks to run alone at the end.
    """

    def __init__(self, key: Key, pool: Pool) -> None:
        super().__init__(key)
        self._pool = pool
        self._stacks: dict[tuple[float, int], OrderedDict[Node, Entry]] = {}
        self._stages: list[tuple[float, int]] = []

    def push(self, entry: Entry) -> None:
        super().push(entry)
        stage = entry[0], -entry[3].depth
        if stage not in self._stacks:
            self._stacks[stage] = OrderedDict()
            heappush(self._stages, stage)
        self._stacks[stage][entry[3]] = entry

    def pop(self, entry: Entry) -> None:
        super().pop(entry)
        del self._stacks[entry[0], -entry[3].depth][entry[3]]

    def find_head(self) -> None:
        super().find_head()
        while not self._stacks[self._stages[0]]:
            del self._stacks[heappop(self._stages)]
        deepest = self._stacks[self._stages[0]]
        if len(deepest) <= self._pool.cores:
            self.head = next(reversed(deepest.values()))


class ReadyQueue:
    def __init__(self, policy: str, pool: Pool) -> None:
        self._policy = policy
        self._pool = pool
        self._arrivals = 0
        self.lines: dict[Key, Line] = {}
        """Of tasks for one host."""
        self.gangs: dict[Key, Line] = {}
        self._unbound: dict[Line, None] = {}
        self.near: LinesByHost = {}
        """The lines that have tasks whose inputs a host holds."""
        self.news: dict[Line, None] = {}
        """Lines that may suit a host which found nothing to take when it last looked."""

    def all_lines(self) -> list[Line]:
        return [*self.lines.values(), *self.gangs.values()]

    def open_to(self, host: Host) -> Iterable[Line]:
        """Tasks that may not be stolen have a line for each place, and no other host has to look at that."""
        if len(self._unbound) == len(self.lines):
            return self._unbound
        return chain(self._unbound, (line for line in self.near.get(host.id, ()) if line.largest.only))

    def find(self, node: Node) -> Line | None:
        return (self.lines if node.request.nodes == 1 else self.gangs).get(_key(node.request, node.avoid))

    def plain_line(self, request: Request) -> Line | None:
        """The line of the tasks that have failed nowhere."""
        return self.lines.get(_key(request, frozenset()))

    def push(self, node: Node) -> Line:
        self._arrivals += 1
        if node.avoid:
            order = -inf  # a host may be idle until this shows whether it is to blame
        elif self._policy == "critical":
            order = -node.rank
        else:
            order = self._arrivals if self._policy == "fifo" else -self._arrivals
        entry = node.entry = -node.priority, order, node.id, node
        request = node.request
        key = _key(request, node.avoid)
        line = (self.lines if request.nodes == 1 else self.gangs).get(key) or self._open(key, entry)
        if request.mem > line.largest.mem:
            line.largest = line.largest._replace(mem=request.mem)
        if request.time > line.largest.time:
            line.largest = line.largest._replace(time=request.time)
        if node.near and not line.locality_index:
            line.locality_index = LocalityIndex(line, self.near, self._pool.by_id, by_rank=self._policy == "critical")
        if line.locality_index:
            line.locality_index.add(entry)
        line.push(entry)
        line.size += 1
        self.find_head(line)
        return line

    def _open(self, key: Key, entry: Entry) -> Line:
        request, avoid = key
        line = LifoHrfLine(key, self._pool) if self._policy == "lifo-hrf" and not avoid else Line(key)
        line.head = entry
        if request.nodes > 1:
            self.gangs[key] = line
            return line
        self.lines[key] = line
        self.news[line] = None
        if not request.only:
            self._unbound[line] = None
        return line

    def pop(self, line: Line, entry: Entry) -> Node:
        line.pop(entry)
        line.size -= 1
        if line.locality_index:
            line.locality_index.remove(entry)
        if line.size:
            self.find_head(line)
        else:
            del (self.lines if line.largest.nodes == 1 else self.gangs)[line.key]
            self._unbound.pop(line, None)
            self.news.pop(line, None)
        return entry[3]

    def find_head(self, line: Line) -> None:
        before = line.head
        line.find_head()
        request, too_small_for = before[3].request, self._pool.too_small_for
        if (
            line.head[0] < before[0]
            or (request.mem and too_small_for(request.mem) != too_small_for(line.request.mem))
            or (request.time and line.request.time < request.time)
        ):
            self.announce(line)

    def announce(self, line: Line) -> None:
        if line.largest.nodes == 1:
            self.news[line] = None


def _key(request: Request, avoid: frozenset[int]) -> Key:
    """Computed sizes and times would give every task a line of its own, so only their first four bits count."""
    if request.mem:
        dropped = max(0, request.mem.bit_length() - 4)
        request = Request(request.cores, request.mem >> dropped << dropped, *request[2:])
    if request.time:
        fraction, exponent = frexp(request.time)
        request = request._replace(time=ldexp(int(fraction * 16), exponent - 4))
    return request, avoid
