"""Every event of the run log, declared once. docs/state.md lists the same events and fields, and a test compares them.

An event is written as a plain dict whose first key is `event`: `emit({"event": "note", "text": text})`. Its fields
appear in the log in the order given. Import this module only under `TYPE_CHECKING`, so that a run does not pay for it.
It is loaded only to find a damaged value in a log, which `impossible_field` does from these declarations.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_args, get_origin, get_type_hints

if TYPE_CHECKING:
    from typing_extensions import NotRequired
else:

    class NotRequired:
        """Stands in for typing.NotRequired, which Python 3.10 lacks. Only the type checker needs the difference."""

        def __class_getitem__(cls, field_type):
            return field_type


_RANGE = (0, 1e24)  # the values that a number may have, unless its type is annotated with another range
Seconds = Annotated[float, (0, 1e11)]  # a duration, or a time since 1970
ExitStatus = Annotated[int, (-1e24, 1e24)]  # a negative status is the signal that killed the process


class HeaderEvent(TypedDict):
    """The first line of a log."""

    event: Literal["log"]
    format: int
    run: str


class BaseEvent(TypedDict, total=False):
    """What every event after the header may have."""

    time: Seconds  # the writer adds the present time, unless the event brings its own
    secrets: Mapping[str, str]
    """Variables whose values the writer masks in this event alone. This field is never stored."""


class RunStartedEvent(BaseEvent):
    """A run has begun, in this process on this machine. The first release did not name them."""

    event: Literal["run_started"]
    targets: Sequence[str]
    arguments: Sequence[str]
    pid: NotRequired[int]
    host: NotRequired[str]


class PlannedEvent(BaseEvent):
    """Planning is over, and `to_check` tasks are not plainly up to date."""

    event: Literal["planned"]
    to_check: int
    hosts: Sequence[str]


class RuleEvent(BaseEvent):
    """A line of the workflow that declares tasks, with the number by which `tasks` events refer to it."""

    event: Literal["rule"]
    rule: int
    label: str
    place: str
    named: NotRequired[bool]  # True if the label is the rule's name, and no pattern


class TasksEvent(BaseEvent):
    """Tasks to check, numbered from `first`. Each list has an item for each task."""

    event: Literal["tasks"]
    first: int
    rules: Sequence[int | None]  # None stands for a task with no action
    needs: Sequence[Sequence[int]]
    expected_ms: NotRequired[Sequence[int | None]]


class TaskGrewEvent(BaseEvent):
    """The function of a later() has run. It declared the last `added` tasks, and its task gains the `needs`."""

    event: Literal["task_grew"]
    node: int
    needs: Sequence[int]
    added: int


class TasksSettledEvent(BaseEvent):
    """Tasks that will not run, since they are up to date or since they or their inputs failed."""

    event: Literal["tasks_settled"]
    up_to_date: Sequence[int]
    abandoned: Sequence[int]


class HostUpEvent(BaseEvent):
    event: Literal["host_up"]
    host: str
    cores: int
    mem: int
    gpus: int
    again: bool  # True if the host had been lost
    python: str
    workdir: str
    shared: bool  # True if the host sees the master's working folder
    staged: NotRequired[bool]


class HostLostEvent(BaseEvent):
    event: Literal["host_lost"]
    host: str
    cause: str
    was_up: bool
    again: bool  # True if the host was lost already


class HostRetiredEvent(BaseEvent):
    """A host gets no more tasks, since so many in a row failed only there."""

    event: Literal["host_retired"]
    host: str
    failures: int


class HostDrainingEvent(BaseEvent):
    """A host is about to leave. With `evict`, its running tasks are stopped."""

    event: Literal["host_draining"]
    host: str
    cause: str
    evict: bool


class HostLeftEvent(BaseEvent):
    event: Literal["host_left"]
    host: str
    cause: str


class JobSubmittedEvent(BaseEvent):
    event: Literal["job_submitted"]
    pool: str
    job: str


class JobStartedEvent(BaseEvent):
    event: Literal["job_started"]
    pool: str
    job: str
    hosts: Sequence[str]


class JobEndedEvent(BaseEvent):
    event: Literal["job_ended"]
    pool: str
    job: str
    cause: str


class ListeningEvent(BaseEvent):
    """The master accepts workers that bring the ticket in the file `ticket`."""

    event: Literal["listening"]
    where: str
    ticket: str


class ActionFields(TypedDict, total=False):
    """What it takes to repeat an attempt by hand: `run` with what belongs to it, or else `action`, in words."""

    run: str | Sequence[str]  # a script for bash, or a list of arguments
    env: Mapping[str, str]
    input_list: tuple[str, Sequence[str]]  # the path behind `{input_list}`, and that file's lines
    outputs: Sequence[str]  # left out if the task's name is its only output
    scratch: str  # the folder behind `{scratch}`
    log: str  # the task's `log`, which has its output
    action: str
    software: str
    container: str


class LocalityFields(TypedDict, total=False):
    """The size of an attempt's inputs whose location is known, and how much of that its own host stores."""

    input_bytes: int
    local_bytes: int


