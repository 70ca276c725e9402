"""The worker's side of software: it has builders make each task's software ready, and enters it for each attempt.

All slow work is done by `builder.py` processes, one for each build request, whose talk with the master is relayed here.
"""

from __future__ import annotations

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

    from pwflow.remote.wire import messages as w
    from pwflow.remote.wire.loop import Loop, Stepper, Steps
    from pwflow.remote.worker.spawning import Relay, Spawner

_BRIEF_WAIT = 1.5  # attempts keep their cores for so many seconds, which is enough to find software that is there
_BETWEEN_CHECKS = 20  # the pause after a check of an environment's files is so many times as long as the check took
# The shell keeps the watchdog's descriptors to itself: what it starts, such as Podman's helper, may live on.
_JANITOR = "trap '' HUP INT TERM; exec >/dev/null 2>&1; read -r line; exec </dev/null\n{\n%s%s\n} %d>&- %d>&-"


class ActivatedEnv:
    """A task's software, once it is ready on this host."""

    def __init__(self, definition: w.DefineSoftware, found: w.Provided, worker_mark: str) -> None:
        self.setup = definition["setup"]
        self.scratch_folder = definition["scratch"]
        self.prefix = found["prefix"]
        self.activation = found["activation"]
        self.folders = found["folders"]
        self.engine = Engine(found["engine"], worker_mark) if found["engine"] else None
        self.no_python = found["no_python"]  # why a Python action cannot run in it, if it cannot
        self._found = found
        self._image = found["engine"]["image"] if found["engine"] else ""
        self._image_stamp = self._stamp_image()
        self._pause = self._check_at = 0.0

    def _stamp_image(self) -> object:
        return self._image.startswith("/") and os.path.isfile(self._image) and stamp(self._image, -1)

    def is_check_due(self) -> bool:
        if monotonic() < self._check_at or not (self._found["from_store"] or self._image_stamp):
            return False
        self._check_at = monotonic() + self._pause
        return True

    def is_intact(self) -> bool:
        """Whether no file of it has been purged, and its image file not replaced. This may take long."""
        began = monotonic()
        if not (all(map(is_whole, self._found["from_store"])) and self._stamp_image() == self._image_stamp):
            self._check_at = self._pause = 0.0
            return False
        self._pause = (monotonic() - began) * _BETWEEN_CHECKS
        return True

    def on_the_host(self, action: w.Command | w.PythonCall) -> w.Command | w.PythonCall:
        """Returns the action that enters this software first, for an attempt that has no container."""
        given = action.get("env", {})
        before = unsetting(self._found["unset"], given) + self.setup + self.activation
        if "PYTHONHOME" in given:  # the activation drops the one that `module load` sets
            before += f"export PYTHONHOME={shlex.quote(given['PYTHONHOME'])}\n"
        if "function" in action:
            return {**action, "setup": before}
        return {**action, "command": f"{before}{action['command']}"}


class _Provision:
    """One try at making a task's software ready, and the attempts that wait for it."""

    activated: ActivatedEnv | None = None
    problem = ""
    is_slow = False  # True once the master has been told to send no more tasks for it

    def __init__(self, number: int) -> None:
        self.number = number  # of the attempt that began it; after a failure, only a later attempt tries again
        self.began = monotonic()
        self.waiting: list[Callable[[], object]] = []


