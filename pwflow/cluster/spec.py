"""What a hosts file says, once read: the hosts, how they are reached, and the pools that may bring more."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from pwflow.errors import Place

QRSH_SLOTS = "qrsh slots"  # a named limit
_TIME_TO_LEAVE = 5.0
# The current folder leaves the path, so that a user's `random.py` is never taken for the real one.
_START = "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; from {} import main; main()"


class HostSpec(NamedTuple):
    """One host. A value that is None is detected on the host, or left to ssh."""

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
    launcher: str = "ssh"  # a name in `LAUNCHERS`; it is `local` for the master's own node of an allocation
    job: str | None = None  # the id of the batch job that the host belongs to
    step_options: tuple[str, ...] = ()  # what else its launcher needs, to reach all that the job was granted here
    images: frozenset[str] | None = None  # see `Request.image`
    volume: str | None = None  # where a volume is mounted that has to hold the project's folder, at some depth
    scratch: str | None = None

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

    kind: str  # the name of its back end
    shape: HostSpec
    own: Mapping[str, Any]  # the checked values of the keys that only this back end has, and that only it reads
    time: float | None = None
    max_jobs: int = 4
    idle: float = 30.0
    nodes: int = 1


class Locality(NamedTuple):
    """How the places of files are learnt: from `command` if there is one, else from `provider`."""

    provider: str = "auto"
    command: tuple[str, ...] = ()
    processes: int = 2
    timeout: float | None = None


class Cluster(NamedTuple):
    """All hosts and pools of a run. `gateways` holds a spec for each name that a host gives as its `branch`."""

    hosts: tuple[HostSpec, ...]
    gateways: tuple[HostSpec, ...] = ()
    ssh_options: tuple[str, ...] = ()
    transport: str | None = None
    launcher: str | None = None
    launcher_options: tuple[str, ...] = ()
    pools: tuple[PoolSpec, ...] = ()
    service: PoolSpec | None = None  # runs the tasks that ask for it, each as a job of its own
    listens: bool = False
    origin: str = ""  # why these are the hosts, if the user named none
    hint: str = ""
    storage: str = "shared"
    must_share: bool = False  # True if a host that does not see the master's working folder is left out
    locality: Locality = Locality()

    @property
    def limits(self) -> tuple[tuple[str, int], ...]:
        """Grid Engine starts one process for each slot of a host: the worker, and a daemon for each multi-node task."""
        if not any(host.launcher == "qrsh" for host in self.hosts):
            return ()
        return ((QRSH_SLOTS, min((host.cores - 1 for host in self.hosts if host.cores and host.cores > 1), default=1)),)

    @property
    def is_one_host(self) -> bool:
        """Whether there is one host, and no other can come during the run."""
        return len(self.hosts) == 1 and not (self.pools or self.service or self.listens)

    @property
    def shares_with_others(self) -> bool:
        """Whether other machines may work in the master's folder."""
        has_others = self.pools or self.listens or not all(host.is_local for host in self.hosts)
        return bool(has_others) and self.storage == "shared"


def stop_margin(grace: float) -> float:
    """How long before the end of a batch job its tasks are stopped."""
    return grace + _TIME_TO_LEAVE


def child_command(module: str) -> list[str]:
    """The argv of a process that calls `main` in one of pwflow's modules. Arguments may follow."""
    root = os.path.abspath(os.path.join(__file__, "../../.."))
    return [sys.executable, "-c", _START.format(module), root]
