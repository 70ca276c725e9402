"""Multi-node tasks, and those with speculative copies, get to their end without the master of a detached run."""

import pytest

from tests.scenarios.harm import QUICK, WHOLE, await_writer, roles, slow_workflow, stale_folders, writers
from tests.scenarios.test_takeover import kill_master, outlive_three_masters, status, take_over
from tests.testbed.roles import command_of
from tests.testbed.waiting import wait_for


@pytest.fixture
def flags(project, ssh_hosts):
    return "-j", ssh_hosts.write_hosts(project.scratch, ["node1 1", "node2 1"])


@pytest.mark.parametrize("properties", ["nodes=2", "atomic=True"])
def test_it_runs_once_although_its_master_is_killed_three_times(project, flags, properties):
    slow_workflow(project, properties=properties)
    outlive_three_masters(project, *flags, "--speculate")
    assert stale_folders(project) == [] and not (project / ".pwflow/linger").exists()


def start_replicas(project, flags, second):
    """Rank 0 writes half of `out`, and ends. Then the other does `second`, once it may."""
    first = "echo first > out; echo 0 >> trace"
    other = f"until [ -s trace ]; do sleep 0.05; done; echo 1 >> trace; until [ -e go ]; do sleep 0.05; done; {second}"
    project.workflow(f"file('out', [], 'if [ $RANK = 0 ]; then {first}; else {other}; fi', nodes=2, replicas=True)")
    project.run("--detach", *flags)
    await_writer(project, 2)
    kill_master(project)


def test_with_no_master_a_member_that_holds_cores_ends_with_the_first(project, flags):
    slow_workflow(project, properties="nodes=2")
    project.run("--detach", *flags)
    await_writer(project)
    kill_master(project)
    project.write("go")
    project.await_no_processes()
    assert "1 task finished since" in project.run("--status").out
    assert project.run(*flags).ran == ["out"]
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)


def test_with_no_master_the_first_replica_waits_for_the_others(project, flags):
    start_replicas(project, flags, "echo second >> out")
    project.write("go")
    project.await_no_processes()
    project.run(*flags)
    assert (project.read("out"), writers(project)) == (WHOLE, ["0", "1"])


def test_with_no_master_the_failure_of_any_replica_is_the_tasks(project, flags):
    start_replicas(project, flags, "exit 3")
    take_over(project, *flags, "--retry", 0)
    project.write("go")
    assert "exit status 3" in project.run("--wait", status=2).err
    assert not (project / "out").exists()


@pytest.mark.parametrize("how", ["cancel", "lose a member"])
def test_with_no_master_all_members_are_ended(project, flags, how):
    slow_workflow(project, properties="nodes=2")
    project.run("--detach", *flags, *QUICK)
    await_writer(project)
    holder = wait_for(lambda: [each for each in project.processes() if command_of(each)[1:] == [str(2**31 - 1)]])[0]
    kill_master(project)
    if how == "cancel":
        project.run("--cancel")
    else:
        next(worker for worker in roles(project)["worker"] if worker in holder.parents()).kill()
    project.await_no_processes()
    assert "did not finish: out" in project.run("--status").out
    project.write("go")
    project.run(*flags)
    assert project.read("out") == WHOLE


def test_with_no_master_the_first_copy_to_succeed_publishes_and_the_other_is_stopped(project, flags):
    command = "echo $PWFLOW_HOST | tee -a trace > {output}; until [ -e go-$PWFLOW_HOST ]; do sleep 0.05; done"
    project.workflow(f"file('out', [], {command!r}, atomic=True, time=0.1)")
    project.run("--detach", *flags, "--speculate")
    copy = await_writer(project, 2)
    kill_master(project)
    project.write(f"go-{copy}")
    project.await_no_processes()
    assert status(project)["running"] == []
    heir = project.run(*flags, "--speculate")
    assert [event["host"] for event in heir.events("attempt_ended")] == [copy]
    assert (project.read("out"), len(writers(project)), stale_folders(project)) == (copy + "\n", 2, [])
