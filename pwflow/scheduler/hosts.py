"""The run's hosts as a whole: which of them could take a request, and which a task that has failed should go to."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from itertools import islice
from math import inf

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.resources import CORE, Request
from pwflow.scheduler.state import LEAVING, RETIRED, UP, Host, Prospect, line_up


class Pool:
    def __init__(self, hosts: list[Host]) -> None:
        self.by_id = hosts
        self.hosts = list(hosts)
        """Without those that came and went during the run, of which there may be thousands."""
        self.departed: deque[Host] = deque(maxlen=5)
        self.prospects: list[Prospect] = []
        self.now = 0.0
        """As of the last Tick."""
        self.began_at = inf
        self.is_timed = False
        """Some host has an end, or will have."""
        self.cores = 0
        """Whole cores on the hosts that are up."""
        self.is_exhausted = False
        """No host for ordinary tasks is worth waiting for."""
        self._memories: list[int] = []
        self._suited: dict[object, list[Host]] = {}

    def add(self, host: Host) -> None:
        assert host.id == len(self.by_id)
        host.is_added = True
        self.by_id.append(host)
        self.hosts.append(host)
        self._suited.clear()

    def forget(self, host: Host) -> None:
        self.hosts.remove(host)
        self.departed.append(host)
        self._suited.clear()

    def recount(self) -> None:
        self.cores = sum(host.total_cores for host in self.hosts if host.state == UP) // CORE
        expected = (host for host in self.hosts if host.is_expected and not host.only_local_tasks)
        self.is_exhausted = not (self.prospects or any(expected))
        self._memories = sorted({host.mem or 0 for host in self.hosts})

    def too_small_for(self, mem: int) -> int:
        """A number that is the same for two sizes if every host could hold both or neither."""
        return bisect_left(self._memories, mem)

    def suited(self, request: Request) -> list[Host]:
        """The hosts with the right name and labels, whatever their size and state."""
        if request.only:
            return [self.by_id[number] for number in request.only]
        key = request.allow, request.deny, request.labels, request.local
        hosts = self._suited.get(key)
        if hosts is None:
            hosts = self._suited[key] = [host for host in self.hosts if not host.is_ruled_out(request)]
        return hosts

    def able(self, request: Request, in_time: bool = True) -> Iterator[Host]:
        """The hosts, up or being reached, that could run it. With `in_time`, only if they have time enough left."""
        hosts = (host for host in self.suited(request) if host.is_expected and not host.lacks(request))
        return (host for host in hosts if self.has_time(host, request)) if request.time and in_time else hosts

    def has_time(self, host: Host, request: Request) -> bool:
        return not request.time or request.time <= host.ends_at - self.now

    def hopes(self, request: Request) -> list[Prospect]:
        return [prospect for prospect in self.prospects if not prospect.lacks(request)]

    def can_run(self, request: Request, in_time: bool = True) -> bool:
        """On the hosts that there are, or that may come."""
        if request.nodes == 1:
            return any(self.able(request, in_time)) or bool(self.hopes(request))
        firsts, others = (list(islice(self.grants(request.share(rank), in_time), request.nodes)) for rank in (0, 1))
        return line_up(firsts, others, request.nodes) is not None

    def grants(self, share: Request, in_time: bool = True) -> Iterator[object]:
        """One token for each host that a member of a gang could have at the same time as the others."""
        hopes = self.hopes(share)
        yield from (host for host in self.able(share, in_time) if host.origin not in hopes)
        for prospect in hopes:
            yield from ((prospect, number) for number in range(prospect.most or share.nodes))

    def has_alternative(self, request: Request, avoid: frozenset[int]) -> bool:
        return any(host.id not in avoid for host in self.able(request))

    def admits(self, host: Host, request: Request, avoid: frozenset[int]) -> bool:
        """Whether a task that has failed on `avoid` should run there, given room."""
        if host.lacks(request) or (request.time and not self.has_time(host, request)):
            return False
        if host.awaited_software and request.software_env in host.awaited_software:
            return False
        if not avoid:
            return not host.on_probation
        if host.id in avoid:
            return not self.has_alternative(request, avoid)
        # Bad hosts are always free, so they would get all of each other's retries.
        return not host.is_suspect or not any(
            other.state == UP and not other.is_suspect and other.id not in avoid for other in self.able(request)
        )


# Why a request can never be met, in words.


def why_unfit(request: Request, pool: Pool, limits: dict[str, int], in_time: bool) -> str | None:
    """None if some host, present or expected, could run it. Without `in_time`, their ends do not count."""
    for name, units in request.uses:
        if units > limits.get(name, units):
            return f"it uses {units} of '{name}', and the limit is {limits[name]}"
    if pool.can_run(request, in_time):
        return None
    if request.nodes == 1:
        return _why_no_host(request, pool)
    first, other = request.share(0), request.share(1)
    if not any(pool.grants(first)):
        return ("for its first member, " if request.first else "") + _why_no_host(first, pool)
    grants = len(list(pool.grants(other)))
    if request.first and grants == request.nodes - 1:
        return f"it needs {request.nodes} hosts at once, and the one that suits its first member is needed for another"
    found = f"it needs {request.nodes} hosts at once, and {count(grants, 'host')} can take part"
    reasons = _reasons(other, pool)
    return found + ": " * bool(reasons) + reasons


def _why_no_host(request: Request, pool: Pool) -> str:
    gone = [host for host in (*pool.hosts, *pool.departed) if not (host.lacks(request) or host.is_expected)]
    if gone and not (pool.prospects or any(pool.able(request, in_time=False))):
        return "no host that can run it is left: " + ", ".join(f"{host.name} ({_fate(host)})" for host in gone[:5])
    return "no host can run it: " + (_reasons(request, pool) or "none is left")


def _fate(host: Host) -> str:
    return "retired" if host.state == RETIRED else "leaving" if host.state == LEAVING else "lost"


def _reasons(request: Request, pool: Pool) -> str:
    by_lack: dict[str | None, list[Host]] = {}
    for host in (*pool.hosts, *pool.prospects):
        lack = host.lacks(request) or (
            "gone" if not host.is_expected else None if pool.has_time(host, request) else "end"
        )
        by_lack.setdefault(lack, []).append(host)
    return "; ".join(
        _explain(lack, request, these, pool.now) for lack, these in by_lack.items() if lack and lack != "local"
    )


def _examples(host: Host) -> list[Host]:
    return list(host.samples) if isinstance(host, Prospect) and host.samples else [host]


def _explain(lack: str, request: Request, hosts: list[Host], now: float) -> str:
    names = ", ".join(host.name for host in hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
    if lack == "gone":
        return f"{names} can no longer be used"
    if lack == "end":
        left = show_duration(max(0, max(host.ends_at for host in hosts) - now))
        return (
            f"it needs {show_duration(request.time)} and has no checkpoint, and the most time left on {names} is {left}"
        )
    if lack == "time":
        life = show_duration(max(host.longest_life for host in hosts if isinstance(host, Prospect)))
        return (
            f"it needs {show_duration(request.time)} and has no checkpoint, and an allocation of {names} gives {life}"
        )
    hosts = [sample for host in hosts for sample in _examples(host)]
    if lack == "allow":
        return f"allow={list(request.allow)} does not name {names}"
    if lack == "deny":
        return f"deny={list(request.deny)} names {names}"
    if lack == "labels":
        return f"it needs labels={sorted(request.labels)}, which is not true of {names}"
    if lack == "cores":
        asked, most = f"{request.cores / CORE:g} cores", str(max(host.cores or 0 for host in hosts) // CORE)
    elif lack == "mem":
        asked, most = f"{show_size(request.mem)} of memory", show_size(max(host.mem or 0 for host in hosts))
    else:
        asked, most = count(request.gpus, "GPU"), str(max(host.gpu_count or 0 for host in hosts))
    return f"it asks for {asked}, and the most on {names} is {most}"
