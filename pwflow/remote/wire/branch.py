"""Launches workers and carries their lines.

A Link is one launched process. A Branch makes many: its logins overlap up to a cap, time out, and are tried again while
a busy server turns them away. The master has a Branch of its own, and a Gateway process runs one on another machine.
"""

from __future__ import annotations

import os
import signal
from collections import deque
from contextlib import suppress
from functools import partial
from time import monotonic

from pwflow.remote.machine import TOO_FEW_PROCESSES, raise_file_limit
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.payload import MARKER, part_asked_for, received_payload
from pwflow.remote.wire.protocol import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.wire.loop import Timer
    from pwflow.remote.wire.messages import FromGateway, GatewaySetup, ToGateway

    OnLine = Callable[[bytes], object]
    OnEnd = Callable[[str], object]

_KEPT_TEXT = 2000
_EXIT_PATIENCE = 2.0
_SRUN_NOISE = "srun: cluster configuration lacks support for cpu binding"


class Link(Channel):
    """The channel to a launched worker or gateway, with its handshake through login noise and the cause of its end."""

    pid = 0  # 0 while there is no process

    def __init__(
        self, loop: Loop, argv: list[str], payload: bytes | None, greeting: bytes, on_line: OnLine, on_end: OnEnd
    ) -> None:
        super().__init__(loop, -1, -1, protocol.UPWARD_LIMIT, on_line, self._on_closed)
        self.argv = argv
        self._payload = payload
        self._greeting = greeting
        self._report_end = on_end

    def start(self) -> None:
        """Raises OSError. Otherwise `on_end(cause)` follows when the process is gone, and the link may start anew."""
        pipes = [os.pipe() for _ in range(3)]
        ours, theirs = [pipes[0][1], pipes[1][0], pipes[2][0]], [pipes[0][0], pipes[1][1], pipes[2][1]]
        try:
            self.pid = _spawn(self.argv, theirs)
        except OSError:
            for fd in ours:
                os.close(fd)
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        self._open(ours[1], ours[0])
        self._errors_fd = ours[2]
        self._errors = self._noise = b""
        self._cause: str | None = None
        os.set_blocking(self._errors_fd, False)
        self._loop.on_readable(self._errors_fd, self._read_errors)
        if self._payload is None:
            self.send(self._greeting)
        else:
            self._filter = partial(self._await_marker, self._payload)

    def _await_marker(self, payload: bytes, data: bytes) -> bytes:
        noise, marker, rest = (self._noise + data).partition(MARKER)
        self._noise = noise[-_KEPT_TEXT:]
        if marker:
            self.send(part_asked_for(payload, noise) + self._greeting)
            self._filter = None
            self._errors = self._noise = b""
        return rest

    def _read_errors(self) -> bool:
        try:
            data = os.read(self._errors_fd, 65536)
        except BlockingIOError:
            return False
        if not data:
            self._loop.on_readable(self._errors_fd, None)
        self._errors = (self._errors + data)[-_KEPT_TEXT:]
        return bool(data)

    def drop(self, cause: str) -> None:
        if not self.closed:
            self.close()
            self._on_closed(cause)

    def _on_closed(self, problem: str | None) -> None:
        self._cause = problem
        if problem:
            self._signal(signal.SIGTERM)
        self._reap(monotonic() + _EXIT_PATIENCE, 0.0005)

    def _signal(self, number: int) -> None:
        with suppress(OSError):
            os.killpg(self.pid, number)

    def _reap(self, deadline: float, pause: float) -> None:
        try:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
        except ChildProcessError:  # the program that embeds us ignores SIGCHLD
            pid, status = self.pid, 0
        if not pid:
            if monotonic() > deadline:
                self._signal(signal.SIGKILL)
            self._loop.call_later(pause, lambda: self._reap(deadline, min(pause * 2, 0.1)))
            return
        for _ in range(16):
            if not self._read_errors():
                break
        self._loop.on_readable(self._errors_fd, None)
        os.close(self._errors_fd)
        self.pid = 0
        self._report_end(self._explain(status))

    def _explain(self, status: int) -> str:
        is_login = not {"srun", "qrsh", "mpirun"} & set(self.argv)
        text = (self._errors.strip() or self._noise).decode("utf-8", "replace")
        # After a jump host's key is refused, each later ssh reports a closed connection, as if a server were busy.
        text = "".join(text.partition("Host key verification failed.")[:2])
        text = text.replace(_SRUN_NOISE, "")
        lines = ["".join(filter(str.isprintable, line)).strip()[-300:] for line in text.splitlines()]
        said = "; ".join([line for line in lines if line.strip("-")][-3 if is_login else -6 :])
        if self._cause:
            return f"{self._cause} ({said})" if said else self._cause
        if os.WIFSIGNALED(status):
            return said or f"the connection was ended by signal {os.WTERMSIG(status)}"
        # Only ssh has a status of its own. Other launchers fail with 1, and say why.
        is_from_python = os.WEXITSTATUS(status) != 255 if is_login else "exec: " in text
        if self._filter and is_from_python:
            if "-X is reserved" in text:
                said = "it is Python 2, and pwflow needs 3.8 or later"
            return f"Python did not start there: {said or 'the login ended'} (`python:` in the hosts file names it)"
        return said or "the connection closed"


