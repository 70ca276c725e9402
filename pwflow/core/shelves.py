"""An index into one line of ready tasks, by the hosts that hold their inputs.

A task is on the shelf of each of its hosts, or on nobody's. When it is taken, it stays on the others until it comes up.
"""

from __future__ import annotations

from heapq import heappop, heappush
from math import inf
from typing import TYPE_CHECKING

from pwflow.core.host import UP, Host
from pwflow.core.state import Node

if TYPE_CHECKING:
    from pwflow.core.line import Line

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


class Shelves:
    def __init__(self, line: Line, index: LinesByHost, hosts: list[Host], by_rank: bool) -> None:
        self._line = line
        self._index = index
        self._hosts = hosts
        self._by_rank = by_rank
        self._shelves: dict[int, _Shelf] = {}
        self._live: dict[Node, Entry] = {}
        for entry in line.entries():
            self.add(entry)

    def add(self, entry: Entry) -> None:
        node = entry[3]
        self._live[node] = entry
        for number in node.near or _NOBODY:
            shelf = self._shelves.get(number)
            if shelf is None:
                shelf = self._shelves[number] = _Shelf(node.queued_at)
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
            shelf = self._shelves[number]
            shelf.size -= 1
            shelf.seconds -= node.seconds
            if not shelf.size:
                del self._shelves[number]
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
        shelf = self._shelves.get(number)
        if shelf is None:
            return None
        while self._live.get(shelf.heap[0][3]) is not shelf.heap[0]:
            heappop(shelf.heap)
        return shelf.heap[0]

    def _still_cached(self, host: Host, first: Entry) -> Entry | None:
        """The task with the newest inputs, if the host has so much to do that `first` can wait at no cost."""
        shelf = self._shelves[host.id]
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
        fullest = max((number for number in self._shelves if number >= 0), key=lambda number: self._waves(number, head))
        first = self._first(fullest)
        return first if first and first[0] == head[0] and self._waves(fullest, head) > 1 else None

    def waiting_since(self, node: Node) -> float:
        """Since when a host of this task has had a queue without a break."""
        return min((self._shelves[number].since for number in node.near), default=0.0)

    def _waves(self, number: int, entry: Entry) -> float:
        host = self._hosts[number]
        if host.state != UP or host.on_probation:
            return 0 if host.is_arriving else inf
        return self._shelves[number].size / _places(host, entry)


def _places(host: Host, entry: Entry) -> int:
    return max(1, host.total_cores // host.claim_of(entry[3].request))
