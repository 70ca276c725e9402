"""The flags that choose what is read and what is printed."""

import subprocess

import pwflow

WORKFLOW = '''
    DEPTH = param("depth", 3)
    task("default", ["report", "x.o"], desc="Everything")
    rule("{name}.o", "{name}.c", "cp {input} {output}", needs="config.h", desc="Compile")

    @file("report", "x.o", after="greet[you]")
    def report(t):
        """Sum it up.

        At length."""
        open(t.output, "w").close()

    task("greet", run="echo hello {who}", args=["who"])
'''


def prepared(project):
    project.write("x.c")
    project.write("config.h")
    project.workflow(WORKFLOW)
    return project


def test_tasks_are_listed_with_their_descriptions(project):
    lines = [" ".join(line.split()) for line in prepared(project).run("-T").out.splitlines()]
    assert lines == [
        *("Tasks:", "default Everything", "greet[who]"),
        *("Files:", "report Sum it up."),
        *("Rules:", "{name}.o Compile"),
        *("Params:", "depth=3"),
    ]
    assert not (project / ".pwflow").exists()


def test_prerequisites_are_listed_under_each_task(project):
    listing = prepared(project).run("-P").out
    for block in (
        "default\n    report\n    x.o\n",
        "report\n    x.o\n    greet[you]\n",
        "x.o\n    x.c\n    config.h\n",
    ):
        assert block in listing
    assert project.files() == ["config.h", "x.c"]


def test_silent_leaves_only_what_tasks_print(project):
    run = prepared(project).run("-s")
    assert (run.out, run.err) == ("hello you\n", "")
    assert "] greet[you]" in project.run().err


def test_file_and_directory_are_chosen_as_in_make(project):
    project.write("sub/Workflowfile.py", 'file("usual", run="touch {output}")')
    project.write("sub/other/flow", 'file("chosen", run="touch {output}")')
    project.run("-C", "sub")
    project.run("-f", "other/flow", "-C", "sub")
    assert {"sub/usual", "sub/chosen", "sub/.pwflow/journal"} <= set(project.files())


def test_settings_come_from_the_file_and_a_flag_wins(project):
    project.write("pwflow.yml", "retry: 2\nfailed_target: delete\n")
    project.workflow('file("a", run="touch {output}; false")')
    assert project.run(status=2).started == ["a"] * 3
    assert project.files() == ["pwflow.yml"]
    assert project.run("--retry", "0", status=2).started == ["a"]
    rows = {
        line.split()[0]: line.split(None, 2)[1:] for line in project.run("--show-config", "--retry=1").out.splitlines()
    }
    assert rows["retry"] == ["1", "command line"]
    assert rows["failed_target"] == ["delete", "pwflow.yml:2"]
    assert rows["heartbeat"] == ["15s", "default"]


def test_keep_going_builds_all_that_does_not_need_the_failure(project):
    project.workflow("""
        file("bad", run="false", priority=1)
        task("default", [file("needs-bad", "bad", "touch {output}"), file("good", run="touch {output}")])
    """)
    assert project.run("-j1", status=2).ran == []
    run = project.run("-j1", "-k", status=2)
    assert run.ran == ["good"]
    assert "1 not run; 1 failed: bad" in run.err


def test_version_and_help_need_no_workflow(project):
    assert project.run("--version").out == f"pwflow {pwflow.__version__}\n"
    assert "Usage: pwflow" in project.run("--help").out


def test_a_listing_into_a_closed_pipe_ends_quietly(project):
    project.workflow('task("default", [file(f"{i}", run="touch {output}") for i in range(20000)])')
    run = project.start("-n", stdout=subprocess.PIPE)
    run.process.stdout.close()
    assert run.wait(141).err == ""


def test_each_run_writes_an_event_log(project):
    run = prepared(project).run()
    kinds = [event["event"] for event in run.events()]
    assert kinds[:2] == ["log", "run_started"]
    assert kinds[-1] == "run_ended"
    assert kinds.count("attempt_started") == kinds.count("attempt_ended") == 3
    assert project.run("x.o").events("run_ended")[0]["up_to_date"] == 1


def test_file_names_are_utf8_in_any_locale(project):
    project.workflow('file("café", run="touch {output}")')
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    project.run(env=ascii_only)
    assert project.files() == ["café"]
    assert project.run(env=ascii_only).started == []
