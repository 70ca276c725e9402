"""`pwflow --join TICKET`: starts a worker from the master's own code, and carries its lines until the run ends."""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from math import inf

import zmq
from zmq.utils.monitor import recv_monitor_message

from pwflow.cluster.backends.allocation import is_this_machine, node_name, own_status, read_allocation
from pwflow.cluster.backends.base import BackendError
from pwflow.cluster.backends.batch import TOKEN
from pwflow.cluster.launchers import join_protocol as frames
from pwflow.cluster.launchers.join_protocol import AdmitPeer, Offer, Ticket, read_ticket
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.remote.machine import job_id
from pwflow.remote.wire import protocol
from pwflow.remote.wire.branch import Link
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.payload import python_arguments

_MOST_UNSENT = 1 << 20
_CONNECT_PATIENCE = 5.0  # the seconds that each address in the ticket has to take the connection
_RELEASE_PATIENCE = 5.0  # the seconds beyond the tasks' grace that the master has to release an evicted worker
_BYE = frames.DATA + b'{"op":"bye"'
_REFUSALS = (zmq.EVENT_HANDSHAKE_FAILED_AUTH, zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL)


def join(path: str, settings: Settings, say: Callable[[str], object]) -> None:
    """Returns once the master has released this worker."""
    visible_by = time.monotonic() + (settings.file_wait if TOKEN in os.environ else 0)  # NFS may show it to a job late
    while not os.path.exists(path) and time.monotonic() < visible_by:
        time.sleep(0.5)
    ticket = read_ticket(path)
    if os.stat(path).st_mode & 0o077:
        say(f"warning: other users can read {path}, and so join the run; chmod 600 it")
    project = os.path.dirname(os.path.dirname(os.path.abspath(path)))  # a run writes PROJECT/.pwflow/ticket
    offer = _own_offer(settings.jobs, [os.getcwd(), project], ticket.witness)
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    try:
        _Joiner(*_connect(context, ticket, path, settings.connect_timeout), say).work(offer, settings.connect_timeout)
    finally:
        context.destroy()


def _own_offer(cores: int | None, folders: list[str], witness: str) -> Offer:
    """Offers this machine, or its share of the job. The one of `folders` that holds `witness` is the working folder."""
    workdir = next((folder for folder in folders if os.path.exists(os.path.join(folder, witness))), None)
    name = node_name()
    token, _, age = os.environ.get(TOKEN, "").partition(" ")
    offer = Offer(name, cores, workdir=workdir, token=token or None, age=int(age) if age.isdigit() else None)
    if job := job_id():
        share = next((spec for spec in read_allocation(job).hosts if is_this_machine(spec.name)), None)
        if share is None:
            raise PwflowError(f"{name} is not a host of job {job}; start --join on those, as with `srun pwflow --join`")
        offer = offer._replace(cores=cores or share.cores, mem=share.mem, gpus=share.gpus, seconds=_seconds_left(job))
    return offer


def _seconds_left(job: str) -> int | None:
    try:
        status = own_status(job, timeout=30)
    except BackendError:
        return None
    return max(0, int(status.ends_at - time.monotonic())) if status and status.ends_at < inf else None


def _connect(
    context: zmq.Context[zmq.Socket[bytes]], ticket: Ticket, path: str, timeout: float
) -> tuple[zmq.Socket[bytes], zmq.Socket[bytes]]:
    """A socket that has shaken hands with the master, and its monitor."""
    problem = f"nothing answers on port {ticket.port} of {', '.join(ticket.addresses)}; is the run still going?"
    for address in ticket.addresses:
        socket = frames.new_socket(context, zmq.DEALER)
        try:
            socket.curve_serverkey, socket.curve_secretkey = ticket.master_key.encode(), ticket.secret_key.encode()
            socket.curve_publickey = zmq.curve_public(ticket.secret_key.encode())
        except (zmq.ZMQError, ValueError):
            raise PwflowError("the keys in this ticket are damaged", (path, 0)) from None
        socket.ipv6 = ":" in address
        socket.reconnect_ivl = -1  # lines would be missing from a connection that was made anew
        patience = min(timeout, _CONNECT_PATIENCE)
        socket.connect_timeout = int(patience * 1000)
        monitor = socket.get_monitor_socket()
        socket.connect(frames.endpoint(address, ticket.port))
        while monitor.poll(int(patience * 1000)):
            event = recv_monitor_message(monitor)["event"]
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                return socket, monitor
            if event == zmq.EVENT_CONNECTED:
                patience = min(timeout, 3600)
            elif event in (*_REFUSALS, zmq.EVENT_DISCONNECTED):
                problem = f"{address} port {ticket.port} does not accept this ticket; it may be of an earlier run"
                break
            elif event == zmq.EVENT_CLOSED:
                break
        socket.disable_monitor()
        monitor.close(0)
        socket.close(0)
    raise PwflowError(problem, (path, 0))