class GangFields(TypedDict, total=False):
    """For a task on several hosts: each member's host, the id in its `output` events, and its cores."""

    hosts: Sequence[str]
    ids: Sequence[int]
    host_cores: Sequence[float]


class AttemptStartedEvent(BaseEvent, ActionFields, LocalityFields, GangFields):
    event: Literal["attempt_started"]
    id: int
    task: str
    host: str
    attempt: int  # counted from 1 for each task
    cores: float
    reason: str
    total: int  # the number of tasks that have run or may still have to
    node: int  # the task's number in the `tasks` events
    mem: NotRequired[int]
    copy: NotRequired[bool]  # present for a speculative attempt
    taken_from: NotRequired[str]  # the lasting id of an attempt that has outlived its master


class OutputEvent(BaseEvent):
    """Some of what an attempt printed, after `skipped` bytes that are not kept. It may precede the attempt's start."""

    event: Literal["output"]
    id: int
    text: str
    skipped: NotRequired[int]


class OutputFullEvent(BaseEvent):
    """The log holds as much output as it may, and no more follows."""

    event: Literal["output_full"]


class UsageFields(TypedDict, total=False):
    clock_us: int  # the attempt's start, on a clock of its host
    cpu_us: int
    peak_mem: int
    read: int
    written: int
    output_bytes: int


class FailureFields(TypedDict):
    """How an attempt ended, and what is needed to put a failure into words."""

    cause: str
    status: NotRequired[ExitStatus | None]
    detail: NotRequired[str | None]
    tail: NotRequired[str]  # the end of what the attempt printed
    confirmed: NotRequired[bool]  # True if the kernel counted a kill for memory
    mem: NotRequired[int]
    timeout: NotRequired[float | None]


class AttemptEndedEvent(BaseEvent, FailureFields, UsageFields):
    """An attempt is over. It succeeded if its `cause` is "ok"."""

    event: Literal["attempt_ended"]
    id: int
    task: str
    host: str
    attempt: int
    seconds: NotRequired[Seconds]
    kept: NotRequired[Sequence[str]]  # copies of earlier outputs that were set aside
    stragglers: NotRequired[int]  # present if the attempt left processes, which were killed

    # For an attempt that did not succeed:
    again: NotRequired[bool]
    evicted: NotRequired[bool]
    member: NotRequired[str]  # which of a task's several hosts failed
    place: NotRequired[str]
    command: NotRequired[str]
    log: NotRequired[str]
    advanced: NotRequired[bool]  # True if the task's checkpoint moved on

    # For a task with speculative attempts:
    saved: NotRequired[float]  # the seconds that a winning copy is estimated to have saved
    dismissed: NotRequired[str]  # how an attempt ended whose result does not count
    failure: NotRequired[FailureFields]
    wasted: NotRequired[float]  # the core seconds that a dismissed attempt used


class AttemptWithdrawnEvent(BaseEvent):
    """A worker gave an attempt back unstarted."""

    event: Literal["attempt_withdrawn"]
    id: int
    task: str


class TaskFailedEvent(BaseEvent):
    """A task will not be tried again."""

    event: Literal["task_failed"]
    task: str
    node: int
    place: str
    cause: str | None  # None if the task's last attempt tells why
    optional: bool


class TaskFencedEvent(BaseEvent):
    """A task waits, for so many seconds at most, until an earlier run's attempt on `host` is surely over."""

    event: Literal["task_fenced"]
    task: str
    host: str
    seconds: Seconds


class TaskWaitsEvent(BaseEvent):
    """A task waits for another run, which is making its outputs or counts on them as they are. `text` says which."""

    event: Literal["task_waits"]
    task: str
    run: str
    text: str


class SoftwareEvent(BaseEvent):
    """A step in providing a software environment. It has `seconds` once it is over."""

    event: Literal["software"]
    did: str
    name: str
    key: str
    host: str
    seconds: NotRequired[Seconds]


class LocatedEvent(BaseEvent):
    """The hosts that store each of some files."""

    event: Literal["located"]
    files: Mapping[str, Sequence[str]]


class StagedEvent(BaseEvent):
    """Files were copied from one host to another. An empty name stands for the master."""

    event: Literal["staged"]
    source: str
    target: str
    files: int
    paths: Sequence[str]  # the first 10
    bytes: int
    seconds: Seconds


class CachedEvent(BaseEvent):
    """The result cache has stood in for a task that once took `saved` seconds."""

    event: Literal["cached"]
    task: str
    saved: Seconds
    fetched: bool  # False if nothing wants the outputs, so that they stay in the cache
    kept: Sequence[str]


