"""`temp`: deleted once nothing needs it, and remade only for a reader that must run."""

import pytest

from tests.scenarios.rerunning import SMALL_LIMIT, forget, set_time

TWO_READERS = """
    task("default", ["a", "b"])
    file("a", "t2", "cp {input} {output}")
    file("b", "t2", "cat {input} > {output}")
    file("t2", "t1", "cp {input} {output}", temp=True)
    file("t1", "src", "(cat {input}; seq 100) > {output}", temp=True)
"""


@pytest.fixture
def built(project):
    project.workflow(TWO_READERS)
    project.write("pwflow.yml", SMALL_LIMIT)
    project.write("src", "1\n")
    assert project.run().ran == ["a", "b", "t1", "t2"]
    assert project.files() == ["a", "b", "pwflow.yml", "src"]
    return project


def test_a_deleted_temp_is_remade_only_for_a_reader_that_must_run(built):
    assert built.run().ran == []
    built.edit('"cat {input} >', '"tac {input} >')
    assert built.run("-n").reasons == {
        "t1": "it is missing, and b needs it",
        "t2": "it is missing, and b needs it",
        "b": "its command changed",
    }
    assert built.run().ran == ["b", "t1", "t2"]
    assert built.files() == ["a", "b", "pwflow.yml", "src"]
    assert built.run().ran == []


def test_a_change_behind_a_deleted_temp_reaches_its_readers(built):
    built.write("src", "2\n")
    assert built.run().ran == ["a", "b", "t1", "t2"]


def test_a_change_behind_a_temp_that_was_cleaned_reaches_its_readers(built):
    built.run("--clean", "t2")
    assert built.run().ran == []
    built.run("--clean", "t2")
    built.write("src", "2\n")
    assert sorted(built.run("-n").reasons) == built.run().ran == ["a", "b", "t1", "t2"]


def test_with_no_record_the_readers_of_a_temp_are_compared_with_its_inputs(built):
    forget(built)
    assert built.run().ran == []
    forget(built)
    set_time(built, 0, "b")
    assert sorted(built.run("-n").reasons) == built.run().ran == ["b", "t1", "t2"]
    forget(built)
    (built / "b").unlink()
    assert sorted(built.run("-n").reasons) == built.run().ran == ["b", "t1", "t2"]


def test_a_temp_that_is_named_as_a_target_is_kept(built):
    assert built.run("t2", "a").ran == ["t1", "t2"]
    assert built.files() == ["a", "b", "pwflow.yml", "src", "t2"]
    assert built.run().ran == []
    assert not (built / "t2").exists()


def test_a_temp_stays_while_a_reader_has_not_succeeded(built):
    built.edit('"cat {input} >', '"false >')
    built.run(status=2)
    assert (built / "t2").exists()
    built.edit("false", "date")
    assert built.run().ran == ["b"]
    assert not (built / "t2").exists()


def test_an_adopted_temp_is_not_deleted(project):
    project.workflow(TWO_READERS)
    project.write("src"), project.write("t1", "by hand")
    assert project.run().ran == ["a", "b", "t2"]
    assert project.files() == ["a", "b", "src", "t1"]


def test_the_rest_of_a_temp_that_is_partly_gone_is_deleted(project):
    project.workflow('file("out", "x", "cp x out")\nfile(["x", "y"], run="touch x y", temp=True)')
    project.run("out", "x")
    (project / "x").unlink()
    assert project.run().ran == []
    assert project.files() == ["out"]


def test_touch_and_force_pass_through_deleted_temps(built):
    built.write("src", "2\n")
    built.run("-t")
    assert built.run().ran == []
    assert built.run("--force", "a").ran == ["a", "t1", "t2"]
    assert built.run("-B").ran == ["a", "b", "t1", "t2"]
    assert built.files() == ["a", "b", "pwflow.yml", "src"]


def test_a_thousand_chains_hold_about_as_many_temps_as_there_are_cores(project):
    project.write("pwflow.yml", SMALL_LIMIT)
    project.workflow("""
        rule("big/{i}", run="printf %100s {i} > {output}", temp=True)
        rule("small/{i}", "big/{i}", "set -- big/*; echo $# > {output}")
        task("default", expand("small/{i}", i=range(1000)))
    """)
    assert len(project.run("-sj4").ran) == 2000
    at_once = sorted(int(project.read(f"small/{i}")) for i in range(1000))
    assert at_once[500] <= 5 and at_once[-1] <= 16, at_once[::50]
    assert list((project / "big").iterdir()) == []
    assert project.run("-j4").ran == []


def test_a_temp_is_held_while_a_later_that_depends_on_it_is_open(project):
    project.workflow("""
        file("out", later("list", lambda: file("late", "big", "cp {input} {output}")), "cp {input} {output}")
        file("list", "big", "touch {output}")
        file("big", run="echo data > {output}", temp=True)
    """)
    assert project.run().started == ["big", "list", "late", "out"]
    assert project.files() == ["late", "list", "out"]
    assert project.run().ran == []


def test_a_late_reader_gets_a_temp_that_was_already_deleted(project):
    project.workflow("""
        task("default", ["early", later("list", lambda: file("late", "big", "cp {input} {output}"))])
        file("early", "big", "cp {input} {output}")
        file("list", run="until test -e early -a ! -e big; do sleep 0.01; done; touch {output}")
        file("big", run="echo data > {output}", temp=True)
    """)
    assert project.run("-j2").ran == ["big", "big", "early", "late", "list"]
    assert project.files() == ["early", "late", "list"] and project.read("late") == "data\n"
    assert project.run().ran == []


def test_a_temp_stays_while_an_output_links_to_it(project):
    project.workflow("""
        file("end", "d/link", "cat {input} > {output}")
        file("d/link", "temp", "ln -s ../{input} {output}")
        file("temp", run="echo data > {output}", temp=True)
    """)
    assert "d/link links to it" in project.run().err
    assert project.run().started == []
    assert project.read("end") == project.read("d/link") == "data\n"
