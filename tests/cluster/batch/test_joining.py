"""Workers that join from other machines, by hand or from real batch jobs, and draining."""

import json
import re
import signal
import stat

import pytest

from tests.cluster.batch.workflows import SAVING, begun, held
from tests.testbed.waiting import wait_for

TICKET = ".pwflow/ticket"
BATCH = """
batch:
  submit: sbatch -J {name} -c {cores} -t {minutes} -o /dev/null %s {script}
  cancel: scancel {id}
  status: squeue -h -j {id}
  cores: 2
  time: 10m
  max_jobs: 2
"""
POOL = ("-j", "hosts.yml", "--heartbeat", "1")


def listen(project, *arguments):
    project.write("hosts.yml", "hosts: []")
    run = project.start("--listen", "-j", "hosts.yml", *arguments)
    project.await_file(TICKET)
    return run


def test_workers_join_a_running_workflow(project):
    project.workflow(
        held(3)
        + "    BIG = bytes(range(256)) * 9000\n"
        + '    file("big", "default", lambda t: (print("x" * 3_000_000), open(t.output, "wb").write(BIG)))'
    )
    run = listen(project, "big")
    assert stat.S_IMODE((project / TICKET).stat().st_mode) == 0o600
    joiners = [project.start("--join", TICKET, "-j1", on="node1") for _ in range(2)]
    joiners.append(project.start("-C", "/", "--join", project / TICKET, "-j1", on="node2"))
    wait_for(lambda: begun(project) == ["node1", "node1+2", "node2"])
    project.write("go")
    run.wait()
    assert (project / "big").stat().st_size == 256 * 9000 and run.out.count("x") == 3_000_000
    assert [joiner.wait().err.count("joined the run as node") for joiner in joiners] == [1, 1, 1]
    assert not (project / TICKET).exists()
    project.await_no_processes()


@pytest.mark.parametrize("how", ["by name", "with Ctrl-C"])
def test_a_drained_worker_finishes_its_task_and_takes_no_more(project, how):
    project.workflow(held(3))
    run = listen(project)
    first = project.start("--join", TICKET, "-j1", on="node1")
    wait_for(lambda: begun(project) == ["node1"])
    if how == "by name":
        assert "did you mean 'node1'" in project.run("--drain", "nodel", status=2).err
        waiting = project.start("--drain", "node1", on="node3")
    else:
        waiting = first
        project.pwflow_on("node1").send_signal(signal.SIGINT)
    wait_for(lambda: run.events("host_draining"))
    assert waiting.process.poll() is None
    project.write("go")
    waiting.wait()
    first.wait()
    project.run("--join", TICKET, "-j1", on="node2")
    assert len(run.wait().started) == 3
    assert begun(project) == ["node1", "node2", "node2"]


def test_an_ssh_host_can_be_drained_too(project, slurm):
    slurm.hosts.write_hosts(project.path, ["node1 1", "node2 1"])
    project.workflow(held(6))
    assert "no run is going" in project.run("--drain", "node1", status=2).err
    run = project.start("-j", "hosts.yml")
    wait_for(lambda: len(begun(project)) == 2)
    waiting = project.start("--drain", "node1")
    wait_for(lambda: run.events("host_draining"))
    project.write("go")
    waiting.wait()
    assert len(run.wait().started) == 6 and begun(project).count("node1") == 1


def test_a_worker_that_is_stopped_or_killed_costs_no_retry(project):
    project.workflow(SAVING + held(1))
    run = listen(project, "--retry", "0", "--heartbeat", "0.5", "model", "default")
    stopped = project.start("--join", TICKET, "-j2", on="node1")
    wait_for(lambda: begun(project) and (project / "began").exists())
    project.pwflow_on("node1").terminate()
    stopped.wait()
    killed = project.start("--join", TICKET, "-j2", on="node2")
    wait_for(lambda: len(begun(project)) == 2)
    project.pwflow_on("node2").kill()
    killed.wait(None)
    wait_for(lambda: run.events("host_lost"))
    project.write("go")
    project.run("--join", TICKET, on="node3")
    assert run.wait().ran == ["0.out", "model"]
    assert project.read("0.out").startswith("node3")


