"""Adds up a task's input bytes by the hosts that hold them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence
from typing import NamedTuple

from pwflow.model.frontend import Read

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
