"""The launchers that start a worker with a parallel job's own command: `srun` or `mpirun`."""

from __future__ import annotations

import os

from pwflow.cluster.backends.base import job_variables
from pwflow.cluster.launchers.base import CommandLauncher
from pwflow.cluster.spec import HostSpec

_LOGIN_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF")
# These are variables, because versions and implementations that do not know them would refuse them as options.
_SHARE_THE_NODE = "SLURM_OVERLAP=1"
_NO_BINDING = ("OMPI_MCA_hwloc_base_binding_policy=none", "PRTE_MCA_hwloc_default_binding_policy=none")
# A task that calls mpirun must not take itself for a rank of the mpirun that started its worker.
_FORGET_MPI = "unset ${!OMPI_@} ${!PMIX_@} ${!PMI_@} ${!PRTE_@}; "


class SrunLauncher(CommandLauncher):
    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        cluster, passes_all = self.routes.cluster, self.routes.settings.pass_env is None
        exported = "ALL" if passes_all else ",".join(name for name in _LOGIN_VARIABLES if name in os.environ)
        # The resources of the master's own node say nothing about this host's.
        unset = [word for name in (*job_variables(), "CUDA_VISIBLE_DEVICES") for word in ("-u", name)]
        return [
            *("env", *unset, _SHARE_THE_NODE, "srun", f"--jobid={host.job}", f"--nodelist={host.machine}"),
            *("--nodes=1", "--ntasks=1", "--mem=0", "--cpu-bind=none", "--mpi=none", "--unbuffered", "--quiet"),
            *("--job-name=pwflow", "--chdir=/", f"--export={exported}", *host.step_options),
            *(cluster.launcher_options if cluster.launcher != "mpirun" else ()),
            *("/bin/sh", "-c", f"exec {shell_command}"),
        ]


class MpirunLauncher(CommandLauncher):
    reads_bashrc = True

    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        cluster = self.routes.cluster
        ssh = [f"OMPI_MCA_plm_rsh_args={' '.join(cluster.ssh_options)}"] if cluster.ssh_options else []
        return [
            *("env", _SHARE_THE_NODE, *_NO_BINDING, *ssh, "mpirun", *cluster.launcher_options),
            *("-n", "1", "-host", host.machine, "bash", "--norc", "-c", f"{_FORGET_MPI}exec {shell_command}"),
        ]
