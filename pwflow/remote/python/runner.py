"""The runner: a warm process that forks a fresh one for each Python action, one at a time.

It reads JSON lines (`ToRunner` messages) from the socket on descriptor 3 until that closes. Each `call` gets one reply,
sent when the action's process has ended. A `call` names the libraries to import before the fork, which the reply to an
earlier one has listed. The user's own modules are imported only after the fork.
"""

from __future__ import annotations

import gc
import importlib
import os
import re
import sys
import types
from contextlib import suppress
from importlib.util import find_spec

from pwflow.remote.processes import read_proc
from pwflow.remote.python import isolation, randomness
from pwflow.remote.python.accesses import Accesses
from pwflow.remote.python.isolation import is_users
from pwflow.remote.python.shutdown import close_files, leave, run_exit_handlers, wait_for_threads, watch_writes
from pwflow.remote.python.unpacking import Packed, UnpackingError, carried_lines, install_library
from pwflow.remote.shell import CommandError
from pwflow.remote.view import Paths, TaskView, Values
from pwflow.remote.wire.protocol import decode, encode
from pwflow.remote.worker.usage import OwnUsage

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType
    from typing import Any

    from pwflow.remote.wire.messages import ActionExit, CallFunction, ToRunner, ViewFields


_CHANNEL = 3
_LARGEST_RELOADED = 1 << 20  # a larger action is loaded before the fork, if it needs none of the user's modules
_MOST_LOADED = 4
_signal = importlib.import_module("_signal")  # the wrappers in `signal` convert to enums, which is slow
# The worker or a scheduler sends these to the whole process group, and they are meant for the action.
_FOR_THE_ACTION = [getattr(_signal, "SIG" + name) for name in "TERM INT HUP QUIT USR1 USR2 XCPU ALRM".split()]
_LONGEST_CAUSE = 600
# What pickle says, in various versions of Python, of a class that was not sent with the action.
_LEFT_BEHIND = (
    r"Can't get attribute '(\w+)[\w.]*' on <module '__(?:workflow|main)__'"
    r"|module '__(?:workflow|main)__' has no attribute '(\w+)'|No module named '__workflow__'"
)


def main() -> None:
    os.set_inheritable(_CHANNEL, False)
    os.set_blocking(_CHANNEL, True)
    sys.stdin = open(0, encoding="utf-8", errors="surrogateescape", closefd=False)
    sys.stdout = open(1, "w", 1, "utf-8", "surrogateescape", closefd=False)
    sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)
    importlib.import_module("warnings")  # else C code would open the source of a warning, as if the action had
    isolation.distrust_caches()
    randomness.watch()
    watch_writes()
    with suppress(ConnectionError):
        _Runner().serve()
    os._exit(0)  # the exit handlers of libraries have run in each action's process


