"""The notice before much recorded work is redone for a changed action."""

import os
import pty

import pytest

from pwflow.state.folder import StateFolder
from tests.scenarios.rerunning import GROWING, chain


@pytest.fixture
def costly(project):
    project.write("pwflow.yml", "ask_over: 0\n")
    assert "about to redo" not in chain(project).err
    return project


def on_terminal(project, typed, *args, status=0):
    keyboard, terminal = pty.openpty()
    try:
        os.write(keyboard, typed)
        return project.run(*args, stdin=terminal, status=status)
    finally:
        os.close(keyboard), os.close(terminal)


def test_a_costly_redo_is_announced_and_goes_on_without_a_terminal(costly):
    costly.edit("-n1", "-n2")
    run = costly.run()
    cause = "only because an action, a parameter or an undeclared file changed"
    assert f"of recorded work in 2 tasks, {cause} (mid: its command" in run.err
    assert "go on?" not in run.err
    assert run.ran == ["end", "mid"]


def test_a_cheap_redo_or_one_for_a_changed_input_is_not_announced(costly):
    costly.edit("-n1", "-n2")
    assert "about to redo" not in costly.run("--ask-over", "1h").err
    costly.edit("-n2", "-n3")
    costly.write("src", "new\n")
    assert "about to redo" not in costly.run().err


def test_a_terminal_is_asked_before_a_costly_redo(costly):
    costly.edit("-n1", "-n2")
    for answer in (b"n\n", b"\n"):
        refused = on_terminal(costly, answer, status=2)
        assert refused.err.index("about to redo") < refused.err.index("go on? [y/N]")
        assert refused.started == []
    assert on_terminal(costly, b"y\n").ran == ["end", "mid"]
    costly.edit("-n2", "-n1")
    unasked = on_terminal(costly, b"n\n", "--yes")
    assert unasked.ran == ["end", "mid"] and "go on?" not in unasked.err


def test_a_costly_redo_is_seen_behind_later(project):
    project.write("pwflow.yml", "ask_over: 0\n")
    project.workflow(GROWING.replace('"cp {input} {output}"', '"cp {input} {output}", temp=True'))
    project.write("names", "a b")
    project.run()
    project.edit("echo", "echo new")
    run = project.run()
    assert "recorded work in 3 tasks" in run.err
    assert run.ran == ["a.out", "all", "b.out"]
    assert project.run().ran == []


def test_a_redo_counts_even_the_shortest_tasks(project, monkeypatch):
    project.write("pwflow.yml", "ask_over: 0\n")
    project.workflow('rule("{n}.out", run="echo old > {output}")\ntask("default", expand("{n}.out", n=range(200)))')
    project.run()
    monkeypatch.chdir(project.path)
    with StateFolder(15, print) as folder:  # a journal of format 1 may hold 0 s
        folder.records.put_success("0" * 16, folder.records.success(["0.out"])._replace(seconds=0.0))
    project.edit("old", "new")
    assert "recorded work in 200 tasks" in project.run().err


def test_a_later_function_that_fails_while_a_redo_is_priced_is_called_once(project):
    project.write("pwflow.yml", "ask_over: 0\n")
    project.workflow(GROWING + '    task("default", ["all", "c.out"])')
    project.write("names", "a")
    project.run()
    project.edit("lambda: [", "lambda: print('called') or 1 / 0 or [")
    project.edit("echo", "echo new")
    run = project.run("-k", status=2)
    assert run.out.count("called") == 1 and "ZeroDivisionError" in run.err
    assert run.ran == ["c.out"]
