"""Sees to it that each environment is built once, and that every other host gets a copy.

A host that lacks one says `want`, with the id of its store, and is told to `build` it, to `restore` it from a bundle,
to `look` again since a host with the same store has it, or to `fail`. A bundle comes from the cache, or from a host
that is told to `pack` one. A host then says which `version` it has, and is told to `go` on or to `fail`.
"""

from __future__ import annotations

import os
import threading
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.cluster.validation import Message
from pwflow.config.units import show_size
from pwflow.data.object_store import ObjectStore, open_object_store
from pwflow.errors import PwflowError
from pwflow.remote.files.aside import make_folders
from pwflow.remote.software.builder import FOLDER_KEY, WINDOW
from pwflow.remote.software.store import KEY, PIECE, split_header
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.software.spec import Entries, Versions
from pwflow.state.folder import INCOMING

if TYPE_CHECKING:
    from pwflow.state.events import Emit, SoftwareEvent

# What the master knows of one environment, image or cache folder, and of one host's wish for it.


class Item:
    in_cache: bool | None = None
    """None until the cache has been asked."""
    listing = ""
    """Of a cache folder as the cache has it."""
    bundle: str | None = None
    is_busy = is_cache_down = False
    is_due = False
    """A cache folder is to be stored now."""
    packed_at = problem = ""
    packed_size = packed_pieces = 0
    """These four are of a bundle that is arriving."""
    was_packed = cannot_pack = False

    def __init__(self, key: str, name: str) -> None:
        self.key = key
        self.name = name
        self.is_folder = key.startswith(FOLDER_KEY)
        self.wants: list[Want] = []
        self.holders: dict[int, tuple[str, str]] = {}
        """Each host that has it, with its store and the outfit that it was needed for."""
        self.found_by: set[tuple[int, str]] = set()
        """The errands that have found it ready. If one of them wants it again, its files have been removed."""
        self.stores: dict[int, str] = {}
        """Also of holders that have left."""
        self.failures: dict[int, list[str]] = {}
        """By the number of the attempt, so that a retry builds anew."""

    def is_in(self, store: str) -> bool:
        return any(store == theirs for theirs, _ in self.holders.values())


class Want:
    doing = ""
    """What the host was told."""
    began = 0.0
    bundle: str | None = None
    sent = 0

    def __init__(self, build_request: tuple[int, str], item: Item, store: str, number: int) -> None:
        self.build_request = build_request
        self.item = item
        self.store = store
        self.number = number
        self.receipts: list[str] = []
        """Of the pieces on their way. Only a host that reads them can name these, so none piles up here."""


# Moves bundles between the master and `software_cache`, off the loop. A cache that fails costs a warning.


_HEADER = 1 << 14


class Bundles:
    def __init__(self, loop: Loop, software_cache: str | None, emit: Emit) -> None:
        self._loop = loop
        self._cache = open_object_store(software_cache, "software_cache") if software_cache else None
        self._emit = emit
        self.has_cache = self._cache is not None
        self.in_progress = self.failures = 0

    def new_path(self) -> str:
        with suppress(OSError):  # writing there will say so
            make_folders(INCOMING)
        return os.path.abspath(os.path.join(INCOMING, f"bundle-{os.urandom(6).hex()}"))

    def look_up(self, item: Item, then: Callable[[Item], object]) -> None:
        def found(start: bytes | None) -> None:
            item.in_cache, item.is_busy = start is not None, False
            with suppress(ValueError):
                item.listing = split_header(start or b"")[0]["listing"]
            then(item)

        item.is_busy = True
        self._do(item, "look for", lambda cache: cache.start_of(_name(item), _HEADER), found)

    def fetch(self, item: Item, then: Callable[[Item], object]) -> None:
        def fetched(path: str | None) -> None:
            item.bundle, item.in_cache, item.is_busy = path, path is not None, False
            then(item)

        item.is_busy, spare = True, self.new_path()
        self._do(item, "fetch", lambda cache: cache.fetch(_name(item), spare), fetched)

    def put(self, item: Item, on_success: Callable[[], object]) -> None:
        def done(_: None) -> None:
            if not item.is_cache_down:
                on_success()

        path = item.bundle or ""
        self._do(item, "store", lambda cache: cache.put(path, _name(item)), done)

    def _do(self, item: Item, verb: str, work: Callable[[ObjectStore], Any], then: Callable[[Any], object]) -> None:
        """On a thread of its own, since the loop's few would be held up for as long as a server is silent."""
        cache = self._cache
        assert cache

        def ended(value: Any, error: OSError | None) -> None:
            self.in_progress -= 1
            if error:
                item.is_cache_down = True
                self.failures += 1
                self._emit({"event": "warning", "text": f"cannot {verb} {item.name} in {cache.name}: {error}"})
            then(value)

        def run() -> None:
            try:
                self._loop.post(partial(ended, work(cache), None))
            except OSError as error:
                self._loop.post(partial(ended, None, error))

        self.in_progress += 1
        threading.Thread(target=run, daemon=True).start()


