"""Sees to it that each environment is built once, and that every other host gets a copy.

A host that lacks one says `want`, with the id of its store, and is told to `build` it, to `restore` it from a bundle,
to `look` again since a host with the same store has it, or to `fail`. A bundle comes from the cache, or from a host
that is told to `pack` one. A host then says which `version` it has, and is told to `go` on or to `fail`.
"""

from __future__ import annotations

import os
from binascii import a2b_base64, b2a_base64
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from pwflow.master.reports import Message
from pwflow.master.software.bundles import Bundles
from pwflow.master.software.consistency import Consistency
from pwflow.master.software.items import Item, Want
from pwflow.remote.bundle import PIECE
from pwflow.remote.errand import WINDOW
from pwflow.remote.protocol import ProtocolError
from pwflow.remote.provision import FOLDER_KEY
from pwflow.remote.software_store import KEY
from pwflow.units import show_size

_MOST_BUILDS = 2
"""After so many have failed, the fault is taken to be the file's and not a host's."""
_MOST_KEYS = 64
_MOST_WANTS = 20
"""For one key, by one host and attempt. A few answers may come to nothing, such as a damaged bundle."""
_LARGEST_BUNDLE = 256 << 30
_LONGEST_PROBLEM = 10_000
_LONGEST_VERSION = 1 << 18


