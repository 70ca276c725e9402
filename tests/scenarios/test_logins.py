"""Logins that are noisy, odd, broken or crowded, and what `--check-hosts` says of them."""

import os
import re
import shlex
import socket
import sys

import pytest

from tests.testbed.needs import need
from tests.testbed.waiting import wait_for

ROUTES = pytest.mark.parametrize(
    ("transport", "branched"),
    [("openssh", False), ("paramiko", False), ("openssh", True), ("paramiko", True)],
    ids=["openssh", "paramiko", "openssh branch", "paramiko branch"],
)
GATED = 'file("out", [], "until [ -e go ]; do sleep 0.02; done; echo $PWFLOW_HOST > {output}")'


def script(project, name, text):
    path = project.scratch / name
    path.write_text("#!/bin/sh\n" + text + "\n")
    path.chmod(0o755)
    return str(path)


def altered_python(project, change):
    """A `python` that runs these statements before the first stage."""
    code = f"import sys, time; {change}; del sys.argv[: sys.argv.index('-c', 1)]; exec(sys.argv.pop(1))"
    return shlex.join([script(project, str(len(change)), f'exec {sys.executable} -c {shlex.quote(code)} "$@"')])


@ROUTES
@pytest.mark.parametrize("shell", ["tcsh", "dash"])
def test_noise_is_skipped_whatever_the_login_shell(project, ssh_hosts, transport, branched, shell):
    login = script(
        project,
        "login",
        f"""
        head -c 1000000 /dev/urandom >&2
        head -c 100000 /dev/urandom
        printf '\\000\\377{{"op":"hello"}}\\nWelcome pwflow:sen'
        exec {need(shell)} -c "$SSH_ORIGINAL_COMMAND"
        """,
    )
    project.workflow('file("out", [], "[[ -n $BASH_VERSION ]]; echo $PWFLOW_HOST | tee {output}")')
    with ssh_hosts.extra(ForceCommand=login) as host, ssh_hosts.extra(ForceCommand=login) as gateway:
        hosts = [{"name": host.name, "branch": gateway.name if branched else None}]
        run = project.run("-s", "-j", ssh_hosts.write_hosts(project.path, hosts, transport))
    assert (run.out, run.err, project.read("out")) == (host.name + "\n", "", host.name + "\n")


@ROUTES
def test_a_host_that_cannot_work_is_left_out_with_the_cause(project, ssh_hosts, transport, branched):
    project.workflow(GATED)
    with (
        ssh_hosts.extra() as good,
        ssh_hosts.extra(host_key="unknown") as unknown,
        ssh_hosts.extra(host_key="changed") as changed,
    ):
        bad = {
            "node1": ({"python": "python-nonesuch"}, "Python did not start.*python-nonesuch.*not found"),
            "node2": ({"python": altered_python(project, "sys.hexversion = 0x030600F0")}, "needs Python 3.8 or later"),
            "node3": ({"workdir": "/nonesuch"}, "cannot enter the working folder /nonesuch: No such file"),
            unknown.name: ({}, "(?i)host key"),
            changed.name: ({}, "(?i)host key"),
        }
        branch = {"branch": good.name if branched else None}
        hosts = [good.name, *({"name": name, **keys, **branch} for name, (keys, _) in bad.items())]
        known = ssh_hosts.known_hosts.read_text()
        run = project.start("-j", ssh_hosts.write_hosts(project.path, hosts, transport))
        wait_for(lambda: {event["host"] for event in run.events("host_lost")} == set(bad), "five refusals", 100)
        project.write("go")
        run.wait()
        assert "Accepted" not in unknown.log.read_text() + changed.log.read_text()
    assert ssh_hosts.known_hosts.read_text() == known
    assert project.read("out") == good.name + "\n"
    for name, (_, cause) in bad.items():
        [said] = re.findall(f"{name} is left out: (.*)", run.err)
        assert re.search(cause, said)


@pytest.mark.parametrize("transport", ["openssh", "paramiko"])
def test_a_gateway_with_an_unknown_key_costs_its_hosts_and_the_run_says_so(project, ssh_hosts, transport):
    project.workflow(GATED)
    with ssh_hosts.extra(host_key="unknown") as gateway:
        hosts = ssh_hosts.write_hosts(project.path, transport=transport, branch=gateway.name)
        run = project.run("-j", hosts, status=2)
    assert re.search(f"(?is)no host is left.*node3: its branch on {gateway.name} .*host key", run.err)


