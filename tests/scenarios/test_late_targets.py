"""Naming, as a target, what only a `later` function declares."""

import pytest

WORKFLOW = """
    def pieces(w):
        print("called for", w.s)
        names = open(f"{w.s}.list").read().split()
        return [file(f"{w.s}/{n}.txt", [], "echo {task} > {output}", **PROPERTIES) for n in names]

    PROPERTIES = {}
    rule("{s}.list", [], "echo 1 2 > {output}")
    rule("{s}.all", later("{s}.list", pieces), "cat {input} > {output}")
    task("default", ["a.all", "b.all", "c.all"])
"""


def test_only_what_leads_to_the_target_is_built(project):
    project.workflow(WORKFLOW)
    assert project.run("-n", "b/2.txt").reasons == {
        "b.list": "it is missing",
        "b/2.txt": "unknown until b.list is built",
    }
    assert project.files() == []
    run = project.run("b/2.txt")
    assert run.ran == ["b.list", "b/2.txt"]
    assert "no task makes b/2.txt yet" in run.err
    project.run("-q", "b/2.txt")
    project.edit("echo {task}", "echo new")
    assert project.run("--why", "b/2.txt").out.endswith("b/2.txt (Workflowfile:4): its command changed\n")
    assert project.run("b/2.txt").ran == ["b/2.txt"]
    project.run("--clean", "b/2.txt")
    assert project.files() == []


def test_each_function_is_called_once_whatever_else_is_asked_for(project):
    project.workflow(WORKFLOW)
    run = project.run("a/1.txt", "a.all", "a/2.txt", "c/1.txt")
    assert run.ran == ["a.all", "a.list", "a/1.txt", "a/2.txt", "c.list", "c/1.txt"]
    assert sorted(run.out.splitlines()) == ["called for a", "called for c"]


@pytest.mark.parametrize("name", ["temp", "keep"])
def test_it_counts_as_named(project, name):
    project.workflow(WORKFLOW.replace("{}", f"{{'{name}': True}}"))
    project.run("a/1.txt")
    assert project.read("a/1.txt") == "a/1.txt\n"
    assert project.run("--force", "a/1.txt").ran == ["a/1.txt"]


def test_a_later_inside_another_and_outside_the_default_task_is_found(project):
    project.workflow("""
        def inner():
            task("greet", [], "touch greeted")
            return file("deep", [], "touch {output}")

        def outer():
            return [file("unwanted", [], "false"), later(file("second", [], "touch {output}"), inner)]

        task("default", [], "false")
        file("gathered", later(file("first", [], "touch {output}"), outer), "false")
    """)
    assert project.run("deep", "greet").ran == ["deep", "first", "greet", "second"]


def test_a_name_that_no_later_declares_is_an_error_and_a_plain_slip_builds_nothing(project):
    project.workflow(WORKFLOW)
    assert "did you mean 'default'" in project.run("defualt", status=2).err
    assert project.files() == []
    assert (
        "you asked for 'a/3.txt', which does not exist, and no task can make it" in project.run("a/3.txt", status=2).err
    )
    assert project.files() == ["a.list", "b.list", "c.list"]


def test_a_file_that_later_has_stopped_declaring_is_refused(project):
    project.workflow(WORKFLOW)
    project.run("a/2.txt")
    project.edit("echo 1 2", "echo 1")
    assert "was once made, but no task makes it now" in project.run("a/2.txt", status=2).err


def test_an_error_in_the_function_is_shown(project):
    project.workflow(WORKFLOW.replace("names = ", "names = nonesuch + "))
    run = project.run("-k", "a/1.txt", "a.all", status=2)
    assert "NameError" in run.err
    assert run.out == "called for a\n"


def test_a_costly_redo_of_it_is_announced_and_done_on_other_hosts(project, ssh_hosts):
    project.workflow(WORKFLOW)
    project.write("pwflow.yml", "ask_over: 0")
    hosts = ssh_hosts.write_hosts(project.path, ["node1", "node2"])
    project.run("-j", hosts, "c/1.txt")
    project.edit("echo {task}", "echo new")
    run = project.run("-j", hosts, "c/1.txt")
    assert (run.ran, project.read("c/1.txt")) == (["c/1.txt"], "new\n")
    assert "about to redo" in run.err
