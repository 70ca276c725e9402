"""Every spelling of a file leads to one task and one record, and a directory waits for what is written into it."""

import shutil

import pytest

from tests.project import Project
from tests.scenarios.rerunning import SMALL_LIMIT

COPY = '"cat {input} > {output}"'
MAKERS = {"file": f'file("real/a.txt", "a.in", {COPY})', "rule": f'rule("real/{{s}}.txt", "{{s}}.in", {COPY})'}


def link(project, **links):
    for name, target in links.items():
        (project / name).symlink_to(target)


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("path", ["current", "twice", "folder/a.txt", "{door}/real/a.txt", "deep/../../real/a.txt"])
def test_each_spelling_of_an_output_leads_to_its_task(project, maker, path):
    (project / "x/y").mkdir(parents=True)
    link(project, current="real/a.txt", twice="current", folder="real", deep="x/y")
    (project.scratch / "door").symlink_to(project.path)
    path = path.format(door=project.scratch / "door")
    project.workflow(f'file("out", "{path}", {COPY})\n{MAKERS[maker]}')
    project.write("a.in", "old")
    assert list(project.run("-n").reasons) == ["real/a.txt", "out"]
    assert project.run().ran == ["out", "real/a.txt"]
    project.write("a.in", "newer")
    assert project.run().ran == ["out", "real/a.txt"] and project.read("out") == "newer"
    assert project.run().ran == project.run(path).ran == []
    assert project.run("--force", path).ran == ["real/a.txt"]
    assert project.run("-W", "real/a.txt").ran == ["out"]


@pytest.mark.parametrize("maker", MAKERS)
def test_an_output_in_a_linked_folder_is_found_by_its_real_path_and_moves_with_it(project, tmp_path, maker):
    (project.scratch / "disk").mkdir()
    link(project, real=project.scratch / "disk")
    project.workflow(MAKERS[maker])
    project.write("a.in")
    assert project.run(project.scratch / "disk/a.txt").ran == ["real/a.txt"]
    moved = Project(tmp_path / "moved", tmp_path / "moved scratch")
    shutil.copytree(project.path, moved.path, symlinks=True, dirs_exist_ok=True)
    (project.scratch / "disk").rename(moved.scratch / "disk")
    (moved / "real").unlink()
    link(moved, real=moved.scratch / "disk")
    assert moved.run("real/a.txt").ran == []


def test_links_in_a_long_list_lead_to_their_tasks(project):
    project.workflow(f"""
        rule("real/{{n}}", "in", {COPY})
        file("out", [*expand("folder/{{n}}", n=range(20))], {COPY})
        file("other", [*expand("links/{{n}}", n=range(20))], {COPY})
    """)
    (project / "links").mkdir()
    link(project, folder="real", **{f"links/{n}": f"../real/{n}" for n in range(20)})
    for text, target in ("a", "out"), ("bb", "other"), ("c", "other"), ("dd", "out"):
        project.write("in", text)
        project.run(target)
        assert project.read(target) == text * 20


@pytest.mark.parametrize(
    "workflow, target",
    [
        ('file("real/x", run="true")\nfile("folder/x", run="true")', "real/x"),
        ('rule("real/{x}", run="true")\nrule("folder/{x}", run="true")', "real/x"),
        ('file("real/", run="true")\nfile("folder/x", run="true")', "real"),
        ('file("real", run="true")\nfile("folder", run="true")', "folder"),
    ],
)
def test_two_declarations_of_one_file_are_refused(project, workflow, target):
    link(project, folder="real")
    project.workflow(workflow)
    err = project.run(target, status=2).err
    assert "Workflowfile:1" in err and "Workflowfile:2" in err


def test_a_rule_that_fits_two_spellings_makes_the_file_once(project):
    project.write("run/in")
    link(project, latest="run")
    project.workflow(f'rule("{{d}}/out", "{{d}}/in", {COPY})')
    assert project.run("run/out", "latest/out").ran == ["run/out"]
    assert project.run("latest/out").ran == []


def test_a_wildcard_that_stands_for_a_linked_folder_is_found_from_the_real_path(project):
    link(project, disk=project.scratch)
    project.workflow('rule("{d}/out", run="echo {d} > {output}")')
    assert project.run(project.scratch / "out").ran == ["disk/out"]


