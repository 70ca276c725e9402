"""`log=`, and the scratch folder of an attempt."""

import signal

import pytest

from tests.testbed.roles import by_role, send
from tests.testbed.waiting import wait_for

HOLD = "until test -e go; do sleep 0.05; done"


def test_a_log_has_both_streams_as_they_come_and_changing_it_reruns_nothing(project):
    project.workflow(f"""
        rule("{{n}}.out", run="echo out; echo err >&2; echo own >> {{log}}; {HOLD}; touch {{output}}",
             log="logs/{{n}}.log", untracked="go")
        file("plain", run="ls Workflowfile", log="logs/plain")
    """)
    run = project.start("a.out")
    project.await_file("logs/a.log", "out\nerr\nown\n")
    project.write("go")
    assert run.wait().out == ""
    assert "logs/a.log" in project.run("--log", "a.out").out
    project.edit("logs/{n}.log", "other/{n}.log")
    assert project.run("a.out").started == []
    project.run("plain", status=2)
    assert project.read("logs/plain") == "Workflowfile\n"


@pytest.mark.parametrize(
    "action",
    ['"echo attempt $PWFLOW_ATTEMPT; exit 3"', 'lambda t: (print("attempt", t.attempt), open(t.log), exit(3))'],
)
def test_a_failure_names_the_log_which_holds_the_latest_attempt(project, action):
    project.workflow(f'file("a", run={action}, log="logs/a b", retry=1)')
    run = project.run(status=2)
    assert "log:      logs/a b\n  output:   attempt 2" in run.err
    assert project.read("logs/a b") == "attempt 2\n"


@pytest.mark.parametrize(
    "reader",
    [
        '"a", "cat a.log > {output}"',
        'run="cat a.log > {output}"',
        '"a.log", "cat {input} > {output}"',
        '["a.log", *expand("{n}.log", n=range(20))], "cat {input[0]} > {output}"',
        'run=lambda t: open(t.output, "w").write(open("a.log").read())',
    ],
)
def test_a_task_that_reads_the_log_of_another_follows_it(project, reader):
    project.workflow(f"""
        file("b", {reader})
        file("a", "in", "cat {{input}}; echo same > {{output}}", log="a.log")
        rule("{{n}}.out", run="echo {{n}}; touch {{output}}", log="{{n}}.log")
    """)
    for text in ("one", "two"):
        project.write("in", text)
        project.run("-n")
        assert project.run().started.count("b") == 1
        assert project.read("b") == text
        assert project.run().ran == []
    project.write("in", "three")
    project.run("a")
    assert project.run().ran == ["b"]
    (project / "a.log").unlink()
    assert project.run().ran == ["a"]


def test_a_source_that_only_fits_the_pattern_of_a_log_stays_a_source(project):
    project.write("server.log", "mine")
    project.workflow("""
        file("b", "server.log", "cat {input} > {output}")
        rule("{n}.out", run="touch {output}", log="{n}.log")
    """)
    assert project.run().ran == ["b"]


def test_a_log_that_other_tasks_append_to_reruns_nothing(project):
    project.workflow("""
        task("default", ["b", "c"])
        file("a", run="echo a; touch {output}", log="a.log")
        file("b", "a", "cat a.log > {output}")
        file("c", "b", "date +%N >> a.log; touch {output}")
    """)
    assert project.run().started == ["a", "b", "c"]
    project.run("--force", "c")
    assert project.run().ran == []


@pytest.mark.parametrize(
    ("log", "message"),
    [
        ("{n}.in", "is also an input or output"),
        ("{n}.out/log", "outside any directory that a task makes"),
        ("all.log", "it must hold just {n}"),
        ("{n}.log", "a.log is also the log of b"),
    ],
)
def test_a_log_is_never_another_file(project, log, message):
    project.write("a.in", "data")
    project.workflow(f"""
        file("b", run="touch b", log="a.log")
        rule("{{n}}.out/", ["{{n}}.in", "b"], "true", log="{log}")
    """)
    assert message in project.run("a.out", status=2).err
    assert project.files() == ["a.in"]


