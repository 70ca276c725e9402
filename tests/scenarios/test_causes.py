"""Each way in which a task fails has its own message, and only a lack of memory earns more of it."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.testbed.waiting import wait_for


@pytest.fixture
def cgroup(project):
    """A memory cgroup inside the tests' own, so that every limit on that still binds. Gives its file for the limit."""
    own = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    if "memory" in own:
        parent, limit = f"/sys/fs/cgroup/memory{own['memory']}", "memory.limit_in_bytes"
    else:
        parent, limit = f"/sys/fs/cgroup{own.get('', '')}", "memory.max"
    folder = Path(parent, f"pwflow-test-{os.urandom(4).hex()}")
    wanted = "needs to make a memory cgroup: run as root, with cgroup v1 or a delegated v2 tree"
    try:
        folder.mkdir()
    except OSError:
        pytest.skip(wanted)
    try:
        if not (folder / limit).exists():
            pytest.skip(wanted)
        for name in ("memory.swappiness", "memory.swap.max"):
            if (folder / name).exists():
                (folder / name).write_text("0")
        yield folder / limit
    finally:
        project.close()
        wait_for(lambda: not (folder / "cgroup.procs").read_text(), "the cgroup to empty")
        folder.rmdir()


def test_four_failures_have_four_messages_and_only_one_gets_more_memory(project, ssh_hosts, cgroup):
    project.write(
        "hog",
        f"""
        echo $(($1 << 20)) > {cgroup}
        echo $$ > {cgroup.with_name("cgroup.procs")}
        exec {sys.executable} -S -c 'b"x" * (90 << 20)'
        """,
    )
    project.workflow("""
        note = "echo {mem_mb} >> {task}.mem; "
        file("hungry", [], note + "bash hog {mem_mb}; touch {output}", mem="32M", retry=2)
        file("slow", [], note + "sleep 100", mem="32M", timeout="1s")
        file("wrong", [], note + "exit 1", mem="32M")
        file("idle", [], note + "true", mem="32M")
        task("default", ["hungry", "slow", "wrong", "idle"])
    """)
    run = project.run("-j", ssh_hosts.write_hosts(project.path, ["node1 4"]), "-k", "--retry", "1", status=2)
    assert dict(re.findall(r"(\w+) failed on node1, and will be tried again: (.*)", run.err)) == {
        "hungry": "it was killed for using too much memory (mem=64M)",
        "slow": "it timed out after 1s",
        "wrong": "exit status 1",
        "idle": "it ended with status 0, but its output idle is missing",
    }
    assert run.ran == ["hungry"]
    assert project.read("hungry.mem").split() == ["32", "64", "128"]
    for name in ("slow", "wrong", "idle"):
        assert project.read(f"{name}.mem").split() == ["32", "32"]


def test_a_python_action_that_is_refused_memory_gets_more(project):
    project.workflow("""
        import resource

        @file("out", mem="300M", retry=1)
        def out(t):
            resource.setrlimit(resource.RLIMIT_DATA, (t.mem_mb << 20, -1))
            open(t.output, "w").write(f"{len(bytes(400 << 20)) >> 20} in {t.mem_mb}")
    """)
    assert "it ran out of memory" in project.run().err
    assert project.read("out") == "400 in 600"


def test_a_failure_shows_task_place_host_cause_command_and_the_end_of_the_output(project):
    project.workflow('\n# two\nfile("a b", run="seq 1000; echo why >&2; touch {output}; exit 3")')
    report = project.run(status=2).err.partition("pwflow: a b failed\n")[2]
    rows = [
        "declared: Workflowfile:2",
        "host:     localhost",
        "cause:    exit status 3",
        "touch 'a b'; exit 3",
        "1000\n",
    ]
    assert [row for row in [*rows, "why\n"] if row not in report] == []
    assert " 900\n" not in report


def test_a_failure_over_ssh_shows_all_that_is_needed_to_mend_it(project, ssh_hosts):
    project.workflow('\n# a comment\nfile("out", [], "seq 100; nonesuch {output}")')
    run = project.run("-j", ssh_hosts.write_hosts(project.path, ["node2"]), status=2)
    report = run.err[run.err.index("pwflow: out failed") :]
    for part in ("Workflowfile:2", "node2", "127 (a program was not found)", "seq 100; nonesuch out", "not found\n"):
        assert part in report
    assert " 100\n" in report
    assert " 50\n" not in report


def test_a_python_failure_shows_the_users_traceback(project):
    project.workflow("""
        @file("a")
        def make(t):
            return 1 / 0
    """)
    error = project.run(status=2).err
    assert "cause:    ZeroDivisionError: division by zero" in error
    assert "return 1 / 0" in error
    assert "pwflow/remote" not in error


def test_a_broken_pipe_is_explained(project):
    project.workflow('file("a", run="yes | head -1 > {output}")')
    assert "exit status 141 (SIGPIPE" in project.run(status=2).err
