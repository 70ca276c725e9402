"""Tries each pool for `--check-hosts`, as far as that can be done without queueing a job."""

from __future__ import annotations

import re
import shlex
from typing import NamedTuple

from pwflow.hosts.batch.commands import Refused, last_words, run
from pwflow.hosts.batch.submissions import sbatch_command
from pwflow.hosts.spec import PoolSpec
from pwflow.units import count, show_duration, show_size


class Trial(NamedTuple):
    line: str
    is_usable: bool


def try_pool(pool: PoolSpec) -> Trial:
    try:
        verdict = _ask_slurm(pool) if pool.kind == "slurm" else _find_commands(pool)
    except Refused as refusal:
        return Trial(f"pool {pool.shape.name}: FAILED: {refusal}", False)
    return Trial(f"pool {pool.shape.name}: up to {count(pool.max_jobs, 'job')}{_size(pool)}; {verdict}", True)


def _size(pool: PoolSpec) -> str:
    shape = pool.shape
    parts = [
        pool.nodes > 1 and count(pool.nodes, "node"),
        shape.cores and count(shape.cores, "core"),
        shape.mem and show_size(shape.mem),
        shape.gpus and count(shape.gpus, "GPU"),
        pool.time and show_duration(pool.time),
    ]
    return f" ({', '.join(part for part in parts if part)})" if any(parts) else ""


def _ask_slurm(pool: PoolSpec) -> str:
    said = run([*sbatch_command(pool), "--test-only"], "#!/bin/sh\ntrue\n")[1]
    start = re.search(r"to start at (\S+)", said)
    return f"Slurm would start one at {start[1]}" if start else last_words(said) or "Slurm would take it"


def _find_commands(pool: PoolSpec) -> str:
    for command in filter(None, (pool.submit, pool.cancel, pool.status)):
        program = next((word for word in command.split() if "=" not in word), "")
        if re.fullmatch(r"[\w./-]+", program):
            run(f"command -v {shlex.quote(program)} || {{ echo 'there is no command {program}' >&2; exit 1; }}")
    return "its commands exist, but only a run tries them"
