"""`slurm` pools, from the login node of a real cluster."""

import re
import signal

import pytest

from tests.cluster.batch.workflows import SAVING, begun, held
from tests.project import PWFLOW
from tests.testbed import account
from tests.testbed.roles import by_role, command_of, send
from tests.testbed.waiting import wait_for

POOL = ("-j", "hosts.yml", "--heartbeat", "1")
QUICK_TO_RETRY = ("-j", "hosts.yml", "--heartbeat", "0.05")


def test_many_tasks_share_a_few_jobs_which_go_back_when_idle(project, slurm):
    project.write("hosts.yml", "slurm: {partition: main, time: 10m, cores: 2, mem: 300M, max_jobs: 3, idle: 0.5}")
    project.workflow(
        held(40)
        + '    task("last", "default", "touch waiting; until test -e end; do sleep 0.05; done", local=True)\n'
        + '    file("after", [], "echo $SLURM_JOB_ID > {output}", after="last")'
    )
    run = project.start(*POOL, "after")
    wait_for(lambda: len(begun(project)) == 6)
    jobs = slurm.jobs()
    assert slurm.run("squeue", "-h", "-o", "%P %l %C %m").splitlines() == ["main 10:00 2 300M"] * 3
    project.write("go")
    project.await_file("waiting")
    slurm.await_no_jobs()
    project.write("end")
    run.wait()
    assert {project.read(f"{n}.out").split()[2] for n in range(40)} == set(jobs)
    assert project.read("after").strip() not in jobs
    assert len(run.events("job_submitted")) == 4
    assert not slurm.jobs("pending,running")
    assert not list(project.path.glob(".pwflow/jobs/*"))
    assert not project.run(*POOL, "0.out").events("job_submitted")


def test_each_task_asks_the_pool_that_fits_it(project, slurm):
    project.write(
        "hosts.yml",
        """
        slurm:
          - {name: gpu, cores: 1, gpus: 2, labels: [fast], max_jobs: 1}
          - {name: cpu, cores: 2, nodes: 2, max_jobs: 1, options: [--exclude=node3, --comment hello]}
        """,
    )
    project.workflow(held(9) + '    file("trained", "0.out", "echo $CUDA_VISIBLE_DEVICES > {output}", gpus=2)')
    run = project.start(*POOL, "default", "trained")
    wait_for(lambda: begun(project) == ["node1", "node1", "node2", "node2"])
    assert slurm.run("squeue", "-h", "-o", "%D %k") == "2 hello"
    project.write("go")
    assert [event["pool"] for event in run.wait().events("job_submitted")] == ["cpu", "gpu"]
    assert project.read("trained") == "0,1\n"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("partition: nowhere", "Invalid partition name specified"),
        ("cores: 99", "(will never start job .* PartitionConfig|can not be satisfied)"),
        ("python: no-python", "gave no worker: Python did not start there.*no-python"),
    ],
)
def test_a_failing_pool_backs_off_and_stops_with_slurms_message(project, slurm, keys, message):
    project.write("hosts.yml", f"slurm: {{max_jobs: 1, {keys}}}")
    project.workflow(held(3))
    run = project.run(*QUICK_TO_RETRY, status=2)
    assert re.search(f"no host is left.*\n  pool slurm: .*{message}", run.err)
    assert re.findall(r"tries again in (\S+)s:", run.err) == ["0.017", "0.033", "0.067", "0.13"]
    assert not slurm.jobs("pending,running")


def test_a_failing_pool_leaves_the_work_to_the_next(project):
    project.write("hosts.yml", "slurm: [{partition: nowhere}, {cores: 1}]")
    project.workflow('task("default", [], "true")')
    run = project.run("-j", "hosts.yml", "--heartbeat", "0.3")
    assert "pool slurm-1 is given up" in run.err and run.ran == ["default"]


