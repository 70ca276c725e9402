"""Which launcher starts the worker of a host."""

import pytest

from pwflow.cluster.launchers.base import LAUNCHERS, Routes
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import CHOICES, Settings


@pytest.mark.parametrize(
    ("host", "transport", "has_ssh", "name"),
    [
        (HostSpec("localhost"), "paramiko", True, "local"),
        (HostSpec("localhost", port=2222), None, True, "ssh"),
        (HostSpec("a"), "paramiko", True, "paramiko"),
        (HostSpec("a"), "openssh", False, "paramiko"),
        (HostSpec("a", branch="gate"), "paramiko", False, "ssh"),
        (HostSpec("a", launcher="srun"), "paramiko", False, "srun"),
        (HostSpec("a", launcher="mpirun"), None, True, "mpirun"),
        (HostSpec("localhost", launcher="joined"), None, True, "joined"),
    ],
)
def test_each_host_gets_its_launcher(host, transport, has_ssh, name, tmp_path, monkeypatch):
    (tmp_path / "ssh").touch(0o755 if has_ssh else 0o644)
    monkeypatch.setenv("PATH", str(tmp_path))
    routes = Routes(None, Cluster((host,), transport=transport), Settings(), print, print)
    assert routes.launcher_for(host) is routes.launcher(name)


def test_every_launcher_that_a_user_can_name_is_in_the_table():
    assert set(CHOICES["launcher"]) <= LAUNCHERS.keys()
