"""The process that listens for joiners, and relays their lines to the master as a gateway would.

ZeroMQ limits neither the number of connections nor the parts of one message. So it runs here, under limits on
descriptors and memory, where the worst that a peer can do is to bring down the listener and not the master.
"""

from __future__ import annotations

import hmac
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from itertools import count

import zmq
from zmq.utils import z85

from pwflow.cluster.launchers import join_protocol as frames
from pwflow.cluster.launchers.join_protocol import FromListener, Ticket, ToListener, remove_ticket, write_ticket
from pwflow.errors import PwflowError
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.payload import build_payload

MOST_PEERS = 2000
MOST_MEMORY = 1 << 30

_MOST_CONNECTIONS = 4096
_USUAL_STACK = 8 << 20
_HANDSHAKE_MS = 5000
_LONGEST_OFFER = 8192
_MOST_UNSENT = 1 << 20
_MOST_UNREAD = 256 << 20
_PING_INTERVAL = 1.0


class _Peer:
    def __init__(self, number: int, identity: bytes, router: zmq.Socket[bytes]) -> None:
        self.number = number
        self.identity = identity
        self.outbox = frames.Outbox(lambda frame: router.send_multipart([identity, frame], zmq.NOBLOCK))
        self.splitter = protocol.LineSplitter(protocol.UPWARD_LIMIT - 32)
        self.is_admitted = False
        self.asked: set[bytes] = set()