def test_a_worker_ends_its_tasks_when_the_master_is_killed(project):
    project.workflow(held(1))
    listen(project)
    joiner = project.start("--join", TICKET, on="node1")
    wait_for(lambda: begun(project))
    project.write("old", project.read(TICKET)).chmod(0o600)
    project.pwflow_on("head").kill()
    assert "the master is gone" in joiner.wait(2).err
    project.await_no_processes()
    assert "no such ticket" in project.run("--join", TICKET, status=2).err
    assert "nothing answers" in project.run("--join", "old", on="node1", status=2).err

    port = json.loads(project.read("old"))["port"]
    listen(project, "--listen-on", port)
    assert "does not accept this ticket" in project.run("--join", "old", on="node1", status=2).err


def test_a_batch_pool_with_real_sbatch(project, slurm):
    project.write("hosts.yml", BATCH % "" + "  setup: [export FROM_SETUP=yes]\n  idle: 0.5\n  labels: [x]")
    project.workflow(
        held(12, labels=["x"])
        + '    file("env", "default", "echo $FROM_SETUP > {output}")\n'
        + '    task("last", "env", "touch waiting; until test -e end; do sleep 0.05; done", local=True)\n'
    )
    run = project.start(*POOL, "last")
    wait_for(lambda: len(begun(project)) == 4)
    jobs = slurm.jobs()
    assert slurm.run("squeue", "-h", "-o", "%l %C").splitlines() == ["10:00 2"] * 2
    slurm.run("scancel", jobs[0])
    wait_for(lambda: len(begun(project)) == 6)
    project.write("go")
    project.await_file("waiting")
    slurm.await_no_jobs()
    project.write("end")
    run.wait()
    assert project.read("env") == "yes\n"
    assert len({project.read(f"{n}.out").split()[2] for n in range(12)} - {jobs[0]}) == 2
    assert "failed" not in run.err


def test_a_warning_to_the_job_script_alone_lets_a_task_save_its_work(project, slurm):
    project.write("hosts.yml", BATCH % "")
    project.workflow(SAVING)
    run = project.start(*POOL, "--retry", "0")
    project.await_file("began")
    job = wait_for(lambda: run.events("job_started"), "the log")[0]["job"]
    slurm.run("scancel", "--batch", "--signal=TERM", job)
    project.await_file("saved")
    assert run.wait().events("host_lost") == []
    assert project.read("model") == f"{job}\n"


def test_batch_jobs_do_not_outlive_a_killed_master(project, slurm):
    project.write("hosts.yml", BATCH % "-w node3")
    project.workflow(held(4))
    project.start(*POOL)
    wait_for(lambda: len(begun(project)) == 2 and slurm.jobs("pending"))
    project.pwflow_on("head").kill()
    slurm.await_no_jobs()
    project.await_no_processes()


@pytest.mark.parametrize(
    ("options", "more", "message"),
    [
        ("-p nowhere", "", "Invalid partition name specified"),
        ("", "  setup: module-that-is-missing", r"exit status 127\); it said: .*module-that-is-missing"),
    ],
)
def test_a_failing_batch_pool_stops_with_what_was_said(project, options, more, message):
    project.write("hosts.yml", BATCH % options + more)
    project.workflow(held(1))
    assert re.search(
        f"\n  pool batch: .*{message}", project.run("-j", "hosts.yml", "--heartbeat", "0.05", status=2).err
    )


def test_a_batch_job_that_vanishes_from_the_queue_is_replaced(project, slurm):
    project.write("hosts.yml", BATCH % "--hold")
    project.workflow(held(1))
    project.start(*POOL)
    [first] = wait_for(slurm.jobs)
    slurm.run("scancel", first)
    wait_for(lambda: set(slurm.jobs()) - {first})
