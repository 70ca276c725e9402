"""The `Backend` protocol, the table that chooses a back end for each pool, and what all back ends share.

A back end is everything that pwflow knows about one batch system. Its name in `BACKENDS` is also the section of a hosts
file that declares its pools. Back ends keep no state, because `submit` and `cancel` run in the submitter process and
`poll` on a thread of the master. Those methods may block, and raise `BackendError`.
"""

from __future__ import annotations

import math
import os
import re
import shlex
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pwflow.cluster.spec import HostSpec, PoolSpec
from pwflow.errors import PwflowError
from pwflow.state import FOLDER

if TYPE_CHECKING:
    from pwflow.config.yamlfile import Node
    from pwflow.scheduler.provisioning_messages import JobPhase

    KeyReader = Callable[[str, Node], object]  # checks and converts the value of the named key, or raises ValueError

# The module of this package and the class for each name. A module is imported only by a run that uses it.
BACKENDS = {
    "slurm": "slurm.SlurmBackend",
    "batch": "batch.CommandBackend",
    "kubernetes": "kubernetes.KubernetesBackend",
    "vertex": "vertex.VertexBackend",
}
ID_PATTERN = r"(?<![\w.-])[0-9][\w.\[\]-]*"
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")
# What Slurm, Grid Engine, HTCondor, PBS and LSF say when they are overloaded or restarting, or when a user has queued
# as many jobs as is allowed.
_BUSY = re.compile(
    r"(?i)timed out|temporarily (unable|unavailable)|try again|zero bytes were|in standby mode|MaxSubmitJob"
    r"|unable to (contact|send message)|commlib error|failed receiving gdi|jobs are allowed per"
    r"|(failed to|cannot) connect to|can't find address|would exceed .* limit|LSF is down|not responding"
)


class BackendError(Exception):
    """A batch system refused or did not answer. The text is in the system's own words, where it gave any."""


class BackendBusy(BackendError):
    """The batch system could not serve a request just now. It may still have carried it out."""


class BatchJob(NamedTuple):
    """One job of a pool. Its paths are relative to the working folder."""

    pool: PoolSpec
    folder: str  # holds the scripts and logs of the run's jobs, and is named after the run
    number: int
    heartbeat: float
    lock: str | None  # a file that the master touches at each heartbeat, if the hosts share the working folder
    ticket: str | None
    id: str | None = None
    has_started: bool = False
    grace: float = 0

    @property
    def run(self) -> str:
        return os.path.basename(self.folder)

    @property
    def stem(self) -> str:
        """The path of the job's files, without their suffixes."""
        return os.path.join(self.folder, str(self.number))

    @property
    def workdir(self) -> str:
        return os.path.expanduser(self.pool.shape.workdir or os.getcwd())


class JobStatus(NamedTuple):
    phase: JobPhase
    state: str = ""  # the batch system's own word for the phase
    detail: str = ""  # tells the user why the job waits, is stuck or is over
    ends_at: float = math.inf  # when a running job reaches its time limit, by `monotonic`
    limit: float = math.inf
    hosts: tuple[HostSpec, ...] = ()  # the hosts of a job that has just started, unless its workers join by themselves

    @property
    def is_over(self) -> bool:
        return self.phase in ("unlisted", "cancelled", "ended")


class Backend(Protocol):
    common_keys: tuple[str, ...] = ("name", "time", "max_jobs", "idle", "cores", "mem", "gpus", "labels", "workdir")
    common_keys += ("scratch",)
    runs_workers: bool = True  # False for a service, each of whose jobs runs one task that asks for it
    optional_keys: tuple[str, ...] = ()  # which of the keys `python` and `nodes` its pools take
    own_keys: Mapping[str, KeyReader]  # the keys that only its pools have; their values go into `PoolSpec.own`
    workers_join: bool  # True if a job runs `pwflow --join`; otherwise `poll` names the hosts to launch workers on

    @abstractmethod
    def check(self, pool: PoolSpec, fields: dict[str, Node]) -> PoolSpec:
        """Checks that the keys of a pool agree, and returns it as the batch system will apply it."""

    @abstractmethod
    def may_ask_for_gpus(self, pool: PoolSpec) -> bool:
        """Whether the pool's own keys could ask for GPUs. If not, a pool without `gpus` is known to have none."""

    def sees_the_folder(self, pool: PoolSpec) -> bool:
        """Whether the pool's hosts have the project's folder. If not, storage is staged by default."""
        return True

    def with_image(self, pool: PoolSpec, image: str) -> PoolSpec | None:
        """For a pool whose hosts are containers: a like pool for tasks that need this image, if it takes one."""
        return None

    @abstractmethod
    def dry_run(self, pool: PoolSpec) -> str:
        """Tries the pool as far as is possible without queueing a job, and says how that went."""

    @abstractmethod
    def submit(self, job: BatchJob) -> str:
        """Returns the job's id. The job has to end by itself if the master is gone."""

    @abstractmethod
    def poll(self, jobs: Sequence[BatchJob]) -> list[JobStatus]:
        """The jobs are those of one pool."""

    @abstractmethod
    def cancel(self, job: BatchJob) -> None: ...

    def cancel_run(self, run: str) -> None:
        """Cancels all jobs of a run without knowing their ids, if the batch system can do that."""
        return None

    def queued_ids(self, run: str) -> list[str]:
        """The ids of a run's jobs that are not over. A back end whose unawaited jobs end at once need not know."""
        return []


