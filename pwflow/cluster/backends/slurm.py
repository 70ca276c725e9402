"""Slurm: the back end of `slurm` pools, and the queries that read a job's state and the hosts granted to it.

A pool's job only holds its nodes, and the master starts workers in it with srun. The job ends by itself once it sees
no sign of life from the master.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Sequence
from itertools import product
from math import ceil, inf
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.cluster.backends import base
from pwflow.cluster.backends.base import Backend, BackendError, BatchJob, JobStatus, from_text, job_name, run_command
from pwflow.cluster.host_entries import MAX_HOSTS, check_name, expand_names
from pwflow.cluster.spec import HostSpec, PoolSpec
from pwflow.config.yamlfile import Node
from pwflow.errors import PwflowError
from pwflow.state import LINGER

if TYPE_CHECKING:
    from pwflow.scheduler.provisioning_messages import JobPhase

_SILENT_BEATS = 12
_LONGEST_PAUSE = 3.0
# The script of a job. `sign` is a command whose output changes for as long as the master is alive.
_HOLD = """\
#!/bin/sh
# Holds the nodes for as long as there are signs of life from pwflow.
exec >>{log} 2>&1
silent=0
while [ $silent -lt {patience} ]; do
    # Each worker of a detached run has a file, which it touches once the master is gone, and closes when it ends.
    workers=$(ls {workers}.*@$SLURM_JOB_ID 2>/dev/null) && has_lingered=1
    busy=$(grep -sL '^{{"op":"swept"' $workers </dev/null | grep @)
    [ -n "$has_lingered" ] && [ -z "$busy" ] && exit 0
    sign=$({sign}; for file in $busy; do date -r $file +%s; done)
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
_RESERVED_OPTION = re.compile(r"--(job-name|output|error|chdir|array|wrap|wait|clusters?|test-only)(=|$)|-[JoeDaWM]")
_UNKNOWN_JOB = "Invalid job id"
_PHASES: dict[str, JobPhase] = {  # every other state is that of a job that has ended
    **dict.fromkeys(("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD"), "queued"),
    **dict.fromkeys(("SUSPENDED", "STOPPED", "RESIZING", "SIGNALING"), "suspended"),
    "RUNNING": "running",
    "CANCELLED": "cancelled",
}
# Slurm queues some jobs that it will never start, unless the site has set EnforcePartLimits and DenyOnLimit. For some
# reasons squeue prints a sentence in place of the name.
_NEVER_STARTS = re.compile(
    r"Partition(Config|TimeLimit)|BadConstraints|\w+NotAllowed|DependencyNeverSatisfied|Invalid(Account|QOS)"
    r"|(Assoc|QOS)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+|MaxMemPerLimit|launch.failed.*"
    r"|.*(can't|permitted to) use this partition.*|Reservation.*[dD]eleted.*"
)


def _sbatch_options(key: str, node: Node) -> tuple[str, ...]:
    words = base.option_words(node.plain())
    for word in words:
        if _RESERVED_OPTION.match(word):
            raise ValueError(f"{word[:80]} cannot be used, since pwflow has to name, find and cancel its jobs")
    return words


class SlurmBackend(Backend):
    optional_keys = ("python", "nodes")
    own_keys = {"partition": from_text(), "account": from_text(), "options": _sbatch_options}  # noqa: RUF012
    workers_join = False

    def check(self, pool: PoolSpec, fields: dict[str, Node]) -> PoolSpec:
        """Rounds the time up to minutes, as Slurm does."""
        for variable in ("SLURM_CLUSTERS", "SBATCH_CLUSTERS"):
            if (cluster := os.environ.get(variable)) and cluster != _own_cluster():
                problem = f"{variable} names the cluster {cluster}, but a slurm pool reaches only this machine's own"
                raise PwflowError(f"{problem}; unset it, or use a batch pool", pool.shape.place)
        return pool._replace(time=pool.time and ceil(pool.time / 60) * 60.0)

    def may_ask_for_gpus(self, pool: PoolSpec) -> bool:
        variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("SBATCH_G")]
        return bool(re.search(r"(?i:gpu)|(^| )-G", " ".join([*pool.own.get("options", ()), *variables])))

    def dry_run(self, pool: PoolSpec) -> str:
        said = run_command([*sbatch_command(pool), "--test-only"], "#!/bin/sh\ntrue\n")[1]
        start = re.search(r"to start at (\S+)", said)
        return f"Slurm would start one at {start[1]}" if start else base.last_words(said) or "Slurm would take it"

    def submit(self, job: BatchJob) -> str:
        sign = _LOCK_WAS_TOUCHED.format(shlex.quote(job.lock)) if job.lock else _WORKER_IS_ALIVE.format(job.run)
        cancel_queued = shlex.join([*_scancel(job.run), "--state=PENDING"])  # running jobs watch for the sign too
        pause = min(max(job.heartbeat, 0.25), _LONGEST_PAUSE)
        timing = {"beat": f"{pause:f}", "patience": ceil(_SILENT_BEATS * max(1, job.heartbeat / pause))}
        folder, log = (job.workdir, job.stem + ".log") if job.lock else ("/", os.devnull)
        # The script opens the log, since Slurm reads a % or a backslash in the output's full path as a pattern.
        script = _HOLD.format(sign=sign, workers=f"{LINGER}/{job.run}", cancel_queued=cancel_queued, log=log, **timing)
        reserved = ["--parsable", f"--job-name={job_name(job.run)}", f"--chdir={folder}", f"--output={os.devnull}"]
        return base.submit_script(job, sbatch_command(job.pool) + reserved, script)

    def poll(self, jobs: Sequence[BatchJob]) -> list[JobStatus]:
        by_id, statuses = job_statuses([job.id or "" for job in jobs]), []
        for job in jobs:
            status = by_id[job.id or ""]
            if status.phase == "running" and not job.has_started:
                status = status._replace(hosts=tuple(granted_hosts(job.id or "")))
            elif status.detail == "PartitionNodeLimit" and (problem := _size_problem(job.pool)):
                status = JobStatus("stuck", status.state, f"Slurm will never start job {job.id}: {problem}")
            statuses.append(status)
        return statuses

    def cancel(self, job: BatchJob) -> None:
        base.run_cancel_command(shlex.join([*_scancel(job.run), job.id or ""]))

    def cancel_run(self, run: str) -> None:
        run_command(_scancel(run))

    def queued_ids(self, run: str) -> list[str]:
        return run_command(["squeue", "--noheader", "--format=%A", *_of_run(run)])[0].split()


