"""What happens to files: copies set aside, directory outputs, `atomic` and `checkpoint`."""

import pytest

from tests.scenarios.rerunning import chain, set_time, until


def test_an_old_output_is_set_aside_during_the_attempt_and_dropped_on_success(project):
    chain(project)
    project.edit("head -n1 {input}", "test ! -e mid; cat mid._old_ {input}")
    project.run()
    assert project.read("mid") == "one\none\ntwo\n"
    assert project.files() == ["end", "mid", "src"]


def test_a_good_old_result_outlives_failed_rebuilds(project):
    chain(project)
    project.edit("head -n1 {input}", "(echo half; false)")
    for _ in range(2):
        project.run(status=2)
        assert project.files() == ["end", "mid._fail_", "mid._old_", "src"]
        assert (project.read("mid._old_"), project.read("mid._fail_")) == ("one\n", "half\n")
    project.edit("; false", "")
    project.run()
    assert not (project / "mid._old_").exists()


def test_files_of_the_user_that_a_rule_fits_are_kept_and_never_overwritten(project):
    project.workflow("""
        rule("{name}.txt", "{name}.md", "cp {input} {output}")
        task("default", "notes.txt")
        task("show", run=lambda: print(glob("notes*"), [m.end for m in match("notes.{end}")]))
    """)
    project.write("notes.md", "made")
    project.write("notes.txt", "first by hand")
    set_time(project, 0, "notes.txt")
    assert "kept as notes.txt._old_" in project.run().err
    project.write("notes.txt", "second by hand")
    project.run()
    project.run("-B")
    assert project.run("show").out == "['notes.md', 'notes.txt'] ['md', 'txt']\n"
    project.run("--clean")
    kept = {name: project.read(name) for name in project.files() if name != "notes.md"}
    assert kept == {"notes.txt._old_": "first by hand", "notes.txt._old_2": "second by hand"}


def test_a_file_of_the_user_that_no_rule_can_make_is_a_source(project):
    project.workflow('rule("{name}.txt", "{name}.md", "false")\nfile("out", "notes.txt", "cp {input} {output}")')
    project.write("notes.txt", "by hand")
    assert project.run("-B").ran == ["out"]
    project.run("--clean")
    assert project.files() == ["notes.txt"]


@pytest.mark.parametrize("declaration", ['file("out/d/"', 'rule("out/{name}/"'])
def test_a_reader_of_a_file_in_a_directory_output_waits_for_it(project, declaration):
    project.workflow(f"""
        task("default", [file(name, f"out/d/{{name}}", "cp {{input}} {{output}}") for name in "xy"])
        {declaration}, "src", 'test -z "$(ls -A {{output}})"; echo x > {{output}}x; cp src {{output}}y')
    """)
    project.write("src", "1")
    assert project.run("-j4").ran == ["out/d", "x", "y"]
    assert project.run().ran == []
    project.write("src", "2")
    assert sorted(project.run("-n").reasons) == ["out/d", "x", "y"]
    assert project.run().ran == ["out/d", "y"]
    (project / "out/d/x").unlink()
    assert project.run("-n").reasons["out/d"] == "its output out/d was altered"
    assert project.run().ran == ["out/d"]


def test_a_file_that_its_directory_task_does_not_make_is_named(project):
    project.workflow('file("out", "d/x", "cp {input} {output}")\nfile("d/", run="touch d/y")')
    assert "its input d/x does not exist, although d/ is built" in project.run(status=2).err


@pytest.mark.parametrize(
    "workflow, held",
    [
        ('file("./", run="true")', "Workflowfile"),
        ('file("../", run="true")', "Workflowfile"),
        ('file(".pwflow/", run="true")', ".pwflow"),
        ('file("d/", run="true")\nfile("d/sub/x", run="true")', "the task at Workflowfile:2"),
        ('file("d/x", run="true")\nfile("d/", run="true")', "the task at Workflowfile:1"),
    ],
)
def test_a_directory_output_may_hold_only_its_own(project, workflow, held):
    project.workflow(workflow)
    err = project.run(status=2).err
    assert "would hold" in err and held in err


