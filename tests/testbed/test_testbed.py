"""The test bed does to hosts what it says; tests of failures would otherwise pass for nothing."""

import os
import subprocess
import sys

import psutil
import pytest

from tests.checkout import CHECKOUT
from tests.testbed.ssh import loopback_hosts
from tests.testbed.waiting import wait_for


def login(hosts, name, command, *options):
    argv = [*hosts.prefix(), "ssh", "-F", hosts.config, *options, name, command]
    return subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)


def echoes(process):
    process.stdin.write(b"ping\n")
    return process.stdout.readline() == b"ping\n"


def test_loopback_hosts_are_separate_servers_and_end_with_their_logins(ssh_hosts):
    with loopback_hosts() as hosts:
        ends = {subprocess.check_output(hosts.ssh(name, "echo ${SSH_CONNECTION#* * }")) for name in hosts.names}
        client = subprocess.Popen(hosts.ssh("node1", "echo $$; exec sleep 600"), stdout=subprocess.PIPE)
        sleeper = psutil.Process(int(client.stdout.readline()))
    client.communicate()
    assert len(ends) == 3
    assert client.returncode == 255
    wait_for(lambda: not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE)


def test_an_extra_server_has_its_own_settings(ssh_hosts):
    with ssh_hosts.extra(ForceCommand='printf noise; eval "$SSH_ORIGINAL_COMMAND"') as server:
        assert subprocess.check_output(ssh_hosts.ssh(server.name, "echo hi")) == b"noisehi\n"
    assert server.process.poll() is not None


def test_a_command_runs_on_a_host_in_the_callers_folder(netns_hosts, tmp_path):
    output = subprocess.check_output([*netns_hosts.prefix("node2"), "sh", "-c", "uname -n; pwd -P"], cwd=tmp_path)
    assert output.decode().split() == ["node2", str(tmp_path)]


def test_a_cut_stalls_connections_until_it_is_restored(netns_hosts):
    with login(netns_hosts, "node1", "cat") as opened:
        assert echoes(opened)
        netns_hosts.cut("node1")
        with login(netns_hosts, "node1", "true", "-o", "ConnectTimeout=1") as late:
            assert late.wait() == 255
        netns_hosts.restore("node1")
        assert echoes(opened)


def test_a_killed_host_loses_its_processes_and_can_come_back(netns_hosts):
    assert netns_hosts.processes("node2") == []
    with login(netns_hosts, "node2", "cat") as opened:
        assert echoes(opened)
        [cat] = [process for process in netns_hosts.processes("node2") if process.name() == "cat"]
        netns_hosts.kill("node2")
        assert not cat.is_running()
        assert opened.wait() == 255
    netns_hosts.boot("node2")
    assert netns_hosts.run("head", "ssh", "-F", netns_hosts.config, "node2", "uname -n") == "node2\n"


def test_a_frozen_host_goes_on_when_thawed(netns_hosts):
    direct = subprocess.Popen([*netns_hosts.prefix("node3"), "cat"], stdin=subprocess.PIPE)
    with direct, login(netns_hosts, "node3", "cat") as opened:
        assert echoes(opened)
        netns_hosts.freeze("node3")
        states = {process.status() for process in netns_hosts.processes("node3")}
        netns_hosts.thaw("node3")
        assert states == {psutil.STATUS_STOPPED}
        assert echoes(opened)


def test_a_cached_mount_hides_a_new_file_for_a_while(netns_hosts, sshfs, tmp_path):
    def sees(host):
        return subprocess.call([*netns_hosts.prefix(host), "test", "-e", tmp_path / "new"]) == 0

    with netns_hosts.cached_mount("node1", tmp_path, seconds=600):
        assert not sees("node1")
        (tmp_path / "new").touch()
        assert sees("node2")
        assert not sees("node1")
    assert sees("node1")


def test_the_other_pythons(python38, bare_python):
    assert subprocess.check_output([python38, "-V"]).startswith(b"Python 3.8")
    assert b"No module named 'yaml'" in subprocess.run([bare_python, "-c", "import yaml"], capture_output=True).stderr


@pytest.mark.parametrize(("no_skip", "status"), [("", 0), ("1", 1)])
def test_a_skip_says_what_to_install_and_can_be_forbidden(tmp_path, no_skip, status):
    (tmp_path / "test_it.py").write_text(
        "from tests.testbed.needs import need\ndef test_it(): need('no-such-program', apt='its-package')\n"
    )
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.testbed.fixtures", "-rs"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(CHECKOUT), "PWFLOW_TEST_NO_SKIP": no_skip},
        capture_output=True,
        text=True,
    )
    assert result.returncode == status
    assert "apt-get install its-package" in result.stdout


def test_waiting_in_vain_fails():
    with pytest.raises(AssertionError, match="in vain for rain"):
        wait_for(lambda: False, "rain", timeout=0)


def test_closing_a_project_spares_a_process_whose_last_word_only_starts_like_a_run(project):
    project.write(".pwflow/runs/r.jsonl")
    with subprocess.Popen(["sh", "-c", "read -r line", "run"], stdin=subprocess.PIPE) as bystander:
        assert bystander.pid not in [process.pid for process in project.processes()]
