"""What pwflow adds to make on one machine: no half-written target is trusted."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.frontends.makefile.halves import HALVES, start_and_hold


@pytest.fixture
def halves(project):
    project.write("Makefile", HALVES)
    project.write("source")
    return project


def test_a_target_whose_recipe_failed_is_redone(halves):
    halves.write("fail")
    halves.run(status=2)
    assert halves.read("half") == "first\n"
    (halves / "fail").unlink()
    halves.run("-q", "half", status=1)
    assert halves.run("--why", "half").out == "half: its last recipe did not finish\n"
    halves.run()
    assert halves.read("whole") == "first\nsecond\n"
    assert halves.run().out == "pwflow: 'whole' is up to date.\n"
    assert not list(halves.path.glob(".pwflow*/unfinished*"))


def test_touch_accepts_such_a_target(halves):
    halves.write("fail")
    halves.run(status=2)
    assert halves.run("-t").out == "touch half\ntouch whole\n"
    halves.run("-q")


@pytest.mark.parametrize("with_its_recipe", [True, False])
def test_a_target_is_redone_after_a_kill(halves, with_its_recipe):
    run = start_and_hold(halves)
    (os.killpg if with_its_recipe else os.kill)(run.process.pid, signal.SIGKILL)
    run.wait(-signal.SIGKILL)
    halves.run()
    assert halves.read("whole") == "first\nsecond\n"
    halves.await_no_processes()


def test_a_mark_in_the_file_of_an_earlier_one_stands_for_its_own_target_alone(halves):
    halves.write("Makefile", HALVES + "half: a b\na b: ; touch $@\n")
    run = start_and_hold(halves)
    (mark,) = (halves / ".pwflow-running").glob("*/*@2")
    assert (mark.name, json.loads(mark.read_text())["before"]) == ("half@2", None)
    os.kill(run.process.pid, signal.SIGKILL)
    run.wait(-signal.SIGKILL)
    halves.await_no_processes()
    assert halves.run("--why", "half").out == "half: its last recipe did not finish\n"
    halves.run()
    assert halves.read("whole") == "first\nsecond\n"
    assert not (halves / ".pwflow-running").exists()


def test_the_spare_marks_of_a_killed_make_are_no_marks(project):
    recipes = "a b: ; touch $@\nwait: a b ; test ! -e hold || { echo $$$$ > pid; exec sleep 60; }\n"
    project.write("Makefile", recipes + "c: ; touch $@\n")
    run = start_and_hold(project, "-j2", "wait")
    assert list((project / ".pwflow-running").glob("*/spare-*"))
    os.killpg(run.process.pid, signal.SIGKILL)
    run.wait(-signal.SIGKILL)
    project.await_no_processes()
    assert project.run("a", "b", "c").out.splitlines() == [
        "pwflow: 'a' is up to date.",
        "pwflow: 'b' is up to date.",
        "touch c",
    ]
    project.run("wait")
    assert not (project / ".pwflow-running").exists()


@pytest.mark.parametrize("sample", ["unfinished-1", "unfinished-2/failed", "unfinished-2/killed"])
def test_the_marks_of_each_format_are_understood(halves, sample):
    halves.write("half", "first\n")
    for stored in (Path(__file__).parents[2] / "fixtures" / sample).iterdir():
        shutil.copytree(stored, halves / f".{stored.name}")
    halves.run()
    assert halves.read("whole") == "first\nsecond\n"
    halves.run("-q")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_the_recipe_and_deletes_its_target(halves, number):
    run = start_and_hold(halves)
    run.process.send_signal(number)
    assert "*** Deleting file 'half'" in run.wait(128 + number).err
    assert not (halves / "half").exists()
    halves.await_no_processes()


def test_a_nested_make_does_not_take_its_parents_target_for_unfinished(project):
    project.write("Makefile", "out: force ; @$(MAKE) -f inner.mk --no-print-directory out\nforce:\n")
    project.write("inner.mk", "out: ; touch out\n")
    assert project.run().out == "touch out\n"
    assert project.run().out == "pwflow[1]: 'out' is up to date.\n"


def test_a_nested_make_leaves_no_state_behind(project):
    project.write("Makefile", "all: ; $(MAKE) -C sub\n")
    project.write("sub/Makefile", "out: ; touch out\n")
    project.run()
    assert sorted(os.listdir(project / "sub")) == ["Makefile", "out"]


@pytest.mark.parametrize(("how", "left"), [("delete", []), ("rename", ["half._fail_"]), ("leave", ["half"])])
def test_what_a_failed_recipe_wrote_can_be_put_away(halves, how, left):
    halves.write("fail")
    halves.run("--failed-target", how, status=2)
    assert [name for name in halves.files() if name.startswith("half")] == left


def test_retries_come_only_when_asked_for(project):
    project.write(
        "Makefile", "out: ; @echo try >> tries; test $$(wc -l < tries) -ge 3; touch out$$?\n\t@test -e out0\n"
    )
    project.run(status=2)
    run = project.run("--retry", "1")
    assert project.read("tries") == "try\n" * 3
    assert run.out == "" and "Error 1 (trying again)" in run.err


def test_a_timeout_ends_all_that_a_recipe_started(project):
    project.write("Makefile", "# pwflow: timeout=0.2s\nslow: ; sleep 60 & wait\n")
    assert "[Makefile:2: slow] Timed out" in project.run(status=2).err
    project.await_no_processes()
