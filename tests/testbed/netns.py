"""A head and three hosts in namespaces, which can be cut off, frozen and killed. Needs root.

The namespaces have no names and no route out, so parallel runs never meet. Each is held by a process that reads a pipe
from ours: however we end, they go too. All hosts see this machine's files, but each has its own `scratch`.
"""

from __future__ import annotations

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.testbed import account
from tests.testbed.needs import need, need_openssh
from tests.testbed.programs import find_program
from tests.testbed.ssh import SshFiles
from tests.testbed.waiting import wait_for

HEAD = "head"

# Process 1 of a host. bash reaps the orphans while it waits for the end of its input.
_INIT = """
echo "$1" > /proc/sys/kernel/hostname
mount --bind "$2/hosts" /etc/hosts
mount --bind "$2/disks/$1" "$2/scratch"
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/sshd
if [[ -e $2/account.sh ]]; then . "$2/account.sh"; fi
"${@:3}" < /dev/null &
read -r
"""
# Waits silently for a command on a host. nsenter would stop itself when the command is stopped, and never reap it.
_PARENT = 'trap : INT TERM HUP; exec 9>&2 2>/dev/null; (exec "$@" 2>&9 9>&-); exit'
_DROP_ALL = """
table inet cut {
    chain incoming { type filter hook input priority 0; iifname "eth0" drop; }
    chain outgoing { type filter hook output priority 0; oifname "eth0" drop; }
}
"""


def _tool(name: str) -> str:
    return find_program(name) or name


def can_make_namespaces() -> bool:
    probe = [_tool("unshare"), "--net", "--pid", "--fork", "--mount-proc", "true"]
    return os.geteuid() == 0 and subprocess.run(probe, capture_output=True).returncode == 0


def need_namespaces() -> None:
    need_openssh()
    need("unshare", apt="util-linux")
    need("ip", apt="iproute2")
    need("nft", apt="nftables")
    if not can_make_namespaces():
        pytest.skip("needs to make network namespaces: run as root (in a container, a privileged one)")


