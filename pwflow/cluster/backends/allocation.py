"""The hosts of the batch job that this process runs in, as each batch system describes them."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from math import inf
from typing import NamedTuple

from pwflow.cluster.backends import slurm
from pwflow.cluster.backends.base import BackendError, JobStatus, run_command
from pwflow.cluster.host_entries import MAX_CORES, check_name
from pwflow.cluster.spec import HostSpec
from pwflow.config.settings import whole_number
from pwflow.config.yamlfile import read_text
from pwflow.errors import Place, PwflowError
from pwflow.remote.machine import batch_system, condor_ad, find_program

_PATIENCE = 30.0  # the seconds that a batch system has to describe a job, which its variables also do in part
_GRID_ENGINE_MEMORY = ("h_vmem", "h_rss", "h_data", "mem_free", "m_mem_free", "virtual_free")
_Slots = Iterator[tuple[str, object, Place]]  # a host's name, a number of its cores, and where that was read


class Allocation(NamedTuple):
    """The hosts that a batch system has granted to a job."""

    scheduler: str
    job: str
    hosts: list[HostSpec]


def read_allocation(job: str, may_ask: bool = True) -> Allocation:
    """Without `may_ask`, the batch system's server is left alone, and memory and GPUs may stay unknown."""
    system = batch_system() or ""
    if system == "Slurm":
        hosts = _slurm_hosts(job) if may_ask else _slurm_hosts_from_variables(job)
    elif system == "HTCondor":
        hosts = [_condor_slot(job)]
    elif system == "PBS":
        hosts = (_pbs_chunks(job) if may_ask else []) or _add_up(_pbs_slots(), job)
    elif system == "LSF":
        hosts = _add_up(_lsf_slots(), job)
    else:
        hosts = _grid_engine_hosts(job) if may_ask else _add_up(_grid_engine_slots(), job)
    if not hosts:
        raise PwflowError(f"{system} lists no hosts for job {job}; say what to use with -j")
    return Allocation(system, job, hosts)


def own_status(job: str, timeout: float = 120) -> JobStatus | None:
    """The state and the end of the job that this process runs in, where that can be learnt. Raises BackendError."""
    system, limit, began = batch_system(), inf, 0.0
    if system == "Slurm":
        return slurm.job_statuses([job], timeout)[job]
    with suppress(KeyError, ValueError, OSError):
        if system == "HTCondor":
            ad = condor_ad("JOB")
            began, limit = float(ad["JobCurrentStartDate"]), float(ad["AllowedExecuteDuration"])
        elif system == "Grid Engine":
            began = os.stat(os.environ["SGE_JOB_SPOOL_DIR"] + "/pid").st_mtime
            limit = _grid_engine_limit(job)
    if limit == inf:
        return None
    return JobStatus("running", ends_at=time.monotonic() + began + limit - time.time(), limit=limit)


def node_name() -> str:
    """The name that the batch system gives this machine."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def is_this_machine(name: str) -> bool:
    return name.lower() == "localhost" or name.lower().partition(".")[0] == node_name().lower().partition(".")[0]


def _slurm_hosts(job: str) -> list[HostSpec]:
    try:
        hosts = _heterogeneous_hosts(job) if _number("SLURM_HET_SIZE") > 1 else slurm.granted_hosts(job)
    except BackendError:
        return _slurm_hosts_from_variables(job)
    if not hosts:
        raise PwflowError(f"SLURM_JOB_ID names job {job}, which is over; unset it, or say what to use with -j")
    return hosts


def _heterogeneous_hosts(job: str) -> list[HostSpec]:
    """Each component is a job of its own, but srun reaches it through the first. Two may share a node."""
    hosts, seen = [], Counter[str]()
    leader = os.environ.get("SLURM_JOB_ID_HET_GROUP_0", job)
    for group in range(_number("SLURM_HET_SIZE")):
        for spec in slurm.granted_hosts(os.environ.get(f"SLURM_JOB_ID_HET_GROUP_{group}", job)):
            seen[spec.name] += 1
            name = spec.name if seen[spec.name] == 1 else f"{spec.name}+{seen[spec.name]}"
            options = (f"--het-group={group}", *spec.step_options)
            hosts.append(spec._replace(name=name, job=leader, step_options=options))
    return hosts


def _slurm_hosts_from_variables(job: str) -> list[HostSpec]:
    """The fallback for when Slurm's controller does not answer."""
    variable = "SLURM_JOB_NODELIST"
    if variable not in os.environ:  # only the id was passed on, as into a container
        return [HostSpec("localhost", job=job)]
    try:
        names = slurm.expand_nodelist(os.environ.get(variable, ""))
        if not names:
            raise ValueError("it is empty")
        variable = "SLURM_JOB_CPUS_PER_NODE"
        counts = slurm.expand_counts(os.environ.get(variable, ""))
        if len(counts) != len(names):
            raise ValueError(f"it has {len(counts):,} counts for {len(names):,} nodes")
    except ValueError as error:
        raise PwflowError(f"cannot read {variable}: {error}; say what to use with -j") from None
    per_node, per_cpu = _number("SLURM_MEM_PER_NODE"), _number("SLURM_MEM_PER_CPU")
    gpus = None if any(name.startswith(("SLURM_GPUS", "SLURM_JOB_GPUS")) for name in os.environ) else 0
    return [
        HostSpec(name, cores, (per_node or per_cpu * cores) << 20 or None, gpus, launcher="srun", job=job)
        for name, cores in zip(names, counts, strict=True)
    ]


