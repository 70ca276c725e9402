"""What a joiner and the door send each other: single frames, whose first byte tells their kind."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

import zmq

from pwflow.errors import PwflowError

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
