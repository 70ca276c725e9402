"""A branch launches workers and carries their lines. One lives in the master, and one on each gateway.

Logins overlap up to a cap, time out, and are tried again while a busy server turns them away.
"""

from __future__ import annotations

import os
import signal
from collections import deque
from time import monotonic

from pwflow.remote.wire.payload import MARKER
from pwflow.remote.wire.protocol import UPWARD_LIMIT, Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.wire.loop import Loop, Timer


# One launched worker or gateway: its process, the handshake through login noise, and the cause of its end.


_KEPT_TEXT = 2000
_EXIT_PATIENCE = 2.0
_SRUN_NOISE = "srun: cluster configuration lacks support for cpu binding"


class Link(Channel):
    """`on_end(cause)` is called once, when the process is gone. Raises OSError if it cannot be started."""

    def __init__(
        self,
        loop: Loop,
        argv: list[str],
        payload: bytes | None,
        greeting: bytes,
        on_line: Callable[[bytes], object],
        on_end: Callable[[str], object],
    ) -> None:
        pipes = [os.pipe() for _ in range(3)]
        ours, theirs = [pipes[0][1], pipes[1][0], pipes[2][0]], [pipes[0][0], pipes[1][1], pipes[2][1]]
        try:
            self._pid = _spawn(argv, theirs)
        except OSError:
            for fd in ours:
                os.close(fd)
            raise
        finally:
            for fd in theirs:
                os.close(fd)
        super().__init__(loop, ours[1], ours[0], UPWARD_LIMIT, on_line, self._closed_by_peer)
        self._report_end = on_end
        self._is_login = not {"srun", "mpirun"} & set(argv)
        self._errors_fd = ours[2]
        self._errors = self._noise = b""
        self._cause: str | None = None
        self._at_marker = None if payload is None else payload + greeting
        os.set_blocking(self._errors_fd, False)
        loop.on_readable(self._errors_fd, self._read_errors)
        if payload is None:
            self.send(greeting)

    def receive(self, data: bytes) -> None:
        if self._at_marker is not None and data:
            noise, marker, data = (self._noise + data).partition(MARKER)
            self._noise = noise[-_KEPT_TEXT:]
            if marker:
                self.send(self._at_marker)
                self._at_marker = None
                self._errors = self._noise = b""
            if not data:
                return
        super().receive(data)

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
            self._closed_by_peer(cause)

    def _closed_by_peer(self, problem: str | None) -> None:
        self._cause = problem
        if problem:
            self._signal(signal.SIGTERM)
        self._reap(monotonic() + _EXIT_PATIENCE, 0.0005)

    def _signal(self, number: int) -> None:
        try:
            os.killpg(self._pid, number)
        except OSError:
            pass

    def _reap(self, deadline: float, pause: float) -> None:
        try:
            pid, status = os.waitpid(self._pid, os.WNOHANG)
        except ChildProcessError:  # the program that embeds us ignores SIGCHLD
            pid, status = self._pid, 0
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
        self._report_end(self._explain(status))

    def _explain(self, status: int) -> str:
        text = (self._errors.strip() or self._noise).decode("utf-8", "replace")
        # After a jump host's key is refused, each later ssh reports a closed connection, as if a server were busy.
        text = "".join(text.partition("Host key verification failed.")[:2])
        text = text.replace(_SRUN_NOISE, "")
        lines = ["".join(filter(str.isprintable, line)).strip()[-300:] for line in text.splitlines()]
        said = "; ".join([line for line in lines if line.strip("-")][-3 if self._is_login else -6 :])
        if self._cause:
            return f"{self._cause} ({said})" if said else self._cause
        if os.WIFSIGNALED(status):
            return said or f"the connection was ended by signal {os.WTERMSIG(status)}"
        # Only ssh has a status of its own. srun and mpirun fail with 1, and say why.
        is_pythons = os.WEXITSTATUS(status) != 255 if self._is_login else "exec: " in text
        if self._at_marker is not None and is_pythons:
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
_TRIES = 12
_SLOW_LOGIN = 5.0
_MIN_LAUNCHES = 8


class _Launch:
    def __init__(self, number: int, argv: list[str], payload: bytes | None, greeting: bytes) -> None:
        self.number = number
        self.argv = argv
        self.payload = payload
        self.greeting = greeting
        self.link: Link | None = None
        self.answered = False
        self.tries = 0
        self.timers: list[Timer] = []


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
        self._waiting: deque[_Launch] = deque()
        self._logging_in: set[int] = set()
        self.open: dict[int, _Launch] = {}

    def launch(self, number: int, argv: list[str], payload: bytes | None, greeting: bytes) -> None:
        self.open[number] = launch = _Launch(number, argv, payload, greeting)
        self._waiting.append(launch)
        self._loop.post(self._start_waiting)

    def send(self, number: int, data: bytes) -> None:
        launch = self.open.get(number)
        if launch and launch.link:
            launch.link.send(data)

    def backlog(self, number: int) -> int:
        launch = self.open.get(number)
        return launch.link.backlog if launch and launch.link else 0

    def pause(self, number: int, paused: bool) -> None:
        launch = self.open.get(number)
        if launch and launch.link:
            launch.link.pause(paused)

    def drop(self, number: int, cause: str) -> None:
        launch = self.open.get(number)
        if launch:
            launch.tries = _TRIES
            if launch.link:
                launch.link.drop(cause)
            else:
                self._ended(launch, cause)

    def _start_waiting(self) -> None:
        while self._waiting and len(self._logging_in) < self._cap:
            launch = self._waiting.popleft()
            if launch.number in self.open:
                self._logging_in.add(launch.number)
                self._start(launch)

    def _start(self, launch: _Launch) -> None:
        launch.tries += 1
        try:
            launch.link = Link(
                self._loop,
                launch.argv,
                launch.payload,
                launch.greeting,
                lambda line: self._heard(launch, line),
                lambda cause: self._ended(launch, cause),
            )
        except OSError as error:
            self._ended(launch, f"cannot run {launch.argv[0]}: {error.strerror}")
            return
        late = f"no answer within {self._timeout:g} s"
        launch.timers = [
            self._loop.call_later(self._timeout, lambda: self.drop(launch.number, late)),
            # Hosts that never answer must not keep the others waiting for their turn.
            self._loop.call_later(_SLOW_LOGIN, lambda: self._make_room(launch)),
        ]

    def _make_room(self, launch: _Launch) -> None:
        self._logging_in.discard(launch.number)
        if self._waiting:
            self._loop.post(self._start_waiting)

    def _heard(self, launch: _Launch, line: bytes) -> None:
        if not launch.answered:
            launch.answered = True
            for timer in launch.timers:
                timer.cancel()
            self._make_room(launch)
        self._on_line(launch.number, line)

    def _ended(self, launch: _Launch, cause: str) -> None:
        launch.link = None
        for timer in launch.timers:
            timer.cancel()
        if not launch.answered and launch.tries < _TRIES and any(sign in cause for sign in _TURNED_AWAY):
            if self._cap > _MIN_LAUNCHES:
                self._cap -= 1
            pause = min(0.1 * 1.5**launch.tries, 2.0) * (0.5 + os.urandom(1)[0] / 255)
            launch.timers = [self._loop.call_later(pause, lambda: self._start(launch))]
            return
        del self.open[launch.number]
        self._make_room(launch)
        self._on_end(launch.number, cause)
