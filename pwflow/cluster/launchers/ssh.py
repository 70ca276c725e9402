"""The command that logs in to a host, by either transport. The host's key is always checked."""

from __future__ import annotations

import glob
import math
import os
import re
import shlex
import shutil
import sys
from functools import cache

from pwflow.cluster.host_entries import check_alias, check_user
from pwflow.cluster.launchers.ssh_options import ALWAYS, ALWAYS_IF_KNOWN, split_options
from pwflow.cluster.spec import Cluster, HostSpec, child_command
from pwflow.errors import PwflowError

# Makes OpenSSH check the host keys of `ProxyJump` hops, to which it passes none of its options.
#
# A login that may jump runs `jump_login.py` first. Any other costs one look at the ssh config for the whole run.


def with_checked_jumps(command: list[str], options: tuple[str, ...], python: str | None) -> list[str]:
    """`command` runs ssh with the user's `options`. `python` is that of the gateway, if it runs on one."""
    if not _may_jump(options):
        return command
    arguments = ["-I", "-S", "-c", _source(), *command]
    return ["sh", "-c", f'exec {python} "$@"', "sh", *arguments] if python else [sys.executable, *arguments]


@cache
def _source() -> str:
    with open(os.path.join(os.path.dirname(__file__), "jump_login.py"), encoding="utf-8") as file:
        return file.read()


@cache
def _may_jump(options: tuple[str, ...]) -> bool:
    """Whether the options or the config mention a jump, for any host."""
    pairs = [(flag, value or "") for flag, value in split_options(options)]
    if any(flag == "-J" or (flag == "-o" and "proxyjump" in value.lower()) for flag, value in pairs):
        return True
    home = os.path.expanduser(f"~{_user()}/.ssh")
    pending = [(value, home) for flag, value in pairs if flag == "-F"]
    pending = pending or [(f"{home}/config", home), ("/etc/ssh/ssh_config", "/etc/ssh")]
    seen = set()
    while pending:
        path, folder = pending.pop()
        if path in seen:
            continue
        seen.add(path)
        try:
            with open(path, errors="surrogateescape") as file:
                text = file.read()
            if re.search(r'(?im)^\s*"?proxyjump\b', text):
                return True
            for line in re.findall(r"(?im)^\s*include[ \t=]+(.*)", text):
                for word in shlex.split(line, comments=True):
                    if "%" in word or "$" in word:
                        return True  # only ssh knows which file that is
                    pending += [(found, folder) for found in glob.glob(os.path.join(folder, os.path.expanduser(word)))]
        except (OSError, ValueError):
            pass  # ssh names such a file, if it matters
    return False


def _user() -> str:
    """ssh finds its config by the account, whatever HOME says."""
    import pwd

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return ""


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
        command = [*child_command("pwflow.cluster.launchers.paramiko_login"), *options, *_as_options(preferred)]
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
