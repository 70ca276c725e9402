"""One launched worker or gateway: its process, the handshake through login noise, and the cause of its end."""

from __future__ import annotations

import os
import signal
from time import monotonic

from pwflow.remote.channel import Channel
from pwflow.remote.payload import MARKER
from pwflow.remote.protocol import UPWARD_LIMIT

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.loop import Loop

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
