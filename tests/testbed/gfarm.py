"""Real Gfarm on the namespace hosts: gfmd on the head, with its metadata in memory, and a gfsd on each node."""

from __future__ import annotations

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.testbed import account
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts, namespace_hosts, need_namespaces
from tests.testbed.waiting import wait_for

_GFSD_PORT = 10600
# Gfarm writes to the local node only while that is idle, and these nodes share one busy machine.
_CLIENT = f"""metadb_server_host {HEAD}
metadb_server_port 10601
auth enable sharedsecret *
schedule_idle_load_thresh 1000
schedule_busy_load_thresh 2000
"""


class Gfarm:
    """Only the user can enter a mount, and only on the host that has it. So files are handled through `shell`."""

    def __init__(self, hosts: NetnsHosts) -> None:
        self.hosts = hosts
        self._folder = hosts.user_folder()
        self.point = self._folder / "gfarm"
        self.env = {"GFARM_CONFIG_FILE": str(self._folder / "client.conf")}

    def prefix(self, host: str = HEAD, folder: Path | str = "/") -> list[str]:
        settings = [f"{name}={value}" for name, value in self.env.items()]
        return [*self.hosts.prefix(host, user=True), "env", "-C", str(folder), *settings]

    def shell(self, host: str, script: str, folder: Path | str = "/", feed: str = "") -> str:
        argv = [*self.prefix(host, folder), "bash", "-ec", script]
        return subprocess.run(argv, input=feed, stdout=subprocess.PIPE, text=True, cwd="/", check=True).stdout

    def mount(self, host: str) -> None:
        self.shell(host, f"gfarm2fs {self.point} > /dev/null")

    def unmount(self, host: str) -> None:
        self.shell(host, f"fusermount -u -z {self.point}")

    def mounts(self, host: str) -> list[str]:
        lines = self.hosts.run(host, "cat", "/proc/self/mounts").splitlines()
        return [line.split()[1] for line in lines if "fuse.gfarm2fs" in line]

    def start(self) -> None:
        folder = self._folder
        self.point.mkdir()
        (folder / "users").write_text(f"_gfarmfs {account.USER}\n")
        (folder / "client.conf").write_text(_CLIENT)
        (folder / "gfsd.conf").write_text(f"{_CLIENT}local_user_map {folder}/users\n")
        (folder / "gfmd.conf").write_text(f"{_CLIENT}local_user_map {folder}/users\nadmin_user {account.USER}\n")
        account.hand_over(folder)
        self.shell(HEAD, "gfkey -f -p 86400")
        self._start_server(HEAD, f"gfmd -f {folder}/gfmd.conf")
        wait_for(lambda: self.shell(HEAD, "gfls -d / 2> /dev/null || true"), "gfmd")
        for node in self.hosts.names:
            self.shell(HEAD, f"gfhost -c -a linux -p {_GFSD_PORT} -n 2 {node}")
            self.hosts.keep_apart(node, f"/tmp/.gfarm-gfsd{self.hosts.addresses[node]}-{_GFSD_PORT}")  # for its socket
            spool = self.hosts.scratch / "spool"
            self._start_server(node, f"mkdir {spool}; gfsd -f {folder}/gfsd.conf -h {node} -l {node} -r {spool}")
        nodes = set(self.hosts.names)
        wait_for(lambda: set(self.shell(HEAD, "gfsched 2> /dev/null || true").split()) == nodes, "every gfsd")
        self.mount(HEAD)

    def _start_server(self, host: str, command: str) -> None:
        self.shell(host, f"{command} -P {self._folder}/{host}.pid -F {self._folder}/{host}.log > /dev/null")


@contextmanager
def gfarm_cluster() -> Iterator[Gfarm]:
    """Mounted on the head alone. The servers and mounts end with the hosts."""
    need_namespaces()
    for program, package in (("gfmd", "gfmd"), ("gfsd", "gfsd"), ("gfhost", "gfarm-client"), ("gfarm2fs", "gfarm2fs")):
        need(program, apt=package)
    need("fusermount", apt="fuse3")
    with namespace_hosts(with_user=True) as hosts:
        gfarm = Gfarm(hosts)
        gfarm.start()
        yield gfarm
