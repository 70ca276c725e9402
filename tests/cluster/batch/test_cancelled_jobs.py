"""scancel signals a job's processes one by one, so tasks may end before their worker hears of it."""

from tests.testbed.waiting import wait_for


def test_no_task_that_exits_with_0_on_scancel_is_recorded(project, slurm):
    project.workflow("""
        saves = "trap 'exit 0' TERM; echo $SLURM_JOB_ID > {output}; sleep 600 & wait"
        rule("out/{n}", run=saves, cores=0.125)
        task("default", expand("out/{n}", n=range(24)))
    """)
    run = project.start(within=("salloc", "--quiet", "-N1", "-n4"))
    wait_for(lambda: sum(path.read_text().endswith("\n") for path in project.path.glob("out/*")) == 24)
    slurm.run("scancel", project.read("out/0").strip())
    assert run.wait(None).ran == []
    assert len(project.run("-n").reasons) == 24
