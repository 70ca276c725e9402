"""What the scheduler knows of one host, and of the attempts on it: what the host has, and what of that is taken."""

from __future__ import annotations

from collections import deque
from fnmatch import fnmatchcase
from math import inf

from pwflow.model.resources import CORE, Request
from pwflow.scheduler.graph import TaskState
from pwflow.scheduler.messages import AttemptId, HostId, HostShape, Prospect, Start

UNUSED, STARTING, UP, LEAVING, RETIRED, LOST = "unused", "starting", "up", "leaving", "retired", "lost"

_HOPEFUL_LOGINS = 3
_SAMPLES = 3
# A gang takes its members' gravest outcome. A member's own failure, of whatever kind, ranks at _OWN_FAULT.
_GRAVITY = {"ok": 0, "returned": 1, "cancelled": 2, "lost": 4, "evicted": 5}
_OWN_FAULT = 3


class HostState:
    """`cores`, `mem` and `gpu_count` are as declared, or None, until the host is up."""

    def __init__(self, number: HostId, shape: HostShape) -> None:
        self.id = number
        self.name, cores, self.mem, self.gpu_count, self.labels, self.is_local, self.only_local_tasks = shape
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
        self.slot_groups: dict[Request, SlotGroup] = {}
        self.attempts: dict[AttemptId, AttemptState] = {}
        self.dry_since: float | None = None  # since when the host has found only tasks whose inputs lie on other hosts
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
        self.lifetime = prospect.lifetime or inf
        self.most = prospect.most
        self.is_open = prospect.is_open
        self.samples: deque[HostState] = deque(maxlen=_SAMPLES)  # the last few hosts that came

    def lacks(self, request: Request) -> str | None:
        if request.local or request.only:
            return "local"
        if self.is_open:
            return None
        if not request.labels <= self.labels:
            return "labels"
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
        self.takes_backlog = not (request.gpus or request.uses or request.exclusive)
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
