"""What this machine offers to this process: cores, memory, GPUs and programs, within its job's and cgroup's limits."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

APPTAINERS = ("apptainer", "singularity")
ENGINES = (*APPTAINERS, "podman", "docker")
"""The container engines, the best first. They are not in `software/` since every start reads the settings."""
POD, POD_IMAGE = "PWFLOW_POD", "PWFLOW_POD_IMAGE"  # tell a worker the name of its pod, and the id of that image
TOO_FEW_PROCESSES = "the limit on processes is too low: see `ulimit -u`"
_AMPLE_PROCESSES = 16384
_JOB_VARIABLES = {
    "Slurm": "SLURM_JOB_ID",
    "PBS": "PBS_JOBID",
    "LSF": "LSB_JOBID",
    "Grid Engine": "JOB_ID",
    "HTCondor": "_CONDOR_JOB_AD",
    "Kubernetes": POD,
}


def usable_cores(root: str = "") -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu", root):
        quota = _words(folder + "/cpu.max") or _words(folder + "/cpu.cfs_quota_us", folder + "/cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, max(1, int(quota[0]) // int(quota[1])))
    return cores


def usable_memory(root: str = "") -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for folder in _cgroup_folders("memory", root):
        limit = _words(folder + "/memory.max") or _words(folder + "/memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            memory = min(memory, int(limit[0]))
    return memory


def _cgroup_folders(controller: str, root: str) -> Iterator[str]:
    """This process's cgroup and those above it, since a limit on any of them binds."""
    for line in read_or_empty(root + "/proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root + "/sys/fs/cgroup" + ("/" + controller if controllers else "")
            parts = [part for part in path.split("/") if part]
            for depth in range(len(parts) + 1):
                yield "/".join([mount, *parts[:depth]])


def usable_gpus() -> list[str]:
    """The ids to put in CUDA_VISIBLE_DEVICES."""
    inherited = os.environ.get("CUDA_VISIBLE_DEVICES")
    if inherited is not None:
        ids = [part.strip() for part in inherited.split(",")]
        ids = ids[: ids.index("-1")] if "-1" in ids else ids  # CUDA reads no further
        return [
            gpu for gpu in dict.fromkeys(ids) if gpu not in ("", "NoDevFiles", "10000")
        ]  # Slurm's and HTCondor's none
    program = find_program("nvidia-smi")
    if program is None:
        return []
    import subprocess

    try:
        listing = subprocess.run([program, "-L"], capture_output=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    return [str(index) for index in range(sum(line.startswith(b"GPU ") for line in listing.splitlines()))]


def batch_system() -> str | None:
    """The name of the batch system in whose job this process runs."""
    for system, variable in _JOB_VARIABLES.items():
        if os.environ.get(variable) and (variable != "JOB_ID" or "SGE_ROOT" in os.environ):
            return system
    return None


def job_id() -> str | None:
    system = batch_system()
    if system == "HTCondor":
        ad = condor_ad("JOB")
        return f"{ad['ClusterId']}.{ad.get('ProcId', 0)}" if "ClusterId" in ad else None
    return system and os.environ[_JOB_VARIABLES[system]]


def condor_ad(kind: str) -> dict[str, str]:
    """The attributes that HTCondor gives a job of itself (JOB), or of its slot (MACHINE)."""
    lines = read_or_empty(os.environ.get(f"_CONDOR_{kind}_AD", "")).splitlines()
    return {key: value for key, _, value in (line.partition(" = ") for line in lines)}


def is_nested() -> bool:
    """Whether a task started this process, in the task's own job and not in a new one."""
    return os.environ.get("PWFLOW_CORES", "").isdigit() and os.environ.get("PWFLOW_JOB") == job_id()


def own_job() -> str | None:
    """The batch job whose hosts this process may use: not that of a task which started it."""
    return None if is_nested() else job_id()


def find_program(name: str) -> str | None:
    for folder in [*os.environ.get("PATH", "").split(":"), "/usr/bin", "/bin"]:
        path = os.path.join(folder, name)
        if folder.startswith("/") and os.access(path, os.X_OK) and not os.path.isdir(path):
            return path
    return None


def memory_kills() -> int | None:
    """How many processes the kernel has killed for memory since it booted, where it tells."""
    words = _words("/proc/vmstat")
    return int(words[words.index("oom_kill") + 1]) if "oom_kill" in words else None


def spare_processes() -> int:
    """How many more processes or threads this user may have here, as far as a low limit makes that worth counting."""
    import resource

    limit = resource.getrlimit(resource.RLIMIT_NPROC)[0]
    spare = sys.maxsize
    if 0 <= limit < _AMPLE_PROCESSES and os.getuid():
        spare = limit
        for entry in os.scandir("/proc") if os.path.isdir("/proc") else ():
            with suppress(OSError):  # it has ended
                if entry.name.isdigit() and entry.stat().st_uid == os.getuid():
                    spare -= len(os.listdir(entry.path + "/task"))
    for folder in _cgroup_folders("pids", ""):
        counts = _words(folder + "/pids.max", folder + "/pids.current")
        if len(counts) == 2 and counts[0].isdigit():
            spare = min(spare, int(counts[0]) - int(counts[1]))
    return spare


def file_limit() -> int:
    return os.sysconf("SC_OPEN_MAX")


def raise_file_limit(wanted: int = 65536) -> None:
    """Raise the soft limit on open files, which is usually 1,024, while each connection takes three."""
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(wanted, hard), hard))


def _words(*paths: str) -> list[str]:
    return [word for path in paths for word in read_or_empty(path).split()]


def read_or_empty(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""
