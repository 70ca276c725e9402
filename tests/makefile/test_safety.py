"""What pwflow adds to make on one machine: no half-written target is trusted, and rules can have properties."""

import json
import os
import signal

import pytest

from tests.makefile.comparing import gnu_make
from tests.makefile.crowd import CROWD, most_at_once
from tests.makefile.halves import HALVES, start_and_hold
from tests.project import PWFLOW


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
    assert sorted(os.listdir(halves / ".pwflow")) == [".gitignore", "runs"]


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


def test_the_mark_of_a_released_version_is_understood(halves):
    halves.run()
    halves.write(".pwflow/unfinished-1/half@make99999999xabcdef.1.")
    assert "echo second" in halves.run().out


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


def test_a_run_can_be_looked_at_afterwards(project):
    project.write("Makefile", "all: a.o bad\n%.o: ; touch $@\nbad: a.o ; echo 'it broke'; exit 3\n")
    project.run(status=2)
    assert json.loads(project.run("--status", "--json").out)["tasks"]["failed"] == 1
    assert "exit 3" in project.run("--log", "bad").out
    project.run("--report", "report.html")
    assert "%.o" in project.read("report.html")


def test_listings(project):
    project.write("Makefile", "all: a.o b.o\n%.o: %.c ; touch $@\n.PHONY: clean\nclean: ; rm *.o\n")
    for name in ("a.c", "b.c", "b.o"):
        project.write(name)
    assert project.run("-T").out == "all\nclean\n"
    assert project.run("-P").out == "all\n    a.o\n    b.o\na.o\n    a.c\nb.o\n    b.c\n"
    assert project.run("--why", "all").out == "a.o: it is missing\n"
    assert project.run("--completion", "bash", "--", "pwflow cl", "cl").out == "clean\n"
    project.run("--graph", "graph.dot")
    assert project.read("graph.dot").count("->") == 4
    assert "its own target" in project.run("--clean", status=2).err
    assert not (project / "a.o").exists()


@pytest.mark.parametrize("inner", ["$(MAKE)", "+make"])
@pytest.mark.parametrize("outer", ["pwflow", "make"])
def test_nested_makes_of_either_kind_share_the_cores(project, outer, inner):
    recipe = f"+{PWFLOW}" if (outer, inner) == ("make", "$(MAKE)") else inner
    project.write("Makefile", f"export TOP = $(CURDIR)\nall: x y\nx y: ; {recipe} -f inner.mk\n")
    project.write("inner.mk", f"all: a b c d\na b c d: ; {CROWD}\n")
    prefix = ["sh", "-c", f'shift; exec {gnu_make()} "$@"', "sh"] if outer == "make" else []
    run = project.start("-j3", prefix=prefix)
    assert most_at_once(project, run, 3) == 3
    assert "jobserver" not in run.err


def test_a_jobserver_by_name_is_joined_and_left_whole(project):
    project.write("Makefile", f"TOP = .\nall: a b c d\na b c d: ; {CROWD}\n")
    os.mkfifo(project / "tokens")
    with open(os.open(project / "tokens", os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as tokens:
        tokens.write(b"xy")
        run = project.start(env={"MAKEFLAGS": f"-j3 --jobserver-auth=fifo:{project / 'tokens'}"})
        assert most_at_once(project, run, 3) == 3
        assert sorted(tokens.read(10)) == sorted(b"xy")


@pytest.mark.parametrize(
    ("comment", "cores", "arguments", "expected"),
    [("cores=2 mem=1M", 2, [], 4), ("exclusive", 1, [], 1), ("uses=licence:2", 1, ["--limit", "licence=5"], 2)],
)
def test_a_comment_gives_a_rule_properties(project, comment, cores, arguments, expected):
    text = f"TOP = .\nCORES = {cores}\nall: a.x b.x c.x d.x\n# pwflow: {comment}\n# and more\n%.x: ; {CROWD}\n"
    project.write("Makefile", text)
    assert most_at_once(project, project.start("-j5", *arguments), expected) == expected


def test_a_timeout_ends_all_that_a_recipe_started(project):
    project.write("Makefile", "# pwflow: timeout=0.2s\nslow: ; sleep 60 & wait\n")
    assert "[Makefile:2: slow] Timed out" in project.run(status=2).err
    project.await_no_processes()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# pwflow: coers=2\na: ; @:", "Makefile:1: *** in this 'pwflow:' comment, 'coers' is not a property"),
        ("\n# pwflow: mem=lots\na: ; @:", "Makefile:2: *** in this 'pwflow:' comment, mem: "),
        ("a: ; @:\n# pwflow: cores=2\n", "Makefile:2: *** no rule follows"),
        ("a: ; @:\nload plugin.so\n", "Makefile:2: *** pwflow does not support the 'load' directive"),
        ("\nA := $(guile (+ 1 2))\n", "Makefile:2: *** pwflow does not support the 'guile' function"),
        ("f = $(call f)\n$(f)\n", "goes on without end"),
        ("include Makefile\n", "Makefile:1: *** 'Makefile' is included more than"),
        ("a:\n\0", "Makefile:2: *** this is not a text file"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(project, text, message):
    project.write("Makefile", text)
    assert message in project.run(status=2).err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("steps", "all: other\nother:\n\t@echo made\n"),
        ("steps", "all: ; @echo made\ndefine script\nimport sys\nprint('x')\nendef\nX = $(script)\n"),
        ("steps.mk", "all: ; @echo made\n"),
        ("steps", "task('all', [], 'echo made')\n"),
        ("steps", "import pwflow as p\nfor name in ['all']:\n\tp.task(name, [], 'echo made')\n"),
        ("Makefile.py", "task('all', [], 'echo made')\n"),
    ],
)
def test_a_files_language_is_told_by_its_name_or_its_content(project, name, text):
    project.write(name, text)
    assert project.run("-f", name).out == "made\n"


def test_beside_a_workflowfile_only_a_nested_make_reads_the_makefile(project):
    project.workflow("task('default', [], 'echo workflow')")
    project.write("Makefile", f"all:\n\t@$(MAKE) -s inner\n\t@{PWFLOW} -s\ninner: ; @echo make\n")
    assert project.run().out == "workflow\n"
    assert project.run("-f", "Makefile").out == "make\nworkflow\n"


def test_the_settings_file_holds_for_a_makefile(project):
    project.write("pwflow.yml", "file: steps.mk\njobs: 3\n")
    project.write("steps.mk", "all: ; @echo $(filter -j%,$(MAKEFLAGS))\n")
    assert project.run().out == "-j3\n"
    assert project.run("-j", "2").out == "-j2\n"
    shown = [line.split()[:2] for line in project.run("--show-config").out.splitlines()]
    assert ["jobs", "3"] in shown and ["failed_target", "leave"] in shown and ["retry", "0"] in shown
