"""Every message between the master, a gateway, a worker, a runner and a builder.

A message is a plain dict whose "op" names its type, and a field that does not apply is left out. Code writes messages
as dict literals and imports this module only under TYPE_CHECKING, so the types cost a host nothing. The one exception
is `cluster/validation.py`, which derives from these declarations its checks of what workers send.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, Sequence, Tuple, TypedDict, Union, final

if TYPE_CHECKING:
    from typing_extensions import NotRequired

# JSON turns a tuple into a list, so a receiver indexes and unpacks these, and never hashes them.
OutputStamp = Tuple[int, int, str, str]  # a file's size, mtime in ns, digest if it is small, and target if it is a link
WrittenFile = Tuple[str, int, int]  # a path, with the size and mtime that the host which wrote it saw


# The request to run a task. Each part has one author, and nobody changes a part once it is built.


class AttemptInfo(TypedDict):
    id: int  # unique in the run, and carried by all later messages about the attempt
    task: str
    number: int  # 1 for the task's first attempt
    speculative: NotRequired[int]
    """The id of the attempt that this copies, or its own. It touches only private folders until its verdict."""


class WorkerSlot(TypedDict):
    """When an attempt may start. Attempts that ask for the same resources share a group of slots."""

    group: int
    width: int  # how many attempts of the group may run at once
    cores: int
    ahead: NotRequired[bool]  # sent before a slot was free, so the worker returns it when another attempt fails
    after: NotRequired[int]  # the attempt whose slot this one takes; unless that succeeds, this one is dropped
    may_defer: NotRequired[bool]  # the attempt may end as "late" rather than hold cores to wait for inputs or software


class _Action(TypedDict):
    env: NotRequired[dict[str, str]]
    timeout: NotRequired[float]


@final
class Command(_Action):
    command: str | list[str]  # a script for bash, or the words of a command that needs no shell
    redirected: NotRequired[tuple[list[str], str]]  # the parts of a plain `WORDS > PATH`, which needs no bash
    input_list: NotRequired[tuple[str, Sequence[str]]]  # a file to write for the command, and the paths to list in it
    is_proxy: NotRequired[bool]  # the command is pwflow's own, and has a service run the task's


class ViewFields(TypedDict):
    """What a runner makes a Python action's `t` from."""

    name: str
    input: Sequence[str]
    input_spans: dict[str, list[int]]
    output: Sequence[str]
    output_spans: dict[str, list[int]]
    wildcards: dict[str, str]
    params: str | None  # pickled
    args: dict[str, str]
    input_bytes: int
    attempt: int
    cores: int
    mem_mb: int | None
    host: str
    checkpoint: str | None
    log: str | None
    scratch: str | None


@final
class PythonCall(_Action):
    function: str  # the id of a PickledCode that the worker has been sent
    view: ViewFields
    setup: NotRequired[str]  # shell lines to run before Python starts


class OutputPolicy(TypedDict):
    """An attempt's outputs, and what the records know of the files that may lie in their way."""

    paths: Sequence[str]  # the path of a directory ends in "/"
    private: NotRequired[str]  # the name of the folder beside each output in which an atomic attempt writes
    checkpoint: NotRequired[str]
    ours: NotRequired[dict[str, Sequence[Any]]]  # the OutputStamps of earlier successes' files, which may be replaced
    sources: NotRequired[Sequence[Sequence[Any]]]  # the path and size of each input that no task could make again
    partial_outputs: NotRequired[dict[str, Sequence[int] | None]]
    """Where an unfinished attempt may have written, each with the size and mtime of what lay there before."""
    stale_folders: NotRequired[Sequence[str]]  # the private folders that earlier attempts have left
    failed_copies: NotRequired[dict[str, str]]  # by output, the mark of the `._fail_` copy that the last failure left
    usual_readers: NotRequired[int]  # the read bits that the umask leaves; the result is to have `digests` and `modes`
    wants_side_files: NotRequired[bool]  # the result is to have `beside`, as it always does in a work folder
    watched: NotRequired[Sequence[str]]  # files that a Makefile's recipe may write, which are stamped but never moved


