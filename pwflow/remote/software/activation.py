"""The worker's side of software. An *outfit* is what a task asks for: an environment, an image, cache folders.

All slow work is an *errand* of a `builder.py` process, whose talk with the master passes through here.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
from time import monotonic

from pwflow.remote.files.stamps import stamp
from pwflow.remote.software.engines import Engine
from pwflow.remote.software.environments import unsetting
from pwflow.remote.software.store import is_whole
from pwflow.remote.wire import protocol
from pwflow.remote.wire.payload import python_arguments, received_payload
from pwflow.remote.wire.protocol import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pwflow.remote.wire.loop import Loop, Pace, Steps
    from pwflow.remote.wire.messages import Command, PythonCall, RunTask
    from pwflow.remote.wire.protocol import Message
    from pwflow.remote.worker.spawning import Relay, Spawner

_MOMENT = 1.5
"""For so long attempts keep their cores, which is enough to find what is there already."""
_BETWEEN_CHECKS = 20
"""How many times as long as a check of an outfit's files took is let pass before the next."""
_NEWS = {"op": "software", "text": "", "key": "", "store": ""}
# The shell keeps the watchdog's descriptors to itself: what it starts, such as Podman's helper, may live on.
_JANITOR = "trap '' HUP INT TERM; exec >/dev/null 2>&1; read -r line; exec </dev/null\n{\n%s%s\n} %d>&- %d>&-"


class ActivatedEnv:
    """An outfit that is ready for use."""

    def __init__(self, software_env: Message, found: Message, worker_mark: str) -> None:
        self.setup: str = software_env["setup"]
        self.scratch_folder: str = software_env["scratch"]
        self.prefix: str = found["prefix"]
        self.activation: str = found["activation"]
        self.folders: list[str] = found["folders"]
        self.engine = Engine(found["engine"], worker_mark) if found["engine"] else None
        self._no_python: str = found["no_python"]
        self._rivals: list[str] = found["rivals"]
        self._from_store: list[str] = found["from_store"]
        self._image: str = found["engine"]["image"] if found["engine"] else ""
        self._image_stamp = self._stamp_image()
        self._pause = self._check_at = 0.0

    def _stamp_image(self) -> object:
        return self._image.startswith("/") and os.path.isfile(self._image) and stamp(self._image, -1)

    def is_check_due(self) -> bool:
        if monotonic() < self._check_at or not (self._from_store or self._image_stamp):
            return False
        self._check_at = monotonic() + self._pause
        return True

    def is_intact(self) -> bool:
        """Whether no file of it has been purged, and its image file not replaced. This may take long."""
        began = monotonic()
        if not (all(map(is_whole, self._from_store)) and self._stamp_image() == self._image_stamp):
            self._check_at = self._pause = 0.0
            return False
        self._pause = (monotonic() - began) * _BETWEEN_CHECKS
        return True

    def check(self, order: RunTask) -> None:
        if "function" in order["action"] and self._no_python:
            raise OSError(self._no_python)

    def on_the_host(self, action: Command | PythonCall) -> Command | PythonCall:
        """The action for an attempt that has no container."""
        given = action.get("env", {})
        before = unsetting(self._rivals, given) + self.setup + self.activation
        if "PYTHONHOME" in given:  # the activation drops the one that `module load` sets
            before += f"export PYTHONHOME={shlex.quote(given['PYTHONHOME'])}\n"
        if "function" in action:
            return {**action, "setup": before}
        return {**action, "command": f"{before}{action['command']}"}


class _Provision:
    activated: ActivatedEnv | None = None
    problem = ""
    is_slow = False
    """The master has been told to send no more tasks for it."""

    def __init__(self, number: int) -> None:
        self.number = number
        """That of the attempt which began it. Only a later one tries again after a failure."""
        self.began = monotonic()
        self.waiting: list[Callable[[], object]] = []


