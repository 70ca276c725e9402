"""Keeps the door open, and makes a host of each joiner."""

from __future__ import annotations

import os
from collections.abc import Callable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from pwflow.cluster.backends.pools import margin
from pwflow.cluster.launchers.ticket import Offer, read_offer
from pwflow.cluster.spec import HostSpec, child_command
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.remote.wire import protocol
from pwflow.remote.wire.branch import Link
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler import messages as m
from pwflow.scheduler.state import Prospect
from pwflow.state.folder import FOLDER

if TYPE_CHECKING:
    from pwflow.cluster.autoscale.provisioning import Provisioning


# The master's side of the door, which is the process that joiners connect to.


TICKET = os.path.join(FOLDER, "ticket")


class ReceptionDoor(Protocol):
    def door_opened(self, where: str) -> None: ...

    def door_closed(self, cause: str) -> None: ...

    def knocked(self, offer: Offer) -> None:
        """Connects a host, which then is this joiner. Raises ValueError to turn it away."""

    def asks_to_leave(self, number: int, evict: bool) -> None: ...


class Door:
    """As in Routes, each worker is known by the number of its connection."""

    def __init__(
        self,
        loop: Loop,
        settings: Settings,
        witness: str,
        reception: ReceptionDoor,
        on_line: Callable[[int, bytes], object],
        on_end: Callable[[int, str], object],
    ) -> None:
        self._loop = loop
        self._settings = settings
        self._reception = reception
        self._on_line = on_line
        self._on_end = on_end
        self._knocking = 0
        self._numbers: dict[int, int] = {}
        self._silent: set[int] = set()
        self.peers: dict[int, int] = {}
        """The door's number for each connection."""
        argv = [*child_command("pwflow.cluster.launchers.listener"), settings.listen_on or "0.0.0.0:0", TICKET, witness]
        self._link = Link(loop, argv, None, b"", self._heard, self._ended)
        self.is_gone = False

    @property
    def backlog(self) -> int:
        return self._link.backlog

    def admit(self, number: int, name: str, mark: str, greeting: bytes) -> None:
        """Lets in the one that is knocking."""
        self.peers[number], self._numbers[self._knocking] = self._knocking, number
        self._silent.add(number)
        terms = {"name": name, "mark": mark, "greeting": greeting.decode(), "grace": self._settings.grace}
        self._tell({"op": "admit", "peer": self._knocking, **terms})
        self._loop.call_later(self._settings.connect_timeout, lambda: self._give_up_on(number))

    def _give_up_on(self, number: int) -> None:
        if number in self._silent:
            cause = f"no answer within {self._settings.connect_timeout:g} s"
            self.drop(number, cause)
            self._on_end(number, cause)

    def send(self, number: int, line: bytes) -> None:
        self._link.send(b"%d %s" % (self.peers[number], line))

    def drop(self, number: int, cause: str) -> None:
        self._tell({"op": "drop", "peer": self._forget(number), "cause": cause})

    def close(self, cause: str) -> None:
        self._link.flush()
        self._link.drop(cause)

    def _forget(self, number: int) -> int:
        peer = self.peers.pop(number)
        del self._numbers[peer]
        self._silent.discard(number)
        return peer

    def _tell(self, message: protocol.Message) -> None:
        self._link.send(b"0 " + protocol.encode(message))

    def _heard(self, line: bytes) -> None:
        peer, _, line = line.partition(b" ")
        if peer != b"0":
            if number := self._numbers.get(int(peer)):
                self._silent.discard(number)
                self._on_line(number, line)
            return
        message = protocol.decode(line)
        if message["op"] == "open":
            self._reception.door_opened(f"{message['addresses'][0]} port {message['port']}")
        elif message["op"] == "knock":
            self._knocking = message["peer"]
            try:
                self._reception.knocked(read_offer(message["offer"]))
            except ValueError as error:
                self._tell({"op": "drop", "peer": message["peer"], "cause": f"the master refuses it: {error}"})
        elif number := self._numbers.get(message["peer"]):
            if message["op"] == "drain":
                self._reception.asks_to_leave(number, message["evict"])
            else:
                self._forget(number)
                self._on_end(number, message["cause"])

    def _ended(self, cause: str) -> None:
        self.is_gone = True
        for number in list(self.peers):
            self._forget(number)
            self._on_end(number, f"the listener is gone: {cause}")
        self._reception.door_closed(cause)


_MOST_JOINS = 10_000
_MOST_REOPENINGS = 10


class Reception:
    def __init__(self, provisioning: Provisioning) -> None:
        self._provisioning = provisioning
        self._anyone = Prospect("joiners", is_open=True) if provisioning.settings.listen else None
        self._joins = 0
        self._openings = 0
        self._is_open = False
        if self._anyone:
            provisioning.host_registry.post(m.Expect(self._anyone))
        provisioning.connections.open_door(self)

    def door_opened(self, where: str) -> None:
        self._is_open = True
        self._openings += 1
        self._provisioning.host_registry.emit({"event": "listening", "where": where, "ticket": TICKET})
        if self._anyone:
            self._provisioning.note(f"listening on {where}; add a worker with: pwflow --join {TICKET}")
        if self._provisioning.autoscaler:
            self._provisioning.autoscaler.has_ticket = True

    def door_closed(self, cause: str) -> None:
        provisioning, was_open, self._is_open = self._provisioning, self._is_open, False
        if provisioning.connections.is_closing:
            return
        if was_open and self._openings <= _MOST_REOPENINGS:
            provisioning.warn(f"the listener ended, and starts again with a new ticket: {cause}")
            provisioning.connections.open_door(self)
        else:
            provisioning.stop(
                PwflowError(f"cannot listen on {provisioning.settings.listen_on or 'this machine'}: {cause}")
            )

    def knocked(self, offer: Offer) -> None:
        provisioning = self._provisioning
        if provisioning.connections.is_closing:
            raise ValueError("the run is over")
        workdir = offer.workdir if provisioning.host_registry.cluster.storage == "shared" else None
        spec = HostSpec(offer.name, offer.cores, offer.mem, offer.gpus, workdir=workdir, launcher="joined")
        ends_at = inf if offer.seconds is None else monotonic() + offer.seconds
        if offer.token is not None:
            if not provisioning.autoscaler:
                raise ValueError("its job was submitted by an earlier run")
            provisioning.autoscaler.joined(offer.token, spec, ends_at, offer.age or 0)
            return
        if self._joins == _MOST_JOINS:
            raise ValueError(f"{_MOST_JOINS:,} workers have joined this run already")
        self._joins += 1
        index = provisioning.host_registry.add(spec, self._anyone, ends_at - margin(provisioning.settings))
        provisioning.connections.add(provisioning.host_registry.specs[index])
        provisioning.note(f"{provisioning.host_registry.specs[index].name} joins the run")

    def asks_to_leave(self, number: int, evict: bool) -> None:
        index = self._provisioning.connections.index_of(number)
        if index is not None:
            self._provisioning.host_registry.drain(index, "it was told to stop" if evict else "it was asked to", evict)
