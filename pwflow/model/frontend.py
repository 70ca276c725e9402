"""What a master needs from a front end. The master knows no workflow language, and a front end no host."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from pwflow.errors import Place
from pwflow.model.resources import Request


class Task(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def deps(self) -> Sequence[Task]: ...
    @property
    def makes(self) -> Sequence[str]: ...
    @property
    def place(self) -> Place: ...


class Traits(NamedTuple):
    """What the core is told of a task before it is checked. See `Node` for the meanings."""

    group: bool
    stands_for_inputs: bool
    tolerant: bool
    awaits_expansion: bool
    temp: bool
    wanted: bool
    priority: float
    seconds: float
    family: object
    retries: int | None
    sure_request: Request | None
    steal: bool = True
    may_copy: bool = False


class UpToDate(NamedTuple):
    present: bool


class MustRun(NamedTuple):
    reason: str
    request: Request
    seconds: float | None
    orphan: tuple[str, float] | None
    """The host where a dead master's attempt may still be running, and the seconds until its lease is surely over."""


class Expanded(NamedTuple):
    tasks: Sequence[Task]
    """Those that are new to the master, each after its inputs."""
    deps: Sequence[Task]


class ResourceGrant(NamedTuple):
    """Where an attempt is to run."""

    attempt_id: int
    number: int
    host: str
    is_local: bool
    is_alone: bool
    """The run has no host but the master's machine."""
    cores: int
    mem: int
    gpus: list[str]
    rank: int = 0
    """Among the members of a multi-node task. They all have the `attempt_id` of the first."""
    others: tuple[str, ...] = ()
    """For the first member, the hosts of the rest."""
    rival: Job | None = None
    """For a copy, another attempt of its task that is still running."""

    @property
    def remote_host(self) -> str:
        """Empty on the master's machine."""
        return "" if self.is_local else self.host


class Job(Protocol):
    """One attempt, from when its start is recorded. Exactly one of accept, reject and withdraw ends it."""

    @property
    def order(self) -> dict[str, Any]:
        """The task's part of the worker's run message."""

    @property
    def attachments(self) -> Sequence[dict[str, Any]]:
        """Messages that a worker must have had, once, before this order. Each has an `id`."""

    def show(self) -> str: ...
    def accept(self, result: dict[str, Any]) -> None: ...
    def reject(self, gone: bool, cleared: bool) -> None:
        """`gone`: its processes are known to have ended. `cleared`: what it wrote has been put away."""

    def withdraw(self) -> None: ...


Read = tuple[str, int, "str | None"]
"""An input: its path as its producer spells it, its size, and the host that wrote it if that is on record."""


class StagedFile(NamedTuple):
    """A file or directory that may travel under staged storage."""

    path: str
    name: str
    """Its path in a host's work folder."""
    size: int


class Shipping(Protocol):
    """What staged storage needs to know."""

    def name_on_hosts(self, key: str) -> str: ...
    def inputs(self, task: Any) -> list[StagedFile]: ...

    def checkpoint(self, task: Any) -> StagedFile | None:
        """Its size is -1 if the master has none."""

    def needed_at_home(self, task: Any) -> list[str]:
        """Outputs of other tasks that have to be in the master's folder before the task's check."""


class FrontEnd(Protocol):
    """Its methods raise PwflowError for what the user has to fix. Only returned callables may run on a thread."""

    def traits(self, tasks: Sequence[Any]) -> list[Traits]: ...

    def label(self, task: Any) -> str:
        """The pattern that the task was made from, or else its name."""

    def is_timed(self, task: Any) -> bool:
        """Whether its `Traits.seconds` rests on an earlier run or on the user's word, and is no mere guess."""

    def unseen(self, task: Any) -> list[tuple[str, int, int]]:
        """Files from other hosts that the master must see, with this size and mtime, before the check."""

    def unseen_results(self) -> list[tuple[str, int, int]]:
        """The same for what the user will look at next."""

    def reading_ahead(self, task: Any) -> Callable[[], object] | None:
        """The slow file reads of a check, if it has any, to be done first."""

    def check(self, task: Any, attempt: int, wanted: bool) -> UpToDate | MustRun | Expanded: ...
    def start(self, task: Any, grant: ResourceGrant) -> Job: ...
    def abandon(self, task: Any) -> None: ...
    def deletion(self, task: Any) -> Callable[[], object]: ...

    def reads(self, task: Any) -> Sequence[Read]:
        """For a task that has to run. Tasks that share a long list may be given the same object."""

    def made_bytes(self, task: Any) -> int | None:
        """The size of its outputs when they were last made."""

    def shipping(self) -> Shipping:
        """From then on, orders for other hosts spell their paths as `name_on_hosts` does."""