def _spawn(argv: list[str], streams: list[int]) -> int:
    """A session of its own keeps the terminal's Ctrl-C and Ctrl-Z from cutting the connection."""
    actions = [(os.POSIX_SPAWN_DUP2, fd, number) for number, fd in enumerate(streams)]
    try:
        return os.posix_spawnp(argv[0], argv, os.environ, file_actions=actions, setsid=True)
    except NotImplementedError:  # a Python that was built for an old libc, as conda's are
        import subprocess

        process = subprocess.Popen(argv, stdin=streams[0], stdout=streams[1], stderr=streams[2], start_new_session=True)
        process.returncode = 0  # so that subprocess leaves the reaping to us
        return process.pid


_TURNED_AWAY = ("exchange_identification", "Connection reset", "Connection closed by", "protocol banner")
_CONTROLLER_IS_BUSY = ("Socket timed out", "Unable to contact slurm controller", "failed receiving gdi")
_TRIES = 12
_SLOW_LOGIN = 5.0
_MIN_LAUNCHES = 8


class _LinkState:
    def __init__(self, number: int, link: Link) -> None:
        self.number = number
        self.link = link
        self.tries = 0
        self.timers: list[Timer] = []

    def cancel_timers(self) -> None:
        for timer in self.timers:
            timer.cancel()


class Branch:
    """Each launch is known by its number, and ends with exactly one call of `on_end(number, cause)`."""

    def __init__(
        self,
        loop: Loop,
        launches: int,
        timeout: float,
        on_line: Callable[[int, bytes], object],
        on_end: Callable[[int, str], object],
    ) -> None:
        self._loop = loop
        self._cap = launches
        self._timeout = timeout
        self._on_line = on_line
        self._on_end = on_end
        self._waiting: deque[_LinkState] = deque()
        self._logging_in: set[int] = set()
        self.open: dict[int, _LinkState] = {}

    def launch(self, number: int, argv: list[str], payload: bytes | None, greeting: bytes) -> Link:
        """Send on the link only after its first line, since a login that is tried again starts afresh."""
        on_first_line, on_end = partial(self._on_first_line, number), partial(self._on_link_end, number)
        link = Link(self._loop, argv, payload, greeting, on_first_line, on_end)
        launch = self.open[number] = _LinkState(number, link)
        self._waiting.append(launch)
        self._loop.post(self._start_waiting)
        return launch.link

    def drop(self, number: int, cause: str) -> None:
        if launch := self.open.get(number):
            launch.tries = _TRIES
            if launch.link.pid:
                launch.link.drop(cause)
            else:
                self._on_link_end(number, cause)

    def _start_waiting(self) -> None:
        while self._waiting and len(self._logging_in) < self._cap:
            launch = self._waiting.popleft()
            if launch.number in self.open:
                self._logging_in.add(launch.number)
                self._start(launch)

    def _start(self, launch: _LinkState) -> None:
        launch.tries += 1
        try:
            launch.link.start()
        except OSError as error:
            cause = TOO_FEW_PROCESSES if isinstance(error, BlockingIOError) else error.strerror
            self._on_link_end(launch.number, f"cannot run {launch.link.argv[0]}: {cause}")
            return
        late = f"no answer within {self._timeout:g} s"
        launch.timers = [
            self._loop.call_later(self._timeout, lambda: self.drop(launch.number, late)),
            # Hosts that never answer must not keep the others waiting for their turn.
            self._loop.call_later(_SLOW_LOGIN, lambda: self._make_room(launch.number)),
        ]

    def _make_room(self, number: int) -> None:
        self._logging_in.discard(number)
        if self._waiting:
            self._loop.post(self._start_waiting)

    def _on_first_line(self, number: int, line: bytes) -> None:
        launch = self.open[number]
        launch.tries = _TRIES  # a process that has answered is not started again
        launch.cancel_timers()
        self._make_room(number)
        launch.link.on_line = partial(self._on_line, number)  # later lines cost no call here
        self._on_line(number, line)

    def _on_link_end(self, number: int, cause: str) -> None:
        launch = self.open[number]
        launch.cancel_timers()
        if launch.tries < _TRIES and any(sign in cause for sign in _TURNED_AWAY + _CONTROLLER_IS_BUSY):
            if self._cap > _MIN_LAUNCHES:
                self._cap -= 1
            pause = min(0.1 * 1.5**launch.tries, 2.0) * (0.5 + os.urandom(1)[0] / 255)
            launch.timers = [self._loop.call_later(pause, lambda: self._start(launch))]
            return
        del self.open[number]
        self._make_room(number)
        self._on_end(number, cause)


