"""The `Launcher` protocol, the table that chooses a launcher for each host, and what all launchers share.

A launcher starts a worker on a host and returns the connection to it. Most launchers only have to name a command that
has the worker's standard streams (`commands.py`). `Routes` runs that command here, or on the host's gateway.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, Protocol

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import Settings
from pwflow.remote.wire import protocol
from pwflow.remote.wire.branch import Branch
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.payload import build_payload, python_arguments

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import ToGateway

LAUNCHERS = {
    "local": "base.LocalLauncher",
    "ssh": "commands.OpenSshLauncher",
    "paramiko": "commands.ParamikoLauncher",
    "srun": "commands.SrunLauncher",
    "qrsh": "commands.QrshLauncher",
    "mpirun": "commands.MpirunLauncher",
    "pod": "pod_exec.PodLauncher",
    "joined": "joining.JoinLauncher",
}
"""The module of this package and the class for each name. A module is imported only by a run that uses it."""


class Launch(NamedTuple):
    """A process to start on a host."""

    number: int  # identifies its connection, and is never used again in this run
    setup: bytes  # the first line that the process is sent
    mark: str | None  # identifies the processes of a worker's tasks; None starts a gateway's branch instead of a worker

    def python_arguments(self, payload: bytes | None) -> list[str]:
        return [*python_arguments("worker", payload), self.mark] if self.mark else python_arguments("gateway", payload)


class Connection(NamedTuple):
    """The sending side of the connection to one launched process."""

    send: Callable[[bytes], object]
    backlog: Callable[[], int]  # counts the bytes that are waiting to be written on the way to the process
    drop: Callable[[str], object]  # ends the connection for the given cause, unless it has ended


class Launcher(Protocol):
    """A way of starting workers. A run makes one of each class that it needs, and passes it the run's `Routes`."""

    reads_bashrc: bool = False  # True if workers start in a login shell, whose variables have to be filtered
    is_closed: bool = True  # False while a process of the launcher's own is alive

    def connect(self, host: HostSpec, launch: Launch) -> Connection:
        """Returns at once. Later calls `routes.on_line` for each line, and `routes.on_end` unless it was dropped."""

    def close(self, cause: str) -> None:
        return None


class LocalLauncher(Launcher):
    """Starts a worker on the master's machine, from the installed files."""

    def __init__(self, routes: Routes) -> None:
        self._routes = routes

    def connect(self, host: HostSpec, launch: Launch) -> Connection:
        python = [sys.executable]
        if host.python != "python3":
            import shlex

            python = [os.path.expanduser(word) for word in shlex.split(host.python)]
        return self._routes.run_here(launch, [*python, *launch.python_arguments(None)], None)


class _Gateway:
    """A branch process on another machine. Each of its lines starts with a worker's number, or 0 for its own."""

    def __init__(self, name: str, number: int, connection: Connection) -> None:
        self.name = name
        self.number = number
        self.connection = connection
        self.workers: set[int] = set()
        self.heard_at: float | None = None
        self.unsent: list[bytes] = []  # lines that are held until the gateway has answered

    def tell(self, message: ToGateway) -> None:
        line = b"0 " + protocol.encode(message)
        if self.heard_at is None:
            self.unsent.append(line)
        else:
            self.connection.send(line)

    def send(self, worker: int, line: bytes) -> None:
        self.connection.send(b"%d %s" % (worker, line))

    def drop(self, worker: int, cause: str) -> None:
        if worker in self.workers:
            self.workers.remove(worker)
            self.tell({"op": "drop", "number": worker, "cause": cause})


