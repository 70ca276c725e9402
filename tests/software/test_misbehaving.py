"""Whatever a worker says of software, the master keeps its head and its memory."""

import pytest

from tests.scenarios.memory import REPORT_PEAK, peak_mib
from tests.scenarios.misbehaving import start
from tests.software.workflows import ONE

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
