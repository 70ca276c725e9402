"""Everything that goes into the scheduler (settings and events) and comes out of it (actions and answers).

All of these are immutable values. Tasks, hosts and attempts are named by their ids, so nobody outside the scheduler can
reach its state. Times are seconds on whatever clock the Tick events use.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import inf
from typing import TYPE_CHECKING, NamedTuple, Protocol, Union

from pwflow.model.frontend import TaskId, TaskSpec
from pwflow.model.resources import Request

if TYPE_CHECKING:
    from pwflow.config.settings import Settings
    from pwflow.scheduler.provisioning_messages import BuildEvent, ScalingEvent

HostId = int  # hosts are numbered from 0: first those that the scheduler is created with, then one for each HostAdded
AttemptId = int
InputBytes = tuple[tuple[HostId, int], ...]  # hosts, each with how many bytes of one task's inputs it holds

# Settings


class CopyPolicy(Protocol):
    """Decides how many speculative copies start together with a task."""

    def copies(self, task: TaskId, demand: float, load: float) -> int:
        """`demand` is the task's cores times its expected seconds, and `load` the share of all cores that are busy."""


class Policy(NamedTuple):
    """The settings that the scheduler's decisions depend on."""

    queue: str = "critical"
    on_failure: str = "wait"
    host_failures: int = 2
    limits: tuple[tuple[str, int], ...] = ()
    affinity: bool = True
    steal: bool = True
    lookahead: bool = False
    """True under staged storage. One task waits behind each running one, so that its inputs can be sent meanwhile,
    and no task is sent before its inputs are made."""
    speculate: bool = False
    from_the_start: CopyPolicy | None = None  # without such a policy, speculation copies the attempts that are late
    retries: int = 0  # the retries of tasks whose rule does not say


def policy_of(settings: Settings, lookahead: bool = False) -> Policy:
    """The policy of a real run and of `--simulate` alike."""
    policy = Policy(settings.queue, settings.on_failure, settings.host_failures, settings.limit)
    policy = policy._replace(affinity=settings.affinity, steal=settings.steal, lookahead=lookahead)
    if not settings.speculate:
        return policy
    from pwflow.config.copy_table import policy_from_the_start

    return policy._replace(speculate=True, from_the_start=policy_from_the_start(settings.speculate))


class HostShape(NamedTuple):
    """What is declared of a host. A size of None is unknown until the host is up. `cores` are whole ones."""

    name: str
    cores: int | None = None
    mem: int | None = None
    gpus: int | None = None
    labels: frozenset[str] = frozenset()
    is_local: bool = False
    only_local_tasks: bool = False
    images: frozenset[str] | None = None  # see `Request.image`


class Prospect(NamedTuple):
    """A source of hosts that may come during the run: a pool of batch jobs, or workers that join."""

    name: str
    cores: int | None = None
    mem: int | None = None
    gpus: int | None = None
    labels: frozenset[str] = frozenset()
    lifetime: float | None = None
    most: int | None = None  # how many of its hosts there can be at once
    is_open: bool = False  # True if a machine of any size may come
    images: frozenset[str] | None = None


# Events about tasks


class Planned(NamedTuple):
    """New tasks, each after its dependencies."""

    tasks: Sequence[TaskSpec]
    targets: Sequence[TaskId]
    more: bool = False  # another Planned will follow, so the run is not over when these tasks are done


class UpToDate(NamedTuple):
    task: TaskId
    present: bool = True  # False for a temp that is up to date but deleted


class MustRun(NamedTuple):
    task: TaskId
    request: Request
    seconds: float | None = None
    # An earlier run's attempt may be alive on this host, until the host is swept or this time has come.
    fence: tuple[HostId | None, float] | None = None
    near: InputBytes = ()
    fresh: bool = False  # True if most of the task's input bytes were written in this run
    also_needs: Sequence[TaskId] = ()  # tasks further upstream whose outputs are not there, and have to be


class Grew(NamedTuple):
    """A later() has named its dependencies, `deps`. `tasks` are those that the scheduler does not know yet."""

    task: TaskId
    tasks: Sequence[TaskSpec]
    deps: Sequence[TaskId]


class CheckFailed(NamedTuple):
    task: TaskId
    cause: str | None


class Unwanted(NamedTuple):
    """The task is not to be started or tried again. Unless it succeeds after all, it is abandoned, with no Fail."""

    task: TaskId
    kill: bool


class Moved(NamedTuple):
    """A ready task's inputs turn out to lie elsewhere."""

    task: TaskId
    near: InputBytes