class StagingPlan(TypedDict):
    """Under staged storage, an attempt waits for a ReleaseAttempt."""

    outputs: NotRequired[list[str]]  # their paths in the work folder; absent on the master's machine, which has none


class SoftwareUse(TypedDict):
    id: str  # the id of a DefineSoftware that the worker has been sent
    mounts: NotRequired[list[str]]  # for a container, the paths besides the outputs that must be visible in it


class GangRole(TypedDict):
    """What a front end decides about one host's part in a multi-node task."""

    rank: int
    folder: str  # where the member writes its host files
    holds: bool  # the member only reserves cores for processes that rank 0 starts on its host
    replica: bool  # each member runs the action itself


class GangPlace(TypedDict):
    """What the master adds to a GangRole."""

    machine: str
    size: int


class LogTarget(TypedDict):
    """The file that takes an attempt's output."""

    path: str  # on the host
    shown: str  # in the project
    shared: NotRequired[bool]  # another attempt of the task writes to it too, and has emptied it
    on_master: NotRequired[bool]  # storage is staged, so the master keeps a copy, from TaskOutputs with an `offset`


class TaskWork(TypedDict):
    """A front end's part of a RunTask."""

    action: Command | PythonCall
    outputs: OutputPolicy
    awaited: NotRequired[Sequence[WrittenFile]]  # inputs that another host has just written, which may be slow to show
    folders: NotRequired[list[str]]  # those that it reads in, whose names its host may have cached
    software: NotRequired[SoftwareUse]
    member: NotRequired[GangRole]
    log: NotRequired[LogTarget]
    scratch: NotRequired[str]  # a folder to make for the attempt, in the `scratch` of the worker's Hello


class RunTask(TaskWork):
    """Asks a worker for one attempt. The answer is an AttemptResult, unless the attempt is returned unstarted."""

    op: Literal["run"]
    attempt: AttemptInfo
    slot: WorkerSlot
    staging: NotRequired[StagingPlan]
    replaced: NotRequired[dict[str, int]]  # the earlier mtimes of awaited files, which the host may still be seeing
    gang: NotRequired[GangPlace]


# The result of an attempt.

Cause = Literal["ok", "exit", "memory", "timeout", "output", "cancelled", "too_long", "error", "late"]


class ObservedUse(TypedDict, total=False):
    """What a Python action was seen to use. Paths are relative to the project."""

    opened: list[str]
    wrote: list[str]
    outside: list[str]  # the absolute paths of other files that it has read
    variables: list[str]
    commands: list[str | list[str]]
    took_source: bool  # the action has moved or removed a file of the project that it had not declared


class OutputReport(TypedDict, total=False):
    """What a worker has done with an attempt's outputs."""

    stamps: list[OutputStamp]  # after a success, one for each output
    evidence: list[str]  # for each output, what `stamps.evidence_of` gives
    side: dict[str, OutputStamp]  # the other files that an atomic attempt wrote beside its outputs
    beside: dict[str, tuple[int, int, bool, str]]  # for other attempts: size, mtime, whether it is new, and any digest
    digests: list[str]  # for each output, a digest of all its content
    modes: list[str]  # for each output, what `stamps.odd_modes` gives
    took_source: bool  # one of the policy's `sources` is gone, so an output may be its only copy
    cleared: bool  # what a failed attempt wrote has been dealt with as `failed_target` says
    failed_copies: list[str]  # for each output, the mark of its new `._fail_` copy, or an empty string


class AttemptResult(OutputReport, ObservedUse):
    """Sent when all of an attempt's processes are gone."""

    op: Literal["ended"]
    id: int
    cause: Cause
    seconds: float
    usage: NotRequired[tuple[int, int, int, int, int]]
    """The start and the CPU time in microseconds, then the bytes of peak memory, read and written. -1 is unknown."""
    status: NotRequired[int]  # the exit status, or minus the number of the fatal signal
    detail: NotRequired[str]
    tail: NotRequired[str]  # the end of what the attempt printed
    confirmed: NotRequired[bool]  # for the cause "memory": the kernel has counted a kill for lack of memory
    advanced: NotRequired[bool]  # the attempt did not succeed, but has changed its checkpoint
    stragglers: NotRequired[int]  # how many processes outlived the action and were killed
    kept: NotRequired[list[str]]  # files that were set aside and not removed, since they may be the user's
    watched: NotRequired[dict[str, tuple[int, int, str] | None]]  # those that exist, with each file's stamp