class Routes:
    """Owns a run's launchers, the master's own branch, and the branches on gateways.

    A gateway's lines also arrive at `on_line`, which saves a call for each line of a worker. Its owner passes them on
    to `relay`.
    """

    def __init__(
        self,
        loop: Loop,
        cluster: Cluster,
        settings: Settings,
        on_line: Callable[[int, bytes], object],
        on_end: Callable[[int, str], object],
    ) -> None:
        self.loop = loop
        self.cluster = cluster
        self.settings = settings
        self.on_line = on_line
        self.on_end = on_end
        self.root = os.getcwd()
        self.numbers = count(1)
        self._branch = Branch(loop, settings.launches, settings.connect_timeout, on_line, self._on_process_end)
        self._launchers: dict[str, Launcher] = {}
        self._gateways: dict[int, _Gateway] = {}

    @cached_property
    def payload(self) -> bytes:
        return build_payload()

    def launcher(self, name: str) -> Launcher:
        if name not in self._launchers:
            module, _, class_name = LAUNCHERS[name].partition(".")
            self._launchers[name] = getattr(import_module(f"{__package__}.{module}"), class_name)(self)
        return self._launchers[name]

    def launcher_for(self, host: HostSpec) -> Launcher:
        if host.is_local:
            return self.launcher("local")
        if host.launcher == "ssh" and host.branch is None:  # a gateway always uses its own OpenSSH
            import shutil

            if self.cluster.transport == "paramiko" or shutil.which("ssh") is None:
                return self.launcher("paramiko")
        return self.launcher(host.launcher)

    def run_here(self, launch: Launch, argv: list[str], payload: bytes | None) -> Connection:
        link = self._branch.launch(launch.number, argv, payload, launch.setup)
        return Connection(link.send, lambda: link.backlog, partial(self._branch.drop, launch.number))

    def run_on_gateway(self, name: str, launch: Launch, argv: list[str]) -> Connection:
        gateway = next((each for each in self._gateways.values() if each.name == name), None) or self._start(name)
        number = launch.number
        gateway.workers.add(number)
        gateway.tell({"op": "launch", "number": number, "argv": argv, "greeting": launch.setup.decode()})
        return Connection(partial(gateway.send, number), gateway.connection.backlog, partial(gateway.drop, number))

    def _start(self, name: str) -> _Gateway:
        host = next(host for host in self.cluster.gateways if host.name == name)
        setup: ToGateway = {
            "op": "setup",
            "workdir": host.workdir or self.root,
            "launches": self.settings.launches,
            "timeout": self.settings.connect_timeout,
            "heartbeat": self.settings.heartbeat,
        }
        number = next(self.numbers)
        connection = self.launcher_for(host).connect(host, Launch(number, b"0 " + protocol.encode(setup), None))
        gateway = self._gateways[number] = _Gateway(name, number, connection)
        return gateway

    def relay(self, number: int, line: bytes) -> None:
        """Takes a line from a gateway, and ignores one from any other connection. Raises ProtocolError."""
        gateway = self._gateways.get(number)
        if gateway is None:
            return
        gateway.heard_at = monotonic()
        while gateway.unsent:
            gateway.connection.send(gateway.unsent.pop(0))
        prefix, _, line = line.partition(b" ")
        if not prefix.isdigit() or len(prefix) > 18:
            raise protocol.ProtocolError(f"not a message: {prefix[:80]!r}")
        if int(prefix) in gateway.workers:
            self.on_line(int(prefix), line)
        elif prefix == b"0":
            message = protocol.decode(line)
            worker = message.get("number")
            if message["op"] == "closed" and type(worker) is int and worker in gateway.workers:
                gateway.workers.remove(worker)
                self.on_end(worker, str(message.get("cause"))[:1000])

    def _on_process_end(self, number: int, cause: str) -> None:
        gateway = self._gateways.pop(number, None)
        if gateway is None:
            self.on_end(number, cause)
            return
        workers, gateway.workers = gateway.workers, set()
        for worker in sorted(workers):
            self.on_end(worker, f"its branch on {gateway.name} is gone: {cause}")

    def drop_gateways(self, cause: str, silent_since: float | None = None, worker: int | None = None) -> None:
        """Drops all gateways, or those not heard from since that time. With `worker`, only that worker's gateway."""
        for gateway in [each for each in self._gateways.values() if worker is None or worker in each.workers]:
            if silent_since is None or (gateway.heard_at is not None and gateway.heard_at < silent_since):
                gateway.connection.drop(cause)
                self._on_process_end(gateway.number, cause)

    def close(self, cause: str) -> None:
        for launcher in self._launchers.values():
            launcher.close(cause)

    @property
    def is_closed(self) -> bool:
        return not self._branch.open and all(launcher.is_closed for launcher in self._launchers.values())