def start_with_a_job_running_and_one_queued(project, slurm):
    project.write("hosts.yml", "slurm: {cores: 4, max_jobs: 2, options: [--nodelist=node1]}")
    project.workflow(held(8))
    run = project.start("-j", "hosts.yml", "--heartbeat", "0.3")
    wait_for(lambda: len(begun(project)) == 4 and slurm.jobs("pending"))
    return run


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["INT", "KILL"])
def test_no_job_outlives_the_master(project, slurm, number):
    run = start_with_a_job_running_and_one_queued(project, slurm)
    jobs = slurm.jobs()
    project.pwflow_on("head").send_signal(number)
    run.wait(128 + number)
    slurm.await_no_jobs()
    assert set(jobs) <= set(slurm.jobs("cancelled"))
    project.await_no_processes()


def kill_the_master_and_its_children(project, run):
    master = project.pwflow_on("head")
    master.suspend()
    send([*master.children(), master], signal.SIGKILL)
    run.wait(None)


def test_if_the_login_node_dies_a_running_job_cancels_the_queued_ones_and_ends(project, slurm):
    run = start_with_a_job_running_and_one_queued(project, slurm)
    [queued] = slurm.jobs("pending")
    slurm.run("scontrol", "hold", queued)
    kill_the_master_and_its_children(project, run)
    slurm.await_no_jobs()
    assert queued in slurm.jobs("cancelled")


def test_with_none_running_the_next_run_cancels_them_and_a_master_cancels_for_its_dead_submitter(project, slurm):
    project.write(
        "hosts.yml", "slurm: {options: [--hold]}\nbatch: {submit: 'sbatch -H {script}', cancel: 'scancel {id}'}"
    )
    project.workflow(held(1))
    run = project.start(*POOL)
    left = wait_for(slurm.jobs)
    kill_the_master_and_its_children(project, run)
    assert slurm.jobs() == left
    project.edit("slurm: {options: [--hold]}", "", "hosts.yml")
    run = project.start(*POOL)
    wait_for(lambda: run.events("job_submitted"))
    assert len(slurm.jobs()) == 1 and slurm.jobs() != left
    children = project.pwflow_on("head").children()
    assert send([each for each in children if "backends.submitter" in " ".join(command_of(each))], signal.SIGKILL) == 1
    assert "the process that submits jobs has died" in run.wait(2).err
    assert not slurm.jobs()


def test_one_scancel_of_many_queued_jobs_is_one_failure(project, slurm):
    project.write("hosts.yml", "slurm: {cores: 1, max_jobs: 5, options: [--hold]}")
    project.workflow(held(5))
    run = project.start(*POOL)
    wait_for(lambda: len(run.events("job_submitted")) == 5)
    slurm.run("scancel", *slurm.jobs())
    wait_for(lambda: len(run.events("job_submitted")) == 6)
    assert "given up" not in run.err


def test_a_job_whose_submission_outlasts_the_master_is_cancelled_too(project, slurm):
    slow = '#!/bin/sh\ntouch asked; until test -e answer; do sleep 0.05; done; /usr/bin/sbatch "$@" | tee id'
    project.write("bin/sbatch", slow).chmod(0o755)
    project.write("hosts.yml", "slurm: {options: [--hold]}")
    project.workflow(held(1))
    run = project.start(*POOL, env={"PATH": f"{project / 'bin'}:{project.env['PATH']}"})
    project.await_file("asked")
    project.pwflow_on("head").kill()
    run.wait(None)
    project.write("answer")
    project.await_file("id", "\n")
    wait_for(lambda: project.read("id").strip() in slurm.jobs("cancelled"))


def test_pre_emption_costs_no_retry_and_lets_a_task_save_its_work(project, slurm):
    project.write("hosts.yml", "slurm: {cores: 2, max_jobs: 1, options: [--nodelist=node3]}")
    project.workflow(SAVING + held(1))
    run = project.start(*POOL, "--retry", "0", "model", "default")
    for times in range(1, 4):  # a task that lost its host this often would fail
        wait_for(lambda times=times: len(begun(project)) == times and (project / "began").exists())
        slurm.run("sbatch", "-p", "urgent", "-w", "node3", "-c2", "-o", "/dev/null", "--wrap", "true")
    wait_for(lambda: len(begun(project)) == 4)
    project.write("go")
    run.wait()
    assert len(set(slurm.jobs("preempted")) & {event["job"] for event in run.events("job_submitted")}) == 3
    assert project.read("model").strip() == run.events("job_submitted")[0]["job"]
    assert "failed" not in run.err and not run.events("host_lost")


