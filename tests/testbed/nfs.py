"""The kernel's NFS server and two clients, each a User-mode Linux kernel on the network of a namespace head.

A guest sees this machine's files read-only, has a `/var/tmp` of its own, and is slow: test behaviour here, not speed.
The clients mount `shared` with NFS's default options. Tests see the server's disk at that same path, uncached and in
whole seconds, so looking at a file neither depends on a client's cache nor changes it.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

import pwflow
from tests.project import Project
from tests.testbed.needs import need
from tests.testbed.netns import HEAD, NetnsHosts, need_namespaces
from tests.testbed.roles import send
from tests.testbed.ssh import SshFiles
from tests.testbed.waiting import wait_for

SERVER = "server"
_ADDRESSES = {SERVER: "10.213.0.20", "node1": "10.213.0.21", "node2": "10.213.0.22"}

# Process 1 of a guest. The kernel hands it `name` and `address` from its command line.
_INIT = """#!/bin/bash -e
export PATH=/usr/sbin:/usr/bin
mount -t proc none /proc
trap 'echo FAILED; echo o > /proc/sysrq-trigger' EXIT
mount -t sysfs none /sys
mount --mkdir -t devpts none /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
for folder in /dev/shm /run /var/lib /var/tmp {folder}/home; do mount --mkdir -t tmpfs none $folder; done
mkdir -p /run/sshd /run/rpcbind /var/lib/nfs/{{v4recovery,sm,sm.bak}}
hostname $name
ip link set lo up
ip address add $address/24 dev vec0
ip link set vec0 up
rpcbind
rpc.statd --no-notify
if [[ $name == server ]]; then
    modprobe -d {folder} nfsd
    mount -t nfsd none /proc/fs/nfsd
    mount /dev/ubda {shared}
    touch /var/lib/nfs/{{etab,rmtab}}
    exportfs -i -o rw,fsid=0,no_subtree_check,no_root_squash 10.213.0.0/24:{shared}
    rpc.mountd
    rpc.nfsd --grace-time 10 --lease-time 10 4
else
    modprobe -d {folder} -a nfsv3 nfsv4
    until (: > /dev/tcp/{server}/2049) 2> /dev/null; do sleep 0.2; done
    mount.nfs {server}:{export} {shared} -o {options}
