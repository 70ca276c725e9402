"""Lets the members of a multi-node task meet, and holds them to the order of steps in `remote/worker/member.py`.

Each member says where it is. Then rank 0 is told to start, and the others once it has prepared the outputs. When rank 0
has ended, the members that only hold cores are stopped, and rank 0 reports its result when it is alone. The second
half of this module writes what lets `mpirun` start ranks on the members' hosts.
"""

from __future__ import annotations

import re
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.connections import OF_ONE_MACHINE
from pwflow.cluster.launchers.commands import login_command, paced
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.remote.processes import MARK
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.remote.worker.member import HYDRA_HOSTS, LAUNCHER, OPEN_MPI_HOSTS
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import GangProceed, GangProgress, RunTask

_NEXT_STAGES = {"here": ("prepared", "succeeded", "failed"), "prepared": ("succeeded", "failed")}
_MACHINE = r"\w[\w.:%-]{0,254}"


class _Member:
    def __init__(self, start: m.Start, message: RunTask) -> None:
        self.start = start
        self.message = message
        self.site: MemberSite | None = None
        """None until the member has said where it is."""
        self.was_stopped = False
        """True if it was stopped because rank 0 had ended. However it ends then does not count."""


class _OpenGang:
    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[int, _Member] = {}
        """By their attempts' ids, in the order of their ranks."""
        self.stage = "here"
        """How far rank 0 has come."""
        self.rendezvous: dict[str, str] = {}
        """The variables that name rank 0's address and a free port there."""

    @property
    def sites(self) -> list[MemberSite]:
        """Empty until all members have said where they are."""
        sites = [member.site for member in self.members.values() if member.site]
        return sites if len(sites) == self.size else []


class Gangs:
    def __init__(
        self,
        cluster: Cluster,
        hosts: Sequence[HostSpec],
        send: Callable[[int, GangProceed], object],
        cancel: Callable[[m.Cancel], object],
        has_running_partners: Callable[[int], bool],
    ) -> None:
        self._cluster = cluster
        self._hosts = hosts
        self._send = send
        self._cancel = cancel
        self._has_running_partners = has_running_partners
        self._open: dict[int, _OpenGang] = {}
        """By the id of rank 0."""
        self._closing: dict[int, m.Start] = {}
        """The ranks 0 that have ended, and wait to be alone."""

    def add(self, start: m.Start, message: RunTask) -> None:
        gang = self._open.setdefault(_first_of(start), _OpenGang(len(start.gang) or 1))
        gang.members[start.id] = _Member(start, message)

    def remove(self, first: m.Start) -> None:
        self._open.pop(first.id, None)
        self._closing.pop(first.id, None)

    def was_stopped(self, start: m.Start) -> bool:
        gang = self._open.get(_first_of(start))
        return gang is not None and gang.members[start.id].was_stopped

    def heard(self, start: m.Start, progress: GangProgress) -> None:
        """Raises ProtocolError."""
        gang, stage = self._open.get(_first_of(start)), progress["stage"]
        if gang is None:
            raise ProtocolError("a step of a multi-node task that it has no part in")
        member, (first, *others) = gang.members[start.id], gang.members.values()
        if stage == "here" and member.site is None:
            member.site = self._site(member, progress)
            if member is first:
                gang.rendezvous = _rendezvous(progress)
            if gang.sites:
                self._let_start(gang, first)
            return
        if member is not first or stage not in _NEXT_STAGES.get(gang.stage, ()):
            raise ProtocolError("a step of a multi-node task out of turn")
        gang.stage = stage
        if stage == "prepared":
            for other in others if gang.sites else ():
                if not other.message["member"]["holds"]:
                    self._let_start(gang, other)
        else:
            self._closing[start.id] = start
            for other in others:
                if stage == "failed" or other.message["member"]["holds"]:
                    other.was_stopped = True
                if stage == "failed":
                    self._cancel(m.Cancel(other.start, at_once=False))
                elif other.was_stopped:
                    self._send(other.start.host, {"op": "go", "id": other.start.id, "over": True})

    def review(self) -> None:
        """Tell each rank 0 that waits for it that it is alone. Call once the scheduler has heard of all results."""
        for first in [start for start in self._closing.values() if not self._has_running_partners(start.id)]:
            del self._closing[first.id]
            self._send(first.host, {"op": "go", "id": first.id, "over": True})

    def _site(self, member: _Member, said: GangProgress) -> MemberSite:
        """What a worker says ends up in scripts for other hosts, so it is checked strictly."""
        machine, mark = said.get("machine", ""), said.get("mark", "")
        job, prefix = said.get("job", "\0"), said.get("prefix", "")
        patterns = ((_MACHINE, machine), (r"[\w. -]{1,2000}", mark), (r"\w{0,40}", job))
        if not all(re.fullmatch(pattern, text, re.ASCII) for pattern, text in patterns):
            raise ProtocolError("an impossible address for a multi-node task")
        if not re.fullmatch(r"(/[^\0\ud800-\udc7f\udd00-\udfff]{1,4096})?", prefix):
            raise ProtocolError("an impossible path for a multi-node task's software")
        host, message = self._hosts[member.start.host], member.message
        gpus = message["action"].get("env", {}).get("CUDA_VISIBLE_DEVICES")
        name = machine if host.machine == "localhost" else host.machine
        return MemberSite(host, name, message["slot"]["cores"], job, mark, gpus, prefix)

    def _let_start(self, gang: _OpenGang, member: _Member) -> None:
        sites, role = gang.sites, member.message["member"]
        files = hostfiles(sites)
        variables = gang.rendezvous | {"PWFLOW_HOSTFILE": f"{role['folder']}/{OPEN_MPI_HOSTS}"}
        if role["replica"]:
            variables |= {"RANK": str(role["rank"]), "WORLD_SIZE": str(len(sites)), "LOCAL_RANK": "0"}
        if not role["rank"]:
            files[LAUNCHER] = login_script(sites, self._cluster)
            variables |= mpi_variables(sites, role["folder"])
        own = member.message["action"].get("env", {})
        variables = {name: value for name, value in variables.items() if name not in own}
        self._send(member.start.host, {"op": "go", "id": member.start.id, "files": files, "variables": variables})


