"""The one model of a task, and the protocol through which a front end gives its tasks to the master.

A front end reads a workflow language and keeps the records of what was made. The master knows no language. A task's
way between them is: `plan`, `check` once its dependencies are done, and `action` and `finished` for each attempt.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Protocol

from pwflow.errors import Place, PwflowError
from pwflow.model.resources import Request

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import Attachment, AttemptResult, TaskWork

TaskId = int
"""A front end numbers the tasks of a run from 0, in the order in which it hands them over."""


class RuleSpec(NamedTuple):
    """What the tasks of one declaration have in common. They share one object."""

    place: Place
    family: Hashable
    """Tasks of one family take about as long as each other, and the run log shows them as one rule."""
    pattern: str | None = None
    """The pattern that the tasks' names were made from, if any."""
    group: bool = False
    """Its tasks have no action."""
    stands_for_inputs: bool = False
    """Whoever depends on such a task reads that task's inputs. True for groups and named tasks."""
    tolerant: bool = False
    """Its tasks go on even if a dependency fails."""
    priority: float = 0
    retries: int | None = None
    """None leaves it to the settings."""
    steal: bool = True
    """Its tasks may run on a host that does not hold their inputs."""
    may_copy: bool = False
    """Several attempts of one task may run at once, since each writes to a private folder."""
    is_timed: bool = False
    """Its tasks' `seconds` come from an earlier run or from the user, and are not guessed."""
    name: str = ""
    """What the user calls it, if not by its outputs."""


class TaskSpec(NamedTuple):
    """A task that may have to run. Tasks that are plainly up to date never reach the master."""

    id: TaskId
    name: str
    rule: RuleSpec
    deps: Sequence[TaskId] = ()
    outputs: Sequence[str] = ()
    seconds: float = 1.0
    """How long it is expected to take."""
    sure_request: Request | None = None
    """Its request, if it has to run however its inputs turn out. It may then be sent to a host before its check."""
    awaits_expansion: bool = False
    """True for a later() whose function has not run, so its dependencies are unknown."""
    temp: bool = False
    """Its outputs are deleted once no task needs them."""
    wanted: bool = False
    """True for a temp that some task is sure to read, so it is made if it is missing."""
    kept: Sequence[str] = ()
    """If this temp stands for only some outputs of its last dependency, the outputs that are not temporary."""

    @property
    def node(self) -> TaskId:
        """The task that people see when this one runs."""
        return self.deps[-1] if self.kept else self.id


class TaskBatch(NamedTuple):
    tasks: Sequence[TaskSpec]
    """Each comes after its dependencies."""
    targets: Sequence[TaskId]
    more: bool = False
    """Further tasks may follow, so the run is not over when these are done."""


ExpectedFile = tuple[str, int, int]
"""The path, size and mtime of a file that one machine has written, and that a shared file system may show late."""

CheckRequest = tuple[TaskSpec, int, bool]
"""A task, the number that its next attempt would have, and whether it is a temp that some task needs."""


class Fresh(NamedTuple):
    """The task is up to date."""

    present: bool = True
    """False for a temp that is up to date but deleted."""


class Stale(NamedTuple):
    """The task has to run."""

    reason: str
    request: Request
    seconds: float | None = None
    """How long the user says that this attempt takes."""
    orphan: tuple[str, float] | None = None
    """The host where a dead master's attempt may still run, and the seconds until its lease is surely over."""
    also_needs: Sequence[TaskId] = ()
    """Tasks further upstream whose outputs are not there, and have to be."""


class Expanded(NamedTuple):
    """A later() has named its dependencies. It is checked again when they are done."""

    tasks: Sequence[TaskSpec]
    """The tasks that are new to the master, each after its dependencies."""
    deps: Sequence[TaskId]


class Deferred(NamedTuple):
    """The check needs slow work first. The master does that off its loop, and then calls `resume` for the result."""

    resume: Callable[[], CheckResult]
    unseen: Sequence[ExpectedFile] = ()
    """Files that the master must see. If they do not show in time, the task fails."""
    read: Callable[[], object] | None = None
    """File reads for a thread. An error is ignored, since `resume` meets it again."""
    wait: Callable[[Callable[[], object]], object] | None = None
    """In place of `read`: starts work elsewhere, and calls its argument on the loop when that is done."""


CheckResult = Fresh | Stale | Expanded | Deferred | PwflowError
"""An error fails that one task."""


class ResourceGrant(NamedTuple):
    """What one attempt is given, and where."""

    attempt_id: int
    number: int
    """1 for a task's first attempt."""
    host: str
    remote_host: str
    """As `host`, but empty on the master's machine."""
    is_alone: bool
    """The run has no host but the master's machine."""
    cores: int
    mem: int
    gpus: Sequence[str]
    scratch: str = ""
    """The host's folder for the scratch folders of attempts."""
    rank: int = 0
    """Its place among the members of a multi-node task. They all have the `attempt_id` of the first."""
    others: tuple[int, ...] = ()
    """For the first member, the attempt ids of the rest."""
    original: PreparedAction | None = None
    """For a speculative copy, an attempt of the same task that is still running."""