class Partitioned(NamedTuple):
    """A partition of the graph has given these tasks a home host."""

    homes: Mapping[TaskId, HostId]
    # A task that reads only source files leaves its home for a host that holds over this many more bytes of them.
    stakes: Mapping[TaskId, float]


class FilesLost(NamedTuple):
    """The only copy of these tasks' outputs is gone."""

    tasks: Sequence[TaskId]
    wanted: Sequence[TaskId] = ()  # the temps among them that a check is waiting for


# Events about attempts


class Ended(NamedTuple):
    attempt: AttemptId
    outcome: str
    """One of: ok, failed, memory, cancelled; advanced (it stopped after moving its checkpoint on); unfed (an input
    could not be staged in); late (an input does not show on its host yet, and Visible will follow)."""
    seconds: float
    written: int = 0  # the size of the attempt's outputs
    advanced: bool = False  # True if its checkpoint has moved on, however the attempt ended


class Finished(NamedTuple):
    """An attempt of a task that may be copied has run, and waits for its Verdict."""

    attempt: AttemptId
    succeeded: bool


class Returned(NamedTuple):
    """The worker did not start the attempt, and will not."""

    attempt: AttemptId


class Preempted(NamedTuple):
    """The attempt was not sent, since another run has got to its task first. The task has to be checked again."""

    attempt: AttemptId


class Visible(NamedTuple):
    """The host of an attempt that ended as late now sees the inputs, or has waited long enough."""

    attempt: AttemptId


# Events about hosts


class Expect(NamedTuple):
    """Tasks that fit this prospect may wait for its hosts."""

    prospect: Prospect


class Unexpect(NamedTuple):
    """No more hosts will come from this prospect."""

    prospect: Prospect
    cause: str = ""


class AddPool(NamedTuple):
    """A prospect's hosts come from batch jobs. A task asks the first pool that was added and that fits it."""

    prospect: Prospect
    max_jobs: int
    nodes: int
    idle: float
    has_gpus: bool
    first_pause: float  # the wait after a first failure; it doubles with each further failure
    sibling: str = ""  # an earlier pool that differs only in its image, and whose `max_jobs` it shares


class HostAdded(NamedTuple):
    """A login to a new host has begun, so HostUp or HostLost follows."""

    host: HostId
    shape: HostShape
    origin: Prospect | None = None


class Occupied(NamedTuple):
    """An attempt of a dead master, known by `key`, takes up this much. It is told before any host is up."""

    key: str
    host: HostId | None  # None if it is none of this run's, so that only the named limits count
    request: Request
    gpus: Sequence[str]


class Vacated(NamedTuple):
    """The dead master's attempt that was Occupied under this key is over."""

    key: str


class HostUp(NamedTuple):
    """The host has greeted, and none of our earlier processes is left on it."""

    host: HostId
    cores: int
    mem: int
    gpus: Sequence[str]
    ends_at: float = inf  # when whatever still runs on the host has to be stopped


class Rescheduled(NamedTuple):
    """A host's end has moved."""

    host: HostId
    ends_at: float


class SoftwarePending(NamedTuple):
    """The host would hand back tasks that need these software environments. Each such event replaces the last."""

    host: HostId
    software_envs: frozenset[str]


class Drain(NamedTuple):
    """The host is to take no more tasks, and to leave for good."""

    host: HostId
    evict: bool = False  # True if the host cannot wait for its attempts; they are stopped, at no cost to their tasks


class HostLost(NamedTuple):
    host: HostId
    now: float
    safe_at: float  # from this time on, the host's attempts are sure to be paused or dead
    for_good: bool = False
    evicted: bool = False  # True if the host's allocation ended, which is no fault of its tasks
    cause: str = ""


# Events about the run


class HostsWanted(NamedTuple):
    """There is work for the listed hosts other than tasks."""


class Stop(NamedTuple):
    how: str  # what becomes of running attempts: "wait" for them, "kill" them with a grace period, or kill them "now"


class Tick(NamedTuple):
    """Nothing more has happened for now. Only this event starts attempts."""

    now: float


TaskEvent = Planned | UpToDate | MustRun | Grew | CheckFailed | Unwanted | Moved | Partitioned | FilesLost
HostEvent = (
    Occupied
    | Vacated
    | Expect
    | Unexpect
    | AddPool
    | HostAdded
    | HostUp
    | Rescheduled
    | SoftwarePending
    | Drain
    | HostLost
)
AttemptEvent = Ended | Finished | Returned | Preempted | Visible
Event = Union[TaskEvent, HostEvent, AttemptEvent, HostsWanted, Stop, Tick, "ScalingEvent", "BuildEvent"]

