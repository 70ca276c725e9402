"""A rule's name, or a glob, as a target and in the views."""

import json

import pytest

STEPS = """
rule("trim/{id}.fq", run="echo {id} > {output}", name="trim")
rule("align/{id}.bam", "trim/{id}.fq", "cp {input} {output}", name="align")

@rule("calls/{id}.vcf", "align/{id}.bam")
def call(t):
    open(t.output[0], "w").close()

file("notes.txt", run="touch {output}", name="notes")
task("default", expand("calls/{id}.vcf", id=["s1", "s10", "s2"]))
"""
BAMS = ["align/s1.bam", "align/s10.bam", "align/s2.bam"]

PIECES = """
file("pieces/", run="seq 2 | split -l 1 -d - {output}")
file("index", run="touch {output}")
rule("{x}.idx", run="touch {output}", name="indexing")
rule("square/{piece}", "pieces/{piece}", "cp {input} {output}", name="square")
rule("cube/{piece}", "square/{piece}", "cp {input} {output}")
found = later("pieces/", lambda: [f"cube/{m.piece}" for m in match("pieces/{piece}")])
task("default", ["a.idx", file("all", found, "cat {input} > {output}")])
"""


def test_a_name_builds_up_to_its_step_and_redoes_it(project):
    project.workflow(STEPS)
    assert project.run("align").ran == [*BAMS, "trim/s1.fq", "trim/s10.fq", "trim/s2.fq"]
    assert project.run("align").ran == []
    assert project.run("--force", "align").ran == BAMS
    assert project.run("--force", "align/{id}.bam").ran == BAMS
    assert len(project.run("call").ran) == 3
    assert project.run("notes").ran == ["notes.txt"]
    project.edit('name="align"', 'name="mapping"')
    project.run("-q", "default", "notes")


def test_a_glob_chooses_among_the_outputs(project):
    project.workflow(STEPS)
    assert project.run("trim/s1*.fq").ran == ["trim/s1.fq", "trim/s10.fq"]
    assert project.run("--force", "./**/s?.fq").ran == ["trim/s1.fq", "trim/s2.fq"]
    for glob in ("*.fq", "trim/x*.fq", "trim/x?.fq"):
        assert f"needs no output that fits the glob '{glob}'" in project.run(glob, status=2).err
    assert project.run("trim/HLA-A*02.fq").ran == ["trim/HLA-A*02.fq"]


def test_the_views_show_names(project):
    project.workflow(STEPS)
    assert "by rule: trim 3, align 3, call 3" in project.run("-n").err
    assert "  align: align/{id}.bam\n" in project.run("-T").out
    assert project.run("--why", "trim").out.count("(trim, Workflowfile:1): it is missing") == 3
    project.run("--graph", "g.json", "--fold", "0")
    assert "align" in [node["name"] for node in json.loads(project.read("g.json"))["nodes"]]
    assert "] align/s1.bam (align)\n" in project.run().err
    assert [rule["label"] for rule in json.loads(project.run("--json").out)["rules"]] == ["trim", "align", "call"]
    project.edit("cp {input} {output}", "false")
    assert "  rule:     align\n" in project.run(status=2).err
    assert "exit status 1" in project.run("--log", "align").out


def test_a_name_reaches_behind_a_later_and_builds_no_other_branch(project):
    project.workflow(PIECES)
    assert project.run("indexing").ran == ["a.idx"]
    assert project.run("square").ran == ["pieces", "square/00", "square/01"]
    assert project.run("--force", "square").ran == ["square/00", "square/01"]
    assert project.run("cube/*1").ran == ["cube/01"]
    assert "no output that fits" in project.run("cube/x*", status=2).err


@pytest.mark.parametrize(
    ("added", "target", "message"),
    [
        ("", "allign", "did you mean 'align'?"),
        ('rule("{x}.y", run="true", name="unused")', "unused", "needs no task of the rule 'unused'"),
        ('rule("{x}.y", run="true", name="align")', "align", "the name 'align' is taken already, at Workflowfile:2"),
        ('rule("{x}.y", run="true", name="a b")', "align", "'a b' cannot name a rule"),
    ],
)
def test_a_mistake_is_refused(project, added, target, message):
    project.workflow(STEPS + added)
    assert message in project.run(target, status=2).err
    assert project.files() == []
