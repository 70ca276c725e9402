"""--prune removes only pwflow's own work that the workflow no longer has."""

import shutil

import pytest

SAMPLES = """
rule("bam/{s}", "reads/{s}", "cp {input} {output}; touch {output}.idx", atomic=True)
rule("vcf/{s}", "bam/{s}", "cp {input} {output}; test ! -e fail")
task("default", expand("vcf/{s}", s=param("samples", ["a", "b"])))
task("extra", file("extra.txt", run="touch {output}"))
"""


def removed(project, *args):
    return sorted(line.split()[-1] for line in project.run("--prune", *args).out.splitlines())


@pytest.fixture
def built(project):
    project.workflow(SAMPLES)
    for name in "abc":
        project.write(f"reads/{name}", name)
    project.run()
    return project


def test_a_dropped_sample_goes_and_all_else_stays(built):
    built.run("extra", "vcf/c")
    built.write("other.py", 'file("others", run="touch {output}")')
    built.run("-f", "other.py")
    assert removed(built) == []
    built.edit('["a", "b"]', '["a"]')
    before = built.files()
    assert removed(built, "-n") == ["bam/b", "bam/b.idx", "vcf/b"]
    assert built.files() == before
    assert removed(built) == sorted(set(before) - set(built.files())) == ["bam/b", "bam/b.idx", "vcf/b"]
    built.run("-q", "default", "vcf/c", "extra.txt")
    assert "nothing to prune" in built.run("--prune").err


def test_what_is_altered_kept_or_still_read_stays(built):
    built.append('file("dear", run="touch {output}", keep=True)')
    built.run("dear")
    built.write("vcf/b", "edited")
    built.write("reads.sh", "cat bam/b")
    built.workflow('file("x", "vcf/a", "sh reads.sh > {output}")')
    run = built.run("--prune")
    assert sorted(run.out.splitlines()) == ["removed bam/a", "removed bam/a.idx", "removed bam/b.idx"]
    for line in (
        "vcf/a stays: the workflow still uses",
        "vcf/b stays: it was altered",
        "dear stays: it is marked keep",
    ):
        assert line in run.err


def test_only_its_own_copies_go(built):
    built.write("fail")
    built.write("vcf/b", "edited")
    built.run("-k", "--force", "vcf/a", "vcf/b", status=2)
    built.write("vcf/b._fail_", "looked into")
    built.write("notes._old_")
    assert removed(built) == ["vcf/a._fail_", "vcf/a._old_"]
    assert (built.read("vcf/b._old_"), built.read("vcf/b._fail_")) == ("edited", "looked into")


def test_a_param_that_was_given_has_to_be_given_again(built):
    built.run("samples=a,b,c")
    assert "a value for the param 'samples'" in built.run("--prune").err
    assert removed(built, "samples=b,c") == ["bam/a", "bam/a.idx", "vcf/a"]


def test_nothing_goes_while_the_data_is_away(built):
    built.edit('param("samples", ["a", "b"])', '[m.s for m in match("reads/{s}")]')
    shutil.rmtree(built / "reads")
    assert "is missing or empty" in built.run("--prune", status=2).err
    assert len(built.files()) == 6


def test_what_a_later_adds_belongs_to_the_workflow(project):
    project.workflow("""
        file("list", "names", "cp {input} {output}")
        task("default", later("list", lambda: [file(n, run="touch {output}") for n in open("list").read().split()]))
    """)
    project.write("names", "a b")
    project.run()
    assert removed(project) == []
    project.write("names", "a")
    assert "build that first" in project.run("--prune", status=2).err
    project.run()
    assert removed(project) == ["b"]
