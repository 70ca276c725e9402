"""Where a path, a missing input or a flag could be taken in two ways, pwflow does the clear thing or refuses."""

import os

import pytest

from tests.scenarios.rerunning import forget

COPY = '"cat {input} > {output}"'
SPLIT = 'rule("{sample}_{method}.out", %s"echo {sample} by {method} > {output}")\n'


def test_a_tilde_is_the_home_folder(project):
    home = {"HOME": str(project.scratch)}
    (project.scratch / "a.in").write_text("a")
    (project.scratch / "more.py").write_text(f'rule("~/{{s}}.mid", "~/{{s}}.in", {COPY})')
    project.workflow(f"""
        include("~/more.py")
        file("~/out", ["~/a.mid", glob("~/*.in"), match("~/{{s}}.in")], {COPY})
        file("~/copy", "~/out", {COPY})
    """)
    project.run("~/copy", env=home)
    assert (project.scratch / "copy").read_text() == "aaa" and project.files() == []
    assert len(project.run("-W", "~/out", "~/copy", env=home).ran) == 1


@pytest.mark.parametrize("args", [["a.mid"], ["a.out"], ["-B", "a.out"], ["--clean", "a.out"]])
def test_an_output_that_has_lost_its_input_is_no_source(project, args):
    project.workflow(f'rule("{{s}}.mid", "{{s}}.in", {COPY})\nrule("{{s}}.out", "{{s}}.mid", {COPY})')
    project.write("a.in")
    project.write("b.mid")
    project.run("a.out", "b.out")
    (project / "a.in").unlink()
    assert "Workflowfile:1: 'a.mid' is made from 'a.in'" in project.run(*args, status=2).err
    project.append('file("a.mid")')
    assert project.run("a.out", "b.out").ran == []


@pytest.mark.parametrize("also_lost", [None, "the record", "the output"])
def test_a_general_rule_does_not_take_over_when_an_input_is_lost(project, also_lost):
    project.workflow("""
        rule("{s}.trimmed.bam", ["{s}.fq", "{s}.adapters"], "echo specific > {output}")
        rule("{s}.bam", "{s}.fq", "echo general > {output}")
    """)
    for name in "a.fq", "a.trimmed.fq", "a.adapters", "b.trimmed.fq":
        project.write(name)
    project.run("a.trimmed.bam", "b.trimmed.bam")
    (project / "a.adapters").unlink()
    if also_lost == "the record":
        forget(project)
    elif also_lost:
        (project / "a.trimmed.bam").unlink()
    assert "'a.adapters', which does not exist" in project.run("a.trimmed.bam", status=2).err
    assert project.run("b.trimmed.bam").ran == []


def test_a_rule_with_an_input_of_its_own_takes_over(project):
    project.workflow(f'rule("{{s}}.bam", "{{s}}.fq", {COPY})\nrule("{{s}}.bam", "{{s}}.fq.gz", {COPY})')
    project.write("a.fq")
    project.run("a.bam")
    (project / "a.fq").rename(project / "a.fq.gz")
    assert project.run("a.bam").ran == ["a.bam"]


@pytest.mark.parametrize(
    "workflow",
    [
        SPLIT % "(), " + 'task("default", expand("{sample}_{method}.out", sample="a", method="b_c"))',
        SPLIT % "(), " + 'task("default", expand("{x}_{y}.out", x=["a", *range(20)], y="b_c"))',
        SPLIT % '"{sample}.in", ' + 'task("default", "a_b_c.out")',
        SPLIT % 'lambda w: {"a": "a.in"}[w.sample], ' + 'task("default", "a_b_c.out")',
        SPLIT % "(), " + 'rule("{sample}/{method}", "{sample}_{method}.out", "touch {output}")\ntask("t", "a/b_c")',
    ],
    ids=["expand", "expand with other names", "the input", "a sample sheet", "the reader"],
)
def test_what_is_known_decides_how_a_path_is_split(project, workflow):
    project.write("a.in")
    project.workflow(workflow)
    project.run()
    assert project.read("a_b_c.out") == "a by b_c\n"


def test_a_split_that_would_be_a_guess_is_refused_where_it_matters(project):
    project.workflow(SPLIT % "(), " + 'rule("{x}_{y}.py", run=lambda t: open(t.output[0], "w").close())')
    project.append('rule("{x}_{y}.same", "{x}_{y}.py", "touch {output}")')
    assert "sample=a_b, method=c; or sample=a, method=b_c" in project.run("a_b_c.out", status=2).err
    assert len(project.run("a_b.out", "a_b_c.same").ran) == 3


