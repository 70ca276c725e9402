"""One master for each folder, with no `flock`, and with no stale lock for anyone to remove by hand.

Each contender writes a file of its own and then lists the others, so of two that race at least one sees the other.
An owner on this machine is judged by its process; one elsewhere by the mtime of its file, which it keeps touching.
"""

from __future__ import annotations

import _thread
import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict, cast

from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.remote.wire.protocol import LOST_BEATS

VERSION = 1
_CLOCK_SLACK = 60
_COARSE_TICK = 2.0
_LEAST_BEATS = 2


class LockOwner(TypedDict):
    """What a lock file says of its writer."""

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


class Lock:
    """One contender's lock file."""

    def __init__(self, folder: str, run: str, heartbeat: float, say: Callable[[str], object]) -> None:
        self._folder = folder
        self.path = os.path.abspath(os.path.join(folder, f"lock.{run}"))
        self._heartbeat = heartbeat
        self._say = say
        self._released = _thread.allocate_lock()
        self.dead_for: dict[str, float] = {}  # for each run that was taken over, the seconds it has surely been silent

    def acquire(self) -> None:
        while True:
            self._write_file()
            try:
                rival = self._living_rival()
            except BaseException:
                _discard(self.path)
                raise
            if rival is None and self.is_held:
                self._released.acquire()
                _thread.start_new_thread(self._keep_touching, ())
                return
            _discard(self.path)
            # A rival that has stepped back too is no owner. Of any that race, the last to look here tries again.
            time.sleep(os.urandom(1)[0] / 2550)
            if rival and os.path.exists(rival[0]):
                owner = rival[1]
                raise PwflowError(
                    f"another pwflow is running in this folder: pid {owner['pid']} on {owner['host']}, "
                    f"started {show_duration(max(0.0, time.time() - owner['since']))} ago"
                )

    def _write_file(self) -> None:
        owner = {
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
                json.dump(owner, file)
        except OSError:
            _discard(self.path)
            raise

    def _living_rival(self) -> tuple[str, LockOwner] | None:
        for name in sorted(os.listdir(self._folder)):
            path = os.path.join(self._folder, name)
            if not name.startswith("lock.") or name == os.path.basename(self.path):
                continue
            with suppress(FileNotFoundError):
                if owner := _read_owner(path):
                    if _is_running(owner) if owner["machine"] == machine_id() else self._is_beating(path, owner):
                        return path, owner
                    self.dead_for[name.removeprefix("lock.")] = max(0.0, self._silence(path) - owner["heartbeat"])
                os.unlink(path)
        return None

    def _silence(self, path: str) -> float:
        """The seconds since a lock file was touched, by the file server's clock. Opening it makes NFS ask anew."""
        os.utime(self.path)
        with open(self.path) as ours, open(path) as theirs:
            return os.fstat(ours.fileno()).st_mtime - os.fstat(theirs.fileno()).st_mtime

    def _is_beating(self, path: str, owner: LockOwner) -> bool:
        """Wait to see whether an owner on another machine touches its file again."""
        first = self._silence(path)
        touched = os.stat(path).st_mtime_ns
        # Some mounts show only whole seconds.
        tick = 0 if touched % 1_000_000_000 else _COARSE_TICK
        patience = LOST_BEATS * owner["heartbeat"] + tick
        # Where each host stamps files by its own clock, a living owner can look long silent. So it is always watched.
        wait = max(patience - max(first, 0), _LEAST_BEATS * owner["heartbeat"] + tick)
        self._say(
            f"pid {owner['pid']} on {owner['host']} holds this folder's lock; "
            f"waiting up to {show_duration(wait)} to see whether it is alive"
        )
        deadline = time.monotonic() + wait
        while time.monotonic() < deadline:
            time.sleep(min(owner["heartbeat"] / 4, 0.5))
            with open(path) as theirs:
                if os.fstat(theirs.fileno()).st_mtime_ns != touched:
                    return True
        return False

    def _keep_touching(self) -> None:
        # This runs on a thread, since a master that is busy planning still owns the lock.
        while not self._released.acquire(timeout=self._heartbeat):
            with suppress(OSError):
                os.utime(self.path)

    @property
    def is_held(self) -> bool:
        """False once another master has taken this one for dead, or the folder was removed."""
        return os.path.exists(self.path)

    def release(self) -> None:
        self._released.release()
        _discard(self.path)


def is_alive(folder: str, run: str) -> bool:
    """Whether that run's master is still there, for someone who only looks. It never waits for a heartbeat."""
    path = os.path.join(folder, f"lock.{run}")
    try:
        owner = _read_owner(path)
        if owner is None or owner["machine"] == machine_id():
            return owner is not None and _is_running(owner)
        return bool(time.time() - os.stat(path).st_mtime < LOST_BEATS * owner["heartbeat"] + _CLOCK_SLACK)
    except OSError:
        return False


def is_any_alive(folder: str) -> bool:
    names = os.listdir(folder) if os.path.isdir(folder) else []
    return any(is_alive(folder, name.removeprefix("lock.")) for name in names if name.startswith("lock."))


def _read_owner(path: str) -> LockOwner | None:
    """Returns None for a file that its writer did not live to finish."""
    for _ in range(10):
        with open(path, "rb") as file:
            try:
                owner = json.load(file)
            except ValueError:
                time.sleep(0.05)
                continue
        if type(owner) is dict and LockOwner.__required_keys__ <= owner.keys():
            return cast(LockOwner, owner)
        raise PwflowError(f"{path} is not a lock of this version of pwflow; if none is running here, delete it")
    return None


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
        return bool(process.create_time() < owner["since"] + _CLOCK_SLACK)
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def _discard(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
