"""The way to each worker: the master's own branch, a branch process on a gateway, or the door that it joined by."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import Settings
from pwflow.remote.wire import protocol
from pwflow.remote.wire.branch import Branch
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.payload import build_payload, python_arguments

if TYPE_CHECKING:
    from pwflow.cluster.autoscale.joining import Door


class _Gateway:
    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.number = number
        self.workers: set[int] = set()
        self.heard_at: float | None = None
        self.unsent: list[bytes] = []
        """Held until it has answered."""


class Routes:
    """Each connection has a number, and ends with one call of `on_end(number, cause)` unless it is dropped."""

    def __init__(
        self,
        loop: Loop,
        cluster: Cluster,
        settings: Settings,
        root: str,
        on_line: Callable[[int, bytes], object],
        on_end: Callable[[int, str], object],
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._root = root
        self._on_line = on_line
        self._on_end = on_end
        self.numbers = count(1)
        self._branch = Branch(loop, settings.launches, settings.connect_timeout, self._heard, self._ended)
        self._gateways: dict[int, _Gateway] = {}
        self._through: dict[int, _Gateway] = {}
        self.door: Door | None = None

    @cached_property
    def _payload(self) -> bytes:
        return build_payload()

    @property
    def is_closed(self) -> bool:
        return not self._branch.open and (self.door is None or self.door.is_gone)

    def launch(self, number: int, spec: HostSpec, mark: str, greeting: bytes) -> None:
        if spec.is_local:
            python = [sys.executable] if spec.python == "python3" else _split(spec.python)
            self._branch.launch(number, [*python, *python_arguments("worker", None), mark], None, greeting)
        elif spec.launcher == "joined" and self.door:
            self.door.admit(number, spec.name, mark, greeting)
        elif spec.branch is None:
            self._branch.launch(number, self._login(spec, "worker", mark), self._payload, greeting)
        else:
            gateway = self._through[number] = self._gateway(spec.branch)
            gateway.workers.add(number)
            argv = self._login(spec, "worker", mark)
            self._tell(gateway, {"op": "launch", "number": number, "argv": argv, "greeting": greeting.decode()})

    def _login(self, spec: HostSpec, role: str, *arguments: str) -> list[str]:
        import shlex

        command = f"{spec.python} {shlex.join([*python_arguments(role, self._payload), *arguments])}"
        if spec.launcher != "ssh":
            from pwflow.cluster.launchers.commands import launch_command

            return launch_command(spec, self._cluster, command, self._settings.pass_env is None)
        from pwflow.cluster.launchers.ssh import login_command

        return login_command(spec, self._cluster, command, self._settings.connect_timeout, spec.branch is not None)

    def _gateway(self, name: str) -> _Gateway:
        for gateway in self._gateways.values():
            if gateway.name == name:
                return gateway
        spec = next(spec for spec in self._cluster.gateways if spec.name == name)
        gateway = _Gateway(name, next(self.numbers))
        self._gateways[gateway.number] = gateway
        setup = {
            "op": "setup",
            "workdir": spec.workdir or self._root,
            "launches": self._settings.launches,
            "timeout": self._settings.connect_timeout,
            "heartbeat": self._settings.heartbeat,
        }
        self._branch.launch(gateway.number, self._login(spec, "gateway"), self._payload, b"0 " + protocol.encode(setup))
        return gateway

    def _tell(self, gateway: _Gateway, message: dict[str, object]) -> None:
        line = b"0 " + protocol.encode(message)
        if gateway.heard_at is None:
            gateway.unsent.append(line)
        else:
            self._branch.send(gateway.number, line)

    def send(self, number: int, line: bytes) -> None:
        gateway = self._through.get(number)
        if gateway:
            self._branch.send(gateway.number, b"%d %s" % (number, line))
        elif self.door and number in self.door.peers:
            self.door.send(number, line)
        else:
            self._branch.send(number, line)

    def backlog(self, number: int) -> int:
        """Bytes that wait to be written on the way to this worker."""
        if self.door and number in self.door.peers:
            return self.door.backlog
        gateway = self._through.get(number)
        return self._branch.backlog(gateway.number if gateway else number)

    def drop(self, number: int, cause: str) -> None:
        gateway = self._through.pop(number, None)
        if gateway:
            gateway.workers.remove(number)
            self._tell(gateway, {"op": "drop", "number": number, "cause": cause})
        elif self.door and number in self.door.peers:
            self.door.drop(number, cause)
        else:
            self._branch.drop(number, cause)

    def drop_gateways(self, cause: str, silent_since: float | None = None, worker: int | None = None) -> None:
        """All of them, or those not heard from since then. With `worker`, only the one that leads there."""
        for gateway in [each for each in self._gateways.values() if worker is None or worker in each.workers]:
            if silent_since is None or (gateway.heard_at is not None and gateway.heard_at < silent_since):
                self._branch.drop(gateway.number, cause)
                self._ended(gateway.number, cause)

    def _heard(self, number: int, line: bytes) -> None:
        gateway = self._gateways.get(number)
        if gateway is None:
            self._on_line(number, line)
            return
        gateway.heard_at = monotonic()
        while gateway.unsent:
            self._branch.send(number, gateway.unsent.pop(0))
        prefix, _, line = line.partition(b" ")
        if not prefix.isdigit() or len(prefix) > 18:
            raise protocol.ProtocolError(f"not a message: {prefix[:80]!r}")
        if int(prefix) in gateway.workers:
            self._on_line(int(prefix), line)
        elif prefix == b"0":
            message = protocol.decode(line)
            worker = message.get("number")
            if message["op"] == "closed" and type(worker) is int and worker in gateway.workers:
                gateway.workers.remove(worker)
                del self._through[worker]
                self._on_end(worker, str(message.get("cause"))[:1000])

    def _ended(self, number: int, cause: str) -> None:
        gateway = self._gateways.pop(number, None)
        if gateway is None:
            self._on_end(number, cause)
            return
        for worker in sorted(gateway.workers):
            del self._through[worker]
            self._on_end(worker, f"its branch on {gateway.name} is gone: {cause}")


def _split(command: str) -> list[str]:
    import os
    import shlex

    return [os.path.expanduser(word) for word in shlex.split(command)]
