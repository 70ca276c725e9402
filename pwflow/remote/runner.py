"""The lasting process that calls Python actions, one at a time.

It reads JSON lines from the socket on descriptor 3 (`library`, `action` and `call`) until that closes. Each `call`
gets one reply, sent after the action's output and files have been flushed.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
import types
from functools import lru_cache

from pwflow.remote.protocol import decode, encode
from pwflow.remote.runner_failure import report
from pwflow.remote.runner_state import OpenFiles, ProcessState
from pwflow.remote.unpacking import Parcel, install_library
from pwflow.remote.usage import OwnUsage
from pwflow.remote.view import Paths, TaskView, Values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHANNEL = 3
_LARGEST_RELOADED = 1 << 20  # a larger action is loaded once, so its attempts share their globals
_SECONDS_TO_EXIT = 2


def main() -> None:
    os.set_inheritable(_CHANNEL, False)
    os.set_blocking(_CHANNEL, True)
    try:
        _Runner().serve()
    except ConnectionError:
        pass
    # Exit handlers may run, but a thread that an action left behind must not keep the process alive.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(_SECONDS_TO_EXIT)


class _Runner:
    def __init__(self) -> None:
        self._actions: dict[str, Parcel] = {}
        self._state = ProcessState()
        self._files = OpenFiles()
        self._usage = OwnUsage()
        self._main = sys.modules["__main__"]
        self._forked = False
        os.register_at_fork(after_in_child=self._leave_channel)

    def _leave_channel(self) -> None:
        """A forked child that held the socket would hide the runner's death from the worker."""
        if not self._forked:
            self._forked = True
            os.close(_CHANNEL)

    def serve(self) -> None:
        for line in open(_CHANNEL, "rb", closefd=False):
            if not line.endswith(b"\n"):
                break
            message = decode(line[:-1])
            if message["op"] == "call":
                data = encode(self._answer(message))
                while data:
                    data = data[os.write(_CHANNEL, data) :]
            elif message["op"] == "action":
                self._actions[message["id"]] = Parcel(message["data"])
                importlib.invalidate_caches()  # under staged storage its modules have only just come
            else:
                install_library(message["data"])

    def _answer(self, message: dict[str, Any]) -> dict[str, Any]:
        reply: dict[str, Any] = {"status": 0}
        # Held until the open files have been found: the garbage collector would drop what they buffer.
        remains: list[object] = []
        try:
            self._call(message, remains)
        except BaseException as error:
            remains.append(error)
            self._state.restore_streams()
            reply = report(error)
        if self._forked:
            self._state.flush()
            os._exit(reply["status"])
        sys.modules["__main__"] = self._main
        sys.modules.pop("__workflow__", None)
        try:
            self._state.restore()
            self._files.write_out(remains)
        except (OSError, MemoryError) as error:
            reply = reply if reply["status"] else report(error)
        remains.clear()
        reply["totals"], reply["waited"] = self._usage.totals(), self._usage.has_waited
        return reply

    def _call(self, message: dict[str, Any], remains: list[object]) -> None:
        os.environ.update(message["env"])  # first, since modules read variables as they are imported
        view = _make_view(message["view"])
        parcel = self._actions[message["action"]]
        load = _load if len(parcel.data) <= _LARGEST_RELOADED else _load_once
        (function, takes_task), scripts = load(parcel)
        remains.append(function)
        # `pickle`, and so `multiprocessing`, finds a Workflowfile's functions and classes by their module's name.
        sys.modules.update(scripts)
        result = function(view) if takes_task else function()
        if isinstance(result, types.CoroutineType):
            import asyncio

            result = asyncio.run(result)
        if isinstance(result, (types.GeneratorType, types.AsyncGeneratorType)):
            raise TypeError("the action is a generator, so its body never ran; an action cannot use `yield`")


def _load(parcel: Parcel) -> tuple[Any, dict[str, types.ModuleType]]:
    return parcel.load("the action")


_load_once = lru_cache(maxsize=4)(_load)


def _make_view(view: dict[str, Any]) -> TaskView:
    params = view["params"]
    return TaskView(
        view["name"],
        Paths(view["input"], view["input_spans"]),
        Paths(view["output"], view["output_spans"]),
        Values(view["wildcards"]),
        Values(Parcel(params).load("the task's params")[0] if params else ()),
        Values(view["args"]),
        view["input_bytes"],
        view["attempt"],
        view["cores"],
        view["mem_mb"],
        view["host"],
        view["checkpoint"],
    )
