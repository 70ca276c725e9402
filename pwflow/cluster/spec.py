"""What a hosts file says, once read: the hosts, how they are reached, and the pools that may bring more."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from pwflow.errors import Place


class HostSpec(NamedTuple):
    """One host. What is None is detected there, or left to ssh."""

    name: str
    cores: int | None = None
    mem: int | None = None
    gpus: int | None = None
    labels: frozenset[str] = frozenset()
    user: str | None = None
    port: int | None = None
    python: str = "python3"
    workdir: str | None = None
    branch: str | None = None
    place: Place | None = None
    launcher: str = "ssh"
    """ssh, srun or mpirun; local for the master's own node of an allocation; joined for one that came by itself."""
    job: str | None = None
    """The batch job that it belongs to."""
    step_options: tuple[str, ...] = ()
    """What `srun` needs besides, to reach all that this host was granted in its job."""

    @property
    def machine(self) -> str:
        """A second worker on `node1` is the host `node1+2`. In a name from a hosts file, a `+` is part of an alias."""
        return self.name.partition("+")[0] if self.job or self.launcher == "joined" else self.name

    @property
    def is_local(self) -> bool:
        """Whether this is the master's own machine, which needs no SSH."""
        if self.launcher != "ssh":
            return self.launcher == "local"
        return self.name == "localhost" and self.branch is None and self.user is None and self.port is None


class PoolSpec(NamedTuple):
    """Jobs that are submitted while work is waiting. `shape` is one of their hosts, under the pool's name."""

    kind: str
    """slurm or batch."""
    shape: HostSpec
    time: float | None = None
    max_jobs: int = 4
    idle: float = 30.0
    nodes: int = 1
    partition: str | None = None
    account: str | None = None
    options: tuple[str, ...] = ()
    submit: str = ""
    cancel: str = ""
    status: str | None = None
    id_pattern: str = r"(?<![\w.-])[0-9][\w.\[\]-]*"
    setup: str = ""
    pwflow: str | None = None


class Locality(NamedTuple):
    """Who is asked where files are: `command`, if there is one, else `provider`."""

    provider: str = "auto"
    command: tuple[str, ...] = ()
    processes: int = 2
    timeout: float | None = None


class Cluster(NamedTuple):
    """`gateways` holds a spec for each name that a host gives as its `branch`."""

    hosts: tuple[HostSpec, ...]
    gateways: tuple[HostSpec, ...] = ()
    ssh_options: tuple[str, ...] = ()
    transport: str | None = None
    launcher: str | None = None
    launcher_options: tuple[str, ...] = ()
    pools: tuple[PoolSpec, ...] = ()
    listens: bool = False
    origin: str = ""
    """Why these are the hosts, if the user named none."""
    hint: str = ""
    storage: str = "shared"
    locality: Locality = Locality()

    @property
    def is_one_host(self) -> bool:
        """Now, and for the whole run."""
        return len(self.hosts) == 1 and not self.pools and not self.listens


# Running one of pwflow's own modules as a child process.


# The current folder leaves the path, so that a user's `random.py` is never taken for the real one.
_START = "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; from {} import main; main()"


def child_command(module: str) -> list[str]:
    """Calls the module's `main`. Arguments may follow."""
    root = os.path.abspath(os.path.join(__file__, "../../.."))
    return [sys.executable, "-c", _START.format(module), root]
