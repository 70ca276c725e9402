"""SIGKILL to any of a run's processes: the same command finishes the work, and trusts no half-written file."""

import signal

import pytest

from tests.scenarios.harm import (
    QUICK,
    WHOLE,
    await_gone,
    await_writer,
    finish,
    kill_together,
    roles,
    slow_workflow,
    stale_folders,
    writers,
)
from tests.testbed.roles import by_role, is_gone, send
from tests.testbed.waiting import wait_for

HALVES = """
import os, time

def in_python(t):
    with open(t.output, "a") as out:
        print(open(t.input).read(), file=out, flush=True)
        open(f"{t.name}.half", "w").close()
        while not os.path.exists("go"):
            time.sleep(0.05)
        print("end", file=out)

WAIT = "touch {task}.half; until [ -e go ]; do sleep 0.05; done"
COMMAND = "echo $(cat $(cat {input_list})) >> {output}; " + WAIT + "; echo end >> {output}"

for form in ("new", "rebuilt", "deleted"):
    file(f"{form}.sh", f"{form}.in", COMMAND)
    file(f"{form}.py", f"{form}.in", in_python)
file("rebuilt.atomic", "rebuilt.in", COMMAND, atomic=True)
file("rebuilt.d/", "rebuilt.in", COMMAND.replace("{output}", "{output}/part"))
task("earlier", ["rebuilt.sh", "rebuilt.py", "rebuilt.atomic", "rebuilt.d/", "deleted.sh", "deleted.py"])
task("default", ["earlier", "new.sh", "new.py"])
"""
MADE = {
    "new": ["new.sh", "new.py"],
    "changed": ["rebuilt.sh", "rebuilt.py", "rebuilt.atomic", "rebuilt.d/part"],
    "deleted": ["deleted.sh", "deleted.py"],
}
EVERYTHING = "master branch login watchdog worker task"


@pytest.mark.parametrize(
    ("where", "victims"),
    [
        *[("local", victims) for victims in ("task", "worker", "watchdog", "master", "watchdog worker", EVERYTHING)],
        *[("ssh", victims) for victims in ("task", "worker", "master", "master watchdog worker")],
        *[("branch", victims) for victims in ("branch", "master branch", EVERYTHING)],
    ],
)
def test_half_written_outputs_are_redone_in_a_first_build_a_rebuild_and_after_deletion(
    project, request, where, victims
):
    project.workflow(HALVES)
    for form in ("new", "rebuilt", "deleted"):
        project.write(f"{form}.in", form)
    project.write("go")
    project.run("-j2", "earlier")
    for path in [*project.path.rglob("*.half"), *(project / name for name in ("go", *MADE["deleted"]))]:
        path.unlink()
    project.write("rebuilt.in", "changed")
    hosts, command = None, ["-j8"]
    if where != "local":
        hosts = request.getfixturevalue("ssh_hosts")
        entry = {"name": "node1", "cores": 8} | ({"branch": "node2"} if where == "branch" else {})
        command = ["-j", hosts.write_hosts(project.scratch, [entry])]

    run = project.start(*command)
    wait_for(lambda: len(list(project.path.rglob("*.half"))) == 8, "every output to be half written", timeout=60)
    before = roles(project, hosts)
    kill_together([process for role in victims.split() for process in before[role]])
    if "master" in victims:
        run.wait(-signal.SIGKILL)
    elif victims == "task":
        run.wait(2)
    await_gone(before["task"])
    project.write("go")
    if run.process.returncode:
        run = project.start(*command)
    assert len(run.wait().ran) == 8

    for text, names in MADE.items():
        assert [project.read(name) for name in names] == [f"{text}\nend\n"] * len(names)
    assert stale_folders(project) == []
    assert project.run(*command).started == []
    wait_for(lambda: not any(roles(project, hosts).values()), "every process to end")


def test_finished_work_is_not_repeated(project):
    slow_workflow(project)
    project.workflow("file('out', 'early', 'bash writer {output}'); file('early', [], 'echo made >> {output}')")
    run = project.start()
    await_writer(project)
    wait_for(lambda: run.ran == ["early"], "the first task's result")
    run.process.kill()
    run.wait(-signal.SIGKILL)
    assert project.run("-n").reasons == {"out": "its last attempt did not finish"}
    again = project.start()
    await_writer(project, 2)
    finish(project, again)
    assert again.started == ["out"]


