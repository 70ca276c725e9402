"""The recipes of a detached make outlive it, and the same command takes them over."""

import pytest

from tests.scenarios.harm import WHOLE, await_writer, slow_workflow, stale_folders, writers
from tests.scenarios.test_takeover import kill_master, outlive_three_masters, status, take_over
from tests.testbed.waiting import wait_for

FLAGS = ("-j", "hosts.yml")
RULES = (
    ".DELETE_ON_ERROR:\ncopy: out\n\tcp $< $@\nout: source\n\t@bash writer $@; echo made $(WORD); exit $$(cat code)\n"
)


@pytest.fixture(autouse=True)
def makefile(project):
    slow_workflow(project)
    (project / "Workflowfile").unlink()
    project.write("Makefile", RULES)
    project.write("source")
    project.write("code", "0")
    project.write("hosts.yml", "hosts:\n  - {name: localhost, cores: 2}\n")


def leave_running(project, *words, which=0):
    project.run("--detach", *FLAGS, *words)
    await_writer(project)
    kill_master(project, which)


def let_finish(project):
    project.write("go")
    project.await_no_processes()


def test_a_recipe_runs_once_although_its_make_is_killed_three_times(project, ssh_hosts):
    outlive_three_masters(project, "-j", ssh_hosts.write_hosts(project.scratch, ["node1 1"]))
    assert stale_folders(project) == [] and not (project / ".pwflow/linger").exists()


@pytest.mark.parametrize("killed", ["make", "dispatcher", "outer make"])
def test_a_recipe_that_has_finished_meanwhile_is_accepted(project, killed):
    project.write("Makefile", "all:\n\t$(MAKE) copy\n" * (killed == "outer make") + RULES)
    leave_running(project, which=killed == "dispatcher")
    assert "1 task still running" in project.run("--status").out
    let_finish(project)
    assert "made" in project.run(*FLAGS).out
    assert (project.read("copy"), len(writers(project)), stale_folders(project)) == (WHOLE, 1, [])


@pytest.mark.parametrize("change", ["recipe", "export", "prerequisite"])
def test_a_recipe_that_is_no_longer_the_one_wanted_is_stopped(project, change):
    leave_running(project)
    project.write("source", "new") if change == "prerequisite" else None
    heir = project.start(*FLAGS, *{"recipe": ["WORD=new"], "export": ["OTHER=new"]}.get(change, []))
    await_writer(project, 2)
    project.write("go")
    heir.wait()
    assert (project.read("copy"), len(writers(project))) == (WHOLE, 2)


@pytest.mark.parametrize("harm", ["deleted", "edited", "failed"])
def test_what_a_recipe_has_left_is_checked(project, harm):
    leave_running(project)
    project.write("code", "3" if harm == "failed" else "0")
    let_finish(project)
    project.write("code", "0")
    if harm != "failed":
        (project / "out").unlink() if harm == "deleted" else project.write("out", "other")
    project.run(*FLAGS)
    assert (project.read("copy"), len(writers(project))) == (WHOLE, 2)


@pytest.mark.parametrize("how", ["fail", "cancel", "cancel the heir"])
def test_a_recipe_that_does_not_succeed_is_redone(project, how):
    leave_running(project)
    if how != "cancel":
        take_over(project, *FLAGS)
    if how == "fail":
        project.write("code", "3")
        project.write("go")
        project.run("--wait", status=2)
    else:
        project.run("--cancel")
    project.await_no_processes()
    assert status(project)["running"] == []
    project.write("code", "0")
    project.write("go")
    project.run(*FLAGS)
    assert (project.read("copy"), len(writers(project)), stale_folders(project)) == (WHOLE, 2, [])


def test_so_does_one_of_a_make_without_hosts(project):
    outlive_three_masters(project)
    assert stale_folders(project) == [] and not (project / ".pwflow/linger").exists()


def test_a_plain_make_takes_the_recipe_over_and_cannot_accept_its_file_before_that(project):
    leave_running(project)
    project.run("-t", "out")
    project.run("-q", "out", status=1)
    other = project.start()
    wait_for(lambda: any("taken_from" in event for event in other.events("attempt_started")), "the takeover", 90)
    project.write("go")
    other.wait()
    assert (project.read("copy"), len(writers(project))) == (WHOLE, 1)


def test_a_make_in_another_folder_waits_for_the_recipe(project):
    leave_running(project)
    project.write("sub/Makefile", "../out: ; echo other > $@\n")
    other = project.start("-BC", "sub")
    wait_for(lambda: "waiting for '../out'" in other.err, "the other make to wait")
    project.write("go")
    other.wait()
    assert project.read("out") == "other\n"
