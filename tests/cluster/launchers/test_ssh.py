"""Logins by both transports, against real sshd. What paramiko does is held to what OpenSSH does."""

import getpass
import os
import random
import shutil
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from pwflow.cluster.launchers.base import Routes
from pwflow.cluster.launchers.commands import login_command
from pwflow.cluster.launchers.paramiko_login import read_key
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from tests.testbed.needs import need
from tests.testbed.ssh import make_key
from tests.testbed.waiting import wait_for

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def chosen_command(host, cluster, command, timeout):
    """The argv from the launcher that a run would choose."""
    routes = Routes(None, cluster, Settings(connect_timeout=timeout), print, print)
    return routes.launcher_for(host).command(host, command)


class Client:
    """Logs in with a config of its own, whose `settings` come before those of the test bed."""

    def __init__(self, hosts, folder, transport):
        self.hosts, self.config, self.transport = hosts, folder / "config", transport

    def argv(self, name, command, settings="", options=(), timeout=30, **keys):
        self.config.write_text(f"{settings}\nHost *\nInclude {self.hosts.config}\n")
        cluster = Cluster((), ssh_options=("-F", str(self.config), *map(str, options)), transport=self.transport)
        return chosen_command(HostSpec(name, **keys), cluster, command, timeout)

    def run(self, *arguments, feed=b"", **keywords):
        return subprocess.run(self.argv(*arguments, **keywords), input=feed, capture_output=True)

    def start(self, *arguments, **keywords):
        return subprocess.Popen(self.argv(*arguments, **keywords), bufsize=0, **PIPES)


@pytest.fixture(params=["openssh", "paramiko"])
def client(request, ssh_hosts, tmp_path, monkeypatch):
    monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
    return Client(ssh_hosts, tmp_path, request.param)


@pytest.fixture
def paramiko_client(ssh_hosts, tmp_path):
    return Client(ssh_hosts, tmp_path, "paramiko")


