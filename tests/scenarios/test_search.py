"""Which task makes a path, and graphs of unusual shape and size."""

import json
import os
import sys

import pytest

from tests.project import Project


def test_two_tasks_that_claim_one_path_are_both_named(project):
    project.workflow('file(["a", "b"], run="true")\n\nfile("./b", run="true")')
    err = project.run(status=2).err
    assert "Workflowfile:3" in err and "Workflowfile:1" in err and "two tasks claim" in err


def test_a_rule_whose_other_output_is_declared_elsewhere_is_refused(project):
    project.workflow('file("x.b", run="touch x.b")\nrule(["{n}.a", "{n}.b"], run="touch {output}")')
    err = project.run("x.a", status=2).err
    assert "Workflowfile:2" in err and "Workflowfile:1" in err and "two tasks claim 'x.b'" in err


def test_the_most_specific_rule_that_can_be_satisfied_wins(project):
    project.workflow("""
        rule("{n}.txt", "{n}.any", "echo general > {output}")
        rule("{n}.clean.txt", "{n}.raw", "echo specific > {output}")
    """)
    for name in ("a.raw", "a.clean.any", "b.clean.any"):
        project.write(name)
    project.run("a.clean.txt", "b.clean.txt")
    assert (project.read("a.clean.txt"), project.read("b.clean.txt")) == ("specific\n", "general\n")
    err = project.run("c.clean.txt", status=2).err
    assert "Workflowfile:1 would make c.clean.txt from c.clean.any" in err
    assert "Workflowfile:2 would make c.clean.txt from c.raw" in err


def test_two_equally_specific_rules_are_both_named(project):
    project.workflow('rule("a{n}.txt", run="true")\nrule("{n}b.txt", run="true")')
    err = project.run("ab.txt", status=2).err
    assert "neither is more specific" in err and "Workflowfile:1" in err and "Workflowfile:2" in err


def test_a_rule_that_fits_its_own_input_ends_the_search_and_prints_the_chain(project):
    project.workflow('rule("{x}", "{x}.gz", "cp {input} {output}")\nfile("out", "X", "cp {input} {output}")')
    err = project.run(status=2).err
    assert "'out' needs 'X'" in err and "would make X from X.gz, which does not exist" in err
    project.write("X.gz")
    assert project.run().ran == ["X", "out"]


def test_rules_that_undo_each_other_start_from_the_file_that_exists(project):
    project.workflow('rule("{x}.fq", "{x}.gz", "cp {input} {output}")\nrule("{x}.gz", "{x}.fq", "cp {input} {output}")')
    assert "needs it in turn" in project.run("a.fq", status=2).err
    project.write("a.gz")
    assert project.run("a.fq").ran == ["a.fq"]
    assert project.run("a.fq").ran == []


def test_a_search_with_countless_dead_ends_gives_up(project):
    project.workflow('for i in range(20):\n    rule("{x}", f"{{x}}.{i}", "true")')
    assert "the search gave up" in project.run("X", status=2).err


@pytest.mark.parametrize(
    "workflow, status, said",
    [
        ("", 0, "nothing to do"),
        ('task("default", ["a", "b"])\ntask("a", "b")\ntask("b")', 0, "nothing to do"),
        ('file("a", run="touch a", cores=4096)', 2, "4096 cores"),
        ('file("a", run="touch a", labels=["gpu"])', 2, "gpu"),
        ('file("a", "b", "true")\nfile("b", "c", "true")\nfile("c", "a", "true")', 2, "a <- b <- c <- a"),
        ('task("a", "b")\ntask("b", after="a")', 2, "a <- b <- a"),
        ('file("a", "a", "true")', 2, "depends on itself"),
    ],
)
def test_a_workflow_with_nothing_that_can_run_ends_at_once(project, workflow, status, said):
    project.workflow(workflow)
    project.write("hosts.yml", "hosts: [localhost 2]\n")
    run = project.run("-j", "hosts.yml", status=status)
    assert said in run.err.replace(",", "") and run.started == []


