"""`include` with `prefix` and `params`."""

import pytest

QC = """
DEPTH = param("depth", 1)
task("default", "report.txt")
rule("{s}.txt", "reads/{s}.fq", "head -n {params.depth} {input} > {output}", params={"depth": DEPTH},
     log="logs/{s}.log")
rule("{s}.count", lambda w: {"lines": f"{w.s}.txt"}, "wc -l < {input.lines} > {output}")

@file("report.txt", ["a.count", "notes.txt"])
def report(t):
    print(DEPTH, param_free, *(open(path).read().strip() for path in t.input), file=open(t.output, "w"))

param_free = param("word", "plain")
"""


def with_qc(project, workflow):
    project.write("qc/Workflowfile", QC)
    project.write("reads/a.fq", "1\n2\n3\n4\n")
    project.write("notes.txt", "noted\n")
    project.workflow(workflow)


def test_a_part_can_be_included_twice_with_its_own_files_and_params(project):
    with_qc(
        project,
        """
        DEPTH = "mine"
        deep = include("qc/Workflowfile", prefix="deep/", params={"depth": "3"})
        include("qc/Workflowfile", prefix="shallow-")
        file("both", [deep, "shallow-report.txt"], f"echo {DEPTH} | cat - {{input}} > {{output}}")
        """,
    )
    project.write("a.txt", "left by a run of the part alone\n")
    project.run()
    assert project.read("both") == "mine\n3 plain 3 noted\n1 plain 1 noted\n"
    assert (project / "deep/logs/a.log").exists()
    assert project.run().started == project.run("deep:default", "shallow:default").started == []
    project.run("depth=2", "word=given")
    assert project.read("both") == "mine\n3 given 3 noted\n2 given 2 noted\n"


def test_a_workflow_that_only_includes_builds_each_part(project):
    with_qc(project, 'for n in (1, 2): include("qc/Workflowfile", prefix=f"{n}", params={"depth": n})')
    assert {"1/report.txt", "2/report.txt"} <= set(project.run().ran)


def test_a_part_may_have_params_and_no_prefix(project):
    project.write("say.py", 'task("default", run="echo {params.word}", params={"word": param("word")})')
    project.workflow('for word in "ab": include("say.py", params={"word": word})')
    assert project.run().ran == ["say2:default", "say:default"]


def test_a_param_that_the_part_does_not_read_is_refused(project):
    with_qc(project, 'include("qc/Workflowfile", prefix="x/", params={"dept": 2})')
    assert "Workflowfile:1: qc/Workflowfile reads no param 'dept' (did you mean 'depth'?)" in project.run(status=2).err


def test_parts_nest_and_read_what_their_includers_make(project):
    with_qc(
        project, 'include("outer.py", prefix="o/")\nfile("seed", run="seq 2 > {output}")\ntask("default", "o:default")'
    )
    project.write(
        "outer.py",
        'task("default", include("qc/Workflowfile", prefix="i/", params={"depth": 9}))\n'
        'rule("reads/{s}.fq", "seed", "cp {input} {output}")',
    )
    assert project.run().ran == ["o/i/a.count", "o/i/a.txt", "o/i/report.txt", "o/reads/a.fq", "seed"]
    assert project.read("o/i/report.txt") == "9 plain 2 noted\n"


def test_later_in_a_part_finds_and_declares_under_the_prefix(project):
    project.write(
        "split.py",
        """
def squares():
    return [file(f"squares/{m.n}", m.path, "n=$(cat {input}); echo $((n * n)) > {output}") for m in match("pieces/{n}")]

file("all.txt", later("pieces/", squares), "cat {input} > {output}")
file("pieces/", run="seq {params.n} | split -l 1 -d - {output}", params={"n": param("n")})
""",
    )
    project.workflow('for n in (2, 3): include("split.py", prefix=f"n{n}/", params={"n": n})')
    project.run()
    assert [project.read("n2/all.txt"), project.read("n3/all.txt")] == ["1\n4\n", "1\n4\n9\n"]
    assert project.run().started == []
    assert all(name.startswith(("n2/", "n3/", "split.py")) for name in project.files())


@pytest.mark.parametrize(
    ("helper", "statement"),
    [
        ("helpers.py", "import helpers"),
        ("lib/helpers.py", "from lib import helpers"),
        ("helpers.py", "from via_{part} import helpers"),
    ],
)
def test_no_part_gets_the_helper_module_of_another(project, helper, statement):
    for part in "pq":
        project.write(f"{part}/{helper}", f"WORD = '{part}'")
        project.write(f"{part}/via_{part}.py", "import helpers")
        project.write(
            f"{part}/Workflowfile",
            statement.format(part=part) + '\nfile("o", run="echo " + helpers.WORD + " > {output}")',
        )
    project.workflow('for part in "pq": include(f"{part}/Workflowfile", prefix=f"out/{part}")')
    assert f"could be p/{helper} or q/{helper}" in project.run(status=2).err
    assert not (project / "out").exists()
    project.edit('f"{part}/Workflowfile"', '"q/Workflowfile"')
    project.run()
    assert project.read("out/p/o") == project.read("out/q/o") == "q\n"


@pytest.mark.parametrize("own", ['file("x", run="echo own > {output}")', 'rule("{n}", run="echo own > {output}")'])
def test_a_command_may_not_name_the_top_level_twin_of_its_parts_file(project, own):
    project.write("x", "top\n")
    project.write("shared.txt", "shared\n")
    project.write("part.py", f'file("y", "x", "cat x shared.txt > {{output}}")\n{own}')
    project.workflow('include("part.py", prefix="p/")')
    err = project.run(status=2).err
    assert "part.py:1: this task names x, which is the top-level file and not p/x" in err and "{input}" in err
    assert not (project / "p").exists()
    project.edit("cat x", "cat {input}", "part.py")
    project.run()
    assert project.read("p/y") == "own\nshared\n"
