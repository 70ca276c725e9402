"""Tasks outlive the master of a detached run, and the same command takes them over."""

import json
import os
import shutil
import signal
import time
from datetime import datetime

import pytest

from tests.checkout import CHECKOUT
from tests.scenarios.harm import WHOLE, await_gone, await_writer, roles, slow_workflow, stale_folders, writers
from tests.testbed.roles import command_of
from tests.testbed.waiting import wait_for
from tests.views.terminal import Terminal


def status(project, **options):
    return json.loads(project.run("--status", "--json", **options).out)


def kill_master(project, which=0):
    """A lock's pid may be of another pid namespace. A make comes first, and then its dispatcher and nested makes."""
    masters = [process for process in project.processes() if "--detach" in command_of(process)]
    sorted(masters, key=lambda process: (len(process.parents()), process.create_time(), process.pid))[which].kill()
    await_gone(masters)


def take_over(project, *flags, **options):
    heir = project.run("--detach", *flags, **options)
    wait_for(lambda: any("taken_from" in event for event in heir.events("attempt_started")), "the takeover", 90)
    return heir


def outlive_three_masters(project, *flags, logins=({}, {}, {}, {})):
    """The task of `slow_workflow` runs once, and so does its reader. `logins` are the options of each master."""
    if (project / "Workflowfile").exists():
        project.append("file('copy', 'out', 'cp {input} {output}')")
    project.run("--detach", "copy", *flags, **logins[0])
    await_writer(project)
    for login in logins[1:]:
        kill_master(project)
        heir = take_over(project, "copy", *flags, **login)
    project.write("go")
    project.run("--wait", **logins[-1])
    assert (project.read("copy"), len(writers(project)), heir.ran) == (WHOLE, 1, ["copy", "out"])
    assert project.run("-q", "copy", **logins[-1])
    project.await_no_processes()


@pytest.mark.parametrize("where", ["local", "ssh"])
def test_a_task_runs_once_although_its_master_is_killed_three_times(project, request, where):
    slow_workflow(project, properties="atomic=True" * (where == "ssh"))
    entries = [{"name": "node1", "branch": "node2", "cores": 2}]
    hosts = request.getfixturevalue("ssh_hosts").write_hosts(project.scratch, entries) if where == "ssh" else 2
    outlive_three_masters(project, "-j", hosts)
    assert stale_folders(project) == [] and not (project / ".pwflow/linger").exists()


def test_a_task_outlives_a_login_node_that_falls_silent(project, netns_hosts):
    slow_workflow(project)
    flags = ("-j", netns_hosts.write_hosts(project.scratch, [{"name": "node3", "cores": 1}]), "--heartbeat", 2)
    project.run("--detach", *flags, prefix=netns_hosts.prefix("node1"))
    await_writer(project)
    for process in netns_hosts.processes("node1"):  # no connection is closed
        if "sshd" not in process.name():
            process.suspend()
    elsewhere = {"prefix": netns_hosts.prefix("node2")}
    wait_for(lambda: status(project, **elsewhere)["state"] == "killed", "the master to count as gone", 60)
    take_over(project, *flags, **elsewhere)
    project.write("go")
    project.run("--wait", **elsewhere)
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)


GATED = """
import os, time
GATE = "echo {task} >> trace; until [ -e go ]; do sleep 0.05; done; echo done with {task}; "
def act(t):
    open("trace", "a").write("acted\\n")
    while not os.path.exists("go"):
        time.sleep(0.05)
    open(t.output[0], "w").write(os.environ["WORD"])
file("same", "source", GATE + "cp {input} {output}")
file("edited", [], GATE + "echo one > {output}")
file("fed", "food", GATE + "cp {input} {output}")
file("scripted", [], "echo {task} >> trace; bash script.sh > {output}")
file("acted", [], act)
file("dropped", [], GATE + "touch {output}")
task("named", run=GATE)
task("default", ["same", "edited", "fed", "scripted", "acted", "named", "dropped"])
"""