@pytest.fixture
def agent(ssh_hosts, tmp_path):
    """A host, the socket of an agent that holds the only key to it, and that key's public file."""
    key, address = tmp_path / "agent_key", ssh_hosts.folder / f"agent.{random.getrandbits(32)}"
    make_key(key)
    with subprocess.Popen(["ssh-agent", "-D", "-a", address], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            subprocess.run(["ssh-add", "-q", key], env=os.environ | {"SSH_AUTH_SOCK": str(address)}, check=True)
            key.unlink()
            with ssh_hosts.extra(AuthorizedKeysFile=f"{key}.pub") as server:
                yield server.name, address, f"{key}.pub"
        finally:
            process.terminate()


def test_streams_end_of_input_and_status_pass(client):
    result = client.run("node1", "cat; echo 'é' >&2; exit 7", feed=b"in\0put")
    assert (result.returncode, result.stdout, result.stderr) == (7, b"in\0put", "é\n".encode())


def test_large_binary_data_flows_on_all_streams_at_once(client):
    data = random.Random(1).randbytes(12 << 20)
    result = client.run("node1", "head -c 5000000 /dev/zero >&2 & cat; wait", feed=data)
    assert (result.returncode, result.stdout == data, len(result.stderr)) == (0, True, 5000000)


def test_data_survives_changes_of_the_session_key(client):
    data = random.Random(2).randbytes(12 << 20)
    with client.hosts.extra(RekeyLimit="1M") as server:
        result = client.run(server.name, "cat", feed=data)
    assert (result.returncode, result.stdout == data) == (0, True), result.stderr


def test_a_partial_line_is_not_held_back(client):
    with client.start("node1", "cat") as login:
        for byte in (b"a", b"\xff", b"~"):
            login.stdin.write(byte)
            assert login.stdout.read(1) == byte


def test_a_command_that_ignores_its_input_keeps_its_status(client):
    assert client.run("node1", "exit 3", feed=bytes(8 << 20)).returncode == 3


@pytest.mark.parametrize("key", ["unknown", "changed"])
def test_a_key_that_is_not_on_record_is_refused_whatever_the_config_says(client, key, tmp_path):
    careless = "StrictHostKeyChecking no\nNoHostAuthenticationForLocalhost yes\nLogLevel QUIET"
    with client.hosts.extra(host_key=key) as server:
        before = client.hosts.known_hosts.read_text()
        result = client.run(server.name, f"touch {tmp_path}/ran", careless)
    assert result.returncode == 255
    assert b"Host key verification failed" in result.stderr
    assert (b"has changed" in result.stderr) == (key == "changed")
    assert not (tmp_path / "ran").exists()
    assert client.hosts.known_hosts.read_text() == before


def test_user_port_and_a_hashed_global_known_hosts_file(client, tmp_path):
    server, known = client.hosts.servers["node2"], tmp_path / "known"
    known.write_text(f"[{server.address}]:{server.port} {client.hosts.host_key}\n")
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", known], check=True, capture_output=True)
    settings = f"User nobody\nPort 1\nGlobalKnownHostsFile {known}"
    result = client.run(server.address, "echo in", settings, user=getpass.getuser(), port=server.port)
    assert result.stdout == b"in\n", result.stderr


@pytest.mark.parametrize(
    ("lines", "status"),
    [("# note\nbroken\nother,node? KEY", 0), ("node*,!node1 KEY", 255), ("node1 KEY\n@revoked * KEY", 255)],
)
def test_patterns_and_revocation_in_known_hosts(client, tmp_path, lines, status):
    (tmp_path / "known").write_text(lines.replace("KEY", client.hosts.host_key) + "\n")
    assert client.run("node1", "true", f"UserKnownHostsFile {tmp_path}/known").returncode == status


def test_the_host_is_asked_for_the_kind_of_key_that_is_on_record(client, tmp_path):
    public = make_key(tmp_path / "rsa", "rsa")
    with client.hosts.extra("unknown", hostkey=tmp_path / "rsa") as server:  # a second key, beside `HostKey`
        (tmp_path / "known").write_text(f"{server.name} {public}\n")
        assert client.run(server.name, "true", f"UserKnownHostsFile {tmp_path}/known").returncode == 0


def test_a_key_file_given_as_an_option(client, tmp_path):
    make_key(tmp_path / "my key", "ecdsa")
    with client.hosts.extra(AuthorizedKeysFile=f'"{tmp_path}/my key.pub"') as server:
        refused = client.run(server.name, "true")
        assert client.run(server.name, "true", options=["-i", tmp_path / "my key"]).returncode == 0
    assert refused.returncode == 255
    assert b"Permission denied" in refused.stderr


def test_paramiko_reads_keys_with_no_comment_whatever_their_length(tmp_path):
    for number in range(20):
        public = make_key(tmp_path / str(number), "ecdsa")
        key = read_key(str(tmp_path / str(number)))
        assert key.can_sign()
        assert f"{key.get_name()} {key.get_base64()}" == public


def test_the_agent(client, agent, monkeypatch):
    name, address, public = agent
    assert client.run(name, "true", f"IdentityAgent {address}\nIdentityFile {public}").returncode == 0
    monkeypatch.setenv("SSH_AUTH_SOCK", str(address))
    assert client.run(name, "true", "IdentitiesOnly no").returncode == 0
    assert client.run(name, "true", "IdentitiesOnly yes").returncode == 255
    assert client.run(name, "true", "IdentitiesOnly no\nIdentityAgent none").returncode == 255


def test_the_agent_is_forwarded_only_when_asked_for(client, agent, monkeypatch):
    monkeypatch.setenv("SSH_AUTH_SOCK", str(agent[1]))
    assert b"ED25519" in client.run("node1", "ssh-add -l", options=["-A"]).stdout
    assert client.run("node1", "ssh-add -l", "ForwardAgent yes").returncode == 2


@pytest.mark.parametrize("way", ["option", "chain", "command"])
def test_jump_hosts(client, way):
    with client.hosts.extra(LogLevel="DEBUG1") as jump:
        settings, options = {
            "option": ("", ["-J", jump.name]),
            "chain": (f"Host node1\nProxyJump node2,{getpass.getuser()}@{jump.name}:{jump.port}", []),
            "command": (f"Host node1\nProxyCommand ssh -F {client.hosts.config} -W %h:%p {jump.name}", []),
        }[way]
        result = client.run("node1", "cat", settings, options, feed=bytes(3 << 20))
        assert (result.returncode, len(result.stdout)) == (0, 3 << 20), result.stderr
        assert f"port {client.hosts.servers['node1'].port}" in jump.log.read_text()


def test_an_unknown_jump_host_is_refused(client):
    with client.hosts.extra(host_key="unknown") as jump:
        result = client.run("node1", "true", "BatchMode yes", ["-J", jump.name])
    assert result.returncode == 255
    assert b"Host key verification failed" in result.stderr


def test_a_config_made_for_interactive_use_has_no_side_effects(client, tmp_path):
    settings = (
        "RequestTTY force\nRemoteCommand tmux\nStdinNull yes\nIgnoreUnknown UseKeychain\nUseKeychain yes\n"
        f"PermitLocalCommand yes\nLocalCommand touch {tmp_path}/local\nLocalForward {tmp_path}/forward 127.0.0.1:1\n"
        f"ControlMaster auto\nControlPath {tmp_path}/master\nControlPersist 5"
    )
    result = client.run("node1", f"test -t 0 || cat; ls {tmp_path}", settings, feed=b"a\n")
    assert result.stdout == b"a\nconfig\n", result.stderr


def test_a_closed_port_and_a_silent_one(client):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        port = silent.getsockname()[1]
        closed = client.run("127.0.0.1", "true", port=port)
        silent.listen()
        unanswered = client.run("127.0.0.1", "true", port=port, timeout=0.5)
    assert (closed.returncode, unanswered.returncode) == (255, 255)
    assert b"Connection refused" in closed.stderr
    assert b"timed out" in unanswered.stderr


@pytest.mark.parametrize("harm", [psutil.Process.kill, psutil.Process.suspend])
def test_the_login_ends_when_the_host_goes(client, harm):
    settings = "ServerAliveInterval 1\nServerAliveCountMax 1" if harm is psutil.Process.suspend else ""
    with client.hosts.extra() as server, client.start(server.name, "echo up; exec cat", settings) as login:
        assert login.stdout.readline() == b"up\n"
        for process in server.processes():
            with suppress(psutil.NoSuchProcess):  # one's end may take the next with it
                if process.name().startswith("sshd"):
                    harm(process)
        assert login.wait(30) == 255


def test_paramiko_ends_when_its_reader_goes(paramiko_client):
    with paramiko_client.start("node1", "echo up; exec cat") as login:
        assert login.stdout.readline() == b"up\n"
        login.stdout.close()
        assert login.wait(30) == 255


def test_paramiko_stops_reading_when_nobody_takes_its_output(paramiko_client):
    with paramiko_client.start("node1", "cat") as login:
        login.stdin.write(b"a")
        assert login.stdout.read(1) == b"a"
        os.set_blocking(login.stdin.fileno(), False)
        taken = []

        def is_full():
            taken.append(sum(iter(lambda: login.stdin.write(bytes(1 << 16)), None)))
            assert sum(taken) < 32 << 20
            return len(taken) > 20 and not any(taken[-20:])

        wait_for(is_full)


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ("", ["-o", "GSSAPIAuthentication=yes"], b"GSSAPIAuthentication"),
        ("", ["-K"], b"-K"),
        ("", ["-c", "rot13"], b"rot13"),
        ("RevokedHostKeys /dev/null", [], b"RevokedHostKeys"),
    ],
)
def test_paramiko_refuses_what_it_cannot_honour(paramiko_client, settings, options, named):
    result = paramiko_client.run("node1", "true", settings, options)
    assert result.returncode == 255
    assert named in result.stderr
    assert b"Traceback" not in result.stderr


