"""Our reading of ssh config files, with `ssh -G` as the oracle."""

import subprocess

import pytest

from pwflow.cluster.launchers.paramiko_login import HostConfig
from tests.testbed.needs import need

MAIN = """\
Host inner* !inner9
    Include {folder}/parts/*.conf
    User=after-include   # a comment
Match originalhost inner9,other !user nobody
    HostName %h.Example.org
Match host *.example.org exec "test %h = other.example.org"
    Port 2200
Match final host 10.*
    HostKeyAlias late
host *
    IdentityFile "/keys/with space#1"
    USER anyone
"""
PART = """\
IdentityFile /keys/inner
Host inner1 other
    HostName 10.0.0.1
    ServerAliveInterval 1m30
"""


@pytest.mark.parametrize("alias", ["inner1", "inner2", "inner9", "other", "plain"])
@pytest.mark.parametrize("options", [[], [("port", "7"), ("identityfile", "/keys/first")]])
def test_values_agree_with_openssh(tmp_path, alias, options):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts" / "a.conf").write_text(PART)
    (tmp_path / "parts" / "a.conf").chmod(0o600)
    (tmp_path / "config").write_text(MAIN.format(folder=tmp_path))
    command = [need("ssh", apt="openssh-client"), "-G", "-F", tmp_path / "config", *(f"-o{k}={v}" for k, v in options)]
    pairs = [line.partition(" ")[::2] for line in subprocess.check_output([*command, alias], text=True).splitlines()]
    theirs = dict(pairs)

    ours = HostConfig(alias, options, str(tmp_path / "config"))
    assert (ours.hostname, ours.user, ours.port) == (theirs["hostname"], theirs["user"], int(theirs["port"]))
    assert ours.get("hostkeyalias") == theirs.get("hostkeyalias", "")
    assert ours.number("serveraliveinterval", 0) == int(theirs["serveraliveinterval"])
    assert ours.paths("identityfile") == [value for keyword, value in pairs if keyword == "identityfile"]


def test_a_config_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "config").write_text(f"\nInclude {tmp_path}/config\n")
    with pytest.raises(ValueError, match="config:2: Include is nested deeper"):
        HostConfig("a", [], str(tmp_path / "config"))
