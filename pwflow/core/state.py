"""Tasks and attempts as the core sees them, and the only way in which a task's state changes.

    waiting -> checking -> ready -> sent -> running -> done | failed

`sent` is a worker's backlog, and `recalling` a request to give it back. A task that is sure to run may be sent while
its last input is still being made there, straight from `waiting`. `fenced` waits until an earlier attempt on a lost
host can no longer write, until an input shows on a host, or until it is known whether its host made it fail. A retry
is checked again; so is a `done` task whose files are gone and turn out to be needed.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from pwflow.graph.resources import Request

if TYPE_CHECKING:
    from pwflow.core.gang import Gang
    from pwflow.core.host import Host, Lane
    from pwflow.core.shelves import Entry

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
    open_gate = False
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
        "lane",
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

    def __init__(self, attempt_id: int, node: Node, host: Host, lane: Lane, ahead: bool) -> None:
        self.id = attempt_id
        self.node = node
        self.number = node.tries
        self.host = host
        self.lane = lane
        self.request = lane.request
        self.cores = host.cores_for(lane.request)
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