def test_a_rule_that_fits_two_spellings_takes_the_one_that_is_asked_for_first(project):
    (project / "r").mkdir()
    link(project, results="r")
    project.workflow('rule("{p:.+}.out", run="echo {p} > {output}")')
    project.run("results/a.out")
    assert project.run("r/a.out").ran == [] and project.read("r/a.out") == "results/a\n"


def test_a_record_follows_an_output_that_is_spelled_anew(project):
    (project / "real").mkdir()
    link(project, folder="real")
    project.workflow('file("real/x", run="echo one > {output}")')
    project.run()
    project.edit("real/", "folder/")
    assert project.run().ran == []
    project.workflow('file("real/x", run="echo two > {output}")')
    assert project.run().ran == ["real/x"] and project.files() == ["real/x"]


@pytest.mark.parametrize("made", ['run="touch {output}"', 'run="seq 100 > {output}"'], ids=["marker", "large"])
def test_a_reader_through_a_link_follows_the_task_and_not_the_file(project, made):
    project.write("pwflow.yml", SMALL_LIMIT)
    link(project, current="made")
    project.workflow(f'file("out", "current", {COPY})\nfile("made", {made})')
    project.run()
    project.run("--force", "made")
    assert project.run().ran == ["out"]


def test_a_temp_is_read_through_a_link(project):
    link(project, current="made")
    project.workflow(f'file("out", "current", {COPY})\nfile("made", run="echo a > made", temp=True)')
    project.run()
    assert project.read("out") == "a\n" and not (project / "made").exists()
    assert project.run().ran == []


def test_a_task_that_reads_its_own_output_through_a_link_is_refused(project):
    project.write("a", "mine")
    link(project, current="a", loop="loop")
    project.workflow(f'file("a", "current", {COPY})\nfile("b", "loop", {COPY})')
    assert "depends on itself" in project.run(status=2).err
    assert "link to nothing" in project.run("b", status=2).err


@pytest.mark.parametrize("written", ["parts/b", "parts/deep/b", "elsewhere/b", "single"])
def test_a_directory_waits_for_the_files_that_are_declared_in_it(project, written):
    project.write("parts/a")
    link(project, **{"parts/folder": "../elsewhere", "parts/file": "../single", "parts/up": ".."})
    project.workflow(f'file("out", "parts/", "cat {written} > out")\nfile("{written}", "in", {COPY})')
    for text in "old", "newer":
        project.write("in", text)
        assert list(project.run("-n").reasons) == [written, "out"]
        project.run()
        assert project.read("out") == text
    assert project.run().ran == []


def test_a_directory_waits_for_the_rules_that_write_into_it(project):
    project.workflow(f"""
        task("default", ["out", "parts/a", "parts/b"])
        file("out", "parts/", "cat parts/* > out")
        rule("parts/{{x}}", "in", {COPY})
    """)
    project.write("in", "1")
    assert "does not exist" in project.run("out", status=2).err
    assert project.run("-j2").started[-1] == "out" and project.read("out") == "11"
    project.write("in", "23")
    project.run("out")
    assert project.read("out") == "2323"
    assert project.run("--force", "parts").ran == ["parts/a", "parts/b"]


def test_a_writer_that_follows_from_one_reader_comes_before_the_others(project):
    project.write("data/a")
    project.workflow(f"""
        task("default", ["all", "data/index"])
        file("list", "data/", "ls data/a > list")
        file("data/index", "list", {COPY})
        file("all", "data/", "ls data > all")
    """)
    project.run("-j2")
    assert project.read("all") == "a\nindex\n"


def test_a_directory_does_without_an_optional_writer_and_a_temp_on_the_way(project):
    project.workflow(f"""
        task("default", ["out", optional("parts/bad")])
        file("out", "parts/", "cat parts/good > out")
        file("parts/bad", run="false")
        file("parts/temp", run="echo a > {{output}}", temp=True)
        file("parts/good", "parts/temp", {COPY})
    """)
    assert project.run().ran == ["out", "parts/good", "parts/temp"]
    assert "parts/temp" not in project.run().ran


def test_a_reader_of_a_directory_has_to_wait_for_the_later_that_writes_into_it(project):
    project.write("parts/a")
    project.workflow("""
        more = later(file("list", run="touch list"), lambda: file("parts/b", run="touch parts/b"))
        task("default", [more, file("out", "parts/", "ls parts > out")])
    """)
    assert "as `after`" in project.run("default", status=2).err
    project.edit('> out"', '> out", after=more')
    project.run("default")
    assert project.read("out") == "a\nb\n"
