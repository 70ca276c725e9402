"""Keeps the door open, and makes a host of each joiner."""

from __future__ import annotations

from math import inf
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.core import messages as m
from pwflow.core.host import Prospect
from pwflow.errors import PwflowError
from pwflow.hosts.batch.pools import margin
from pwflow.hosts.joining.offer import Offer
from pwflow.hosts.spec import HostSpec
from pwflow.master.supply.door import TICKET

if TYPE_CHECKING:
    from pwflow.master.supply.supply import Supply

_MOST_JOINS = 10_000
_MOST_REOPENINGS = 10


class Reception:
    def __init__(self, supply: Supply) -> None:
        self._supply = supply
        self._anyone = Prospect("joiners", is_open=True) if supply.settings.listen else None
        self._joins = 0
        self._openings = 0
        self._is_open = False
        if self._anyone:
            supply.roster.post(m.Expect(self._anyone))
        supply.fleet.open_door(self)

    def door_opened(self, where: str) -> None:
        self._is_open = True
        self._openings += 1
        self._supply.roster.emit("listening", where=where, ticket=TICKET)
        if self._anyone:
            self._supply.note(f"listening on {where}; add a worker with: pwflow --join {TICKET}")
        if self._supply.keeper:
            self._supply.keeper.has_ticket = True

    def door_closed(self, cause: str) -> None:
        supply, was_open, self._is_open = self._supply, self._is_open, False
        if supply.fleet.is_closing:
            return
        if was_open and self._openings <= _MOST_REOPENINGS:
            supply.warn(f"the listener ended, and starts again with a new ticket: {cause}")
            supply.fleet.open_door(self)
        else:
            supply.stop(PwflowError(f"cannot listen on {supply.settings.listen_on or 'this machine'}: {cause}"))

    def knocked(self, offer: Offer) -> None:
        supply = self._supply
        if supply.fleet.is_closing:
            raise ValueError("the run is over")
        workdir = offer.workdir if supply.roster.cluster.storage == "shared" else None
        spec = HostSpec(offer.name, offer.cores, offer.mem, offer.gpus, workdir=workdir, launcher="joined")
        ends_at = inf if offer.seconds is None else monotonic() + offer.seconds
        if offer.token is not None:
            if not supply.keeper:
                raise ValueError("its job was submitted by an earlier run")
            supply.keeper.joined(offer.token, spec, ends_at, offer.age or 0)
            return
        if self._joins == _MOST_JOINS:
            raise ValueError(f"{_MOST_JOINS:,} workers have joined this run already")
        self._joins += 1
        index = supply.roster.add(spec, self._anyone, ends_at - margin(supply.settings))
        supply.fleet.add(supply.roster.specs[index])
        supply.note(f"{supply.roster.specs[index].name} joins the run")

    def asks_to_leave(self, number: int, evict: bool) -> None:
        index = self._supply.fleet.index_of(number)
        if index is not None:
            self._supply.roster.drain(index, "it was told to stop" if evict else "it was asked to", evict)
