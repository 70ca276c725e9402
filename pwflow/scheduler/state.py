"""Tasks and attempts as the core sees them, and the only way in which a task's state changes.

    waiting -> checking -> ready -> sent -> running -> done | failed

`sent` is a worker's backlog, and `recalling` a request to give it back. A task that is sure to run may be sent while
its last input is still being made there, straight from `waiting`. `fenced` waits until an earlier attempt on a lost
host can no longer write, until an input shows on a host, or until it is known whether its host made it fail. A retry
is checked again; so is a `done` task whose files are gone and turn out to be needed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from fnmatch import fnmatchcase
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from pwflow.model.resources import CORE, Request

if TYPE_CHECKING:
    from pwflow.scheduler.ready_queue import Entry
    from pwflow.scheduler.speculation import FromTheStart


WAITING, CHECKING, READY, SENT, RECALLING = "waiting", "checking", "ready", "sent", "recalling"
RUNNING, FENCED, DONE, FAILED, SKIPPED = "running", "fenced", "done", "failed", "skipped"

_NEXT = {
    WAITING: {CHECKING, SENT, SKIPPED, FAILED},
    CHECKING: {DONE, READY, WAITING, FENCED, FAILED, SKIPPED},
    READY: {SENT, CHECKING, FAILED, SKIPPED},
    SENT: {RUNNING, RECALLING, READY, WAITING, CHECKING, FENCED, SKIPPED},
    RECALLING: {RUNNING, READY, CHECKING, FENCED, SKIPPED},
    RUNNING: {DONE, FAILED, CHECKING, READY, FENCED, SKIPPED},
    FENCED: {CHECKING, FAILED, SKIPPED},
    DONE: {WAITING},
    FAILED: set(),
    SKIPPED: set(),
}
_ONE_CORE = Request()


class Node:
    """A task that may have to run. The defaults are class attributes, so a plain node stores little."""

    # Given by the front end.
    group = False
    """It has no action of its own."""
    stands_for_inputs = False
    """Whoever reads it reads its inputs: a group, or a named task."""
    tolerant = False
    """A failed input does not stop it."""
    awaits_expansion = False
    """It has yet to say which tasks it adds."""
    temp = False
    wanted = False
    """A temp that some reader is sure to need, so it is made if it is missing."""
    priority: float = 0
    seconds = 1.0
    family: object = None
    """Tasks of one family take about as long as each other."""
    retries = 0
    sure_request: Request | None = None
    """Its request, if it has to run whatever its inputs turn out to be, and needs no check first."""
    steal = True
    """It may run away from its inputs."""
    home: int | None = None
    """The id of the host that a partition gave it."""
    may_copy = False
    is_timed = False
    """Its `seconds` are no mere guess. This is set only for one that may be copied."""

    # The graph's.
    target = False
    is_unwanted = False
    pinned = False
    """Asked for itself, so its files must be there and stay."""
    present = True
    covers_temps = False
    """It is done, and stands for temps that are gone or may go. No other group has to be looked into."""
    holding = False
    holders = 0
    """Readers that may still need this temp, or the temps behind this group."""
    gates = 0
    """Readers that are open gates or lead to one."""
    unmet = 0
    may_lack: frozenset[Node] = frozenset()
    """Temps that it waits for, but only as optional inputs."""
    times_lost = 0
    """How often its files have gone with their host."""
    lost_input = False
    """That has happened to one of its inputs since its check."""

    # The queue's.
    path = rank = 0.0
    depth = 0
    frees: Node | None = None
    """A temp that was still there when this task's turn came nearer, and that may be waiting for it."""
    request = _ONE_CORE
    entry: Entry
    """Its latest place in a line."""
    time: float = 0
    """As declared. Its request has it only if some host has an end."""
    holders_of_inputs: tuple[int, ...] = ()
    near: tuple[int, ...] = ()
    """The ids of the hosts that it is queued for."""
    fresh = False
    queued_at = 0.0

    # Its attempts'.
    tries = failures = mem_floor = 0
    lost_on: tuple[int, ...] = ()
    """The hosts that were lost while it ran there, once for each time."""
    had_free_try = False
    time_floor: float = 0
    """It was cut short, so its next host must have this long left."""
    evictions = 0
    """Since its checkpoint last moved on."""
    false_starts = 0
    """Attempts that ended for want of an input."""
    was_stranded = False
    """It was sent ahead to a host that was then lost. It may be the cause, so it is not sent ahead again."""
    avoid: frozenset[int] = frozenset()

    def __init__(self, number: int, name: str, deps: list[Node], task: Any = None) -> None:
        self.id = number
        self.name = name
        self.deps = deps
        self.task = task
        self.state = WAITING
        self.waiters: list[Node] = []

    def __repr__(self) -> str:
        return f"<{self.name} {self.state}>"