fi
/usr/sbin/sshd -D -e -f {folder}/sshd_config.$name
"""
_LOG_IN = 'exec $1 "$(export -p); export TMPDIR=/var/tmp; cd ${PWD@Q} && exec $(printf "%q " "${@:2}")"'


class _Head(NetnsHosts):
    names = ()


class NfsHosts(SshFiles):
    """Only a guest can reach the hosts: run the master with `prefix("node1")`, in a folder under `shared`."""

    names = ("node1", "node2")

    def __init__(self, folder: Path, options: str) -> None:
        super().__init__(folder)
        self.shared = folder / "nfs"
        self._options = options
        (folder / HEAD).mkdir()
        self._head = _Head(folder / HEAD)
        self._guests: dict[str, subprocess.Popen[bytes]] = {}

    def prefix(self, host: str) -> list[str]:
        """Words that run a command on `host`, in the caller's folder and environment. Signals are not passed on."""
        return ["bash", "-c", _LOG_IN, "bash", f"{self._ssh} {host}"]

    @property
    def _ssh(self) -> str:
        return " ".join([*self._head.network_prefix(HEAD), "ssh", "-F", str(self.config)])

    def shell(self, host: str, script: str, folder: Path | None = None) -> str:
        """The output of a script that must succeed."""
        argv = [*self.prefix(host), "bash", "-ec", script]
        return subprocess.check_output(argv, stdin=subprocess.DEVNULL, text=True, cwd=folder or self.shared)

    def cut(self, host: str) -> None:
        """Drop all of the host's traffic, to the server too. Neither end is told."""
        self._head.run(HEAD, "ip", "link", "set", f"to-{host}", "nomaster")

    def restore(self, host: str) -> None:
        self._head.run(HEAD, "ip", "link", "set", f"to-{host}", "master", "eth0")

    def kill(self, host: str) -> None:
        """Cut the power: what the client has not yet written back is lost, and nobody is told."""
        guest = self._guests.pop(host)
        send(psutil.Process(guest.pid).children(recursive=True), signal.SIGKILL)  # the kernel has its own session
        guest.wait()

    def boot(self, *hosts: str) -> None:
        """Start hosts, or bring killed ones back."""
        for host in hosts:
            kernel = ["linux.uml", "mem=768M", "quiet", f"uml_dir={self._head.scratch}", f"init={self.folder}/init"]
            kernel += ["root=/dev/root", "rootfstype=hostfs", "rootflags=/", "ro", "con=null", "con0=null,fd:1"]
            kernel += [f"vec0:transport=tap,ifname=to-{host}", f"name={host}", f"address={_ADDRESSES[host]}"]
            kernel += [f"ubda={self.folder}/disk"] if host == SERVER else []
            with self.log(host).open("w") as log:
                self._guests[host] = subprocess.Popen(
                    [*self._head.prefix(), "env", "TMPDIR=/dev/shm", *kernel],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    cwd="/",
                    start_new_session=True,
                )
        for host in hosts:
            wait_for(lambda host=host: self._has_booted(host), f"{host} to boot", timeout=150)

    def _has_booted(self, host: str) -> bool:
        said = self.log(host).read_text(errors="replace")
        assert "FAILED" not in said and self._guests[host].poll() is None, f"{host} did not boot: {said[-2000:]}"
        return self.is_listening(host)

    def start(self) -> None:
        folder = self.folder
        self.shared.mkdir()
        (folder / "lib").mkdir()
        (folder / "lib/modules").symlink_to("/usr/lib/uml/modules")
        subprocess.run(
            [need("mkfs.ext4", apt="e2fsprogs"), "-q", folder / "disk", "1G"], check=True, capture_output=True
        )
        export = self.shared if "vers=3" in self._options else "/"
        values = {"folder": folder, "shared": self.shared, "server": _ADDRESSES[SERVER], "export": export}
        (folder / "init").write_text(_INIT.format(options=self._options, **values))
        (folder / "init").chmod(0o755)
        # A guest cannot write bytecode, and would compile the package at every start.
        subprocess.run([sys.executable, "-m", "compileall", "-q", *pwflow.__path__], check=True)
        self._head.start()
        for host, address in _ADDRESSES.items():
            self.register(host, address, 22, self.host_key)
            self.sshd_command(host, address, 22, {})
            self._head.run(HEAD, "ip", "tuntap", "add", f"to-{host}", "mode", "tap", "vnet_hdr")
            self._head.run(HEAD, "ip", "link", "set", f"to-{host}", "master", "eth0", "up")
        self.boot(*_ADDRESSES)
        uncached = "dir_cache=no,direct_io,attr_timeout=0,entry_timeout=0,negative_timeout=0,auto_unmount"
        ssh = f"ssh_command={self._ssh}"
        subprocess.run(["sshfs", "-o", f"{uncached},{ssh}", f"{SERVER}:{self.shared}", self.shared], check=True)

    def close(self) -> None:
        subprocess.run(["umount", "--lazy", "--quiet", "--no-canonicalize", self.shared])
        for host in list(self._guests):
            self.kill(host)
        self._head.close()


@contextmanager
def nfs_cluster(options: str = "vers=4.2") -> Iterator[NfsHosts]:
    """`options` are the clients' mount options."""
    need_namespaces()
    need("linux.uml", apt="user-mode-linux")
    need("rpc.nfsd", apt="nfs-kernel-server")
    need("modprobe", apt="kmod")
    need("sshfs")
    for device in ("/dev/fuse", "/dev/net/tun"):
        if not os.access(device, os.W_OK):
            pytest.skip(f"needs {device}: give the container that device")
    with tempfile.TemporaryDirectory(prefix="pwflow-nfs-") as folder:
        hosts = NfsHosts(Path(folder), options)
        try:
            hosts.start()
            yield hosts
        finally:
            hosts.close()


@pytest.fixture(scope="module")
def nfs(request: pytest.FixtureRequest) -> Iterator[NfsHosts]:
    """Shared by a module's tests. An indirect parameter gives other mount options."""
    with nfs_cluster(getattr(request, "param", "vers=4.2")) as hosts:
        yield hosts


@pytest.fixture
def nfs_project(nfs: NfsHosts, tmp_path: Path) -> Iterator[Project]:
    """A project on the server, with a `hosts.yml` for both clients. Its `processes` cannot see into the guests."""
    project = Project(Path(tempfile.mkdtemp(dir=nfs.shared)), tmp_path)
    nfs.write_hosts(project.path, ["node1 2", "node2 2"])
    yield project
    project.close()