def _own_cluster() -> str | None:
    try:
        found = re.search(r"(?m)^ClusterName *= *(\S+)", run_command(["scontrol", "show", "config"], timeout=30)[0])
    except BackendError as error:
        raise PwflowError(f"cannot learn which Slurm cluster this is: {error}") from None
    return found and found[1]


def _size_problem(pool: PoolSpec) -> str | None:
    """PartitionNodeLimit may only mean that nodes are down for now, so the partition's own limits decide."""
    name = pool.own.get("partition")
    for line in run_command(["scontrol", "--oneliner", "show", "partition"])[0].splitlines():
        if line.startswith(f"PartitionName={name} ") if name else " Default=YES " in line:
            sizes = {key: int(value) for key, value in re.findall(r"(Min|Max|Total)Nodes=([0-9]+)", line)}
            fewest, most = max(1, sizes.get("Min", 1)), min(sizes.get("Max", inf), sizes.get("Total", inf))
            if not fewest <= pool.nodes <= most:
                return f"its partition takes jobs of {fewest} to {most} nodes (PartitionNodeLimit)"
    return None


def sbatch_command(pool: PoolSpec) -> list[str]:
    shape = pool.shape
    wanted = {
        "partition": pool.own.get("partition"),
        "account": pool.own.get("account"),
        "time": pool.time and ceil(pool.time / 60),
        "cpus-per-task": shape.cores,
        "mem": shape.mem and f"{base.megabytes(shape.mem)}M",
        "gres": shape.gpus and f"gpu:{shape.gpus}",
    }
    options = [*(f"--{name}={value}" for name, value in wanted.items() if value), *pool.own.get("options", ())]
    return ["sbatch", f"--nodes={pool.nodes}", "--ntasks-per-node=1", "--no-requeue", *options]


def _scancel(run: str) -> list[str]:
    return ["scancel", *_of_run(run)]


def _of_run(run: str) -> list[str]:
    """Selects the run's jobs by name, which also finds a job whose id was never read."""
    return [f"--user={os.getuid()}", f"--name={job_name(run)}"]


def job_statuses(jobs: Collection[str], timeout: float = 120) -> dict[str, JobStatus]:
    """Asks squeue once for all the jobs. Raises BackendError."""
    asked_at = monotonic()
    query = ["squeue", "--noheader", "--states=all", "--format=%A|%T|%L|%l|%P|%r", "--jobs=" + ",".join(jobs)]
    if len(jobs) > 1:  # squeue would otherwise fetch every job of the cluster
        query.append(f"--user={os.getuid()}")
    listing = run_command(query, timeout=timeout, harmless=_UNKNOWN_JOB)[0]
    statuses = dict.fromkeys(jobs, JobStatus("ended", "GONE", "GONE"))
    for job, state, left, limit, partitions, reason in re.findall(r"(?m)^([0-9]+)" + r"\|(.*?)" * 5 + "$", listing):
        if job in statuses:
            phase, detail = _PHASES.get(state, "ended"), state if reason in ("", "None") else f"{state}; {reason}"
            # With several partitions, the reason is only that of the one that Slurm tried last.
            if phase == "queued" and "," not in partitions and _NEVER_STARTS.fullmatch(reason):
                phase, detail = "stuck", f"Slurm will never start job {job}, for the reason {reason}"
            elif phase == "queued":
                detail = detail.removeprefix("PENDING; ")
            # INVALID stands for a time of over a year, and for one that has passed.
            seconds = 0 if left == "INVALID" != limit else seconds_in(left)
            ends_at = asked_at + seconds if phase == "running" else inf
            statuses[job] = JobStatus(phase, state, detail, ends_at, seconds_in(limit))
    return statuses


