"""Which runs are going in a folder, and whose turn it is to write its journal. It needs no `flock`, and leaves no stale
lock for anyone to remove by hand.

Each run keeps a lock file. One on this machine is judged by its process, and one elsewhere by the mtime of that file,
which it keeps touching. For a turn, a run puts down a second file and then lists the others, so of two that race at
least one sees the other. A run that is alone keeps its turn.
"""

from __future__ import annotations

import _thread
import errno
import json
import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, TypedDict, cast

from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.remote.files.requests import is_own_request, put_request
from pwflow.remote.wire.protocol import LOST_BEATS

VERSION = 2  # the owner of a lock of format 1 takes no turns
_LOCK, _TURN, _CANCEL = "lock.", "turn.", "cancel."
CLOCK_SLACK = 60
_COARSE_TICK = 2.0
_LEAST_BEATS = 2
_LOOK_EVERY = 0.25
_QUIET_WAIT = 2.0


class LockOwner(TypedDict):
    """What a lock file says of its writer."""

    format: int
    host: str
    machine: str
    pid: int
    born: str | None
    since: float
    heartbeat: float


def machine_id() -> str:
    """Text that is the same for two processes only if they see the same process ids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()} {os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.uname().nodename


class Pulse:
    """Watches a file that a process on some machine touches at each heartbeat. Its methods raise OSError."""

    has_beaten = False

    def __init__(self, path: str, heartbeat: float, now: float) -> None:
        """`now` is by the file server's clock, if that is known."""
        self._path = path
        self._touched = self._mtime()
        tick = 0 if self._touched % 1_000_000_000 else _COARSE_TICK  # some mounts show only whole seconds
        self._patience = LOST_BEATS * heartbeat + tick
        self._silent_since = time.monotonic() - max(0.0, now - self._touched / 1e9)
        # Where each host stamps files by its own clock, a living owner can look long silent. So it is always watched.
        self._watched_until = time.monotonic() + _LEAST_BEATS * heartbeat + tick

    def _mtime(self) -> int:
        with _opened(self._path) as file:  # opening it makes NFS ask anew
            return os.fstat(file.fileno()).st_mtime_ns

    @property
    def silence(self) -> float:
        return time.monotonic() - self._silent_since

    def has_stopped(self) -> bool:
        now = time.monotonic()
        if (touched := self._mtime()) != self._touched:
            self._touched, self._silent_since, self.has_beaten = touched, time.monotonic(), True
        return now > max(self._silent_since + self._patience, self._watched_until)


class OtherRun:
    """A run that has a lock file. Making one raises OSError, or ValueError if its writer did not live to finish it."""

    def __init__(self, folder: str, run: str, now: Callable[[], float] = time.time) -> None:
        self.run = run
        path = os.path.join(folder, _LOCK + run)
        self.owner = _read_owner(path)
        self.is_here = self.owner["machine"] == machine_id()
        self.pulse = Pulse(path, self.owner["heartbeat"], now())
        self._next_look = 0.0

    @property
    def has_shown_life(self) -> bool:
        return self.is_here or self.pulse.has_beaten

    def is_dead(self) -> bool:
        """Never waits, so one elsewhere passes for alive until it has been watched for long enough."""
        if time.monotonic() < self._next_look:
            return False
        try:
            is_silent = self.pulse.has_stopped()
        except FileNotFoundError:
            return True
        if not _is_running(self.owner) if self.is_here else is_silent:
            return True
        self._next_look = time.monotonic() + (_LOOK_EVERY if self.is_here else self.owner["heartbeat"] / 4)
        return False

    def __str__(self) -> str:
        age = show_duration(max(0.0, time.time() - self.owner["since"]))
        return f"run {self.run}, pid {self.owner['pid']} on {self.owner['host']}, started {age} ago"


