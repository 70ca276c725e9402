"""The key of a jump host is checked, even where the user's ssh config would let it pass."""

import re

import pytest


@pytest.mark.parametrize("branch", [None, "node3"])
def test_a_hop_with_an_unknown_key_is_refused_and_a_known_one_is_used(project, ssh_hosts, python38, branch):
    with ssh_hosts.extra(host_key="unknown") as unknown, ssh_hosts.extra() as known:
        ways = {"good": f"{known.name},node2", "first": f"{unknown.name},node2", "last": f"node2,{unknown.name}"}
        node1 = ssh_hosts.servers["node1"]
        config = project.write(
            "ssh config",
            "".join(f"Host {name}\nProxyJump {way}\n" for name, way in ways.items())
            + f"Host good first last\nHostName {node1.address}\nPort {node1.port}\nHostKeyAlias node1\n"
            + "Host *\nStrictHostKeyChecking no\n"
            + ssh_hosts.config.read_text(),
        )
        keys = ssh_hosts.known_hosts.read_text()
        hosts = ssh_hosts.write_hosts(
            project.path, list(ways), options=["-F", str(config)], branch=branch, python=python38
        )
        out = project.run("--check-hosts", "-j", hosts, status=2).out
        assert "Accepted" in known.log.read_text()
        assert "Accepted" not in unknown.log.read_text()
    assert re.search(r"(?i)good +ok .*\nfirst +FAILED: .*host key.*\nlast +FAILED: .*host key", out), out
    assert ssh_hosts.known_hosts.read_text() == keys


def test_a_jump_that_only_the_gateways_config_has_is_checked_too(project, ssh_hosts):
    with ssh_hosts.extra(host_key="unknown") as unknown:
        config = project.write("config", plain := ssh_hosts.config.read_text())
        lax = f"Host node1\nProxyJump {unknown.name}\nHost *\nStrictHostKeyChecking no\n"
        (project.scratch / "config").write_text(lax + plain)
        entries = [{"name": "node3", "workdir": project.scratch}, {"name": "node1", "branch": "node3"}]
        hosts = ssh_hosts.write_hosts(project.path, entries, options=["-F", str(config)])
        out = project.run("--check-hosts", "-j", hosts, status=None).out
        assert "Accepted" not in unknown.log.read_text()
    assert re.search(r"(?i)node1 +FAILED: .*host key", out), out


@pytest.mark.parametrize("flag", ["-J", "-oProxyJump="])
def test_a_jump_among_the_options_is_checked_too(project, ssh_hosts, flag):
    config = project.scratch / "config"
    with ssh_hosts.extra(host_key="unknown") as unknown:
        config.write_text("StrictHostKeyChecking accept-new\n" + ssh_hosts.config.read_text())
        for hop, status in [("node2", 0), (unknown.name, 2)]:
            hosts = ssh_hosts.write_hosts(project.path, ["node1"], options=["-F", str(config), flag + hop])
            out = project.run("--check-hosts", "-j", hosts, status=status).out
    assert f"host key is known for {unknown.name}" in out
