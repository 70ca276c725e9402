"""Starts tasks' processes, each in a group of its own that dies with the worker, and relays what they print."""

from __future__ import annotations

import errno
import fcntl
import os
import select
import signal
from binascii import b2a_base64
from functools import cached_property, partial

from pwflow.remote.machine import file_limit, raise_file_limit, spare_processes
from pwflow.remote.processes import MARK, Supervisor
from pwflow.remote.wire.protocol import OUTPUT_WINDOW, PIECE_COST
from pwflow.remote.worker.usage import Meters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, Literal

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import AttemptInfo, Command, TaskOutput

    Stream = Literal[1, 2]
    Environment = dict[bytes, bytes]
    OnExit = Callable[[int], object]  # is given the exit status, or minus the number of the fatal signal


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
_FILES_EACH = 8  # an attempt has two pipes, a death signal and perhaps a socket, and opens files to stamp them
_PROCESSES_EACH = 4  # a shell and a short pipe


class Spawner:
    def __init__(self, loop: Loop, bash: str, mark: str, core_counts: tuple[str, ...]) -> None:
        """The variables in `core_counts` are set to each task's cores."""
        self._core_counts = core_counts
        self.bash = [bash, "-e", "-o", "pipefail"]
        self._mark = (os.environ.get(MARK, "") + " " + mark).lstrip()
        self._path = [(folder or ".") + "/" for folder in os.get_exec_path()]
        self.programs: dict[str, str] = {}
        """Where each program was found on PATH. It must be cleared before a task whose inputs were made since."""
        self._environments: dict[int, Environment] = {}
        self._death_signals: dict[Pipes, _DeathSignal] = {}
        self._closed_at_death = os.pipe()[0]
        self._room = 1
        self.meters = Meters(loop)
        self.supervisor = Supervisor(loop, self.meters.account)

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

    def own_variables(self, attempt: AttemptInfo) -> dict[str, str]:
        """The variables that differ between any two attempts."""
        mark = f"{self._mark}{attempt['id']}."
        return {"PWFLOW_TASK": attempt["task"], "PWFLOW_ATTEMPT": str(attempt["number"]), MARK: mark}

    def environment(self, cores: int, variables: dict[str, str]) -> Environment:
        base = self._environments.get(cores)
        if base is None:
            base = self._environments[cores] = dict(os.environb)
            base.update((name.encode(), b"%d" % cores) for name in self._core_counts)
            base[MARK.encode()] = self._mark.encode()
        environment = base.copy()
        for name, value in variables.items():
            environment[os.fsencode(name)] = os.fsencode(value)
        return environment

    def start_command(
        self, action: Command, cores: int, own: dict[str, str], pipes: Pipes, scratch: list[str], on_exit: OnExit
    ) -> int:
        """`own` has the attempt's own variables. Files that are written for the command are added to `scratch`."""
        environment = self.environment(cores, action.get("env", {}))
        for name, value in own.items():
            environment[name.encode()] = value.encode("utf-8", "surrogateescape")
        command = action["command"]
        if isinstance(command, list):
            try:
                return self.spawn(command, environment, pipes, on_exit)
            except OSError as error:
                if error.errno == errno.E2BIG:
                    raise
            # bash knows how to run a script with no #! line, and what to say about a missing program.
            return self.spawn([*self.bash, "-c", '"$@"', "bash", *command], environment, pipes, on_exit)
        if "redirected" in action:
            argv, path = action["redirected"]
            try:
                return self.spawn(argv, environment, pipes, on_exit, stdout=path)
            except OSError:
                pass  # bash does it after all, or says what is wrong
        if b"BASH_ENV" in environment:
            command = _restoring(action.get("env", {}), environment) + command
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
        environment: Environment,
        pipes: Pipes,
        on_exit: OnExit,
        fd3: int | None = None,
        stdout: str | None = None,
    ) -> int:
        program = argv[0] if "/" in argv[0] else self.programs.get(argv[0]) or self._find(argv[0])
        if pipes not in self._death_signals:
            self._death_signals[pipes] = _DeathSignal(self._closed_at_death)
        death_signal = self._death_signals[pipes]
        channel = [] if fd3 is None else [(os.POSIX_SPAWN_DUP2, fd3, 3)]
        actions: list[tuple[Any, ...]] = [*pipes.file_actions, *channel, *death_signal.file_actions]
        if pipes.log:
            actions += (os.POSIX_SPAWN_OPEN, 1, pipes.log, os.O_WRONLY | os.O_APPEND, 0), (os.POSIX_SPAWN_DUP2, 1, 2)
        if stdout is not None:  # only a new file, since opening a named pipe would block this process too
            actions.append((os.POSIX_SPAWN_OPEN, 1, stdout, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
        pid = os.posix_spawn(program, argv, environment, file_actions=actions, setpgroup=0, setsigdef=_RESET)
        death_signal.aim_at(pid)
        self.supervisor.watch(pid, on_exit)
        return pid

    def spawn_with_socket(
        self, argv: list[str], environment: Environment, pipes: Pipes, on_exit: OnExit
    ) -> tuple[int, int]:
        """Returns the child's id, and our end of the socket that is its descriptor 3."""
        import socket

        ours, theirs = socket.socketpair()
        with ours, theirs:
            return self.spawn(argv, environment, pipes, on_exit, theirs.fileno()), ours.detach()

    def _find(self, name: str) -> str:
        """Search PATH. Left to libc, each folder would cost a failed exec."""
        for folder in self._path:
            if os.access(folder + name, os.X_OK):
                return self.programs.setdefault(name, folder + name)
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)


def _restoring(asked: dict[str, str], environment: Environment) -> str:
    """Shell text that undoes what the file in BASH_ENV does to these variables.

    Their values go into the `environment` a second time, since anybody can read a process's arguments.
    """
    text = ""
    for name in asked:
        if name.isascii() and name.isidentifier():
            environment[b"_pwflow_" + name.encode()] = environment[name.encode()]
            text += f'[ "${{{name}-}}" = "$_pwflow_{name}" ] || export {name}="$_pwflow_{name}"; unset _pwflow_{name}; '
    return text


_INHERITED_AS = 47  # clear of the numbers that scripts name, and of those that bash hands out from 10 up and 63 down
_F_SETSIG = 10


class _DeathSignal:
    """Has Linux itself kill a process group when the worker dies, in case the watchdog dies with it.

    Only the worker holds the write end of a pipe, and never writes. Each task inherits a read end that is set to signal
    the task's group on any event, with SIGKILL in place of SIGIO. The only event is the worker's end. An instance
    serves one group at a time, and does nothing on other systems.
    """

    def __init__(self, read_fd: int) -> None:
        self.file_actions: list[tuple[int, int, int]] = []
        try:
            # Opened anew, since duplicates would share the group that they signal.
            self._fd = os.open(f"/proc/self/fd/{read_fd}", os.O_RDONLY)
            fcntl.fcntl(self._fd, _F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(self._fd, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            return
        self.file_actions.append((os.POSIX_SPAWN_DUP2, self._fd, _INHERITED_AS))

    def aim_at(self, group: int) -> None:
        if self.file_actions:
            try:
                fcntl.fcntl(self._fd, fcntl.F_SETOWN, -group)
            except OSError:
                pass  # the group has ended already


_LINE_LIMIT = 1 << 20
_TAIL = 4096


class Relay:
    """Sends tasks' output to the master, no faster than that can show it.

    While the window is full no pipe is read, so a task that prints has to wait.
    """

    def __init__(self, loop: Loop, send: Callable[[TaskOutput], object]) -> None:
        self._loop = loop
        self._send = send
        self._spare: list[Pipes] = []
        self._readers: dict[int, Callable[[], object]] = {}
        self._reading = True
        self.uncredited = 0  # the bytes sent that the master has not yet shown

    def take(self) -> Pipes:
        return self._spare.pop() if self._spare else Pipes(self)

    def give_back(self, pipes: Pipes) -> None:
        self._spare.append(pipes)

    def watch(self, fd: int, reader: Callable[[], object]) -> None:
        self._readers[fd] = reader
        if self._reading:
            self._loop.on_readable(fd, reader)

    def forward(self, attempt: int, stream: Stream, data: bytes | bytearray, offset: int | None = None) -> None:
        text = b2a_base64(data, newline=False).decode("ascii")
        message: TaskOutput = {"op": "output", "id": attempt, "stream": stream, "data": text}
        self._send(message if offset is None else {**message, "offset": offset})
        self.credit(-len(data) - PIECE_COST)

    def credit(self, size: int) -> None:
        self.uncredited -= size
        if self._reading != (self.uncredited < OUTPUT_WINDOW):
            self._reading = not self._reading
            for fd, reader in self._readers.items():
                self._loop.on_readable(fd, reader if self._reading else None)


class Pipes:
    """A standard output and error, read in whole lines. Attempts reuse them, which spares a dozen system calls each."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._pipes: dict[Stream, tuple[int, int]] = {1: os.pipe(), 2: os.pipe()}
        self._partial = {1: bytearray(), 2: bytearray()}
        self._overlong: set[int] = set()
        self._tail = b""
        self._unread = select.poll()
        self.attempt = 0
        self.log: str | None = None
        """A file that takes the place of both pipes for this attempt."""
        self.file_actions = [(os.POSIX_SPAWN_DUP2, pipe[1], stream) for stream, pipe in self._pipes.items()]
        for stream, (read_fd, _) in self._pipes.items():
            os.set_blocking(read_fd, False)
            self._unread.register(read_fd, select.POLLIN)
            relay.watch(read_fd, partial(self._read, stream, 65536))

    def _read(self, stream: Stream, size: int) -> None:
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

    def _forward(self, stream: Stream) -> None:
        self._relay.forward(self.attempt, stream, self._partial[stream])
        self._partial[stream].clear()

    def finish(self) -> str:
        """Forward what is left, and return the end of all that the attempt printed."""
        self.log = None
        for stream in self._pipes if self._unread.poll(0) else ():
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
