"""The run's hosts as a whole: which of them could take a request, and which a task that has failed should go to."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator

from pwflow.core.host import UP, Host
from pwflow.graph.resources import CORE, Request


class Pool:
    def __init__(self, hosts: list[Host]) -> None:
        self.hosts = hosts
        self.cores = 0
        """Whole cores on the hosts that are up."""
        self.is_exhausted = False
        """No host for ordinary tasks is worth waiting for."""
        self._memories: list[int] = []
        self._suited: dict[object, list[Host]] = {}

    def recount(self) -> None:
        self.cores = sum(host.total_cores for host in self.hosts if host.state == UP) // CORE
        self.is_exhausted = not any(host.is_expected and not host.only_local_tasks for host in self.hosts)
        self._memories = sorted({host.mem or 0 for host in self.hosts})

    def too_small_for(self, mem: int) -> int:
        """A number that is the same for two sizes if every host could hold both or neither."""
        return bisect_left(self._memories, mem)

    def suited(self, request: Request) -> list[Host]:
        """The hosts with the right name and labels, whatever their size and state."""
        key = request.allow, request.deny, request.labels, request.local
        hosts = self._suited.get(key)
        if hosts is None:
            hosts = self._suited[key] = [host for host in self.hosts if not host.is_ruled_out(request)]
        return hosts

    def able(self, request: Request) -> Iterator[Host]:
        """The hosts, present or expected, that could run it."""
        return (host for host in self.suited(request) if host.is_expected and not host.lacks(request))

    def has_alternative(self, request: Request, avoid: frozenset[int]) -> bool:
        return any(host.id not in avoid for host in self.able(request))

    def admits(self, host: Host, request: Request, avoid: frozenset[int]) -> bool:
        """Whether a task that has failed on `avoid` should run there, given room."""
        if host.lacks(request):
            return False
        if not avoid:
            return not host.on_probation
        if host.id in avoid:
            return not self.has_alternative(request, avoid)
        # Bad hosts are always free, so they would get all of each other's retries.
        return not host.is_suspect or not any(
            other.state == UP and not other.is_suspect and other.id not in avoid for other in self.able(request)
        )
