"""The caps on what joiners may take, each lowered so that it is soon reached. The test is the listener's master."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import zmq

from pwflow.cluster.launchers import join_protocol as frames
from pwflow.cluster.launchers.join_protocol import read_ticket
from tests.testbed.waiting import wait_for

OFFER = frames.OFFER + b'{"name": "guest"}'
CONNECTIONS = 40
LISTENER = f"""
from pwflow.cluster.launchers import listener
listener.MOST_PEERS, listener._MOST_CONNECTIONS, listener._MOST_UNREAD = 2, {CONNECTIONS}, 1 << 20
listener.main()
"""
MASTER = """
import sys
from pwflow.cli.main import main
from pwflow.cluster import provisioning
provisioning._MOST_JOINS = 1
del sys.argv[0]
main()
"""


@pytest.fixture
def offer(project):
    context, peers = zmq.Context(), []

    def offer(path="ticket"):
        ticket = read_ticket(str(project / path))
        peers.append(peer := context.socket(zmq.DEALER))
        peer.rcvtimeo, peer.rcvhwm = 30_000, 1
        peer.curve_serverkey, peer.curve_secretkey = ticket.master_key.encode(), ticket.secret_key.encode()
        peer.curve_publickey = zmq.curve_public(ticket.secret_key.encode())
        peer.connect(f"tcp://127.0.0.1:{ticket.port}")
        peer.send(OFFER)
        return peer

    yield offer
    context.destroy(0)


@pytest.fixture
def listener(project):
    argv = [sys.executable, "-c", LISTENER, "127.0.0.1:0", project / "ticket", "witness"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
        listener.port = heard(listener)["port"]
        yield listener
        listener.kill()


def heard(listener):
    return json.loads(listener.stdout.readline()[2:])


def test_one_joiner_too_many_is_turned_away_until_another_has_left(listener, offer):
    first, _ = offer(), offer()
    assert [heard(listener)["op"], heard(listener)["op"]] == ["offer", "offer"]
    assert offer().recv().startswith(frames.END + b"the master takes 2 joiners")
    first.send(frames.END)
    assert heard(listener)["op"] == "closed"
    offer()
    assert heard(listener)["op"] == "offer"


def test_a_joiner_that_reads_nothing_is_dropped(listener, offer):
    offer()
    number = heard(listener)["peer"]
    for _ in range(320):  # more than the kernel's buffers hold
        listener.stdin.write(b"%d %s\n" % (number, b"x" * 100_000))
    listener.stdin.flush()
    assert heard(listener) == {"op": "closed", "peer": number, "cause": "it does not read what it is sent"}


def test_connections_beyond_the_cap_wait_and_the_listener_outlives_them(listener, offer):
    process = psutil.Process(listener.pid)
    with ExitStack() as stack:
        for _ in range(2 * CONNECTIONS):
            stack.enter_context(socket.create_connection(("127.0.0.1", listener.port), 30))
        wait_for(lambda: process.num_fds() == CONNECTIONS)
    offer()
    assert heard(listener)["op"] == "offer"


def test_a_run_takes_only_so_many_joiners_in_all(project, offer):
    project.write("hosts.yml", "hosts: []")
    project.workflow('task("default", [], "true")')
    project.start("--listen", "--listen-on", "127.0.0.1", "-j", "hosts.yml", prefix=[sys.executable, "-c", MASTER])
    project.await_file(".pwflow/ticket")
    first = offer(".pwflow/ticket")
    assert first.recv()[:1] == frames.ADMIT
    first.send(frames.END)
    late = offer(".pwflow/ticket")
    assert b"have joined this run already" in next(frame for frame in iter(late.recv, b"") if frame != frames.PING)