def test_a_task_that_dies_just_before_its_worker_is_told_of_the_end_is_not_blamed(project):
    project.write("hosts.yml", "slurm: {max_jobs: 1}")
    # Like Slurm, this ends the task first, and then tells the worker. A bare `wait` hides that in its status.
    project.write("end", "touch armed; kill $1; while test -e /proc/$1; do sleep 0.01; done; kill $2")
    project.workflow("""
        file("out", [], "if test -e armed; then touch out; else trap 'exit 0' TERM; "
                        "env -i setsid sh end $$ $PPID >/dev/null 2>&1 & wait; fi")
    """)
    run = project.run(*POOL, "--retry", "0")
    assert [event.get("evicted") for event in run.events("attempt_ended")] == [True, None]


def test_a_job_held_for_a_multi_node_task_goes_back_if_it_blocks_the_other(project, slurm):
    # The first job has to go to node3, and only node3 has GPUs.
    blocker = slurm.run("sbatch", "--parsable", "-w", "node[1-2]", "-c4", "-o", "/dev/null", "--wrap", "sleep 600")
    wait_for(lambda: slurm.jobs("running"))
    project.write(
        "hosts.yml",
        "slurm: [{name: cpu, cores: 2, max_jobs: 1, idle: 0.2}, {name: gpu, cores: 2, gpus: 1, max_jobs: 1}]",
    )
    project.workflow("""
        task("early", [], "echo $PWFLOW_HOST")
        file("both", [], "echo $PWFLOW_HOST $CUDA_VISIBLE_DEVICES > {output}",
             nodes=2, first={"gpus": 1}, after="early")
    """)
    run = project.start(*POOL, "both")
    wait_for(lambda: run.out)
    slurm.run("scancel", blocker)
    run.wait()
    assert run.out == "node3\n" and "keeping the other hosts of a multi-node task in the queue" in run.err
    assert project.read("both") == "node3 0\n"


def test_time_limits(project, slurm):
    # Tasks are stopped 5 s plus the grace before the end, which leaves them 6 s of this minute.
    project.write("hosts.yml", "slurm: {cores: 2, time: 1m, max_jobs: 1}")
    project.workflow("""
        file("too-long", [], "touch {output}", time="1h")
        file("endless", [], "sleep 600")
        file("stepwise", [], "echo $SLURM_JOB_ID >> saved; test $(wc -l < saved) = 2 || sleep 600; cp saved {output}",
             time="1h", checkpoint="saved")
    """)
    run = project.run(*POOL, "-k", "--retry", "0", "--grace", "49", "too-long", "endless", "stepwise", status=2)
    causes = {event["task"]: event["cause"] for event in run.events("task_failed")}
    assert re.search("1h.*6s", causes["too-long"]) and "too-long" not in run.started
    assert "allocation" in causes["endless"] and run.started.count("endless") <= 2
    assert len(set(project.read("stepwise").split())) == 2


def test_a_limit_that_is_lowered_is_noticed(project, slurm):
    project.write("hosts.yml", "slurm: {time: 1h, max_jobs: 1}")
    project.workflow(SAVING)
    run = project.start("-j", "hosts.yml", "--heartbeat", "0.5", "--grace", "200", "--retry", "0")
    project.await_file("began")
    [job] = slurm.jobs()
    slurm.run("scontrol", "update", f"job={job}", "TimeLimit=2")
    run.wait()
    assert project.read("model") == f"{job}\n"


