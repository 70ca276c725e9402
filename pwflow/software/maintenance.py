"""`--build-software` and `--clean-software`: one build request after another, on this machine and then on the hosts."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.cluster.connections import Connections
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import Settings
from pwflow.data.transfers import Transfers
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler.messages import Event, Policy
from pwflow.scheduler.scheduler import Scheduler
from pwflow.software.builds import LONGEST_STORE_ID, BuildCoordinator
from pwflow.software.spec import store_of
from pwflow.state.folder import StateFolder

if TYPE_CHECKING:
    from pwflow.remote.wire import messages as w
    from pwflow.state.events import Emit

_MOST_UNUSED = 100_000
_LONGEST_NAME = 4096
_FINAL_REPORTS = ("software_ready", "software_cleaned", "software_failed")


class UnusedEnv(NamedTuple):
    host: str
    folder: str
    name: str
    user: str  # another project that still uses it, if there is one


class SoftwareMaintenance:
    """Builds or cleans once. This machine goes first, since it may be the only one that reaches a package index."""

    def __init__(self, cluster: Cluster, settings: Settings, folder: StateFolder, emit: Emit) -> None:
        others = [spec for spec in cluster.hosts if not spec.is_local]
        if cluster.storage == "staged" and not store_of(settings)["project"]:
            others = []  # their stores would be removed with their work folders
        self._specs = (next((spec for spec in cluster.hosts if spec.is_local), HostSpec("localhost")), *others)
        self._settings = settings
        self._loop = loop = Loop()
        cluster, witness = cluster._replace(hosts=self._specs, pools=()), os.path.relpath(folder.lock.path)
        self._connections = Connections(loop, cluster, settings, self, folder.run, witness)
        send = self._connections.send
        self._transfers = Transfers(loop, send, settings.heartbeat)
        self._scheduler = Scheduler((), Policy())
        self._coordinator = BuildCoordinator(
            loop, self._specs, settings.software_cache, lambda: self._transfers, send, emit, self._handle
        )
        self._requests: dict[int, deque[w.BuildRequest]] = {}  # what each host has yet to finish
        self.problems: list[tuple[str, str]] = []  # pairs of a host's name and a problem
        self.unused: dict[tuple[str, str], UnusedEnv] = {}  # by store id and folder, since hosts may share a store

    def _handle(self, event: Event) -> None:
        for action in self._scheduler.handle(event):
            self._coordinator.performers[type(action)](action)

    @property
    def has_failed(self) -> bool:
        return bool(self.problems or self._coordinator.cache_failures)

    def build(self, definitions: Sequence[w.DefineSoftware]) -> None:
        self._coordinator.definitions = {definition["id"]: definition for definition in definitions}
        self._run([{"op": "software", "do": "provide", "request": name} for name in self._coordinator.definitions])

    def clean(self, keep: set[str], dry: bool) -> None:
        store, kept = store_of(self._settings), sorted(keep)
        self._run([{"op": "software", "do": "clean", "request": "clean", "store": store, "keep": kept, "dry": dry}])

    def _run(self, requests: Sequence[w.BuildRequest]) -> None:
        try:
            this_machine, *others = range(len(self._specs))
            for indexes in ([this_machine], others):
                for index in indexes:
                    self._requests[index] = deque(requests)
                    self._connections.connect(index)
                while any(self._requests.values()) or self._coordinator.is_storing:
                    self._loop.turn()
        finally:
            self._connections.close(sweep=True)
            self._transfers.close()
            self._loop.close()

    # What Connections reports

    def host_up(self, index: int, hello: object) -> None:
        self._connections.send(index, self._requests[index][0], list(self._coordinator.definitions.values()))

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        if self._requests.pop(index, None):
            self.problems.append((self._specs[index].name, cause))
        self._coordinator.host_gone(index)

    def heard(self, index: int, message: Any) -> None:
        op, requests, host = message["op"], self._requests[index], self._specs[index].name
        if op == "piece":
            self._transfers.heard(index, message)
        if not op.startswith("software_"):
            return
        if message["request"] != "clean":
            self._coordinator.heard(index, message)
        elif op == "software_unused" and len(self.unused) < _MOST_UNUSED:
            store, folder, name, user = (message[key][:_LONGEST_NAME] for key in ("store", "folder", "name", "user"))
            self.unused.setdefault((store[:LONGEST_STORE_ID], folder), UnusedEnv(host, folder, name, user))
        if requests and message["request"] == requests[0]["request"] and op in _FINAL_REPORTS:
            if op == "software_failed":
                self.problems.append((host, message["problem"]))
            requests.popleft()
            if requests:
                self._connections.send(index, requests[0])
