"""What Open MPI and MPICH need to start ranks on a multi-node task's hosts: a host file, and a program to log in with.

That program gives each remote daemon the task's environment, and the mark of the member on its host. So the worker
there pauses and kills the ranks as it does its own tasks, whatever becomes of mpirun.
"""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from typing import NamedTuple

from pwflow.cluster.connections import OF_ONE_MACHINE
from pwflow.cluster.launchers.commands import login_command, paced
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.remote.processes import MARK
from pwflow.remote.worker.member import HYDRA_HOSTS, LAUNCHER, OPEN_MPI_HOSTS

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