def _first_of(start: m.Start) -> int:
    """The id of rank 0. With nodes=1 the scheduler forms no gang."""
    return start.gang[0].id if start.gang else start.id


def _rendezvous(said: GangProgress) -> dict[str, str]:
    address, port = said.get("address", ""), said.get("port", 0)
    if not (re.fullmatch(_MACHINE, address, re.ASCII) and 0 < port < 1 << 16):
        raise ProtocolError("an impossible address for a multi-node task")
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


# Open MPI and MPICH need a host file, and a program to log in with. That program gives each remote daemon the task's
# environment, and the mark of the member on its host. So the worker there pauses and kills the ranks as it does its
# own tasks, whatever becomes of mpirun.

_LOGIN_TIMEOUT = 60
# The script goes through the standard input, since anyone can read a command line.
_LAUNCHER = """\
#!/usr/bin/env bash
while [[ $1 = -* ]]; do shift; done
host=$1
shift
case $host in
{cases}
*) echo "pwflow: $host is not one of this task's hosts" >&2; exit 1 ;;
esac
# The task has the first host's software, and this host may keep its own elsewhere.
pwflow_first={prefix} pwflow_words=$*
pwflow_words=${{pwflow_words//"$pwflow_first"/"$pwflow_here"}}
# What only the other host's .bashrc sets must not reach the ranks.
script='for name in $(compgen -e); do [[ $name =~ ^({skipped}|SHELLOPTS|BASHOPTS)$ ]] || unset "$name"; done; '
for name in $(compgen -e); do
    [[ $name =~ ^({skipped}|SHELLOPTS|BASHOPTS)$ ]] && continue
    pwflow_value=${{!name//"$pwflow_first"/"$pwflow_here"}}
    printf -v script '%sexport %s=%q\\n' "$script" "$name" "$pwflow_value"
done
# Slurm would take the options of this host's own step for those of the new one.
for name in ${{!SLURM_@}} ${{!SRUN_@}}; do
    [[ $name = SLURM_CONF ]] || unset "$name"
done
exec "${{login[@]}}" < <(printf '%s%s\\n{{ %s\\n}} < /dev/null\\n' "$script" "$own" "$pwflow_words")
"""


class MemberSite(NamedTuple):
    """Where one member of a multi-node task runs."""

    spec: HostSpec
    machine: str
    slots: int
    job: str
    """The Slurm job that its worker runs in, if any."""
    mark: str
    """The value by which the member's worker finds its processes."""
    gpus: str | None
    prefix: str = ""
    """The folder of the task's environment there."""


def hostfiles(sites: list[MemberSite]) -> dict[str, str]:
    """The text of each host file, by its name. There are two, since neither MPI can read the other's."""
    slots: Counter[str] = Counter()
    for site in sites:
        slots[site.machine] += site.slots
    forms = {OPEN_MPI_HOSTS: "{} slots={}\n", HYDRA_HOSTS: "{}:{}\n"}
    return {name: "".join(form.format(*host) for host in slots.items()) for name, form in forms.items()}


