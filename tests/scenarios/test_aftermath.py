"""What a failure does to the other tasks and to its own files, and what becomes of background processes."""

import gzip

import pytest

from tests.scenarios.harm import stale_folders
from tests.testbed.roles import command_of
from tests.testbed.waiting import wait_for

ONE_FAILS = """
file("bad", [], "until [ -e slow ]; do sleep 0.02; done; false", priority=1)
file("slow", [], "echo half > {output}; until [ -e go ]; do sleep 0.05; done; echo whole > {output}", priority=1)
file("after_slow", "slow", "touch {output}")
file("after_bad", "bad", "touch {output}")
task("default", ["after_bad", "after_slow"])
"""


@pytest.mark.parametrize(
    ("flags", "ran", "files"),
    [
        ([], ["slow"], ["go", "slow"]),
        (["--on-failure", "kill"], [], ["slow._fail_"]),
        (["--on-failure", "continue"], ["after_slow", "slow"], ["after_slow", "go", "slow"]),
    ],
    ids=["wait", "kill", "continue"],
)
def test_the_other_tasks_once_one_has_failed(project, flags, ran, files):
    project.workflow(ONE_FAILS)
    run = project.start("-j2", *flags)
    if ran:
        wait_for(lambda: run.events("task_failed"), "the failure")
        project.write("go")
    assert (run.wait(2).ran, project.files()) == (ran, files)
    assert [event["task"] for event in run.events("task_failed")] == ["bad"]
    assert project.processes() == []


@pytest.mark.parametrize(
    ("policy", "left"),
    [("rename", ["d._fail_/x", "out._fail_"]), ("delete", []), ("leave", ["d/x", "out"])],
)
def test_what_a_failed_attempt_wrote_is_never_trusted_and_the_old_result_is_kept(project, policy, left):
    project.workflow("file(['out', 'd/'], 'in', 'cat in > out; cat in > d/x; [ ! -e broken ]')")
    project.write("in", "old")
    project.run()
    project.write("in", "newer")
    project.write("broken")
    for _ in range(2):
        assert project.run("--failed-target", policy, status=2).started == ["out"]
        assert {*left, "out._old_", "d._old_/x"} <= set(project.files())
        assert [project.read(name) for name in left] == ["newer"] * len(left)
    assert policy != "delete" or not any("_fail_" in name for name in project.files())
    assert project.read("out._old_") == "old"
    (project / "broken").unlink()
    assert project.run("--failed-target", policy).ran == ["out"]
    assert (project.read("out"), stale_folders(project)) == ("newer", [])


@pytest.mark.parametrize("action", ["COMMAND", "lambda t: sh(COMMAND)"], ids=["command", "python"])
def test_a_background_writer_is_waited_for(project, action):
    project.workflow(f"""
        COMMAND = "exec 3> out.gz; echo data > >((sleep 2.5; cat) | gzip >&3)"
        file("out.gz", [], {action})
        file("copy.gz", "out.gz", "cp {{input}} {{output}}")
    """)
    run = project.run("copy.gz")
    assert gzip.decompress((project / "copy.gz").read_bytes()) == b"data\n"
    assert "background" not in run.err


def test_an_idle_straggler_is_killed_with_a_warning(project):
    project.workflow("""
        file("idle", [], "sleep 600 & touch {output}")
        file("reader", [], "touch {output}; tail -f {output} &")
        file("hold", ["idle", "reader"], "until [ -e go ]; do sleep 0.05; done; touch {output}")
    """)
    run = project.start("-j2", "hold")
    wait_for(lambda: "hold" in run.started, "the stragglers to be dealt with")
    assert not {("sleep", "600"), ("tail", "-f", "reader")} & {tuple(command_of(each)) for each in project.processes()}
    project.write("go")
    assert run.wait().err.count("left processes running in the background, and they were killed") == 2
    assert project.processes() == []


def test_a_timeout_bounds_a_straggler_that_never_closes_the_output(project):
    project.workflow("file('out', [], 'sleep 600 > {output} &', timeout=0.5)")
    assert "timed out" in project.run(status=2).err
    assert (project.files(), project.processes()) == (["out._fail_"], [])


@pytest.mark.parametrize("half", ["echo half > {output}", "true"])
@pytest.mark.parametrize("policy", ["rename", "delete"])
def test_a_file_put_in_place_of_an_unfinished_output_outlasts_further_failures(project, policy, half):
    project.workflow(f'file("out", run="{half}; false")')
    project.run("--failed-target=leave", status=2)
    project.write("out", "mine")
    assert "kept as out._fail_" in project.run("--failed-target", policy, "--retry=2", status=2).err
    project.run(status=2)
    assert sorted(map(project.read, project.files())) == ["half\n"] * (half != "true") + ["mine"]
