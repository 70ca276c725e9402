"""The caps on what joiners may take, each lowered so that it is soon reached. The test is the listener's master."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import zmq

from pwflow.cluster.launchers import ticket as frames
from pwflow.cluster.launchers.ticket import read_ticket
from tests.testbed.waiting import wait_for

OFFER = frames.KNOCK + b'{"name": "guest"}'
CONNECTIONS = 40
DOOR = f"""
from pwflow.hosts.joining import door
door.MOST_PEERS, door._MOST_CONNECTIONS, door._MOST_UNREAD = 2, {CONNECTIONS}, 1 << 20
door.main()
"""
MASTER = """
import sys
from pwflow.cli.main import main
from pwflow.master.supply import reception
reception._MOST_JOINS = 1
del sys.argv[0]
main()
"""


@pytest.fixture
def knock(project):
    context, peers = zmq.Context(), []

    def knock(path="ticket"):
        ticket = read_ticket(str(project / path))
        peers.append(peer := context.socket(zmq.DEALER))
        peer.rcvtimeo, peer.rcvhwm = 30_000, 1
        peer.curve_serverkey, peer.curve_secretkey = ticket.master_key.encode(), ticket.secret_key.encode()
        peer.curve_publickey = zmq.curve_public(ticket.secret_key.encode())
        peer.connect(f"tcp://127.0.0.1:{ticket.port}")
        peer.send(OFFER)
        return peer

    yield knock
    context.destroy(0)


@pytest.fixture
def door(project):
    argv = [sys.executable, "-c", DOOR, "127.0.0.1:0", project / "ticket", "witness"]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as door:
        door.port = heard(door)["port"]
        yield door
        door.kill()


def heard(door):
    return json.loads(door.stdout.readline()[2:])


def test_one_joiner_too_many_is_turned_away_until_another_has_left(door, knock):
    first, _ = knock(), knock()
    assert [heard(door)["op"], heard(door)["op"]] == ["knock", "knock"]
    assert knock().recv().startswith(frames.END + b"the master takes 2 joiners")
    first.send(frames.END)
    assert heard(door)["op"] == "closed"
    knock()
    assert heard(door)["op"] == "knock"


def test_a_joiner_that_reads_nothing_is_dropped(door, knock):
    knock()
    number = heard(door)["peer"]
    for _ in range(320):  # more than the kernel's buffers hold
        door.stdin.write(b"%d %s\n" % (number, b"x" * 100_000))
    door.stdin.flush()
    assert heard(door) == {"op": "closed", "peer": number, "cause": "it does not read what it is sent"}


def test_connections_beyond_the_cap_wait_and_the_listener_outlives_them(door, knock):
    listener = psutil.Process(door.pid)
    with ExitStack() as stack:
        for _ in range(2 * CONNECTIONS):
            stack.enter_context(socket.create_connection(("127.0.0.1", door.port), 30))
        wait_for(lambda: listener.num_fds() == CONNECTIONS)
    knock()
    assert heard(door)["op"] == "knock"


def test_a_run_takes_only_so_many_joiners_in_all(project, knock):
    project.write("hosts.yml", "hosts: []")
    project.workflow('task("default", [], "true")')
    project.start("--listen", "--listen-on", "127.0.0.1", "-j", "hosts.yml", prefix=[sys.executable, "-c", MASTER])
    project.await_file(".pwflow/ticket")
    first = knock(".pwflow/ticket")
    assert first.recv()[:1] == frames.ADMIT
    first.send(frames.END)
    late = knock(".pwflow/ticket")
    assert b"have joined this run already" in next(frame for frame in iter(late.recv, b"") if frame != frames.PING)
