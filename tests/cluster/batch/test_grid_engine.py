"""Inside a job of a real Grid Engine, and with a pool of its jobs. No node may log in to another."""

import re
import signal

import pytest

from tests.cluster.batch.workflows import PARENTS, SAVING, begun, held
from tests.project import PWFLOW, UserProject
from tests.testbed import account
from tests.testbed.gridengine import grid_engine_cluster
from tests.testbed.needs import need
from tests.testbed.roles import by_role, send
from tests.testbed.waiting import wait_for


@pytest.fixture(scope="module")
def sge():
    with grid_engine_cluster() as cluster:
        yield cluster


@pytest.fixture
def project(sge):
    project = UserProject(sge.hosts, "5% of $HOME", sge.prefix())
    yield project
    project.close()
    sge.clear()


def submit(project, sge, options, *commands):
    """Queues a job that runs pwflow with each of the commands, which leave their output and status in `job.out`."""
    lines = [f"{PWFLOW} {command} >> job.out 2>&1; echo status $? >> job.out" for command in commands]
    script = project.write("job.sh", "\n".join([f"trap : USR2; cd '{project.path}'", *lines, "touch ended"]))
    account.hand_over(project.path.parent)
    return sge.run("qsub", "-terse", "-S", "/bin/bash", "-j", "y", "-o", "/dev/null", *options.split(), script)


def outcome(project):
    wait_for((project / "ended").exists, "the job's end", timeout=120)
    return project.read("job.out")


def test_a_job_uses_its_slots_through_qrsh(project, sge):
    need("mpirun", apt="openmpi-bin")
    project.workflow(
        held(9)
        + f"""
    big = "x" * 3_000_000  # far more than qrsh can take at once
    for host in ("node1", "node2", "node3"):
        file(host, [], "(echo $NSLOTS $TMPDIR; {PARENTS}; {PWFLOW} --show-config) > {{output}}", allow=host)
        file(host + ".size", [], lambda t: sh(f"echo {{len(big)}} > {{t.output}}"), allow=host)
    # Grid Engine would refuse the daemons of both at once.
    ranks = [file(name, [], "{{mpirun}} hostname > {{output}}", nodes=3, after="default") for name in "ab"]
    file("ranks", ranks, "sort {{input}} > {{output}}")
    """
    )
    submit(project, sge, "-pe two 6 -l h_vmem=8G", "--check-hosts", "--retry 0 default ranks node{1,2,3}{,.size}")
    wait_for(lambda: len(begun(project)) == 6, timeout=120)
    assert begun(project) == ["node1", "node1", "node2", "node2", "node3", "node3"]
    project.write("go")
    said = outcome(project)
    assert said.count("status 0") == 2 and "warning" not in said, said
    assert len(re.findall(r"node\d +ok in \S+ +\S+ +2\b.* 16G", said)) == 3, said
    assert project.read("ranks").split() == sorted(["node1", "node2", "node3"] * 2)
    for host in ("node1", "node2", "node3"):
        assert re.match(r"1 /\S+all.q\n(.*\n)*sge_shepherd\n", project.read(host))
        assert "1 core: those of the calling task" in project.read(host)
        assert project.read(f"{host}.size") == "3000000\n"


def test_a_warning_stops_the_tasks_on_every_node_and_loses_none(project, sge):
    project.workflow(SAVING.replace(" TERM;", " TERM USR2;") + held(5))
    job = submit(project, sge, "-pe two 6 -notify", "model default")
    wait_for(lambda: len(begun(project)) == 5 and (project / "began").exists(), timeout=120)
    sge.run("qdel", job)
    said = outcome(project)
    assert re.search("status (140|143)", said) and "submit it again" in said and not re.search("lost|failed", said), (
        said
    )
    assert (project / "saved").exists()


def test_it_stops_ahead_of_h_rt_and_refuses_qrsh_where_that_is_not_allowed(project, sge):
    project.workflow(held(1))
    submit(project, sge, "-pe loose 4 -l h_rt=0:5:0", "--launcher qrsh", "--show-config", "-j1 --grace 293")
    said = outcome(project)
    assert "qrsh cannot start workers: the parallel environment loose has control_slaves FALSE\nstatus 2" in said
    assert re.search(r"launcher +\(ssh\)", said)
    assert re.search("reaches its time limit in .*status 143", said, re.DOTALL)


def test_it_stops_ahead_of_the_queues_own_limit(project, sge):
    project.workflow(held(1))
    sge.administer("sh", "-c", "qconf -mattr queue h_rt 0:5:0 all.q 2>&1")
    try:
        submit(project, sge, "", "--grace 293")
        said = outcome(project)
    finally:
        sge.administer("sh", "-c", "qconf -mattr queue h_rt INFINITY all.q 2>&1")
    assert re.search("reaches its time limit in .*status 143", said, re.DOTALL)


def test_a_pool_needs_only_the_systems_name_and_waits_for_a_suspended_job(project, sge):
    project.write("hosts.yml", "batch: {system: sge, queue: all.q, cores: 3, mem: 30M, time: 1h, max_jobs: 1}")
    project.workflow(held(4))
    run = project.start("-j", "hosts.yml", "--heartbeat", "1")
    wait_for(lambda: len(begun(project)) == 3, timeout=120)
    [job] = sge.jobs()
    assert re.search("h_rt=3600,mem_free=10M.*smp range: 3", sge.run("qstat", "-j", job), re.DOTALL)
    sge.run("qmod", "-sj", job)
    wait_for(lambda: "is suspended" in run.err)
    sge.run("qmod", "-usj", job)
    project.write("go")
    assert len(run.wait().events("job_submitted")) == 1 and len(run.started) == 4
    sge.await_no_jobs()


def test_a_pool_says_why_its_job_waits_or_cannot_run_and_leaves_no_job(project, sge):
    project.write("hosts.yml", "batch: [{system: sge, cores: 9}, {system: sge, queue: no}, {system: sge, options: -h}]")
    lines = project.run("--check-hosts", "-j", "hosts.yml", status=2).out.splitlines()
    assert "no suitable queues" in lines[0] and "unknown queue" in lines[1] and "would take one" in lines[2]
    project.workflow(held(1))
    run = project.start("-j", "hosts.yml", "--heartbeat", "0.1")
    wait_for(lambda: re.search(r"of pool batch-3 has been queued for \S+: it is held", run.err), timeout=120)
    send(by_role(sge.hosts.processes("head"))["master"], signal.SIGKILL)
    sge.await_no_jobs()