class Activator:
    """Starts and relays for builders, and holds attempts until their software is ready."""

    def __init__(
        self,
        loop: Loop,
        relay: Relay,
        spawner: Spawner,
        mark: str,
        send: Callable[[w.SoftwareReport | w.WaitOver], object],
        janitor_fds: tuple[int, int],
    ) -> None:
        self._loop, self._relay, self._spawner = loop, relay, spawner
        self._mark, self._send, self._janitor_fds = mark, send, janitor_fds
        self._definitions: dict[str, w.DefineSoftware] = {}
        self._provisions: dict[str, _Provision] = {}
        self._builders: dict[str, Channel] = {}
        self._janitors: dict[str, subprocess.Popen[bytes]] = {}

    def obey(self, message: w.SoftwareRequest) -> None:
        if message["do"] == "learn":
            self._definitions[message["id"]] = message
        elif message["do"] == "provide":
            self._provide(message["request"], 1)
        elif message["do"] == "pack" or message["do"] == "clean":
            self._start_builder(message)
        elif message["request"] in self._builders:
            self._builders[message["request"]].send(protocol.encode(message))

    def activate(self, task: w.RunTask, stepper: Stepper, is_stopped: Callable[[], object]) -> Steps:
        """Returns the ActivatedEnv, or None if the attempt is not to wait for it. Raises OSError."""
        name, number = task["software"]["id"], task["attempt"]["number"]
        provision = self._provisions.get(name)
        if provision and provision.activated and provision.activated.is_check_due():
            if not (yield from stepper.do(provision.activated.is_intact)):
                if self._provisions[name] is provision:
                    del self._provisions[name]
            provision = self._provisions.get(name)
        if provision is None or (provision.problem and number > provision.number):
            provision = self._provide(name, number)
        if not (provision.activated or provision.problem):
            provision.waiting.append(stepper.wake)
        while not (provision.activated or provision.problem or is_stopped()):
            left = provision.began + _BRIEF_WAIT - monotonic()
            if left <= 0 and "may_defer" in task["slot"]:
                if not provision.is_slow:
                    provision.is_slow = True
                    self._send({"op": "software_slow", "request": name})
                provision.waiting.remove(stepper.wake)
                provision.waiting.append(lambda: self._send({"op": "visible", "id": task["attempt"]["id"]}))
                return None
            yield from stepper.sleep(left if left > 0 else 60)
        if provision.problem:
            raise OSError(provision.problem)
        if provision.activated and provision.activated.no_python and "function" in task["action"]:
            raise OSError(provision.activated.no_python)
        return provision.activated

    def _provide(self, name: str, number: int) -> _Provision:
        provision = self._provisions[name] = _Provision(number)
        self._start_builder({"op": "software", "do": "provide", "request": name}, number)
        return provision

    def _start_builder(self, message: w.BuildRequest, number: int = 0) -> None:
        request, payload = message["request"], received_payload()
        argv = [sys.executable, "-S", *python_arguments("builder", payload, fd=3)]
        pipes = self._relay.take()
        environment = self._spawner.environment(1, {})
        _, fd = self._spawner.spawn_with_socket(argv, environment, pipes, lambda _: self._relay.give_back(pipes))

        def heard(line: bytes) -> None:
            self._heard(protocol.decode(line))

        def hung_up(_: str | None) -> None:
            problem = "the process that builds software has died"
            self._heard({"op": "software_failed", "request": request, "problem": problem})

        definition = self._definitions.get(request)
        start: w.BuilderStart = {"request": message, "definition": definition, "number": number, "mark": self._mark}
        channel = self._builders[request] = Channel(self._loop, fd, fd, protocol.UPWARD_LIMIT, heard, hung_up)
        channel.send((payload or b"") + protocol.encode(start))

    def _heard(self, report: w.SoftwareReport | w.EngineFound | w.Provided) -> None:
        request = report["request"]
        if report["op"] == "engine":
            return self._start_janitor(self._definitions[request]["setup"], Engine(report["engine"], self._mark))
        provision = self._provisions.get(request)
        if report["op"] == "provided":
            activation, unset = report["activation"], report["unset"]
            self._send({"op": "software_ready", "request": request, "activation": activation, "unset": unset})
            if provision:
                provision.activated = ActivatedEnv(self._definitions[request], report, self._mark)
        else:
            self._send(report)
            if provision and report["op"] == "software_failed":
                provision.problem = report["problem"]
        if report["op"] in ("provided", "software_failed", "software_packed", "software_cleaned"):
            self._builders.pop(request).close()
            while provision and provision.waiting:
                provision.waiting.pop(0)()

    def _start_janitor(self, setup: str, engine: Engine) -> None:
        """A janitor removes the worker's containers when the worker ends, however that happens."""
        if engine.program not in self._janitors:
            script = _JANITOR % (setup, engine.removal_of_all(), *self._janitor_fds)
            argv = [self._spawner.bash[0], "-c", script, "pwflow-janitor"]
            # The pipe's other end stays open until this process ends.
            self._janitors[engine.program] = subprocess.Popen(
                argv, stdin=os.pipe()[0], pass_fds=self._janitor_fds, start_new_session=True
            )