def test_paramiko_serves_when_there_is_no_ssh_from_any_folder(ssh_hosts, tmp_path, monkeypatch):
    (tmp_path / "paramiko.py").write_text("raise SystemExit('the wrong module')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which("ssh") is None
    client = Client(ssh_hosts, tmp_path, None)
    assert client.argv("node1", "true")[0] == sys.executable
    assert client.run("node1", "echo in").stdout == b"in\n"


def test_ssh_itself_reports_the_settings_that_are_forced(tmp_path):
    need("ssh", apt="openssh-client")
    (tmp_path / "config").write_text("StrictHostKeyChecking no\nBatchMode no\nForwardAgent yes\nConnectTimeout 99\n")
    options = ("-F", str(tmp_path / "config"), "-o", "StrictHostKeyChecking=no", "-l", "other")
    gateway = HostSpec("gate")

    def reported(spec):
        ssh, *rest = login_command(spec, Cluster((), (gateway,), options), "true", 2.5)
        return set(subprocess.check_output([ssh, "-G", *rest], text=True).splitlines())

    expected = {"stricthostkeychecking true", "batchmode yes", "connecttimeout 3", "user me", "forwardagent no"}
    assert expected <= reported(HostSpec("node", user="me"))
    assert "forwardagent yes" in reported(gateway)


def test_a_gateway_runs_openssh_with_the_projects_files_in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cluster = Cluster((), (HostSpec("gate", workdir="/there"),), ("-F", f"{tmp_path}/etc/config"), "paramiko")
    argv = login_command(HostSpec("inner", branch="gate"), cluster, "true", 5, "python3")
    ssh = argv[argv.index("ssh") :]
    assert (ssh[ssh.index("-F") + 1], ssh[-3:]) == ("/there/etc/config", ["--", "inner", "true"])


@pytest.mark.parametrize("spec", [HostSpec("-oPort=1"), HostSpec("a;b"), HostSpec("a", user="$(id)")])
def test_a_spec_made_by_a_program_is_checked_too(spec):
    with pytest.raises(PwflowError, match=r"is not a (host|user) name"):
        login_command(spec, Cluster(()), "true", 5)