def _condor_slot(job: str) -> HostSpec:
    ad = condor_ad("MACHINE")
    cores, mem, gpus = (int(ad[key]) if ad.get(key, "").isdigit() else 0 for key in ("Cpus", "Memory", "GPUs"))
    return HostSpec("localhost", cores or 1, mem << 20 or None, gpus, job=job)


def _pbs_chunks(job: str) -> list[HostSpec]:
    """What PBS Pro has granted. Its node file has lines for MPI ranks, which hide the cores. Empty for Torque."""
    from pwflow.cluster.backends.systems import pbs_jobs

    try:
        fields = pbs_jobs([job], _PATIENCE).get(job, {})
    except BackendError:
        return []
    # A chunk may span several parts of one host: `n1/0*8` goes with `(n1[0]:ncpus=4+n1[1]:ncpus=4)`.
    names = [chunk.partition("/")[0] for chunk in fields.get("exec_host", "").split("+")]
    full_names = {words[0].partition(".")[0]: words[0] for words, _ in _lines("PBS_NODEFILE")}
    granted: dict[str, Counter[str]] = {}
    for name, chunk in zip(names, re.findall(r"\((.*?)\)", fields.get("exec_vnode", "")), strict=False):
        amounts = granted.setdefault(full_names.get(name, name), Counter())
        for key, amount in re.findall(r":(ncpus|mem|ngpus)=(\w+)", chunk):
            amounts[key] += _amount(amount)
    has_gpus = any(amounts["ngpus"] for amounts in granted.values())
    return [
        HostSpec(name, own["ncpus"], own["mem"] or None, own["ngpus"] if has_gpus else _no_gpus(fields), job=job)
        for name, own in granted.items()
        if own["ncpus"]
    ]


def _no_gpus(asked: dict[str, str]) -> int | None:
    """0 for a job that asked for no GPU. Sites ask for them in many ways, so at any sign they are left to be found."""
    words = [f"{key}={value}" for key, value in asked.items() if key != "Variable_List" and value != "0"]
    return None if "gpu" in " ".join(words).lower() or "CUDA_VISIBLE_DEVICES" in os.environ else 0


def _amount(text: str) -> int:
    """Reads `8`, `1.5G` or `4194304kb`. Anything else, such as INFINITY, is 0."""
    found = re.fullmatch(r"([0-9]+\.?[0-9]*)([kmgt]?)b?", text.lower())
    return int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0


def _pbs_slots() -> _Slots:
    lines = list(_lines("PBS_NODEFILE"))
    # PBS Pro writes a line for each MPI rank, by default one a chunk, and gives the first chunk's cores as NCPUS.
    per_line = _number("NCPUS") if len({words[0] for words, _ in lines}) == len(lines) else 1
    for words, place in lines:
        yield words[0], per_line or 1, place
    if "PBS_NODEFILE" not in os.environ:
        yield "localhost", _number("NCPUS") or 1, ("$NCPUS", 0)


