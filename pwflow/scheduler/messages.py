"""Everything that goes into the core (events) and comes out of it (actions)."""

from __future__ import annotations

from math import inf
from typing import NamedTuple

from pwflow.model.resources import Request
from pwflow.scheduler.state import Attempt, Host, Node, Prospect

# Events


class Planned(NamedTuple):
    """The run's tasks, each after its inputs."""

    nodes: list[Node]
    targets: list[Node]
    more: bool = False
    """Another such event will follow, so the run is not over when these are done."""


class Unwanted(NamedTuple):
    """The task is not to be started or tried again. Unless it succeeds after all, it is abandoned, with no Fail."""

    node: Node
    kill: bool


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
    near: tuple[tuple[int, int], ...] = ()
    """Host ids, each with how many bytes of the task's inputs it holds."""
    fresh: bool = False
    """Most of those bytes were written in this run."""


class Moved(NamedTuple):
    """A ready task's inputs turn out to lie elsewhere."""

    node: Node
    near: tuple[tuple[int, int], ...]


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
    """ok, failed, memory, cancelled; advanced if it stopped after moving its checkpoint on; unfed if an input could not
    be brought; late if an input does not show on its host yet, and Visible will follow."""
    seconds: float
    written: int = 0
    """The size of its outputs."""
    advanced: bool = False
    """Its checkpoint has moved on, however it ended."""


class Finished(NamedTuple):
    """An attempt of a task that may be copied has run, and waits for its Verdict."""

    attempt: int
    succeeded: bool


class Visible(NamedTuple):
    """The host of an attempt that ended as late now sees the inputs, or has waited long enough."""

    attempt: int


class SoftwarePending(NamedTuple):
    """The host would hand back tasks with these outfits. Each such event takes the place of the one before."""

    host: Host
    software_envs: frozenset[str]


class FilesLost(NamedTuple):
    """The only copy of what these tasks made is gone."""

    nodes: list[Node]


class Returned(NamedTuple):
    """The worker did not start it, and will not."""

    attempt: int


class Expect(NamedTuple):
    prospect: Prospect


class Unexpect(NamedTuple):
    """No more of its hosts will come."""

    prospect: Prospect


class HostAdded(NamedTuple):
    """Its id is the next one. It is being reached already, so HostUp or HostLost follows."""

    host: Host


class HostUp(NamedTuple):
    """The host has greeted, and none of our earlier processes is left on it."""

    host: Host
    cores: int
    mem: int
    gpus: list[str]
    ends_at: float = inf
    """When whatever still runs there has to be stopped."""


class Rescheduled(NamedTuple):
    """A host's end has moved."""

    host: Host
    ends_at: float


class Drain(NamedTuple):
    """The host is to take nothing more, and to leave for good."""

    host: Host
    evict: bool = False
    """It cannot wait for its attempts. They are stopped, at no cost to their tasks."""


class HostLost(NamedTuple):
    host: Host
    now: float
    safe_at: float
    """From then on, its tasks are sure to be paused or dead."""
    for_good: bool = False
    evicted: bool = False
    """Its allocation ended, which is no fault of its tasks."""


class Stop(NamedTuple):
    how: str
    """wait for running attempts, kill them with a grace period, or kill them now."""


class Tick(NamedTuple):
    """Nothing more has happened for now. Only this event starts attempts."""

    now: float


TaskEvent = Planned | Unwanted | Fresh | Stale | Moved | Grew | Unfit | FilesLost
HostEvent = Expect | Unexpect | HostAdded | HostUp | Rescheduled | SoftwarePending | Drain | HostLost
Event = TaskEvent | HostEvent | Ended | Finished | Returned | Visible | Stop | Tick

# Actions


class Check(NamedTuple):
    """Answer with Fresh, Stale, Grew or Unfit."""

    node: Node


class Start(NamedTuple):
    """Start and Cancel come for each member of a gang. Began, Accept, Reject and Withdraw come for its first only."""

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


class Verdict(NamedTuple):
    """One that may not publish is to be killed, if it still runs, and to remove what it wrote."""

    attempt: Attempt
    may_publish: bool


class Dismiss(NamedTuple):
    """The attempt has ended, and that is of no account, since the task has another."""

    attempt: Attempt
    outcome: str


class Accept(NamedTuple):
    attempt: Attempt


class Reject(NamedTuple):
    attempt: Attempt
    outcome: str
    """As in Ended, or lost, or evicted."""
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


class Drained(NamedTuple):
    """Nothing is left on a host that is leaving, and the core is done with it."""

    host: Host


class GiveUp(NamedTuple):
    """No host is left to work on."""


TaskAction = Check | Fail | Abandon | Delete
AttemptAction = Start | Began | Recall | Cancel | Verdict | Dismiss | Accept | Reject | Withdraw
Action = TaskAction | AttemptAction | Connect | Retire | Drained | GiveUp