class DigestedEvent(BaseEvent):
    """In a run with hosts, a large file was read for the result cache."""

    event: Literal["digested"]
    path: str
    host: str
    seconds: Seconds


class UrlEvent(BaseEvent):
    """An input is being fetched, of which `done` bytes have come, or an output was sent."""

    event: Literal["url"]
    did: str
    url: str
    bytes: int  # 0 if that is not known
    done: int


class PartitionedEvent(BaseEvent):
    """The graph was partitioned, and each host is to have so many tasks."""

    event: Literal["partitioned"]
    tasks: Mapping[str, int]


class WarningEvent(BaseEvent):
    event: Literal["warning"]
    text: str


class NoteEvent(BaseEvent):
    event: Literal["note"]
    text: str


class InterruptedEvent(BaseEvent):
    """The master got a signal, and tasks have `grace` seconds to stop."""

    event: Literal["interrupted"]
    signal: int
    grace: float


class DetachedEvent(BaseEvent):
    """The run has no terminal any more, so `--watch` shows what it prints from here on."""

    event: Literal["detached"]


class SavingsEvent(BaseEvent):
    """How much time speculation is estimated to have saved. `unjudged` wins had nothing to be compared with."""

    event: Literal["savings"]
    seconds: Seconds
    margin: float | None
    unjudged: int


class RuleTimesEvent(BaseEvent):
    """The mean duration of each rule's successes, by its label. A later run finds this at the end of the log."""

    event: Literal["rule_times"]
    seconds: Mapping[str, float]


class RunEndedEvent(BaseEvent):
    """The last event of a run that was not killed."""

    event: Literal["run_ended"]
    outcome: str  # one of "done", "failed" and "interrupted"
    seconds: Seconds
    ran: int
    up_to_date: int
    not_run: int
    failed: Sequence[str]
    optional_failed: Sequence[str]
    error: NotRequired[str]  # what stopped the run, other than a task or a signal
    next: NotRequired[str]  # the run in which the same command goes on with another pass


LogEvent = (
    RunStartedEvent
    | PlannedEvent
    | RuleEvent
    | TasksEvent
    | TaskGrewEvent
    | TasksSettledEvent
    | HostUpEvent
    | HostLostEvent
    | HostRetiredEvent
    | HostDrainingEvent
    | HostLeftEvent
    | JobSubmittedEvent
    | JobStartedEvent
    | JobEndedEvent
    | ListeningEvent
    | AttemptStartedEvent
    | OutputEvent
    | OutputFullEvent
    | AttemptEndedEvent
    | AttemptWithdrawnEvent
    | TaskFailedEvent
    | TaskFencedEvent
    | TaskWaitsEvent
    | SoftwareEvent
    | LocatedEvent
    | StagedEvent
    | CachedEvent
    | DigestedEvent
    | UrlEvent
    | PartitionedEvent
    | WarningEvent
    | NoteEvent
    | InterruptedEvent
    | DetachedEvent
    | SavingsEvent
    | RuleTimesEvent
    | RunEndedEvent
)
"""Any event after the header."""

Emit = Callable[[LogEvent], object]  # `RunLog.emit`, or something that passes events on to it


@cache
def declared_fields() -> dict[str, dict[str, Any]]:
    """For each kind of event, the header included, the type of each field that is stored."""
    fields = [get_type_hints(event, include_extras=True) for event in (HeaderEvent, *get_args(LogEvent))]
    return {
        get_args(types["event"])[0]: {name: types[name] for name in types.keys() - {"event", "secrets"}}
        for types in fields
    }


def impossible_field(event: Mapping[str, object]) -> str | None:
    """The first field whose value does not fit its declaration. Missing and unknown fields pass."""
    return _misfit(event, declared_fields().get(str(event["event"]), {"time": Seconds}))


def _misfit(fields: Mapping[str, object], types: Mapping[str, Any]) -> str | None:
    return next((name for name, value in fields.items() if name in types and not _fits(value, types[name])), None)


def _fits(value: object, declared: Any) -> bool:
    """Whether a value that was read from JSON has the declared type."""
    origin, parts = get_origin(declared), get_args(declared)
    if origin is Annotated or declared in (int, float):
        least, limit = parts[1] if parts else _RANGE
        return isinstance(value, int | float) and not isinstance(value, bool) and least <= value < limit
    if origin in (typing.Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if origin is Sequence:
        return isinstance(value, list) and all(_fits(item, parts[0]) for item in value)
    if origin is tuple:
        return isinstance(value, list) and len(value) == len(parts) and all(map(_fits, value, parts))
    if origin is Mapping:
        return isinstance(value, dict) and all(_fits(item, parts[1]) for item in value.values())
    if typing.is_typeddict(declared):
        return isinstance(value, dict) and not _misfit(value, get_type_hints(declared, include_extras=True))
    return isinstance(value, declared)
