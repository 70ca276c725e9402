"""The run's hosts as a whole: which of them could take a request, why none can, and when each is logged into."""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from math import inf
from typing import Generic, TypeVar

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.resources import CORE, Request
from pwflow.scheduler.messages import Action, Connect, HostId, HostShape, Prospect
from pwflow.scheduler.state import LEAVING, LOST, RETIRED, STARTING, UNUSED, UP, ExpectedHost, HostState

T = TypeVar("T")

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 300.0


class HostSet:
    """All hosts and prospects of a run. Call `recount` after any of them has changed its state."""

    def __init__(self, shapes: Sequence[HostShape]) -> None:
        self.by_id = [HostState(number, shape) for number, shape in enumerate(shapes)]
        self.present = list(self.by_id)  # without the added hosts that have left, of which there may be thousands
        self.departed: deque[HostState] = deque(maxlen=5)
        self.prospects: list[ExpectedHost] = []  # the stand-ins of the prospects that may still bring hosts
        self.now = 0.0  # the time of the last Tick
        self.began_at = inf
        self.is_timed = False  # True once some host has an end, or will have
        self.cores = 0  # the whole cores of the hosts that are up
        self.is_exhausted = False  # True if no host for ordinary tasks is worth waiting for
        self._stand_ins: dict[Prospect, ExpectedHost] = {}
        self._memories: list[int] = []
        self._suited: dict[object, list[HostState]] = {}

    def stand_in(self, prospect: Prospect) -> ExpectedHost:
        return self._stand_ins.get(prospect) or self._stand_ins.setdefault(prospect, ExpectedHost(prospect))

    def add(self, number: HostId, shape: HostShape, origin: Prospect | None) -> None:
        assert number == len(self.by_id)
        host = HostState(number, shape)
        host.state, host.is_added, host.origin = STARTING, True, self.stand_in(origin) if origin else None
        self.by_id.append(host)
        self.present.append(host)
        self._suited.clear()
        self.recount()

    def forget(self, host: HostState) -> None:
        self.present.remove(host)
        self.departed.append(host)
        self._suited.clear()

    def recount(self) -> None:
        self.cores = sum(host.total_cores for host in self.present if host.state == UP) // CORE
        expected = (host for host in self.present if host.is_expected and not host.only_local_tasks)
        self.is_exhausted = not (self.prospects or any(expected))
        self._memories = sorted({host.mem or 0 for host in self.present})

    def size_class(self, mem: int) -> int:
        """A number that is the same for two sizes if every host could hold both or neither."""
        return bisect_left(self._memories, mem)

    def suited(self, request: Request) -> list[HostState]:
        """The hosts with the right name and labels, whatever their size and state."""
        if request.only:
            return [self.by_id[number] for number in request.only]
        key = request.allow, request.deny, request.labels, request.local
        hosts = self._suited.get(key)
        if hosts is None:
            hosts = self._suited[key] = [host for host in self.present if not host.is_ruled_out(request)]
        return hosts

    def able(self, request: Request, in_time: bool = True) -> Iterator[HostState]:
        """The hosts, up or being reached, that could run a request. With `in_time`, their ends count too."""
        hosts = (host for host in self.suited(request) if host.is_expected and not host.lacks(request))
        return (host for host in hosts if self.has_time(host, request)) if request.time and in_time else hosts

    def has_time(self, host: HostState, request: Request) -> bool:
        return not request.time or request.time <= host.ends_at - self.now

    def prospects_for(self, request: Request) -> list[ExpectedHost]:
        return [prospect for prospect in self.prospects if not prospect.lacks(request)]

    def can_run(self, request: Request, in_time: bool = True) -> bool:
        """Whether the hosts that there are, or that may come, could run the request."""
        if request.nodes == 1:
            return any(self.able(request, in_time)) or bool(self.prospects_for(request))
        firsts, others = (list(islice(self.gang_hosts(request.share(rank), in_time), request.nodes)) for rank in (0, 1))
        return choose_members(firsts, others, request.nodes) is not None

    def gang_hosts(self, share: Request, in_time: bool = True) -> Iterator[object]:
        """One token for each host that a member of a gang could have at the same time as the others."""
        prospects = self.prospects_for(share)
        yield from (host for host in self.able(share, in_time) if host.origin not in prospects)
        for prospect in prospects:
            yield from ((prospect, number) for number in range(prospect.most or share.nodes))

    def has_alternative(self, request: Request, avoid: frozenset[HostId]) -> bool:
        return any(host.id not in avoid for host in self.able(request))

    def admits(self, host: HostState, request: Request, avoid: frozenset[HostId]) -> bool:
        """Whether a task that has failed on `avoid` should run on this host, given room."""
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


def choose_members(firsts: Sequence[T], others: Sequence[T], size: int) -> list[T] | None:
    """A gang's hosts: the earliest of `firsts` that leaves enough of `others`, followed by the earliest of those."""
    for first in firsts[:size]:
        rest = [other for other in others[:size] if other != first][: size - 1]
        if len(rest) == size - 1:
            return [first, *rest]
    return None


