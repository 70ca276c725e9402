"""Whatever a worker says of software, the master keeps its head and its memory."""

import pytest

from tests.scenarios.memory import REPORT_PEAK, peak_mib
from tests.scenarios.misbehaving import start
from tests.software.workflows import ONE

BEGIN = """
hello()
def until(do):
    return next(message for message in map(json.loads, sys.stdin.buffer) if message.get("do") == do)
outfit = until("learn")
key = outfit["software"]["digest"] + "-00000000"
def say(what, text="", errand=outfit["id"], store="here"):
    send("software", errand=errand, say=what, text=text, key=key, store=store)
def packing():
    say("have")
    return until("pack")["build_request"]
"""
FLOODS = {
    "failures": 'for n in range(1, 10**6): say("want", str(n)); say("failed", "x" * 10_000)',
    "builds": 'while True: say("want", "1"); say("failed")',
    "empty pieces": 'errand = packing()\nwhile True: say("piece", "", errand)',
    "packing again": 'errand = packing()\nwhile True: say("lost", "", errand)',
    "unread pieces": """
errand = packing()
say("piece", "AAAA" * 1_000_000, errand); say("done", "", errand)
say("want", "1", store="there"); until("restore")
for _ in range(50): say("more")""",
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
