"""The file that lets a worker join: where the master listens, its public key, and the one secret key that it admits."""

from __future__ import annotations

import json
import os
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from math import inf
from time import monotonic
from typing import NamedTuple

import zmq

from pwflow.cluster.backends import slurm
from pwflow.cluster.backends.allocation import is_this_machine, node_name, read_allocation
from pwflow.cluster.backends.slurm import Refused
from pwflow.cluster.backends.submitter import TOKEN
from pwflow.cluster.host_entries import MAX_CORES, MAX_GPUS, check_name
from pwflow.config.yamlfile import read_text
from pwflow.errors import PwflowError
from pwflow.remote.machine import job_id

FORMAT = 1
"""Of the ticket, and of the frames that its holder exchanges with the master."""

_is_key = re.compile(r"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}").fullmatch


class Ticket(NamedTuple):
    addresses: list[str]
    port: int
    master_key: str
    secret_key: str
    witness: str
    """A file that shows a folder to be the master's working folder."""

    def text(self) -> str:
        return json.dumps({"format": FORMAT, **self._asdict()}, indent=1) + "\n"


def write_ticket(path: str, ticket: Ticket) -> None:
    """No one else can read it at any moment. Raises OSError."""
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
    """Unless the next master has put its own there."""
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
        if has_keys and has_place and type(ticket.port) is int and 0 < ticket.port < 65536 and ticket.witness + "":
            return ticket
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    raise PwflowError("this is not a ticket, or only part of one; a run with --listen writes .pwflow/ticket", (path, 0))


# What a joiner and the door send each other: single frames, whose first byte tells their kind.


KNOCK = b"K"
"""Joiner: what it offers, as JSON."""
ADMIT = b"A"
"""Door: a line of JSON with the worker's mark and greeting, then the worker's code."""
DATA = b"D"
"""A piece of the lines between master and worker."""
DRAIN, EVICT = b"R", b"V"
"""Joiner: it wants to leave once its tasks are done; it has to leave now."""
END = b"E"
"""The cause."""
PING = b"P"
"""Door: only a send shows it that a connection has closed."""

LARGEST = 32 << 10
QUEUED = 16
"""Frames that ZeroMQ holds for a connection, each way."""


def new_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    if not zmq.has("curve"):
        raise PwflowError("this ZeroMQ was built without CURVE; install pyzmq from a wheel")
    socket = context.socket(kind)
    socket.sndhwm = socket.rcvhwm = QUEUED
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
        for start in range(0, len(line), LARGEST):
            self.add(DATA + line[start : start + LARGEST])

    def flush(self) -> None:
        try:
            while self._frames:
                self._send(self._frames[0])
                self.size -= len(self._frames.popleft())
        except zmq.Again:
            pass


# What a joiner offers when it knocks, and the master's check of that.


_MOST = {"cores": MAX_CORES, "mem": 1 << 60, "gpus": MAX_GPUS, "seconds": 10**9, "age": 10**9}
_LEAST = {"cores": 1, "mem": 1}


class Offer(NamedTuple):
    """What is None is detected by the worker, or has no limit."""

    name: str
    cores: int | None = None
    mem: int | None = None
    gpus: int | None = None
    seconds: int | None = None
    """Until its job ends."""
    workdir: str | None = None
    token: str | None = None
    """Says which job of a batch pool this is."""
    age: int | None = None
    """Seconds that this job has spent on its setup."""


def own_offer(cores: int | None, folders: list[str], witness: str) -> Offer:
    """Inside a job, this machine's share of it. Of `folders`, the one that holds `witness` is the working folder."""
    workdir = next((folder for folder in folders if os.path.exists(os.path.join(folder, witness))), None)
    name = node_name()
    token, _, age = os.environ.get(TOKEN, "").partition(" ")
    offer = Offer(name, cores, workdir=workdir, token=token or None, age=int(age) if age.isdigit() else None)
    if job := job_id():
        allocation = read_allocation(job)
        share = next((spec for spec in allocation.hosts if is_this_machine(spec.name)), None)
        if share is None:
            raise PwflowError(f"{name} is not a host of job {job}; start --join on those, as with `srun pwflow --join`")
        offer = offer._replace(cores=cores or share.cores, mem=share.mem, gpus=share.gpus)
        if allocation.scheduler == "Slurm":
            offer = offer._replace(seconds=_seconds_left(job))
    return offer


def _seconds_left(job: str) -> int | None:
    try:
        left = slurm.job_states([job], timeout=30)[job].ends_at - monotonic()
    except Refused:
        return None
    return None if left == inf else max(0, int(left))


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