def why_unfit(request: Request, host_set: HostSet, limits: dict[str, int], in_time: bool) -> str | None:
    """Why no host, present or expected, could run a request, or None. Without `in_time`, their ends do not count."""
    for name, units in request.uses:
        if units > limits.get(name, units):
            return f"it uses {units} of '{name}', and the limit is {limits[name]}"
    if host_set.can_run(request, in_time):
        return None
    if request.nodes == 1:
        return _why_no_host(request, host_set)
    first, other = request.share(0), request.share(1)
    if not any(host_set.gang_hosts(first)):
        return ("for its first member, " if request.first else "") + _why_no_host(first, host_set)
    able = len(list(host_set.gang_hosts(other)))
    if request.first and able == request.nodes - 1:
        return f"it needs {request.nodes} hosts at once, and the one that suits its first member is needed for another"
    found = f"it needs {request.nodes} hosts at once, and {count(able, 'host')} can take part"
    reasons = _reasons(other, host_set)
    return f"{found}: {reasons}" if reasons else found


def _why_no_host(request: Request, host_set: HostSet) -> str:
    gone = [host for host in (*host_set.present, *host_set.departed) if not (host.lacks(request) or host.is_expected)]
    if gone and not (host_set.prospects or any(host_set.able(request, in_time=False))):
        return "no host that can run it is left: " + ", ".join(f"{host.name} ({_fate(host)})" for host in gone[:5])
    return "no host can run it: " + (_reasons(request, host_set) or "none is left")


def _fate(host: HostState) -> str:
    return "retired" if host.state == RETIRED else "leaving" if host.state == LEAVING else "lost"


def _reasons(request: Request, host_set: HostSet) -> str:
    """What keeps the request off each host, with hosts that have the same reason named together."""
    by_lack: dict[str | None, list[HostState]] = {}
    for host in (*host_set.present, *host_set.prospects):
        too_late = None if host_set.has_time(host, request) else "end"
        by_lack.setdefault(host.lacks(request) or (too_late if host.is_expected else "gone"), []).append(host)
    told = [(lack, hosts) for lack, hosts in by_lack.items() if lack and lack != "local"]
    return "; ".join(_explain(lack, request, hosts, host_set.now) for lack, hosts in told)


def _examples(host: HostState) -> list[HostState]:
    return list(host.samples) if isinstance(host, ExpectedHost) and host.samples else [host]


def _explain(lack: str, request: Request, hosts: list[HostState], now: float) -> str:
    names = ", ".join(host.name for host in hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
    if lack == "gone":
        return f"{names} can no longer be used"
    needs_time = f"it needs {show_duration(request.time)} and has no checkpoint"
    if lack == "end":
        left = show_duration(max(0, max(host.ends_at for host in hosts) - now))
        return f"{needs_time}, and the most time left on {names} is {left}"
    if lack == "time":
        life = show_duration(max(host.longest_life for host in hosts if isinstance(host, ExpectedHost)))
        return f"{needs_time}, and an allocation of {names} gives {life}"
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


class Timetable(Generic[T]):
    """Things that each wait for a time to come."""

    def __init__(self) -> None:
        self.times: dict[T, float] = {}
        self.earliest = inf

    def add(self, item: T, when: float) -> None:
        self.discard(item)
        self.times[item] = when
        self.earliest = min(self.earliest, when)

    def discard(self, item: T) -> None:
        if item in self.times:
            self.take([item])

    def take(self, items: list[T]) -> list[T]:
        if items:
            for item in items:
                del self.times[item]
            self.earliest = min(self.times.values(), default=inf)
        return items

    def take_due(self, now: float) -> list[T]:
        return self.take([item for item, when in self.times.items() if when <= now])


class Logins(Timetable[HostState]):
    """Decides when each host is logged into. A lost host is tried again after pauses that double."""

    def __init__(self, hosts: list[HostState], actions: list[Action]) -> None:
        super().__init__()
        self._actions = actions
        self.unused = {
            True: [host for host in hosts if host.is_local],
            False: [host for host in hosts if not host.only_local_tasks],
        }
        """The hosts for local tasks and those for the others, until the first task of that kind has to run."""

    def begin(self, local: bool) -> None:
        """No host is reached before there is work for it, so a run with nothing to do costs no login."""
        for host in self.unused.pop(local):
            if host.state == UNUSED:
                self._connect(host)

    def lost(self, host: HostState, now: float, for_good: bool) -> None:
        host.failed_logins += host.state == STARTING
        if for_good or host.state in (LEAVING, RETIRED):
            self.discard(host)
            host.is_given_up = True
        else:
            self.add(host, now + min(_FIRST_PAUSE * 2 ** min(host.losses, 20), _LONGEST_PAUSE))
        if host.state != RETIRED:
            host.state = LOST
        host.losses += 1

    def try_again(self, now: float) -> None:
        for host in self.take_due(now):
            self._connect(host)

    def _connect(self, host: HostState) -> None:
        host.state = STARTING
        self._actions.append(Connect(host.id))
