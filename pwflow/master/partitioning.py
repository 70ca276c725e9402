"""`--partition`: holds the first tasks back until the hosts' cores are known and the graph is split over them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pwflow.core.state import DONE, Node
from pwflow.graph.frontend import FrontEnd
from pwflow.hosts.spec import HostSpec
from pwflow.locality.metis import Metis
from pwflow.locality.partition import partition, stakes_of
from pwflow.remote.loop import Loop

_LONGEST_WAIT = 10.0


class Partitioning:
    def __init__(
        self,
        loop: Loop,
        front: FrontEnd,
        listed: Sequence[HostSpec],
        emit: Callable[..., object],
        on_stakes: Callable[[dict[Node, float]], object],
    ) -> None:
        """Raises PwflowError if METIS is missing."""
        self._metis = Metis()
        self._loop = loop
        self._front = front
        self._emit = emit
        self._on_stakes = on_stakes
        self._cores = {index: spec.cores for index, spec in enumerate(listed) if spec.cores}
        self._unheard = set(range(len(listed))) - self._cores.keys()
        self._names = {index: spec.name for index, spec in enumerate(listed)}
        self._held: list[Callable[[], object]] = []
        self._has_begun = self._are_logins_begun = False
        self.nodes: list[Node] = []
        self.is_done = False

    def when_done(self, is_local: bool, then: Callable[[], object]) -> None:
        if self.is_done or is_local:
            then()
        elif self._unheard and not self._are_logins_begun:
            # Hosts are only logged into once a task needs one, so this one goes ahead.
            self._are_logins_begun = True
            self._loop.call_later(_LONGEST_WAIT, self._begin)
            then()
        else:
            self._held.append(then)
            if not self._unheard:
                self._begin()

    def host_answered(self, index: int, cores: int | None) -> None:
        """With None, it is lost."""
        if index in self._names:
            self._unheard.discard(index)
            self._cores.pop(index, None)
            if cores:
                self._cores[index] = cores
            if self._are_logins_begun and not self._unheard:
                self._begin()

    def _begin(self) -> None:
        if self._has_begun:
            return
        self._has_begun = True
        nodes = [node for node in self.nodes if node.state != DONE]
        sizes = [None if node.group else self._front.made_bytes(node.task) for node in nodes]
        hosts = sorted(self._cores)
        cores = [self._cores[host] for host in hosts]

        def done(parts: dict[Node, int], error: Exception | None) -> None:
            if not self._names:
                self._emit("warning", text="the graph is not partitioned: no host is known before the run starts")
            elif error:
                self._emit("warning", text=f"the graph is not partitioned: {error}")
            else:
                counts = dict.fromkeys([self._names[host] for host in hosts], 0)
                for node, part in parts.items():
                    node.home = hosts[part]
                    counts[self._names[hosts[part]]] += 1
                self._on_stakes(stakes_of(nodes, sizes, parts))
                self._emit("partitioned", tasks=counts)
            self.is_done, self.nodes = True, []
            for then in self._held:
                then()

        self._loop.in_thread(lambda: partition(nodes, sizes, cores, self._metis), done)
