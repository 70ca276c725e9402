"""Software in a run: which hosts are ready for which tasks, and which cache folders are fit to be stored."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.validation import Message
from pwflow.config.settings import Settings
from pwflow.remote.software.environments import SEARCH_PATHS, unsetting
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler.messages import SoftwarePending
from pwflow.software.builds import BuildCoordinator, Bundles

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import RunTask, TaskWork

_LONGEST_ACTIVATION = 30_000


class SoftwareReadiness:
    def __init__(self, loop: Loop, connections: Connections, host_registry: HostRegistry, settings: Settings) -> None:
        self._host_registry = host_registry
        self._emit = host_registry.emit
        bundles = Bundles(loop, settings.software_cache, host_registry.emit)
        self._has_cache = bundles.has_cache
        self.coordinator = BuildCoordinator(
            bundles, connections.send, host_registry.emit, lambda index: host_registry.hosts[index].name
        )
        self._activations: dict[int, dict[str, tuple[list[str], str]]] = {}
        """For each host, the outfits that it has ready, with the variables that each unsets and its activation."""
        self._awaited: dict[int, set[str]] = {}
        """And those that take it long. Its other tasks would else wait until each of theirs had been handed back."""
        self._last_user: dict[str, int] = {}
        self._spoiled: set[str] = set()
        """Cache folders in which an attempt may have left a half-written file."""
        host_registry.on_gone.append(self._host_gone)

    def note_order(self, order: RunTask, attachments: Sequence[Message]) -> None:
        self.coordinator.software_envs[order["software"]["id"]] = next(
            attachment for attachment in attachments if attachment["id"] == order["software"]["id"]
        )
        self.coordinator.highest_try = max(self.coordinator.highest_try, order["attempt"]["number"])

    def is_ready(self, index: int, order: TaskWork) -> bool:
        return order["software"]["id"] in self._activations.get(index, ())

    def in_log(self, index: int, order: TaskWork, recipe: Message) -> Message:
        """`recipe` is that of the bare task, and would not repeat it."""
        software_env = self.coordinator.software_envs[order["software"]["id"]]
        names = {
            part: software_env[part][key]
            for part, key in (("software", "name"), ("container", "image"))
            if software_env[part]
        }
        if "run" not in recipe:
            return recipe | names
        if software_env["container"] or not self.is_ready(index, order):
            return {"action": f"in {' and '.join(names.values()) or 'its software'}: {recipe['run']}", **names}
        rivals, activation = self._activations[index][order["software"]["id"]]
        before = unsetting(rivals, order["action"].get("env", ())) + software_env["setup"] + activation
        return recipe | names | {"run": before + recipe["run"]}

    def heard(self, index: int, message: Message) -> None:
        build_request, say, awaited = message["build_request"], message["say"], self._awaited.get(index, set())
        if say == "slow" and build_request in self.coordinator.software_envs:
            self._await(index, awaited | {build_request})
            return
        self.coordinator.heard(index, message)
        if say in ("done", "failed"):
            self._await(index, awaited - {build_request})
        if say == "done" and build_request in self.coordinator.software_envs:
            try:
                found = json.loads(message["text"])
                activation, rivals = found["activation"], [name for name in SEARCH_PATHS if name in found["rivals"]]
            except (ValueError, LookupError, TypeError, RecursionError):
                activation = None
            if type(activation) is not str:
                raise ProtocolError("a bad account of its software")
            self._activations.setdefault(index, {})[build_request] = rivals, activation[:_LONGEST_ACTIVATION]

    def _await(self, index: int, software_envs: set[str]) -> None:
        if software_envs != self._awaited.get(index, set()):
            self._awaited[index] = software_envs
            kinds = frozenset(self.coordinator.software_envs[name]["kind"] for name in software_envs)
            self._host_registry.post(SoftwarePending(self._host_registry.hosts[index], kinds))

    def _host_gone(self, index: int, _: str) -> None:
        self._activations.pop(index, None)
        self._await(index, set())
        self.coordinator.host_gone(index)

    def attempt_ended(self, index: int, order: TaskWork, succeeded: bool) -> None:
        for name in self.coordinator.software_envs[order["software"]["id"]]["caches"]:
            self._last_user[name] = index
            if not succeeded:
                self._spoiled.add(name)

    def has_work_left(self) -> bool:
        """Call once no task runs any more."""
        while self._last_user:
            name, index = self._last_user.popitem()
            if name not in self._spoiled:
                self.coordinator.store_folder(name, index)
            elif self._has_cache:
                self._emit(
                    {
                        "event": "note",
                        "text": f"the cache folder {name} is not stored, since a task that uses it has failed",
                    }
                )
        return self.coordinator.is_storing