class Supplier:
    def __init__(
        self,
        bundles: Bundles,
        send: Callable[[int, Message], object],
        emit: Callable[..., object],
        name_of: Callable[[int], str],
    ) -> None:
        """Hosts are known by their index. Each method for what a host has sent may raise ProtocolError."""
        self._bundles = bundles
        self._send = send
        self._emit = emit
        self._name_of = name_of
        self.outfits: dict[str, Message] = {}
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
        errand, say = (index, message["errand"]), message["say"]
        if errand in self._packing:
            self._heard_of_packing(errand, say, message["text"])
        elif message["errand"] not in self.outfits:
            raise ProtocolError("news of software that it was not asked for")
        elif say == "more":
            self._send_piece(errand, message["text"])
        elif say == "want":
            self._on_want(errand, self._item(errand, message), message)
        elif say == "have":
            self._on_have(errand, self._item(errand, message), message["store"])
        elif say == "version":
            self._on_version(errand, self._item(errand, message), message["text"])
        elif want := self._end_want(errand):
            if say == "damaged":
                self._on_damaged(want, message["text"])
            elif want.doing == "build":
                want.item.failures.setdefault(want.number, []).append(message["text"][:_LONGEST_PROBLEM])
                self._tell("could not build", want.item, index, want.began)
            self._review(want.item)

    def host_gone(self, index: int) -> None:
        self._asked.pop(index, None)
        for item in self._items.values():
            item.found_by = {errand for errand in item.found_by if errand[0] != index}
            item.holders.pop(index, None)
        ended = [self._end_want(errand) for errand in list(self._wants) if errand[0] == index]
        for errand in [errand for errand in self._packing if errand[0] == index]:
            self._heard_of_packing(errand, None, "its host was lost")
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
                self._emit("warning", text=f"{item.name} is not stored, since {self._name_of(index)} has left")

    def _item(self, errand: tuple[int, str], message: Message) -> Item:
        key, outfit = message["key"], self.outfits[errand[1]]
        names = {FOLDER_KEY + name: f"the cache folder {name}" for name in outfit["caches"]}
        for part, label in ((outfit["software"], "name"), (outfit["container"], "image")):
            if part and KEY.fullmatch(key) and key.startswith(part["digest"]):
                names[key] = part[label]
        named = self._keys_named.setdefault(errand, set())
        named.add(key)
        if key not in names or len(message["store"]) > 32 or len(named) > _MOST_KEYS + len(names):
            raise ProtocolError("the key of software that it was not asked for")
        return self._items.get(key) or self._items.setdefault(key, Item(key, names[key]))

    def _on_want(self, errand: tuple[int, str], item: Item, message: Message) -> None:
        number = int(message["text"]) if message["text"].isdecimal() and len(message["text"]) < 10 else 0
        if not 0 < number <= self.highest_try:
            raise ProtocolError("a request for software with no attempt's number")
        asked = self._asked.setdefault(errand[0], Counter())
        asked[errand[1], item.key, number] += 1
        if errand in self._wants or asked[errand[1], item.key, number] > _MOST_WANTS:
            raise ProtocolError("a request for software out of turn")
        if errand in item.found_by and not item.is_folder:
            item.found_by.clear()
            item.holders = {index: held for index, held in item.holders.items() if held[0] != message["store"]}
        want = self._wants[errand] = Want(errand, item, message["store"], number)
        item.wants.append(want)
        self._review(item)

    def _on_have(self, errand: tuple[int, str], item: Item, store: str) -> None:
        if errand in self._wants and self._wants[errand].item is not item:
            raise ProtocolError("news of software out of turn")
        want = self._end_want(errand)
        if want and (want.doing == "restore" or (want.doing == "build" and not item.is_folder)):
            self._tell("built" if want.doing == "build" else "restored", item, errand[0], want.began)
        item.holders[errand[0]], item.stores[errand[0]] = (store, errand[1]), store
        item.found_by.add(errand)
        self._review(item)

    def _on_version(self, errand: tuple[int, str], item: Item, version: str) -> None:
        if len(version) > _LONGEST_VERSION or item.is_folder:
            raise ProtocolError("an impossible version of software")
        outfit = self.outfits[errand[1]]
        parts = filter(None, (outfit["software"], outfit["container"]))
        planned = {key: entry for part in parts for key, entry in part["versions"].items()}
        problem = self._consistency.objection(item.key, item.name, version, self._name_of(errand[0]), planned)
        self._send(
            errand[0], {"op": "software", "do": "fail" if problem else "go", "errand": errand[1], "problem": problem}
        )

    def _on_damaged(self, want: Want, problem: str) -> None:
        item = want.item
        if item.bundle and item.bundle == want.bundle:
            where = "the cache's bundle" if item.in_cache else "the bundle"
            self._emit("warning", text=f"{where} of {item.name} is passed over: {problem[:200]}")
            item.cannot_pack |= item.was_packed
            item.bundle, item.in_cache, item.listing = None, False, ""

    def _end_want(self, errand: tuple[int, str]) -> Want | None:
        want = self._wants.pop(errand, None)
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
            self._tell("building", want.item, want.errand[0])
        self._send(want.errand[0], {"op": "software", "do": do, "errand": want.errand[1], **details})

    def _send_piece(self, errand: tuple[int, str], receipt: str) -> None:
        """An empty one ends the bundle."""
        want, piece = self._wants.get(errand), b""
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
        self._send(errand[0], {"op": "software", "do": "piece", "errand": errand[1], **content})

    def _pack(self, item: Item) -> None:
        index, (_, name) = next(iter(item.holders.items()))
        outfit = self.outfits[name]
        item.is_due, item.packed_at, item.problem = False, self._bundles.new_path(), ""
        item.packed_size = item.packed_pieces = 0
        self._packing[index, "pack " + item.key] = item
        request = {"errand": "pack " + item.key, "key": item.key, "store": outfit["store"], "unless": item.listing}
        path = outfit["caches"].get(item.key.removeprefix(FOLDER_KEY))
        self._send(index, {"op": "software", "do": "pack", "path": path, **request})

    def _heard_of_packing(self, errand: tuple[int, str], say: str | None, text: str) -> None:
        """`say` is None if the host was lost."""
        item = self._packing[errand]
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
            self._send(errand[0], {"op": "software", "do": "next", "errand": errand[1]})
            return
        del self._packing[errand]
        path, item.packed_at = item.packed_at, ""
        if say != "done" or item.problem:
            item.cannot_pack = say is not None
            self._emit("warning", text=f"cannot make a bundle of {item.name}: {item.problem or text[:500]}")
        elif text != "unchanged" or not item.is_folder:
            item.bundle, item.was_packed = path, True
            if self._bundles.has_cache and not item.is_cache_down:
                began = monotonic()
                self._bundles.put(item, lambda: self._tell("stored", item, errand[0], began))
        self._review(item)

    def _tell(self, did: str, item: Item, index: int, began: float | None = None) -> None:
        took = {} if began is None else {"seconds": round(monotonic() - began, 3)}
        self._emit("software", did=did, name=item.name, key=item.key, host=self._name_of(index), **took)
