"""The ready tasks of one kind, in the order in which they are to run."""

from __future__ import annotations

from collections import OrderedDict
from heapq import heappop, heappush

from pwflow.core.host import Host
from pwflow.core.pool import Pool
from pwflow.core.shelves import Entry, Shelves
from pwflow.core.state import Node
from pwflow.graph.resources import Request

Key = tuple[Request, frozenset[int]]


class Line:
    """Tasks that ask for the same, but for a few percent of memory or time, and have failed on the same hosts."""

    head: Entry
    shelves: Shelves | None = None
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
