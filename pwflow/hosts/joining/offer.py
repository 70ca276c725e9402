"""What a joiner offers when it knocks, and the master's check of that."""

from __future__ import annotations

import json
import os
from math import inf
from time import monotonic
from typing import NamedTuple

from pwflow.errors import PwflowError
from pwflow.hosts.batch import slurm
from pwflow.hosts.batch.allocation import is_this_machine, node_name, read_allocation
from pwflow.hosts.batch.commands import Refused
from pwflow.hosts.batch.submissions import TOKEN
from pwflow.hosts.entries import MAX_CORES, MAX_GPUS
from pwflow.hosts.ranges import check_name
from pwflow.remote.machine import job_id

_MOST = {"cores": MAX_CORES, "mem": 1 << 60, "gpus": MAX_GPUS, "seconds": 10**9, "age": 10**9}
_LEAST = {"cores": 1, "mem": 1}


class Offer(NamedTuple):
    """What is None is detected by the worker, or has no limit."""

    name: str
    cores: int | None = None
    mem: int | None = None
    gpus: int | None = None
    seconds: int | None = None
    """Until its job ends."""
    workdir: str | None = None
    token: str | None = None
    """Says which job of a batch pool this is."""
    age: int | None = None
    """Seconds that this job has spent on its setup."""


def own_offer(cores: int | None, folders: list[str], witness: str) -> Offer:
    """Inside a job, this machine's share of it. Of `folders`, the one that holds `witness` is the working folder."""
    workdir = next((folder for folder in folders if os.path.exists(os.path.join(folder, witness))), None)
    name = node_name()
    token, _, age = os.environ.get(TOKEN, "").partition(" ")
    offer = Offer(name, cores, workdir=workdir, token=token or None, age=int(age) if age.isdigit() else None)
    if job := job_id():
        allocation = read_allocation(job)
        share = next((spec for spec in allocation.hosts if is_this_machine(spec.name)), None)
        if share is None:
            raise PwflowError(f"{name} is not a host of job {job}; start --join on those, as with `srun pwflow --join`")
        offer = offer._replace(cores=cores or share.cores, mem=share.mem, gpus=share.gpus)
        if allocation.scheduler == "Slurm":
            offer = offer._replace(seconds=_seconds_left(job))
    return offer


def _seconds_left(job: str) -> int | None:
    try:
        left = slurm.job_states([job], timeout=30)[job].ends_at - monotonic()
    except Refused:
        return None
    return None if left == inf else max(0, int(left))


def read_offer(text: str) -> Offer:
    """Raises ValueError."""
    try:
        offer = Offer(**json.loads(text))
        check_name(offer.name)
    except (TypeError, RecursionError):
        raise ValueError("it is not an offer") from None
    for key, value in offer._asdict().items():
        if key in _MOST:
            fits = type(value) is int and _LEAST.get(key, 0) <= value <= _MOST[key]
        else:
            fits = type(value) is str and "\0" not in value
        if not fits and value is not None:
            raise ValueError(f"its '{key}' is impossible")
    return offer
