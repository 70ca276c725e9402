"""Supervises commands, for workers and the local make: reaps them, and finds and signals all that they started.

Every task carries a mark, `RUN.CONNECTION.ATTEMPT.`, in its environment, so any leading part of a mark names all the
processes of an attempt, a worker or a run. Without /proc, only process groups are reached.
"""

from __future__ import annotations

import os
import signal
import time
from stat import S_IWUSR

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterator
    from resource import struct_rusage

    from pwflow.remote.wire.loop import Loop

    Reaped = Iterator[tuple[int, struct_rusage]]

MARK = "PWFLOW_MARK"
_PATIENCE = 10.0
HAS_PROC = os.path.exists("/proc/self/stat")


class Supervisor:
    """Reaps the children of this process, and reports how each of the watched ones ended."""

    def __init__(self, loop: Loop, account: Callable[[Reaped], object]) -> None:
        """`account` must exhaust the iterator that it is given, each step of which reaps one child."""
        self.children: dict[int, Callable[[int], object]] = {}
        self._account = account
        loop.on_signal(signal.SIGCHLD, self._reap)

    def watch(self, pid: int, on_exit: Callable[[int], object]) -> None:
        """`on_exit` is given the exit status, or minus the number of the fatal signal."""
        self.children[pid] = on_exit

    def _reap(self) -> None:
        ended: list[tuple[int, int]] = []
        self._account(self._wait(ended))
        for pid, status in ended:
            self.children.pop(pid)(-os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status))

    def _wait(self, ended: list[tuple[int, int]]) -> Reaped:
        while len(ended) < len(self.children):
            pid, status, usage = os.wait4(-1, os.WNOHANG)
            if not pid:
                return
            if pid in self.children:
                ended.append((pid, status))
            yield pid, usage


def signal_attempt(number: int, mark: str, leader: int, has_group: bool) -> None:
    """Signal, once each, an attempt's first process (0 if it has ended), its group, and all that carry its mark."""
    others = set(find(mark)) - set(find(group=leader) if has_group else [leader])
    first = -leader if has_group else leader
    send([first, *others] if first else others, number)


def _living() -> Iterator[tuple[int, int, int]]:
    """The pid, group and session of each other process that is not a zombie."""
    me = os.getpid()
    for name in os.listdir("/proc") if HAS_PROC else ():
        fields = stat_fields(int(name)) if name.isdigit() and int(name) != me else []
        if fields and fields[0] not in b"ZX":
            yield int(name), int(fields[2]), int(fields[3])


def read_proc(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def stat_fields(pid: int) -> list[bytes]:
    """The fields of /proc/PID/stat that follow the program's name, which may hold spaces. Empty if there are none."""
    return read_proc(pid, "stat").rpartition(b")")[2].split()


def _is_marked(pid: int, marks: Collection[str]) -> bool:
    # A workflow run by a task adds its mark to the one that it inherits.
    value = (b"\0" + read_proc(pid, "environ")).partition(b"\0" + MARK.encode() + b"=")[2].partition(b"\0")[0]
    return any(word.startswith(tuple(marks)) for word in os.fsdecode(value).split())


def find(mark: str | None = None, group: int | None = None, session: int | None = None) -> list[int]:
    """The processes with this mark, group or session. Without /proc, only the group, as a negative number."""
    if not HAS_PROC:
        return [-group] if group and group_exists(group) else []
    return [
        pid
        for pid, its_group, its_session in _living()
        if its_group == group or its_session == session or (mark and _is_marked(pid, [mark]))
    ]


def send(pids: Collection[int], number: int) -> None:
    for pid in pids:
        try:
            os.kill(pid, number)
        except OSError:
            pass


def group_exists(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def is_writing(pid: int, paths: Collection[str]) -> bool:
    """Whether the process has one of these real paths, or a file under one, open for writing, or may have."""
    if not HAS_PROC:
        return True
    try:
        links = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
    except OSError:
        return False
    folders = tuple(path + "/" for path in paths)
    for link in links:
        try:
            if (os.readlink(link) + "/").startswith(folders) and os.lstat(link).st_mode & S_IWUSR:
                return True
        except OSError:
            pass  # closed meanwhile
    return False


def sweep(marks: Collection[str], session: int | None = None) -> bool:
    """Kill the workers and tasks that carry these marks, and the rest of their sessions. True once none is left."""
    sessions = {session} if session else set()
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        living = list(_living())
        workers = [pid for pid, _, _ in living if _is_worker(pid, marks)]
        sessions.update(workers)
        sessions.update(its_session for pid, _, its_session in living if _is_marked(pid, marks))
        sessions -= {0, os.getsid(0)}
        doomed = workers + [pid for pid, _, its_session in living if its_session in sessions]
        if not doomed:
            return True
        send(doomed, signal.SIGKILL)  # workers first, so that none sees its task die and moves its files
        time.sleep(0.005)
    return False


def has_worker(marks: Collection[str]) -> bool:
    return any(_is_worker(pid, marks) for pid, _, _ in _living())


def _is_worker(pid: int, marks: Collection[str]) -> bool:
    words = os.fsdecode(read_proc(pid, "cmdline")).split("\0")
    return len(words) > 3 and words[-3] == "pwflow-worker" and words[-2].startswith(tuple(marks))
