"""A host as the core sees it: its state, what it has, and what of that is taken."""

from __future__ import annotations

from collections import deque
from fnmatch import fnmatchcase
from math import inf

from pwflow.core.state import Attempt
from pwflow.graph.resources import CORE, Request

UNUSED, STARTING, UP, LEAVING, RETIRED, LOST = "unused", "starting", "up", "leaving", "retired", "lost"

_HOPEFUL_LOGINS = 3
_SAMPLES = 3


class Lane:
    """A host's attempts that ask for the same. One from the backlog takes the place of one that ends."""

    __slots__ = ("id", "host", "request", "running", "backlog", "recalled", "followers")

    def __init__(self, number: int, host: Host, request: Request) -> None:
        self.id = number
        self.host = host
        self.request = request
        self.running = 0
        self.backlog: deque[Attempt] = deque()
        self.recalled = 0
        self.followers = 0
        """A lane has followers or a backlog, never both, so the worker cannot give a place to another than we do."""


class Host:
    """`cores`, `mem` and `gpu_count` are what the hosts file says, or None, until the host has greeted."""

    def __init__(
        self,
        number: int,
        name: str,
        cores: int | None = None,
        mem: int | None = None,
        gpu_count: int | None = None,
        labels: frozenset[str] = frozenset(),
        is_local: bool = False,
        only_local_tasks: bool = False,
    ) -> None:
        self.id = number
        self.name = name
        self.cores = None if cores is None else cores * CORE
        self.mem = mem
        self.gpu_count = gpu_count
        self.labels = labels
        self.is_local = is_local
        self.only_local_tasks = only_local_tasks
        self.state = UNUSED
        self.origin: Prospect | None = None
        self.is_added = False
        """It came during the run."""
        self.ends_at = self.lifetime = inf
        self.is_evicted = self.has_worked = False
        self.dry_since: float | None = None
        """When it first found only other hosts' tasks, since it last took one of its own."""
        self.written = 0
        """Bytes of output so far, which push older files out of its page cache."""
        self.was_up = self.is_connected = False
        self.is_given_up = False
        self.failed_logins = 0
        self.losses = 0
        """Since its last success."""
        self.total_cores = self.free_cores = self.free_mem = 0
        self.free_gpus: list[str] = []
        self.lanes: dict[Request, Lane] = {}
        self.attempts: dict[int, Attempt] = {}
        self._named: dict[tuple[str, ...], bool] = {}
        self.is_suspect = False
        """Something has failed on it since its last success."""
        self.on_probation = False
        """It takes only tasks that have failed, until those show whether it is to blame."""
        self.awaited_outfits: frozenset[str] = frozenset()
        """It takes no task that needs one of these."""

    def __repr__(self) -> str:
        return f"<{self.name} {self.state}>"

    def come_up(self, cores: int, mem: int, gpus: list[str]) -> None:
        self.state = UP
        self.was_up = self.is_connected = True
        self.failed_logins = 0
        self.cores = self.total_cores = self.free_cores = cores * CORE
        self.mem = self.free_mem = mem
        self.gpu_count = len(gpus)
        self.free_gpus = list(gpus)

    @property
    def is_expected(self) -> bool:
        """Whether it is worth waiting for: it is up, on its first login, or was up and may be right back."""
        if self.state == RETIRED or self.state == LEAVING or self.is_given_up:
            return False
        return self.failed_logins < (_HOPEFUL_LOGINS if self.was_up else 1)

    @property
    def is_arriving(self) -> bool:
        return self.state in (UNUSED, STARTING) and not (self.was_up or self.failed_logins)

    def cores_for(self, request: Request) -> int:
        return request.cores if request.cores > 0 else max(CORE, self.total_cores + request.cores)

    def claim_of(self, request: Request) -> int:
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
            names = [self.name.lower()] + [machine] * (bool(machine) and number.isdigit())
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

    def take(self, attempt: Attempt) -> None:
        request, self.has_worked = attempt.request, True
        self.free_cores -= self.claim_of(request)
        self.free_mem -= request.mem
        if request.gpus:
            attempt.gpus, self.free_gpus = self.free_gpus[: request.gpus], self.free_gpus[request.gpus :]

    def release(self, attempt: Attempt) -> None:
        self.free_cores += self.claim_of(attempt.request)
        self.free_mem += attempt.request.mem
        self.free_gpus += attempt.gpus


class Prospect(Host):
    """Hosts that may come: a pool of allocations, or workers that join. It stands for one of them, and runs nothing.

    What was declared is only a promise. If the last few that came could not run a task, the next is not waited for.
    """

    def __init__(
        self,
        name: str,
        cores: int | None = None,
        mem: int | None = None,
        gpu_count: int | None = None,
        labels: frozenset[str] = frozenset(),
        lifetime: float | None = None,
        most: int | None = None,
        is_open: bool = False,
    ) -> None:
        """`most` is how many there can be at once. With `is_open`, any machine at all may come."""
        super().__init__(-1, name, cores, mem, gpu_count, labels)
        self.lifetime = lifetime or inf
        self.most = most
        self.is_open = is_open
        self.samples: deque[Host] = deque(maxlen=_SAMPLES)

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
