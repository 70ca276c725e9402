"""What joiners, the listener and the master exchange: the ticket, the offer, frames and messages.

A joiner reads the ticket, connects to the listener by ZeroMQ, and offers its machine. The listener passes the offer to
the master, which admits or refuses it. The ticket and the offer are checked here, so their readers can trust them.
"""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple, TypedDict

import zmq

from pwflow.cluster.host_entries import MAX_CORES, MAX_GPUS, check_name
from pwflow.config.yamlfile import read_text
from pwflow.errors import PwflowError

FORMAT = 2  # the version of the ticket, and of the frames that its holder exchanges with the listener

_is_key = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}").fullmatch


class Ticket(NamedTuple):
    """The file that lets a worker join: where the master listens, its public key, and the one key that it admits."""

    addresses: list[str]
    port: int
    master_key: str
    secret_key: str
    witness: str  # a file that shows a folder to be the master's working folder

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=1) + "\n"


def write_ticket(path: str, ticket: Ticket) -> None:
    """No other user can read the file at any moment. Raises OSError."""
    draft = path + ".new"
    with suppress(FileNotFoundError):
        os.unlink(draft)
    with open(draft, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        if os.fstat(file.fileno()).st_mode & 0o077:
            os.unlink(draft)
            raise OSError(0, "this file system cannot keep a file from other users")
        file.write(ticket.text())
    os.replace(draft, path)


def remove_ticket(path: str, ticket: Ticket) -> None:
    """Leaves the file alone if the next master has put its own ticket there."""
    with suppress(OSError, PwflowError):
        if read_text(path) == ticket.text():
            os.unlink(path)


def read_ticket(path: str) -> Ticket:
    if not os.path.lexists(path):
        raise PwflowError("there is no such ticket; one exists only while a run with --listen is going", (path, 0))
    try:
        fields = json.loads(read_text(path))
        if fields["format"] != FORMAT:
            raise PwflowError("this ticket is from another version of pwflow; use the same on both sides", (path, 0))
        ticket = Ticket(*(fields[name] for name in Ticket._fields))
        has_keys = _is_key(ticket.master_key) and _is_key(ticket.secret_key)
        has_place = type(ticket.addresses) is list and [check_name(address) for address in ticket.addresses]
        has_witness = type(ticket.witness) is str and ticket.witness
        if has_keys and has_place and type(ticket.port) is int and 0 < ticket.port < 65536 and has_witness:
            return ticket
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise PwflowError("this is not a ticket, or only part of one; a run with --listen writes .pwflow/ticket", (path, 0))


_MOST = {"cores": MAX_CORES, "mem": 1 << 60, "gpus": MAX_GPUS, "seconds": 10**9, "age": 10**9}
_LEAST = {"cores": 1, "mem": 1}


class Offer(NamedTuple):
    """The machine that a joiner offers. A value that is None is detected by the worker, or has no limit."""

    name: str
    cores: int | None = None
    mem: int | None = None
    gpus: int | None = None
    seconds: int | None = None  # the time until the joiner's job ends
    workdir: str | None = None
    token: str | None = None  # identifies the pool's job that the joiner runs in
    age: int | None = None  # the seconds that the job has spent on its setup


def read_offer(text: str) -> Offer:
    """Raises ValueError."""
    try:
        offer = Offer(**json.loads(text))
        check_name(offer.name)
    except (TypeError, RecursionError):
        raise ValueError("it is not an offer") from None
    for key, value in offer._asdict().items():
        if key in _MOST:
            fits = type(value) is int and _LEAST.get(key, 0) <= value <= _MOST[key]
        else:
            fits = type(value) is str and "\0" not in value
        if not fits and value is not None:
            raise ValueError(f"its '{key}' is impossible")
    return offer


# Between a joiner and the listener travel single frames, whose first byte tells their kind.
OFFER = b"K"  # from a joiner: its `Offer` as JSON
ADMIT = b"A"  # from the listener: the `AdmitPeer` line, followed by the worker's code
DATA = b"D"  # a piece of the lines between master and worker
DRAIN = b"R"  # from a joiner that wants to leave once its tasks are done
EVICT = b"V"  # from a joiner that has to leave now
END = b"E"  # ends the connection, and carries the cause
PING = b"P"  # from the listener, which learns that a connection has closed only when a send fails

LARGEST_FRAME = 32 << 10
QUEUED_FRAMES = 16  # how many frames ZeroMQ holds for a connection, in each direction


def new_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    if not zmq.has("curve"):
        raise PwflowError("this ZeroMQ was built without CURVE; install pyzmq from a wheel")
    socket = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = QUEUED_FRAMES
    socket.linger = 1000
    return socket


def endpoint(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"


class Outbox:
    """Frames that wait for room. `send` raises zmq.Again while there is none."""

    def __init__(self, send: Callable[[bytes], object]) -> None:
        self._send = send
        self._frames: deque[bytes] = deque()
        self.size = 0

    def add(self, frame: bytes) -> None:
        self._frames.append(frame)
        self.size += len(frame)

    def add_line(self, line: bytes) -> None:
        line += b"\n"
        for start in range(0, len(line), LARGEST_FRAME):
            self.add(DATA + line[start : start + LARGEST_FRAME])

    def flush(self) -> None:
        with suppress(zmq.Again):
            while self._frames:
                self._send(self._frames[0])
                self.size -= len(self._frames.popleft())


# Between the listener and the master, each line starts with the number of a peer, or with 0 for one of these messages.
class ListenerReady(TypedDict):
    op: Literal["open"]
    addresses: list[str]
    port: int


class PeerOffers(TypedDict):
    op: Literal["offer"]
    peer: int
    offer: str


class PeerLeaves(TypedDict):
    op: Literal["drain"]
    peer: int
    evict: bool


class ClosePeer(TypedDict):
    """Reports the end of a peer's connection to the master, or asks the listener to end it."""

    op: Literal["closed"]
    peer: int
    cause: str


class AdmitPeer(TypedDict):
    op: Literal["admit"]
    peer: int
    name: str
    mark: str
    greeting: str
    grace: float


FromListener = ListenerReady | PeerOffers | PeerLeaves | ClosePeer
ToListener = AdmitPeer | ClosePeer