@pytest.fixture
def mute_port():
    """It takes connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


def test_two_hundred_hosts_get_through_a_server_that_allows_ten_handshakes(project, ssh_hosts, mute_port):
    """Each of them runs a worker and a task."""
    names = [f"n{number:03}" for number in range(200)]
    project.workflow(f'task("default", [file(n, [], "printenv PWFLOW_HOST > {{output}}", allow=n) for n in {names}])')
    with ssh_hosts.extra(MaxStartups=10) as server:
        hosts = [{"name": "mute", "port": mute_port}, {"name": "n[000-199]", "port": server.port}]
        options = ["-o", f"HostName={server.address}", "-o", f"HostKeyAlias={server.name}"]
        hosts_file = ssh_hosts.write_hosts(project.path, hosts, options=options)
        run = project.start("-j", hosts_file, "--heartbeat", "100", "--connect-timeout", "600").wait(timeout=170)
        log = server.log.read_text()
    assert "MaxStartups" in log, "the server turned nobody away"
    assert log.count("Accepted publickey") == 200
    assert [project.read(name).strip() for name in names] == names
    assert not run.events("host_lost")
    kinds = [event["event"] for event in run.events()]
    assert kinds[: kinds.index("attempt_started")].count("host_up") < 200
    project.await_no_processes()


@pytest.mark.parametrize("transport", ["openssh", "paramiko"])
def test_a_host_that_never_answers_is_given_up(project, ssh_hosts, mute_port, transport):
    project.workflow(GATED)
    hosts = ssh_hosts.write_hosts(project.path, [{"name": "127.0.0.1", "port": mute_port}], transport)
    run = project.run("-j", hosts, "--connect-timeout", "1", status=2)
    assert re.search("no host is left.*\n  127.0.0.1: .*(no answer within 1 s|timed out)", run.err)
    project.await_no_processes()


def test_checking_hosts_reports_each_and_leaves_nothing(project, ssh_hosts, python38):
    ahead = altered_python(project, "now = time.time; time.time = lambda: now() + 3600")
    one_core = f"{need('taskset', apt='util-linux')} -c {min(os.sched_getaffinity(0))} {python38}"
    hosts = [
        {"name": "node1", "python": one_core},
        {"name": "node2", "python": ahead, "cores": 9999, "branch": "node1"},
        {"name": "node3", "workdir": project.scratch},
    ]
    run = project.run("--check-hosts", "-j", ssh_hosts.write_hosts(project.path, hosts))
    headings, *rows, summary = [re.split(" {2,}", line) for line in run.out.splitlines()]
    one, two, three = [dict(zip(headings, row, strict=True)) for row in rows]
    assert (one["python"][:4], one["cores"], one["working folder"]) == ("3.8.", "1", str(project.path))
    assert re.fullmatch(r"ok in [\d.]+s via node1", two["reach"])
    assert two["cores"].startswith("9999 (has ")
    assert [round(float(row["clock"][:-1]) / 100) for row in (one, two)] == [0, 36]
    assert three["working folder"] == f"{project.scratch} (NOT shared with the master)"
    assert summary[0].startswith("3 of 3 hosts usable")
    assert re.search(r"a new file shows within [\d.]+s \(slowest: node[12]\); its clock tells \d+ ms apart", run.err)
    assert "set `storage: staged`" in run.err
    assert os.listdir(project.path) == ["hosts.yml"]
    project.await_no_processes()


def test_checking_hosts_fails_if_any_is_bad(project, ssh_hosts):
    hosts = ["node1 2", {"name": "node2", "python": "nonesuch"}, {"name": "node3", "workdir": "/nonesuch"}]
    run = project.run("--check-hosts", "-j", ssh_hosts.write_hosts(project.path, hosts), status=2)
    assert re.search("node2 +FAILED: Python did not start.*\nnode3 +FAILED: cannot enter", run.out)
    assert run.out.endswith("1 of 3 hosts usable, with 2 cores\n")


def test_python_2_is_known_by_its_complaint(project, ssh_hosts):
    python = script(project, "python", "echo '-X is reserved for implementation-specific arguments' >&2; exit 2")
    run = project.run("--check-hosts", "-j", ssh_hosts.write_hosts(project.path, ["node1"], python=python), status=2)
    assert "it is Python 2, and pwflow needs 3.8 or later" in run.out
