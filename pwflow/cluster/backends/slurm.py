"""Asking Slurm what a job was granted, and how it is doing."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import product
from math import inf
from time import monotonic
from typing import NamedTuple

from pwflow.cluster.host_entries import MAX_HOSTS, check_name, expand_names
from pwflow.cluster.spec import HostSpec

# Slurm's ways of writing many nodes and their counts. Errors are ValueError.


_RANGES = re.compile(r"(\[[^\]]*\])")


def expand_nodelist(text: str) -> list[str]:
    """In the order of `scontrol show hostnames`, which the counts follow."""
    names: list[str] = []
    for member in re.findall(r"(?:\[[^\]]*\]?|[^,\s\[])+", text):
        expanded = expand_names(member)  # it also refuses what is malformed or too much
        if len(names) + len(expanded) > MAX_HOSTS:
            raise ValueError(f"there are more nodes than the limit of {MAX_HOSTS:,}")
        names += expanded if member.count("[") < 3 else _in_slurms_order(member)
    return names


def _in_slurms_order(member: str) -> list[str]:
    """The last range changes fastest, but of the others the first does."""
    start, *pieces = _RANGES.split(member)
    *leading, last = [
        [value + text for value in expand_names(group)] for group, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return [check_name(start + "".join(parts[::-1]) + end) for parts in product(*leading[::-1]) for end in last]


def expand_counts(text: str) -> list[int]:
    """`32(x2),8` is 32, 32 and 8."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"([1-9][0-9]{0,5})(?:\(x([0-9]{1,6})\))?", part.strip())
        if not found:
            raise ValueError(f"{part[:80]!r} is not a count like 8 or 32(x2)")
        counts += [int(found[1])] * int(found[2] or 1)
        if len(counts) > MAX_HOSTS:
            raise ValueError(f"there are more nodes than the limit of {MAX_HOSTS:,}")
    return counts


# Running a batch system's commands, and keeping what they say when they fail.


_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class Refused(Exception):
    """A command failed. The text is its own."""


def job_variables() -> list[str]:
    """Those that describe our own job or step. Slurm's commands would take them as options for the next one."""
    of_slurm = (name for name in os.environ if name.startswith(("SLURM_", "SLURMD_", "SRUN_", "SQUEUE_", "SCANCEL_")))
    return [name for name in of_slurm if name not in _KEPT_VARIABLES]


def run(command: str | Sequence[str], feed: str = "", timeout: float = 120) -> tuple[str, str]:
    """Standard output and error. A string is a shell command. Raises Refused."""
    argv = ["sh", "-c", command] if isinstance(command, str) else command
    program = command.split()[0] if isinstance(command, str) else command[0]
    dropped = set(job_variables())
    environment = {name: value for name, value in os.environ.items() if name not in dropped}
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=pipe, env=environment, start_new_session=True)
    except OSError as error:
        raise Refused(f"cannot run {program}: {error.strerror}") from None
    with process:
        try:
            out, err = map(os.fsdecode, process.communicate(os.fsencode(feed), timeout))
        except subprocess.TimeoutExpired:
            with suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            raise Refused(f"{program} did not answer within {timeout:g} s") from None
    if process.returncode:
        raise Refused(last_words(err or out) or f"{program} ended with status {process.returncode}")
    return out, err


def last_words(text: str) -> str:
    """The end of what a program printed, fit for one line of a message."""
    lines = ["".join(filter(str.isprintable, line)).strip()[-300:] for line in text[-4000:].splitlines()]
    return "; ".join([line for line in lines if line][-3:])


_UNKNOWN_JOB = "Invalid job id"
_WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD")
_ALIVE = ("RUNNING", "SUSPENDED", "STOPPED", "RESIZING", "SIGNALING")
# Slurm queues some jobs that it will never start, unless the site has set EnforcePartLimits and DenyOnLimit.
_NEVER = re.compile(
    r"Partition(Config|TimeLimit|NodeLimit)|BadConstraints|\w+NotAllowed|DependencyNeverSatisfied"
    r"|(Assoc|QOS)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+|launch.failed.*"
)


class JobState(NamedTuple):
    state: str
    reason: str = ""
    ends_at: float = inf
    """By `monotonic`, for a job that is running."""
    limit: float = inf

    @property
    def is_waiting(self) -> bool:
        return self.state in _WAITING

    @property
    def is_over(self) -> bool:
        return self.state not in _WAITING + _ALIVE

    @property
    def can_never_start(self) -> bool:
        return self.is_waiting and bool(_NEVER.fullmatch(self.reason))


def job_states(jobs: Collection[str], timeout: float = 120) -> dict[str, JobState]:
    """One question for them all. Raises Refused."""
    asked_at = monotonic()
    question = ["squeue", "--noheader", "--states=all", "--format=%A|%T|%L|%l|%r", "--jobs=" + ",".join(jobs)]
    try:
        listing = run(question, timeout=timeout)[0]
    except Refused as refusal:
        if _UNKNOWN_JOB not in str(refusal):
            raise
        listing = ""
    states = dict.fromkeys(jobs, JobState("GONE"))
    for job, state, left, limit, reason in re.findall(r"^([0-9]+)\|(\w+)\|(.*?)\|(.*?)\|(.*)", listing, re.MULTILINE):
        if job in states:
            ends_at = asked_at + seconds_in(left) if state == "RUNNING" else inf
            states[job] = JobState(state, reason, ends_at, seconds_in(limit))
    return states


def seconds_in(time_left: str) -> float:
    """`[[days-]hours:]minutes:seconds`. Slurm writes INVALID once the limit has passed."""
    found = re.fullmatch(r"(?:(?:([0-9]+)-)?([0-9]+):)?([0-9]+):([0-9]+)", time_left)
    if not found:
        return 0 if time_left == "INVALID" else inf
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def granted_hosts(job: str) -> list[HostSpec]:
    """No variable gives the memory and GPUs of each node, so this asks. Empty once the job is over. Raises Refused."""
    try:
        return read_grant(run(["scontrol", "--details", "show", "job", job], timeout=30)[0], job)
    except Refused as refusal:
        if _UNKNOWN_JOB in str(refusal):
            return []
        raise
    except ValueError as error:
        raise Refused(f"cannot read what scontrol says of job {job}: {error}") from None


def read_grant(description: str, job: str) -> list[HostSpec]:
    # The last task of an array has the id of the whole array, so scontrol then describes them all.
    record = next((text for text in re.split(r"(?m)^(?=JobId=)", description) if text.startswith(f"JobId={job} ")), "")
    state = re.search(r"(?m)^\s*JobState=(\w+)", record)
    if not state:
        raise ValueError("it gives no state")
    if JobState(state[1]).is_over:
        return []
    hosts: list[HostSpec] = []
    for nodes, cpus, megabytes, gres in re.findall(r"(?m)^\s*Nodes=(\S+) CPU_IDs=([0-9,-]+) Mem=([0-9]+)(.*)", record):
        spans = [[int(number) for number in span.split("-")] for span in cpus.split(",")]
        cores = sum(span[-1] - span[0] + 1 for span in spans)
        gpus = sum(map(int, re.findall(r"[=,]gpu(?::[^:,(]+)??(?::|\(CNT:)([0-9]+)(?=[(),\s]|$)", gres)))
        mem = int(megabytes) << 20 or None  # 0 where the site does not share memory out
        hosts += (HostSpec(name, cores, mem, gpus, launcher="srun", job=job) for name in expand_nodelist(nodes))
    if not hosts:
        raise ValueError("it lists no nodes")
    return hosts