class Lock:
    """One run's lock file, its turns, and its view of the other runs."""

    has_turn = False
    has_company = False  # True while the folder holds the lock file of another run
    _is_announced = False

    def __init__(self, folder: str, run: str, heartbeat: float) -> None:
        self._folder = os.path.abspath(folder)
        self._run = run
        self.path, self._turn, self._cancel = (f"{self._folder}/{kind}{run}" for kind in (_LOCK, _TURN, _CANCEL))
        self._heartbeat = heartbeat
        self._touched_at = time.monotonic() - heartbeat
        self.on_cancel: Callable[[], object] = lambda: os.kill(os.getpid(), interrupting_signal())
        self.rivals: dict[str, OtherRun] = {}  # the runs that were not known to be dead at the last look
        self.dead_for: dict[str, float] = {}  # for each run that was found dead, the seconds it had surely been silent

    def announce(self) -> None:
        """Put down the lock file, if it is not there, and keep it fresh."""
        if self._is_announced and self.is_held:
            return
        owner: LockOwner = {
            "format": VERSION,
            "host": os.uname().nodename,
            "machine": machine_id(),
            "pid": os.getpid(),
            "born": birth(os.getpid()),
            "since": time.time(),
            "heartbeat": self._heartbeat,
        }
        try:
            with open(self.path, "w") as file:
                file.write(json.dumps(owner))
        except OSError:
            _discard(self.path)
            raise
        if not self._is_announced:
            self._is_announced = True
            self._released = _thread.allocate_lock()
            self._released.acquire()
            _thread.start_new_thread(self._keep_watch, (self._released,))

    def _keep_watch(self, released: _thread.LockType) -> None:
        # This runs on a thread, since a master that is busy planning is still alive, and can still be cancelled.
        while not released.acquire(timeout=min(self._heartbeat / 2, _LOOK_EVERY)):
            self._watch_once()

    def _watch_once(self) -> None:
        with suppress(OSError):
            if time.monotonic() - self._touched_at >= self._heartbeat / 2:
                self._touched_at = time.monotonic()
                os.utime(self.path)
            names = os.listdir(self._folder)
            self.has_company = sum(name.startswith(_LOCK) for name in names) > 1
            if _CANCEL + self._run in names and is_own_request(self._cancel, self.path):
                os.unlink(self._cancel)
                self.on_cancel()

    def now(self) -> float:
        """The time by the file server's clock, which all runs share."""
        os.utime(self.path)
        with open(self.path) as file:
            return os.fstat(file.fileno()).st_mtime

    def look(self) -> list[str]:
        """Bring `rivals` up to date, and remove the files of dead runs. Returns the rivals that want the turn."""
        names = os.listdir(self._folder)
        if _LOCK + self._run not in names:
            raise lock_is_gone()
        runs = {name.removeprefix(_LOCK) for name in names if name.startswith(_LOCK)} - {self._run}
        for run in self.rivals.keys() - runs:
            del self.rivals[run]
        for run in sorted(runs):
            try:
                rival = self.rivals[run] = self.rivals.get(run) or OtherRun(self._folder, run, self.now)
                if not rival.is_dead():
                    continue
                self.dead_for[run] = max(0.0, rival.pulse.silence - rival.owner["heartbeat"])
            except (FileNotFoundError, ValueError):
                pass  # the run has just ended, or did not live to write its lock file
            self.rivals.pop(run, None)
            for kind in (_LOCK, _TURN, _CANCEL):
                _discard(f"{self._folder}/{kind}{run}")
        self.has_company = bool(self.rivals)
        return [run for run, rival in self.rivals.items() if _TURN + run in names or rival.owner["format"] == 1]

    def try_turn(self) -> bool:
        if not (self.has_turn or (self.has_company and self.look())):
            os.close(os.open(self._turn, os.O_WRONLY | os.O_CREAT, 0o666))
            self.has_turn = True
            if self.look():
                self.give_turn()
        return self.has_turn

    def give_turn(self) -> None:
        if self.has_turn:
            self.has_turn = False
            _discard(self._turn)

    def acquire(self, say: Callable[[str], object], may_share: bool) -> None:
        """Wait for the first turn. Unless it `may_share`, the run has to be the only one, or it is refused."""
        began, has_said = time.monotonic(), False
        while True:
            self.announce()  # again if a rival took the file for one whose writer had died
            if self.try_turn() and (may_share or not self.rivals):
                return
            self.give_turn()
            for rival in self.rivals.values():
                if rival.has_shown_life and (not may_share or rival.owner["format"] == 1):
                    raise PwflowError(f"another pwflow is running in this folder: {rival}")
            waited = time.monotonic() - began
            if waited > _QUIET_WAIT and not has_said and (holders := self.look() or list(self.rivals)):
                has_said = True
                say(f"{self.rivals[holders[0]]}, holds this folder's lock; waiting, also to see whether it is alive")
            time.sleep(pause_after(waited))

    @property
    def is_held(self) -> bool:
        """False once another master has taken this one for dead, or the folder was removed."""
        return os.path.exists(self.path)

    def release(self) -> None:
        if self._is_announced:
            self._is_announced = False
            self._released.release()
            for path in (self._turn, self.path):
                _discard(path)