# The master's other messages to a worker.


class StorageSetup(TypedDict, total=False):
    """What a host needs besides a plain shared folder."""

    gfarm: str  # the working folder's path in Gfarm, which the worker mounts if the host has not
    staged: str | None  # the folder in which to make a work folder, or None for the host's temporary folder
    tell_names: bool
    clear_mounts: bool


class WorkerSetup(TypedDict):
    """The first message. The worker answers with a Hello or a SetupRefused."""

    op: Literal["setup"]
    workdir: str
    witness: str  # a file of this run; a host that sees it shares the master's folder
    env: dict[str, str]
    inherit: bool  # tasks also get the variables that the worker was started with
    kept: str | None  # a pattern for the names of those variables, or None for all
    umask: int
    sweep: list[str]  # the marks of earlier workers on the host, whose processes must be killed first
    heartbeat: float
    grace: float
    file_wait: float
    hash_limit: int
    failed_target: str
    storage: NotRequired[StorageSetup]
    volume: NotRequired[str]  # the working folder is to be found below this mount point, by the witness
    scratch: NotRequired[str]  # the hosts file's, which may hold variables


class HeartbeatEcho(TypedDict):
    """Returns a Heartbeat, which extends the worker's lease."""

    op: Literal["echo"]
    at: float


class Linger(TypedDict):
    """If the master goes, the worker's attempts may go on for so many seconds, while this file of its own is there."""

    op: Literal["linger"]
    path: str
    seconds: float


class OutputCredit(TypedDict):
    """The master has shown this much task output, so the worker may send as much again."""

    op: Literal["credit"]
    bytes: int


class RecallAttempts(TypedDict):
    """Asks for those of these attempts that have not started."""

    op: Literal["recall"]
    ids: list[int]


class CancelAttempt(TypedDict):
    op: Literal["cancel"]
    id: int
    grace: float  # the seconds from TERM to KILL


class PublishVerdict(TypedDict):
    """Tells a speculative attempt whether it is the one of its task that moves its outputs into place."""

    op: Literal["verdict"]
    id: int
    may_publish: bool
    folders: list[str]  # for the winner, the private folders of all the task's attempts


class GangProceed(TypedDict):
    """Lets a member of a multi-node task start, with `files` and `variables`, or ends its wait for the others.

    With `over`, rank 0 learns that it is alone, and a member that only holds cores that rank 0 has succeeded.
    """

    op: Literal["go"]
    id: int
    files: NotRequired[dict[str, str]]
    variables: NotRequired[dict[str, str]]
    over: NotRequired[bool]


class GangPartners(TypedDict):
    """Lets a member of a multi-node task go on without a master. Each partner is a worker's file and an attempt."""

    op: Literal["partners"]
    id: int
    partners: list[tuple[str, int]]


class SyncFiles(TypedDict):
    op: Literal["sync"]
    id: int
    paths: list[str]


class DigestFile(TypedDict):
    op: Literal["digest"]
    id: int
    path: str
    times: tuple[int, int, int]  # the size, mtime and ctime that it must have before and after it is read


class Shutdown(TypedDict):
    op: Literal["bye"]
    sweep: bool  # the watchdog is to kill every process of the worker's tasks, and then send Swept


# A worker's other messages to the master.


class Hello(TypedDict):
    """The worker is ready, and has these resources."""

    op: Literal["hello"]
    protocol: int
    python: str
    cores: int
    mem: int
    gpus: list[str]
    workdir: str
    shared: bool  # the host sees the setup's `witness`
    clock: float
    scratch: NotRequired[str]  # a folder of this worker's own, which it makes when a task first needs it


