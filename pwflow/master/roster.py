"""Joins the hosts file to the core's hosts, and turns their coming and going into events."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic

from pwflow.core import messages as m
from pwflow.core.host import Host
from pwflow.core.state import Node
from pwflow.errors import PwflowError
from pwflow.hosts.spec import Cluster, HostSpec
from pwflow.master.reports import Message

_MOST_CAUSES = 10


def resources_of(spec: HostSpec, hello: Message) -> tuple[int, int, list[str]]:
    """Cores, memory and GPU ids: what the hosts file says, else what the host has found."""
    gpus: list[str] = hello["gpus"]
    if spec.gpus is not None:
        gpus = gpus[: spec.gpus] if gpus else [str(number) for number in range(spec.gpus)]
    return spec.cores or hello["cores"], spec.mem or hello["mem"], gpus


class Roster:
    """If the hosts do not include the master's machine, that is added, for tasks with `local=True` only."""

    def __init__(self, cluster: Cluster, emit: Callable[..., object], post: Callable[[m.Event], object]) -> None:
        listed = len(cluster.hosts)
        if not any(spec.is_local for spec in cluster.hosts):
            cluster = cluster._replace(hosts=(*cluster.hosts, HostSpec("localhost")))
        self.cluster = cluster
        self.hosts = [
            Host(number, spec.name, spec.cores, spec.mem, spec.gpus, spec.labels, spec.is_local, number >= listed)
            for number, spec in enumerate(cluster.hosts)
        ]
        self._emit = emit
        self._post = post
        self._causes: dict[str, str] = {}
        self._swept: set[Host] = set()
        self._fenced: set[Node] = set()
        self.all_share_the_folder = True

    def host_up(self, index: int, hello: Message) -> None:
        host = self.hosts[index]
        cores, mem, gpus = resources_of(self.cluster.hosts[index], hello)
        self._swept.add(host)
        self.all_share_the_folder &= hello["shared"]
        again = self._causes.pop(host.name, None) is not None
        details = {key: hello[key] for key in ("python", "workdir", "shared")}
        self._emit("host_up", host=host.name, cores=cores, mem=mem, gpus=len(gpus), again=again, **details)
        self._post(m.HostUp(host, cores, mem, gpus))

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        host, now = self.hosts[index], monotonic()
        self._emit(
            "host_lost", host=host.name, cause=cause, was_up=host in self._swept, again=host.name in self._causes
        )
        self._causes[host.name] = cause
        self._post(m.HostLost(host, now, safe_at or now, for_good))

    def fence(self, node: Node, host_name: str, seconds: float) -> tuple[Host | None, float] | None:
        """What a task has to wait for, given that a dead master's attempt of it may be alive on that host."""
        host = next((host for host in self.hosts if host.name == host_name and not host.is_local), None)
        if host in self._swept or node in self._fenced:
            return None
        self._fenced.add(node)
        self._emit("task_fenced", task=node.name, host=host_name or "the last master's machine", seconds=seconds)
        return host, monotonic() + seconds

    def no_host_left(self) -> PwflowError:
        lines = [f"\n  {name}: {cause}" for name, cause in list(self._causes.items())[:_MOST_CAUSES]]
        more = len(self._causes) - len(lines)
        return PwflowError("no host is left to run tasks on" + "".join(lines) + f"\n  and {more} more" * (more > 0))
