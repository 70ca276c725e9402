"""Starting tasks' processes, each in a group of its own, and learning how they ended."""

from __future__ import annotations

import errno
import os
import select
import signal
from binascii import b2a_base64
from functools import cached_property, partial

from pwflow.remote.machine import file_limit, raise_file_limit, read_or_empty, spare_processes
from pwflow.remote.processes import MARK, Supervisor
from pwflow.remote.wire.protocol import OUTPUT_WINDOW, PIECE_COST
from pwflow.remote.worker.usage import Meters
from pwflow.remote.worker.watchdog import Lifeline

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.protocol import Message


THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
CORE_COUNTS: tuple[str, ...] = (*THREAD_COUNTS, "PWFLOW_CORES")
# A task inherits no ignored signal from Python or nohup. Naming them all also spares libc a call for each.
_RESET = tuple(int(number) for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP})
_LONGEST_ARGUMENT = 30_000  # characters of up to four bytes, and Linux allows 128 KiB
_OWN_FILES = 48
_FILES_EACH = 8  # an attempt has two pipes, a lifeline and perhaps a socket, and opens files to look at them
_PROCESSES_EACH = 4  # a shell and a short pipe
_START_UP_FILES = (".bashrc", "bashrc", "bash.bashrc", ".bash_profile", ".profile")


def keep_only(pattern: str) -> None:
    """Remove our other variables, but for the folders of libraries that this Python needs to start as a runner."""
    import re

    loaded = {os.path.dirname(line.split(None, 5)[-1]) for line in read_or_empty("/proc/self/maps").splitlines()}
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    needed = [folder for folder in folders if folder and os.path.realpath(folder) in loaded]
    for name in [name for name in os.environ if name and not re.fullmatch(pattern + "|PYTHONHOME", name)]:
        del os.environ[name]
    if needed:
        os.environ["LD_LIBRARY_PATH"] = ":".join(needed)


def shut_out_bashrc() -> None:
    """Remove what makes bash read `.bashrc`. Unlike `--norc`, that holds for each bash that a task starts too."""
    for name in ("SSH_CLIENT", "SSH2_CLIENT"):  # bash takes these to mean that sshd has started it
        os.environ.pop(name, None)
    for name in ("BASH_ENV", "ENV"):
        if os.path.basename(os.environ.get(name, "")) in _START_UP_FILES:
            del os.environ[name]