def lock_is_gone() -> PwflowError:
    return PwflowError("this run's lock is gone: .pwflow/ was removed, or another pwflow has taken over")


def pause_after(waited: float) -> float:
    """The pause before another try for the turn. It is random, so that two runs do not meet again."""
    return min(0.005 + waited / 4, 0.25) * (0.2 + os.urandom(1)[0] / 255)


def interrupting_signal() -> int:
    """That of Ctrl-C, unless this process ignores it, as a script's background job does."""
    return signal.SIGTERM if signal.getsignal(signal.SIGINT) == signal.SIG_IGN else signal.SIGINT


def ask_to_cancel(folder: str, run: str) -> str:
    """Returns the request's file, which the run removes. Raises OSError."""
    path = os.path.join(folder, _CANCEL + run)
    put_request(path, os.path.join(folder, _LOCK + run))
    return path


def locked_runs(folder: str) -> list[str]:
    """The runs that have a lock file, dead or alive, newest first."""
    try:
        names = os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted((name.removeprefix(_LOCK) for name in names if name.startswith(_LOCK)), reverse=True)


def is_alive(folder: str, run: str, slack: float = CLOCK_SLACK) -> bool:
    """Whether that run's master is still there, for someone who only looks. It never waits for a heartbeat."""
    try:
        other = OtherRun(folder, run)
    except (OSError, ValueError):
        return False
    if other.is_here:
        return _is_running(other.owner)
    return other.pulse.silence < LOST_BEATS * other.owner["heartbeat"] + slack


def is_any_alive(folder: str) -> bool:
    return any(is_alive(folder, run) for run in locked_runs(folder))


@contextmanager
def _opened(path: str) -> Iterator[BinaryIO]:
    """NFS has an error of its own for a file that another machine has just removed."""
    try:
        with open(path, "rb", buffering=0) as file:
            yield file
    except OSError as error:
        raise FileNotFoundError(errno.ENOENT, error.strerror, path) if error.errno == errno.ESTALE else error from None


def _read_owner(path: str) -> LockOwner:
    for _ in range(10):
        with _opened(path) as file:
            try:
                owner = json.load(file)
            except ValueError:
                time.sleep(0.05)
                continue
        if type(owner) is dict and LockOwner.__required_keys__ <= owner.keys() and owner["format"] in (1, VERSION):
            return cast(LockOwner, owner)
        raise PwflowError(f"{path} is not a lock of this version of pwflow; if none is running here, delete it")
    raise ValueError(f"{path} is empty")


def birth(pid: int) -> str | None:
    """A process's start time, which tells it from a later one with the same pid. None without /proc."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[19].decode()
    except (OSError, IndexError):
        return None


def _is_running(owner: LockOwner) -> bool:
    import psutil

    try:
        process = psutil.Process(owner["pid"])
        if process.status() == psutil.STATUS_ZOMBIE:
            return False
        if owner["born"] and (born := birth(owner["pid"])):
            return bool(born == owner["born"])
        return bool(process.create_time() < owner["since"] + CLOCK_SLACK)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _discard(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
