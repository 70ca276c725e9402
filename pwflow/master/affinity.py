"""Tells the core which hosts hold each ready task's inputs, and tells it again when that changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pwflow.core import messages as m
from pwflow.core.state import READY, Node
from pwflow.graph.frontend import FrontEnd, Read
from pwflow.locality.nearness import Holdings, HostsOf, Strays, tally

Near = tuple[tuple[int, int], ...]

_LONG_LIST = 256
_GATHERING = 0.02
_NO_INPUTS = Holdings({}, 0, False)


class Affinity:
    def __init__(
        self,
        front: FrontEnd,
        hosts_of: HostsOf,
        may_change: bool,
        later: Callable[[float, Callable[[], object]], object],
        post: Callable[[m.Event], object],
    ) -> None:
        self._front = front
        self._hosts_of = hosts_of
        self._may_change = may_change
        self._later = later
        self._post = post
        self.new_files: set[str] = set()
        self.strays = Strays()
        self._told: dict[Node, Near] = {}
        """For the tasks that have yet to start."""
        self._readers: dict[str, list[Node]] = {}
        self._to_review: dict[Node, None] = {}
        self._long: dict[int, tuple[Sequence[Read], Holdings]] = {}
        """By the id of a list that many tasks share, which is kept so that the id stays its own."""

    def tally(self, node: Node) -> Holdings:
        reads = self._front.reads(node.task)
        if len(reads) <= _LONG_LIST:
            return tally(reads, self._hosts_of, self.new_files) if reads else _NO_INPUTS
        if id(reads) not in self._long:
            if len(self._long) > _LONG_LIST:
                self._long.clear()
            self._long[id(reads)] = reads, tally(reads, self._hosts_of, self.new_files)
        return self._long[id(reads)][1]

    def of(self, node: Node) -> tuple[Near, bool]:
        """For a task that has to run: `near` and `fresh`, as the core takes them."""
        found = self.tally(node)
        near = _near(found) if found.by_host else ()
        if node.home is not None:
            self.strays.follow(node, dict(near))
        if self._may_change and len(reads := self._front.reads(node.task)) <= _LONG_LIST:
            self._told[node] = near
            for path, _, _ in reads:
                self._readers.setdefault(path, []).append(node)
        return near, found.is_fresh

    def started(self, node: Node, host: int) -> None:
        self.strays.ran_on(node, host)
        self._told.pop(node, None)

    def files_moved(self, paths: list[str] | None) -> None:
        """With None, any may have."""
        self._long.clear()
        was_due = bool(self._to_review)
        if paths is None:
            self._to_review = dict.fromkeys(self._told)
        for path in paths or ():
            if path in self._readers:
                self._readers[path] = [node for node in self._readers[path] if node in self._told]
                self._to_review.update(dict.fromkeys(self._readers[path]))
        if self._to_review and not was_due:
            self._later(_GATHERING, self._review)

    def _review(self) -> None:
        nodes, self._to_review = self._to_review, {}
        for node in nodes:
            if node.state == READY and node in self._told and (near := _near(self.tally(node))) != self._told[node]:
                self._told[node] = near
                self._post(m.Moved(node, near))


def _near(found: Holdings) -> Near:
    """The master's folder, under staged storage, is no host to prefer: every file comes to it in the end."""
    return tuple(sorted(pair for pair in found.by_host.items() if pair[0] >= 0))
