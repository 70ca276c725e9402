"""Adds up a task's input bytes by the hosts that hold them, and keeps a partition in step with those."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from math import inf
from typing import NamedTuple

from pwflow.model.frontend import Read
from pwflow.scheduler.state import Node

HostsOf = Callable[[str, "str | None"], "Collection[int] | None"]


class Holdings(NamedTuple):
    by_host: dict[int, int]
    known: int
    """The bytes of the inputs whose hosts are known."""
    is_fresh: bool
    """Most of them were written in this run."""


def tally(reads: Sequence[Read], hosts_of: HostsOf, new_files: Container[str]) -> Holdings:
    by_host: dict[int, int] = {}
    known = fresh = 0
    for path, size, writer in reads:
        hosts = hosts_of(path, writer) if size else None
        if hosts is not None:
            known += size
            fresh += size * (path in new_files)
            for host in hosts:
                by_host[host] = by_host.get(host, 0) + size
    return Holdings(by_host, known, 2 * fresh > known)


class Strays:
    """Tasks that ran elsewhere than a partition had planned. Their readers' places were chosen to match the plan."""

    def __init__(self) -> None:
        self._strays: set[Node] = set()
        self.stakes: dict[Node, float] = {}
        """A first task leaves its home for a host that holds over so many more bytes of its inputs."""

    def ran_on(self, node: Node, host: int) -> None:
        if node.home not in (None, host):
            self._strays.add(node)

    def follow(self, node: Node, by_host: dict[int, int]) -> None:
        """Move the home of a stray's reader, or of a task with heavy sources, to where most of its bytes are."""
        if node.home is not None and by_host:
            stake = self.stakes.get(node, inf) if self._strays.isdisjoint(node.deps) else 0
            best = max(by_host, key=by_host.__getitem__)
            if by_host[best] > by_host.get(node.home, 0) + stake:
                node.home = best
                self._strays.add(node)
