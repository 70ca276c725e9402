"""Asking Slurm what a job was granted, and how it is doing."""

from __future__ import annotations

import re
from collections.abc import Collection
from math import inf
from time import monotonic
from typing import NamedTuple

from pwflow.hosts.batch.commands import Refused, run
from pwflow.hosts.batch.nodelists import expand_nodelist
from pwflow.hosts.spec import HostSpec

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
