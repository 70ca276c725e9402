"""A real Slurm that is set up as larger sites are, and whose commands are sometimes slow or down."""

import re
from itertools import pairwise

import pytest

from tests.cluster.batch.workflows import begun, held
from tests.testbed import account
from tests.testbed.slurm import slurm_cluster
from tests.testbed.waiting import wait_for

LAYOUT = """\
NodeName=node[1-2] CPUs=2 RealMemory=2000 Gres=gpu:2
NodeName=node3 CPUs=4 CoresPerSocket=4 ThreadsPerCore=2 RealMemory=2000
PartitionName=main Nodes=ALL Default=YES
PartitionName=short Nodes=ALL MaxTime=2 MaxNodes=2
PartitionName=closed Nodes=ALL AllowAccounts=others
PartitionName=later Nodes=ALL State=DOWN
PartitionName=down Nodes=ALL State=DOWN
"""
POOL = ("-j", "hosts.yml", "--heartbeat", "0.5")
QUICK_TO_RETRY = ("-j", "hosts.yml", "--heartbeat", "0.05")


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster(LAYOUT) as slurm:
        yield slurm


def with_stand_in(project, program, script):
    project.write(f"bin/{program}", f"#!/bin/sh\n{script}").chmod(0o755)
    return {"PATH": f"{project / 'bin'}:{project.env['PATH']}"}


@pytest.mark.parametrize(("asked", "gpus"), [("--gpus=4", 2), ("--gpus=2", 1), ("--gpus-per-node=1", 1)])
def test_each_node_has_its_share_of_the_jobs_gpus(project, asked, gpus):
    project.workflow(f'task("default", [], "echo $CUDA_VISIBLE_DEVICES", gpus={gpus}, nodes=2, replicas=True)')
    run = project.run(within=("salloc", "-N2", asked))
    assert [len(line.split(",")) for line in run.out.split()] == [gpus, gpus]


def test_hardware_threads_are_not_counted_and_a_limit_of_years_is_none(project):
    project.workflow('task("default", [], "true")')
    run = project.run(within=("salloc", "-w", "node3", "-c2", "-t", "400-0"))
    assert run.ran == ["default"] and run.events("host_up")[0]["cores"] == 2


def test_a_job_with_two_partitions_keeps_its_place_and_shows_why_it_waits(project, slurm):
    blocker = slurm.run("sbatch", "--parsable", "-N3", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 600")
    wait_for(lambda: slurm.jobs("running"))
    project.write("hosts.yml", "slurm: {partition: 'main,short', time: 10m}")
    project.workflow('task("default", [], "true")')
    # Slurm shows this reason only now and then.
    env = with_stand_in(project, "squeue", '/usr/bin/squeue "$@" | sed "/PENDING/s/[^|]*$/PartitionTimeLimit/"')
    run = project.start(*POOL, env=env)
    wait_for(lambda: re.search(r"has been queued for \S+: PartitionTimeLimit", run.err))
    slurm.run("scancel", blocker)
    assert len(run.wait().events("job_submitted")) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [("partition: closed", "use this partition|AccountNotAllowed"), ("partition: short, nodes: 3", "1 to 2 nodes")],
    ids=["account", "nodes"],
)
def test_a_job_that_can_never_start(project, keys, message):
    project.write("hosts.yml", f"slurm: {{{keys}}}")
    project.workflow(held(1))
    # Slurm gives either reason for too many nodes, and the second also while nodes are down.
    env = with_stand_in(project, "squeue", '/usr/bin/squeue "$@" | sed s/PartitionConfig/PartitionNodeLimit/')
    assert re.search(f"no host is left.*\n.*({message})", project.run(*QUICK_TO_RETRY, env=env, status=2).err)


def test_a_queued_job_whose_partition_is_closed_to_the_users_group(project, slurm):
    project.write("hosts.yml", "slurm: {partition: later}")
    project.workflow(held(1))
    run = project.start(*QUICK_TO_RETRY)
    wait_for(lambda: "PartitionDown" in run.err)
    slurm.administer("scontrol", "update", "PartitionName=later", "AllowGroups=root", "State=UP")
    assert re.search("no host is left.*\n.*permitted to use this partition", run.wait(2).err)


