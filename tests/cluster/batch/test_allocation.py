"""Plain `pwflow` inside a real Slurm job, and on its login node."""

import re

import pytest

from pwflow.cluster.backends.slurm import expand_nodelist
from tests.cluster.batch.workflows import PARENTS, SAVING, begun, held
from tests.project import PWFLOW
from tests.testbed.needs import need
from tests.testbed.waiting import wait_for

THREE_NODES = ("salloc", "--quiet", "-N3", "-n7", "--mem=500")


def granted(run):
    return {event["host"]: (event["cores"], event["mem"] >> 20, event["gpus"]) for event in run.events("host_up")}


@pytest.mark.parametrize(
    "nodes",
    [
        "n[008-010,012],gpu-a,r[1-2]x[01-02]",
        "n[9-11],m[098-101],k[1-010],j[1,01,001]",
        "c[1-2]r[3-5]n[6-7],d[1-2]-[1-2]-[1-2]-[08,10]",
        "a,a b,n1.example.org,[1-2]",
    ],
)
def test_node_lists_agree_with_scontrol(slurm, nodes):
    assert expand_nodelist(nodes) == slurm.run("scontrol", "show", "hostnames", nodes).split()


def test_it_fills_exactly_what_was_granted_through_srun(project, slurm):
    project.workflow(held(9) + f'    file("how", [], "({PARENTS}) > {{output}}")\n')
    run = project.start("default", "how", within=THREE_NODES)
    wait_for(lambda: len(begun(project)) == 7)
    assert begun(project) == ["node1"] * 4 + ["node2"] * 2 + ["node3"]
    assert len(slurm.run("squeue", "--steps", "--noheader").splitlines()) == 3
    project.write("go")
    run.wait()
    assert len(run.ran) == 10
    assert granted(run) == {"node1": (4, 500, 0), "node2": (2, 500, 0), "node3": (1, 500, 0)}
    assert "slurmstepd" in project.read("how") and "sshd" not in project.read("how")


def test_gpus_and_memory_for_each_cpu(project):
    project.workflow(
        'file("seen", [], "echo $CUDA_VISIBLE_DEVICES > {output}", gpus=1); task("two", [], "true", gpus=2)'
    )
    job = ("salloc", "--quiet", "-c2", "--gres=gpu:1", "--mem-per-cpu=150")
    assert granted(project.run(within=job)) == {"node3": (2, 300, 1)}
    assert project.read("seen") == "0\n"
    assert "2 GPUs, and the most on node3 is 1" in project.run("two", within=job, status=2).err


def test_gpus_that_were_asked_for_each_task_are_all_used(project):
    project.workflow('task("default", [], "echo $CUDA_VISIBLE_DEVICES", gpus=2)')
    assert project.run(within=("salloc", "-n2", "--gpus-per-task=1")).out == "0,1\n"


def test_the_variables_serve_when_the_controller_does_not_answer(project):
    project.write("bin/scontrol", "#!/bin/sh\necho 'Unable to contact slurm controller' >&2; exit 1").chmod(0o755)
    job = ("salloc", "--quiet", "-N3", "-n10", "env", f"PATH={project / 'bin'}:{project.env['PATH']}")
    table = project.run("--check-hosts", within=job).out
    assert re.findall(r"(node\d) +ok in \S+ +\S+ +(\d+)", table) == [("node1", "4"), ("node2", "4"), ("node3", "2")]


@pytest.mark.parametrize(("launcher", "parent"), [("ssh", "sshd"), ("mpirun", "orted|prted")])
def test_other_launchers_in_an_allocation(project, slurm, launcher, parent):
    need("mpirun", apt="openmpi-bin")
    project.write("hosts.yml", f"launcher: {launcher}\nssh: {{options: [-F, {slurm.hosts.config}]}}")
    command = f"(uname -n; {PARENTS}; echo rank $OMPI_COMM_WORLD_RANK.) > {{output}}"
    project.workflow(f'task("default", [file(host, [], "{command}", allow=host) for host in ("node1", "node2")])')
    project.run("-j", "hosts.yml", within=("salloc", "--quiet", "-N2", "-w", "node[1-2]"))
    for host in ("node1", "node2"):
        assert re.fullmatch(f"{host}\n.*({parent}).*\nrank \\.\n", project.read(host), re.DOTALL)


def test_mpirun_starts_the_hosts_of_a_file_without_any_scheduler(project, slurm):
    need("mpirun", apt="openmpi-bin")
    slurm.hosts.write_hosts(project.path, ["node2 1", "node3 1"])
    project.workflow(held(2))
    run = project.start("-j", "hosts.yml", "--launcher", "mpirun")
    wait_for(lambda: begun(project) == ["node2", "node3"])
    assert "orted" in slurm.hosts.run("node3", "ps", "-e", "-o", "comm=")
    project.pwflow_on("head").kill()
    run.wait(None)
    project.await_no_processes()


def test_a_pwflow_in_a_task_keeps_to_the_tasks_cores_but_one_in_a_new_job_does_not(project):
    show = f"{PWFLOW} --show-config"
    project.workflow(f"""
        task("default", [file("inner", [], "{show} > {{output}}", cores=2),
                         file("submitted", [], "sbatch -W -w node3 -c2 -o {{output}} --wrap '{show}'")])
    """)
    project.run(within=("salloc", "--quiet", "-w", "node1", "-c4"))
    assert "2 cores: those of the calling task" in project.read("inner")
    assert re.search(r"Slurm job \d+: 2 cores on 1 host", project.read("submitted"))