class NetnsHosts(SshFiles):
    """The hosts can be reached only from inside: run the master with `prefix("head")`."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.addresses = {name: f"10.213.0.{number}" for number, name in enumerate((HEAD, *self.names), 1)}
        self.home = folder / "home"
        self.scratch = folder / "scratch"
        """The same path on every host, with other files on each. `disk` shows them from outside."""
        self._networks: dict[str, subprocess.Popen[bytes]] = {}
        self._machines: dict[str, subprocess.Popen[bytes]] = {}
        self._inits: dict[str, psutil.Process] = {}
        self._frozen: dict[str, list[psutil.Process]] = {}

    def prefix(self, host: str = HEAD, user: bool = False) -> list[str]:
        """Words that run a command on `host`, in the caller's folder and environment: as root, or as the user.

        The command is a child of the process that these start. Signal it through `processes`, or by its process group.
        """
        enter = f"{_tool('nsenter')} --target {self._inits[host].pid} --net --pid --mount --uts --ipc"
        words = ["sh", "-c", f'exec {enter} --no-fork sh -c "$0" sh env -C "$PWD" "$@"', _PARENT]
        return words + account.become(self.home) if user else words

    def run(self, host: str, *command: str | Path, user: bool = False) -> str:
        """The output of a command that must succeed."""
        argv = [*self.prefix(host, user), *command]
        return subprocess.check_output(argv, stdin=subprocess.DEVNULL, text=True, cwd="/")

    def disk(self, host: str) -> Path:
        """What `host` sees at `scratch`. It outlasts a kill."""
        return self.folder / "disks" / host

    def user_folder(self) -> Path:
        """A new folder of the user's that all hosts share. pytest's own are closed to other users."""
        folder = Path(tempfile.mkdtemp(dir=self.home, prefix=""))
        account.hand_over(folder)
        return folder

    def keep_apart(self, host: str, folder: str) -> None:
        """Give the user on `host` a folder of its own at a fixed path, which hosts of parallel tests would share."""
        self.run(host, "mount", "--mkdir", "-t", "tmpfs", "-o", f"uid={account.UID},mode=700", "tmpfs", folder)

    def processes(self, host: str) -> list[psutil.Process]:
        """What lives on `host` besides its init and its listening sshd, with process ids that hold out here."""
        return [process for process in self._all_processes(host) if not self._is_server(host, process)]

    def cut(self, host: str) -> None:
        """Drop all of the host's traffic. Open connections stall, and neither end is told."""
        self._in_network(host, "nft", "-f", "-", feed=_DROP_ALL)

    def restore(self, host: str) -> None:
        self._in_network(host, "nft", "flush", "ruleset")

    def freeze(self, host: str) -> None:
        """Stop every process at once. The kernel still answers TCP, unless the host is cut too."""
        stopped = self._frozen.setdefault(host, [])

        def all_stopped() -> bool:
            running = [process for process in self._all_processes(host) if not _is_stopped(process)]
            for process in running:
                stopped.append(process)
                _signal(process, signal.SIGSTOP)
            return not running

        wait_for(all_stopped, f"{host} to freeze")

    def thaw(self, host: str) -> None:
        """Undo `freeze`. What was already stopped before it stays so."""
        for process in self._frozen.pop(host, []):
            _signal(process, signal.SIGCONT)

    def kill(self, host: str) -> None:
        """End every process and mount. Peers see their connections close, unless the host is cut first."""
        if machine := self._machines.pop(host, None):
            if init := self._inits.pop(host, None):
                _signal(init, signal.SIGKILL)
            self._frozen.pop(host, None)
            machine.communicate()

    def boot(self, host: str) -> None:
        """Start a host, or bring a killed one back with the same address and key."""
        assert host not in self._machines, f"{host} is up already"
        command = [_tool("unshare"), "--pid", "--fork", "--mount-proc", "--uts", "--ipc"]
        command += ["bash", "--norc", "-ec", _INIT, "init", host, str(self.folder)]
        command += self.sshd_command(host, self.addresses[host], 22, {})
        machine = self._machines[host] = _hold(self.network_prefix(host) + command, subprocess.STDOUT)
        wait_for(lambda: self.is_listening(host) or machine.poll() is not None, f"the sshd of {host}")
        assert machine.poll() is None, f"{host} did not boot: {machine.communicate()[0]!r} {self.log(host).read_text()}"
        [self._inits[host]] = psutil.Process(machine.pid).children()

    @contextmanager
    def cached_mount(self, host: str, folder: Path, seconds: float = 3) -> Iterator[None]:
        """Let `host` see `folder` through sshfs, at the same path. Names and sizes there may be `seconds` old."""
        caches = ",".join(f"{kind}_timeout={seconds}" for kind in ("attr", "entry", "negative"))
        self.run(host, _tool("sshfs"), "-F", self.config, "-o", f"dir_cache=no,{caches}", f"{HEAD}:{folder}", folder)
        init = self._inits[host]
        try:
            yield
        finally:
            if self._inits.get(host) is init:
                self.run(host, "umount", "--lazy", "--no-canonicalize", folder)

    def start(self) -> None:
        lines = [f"{address} {name}\n" for name, address in self.addresses.items()]
        (self.folder / "hosts").write_text("127.0.0.1 localhost\n" + "".join(lines))
        self.scratch.mkdir()
        for host, address in self.addresses.items():
            self.disk(host).mkdir(parents=True)
            self.disk(host).chmod(0o1777)
            holder = self._networks[host] = _hold([_tool("unshare"), "--net", "sh", "-c", "echo made; read -r line"])
            assert holder.stdout and holder.stdout.readline(), "no network namespace could be made"
            if host == HEAD:
                self._ip(HEAD, "link add eth0 address 02:00:00:00:00:01 type bridge")
            else:
                wire = f"link add to-{host} type veth peer name eth0 netns {holder.pid}"
                self._ip(HEAD, wire, f"link set to-{host} master eth0 up")
            self._ip(host, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up")
            self.register(host, address, 22, self.host_key)
            self.boot(host)

    def close(self) -> None:
        for host in reversed(list(self._machines)):  # the head goes last, since mounts depend on it
            self.kill(host)
        for holder in self._networks.values():
            holder.communicate()

    def _all_processes(self, host: str) -> list[psutil.Process]:
        if (init := self._inits.get(host)) is None:
            return []
        namespace = os.readlink(f"/proc/{init.pid}/ns/pid")
        found = []
        for pid in psutil.pids():
            with suppress(OSError, psutil.Error):
                if pid != init.pid and os.readlink(f"/proc/{pid}/ns/pid") == namespace:
                    process = psutil.Process(pid)
                    if process.status() != psutil.STATUS_ZOMBIE:
                        found.append(process)
        return found

    def _is_server(self, host: str, process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.ppid() == self._inits[host].pid and "[listener]" in " ".join(process.cmdline())
        return False

    def network_prefix(self, host: str) -> list[str]:
        return [_tool("nsenter"), f"--net=/proc/{self._networks[host].pid}/ns/net"]

    def _in_network(self, host: str, program: str, *arguments: str, feed: str = "") -> None:
        subprocess.run([*self.network_prefix(host), _tool(program), *arguments], input=feed, text=True, check=True)

    def _ip(self, host: str, *commands: str) -> None:
        self._in_network(host, "ip", "-batch", "-", feed="\n".join(commands) + "\n")


def _hold(command: list[str], stderr: int | None = None) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, start_new_session=True
    )


def _signal(process: psutil.Process, number: int) -> None:
    with suppress(psutil.NoSuchProcess):
        process.send_signal(number)


def _is_stopped(process: psutil.Process) -> bool:
    """One that sleeps in the kernel with the signal pending, as a parent does in vfork, runs no further either."""
    with suppress(OSError):
        status = dict(re.findall(r"(\w+):\s(.*)", Path(f"/proc/{process.pid}/status").read_text()))
        is_pending = int(status["ShdPnd"], 16) >> (signal.SIGSTOP - 1) & 1
        return status["State"][0] == "T" or bool(status["State"][0] == "D" and is_pending)
    return True


@contextmanager
def namespace_hosts(with_user: bool = False) -> Iterator[NetnsHosts]:
    """`with_user` adds an account without privileges, which can log in everywhere with the same `config`."""
    with tempfile.TemporaryDirectory(prefix="pwflow-netns-") as folder:
        hosts = NetnsHosts(Path(folder))
        if with_user:
            account.create(hosts.folder, hosts.home, hosts.identity)
        try:
            hosts.start()
            yield hosts
        finally:
            hosts.close()
