"""Which hosts a run uses: those that were named, else its allocation, else this machine."""

from __future__ import annotations

import os

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import Settings
from pwflow.config.units import count
from pwflow.errors import PwflowError
from pwflow.remote.machine import find_program, is_nested, job_id, own_job, usable_cores

_SLURM_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
# A scheduler's command alone proves nothing, as packages bring it along. It must be set up, by a variable or a file.
_SCHEDULERS = (
    ("Slurm", "sbatch", ("SLURM_CONF", "SLURM_CONF_SERVER"), (*_SLURM_FILES, "/usr/local/etc/slurm.conf")),
    ("PBS", "qsub", ("PBS_CONF_FILE", "PBS_SERVER"), ("/etc/pbs.conf", "/var/spool/torque/server_name")),
    ("LSF", "bsub", ("LSF_ENVDIR",), ("/etc/lsf.conf",)),
    ("Grid Engine", "qsub", ("SGE_ROOT",), ()),
)


def cluster_for(settings: Settings) -> Cluster:
    if settings.hosts is not None:
        from pwflow.cluster.hosts_file import read_hosts

        cluster = read_hosts(settings.hosts, _allocation if own_job() else None, may_be_empty=settings.listen)
    elif settings.jobs is not None:
        cluster = Cluster((HostSpec("localhost", cores=settings.jobs),))
    else:
        cluster = _by_default()
    listens = settings.listen or any(pool.kind == "batch" for pool in cluster.pools)
    if cluster.pools:
        from pwflow.cluster.backends.pools import check_times

        check_times(cluster.pools, settings)
    launcher = settings.launcher or cluster.launcher
    if launcher is None and any(spec.launcher == "srun" for spec in cluster.hosts):
        cluster = _within_reach(cluster)
    hosts = tuple(_launched(spec, launcher) for spec in cluster.hosts)
    return cluster._replace(hosts=hosts, launcher=launcher, listens=listens)


def _by_default() -> Cluster:
    if own_job():
        return _allocation()
    job = job_id()
    scheduler = None if job else _scheduler_here()
    if (job or scheduler) and is_nested():
        cores = int(os.environ["PWFLOW_CORES"])
        return Cluster((HostSpec("localhost", cores),), origin=f"{count(cores, 'core')}: those of the calling task")
    if scheduler:
        origin = f"1 core: this looks like the login node of a {scheduler} cluster"
        hint = f"using {origin}. Start pwflow inside a job, or give -j a hosts file with a pool, or a number of cores"
        return Cluster((HostSpec("localhost", 1),), origin=origin, hint=hint)
    return Cluster((HostSpec("localhost"),))


def _allocation() -> Cluster:
    from pwflow.cluster.backends.allocation import read_allocation

    scheduler, job, hosts = read_allocation(job_id() or "")
    cores = count(sum(spec.cores or 0 for spec in hosts), "core")
    return Cluster(tuple(hosts), origin=f"{scheduler} job {job}: {cores} on {count(len(hosts), 'host')}")


def _within_reach(allocation: Cluster) -> Cluster:
    """A container has its job's variables, but seldom `srun`."""
    import shutil

    from pwflow.cluster.backends.allocation import is_this_machine

    if shutil.which("srun"):
        return allocation
    own = [spec._replace(launcher="local") for spec in allocation.hosts if is_this_machine(spec.name)]
    origin = f"only this machine of {allocation.origin}, since srun is not on PATH"
    hint = f"using {origin}; --launcher names another way" * (len(allocation.hosts) > len(own))
    return allocation._replace(hosts=tuple(own) or (HostSpec("localhost", 1),), origin=origin, hint=hint)


def _scheduler_here() -> str | None:
    for scheduler, program, variables, files in _SCHEDULERS:
        is_set_up = any(map(os.environ.get, variables)) or any(map(os.path.exists, files))
        if path := find_program(program):
            # A Slurm that was built from source keeps its settings beside its programs.
            beside = os.path.join(os.path.dirname(os.path.dirname(path)), "etc", "slurm.conf")
            if is_set_up or (scheduler == "Slurm" and os.path.exists(beside)):
                return scheduler
    return None


def _launched(spec: HostSpec, launcher: str | None) -> HostSpec:
    if spec.is_local or spec.branch:
        return spec
    launcher = launcher or spec.launcher
    if launcher == "srun":
        if not os.environ.get("SLURM_JOB_ID"):
            raise PwflowError("the launcher srun works only inside a Slurm job; a 'slurm' section asks for jobs")
        return spec._replace(launcher=launcher, job=job_id())
    if launcher == "ssh" and spec.job:
        from pwflow.cluster.backends.allocation import is_this_machine

        launcher = "local" if is_this_machine(spec.name) else launcher
    return spec._replace(launcher=launcher)


def with_bare_jobs(settings: Settings) -> Settings:
    """`-j` alone asks for every core, even of a login node."""
    return settings._replace(jobs=usable_cores()) if not job_id() and _scheduler_here() else settings


def describe(settings: Settings) -> dict[str, str]:
    """For `--show-config`: what the settings that were left out come to here. A run would report any mistake."""
    try:
        cluster = cluster_for(settings)
    except PwflowError:
        return {}
    launchers = sorted({spec.launcher for spec in cluster.hosts if not spec.is_local})
    shown = {
        "jobs": cluster.origin,
        "hosts": "the allocation" if any(spec.job for spec in cluster.hosts) else "",
        "launcher": cluster.launcher or ", ".join(launchers),
        "listen": "true, for a batch pool" if cluster.listens else "",
    }
    return {name: f"({text})" for name, text in shown.items() if text and not getattr(settings, name)}
