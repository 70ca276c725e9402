"""Software in a run, on the master: what each host has ready, the talk with builders, and the moving of bundles.

Who builds, waits or restores is for `scheduler/builds.py` to decide. `BuildCoordinator` checks what builders report,
turns that into events, and performs the actions that come back. A bundle is a file, which the transfers of
`data/transfers.py` bring to and from each host. `SoftwareReadiness` adds what only a run with tasks needs.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.spec import HostSpec
from pwflow.config.settings import Settings
from pwflow.data.object_store import ObjectStore, open_object_store
from pwflow.data.transfers import MASTER, Failure, Transfer, Transfers, files_to_read, files_to_write
from pwflow.remote.files.aside import make_folders
from pwflow.remote.software.bundle import split_header
from pwflow.remote.software.environments import SEARCH_PATHS, TAKES_PINS, UNLOCKED, unsetting
from pwflow.remote.software.store import FOLDER_KEY, KEY
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import provisioning_messages as b
from pwflow.scheduler.messages import SoftwarePending
from pwflow.software.versions import VersionCheck
from pwflow.state.folder import INCOMING

if TYPE_CHECKING:
    from pwflow.remote.wire import messages as w
    from pwflow.state.events import ActionFields, Emit, SoftwareEvent

_MOST_KEYS = 64
_MOST_WANTS = 20  # for one key in one attempt; a few answers may come to nothing, as a damaged bundle does
_LARGEST_BUNDLE = 256 << 30
_LONGEST_ACTIVATION = 30_000
_LONGEST_PROBLEM = 10_000
_LONGEST_VERSION = 1 << 18
LONGEST_STORE_ID = 32
_HEADER_BYTES = 1 << 14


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

    def note_attempt(self, message: w.RunTask, attachments: Sequence[w.Attachment]) -> None:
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


class _Question:
    """A builder's open request for an artifact."""

    told = ""  # the master's answer, such as "build" or "restore"
    told_at = 0.0
    transfer: Transfer | None = None

    def __init__(self, artifact: b.Artifact, spool: str) -> None:
        self.artifact = artifact
        self.spool = spool


class _Packing:
    """A bundle that a host is making, or that is on its way to `path` on the master."""

    transfer: Transfer | None = None

    def __init__(self, artifact: b.Artifact, host: int, path: str) -> None:
        self.artifact = artifact
        self.host = host
        self.path = path


