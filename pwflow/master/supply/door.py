"""The master's side of the door, which is the process that joiners connect to."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Protocol

from pwflow.hosts.children import child_command
from pwflow.hosts.joining.offer import Offer, read_offer
from pwflow.remote import protocol
from pwflow.remote.link import Link
from pwflow.remote.loop import Loop
from pwflow.settings import Settings
from pwflow.store.folder import FOLDER

TICKET = os.path.join(FOLDER, "ticket")


class Reception(Protocol):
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
        reception: Reception,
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
        argv = [*child_command("pwflow.hosts.joining.door"), settings.listen_on or "0.0.0.0:0", TICKET, witness]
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