@pytest.mark.parametrize("where", ["local", "namespace"])
def test_a_task_that_outlives_master_and_worker_is_ended_before_the_next_attempt_writes(project, request, where):
    slow_workflow(project, "setsid --wait bash writer {output}")
    command, options = [], {}
    if where == "namespace":
        hosts = request.getfixturevalue("netns_hosts")
        command, options = ["-j", hosts.write_hosts(project.scratch, ["node1 1"])], {"prefix": hosts.prefix()}
    run = project.start(*command, **options)
    await_writer(project)
    before = roles(project)
    kill_together(before["master"] + before["watchdog"] + before["worker"])
    run.wait(None)
    signed = project.read("trace")
    wait_for(lambda: len(project.read("trace")) > len(signed), "the orphan to write on")

    again = project.start(*command, **options)
    await_writer(project, 2)
    assert all(map(is_gone, before["task"]))
    finish(project, again)
    assert len(writers(project)) == 2


@pytest.mark.parametrize(
    ("listed", "victims"),
    [(["node1 1", "node2 1"], ""), (["node2 1"], ""), (["node2 1"], "watchdog worker")],
    ids=["unreachable", "unlisted", "unlisted-without-worker"],
)
def test_an_attempt_on_a_host_that_cannot_be_swept_is_waited_out(project, netns_hosts, listed, victims):
    slow_workflow(project)
    hosts_file = netns_hosts.write_hosts(project.scratch, ["node1 1"])
    run = project.start("-j", hosts_file, *QUICK, prefix=netns_hosts.prefix())
    await_writer(project)
    netns_hosts.cut("node1")
    there = by_role(netns_hosts.processes("node1"))
    kill_together(roles(project)["master"] + [process for role in victims.split() for process in there[role]])
    run.wait(None)

    netns_hosts.write_hosts(project.scratch, listed)
    again = project.start("-j", hosts_file, prefix=netns_hosts.prefix())
    await_writer(project, 2)
    finish(project, again)
    assert writers(project) == ["node1", "node2"]
    netns_hosts.restore("node1")
    project.await_no_processes()
    assert project.read("out") == WHOLE


def test_what_a_killed_task_ran_in_another_process_group_is_gone_before_its_retry(project):
    slow_workflow(project, "timeout 100 bash writer {output}; true", "retry=1")
    run = project.start()
    await_writer(project)
    [worker] = roles(project)["worker"]
    send(worker.children(), signal.SIGKILL)
    await_writer(project, 2)
    finish(project, run)
    assert len(writers(project)) == 2


@pytest.mark.parametrize("where", ["local", "ssh"])
def test_a_stopped_worker_has_its_tasks_paused_before_they_are_redone(project, request, where):
    slow_workflow(project)
    hosts = request.getfixturevalue("ssh_hosts").write_hosts(project.scratch, cores=1) if where == "ssh" else 1
    run = project.start("-j", hosts, *QUICK)
    await_writer(project)
    before = roles(project)
    [worker] = [worker for worker in before["worker"] if worker.children()]
    worker.suspend()
    await_writer(project, 2)
    finish(project, run)
    assert len(writers(project)) == 2
    assert "no sign of life" in run.err
    project.await_no_processes()


def test_a_stopped_worker_and_its_tasks_end_when_the_master_is_gone(project, ssh_hosts):
    slow_workflow(project)
    run = project.start("-j", ssh_hosts.write_hosts(project.scratch, ["node1 1"]), *QUICK)
    await_writer(project)
    assert send(roles(project)["worker"], signal.SIGSTOP)
    run.process.kill()
    project.await_no_processes()


def test_killing_only_the_ssh_client_costs_no_retry_and_lets_no_two_attempts_write(project, ssh_hosts):
    slow_workflow(project)
    run = project.start("-j", ssh_hosts.write_hosts(project.scratch, ["node1 1"]), "--retry", 0)
    await_writer(project)
    kill_together(roles(project)["login"])
    await_writer(project, 2)
    finish(project, run)
    assert writers(project) == ["node1", "node1"]
    assert [event["cause"] for event in run.events("attempt_ended")] == ["lost", "ok"]


def test_a_kill_leaves_no_script_of_a_long_command(project):
    slow_workflow(project, "bash writer {output} # " + "x" * 40_000)
    run = project.start(env={"TMPDIR": str(project.scratch)})
    await_writer(project)
    kill_together(project.processes())
    run.wait(-signal.SIGKILL)
    assert list(project.scratch.glob("pwflow-*")) == []
