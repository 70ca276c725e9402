"""Multi-node tasks with real Open MPI, on hosts in namespaces and as a user without privileges."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.checkout import CHECKOUT
from tests.cluster.batch.workflows import PARENTS
from tests.project import UserProject
from tests.scenarios.test_takeover import kill_master, take_over
from tests.testbed.needs import need
from tests.testbed.roles import command_of
from tests.testbed.waiting import wait_for

NODES = ("node1", "node2", "node3")
SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.fixture
def hosts(slurm):
    need("mpirun", apt="openmpi-bin")
    return slurm.hosts


@pytest.fixture
def project(hosts, slurm):
    project = UserProject(hosts, "a project: mine", hosts.prefix(user=True))
    project.env["OMPI_MCA_mpi_yield_when_idle"] = "1"  # six ranks may have to share two cores
    hosts.write_hosts(project.path, [f"{node} 2" for node in NODES])
    yield project
    project.close()
    slurm.clear()


def start(project, *args):
    return project.start("-j", "hosts.yml", *args)


def ranks(hosts, node):
    return [process for process in hosts.processes(node) if command_of(process)[:2] == ["sleep", "4321"]]


def copy_the_example(project):
    if subprocess.run([SYSTEM_PYTHON, "-c", "import mpi4py"], capture_output=True).returncode:
        need("mpi4py", apt="python3-mpi4py")  # no program has this name, so it skips
    for name in ("Workflowfile", "pi.py"):
        shutil.copy(CHECKOUT / "examples/mpi" / name, project.path)
    return "steps=100000", f"python={SYSTEM_PYTHON}"


def test_the_example_runs_across_three_hosts_over_ssh(project):
    arguments = copy_the_example(project)
    run = start(project, *arguments).wait()
    assert run.out.endswith("pi is 3.141592654, from 6 ranks on node1, node2, node3\n")
    assert start(project, *arguments).wait().started == ["default"]


def test_each_rank_has_the_software_of_its_own_host(project, hosts):
    project.write("kit/setup.sh", 'mkdir bin; cp tool bin; chmod +x bin/tool; echo "$PWD" > place')
    project.write("kit/tool", '#!/bin/sh\n[ "$(cat "$PWFLOW_SOFTWARE/place")" = "$PWFLOW_SOFTWARE" ] && hostname\n')
    project.workflow('task("default", [], "{mpirun} tool | sort", nodes=3, software="kit")')
    run = start(project, "--retry", "0", "--software-dir", hosts.scratch / "software").wait()
    assert run.out.split() == list(NODES)
    assert sorted(event["did"] for event in run.events("software")) == ["building", "built", "restored", "restored"]


def test_the_example_runs_in_a_slurm_allocation(project, slurm):
    arguments = copy_the_example(project)
    project.run(*arguments, prefix=[*slurm.prefix(), "salloc", "-N3", "--ntasks-per-node=2"])
    assert project.read("pi.txt") == "pi is 3.141592654, from 6 ranks on node1, node2, node3\n"
    slurm.await_no_jobs()


def test_ranks_stay_in_a_step_since_slurm_kills_what_an_ended_one_leaves(project, slurm):
    project.write("parents", PARENTS)
    project.workflow('task("default", [], "{mpirun} sh parents", nodes=3)')
    run = project.run("--retry", "0", prefix=[*slurm.prefix(), "salloc", "-N3"])
    assert run.out.split().count("slurmstepd") == 3


def test_a_heterogeneous_job_is_used_whole(project, slurm):
    project.workflow('task("default", [], "{mpirun} hostname | sort", nodes=3, first={"cores": 2, "allow": "node2"})')
    job = "salloc -w node1 : -c2 -w node2 : -w node3".split()
    assert project.run("--retry", "0", prefix=[*slurm.prefix(), *job]).out.split() == "node1 node2 node2 node3".split()


@pytest.mark.parametrize(
    "pool", ["slurm: {cores: 2, nodes: 2}", "batch: {submit: 'sbatch -c4 {script}', cancel: 'scancel {id}', cores: 2}"]
)
def test_in_a_pool_mpirun_has_the_places_of_its_task_whether_on_two_hosts_or_one(project, slurm, pool):
    project.write("hosts.yml", pool)
    project.workflow("""
        file("two", [], "{mpirun} hostname | sort | uniq -c > {output}", nodes=2, cores=2)
        task("default", [file(f"one{n}", "two", "mpirun hostname | uniq -c > {output}", cores=n) for n in (1, 2)])
    """)
    project.run("-j", "hosts.yml", "--retry", "0", prefix=slurm.prefix())
    assert [project.read(name).split()[::2] for name in ("two", "one1", "one2")] == [["2", "2"], ["1"], ["2"]]


def test_ranks_have_the_tasks_environment_and_only_its_share_of_the_hosts(project):
    project.workflow("""
        SHOW = 'echo $(hostname) $PWFLOW_HOST $OMP_NUM_THREADS "$MINE" "$LOADED" $(basename "$PWD")'
        file("seen", [], "cat {hostfile} > hosts.txt; mkdir in; cd in; {mpirun} sh -c {params.show} | sort > ../seen",
             params={"show": SHOW}, nodes=2, first={"allow": "node3", "cores": 2}, allow="node2",
             env={"MINE": "it's $mine"}, setup="export LOADED=yes")

        @file("from python", nodes=3)
        def _(t):
            sh("mpirun hostname | sort > 'from python'")

        task("default", ["seen", "from python"])
    """)
    start(project, "--retry", "0").wait()
    assert project.read("hosts.txt") == "node3 slots=2\nnode2 slots=1\n"
    assert project.read("seen").splitlines() == [f"{n} {n} 1 it's $mine yes in" for n in ("node2", "node3", "node3")]
    assert project.read("from python").split() == list(NODES)


# The ranks ignore TERM and leave mpirun's process groups, so only their workers can end them.
STUBBORN = """
    RANK = 'trap "" TERM; if [ $PWFLOW_ATTEMPT = 1 ]; then setsid sleep 4321 & wait; fi; hostname'
    file("out", [], "{mpirun} sh -c {params.rank} > {output}", params={"rank": RANK}, nodes=3)
