"""Lets the members of a multi-node task meet. `remote/worker/member.py` has the order of their steps."""

from __future__ import annotations

import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.connections import OF_ONE_MACHINE
from pwflow.cluster.launchers.ssh import login_command
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.cluster.validation import Message
from pwflow.remote.processes import MARK
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.remote.worker.member import HYDRA_HOSTS, LAUNCHER, OPEN_MPI_HOSTS
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import GangPlace, RunTask

# What Open MPI and MPICH need to start ranks on a multi-node task's hosts: a host file, and a program to log in with.
#
# That program gives each remote daemon the task's environment, and the mark of the member on its host. So the worker
# there pauses and kills the ranks as it does its own tasks, whatever becomes of mpirun.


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


class Site(NamedTuple):
    """Where one member is."""

    spec: HostSpec
    machine: str
    slots: int
    job: str
    """The Slurm job that its worker runs in, if any."""
    mark: str
    gpus: str | None
    prefix: str = ""
    """The folder of the task's environment there."""


def hostfiles(sites: list[Site]) -> dict[str, str]:
    """Their texts by their names. Neither MPI can read the other's."""
    slots: Counter[str] = Counter()
    for site in sites:
        slots[site.machine] += site.slots
    forms = {OPEN_MPI_HOSTS: "{} slots={}\n", HYDRA_HOSTS: "{}:{}\n"}
    return {name: "".join(form.format(*host) for host in slots.items()) for name, form in forms.items()}


def launcher(sites: list[Site], cluster: Cluster) -> str:
    """A bash script that is called as ssh is: with a host, and then the words of a command."""
    cases = []
    for site in sites:
        own = {MARK: site.mark, "PWFLOW_HOST": site.spec.name, "PWFLOW_CORES": str(site.slots)}
        if site.gpus is not None:
            own["CUDA_VISIBLE_DEVICES"] = site.gpus
        exports = shlex.join(["export", *(f"{name}={value}" for name, value in own.items())])
        login = ["bash", "-s"] if site is sites[0] else _login(site, cluster)
        values = f"login=({shlex.join(login)}) own={shlex.quote(exports)} pwflow_here={shlex.quote(site.prefix)}"
        cases.append(f"{shlex.quote(site.machine)}) {values} ;;")
    return _LAUNCHER.format(cases="\n".join(cases), skipped=OF_ONE_MACHINE, prefix=shlex.quote(sites[0].prefix))


def _is_reached_by_srun(site: Site) -> bool:
    return bool(site.job) and (site.spec.launcher != "ssh" or site.spec.is_local)


def _login(site: Site, cluster: Cluster) -> list[str]:
    spec = site.spec
    if _is_reached_by_srun(site):
        step = ["--overlap", "--whole", "--nodes=1", "--ntasks=1", "--cpu-bind=none", "--mpi=none", "--quiet"]
        return ["srun", f"--jobid={site.job}", f"--nodelist={site.machine}", *step, *spec.step_options, "bash", "-s"]
    return login_command(spec._replace(name=site.machine), cluster, "bash -s", _LOGIN_TIMEOUT, from_gateway=True)


def settings(sites: list[Site], folder: str) -> dict[str, str]:
    """As variables, so that they also hold for an mpirun that a script or a Python action starts."""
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
    if any(map(_is_reached_by_srun, sites[1:])):
        # A daemon that detached would end its step, and Slurm would kill it. So no login ends to make room for another.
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


_STAGES = ("here", "prepared", "succeeded", "failed")
_WHEREABOUTS = {"machine": r"\w[\w.:%-]{0,254}", "mark": r"[\w. -]{1,2000}", "job": r"\w{0,40}"}


class _Meeting:
    def __init__(self, members: list[int]) -> None:
        self.members = members
        self.starts: dict[int, m.Start] = {}
        self.orders: dict[int, RunTask] = {}
        self.whereabouts: dict[int, Message] = {}
        self.stage = "here"
        """How far the first member has come."""
        self.stopped: set[int] = set()
        """Those that were stopped because the first had finished. However they end is of no account."""


