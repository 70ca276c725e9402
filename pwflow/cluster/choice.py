"""Which hosts a run uses: those that were named, else its allocation, else this machine."""

from __future__ import annotations

import os

from pwflow.cluster.spec import Cluster, HostSpec, stop_margin
from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration
from pwflow.errors import PwflowError
from pwflow.remote.machine import find_program, is_nested, job_id, own_job, usable_cores

_SLURM_FILES = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
# A batch system's command alone proves nothing, as other packages install it. A variable or a file must set it up.
_BATCH_SYSTEMS = (
    ("Slurm", "sbatch", ("SLURM_CONF", "SLURM_CONF_SERVER"), (*_SLURM_FILES, "/usr/local/etc/slurm.conf")),
    ("PBS", "qsub", ("PBS_CONF_FILE", "PBS_SERVER"), ("/etc/pbs.conf", "/var/spool/torque/server_name")),
    ("LSF", "bsub", ("LSF_ENVDIR",), ("/etc/lsf.conf",)),
    ("Grid Engine", "qsub", ("SGE_ROOT",), ("/var/lib/gridengine/default/common/act_qmaster",)),
    ("HTCondor", "condor_submit", ("CONDOR_CONFIG",), ("/etc/condor/condor_config",)),
)


def cluster_for(settings: Settings) -> Cluster:
    if settings.hosts is not None:
        from pwflow.cluster.hosts_file import read_hosts

        cluster = read_hosts(settings.hosts, _allocation if own_job() else None, may_be_empty=settings.listen)
        if not (cluster.hosts or cluster.pools or settings.listen):  # the file names only a service
            here = _by_default()
            cluster = cluster._replace(hosts=here.hosts, origin=here.origin, hint=here.hint)
    elif settings.jobs is not None:
        cluster = Cluster((HostSpec("localhost", cores=settings.jobs),))
    else:
        cluster = _by_default()
    listens = settings.listen
    if cluster.pools:
        from pwflow.cluster.backends.base import backend_named

        listens |= any(backend_named(pool.kind).workers_join for pool in cluster.pools)
        _check_times(cluster, settings)
    launcher = settings.launcher or cluster.launcher
    if launcher is None and any(spec.launcher == "srun" for spec in cluster.hosts):
        cluster = _without_srun_if_missing(cluster)
    if launcher:
        _check_launcher(launcher)
    hosts = tuple(_with_launcher(spec, launcher) for spec in cluster.hosts)
    return cluster._replace(hosts=hosts, launcher=launcher, listens=listens)


def _check_times(cluster: Cluster, settings: Settings) -> None:
    margin = stop_margin(settings.grace)
    for pool in cluster.pools:
        if pool.time is not None and pool.time <= margin:
            raise PwflowError(
                f"a time of {show_duration(pool.time)} leaves none for tasks, which are stopped "
                f"{show_duration(margin)} before the end; ask for more, or lower --grace",
                pool.shape.place,
            )


def _by_default() -> Cluster:
    if own_job():
        return _allocation()
    job = job_id()
    system = None if job else _batch_system_here()
    if (job or system) and is_nested():
        cores = int(os.environ["PWFLOW_CORES"])
        return Cluster((HostSpec("localhost", cores),), origin=f"{count(cores, 'core')}: those of the calling task")
    if system:
        origin = f"1 core: this looks like the login node of a {system} cluster"
        hint = f"using {origin}. Start pwflow inside a job, or give -j a hosts file with a pool, or a number of cores"
        return Cluster((HostSpec("localhost", 1),), origin=origin, hint=hint)
    return Cluster((HostSpec("localhost"),))


def _allocation() -> Cluster:
    from pwflow.cluster.backends.allocation import read_allocation

    system, job, hosts = read_allocation(job_id() or "")
    cores = count(sum(spec.cores or 0 for spec in hosts), "core")
    return Cluster(tuple(hosts), origin=f"{system} job {job}: {cores} on {count(len(hosts), 'host')}")


def _without_srun_if_missing(allocation: Cluster) -> Cluster:
    """Keeps only this machine if there is no `srun`, as in a container that has just its job's variables."""
    import shutil

    from pwflow.cluster.backends.allocation import is_this_machine

    if shutil.which("srun"):
        return allocation
    own = [spec._replace(launcher="local") for spec in allocation.hosts if is_this_machine(spec.name)]
    origin = f"only this machine of {allocation.origin}, since srun is not on PATH"
    hint = f"using {origin}; --launcher names another way" if len(allocation.hosts) > len(own) else ""
    return allocation._replace(hosts=tuple(own) or (HostSpec("localhost", 1),), origin=origin, hint=hint)


def _batch_system_here() -> str | None:
    """The name of the batch system that this machine can submit to, which suggests that it is a login node."""
    for system, program, variables, files in _BATCH_SYSTEMS:
        is_set_up = any(map(os.environ.get, variables)) or any(map(os.path.exists, files))
        if path := find_program(program):
            # A Slurm that was built from source keeps its settings beside its programs.
            beside = os.path.join(os.path.dirname(os.path.dirname(path)), "etc", "slurm.conf")
            if is_set_up or (system == "Slurm" and os.path.exists(beside)):
                return system
    return None


def _check_launcher(launcher: str) -> None:
    problem = None
    if launcher == "qrsh":
        from pwflow.cluster.backends.allocation import qrsh_problem

        problem = qrsh_problem()
    elif launcher == "mpirun" and not find_program(launcher):
        problem = "it is not on PATH"
    if problem:
        raise PwflowError(f"the launcher {launcher} cannot start workers: {problem}")


def _with_launcher(spec: HostSpec, launcher: str | None) -> HostSpec:
    """Applies the user's choice of launcher. The master's own node of an allocation needs no login."""
    if spec.is_local or spec.branch:
        return spec
    launcher = launcher or spec.launcher
    if launcher == "srun":
        if not os.environ.get("SLURM_JOB_ID"):
            raise PwflowError("the launcher srun works only inside a Slurm job; a 'slurm' section asks for jobs")
        return spec._replace(launcher=launcher, job=job_id())
    if launcher in ("ssh", "qrsh") and spec.job:
        from pwflow.cluster.backends.allocation import is_this_machine

        launcher = "local" if is_this_machine(spec.name) else launcher
    return spec._replace(launcher=launcher)


def _granted_hosts() -> list[HostSpec]:
    """The hosts of this process's own job, as far as its variables tell. For a make, which needs no more to work."""
    from pwflow.cluster.backends.allocation import read_allocation

    # Where srun has started several makes, each has only its own share.
    is_one_of_several = os.environ.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in os.environ
    try:
        return [] if is_one_of_several else read_allocation(job_id() or "", may_ask=False).hosts
    except PwflowError:
        return []


def has_other_machines() -> bool:
    from pwflow.cluster.backends.allocation import is_this_machine

    return not all(is_this_machine(spec.name) for spec in _granted_hosts())


def hint_for_serial_make() -> str:
    hosts = _granted_hosts()
    if (cores := sum(spec.cores or 1 for spec in hosts)) < 2:
        return ""
    size = f"{cores} cores on {count(len(hosts), 'host')}"
    return f"job {job_id()} has {size}; -j would use them, and -jN run N recipes at once"


def with_bare_jobs(settings: Settings) -> Settings:
    """`-j` alone asks for every core, even of a login node."""
    return settings._replace(jobs=usable_cores()) if not job_id() and _batch_system_here() else settings


def describe(settings: Settings) -> dict[str, str]:
    """What the unset host settings come to on this machine, for `--show-config`. Mistakes are left to a run."""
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