class _Runner:
    def __init__(self) -> None:
        self._actions: dict[str, Packed] = {}
        self._may_load: set[str] = set()
        """The large actions that are known to need none of the user's modules. `_loaded` holds the latest few."""
        self._loaded: dict[str, Any] = {}
        self._libraries: set[str] = set()
        self._has_packages = False
        self._to_compile: list[str] = []
        self._reseeders: list[Callable[[], object]] = []
        self._usage = OwnUsage()

    def serve(self) -> None:
        for line in open(_CHANNEL, "rb", closefd=False):
            if not line.endswith(b"\n"):
                break
            message: ToRunner = decode(line[:-1])
            if message["op"] == "call":
                if not self._warm_up(message):
                    self._act(message, _CHANNEL)
                _write(_CHANNEL, self._fork(message))
            elif message["op"] == "action":
                self._actions[message["id"]] = Packed(message["data"])
            else:
                install_library(message["data"])

    def _warm_up(self, message: CallFunction) -> bool:
        """Do once what each action's process would repeat. Returns whether this process can still be forked."""
        while self._to_compile:
            with suppress(OSError, SyntaxError, ValueError):
                isolation.compile_source(self._to_compile.pop())
        action = message["action"]
        missing = [(name, file) for name, file in message.get("libraries", ()) if name not in self._libraries]
        if not missing and (action not in self._may_load or action in self._loaded):
            return True
        modules, held = set(sys.modules), _held()
        try:
            for name, file in missing:
                self._libraries.add(name)
                if "." not in name or name.rpartition(".")[0] in sys.modules:
                    if name not in sys.modules and getattr(find_spec(name), "origin", None) == file:
                        importlib.import_module(name)
                self._has_packages |= _is_package(name, file)
            if action in self._may_load:
                if len(self._loaded) == _MOST_LOADED:
                    del self._loaded[next(iter(self._loaded))]
                self._loaded[action] = self._actions[action].load("the action")
        except Exception:
            return False  # the action meets the same error, and reports it
        gc.unfreeze()
        self._reseeders = randomness.reseeders()
        if not (probe := os.fork()):  # OpenBLAS ends its threads at a fork, and starts them again when it needs them
            os._exit(0)
        os.waitpid(probe, 0)
        sees_threads = os.path.isdir("/proc/self/task")
        return (sees_threads or not self._has_packages) and _held() <= held and not _has_users(modules)

    def _fork(self, message: CallFunction) -> ActionExit:
        """Run the action in a child process, and return its reply once it has ended."""
        reading, writing = os.pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # the child's collector then leaves the shared pages alone
        mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _FOR_THE_ACTION)
        pid = os.fork()
        if not pid:
            os.close(_CHANNEL)
            os.close(reading)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
            for reseed in self._reseeders:
                reseed()
            self._act(message, writing)
        handlers = [_signal.signal(number, _signal.SIG_IGN) for number in _FOR_THE_ACTION]
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)
        os.close(writing)
        with open(reading, "rb") as pipe:
            line = pipe.readline()
        _, status, used = os.wait4(pid, 0)
        for number, handler in zip(_FOR_THE_ACTION, handlers):
            _signal.signal(number, handler)
        status = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        reply: ActionExit = decode(line[:-1], "status", int) if line.endswith(b"\n") else {"status": 0}
        if status and not reply["status"]:
            reply = {"status": status}
        elif not line.endswith(b"\n"):
            reply = {"status": 1, "error": "Python ended before the action returned"}
        self._to_compile = reply.pop("compiled", [])
        if reply.pop("may_load", False):
            self._may_load.add(message["action"])
        return {**reply, "totals": self._usage.totals(used.ru_maxrss)}

    def _act(self, message: CallFunction, channel: int) -> None:
        """Run the action in this process, write its reply, and end."""
        reply: ActionExit = {"status": 1}
        try:
            pid, modules, compiled = os.getpid(), set(sys.modules), dict(isolation.compiled)
            channels = [channel]
            # A child of the action that kept the channel open would hide this process's death.
            os.register_at_fork(after_in_child=lambda: os.close(channels.pop()) if channels else None)
            os.environ.update(message["env"])
            if log := message["view"]["log"]:
                with open(log, "ab") as file:
                    os.dup2(file.fileno(), 1)
                    os.dup2(file.fileno(), 2)
            importlib.invalidate_caches()  # a module may be new, or have only just been staged
            accesses = Accesses(message["view"]["input"])
            # The action's objects are held until its open files are found, or their buffers could be lost.
            remains: list[object] = []
            reply = _attempt(lambda: self._call(message, remains, modules), remains)
            if not reply["status"]:
                reply = _attempt(wait_for_threads, remains)
            libraries = accesses.libraries()
            self._has_packages |= any(_is_package(*library) for library in libraries)
            own = [*(sys.modules.keys() - modules), "__main__"]
            for step in (run_exit_handlers, lambda: close_files(remains, own)):
                ended = _attempt(step, remains)
                reply = reply if reply["status"] else ended
            if not reply["status"]:
                reply["accesses"] = accesses.report()
                reply["libraries"], reply["started"] = libraries, accesses.started_processes
                reply["compiled"] = [path for path, new in isolation.compiled.items() if compiled.get(path) is not new]
                reply["may_load"] = message["action"] in self._may_load
            if os.getpid() == pid:
                _write(channel, {**reply, "last": True} if channel == _CHANNEL else reply)
        except BaseException as error:
            reply = report(error)
        finally:
            leave(reply["status"], self._has_packages)

    def _call(self, message: CallFunction, remains: list[object], modules: set[str]) -> None:
        action = message["action"]
        attachment = self._actions[action]
        (function, takes_task), scripts = self._loaded.pop(action, None) or attachment.load("the action")
        if len(attachment.data) > _LARGEST_RELOADED and not _has_users(modules):
            self._may_load.add(action)
        remains.append(function)
        view = _make_view(message["view"])
        # `pickle`, and so `multiprocessing`, finds a Workflowfile's functions and classes by their module's name.
        sys.modules.update(scripts)
        result = function(view) if takes_task else function()
        if isinstance(result, types.CoroutineType):
            import asyncio

            result = asyncio.run(result)
        if isinstance(result, (types.GeneratorType, types.AsyncGeneratorType)):
            raise TypeError("the action is a generator, so its body never ran; an action cannot use `yield`")


