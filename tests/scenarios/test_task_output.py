"""What tasks print: whole lines, any bytes, any amount."""

import os
import random
import subprocess
import sys
from collections import Counter

import pytest

from tests.scenarios.memory import REPORT_PEAK, peak_mib

DRIBBLE = """
import os, sys
for line in range(20):
    for piece in (b"<", *[sys.argv[1].encode() * 1500] * 4, b">\\n"):
        os.write(1, piece.lower())
        os.write(2, piece.upper())
        os.sched_yield()
"""


@pytest.fixture(params=["local", "ssh"])
def hosts(request, project):
    """The value for -j: four cores here, or on two hosts of which one is behind a branch."""
    if request.param == "local":
        return 4
    entries = ["node1 2", {"name": "node2", "cores": 2, "branch": "node3"}]
    return request.getfixturevalue("ssh_hosts").write_hosts(project.path, entries)


def test_lines_are_never_mixed_and_the_streams_stay_apart(project, hosts):
    project.write("dribble.py", DRIBBLE)
    project.workflow(f"""
        meet = "touch {{task}}.here; until [ $(ls *.here | wc -l) = 4 ]; do sleep 0.01; done; "
        task("default", [task(name, [], meet + "{sys.executable} -S dribble.py {{task}}") for name in "abcd"])
    """)
    run = project.run("-s", "-j", hosts)
    assert Counter(run.out.splitlines()) == {f"<{name * 6000}>": 20 for name in "abcd"}
    assert Counter(run.err.splitlines()) == {f"<{name * 6000}>": 20 for name in "ABCD"}


def test_any_bytes_arrive_unchanged(project, hosts):
    data = random.Random(0).randbytes(3_000_000) + b"\r\n\0no newline\xff"
    (project / "data").write_bytes(data)
    project.workflow('task("default", [], "cat data; cat data >&2")')
    run = project.run("-s", "-j", hosts)
    assert os.fsencode(run.out) == os.fsencode(run.err) == data


def test_an_open_line_is_ended_before_anything_else_is_shown(project):
    project.workflow("""
        task("first", [], "printf out; printf err >&2")

        @task("default", "first")
        def last(t):
            print("python", end="")
    """)
    assert project.run("-s", stderr=subprocess.STDOUT).out == "out\nerr\npython"


def test_endless_output_with_no_newline_takes_no_memory_and_stops_nothing(project, ssh_hosts):
    """The flood lasts until other tasks on its host are done, and for longer than a silent host is trusted."""
    project.workflow(
        REPORT_PEAK
        + """
flood = "head -c 300M /dev/zero; until [ -e 20.step ] && [ $SECONDS -gt 6 ]; do head -c 5M /dev/zero; sleep 0.1; done"
task("flood", [], "touch flooding; " + flood + "; cat /proc/$PPID/status > worker")
file("0.step", [], "until [ -e flooding ]; do sleep 0.01; done; touch {output}")
rule("{n}.step", lambda w: f"{int(w.n) - 1}.step", "echo step >&2; touch {output}")
task("default", ["flood", "20.step"])
"""
    )
    hosts = ssh_hosts.write_hosts(project.path, ["node1 2"])
    run = project.start("-s", "-j", hosts, "--heartbeat", "1", stdout=subprocess.PIPE)
    with run.process.stdout as pipe:
        size = sum(map(len, iter(lambda: pipe.read1(1 << 20), b"")))
    run.wait()
    assert size >= 300 << 20
    assert size % (5 << 20) == 0
    assert run.err == "step\n" * 20
    assert peak_mib(project) < 80
    assert peak_mib(project, "worker") < 60
