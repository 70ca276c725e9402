"""The worker's pool of runners: warm Python processes, each of which forks a process for one action at a time.

The first task of a function shows which libraries it imports. Its later tasks get a runner that has imported those and
no others, since importing a library can change how another behaves.
"""

from __future__ import annotations

import signal
import sys

from pwflow.remote import processes
from pwflow.remote.wire import protocol
from pwflow.remote.wire.payload import python_arguments, received_payload
from pwflow.remote.wire.protocol import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import ActionExit, CallFunction, PythonCall
    from pwflow.remote.worker.spawning import Relay, Spawner

_SPARE = 4  # idle runners beyond two for each core in use, for a pipeline whose steps use different libraries
# If the set-up lines bring another python3, as `module load` or a virtual environment does, the action runs in it.
_AFTER_SETUP = """pwflow_python=$(command -v python3 || true) pwflow_command=("$@")
set --
{setup}
[ "$(command -v python3 || true)" = "$pwflow_python" ] || pwflow_command[0]=python3
exec "${{pwflow_command[@]}}"
"""


class Runner:
    """The worker's handle on one process of runner.py."""

    def __init__(self, pool: RunnerPool, call: PythonCall, cores: int) -> None:
        self._pool = pool
        self._on_result: Callable[[ActionExit], object] | None = None
        self._known: set[str] = set()
        self._function: object = None
        self._last_reply: ActionExit | None = None
        self.packages: set[str] = set()
        self.kind = _kind_of(call, cores)
        self.alive = True
        self.pipes = pool.relay.take()
        payload = received_payload()
        argv = [sys.executable, *python_arguments("runner", payload, fd=3)]
        if "setup" in call:
            argv = [*pool.spawner.bash, "-c", _AFTER_SETUP.format(setup=call["setup"]), "bash", *argv]
        environment = pool.spawner.environment(cores, call.get("env", {}))
        self.pid, fd = pool.spawner.spawn_with_socket(argv, environment, self.pipes, self._exited)
        self._channel = Channel(pool.loop, fd, fd, protocol.UPWARD_LIMIT, self._replied, self._hung_up)
        self._channel.send((payload or b"") + pool.library)

    def call(
        self, call: PythonCall, variables: dict[str, str], may_preload: bool, on_result: Callable[[ActionExit], object]
    ) -> None:
        self._on_result = on_result
        action = call["function"]
        if action not in self._known:
            self._known.add(action)
            self._channel.send(self._pool.actions[action])
        self._function = _function_of(call)
        libraries = self._pool.libraries_for(call, may_preload)
        self.packages |= _packages(libraries)
        message: CallFunction = {
            "op": "call",
            "action": action,
            "env": variables,
            "view": call["view"],
            "libraries": libraries,
        }
        self._channel.send(protocol.encode(message))
        self._channel.flush()

    def _replied(self, line: bytes) -> None:
        reply: ActionExit = protocol.decode(line, "status", int)
        libraries = reply.pop("libraries", None)
        if reply.get("last"):  # its libraries cannot be forked, so the runner has called the action itself
            self._pool.libraries[self._function] = []
            self._last_reply = reply
        else:
            if libraries is not None:
                self._pool.libraries.setdefault(self._function, libraries)
            self._answer(reply)

    def _hung_up(self, problem: str | None) -> None:
        if problem:
            self.kill()

    def _exited(self, status: int) -> None:
        self.alive = False
        self._channel.close()
        if self._last_reply and (self._last_reply["status"] or not status):
            self._answer(self._last_reply)
        elif self._on_result:
            self._answer(
                {"status": status} if status else {"status": 1, "error": "Python ended before the action returned"}
            )
        else:
            self._pool.forget(self)

    def _answer(self, result: ActionExit) -> None:
        on_result, self._on_result = self._on_result, None
        if on_result:
            on_result(result)

    def kill(self) -> None:
        if self.alive:
            self.alive = False
            processes.send([-self.pid], signal.SIGKILL)


class RunnerPool:
    """Lends out runners. `library` and `actions` are the master's encoded messages, which runners get as needed."""

    def __init__(self, loop: Loop, spawner: Spawner, relay: Relay) -> None:
        self.loop = loop
        self.spawner = spawner
        self.relay = relay
        self.library = b""
        self.actions: dict[str, bytes] = {}
        self.libraries: dict[object, list[list[str]]] = {}
        """For each function, the names and files of the libraries to import before the fork."""
        self._idle: list[Runner] = []
        self._busy = self._most_busy = 0

    def libraries_for(self, call: PythonCall, may_preload: bool) -> list[list[str]]:
        return self.libraries.get(_function_of(call), []) if may_preload else []

    def take(self, call: PythonCall, cores: int, may_preload: bool) -> Runner:
        """The idle runner that has the most of the call's libraries and no others, or else a new one."""
        kind, packages = _kind_of(call, cores), _packages(self.libraries_for(call, may_preload))
        fitting = [runner for runner in reversed(self._idle) if runner.kind == kind and runner.packages <= packages]
        runner = max(fitting, key=lambda runner: len(runner.packages), default=None)
        if runner:
            self._idle.remove(runner)
        else:
            runner = Runner(self, call, cores)
        self._busy += 1
        self._most_busy = max(self._most_busy, self._busy)
        return runner

    def give_back(self, runner: Runner, reusable: bool) -> None:
        self._busy -= 1
        if runner.alive and reusable:
            self._idle.append(runner)
            if len(self._idle) <= 2 * self._most_busy + _SPARE:
                return
            runner = self._idle.pop(0)
        runner.kill()
        self.relay.give_back(runner.pipes)

    def forget(self, runner: Runner) -> None:
        if runner in self._idle:
            self._idle.remove(runner)
            self.relay.give_back(runner.pipes)


def _kind_of(call: PythonCall, cores: int) -> tuple[object, ...]:
    """What must be equal for two calls to share a runner. Libraries read thread counts and GPU ids only at import."""
    return cores, tuple(call.get("env", {}).items()), call.get("setup")


def _function_of(call: PythonCall) -> object:
    """The key of a call's libraries: its `def`, which starts the action's id, and what may choose another Python."""
    return call["function"].partition("-")[0], call.get("setup"), call.get("env", {}).get("PYTHONPATH")


def _packages(libraries: list[list[str]]) -> set[str]:
    return {name for name, file in libraries if "-packages/" in file}