def test_pass_env_holds_although_srun_passes_everything(project):
    project.workflow('file("seen", [], "echo $KEPT.$SECRET.$SLURM_JOB_NODELIST > {output}")')
    project.run("--pass-env", "KEPT", within=("salloc", "-w", "node2"), env={"KEPT": "a", "SECRET": "b"})
    assert project.read("seen") == "a..node2\n"


def test_a_login_node_lends_one_core(project):
    project.workflow('task("default", [], "true")')
    run = project.run()
    assert granted(run)["localhost"][0] == 1
    assert "login node of a Slurm cluster" in run.err
    assert "login node" in project.run("--show-config").out
    assert "login node" not in project.run("-j").err + project.run("-j2").err
    assert "job 9999, which is over" in project.run(env={"SLURM_JOB_ID": "9999"}, status=2).err
    assert project.run("-j1", env={"SLURM_JOB_ID": "9999"}).ran == ["default"]


def test_checking_an_allocation(project):
    table = project.run("--check-hosts", within=THREE_NODES).out
    assert re.match(r"Slurm job \d+: 7 cores on 3 hosts\n", table) and "3 of 3 hosts usable, with 7 cores" in table
    assert re.search(r"launcher +\(srun\)", project.run("--show-config", within=THREE_NODES).out)
    project.write("hosts.yml", "launcher: srun\nhosts: [node1, node2, {name: node3, python: no-python}]")
    table = project.run("--check-hosts", "-j", "hosts.yml", within=("salloc", "-w", "node1,node3"), status=2).out
    assert re.search(r"node1 +ok.*\nnode2 +FAILED: srun: error: .*\nnode3 +FAILED: Python did not start", table)
    assert "only inside a Slurm job" in project.run("--check-hosts", "-j", "hosts.yml", status=2).err


def test_it_stops_ahead_of_its_time_limit_and_the_next_job_resumes(project, slurm):
    project.workflow(SAVING + '    task("default", ["model", file("quick", [], "echo $SLURM_JOB_ID > {output}")])')
    job = project.submit("-N2", "-t", "30", command="--grace 200 --heartbeat 0.5")
    project.await_file("began")
    project.await_file("quick", job)
    slurm.run("scontrol", "update", f"job={job}", "TimeLimit=2")
    project.await_file("job.out", "status 143")
    assert f"job {job} reaches its time limit in" in project.read("job.out")
    assert "submit it again" in project.read("job.out") and "failed" not in project.read("job.out")
    slurm.await_no_jobs()
    project.submit("-N2")
    project.await_file("job.out", "status 0")
    assert project.read("model") == project.read("quick") == f"{job}\n"


@pytest.mark.parametrize("how", [(), ("--signal=USR1",)], ids=["cancelled", "warned"])
def test_a_job_that_is_told_to_end_stops_cleanly_and_resumes(project, slurm, how):
    project.workflow(held(2))
    job = project.submit("-N2", command="--heartbeat 0.5")
    wait_for(lambda: len(begun(project)) == 2)
    slurm.run("scancel", *how, job)
    project.await_file("job.out", "status 143")
    assert "submit it again" in project.read("job.out") and "failed" not in project.read("job.out")
    slurm.await_no_jobs()
    assert not list(project.path.glob(".pwflow/lock.*"))
    project.write("go")
    job = project.submit("-N2")
    project.await_file("job.out", "status 0")
    assert project.read("0.out").endswith(f" {job}\n")


@pytest.mark.parametrize("on_term", ["-", "exit 0"], ids=["killed", "quitting"])
def test_a_task_that_dies_just_before_the_master_is_told_of_the_end_is_not_blamed(project, on_term):
    # Like scancel, this ends the task first, and then tells the master. It is the worker that hears last.
    project.write("end", "kill $1; while test -e /proc/$1; do sleep 0.01; done; kill $(cat master)")
    project.workflow(f"""
        import os, pathlib
        pathlib.Path("master").write_text(str(os.getpid()))
        file("out", [], "trap '{on_term}' TERM; env -i setsid sh end $$ >/dev/null 2>&1 & wait", local=True)
    """)
    run = project.run("--retry", "0", within=("salloc", "--quiet"), status=143)
    assert [event["cause"] for event in run.events("attempt_ended")] == ["cancelled"]
    assert "failed" not in run.err


def test_a_task_that_will_not_fit_is_not_started(project):
    project.workflow("""
        task("default", [file("long", [], "touch began {output}", time="2h"),
                         file("short", [], "touch {output}", time="1m"),
                         file("resumable", [], "touch {output}", time="2h", checkpoint="saved")])
    """)
    run = project.run("-k", within=("salloc", "-t", "10"), status=2)
    assert sorted(run.started) == ["resumable", "short"]
    assert re.search(r"long failed.*2h", run.err, re.DOTALL)


def test_a_task_that_needs_a_fresh_job_is_left_to_the_next(project):
    # Of a minute, 55 s are for tasks, and the first takes so much of that that the second no longer fits.
    project.workflow('file("second", file("first", [], "sleep 1; touch {output}"), "touch {output}", time=54)')
    run = project.run("--grace", "0", "second", within=("salloc", "-t", "1"), status=143)
    assert "submit it again" in run.err and "failed" not in run.err and "second" not in run.started
    assert "second" in project.run("second", within=("salloc", "-t", "10")).ran