class Gangs:
    def __init__(
        self,
        cluster: Cluster,
        specs: Sequence[HostSpec],
        send: Callable[[m.Start, Message], object],
        cancel: Callable[[m.Cancel], object],
        has_running_partners: Callable[[int], bool],
    ) -> None:
        """`specs` are by host id."""
        self._cluster = cluster
        self._specs = specs
        self._send = send
        self._cancel = cancel
        self._has_running_partners = has_running_partners
        self._meetings: dict[int, _Meeting] = {}
        """By their first members."""
        self._closing: dict[int, None] = {}

    def add(self, attempt: m.Start, order: RunTask) -> GangPlace:
        members = members_of(attempt)
        meeting = self._meetings.get(members[0]) or self._meetings.setdefault(members[0], _Meeting(members))
        meeting.starts[attempt.id], meeting.orders[attempt.id] = attempt, order
        return {"machine": self._specs[attempt.host].machine, "size": len(members)}

    def remove(self, first: m.Start) -> None:
        self._meetings.pop(first.id, None)
        self._closing.pop(first.id, None)

    def was_stopped(self, attempt: m.Start) -> bool:
        meeting = self._meetings.get(members_of(attempt)[0])
        return meeting is not None and attempt.id in meeting.stopped

    def heard(self, attempt: m.Start, message: Message) -> None:
        """Raises ProtocolError."""
        first, stage = members_of(attempt)[0], message["stage"]
        meeting = self._meetings.get(first)
        if meeting is None or stage not in _STAGES:
            raise ProtocolError("a step of a multi-node task that it has no part in")
        if stage == "here" and attempt.id not in meeting.whereabouts:
            _check_whereabouts(message, attempt.id == first)
            meeting.whereabouts[attempt.id] = message
            if len(meeting.whereabouts) == len(meeting.members):
                self._start(meeting, first)
        elif (
            attempt.id != first
            or meeting.stage not in _STAGES[:2]
            or _STAGES.index(stage) <= _STAGES.index(meeting.stage)
        ):
            raise ProtocolError("a step of a multi-node task out of turn")
        elif stage == "prepared":
            meeting.stage = stage
            for member in meeting.members[1:] if len(meeting.whereabouts) == len(meeting.members) else ():
                if not meeting.orders[member]["member"]["holds"]:
                    self._start(meeting, member)
        else:
            meeting.stage = stage
            self._closing[first] = None
            for member in meeting.members[1:]:
                if stage == "failed" or meeting.orders[member]["member"]["holds"]:
                    meeting.stopped.add(member)
                    self._cancel(m.Cancel(meeting.starts[member], at_once=False))

    def review(self) -> None:
        """Call once the core has heard all that has happened."""
        for first in [first for first in self._closing if not self._has_running_partners(first)]:
            del self._closing[first]
            self._send(self._meetings[first].starts[first], {"op": "go", "id": first, "alone": True})

    def _start(self, meeting: _Meeting, member: int) -> None:
        sites = [self._site(meeting, each) for each in meeting.members]
        order, head = meeting.orders[member], meeting.whereabouts[meeting.members[0]]
        grant = order["member"]
        files = hostfiles(sites)
        variables = {"MASTER_ADDR": head["address"], "MASTER_PORT": str(head["port"])}
        variables["PWFLOW_HOSTFILE"] = f"{grant['folder']}/{OPEN_MPI_HOSTS}"
        if grant["replica"]:
            variables |= {"RANK": str(grant["rank"]), "WORLD_SIZE": str(len(sites)), "LOCAL_RANK": "0"}
        if not grant["rank"]:
            files[LAUNCHER] = launcher(sites, self._cluster)
            variables |= settings(sites, grant["folder"])
        variables = {name: value for name, value in variables.items() if name not in order["action"].get("env", ())}
        self._send(meeting.starts[member], {"op": "go", "id": member, "files": files, "variables": variables})

    def _site(self, meeting: _Meeting, member: int) -> Site:
        said, order = meeting.whereabouts[member], meeting.orders[member]
        spec = self._specs[meeting.starts[member].host]
        machine = said["machine"] if spec.machine == "localhost" else spec.machine
        gpus = order["action"].get("env", {}).get("CUDA_VISIBLE_DEVICES")
        return Site(spec, machine, order["slot"]["cores"], said["job"], said["mark"], gpus, said.get("prefix", ""))


def members_of(attempt: m.Start) -> list[int]:
    """With nodes=1 the core needs no gang."""
    return [member.id for member in attempt.gang] or [attempt.id]


def _check_whereabouts(message: Message, is_first: bool) -> None:
    patterns = _WHEREABOUTS | ({"address": _WHEREABOUTS["machine"]} if is_first else {})
    if not all(re.fullmatch(pattern, message.get(key, "\0"), re.ASCII) for key, pattern in patterns.items()) or (
        is_first and not 0 < message.get("port", 0) < 1 << 16
    ):
        raise ProtocolError("an impossible address for a multi-node task")
    if not re.fullmatch(r"(/[^\0\ud800-\udc7f\udd00-\udfff]{1,4096})?", message.get("prefix", "")):
        raise ProtocolError("an impossible path for a multi-node task's software")