def _lsf_slots() -> _Slots:
    if words := os.environ.get("LSB_MCPU_HOSTS", "").split():
        if len(words) % 2:
            raise PwflowError("expected pairs of a host and its cores", ("$LSB_MCPU_HOSTS", 0))
        yield from ((name, cores, ("$LSB_MCPU_HOSTS", 0)) for name, cores in zip(words[::2], words[1::2], strict=True))
    elif "LSB_DJOB_HOSTFILE" in os.environ:
        yield from ((words[0], 1, place) for words, place in _lines("LSB_DJOB_HOSTFILE"))
    else:
        yield from ((name, 1, ("$LSB_HOSTS", 0)) for name in os.environ.get("LSB_HOSTS", "").split())


def _grid_engine_hosts(job: str) -> list[HostSpec]:
    launcher = "qrsh" if "PE_HOSTFILE" in os.environ and not qrsh_problem() else "ssh"
    hosts = _add_up(_grid_engine_slots(), job)
    hosts = [spec if spec.is_local else spec._replace(launcher=launcher) for spec in hosts]
    try:
        asked = _grid_engine_requests(job)
    except BackendError:
        return hosts
    per_slot = min(filter(None, (_amount(asked.get(name, "")) for name in _GRID_ENGINE_MEMORY)), default=0)
    gpus = _no_gpus(asked | {"queue": os.environ.get("QUEUE", "")})
    if gpus is None and "CUDA_VISIBLE_DEVICES" not in os.environ and _amount(asked.get("gpu", "")):
        gpus = _amount(asked["gpu"])
    return [spec._replace(mem=per_slot * (spec.cores or 0) or None, gpus=gpus) for spec in hosts]


@cache
def _grid_engine_requests(job: str) -> dict[str, str]:
    found = re.search(r"(?m)^hard.resource_list.*?: +(.*)", run_command(["qstat", "-j", job], timeout=_PATIENCE)[0])
    return dict(re.findall(r"([^,=\s]+)=([^,\s]*)", found[1])) if found else {}


@cache
def _grid_engine_limit(job: str) -> float:
    """The lowest limit on time that the job has asked for, or that its queue has on this node."""
    limits = [text for name, text in _grid_engine_requests(job).items() if name in ("h_rt", "s_rt")]
    if queue := os.environ.get("QUEUE"):
        settings = run_command(["qconf", "-sq", f"{queue}@{node_name()}"], timeout=_PATIENCE, harmless="")[0]
        limits += re.findall(r"(?m)^[hs]_rt +(\S+)", settings)
    return min((float(text) if text.isdigit() else slurm.seconds_in(text) for text in limits), default=inf)


def qrsh_problem() -> str | None:
    """Why this process cannot start others with `qrsh -inherit`, if that is known."""
    if batch_system() != "Grid Engine" or "PE_HOSTFILE" not in os.environ:
        return "it works only inside a Grid Engine job with a parallel environment"
    if not find_program("qrsh"):
        return "it is not on PATH"
    with suppress(BackendError, KeyError):
        if re.search(r"control_slaves +FALSE", run_command(["qconf", "-sp", os.environ["PE"]], timeout=_PATIENCE)[0]):
            return f"the parallel environment {os.environ['PE']} has control_slaves FALSE"
    return None


def _grid_engine_slots() -> _Slots:
    for words, place in _lines("PE_HOSTFILE"):
        if len(words) < 2:
            raise PwflowError("expected a host and its slots", place)
        yield words[0], words[1], place
    if "PE_HOSTFILE" not in os.environ:  # a job with no parallel environment
        yield "localhost", _number("NSLOTS") or 1, ("$NSLOTS", 0)


def _add_up(slots: _Slots, job: str) -> list[HostSpec]:
    cores: Counter[str] = Counter()
    for name, number, place in slots:
        try:
            cores[check_name(name)] += whole_number(number, 1, MAX_CORES)
        except ValueError as error:
            raise PwflowError(str(error), place) from None
    return [HostSpec(name, number, job=job) for name, number in cores.items()]


def _lines(variable: str) -> Iterator[tuple[list[str], Place]]:
    if path := os.environ.get(variable):
        for number, line in enumerate(read_text(path).split("\n"), 1):
            if words := line.partition("#")[0].split():
                yield words, (path, number)


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else 0
