"""Which task makes a path."""

import pytest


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
