"""Whole runs over real sshd: both transports, branches, and hosts with old or bare Pythons."""

import json
import shutil

import pytest

from tests.scenarios.meeting import most_at_once, workflow
from tests.scenarios.rerunning import until
from tests.scenarios.test_hidden_edits import run_with_an_edit_put_back
from tests.testbed.roles import command_of

BOTH_TRANSPORTS = pytest.mark.parametrize("transport", ["openssh", "paramiko"])


@BOTH_TRANSPORTS
def test_every_core_of_every_host_is_used_and_no_more(project, ssh_hosts, transport):
    workflow(project, 'task("default", [file(f"{i}", run=meet(6)) for i in range(30)])')
    hosts = ["node1 1", "node2 1", "node2 1", {"name": "node3", "cores": 3, "branch": "node1"}]
    project.run("-j", ssh_hosts.write_hosts(project.scratch, hosts, transport))
    assert [most_at_once(project, host) for host in ssh_hosts.names] == [1, 2, 3]
    project.await_no_processes()


def test_each_host_is_logged_in_to_once(project, ssh_hosts):
    project.workflow('task("default", [file(f"{i}", run="touch {output}") for i in range(300)])')
    with ssh_hosts.extra() as server:
        assert len(project.run("-F", ssh_hosts.write_hosts(project.scratch / "cluster", [server.name])).ran) == 300
        assert server.log.read_text().count("Accepted publickey") == 1


def test_a_host_behind_a_gateway_is_reached_by_a_branch_process_there(project, ssh_hosts):
    project.workflow('file("a", run="touch started; until [ -e go ]; do sleep 0.02; done; touch a")')
    with ssh_hosts.extra() as gateway, ssh_hosts.extra() as inner:
        run = project.start(
            "-j", ssh_hosts.write_hosts(project.scratch, [{"name": inner.name, "branch": gateway.name}])
        )
        project.await_file("started")
        (branch,) = (process for process in gateway.processes() if command_of(process)[-1:] == ["pwflow-gateway"])
        (login,) = branch.children()
        assert login.name() == "ssh"
        assert inner.name in login.cmdline()
        assert any("touch started" in " ".join(command_of(process)) for process in inner.processes())
        project.write("go")
        assert run.wait().ran == ["a"]


def test_python_actions_run_on_the_hosts_in_parallel(project, ssh_hosts):
    project.workflow("""
        import os, time

        @rule("out/{i}")
        def wait_for_the_others(t):
            open(f"here.{t.wildcards.i}", "w").close()
            while len(glob("here.*")) < 6:
                time.sleep(0.02)
            with open(t.output, "w") as out:
                print(t.host, os.environ["SSH_CONNECTION"].split()[3], os.getpid(), file=out)

        task("default", expand("out/{i}", i=range(6)))
    """)
    project.run("-j", ssh_hosts.write_hosts(project.scratch, cores=2))
    seen = [project.read(f"out/{i}").split() for i in range(6)]
    assert sorted((host, int(port)) for host, port, _ in seen) == [
        (name, ssh_hosts.servers[name].port) for name in ssh_hosts.names for _ in range(2)
    ]
    assert len({pid for _, _, pid in seen}) == 6


@pytest.mark.parametrize("python", ["python38", "bare_python"])
def test_a_host_needs_only_a_python(project, ssh_hosts, request, python):
    project.write("helper.py", "from pwflow import sh\ndef shout(text):\n    return sh(['echo', text.upper()], True)\n")
    project.workflow("""
        import importlib.util, json, sys
        import helper

        SCALE = {"factor": 3}
        file("command/", run="echo 2 > {output}/two", atomic=True, timeout="1h")

        @file("facts", "command/two", params={"word": "hi"})
        def facts(t):
            number = SCALE["factor"] * int(open(t.input).read())
            has_yaml = importlib.util.find_spec("yaml") is not None
            with open(t.output, "w") as out:
                json.dump([number, helper.shout(t.params.word), has_yaml, sys.version_info[:2]], out)
    """)
    hosts = [{"name": "node2", "branch": "node1"}]
    project.run("facts", "-j", ssh_hosts.write_hosts(project.scratch, hosts, python=request.getfixturevalue(python)))
    *facts, version = json.loads(project.read("facts"))
    assert facts[:2] == [6, "HI\n"]
    assert version == [3, 8] if python == "python38" else facts[2] is False


