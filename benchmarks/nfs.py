"""The slow scenarios on real NFS, versions 4.2 and 3: kills, locks and takeovers, for Workflowfiles and Makefiles.

    python -m benchmarks.nfs [pytest's arguments]

It needs what `tests/testbed/nfs.py` does, and also prints how long tasks take that alternate between two clients.
"""

import re
import sys
from functools import partial

import pytest

from tests.scenarios.harm import WHOLE, slow_workflow, writers
from tests.testbed import waiting

pytestmark = [pytest.mark.parametrize("nfs", ["vers=4.2", "vers=3"], indirect=True), pytest.mark.timeout(600)]
wait_for = partial(waiting.wait_for, timeout=150)
BEATS = ("--heartbeat", "4")  # the guests are too slow for less


def test_ten_tasks_on_one_client_and_on_alternating_ones(nfs, nfs_project, capsys):
    nfs_project.workflow("""
        hosts = param("hosts", [""])
        for n in range(10):
            file(f"s{n}", [f"s{n - 1}"] if n else [], "(cat /dev/null {input}; hostname) > {output}",
                 allow=hosts[n % 2])
    """)
    for hosts in ("node2,node1", "node2,node2", "node2,node1"):
        run = nfs_project.run("-j", "hosts.yml", "-B", f"hosts={hosts}", "s9", prefix=nfs.prefix("node1"))
        assert nfs_project.read("s9").split() == hosts.split(",") * 5
        ends = [event["time"] for event in run.events("attempt_ended", cause="ok")]
        with capsys.disabled():
            print(f"\n{hosts}: {(ends[-1] - ends[0]) / 9:.2f} s a task; {run.err.splitlines()[-1]}")


@pytest.fixture(params=["Workflowfile", "Makefile"])
def project(nfs_project, request):
    """`out` stays half written until there is a file `go`. `trace` tells who writes it."""
    slow_workflow(nfs_project)
    nfs_project.edit("[ -e go ]; do sleep 0.05", "ls | grep -qx go; do sleep 0.5", "writer")
    nfs_project.edit("$PWFLOW_HOST $PWFLOW_MARK", "$HOSTNAME $$", "writer")
    if request.param == "Makefile":
        (nfs_project / "Workflowfile").unlink()
        nfs_project.write("Makefile", "out:\n\tbash writer $@\n")
    return nfs_project


def start(nfs, project, master, *hosts):
    """Returns once the run writes `out`."""
    nfs.write_hosts(project.path, hosts, cores=1)
    before = len(writers(project))
    script = ["sh", "-c", 'echo $$ > /var/tmp/master; exec "$@"', "sh"]
    run = project.start("-j", "hosts.yml", *BEATS, prefix=nfs.prefix(master) + script)
    wait_for(lambda: len(writers(project)) > before or run.process.poll() is not None, "a writer")
    assert run.process.poll() is None, run.err
    return run


def finish(nfs, project, run, master):
    project.write("go")
    run.wait()
    assert (project.read("out"), len(writers(project))) == (WHOLE, 2), "two attempts, one after the other"
    project.run("-q", prefix=nfs.prefix(master))
    assert not [name for name in project.files() if ".nfs" in name]


def signal_master(nfs, host, name):
    nfs.shell(host, f"kill -{name} $(cat /var/tmp/master)")


def test_a_second_master_never_writes_beside_the_first(nfs, project):
    owner = start(nfs, project, "node1", "node1")
    nfs.write_hosts(project.path, ["node2 1"])
    second = project.start("-j", "hosts.yml", *BEATS, prefix=nfs.prefix("node2"))
    wait_for(lambda: re.search("another pwflow|waiting for", second.err), "the second master to meet the first")
    project.write("go")
    owner.wait()
    second.wait(None)
    assert (project.read("out"), writers(project)) == (WHOLE, ["node1"])


def test_a_killed_master_is_taken_over_from_the_other_client(nfs, project):
    owner = start(nfs, project, "node1", "node2")
    signal_master(nfs, "node1", "KILL")
    owner.wait(None)
    finish(nfs, project, start(nfs, project, "node2", "node1"), "node1")


def test_a_stopped_master_that_was_taken_over_does_no_harm_when_it_wakes(nfs, project):
    owner = start(nfs, project, "node1", "node1")
    nfs.shell("node1", "kill -STOP -- -$(cat /var/tmp/master)")
    heir = start(nfs, project, "node2", "node2")
    nfs.shell("node1", "kill -CONT -- -$(cat /var/tmp/master)")
    assert owner.wait(None).status != 0
    finish(nfs, project, heir, "node1")


def test_the_masters_machine_loses_power(nfs, project):
    start(nfs, project, "node1", "node1")
    nfs.kill("node1")
    try:
        finish(nfs, project, start(nfs, project, "node2", "node2"), "node2")
    finally:
        nfs.boot("node1")


@pytest.mark.parametrize("fault", ["kill", "cut"])
def test_a_hosts_task_is_redone_on_the_other_client(nfs, project, fault):
    late = project.write("late", f'until ls {project.path} | grep -qx trace; do sleep 1; done; exec python3 "$@"')
    run = start(nfs, project, "node1", "node2", {"name": "node1", "python": f"sh {late}"})
    assert writers(project) == ["node2"]
    getattr(nfs, fault)("node2")
    wait_for(lambda: len(writers(project)) == 2, "the second attempt")
    nfs.boot("node2") if fault == "kill" else nfs.restore("node2")
    project.write("go")
    run.wait()
    assert project.read("out") == WHOLE
    project.run("-q", prefix=nfs.prefix("node2"))


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-p", "tests.conftest", *sys.argv[1:]]))
