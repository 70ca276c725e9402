"""Software in a run: which hosts have which software ready, and which cache folders are fit to be stored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.config.settings import Settings
from pwflow.data.transfers import Transfers
from pwflow.remote.software.environments import SEARCH_PATHS, unsetting
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler.messages import SoftwarePending
from pwflow.software.builds import BuildCoordinator

if TYPE_CHECKING:
    from pwflow.remote.wire import messages as w
    from pwflow.state.events import ActionFields

_LONGEST_ACTIVATION = 30_000


class SoftwareReadiness:
    """The master makes one for the first task that asks for software, and adds `performers` to its own."""

    def __init__(
        self,
        loop: Loop,
        connections: Connections,
        registry: HostRegistry,
        settings: Settings,
        transfers: Callable[[], Transfers],
    ) -> None:
        self._registry = registry
        self._coordinator = coordinator = BuildCoordinator(
            loop, registry.specs, settings.software_cache, transfers, connections.send, registry.emit, registry.post
        )
        self.performers, self.busy_hosts = coordinator.performers, coordinator.busy_hosts
        self._definitions = coordinator.definitions
        self._ready: dict[int, dict[str, tuple[list[str], str]]] = {}
        """For each host, the software that it has ready, each with the variables that it unsets and its activation."""
        self._slow: dict[int, set[str]] = {}  # by host, the software that takes so long that other tasks go first
        self._last_user: dict[str, int] = {}
        self._spoiled: set[str] = set()  # cache folders in which an attempt may have left a half-written file
        registry.on_gone.append(self._host_gone)

    def note_order(self, message: w.RunTask, attachments: Sequence[w.Attachment]) -> None:
        """Notes what a task's builders may ask for. Call it before the task is sent."""
        self._definitions.update({each["id"]: each for each in attachments if each["op"] == "software"})
        self._coordinator.highest_attempt = max(self._coordinator.highest_attempt, message["attempt"]["number"])

    def is_ready(self, host: int, work: w.TaskWork) -> bool:
        return work["software"]["id"] in self._ready.get(host, ())

    def in_log(self, host: int, work: w.TaskWork, bare: ActionFields) -> ActionFields:
        """Returns how to repeat an attempt by hand in its software, given how to do so without."""
        definition, fields = self._definitions[work["software"]["id"]], bare.copy()
        software, container = definition["software"], definition["container"]
        if "run" in bare and (container or not self.is_ready(host, work)):
            names = filter(None, (software and software["name"], container and container["image"]))
            fields = {"action": f"in {' and '.join(map(str, names)) or 'its software'}: {bare['run']}"}
        elif "run" in bare:
            unset, activation = self._ready[host][definition["id"]]
            before = unsetting(unset, work["action"].get("env", ())) + definition["setup"] + activation
            fields["run"] = f"{before}{bare['run']}"
        if software:
            fields["software"] = software["name"]
        if container:
            fields["container"] = container["image"]
        return fields

    def heard(self, host: int, report: w.SoftwareReport) -> None:
        """Raises ProtocolError."""
        name, slow = report["request"], self._slow.get(host, set())
        if report["op"] == "software_slow" and name in self._definitions:
            return self._set_slow(host, slow | {name})
        self._coordinator.heard(host, report)
        if report["op"] in ("software_ready", "software_failed"):
            self._set_slow(host, slow - {name})
        if report["op"] == "software_ready":
            unset = [variable for variable in SEARCH_PATHS if variable in report["unset"]]
            self._ready.setdefault(host, {})[name] = unset, report["activation"][:_LONGEST_ACTIVATION]

    def _set_slow(self, host: int, names: set[str]) -> None:
        if names != self._slow.get(host, set()):
            self._slow[host] = names
            kinds = frozenset(self._definitions[name]["kind"] for name in names)
            self._registry.post(SoftwarePending(host, kinds))

    def _host_gone(self, host: int, _: str) -> None:
        self._ready.pop(host, None)
        self._set_slow(host, set())
        self._coordinator.host_gone(host)

    def attempt_ended(self, host: int, work: w.TaskWork, succeeded: bool) -> None:
        for name in self._definitions[work["software"]["id"]]["caches"]:
            self._last_user[name] = host
            if not succeeded:
                self._spoiled.add(name)

    def has_work_left(self) -> bool:
        """Starts storing the cache folders, and says whether the run must wait. Call it once no task runs any more."""
        if not self._coordinator.has_cache:
            return False
        released, self._last_user = self._last_user, {}
        for name, host in reversed(released.items()):
            if name in self._spoiled:
                text = f"the cache folder {name} is not stored, since a task that uses it has failed"
                self._registry.emit({"event": "note", "text": text})
            else:
                self._coordinator.store_folder(name, host)
        return bool(released.keys() - self._spoiled) or self._coordinator.is_storing