def test_a_pool_outlasts_timeouts_and_cancels_a_job_whose_id_was_lost(project, slurm):
    env = with_stand_in(
        project,
        "sbatch",
        """
        echo >> tries
        test $(wc -l < tries) = 7 && exec /usr/bin/sbatch "$@"
        test -e stray || /usr/bin/sbatch --hold "$@" > stray
        echo "sbatch: error: Batch job submission failed: Socket timed out on send/recv operation" >&2; exit 1
        """,
    )
    project.write("hosts.yml", "slurm: {max_jobs: 1}")
    project.workflow('task("default", [], "squeue -h -o %T")')
    assert project.run("-j", "hosts.yml", "--heartbeat", "0.3", env=env).out == "RUNNING\n"


def test_a_status_command_that_fails_says_nothing_about_a_job(project, slurm):
    status = "echo >> asked; echo slurm_load_jobs error {id} >&2; false"
    project.write(
        "hosts.yml", f"batch: {{submit: 'sbatch -H {{script}}', cancel: 'scancel {{id}}', status: '{status}'}}"
    )
    project.workflow('task("default", [], "true")')
    run = project.start(*POOL)
    project.await_file("asked", "\n" * 5)
    slurm.run("scontrol", "release", *slurm.jobs())
    assert len(run.wait().events("job_submitted")) == 1 and run.err.count("cannot learn the state") == 1


@pytest.mark.parametrize("within", [(), ("salloc", "-t10")], ids=["pool", "salloc"])
def test_a_suspended_job_keeps_its_tasks(project, slurm, within):
    project.write("hosts.yml", "defaults: {}" if within else "slurm: {max_jobs: 1, time: 10m}")
    project.workflow(held(1))
    env = with_stand_in(project, "squeue", 'echo >> asked; exec /usr/bin/squeue "$@"')
    run = project.start("-j", "hosts.yml", "--heartbeat", "2", env=env, within=within)
    wait_for(lambda: begun(project))
    slurm.administer("scontrol", "suspend", *slurm.jobs())
    asked = len(project.read("asked"))
    wait_for(lambda: len(project.read("asked")) > asked + 4, timeout=90)  # eight heartbeats; a host is lost after six
    slurm.administer("scontrol", "resume", *slurm.jobs())
    project.write("go")
    assert run.wait().started == ["0.out"] and not run.events("host_lost")
    assert within or "is suspended" in run.err


@pytest.mark.parametrize("folder", ["top5%snps", "a\\b"])
def test_a_pool_works_in_any_folder_and_with_sbatchs_variables(project, folder):
    project.write(f"{folder}/hosts.yml", "slurm: {}")
    project.write(f"{folder}/Workflowfile", 'task("default", [], "echo $SLURM_JOB_NAME")')
    env = {"SBATCH_WAIT": "1", "SBATCH_ARRAY_INX": "1-3", "SLURM_CLUSTERS": "testbed"}
    assert project.run("-C", folder, *POOL, env=env).out.startswith("pwflow")
    said = project.run("-C", folder, *POOL, env={"SLURM_CLUSTERS": "other"}, status=2).err
    assert "SLURM_CLUSTERS names the cluster other" in said


def test_the_listener_starts_under_a_large_stack_limit(project):
    project.write("hosts.yml", "batch: {submit: 'sbatch {script}', cancel: 'scancel {id}'}")
    project.workflow('task("default", [], "true")')
    assert project.run(*POOL, within=("prlimit", f"--stack={1 << 30}")).ran == ["default"]


def test_squeue_is_asked_for_the_users_jobs_alone_and_at_most_every_two_seconds(project):
    project.write("hosts.yml", "slurm: {partition: down, cores: 1, max_jobs: 4}")
    project.workflow(held(4))
    env = with_stand_in(project, "squeue", 'echo "$(date +%s.%N) $*" >> asked; exec /usr/bin/squeue "$@"')
    project.start("-j", "hosts.yml", env=env)
    wait_for(lambda: (project / "asked").exists() and project.read("asked").count("\n") >= 3)
    calls = [line.split() for line in project.read("asked").splitlines()[:3]]
    assert all(float(later[0]) - float(earlier[0]) >= 2 for earlier, later in pairwise(calls))
    assert all(f"--user={account.UID}" in call or "," not in call[-1] for call in calls)
    assert "," in next(word for word in calls[-1] if word.startswith("--jobs="))
