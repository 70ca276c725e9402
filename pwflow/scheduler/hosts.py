"""The run's hosts: what each has and what its attempts take of that, and then the hosts as a whole.

`HostSet` says which hosts could take a request, `why_unfit` why none can, and `Logins` when each is logged into.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import islice
from math import inf
from typing import Generic, TypeVar

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.resources import CORE, Request
from pwflow.scheduler.graph import TaskState
from pwflow.scheduler.messages import Action, AttemptId, Connect, HostId, HostShape, Occupied, Prospect, Start

T = TypeVar("T")

UNUSED, STARTING, UP, LEAVING, RETIRED, LOST = "unused", "starting", "up", "leaving", "retired", "lost"

_HOPEFUL_LOGINS = 3
_SAMPLES = 3
# A gang takes its members' gravest outcome. A member's own failure, of whatever kind, ranks at _OWN_FAULT.
_GRAVITY = {"ok": 0, "returned": 1, "cancelled": 2, "lost": 4, "evicted": 5}
_OWN_FAULT = 3
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 300.0


class HostState:
    """`cores`, `mem` and `gpu_count` are as declared, or None, until the host is up."""

    def __init__(self, number: HostId, shape: HostShape) -> None:
        self.id = number
        self.name, cores, self.mem, self.gpu_count, self.labels = shape[:5]
        self.is_local, self.only_local_tasks, self.images = shape[5:]
        self.why_gone = ""  # why it was last lost or, for an ExpectedHost, why no more will come
        self.cores = None if cores is None else cores * CORE
        self.state = UNUSED
        self.origin: ExpectedHost | None = None
        self.is_added = False  # True if the host came during the run
        self.ends_at = self.lifetime = inf
        self.was_up = self.is_connected = self.has_worked = self.is_evicted = self.is_given_up = False
        self.failed_logins = 0
        self.losses = 0  # how often the host was lost since its last success
        self.total_cores = self.free_cores = self.free_mem = 0
        self.free_gpus: list[str] = []
        self.orphans: dict[str, Occupied] = {}  # the attempts of a dead master that still run here
        self.lent: tuple[int, int, list[str]] = 0, 0, []  # the cores, memory and GPUs that the orphans take
        self.slot_groups: dict[Request, SlotGroup] = {}
        self.attempts: dict[AttemptId, AttemptState] = {}
        self.starved_since: float | None = None  # since when it has found only tasks whose inputs lie elsewhere
        self.written = 0  # the bytes of output so far, which push older files out of the host's page cache
        self.is_suspect = False  # True if a task has failed on the host since its last success
        self.on_probation = False  # True while it takes only retries, until they show whether it is to blame
        self.awaited_software: frozenset[str] = frozenset()  # it takes no task that needs one of these
        self._named: dict[tuple[str, ...], bool] = {}

    def __repr__(self) -> str:
        return f"<{self.name} {self.state}>"

    def come_up(self, cores: int, mem: int, gpus: list[str]) -> None:
        self.state = UP
        self.was_up = self.is_connected = True
        self.failed_logins = 0
        self.cores = self.total_cores = self.free_cores = cores * CORE
        self.mem = self.free_mem = mem
        self.gpu_count = len(gpus)
        self.free_gpus = gpus
        self.lent = 0, 0, []
        if self.orphans:
            self.count_orphans()

    def count_orphans(self) -> None:
        """Call when the host comes up, and when an orphan has ended."""
        cores, mem, gpus = self.free_cores + self.lent[0], self.free_mem + self.lent[1], self.free_gpus + self.lent[2]
        orphans = self.orphans.values()
        self.lent = (
            min(cores, sum(orphan.request.cores for orphan in orphans)),
            min(mem, sum(orphan.request.mem for orphan in orphans)),
            [gpu for gpu in gpus if any(gpu in orphan.gpus for orphan in orphans)],
        )
        self.free_cores, self.free_mem = cores - self.lent[0], mem - self.lent[1]
        self.free_gpus = [gpu for gpu in gpus if gpu not in self.lent[2]]

    @property
    def is_expected(self) -> bool:
        """Whether the host is worth waiting for: it is up, on its first login, or was up and may be right back."""
        if self.state == RETIRED or self.state == LEAVING or self.is_given_up:
            return False
        return self.failed_logins < (_HOPEFUL_LOGINS if self.was_up else 1)

    @property
    def is_arriving(self) -> bool:
        return self.state in (UNUSED, STARTING) and not (self.was_up or self.failed_logins)

    def cores_for(self, request: Request) -> int:
        """The cores that a task is told that it has."""
        return request.cores if request.cores > 0 else max(CORE, self.total_cores + request.cores)

    def claim_of(self, request: Request) -> int:
        """The cores that a task keeps from others."""
        return self.total_cores if request.exclusive else self.cores_for(request)

    def is_ruled_out(self, request: Request) -> str | None:
        """Which property keeps the request off this host whatever its size."""
        if not self.is_local if request.local else self.only_local_tasks:
            return "local"
        if request.allow and not self._is_named(request.allow):
            return "allow"
        if request.deny and self._is_named(request.deny):
            return "deny"
        return self._is_of_other_kind(request)

    def _is_of_other_kind(self, request: Request) -> str | None:
        if self.images is not None and request.image not in self.images:
            return "image"
        return None if request.labels <= self.labels else "labels"

    def lacks(self, request: Request) -> str | None:
        """Which property keeps the request off this host even when it is idle, as far as is known."""
        if lack := self.is_ruled_out(request):
            return lack
        if request.only and self.id not in request.only:
            return "steal"
        return self._is_too_small(request)

    def _is_too_small(self, request: Request) -> str | None:
        if self.cores is not None and request.cores > self.cores:
            return "cores"
        if self.mem is not None and request.mem > self.mem:
            return "mem"
        if self.gpu_count is not None and request.gpus > self.gpu_count:
            return "gpus"
        return None

    def _is_named(self, patterns: tuple[str, ...]) -> bool:
        if patterns not in self._named:
            machine, _, number = self.name.lower().rpartition("+")  # a machine's second worker is NAME+2
            names = [self.name.lower(), machine] if machine and number.isdigit() else [self.name.lower()]
            self._named[patterns] = any(fnmatchcase(name, pattern.lower()) for pattern in patterns for name in names)
        return self._named[patterns]

    def has_room(self, request: Request, beside: Request | None = None) -> bool:
        """Whether the request fits now, without touching what `beside` is waiting for."""
        cores, mem, gpus = self.room_beside(beside) if beside else (self.free_cores, self.free_mem, len(self.free_gpus))
        return request.mem <= mem and request.gpus <= gpus and self.claim_of(request) <= cores

    def room_beside(self, request: Request) -> tuple[int, int, int]:
        """The free cores, memory and GPUs that a waiting request will not need."""
        cores = self.free_cores - self.claim_of(request)
        return cores, max(0, self.free_mem - request.mem), max(0, len(self.free_gpus) - request.gpus)

    def take(self, attempt: AttemptState) -> None:
        request, self.has_worked = attempt.request, True
        self.free_cores -= self.claim_of(request)
        self.free_mem -= request.mem
        if request.gpus:
            attempt.gpus, self.free_gpus = tuple(self.free_gpus[: request.gpus]), self.free_gpus[request.gpus :]

    def release(self, attempt: AttemptState) -> None:
        self.free_cores += self.claim_of(attempt.request)
        self.free_mem += attempt.request.mem
        self.free_gpus += attempt.gpus


class ExpectedHost(HostState):
    """Stands for any one host that a Prospect may bring, and runs nothing.

    What the prospect declares is only a promise. If its last few hosts could not run a task, the next is not awaited.
    """

    def __init__(self, prospect: Prospect) -> None:
        super().__init__(-1, HostShape(prospect.name, prospect.cores, prospect.mem, prospect.gpus, prospect.labels))
        self.images = prospect.images
        self.lifetime = prospect.lifetime or inf
        self.most = prospect.most
        self.is_open = prospect.is_open
        self.samples: deque[HostState] = deque(maxlen=_SAMPLES)  # the last few hosts that came

    def lacks(self, request: Request) -> str | None:
        if request.local or request.only:
            return "local"
        if self.is_open:
            return None
        if lack := self._is_of_other_kind(request):
            return lack
        if request.time >= self.lifetime:
            return "time"
        if lack := self._is_too_small(request):
            return lack
        lacks = [host.lacks(request) or ("time" if request.time > host.lifetime else None) for host in self.samples]
        return lacks[-1] if len(lacks) == _SAMPLES and all(lacks) else None

    @property
    def longest_life(self) -> float:
        return inf if self.is_open else max((host.lifetime for host in self.samples), default=self.lifetime)


class SlotGroup:
    """A host's attempts that have the same request. One from the backlog takes the slot of one that ends."""

    def __init__(self, number: int, host: HostState, request: Request) -> None:
        self.id = number
        self.host = host
        self.request = request
        self.cores = host.cores_for(request)
        self.takes_backlog = not (request.gpus or request.uses or request.exclusive or request.most_cores)
        self.running = 0
        self.backlog: deque[AttemptState] = deque()
        self.recalled = 0
        # A group has followers or a backlog, never both, so the worker gives a free slot to the attempt that we do.
        self.followers = 0