class Attempt:
    __slots__ = (
        "id",
        "node",
        "number",
        "host",
        "slot_group",
        "request",
        "cores",
        "gpus",
        "width",
        "ahead",
        "follows",
        "follower",
        "began_at",
        "gang",
        "race",
        "is_copy",
    )

    def __init__(self, attempt_id: int, node: Node, host: Host, slot_group: SlotGroup, ahead: bool) -> None:
        self.id = attempt_id
        self.node = node
        self.number = node.tries
        self.host = host
        self.slot_group = slot_group
        self.request = slot_group.request
        self.cores = host.cores_for(slot_group.request)
        self.gpus: list[str] = []
        self.width = 0
        """How many attempts of its lane may run at once, as of when it is sent."""
        self.ahead = ahead
        """Sent as backlog, to start when another of its lane ends."""
        self.follows: Attempt | None = None
        """Until it begins: the attempt that makes its last input, and whose place it takes if that succeeds."""
        self.follower: Attempt | None = None
        self.began_at = 0.0
        self.gang: Gang | None = None
        self.race: Race | None = None
        self.is_copy = False

    def __repr__(self) -> str:
        return f"<attempt {self.id} of {self.node.name} on {self.host.name}>"


class Race:
    """An attempt and its copies. See `races.py`."""

    def __init__(self, first: Attempt) -> None:
        self.runners = [first]
        """Those that may still publish, oldest first."""
        self.hosts = [first.host]
        self.is_decided = False
        self.saved = 0.0
        """How much longer a late attempt would have needed, by the estimate in `savings.py`."""


class States:
    """Counts the nodes in each state. With `stories`, it also keeps each node's history."""

    def __init__(self, stories: bool = False) -> None:
        self.count = dict.fromkeys(_NEXT, 0)
        self.stories: dict[int, list[str]] | None = {} if stories else None
        self.cause: object = None

    def move(self, node: Node, state: str) -> None:
        if state not in _NEXT[node.state]:
            raise AssertionError(f"{node.name} cannot go from {node.state} to {state}")
        self.count[node.state] -= 1
        self.count[state] += 1
        if self.stories is not None:
            self.stories.setdefault(node.id, []).append(f"{node.state} -> {state} on {self.cause}")
        node.state = state


# The attempts of a multi-node task, one on each host. They begin together, and end as one.


T = TypeVar("T")

_WEIGHTS = {"ok": 0, "returned": 1, "cancelled": 2, "lost": 4, "evicted": 5}
_OWN_FAULT = 3


class Gang:
    def __init__(self) -> None:
        self.members: list[Attempt] = []
        """By rank."""
        self.unended: dict[Attempt, None] = {}
        self.outcome = "ok"
        self.cause: Attempt | None = None
        """The member whose end decides the outcome, unless that is ok."""
        self.seconds = 0.0
        self.advanced: bool | None = None
        self.has_begun = True
        """False if its first member was handed back."""
        self.in_sight: set[Attempt] = set()
        """Members that were late, and whose hosts have seen the inputs since."""
        self.lost: dict[Host, float] = {}
        """Hosts that were lost under a member, each with when that is sure to be paused or dead."""

    def add(self, member: Attempt) -> None:
        self.members.append(member)
        self.unended[member] = None

    def note(self, member: Attempt, outcome: str) -> None:
        """The first failure counts, since the others tend to follow from it. But a host's end may be heard of late."""
        self.unended.pop(member, None)
        self.has_begun &= outcome != "returned" or member is not self.members[0]
        if _WEIGHTS.get(outcome, _OWN_FAULT) > _WEIGHTS.get(self.outcome, _OWN_FAULT):
            self.outcome, self.cause = outcome, member


def line_up(firsts: Sequence[T], others: Sequence[T], size: int) -> list[T] | None:
    """The earliest of `firsts` that leaves enough of `others`, followed by the earliest of those."""
    for first in firsts[:size]:
        rest = [other for other in others[:size] if other != first][: size - 1]
        if len(rest) == size - 1:
            return [first, *rest]
    return None


# A host as the core sees it: its state, what it has, and what of that is taken.


UNUSED, STARTING, UP, LEAVING, RETIRED, LOST = "unused", "starting", "up", "leaving", "retired", "lost"

_HOPEFUL_LOGINS = 3
_SAMPLES = 3


class SlotGroup:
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
        self.slot_groups: dict[Request, SlotGroup] = {}
        self.attempts: dict[int, Attempt] = {}
        self._named: dict[tuple[str, ...], bool] = {}
        self.is_suspect = False
        """Something has failed on it since its last success."""
        self.on_probation = False
        """It takes only tasks that have failed, until those show whether it is to blame."""
        self.awaited_software: frozenset[str] = frozenset()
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


# The settings that the core's decisions depend on.


class Policy(NamedTuple):
    queue: str = "critical"
    on_failure: str = "wait"
    host_failures: int = 2
    limits: tuple[tuple[str, int], ...] = ()
    affinity: bool = True
    steal: bool = True
    lookahead: bool = False
    speculate: bool = False
    from_the_start: FromTheStart | None = None
    """Without it, speculation copies what is late."""