def seconds_in(time: str) -> float:
    """Reads `[[days-]hours:]minutes:seconds`. Any word means that there is no limit."""
    found = re.fullmatch(r"(?:(?:([0-9]+)-)?([0-9]+):)?([0-9]+):([0-9]+)", time)
    if not found:
        return inf
    return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))


def granted_hosts(job: str) -> list[HostSpec]:
    """Asks scontrol, since no variable gives each node's memory and GPUs. Empty once the job is over."""
    description = run_command(["scontrol", "--details", "show", "job", job], timeout=30, harmless=_UNKNOWN_JOB)[0]
    try:
        return read_grant(description, job) if description.strip() else []
    except ValueError as error:
        raise BackendError(f"cannot read what scontrol says of job {job}: {error}") from None


def read_grant(description: str, job: str) -> list[HostSpec]:
    # The last task of an array has the id of the whole array, so scontrol then describes them all.
    record = next((text for text in re.split(r"(?m)^(?=JobId=)", description) if text.startswith(f"JobId={job} ")), "")
    state = re.search(r"(?m)^\s*JobState=(\w+)", record)
    if not state:
        raise ValueError("it gives no state")
    if JobStatus(_PHASES.get(state[1], "ended")).is_over:
        return []
    # A step that names no GPUs asks for what the job did, and that may be a total, or a number for each task or socket.
    names_gpus = re.search(r"\bTresPer(Job|Task|Socket)=\S*gpu", record)
    hosts: list[HostSpec] = []
    for nodes, cpus, size, gres in re.findall(r"(?m)^\s*Nodes=(\S+) CPU_IDs=([0-9,-]+) Mem=([0-9]+)(.*)", record):
        spans = [[int(number) for number in span.split("-")] for span in cpus.split(",")]
        cores = sum(span[-1] - span[0] + 1 for span in spans)
        gpus = sum(map(int, re.findall(r"[=,]gpu(?::[^:,(]+)??(?::|\(CNT:)([0-9]+)(?=[(),\s]|$)", gres)))
        mem = int(size) << 20 or None  # 0 where the site does not share memory out
        options = (f"--gres=gpu:{gpus}" if gpus else "--gres=none",) if names_gpus else ()
        model = HostSpec("", cores, mem, gpus, launcher="srun", job=job, step_options=options)
        hosts += (model._replace(name=name) for name in expand_nodelist(nodes))
    if not hosts:
        raise ValueError("it lists no nodes")
    # CPU_IDs lists hardware threads, even where the site counts only cores as CPUs.
    listed, counted = sum(spec.cores or 0 for spec in hosts), re.search(r"\bNumCPUs=([0-9]+) ", record)
    share = min(listed, int(counted[1])) if counted else listed
    return [spec._replace(cores=max(1, (spec.cores or 0) * share // listed)) for spec in hosts]


def expand_nodelist(text: str) -> list[str]:
    """The names in the order of `scontrol show hostnames`, which Slurm's counts follow. Raises ValueError."""
    names: list[str] = []
    for member in re.findall(r"(?:\[[^\]]*\]?|[^,\s\[])+", text):
        expanded = expand_names(member)  # this also refuses a malformed or oversized range
        if len(names) + len(expanded) > MAX_HOSTS:
            raise ValueError(f"there are more nodes than the limit of {MAX_HOSTS:,}")
        names += expanded if member.count("[") < 3 else _in_slurms_order(member)
    return names


def _in_slurms_order(member: str) -> list[str]:
    """The last range changes fastest, then the first, the second and so on."""
    start, *pieces = re.split(r"(\[[^\]]*\])", member)
    *leading, last = [
        [value + text for value in expand_names(group)] for group, text in zip(pieces[::2], pieces[1::2], strict=True)
    ]
    return [check_name(start + "".join(parts[::-1]) + end) for parts in product(*leading[::-1]) for end in last]


def expand_counts(text: str) -> list[int]:
    """`32(x2),8` is 32, 32 and 8. Raises ValueError."""
    counts: list[int] = []
    for part in text.split(","):
        found = re.fullmatch(r"([1-9][0-9]{0,5})(?:\(x([0-9]{1,6})\))?", part.strip())
        if not found:
            raise ValueError(f"{part[:80]!r} is not a count like 8 or 32(x2)")
        counts += [int(found[1])] * int(found[2] or 1)
        if len(counts) > MAX_HOSTS:
            raise ValueError(f"there are more nodes than the limit of {MAX_HOSTS:,}")
    return counts
