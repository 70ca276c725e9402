"""A Makefile's recipes in an allocation and in a pool, and how such a run ends when they do."""

import signal

import pytest

from tests.testbed.roles import by_role

MAKEFILE = """\
all: a b
a b:
\t@echo $$PWFLOW_HOST > $@
slow: all
\t@test -e go || { touch began; sleep 600; }; touch $@
"""


@pytest.mark.parametrize("how", ["time limit", "warning"])
def test_it_stops_ahead_of_its_jobs_end_with_the_signals_status(project, slurm, how):
    project.write("Makefile", MAKEFILE)
    job = project.submit("-N2", "-w", "node[1-2]", "-t", "30", command="-j slow --grace 200 --heartbeat 0.5")
    project.await_file("began")
    if how == "time limit":
        slurm.run("scontrol", "update", f"job={job}", "TimeLimit=2")
    else:
        makes = by_role(slurm.hosts.processes("node1"))["master"]
        next(each for each in makes if each.parent() not in makes).send_signal(signal.SIGUSR1)
    project.await_file("job.out", "status")
    said = project.read("job.out")
    assert said.endswith("status 143\n" if how == "time limit" else "status 138\n"), said
    assert "Traceback" not in said and "failed" not in said
    assert not list(project.path.glob(".pwflow/lock.*")) and project.read("a").startswith("node")


THREE_NODES = ("salloc", "--quiet", "-N3", "--ntasks-per-node=2")
# Each recipe says where it runs, and waits until six have.
MEET = "uname -n >> began; until test $$(wc -l < began) -ge 6; do sleep 0.05; done"
TWO_ON_EACH = sorted(["node1", "node2", "node3"] * 2)


@pytest.mark.parametrize("jobs", ["-j", "-j6"])
@pytest.mark.parametrize(
    "rule",
    [
        f"1 2 3 4 5 6: ; @{MEET}",
        f"1 2 3 4 5 6: ; @srun -N1 -n1 --exact sh -c '{MEET}'",
        f"SHELL = srun\n.SHELLFLAGS = -N1 -n1 --exact bash -c\n1 2 3 4 5 6: ; @{MEET}",
        "1 2 3 4 5: ;\n6: ; @sh script",
        "1 2 3 4 5: ;\n6: ; @mpirun -np $(SLURM_NTASKS) uname -n > began",
    ],
    ids=["plain", "srun", "shell", "script", "mpirun"],
)
def test_recipes_reach_the_whole_allocation(project, jobs, rule):
    project.write("Makefile", f"all: 1 2 3 4 5 6\n{rule}\n")
    project.write("script", "srun uname -n > began")
    project.run(jobs, within=THREE_NODES)
    assert sorted(project.read("began").split()) == TWO_ON_EACH


def test_the_number_after_j_limits_all_makes_together(project):
    count = "touch $$$$.$$PWFLOW_HOST.on; sleep 0.2; ls *.on | wc -l >> counts; rm $$$$.$$PWFLOW_HOST.on"
    project.write("Makefile", f"all: a b\na b: ; @$(MAKE) -s $@1 $@2 $@3\na1 a2 a3 b1 b2 b3: ; @{count}\n")
    run = project.run("-j3", within=THREE_NODES)
    assert len(run.ran) == 6 and max(map(int, project.read("counts").split())) <= 3


def test_without_j_it_is_serial_and_says_so_once(project):
    project.write("Makefile", "all: a b\na b: ; @$(MAKE) --no-print-directory $@1\na1 b1: ; @uname -n\n")
    run = project.run(within=THREE_NODES)
    assert run.out == "head\nhead\n" and run.err.count("6 cores on 3 hosts; -j would use them") == 1
    assert project.run("-j4", env={"SLURM_JOB_ID": "9999", "SLURM_JOB_NODELIST": "node1"}).out == "head\nhead\n"


def test_a_recipe_keeps_an_exported_thread_count_and_sees_only_leased_gpus(project):
    show = "@echo $@ $$OMP_NUM_THREADS $$CUDA_VISIBLE_DEVICES."
    project.write("Makefile", f"all: a b\na: ; {show}\n# pwflow: gpus=1\nb: ; {show}\n")
    env = {"OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "0,1"}
    for within in (("salloc", "--quiet", "-c2", "--gres=gpu:2"), ()):
        assert sorted(project.run("-j2", within=within, env=env).out.splitlines()) == ["a 3 .", "b 3 0."]


def test_the_jobs_of_an_array_share_a_folder(project, slurm):
    project.write(
        "Makefile", "%.out: ; @echo >> began; until test $$(wc -l < began) = 3; do sleep 0.05; done; touch $@"
    )
    project.submit("--array=1-3", "--open-mode=append", command="-j2 $SLURM_ARRAY_TASK_ID.out")
    project.await_file("job.out", "status 0\n" * 3)


def test_a_pool_that_is_refused_ends_the_run_with_slurms_message(project):
    project.write("Makefile", MAKEFILE)
    project.write("hosts.yml", "slurm: {partition: nowhere}")
    said = project.run("-j", "hosts.yml", "--heartbeat", "0.05", status=2).err
    assert "no host is left" in said and "Invalid partition" in said and "Traceback" not in said


@pytest.mark.parametrize("copy", ["echo old > source", "rmdir $PWD"], ids=["an old copy", "no folder"])
def test_nodes_that_lack_the_projects_folder_are_left_out(project, slurm, copy):
    folder = f"/dev/shm/{project.path.parent.name}"  # each node has its own
    wait = "until grep -q warning said || test $$(uname -n) != node1; do sleep 0.05; done"
    project.write("Makefile", f"all: 1 2 3 4\n1 2 3 4: ; @{wait}; cat source\n")
    for node, command in (("node1", f"cp '{project.path}/Makefile' .; echo new > source"), ("node2", copy)):
        slurm.hosts.run(node, "sh", "-ec", f"mkdir {folder}; cd {folder}; {command}", user=True)
    project.submit("-N2", "-w", "node[1-2]", "--ntasks-per-node=2", command=f"-C {folder} -s -j4 2> {folder}/said")
    project.await_file("job.out", "status")
    assert project.read("job.out") == "new\n" * 4 + "status 0\n"
    assert "node2 is left out" in slurm.hosts.run("node1", "cat", f"{folder}/said")