def test_match_gives_no_wildcard_that_is_in_doubt(project):
    project.write("a_b_c.fq")
    project.workflow('print([m.path for m in match("{x}_{y}.fq")])\n[m.x for m in match("{x}_{y}.fq")]')
    run = project.run(status=2)
    assert "a_b_c.fq" in run.out and "Workflowfile:2" in run.err and "more than one way" in run.err


@pytest.mark.parametrize(
    "workflow, args, advice",
    [
        ('rule("o/{s}", run="touch {output}")', ["--force", "o/*"], "no output that fits the glob"),
        ('rule("o/{s}", run="touch {output}")', ["o/{a,b}"], "braces are not expanded"),
        ('file("o/*.txt", run="touch {output}")', [], "a glob is not expanded"),
        ('file("x", "*.fq", "touch x")', [], "a glob is not expanded"),
        ('file("{sample}.txt", run="touch {output}")', [], "only a `rule` has wildcards"),
        ('file("x", "{s}.in", "touch x")\nrule("{s}.in", run="touch {output}")', [], "only a `rule` has wildcards"),
        ('file("$SCRATCH/x", run="touch {output}")', [], "variables are not filled in"),
        ('file("x", run="touch x")', ["-W", "typo"], "no task reads typo"),
        ('file("x", run="touch x")', ["--force", "Workflowfile"], "no task makes Workflowfile"),
        ('file("x", run="touch x")', ["--clean", "Workflowfile"], "no task makes it"),
        ('file("x", run="touch x")', ["-t"], "x is not accepted"),
    ],
)
def test_a_refusal_makes_nothing_and_does_not_end_with_0(project, workflow, args, advice):
    project.workflow(workflow)
    assert advice in project.run(*args, status=2).err and project.files() == []


def test_a_name_may_hold_the_characters_of_a_glob(project):
    project.write("*.in")
    project.workflow(f'rule("{{s}}.txt", run="touch {{output}}")\nrule("{{s}}.out", "{{s}}.in", {COPY})')
    assert len(project.run("HLA-A*02:01.txt", "x[1].txt", "*.out").ran) == 3


@pytest.mark.parametrize(
    "workflow, built",
    [
        ('task("all", [made("a"), made("b")])', ["a", "b"]),
        ('task(\n"all",\n[file(n, run="touch {output}") for n in "ab"],\n)\nmade("c")', ["a", "b"]),
        ('file("b", [made("a")], "touch b")', ["a", "b"]),
        ('a = made("a")\ntask("all", [a, made("b")])', ["a"]),
        ('made("a"); task("all", ["a", made("b")])', ["a"]),
        ('for n in "ab": file(n, ["a"] * (n == "b"), "touch {output}")', ["a"]),
    ],
)
def test_the_default_is_the_task_that_is_written_first(project, workflow, built):
    project.workflow('def made(name):\n    return file(name, run="touch {output}")\n' + workflow)
    assert project.run().ran == built


def test_match_and_glob_agree_on_hidden_files(project):
    for name in "r/a.fq", "r/._a.fq", "r/.git/b.fq", "r/d/.c.fq":
        project.write(name)
    project.workflow("""
        assert glob("r/*.fq") == [m.path for m in match("r/{s}.fq")] == ["r/a.fq"]
        assert glob("r/**/*.fq") == [m.path for m in match("r/{s:.+}.fq")] == ["r/a.fq"]
        assert glob("r/.*.fq") == [m.path for m in match("r/.{s}.fq")] == ["r/._a.fq"]
    """)
    project.run()


@pytest.mark.parametrize("call", ['glob("r/*/*.fq")', 'glob("r/*/x.fq")', 'glob("r/**/*.fq")', 'match("r/{s}/x.fq")'])
def test_a_folder_that_cannot_be_read_is_an_error(project, call):
    project.write("r/locked/x.fq")
    project.workflow(call)
    (project / "r/locked").chmod(0)
    prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    err = project.run(status=2, prefix=prefix).err
    (project / "r/locked").chmod(0o700)
    assert "Workflowfile:1" in err and "r/locked" in err


def test_a_source_that_may_be_half_written_is_used_only_once_it_is_accepted(project):
    project.workflow(f'file("out", "mid", {COPY})\nfile("mid", run="echo half > mid; false")')
    project.run("--failed-target", "leave", status=2)
    project.workflow(f'file("out", "mid", {COPY})')
    assert "mid may be half written" in project.run(status=2).err
    project.run("-t", "mid")
    assert project.run().ran == ["out"]


def test_what_if_takes_a_script_that_a_command_names(project):
    project.write("tool.sh", "echo a")
    project.workflow('file("out", run="bash tool.sh > out")')
    project.run()
    assert project.run("-W", "tool.sh").ran == ["out"]