class _Joiner:
    """Relays lines between the listener's socket and a local worker, and turns signals into requests to leave."""

    def __init__(self, socket: zmq.Socket[bytes], monitor: zmq.Socket[bytes], say: Callable[[str], object]) -> None:
        self._socket = socket
        self._monitor = monitor
        self._say = say
        self._loop = Loop()
        self._outbox = frames.Outbox(partial(socket.send, flags=zmq.NOBLOCK))
        self._worker: Link | None = None
        self._grace = 0.0
        self._leave_requests: set[bytes] = set()
        self._was_released = False
        self._end: str | None = None

    def work(self, offer: Offer, timeout: float) -> None:
        loop = self._loop
        loop.on_signal(signal.SIGINT, lambda: self._leave(frames.EVICT if self._leave_requests else frames.DRAIN))
        loop.on_signal(signal.SIGUSR1, lambda: self._leave(frames.DRAIN))
        for number in (signal.SIGTERM, signal.SIGUSR2, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                loop.on_signal(number, lambda: self._leave(frames.EVICT))
        # These descriptors only wake the loop, and reading `events` resets them.
        loop.on_readable(self._socket.fileno(), lambda: self._socket.events)
        loop.on_readable(self._monitor.fileno(), lambda: self._monitor.events)
        loop.call_later(timeout, lambda: None if self._worker else self._quit(f"no answer within {timeout:g} s"))
        self._outbox.add(frames.OFFER + json.dumps(offer._asdict()).encode())
        while self._end is None:
            self._outbox.flush()
            has_more = self._receive()
            if self._worker:
                self._worker.pause(self._outbox.size > _MOST_UNSENT)
            wait = 0.005 if self._outbox.size else 1  # nothing signals that there is room to send again
            loop.turn(0 if has_more or self._end is not None else wait)
        self._outbox.add(frames.END + self._end.encode(errors="replace"))
        self._outbox.flush()
        loop.close()
        if not self._was_released:
            raise PwflowError(f"left the run: {self._end}")

    def _receive(self) -> bool:
        """Returns whether more frames may be waiting."""
        for _ in range(256):
            if not self._socket.poll(0):
                while self._monitor.poll(0):
                    if recv_monitor_message(self._monitor)["event"] == zmq.EVENT_DISCONNECTED:
                        self._quit("the master is gone")
                return False
            frame = self._socket.recv()
            if frame[:1] == frames.ADMIT:
                self._start_worker(frame[1:])
            elif frame[:1] == frames.DATA and self._worker:
                self._was_released |= frame.startswith(_BYE)
                self._worker.send(frame[1:])
            elif frame[:1] == frames.END:
                self._quit(frame[1:].decode(errors="replace"))
        return True

    def _start_worker(self, body: bytes) -> None:
        line, _, payload = body.partition(b"\n")
        admit: AdmitPeer = protocol.decode(line)
        self._grace = admit["grace"]
        argv = [sys.executable, *python_arguments("worker", payload), admit["mark"]]
        os.environ.pop(TOKEN, None)
        self._worker = Link(self._loop, argv, payload, admit["greeting"].encode(), self._outbox.add_line, self._on_end)
        self._worker.start()
        self._say(f"joined the run as {admit['name']}")

    def _leave(self, how: bytes) -> None:
        if self._worker is None:
            self._quit("it was interrupted")
        elif how not in self._leave_requests:
            self._leave_requests.add(how)
            self._outbox.add(how)
            if how == frames.DRAIN:
                self._say("leaving once the tasks here are done (Ctrl-C again hands them back now)")
            else:
                self._loop.call_later(self._grace + _RELEASE_PATIENCE, lambda: self._quit("the master does not answer"))

    def _quit(self, cause: str) -> None:
        if self._worker:
            self._worker.drop(cause)  # the link then calls `_on_end`
        else:
            self._on_end(cause)

    def _on_end(self, cause: str) -> None:
        self._end = cause
