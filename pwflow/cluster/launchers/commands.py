"""The commands that start a worker through `srun` or `mpirun`. Like ssh's, each has the worker's streams."""

from __future__ import annotations

import os

from pwflow.cluster.backends.slurm import job_variables
from pwflow.cluster.spec import Cluster, HostSpec

_OF_A_LOGIN = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF")
# As variables, since versions and makes that do not know them would refuse them as options.
_SHARE_THE_NODE = "SLURM_OVERLAP=1"
_NO_BINDING = ("OMPI_MCA_hwloc_base_binding_policy=none", "PRTE_MCA_hwloc_default_binding_policy=none")
# A task that calls mpirun must not take itself for a rank of ours.
_FORGET_MPI = "unset ${!OMPI_@} ${!PMIX_@} ${!PMI_@} ${!PRTE_@}; "


def launch_command(spec: HostSpec, cluster: Cluster, command: str, passes_all_variables: bool) -> list[str]:
    """`command` is for a shell on the host."""
    if spec.launcher == "mpirun":
        ssh = [f"OMPI_MCA_plm_rsh_args={' '.join(cluster.ssh_options)}"] if cluster.ssh_options else []
        launcher = ["env", _SHARE_THE_NODE, *_NO_BINDING, *ssh, "mpirun", *cluster.launcher_options]
        return [*launcher, "-n", "1", "-host", spec.machine, "bash", "--norc", "-c", f"{_FORGET_MPI}exec {command}"]
    exported = "ALL" if passes_all_variables else ",".join(name for name in _OF_A_LOGIN if name in os.environ)
    # What the master's own node was given says nothing of this one.
    unset = [word for name in (*job_variables(), "CUDA_VISIBLE_DEVICES") for word in ("-u", name)]
    return [
        *("env", *unset, _SHARE_THE_NODE, "srun", f"--jobid={spec.job}", f"--nodelist={spec.machine}"),
        *("--nodes=1", "--ntasks=1", "--mem=0", "--cpu-bind=none", "--mpi=none", "--unbuffered", "--quiet"),
        *("--job-name=pwflow", "--chdir=/", f"--export={exported}", *spec.step_options),
        *(cluster.launcher_options if cluster.launcher != "mpirun" else ()),
        *("/bin/sh", "-c", f"exec {command}"),
    ]