class PreparedAction(Protocol):
    """What one attempt is to do. The front end gets this same object back in `finished`."""

    @property
    def work(self) -> TaskWork:
        """The task's part of the message to the worker."""

    @property
    def attachments(self) -> Sequence[Attachment]:
        """Messages that a worker must have had, once, before it can run this. Each has an `id`."""

    def show(self) -> str:
        """The action as the user would write it."""


Ending = Literal["succeeded", "failed", "cleared", "lost", "withdrawn"]
"""How an attempt ended. After "failed" its processes are gone; after "cleared" its partial outputs are put away too.
A "lost" attempt may still be running, and a "withdrawn" one never began."""

Read = tuple[str, int, "str | None"]
"""An input: its path as its producer spells it, its size, and the host that wrote it if that is on record."""


class FrontEnd(Protocol):
    """Its methods raise PwflowError for what the user has to fix. Only callables that it returns run on threads."""

    def plan(self) -> TaskBatch:
        """The tasks that it has not handed over yet. If the first batch has `more`, the master asks at every turn."""

    def check(self, requests: Sequence[CheckRequest], deadline: float) -> list[CheckResult]:
        """Results for the first requests: at least one, and no more once `time.monotonic()` passes `deadline`."""

    def inputs(self, task: TaskSpec, /) -> Sequence[Read]:
        """What a stale task reads. Tasks that share a long list may be given the same object."""

    def action(self, task: TaskSpec, grant: ResourceGrant, /) -> PreparedAction:
        """Record an attempt's start. The master flushes the journal before the attempt can begin."""

    def finished(self, action: Any, ending: Ending, result: AttemptResult | None) -> None:
        """Record an attempt's end, with the worker's result if it succeeded. Not called for a copy that has lost."""

    def abandoned(self, task: TaskSpec, /) -> None:
        """The task has failed, or needs one that has, or was called off. This run will not make its outputs."""

    # For attempts that outlive their master:

    def record_keys(self, task: TaskSpec, /) -> Sequence[str]:
        """What the task's start record goes by. Empty if `action` writes none."""

    def may_want_more(self) -> bool:
        """Whether the command may need tasks that it has not handed over, other than through an expansion."""

    def command(self) -> str:
        """Text that is the same for two runs of one workflow with the same targets."""

    def basis_of(self, action: Any, /) -> list[Any] | None:
        """What an open attempt is making its outputs from, as JSON for `adopt`. None while an input is being made."""

    def adopt(self, task: TaskSpec, grant: ResourceGrant, record: Any, /) -> PreparedAction | None:
        """The action of the dead master's attempt with this start record, if it does just what a new one would."""

    def accepts(self, action: Any, result: AttemptResult, record: Any, /) -> bool:
        """Whether an adopted attempt's success holds for this run. If so, `finished` and another check follow."""


class StagedFile(NamedTuple):
    """A file or directory that may travel under staged storage."""

    path: str
    name: str
    """Its path in a host's work folder."""
    size: int


class StagedPaths(Protocol):
    """Which files a task needs under staged storage, and what they are called on a host."""

    def name_on_hosts(self, key: str) -> str: ...
    def inputs(self, task: TaskSpec, /) -> list[StagedFile]: ...

    def checkpoint(self, task: TaskSpec, /) -> StagedFile | None:
        """Its size is -1 if the master has none."""

    def side_files(self, task: TaskSpec, result: AttemptResult, /) -> list[str]:
        """Those of the result's `beside` that belong with the task's outputs."""

    def arrived(self, key: str, /) -> None:
        """Call when a host's output has been put in the master's folder."""

    def replaceable(self, task: TaskSpec, /) -> dict[str, Sequence[Any]]:
        """The undeclared files that the task has written before, as `OutputPolicy.ours` has them."""

    def needed_on_master(self, task: TaskSpec, /) -> list[str]:
        """Outputs of other tasks that have to be in the master's folder before the task's check."""


Need = Literal["uses", "wants", ""]
USES: Final = "uses"
WANTS: Final = "wants"
NO_NEED: Final = ""
"""What a run needs of an output: the file as it now is; a file that is yet to be checked or made; or nothing."""


class DeclaredFiles(Protocol):
    """What a front end can do besides, if its tasks declare all their files. Temps, staging and partitions need it."""

    def deletion(self, task: TaskSpec, /) -> Callable[[], object]:
        """A function for a thread that deletes a temp's outputs, or returns why they stay."""

    def output_bytes(self, task: TaskSpec, /) -> int | None:
        """The size of a task's outputs when they were last made."""

    def unseen_results(self) -> list[ExpectedFile]:
        """Outputs from other hosts that the user will look at next, so the master must see them before it ends."""

    def needs(self) -> Iterable[tuple[str, str, Need]]:
        """The outputs that were planned since the last call, each with a digest of its recipe, for other runs."""

    def recorded_elsewhere(self, keys: set[str]) -> None:
        """Another run has changed the records under these keys."""

    def staged_paths(self) -> StagedPaths:
        """From this call on, actions for other hosts spell their paths as `name_on_hosts` does."""