AWKWARD = ["a b", "it's", 'say "x"', "$(touch ran)", "`touch ran`", "{input} {x}", "new\nline", "\udcff\udcfe", "*;&"]


@pytest.mark.parametrize("remote", [False, True], ids=["local", "ssh"])
def test_awkward_characters_in_paths_folder_and_environment_are_only_text(tmp_path, request, remote):
    text = "".join(AWKWARD)
    project = Project(tmp_path / text, tmp_path / "scratch")
    request.addfinalizer(project.close)
    hosts = ["-j", request.getfixturevalue("ssh_hosts").write_hosts(project.scratch)] if remote else []
    project.env["INHERITED"] = text
    project.workflow(f"""
        NAMES = [m.name for m in match("in/{{name}}")]
        rule("one/{{name}}", "in/{{name}}", "cp {{input}} {{output}}", temp=True)
        rule("two/{{name}}", "one/{{name}}", '''(cat "{{input}}"; printf %s '{{name}}') > {{output}}''', atomic=True)
        rule("three/{{name}}", "two/{{name}}", lambda t: sh(["cp", t.input, t.output]))
        file("env", run='printf %s "$INHERITED" "$OWN" "$PWD" > {{output}}', env={{"OWN": {text!a}}})
        task("default", ["env", expand("three/{{name}}", name=NAMES)])
    """)
    for name in AWKWARD:
        project.write(f"in/{name}", "from ")
    sources = project.files()
    assert len(project.run("-n", "-s").out.splitlines()) == 1 + 3 * len(AWKWARD)
    assert len(project.run(*hosts).ran) == 1 + 3 * len(AWKWARD)
    assert (project / "env").read_bytes() == os.fsencode(text * 2 + str(project.path))
    for name in AWKWARD:
        assert (project / f"three/{name}").read_bytes() == os.fsencode("from " + name)
    assert project.run(*hosts).ran == []
    project.run("--clean")
    assert project.files() == sources
    assert not list(tmp_path.rglob("ran"))


def test_a_gather_over_100000_files_runs_or_points_to_input_list(project):
    project.workflow("""
        FILES = [f"a-folder-with-a-rather-long-name-as-data-sets-have/{i // 1000}/{i % 1000}" for i in range(100_000)]
        file("listed", FILES, "wc -l < {input_list} > {output}")
        file("spelled", FILES, "ls {input} > {output}")
    """)
    folder = project / "a-folder-with-a-rather-long-name-as-data-sets-have"
    for i in range(1000):
        project.write(f"{folder.name}/0/{i}")
    for i in range(1, 100):
        (folder / str(i)).symlink_to("0")
    run = project.run("-k", "listed", "spelled", status=2)
    assert project.read("listed") == "100000\n"
    assert "{input_list}" in run.err and "limit" in run.err and len(run.err) < 20_000
    assert project.run("listed").ran == []


def test_a_command_of_3_megabytes_runs(project):
    project.workflow("""file("out", run="printf %s " + "x" * 3_000_000 + " > {output}")""")
    project.run()
    assert (project / "out").stat().st_size == 3_000_000


def test_a_chain_of_100000_tasks_whose_first_fails_needs_no_recursion(project):
    project.workflow("""
        for i in reversed(range(100_000)):
            file(f"out/{i}", f"out/{i - 1}" if i else (), "touch {output}" if i else "false")
    """)
    run = project.run(status=2)
    assert "99,999 not run; 1 failed: out/0" in run.err
    project.edit("100_000", "5000")
    assert "and 4,969 more" in project.run("--why", "out/4999").out


