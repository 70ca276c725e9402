"""The command that logs in to a host, by either transport. The host's key is always checked."""

from __future__ import annotations

import math
import os
import shutil

from pwflow.errors import PwflowError
from pwflow.hosts.children import child_command
from pwflow.hosts.jumps import with_checked_jumps
from pwflow.hosts.ranges import check_alias, check_user
from pwflow.hosts.spec import Cluster, HostSpec
from pwflow.hosts.ssh_options import ALWAYS, ALWAYS_IF_KNOWN, split_options

_MAX_TIMEOUT = 1_000_000  # ssh counts milliseconds in an int


def login_command(
    spec: HostSpec, cluster: Cluster, remote_command: str, connect_timeout: float, from_gateway: bool = False
) -> list[str]:
    """The argv of a process that has the streams and the exit status of `remote_command` on that host.

    If the login fails, it exits with 255 and gives the cause on stderr.
    """
    try:
        name = check_alias(spec.machine)
        own = [] if spec.user is None else ["-l", check_user(spec.user)]
    except ValueError as error:
        raise PwflowError(str(error), spec.place) from None
    if spec.port is not None:
        own += ["-p", str(spec.port)]

    # ssh keeps the first value that it gets for a keyword, and reads its config files last. So what stands before the
    # user's options is forced, and what stands after them overrides only the config.
    preferred = {"ConnectTimeout": str(max(1, math.ceil(min(connect_timeout, _MAX_TIMEOUT))))}
    if from_gateway or all(gateway.name != spec.name for gateway in cluster.gateways):
        preferred["ForwardAgent"] = "no"  # a gateway may need the agent, to reach its own hosts
    options = own + (_gateway_options(spec, cluster) if from_gateway else list(cluster.ssh_options))
    if not from_gateway and uses_paramiko(cluster):
        command = [*child_command("pwflow.hosts.paramiko_login"), *options, *_as_options(preferred)]
    else:
        # An open master connection is used, but none is made: it would outlive the run and hold our pipes.
        preferred |= {"ControlMaster": "no", "ForwardX11": "no", "LogLevel": "ERROR"}
        # A shorter list here would replace the one in the user's config, and make ssh stop at its `UseKeychain`.
        preferred |= {"IgnoreUnknown": "*", **ALWAYS_IF_KNOWN}
        command = ["ssh", "-T", *_as_options(ALWAYS), *options, *_as_options(preferred)]
        python = next((gateway.python for gateway in cluster.gateways if gateway.name == spec.branch), "python3")
        command = with_checked_jumps(command, cluster.ssh_options, python if from_gateway else None)
    return [*command, "--", name, remote_command]


def uses_paramiko(cluster: Cluster) -> bool:
    return cluster.transport == "paramiko" or shutil.which("ssh") is None


def _as_options(keywords: dict[str, str]) -> list[str]:
    return [word for keyword, value in keywords.items() for word in ("-o", f"{keyword}={value}")]


def _gateway_options(spec: HostSpec, cluster: Cluster) -> list[str]:
    """The user's options, with files of the project named as the gateway sees them."""
    workdir = next((gateway.workdir for gateway in cluster.gateways if gateway.name == spec.branch), None)
    here = os.path.join(os.getcwd(), "")
    options = []
    for flag, value in split_options(cluster.ssh_options):
        if flag in ("-F", "-i") and value and value.startswith(here) and workdir and os.path.isabs(workdir):
            value = os.path.join(workdir, value.removeprefix(here))
        options += [flag] if value is None else [flag, value]
    return options