def test_checking_pools_queues_nothing(project, slurm):
    project.write(
        "hosts.yml",
        "slurm: [{name: good, cores: 2, time: 1h}, {name: bad, partition: nowhere}, {name: huge, cores: 99}]\n"
        "batch: {submit: 'no-qsub {script}', cancel: 'qdel {id}'}",
    )
    before = slurm.jobs("all")
    lines = project.run("--check-hosts", "-j", "hosts.yml", status=2).out.splitlines()
    assert lines[0].startswith("pool good: up to 4 jobs (2 cores, 1h); Slurm would start one at ")
    assert re.match("pool bad: FAILED: .*Invalid partition", lines[1])
    assert lines[2].startswith("pool huge: FAILED: ")
    assert lines[3] == "pool batch: FAILED: there is no command no-qsub"
    assert slurm.jobs("all") == before


def test_a_pool_whose_nodes_do_not_see_the_project(slurm):
    local = slurm.hosts.scratch / "project"
    files = slurm.hosts.disk("head") / "project"
    files.mkdir()
    (files / "hosts.yml").write_text(f"storage: staged\nslurm: {{max_jobs: 1, workdir: {slurm.hosts.scratch}}}")
    # It outlasts the 12 beats for which a job waits for a sign of life.
    (files / "Workflowfile").write_text('file("out", [], "sleep 4; touch {output}")')
    account.hand_over(files)
    slurm.run(PWFLOW, "-C", local, "-j", "hosts.yml", "--heartbeat", "0.3")
    [log] = files.glob(".pwflow/runs/*.jsonl")
    assert log.read_text().count("job_submitted") == 1 and (files / "out").exists()


def test_a_job_whose_worker_dies_is_replaced(project, slurm):
    project.write("hosts.yml", "slurm: {max_jobs: 1, options: [--nodelist=node2]}")
    project.workflow(held(1))
    run = project.start("-j", "hosts.yml", "--heartbeat", "0.4", "--retry", "0")
    wait_for(lambda: begun(project))
    [first] = slurm.jobs()
    assert send(by_role(slurm.hosts.processes("node2"))["worker"], signal.SIGKILL)
    wait_for(lambda: len(begun(project)) == 2)
    project.write("go")
    run.wait()
    assert first in slurm.jobs("cancelled") and project.read("0.out").split()[2] != first


def test_python_actions_and_a_growing_graph_run_in_a_pool(project, slurm):
    project.write("hosts.yml", "slurm: {cores: 2, max_jobs: 1}")
    project.workflow(
        """
        import os

        @rule("{name}.job")
        def note_job(t):
            with open(t.output, "w") as out:
                out.write(os.environ["SLURM_JOB_ID"])

        file("names", [], "echo a b > {output}")
        jobs = later("names", lambda: [f"{name}.job" for name in open("names").read().split()])
        file("all", jobs, "cat {input} > {output}")
        """
    )
    [job] = project.run(*POOL, "all").events("job_submitted")
    assert project.read("all") == job["job"] * 2


def test_a_job_has_its_own_scratch_folder_and_writes_the_log(project, slurm):
    project.write("hosts.yml", "slurm: {time: 10m, cores: 1, scratch: /tmp/job-$SLURM_JOB_ID}")
    project.write("s.py", "import os\nprint(t.scratch)\nopen(t.output, 'w').write(os.environ['SLURM_JOB_ID'])")
    project.workflow('file("a", run=script("s.py"), log="a.log")')
    project.run(*POOL)
    assert project.read("a.log").startswith(f"/tmp/job-{project.read('a')}/")


def test_the_cache_has_a_large_file_read_by_a_job_that_tasks_have_asked_for(project):
    project.workflow("""
        task("default", ["plain", "out"])
        file("plain", [], "echo plain > plain")
        file("first", [], "echo first > first", local=True)
        file("out", ["big", "first"], "cksum {input} > {output}")
    """)
    project.write("big", "x" * 100)
    project.write("hosts.yml", "slurm: {cores: 1, max_jobs: 1}")
    flags = *POOL, "--hash-limit", "64", "--cache", "cache"
    (digested,) = project.run(*flags).events("digested")
    assert digested["host"] != "localhost"
    project.run("--clean")
    (project / "big").touch()
    run = project.run(*flags)
    assert not run.events("job_submitted") and [event["host"] for event in run.events("digested")] == ["localhost"]