class AttemptState:
    """One try of a task on one host. Only `Accounting` makes these."""

    id: AttemptId
    task: TaskState
    host: HostState
    slot_group: SlotGroup
    request: Request
    start: Start  # what the master has been told of the attempt
    gpus: tuple[str, ...] = ()
    began_at = 0.0
    # Until this attempt begins: the one that makes its last input, and whose slot it takes if that succeeds.
    follows: AttemptState | None = None
    follower: AttemptState | None = None
    gang: Gang | None = None
    copies: CopySet | None = None
    is_copy = False

    def __repr__(self) -> str:
        return f"<attempt {self.id} of {self.task.spec.name} on {self.host.name}>"


class CopySet:
    """The speculative attempts of one task: the first, and its copies."""

    def __init__(self, first: AttemptState) -> None:
        self.candidates = [first]  # the attempts that may still publish, oldest first
        self.hosts = [first.host]
        self.is_decided = False
        self.saved = 0.0  # about how much longer the first attempt would have needed than the copy that beat it


class Gang:
    """The attempts of a multi-node task, one on each host. They begin together, and end as one."""

    def __init__(self, members: list[AttemptState]) -> None:
        self.members = members  # the attempts by rank
        self.unended = dict.fromkeys(members)
        self.outcome = "ok"
        self.cause: AttemptState | None = None  # the member whose end decides the outcome, unless that is ok
        self.seconds = 0.0
        self.advanced: bool | None = None
        self.has_begun = True  # False if the first member was handed back
        self.see_inputs: set[AttemptState] = set()  # late members whose hosts have seen the inputs since
        self.lost: dict[HostState, float] = {}  # lost hosts, with when their member is sure to be paused or dead

    def note(self, member: AttemptState, outcome: str) -> None:
        """The first failure counts, since the others tend to follow from it. But a host's end may be heard of late."""
        self.unended.pop(member, None)
        self.has_begun &= outcome != "returned" or member is not self.members[0]
        if _GRAVITY.get(outcome, _OWN_FAULT) > _GRAVITY.get(self.outcome, _OWN_FAULT):
            self.outcome, self.cause = outcome, member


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

    def given_up_for(self, request: Request) -> list[ExpectedHost]:
        return [each for each in self._stand_ins.values() if each.why_gone and not each.lacks(request)]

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
        key = request.allow, request.deny, request.labels, request.local, request.image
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
    if pools := host_set.given_up_for(request):
        return "no host can run it: " + "; ".join(f"pool {pool.name} is given up: {pool.why_gone}" for pool in pools)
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
    if lack == "image":
        return f"{names} cannot run the image {request.image}" if request.image else f"{names} has another task's image"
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
