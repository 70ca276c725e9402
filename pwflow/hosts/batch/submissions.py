"""What is submitted for a pool: the job's script, and the commands that queue and cancel it.

A `slurm` job only holds its nodes, and the master starts workers in it with srun. A `batch` job runs `pwflow --join`.
Either ends by itself if the master is gone.
"""

from __future__ import annotations

import math
import os
import shlex
from typing import NamedTuple

from pwflow.hosts.batch.pools import PLACEHOLDER
from pwflow.hosts.children import child_command
from pwflow.hosts.spec import PoolSpec

TOKEN = "PWFLOW_JOIN_AS"
"""The variable by which a worker says which job of ours it is, and how old that job is."""

_SILENT_BEATS = 12
_HOLD = """\
#!/bin/sh
# Holds the nodes for as long as there are signs of life from pwflow.
silent=0
while [ $silent -lt {patience} ]; do
    sign=$({sign})
    if [ "$sign" = "$before" ]; then silent=$((silent + 1)); else silent=0; fi
    before=$sign
    sleep {beat}
done
echo "pwflow: no sign of life from the master; is $PWD its working folder?"
{cancel_queued}
exit 1
"""
_LOCK_WAS_TOUCHED = "cat {0} >/dev/null 2>&1 && date -r {0} +%s"  # opening the file makes NFS look at it anew
_WORKER_IS_ALIVE = "grep -qs '{0}[.][0-9]' /proc/[0-9]*/cmdline && date +%s"
# With proctrack/cgroup, Slurm warns only the script of the job's end. A trap cuts `wait` short, so that is repeated.
_JOIN = """\
#!/bin/bash
cd {workdir} || exit
exec >>{stem}.log 2>&1
trap 'echo $? >{stem}.ended' EXIT
trap : TERM INT USR1 USR2
set -e
{setup}
{token}="{stem} $SECONDS" {pwflow} --join {ticket} &
set +e
for signal in TERM USR1 USR2; do trap "kill -$signal $! 2>/dev/null; again=1" $signal; done
trap again=1 INT
again=1
while ((again)); do again=0; wait $!; status=$?; done
exit $status
"""


class Submission(NamedTuple):
    command: list[str] | str
    script: str
    """Its text, which the command also gets as input."""
    cancel: str
    """A shell command, with `{id}` still to be filled in."""


def job_name(run: str) -> str:
    return f"pwflow-{run}"


def cancel_all(run: str) -> list[str]:
    """By name, so that it also finds a job whose id never reached us."""
    return ["scancel", f"--user={os.getuid()}", f"--name={job_name(run)}"]


def sbatch_command(pool: PoolSpec) -> list[str]:
    shape = pool.shape
    wanted = {
        "partition": pool.partition,
        "account": pool.account,
        "time": pool.time and math.ceil(pool.time / 60),
        "cpus-per-task": shape.cores,
        "mem": shape.mem and f"{_megabytes(shape.mem)}M",
        "gres": shape.gpus and f"gpu:{shape.gpus}",
    }
    options = [f"--{name}={value}" for name, value in wanted.items() if value]
    return ["sbatch", f"--nodes={pool.nodes}", "--ntasks-per-node=1", "--no-requeue", *options, *pool.options]


def slurm_job(pool: PoolSpec, run: str, stem: str, lock: str | None, heartbeat: float) -> Submission:
    """`stem` starts the names of the job's files. It and `lock` are relative to the working folder.

    With no `lock`, the nodes do not share that folder.
    """
    sign = _LOCK_WAS_TOUCHED.format(shlex.quote(lock)) if lock else _WORKER_IS_ALIVE.format(run)
    queued = shlex.join([*cancel_all(run), "--state=PENDING"])  # those that run judge for themselves
    script = _HOLD.format(sign=sign, patience=_SILENT_BEATS, beat=f"{max(heartbeat, 0.25):f}", cancel_queued=queued)
    folder, log = (_workdir(pool), stem + ".log") if lock else ("/", os.devnull)
    ours = ["--parsable", f"--job-name={job_name(run)}", f"--chdir={folder}", f"--output={log}"]
    return Submission(sbatch_command(pool) + ours, script, shlex.join(cancel_all(run)) + " {id}")


def batch_job(pool: PoolSpec, run: str, stem: str, ticket: str) -> Submission:
    script = _JOIN.format(
        workdir=shlex.quote(_workdir(pool)),
        stem=stem,
        setup=pool.setup,
        token=TOKEN,
        pwflow=pool.pwflow or shlex.join(child_command("pwflow.cli.main")),
        ticket=ticket,
    )
    seconds = math.ceil(pool.time or 0)
    values = {
        "script": os.path.abspath(stem + ".sh"),
        "name": job_name(run),
        "cores": pool.shape.cores,
        "mem_mb": _megabytes(pool.shape.mem or 0),
        "gpus": pool.shape.gpus,
        "time": f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}",
        "minutes": math.ceil(seconds / 60),
    }
    return Submission(fill(pool.submit, **values), script, pool.cancel)


def fill(command: str, **values: object) -> str:
    return PLACEHOLDER.sub(lambda found: shlex.quote(str(values[found[1]])), command)


def _workdir(pool: PoolSpec) -> str:
    return os.path.expanduser(pool.shape.workdir or os.getcwd())


def _megabytes(size: int) -> int:
    return math.ceil(size / (1 << 20))
