"""The hosts of the batch job that this process runs in, as each batch system describes them."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pwflow.cluster.backends import slurm
from pwflow.cluster.backends.base import BackendError
from pwflow.cluster.host_entries import MAX_CORES, check_name
from pwflow.cluster.spec import HostSpec
from pwflow.config.settings import whole_number
from pwflow.config.yamlfile import read_text
from pwflow.errors import Place, PwflowError

_Slots = Iterator[tuple[str, object, Place]]  # a host's name, a number of its cores, and where that was read


class Allocation(NamedTuple):
    """The hosts that a batch system has granted to a job."""

    scheduler: str
    job: str
    hosts: list[HostSpec]


def read_allocation(job: str) -> Allocation:
    if os.environ.get("SLURM_JOB_ID"):
        return Allocation("Slurm", job, _slurm_hosts(job))
    if os.environ.get("PBS_JOBID"):
        scheduler, slots = "PBS", _pbs_slots()
    elif os.environ.get("LSB_JOBID"):
        scheduler, slots = "LSF", _lsf_slots()
    else:
        scheduler, slots = "Grid Engine", _grid_engine_slots()
    hosts = _add_up(slots, job)
    if not hosts:
        raise PwflowError(f"{scheduler} lists no hosts for job {job}; say what to use with -j")
    return Allocation(scheduler, job, hosts)


def node_name() -> str:
    """The name that the batch system gives this machine."""
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def is_this_machine(name: str) -> bool:
    return name.lower() == "localhost" or name.lower().partition(".")[0] == node_name().lower().partition(".")[0]


def _slurm_hosts(job: str) -> list[HostSpec]:
    try:
        hosts = _heterogeneous_hosts(job) if _number("SLURM_HET_SIZE") > 1 else _granted(job)
    except BackendError:
        return _slurm_hosts_from_variables(job)
    if not hosts:
        raise PwflowError(f"SLURM_JOB_ID names job {job}, which is over; unset it, or say what to use with -j")
    return hosts


def _granted(job: str, suffix: str = "") -> list[HostSpec]:
    hosts = slurm.granted_hosts(job)
    if "SLURM_GPUS_PER_TASK" + suffix in os.environ:  # a step of one task would get only that many
        return [spec._replace(step_options=(f"--gres=gpu:{spec.gpus}",)) if spec.gpus else spec for spec in hosts]
    return hosts


def _heterogeneous_hosts(job: str) -> list[HostSpec]:
    """Each component is a job of its own, but srun reaches it through the first. Two may share a node."""
    hosts, seen = [], Counter[str]()
    leader = os.environ.get("SLURM_JOB_ID_HET_GROUP_0", job)
    for group in range(_number("SLURM_HET_SIZE")):
        suffix = f"_HET_GROUP_{group}"
        for spec in _granted(os.environ.get("SLURM_JOB_ID" + suffix, job), suffix):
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