"""


@pytest.fixture
def stubborn(project, hosts):
    project.workflow(STUBBORN)
    run = start(project, "--grace", "0.2", "--heartbeat", "2")
    wait_for(lambda: all(ranks(hosts, node) for node in NODES), "a rank on each host")
    return run


def test_no_rank_outlives_a_killed_mpirun_and_the_group_is_tried_again(project, hosts, stubborn):
    [mpirun] = [each for node in NODES for each in hosts.processes(node) if command_of(each)[:1] == ["mpirun"]]
    mpirun.kill()
    assert stubborn.wait().started == ["out", "out"]
    assert sorted(project.read("out").split()) == list(NODES)
    assert not any(ranks(hosts, node) for node in NODES)


def test_no_rank_outlives_a_killed_master(project, hosts, stubborn):
    [master] = [
        each
        for each in hosts.processes("head")
        if "hosts.yml" in command_of(each)[-5:] and "sh" not in command_of(each)[:1]
    ]
    [hostfile] = {rank.environ()["PWFLOW_HOSTFILE"] for node in NODES for rank in ranks(hosts, node)}
    master.kill()
    wait_for(lambda: not any(ranks(hosts, node) for node in NODES), "the ranks to end")
    project.await_no_processes()
    assert not Path(hostfile).parent.exists()


def test_a_member_that_is_cut_off_pauses_its_ranks_and_the_group_starts_anew(project, hosts):
    project.workflow(STUBBORN)
    run = start(project, "--grace", "0.2", "--heartbeat", "0.5", "--retry", "0")
    wait_for(lambda: all(ranks(hosts, node) for node in NODES), "a rank on each host")
    last = wait_for(lambda: run.events("attempt_started"), "the log")[0]["hosts"][-1]
    hosts.cut(last)
    try:
        wait_for(lambda: ranks(hosts, last)[0].status() == "stopped", "its rank to be paused")
        wait_for(lambda: not any(ranks(hosts, node) for node in NODES if node != last), "the others to be stopped")
    finally:
        hosts.restore(last)
    run.wait()
    assert run.events("attempt_ended")[0]["cause"] == "lost"
    assert sorted(project.read("out").split()) == list(NODES)
    assert not any(ranks(hosts, node) for node in NODES)


def test_the_ranks_of_a_detached_run_outlive_its_master(project):
    project.write("rank", "echo $PWFLOW_HOST >> trace; until [ -e go ]; do sleep 0.05; done; echo $PWFLOW_HOST\n")
    project.workflow("file('out', [], '{mpirun} bash rank > {output}', nodes=2, cores=1)")
    project.run("--detach", "-j", "hosts.yml")
    wait_for(lambda: (project / "trace").exists() and len(project.read("trace").split()) == 2, "both ranks", 60)
    kill_master(project)
    take_over(project, "-j", "hosts.yml")
    project.write("go")
    project.run("--wait")
    assert sorted(project.read("out").split()) == sorted(project.read("trace").split())