@cache
def backend_named(name: str) -> Backend:
    module, _, class_name = BACKENDS[name].partition(".")
    backend: Backend = getattr(import_module(f"{__package__}.{module}"), class_name)()
    return backend


def need_package(module: str, extra: str, pool: PoolSpec) -> None:
    """Raises PwflowError if a back end's client is missing. Importing it would take seconds."""
    from importlib.util import find_spec

    with suppress(ImportError):
        if find_spec(module):
            return
    raise PwflowError(f"{pool.kind} needs more packages: pip install 'pwflow[{extra}]'", pool.shape.place)


def folder_of_jobs(run: str) -> str:
    return os.path.join(FOLDER, "jobs", run)


def job_name(run: str) -> str:
    return f"pwflow-{run}"


def megabytes(size: int) -> int:
    return math.ceil(size / (1 << 20))


def clock_time(seconds: float) -> str:
    whole = math.ceil(seconds)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}"


def _not_empty(text: str) -> str:
    if not text or "\0" in text:
        raise ValueError("it is empty")
    return text


def from_text(convert: Callable[[str], object] = _not_empty) -> KeyReader:
    return lambda key, node: convert(node.text(key).strip())


def option_words(value: object) -> tuple[str, ...]:
    """A list of words, or one text that is split as a shell would."""
    words = shlex.split(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not all(isinstance(word, str) and "\0" not in word for word in words):
        raise ValueError("give a list of words, like [--qos=long, --exclusive]")
    if words and not words[0].startswith("-"):
        raise ValueError(f"{words[0][:80]!r} is not an option")
    return tuple(part for word in words for part in (shlex.split(word) if re.match(r"-[\w-]+ ", word) else [word]))


def submit_script(job: BatchJob, command: str | Sequence[str], script: str, id_pattern: str = ID_PATTERN) -> str:
    """Writes the job's script, runs `command` with the script as input too, and returns the last id that it prints."""
    with open(job.stem + ".sh", "wb", opener=lambda path, flags: os.open(path, flags, 0o700)) as file:
        file.write(os.fsencode(script))
    printed = run_command(command, script)[0]
    found = next(filter(None, (re.search(id_pattern, line) for line in reversed(printed.splitlines()))), None)
    job_id = found and found[1 if found.lastindex else 0]
    if not job_id:
        raise BackendError(f"no job id is in what the submit command printed: {last_words(printed)[:200]!r}")
    return job_id


def run_cancel_command(command: str) -> None:
    try:
        run_command(command)
    except BackendError as error:
        raise type(error)(f"`{command}` failed, so that job may still be queued: {error}") from None


def job_variables() -> list[str]:
    """The variables that describe this process's job or step. Slurm's commands would take them as options."""
    of_slurm = r"(SLURMD?|SRUN|SQUEUE|SCANCEL)_.*|SBATCH_(WAIT|ARRAY_INX|ERROR)"
    return [name for name in os.environ if re.fullmatch(of_slurm, name) and name not in _KEPT_VARIABLES]


def run_command(
    command: str | Sequence[str], feed: str = "", timeout: float = 120, harmless: str | None = None
) -> tuple[str, str]:
    """Returns standard output and error. A string is a shell command.

    Raises BackendError, unless the pattern `harmless` is found in what the command said of its failure.
    """
    import signal
    import subprocess

    argv = ["sh", "-c", command] if isinstance(command, str) else command
    program = command.split()[0] if isinstance(command, str) else command[0]
    dropped = set(job_variables()) - {"SLURM_CLUSTERS"} if isinstance(command, str) else set(job_variables())
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True)
    except OSError as error:
        raise BackendError(f"cannot run {program}: {error.strerror}") from None
    with process:
        try:
            out, err = map(os.fsdecode, process.communicate(os.fsencode(feed), timeout))
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise BackendBusy(f"{program} did not answer within {timeout:g} s") from None
    if process.returncode:
        said = (err or out).strip()
        cause = last_words(said) or f"{program} ended with status {process.returncode}"
        if _BUSY.search(said):
            raise BackendBusy(cause)
        if harmless is None or process.returncode < 0 or not re.search(harmless, said):
            raise BackendError(cause)
    return out, err


def last_words(text: str) -> str:
    """The end of what a program printed, fit for one line of a message."""
    lines = ["".join(filter(str.isprintable, line)).strip()[-300:] for line in text[-4000:].splitlines()]
    return "; ".join([line for line in lines if line][-3:])
