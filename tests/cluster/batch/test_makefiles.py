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


def test_a_pool_that_is_refused_ends_the_run_with_slurms_message(project):
    project.write("Makefile", MAKEFILE)
    project.write("hosts.yml", "slurm: {partition: nowhere}")
    said = project.run("-j", "hosts.yml", "--heartbeat", "0.05", status=2).err
    assert "no host is left" in said and "Invalid partition" in said and "Traceback" not in said
