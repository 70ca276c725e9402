"""Hosts and branches that are cut off, freeze, die and come back."""

import signal
from itertools import pairwise

import pytest

from tests.scenarios.harm import (
    QUICK,
    WHOLE,
    await_gone,
    await_writer,
    finish,
    is_paused,
    kill_together,
    slow_workflow,
    stale_folders,
    writers,
)
from tests.testbed.roles import by_role, send
from tests.testbed.waiting import wait_for


@pytest.fixture
def start(project, netns_hosts):
    def start(entries, *args):
        hosts_file = netns_hosts.write_hosts(project.scratch, entries)
        return project.start("-j", hosts_file, "--retry", 0, *args, prefix=netns_hosts.prefix())

    return start


def tasks_on(hosts, name):
    return by_role(hosts.processes(name))["task"]


def test_a_host_that_is_cut_off_pauses_its_task_and_kills_it_when_it_is_back(project, netns_hosts, start):
    slow_workflow(project)
    run = start(["node1 1", "node2 1"], *QUICK)
    first = await_writer(project)
    netns_hosts.cut(first)
    second = await_writer(project, 2)
    old = tasks_on(netns_hosts, first)
    assert is_paused(old)
    netns_hosts.restore(first)
    await_gone(old)
    wait_for(lambda: run.events("host_up", host=first, again=True), "the host to rejoin")
    finish(project, run)
    assert writers(project) == [first, second]
    assert f"{first} is lost: no sign of life" in run.err
    project.await_no_processes()


def test_a_host_without_proc_still_pauses_its_tasks_and_waits_for_background_writers(project, netns_hosts, start):
    slow_workflow(project, "bash writer {output} &")
    for name in ("node1", "node2"):
        netns_hosts.run(name, "mount", "-t", "tmpfs", "tmpfs", "/proc")
    run = start(["node1 1", "node2 1"], *QUICK)
    first = await_writer(project)
    netns_hosts.cut(first)
    await_writer(project, 2)
    finish(project, run)
    assert len(writers(project)) == 2
    netns_hosts.restore(first)
    project.await_no_processes()


def test_a_result_that_comes_late_is_refused(project, netns_hosts, start):
    slow_workflow(project, "bash writer {output}; echo $PWFLOW_HOST >> {output}")
    run = start(["node1 1", "node2 1"], *QUICK)
    first = await_writer(project)
    netns_hosts.cut(first)
    project.write("go")
    project.await_file("out", first)
    (project / "go").unlink()
    second = await_writer(project, 2)
    netns_hosts.restore(first)
    wait_for(lambda: run.events("host_up", host=first, again=True), "the host to rejoin")
    project.write("go")
    ends = [(event["host"], event["cause"]) for event in run.wait().events("attempt_ended")]
    assert ends == [(first, "lost"), (second, "ok")]
    assert project.read("out") == f"{WHOLE}{second}\n"


def test_atomic_protects_an_output_from_a_host_that_freezes_and_thaws(project, netns_hosts, start):
    slow_workflow(project, "bash writer {output} || true; mkdir -p late; touch late/$PWFLOW_HOST", "atomic=True")
    run = start(["node1 1", "node2 1"], *QUICK)
    first = await_writer(project)
    netns_hosts.freeze(first)
    await_writer(project, 2)
    finish(project, run)
    send(tasks_on(netns_hosts, first), signal.SIGCONT)  # the worst order: the task wakes before its watchdog
    project.await_file(f"late/{first}")
    netns_hosts.thaw(first)
    project.await_no_processes()
    assert project.read("out") == WHOLE
    assert stale_folders(project) == []
    assert project.run().started == []


def test_no_run_succeeds_with_what_was_made_from_a_late_write_by_a_thawed_host(project, netns_hosts, start):
    slow_workflow(project)
    project.append("""
file("held", "out", "touch waiting; until [ -e spoilt ]; do sleep 0.05; done; touch {output}")
file("copy", "out", "cp {input} {output}", after="held")
task("default", "copy")""")
    run = start(["node1 1", "node2 1"], *QUICK)
    first = await_writer(project)
    netns_hosts.freeze(first)
    await_writer(project, 2)
    project.write("go")
    project.await_file("waiting")
    send(tasks_on(netns_hosts, first), signal.SIGCONT)
    project.await_file("out", "second\nsecond")
    project.write("spoilt")
    assert "out changed after it was made" in run.wait(2).err
    netns_hosts.thaw(first)
    project.run()
    assert project.read("copy") == WHOLE


