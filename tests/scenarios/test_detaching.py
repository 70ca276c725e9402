"""--detach, --wait and --cancel, and a terminal that goes away or stalls."""

import json
import os
import signal

import psutil
import pytest

from tests.scenarios.harm import QUICK, WHOLE, await_writer, slow_workflow, stale_folders, writers
from tests.testbed.waiting import wait_for
from tests.views.terminal import Terminal


def status(project, *args, **options):
    return json.loads(project.run("--status", "--json", *args, **options).out)


def slow_project(project, kind):
    slow_workflow(project)
    if kind != "Workflowfile":
        (project / "Workflowfile").unlink()
        project.write("Makefile", "out:\n\t@echo said; bash writer $@\n")
    project.write("hosts.yml", "hosts:\n  - {name: localhost, cores: 2}\n")
    return ("-j", "hosts.yml") if kind == "Makefile with hosts" else ()


KINDS = ["Workflowfile", "Makefile", "Makefile with hosts"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_detached_run_goes_on_and_is_waited_for(project, kind):
    flags = slow_project(project, kind)
    started = project.run("--detach", *flags)
    name = started.out.strip()
    now = status(project)
    assert (now["run"], now["state"], now["host"]) == (name, "running", os.uname().nodename)
    assert os.getsid(now["pid"]) == now["pid"]
    waiters = [project.start("--wait"), project.start("--watch"), project.start("--wait", "--run", name)]
    await_writer(project)
    project.write("go")
    for waiter in waiters:
        waiter.wait()
    assert project.read("out") == WHOLE
    project.run("--wait")
    if kind != "Workflowfile":
        assert project.read(started.err.split()[-1]) == "said\n"
    idle = project.run("--detach", *flags).out.split()[-1]
    project.run("--wait", "--run", idle)
    project.await_no_processes()
    assert stale_folders(project) == []


@pytest.mark.parametrize("kind", KINDS)
def test_cancel_stops_a_run_from_another_machine_as_ctrl_c_would(project, netns_hosts, kind):
    project.run("--detach", *slow_project(project, kind), prefix=netns_hosts.prefix("node1"))
    await_writer(project)
    elsewhere = {"prefix": netns_hosts.prefix("node2")}
    assert status(project, **elsewhere)["host"] == "node1"
    project.run("--cancel", **elsewhere)
    assert not (project / "out").exists()
    project.run("--wait", status=130, **elsewhere)
    assert "no run is going" in project.run("--cancel").err
    project.await_no_processes()


def test_refusals_come_before_detaching_and_failures_after(project):
    project.workflow("file('out', 'absent', 'touch {output}')\nfile('bad', [], 'echo oops; exit 3')")
    refused = project.run("--detach", "out", status=2)
    assert "absent" in refused.err and refused.out == ""
    assert "cannot be used with -n" in project.run("--detach", "-n", status=2).err
    project.run("--detach", "bad")
    assert "exit status 3" in project.run("--wait", status=2).err
    assert "oops" in project.run("--log", "bad").out
    project.write("hosts.yml", "hosts:\n  - {name: localhost, python: /absent/python}\n")
    project.run("--detach", "-j", "hosts.yml", "bad")
    assert "no host is left" in project.run("--wait", status=2).err


def test_wait_follows_a_run_into_its_second_pass(project):
    project.write("source", "old\n")
    project.workflow("""
        file("copy", "source", "cat {input} > {output}; touch began; until [ -e go ]; do sleep 0.05; done")
    """)
    name = project.run("--detach").out.strip()
    project.await_file("began")
    project.write("source", "newer\n")
    project.write("go")
    project.run("--wait", "--run", name)
    assert project.read("copy") == "newer\n"


def test_wait_waits_for_the_hooks_and_tells_of_their_failure(project):
    project.workflow("""
        import os, time
        file("out", [], "touch {output}")

        @on("success")
        def tell(result):
            open("telling", "w").close()
            while not os.path.exists("go"):
                time.sleep(0.05)
            raise ValueError("no mail")
    """)
    project.run("--detach")
    project.await_file("telling")
    waiter = project.start("--wait")
    project.write("go")
    assert "no mail" in waiter.wait(2).err


def test_of_several_runs_cancel_takes_the_one_that_is_named(project):
    project.workflow(
        "rule('{name}.txt', [], 'touch {name}.began; until [ -e go ]; do sleep 0.05; done; touch {output}')"
    )
    names = [project.run("--detach", f"{name}.txt").out.strip() for name in "ab"]
    assert all(name in project.run("--cancel", status=2).err for name in names)
    project.run("--cancel", "--run", names[1])
    assert status(project)["run"] == names[0]
    project.write("go")
    project.run("--wait", "--run", names[0])
    assert (project / "a.txt").exists() and not (project / "b.txt").exists()


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to make a file another user's")
def test_only_the_owner_can_cancel(project):
    slow_workflow(project)
    name = project.run("--detach", *QUICK).out.strip()
    request, lock = project.write(".pwflow/draft", f"cancel.{name}"), project / f".pwflow/lock.{name}"
    os.chown(request, 4321, 4321)
    request = request.rename(project / f".pwflow/cancel.{name}")
    for _ in range(3):
        touched = lock.stat().st_mtime_ns
        wait_for(lambda: lock.stat().st_mtime_ns != touched, "the master to look")  # noqa: B023
    assert request.exists() and status(project)["state"] == "running"
    project.run("--cancel")


def test_a_run_goes_on_when_its_terminal_is_lost_but_stops_for_a_plain_hup(project):
    slow_workflow(project, "echo before; bash writer {output}; echo after")
    terminal = Terminal()
    run = project.start(**terminal.options())
    await_writer(project)
    run.process.send_signal(signal.SIGHUP)
    terminal.await_end(run, 129)
    run = project.start(**terminal.options())
    await_writer(project, 2)
    terminal.close()
    wait_for(lambda: psutil.Process(run.process.pid).terminal() is None, "the terminal to hang up")
    run.process.send_signal(signal.SIGHUP)  # as the shell passes it on
    wait_for(lambda: run.events("detached"), "the run to notice")
    project.write("go")
    run.wait()
    assert (project.read("out"), len(writers(project))) == (WHOLE, 2)
    assert "after" in project.run("--log", "out").out
    assert "after" in project.run("--watch").out.splitlines()


def test_a_stalled_terminal_holds_up_no_task(project):
    project.workflow("""
        file("loud", [], "head -c 30000000 /dev/zero | tr '\\\\0' x | fold -w 100; echo; echo last; touch {output}")
        file("next", "loud", "touch {output}")
    """)
    terminal = Terminal()
    run = project.start("next", **terminal.options(TERM="dumb"))
    project.await_file("next")
    project.run("--wait")
    assert "last" in project.run("--log", "loud").out
    assert "the terminal stalled, and missed" in terminal.await_end(run)
    terminal.close()
