"""The ready tasks, in one line for each kind of request, so that choosing costs by kinds and not by tasks."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from math import frexp, inf, ldexp

from pwflow.core.host import Host
from pwflow.core.line import Key, LifoHrfLine, Line
from pwflow.core.pool import Pool
from pwflow.core.shelves import Entry, LinesByHost, Shelves
from pwflow.core.state import Node
from pwflow.graph.resources import Request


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
        if node.near and not line.shelves:
            line.shelves = Shelves(line, self.near, self._pool.by_id, by_rank=self._policy == "critical")
        if line.shelves:
            line.shelves.add(entry)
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
        if line.shelves:
            line.shelves.remove(entry)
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