class Spawner:
    def __init__(self, loop: Loop, bash: str, mark: str, core_counts: tuple[str, ...]) -> None:
        """The variables in `core_counts` are set to each task's cores."""
        self._core_counts = core_counts
        self.bash = [bash, "-e", "-o", "pipefail"]
        self._mark = (os.environ.get(MARK, "") + " " + mark).lstrip()
        self._path = [(folder or ".") + "/" for folder in os.get_exec_path()]
        self.programs: dict[str, str] = {}
        """Where each was found on PATH. To be cleared before a task whose inputs were made since."""
        self._environments: dict[int, dict[bytes, bytes]] = {}
        self._lifelines: dict[Pipes, Lifeline] = {}
        self._life = os.pipe()[0]
        self._room = 1
        self.meters = Meters(loop)
        self._supervisor = Supervisor(loop, self.meters.account)

    def has_room_beside(self, running: int) -> bool:
        """Whether the limits on open files and processes allow one more attempt."""
        if running >= self._room:
            by_processes = self._room_by_processes
            if (file_limit() - _OWN_FILES) // _FILES_EACH <= running < by_processes:
                raise_file_limit()  # no sooner, since tasks inherit it
            self._room = max(1, min((file_limit() - _OWN_FILES) // _FILES_EACH, by_processes))
        return running < self._room

    @cached_property
    def _room_by_processes(self) -> int:
        return spare_processes() // _PROCESSES_EACH

    def own_variables(self, order: Message) -> dict[str, str]:
        """What differs between any two attempts."""
        own = {"PWFLOW_TASK": order["task"], "PWFLOW_ATTEMPT": str(order["try"]), MARK: f"{self._mark}{order['id']}."}
        return {**order["variables"], **own} if "variables" in order else own

    def shared_environment(self, order: Message) -> dict[bytes, bytes]:
        cores = order["cores"]
        base = self._environments.get(cores)
        if base is None:
            base = self._environments[cores] = dict(os.environb)
            base.update((name.encode(), b"%d" % cores) for name in self._core_counts)
            base[MARK.encode()] = self._mark.encode()
        environment = base.copy()
        for name, value in order.get("env", {}).items():
            environment[os.fsencode(name)] = os.fsencode(value)
        return environment

    def start_command(self, order: Message, pipes: Pipes, scratch: list[str], on_exit: Callable[[int], object]) -> int:
        """Files that are written for the command are added to `scratch`."""
        environment = self.shared_environment(order)
        for name, value in self.own_variables(order).items():
            environment[name.encode()] = value.encode("utf-8", "surrogateescape")
        if "after" in order:
            self.programs.clear()
        command = order["command"]
        if type(command) is list:
            try:
                return self.spawn(command, environment, pipes, on_exit)
            except OSError as error:
                if error.errno == errno.E2BIG:
                    raise
            # bash knows how to run a script with no #! line, and what to say about a missing program.
            return self.spawn([*self.bash, "-c", '"$@"', "bash", *command], environment, pipes, on_exit)
        if "redirected" in order:
            argv, path = order["redirected"]
            try:
                return self.spawn(argv, environment, pipes, on_exit, stdout=path)
            except OSError:
                pass  # bash does it after all, or says what is wrong
        if b"BASH_ENV" in environment:
            command = _restoring(order.get("env", {}), environment) + command
        if len(command) < _LONGEST_ARGUMENT:
            return self.spawn([*self.bash, "-c", command], environment, pipes, on_exit)
        import tempfile

        fd, path = tempfile.mkstemp(prefix="pwflow-", suffix=".sh")
        scratch.append(path)
        with open(fd, "wb") as script:
            # bash has it open by then, and a worker that is killed could not remove it.
            script.write(b'command -p rm -f -- "$0" || true; ' + os.fsencode(command))
        return self.spawn([*self.bash, path], environment, pipes, on_exit)

    def spawn(
        self,
        argv: list[str],
        environment: dict[bytes, bytes],
        pipes: Pipes,
        on_exit: Callable[[int], object],
        fd3: int | None = None,
        stdout: str | None = None,
    ) -> int:
        """`on_exit` is given the exit status, or minus the number of the fatal signal."""
        program = argv[0] if "/" in argv[0] else self.programs.get(argv[0]) or self._find(argv[0])
        lifeline = self._lifelines.get(pipes) or self._new_lifeline(pipes)
        channel = [] if fd3 is None else [(os.POSIX_SPAWN_DUP2, fd3, 3)]
        actions: list[tuple[Any, ...]] = [*pipes.file_actions, *channel, *lifeline.file_actions]
        if stdout is not None:  # only a new file, since opening a named pipe would block this process too
            actions.append((os.POSIX_SPAWN_OPEN, 1, stdout, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        pid = os.posix_spawn(program, argv, environment, file_actions=actions, setpgroup=0, setsigdef=_RESET)
        lifeline.tie(pid)
        self._supervisor.watch(pid, on_exit)
        return pid

    def spawn_with_socket(
        self, argv: list[str], environment: dict[bytes, bytes], pipes: Pipes, on_exit: Callable[[int], object]
    ) -> tuple[int, int]:
        """Returns the child's id, and our end of the socket that is its descriptor 3."""
        import socket

        ours, theirs = socket.socketpair()
        with ours, theirs:
            return self.spawn(argv, environment, pipes, on_exit, theirs.fileno()), ours.detach()

    def _new_lifeline(self, pipes: Pipes) -> Lifeline:
        lifeline = self._lifelines[pipes] = Lifeline(self._life)
        return lifeline

    def _find(self, name: str) -> str:
        """Left to libc, each folder on PATH would cost a failed exec."""
        for folder in self._path:
            if os.access(folder + name, os.X_OK):
                return self.programs.setdefault(name, folder + name)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)

    @property
    def groups(self) -> list[int]:
        return list(self._supervisor.children)


def _restoring(asked: dict[str, str], environment: dict[bytes, bytes]) -> str:
    """Shell text that undoes what the file in BASH_ENV does to these variables.

    Their values go into the `environment` a second time, since anybody can read a process's arguments.
    """
    text = ""
    for name in asked:
        if name.isascii() and name.isidentifier():
            environment[b"_pwflow_" + name.encode()] = environment[name.encode()]
            text += f'[ "${{{name}-}}" = "$_pwflow_{name}" ] || export {name}="$_pwflow_{name}"; unset _pwflow_{name}; '
    return text


# Tasks' output on its way to the master: in whole lines, and no faster than the master can show it.


_LINE_LIMIT = 1 << 20
_TAIL = 4096


class Relay:
    """All of a worker's pipes. When the window is full none is read, and a task that prints has to wait."""

    def __init__(self, loop: Loop, send: Callable[[Message], object]) -> None:
        self._loop = loop
        self._send = send
        self._spare: list[Pipes] = []
        self._readers: dict[int, Callable[[], object]] = {}
        self._reading = True
        self.on_the_way = 0

    def take(self) -> Pipes:
        return self._spare.pop() if self._spare else Pipes(self)

    def give_back(self, pipes: Pipes) -> None:
        self._spare.append(pipes)

    def watch(self, fd: int, reader: Callable[[], object]) -> None:
        self._readers[fd] = reader
        if self._reading:
            self._loop.on_readable(fd, reader)

    def forward(self, attempt: int, stream: int, data: bytearray) -> None:
        text = b2a_base64(data, newline=False).decode("ascii")
        self._send({"op": "output", "id": attempt, "stream": stream, "data": text})
        self.credit(-len(data) - PIECE_COST)

    def credit(self, size: int) -> None:
        self.on_the_way -= size
        if self._reading != (self.on_the_way < OUTPUT_WINDOW):
            self._reading = not self._reading
            for fd, reader in self._readers.items():
                self._loop.on_readable(fd, reader if self._reading else None)


class Pipes:
    """A standard output and a standard error. They serve one attempt after another, which spares a dozen calls each."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._pipes = {1: os.pipe(), 2: os.pipe()}
        self._partial = {1: bytearray(), 2: bytearray()}
        self._overlong: set[int] = set()
        self._tail = b""
        self._unread = select.poll()
        self.attempt = 0
        self.file_actions = [(os.POSIX_SPAWN_DUP2, pipe[1], stream) for stream, pipe in self._pipes.items()]
        for stream, (read_fd, _) in self._pipes.items():
            os.set_blocking(read_fd, False)
            self._unread.register(read_fd, select.POLLIN)
            relay.watch(read_fd, partial(self._read, stream, 65536))

    def _read(self, stream: int, size: int) -> None:
        try:
            data = os.read(self._pipes[stream][0], size)
        except BlockingIOError:
            return
        self._tail = (self._tail + data[-_TAIL:])[-_TAIL:]
        # A carriage return ends a line too, or a progress bar would show only once it is full.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if end:
            self._overlong.discard(stream)
        elif stream in self._overlong or len(self._partial[stream]) + len(data) > _LINE_LIMIT:
            # This line cannot be kept whole. Gathering more of it would only cost fresh pages for every copy.
            self._overlong.add(stream)
            end = len(data)
        if end:
            self._partial[stream] += data[:end]
            self._forward(stream)
        self._partial[stream] += data[end:]

    def _forward(self, stream: int) -> None:
        self._relay.forward(self.attempt, stream, self._partial[stream])
        self._partial[stream].clear()

    def finish(self) -> str:
        """Forward what is left, and return the end of all that the attempt printed."""
        for stream in (1, 2) if self._unread.poll(0) else ():
            self._read(stream, 65536)
        if not self._tail:
            return ""
        for stream, (_, write_fd) in self._pipes.items():
            self._read(stream, 1 << 20)  # the task may have enlarged the pipe
            os.set_blocking(write_fd, True)  # or made it non-blocking, as Node.js does
            if self._partial[stream]:
                self._forward(stream)
        self._overlong.clear()
        tail, self._tail = self._tail, b""
        return tail.decode("utf-8", "replace")