def test_an_atomic_output_appears_whole_with_its_side_files(project):
    project.workflow(f"""
        file("res/x.bam", run="echo {{output}} > {{output}}; touch {{output}}.bai; echo began > log; {until("go")}",
             atomic=True)
    """)
    run = project.start()
    project.await_file("log", "began")
    assert [path.name[:8] for path in (project / "res").iterdir()] == [".pwflow-"]
    project.write("go")
    run.wait()
    assert sorted(path.name for path in (project / "res").iterdir()) == ["x.bam", "x.bam.bai"]
    assert project.read("res/x.bam").startswith("res/.pwflow-") and project.read("res/x.bam").endswith("/x.bam\n")
    project.run("-B")
    assert project.files() == ["go", "log", "res/x.bam", "res/x.bam.bai"]


def test_a_failed_atomic_task_publishes_nothing(project):
    project.workflow('file("x", run="touch {output} {output}.side; false", atomic=True)')
    project.run(status=2)
    assert project.files() == ["x._fail_"]


def test_atomic_works_for_a_temp_directory_and_a_python_action(project):
    project.workflow("""
        file("out", "d/f", "cp {input} {output}")

        @file("d/", atomic=True, temp=True)
        def make(t):
            open(t.output[0] + "f", "w").write("text")
            open(t.output[0].rstrip("/") + ".log", "w").close()
    """)
    project.run()
    assert project.files() == ["out"] and project.read("out") == "text"
    assert project.run().ran == []


STEPS = """
    file("out", "src", "echo step >> {checkpoint}; test $(wc -l < state) -ge 3 || %s; cp state {output}",
         checkpoint="state", retry=0)
"""


def test_exit_75_after_advancing_uses_up_no_retry(project):
    project.workflow(STEPS % "exit 75")
    project.write("src")
    assert project.run().started == ["out"] * 3
    assert project.read("out") == "step\n" * 3


def test_a_timeout_after_advancing_uses_up_no_retry(project):
    project.workflow("""
        file("out", run="test -e state || { touch state; sleep 100; }; touch {output}",
             checkpoint="state", retry=0, timeout=lambda t: 100 if __import__("os").path.exists("state") else 2)
    """)
    assert [event["cause"] for event in project.run().events("attempt_ended")] == ["timeout", "ok"]


def test_exit_75_without_advancing_is_a_failure(project):
    project.workflow('file("out", run="test -e state || touch state; exit 75", checkpoint="state", retry=0)')
    assert project.run(status=2).started == ["out"] * 2


@pytest.mark.parametrize("name, old, new", [("src", "1", "2"), ("Workflowfile", "cp state", "cp -p state")])
def test_a_checkpoint_is_kept_between_runs_until_the_action_or_an_input_changes(project, name, old, new):
    project.workflow(STEPS % "exit 1")
    project.write("src", "1")
    project.run(status=2)
    set_time(project, 2e9, "src")
    project.run(status=2)
    assert project.read("state") == "step\n" * 2
    project.edit(old, new, name)
    assert "its checkpoint is now state._old_" in project.run(status=2).err
    assert (project.read("state"), project.read("state._old_")) == ("step\n", "step\n" * 2)


def test_each_task_of_a_rule_resumes_from_its_own_checkpoint_folder_beside_a_temp_input(project):
    project.workflow("""
        task("default", ["a.out", "b.out"])
        rule("{n}.tmp", run="echo {n} > {output}", temp=True)
        rule("{n}.out", "{n}.tmp",
             "mkdir -p {checkpoint}; echo {n} >> {checkpoint}/f; test -e go; cp {checkpoint}/f {output}",
             checkpoint="state/{n}", atomic=True)
    """)
    project.run("-k", status=2)
    (project / "a.tmp").unlink()
    project.write("go")
    assert project.run().ran == ["a.out", "a.tmp", "b.out"]
    assert (project.read("a.out"), project.read("b.out")) == ("a\na\n", "b\nb\n")
