"""pwflow's own flags, settings and refusals, where the file is a Makefile."""

import json
import subprocess

import pytest

from tests.frontends.makefile.comparing import compare, link_named_make
from tests.project import PWFLOW
from tests.testbed.waiting import wait_for


def test_a_run_can_be_looked_at_afterwards(project):
    project.write("Makefile", "all: a.o bad\n%.o: ; touch $@\nbad: a.o ; echo 'it broke'; exit 3\n")
    project.run(status=2)
    assert json.loads(project.run("--status", "--json").out)["tasks"]["failed"] == 1
    assert "exit 3" in project.run("--log", "bad").out
    project.run("--report", "report.html")
    assert "%.o" in project.read("report.html")


@pytest.mark.parametrize("flags", [[], ["-j", "hosts.yml"]])
def test_the_status_of_a_run_has_its_total(project, flags):
    project.write("hosts.yml", "hosts: [localhost 1]\n")
    project.write("Makefile", "all: c d\nc: b\nb: a\na c d: ; touch $@\nb: ; until [ -e go ]; do sleep .05; done\n")
    project.write("d")
    run = project.start(*flags)
    wait_for(lambda: len(run.events("planned")) == 2 and len(run.events("attempt_started")) == 2)
    assert "1/3 done" in project.run("--status").out
    assert json.loads(project.run("--status", "--json").out)["tasks"]["waiting"] == 1
    project.write("go")
    run.wait()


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


@pytest.mark.parametrize("rule", ["conf.yaml", "%.yaml"])
@pytest.mark.parametrize("old", [None, "size: 2\n", "- a\n- b: [\n"])
def test_a_yaml_file_after_j_is_a_goal_if_it_has_a_rule(project, rule, old):
    project.write("Makefile", f"all: ; false\n{rule}: force ; echo made > $@\nforce:\n")
    if old:
        project.write("conf.yaml", old)
    project.run("-j", "conf.yaml")
    assert project.read("conf.yaml") == "made\n"


def test_it_is_a_hosts_file_if_it_has_none_or_plainly_lists_hosts(project):
    project.write("Makefile", "all: ; @echo $$PWFLOW_CORES\nmade.yml: ; false\n")
    project.write("made.yml", "hosts: [localhost 1]\n")
    project.write("list.yml", "- localhost 1\n")
    assert [project.run("-j", name).out for name in ("made.yml", "list.yml")] == ["1\n", "1\n"]
    assert "cannot read this file" in project.run("all", "-j", "typo.yml", status=2).err


def test_a_second_expansion_stops_at_a_prerequisite_that_is_missing(project):
    project.write("Makefile", ".SECONDEXPANSION:\n%.plot: %.fit $$(info for $$@) ; @:\n%.fit: ; @:\n")
    assert project.run("a.plot").out == "for a.plot\n"


def test_commands_find_a_closed_stream_closed(tmp_path):
    makefile = "say: ; echo lost\nquiet: ; true\nread: ; @cat\nwarn: ; @echo lost >&2\nsay! quiet!: %!: ; $(MAKE) $*"
    goals = ["say >&-", "quiet >&-", "say! >&-", "quiet! >&-", "-O -j2 say >&-", "read <&-", "warn 2>&-"]
    steps = [f"make {goal}" for goal in goals]
    assert [step["status"] for step in compare(tmp_path, makefile, steps)] == [2, 0, 2, 0, 2, 2, 2]


@pytest.mark.parametrize(("words", "status"), [("say >&-", 1), ("quiet >&-", 0), ("-v > /dev/full", 1)])
def test_output_that_is_lost_fails_a_make_with_hosts(project, words, status):
    project.write("Makefile", "say: ; @echo lost\nquiet: ; @true\n")
    project.write("hosts.yml", "hosts: [localhost 1]\n")
    env = link_named_make(project.scratch / "bin") | {"XDG_STATE_HOME": str(project.scratch)}
    done = subprocess.run(f"make -j hosts.yml {words}", shell=True, cwd=project.path, env=env, capture_output=True)
    assert (done.returncode, done.stderr) == (status, b"make: write error: stdout\n" * status)
