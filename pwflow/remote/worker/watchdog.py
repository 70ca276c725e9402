"""The worker's parent. It pauses the tasks when the lease runs out, and kills them when the worker dies.

It touches no shared file system and does nothing else, so it acts even when the worker is stuck or stopped.
"""

from __future__ import annotations

import fcntl
import os
import select
import signal
from time import monotonic

from pwflow.remote import processes
from pwflow.remote.machine import job_id
from pwflow.remote.wire.protocol import ABANDON_SECONDS, LEASE_BEATS, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from pwflow.remote.wire.protocol import Message


_STAMP_SIZE = 24
_LONGEST_PAUSE = 5.0
_JANITOR_PATIENCE = 30.0
_ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)
_NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


class Guardian:
    """The worker's side: forks, and returns only in the child. `fd` turns readable if the parent dies."""

    def __init__(self, mark: str, read_fd: int, write_fd: int) -> None:
        leases, self._leases = os.pipe()
        self.fd, alive = os.pipe()
        containers, removing = os.pipe()
        folders, self.folder_janitor_fd = os.pipe()
        """While a process holds this, the guardian stays: with its end, Slurm kills whatever is left."""
        worker = os.fork()
        if worker:
            for fd in (self._leases, self.fd, removing, self.folder_janitor_fd):
                os.close(fd)
            if _guard(worker, mark, leases, read_fd) != 0:
                _clear_up_after(worker, mark, containers, write_fd)
            _outlast(containers)
            _outlast(folders)
            os._exit(0)
        for fd in (leases, alive, containers, folders):
            os.close(fd)
        self.container_janitor_fds = removing, write_fd
        """While a process holds these, the master hears neither that the tasks are gone nor that the worker is."""
        os.set_blocking(self._leases, False)
        os.setsid()

    def extend_lease(self, until: float) -> None:
        try:
            os.write(self._leases, b"%*.3f" % (_STAMP_SIZE, until))
        except OSError:
            pass


def _guard(worker: int, mark: str, leases: int, read_fd: int) -> int:
    """Returns the worker's wait status."""
    for number in _ENDINGS:
        signal.signal(number, lambda *_: processes.send([worker], signal.SIGKILL))
    if job_id():  # these are how a scheduler gives notice, and the tasks may use what time is left
        for number in _NOTICES:
            signal.signal(number, lambda *_: processes.send([worker], signal.SIGTERM))
    until = None
    paused: set[int] = set()
    while True:
        if select.select([leases], [], [], None if until is None else _until_next_look(until))[0]:
            data = os.read(leases, _STAMP_SIZE * 100)
            if not data:
                break
            until = float(data[-_STAMP_SIZE:])
            if until > monotonic():
                processes.send(paused, signal.SIGCONT)
                paused.clear()
        elif until is not None:
            _pause(worker, mark, paused)
            if _is_closed(read_fd) or monotonic() > until + ABANDON_SECONDS:
                processes.send([worker], signal.SIGKILL)
                break  # a task that was paused before its `exec` would keep the pipe open
    status = os.waitpid(worker, 0)[1]
    for number in {*_ENDINGS, *_NOTICES}:
        signal.signal(number, signal.SIG_IGN)  # the worker's id may go to another process now
    return status


def _outlast(janitors: int) -> bool:
    """Whether all who held the other end of this pipe have ended in time."""
    return bool(select.select([janitors], [], [], _JANITOR_PATIENCE)[0])


def _clear_up_after(worker: int, mark: str, containers: int, write_fd: int) -> None:
    # An engine's daemon may start a container after the sweep, if it was asked to before.
    if processes.sweep([mark], worker) and _outlast(containers):
        try:
            os.write(write_fd, encode({"op": "swept"}))
        except OSError:
            pass
    from pwflow.remote.worker.member import clear_folders

    clear_folders(mark)


def _until_next_look(until: float) -> float:
    """It looks again and again once the lease is out: a worker that was held up may still start what it had begun."""
    left = until - monotonic()
    return left if left > 0 else min(0.01 - left / 4, _LONGEST_PAUSE)


def _is_closed(connection: int) -> bool:
    poller = select.poll()
    poller.register(connection, getattr(select, "POLLRDHUP", 0))  # a pipe's hang-up is reported unasked
    return bool(poller.poll(0))


def _pause(worker: int, mark: str, paused: set[int]) -> None:
    while True:  # again, for children that were forked meanwhile
        running = set(processes.find(mark, session=worker)) - paused - {worker}
        if not running:
            return
        processes.send(running, signal.SIGSTOP)
        paused |= running


# A worker's leave to act. It lasts a few beats from the *sending* of a beat that the master has echoed.
#
# So an echo that was held up on its way extends nothing, and the master, which counts from when it *received* that
# beat, always waits longer than the lease. No two clocks have to agree.


class Lease:
    def __init__(self, heartbeat: float, send: Callable[[Message], object]) -> None:
        self._length = LEASE_BEATS * heartbeat
        self._send = send
        self._last_sent = self._last_echoed = self.until = monotonic()
        self._lapsed_for = 0.0

    @property
    def is_held(self) -> bool:
        return monotonic() < self.until

    def beat(self) -> None:
        self._last_sent = monotonic()
        self._send({"op": "beat", "at": self._last_sent})

    def echoed(self, sent_at: float) -> None:
        now = monotonic()
        if sent_at + self._length > now:
            self._lapsed_for += max(0.0, now - self.until)
            self._last_echoed = sent_at
            self.until = sent_at + self._length
        elif sent_at == self._last_sent:
            self.beat()

    def working_time(self) -> float:
        """A clock that stands still while tasks are paused."""
        return min(monotonic(), self.until) - self._lapsed_for

    def held(self) -> Iterator[None]:
        """Yields until the lease is held."""
        while monotonic() >= self.until:
            yield

    def renewed(self) -> Iterator[None]:
        """Yields until the master has answered anew: the clock of a host that was frozen may have stood still."""
        self.beat()
        asked = self._last_sent
        while self._last_echoed < asked or not self.is_held:
            yield


# Has Linux itself kill the tasks when their worker dies, for the case that the guardian dies with it.
#
# Only the worker holds the write end of a pipe, and nothing is ever written. Each task inherits a read end that is set
# to signal the task's process group on any news, with SIGKILL in place of SIGIO. The only news is the worker's end.


_INHERITED_AS = 47  # clear of the numbers that scripts name, and of those that bash hands out from 10 up and 63 down
_F_SETSIG = 10


class Lifeline:
    """It serves one process group at a time, and does nothing on other systems."""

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

    def tie(self, group: int) -> None:
        if self.file_actions:
            try:
                fcntl.fcntl(self._fd, fcntl.F_SETOWN, -group)
            except OSError:
                pass  # it has ended already
