"""What a redo starts from, and that a half-written file is known however it is asked for."""

import os
import signal
import subprocess

import pytest

from tests.testbed.needs import need
from tests.testbed.waiting import wait_for

APPENDS = "echo 1 >> $@; test ! -e hold || { echo $$$$ > pid; exec sleep 60; }; test ! -e fail && echo 2 >> $@"


def fail_once(project, *args):
    project.write("fail")
    project.run(*args, status=2)
    (project / "fail").unlink()


def kill_once(project, *args):
    project.write("hold")
    run = project.start(*args)
    project.await_file("pid", "\n")
    os.killpg(run.process.pid, signal.SIGKILL)
    run.wait(-signal.SIGKILL)
    (project / "hold").unlink()


def set_aside(project):
    return [path.read_text() for path in (project / ".pwflow/set-aside").rglob("*") if path.is_file()]


@pytest.fixture(params=["here", "on a host"])
def flags(request, project):
    project.write("hosts.yml", "hosts: [localhost 2]\n")
    return ("-j", "hosts.yml") if request.param == "on a host" else ()


@pytest.mark.parametrize("mishap", [fail_once, kill_once])
def test_a_redo_starts_without_the_half_written_file(project, flags, mishap):
    project.write("Makefile", f"out: ; {APPENDS}\n")
    mishap(project, *flags)
    project.run(*flags)
    assert project.read("out") == "1\n2\n"
    assert set_aside(project) == (["1\n"] if mishap is kill_once else [])
    assert not (project / ".pwflow-running").exists()


def test_so_does_a_retry(project, flags):
    project.write("Makefile", "out: ; echo 1 >> $@; test -e tried || { touch tried; exit 1; }\n")
    project.run("--retry", "1", *flags)
    assert project.read("out") == "1\n"


def test_the_slate_is_clean_before_the_recipe_is_expanded(project):
    project.write("Makefile", "out: ; $(file >>$@,1)test ! -e fail\n")
    fail_once(project)
    project.run()
    assert project.read("out") == "1\n"


def test_all_of_a_double_colon_targets_rules_are_redone(project):
    project.write("source")
    project.write("Makefile", f"out:: source ; echo 0 >> $@\nout:: source ; {APPENDS}\n")
    fail_once(project)
    project.run()
    assert project.read("out") == "0\n1\n2\n"


def test_a_precious_target_is_redone_in_place(project):
    project.write("Makefile", f".PRECIOUS: out\nout: ; {APPENDS}\n")
    fail_once(project)
    project.run()
    assert project.read("out") == "1\n1\n2\n"


def test_a_file_that_the_recipe_never_touched_stays(project):
    project.write("Makefile", "out: force ; test ! -e fail && echo new >> $@\nforce:\n")
    project.write("out", "old\n")
    fail_once(project)
    project.run()
    assert project.read("out") == "old\nnew\n"


def test_what_a_file_held_before_is_not_deleted_with_it(project):
    project.write("Makefile", f"out: force ; {APPENDS}\nforce:\n")
    project.write("out", "old\n")
    fail_once(project)
    assert "moved to '.pwflow/set-aside/out._fail_'" in project.run().err
    assert (project.read("out"), set_aside(project)) == ("1\n2\n", ["old\n1\n"])


def test_an_archive_keeps_its_other_members(project):
    ar = need("ar")
    project.write("a")
    project.write("b")
    project.write("Makefile", f"all: x.a(a) x.a(b)\nx.a(a): ; {ar} rU $@ a\nx.a(b): ; {ar} rU $@ b; test ! -e fail\n")
    fail_once(project)
    assert project.run().out.count(" rU ") == 1
    assert subprocess.check_output([ar, "t", project / "x.a"]) == b"a\nb\n"


def test_a_folder_goes_only_if_the_recipe_made_it(project):
    project.write("old/mine")
    rules = "new: ; mkdir $@; touch $@/x; test ! -e fail\nold: force ; touch $@/x; test ! -e fail\nforce:\n"
    project.write("Makefile", rules)
    fail_once(project, "-k", "new", "old")
    project.run("new", "old")
    assert project.files() == ["Makefile", "new/x", "old/mine", "old/x"]


def test_a_repair_by_hand_is_used(project, flags):
    project.write("Makefile", f"copy: out ; cp out copy\nout: ; {APPENDS}\n")
    fail_once(project, *flags)
    project.write("out", "mended\n")
    project.run(*flags)
    assert project.read("copy") == "mended\n"


def test_an_older_copy_that_is_put_back_is_a_repair(project):
    project.write("Makefile", f"out: ; {APPENDS}\n")
    project.write("backup", "mended\n")
    subprocess.run(["touch", "-t", "200001010000", project / "backup"], check=True)
    fail_once(project)
    (project / "backup").replace(project / "out")
    project.run()
    assert project.read("out") == "mended\n"


def test_a_file_that_the_failure_left_whole_is_accepted_by_touching_it(project):
    project.write("Makefile", "out: ; false\n")
    project.write("out", "whole\n")
    project.run("-B", status=2)
    project.run(status=2)
    (project / "out").touch()
    project.run()
    assert project.read("out") == "whole\n"


def test_a_new_mtime_is_no_repair(project):
    project.write("Makefile", f"out: ; {APPENDS}\n")
    fail_once(project)
    (project / "out").touch()
    project.run()
    assert project.read("out") == "1\n2\n"


def test_a_repair_after_a_kill_is_set_aside(project):
    project.write("Makefile", f"out: ; {APPENDS}\n")
    kill_once(project)
    project.write("out", "mended\n")
    project.run()
    assert set_aside(project) == ["mended\n"]


