"""Ctrl-C, TERM, HUP and Ctrl-Z, and a standard output that nobody reads."""

import os
import signal
import subprocess
import time

import psutil
import pytest

from tests.scenarios.harm import QUICK, await_writer, finish, is_paused, roles, slow_workflow, stale_folders, writers
from tests.testbed.roles import by_role
from tests.testbed.waiting import wait_for

STUBBORN = """
import signal, time
IDLE = "while :; do sleep 0.1; done"
DEAF = "bash -c 'trap \\"\\" TERM; touch {task}.ready; " + IDLE + "'"

file("deaf", [], "echo half > {output}; (" + DEAF + " & wait) & wait")
file("apart", [], "setsid " + DEAF + " & wait")
file("saver", [], "trap 'sleep 2; touch saver.saved; exit 0' TERM; echo half > {output}; touch saver.ready; " + IDLE)

@file("python")
def python(t):
    def save(*_):
        open("python.saved", "w").close()
        raise SystemExit(1)
    signal.signal(signal.SIGTERM, save)
    open("python.ready", "w").close()
    time.sleep(600)

file("later", "saver", "touch {output}")
task("default", ["deaf", "apart", "later", "python"])
"""


def hosts_for(project, request, where):
    if where == "local":
        return 4
    entries = [{"name": "node1"}, {"name": "node2", "branch": "node3"}]
    return request.getfixturevalue("ssh_hosts").write_hosts(project.scratch, entries, cores=2)


def start_stubborn(project, *args):
    project.workflow(STUBBORN)
    run = project.start(*args)
    wait_for(lambda: len(list(project.path.glob("*.ready"))) == 4, "the tasks to start", timeout=60)
    return run


@pytest.mark.parametrize(
    ("where", "number"),
    [("local", signal.SIGINT), ("ssh", signal.SIGTERM), ("local", signal.SIGHUP)],
)
def test_tasks_get_term_then_time_to_save_then_kill(project, request, where, number):
    run = start_stubborn(project, "-j", hosts_for(project, request, where), "--grace", 4)
    os.killpg(run.process.pid, number)
    if number != signal.SIGINT:
        wait_for(lambda: "interrupted" in run.err)
        os.killpg(run.process.pid, number)  # as a closing terminal and batch systems do
    run.wait(128 + number)
    assert roles(project)["task"] == []
    assert {"saver.saved", "python.saved", "saver._fail_", "deaf._fail_"} <= set(project.files())
    assert not {"saver", "deaf", "later"} & set(project.files())
    assert stale_folders(project) == []
    project.await_no_processes()


@pytest.mark.parametrize("where", ["local", "ssh"])
def test_a_second_ctrl_c_skips_the_wait(project, request, where):
    run = start_stubborn(project, "-j", hosts_for(project, request, where), "--grace", "1h")
    os.killpg(run.process.pid, signal.SIGINT)
    project.await_file("python.saved")
    assert run.process.poll() is None
    os.killpg(run.process.pid, signal.SIGINT)
    run.wait(130)
    assert roles(project)["task"] == []
    project.await_no_processes()


def test_ctrl_c_does_not_wait_for_a_host_that_is_cut_off(project, netns_hosts):
    slow_workflow(project)
    hosts_file = netns_hosts.write_hosts(project.scratch, ["node1 1"])
    run = project.start("-j", hosts_file, "--heartbeat", "1h", "--grace", 0, prefix=netns_hosts.prefix())
    await_writer(project)
    netns_hosts.cut("node1")
    by_role(netns_hosts.processes("head"))["master"][0].send_signal(signal.SIGINT)
    run.wait(130)
    netns_hosts.restore("node1")
    project.await_no_processes()


def test_under_nohup_a_hangup_changes_nothing(project):
    slow_workflow(project)
    run = project.start(prefix=["nohup"])
    await_writer(project)
    run.process.send_signal(signal.SIGHUP)
    finish(project, run)


@pytest.mark.parametrize(("where", "number"), [("local", signal.SIGTSTP), ("branch", signal.SIGSTOP)])
def test_a_master_that_was_stopped_beyond_the_lease_loses_no_work(project, request, where, number):
    slow_workflow(project, properties="timeout=4")
    project.append("file('brief', [], 'sleep 0.5; touch {output}')")
    hosts = 2
    if where == "branch":
        entry = {"name": "node1", "branch": "node2", "cores": 2}
        hosts = request.getfixturevalue("ssh_hosts").write_hosts(project.scratch, [entry])
    # Ctrl-Z does nothing to a process group that no shell could bring back, so this one stays in our session.
    run = project.start("-j", hosts, *QUICK, "out", "brief", start_new_session=False, preexec_fn=os.setpgrp)
    await_writer(project)
    os.killpg(run.process.pid, number)
    stopped_at = time.monotonic()
    wait_for(lambda: psutil.Process(run.process.pid).status() == psutil.STATUS_STOPPED, "the master to stop")
    wait_for(lambda: is_paused(roles(project)["task"]), "the task to be paused")
    wait_for(lambda: time.monotonic() > stopped_at + 4, "the task's timeout, and that for a silent host, to pass")
    project.write("go")
    os.killpg(run.process.pid, signal.SIGCONT)
    finish(project, run)
    assert sorted(run.started) == run.ran == ["brief", "out"]
    assert (len(writers(project)), run.events("host_lost")) == (1, [])


LOUD = """
file("loud", [], "head -c 3000000 /dev/zero | tr '\\\\0' '\\\\n'; touch {output}")
file("quiet", [], "sleep 3.5; touch {output}")
task("default", ["loud", "quiet"])
"""


def test_a_closed_pipe_loses_no_work(project):
    project.workflow(LOUD.replace("sleep 3.5", "echo more"))
    run = project.start("-j2", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    run.process.stdout.close()
    assert run.wait().ran == ["loud", "quiet"]


def test_an_unread_pipe_holds_up_only_the_task_that_prints(project):
    project.workflow(LOUD)
    run = project.start("-j2", *QUICK, stdout=subprocess.PIPE)
    with run.process.stdout as pipe:
        wait_for(lambda: run.ran == ["quiet"], "the quiet task, which outlasts the lease, to be recorded")
        assert len(pipe.read()) == 3_000_000
    assert sorted(run.wait().started) == run.ran == ["loud", "quiet"]


def test_ctrl_c_ends_a_run_whose_output_is_not_read(project):
    project.workflow("file('out', [], 'touch started; yes')")
    run = project.start(stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    with run.process.stdout as pipe:
        while pipe.readline() != b"y\n":
            pass
        run.process.send_signal(signal.SIGINT)
        run.wait(130)
    project.await_no_processes()