class SetupRefused(TypedDict):
    op: Literal["refuse"]
    cause: str


class Heartbeat(TypedDict):
    op: Literal["beat"]
    at: float  # the worker's monotonic clock


class TaskOutput(TypedDict):
    """What an attempt has printed, in base 64."""

    op: Literal["output"]
    id: int
    stream: Literal[1, 2]
    data: str
    offset: NotRequired[int]  # the data belongs in the attempt's log, where it replaces all from this byte on


class AttemptsReturned(TypedDict):
    """These attempts have not started, and never will."""

    op: Literal["returned"]
    ids: list[int]


class WaitOver(TypedDict):
    """What a deferred attempt was waiting for has come, or is no longer worth waiting for."""

    op: Literal["visible"]
    id: int


class PublishRequest(TypedDict):
    """A speculative attempt's processes have ended, and it waits for a PublishVerdict."""

    op: Literal["finished"]
    id: int
    succeeded: bool


class GangProgress(TypedDict):
    """A member of a multi-node task has reached a stage. With "here" it says how it can be reached."""

    op: Literal["member"]
    id: int
    stage: Literal["here", "prepared", "succeeded", "failed"]
    machine: NotRequired[str]
    mark: NotRequired[str]
    job: NotRequired[str]
    prefix: NotRequired[str]  # the folder of its software environment
    address: NotRequired[str]
    port: NotRequired[int]  # a free one; only rank 0 sends this and `address`


class FilesSynced(TypedDict):
    op: Literal["synced"]
    id: int
    ok: bool


class FileDigested(TypedDict):
    op: Literal["digested"]
    id: int
    digest: str  # empty if the file had other times, or could not be read


class HostAliases(TypedDict):
    """The names by which a file system may know the host."""

    op: Literal["names"]
    names: list[str]


class FilesStranded(TypedDict):
    """A worker's last message, if tasks have written files that are deleted with its work folder."""

    op: Literal["stranded"]
    paths: list[str]  # the first few
    count: int


class MountsCleared(TypedDict):
    """The mount points that dead workers had left."""

    op: Literal["mounts"]
    cleared: list[str]
    stuck: list[str]


class JobEnding(TypedDict):
    """The batch system has given the worker's job notice."""

    op: Literal["leaving"]


class Swept(TypedDict):
    """From the watchdog: the worker is dead, and none of its tasks' processes is left."""

    op: Literal["swept"]
    cause: NotRequired[str]  # from a launcher that has seen the whole host end


# File transfers. The master asks one end for each piece and hands it to the other; both ends answer with a PieceDone.


class FilesToRead(TypedDict):
    paths: list[str]
    stamps: list[list[int] | None]  # the size and mtime that each path must still have, where they are known
    may_lack: bool
    follow: bool  # links to directories are sent as directories


class FilesToWrite(TypedDict):
    paths: list[str]
    limit: int | None
    in_store: bool  # the paths are in the software store, which may lie outside the work folder


class ReadPiece(TypedDict):
    op: Literal["stage"]
    do: Literal["read"]
    id: int
    size: int
    files: FilesToRead | None  # only the first request of a transfer names its files


class WritePiece(TypedDict):
    op: Literal["stage"]
    do: Literal["write"]
    id: int
    data: str
    last: bool
    files: FilesToWrite | None


class CloseTransfer(TypedDict):
    op: Literal["stage"]
    do: Literal["close"]
    id: int


class RemoveFiles(TypedDict):
    op: Literal["stage"]
    do: Literal["remove"]
    paths: list[str]
    in_store: bool


class ReleaseAttempt(TypedDict):
    """A staged attempt may start, or with a `problem` must fail."""

    op: Literal["stage"]
    do: Literal["release"]
    id: int
    problem: str
    inputs: dict[str, int]  # the version of each input
    outputs: list[str]


class PieceDone(TypedDict):
    op: Literal["piece"]
    id: int
    data: str
    last: bool
    problem: str