def test_deleting_the_state_after_a_kill_accepts_nothing(project, flags):
    project.write("Makefile", f"out: ; {APPENDS}\n")
    kill_once(project, *flags)
    project.await_no_processes()
    subprocess.run(["rm", "-rf", project / ".pwflow"], check=True)
    project.run(*flags)
    assert project.read("out") == "1\n2\n"


SPELLINGS = [("sub/é",), ("-C", "sub", "-f", "../Makefile", "é"), ("linked/é",), ("alias",), ("{}/sub/../sub/é",)]


@pytest.mark.parametrize(("first", "second"), [*zip(SPELLINGS, SPELLINGS[1:] + SPELLINGS[:1], strict=True)])
def test_all_spellings_are_one_file(project, first, second):
    project.write("Makefile", "Makefile ../Makefile: ;\n%: ; echo 1 >> $@; test -n '$(GO)' && echo 2 >> $@\n")
    (project / "sub").mkdir()
    (project / "linked").symlink_to("sub")
    (project / "alias").symlink_to("sub/é")
    project.run("-r", *(word.format(project.path) for word in first), status=2)
    project.run("-r", "GO=1", *(word.format(project.path) for word in second))
    assert project.read("sub/é") == "1\n2\n"


def test_a_half_written_file_is_no_source_for_another_makefile(project):
    project.write("Makefile", "copy: sub/out ; cp $< $@\n")
    project.write("sub/Makefile", "out: ; echo half > $@; false\n")
    project.run("-C", "sub", status=2)
    assert "'sub/out' is half written" in project.run(status=2).err
    project.run("-t", "sub/out")
    project.run()


@pytest.mark.parametrize("failing", ["out", "other"])
def test_a_target_that_is_left_to_a_nested_make_is_judged_there(project, failing):
    project.write("Makefile", "sub/out: force ; $(MAKE) -C sub out other\nforce:\n")
    rules = "out: ; echo 1 >> $@; test ! -e ../fail -o $(BAD) != $@ && echo 2 >> $@\nother: ; test ! -e ../fail\n"
    project.write("sub/Makefile", rules)
    fail_once(project, f"BAD={failing}")
    assert ("echo 1" in project.run("BAD=none").out) == (failing == "out")
    assert project.read("sub/out") == "1\n2\n"


def test_an_included_file_that_failed_does_not_nest_makes_without_end(project):
    guard = "$(if $(filter 2,$(MAKELEVEL)),$(shell touch deep)$(error too deep))\n"
    project.write("Makefile", guard + "all: ;\nscan: ; false\nx.mk: ; touch $@ && $(MAKE) scan\n-include x.mk\n")
    project.run()
    project.run()
    assert not (project / "deep").exists()


TRAPS = "out: ; trap 'exit 0' TERM; echo half > $@; test ! -e hold || { echo $$$$ > pid; sleep 60 & wait; }\n"


def test_a_clean_exit_on_a_signal_is_no_success(project):
    project.write("Makefile", TRAPS)
    project.write("hold")
    run = project.start()
    project.await_file("pid", "\n")
    os.killpg(run.process.pid, signal.SIGTERM)
    run.wait(128 + signal.SIGTERM)
    assert not (project / "out").exists()


def test_nor_is_it_when_the_scheduler_signals_the_recipe_first(project):
    project.write("Makefile", "all: out ; kill $$PPID; sleep 60\n" + TRAPS)
    project.write("hold")
    run = project.start(env={"PBS_JOBID": "1.test"})
    project.await_file("pid", "\n")
    beat = next((project / ".pwflow-running").glob("*/alive"))
    began = beat.stat().st_mtime_ns
    wait_for(lambda: beat.stat().st_mtime_ns != began, "the recipe to have run for a while")
    os.kill(int(project.read("pid")), signal.SIGTERM)
    run.wait(128 + signal.SIGTERM)
    project.run("-q", "out", status=1)


def test_a_recipe_is_not_run_where_its_mark_cannot_be_written(project):
    project.write("Makefile", "out: ; touch $@\nclean: ; rm pad*\n")
    script = """
        mkdir full; mount -t tmpfs -o nr_inodes=20 none full; cp Makefile full; cd full; seq -f pad%g 20 | xargs touch
        "$0"; echo $?; "$0" -s clean && "$0" -s && ls
    """
    run = project.run(prefix=[need("unshare"), "-rm", "sh", "-c", script])
    assert run.out == "2\nMakefile\nout\n" and "'out' is being made: No space left on device" in run.err


def test_targets_that_a_power_cut_has_emptied_are_redone(project):
    project.write("Makefile", "all: lost whole\nlost whole: ; echo $@ >> $@\n")
    project.env["XDG_STATE_HOME"] = str(project.scratch)
    project.run()
    for path in (project / "lost", *project.scratch.glob("pwflow/witnesses/*")):
        written = path.stat().st_mtime_ns
        path.write_text("")
        os.utime(path, ns=(written, written))
    assert project.run().out == "echo lost >> lost\n"
    project.run("-q", "lost")


def test_marks_put_no_folder_out_of_date(project):
    project.write("Makefile", "index: . ; ls > $@\n")
    project.run()
    project.run("-q")


def test_a_target_outside_the_folder_leaves_no_trace_there(project):
    project.write("sub/Makefile", f"../out: ; {APPENDS}\n")
    project.write("sub/fail")
    project.run("-C", "sub", status=2)
    (project / "sub/fail").unlink()
    project.run("-C", "sub")
    assert (project.read("out"), sorted(os.listdir(project.path))) == ("1\n2\n", ["out", "sub"])
