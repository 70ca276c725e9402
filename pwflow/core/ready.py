"""The ready tasks, in one line for each kind of request, so that choosing costs by kinds and not by tasks."""

from __future__ import annotations

from heapq import heappop, heappush
from math import inf

from pwflow.core.host import Host
from pwflow.core.pool import Pool
from pwflow.core.state import Node
from pwflow.graph.resources import Request

Entry = tuple[float, float, int, Node]
"""Lower goes first. The third part is unique, so that nodes are never compared."""
Key = tuple[Request, frozenset[int]]


class Line:
    """Tasks that ask for the same, but for a few percent of memory, and have failed on the same hosts."""

    head: Entry

    def __init__(self, key: Key) -> None:
        self.key = key
        self.largest, self.avoid = key
        self.size = 0
        self.passed_over = 0
        self.reserved_since = 0
        """Zero, or its place in the order in which lines have made reservations."""
        self.reserved_host: Host | None = None
        self.reserves_limits = False
        self._heap: list[Entry] = []

    @property
    def request(self) -> Request:
        return self.head[3].request

    def push(self, entry: Entry) -> None:
        heappush(self._heap, entry)

    def pop(self) -> None:
        heappop(self._heap)

    def find_head(self) -> None:
        self.head = self._heap[0]


class _StagedLine(Line):
    """Last in, first out, until the deepest stage has no more tasks than there are cores; then that stage first.

    LIFO reads files while they are still cached, but on its own it leaves a stage's last tasks to run alone at the end.
    """

    def __init__(self, key: Key, pool: Pool) -> None:
        super().__init__(key)
        self._pool = pool
        self._stacks: dict[tuple[float, int], list[Entry]] = {}
        # Both heaps drop what has left only when it comes to the top.
        self._stages: list[tuple[float, int]] = []
        self._left: set[float] = set()

    def push(self, entry: Entry) -> None:
        super().push(entry)
        stage = entry[0], -entry[3].depth
        if stage not in self._stacks:
            self._stacks[stage] = []
            heappush(self._stages, stage)
        self._stacks[stage].append(entry)

    def pop(self) -> None:
        self._stacks[self.head[0], -self.head[3].depth].pop()
        self._left.add(self.head[1])

    def find_head(self) -> None:
        while self._heap[0][1] in self._left:
            self._left.remove(heappop(self._heap)[1])
        while not self._stacks[self._stages[0]]:
            del self._stacks[heappop(self._stages)]
        deepest = self._stacks[self._stages[0]]
        self.head = deepest[-1] if len(deepest) <= self._pool.cores else self._heap[0]


class ReadyQueue:
    def __init__(self, policy: str, pool: Pool) -> None:
        self._policy = policy
        self._pool = pool
        self._arrivals = 0
        self.lines: dict[Key, Line] = {}
        self.news: dict[Line, None] = {}
        """Lines that may suit a host which found nothing to take when it last looked."""

    def find(self, node: Node) -> Line | None:
        return self.lines.get(_key(node.request, node.avoid))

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
        entry = -node.priority, order, node.id, node
        key = _key(node.request, node.avoid)
        line = self.lines.get(key)
        if line is None:
            is_staged = self._policy == "lifo-hrf" and not node.avoid
            line = self.lines[key] = _StagedLine(key, self._pool) if is_staged else Line(key)
            line.head = entry
            self.news[line] = None
        if node.request.mem > line.largest.mem:
            line.largest = node.request
        line.push(entry)
        line.size += 1
        self.find_head(line)
        return line

    def pop(self, line: Line) -> Node:
        node = line.head[3]
        line.pop()
        line.size -= 1
        if line.size:
            self.find_head(line)
        else:
            del self.lines[line.key]
            self.news.pop(line, None)
        return node

    def find_head(self, line: Line) -> None:
        before = line.head
        line.find_head()
        mem, too_small_for = before[3].request.mem, self._pool.too_small_for
        if line.head[0] < before[0] or (mem and too_small_for(mem) != too_small_for(line.request.mem)):
            self.news[line] = None


def _key(request: Request, avoid: frozenset[int]) -> Key:
    if request.mem:  # computed sizes would give every task a line of its own
        dropped = max(0, request.mem.bit_length() - 4)
        request = Request(request.cores, request.mem >> dropped << dropped, *request[2:])
    return request, avoid
