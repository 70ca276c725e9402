"""What a run that listens on loopback does with peers that lack the ticket, or have it and misbehave."""

import json
import socket
from contextlib import ExitStack, suppress

import psutil
import pytest
import zmq
from zmq.utils.monitor import recv_monitor_message

from pwflow.cluster.launchers import join_protocol as frames
from pwflow.cluster.launchers.join_protocol import read_ticket
from pwflow.cluster.launchers.listener import MOST_MEMORY
from pwflow.errors import PwflowError
from tests.testbed.waiting import wait_for

TICKET = ".pwflow/ticket"
OFFER = frames.OFFER + b'{"name": "guest"}'


class Listening:
    def __init__(self, project, context):
        project.write("hosts.yml", "hosts: []")
        project.workflow('file("made", [], "echo $PWFLOW_HOST > {output}")')
        self.run = project.start("--listen", "--listen-on", "127.0.0.1", "-j", "hosts.yml")
        project.await_file(TICKET)
        self.ticket = read_ticket(str(project / TICKET))
        self._project = project
        self._context = context

    def peer(self, secret_key):
        peer = self._context.socket(zmq.DEALER)
        peer.linger, peer.reconnect_ivl, peer.rcvtimeo, peer.sndtimeo, peer.sndhwm = 0, -1, 30_000, 30_000, 16
        if secret_key:
            peer.curve_serverkey = self.ticket.master_key.encode()
            peer.curve_secretkey, peer.curve_publickey = secret_key, zmq.curve_public(secret_key)
        monitor = peer.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        monitor.rcvtimeo = 30_000
        peer.connect(f"tcp://127.0.0.1:{self.ticket.port}")
        return peer, monitor

    def holder(self):
        return self.peer(self.ticket.secret_key.encode())[0]

    def still_works(self):
        self._project.run("--join", TICKET)
        assert self.run.wait().ran == ["made"]
        assert "guest" not in self._project.read("made")


@pytest.fixture
def listening(project):
    context = zmq.Context()
    yield Listening(project, context)
    context.destroy(0)


def last_words(peer):
    while (frame := peer.recv())[:1] != frames.END:
        pass
    return frame[1:].decode()


def test_nothing_is_accepted_without_the_ticket(listening):
    for key in (None, zmq.curve_keypair()[1]):  # no CURVE at all; the master's public key, but another secret
        peer, monitor = listening.peer(key)
        with suppress(zmq.Again):
            peer.send(OFFER, zmq.NOBLOCK)
        assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
        assert not peer.poll(0)
    with socket.create_connection(("127.0.0.1", listening.ticket.port), 30) as plain, suppress(ConnectionError):
        plain.sendall(OFFER * 100)
        assert len(b"".join(iter(lambda: plain.recv(100), b""))) <= 64  # ZeroMQ's greeting
    listening.still_works()
    assert "guest" not in listening.run.err and len(listening.run.events("host_up")) == 1


def test_the_same_offer_is_let_in_with_the_ticket(listening):
    peer = listening.holder()
    peer.send(OFFER)
    assert peer.recv()[:1] == frames.ADMIT


def test_connections_that_say_nothing_take_nothing_from_the_master(listening):
    master = psutil.Process(listening.run.process.pid)
    [listener] = master.children()
    with ExitStack() as stack:
        for _ in range(300):
            stack.enter_context(socket.create_connection(("127.0.0.1", listening.ticket.port), 30))
        wait_for(lambda: listener.num_fds() > 100)
        assert master.num_fds() < 50
        listening.still_works()


def test_a_holder_that_breaks_the_rules_is_dropped(listening):
    for offer in (b"[", b"[]", b'{"name": "a;b"}', b'{"name": "a", "cores": 0}', b'{"name": "a", "token": "x"}'):
        peer = listening.holder()
        peer.send(frames.OFFER + offer)
        assert "the master refuses it" in last_words(peer)
    endless = [frames.DATA + b"x" * frames.LARGEST_FRAME] * 513
    for sent, cause in (([frames.DATA + b"junk\n"], "not a message"), ([OFFER], "out of turn"), (endless, "limit")):
        peer = listening.holder()
        peer.send(OFFER)
        peer.recv()
        for frame in sent:
            peer.send(frame)
        assert cause in last_words(peer)
    peer, monitor = listening.peer(listening.ticket.secret_key.encode())
    peer.send(bytes(2 * frames.LARGEST_FRAME))
    assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
    listening.still_works()


def test_a_message_without_end_is_cut_off_by_the_listeners_memory_limit(listening):
    master = psutil.Process(listening.run.process.pid)
    [listener] = master.children()
    assert listener.rlimit(psutil.RLIMIT_DATA)[0] == MOST_MEMORY
    lower = listener.memory_info().data + (16 << 20)  # the real limit would take long to reach
    listener.rlimit(psutil.RLIMIT_DATA, (lower, lower))
    before = master.memory_info().rss
    peer, monitor = listening.peer(listening.ticket.secret_key.encode())
    peer.send_multipart([bytes(frames.LARGEST_FRAME)] * 4000)
    assert recv_monitor_message(monitor)["event"] == zmq.EVENT_DISCONNECTED
    assert master.memory_info().rss < before + (20 << 20)
    assert listening.run.process.poll() is None


def test_a_listener_that_dies_is_started_again_with_a_new_ticket(listening, project):
    [listener] = psutil.Process(listening.run.process.pid).children()
    wait_for(lambda: listening.run.events("listening"))
    listener.kill()
    wait_for(lambda: len(listening.run.events("listening")) == 2)
    assert read_ticket(str(project / TICKET)).secret_key != listening.ticket.secret_key
    listening.still_works()


def test_a_port_that_is_taken(project):
    project.workflow('task("default", [], "sleep 600")')
    with socket.create_server(("127.0.0.1", 0)) as taken:
        where = f"127.0.0.1:{taken.getsockname()[1]}"
        project.write("hosts.yml", "hosts: []")
        run = project.run("--listen", "--listen-on", where, "-j", "hosts.yml", status=2)
    assert f"cannot listen on {where}: Address already in use" in run.err


def test_damaged_tickets(listening, project):
    text = project.read(TICKET)
    changes = [{"port": "1"}, {"addresses": ["a b"]}, {"addresses": []}, {"secret_key": "short"}, {"witness": 1}]
    for damaged in ("", "[]", text[:80], *(json.dumps(json.loads(text) | change) for change in changes)):
        with pytest.raises(PwflowError, match="this is not a ticket"):
            read_ticket(str(project.write("copy", damaged)))
    project.write("copy", json.dumps(json.loads(text) | {"format": 1}))
    assert "another version" in project.run("--join", "copy", status=2).err
    (project / "copy").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    assert "other users can read copy" in project.run("--join", "copy").err