def login_script(sites: list[MemberSite], cluster: Cluster) -> str:
    """A bash script that is called as ssh is: with a host, and then the words of a command."""
    cases = []
    for site in sites:
        own = {MARK: site.mark, "PWFLOW_HOST": site.spec.name, "PWFLOW_CORES": str(site.slots)}
        if site.gpus is not None:
            own["CUDA_VISIBLE_DEVICES"] = site.gpus
        exports = shlex.join(["export", *(f"{name}={value}" for name, value in own.items())])
        login = ["bash", "-s"] if site is sites[0] else _login(site, sites, cluster)
        values = f"login=({shlex.join(login)}) own={shlex.quote(exports)} pwflow_here={shlex.quote(site.prefix)}"
        cases.append(f"{shlex.quote(site.machine)}) {values} ;;")
    return _LAUNCHER.format(cases="\n".join(cases), skipped=OF_ONE_MACHINE, prefix=shlex.quote(sites[0].prefix))


def _is_reached_by_srun(site: MemberSite) -> bool:
    return bool(site.job) and (site.spec.launcher != "ssh" or site.spec.is_local)


def _is_reached_by_qrsh(site: MemberSite, sites: list[MemberSite]) -> bool:
    """Grid Engine starts one process for each slot of a host, and the worker is one."""
    return any(each.spec.launcher == "qrsh" for each in sites) and (site.spec.cores or 0) > 1


def _login(site: MemberSite, sites: list[MemberSite], cluster: Cluster) -> list[str]:
    spec, first = site.spec, sites[0].spec
    python = shlex.quote(sys.executable) if first.is_local else first.python
    if _is_reached_by_qrsh(site, sites):
        return paced(["qrsh", "-inherit", "-noshell", site.machine], spec, "exec bash --norc -s", python)
    if _is_reached_by_srun(site):
        step = ["--overlap", "--whole", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--quiet"]
        return ["srun", f"--jobid={site.job}", f"--nodelist={site.machine}", *step, *spec.step_options, "bash", "-s"]
    return login_command(spec._replace(name=site.machine), cluster, "bash -s", _LOGIN_TIMEOUT, python)


def mpi_variables(sites: list[MemberSite], folder: str) -> dict[str, str]:
    """mpirun's settings. As variables they also hold for an mpirun that a script or a Python action starts."""
    hosts, launch = f"{folder}/{OPEN_MPI_HOSTS}", f"{folder}/{LAUNCHER}"
    # Each row has a parameter's name in Open MPI 4, its name in PRRTE (the run-time of Open MPI 5), and its value.
    parameters = [
        ("orte_default_hostfile", "prte_default_hostfile", hosts),
        ("orte_keep_fqdn_hostnames", "prte_keep_fqdn_hostnames", "1"),
        ("plm_rsh_agent", "plm_ssh_agent", f"bash {launch}"),
        ("plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn", "1"),  # only the first host has the launcher
        ("plm_rsh_disable_qrsh", "plm_ssh_disable_qrsh", "1"),
        # The task has only a part of the allocation, and does not know which cores of a host the others use.
        ("ras", "ras", "^slurm,tm,pbs,lsf,gridengine"),
        ("hwloc_base_binding_policy", "hwloc_default_binding_policy", "none"),
    ]
    if any(_is_reached_by_srun(site) or _is_reached_by_qrsh(site, sites) for site in sites[1:]):
        # A daemon that detached would be killed with its login's end. So no login ends to make room for another.
        parameters.append(("orte_leave_session_attached", "prte_leave_session_attached", "1"))
        parameters.append(("plm_rsh_num_concurrent", "plm_ssh_num_concurrent", str(len(sites))))
    return {
        **{f"OMPI_MCA_{name}": value for name, _, value in parameters},
        **{f"PRTE_MCA_{name}": value for _, name, value in parameters},
        "OMPI_MCA_plm": "rsh",
        "PRTE_MCA_plm": "ssh",
        # Hydra is MPICH's mpirun.
        "HYDRA_HOST_FILE": f"{folder}/{HYDRA_HOSTS}",
        "HYDRA_RMK": "user",
        "HYDRA_LAUNCHER": "rsh",
        "HYDRA_LAUNCHER_EXEC": launch,
        "HYDRA_ENV": "none",  # else it gives every rank the first host's mark, name and GPUs
    }
