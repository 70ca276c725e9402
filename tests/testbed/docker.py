"""A Docker daemon of the tests' own, as root on the head of the namespace hosts. It ends with that host."""

from __future__ import annotations

import json
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from tests.testbed import account
from tests.testbed.cgroups import remove_cgroups
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts
from tests.testbed.waiting import wait_for

SOCKET = "unix:///run/dockerd.sock"
"""Each host has its own /run, so no other daemon can be there."""
# The first plugin would make a folder in this machine's /opt.
_CONTAINERD = 'version = 2\ndisabled_plugins = ["io.containerd.internal.v1.opt", "io.containerd.grpc.v1.cri"]\n'
_START = """
containerd --config containerd.toml --root "$PWD/containerd" --address /run/containerd.sock &
until [ -S /run/containerd.sock ]; do kill -0 $! || exit; sleep 0.02; done
PATH=$PWD:$PATH exec "$0" --config-file daemon.json
"""


@contextmanager
def docker_daemon(hosts: NetnsHosts) -> Iterator[None]:
    """The user may reach it, as a member of the group `docker` could. Leaving kills the head."""
    dockerd, top, cgroup = need("dockerd", apt="docker.io"), hosts.folder / "docker", hosts.folder.name
    settings = {
        "hosts": [SOCKET],
        "group": account.USER,
        "containerd": "/run/containerd.sock",
        "data-root": str(top / "data"),
        "exec-root": "/run/dockerd",
        "deprecated-key-path": str(top / "key.json"),
        "bridge": "none",
        "iptables": False,
        "exec-opts": ["native.cgroupdriver=cgroupfs"],
        "cgroup-parent": cgroup,
    }
    top.mkdir()
    (top / "daemon.json").write_text(json.dumps(settings))
    (top / "containerd.toml").write_text(_CONTAINERD)
    # With a program of this name the daemon accepts --gpus, and names them in NVIDIA_VISIBLE_DEVICES.
    (top / "nvidia-container-runtime-hook").symlink_to("/bin/true")
    with (log := top / "log").open("w") as file:
        argv = [*hosts.prefix(HEAD), "sh", "-c", _START, dockerd]
        daemon = subprocess.Popen(argv, cwd=top, stdin=subprocess.DEVNULL, stdout=file, stderr=file)
    try:
        wait_for(lambda: "API listen" in log.read_text() or daemon.poll() is not None, "the Docker daemon")
        assert daemon.poll() is None, log.read_text()
        yield
    finally:
        hosts.kill(HEAD)
        daemon.wait()
        remove_cgroups(cgroup)
