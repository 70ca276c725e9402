"""`--build-software` and `--clean-software`: one errand after another, on this machine and then on the listed hosts."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.cluster.connections import Connections
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.cluster.validation import Message
from pwflow.config.settings import Settings
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.software.builds import BuildCoordinator, Bundles
from pwflow.software.spec import store_of
from pwflow.state.folder import StateFolder

if TYPE_CHECKING:
    from pwflow.state.events import Emit

_MOST_UNUSED = 100_000
_LONGEST_ACCOUNT = 10_000


class Round:
    """This machine goes first, since it may be the only one that reaches a package index."""

    def __init__(self, cluster: Cluster, settings: Settings, folder: StateFolder, emit: Emit) -> None:
        others = [spec for spec in cluster.hosts if not spec.is_local]
        if cluster.storage == "staged" and not store_of(settings)["project"]:
            others = []  # they would keep nothing
        self._specs = (next((spec for spec in cluster.hosts if spec.is_local), HostSpec("localhost")), *others)
        self._settings = settings
        self._loop = Loop()
        self._bundles = Bundles(self._loop, settings.software_cache, emit)
        cluster = cluster._replace(hosts=self._specs, pools=())
        self._connections = Connections(
            self._loop, cluster, settings, self, folder.run, os.path.relpath(folder.lock.path)
        )
        self._coordinator = BuildCoordinator(
            self._bundles, self._connections.send, emit, lambda index: self._specs[index].name
        )
        self._left: dict[int, deque[Message]] = {}
        self.problems: list[tuple[str, str]] = []
        """Each after its host."""
        self.unused: dict[tuple[str, str], tuple[str, str, str, str]] = {}
        """The host, folder and name of each, and a project that still uses it."""

    @property
    def has_failed(self) -> bool:
        return bool(self.problems or self._bundles.failures)

    def build(self, software_envs: Sequence[Message]) -> None:
        self._coordinator.software_envs = {software_env["id"]: software_env for software_env in software_envs}
        self._go(
            [{"op": "software", "do": "provide", "build_request": software_env["id"]} for software_env in software_envs]
        )

    def clean(self, keep: set[str], dry: bool) -> None:
        details = {"store": store_of(self._settings), "keep": sorted(keep), "dry": dry}
        self._go([{"op": "software", "do": "clean", "build_request": "clean", **details}])

    def _go(self, build_requests: Sequence[Message]) -> None:
        try:
            for indexes in (range(1), range(1, len(self._specs))):
                for index in indexes:
                    self._left[index] = deque(build_requests)
                    self._connections.connect(index)
                while any(self._left.values()) or self._coordinator.is_storing:
                    self._loop.turn()
        finally:
            self._connections.close(sweep=True)
            self._loop.close()

    def host_up(self, index: int, hello: Message) -> None:
        self._connections.send(index, self._left[index][0], list(self._coordinator.software_envs.values()))

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        if self._left.pop(index, None):
            self.problems.append((self._specs[index].name, cause))
        self._coordinator.host_gone(index)

    def heard(self, index: int, message: Message) -> None:
        if message["op"] != "software":
            return
        left, name = self._left[index], self._specs[index].name
        if message["build_request"] != "clean":
            self._coordinator.heard(index, message)
        elif message["say"] == "unused":
            try:
                folder, what, user = map(str, json.loads(message["text"][:_LONGEST_ACCOUNT]))
            except (ValueError, TypeError, RecursionError):
                raise ProtocolError("a bad account of its software") from None
            if len(self.unused) < _MOST_UNUSED:
                self.unused.setdefault((message["store"][:32], folder), (name, folder, what, user))
        if left and message["build_request"] == left[0]["build_request"] and message["say"] in ("done", "failed"):
            if message["say"] == "failed":
                self.problems.append((name, message["text"]))
            left.popleft()
            if left:
                self._connections.send(index, left[0])