def _attempt(step: Callable[[], object], remains: list[object]) -> ActionExit:
    """Run one step of an action, and turn its outcome into a reply. An exception is kept in `remains`."""
    streams, failure = (sys.stdout, sys.stderr), None
    try:
        step()
    except BaseException as error:
        failure = error
    remains += [failure, sys.stdout, sys.stderr]
    for stream in (sys.stdout, *streams):
        with suppress(Exception):  # the action may have closed it, or put something else in its place
            stream.flush()
    sys.stderr = streams[1]
    return report(failure) if failure is not None else {"status": 0}


def _write(channel: int, reply: ActionExit) -> None:
    data = encode(reply)
    while data:
        data = data[os.write(channel, data) :]


def _is_package(name: str, file: str) -> bool:
    """Whether importing a library may bring in C code other than Python's own."""
    return "-packages/" in file or name == "ctypes"


def _has_users(before: set[str]) -> bool:
    """Whether any of the user's modules has been imported besides those in `before`."""
    new = [getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - before]
    return any(names.get("__spec__") and is_users(names) for names in new)  # one with no spec was not imported


def _held() -> set[str]:
    """What this process holds that makes a fork unsafe: threads, open files, and files that are removed at exit."""
    held = set()
    for folder in ("/proc/self/task", "/dev/fd"):
        with suppress(OSError):
            held |= {f"{folder}/{name}" for name in os.listdir(folder)}
    # The thread of Arrow's memory allocator is not needed.
    held = {path for path in held if read_proc(os.getpid(), f"task/{path[16:]}/comm") != b"jemalloc_bg_thd\n"}
    if threading := sys.modules.get("threading"):
        held |= {thread.name for thread in threading.enumerate() if thread is not threading.main_thread()}
    if getattr(sys.modules.get("tempfile"), "_name_sequence", None):
        held.add("a temporary file")
    return held


def _make_view(view: ViewFields) -> TaskView:
    params = view["params"]
    return TaskView(
        view["name"],
        Paths(view["input"], view["input_spans"]),
        Paths(view["output"], view["output_spans"]),
        Values(view["wildcards"]),
        Values(Packed(params).load("the task's params")[0] if params else ()),
        Values(view["args"]),
        view["input_bytes"],
        view["attempt"],
        view["cores"],
        view["mem_mb"],
        view["host"],
        view["checkpoint"],
        view["log"],
        view["scratch"],
    )


def report(error: BaseException) -> ActionExit:
    """Turn the exception that ended an action into a reply, and print the user's part of its traceback."""
    if isinstance(error, SystemExit):
        return _exit(error.code)
    try:
        _print_traceback(error)
    except Exception:
        pass  # out of memory, or nobody reads; the reply still names the cause
    if isinstance(error, CommandError):
        return _failure(error.status, str(error), memory=error.status == 137)
    if isinstance(error, UnpackingError):
        return _failure(1, str(error))
    try:
        cause = str(error).strip()
    except Exception:
        cause = ""
    found = re.match(_LEFT_BEHIND, cause)
    if found:
        missing = found[1] or found[2] or "the class"
        cause += (
            "; an action gets only those of the Workflowfile's classes that it names, "
            f"so name {missing} in this action, or move it to a module"
        )
    name = type(error).__name__
    return _failure(1, f"{name}: {cause}" if cause else name, memory=isinstance(error, MemoryError))


def _exit(code: object) -> ActionExit:
    if code is None or code == 0:
        return {"status": 0}
    if isinstance(code, int):
        return _failure(code % 256 or 1, f"the action called sys.exit({code})")
    print(code, file=sys.stderr)
    return _failure(1, f"SystemExit: {code}")


def _failure(status: int, cause: str, memory: bool = False) -> ActionExit:
    line = cause.partition("\n")[0][:_LONGEST_CAUSE]
    return {"status": status, "error": line if line == cause else line + "...", "memory": memory}


def _print_traceback(error: BaseException) -> None:
    import traceback

    pending: list[Any] = [error]
    seen = set()
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _users_frames(each.__traceback__)
            grouped = getattr(each, "exceptions", ())
            pending += [each.__cause__, each.__context__, *(grouped if isinstance(grouped, tuple) else ())]
    _register_source()
    traceback.print_exception(type(error), error, error.__traceback__)


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        if package != "pwflow" and (kept or package not in ("asyncio", "importlib")):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        each.tb_next, entry = entry, each
    return entry


def _register_source() -> None:
    """Make tracebacks show the source lines that came with the action."""
    import linecache

    for file, carried in carried_lines.items():
        lines = list(linecache.getlines(file))
        lines += ["\n"] * (max(carried) - len(lines))
        for number, text in carried.items():
            lines[number - 1] = text + "\n"
        linecache.cache[file] = (0, None, lines, file)