def _name(item: Item) -> str:
    return item.key + ".bundle"


# Keeps all tasks of a run to one version of each image and environment: the one that their records will stand for.


_MOST_SHOWN = 3


class Consistency:
    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._expected: Entries = {}
        self._confirmed_by: dict[str, str] = {}

    def objection(self, key: str, name: str, version: str, host: str, planned: Entries) -> str:
        """Why this host may not use the version that it has, if it may not. `planned` is what the plan went by.

        A new version that no host contradicts is noted for the next run. This run cannot take it, since it may have
        found results of the old one up to date.
        """
        self._expected = planned | self._expected
        if key not in self._expected:
            self._compare_platforms(key, name, version, host)
        expected = self._expected.setdefault(key, {"now": version, "host": host})
        is_expected, witness = version == expected["now"], self._confirmed_by.get(key)
        if not witness:
            try:
                versions = Versions()
                if not is_expected:  # else, with no entry on disk yet, the new version would count as the first
                    versions.note(key, expected["now"], expected["host"])
                versions.note(key, version, host)
                versions.save()
            except PwflowError as error:
                return str(error)
        if is_expected:
            self._confirmed_by.setdefault(key, host)
            return ""
        changes = _changed_packages(expected["now"], version)
        if witness == host:
            return f"{name} has changed on {host} during this run{changes}; repeat the command"
        if witness:
            return f"{name} is not the same on {host} as on {witness}{changes}; give all hosts the same one"
        return (
            f"{name} on {host} is not what earlier results were made with on {expected['host']}{changes}; "
            "repeat the command to make them again with this one, or put the other back"
        )

    def _compare_platforms(self, key: str, name: str, version: str, host: str) -> None:
        """Another system or Python may not be able to have the same packages."""
        for other, entry in self._expected.items():
            if other.startswith(key.partition("-")[0]) and (changes := _changed_packages(entry["now"], version)):
                text = f"{name} has other versions on {host} than for the system or Python of {entry['host']}{changes}"
                self._emit({"event": "warning", "text": text + "; pin them"})
                return


def _changed_packages(before: str, after: str) -> str:
    old, new = (dict(pin.split("==", 1) for pin in text.split() if "==" in pin) for text in (before, after))
    changes = [f"{name} {new[name]} for {old[name]}" for name in old if new.get(name, old[name]) != old[name]]
    return f" ({', '.join(changes[:_MOST_SHOWN])})" if changes else ""


_MOST_BUILDS = 2
"""After so many have failed, the fault is taken to be the file's and not a host's."""
_MOST_KEYS = 64
_MOST_WANTS = 20
"""For one key, by one host and attempt. A few answers may come to nothing, such as a damaged bundle."""
_LARGEST_BUNDLE = 256 << 30
_LONGEST_PROBLEM = 10_000
_LONGEST_VERSION = 1 << 18