def test_a_late_write_by_a_thawed_host_is_found_by_the_next_run(project, netns_hosts, start):
    slow_workflow(project)
    run = start(["node1 1", "node2 1"], *QUICK)
    first = await_writer(project)
    netns_hosts.freeze(first)
    await_writer(project, 2)
    finish(project, run)
    send(tasks_on(netns_hosts, first), signal.SIGCONT)
    project.await_file("out", "second\nsecond")
    assert project.run("-n").reasons == {"out": "its output out was altered"}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_the_tasks_behind_a_lost_branch_move(project, netns_hosts, start, number):
    slow_workflow(project)
    netns_hosts.kill("node3")
    run = start([{"name": "node1", "branch": "node2", "cores": 1}, "node3 1"], *QUICK)
    assert await_writer(project) == "node1"
    netns_hosts.boot("node3")
    if number == signal.SIGKILL:
        netns_hosts.kill("node2")
    else:
        netns_hosts.freeze("node2")
    await_writer(project, 2)
    finish(project, run)
    assert writers(project) == ["node1", "node3"]
    assert "its branch on node2 is gone" in run.err


def test_losing_every_host_is_a_clear_failure_and_the_same_command_resumes(project, netns_hosts, start):
    slow_workflow(project)
    entries = ["node1 1", "node2 1"]
    run = start(entries, "-k", *QUICK)
    await_writer(project)
    for name in ("node1", "node2"):
        netns_hosts.kill(name)
    cause = run.wait(2).err.partition("no host is left to run tasks on")[2]
    assert "node1: " in cause and "node2: " in cause
    netns_hosts.boot("node1")
    project.write("go")
    finish(project, start(entries, "-k", *QUICK))


def test_a_reservation_ends_with_its_host(project, netns_hosts, start):
    project.workflow("""
        HOLD = "touch {task}.began; until [ -e go ]; do sleep 0.05; done; touch {output}"
        file("blocker", [], HOLD, allow="node1")
        file("gate", [], "until [ -e blocker.began ]; do sleep 0.05; done; touch {output}", allow="node2")
        file("wide", "gate", "touch {output}", cores=2, reserve=True, priority=1)
        file("narrow", "gate", "touch {output}", allow="node1")
        file("elsewhere", "gate", "touch {output}", allow="node2")
        task("default", ["blocker", "wide", "narrow", "elsewhere"])
    """)
    netns_hosts.kill("node3")
    run = start(["node1 2", "node2 1", "node3 2"], *QUICK)
    wait_for(lambda: "elsewhere" in run.ran, "the wide task to hold node1 back")
    assert "narrow" not in run.started
    netns_hosts.boot("node3")
    netns_hosts.kill("node1")
    wait_for(lambda: run.events("attempt_ended", task="wide", host="node3", cause="ok"), "the wide task to move")
    netns_hosts.boot("node1")
    project.await_file("narrow")  # beside the blocker, on the core that was held back
    project.write("go")
    run.wait()


def test_a_lost_host_is_tried_with_growing_pauses_and_rejoins(project, netns_hosts, start):
    slow_workflow(project, properties="allow='node1'")
    run = start(["node1 1", "node2 1"])
    await_writer(project)
    wait_for(lambda: run.events("host_up", host="node2"), "node2")
    netns_hosts.kill("node2")
    wait_for(lambda: len(run.events("host_lost", host="node2")) >= 4, "three more logins")
    times = [event["time"] for event in run.events("host_lost", host="node2")][:4]
    assert all(b - a > least for (a, b), least in zip(pairwise(times), (0.45, 0.95, 1.95), strict=True))
    netns_hosts.boot("node2")
    wait_for(lambda: run.events("host_up", host="node2", again=True), "the host to rejoin")
    finish(project, run)
    assert run.err.count("node2 is lost") == run.err.count("node2 answers, and joins the run") == 1


def test_a_task_that_takes_its_host_down_does_not_visit_them_all(project, netns_hosts, start):
    slow_workflow(project)
    project.append("file('other', [], 'touch {output}')")
    run = start(["node1 1", "node2 1", "node3 1"], "-k", *QUICK, "out", "other")
    wait_for(lambda: len(run.events("host_up")) == 3, "every host")
    for number in (1, 2):
        netns_hosts.kill(await_writer(project, number))
    assert "it may be what brings them down" in run.wait(2).err
    assert (len(writers(project)), run.ran) == (2, ["other"])


def test_losing_a_host_uses_up_no_retry(project, netns_hosts, start):
    slow_workflow(project, "bash writer {output}; [ $PWFLOW_ATTEMPT -ge 3 ]", "retry=1")
    run = start(["node1 1"])
    await_writer(project)
    kill_together(by_role(netns_hosts.processes("node1"))["worker"])
    await_writer(project, 2)
    finish(project, run)
    assert [event["cause"] for event in run.events("attempt_ended")] == ["lost", "exit", "ok"]
