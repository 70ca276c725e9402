"""The tasks of a detached run outlive its master in the jobs of a Slurm pool."""

from tests.scenarios.harm import WHOLE, await_writer, kill_together, slow_workflow, writers
from tests.scenarios.test_takeover import kill_master, outlive_three_masters, take_over
from tests.testbed.waiting import wait_for


def test_a_task_runs_once_although_its_master_is_killed_three_times(project, slurm):
    slow_workflow(project)
    project.write("hosts.yml", "slurm: {cores: 1, max_jobs: 1}")
    logins = [{"on": host} for host in ("head", "head", "node1", "node1")]
    outlive_three_masters(project, "-j", "hosts.yml", "--heartbeat", 2, logins=logins)
    slurm.await_no_jobs()


def test_a_task_outlives_a_login_node_that_crashes(project, slurm):
    slow_workflow(project)
    project.write("hosts.yml", "slurm: {cores: 1, max_jobs: 1}")
    project.run("--detach", "-j", "hosts.yml", "--heartbeat", 2)
    await_writer(project)
    kill_together(set(project.processes()).intersection(slurm.hosts.processes("head")))
    take_over(project, "-j", "hosts.yml")
    project.write("go")
    project.run("--wait")
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)
    slurm.await_no_jobs()


def test_without_a_master_an_idle_job_ends_and_cancel_ends_the_busy_one(project, slurm):
    slow_workflow(project)
    project.append("file('brief', [], 'until [ -e enough ]; do sleep 0.1; done; touch {output}')")
    project.write("hosts.yml", "slurm: {cores: 1, max_jobs: 2}")
    run = project.run("--detach", "-j", "hosts.yml", "out", "brief")
    wait_for(lambda: len(run.events("attempt_started")) == 2, "both jobs to work", 60)
    await_writer(project)
    kill_master(project)
    project.write("enough")
    wait_for(lambda: len(slurm.jobs()) == 1, "the idle job to end", 60)
    assert "1 task still running" in project.run("--status").out
    project.run("--cancel")
    slurm.await_no_jobs()
    project.await_no_processes()


def test_a_multi_node_task_gives_up_its_jobs_when_it_ends_with_no_master(project, slurm):
    slow_workflow(project, properties="nodes=2")
    project.write("hosts.yml", "slurm: {cores: 1, nodes: 2, max_jobs: 1}")
    project.run("--detach", "-j", "hosts.yml", "--heartbeat", 2)
    await_writer(project)
    kill_master(project)
    project.write("go")
    slurm.await_no_jobs()
    assert project.run("-j", "hosts.yml").ran == ["out"]
    assert (project.read("out"), len(writers(project))) == (WHOLE, 1)
