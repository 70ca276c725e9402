"""Software in a run: which hosts are ready for which tasks, and which cache folders are fit to be stored."""

from __future__ import annotations

import json
from collections.abc import Sequence

from pwflow.core.messages import Equipping
from pwflow.master.fleet import Fleet
from pwflow.master.reports import Message
from pwflow.master.roster import Roster
from pwflow.master.software.bundles import Bundles
from pwflow.master.software.supplier import Supplier
from pwflow.remote.environments import SEARCH_PATHS, unsetting
from pwflow.remote.loop import Loop
from pwflow.remote.protocol import ProtocolError
from pwflow.settings import Settings

_LONGEST_ACTIVATION = 30_000


class Outfitting:
    def __init__(self, loop: Loop, fleet: Fleet, roster: Roster, settings: Settings) -> None:
        self._roster = roster
        self._emit = roster.emit
        bundles = Bundles(loop, settings.software_cache, roster.emit)
        self._has_cache = bundles.has_cache
        self.supplier = Supplier(bundles, fleet.send, roster.emit, lambda index: roster.hosts[index].name)
        self._activations: dict[int, dict[str, tuple[list[str], str]]] = {}
        """For each host, the outfits that it has ready, with the variables that each unsets and its activation."""
        self._awaited: dict[int, set[str]] = {}
        """And those that take it long. Its other tasks would else wait until each of theirs had been handed back."""
        self._last_user: dict[str, int] = {}
        self._spoiled: set[str] = set()
        """Cache folders in which an attempt may have left a half-written file."""
        roster.on_gone.append(self._host_gone)

    def note_order(self, order: Message, parcels: Sequence[Message]) -> None:
        self.supplier.outfits[order["outfit"]] = next(parcel for parcel in parcels if parcel["id"] == order["outfit"])
        self.supplier.highest_try = max(self.supplier.highest_try, order["try"])

    def is_ready(self, index: int, order: Message) -> bool:
        return order["outfit"] in self._activations.get(index, ())

    def in_log(self, index: int, order: Message, recipe: Message) -> Message:
        """`recipe` is that of the bare task, and would not repeat it."""
        outfit = self.supplier.outfits[order["outfit"]]
        names = {
            part: outfit[part][key] for part, key in (("software", "name"), ("container", "image")) if outfit[part]
        }
        if "run" not in recipe:
            return recipe | names
        if outfit["container"] or not self.is_ready(index, order):
            return {"action": f"in {' and '.join(names.values()) or 'its software'}: {recipe['run']}", **names}
        rivals, activation = self._activations[index][order["outfit"]]
        before = unsetting(rivals, order.get("env", ())) + outfit["setup"] + activation
        return recipe | names | {"run": before + recipe["run"]}

    def heard(self, index: int, message: Message) -> None:
        errand, say, awaited = message["errand"], message["say"], self._awaited.get(index, set())
        if say == "slow" and errand in self.supplier.outfits:
            self._await(index, awaited | {errand})
            return
        self.supplier.heard(index, message)
        if say in ("done", "failed"):
            self._await(index, awaited - {errand})
        if say == "done" and errand in self.supplier.outfits:
            try:
                found = json.loads(message["text"])
                activation, rivals = found["activation"], [name for name in SEARCH_PATHS if name in found["rivals"]]
            except (ValueError, LookupError, TypeError, RecursionError):
                activation = None
            if type(activation) is not str:
                raise ProtocolError("a bad account of its software")
            self._activations.setdefault(index, {})[errand] = rivals, activation[:_LONGEST_ACTIVATION]

    def _await(self, index: int, outfits: set[str]) -> None:
        if outfits != self._awaited.get(index, set()):
            self._awaited[index] = outfits
            kinds = frozenset(self.supplier.outfits[name]["kind"] for name in outfits)
            self._roster.post(Equipping(self._roster.hosts[index], kinds))

    def _host_gone(self, index: int, _: str) -> None:
        self._activations.pop(index, None)
        self._await(index, set())
        self.supplier.host_gone(index)

    def attempt_ended(self, index: int, order: Message, succeeded: bool) -> None:
        for name in self.supplier.outfits[order["outfit"]]["caches"]:
            self._last_user[name] = index
            if not succeeded:
                self._spoiled.add(name)

    def has_work_left(self) -> bool:
        """Call once no task runs any more."""
        while self._last_user:
            name, index = self._last_user.popitem()
            if name not in self._spoiled:
                self.supplier.store_folder(name, index)
            elif self._has_cache:
                self._emit("note", text=f"the cache folder {name} is not stored, since a task that uses it has failed")
        return self.supplier.is_storing