class BuildCoordinator:
    def __init__(
        self,
        bundles: Bundles,
        send: Callable[[int, Message], object],
        emit: Emit,
        name_of: Callable[[int], str],
    ) -> None:
        """Hosts are known by their index. Each method for what a host has sent may raise ProtocolError."""
        self._bundles = bundles
        self._send = send
        self._emit = emit
        self._name_of = name_of
        self.software_envs: dict[str, Message] = {}
        self.highest_try = 1
        self._consistency = Consistency(emit)
        self._asked: dict[int, Counter[tuple[str, str, int]]] = {}
        self._items: dict[str, Item] = {}
        self._wants: dict[tuple[int, str], Want] = {}
        self._packing: dict[tuple[int, str], Item] = {}
        self._keys_named: dict[tuple[int, str], set[str]] = {}

    @property
    def is_storing(self) -> bool:
        """Whether a bundle has yet to reach the cache."""
        return self._bundles.has_cache and bool(self._packing or self._bundles.in_progress)

    def busy_hosts(self) -> set[int]:
        return {index for index, _ in (*self._wants, *self._packing)}

    def heard(self, index: int, message: Message) -> None:
        build_request, say = (index, message["build_request"]), message["say"]
        if build_request in self._packing:
            self._heard_of_packing(build_request, say, message["text"])
        elif message["build_request"] not in self.software_envs:
            raise ProtocolError("news of software that it was not asked for")
        elif say == "more":
            self._send_piece(build_request, message["text"])
        elif say == "want":
            self._on_want(build_request, self._item(build_request, message), message)
        elif say == "have":
            self._on_have(build_request, self._item(build_request, message), message["store"])
        elif say == "version":
            self._on_version(build_request, self._item(build_request, message), message["text"])
        elif want := self._end_want(build_request):
            if say == "damaged":
                self._on_damaged(want, message["text"])
            elif want.doing == "build":
                want.item.failures.setdefault(want.number, []).append(message["text"][:_LONGEST_PROBLEM])
                self._tell("could not build", want.item, index, want.began)
            self._review(want.item)

    def host_gone(self, index: int) -> None:
        self._asked.pop(index, None)
        for item in self._items.values():
            item.found_by = {build_request for build_request in item.found_by if build_request[0] != index}
            item.holders.pop(index, None)
        ended = [self._end_want(build_request) for build_request in list(self._wants) if build_request[0] == index]
        for build_request in [build_request for build_request in self._packing if build_request[0] == index]:
            self._heard_of_packing(build_request, None, "its host was lost")
        for want in filter(None, ended):
            self._review(want.item)

    def store_folder(self, name: str, index: int) -> None:
        """Put a host's cache folder into the cache, if it differs. No task may be using it."""
        item = self._items.get(FOLDER_KEY + name)
        if item and self._bundles.has_cache and not item.is_cache_down:
            alike = {other: held for other, held in item.holders.items() if held[0] == item.stores.get(index)}
            if alike:
                item.is_due, item.holders = True, {index: alike[index]} if index in alike else alike
                self._review(item)
            else:
                self._emit(
                    {"event": "warning", "text": f"{item.name} is not stored, since {self._name_of(index)} has left"}
                )

    def _item(self, build_request: tuple[int, str], message: Message) -> Item:
        key, software_env = message["key"], self.software_envs[build_request[1]]
        names = {FOLDER_KEY + name: f"the cache folder {name}" for name in software_env["caches"]}
        for part, label in ((software_env["software"], "name"), (software_env["container"], "image")):
            if part and KEY.fullmatch(key) and key.startswith(part["digest"]):
                names[key] = part[label]
        named = self._keys_named.setdefault(build_request, set())
        named.add(key)
        if key not in names or len(message["store"]) > 32 or len(named) > _MOST_KEYS + len(names):
            raise ProtocolError("the key of software that it was not asked for")
        return self._items.get(key) or self._items.setdefault(key, Item(key, names[key]))

    def _on_want(self, build_request: tuple[int, str], item: Item, message: Message) -> None:
        number = int(message["text"]) if message["text"].isdecimal() and len(message["text"]) < 10 else 0
        if not 0 < number <= self.highest_try:
            raise ProtocolError("a request for software with no attempt's number")
        asked = self._asked.setdefault(build_request[0], Counter())
        asked[build_request[1], item.key, number] += 1
        if build_request in self._wants or asked[build_request[1], item.key, number] > _MOST_WANTS:
            raise ProtocolError("a request for software out of turn")
        if build_request in item.found_by and not item.is_folder:
            item.found_by.clear()
            item.holders = {index: held for index, held in item.holders.items() if held[0] != message["store"]}
        want = self._wants[build_request] = Want(build_request, item, message["store"], number)
        item.wants.append(want)
        self._review(item)

    def _on_have(self, build_request: tuple[int, str], item: Item, store: str) -> None:
        if build_request in self._wants and self._wants[build_request].item is not item:
            raise ProtocolError("news of software out of turn")
        want = self._end_want(build_request)
        if want and (want.doing == "restore" or (want.doing == "build" and not item.is_folder)):
            self._tell("built" if want.doing == "build" else "restored", item, build_request[0], want.began)
        item.holders[build_request[0]], item.stores[build_request[0]] = (store, build_request[1]), store
        item.found_by.add(build_request)
        self._review(item)

    def _on_version(self, build_request: tuple[int, str], item: Item, version: str) -> None:
        if len(version) > _LONGEST_VERSION or item.is_folder:
            raise ProtocolError("an impossible version of software")
        software_env = self.software_envs[build_request[1]]
        parts = filter(None, (software_env["software"], software_env["container"]))
        planned = {key: entry for part in parts for key, entry in part["versions"].items()}
        problem = self._consistency.objection(item.key, item.name, version, self._name_of(build_request[0]), planned)
        self._send(
            build_request[0],
            {
                "op": "software",
                "do": "fail" if problem else "go",
                "build_request": build_request[1],
                "problem": problem,
            },
        )

    def _on_damaged(self, want: Want, problem: str) -> None:
        item = want.item
        if item.bundle and item.bundle == want.bundle:
            where = "the cache's bundle" if item.in_cache else "the bundle"
            self._emit({"event": "warning", "text": f"{where} of {item.name} is passed over: {problem[:200]}"})
            item.cannot_pack |= item.was_packed
            item.bundle, item.in_cache, item.listing = None, False, ""

    def _end_want(self, build_request: tuple[int, str]) -> Want | None:
        want = self._wants.pop(build_request, None)
        if want:
            want.item.wants.remove(want)
        return want

    def _review(self, item: Item) -> None:
        bundles = self._bundles
        if item.is_busy or item.packed_at:
            # Those that share a store with the builder need not wait for the bundle.
            for want in item.wants:
                if not want.doing and item.is_in(want.store):
                    self._answer(want, "look")
            return
        if item.in_cache is None and bundles.has_cache:
            return bundles.look_up(item, self._review)
        for want in item.wants:
            if want.doing:
                continue
            at_work = [other.store for other in item.wants if other.doing in ("build", "restore")]
            if item.is_in(want.store):
                self._answer(want, "look")
            elif item.bundle:
                if want.store not in at_work:
                    self._answer(want, "restore")
            elif item.in_cache:
                return bundles.fetch(item, self._review)
            elif item.is_folder:
                self._answer(want, "build")
            elif item.holders and not item.cannot_pack:
                return self._pack(item)
            elif len(failures := item.failures.get(want.number, [])) >= _MOST_BUILDS and not item.holders:
                self._answer(want, "fail", problem=failures[0])
            elif not (want.store in at_work if item.cannot_pack else at_work):
                self._answer(want, "build")
        if bundles.has_cache and not item.is_cache_down and item.holders and not item.cannot_pack:
            if item.is_due or not (item.is_folder or item.in_cache or item.was_packed):
                self._pack(item)

    def _answer(self, want: Want, do: str, **details: str) -> None:
        want.doing, want.began, want.bundle = do, monotonic(), want.item.bundle
        if do == "build" and not want.item.is_folder:
            self._tell("building", want.item, want.build_request[0])
        self._send(
            want.build_request[0], {"op": "software", "do": do, "build_request": want.build_request[1], **details}
        )

    def _send_piece(self, build_request: tuple[int, str], receipt: str) -> None:
        """An empty one ends the bundle."""
        want, piece = self._wants.get(build_request), b""
        if (
            want is None
            or want.doing != "restore"
            or (len(want.receipts) == WINDOW and want.receipts.pop(0) != receipt)
        ):
            raise ProtocolError("a request for a bundle out of turn")
        with suppress(OSError), open(want.bundle or "", "rb") as file:
            piece = os.pread(file.fileno(), PIECE, want.sent)
        want.sent += len(piece)
        want.receipts.append(os.urandom(4).hex())
        content = {"data": b2a_base64(piece, newline=False).decode("ascii"), "receipt": want.receipts[-1]}
        self._send(build_request[0], {"op": "software", "do": "piece", "build_request": build_request[1], **content})

    def _pack(self, item: Item) -> None:
        index, (_, name) = next(iter(item.holders.items()))
        software_env = self.software_envs[name]
        item.is_due, item.packed_at, item.problem = False, self._bundles.new_path(), ""
        item.packed_size = item.packed_pieces = 0
        self._packing[index, "pack " + item.key] = item
        request = {
            "build_request": "pack " + item.key,
            "key": item.key,
            "store": software_env["store"],
            "unless": item.listing,
        }
        path = software_env["caches"].get(item.key.removeprefix(FOLDER_KEY))
        self._send(index, {"op": "software", "do": "pack", "path": path, **request})

    def _heard_of_packing(self, build_request: tuple[int, str], say: str | None, text: str) -> None:
        """`say` is None if the host was lost."""
        item = self._packing[build_request]
        if say == "piece":
            if item.packed_size < item.packed_pieces * PIECE:  # only the last one is small
                raise ProtocolError("a piece after the end of a bundle")
            item.packed_pieces += 1
            item.packed_size += len(text) * 3 // 4
            if item.packed_size > _LARGEST_BUNDLE:
                raise ProtocolError(f"a bundle over the limit of {show_size(_LARGEST_BUNDLE)}")
            try:
                with open(item.packed_at, "ab") as file:
                    file.write(a2b_base64(text))
            except (OSError, ValueError) as error:
                item.problem = str(error)
            self._send(build_request[0], {"op": "software", "do": "next", "build_request": build_request[1]})
            return
        del self._packing[build_request]
        path, item.packed_at = item.packed_at, ""
        if say != "done" or item.problem:
            item.cannot_pack = say is not None
            self._emit(
                {"event": "warning", "text": f"cannot make a bundle of {item.name}: {item.problem or text[:500]}"}
            )
        elif text != "unchanged" or not item.is_folder:
            item.bundle, item.was_packed = path, True
            if self._bundles.has_cache and not item.is_cache_down:
                began = monotonic()
                self._bundles.put(item, lambda: self._tell("stored", item, build_request[0], began))
        self._review(item)

    def _tell(self, did: str, item: Item, index: int, began: float | None = None) -> None:
        event: SoftwareEvent = {
            "event": "software",
            "did": did,
            "name": item.name,
            "key": item.key,
            "host": self._name_of(index),
        }
        if began is not None:
            event["seconds"] = round(monotonic() - began, 3)
        self._emit(event)