TransferRequest = Union[ReadPiece, WritePiece, CloseTransfer, RemoveFiles]
StageRequest = Union[TransferRequest, ReleaseAttempt]


# Software. Each `request` names one builder process: a definition's id, "pack KEY" or "clean".


class SoftwareFiles(TypedDict):
    """What an environment is built from. `software.spec.Spec` explains the fields."""

    name: str
    kind: str
    digest: str
    file: str
    start: str
    files: dict[str, tuple[str, bool]]  # each file's content in base64, and whether it is executable
    links: dict[str, str]
    variables: dict[str, str]
    reads_in_place: bool
    names_index: bool
    versions: dict[str, dict[str, str]]


class ContainerImage(TypedDict):
    image: str
    digest: str
    versions: dict[str, dict[str, str]]
    revision: str
    args: dict[str, tuple[str, ...]]  # the user's options for each engine
    engine: str | None


class StoreLocation(TypedDict):
    folder: str
    project: str  # empty if the store lies within the project


class DefineSoftware(TypedDict):
    """All the software of one task. A worker gets it once, before the first task that names its `id`."""

    op: Literal["software"]
    do: Literal["learn"]
    id: str
    kind: str  # its name in the scheduler's resource requests
    software: SoftwareFiles | None
    container: ContainerImage | None
    caches: dict[str, str]
    setup: str
    store: StoreLocation
    scratch: str
    file_wait: float


class ProvideSoftware(TypedDict):
    op: Literal["software"]
    do: Literal["provide"]
    request: str


class PackSoftware(TypedDict):
    op: Literal["software"]
    do: Literal["pack"]
    request: str
    key: str
    store: StoreLocation
    folder: str | None  # the path of a cache folder, or None for something in the store
    unless: str  # a cache folder with this listing needs no new bundle
    path: str | None  # where to write the bundle, or None to let the builder choose


class CleanSoftware(TypedDict):
    op: Literal["software"]
    do: Literal["clean"]
    request: str
    store: StoreLocation
    keep: list[str]
    dry: bool


BuilderVerb = Literal["look", "build", "restore", "go", "fail"]


class BuilderAnswer(TypedDict):
    """The master's answer to SoftwareWant or SoftwareVersion."""

    op: Literal["software"]
    do: BuilderVerb
    request: str
    detail: str  # the bundle's path for `restore`, the problem for `fail`, and any versions that `build` is to use


BuildRequest = Union[ProvideSoftware, PackSoftware, CleanSoftware]
SoftwareRequest = Union[DefineSoftware, BuildRequest, BuilderAnswer]


class SoftwareWant(TypedDict):
    """The host lacks the environment, image or cache folder `key`."""

    op: Literal["software_want"]
    request: str
    key: str
    store: str  # the same on all hosts that share a store
    number: int  # the number of the attempt that needs it
    spool: str  # where on the host a bundle may be put


class SoftwareHave(TypedDict):
    op: Literal["software_have"]
    request: str
    key: str
    store: str


class SoftwareVersion(TypedDict):
    op: Literal["software_version"]
    request: str
    key: str
    version: str


class SoftwareProblem(TypedDict):
    """The bundle that the builder was sent is damaged, so it will ask again; or the request has failed."""

    op: Literal["software_damaged", "software_failed"]
    request: str
    problem: str


class SoftwareSlow(TypedDict):
    """Tasks that need this software are being handed back until it is ready."""

    op: Literal["software_slow"]
    request: str


class SoftwareReady(TypedDict):
    op: Literal["software_ready"]
    request: str
    activation: str
    unset: list[str]


class SoftwarePacked(TypedDict):
    op: Literal["software_packed"]
    request: str
    path: str  # empty if a cache folder is unchanged
    size: int


class SoftwareUnused(TypedDict):
    op: Literal["software_unused"]
    request: str
    store: str
    folder: str
    name: str
    user: str  # another project that still uses it, if there is one


class SoftwareCleaned(TypedDict):
    op: Literal["software_cleaned"]
    request: str


