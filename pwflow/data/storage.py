"""The one interface through which the master learns where files are, and has them moved.

A new storage is a module with a class that inherits from `Affinity` and `Storage`, and one branch in `choice.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from pwflow.cluster.registry import HostRegistry
    from pwflow.cluster.spec import Cluster
    from pwflow.config.settings import Settings
    from pwflow.data.transfers import Transfers
    from pwflow.errors import PwflowError
    from pwflow.model.frontend import DeclaredFiles, FrontEnd, Read, TaskSpec
    from pwflow.model.resources import Request
    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import AttemptResult, OutputPolicy, ReleaseAttempt, StagingPlan
    from pwflow.scheduler import messages as m
    from pwflow.scheduler.scheduler import Scheduler
    from pwflow.state.events import LocalityFields
    from pwflow.state.journal import Journal

Near = tuple[tuple[int, int], ...]
"""Host ids, each with how many bytes of a task's inputs it holds."""


class StorageContext(NamedTuple):
    """What the master gives a storage. A storage reads the scheduler's state, but changes it only by events."""

    loop: Loop
    settings: Settings
    cluster: Cluster
    registry: HostRegistry
    """The hosts, with `post` for the scheduler's events and `emit` for the run log's."""
    front: FrontEnd
    files: DeclaredFiles | None
    journal: Journal
    scheduler: Scheduler
    send: Callable[[int, ReleaseAttempt], object]
    transfers: Callable[[], Transfers]
    stop: Callable[[PwflowError], object]


class Storage(Protocol):
    """Where a run's files are kept. No method blocks, and the defaults suit a storage on which no file has to move.

    The three flags say which methods the master must call for a task, so a plain task costs no call at all.
    """

    locates_inputs: bool
    """Whether to call `nearness` and `bytes_read` for a task that has inputs."""
    holds_tasks: bool
    """Whether to call `hold_placement`."""
    stages_files: bool
    """Whether to call the methods from `hold_check` to `deleted`. No task can then be sent before its check."""
    written: list[tuple[Sequence[str], str]]
    """Unless files are staged, the master appends the outputs of each success, with the name of its host."""

    def added(self, tasks: Sequence[TaskSpec]) -> None:
        """The front end has handed over these tasks."""

    def hold_placement(self, task: TaskSpec, request: Request, then: Callable[[], object]) -> bool:
        """Returns True, and calls back later, if a stale task cannot be queued yet. May raise PwflowError."""

    def nearness(self, task: TaskSpec, inputs: Sequence[Read]) -> tuple[Near, bool]:
        """Returns `near` and `fresh` for a stale task, as the scheduler takes them. Moved events follow any change."""

    def bytes_read(self, start: m.Start, inputs: Sequence[Read]) -> LocalityFields:
        """An attempt has begun. Returns what the run log says of its inputs."""

    def hold_check(self, task: TaskSpec, then: Callable[[PwflowError | None], object]) -> bool:
        """Returns True, and calls back later, if a task's check needs files that the master does not have yet."""
        return False

    def stage_in(self, start: m.Start, outputs: OutputPolicy) -> StagingPlan:
        """Sends an attempt's inputs to its host, where the attempt waits for them."""
        return {}

    def stage_out(self, ended: m.Ended, result: AttemptResult) -> None:
        """Amends `result`, and posts `ended` once the master's folder is as a shared one would be after the attempt."""

    def accepted(self, start: m.Start) -> None:
        """The attempt has succeeded, and its outputs are the task's."""
        return None

    def given_up(self, start: m.Start) -> None:
        """The attempt has ended in any other way, or was withdrawn."""
        return None

    def abandoned(self, task: TaskSpec) -> None:
        """This run will not make the task's outputs."""
        return None

    def deleted(self, task: TaskSpec) -> None:
        """A temp's outputs are being deleted."""
        return None

    def catch_up(self) -> m.FilesLost | None:
        """Returns the event for outputs that were lost with hosts. Call it once the scheduler has heard of those."""

    def host_is_called(self, host: int, names: Sequence[str]) -> None:
        """A host has said by which names a file system may know it."""
        return None

    def evacuate(self, host: int, then: Callable[[], object]) -> None:
        """Calls back once a host that is to leave holds no file's only copy."""
        then()

    def has_work_left(self) -> bool:
        """Whether results have yet to reach the master. Ask once the scheduler has nothing left to do."""
        return False

    def flush(self) -> bool:
        """Records where the `written` files are. Returns False while some answer about that is outstanding."""
        return True

    def close(self) -> None:
        """Ends all that the storage has started."""
        return None