@pytest.mark.parametrize("when", ["running", "finished"])
def test_only_work_that_is_still_wanted_is_taken_over(project, when):
    project.workflow(GATED)
    script = "until [ -e go ]; do sleep 0.05; done; echo %s"
    for name, text in {"source": "one\n", "food": "one\n", "script.sh": script % "one"}.items():
        project.write(name, text)
    project.run("--detach", "-j7", env={"WORD": "one\n"})
    wait_for(lambda: len(status(project)["running"]) == 7 and (project / "trace").exists(), "all to start")
    wait_for(lambda: len(project.read("trace").split()) == 7)
    kill_master(project)
    assert len(status(project)["running"]) == 7
    assert "7 tasks still running" in project.run("--status").out
    assert "outlived their master" in project.run("--clean", status=2).err
    if when == "finished":
        project.write("go")
        project.await_no_processes()
        assert "7 tasks finished since" in project.run("--status").out
    project.edit("echo one", "echo two")
    project.edit(', "dropped"]', "]")
    project.write("food", "two\n")
    project.write("new.sh", script % "two").rename(project / "script.sh")
    heir = project.start("-j7", env={"WORD": "two\n"})
    wait_for(lambda: len(project.read("trace").split()) >= 10, "those that changed to start again", 60)
    wait_for(lambda: when == "finished" or "stopping dropped" in heir.err, "the one that is not wanted to be stopped")
    project.write("go")
    heir.wait()
    assert [project.read(name) for name in ("edited", "fed", "scripted", "acted")] == ["two\n"] * 4
    once = [name for name in project.read("trace").split() if project.read("trace").split().count(name) == 1]
    assert sorted(once) == ["dropped", "named", "same"]
    assert "done with same" in heir.out and "done with same" in project.run("--log", "same").out
    assert project.run("same", "edited", "fed", "scripted", "acted", env={"WORD": "two\n"}).started == []
    project.await_no_processes()


@pytest.mark.parametrize("how", ["cancel", "linger", "cancel the heir", "kill the worker"])
def test_tasks_that_have_outlived_their_master_can_be_ended(project, how):
    slow_workflow(project)
    project.run("--detach", *(("--linger", 1) if how == "linger" else ()))
    await_writer(project)
    kill_master(project)
    if how == "cancel the heir":
        take_over(project)
    if how == "kill the worker":
        roles(project)["worker"][0].kill()
    elif how != "linger":
        project.run("--cancel")
        assert not (project / "out").exists()
    project.await_no_processes()
    assert status(project)["running"] == []
    project.write("go")
    project.run()
    assert (project.read("out"), len(writers(project))) == (WHOLE, 2)


def test_an_heir_leaves_room_for_what_it_takes_over_and_reports_its_failure(project):
    slow_workflow(project, "bash writer {output}; exit 3", "priority=1")
    project.append("file('other', [], 'test -e go && touch {output}')\ntask('all', ['out', 'other'])")
    project.run("--detach", "-kj1", "all")
    await_writer(project)
    kill_master(project)
    heir = take_over(project, "-kj1", "all")
    wait_for(lambda: heir.events("host_up"), "its worker to start")
    project.write("go")
    assert "exit status 3" in project.run("--wait", status=2).err
    assert (heir.ran, len(writers(project))) == (["other"], 1)


@pytest.mark.parametrize("harm", ["deleted", "edited"])
def test_an_output_that_was_changed_while_no_master_was_there_is_redone(project, harm):
    slow_workflow(project)
    project.run("--detach")
    await_writer(project)
    kill_master(project)
    project.write("go")
    project.await_no_processes()
    (project / "out").unlink()
    if harm == "edited":
        project.write("out", "other")
    project.run()
    assert project.read("out") == WHOLE


def test_how_tells_when_a_task_ended_and_not_when_it_was_taken_over(project):
    slow_workflow(project)
    project.run("--detach")
    await_writer(project)
    kill_master(project)
    project.write("go")
    project.await_no_processes()
    ended_by = time.time()
    wait_for(lambda: time.time() > ended_by + 1, "another second")
    project.run()
    ended = json.loads(project.run("--how", "out", "--json").out)["tasks"][0]["ended"]
    assert datetime.fromisoformat(ended).timestamp() <= ended_by


def test_the_stored_sample_tells_what_finished_after_its_master_was_killed(project):
    shutil.copytree(CHECKOUT / "tests/fixtures/linger-1", project / ".pwflow")
    assert "1 task finished since: out" in project.run("--status").out


def test_another_command_leaves_them_alone(project):
    slow_workflow(project)
    project.append("file('other', [], 'touch {output}')")
    project.run("--detach")
    await_writer(project)
    kill_master(project)
    project.run("other")
    assert "1 task still running" in project.run("--status").out
    heir = project.start()
    project.write("go")
    heir.wait()
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)


def test_tasks_outlive_a_master_that_lost_its_terminal_and_whose_machine_shuts_down(project):
    slow_workflow(project)
    project.write("bin/systemctl", "#!/bin/sh\necho stopping\n").chmod(0o755)
    terminal = Terminal()
    run = project.start(**terminal.options(PATH=f"{project / 'bin'}:{os.environ['PATH']}"))
    await_writer(project)
    terminal.close()
    project.await_file(".pwflow/journal", '"worker"')
    run.process.terminate()
    run.wait(-signal.SIGKILL)
    take_over(project)
    project.write("go")
    project.run("--wait")
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)