_SoftwareProgress = Union[SoftwareWant, SoftwareHave, SoftwareVersion, SoftwareProblem, SoftwareSlow, SoftwareUnused]
SoftwareReport = Union[_SoftwareProgress, SoftwareReady, SoftwarePacked, SoftwareCleaned]


class BuilderStart(TypedDict):
    """The first line that a worker writes to a builder."""

    request: BuildRequest
    definition: DefineSoftware | None
    number: int
    mark: str


class EngineInfo(TypedDict):
    name: str
    program: str
    image: str
    args: list[str]
    is_rootless: bool
    keeps_groups: bool


class EngineFound(TypedDict):
    """A builder tells its worker that containers of this engine may need removing."""

    op: Literal["engine"]
    request: str
    engine: EngineInfo


class Provided(TypedDict):
    """A builder tells its worker how to enter the software."""

    op: Literal["provided"]
    request: str
    activation: str
    unset: list[str]  # the search paths that a task must not inherit
    prefix: str
    folders: list[str]  # what a container has to mount
    from_store: list[str]
    no_python: str  # why a Python action cannot run in it, if it cannot
    engine: EngineInfo | None


# Python actions.


class PickledCode(TypedDict):
    """An action's function, or the library that unpickles it. A worker gets it once, and passes it on to runners."""

    op: Literal["library", "action"]
    id: str
    data: str


class CallFunction(TypedDict):
    """From a worker to a runner, which answers with an ActionExit."""

    op: Literal["call"]
    action: str
    env: dict[str, str]
    view: ViewFields
    libraries: NotRequired[list[list[str]]]  # the name and file of each library to import before the fork


class ActionExit(TypedDict):
    """How an action ended. For a command there is only a status."""

    status: int
    error: NotRequired[str]
    memory: NotRequired[bool]  # the action ran out of memory
    accesses: NotRequired[ObservedUse]
    started: NotRequired[bool]  # the action has started processes
    totals: NotRequired[list[int]]  # the runner's use of resources since it began
    libraries: NotRequired[list[list[str]]]
    last: NotRequired[bool]  # the runner could not fork, so it has called the action itself and now ends
    compiled: NotRequired[list[str]]
    may_load: NotRequired[bool]  # with `compiled`, tells only the runner what it can do before the next fork


# Between the master and a gateway. There each line starts with the number of a worker's connection, or 0 for these.


class GatewaySetup(TypedDict):
    op: Literal["setup"]
    workdir: str
    launches: int
    timeout: float
    heartbeat: float


class LaunchWorker(TypedDict):
    op: Literal["launch"]
    number: int
    argv: list[str]
    greeting: str  # the encoded WorkerSetup


class DropWorker(TypedDict):
    op: Literal["drop"]
    number: int
    cause: str


class GatewayHeartbeat(TypedDict):
    op: Literal["beat"]


class WorkerClosed(TypedDict):
    op: Literal["closed"]
    number: int
    cause: str


Attachment = Union[PickledCode, DefineSoftware]
"""What a worker must have been sent, once, before a RunTask that refers to it."""
_ToAttempt = Union[RunTask, RecallAttempts, CancelAttempt, PublishVerdict, GangProceed, GangPartners]
_ToHost = Union[Linger, WorkerSetup, HeartbeatEcho, OutputCredit, SyncFiles, DigestFile, Shutdown]
ToWorker = Union[_ToAttempt, _ToHost, StageRequest, SoftwareRequest, PickledCode]
_FromAttempt = Union[AttemptResult, TaskOutput, AttemptsReturned, WaitOver, PublishRequest, GangProgress]
_FromHost = Union[Hello, SetupRefused, Heartbeat, FilesSynced, HostAliases, MountsCleared, JobEnding, Swept]
FromWorker = Union[_FromAttempt, _FromHost, PieceDone, FilesStranded, FileDigested, SoftwareReport]
ToRunner = Union[PickledCode, CallFunction]
ToGateway = Union[GatewaySetup, LaunchWorker, DropWorker]
FromGateway = Union[GatewayHeartbeat, WorkerClosed]
