"""Inside a job of a real HTCondor, and with a pool of its jobs. `python -m benchmarks.batch_systems` runs these."""

import re
import signal

import pytest

from tests.cluster.batch.workflows import begun, held
from tests.project import PWFLOW, UserProject
from tests.testbed import account
from tests.testbed.condor import condor_cluster
from tests.testbed.roles import by_role, send
from tests.testbed.waiting import wait_for


@pytest.fixture(scope="module")
def condor():
    with condor_cluster() as cluster:
        yield cluster


@pytest.fixture
def project(condor):
    project = UserProject(condor.hosts, "5% of $(HOME)", condor.prefix())
    yield project
    project.close()
    condor.clear()


def test_a_job_uses_only_its_slot_and_stops_ahead_of_its_limit(project, condor):
    project.workflow(held(1) + f'    task("inner", [], "{PWFLOW} --show-config")')
    commands = [f"{PWFLOW} {words}" for words in ("--check-hosts", "inner", "--grace 593")]
    lines = [f"cd '{project.path}'", "exec > job.out 2>&1", *commands, "echo status $?"]
    script = project.write("../job.sh", "\n".join(lines))
    description = f"""
        executable = /bin/bash
        arguments = {script.resolve()}
        request_cpus = 3
        request_memory = 512
        allowed_execute_duration = 600
        should_transfer_files = NO
        queue
    """
    project.write("../job.sub", description)
    account.hand_over(project.path.parent)
    condor.run("condor_submit", "job.sub", cwd=project.path.parent)
    wait_for(lambda: (project / "job.out").exists() and "status " in project.read("job.out"), timeout=120)
    said = project.read("job.out")
    assert re.search(r"HTCondor job \S+: 3 cores on 1 host\n.*\nlocalhost +ok in \S+ +\S+ +3\b.* 512M +0 ", said), said
    assert "1 core: those of the calling task" in said
    assert re.search("reaches its time limit in .*status 143", said, re.DOTALL)


def test_a_pool_needs_only_the_systems_name_and_waits_for_a_suspended_job(project, condor):
    keys = "cores: 2, mem: 256M, time: 1h, max_jobs: 2, account: lab, options: ['+Note = \"a b\"']"
    project.write("hosts.yml", f"batch: {{system: condor, {keys}}}")
    project.workflow(held(5))
    assert "the batch system answers" in project.run("--check-hosts", "-j", "hosts.yml").out
    run = project.start("-j", "hosts.yml", "--heartbeat", "1")
    wait_for(lambda: len(begun(project)) == 4, timeout=120)
    asked = condor.run("condor_q", "-af", "RequestCpus", "RequestMemory", "AcctGroup", "Note")
    assert asked.splitlines() == ["2 256 lab a b"] * 2
    job = condor.jobs()[0]
    condor.run("condor_suspend", job)
    wait_for(lambda: "is suspended" in run.err)
    condor.run("condor_continue", job)
    project.write("go")
    assert len(run.wait().events("job_submitted")) == 2 and len(run.started) == 5
    condor.await_no_jobs()


def test_a_job_that_is_evicted_costs_no_retry(project, condor):
    project.write("hosts.yml", "batch: {system: condor, max_jobs: 1}")
    project.workflow(held(1))
    run = project.start("-j", "hosts.yml", "--heartbeat", "1", "--retry", "0")
    wait_for(lambda: begun(project), timeout=120)
    condor.run("condor_vacate_job", *condor.jobs())
    wait_for(lambda: len(begun(project)) == 2, timeout=120)
    project.write("go")
    assert "failed" not in run.wait().err
    condor.await_no_jobs()


def test_a_job_that_matches_nothing_says_so_and_goes_with_the_master(project, condor):
    project.write("hosts.yml", "batch: {system: condor, cores: 99}")
    project.workflow(held(1))
    run = project.start("-j", "hosts.yml", "--heartbeat", "0.5")
    wait_for(lambda: re.search(r"has been queued for \S+: no match found", run.err), timeout=120)
    send(by_role(condor.hosts.processes("head"))["master"], signal.SIGKILL)
    condor.await_no_jobs()
