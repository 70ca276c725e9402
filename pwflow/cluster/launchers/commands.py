"""The launchers that reach a host by a command: OpenSSH, its stand-in on paramiko, `srun`, `qrsh` and `mpirun`.

Either SSH command has the streams and the exit status of the remote command. If the login fails, it exits with 255 and
gives the cause on stderr. The key of the host, and of every jump host, is always checked.
"""

from __future__ import annotations

import glob
import math
import os
import pwd
import re
import shlex
import sys
from abc import abstractmethod
from contextlib import suppress
from functools import cache

from pwflow.cluster.host_entries import check_alias, check_user
from pwflow.cluster.launchers.base import Connection, Launch, Launcher, Routes
from pwflow.cluster.launchers.ssh_options import ALWAYS, ALWAYS_IF_KNOWN, split_options
from pwflow.cluster.spec import Cluster, HostSpec, child_command
from pwflow.errors import PwflowError
from pwflow.remote.machine import job_id

_MAX_TIMEOUT = 1_000_000  # ssh counts milliseconds in an int
_OPENSSH_DEFAULTS = {
    "ControlMaster": "no",  # an open one is still used, but a new one would outlive the run and hold its pipes
    "ForwardX11": "no",
    "LogLevel": "ERROR",
    "IgnoreUnknown": "*",  # a shorter list would replace the user's, and make ssh stop at their `UseKeychain`
    **ALWAYS_IF_KNOWN,
}
_LOGIN_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "SHELL", "LANG", "LD_LIBRARY_PATH", "SLURM_CONF")
# These are variables, because versions and implementations that do not know them would refuse them as options.
_SHARE_THE_NODE = "SLURM_OVERLAP=1"
_NO_BINDING = ("OMPI_MCA_hwloc_base_binding_policy=none", "PRTE_MCA_hwloc_default_binding_policy=none")
_SSH_OPTIONS_OF_MPIS = ("OMPI_MCA_plm_rsh_args", "PRTE_MCA_plm_ssh_args", "HYDRA_LAUNCHER_EXTRA_ARGS")
# A task that calls mpirun must not take itself for a rank of the mpirun that started its worker.
_FORGET_MPI = "unset ${!OMPI_@} ${!PMIX_@} ${!PMI_@} ${!PRTE_@} ${!HYDRA_@}; "
# A batch system may send these to every process of a job. The connections have to last until the tasks are stopped.
_IGNORE_WARNINGS = ["sh", "-c", 'trap "" USR1 USR2; exec "$@"', "sh"]


class CommandLauncher(Launcher):
    """A launcher that runs a program such as ssh, and sends the worker's code through its standard input."""

    def __init__(self, routes: Routes) -> None:
        self.routes = routes

    @abstractmethod
    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        """The argv of a process that has the standard streams of `shell_command`, run on the host."""

    def connect(self, host: HostSpec, launch: Launch) -> Connection:
        payload = self.routes.payload
        argv = self.command(host, f"{host.python} {shlex.join(launch.python_arguments(payload))}")
        if host.branch:
            return self.routes.run_on_gateway(host.branch, launch, argv)
        return self.routes.run_here(launch, _IGNORE_WARNINGS + argv if job_id() else argv, payload)


class OpenSshLauncher(CommandLauncher):
    reads_bashrc = True

    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        cluster, timeout = self.routes.cluster, self.routes.settings.connect_timeout
        python = next((gateway.python for gateway in cluster.gateways if gateway.name == host.branch), None)
        return login_command(host, cluster, shell_command, timeout, python)


class ParamikoLauncher(CommandLauncher):
    reads_bashrc = True

    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        cluster, timeout = self.routes.cluster, self.routes.settings.connect_timeout
        options = _options(host, cluster, timeout, from_gateway=False)
        return [*child_command("pwflow.cluster.launchers.paramiko_login"), *options, "--", host.machine, shell_command]


class SrunLauncher(CommandLauncher):
    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        from pwflow.cluster.backends.base import job_variables

        cluster, passes_all = self.routes.cluster, self.routes.settings.pass_env is None
        exported = "ALL" if passes_all else ",".join(name for name in _LOGIN_VARIABLES if name in os.environ)
        # The resources of the master's own node say nothing about this host's.
        unset = [word for name in (*job_variables(), "CUDA_VISIBLE_DEVICES") for word in ("-u", name)]
        return [
            *("env", *unset, _SHARE_THE_NODE, "srun", f"--jobid={host.job}", f"--nodelist={host.machine}"),
            *("--nodes=1", "--ntasks=1", "--mem=0", "--cpu-bind=none", "--mpi=none", "--unbuffered", "--quiet"),
            *("--job-name=pwflow", "--chdir=/", f"--export={exported}", *host.step_options),
            *(cluster.launcher_options if cluster.launcher in (None, "ssh", "srun") else ()),
            *("/bin/sh", "-c", f"exec {shell_command}"),
        ]


class QrshLauncher(CommandLauncher):
    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        qrsh = ["qrsh", "-inherit", "-noshell", *self.routes.cluster.launcher_options, host.machine]
        return paced(qrsh, host, f"exec {shell_command}", shlex.quote(sys.executable))


class MpirunLauncher(CommandLauncher):
    reads_bashrc = True

    def command(self, host: HostSpec, shell_command: str) -> list[str]:
        cluster = self.routes.cluster
        ssh = [f"{name}={' '.join(cluster.ssh_options)}" for name in _SSH_OPTIONS_OF_MPIS if cluster.ssh_options]
        mpirun = ["env", _SHARE_THE_NODE, *_NO_BINDING, *ssh, "mpirun", *cluster.launcher_options]
        mpirun += ["-n", "1", "-host", host.machine]
        return paced(mpirun, host, f"{_FORGET_MPI}exec {shell_command}", shlex.quote(sys.executable))