COUNTING_STATS = """
import atexit, collections, json, os
counts, stat = collections.Counter(), os.stat
def counting(path, **keywords):
    counts[str(path)] += 1
    return stat(path, **keywords)
os.stat = counting
atexit.register(lambda: open("../stats.json", "w").write(json.dumps(counts)))
import runpy, sys
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("inputs", ["SHARED", '"group"', '"own/{i}", needs=SHARED', '["own/{i}", *SHARED]'])
@pytest.mark.parametrize("made", [False, True], ids=["sources", "made"])
def test_tasks_that_read_the_same_files_share_one_stat_and_one_list_in_the_journal(project, inputs, made):
    readers, files = 40, 256
    project.workflow(f"""
        SHARED = [f"in/{{i}}" for i in range({files})]
        task("group", SHARED)
        if {made}:
            rule("in/{{i}}", run="touch {{output}}")
        rule("out/{{i}}", {inputs}, run="touch {{output}}")
        task("default", expand("out/{{i}}", i=range({readers})))
    """)
    for name in [f"in/{i}" for i in range(files * (not made))] + [f"own/{i}" for i in range(readers)]:
        project.write(name)

    def most_stats():
        project.run("-s", prefix=[sys.executable, "-c", COUNTING_STATS])
        counts = json.loads(project.read("../stats.json"))
        return max(number for path, number in counts.items() if path.startswith("in/"))

    assert most_stats() <= (3 if made else 1)
    assert most_stats() == 1
    mentions = (project / ".pwflow/journal").read_bytes().count(b'"in/')
    assert mentions < (readers * files / 2 if "own" in inputs else 4 * files)


def test_rules_both_ways_never_remake_the_users_file_from_its_derivative(project):
    project.workflow("""
        rule("{p}.gz", "{p}", "gzip -c {input} > {output}")
        rule("{p}.txt", "{p}.txt.gz", "gzip -dc {input} > {output}")
        file("copy", "a.txt", "cp {input} {output}")
    """)
    project.write("a.txt", "old")
    project.run("copy", "a.txt.gz")
    project.write("a.txt", "new")
    assert project.run("copy").ran == ["copy"]
    assert project.read("copy") == project.read("a.txt") == "new"
    (project / "a.txt").unlink()
    assert project.run("copy").ran == ["a.txt", "copy"]


@pytest.mark.parametrize("targets", [("x1.a", "x1.b"), ("x1.b", "x1.a")])
def test_a_closer_rule_for_a_second_output_clashes_in_either_order(project, targets):
    project.workflow("""
        rule(["{s}.a", "{s}.b"], run="echo ran >> log; touch {output}")
        rule("x{s}.b", "source", "touch {output}")
    """)
    project.write("source")
    assert "two tasks claim 'x1.b'" in project.run(*targets, status=2).err
    (project / "source").unlink()
    project.run(*targets)
    assert project.read("log") == "ran\n"


@pytest.mark.parametrize("others", [0, 20], ids=["alone", "in a long list"])
def test_a_rule_makes_both_a_generator_and_what_that_generates(project, others):
    project.workflow(f"""
        rule("{{s}}.o", "{{s}}.c", "cp {{input}} {{output}}")
        file("table.c", "make_table.o", "cp {{input}} {{output}}")
        task("default", ["table.o", *["make_table.c"] * {others}])
    """)
    for text in "one", "other":
        project.write("make_table.c", text)
        project.run()
        assert project.read("table.o") == text


def test_a_second_output_that_fits_no_pattern_is_no_source_for_the_rest_of_a_long_list(project):
    project.workflow("""
        rule(["{s:.+}.bam", "{s}.bai"], "{s}.fq", "cp {input} {output[0]}; cp {input} {output[1]}")
        rule("{s:.+}.stat", "{s}.bai", "cp {input} {output}")
        task("default", ["d/x.bam", *["d/x.stat"] * 20])
    """)
    for text in "one", "other":
        project.write("d/x.fq", text)
        assert project.run().ran == ["d/x.bam", "d/x.stat"]
        assert project.read("d/x.stat") == text


def test_many_ways_to_a_rule_with_an_input_function_are_searched_once(project):
    project.workflow("""
        rule("{s}.0", lambda w: "Workflowfile", "touch {output}")
        rule("{s}.1", "{s}.0", "touch {output}")
        for n in range(2, 31):
            rule(f"{{s}}.{n}", [f"{{s}}.{n - 1}", f"{{s}}.{n - 2}"], "touch {output}")
        task("default", expand("{s}.30", s=range(20)))
    """)
    assert "620 tasks would run" in project.run("-n").err