# Actions on tasks


class Check(NamedTuple):
    """Find out whether the task has to run, and answer with UpToDate, MustRun, Grew or CheckFailed."""

    task: TaskSpec
    number: int  # the number that the task's next attempt would have
    wanted: bool  # True if the task's outputs must exist, even if it is a temp


class Fail(NamedTuple):
    task: TaskSpec
    cause: str | None  # None if the task's last attempt tells the cause
    excused: bool  # True if no target needs the task


class Abandon(NamedTuple):
    """The task has failed, or needs one that has, so this run will not make its outputs."""

    task: TaskSpec


class Delete(NamedTuple):
    """No task needs this temp any more."""

    task: TaskSpec


# Actions on attempts. Each carries its attempt's Start. One of Accept, Reject, Withdraw and Dismiss ends the attempt.


class GangMember(NamedTuple):
    id: AttemptId
    host: HostId
    cores: int


class Start(NamedTuple):
    """Send an attempt to its host.

    Start and Cancel come for each member of a gang. Began, Accept, Reject and Withdraw come for its first member only.
    """

    id: AttemptId
    task: TaskSpec
    number: int  # 1 for a task's first attempt
    host: HostId
    cores: int  # in thousandths of a core
    mem: int
    gpus: tuple[str, ...]
    slot_group: int
    width: int  # how many attempts of the slot group may run at once
    ahead: bool  # True if the attempt waits on the worker until another of its slot group ends
    follows: AttemptId | None  # the attempt that makes this one's last input, and whose slot it takes if that succeeds
    may_defer: bool  # True if the worker may hand the attempt back while an input or its software is not there yet
    may_copy: bool  # True if the attempt must ask, with Finished, before it publishes its outputs
    copy_of: AttemptId | None  # for a speculative copy, the oldest attempt of its task that may still publish
    gang: tuple[GangMember, ...]  # for a multi-node task, all its attempts by rank


class Began(NamedTuple):
    """The attempt has a slot to run in."""

    start: Start


class Recall(NamedTuple):
    """Ask the worker to return these attempts, unless they have begun."""

    host: HostId
    attempts: Sequence[AttemptId]


class Cancel(NamedTuple):
    start: Start
    at_once: bool


class Verdict(NamedTuple):
    """An attempt that may not publish is to be killed, if it still runs, and to remove what it wrote."""

    start: Start
    may_publish: bool
    is_beaten: bool  # True if another attempt of the task may publish


class Accept(NamedTuple):
    start: Start
    saved: float = 0.0  # for a speculative copy, an estimate of how much longer the first attempt would have needed


class Reject(NamedTuple):
    start: Start
    outcome: str  # as in Ended, or lost, or evicted
    again: bool
    culprit: Start | None = None  # for a gang, the member whose end decided the outcome


class Withdraw(NamedTuple):
    """The attempt never ran, and does not count."""

    start: Start


class Dismiss(NamedTuple):
    """The attempt has ended, but its outcome does not count, since its task has another attempt."""

    start: Start
    outcome: str
    began_at: float


# Actions on hosts


class Connect(NamedTuple):
    host: HostId


class Retire(NamedTuple):
    """The host gets no more tasks, since this many failed on it and then succeeded elsewhere."""

    host: HostId
    failures: int


class Drained(NamedTuple):
    """No attempt is left on a host that is leaving, and the scheduler is done with the host."""

    host: HostId


class GiveUp(NamedTuple):
    """No host is left to work on."""


TaskAction = Check | Fail | Abandon | Delete
AttemptAction = Start | Began | Recall | Cancel | Verdict | Accept | Reject | Withdraw | Dismiss
Action = TaskAction | AttemptAction | Connect | Retire | Drained | GiveUp

# Answers to the scheduler's read-only questions


class TaskStatus(NamedTuple):
    is_ready: bool  # True while the task is queued for a host
    is_done: bool
    is_wanted: bool  # True if the task's outputs are made again when they are missing, even if it is a temp
    is_pinned: bool  # True if the user has asked for the task's outputs, so they stay even if it is a temp


class HostStatus(NamedTuple):
    was_up: bool
    is_connected: bool
    is_busy: bool
    cores: int  # its whole cores, or 0 if it has never been up


class Saving(NamedTuple):
    """An estimate of how much sooner speculative copies made their tasks end."""

    seconds: float  # the sum over all tasks, or 0 unless that exceeds the margin
    margin: float | None  # what chance alone would show in about one run of 40; None for copies of late attempts
    unjudged: int  # the wins of copies that nothing could be compared with
