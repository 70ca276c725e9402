"""What a task has made of a source that it moved or removed may be the only copy, and is never deleted."""

import pytest

from tests.scenarios.harm import kill_together

RAW = "irreplaceable\n"


def holders(project):
    return [name for name in project.files() if project.read(name) == RAW]


@pytest.mark.parametrize("atomic", [False, True])
@pytest.mark.parametrize("command", ["mv {input} {output}", "cat {input} > {output}; : > {input}"])
def test_a_temp_that_took_a_source_stays(project, command, atomic):
    project.workflow(f"""
        file("count", "renamed", "wc -l < {{input}} > {{output}}")
        file("renamed", "raw", {command!r}, temp=True, atomic={atomic})
    """)
    project.write("raw", RAW)
    project.run(status=None)
    assert len(holders(project)) == 1


@pytest.mark.parametrize("command", ["mv raw.fq {output}", "mv *.fq {output}", "cat raw.fq > {output}; rm raw.fq"])
def test_so_does_one_that_took_a_file_which_its_command_only_names(project, command):
    project.workflow(f"""
        file("count", "renamed", "wc -l < {{input}} > {{output}}")
        file("renamed", run={command!r}, temp=True)
    """)
    project.write("raw.fq", RAW)
    project.run()
    assert holders(project) == ["renamed"]


def test_it_stays_when_it_is_moved_on_but_a_temp_that_can_be_remade_goes(project):
    project.workflow("""
        file("out", ["second", "moved"], "cat {input} | wc -l > {output}")
        file("first", "raw", "mv {input} {output}", temp=True)
        file("second", "first", "mv {input} {output}", temp=True)
        file("made", run="echo again > {output}", temp=True)
        file("moved", "made", "mv {input} {output}", temp=True)
    """)
    project.write("raw", RAW)
    project.run()
    assert project.files() == ["out", "second"]


def test_files_moved_out_of_a_source_folder_stay(project):
    project.workflow("""
        file("out", "sorted/", "ls {input} > {output}")
        file("sorted/", "incoming/", "mv incoming/a {output}", temp=True)
    """)
    project.write("incoming/a", RAW)
    project.write("incoming/b")
    project.run(status=None)
    assert len(holders(project)) == 1


@pytest.mark.parametrize("args", [[], ["--clean"]], ids=["replaced", "cleaned"])
def test_the_output_outlasts_the_next_source_of_that_name(project, args):
    project.workflow('file("out", "raw", "mv {input} {output}")')
    project.write("raw", RAW)
    project.run()
    project.write("raw", "the next batch")
    project.run(*args, status=2 if args else 0)
    assert holders(project) == ["out" if args else "out._old_"]


@pytest.mark.parametrize("policy", ["rename", "delete"])
@pytest.mark.parametrize("target, atomic", [("{output}", False), ("{output}", True), ("{output}.side", True)])
def test_a_failure_keeps_it_through_later_failures_and_success(project, policy, target, atomic):
    project.workflow(f'file("out", "raw", "mv {{input}} {target}; [ -e fixed ]; touch {{output}}", atomic={atomic})')
    project.write("raw", RAW)
    assert "kept as out._fail_" in project.run("--failed-target", policy, status=2).err
    project.write("raw", "second")
    project.run("--failed-target", policy, status=2)
    project.write("raw", "third")
    project.write("fixed")
    project.run("--failed-target", policy)
    assert len(holders(project)) == 1


def test_a_source_in_the_private_folder_of_a_killed_attempt_stays(project):
    project.workflow("""
        file("out", glob("*.raw"), "for f in {input}; do mv $f {output}; done; touch moved; [ -e go ] || sleep 600",
             atomic=True)
    """)
    project.write("a.raw", RAW)
    project.start()
    project.await_file("moved")
    kill_together(project.processes())
    project.write("go")
    project.write("b.raw", "other")
    assert "is kept as out._fail_" in project.run().err
    assert holders(project) == ["out._fail_/out"]
