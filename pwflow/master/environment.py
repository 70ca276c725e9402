"""The variables that a host's tasks inherit from the master."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase

from pwflow.hosts.spec import HostSpec
from pwflow.settings import Settings

OF_ONE_MACHINE = (
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|HOSTTYPE|MACHTYPE|OSTYPE|PWD|OLDPWD|SHLVL|_|TMPDIR|TMP|TEMP"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_.*|SSH_.*|KRB5CCNAME|TMUX.*|STY"
    r"|GPG_TTY|GPG_AGENT_INFO|(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|SLURMD?_.*|PBS_.*|LSB_.*|PMIX?_.*|OMPI_COMM_WORLD_.*|PWFLOW_(MARK|JOB)"
)
"""A pattern that bash reads too."""

# How a host finds programs, the network and its services. They serve only where the master passes none of its own.
_OF_A_SITE = (
    r"PATH|MODULE(PATH|S).*|LMOD_.*|BASH_FUNC_(_?module(_raw)?|ml)\W*|(?i:(https?|ftp|all|no)_proxy)"
    r"|(DOCKER|CONTAINERS?|APPTAINER|SINGULARITY|XDG|GFARM)_.*|(LOCAL_?)?SCRATCH.*"
)


def kept_of_the_login(spec: HostSpec, settings: Settings) -> str | None:
    """A pattern for the variables that a host keeps of those it starts with, or None for all.

    An SSH login has read the user's `.bashrc`, whose variables a task must not have on some hosts and lack on others.
    """
    if spec.is_local or spec.launcher not in ("ssh", "mpirun"):
        return None
    asked_for = re.findall(r"(\w+)=", spec.python) + re.findall(r"\$\{?(\w+)", settings.software_dir or "")
    return "|".join([OF_ONE_MACHINE, _OF_A_SITE, *asked_for])


def inherited(pass_env: tuple[str, ...] | None, is_local: bool) -> dict[str, str]:
    """For the master's own machine this is the whole environment; elsewhere it goes on top of what is kept."""

    def passes(name: str) -> bool:
        if re.fullmatch(OF_ONE_MACHINE, name) and name != "SLURM_CONF":
            return is_local or name in (pass_env or ())
        return pass_env is None or (is_local and name == "PATH") or any(fnmatchcase(name, p) for p in pass_env)

    return {name: value for name, value in os.environ.items() if name and passes(name)}


def umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask
