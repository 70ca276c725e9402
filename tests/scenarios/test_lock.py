"""The folder's lock: a live owner is named, a dead one is taken over, and looking never waits."""

import json
import re
import signal

import pytest

from tests.scenarios.harm import (
    QUICK,
    WHOLE,
    await_writer,
    finish,
    kill_together,
    roles,
    slow_workflow,
    stale_folders,
    writers,
)
from tests.testbed.roles import by_role
from tests.testbed.waiting import wait_for


def test_a_live_owner_is_named_and_can_be_looked_past(project):
    slow_workflow(project)
    owner = project.start()
    await_writer(project)
    for state in (signal.SIGSTOP, signal.SIGCONT):
        owner.process.send_signal(state)
        refusal = project.run("--clean", status=2).err
        assert re.search(rf"pid {owner.process.pid} on \S+, started [\d.]+ ?\w+ ago", refusal), refusal
    assert list(project.run("-n").reasons) == ["out"]
    project.run("-q", status=1)
    project.run("-T")
    finish(project, owner)
    assert len(writers(project)) == 1


def test_the_lock_needs_no_flock(project):
    project.write(
        "hooks/sitecustomize.py",
        "import fcntl, os\n"
        "def refuse(*_): raise OSError(38, 'Function not implemented')\n"
        "fcntl.flock = fcntl.lockf = os.lockf = os.link = refuse\n",
    )
    project.env["PYTHONPATH"] = str(project / "hooks")
    slow_workflow(project)
    owner = project.start()
    await_writer(project)
    second = project.start()
    wait_for(lambda: "out waits" in second.err, "the second run to wait")
    finish(project, owner)
    second.wait()


@pytest.mark.parametrize("mount", ["direct", "sshfs"])
def test_an_owner_on_another_host_is_named_while_it_lives_and_then_taken_over(project, netns_hosts, request, mount):
    slow_workflow(project)
    if mount == "sshfs":  # it passes no locks on, and shows only whole seconds
        request.getfixturevalue("sshfs")
        mounted = netns_hosts.cached_mount("node2", project.path, seconds=0)
        mounted.__enter__()
        request.addfinalizer(lambda: mounted.__exit__(None, None, None))
    owner = project.start(*QUICK, prefix=netns_hosts.prefix("node1"))
    await_writer(project)
    elsewhere = {"prefix": netns_hosts.prefix("node2")}
    assert re.search(r"pid \d+ on node1, started", project.run("--clean", status=2, **elsewhere).err)
    assert "waiting" not in project.run("-n", **elsewhere).err

    kill_together(by_role(netns_hosts.processes("node1"))["master"])
    owner.wait(None)
    heir = project.start(**elsewhere)
    await_writer(project, 2)
    finish(project, heir)
    assert len(writers(project)) == 2
    assert stale_folders(project) == []


def test_a_stopped_owner_that_was_taken_over_does_no_harm_when_it_wakes(project, netns_hosts):
    slow_workflow(project)
    owner = project.start(*QUICK, prefix=netns_hosts.prefix("node1"))
    await_writer(project)
    [master] = roles(project)["master"]
    master.suspend()
    heir = project.start(prefix=netns_hosts.prefix("node2"))
    await_writer(project, 2)
    master.resume()
    assert "another pwflow has taken over" in owner.wait(2).err
    finish(project, heir)
    assert len(writers(project)) == 2
    assert project.run().started == []


@pytest.mark.parametrize("where", ["one host", "several hosts", "behind a dead owner"])
def test_of_masters_that_race_exactly_one_runs_the_task(project, request, where):
    slow_workflow(project)
    prefixes = [()] * 3
    if where != "one host":
        hosts = request.getfixturevalue("netns_hosts")
        prefixes = [hosts.prefix(name) for name in hosts.names]
    if where == "behind a dead owner":  # all wait for its lock to age, and so reach for it at the same moment
        dead = project.start(*QUICK)
        await_writer(project)
        kill_together(project.processes())
        dead.wait(None)
        (project / "trace").unlink()
    runs = [project.start(*QUICK, prefix=prefix) for prefix in prefixes]
    wait_for(lambda: sum("out waits" in run.err for run in runs) == 2, "two masters to give way", timeout=60)
    project.write("go")
    assert [run.wait(None).status for run in runs] == [0, 0, 0]
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)


@pytest.mark.parametrize("damage", ["its pid is in use again", "it is empty"])
def test_the_lock_of_a_dead_owner_is_taken_over_even_if(project, damage):
    slow_workflow(project)
    dead = project.start()
    await_writer(project)
    kill_together(project.processes())
    dead.wait(None)
    [lock] = project.path.glob(".pwflow/lock.*")
    lock.write_text("" if damage == "it is empty" else json.dumps(json.loads(lock.read_text()) | {"pid": 1}))
    project.write("go")
    assert project.run().ran == ["out"]
    assert stale_folders(project) == []


def test_a_lock_of_another_format_is_named_and_left(project):
    slow_workflow(project)
    project.write(".pwflow/lock.future", '{"format": 3}')
    assert "lock.future is not a lock of this version" in project.run(status=2).err
    assert stale_folders(project) == [".pwflow/lock.future"]
