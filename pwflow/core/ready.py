"""The ready tasks, in one line for each kind of request, so that choosing costs by kinds and not by tasks."""

from __future__ import annotations

import heapq
from collections.abc import Callable

from pwflow.core.host import Host
from pwflow.core.state import Node
from pwflow.graph.resources import Request

Entry = tuple[float, float, int, Node]
"""Lower goes first. The third part is unique, so that nodes are never compared."""


class Line:
    """Tasks that ask for the same, but for a few percent of memory, and have failed on the same hosts."""

    def __init__(self, key: tuple[Request, frozenset[int]]) -> None:
        self.key = key
        self.avoid = key[1]
        self.size = 0
        self.largest = key[0]
        self.passed_over = 0
        self.reserved_host: Host | None = None
        self.reserves_limits = False
        self._heap: list[Entry] = []

    def push(self, entry: Entry) -> None:
        heapq.heappush(self._heap, entry)

    def head(self) -> Entry:
        return self._heap[0]

    def pop(self) -> Node:
        return heapq.heappop(self._heap)[3]


class _StagedLine(Line):
    """Last in, first out, until the deepest stage has no more tasks than there are cores; then that stage first.

    LIFO reads files while they are still cached, but on its own it leaves a stage's last tasks to run alone at the end.
    """

    def __init__(self, key: tuple[Request, frozenset[int]], cores: Callable[[], int]) -> None:
        super().__init__(key)
        self._cores = cores
        self._stages: dict[tuple[float, int], list[Entry]] = {}

    def push(self, entry: Entry) -> None:
        heapq.heappush(self._stages.setdefault((entry[3].priority, entry[3].depth), []), entry)

    def _stage(self) -> tuple[float, int]:
        deepest = max(self._stages)
        if len(self._stages[deepest]) <= self._cores():
            return deepest
        return min(self._stages, key=lambda stage: self._stages[stage][0])

    def head(self) -> Entry:
        return self._stages[self._stage()][0]

    def pop(self) -> Node:
        stage = self._stage()
        node = heapq.heappop(self._stages[stage])[3]
        if not self._stages[stage]:
            del self._stages[stage]
        return node


class ReadyQueue:
    def __init__(self, policy: str, cores: Callable[[], int]) -> None:
        self._policy = policy
        self._cores = cores
        self._arrivals = 0
        self.lines: dict[tuple[Request, frozenset[int]], Line] = {}

    def find(self, node: Node) -> Line | None:
        return self.lines.get(_key(node))

    def push(self, node: Node) -> None:
        key = _key(node)
        line = self.lines.get(key)
        if line is None:
            line = self.lines[key] = _StagedLine(key, self._cores) if self._policy == "lifo-hrf" else Line(key)
        if node.request.mem > line.largest.mem:
            line.largest = node.request
        self._arrivals += 1
        if self._policy == "critical":
            order = -node.rank
        else:
            order = self._arrivals if self._policy == "fifo" else -self._arrivals
        line.push((-node.priority, order, node.id, node))
        line.size += 1

    def pop(self, line: Line) -> Node:
        line.size -= 1
        if not line.size:
            del self.lines[line.key]
        return line.pop()


def _key(node: Node) -> tuple[Request, frozenset[int]]:
    request = node.request
    if request.mem:  # computed sizes would give every task a line of its own
        dropped = max(0, request.mem.bit_length() - 4)
        request = request._replace(mem=request.mem >> dropped << dropped)
    return request, node.avoid
