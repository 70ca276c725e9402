"""Fencing: a worker's lease, and the watchdog that enforces it.

The watchdog is the worker's parent. It pauses the tasks when the lease runs out, and kills them when the worker dies.
It touches no shared file system and does nothing else, so it acts even when the worker is stuck or stopped.
"""

from __future__ import annotations

import os
import select
import signal
from contextlib import suppress
from time import monotonic

from pwflow.remote import processes
from pwflow.remote.machine import POD, job_id, memory_kills
from pwflow.remote.wire.protocol import ABANDON_SECONDS, LEASE_BEATS, encode

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from pwflow.remote.wire.messages import Heartbeat, Swept

JOB_NOTICES = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)  # a batch system's warnings that a job is about to end
_TIME_SIZE = 24  # the bytes in which the worker writes the end of its lease
_LONGEST_PAUSE = 5.0
_EXIT_PATIENCE = 5.0
_CLEANUP_PATIENCE = 30.0
_POD_PATIENCE = 40.0  # a pod lasts as long as its worker, and holds what others may be waiting for
_ENDINGS = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


class Lease:
    """A worker's permission to act. It lasts a few beats from the *sending* of a beat that the master has echoed.

    So an echo that was held up on its way extends nothing, and the master, which counts from when it *received* that
    beat, always waits longer than the lease. No two clocks have to agree.
    """

    def __init__(self, heartbeat: float, send: Callable[[Heartbeat], object]) -> None:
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


class Watchdog:
    """Making one forks, and returns only in the child, which is the worker. `fd` turns readable if the parent dies."""

    def __init__(self, mark: str, read_fd: int, write_fd: int) -> None:
        leases, self._leases = os.pipe()
        self.fd, alive = os.pipe()
        containers, removing = os.pipe()
        folders, self.folder_cleanup_fd = os.pipe()
        """While a process holds this, the watchdog stays: with its end, Slurm kills whatever is left."""
        worker = os.fork()
        if worker:
            for fd in (self._leases, self.fd, removing, self.folder_cleanup_fd):
                os.close(fd)
            kills = memory_kills() if POD in os.environ else None  # a pod's limit covers its worker too
            if status := _watch(worker, mark, leases, read_fd):
                swept: Swept = {"op": "swept"}
                if status == signal.SIGKILL and kills is not None and kills != memory_kills():
                    swept["cause"] = "its worker was killed, most likely since its pod used too much memory"
                _clear_up_after(worker, mark, containers, write_fd, swept)
            _await_cleanup(containers)
            _await_cleanup(folders)
            os._exit(0)
        for fd in (leases, alive, containers, folders):
            os.close(fd)
        self.container_cleanup_fds = removing, write_fd
        """While a process holds these, the master hears neither that the tasks are gone nor that the worker is."""
        os.set_blocking(self._leases, False)
        os.setsid()

    def extend_lease(self, until: float) -> None:
        with suppress(OSError):
            os.write(self._leases, b"%*.3f" % (_TIME_SIZE, until))


def _watch(worker: int, mark: str, leases: int, read_fd: int) -> int:
    """The watchdog's loop, which lasts as long as the worker. Returns the worker's wait status."""
    for number in _ENDINGS:
        signal.signal(number, lambda *_: processes.send([worker], signal.SIGKILL))
    if job_id():  # the tasks may use what time is left after a notice
        for number in JOB_NOTICES:
            signal.signal(number, lambda *_: processes.send([worker], signal.SIGTERM))
    until = None
    silence = 0.0  # the time that this process has watched the tasks stand paused, so not while its job was suspended
    paused: set[int] = set()
    while True:
        wait = None if until is None else _until_next_look(until)
        if select.select([leases], [], [], wait)[0]:
            data = os.read(leases, _TIME_SIZE * 100)
            if not data:
                break
            until = float(data[-_TIME_SIZE:])
            if until > monotonic():
                processes.send(paused, signal.SIGCONT)
                paused.clear()
                silence = 0.0
        elif wait is not None:
            _pause(worker, mark, paused)
            silence += wait
            if _is_closed(read_fd) or silence > (_POD_PATIENCE if POD in os.environ else ABANDON_SECONDS):
                if not processes.HAS_PROC:  # only the worker can find its tasks, and it may be about to kill them
                    select.select([leases], [], [], _EXIT_PATIENCE)
                processes.send([worker], signal.SIGKILL)
                break  # a task that was paused before its `exec` would keep the pipe open
    status = os.waitpid(worker, 0)[1]
    for number in {*_ENDINGS, *JOB_NOTICES}:
        signal.signal(number, signal.SIG_IGN)  # the worker's id may go to another process now
    return status


def _await_cleanup(pipe: int) -> bool:
    """Whether all the clean-up processes that hold the other end of this pipe have ended in time."""
    return bool(select.select([pipe], [], [], _CLEANUP_PATIENCE)[0])


def _clear_up_after(worker: int, mark: str, containers: int, write_fd: int, swept: Swept) -> None:
    # An engine's daemon may start a container after the sweep, if it was asked to before.
    if processes.sweep([mark], worker) and _await_cleanup(containers):
        with suppress(OSError):
            os.write(write_fd, encode(swept))
    from pwflow.remote.worker.member import clear_folders

    clear_folders(mark)


def _until_next_look(until: float) -> float:
    """The watchdog keeps looking once the lease is out: a worker that was held up may still start a process."""
    left = until - monotonic()
    return left if left > 0 else min(0.01 - left / 4, _LONGEST_PAUSE)


def _is_closed(connection: int) -> bool:
    poller = select.poll()
    poller.register(connection, getattr(select, "POLLRDHUP", 0))  # a pipe's hang-up is reported unasked
    return bool(poller.poll(0))


def _pause(worker: int, mark: str, paused: set[int]) -> None:
    while running := set(processes.find(mark, session=worker)) - paused - {worker}:  # some may have forked meanwhile
        processes.send(running, signal.SIGSTOP)
        paused |= running
