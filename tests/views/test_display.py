"""The live display, in a pseudo-terminal."""

import re
import signal
import subprocess

import pytest

from pwflow.views import console
from pwflow.views.console import Console
from tests.project import PWFLOW
from tests.testbed.waiting import wait_for

HELD = """
rule("quick/{n}", [], "touch {output}")
rule("held/{n}", "quick/{n}", "echo says {n}; until [ -e go ]; do sleep 0.05; done; touch {output}", priority=-1)
rule("bad/{n}", [], "exit 3", priority=1)
task("default", expand("quick/{n}", n=range(30)) + ["held/1", "held/2"] + expand("bad/{n}", n=range(param("bad", 0))))
"""


def test_it_shows_rules_hosts_and_long_tasks_and_leaves_the_screen_clean(project, terminal):
    project.workflow(HELD)
    run = project.start("-j4", "-k", "bad=40", **terminal.options())
    screen = terminal.await_text("30/72 done, 40 failed, 2 running", "longest", "2/4 cores")
    assert "left" not in screen  # no task of `held` has ever ended
    assert re.search(r"^quick/\{n\} +━+ 30/30$", screen, re.M)
    assert re.search(r"^held/\{n\} +╍+  0/2  2 running$", screen, re.M)
    assert re.search(r"^longest +\d+s held/\d$", screen, re.M)
    assert {"green", "red", "cyan"} <= terminal.colours()

    project.write("go")
    screen = terminal.await_end(run, status=2)
    assert [screen.count(text) for text in ("says 1\n", "says 2\n", "quick/{n}", "declared:")] == [1, 1, 1, 1]
    assert "so far" not in screen
    assert "40 tasks from Workflowfile:3: exit status 3" in screen
    assert len(screen.splitlines()) < 24
    assert b"\x1b[?25l" not in terminal.received  # a killed master could not show the cursor again


def test_no_color_a_narrow_terminal_and_odd_names(project, terminal):
    project.workflow("""
        wait = "until [ -e go ]; do sleep 0.05; done"
        odd = "[red]\\x1b[2J", "漢字" * 40
        task("default", [task(name, [], wait) for name in odd] + [f"r{n}" for n in range(30)])
    """)
    project.append("".join(f'task("r{n}", [], wait)\n' for n in range(30)))
    terminal.resize(40, 12)
    run = project.start("-j2", **terminal.options(NO_COLOR="1"))
    screen = terminal.await_text("0/32 done, 2 running", "(26 more)")
    assert len(screen.splitlines()) <= 9  # nothing has wrapped, and nothing is drawn twice
    project.write("go")
    terminal.await_end(run)
    assert not re.search(rb"\x1b\[[\d;]*m|\x1b\[2J", terminal.received)


def test_a_line_that_a_task_left_open_stays_whole(project, terminal):
    project.workflow(
        """task("default", [], "printf 'half\\\\rwhole line\\\\rw'; until [ -e go ]; do sleep 0.05; done")"""
    )
    run = project.start(**terminal.options())
    terminal.await_text("whole line\n", "2s so far")
    project.write("go")
    assert terminal.await_end(run).startswith("[1/1] default\nwhole line\n")


def test_ctrl_c_takes_the_display_down(project, terminal):
    project.workflow(HELD)
    run = project.start("-j4", **terminal.options())
    terminal.await_text("30/32 done, 2 running", "so far")
    terminal.type("\x03")
    screen = terminal.await_end(run, status=128 + signal.SIGINT)
    assert "stopped with 30 tasks done" in screen.splitlines()[-1]
    assert "so far" not in screen


def test_ctrl_z_leaves_the_shell_a_clean_screen_and_fg_brings_it_back(project, terminal):
    project.workflow(HELD)
    options = terminal.options(PS1="$ ", HISTFILE="")
    options["env"] = project.env | options["env"]
    with subprocess.Popen(["bash", "--norc"], cwd=project.path, **options) as shell:
        try:
            terminal.type(f"{PWFLOW} -j4\n")
            terminal.await_text("30/32 done, 2 running", "says 1", "says 2")
            terminal.type("\x1a")
            assert "so far" not in terminal.await_text("Stopped", "\n$")
            terminal.type("fg\n")
            assert "Stopped" in terminal.await_text("so far")
        finally:
            shell.kill()


@pytest.mark.parametrize("command", ["TERM=dumb {} -j4", "{} -j4 | cat", "{} -j4 -s", "set -m; {} -j4 & wait"])
def test_where_it_would_be_in_the_way_it_is_not_drawn(project, terminal, command):
    project.workflow('task("default", [], "sleep 1.2; echo over")')
    options = terminal.options()
    options["env"] = project.env | options["env"]
    shell = subprocess.Popen(["bash", "-c", command.format(PWFLOW)], cwd=project.path, **options)
    wait_for(lambda: terminal.text is None or shell.poll() is not None, "the shell to end")
    assert "over" in terminal.text
    assert b"so far" not in terminal.received


def test_a_pipe_and_a_run_with_no_work_never_import_rich(project, terminal):
    project.workflow('file("out", [], "sleep 0.7; touch out")')
    piped = project.run(env={"PYTHONPROFILEIMPORTTIME": "1", "TERM": "xterm"}).err
    idle = terminal.await_end(project.start(**terminal.options(PYTHONPROFILEIMPORTTIME="1")))
    for printed in (piped, idle):
        assert "pwflow.views.progress" in printed
        assert not re.search(r"\| +(rich|jinja2|networkx)\b", printed)


def test_long_planning_shows_what_it_has_found(project, terminal):
    project.workflow("""
        import os, time

        def inputs(w):
            while w.n == "7" and not os.path.exists("go"):
                time.sleep(0.01)
            return []

        rule("out/{n}", inputs, "touch {output}")
        task("default", expand("out/{n}", n=range(9)))
    """)
    run = project.start("-n", **terminal.options())
    assert re.search(r"planning: \d+ files found \(\d+s\)", terminal.await_text("planning"))
    project.write("go")
    screen = terminal.await_end(run)
    assert "planning" not in screen
    assert screen.startswith("out/0: it is missing")


def test_in_a_log_long_planning_is_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr(console, "_IN_A_LOG", (0.01, 0.01))
    monkeypatch.setenv("TERM", "dumb")
    shown, said = console.PlanningDisplay(Console(), silent=False), []
    shown.stage("planning", range(1234), "files found")
    wait_for(lambda: said.append(capsys.readouterr().err) or "found" in said[-1], "a line")
    shown.stop()
    assert re.search(r"^pwflow: planning: 1,234 files found \(\d+s\)\n", said[-1], re.M)


def test_watch_redraws_until_the_run_ends(project, terminal):
    project.workflow(HELD)
    run = project.start("-j4")
    wait_for(lambda: run.events("planned"), "the run to start")
    watcher = project.start("--watch", **terminal.options())
    terminal.await_text("running since", "30/32 done, 2 running")
    project.write("go")
    screen = terminal.await_end(watcher)
    assert screen.count("run 2") == 1
    assert screen.endswith("32 of 32 tasks done")
    run.wait()