class Activator:
    def __init__(
        self,
        loop: Loop,
        relay: Relay,
        spawner: Spawner,
        mark: str,
        send: Callable[[Any], object],
        janitor_fds: tuple[int, int],
    ) -> None:
        self._loop = loop
        self._relay = relay
        self._spawner = spawner
        self._mark = mark
        self._send = send
        self._janitor_fds = janitor_fds
        self._software_envs: dict[str, Message] = {}
        self._provisions: dict[str, _Provision] = {}
        self._build_requests: dict[str, Channel] = {}
        self._janitors: dict[str, subprocess.Popen[bytes]] = {}

    def obey(self, message: Any) -> None:
        if message["do"] == "learn":
            self._software_envs[message["id"]] = message
        elif message["do"] == "provide":
            self._provide(message["build_request"], 1)
        elif message["do"] in ("pack", "clean"):
            self._start(message)
        elif message["build_request"] in self._build_requests:
            self._build_requests[message["build_request"]].send(protocol.encode(message))

    def activate(self, order: RunTask, pace: Pace, is_stopped: Callable[[], object]) -> Steps:
        """Returns the gear, or None if the attempt is not to wait for it. Raises OSError."""
        provision = self._provisions.get(order["software"]["id"])
        if provision and provision.activated and provision.activated.is_check_due():
            if not (yield from pace.do(provision.activated.is_intact, True)):
                if self._provisions[order["software"]["id"]] is provision:
                    del self._provisions[order["software"]["id"]]
            provision = self._provisions.get(order["software"]["id"])
        if provision is None or (provision.problem and order["attempt"]["number"] > provision.number):
            provision = self._provide(order["software"]["id"], order["attempt"]["number"])
        if not (provision.activated or provision.problem):
            provision.waiting.append(pace.wake)
        while not (provision.activated or provision.problem or is_stopped()):
            left = provision.began + _MOMENT - monotonic()
            if left <= 0 and "may_defer" in order["slot"]:
                if not provision.is_slow:
                    provision.is_slow = True
                    self._send({**_NEWS, "build_request": order["software"]["id"], "say": "slow"})
                provision.waiting.remove(pace.wake)
                provision.waiting.append(lambda: self._send({"op": "visible", "id": order["attempt"]["id"]}))
                return None
            yield from pace.sleep(left if left > 0 else 60)
        if provision.problem:
            raise OSError(provision.problem)
        if provision.activated:
            provision.activated.check(order)
        return provision.activated

    def _provide(self, name: str, number: int) -> _Provision:
        provision = self._provisions[name] = _Provision(number)
        self._start(
            {
                "op": "software",
                "do": "provide",
                "build_request": name,
                "try": number,
                "software_env": self._software_envs[name],
            }
        )
        return provision

    def _start(self, request: Message) -> None:
        build_request, payload = request["build_request"], received_payload()
        argv = [sys.executable, "-S", *python_arguments("builder", payload, fd=3)]
        pipes = self._relay.take()
        environment = self._spawner.environment(1, {})
        _, fd = self._spawner.spawn_with_socket(argv, environment, pipes, lambda _: self._relay.give_back(pipes))

        def hung_up(_: str | None) -> None:
            died = {
                **_NEWS,
                "build_request": build_request,
                "say": "failed",
                "text": "the process that builds software has died",
            }
            self._heard(protocol.encode(died)[:-1])

        channel = self._build_requests[build_request] = Channel(
            self._loop, fd, fd, protocol.UPWARD_LIMIT, self._heard, hung_up
        )
        channel.send((payload or b"") + protocol.encode({**request, "mark": self._mark}))

    def _heard(self, line: bytes) -> None:
        message = protocol.decode(line)
        build_request, say = message["build_request"], message["say"]
        if say == "engine":
            self._hire_janitor(
                self._software_envs[build_request]["setup"], Engine(json.loads(message["text"]), self._mark)
            )
            return
        self._send(message)
        if say not in ("done", "failed"):
            return
        self._build_requests.pop(build_request).close()
        if provision := self._provisions.get(build_request):
            if say == "done":
                provision.activated = ActivatedEnv(
                    self._software_envs[build_request], json.loads(message["text"]), self._mark
                )
            else:
                provision.problem = message["text"]
            while provision.waiting:
                provision.waiting.pop(0)()

    def _hire_janitor(self, setup: str, engine: Engine) -> None:
        """It removes the worker's containers when the worker ends, however that does."""
        if engine.program not in self._janitors:
            script = _JANITOR % (setup, engine.removal_of_all(), *self._janitor_fds)
            argv = [self._spawner.bash[0], "-c", script, "pwflow-janitor"]
            # The pipe's other end stays open until this process ends.
            self._janitors[engine.program] = subprocess.Popen(
                argv, stdin=os.pipe()[0], pass_fds=self._janitor_fds, start_new_session=True
            )
