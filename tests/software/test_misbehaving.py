"""Whatever a worker says of software, the master keeps its head and its memory."""

import pytest

from tests.checkout import CHECKOUT
from tests.scenarios.memory import REPORT_PEAK, peak_mib
from tests.scenarios.misbehaving import stand_in, start
from tests.software.workflows import ONE
from tests.testbed.waiting import wait_for

BEGIN = """
hello()
def until(do):
    return next(message for message in map(json.loads, sys.stdin.buffer) if message.get("do") == do)
definition = until("learn")
key = definition["software"]["digest"] + "-00000000"
def want(number):
    send("software_want", request=definition["id"], key=key, store="here", number=number, spool="spool")
def fail(problem="", request=definition["id"]):
    send("software_failed", request=request, problem=problem)
def packing():
    send("software_have", request=definition["id"], key=key, store="here")
    return until("pack")["request"]
"""
FLOODS = {
    "failures": 'for n in range(1, 10**6): want(n); fail("x" * 10_000)',
    "builds": "while True: want(1); fail()",
    "no bundle": 'request = packing()\nwhile True: send("software_packed", request=request, path="", size=0)',
    "packing again": 'request = packing()\nwhile True: fail("", request)',
}


@pytest.mark.parametrize("flood", FLOODS)
def test_a_flood_costs_the_connection(project, kit, flood):
    project.workflow(REPORT_PEAK + ONE)
    run = start(project, BEGIN + FLOODS[flood], "--software-cache", "cache").wait()
    [lost] = run.events("host_lost")
    assert "its worker sent" in lost["cause"]
    assert project.read("out") == "first\n"
    assert peak_mib(project) < 120
    assert len(run.events()) < 60


OVER_SSH = f"""
import base64
sys.path.insert(0, {str(CHECKOUT)!r})
from pwflow.remote.files.transfer import _entry
write(b"pwflow:send\\n")
sys.stdin.buffer.read(int(" ".join(sys.argv).partition(".read(")[2].partition(")")[0]))
"""
A_FOLDER = """
send("software_packed", request=packing(), path="spool/bundle", size=1)
stream = b"".join(_entry([0, "directory", "", 0o755, 1, 0]))
send("piece", id=until("read")["id"], data=base64.b64encode(stream).decode(), last=True, problem="")
"""


def test_only_a_file_is_taken_for_a_bundle(project, kit, ssh_hosts):
    """The master would follow the links in a folder when it passes that on."""
    project.workflow(ONE)
    python = stand_in(project, OVER_SSH + BEGIN + A_FOLDER)
    hosts = ssh_hosts.write_hosts(project.scratch, ["node1"], python=python)
    run = project.start("-j", hosts, "--software-cache", "cache")
    [warning] = wait_for(lambda: run.events("warning"), "the bundle to be refused")
    assert warning["text"] == "cannot make a bundle of kit: its host sent something other than a file"
    assert list(project.path.glob("cache/*")) == []