_MOST_UNSENT = 1 << 20
_ECHO = protocol.encode({"op": "echo"})[:-2]


class Gateway:
    """Runs the launch commands that the master sends, and relays the workers' lines unread.

    Its memory is bounded: a worker that sends faster than the master reads has to wait.
    """

    _branch: Branch

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._heard_at = monotonic()
        self._paused: set[Link] = set()
        self._echoed_at: dict[int, float] = {}
        read_fd, write_fd = protocol.take_standard_streams()
        self._master = Channel(loop, read_fd, write_fd, protocol.DOWNWARD_LIMIT, self._from_master, self._end)

    def _from_master(self, line: bytes) -> None:
        self._heard_at = monotonic()
        number, _, rest = line.partition(b" ")
        if number != b"0":
            self._pass_down(int(number), rest)
            return
        message: ToGateway = protocol.decode(rest)
        if message["op"] == "setup":
            self._set_up(message)
        elif message["op"] == "launch":
            greeting = message["greeting"].encode("ascii")
            self._branch.launch(message["number"], message["argv"], received_payload(), greeting)
        elif message["op"] == "drop":
            self._branch.drop(message["number"], message["cause"])

    def _pass_down(self, number: int, line: bytes) -> None:
        if number not in self._branch.open:
            return
        link = self._branch.open[number].link
        if line.startswith(_ECHO) and link.backlog > _MOST_UNSENT:
            # The master cannot see that this worker sends beats but reads nothing.
            if monotonic() - self._echoed_at.get(number, 0.0) < self._heartbeat / 2:
                return
            self._echoed_at[number] = monotonic()
        link.send(line + b"\n")

    def _set_up(self, message: GatewaySetup) -> None:
        self._heartbeat = message["heartbeat"]
        with suppress(OSError):  # only relative paths among the ssh options need it, and ssh will name those
            os.chdir(message["workdir"])
        self._branch = Branch(self._loop, message["launches"], message["timeout"], self._relay, self._report_end)
        self._beat()

    def _beat(self) -> None:
        if monotonic() - self._heard_at > protocol.ABANDON_SECONDS + protocol.LOST_BEATS * self._heartbeat:
            self._end(None)
        self._tell_master({"op": "beat"})
        self._loop.call_later(self._heartbeat, self._beat)

    def _relay(self, number: int, line: bytes) -> None:
        self._master.send(b"%d %s\n" % (number, line))
        if self._master.backlog > _MOST_UNSENT and (link := self._branch.open[number].link) not in self._paused:
            self._paused.add(link)
            link.pause(True)

    def turn(self) -> None:
        while self._paused and self._master.backlog < _MOST_UNSENT // 2:
            self._paused.pop().pause(False)
        self._loop.turn(0.05 if self._paused else 60.0)  # the turn's own flush may make the room

    def _report_end(self, number: int, cause: str) -> None:
        self._echoed_at.pop(number, None)
        self._tell_master({"op": "closed", "number": number, "cause": cause})

    def _tell_master(self, message: FromGateway) -> None:
        self._master.send(b"0 " + protocol.encode(message))

    def _end(self, problem: str | None) -> None:
        if hasattr(self, "_branch"):
            for number in list(self._branch.open):
                self._branch.drop(number, "the master is gone")
        protocol.exit_with(problem, 0)


def main() -> None:
    raise_file_limit()
    gateway = Gateway(Loop())
    while True:
        gateway.turn()