class Listener:
    def __init__(self, address: str, port: int, witness: str) -> None:
        self._loop = Loop()
        streams = protocol.take_standard_streams()
        self._master = protocol.Channel(self._loop, *streams, protocol.DOWNWARD_LIMIT, self._on_master_line, bool)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._authenticator = self._context.socket(zmq.REP)
        self._authenticator.bind("inproc://zeromq.zap.01")  # ZeroMQ asks here whether a key may come in
        self._router = router = frames.new_socket(self._context, zmq.ROUTER)
        master_key, router.curve_secretkey = zmq.curve_keypair()
        self._admitted_key, secret_key = zmq.curve_keypair()
        router.curve_server = router.router_mandatory = True
        router.zap_domain = b"pwflow"
        router.maxmsgsize = frames.LARGEST_FRAME + 1024
        router.handshake_ivl = _HANDSHAKE_MS
        router.ipv6 = ":" in address
        router.bind(frames.endpoint(address, port or "*"))
        port = int(router.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        addresses = _own_addresses() if address in ("0.0.0.0", "::") else [address]
        self.ticket = Ticket(addresses, port, master_key.decode(), secret_key.decode(), witness)
        self._payload = build_payload()
        self._numbers = count(1)
        self._peers: dict[int, _Peer] = {}
        self._by_identity: dict[bytes, _Peer] = {}
        self._sending: set[_Peer] = set()

    def serve(self) -> None:
        """Returns when the master is gone."""
        for each in (self._router, self._authenticator):
            self._loop.on_readable(each.fileno(), lambda each=each: each.events)  # type: ignore[misc]
        self._report({"op": "open", "addresses": self.ticket.addresses, "port": self.ticket.port})
        self._ping()
        while not self._master.closed:
            self._flush()
            has_more = self._check_keys() | self._receive()
            # These descriptors signal only changes, so frames that had to wait are retried after a short timeout.
            self._loop.turn(0 if has_more else 0.005 if self._sending or self._master.backlog else 60)
        self._flush()
        self._context.destroy()

    def _check_keys(self) -> bool:
        if not self._authenticator.poll(0):
            return False
        version, request, *_, mechanism, key = self._authenticator.recv_multipart()
        fits = mechanism == b"CURVE" and hmac.compare_digest(z85.encode(key), self._admitted_key)
        self._authenticator.send_multipart([version, request, b"200" if fits else b"400", b"", b"", b""])
        return True

    def _receive(self) -> bool:
        for _ in range(256):
            if self._master.backlog > _MOST_UNSENT:
                return False
            try:
                identity, frame = self._router.recv(zmq.NOBLOCK), self._router.recv()
            except zmq.Again:
                return False
            while self._router.rcvmore:
                self._router.recv()
                frame = b""
            if peer := self._by_identity.get(identity):
                self._on_frame(peer, frame[:1], frame[1:])
            elif frame[:1] == frames.OFFER:
                self._on_offer(identity, frame[1:])
        return True

    def _on_offer(self, identity: bytes, offer: bytes) -> None:
        if len(self._peers) >= MOST_PEERS or len(offer) > _LONGEST_OFFER:
            self._send_end(identity, f"the master takes {MOST_PEERS:,} joiners, each with a short offer")
            return
        peer = _Peer(next(self._numbers), identity, self._router)
        self._peers[peer.number] = self._by_identity[identity] = peer
        self._report({"op": "offer", "peer": peer.number, "offer": offer.decode("latin-1")})

    def _on_frame(self, peer: _Peer, kind: bytes, body: bytes) -> None:
        if kind == frames.DATA and peer.is_admitted:
            try:
                for line in peer.splitter.feed(body):
                    self._master.send(b"%d %s\n" % (peer.number, line))
            except protocol.ProtocolError as error:
                self._close(peer, str(error))
        elif kind in (frames.DRAIN, frames.EVICT) and kind not in peer.asked:
            peer.asked.add(kind)
            self._report({"op": "drain", "peer": peer.number, "evict": kind == frames.EVICT})
        elif kind == frames.END:
            self._close(peer, "".join(filter(str.isprintable, body[:1000].decode(errors="replace"))))
        else:
            self._close(peer, "it sent a frame out of turn")

    def _on_master_line(self, line: bytes) -> None:
        number, _, line = line.partition(b" ")
        message: ToListener | None = protocol.decode(line) if number == b"0" else None
        peer = self._peers.get(message["peer"] if message else int(number))
        if peer is None:
            return
        self._sending.add(peer)
        if message is None:
            peer.outbox.add_line(line)
            if peer.outbox.size > _MOST_UNREAD:
                self._close(peer, "it does not read what it is sent")
        elif message["op"] == "admit":
            peer.is_admitted = True
            peer.outbox.add(frames.ADMIT + line + b"\n" + self._payload)
        else:
            self._close(peer, message["cause"])

    def _flush(self) -> None:
        for peer in list(self._sending):
            try:
                peer.outbox.flush()
            except zmq.ZMQError:
                self._close(peer, "the connection closed")
            if not peer.outbox.size:
                self._sending.discard(peer)

    def _ping(self) -> None:
        for peer in set(self._peers.values()) - self._sending:
            peer.outbox.add(frames.PING)
            self._sending.add(peer)
        self._loop.call_later(_PING_INTERVAL, self._ping)

    def _close(self, peer: _Peer, cause: str) -> None:
        del self._peers[peer.number], self._by_identity[peer.identity]
        self._sending.discard(peer)
        self._send_end(peer.identity, cause)
        self._report({"op": "closed", "peer": peer.number, "cause": cause})

    def _send_end(self, identity: bytes, cause: str) -> None:
        with suppress(zmq.ZMQError):
            self._router.send_multipart([identity, frames.END + cause.encode(errors="replace")], zmq.NOBLOCK)

    def _report(self, message: FromListener) -> None:
        self._master.send(b"0 " + protocol.encode(message))


def _own_addresses() -> list[str]:
    """The machine's name, then its addresses, because compute nodes often know a login node by another name."""
    import psutil

    interfaces = psutil.net_if_addrs().values()
    addresses = [entry.address for entries in interfaces for entry in entries if entry.family == socket.AF_INET]
    return [os.uname().nodename, *sorted(addresses, key=lambda address: address.startswith("127."))]


def _limit(kind: int, most: int) -> None:
    hard = resource.getrlimit(kind)[1]
    with suppress(ValueError):  # macOS refuses a limit on data
        resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def main() -> None:
    listen_on, path, witness = sys.argv[1:]
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # the master needs the listener to stop the tasks
    # Threads' stacks count as data, and libc takes their size from this limit when a program starts.
    if resource.getrlimit(resource.RLIMIT_STACK)[0] > _USUAL_STACK:
        _limit(resource.RLIMIT_STACK, _USUAL_STACK)
        os.execv(sys.executable, sys.orig_argv)
    _limit(resource.RLIMIT_NOFILE, _MOST_CONNECTIONS)
    _limit(resource.RLIMIT_DATA, MOST_MEMORY)
    _limit(resource.RLIMIT_CORE, 0)
    host, _, port = listen_on.rpartition(":")
    try:
        address = host.strip("[]") if ":" in host else socket.gethostbyname(host)
        listener = Listener(address, int(port), witness)
        write_ticket(path, listener.ticket)
    except (OSError, zmq.ZMQError, PwflowError) as error:
        sys.exit(getattr(error, "strerror", None) or str(error))
    try:
        listener.serve()
    except MemoryError:
        sys.exit("it ran out of memory")
    finally:
        remove_ticket(path, listener.ticket)
