"""Private sshd servers on loopback addresses, run as the current user and trusting only a key made for them."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.testbed.programs import find_program
from tests.testbed.waiting import wait_for


def make_key(path: Path, kind: str = "ed25519", passphrase: str = "") -> str:
    """Write a key pair and return the public half, as `kind base64`."""
    subprocess.run(["ssh-keygen", "-q", "-t", kind, "-N", passphrase, "-C", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text().strip()


class Server(NamedTuple):
    name: str
    address: str
    port: int
    log: Path
    process: subprocess.Popen[bytes]

    def processes(self) -> list[psutil.Process]:
        """The server's logins and what runs under them."""
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(self.process.pid).children(recursive=True)
        return []

    def stop(self) -> None:
        """Kill the server and its logins."""
        if self.process.poll() is None:
            logins = self.processes()
            self.process.kill()
            for process in logins:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()


class SshFiles:
    """The keys and config files of a set of hosts. `config` is for `ssh -F`, and works on each host too."""

    names = ("node1", "node2", "node3")

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = folder / "ssh_config"
        self.known_hosts = folder / "known_hosts"
        self.identity = folder / "id"
        self.authorized_keys = folder / "authorized_keys"
        self.authorized_keys.write_text(make_key(self.identity) + "\n")
        self.host_key = make_key(folder / "host_key")
        self.known_hosts.touch()
        self.config.write_text(
            f'IdentityFile "{self.identity}"\nIdentitiesOnly yes\nUserKnownHostsFile "{self.known_hosts}"\n'
            "GlobalKnownHostsFile /dev/null\nKexAlgorithms curve25519-sha256\n"  # the default exchange is slower
        )
        (folder / "home").mkdir()

    def register(self, name: str, address: str, port: int, known_key: str | None) -> None:
        with self.config.open("a") as config:
            config.write(f"Host {name}\n  HostName {address}\n  Port {port}\n  HostKeyAlias {name}\n")
        if known_key:
            with self.known_hosts.open("a") as known_hosts:
                known_hosts.write(f"{name} {known_key}\n")

    def sshd_command(self, name: str, address: str, port: int, settings: Mapping[str, object]) -> list[str]:
        """A server in the foreground. Its log is emptied, so that `is_listening` speaks of this one."""
        base_python = os.path.dirname(os.path.realpath(sys.executable))
        usual = {
            "ListenAddress": f"{address}:{port}",
            "HostKey": f'"{self.folder}/host_key"',
            "AuthorizedKeysFile": f'"{self.authorized_keys}"',
            "PidFile": "none",
            "StrictModes": "no",
            "PasswordAuthentication": "no",
            "KbdInteractiveAuthentication": "no",
            "PermitUserRC": "no",
            "MaxStartups": 200,
            "Subsystem": "sftp internal-sftp",
            # An empty home keeps the developer's own shell start-up files out of the tests.
            "SetEnv": f'"HOME={self.folder}/home" "PATH=/usr/local/bin:/usr/bin:/bin:{base_python}"',
        }
        path = self.folder / f"sshd_config.{name}"
        path.write_text("".join(f"{keyword} {value}\n" for keyword, value in (usual | dict(settings)).items()))
        self.log(name).write_text("")
        return [find_program("sshd") or "sshd", "-D", "-f", str(path), "-E", str(self.log(name))]

    def log(self, name: str) -> Path:
        return self.folder / f"sshd.{name}.log"

    def is_listening(self, name: str) -> bool:
        return "Server listening" in self.log(name).read_text()

    def write_hosts(
        self,
        path: Path,
        hosts: Sequence[object] | None = None,
        transport: str | None = None,
        options: Sequence[str] = (),
        storage: str | None = None,
        **defaults: object,
    ) -> Path:
        """Write a hosts file, as `hosts.yml` if `path` is a folder. `hosts` are its entries: by default, all three."""
        ssh = {"options": ["-F", str(self.config), *options], "transport": transport}
        lines = [f"ssh: {json.dumps(ssh)}", f"defaults: {json.dumps(defaults, default=str)}", "hosts:"]
        lines += [f"  - {json.dumps(host, default=str)}" for host in (self.names if hosts is None else hosts)]
        lines += [f"storage: {storage}"] if storage else []
        path = path / "hosts.yml" if path.is_dir() else path
        path.write_text("\n".join(lines) + "\n")
        return path


class SshHosts(SshFiles):
    """Hosts that share this machine's files and processes, each behind an sshd of its own."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.servers: dict[str, Server] = {}
        self._numbers = count(1)

    def ssh(self, name: str, command: str) -> list[str]:
        return ["ssh", "-F", str(self.config), "-o", "BatchMode=yes", name, command]

    @contextmanager
    def extra(self, host_key: str = "known", **settings: object) -> Iterator[Server]:
        """One more host, with other keywords of sshd's. Its key is `known`, `unknown` or `changed` to the client."""
        name = f"extra{next(self._numbers)}"
        if host_key == "changed":
            known_key: str | None = make_key(self.folder / f"former_key.{name}")
        else:
            known_key = {"known": self.host_key, "unknown": None}[host_key]
        server = self.start(name, "127.0.0.1", known_key, settings)
        try:
            yield server
        finally:
            self.servers.pop(name).stop()

    def start(self, name: str, address: str, known_key: str | None, settings: Mapping[str, object]) -> Server:
        if os.geteuid() == 0:
            os.makedirs("/run/sshd", mode=0o755, exist_ok=True)  # root's sshd does not start without it
        setpriv = find_program("setpriv")
        dies_with_us = [setpriv, "--pdeathsig", "KILL"] if setpriv else []
        for _ in range(5):  # another process may take the port between our look and sshd's bind
            address, port = _free_port(address)
            command = dies_with_us + self.sshd_command(name, address, port, settings)
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
            self.servers[name] = Server(name, address, port, self.log(name), process)
            wait_for(lambda: self.is_listening(name) or self.servers[name].process.poll(), f"the sshd of {name}")
            if process.poll() is None:
                self.register(name, address, port, known_key)
                return self.servers[name]
        raise RuntimeError(f"sshd did not start: {self.log(name).read_text()}")


def _free_port(address: str) -> tuple[str, int]:
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))
        except OSError:  # some systems have only the first loopback address
            probe.bind(("127.0.0.1", 0))
        return probe.getsockname()


@contextmanager
def loopback_hosts() -> Iterator[SshHosts]:
    with tempfile.TemporaryDirectory(prefix="pwflow-ssh-") as folder:
        hosts = SshHosts(Path(folder))
        try:
            for number, name in enumerate(hosts.names, 2):
                hosts.start(name, f"127.0.0.{number}", hosts.host_key, {})
            yield hosts
        finally:
            for server in hosts.servers.values():
                server.stop()