def paced(launcher: list[str], host: HostSpec, shell_command: str, own_python: str) -> list[str]:
    """The argv that runs a command through a launcher which cannot hold its input back (`pacing.py`)."""
    import base64
    import zlib

    # qrsh does not pass newlines on.
    packed = base64.b64encode(zlib.compress(_source("pacing").encode())).decode()
    start = ["-I", "-S", "-c", f"import base64,zlib;exec(zlib.decompress(base64.b64decode({packed!r})))"]
    receive = f"exec {host.python} {shlex.join([*start, 'receive', shell_command])}"
    # qrsh and MPICH fail when the remote pipe is full, and Open MPI 5 drops what it reads in pieces over 4 KiB.
    send = ["send", "32768" if launcher[0] == "qrsh" else "4096", *launcher, "/bin/sh", "-c", receive]
    return ["sh", "-c", f'exec {own_python} "$@"', "sh", *start, *send]


def login_command(
    host: HostSpec, cluster: Cluster, shell_command: str, connect_timeout: float, remote_python: str | None = None
) -> list[str]:
    """OpenSSH's argv. With `remote_python`, another machine than the master's runs it, and has that Python."""
    from_gateway = remote_python is not None
    # ssh keeps the first value that it gets for a keyword, and reads its config files last. So what stands before the
    # user's options is forced, and what stands after them overrides only the config.
    options = _options(host, cluster, connect_timeout, from_gateway)
    argv = ["ssh", "-T", *_as_options(ALWAYS), *options, *_as_options(_OPENSSH_DEFAULTS)]
    if from_gateway or _may_jump(cluster.ssh_options):  # a gateway's config cannot be read here
        # OpenSSH passes none of its options to a ProxyJump hop, so `jump_login.py` has to make it check the hop's key.
        start = ["sh", "-c", f'exec {remote_python} "$@"', "sh"] if from_gateway else [sys.executable]
        argv = [*start, "-I", "-S", "-c", _source("jump_login"), *argv]
    return [*argv, "--", host.machine, shell_command]


def _options(host: HostSpec, cluster: Cluster, connect_timeout: float, from_gateway: bool) -> list[str]:
    """The host's own options, then the user's, then the defaults of both transports. Refuses an unsafe name."""
    try:
        check_alias(host.machine)
        options = [] if host.user is None else ["-l", check_user(host.user)]
    except ValueError as error:
        raise PwflowError(str(error), host.place) from None
    if host.port is not None:
        options += ["-p", str(host.port)]
    options += _gateway_options(host, cluster) if from_gateway else cluster.ssh_options
    defaults = {"ConnectTimeout": str(max(1, math.ceil(min(connect_timeout, _MAX_TIMEOUT))))}
    if from_gateway or all(gateway.name != host.name for gateway in cluster.gateways):
        defaults["ForwardAgent"] = "no"  # only a gateway may need the agent, to reach its own hosts
    return options + _as_options(defaults)


def _as_options(keywords: dict[str, str]) -> list[str]:
    return [word for keyword, value in keywords.items() for word in ("-o", f"{keyword}={value}")]


def _gateway_options(host: HostSpec, cluster: Cluster) -> list[str]:
    """The user's options, with files of the project named as the gateway sees them."""
    workdir = next((gateway.workdir for gateway in cluster.gateways if gateway.name == host.branch), None)
    here = os.path.join(os.getcwd(), "")
    options = []
    for flag, value in split_options(cluster.ssh_options):
        if flag in ("-F", "-i") and value and value.startswith(here) and workdir and os.path.isabs(workdir):
            value = os.path.join(workdir, value.removeprefix(here))
        options += [flag] if value is None else [flag, value]
    return options


@cache
def _source(module: str) -> str:
    with open(os.path.join(os.path.dirname(__file__), module + ".py"), encoding="utf-8") as file:
        return file.read()


@cache
def _may_jump(options: tuple[str, ...]) -> bool:
    """Whether the options or the ssh config mention a jump for any host. This is read once for the whole run."""
    pairs = [(flag, value or "") for flag, value in split_options(options)]
    if any(flag == "-J" or (flag == "-o" and "proxyjump" in value.lower()) for flag, value in pairs):
        return True
    home = os.path.expanduser("~/.ssh")
    with suppress(KeyError):  # ssh finds its config by the account, whatever HOME says
        home = os.path.expanduser(f"~{pwd.getpwuid(os.getuid()).pw_name}/.ssh")
    pending = [(value, home) for flag, value in pairs if flag == "-F"]
    pending = pending or [(f"{home}/config", home), ("/etc/ssh/ssh_config", "/etc/ssh")]
    seen = set()
    while pending:
        path, folder = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        with suppress(OSError, ValueError):  # ssh itself reports a config file that it needs and cannot read
            with open(path, errors="surrogateescape") as file:
                text = file.read()
            if re.search(r'(?im)^\s*"?proxyjump\b', text):
                return True
            for line in re.findall(r"(?im)^\s*include[ \t=]+(.*)", text):
                for word in shlex.split(line, comments=True):
                    if "%" in word or "$" in word:
                        return True  # only ssh knows which file that is
                    pending += [(found, folder) for found in glob.glob(os.path.join(folder, os.path.expanduser(word)))]
    return False
