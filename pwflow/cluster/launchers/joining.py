"""The launcher for workers that connect by themselves: the master's end of the listener process."""

from __future__ import annotations

from functools import partial
from typing import Protocol

from pwflow.cluster.launchers.base import Connection, Launch, Launcher, Routes
from pwflow.cluster.launchers.join_protocol import FromListener, Offer, ToListener, read_offer
from pwflow.cluster.spec import HostSpec, child_command
from pwflow.remote.wire import protocol
from pwflow.remote.wire.branch import Link


class JoinHandler(Protocol):
    def on_listening(self, where: str) -> None: ...

    def on_listener_end(self, cause: str) -> None: ...

    def on_offer(self, offer: Offer) -> None:
        """Admits the joiner by connecting one host before it returns, or refuses it by raising ValueError."""

    def on_leave_request(self, number: int, evict: bool) -> None: ...


class JoinLauncher(Launcher):
    """The listener numbers its peers by itself, so this maps peers to the numbers of their connections."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._offering_peer = 0
        self._numbers: dict[int, int] = {}
        self._unheard_peers: set[int] = set()

    def listen(self, ticket: str, witness: str, handler: JoinHandler) -> None:
        """Starts the listener, which writes the file `ticket`. May be called again once the listener has ended."""
        address = self._routes.settings.listen_on or "0.0.0.0:0"
        argv = [*child_command("pwflow.cluster.launchers.listener"), address, ticket, witness]
        self._handler = handler
        self._link = Link(self._routes.loop, argv, None, b"", self._on_line, self._on_end)
        self._link.start()
        self.is_closed = False

    def connect(self, host: HostSpec, launch: Launch) -> Connection:
        """Admits the peer whose offer is being handled."""
        peer, settings, link = self._offering_peer, self._routes.settings, self._link
        self._numbers[peer] = launch.number
        self._unheard_peers.add(peer)
        mark, greeting, grace = launch.mark or "", launch.setup.decode(), settings.grace
        self._tell({"op": "admit", "peer": peer, "name": host.name, "mark": mark, "greeting": greeting, "grace": grace})
        self._routes.loop.call_later(settings.connect_timeout, partial(self._time_out, peer, launch.number))
        drop = partial(self._drop, peer, launch.number)
        return Connection(lambda line: link.send(b"%d %s" % (peer, line)), lambda: link.backlog, drop)

    def close(self, cause: str) -> None:
        if not self.is_closed:
            self._link.flush()
            self._link.drop(cause)

    def _time_out(self, peer: int, number: int) -> None:
        if peer in self._unheard_peers and self._numbers[peer] == number:
            cause = f"no answer within {self._routes.settings.connect_timeout:g} s"
            self._drop(peer, number, cause)
            self._routes.on_end(number, cause)

    def _drop(self, peer: int, number: int, cause: str) -> None:
        if self._numbers.get(peer) == number:  # a restarted listener uses the same peer numbers again
            self._forget(peer)
            self._tell({"op": "closed", "peer": peer, "cause": cause})

    def _forget(self, peer: int) -> int:
        self._unheard_peers.discard(peer)
        return self._numbers.pop(peer)

    def _tell(self, message: ToListener) -> None:
        self._link.send(b"0 " + protocol.encode(message))

    def _on_line(self, line: bytes) -> None:
        prefix, _, line = line.partition(b" ")
        if peer := int(prefix):
            if number := self._numbers.get(peer):
                self._unheard_peers.discard(peer)
                self._routes.on_line(number, line)
            return
        message: FromListener = protocol.decode(line)
        if message["op"] == "open":
            self._handler.on_listening(f"{message['addresses'][0]} port {message['port']}")
        elif message["op"] == "offer":
            self._offering_peer = message["peer"]
            try:
                self._handler.on_offer(read_offer(message["offer"]))
            except ValueError as error:
                self._tell({"op": "closed", "peer": message["peer"], "cause": f"the master refuses it: {error}"})
        elif number := self._numbers.get(message["peer"]):
            if message["op"] == "drain":
                self._handler.on_leave_request(number, message["evict"])
            else:
                self._routes.on_end(self._forget(message["peer"]), message["cause"])

    def _on_end(self, cause: str) -> None:
        self.is_closed = True
        for peer in list(self._numbers):
            self._routes.on_end(self._forget(peer), f"the listener is gone: {cause}")
        self._handler.on_listener_end(cause)
