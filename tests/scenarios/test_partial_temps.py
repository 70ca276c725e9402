"""`temp=[names]`, and temps that only `keep` results are made from."""

import pytest

ALIGN = """
    rule({"sam": "{s}.sam", "bam": "{s}.bam"}, "{s}.in", "tee {output.sam} < {input} > {output.bam}", temp=["sam"])
    rule("{s}.flags", "{s}.sam", "cat {input} > {output} # flags")
    rule("{s}.depth", "{s}.bam", "cat {input} > {output} # depth")
    task("default", ["a.bam", "a.flags", "a.depth"])
"""


@pytest.fixture
def aligned(project):
    project.write("a.in", "reads\n")
    project.workflow(ALIGN)
    assert project.run().ran == ["a.depth", "a.flags", "a.sam"]


def run_as_foretold(project, *args):
    foretold = sorted(project.run("-n", *args).reasons)
    ran = project.run(*args).ran
    assert ran == foretold
    return ran


def test_only_the_named_outputs_go_and_only_their_readers_bring_them_back(project, aligned):
    files = ["a.bam", "a.depth", "a.flags", "a.in"]
    assert project.files() == files
    assert project.run().events("planned")[0]["to_check"] == 0
    (project / "a.in").touch()
    assert run_as_foretold(project) == []
    project.edit("# depth", "# depth 2")
    assert run_as_foretold(project) == ["a.depth"]
    project.edit("# flags", "# flags 2")
    assert run_as_foretold(project) == ["a.flags", "a.sam"]
    assert project.files() == files
    (project / "a.bam").unlink()
    assert project.run().ran == ["a.sam"]
    project.write("a.in", "more reads\n")
    assert run_as_foretold(project) == ["a.depth", "a.flags", "a.sam"]
    assert project.files() == files
    assert run_as_foretold(project) == []


def test_a_temporary_output_stays_if_it_is_the_target(project, aligned):
    assert run_as_foretold(project, "a.sam") == ["a.sam"]
    assert project.read("a.sam") == "reads\n"
    assert project.run().started == []
    assert "a.sam" not in project.files()


def test_no_reader_runs_while_the_other_outputs_are_replaced(project, aligned):
    project.edit("# ", "# 2 ")
    events = [(event["event"], event.get("task")) for event in project.run("-j2").events()]
    assert events.index(("attempt_ended", "a.sam")) < events.index(("attempt_started", "a.depth"))


def test_a_later_may_ask_for_a_temporary_output(project, aligned):
    project.append('file("late", later("a.depth", lambda: "a.sam"), "cat {input} > {output}")')
    assert project.run("late").ran == ["a.sam", "late"]
    assert project.run("late").started == []
    assert "a.sam" not in project.files()


def test_a_temp_that_nothing_reads_goes_at_once(project):
    project.workflow('file(["a", "b/"], run="touch a b/c", temp="b/")')
    project.run()
    assert project.files() == ["a"]
    assert project.run().started == []
    project.edit('temp="b/"', 'temp=["c"]')
    assert "Workflowfile:1: temp: there is no output 'c'; there are a, b/" in project.run(status=2).err


def test_a_temp_is_not_made_for_a_result_that_is_kept_anyway(project):
    project.write("in", "1")
    project.workflow("""
        file("result", "second", "cp {input} {output}", keep=True)
        file("second", "first", "cp {input} {output}", temp=True)
        file("first", "in", "cp {input} {output}", temp=True)
    """)
    project.run()
    project.write("in", "22")
    assert run_as_foretold(project) == []
    assert "is kept although its input in changed" in project.run().err
    assert run_as_foretold(project, "--force", "result") == ["first", "result", "second"]
    assert project.read("result") == "22"
    assert "kept" not in project.run().err


def test_a_temp_that_a_later_returns_is_remade_for_its_reader(project):
    project.workflow("""
        file("result", later([], lambda: "temp"), "cp {input} {output}")
        file("temp", run="echo 1 > {output}", temp=True)
    """)
    project.run()
    project.edit("echo 1", "echo 2")
    project.run()
    assert project.read("result") == "2\n"
