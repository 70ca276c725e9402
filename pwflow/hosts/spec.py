"""What a hosts file says, once read: the hosts, and how SSH reaches them."""

from __future__ import annotations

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

    @property
    def is_local(self) -> bool:
        """Whether this is the master's own machine, which needs no SSH."""
        return self.name == "localhost" and self.branch is None and self.user is None and self.port is None


class Cluster(NamedTuple):
    """`gateways` holds a spec for each name that a host gives as its `branch`."""

    hosts: tuple[HostSpec, ...]
    gateways: tuple[HostSpec, ...] = ()
    ssh_options: tuple[str, ...] = ()
    transport: str | None = None