class BuildCoordinator:
    """Hosts are known by their index in `specs`. A cache that fails costs a warning, and never the run."""

    def __init__(
        self,
        loop: Loop,
        specs: Sequence[HostSpec],
        software_cache: str | None,
        transfers: Callable[[], Transfers],
        send: Callable[[int, w.SoftwareRequest], object],
        emit: Emit,
        post: Callable[[b.BuildEvent], object],
    ) -> None:
        """`post` sends an event to the scheduler, whose actions go to `performers`."""
        self._loop, self._specs, self._transfers = loop, specs, transfers
        self._send, self._emit, self._post = send, emit, post
        self._cache = open_object_store(software_cache, "software_cache") if software_cache else None
        self.has_cache = self._cache is not None
        self.cache_failures = self._cache_calls = 0
        self.definitions: dict[str, w.DefineSoftware] = {}
        self.highest_attempt = 1  # no builder can work for an attempt with a higher number
        self._versions = VersionCheck(emit)
        self._told_to_pin: set[b.Builder] = set()
        self._questions: dict[b.Builder, _Question] = {}
        self._packings: dict[str, _Packing] = {}  # by the name of the request to pack
        self._keys_named: dict[b.Builder, set[str]] = {}
        self._times_asked: dict[int, Counter[tuple[str, str, int]]] = {}
        self.performers: dict[type, Callable[[Any], object]] = {
            b.InstructBuilder: self._instruct,
            b.SearchCache: self._search,
            b.FetchBundle: self._fetch,
            b.PackBundle: self._pack,
            b.CancelPacking: self._cancel_packing,
            b.StoreBundle: self._store,
            b.DiscardBundle: self._warn_of_damage,
            b.SkipFolder: self._warn_of_skipping,
        }

    @property
    def is_storing(self) -> bool:
        """Whether a bundle has yet to reach the cache."""
        return self.has_cache and bool(self._packings or self._cache_calls)

    def busy_hosts(self) -> set[int]:
        return {host for host, _ in self._questions} | {packing.host for packing in self._packings.values()}

    def store_folder(self, name: str, host: int) -> None:
        """Has a host's cache folder put into the cache, if it differs. No task may be using it."""
        self._post(b.FolderReleased(FOLDER_KEY + name, host))

    def host_gone(self, host: int) -> None:
        self._times_asked.pop(host, None)
        for builder in [builder for builder in self._questions if builder[0] == host]:
            self._close_question(builder)
        for packing in self._packings.values():
            if packing.host == host and packing.transfer:
                self._transfers().abort(packing.transfer)
        self._post(b.BuilderHostLost(host))

    # What builders report.

    def heard(self, host: int, report: w.SoftwareReport) -> None:
        """Raises ProtocolError."""
        builder, packing = (host, report["request"]), self._packings.get(report["request"])
        if packing and packing.host == host and not packing.transfer:
            self._on_packed(packing, report)
        elif report["request"] not in self.definitions:
            raise ProtocolError("news of software that it was not asked for")
        elif report["op"] == "software_want":
            self._on_want(builder, report)
        elif report["op"] == "software_have":
            self._on_have(builder, self._artifact(builder, report["key"], report["store"]), report["store"])
        elif report["op"] == "software_version":
            self._on_version(builder, self._artifact(builder, report["key"]), report["version"])
        elif question := self._close_question(builder):
            problem = str(report.get("problem", ""))[:_LONGEST_PROBLEM]
            if report["op"] == "software_damaged":
                self._post(b.BundleDamaged(builder, problem))
                return
            if question.told == "build":
                self._log("could not build", question.artifact, host, question.told_at)
            self._post(b.BuilderFailed(builder, problem))

    def _artifact(self, builder: b.Builder, key: str, store: str = "") -> b.Artifact:
        """Raises ProtocolError unless the key can belong to the builder's software."""
        definition = self.definitions[builder[1]]
        names = {FOLDER_KEY + name: f"the cache folder {name}" for name in definition["caches"]}
        if KEY.fullmatch(key):
            if (software := definition["software"]) and key.startswith(software["digest"]):
                names[key] = software["name"]
            if (container := definition["container"]) and key.startswith(container["digest"]):
                names[key] = container["image"]
        named = self._keys_named.setdefault(builder, set())
        named.add(key)
        if key not in names or len(store) > LONGEST_STORE_ID or len(named) > _MOST_KEYS + len(names):
            raise ProtocolError("the key of software that it was not asked for")
        return b.Artifact(key, names[key], key.startswith(FOLDER_KEY), self.has_cache)

    def _on_want(self, builder: b.Builder, want: w.SoftwareWant) -> None:
        artifact, number = self._artifact(builder, want["key"], want["store"]), want["number"]
        if not 0 < number <= self.highest_attempt:
            raise ProtocolError("a request for software with no attempt's number")
        times = self._times_asked.setdefault(builder[0], Counter())
        times[builder[1], artifact.key, number] += 1
        if builder in self._questions or times[builder[1], artifact.key, number] > _MOST_WANTS:
            raise ProtocolError("a request for software out of turn")
        self._questions[builder] = _Question(artifact, want["spool"])
        self._post(b.ArtifactWanted(builder, artifact, want["store"], number))

    def _on_have(self, builder: b.Builder, artifact: b.Artifact, store: str) -> None:
        if builder in self._questions and self._questions[builder].artifact.key != artifact.key:
            raise ProtocolError("news of software out of turn")
        question = self._close_question(builder)
        if question and (question.told == "restore" or (question.told == "build" and not artifact.is_folder)):
            self._log("built" if question.told == "build" else "restored", artifact, builder[0], question.told_at)
        self._post(b.ArtifactFound(builder, artifact, store))

    def _on_version(self, builder: b.Builder, artifact: b.Artifact, version: str) -> None:
        if len(version) > _LONGEST_VERSION or artifact.is_folder:
            raise ProtocolError("an impossible version of software")
        definition, host = self.definitions[builder[1]], self._specs[builder[0]].name
        parts = definition["software"], definition["container"]
        planned = {key: entry for part in parts if part for key, entry in part["versions"].items()}
        software = definition["software"]
        kind = software["kind"] if software and artifact.key.startswith(software["digest"]) else ""
        if kind in TAKES_PINS and builder not in self._told_to_pin:
            if pins := self._versions.pins_for(artifact.key, version, planned):
                self._told_to_pin.add(builder)
                return self._answer(builder, "build", pins)
        if kind:
            self._told_to_pin.discard(builder)
        problem = self._versions.objection(artifact.key, artifact.name, version, host, planned, kind in UNLOCKED)
        self._answer(builder, "fail" if problem else "go", problem)

    def _close_question(self, builder: b.Builder) -> _Question | None:
        question = self._questions.pop(builder, None)
        if question and question.transfer:
            self._transfers().abort(question.transfer)
        return question

    def _answer(self, builder: b.Builder, do: w.BuilderVerb, detail: str) -> None:
        self._send(builder[0], {"op": "software", "do": do, "request": builder[1], "detail": detail})

    # Bundles between the master and the hosts. The master's own machine reads and writes them in place.

    def _instruct(self, action: b.InstructBuilder) -> None:
        builder, do, detail = action
        question = self._questions.get(builder)
        if question is None or question.told:  # the builder has gone since it asked
            return
        question.told, question.told_at = do, monotonic()
        if do == "build" and not question.artifact.is_folder:
            self._log("building", question.artifact, builder[0])
        if do != "restore" or self._specs[builder[0]].is_local:
            return self._answer(builder, do, detail)

        def arrived(failure: Failure | None) -> None:
            if failure and failure[0] != MASTER:
                self._answer(builder, "fail", f"cannot store the bundle of {question.artifact.name}: {failure[1]}")
            else:  # a bundle that the master cannot read is missing there, and the builder reports it as damaged
                self._answer(builder, "restore", question.spool)

        size = 0
        with suppress(OSError):
            size = os.path.getsize(detail)
        question.transfer = self._copy(MASTER, detail, builder[0], question.spool, size, arrived)

    def _pack(self, action: b.PackBundle) -> None:
        artifact, (host, software_id), unless = action
        definition, request = self.definitions[software_id], "pack " + artifact.key
        packing = self._packings[request] = _Packing(artifact, host, _new_path())
        message: w.PackSoftware = {
            "op": "software",
            "do": "pack",
            "request": request,
            "key": artifact.key,
            "store": definition["store"],
            "folder": definition["caches"].get(artifact.key.removeprefix(FOLDER_KEY)),
            "unless": unless,
            "path": packing.path if self._specs[host].is_local else None,
        }
        self._send(host, message)

    def _on_packed(self, packing: _Packing, report: w.SoftwareReport) -> None:
        if report["op"] == "software_failed":
            return self._end_packing(packing, None, report["problem"])
        if report["op"] != "software_packed" or not (report["path"] or packing.artifact.is_folder):
            raise ProtocolError("news of software out of turn")
        if not report["path"] or self._specs[packing.host].is_local:
            return self._end_packing(packing, packing.path if report["path"] else None)
        spool = report["path"]

        def arrived(failure: Failure | None) -> None:
            self._transfers().remove(packing.host, [os.path.dirname(spool)], in_store=True)
            if failure or not os.path.isfile(packing.path):
                self._end_packing(packing, None, failure[1] if failure else "its host sent something other than a file")
            else:
                self._end_packing(packing, packing.path)

        packing.transfer = self._copy(packing.host, spool, MASTER, packing.path, report["size"], arrived)

    def _end_packing(self, packing: _Packing, bundle: str | None, problem: str | None = None) -> None:
        del self._packings["pack " + packing.artifact.key]
        if problem is not None:
            self._warn(f"cannot make a bundle of {packing.artifact.name}: {problem[:500]}")
        self._post(b.BundlePacked(packing.artifact.key, bundle, has_failed=problem is not None))

    def _cancel_packing(self, action: b.CancelPacking) -> None:
        del self._packings["pack " + action.artifact.key]
        self._warn(f"cannot make a bundle of {action.artifact.name}: its host was lost")

    def _copy(
        self, source: int, path: str, target: int, new_path: str, size: int, on_end: Callable[[Failure | None], object]
    ) -> Transfer:
        writing = files_to_write([new_path], _LARGEST_BUNDLE, in_store=True)
        return self._transfers().start(Transfer(source, target, files_to_read([path]), writing, size, on_end))

    # Bundles between the master and the cache.

    def _search(self, action: b.SearchCache) -> None:
        def searched(start: bytes | None) -> None:
            listing = None if start is None else ""
            with suppress(ValueError):
                listing = split_header(start or b"")[0]["listing"]
            self._post(b.CacheSearched(action.artifact.key, listing))

        self._call_cache(action.artifact, "look for", lambda cache, name: cache.start_of(name, _HEADER_BYTES), searched)

    def _fetch(self, action: b.FetchBundle) -> None:
        def fetched(path: str | None) -> None:
            self._post(b.BundleFetched(action.artifact.key, path))

        spare = _new_path()
        self._call_cache(action.artifact, "fetch", lambda cache, name: cache.fetch(name, spare), fetched)

    def _store(self, action: b.StoreBundle) -> None:
        def put(cache: ObjectStore, name: str) -> bool:
            cache.put(action.bundle, name)
            return True

        def ended(is_stored: bool | None) -> None:
            if is_stored:
                self._log("stored", action.artifact, action.host, began)

        began = monotonic()
        self._call_cache(action.artifact, "store", put, ended)

    def _call_cache(
        self, artifact: b.Artifact, verb: str, work: Callable[[ObjectStore, str], Any], then: Callable[[Any], object]
    ) -> None:
        """Calls `then` with the result of `work`, or with None if the cache has failed."""
        cache = self._cache
        assert cache

        def ended(value: Any, error: OSError | None) -> None:
            self._cache_calls -= 1
            if error:
                self.cache_failures += 1
                self._warn(f"cannot {verb} {artifact.name} in {cache.name}: {error}")
                self._post(b.CacheFailed(artifact.key))
            then(value)

        def run() -> None:
            try:
                self._loop.post(partial(ended, work(cache, artifact.key + ".bundle"), None))
            except OSError as error:
                self._loop.post(partial(ended, None, error))

        self._cache_calls += 1
        # Not on one of the loop's few threads, which a silent server would hold up.
        threading.Thread(target=run, daemon=True).start()

    # The run log.

    def _warn_of_damage(self, action: b.DiscardBundle) -> None:
        which = "the cache's bundle" if action.was_cached else "the bundle"
        self._warn(f"{which} of {action.artifact.name} is passed over: {action.problem[:200]}")

    def _warn_of_skipping(self, action: b.SkipFolder) -> None:
        self._warn(f"{action.artifact.name} is not stored, since {self._specs[action.host].name} has left")

    def _warn(self, text: str) -> None:
        self._emit({"event": "warning", "text": text})

    def _log(self, did: str, artifact: b.Artifact, host: int, began: float | None = None) -> None:
        name, key, where = artifact.name, artifact.key, self._specs[host].name
        event: SoftwareEvent = {"event": "software", "did": did, "name": name, "key": key, "host": where}
        if began is not None:
            event["seconds"] = round(monotonic() - began, 3)
        self._emit(event)


def _new_path() -> str:
    """Returns a path for a bundle on the master, in a folder of its own."""
    folder = os.path.abspath(os.path.join(INCOMING, f"bundle-{os.urandom(6).hex()}"))
    with suppress(OSError):  # writing there will report the problem
        make_folders(folder)
    return os.path.join(folder, "bundle")
