"""The process that submits and cancels a run's jobs. It outlives the master by as long as it takes to cancel the rest.

Since it does the submitting itself, there is no moment at which a job exists that it does not know of.
Orders, a JSON line each: submit, started, cancel. The end of its input means that the master is gone.
"""

from __future__ import annotations

import math
import os
import re
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from typing import NamedTuple

from pwflow.cluster.backends.pools import PLACEHOLDER
from pwflow.cluster.backends.slurm import Refused, last_words, run
from pwflow.cluster.spec import PoolSpec, child_command
from pwflow.config.units import count, show_duration, show_size
from pwflow.remote.files.aside import make_folders
from pwflow.remote.wire import protocol

# What is submitted for a pool: the job's script, and the commands that queue and cancel it.
#
# A `slurm` job only holds its nodes, and the master starts workers in it with srun. A `batch` job runs `pwflow --join`.
# Either ends by itself if the master is gone.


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


_USED_SLURM = "slurm"


class Submitter:
    def __init__(self, folder: str) -> None:
        """`folder` is named after the run, and takes its jobs' scripts and logs."""
        self._folder = folder
        self._cancels: dict[str, str] = {}
        self._started: set[str] = set()

    def obey(self, order: protocol.Message) -> None:
        stem = order["stem"]
        if order["op"] == "submit":
            try:
                answer = {"op": "submitted", "stem": stem, "id": self._submit(order)}
            except (Refused, OSError) as error:
                answer = {"op": "refused", "stem": stem, "cause": str(error)}
            _write(1, protocol.encode(answer))
        elif order["op"] == "started":
            self._started.add(stem)
        elif stem in self._cancels:
            self._cancel(stem)

    def _submit(self, order: protocol.Message) -> str:
        make_folders(self._folder)
        if order["kind"] == "slurm":
            open(os.path.join(self._folder, _USED_SLURM), "w").close()
        with open(order["stem"] + ".sh", "wb", opener=lambda path, flags: os.open(path, flags, 0o700)) as file:
            file.write(os.fsencode(order["script"]))
        printed = run(order["command"], order["script"])[0]
        found = next(filter(None, (re.search(order["pattern"], line) for line in printed.splitlines()[::-1])), None)
        job = found and found[1 if found.lastindex else 0]
        if not job:
            raise Refused(f"no job id is in what the submit command printed: {last_words(printed)[:200]!r}")
        self.take_on(order["stem"], order["cancel"], job)
        return job

    def take_on(self, stem: str, cancel: str, job: str, has_started: bool = False) -> None:
        self._cancels[stem] = fill(cancel, id=job)
        if has_started:
            self._started.add(stem)

    def _cancel(self, stem: str) -> str | None:
        """What went wrong, if anything. A job that has started ends with its worker, and may be over already."""
        try:
            run(self._cancels[stem])
        except Refused as refusal:
            if stem not in self._started and not os.path.exists(stem + ".ended"):
                return f"`{self._cancels[stem]}` failed, so that job may still be queued: {refusal}"
        del self._cancels[stem]
        return None

    def clear_earlier_runs(self) -> None:
        """They died together with their clerks. The master holds the lock, so none of them is alive."""
        parent, ours = os.path.split(self._folder)
        with suppress(OSError):
            for name in set(os.listdir(parent)) - {ours}:
                _clear(os.path.join(parent, name))

    def finish(self) -> None:
        for stem in list(self._cancels):
            if problem := self._cancel(stem):
                _write(2, os.fsencode(f"pwflow: warning: {problem}\n"))
        _clear(self._folder)


def _clear(folder: str) -> None:
    """If Slurm does not answer, the folder stays for the next run to try again."""
    with suppress(Refused):
        if os.path.exists(os.path.join(folder, _USED_SLURM)):
            run(cancel_all(os.path.basename(folder)))
        shutil.rmtree(folder, ignore_errors=True)


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):  # the reader may be the dead master
        os.write(fd, data)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # a scheduler that ends the master's job signals all its processes
    submitter_process = Submitter(sys.argv[1])
    submitter_process.clear_earlier_runs()
    try:
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                submitter_process.obey(protocol.decode(line[:-1]))
    finally:
        submitter_process.finish()


# Tries each pool for `--check-hosts`, as far as that can be done without queueing a job.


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