def test_wildcards_may_be_called_log_and_scratch(project):
    project.workflow('rule("{log}-{scratch}.txt", run="echo {log} {scratch} > {output}")')
    project.run("a-b.txt")
    assert project.read("a-b.txt") == "a b\n"


@pytest.fixture
def disk(project):
    (disk := project.scratch / "local 'disk'").mkdir()
    project.env["TMPDIR"] = str(disk)
    return disk


def test_each_attempt_has_an_empty_scratch_folder_which_goes_with_it(project, disk):
    project.workflow("""
        file("a", run='test -z "$(ls -A {scratch})"; mkdir {scratch}/x; touch {scratch}/x/y; chmod 500 {scratch}/x;'
                      'test $PWFLOW_ATTEMPT = 2; test "$TMPDIR" = {scratch}; echo {scratch} > {output}',
             retry=1, env={"TMPDIR": "{scratch}"})

        @file("b", "a")
        def b(t):
            import os
            assert os.listdir(t.scratch) == [] and not os.path.exists(open("a").read().strip())
            open(t.output, "w").write(t.scratch)
    """)
    project.run("b")
    assert all(project.read(name).startswith(f"{disk}/") for name in "ab")
    assert project.run("b").started == []
    wait_for(lambda: not list(disk.iterdir()), "the worker's folder to go")


@pytest.mark.parametrize("role", ["master", "worker"])
def test_a_kill_leaves_no_scratch_folder(project, disk, role):
    project.workflow(f'file("a", run="touch {{scratch}}/x begun; {HOLD}", retry=0)')
    run = project.start()
    project.await_file("begun")
    assert list(disk.rglob("x"))
    send(by_role(project.processes())[role], signal.SIGKILL)
    project.write("go")
    run.wait(None)
    wait_for(lambda: not list(disk.iterdir()), "the scratch folder to go")


def test_the_hosts_file_says_where_scratch_is(project, ssh_hosts):
    project.env["DISK"] = str(project.scratch)
    project.workflow('file("a", run="echo hello; echo {scratch} > {output}", log="a.log")')
    hosts = ssh_hosts.write_hosts(project.scratch, [{"name": "node1", "scratch": "$UNSET/x"}])
    assert "names a variable that is not set on this host" in project.run("-j", hosts, status=2).err
    project.run("-j", ssh_hosts.write_hosts(project.scratch, [{"name": "node1", "scratch": "$DISK/new"}]))
    assert project.read("a").startswith(f"{project.scratch}/new/")
    assert project.read("a.log") == "hello\n"


def test_an_action_that_was_given_no_scratch_folder_is_told_so(project):
    project.workflow("""
        @file("out")
        def work(t):
            open(t.output, "w").write(str(getattr(t, "SCRATCH".lower())))
    """)
    assert "mentions t.scratch" in project.run(status=2).err


@pytest.mark.parametrize(("log", "command"), [("x.sh", "sh x.sh"), ("x.sh", "true"), ("x", "cat x")])
def test_a_log_never_empties_a_script_or_what_its_command_names(project, log, command):
    project.write(log, "echo mine")
    project.workflow(f'file("a", run="{command} > a", log="{log}")')
    assert f"log: {log} would empty" in project.run(status=2).err
    assert project.read(log) == "echo mine"


def test_a_file_that_was_never_a_log_is_set_aside(project):
    project.write("notes", "mine")
    project.workflow('file("a", run="echo said; touch a", log="notes")')
    assert "it is now notes._old_" in project.run().err
    (project / "notes._old_").rename(project / "notes")
    project.run("-B")
    project.run("-B")
    assert project.files() == ["a", "notes", "notes._old_"]
    assert (project.read("notes"), project.read("notes._old_")) == ("said\n", "mine")
