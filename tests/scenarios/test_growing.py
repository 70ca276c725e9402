"""Graphs that change as they run: `later` and `optional`."""

import signal

import pytest

from tests.scenarios.rerunning import until

SPLIT = """
    def parts():
        return [f"done/{m.name}" for m in match("parts/{name}")]

    file("all", ["head", later("parts/", parts)], "echo {input} > {output}")
    file("parts/", "names", "for name in $(cat names); do echo $name > parts/$name; done")
    rule("done/{name}", "parts/{name}", "cp {input} {output}")
    file("head", run="touch {output}")
"""


def test_the_paths_that_later_returns_take_its_place(project):
    project.workflow(SPLIT)
    project.write("names", "a b")
    assert project.run().ran == ["all", "done/a", "done/b", "head", "parts"]
    assert project.read("all") == "head done/a done/b\n"
    assert project.run().ran == []
    project.write("names", "b c")
    assert project.run().ran == ["all", "done/c", "parts"]
    assert project.read("all") == "head done/b done/c\n"


def test_a_dry_run_marks_what_waits_on_later_as_unknown_and_expands_what_it_can(project):
    project.workflow(SPLIT)
    project.write("names", "a b")
    dry = project.run("-n")
    assert dry.reasons == {
        "head": "it is missing",
        "parts": "it is missing",
        "later(parts/)": "unknown until parts is built",
        "all": "unknown until parts is built, since it waits on `later`",
    }
    assert "`later` may add more" in dry.err
    project.run("parts/")
    assert sorted(project.run("-n").reasons) == project.run().ran == ["all", "done/a", "done/b", "head"]


def test_a_dry_run_judges_what_later_adds_after_its_inputs(project):
    project.workflow("""
        task("default", [later("src", lambda: "late"), "early"])
        file("late", "early", "cp {input} {output}")
        file("early", "src", "cp {input} {output}")
    """)
    for text in "12":
        project.write("src", text)
        assert list(project.run("-n").reasons) == project.run().started == ["early", "late"]


def test_a_dry_run_lists_the_temps_of_a_reader_that_waits_on_later_and_is_missing(project):
    project.workflow(SPLIT.replace('"touch {output}"', '"touch {output}", temp=True'))
    project.write("names", "a")
    assert project.run("-n").reasons["head"] == "it is missing, and all needs it"


def test_later_in_a_rule_is_given_the_wildcards_and_may_nest(project):
    project.workflow("""
        def second(w):
            return later(f"{w.n}.two", lambda: file(f"{w.n}.leaf", run="echo {task} > {output}"))

        rule("{n}.all", {"found": later("{n}.one", second)}, "cat {input.found} > {output}")
        rule("{n}.{step:one|two}", run="touch {output}")
    """)
    assert len(project.run("a.all", "b.all").ran) == 8
    assert project.read("b.all") == "b.leaf\n"
    assert project.run("a.all", "b.all").ran == []


def test_a_restart_between_expansions_repeats_no_finished_work(project):
    project.workflow(f"""
        def step(i):
            wait = "touch began; {until("go")}; " if i == 20 else ""
            made = file(f"out/{{i}}", f"out/{{i - 1}}" if i else (), wait + "echo {{task}} >> log; touch {{output}}")
            return later(made, lambda: step(i + 1)) if i < 39 else made

        task("default", step(0))
    """)
    first = project.start()
    project.await_file("began")
    first.process.send_signal(signal.SIGKILL)
    first.wait(None)
    project.await_no_processes()
    project.write("go")
    assert len(project.run().ran) == 20
    assert project.read("log").split() == [f"out/{i}" for i in range(40)]


@pytest.mark.parametrize("flags", [[], ["-n"]])
def test_a_cycle_through_later_is_explained(project, flags):
    project.workflow('file("a", later("src", lambda: "b"), "touch a")\nfile("b", "a", "touch b")')
    project.write("src")
    err = project.run(*flags, status=2).err
    assert "itself" in err and "later(src)" in err


RUNS = """
    NAMES = ["a.out", "b.out", "c.out"]
    file("all", %s, "echo {input} > {output}")
    rule("{n}.out", "{n}.mid", "cp {input} {output}; test ! -e {n}.bad")
    rule("{n}.mid", run="test ! -e {n}.worse; echo {n} > {output}", temp=True)
"""


@pytest.mark.parametrize(
    "inputs",
    ["optional(NAMES)", 'optional(later("Workflowfile", lambda: NAMES))', "later([], lambda: optional(NAMES))"],
)
def test_a_gather_takes_the_optional_inputs_that_worked(project, inputs):
    project.workflow(RUNS % inputs)
    project.write("a.bad"), project.write("c.worse")
    assert "2 optional failed" in project.run().err
    assert project.read("all") == "b.out\n"
    assert project.run().ran == []
    (project / "a.bad").unlink()
    assert project.run().ran == ["a.out", "all"]
    assert project.read("all") == "a.out b.out\n"
    project.write("b.worse")
    project.edit("echo {n}", "echo new {n}")
    project.run()
    assert project.read("all") == "a.out\n"


def test_an_optional_input_that_another_task_requires_fails_the_run(project):
    project.workflow(RUNS % "optional(NAMES)")
    project.write("a.bad")
    assert "all" in project.run("-k", "all", "a.out", status=2).ran