def test_paramiko_takes_over_when_there_is_no_ssh(project, ssh_hosts):
    project.workflow('file("a", run="echo $PWFLOW_HOST > {output}")')
    (project.scratch / "bin").mkdir()
    assert shutil.which("ssh", path=project.scratch / "bin") is None
    project.run("-j", ssh_hosts.write_hosts(project.scratch, ["node1"]), env={"PATH": str(project.scratch / "bin")})
    assert project.read("a") == "node1\n"


@BOTH_TRANSPORTS
@pytest.mark.parametrize("key", ["unknown", "changed"])
def test_nothing_runs_on_a_host_whose_key_is_not_the_known_one(project, ssh_hosts, transport, key):
    project.workflow('file("a", run="touch a")')
    with ssh_hosts.extra(host_key=key) as server:
        run = project.run("-j", ssh_hosts.write_hosts(project.scratch, [server.name], transport), status=2)
        assert "Accepted" not in server.log.read_text()
    assert "host key" in run.err.lower()
    assert project.files() == []


def test_an_edit_during_the_run_redoes_only_what_another_host_made_from_it(project, ssh_hosts):
    project.write("source", "old")
    project.write("other", "same")
    project.workflow(
        """
        copies = [file(f"{name}.copy", name, "cp {input} {output}") for name in ("source", "other")]
        task("default", copies, "touch waiting; until [ -e edited ]; do sleep 0.02; done")
        """
    )
    run = project.start("-j", ssh_hosts.write_hosts(project.scratch, ["node1 1"]))
    project.await_file("waiting")
    project.write("source", "newer")
    project.write("edited")
    run.wait()
    assert project.read("source.copy") == "newer"
    assert run.err.count("] other.copy") == 1


def test_a_retry_goes_to_another_host(project, ssh_hosts):
    workflow(
        project,
        """
        both = [file(f"up{i}", run=meet(2)) for i in range(2)]
        task("default", file("a", both, "echo $PWFLOW_HOST >> tried; [ $PWFLOW_ATTEMPT = 2 ]; touch a"))
        """,
    )
    project.run("-j", ssh_hosts.write_hosts(project.scratch, ["node1 1", "node2 1"]))
    assert sorted(project.read("tried").split()) == ["node1", "node2"]


@pytest.mark.parametrize(
    "text",
    ["localhost 3\n", "localhost slots=3\n", "localhost:3\n", "localhost\n" * 3, "- localhost 3\n", "localhost: 3\n"],
)
def test_plain_forms_of_a_hosts_file_run(project, text):
    workflow(project, 'task("default", [file(f"{i}", run=meet(3)) for i in range(6)])')
    project.run("-j", project.write("hosts", text).name)
    assert most_at_once(project) == 3


def test_many_hosts_in_another_folder_get_only_a_few_warnings(project, ssh_hosts, tmp_path):
    names, server = [f"apart{number}" for number in range(22)], ssh_hosts.servers["node1"]
    for name in names:
        ssh_hosts.register(name, server.address, server.port, ssh_hosts.host_key)
    project.workflow(f'task("default", [task(name, run="true", allow=name) for name in {names}])')
    (elsewhere := tmp_path / "elsewhere").mkdir()
    run = project.run("-j", ssh_hosts.write_hosts(project.path, names, workdir=elsewhere))
    assert 1 < run.err.count("is not the master's working folder") < len(names)
    assert run.err.count("more like this are not shown") == 1


@pytest.mark.parametrize("storage", ["shared", "staged"])
def test_an_output_of_another_host_that_is_edited_and_put_back_is_not_in_the_result(project, ssh_hosts, storage):
    project.workflow(f"""
        command = "touch began; {until("go")}; cat {{input[0]}} > {{output}}; touch read; {until("on")}"
        file("end", expand("m/{{n}}", n=range(20)), command, local=True)
        rule("m/{{n}}", run="echo good > {{output}}")
    """)
    hosts = ssh_hosts.write_hosts(project.scratch, ["node1 2"], storage=storage)
    project.write("pwflow.yml", f"hosts: {hosts}\n")
    run_with_an_edit_put_back(project, "m/0")
    assert project.read("end") == "good\n"
    assert project.run().ran == []
