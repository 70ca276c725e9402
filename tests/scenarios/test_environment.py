"""Which variables tasks get, and that their values are stored nowhere."""

import psutil
import pytest

SECRET = "s3cr3t-0123456789"
GIVEN = {"API_TOKEN": SECRET, "OTHER": "other", "TOOL_A": "a", "TMPDIR": "/tmp/.", "SLURM_JOB_ID": "7", "DISPLAY": ":9"}


def variables(project, name):
    return dict(entry.split("=", 1) for entry in project.read(name).split("\0")[:-1])


@pytest.fixture
def both(project, ssh_hosts):
    """Runs a task here and one on a host, and gives what each saw of the given variables."""
    project.workflow("""
        file("here", [], "env -0 > {output}", local=True)
        file("there", [], "env -0 > {output}", cores=2)
        task("default", ["here", "there"])
    """)

    def run(*args):
        project.run("-j", ssh_hosts.write_hosts(project.path, ["node1 2"]), *args, env=GIVEN)
        return [
            {name for name in GIVEN if variables(project, file).get(name) == GIVEN[name]} for file in ("here", "there")
        ]

    return run


def test_what_is_particular_to_a_machine_stays_there(project, ssh_hosts, both):
    assert both() == [set(GIVEN), {"API_TOKEN", "OTHER", "TOOL_A"}]
    there = variables(project, "there")
    assert (there["HOME"], there["PATH"]) == (str(ssh_hosts.folder / "home"), project.env["PATH"])
    assert [there["PWFLOW_" + name] for name in ("HOST", "TASK", "ATTEMPT", "CORES")] == ["node1", "there", "1", "2"]


def test_pass_env_narrows_it_and_can_name_what_would_stay(project, both):
    project.write("pwflow.yml", 'pass_env: ["TOOL_*", "SLURM_*", TMPDIR]\n')
    assert both() == [{"TOOL_A", "TMPDIR", "SLURM_JOB_ID", "DISPLAY"}, {"TOOL_A", "TMPDIR"}]


def stored(project):
    return {path.name: path.read_text() for path in project.path.glob(".pwflow/**/*") if path.is_file()}


@pytest.mark.parametrize("transport", ["openssh", "paramiko"])
def test_values_are_in_no_process_arguments_and_no_state_file(project, ssh_hosts, transport):
    project.workflow("""
        import os
        wait = 'echo "$API_TOKEN $COPY" > {output}; until [ -e go ]; do sleep 0.02; done'
        copy = {"COPY": os.environ["API_TOKEN"]}
        file("command", [], wait, env=copy)

        @file("action", env=copy, setup="true")
        def action(t):
            sh(wait.replace("{output}", "action"))

        task("default", ["command", "action"])
    """)
    project.write("pwflow.yml", "pass_env: [API_TOKEN]\n")
    hosts = ssh_hosts.write_hosts(project.path, [{"name": "node1", "cores": 2, "branch": "node2"}], transport)
    run = project.start("-j", hosts, env=GIVEN)
    for name in ("command", "action"):
        project.await_file(name, f"{SECRET} {SECRET}")
    arguments = " ".join(" ".join(p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))
    assert "pwflow-gateway" in arguments
    assert SECRET not in arguments
    assert len(stored(project)) == 4, "the journal, the run's log, its lock and its turn"
    assert SECRET not in str(stored(project))
    project.write("go")
    run.wait()
    assert SECRET not in str(stored(project))


def test_a_value_that_failing_tasks_let_out_is_shown_but_not_stored(project):
    project.workflow("""
        import os
        secret = os.environ["API_TOKEN"]
        file("prints", [], "echo token $API_TOKEN; false")
        file("cut", [], "printf $API_TOKEN; head -c 4086 /dev/zero | tr -c x x; false")
        file("pasted", [], f"false {secret}")
        file("param", [], "false {params.token}", params={"token": secret})
        file("works", [], "echo {params.token} " + secret + " > {output}", params={"token": secret})
        file("unplanned", later("works", lambda: {}[secret]), "true")

        @file("raises")
        def raises(t):
            raise ValueError(secret)

        task("default", ["prints", "cut", "pasted", "param", "works", "unplanned", "raises"])
    """)
    run = project.run("-k", env=GIVEN, status=2)
    assert len(run.events("task_failed")) == 6
    assert f"token {SECRET}" in run.err
    assert run.events("attempt_ended", task="prints")[0]["tail"] == "token ${API_TOKEN}\n"
    assert SECRET[-10:] not in str(stored(project))


@pytest.mark.parametrize("links", [1, 12], ids=["after a round trip", "in a chain that is sent ahead"])
def test_a_program_that_a_task_puts_on_the_path_is_the_one_that_its_readers_run(project, links):
    project.write("old/tool", '#!/bin/sh\necho old > "$1"\n[ "$1" != $LAST ] || cp new_tool new/tool\n').chmod(0o755)
    project.write("new_tool", '#!/bin/sh\necho new > "$1"\n').chmod(0o755)
    (project / "new").mkdir()
    project.workflow(f'for n in range({links + 1}): file(f"{{n}}", [f"{{n - 1}}"] * (n > 0), "tool {{output}}")')
    path = f"{project / 'new'}:{project / 'old'}:{project.env['PATH']}"
    project.run(links, env={"PATH": path, "LAST": str(links - 1)})
    assert (project.read(str(links - 1)), project.read(str(links))) == ("old\n", "new\n")
