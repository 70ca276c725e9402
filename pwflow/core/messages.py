"""Everything that goes into the core (events) and comes out of it (actions)."""

from __future__ import annotations

from typing import NamedTuple

from pwflow.core.host import Host
from pwflow.core.state import Attempt, Node
from pwflow.graph.resources import Request

# Events


class Planned(NamedTuple):
    """The run's tasks, each after its inputs."""

    nodes: list[Node]
    targets: list[Node]


class Fresh(NamedTuple):
    node: Node
    present: bool = True
    """False for a temp that is up to date but not there."""


class Stale(NamedTuple):
    node: Node
    request: Request
    seconds: float | None = None
    fence: tuple[Host | None, float] | None = None
    """An earlier run's attempt may be alive on this host, until that is swept or this time has come."""


class Grew(NamedTuple):
    """A gate has named its inputs, `deps`; `nodes` are the tasks that are new."""

    node: Node
    nodes: list[Node]
    deps: list[Node]


class Unfit(NamedTuple):
    """The check itself failed."""

    node: Node
    cause: str


class Ended(NamedTuple):
    attempt: int
    outcome: str
    """ok, failed, memory, cancelled, or advanced for an attempt that stopped after moving its checkpoint on."""
    seconds: float


class Returned(NamedTuple):
    """The worker did not start it, and will not."""

    attempt: int


class HostUp(NamedTuple):
    """The host has greeted, and none of our earlier processes is left on it."""

    host: Host
    cores: int
    mem: int
    gpus: list[str]


class HostLost(NamedTuple):
    host: Host
    now: float
    safe_at: float
    """From then on, its tasks are sure to be paused or dead."""
    for_good: bool = False


class Stop(NamedTuple):
    how: str
    """wait for running attempts, kill them with a grace period, or kill them now."""


class Tick(NamedTuple):
    """Nothing more has happened for now. Only this event starts attempts."""

    now: float


Event = Planned | Fresh | Stale | Grew | Unfit | Ended | Returned | HostUp | HostLost | Stop | Tick

# Actions


class Check(NamedTuple):
    """Answer with Fresh, Stale, Grew or Unfit."""

    node: Node


class Start(NamedTuple):
    attempt: Attempt


class Began(NamedTuple):
    """The attempt has a place to run in."""

    attempt: Attempt


class Recall(NamedTuple):
    host: Host
    attempts: list[int]


class Cancel(NamedTuple):
    attempt: Attempt
    at_once: bool


class Accept(NamedTuple):
    attempt: Attempt


class Reject(NamedTuple):
    attempt: Attempt
    outcome: str
    """As in Ended, or lost."""
    again: bool


class Withdraw(NamedTuple):
    """The attempt never started."""

    attempt: Attempt


class Fail(NamedTuple):
    node: Node
    cause: str | None
    """None if the last attempt tells it."""
    excused: bool
    """No target needs the task."""


class Abandon(NamedTuple):
    """The task has failed, or needs one that has, so this run will not make its files."""

    node: Node


class Delete(NamedTuple):
    """Nothing needs this temp any more."""

    node: Node


class Connect(NamedTuple):
    host: Host


class Retire(NamedTuple):
    host: Host
    failures: int


class GiveUp(NamedTuple):
    """No host is left to work on."""


TaskAction = Check | Fail | Abandon | Delete
AttemptAction = Start | Began | Recall | Cancel | Accept | Reject | Withdraw
Action = TaskAction | AttemptAction | Connect | Retire | GiveUp
