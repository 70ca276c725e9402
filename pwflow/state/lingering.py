"""The files through which the workers of a detached run outlive its master, as masters and views see them.

`remote/worker/lingering.py` is the worker's side. A file is named `RUN.CONNECTION`, with `@JOB` in a batch job.
It holds JSON lines, named by `op`. The master writes `grant`. A worker with no master touches the file, and adds
`beat`, `output`, `finished`, `ended`, `left` (the `ids` that it still holds) and finally `swept`. Beside it, `RUN.stop`
and `RUN.ID.stop` ask attempts to stop, and a later master touches `RUN.wanted` to extend `linger`. For the tokens, see
`remote/worker/partners.py`.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from pwflow.remote import processes
from pwflow.remote.files.aside import make_folders
from pwflow.remote.files.requests import put_request
from pwflow.remote.wire.protocol import LOST_BEATS, encode
from pwflow.remote.worker.linger_file import LingerFile
from pwflow.remote.worker.lingering import STOP, WANTED
from pwflow.remote.worker.partners import TOKEN, Token
from pwflow.state import LINGER
from pwflow.state.lock import CLOCK_SLACK, Pulse, machine_id

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import TaskOutput

FORMAT = 1


def grant(name: str, heartbeat: float, is_here: bool) -> str:
    """Make a worker's file, and return its path. Raises OSError."""
    make_folders(LINGER)
    about = {"op": "grant", "format": FORMAT, "heartbeat": heartbeat, "machine": machine_id() if is_here else None}
    # It will hold what tasks print, unmasked.
    with open(os.open(path := f"{LINGER}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(encode(about))
    return path


def revoke(name: str) -> None:
    with suppress(OSError):
        os.unlink(f"{LINGER}/{name}")


def write_token(path: str, folders: list[str], is_new: bool) -> None:
    """Raises OSError. The list only grows, so a worker may read it at any time."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT * is_new, 0o600), "w") as file:
        file.write("".join(folder + "\n" for folder in folders))


def remove_token(token: Token, attempts: Iterable[int]) -> None:
    for holder in (0, *attempts):
        revoke(os.path.basename(token.path(holder)))


def names(folder: str = LINGER) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name[0] != "."]
    except OSError:
        return []


def granted(run: str | None = None, folder: str = LINGER) -> list[str]:
    """The names of the workers' files, of this run or of all."""
    return [name for name in names(folder) if not name.endswith((STOP, WANTED, TOKEN)) and run in (None, run_of(name))]


def run_of(name: str) -> str:
    return name.partition(".")[0]


def remove_all_but(runs: Container[str]) -> None:
    for name in names():
        if run_of(name) not in runs:
            revoke(name)
    with suppress(OSError):
        os.rmdir(LINGER)


def ask_to_stop(run: str, attempt: int | None = None, folder: str = LINGER) -> None:
    """Raises PermissionError if the run is another user's."""
    for name in granted(run, folder)[:1]:
        put_request(f"{folder}/{run}{'' if attempt is None else f'.{attempt}'}{STOP}", f"{folder}/{name}")


def keep_wanted(run: str) -> None:
    """The time for which the run's tasks may linger starts anew."""
    with suppress(OSError), open(f"{LINGER}/{run}{WANTED}", "a") as file:
        os.utime(file.name)


class LingeringWorker(LingerFile):
    """A worker's file as masters and views read it. `refresh` takes in what is new."""

    has_missed_master = False

    def __init__(self, name: str, now: Callable[[], float] = time.time, folder: str = LINGER) -> None:
        super().__init__(f"{folder}/{name}")
        self.name = name
        self._now = now
        self._about: dict[str, Any] = {}
        self._pulse: Pulse | None = None
        self.printed: dict[int, list[TaskOutput]] = {}
        self.refresh()

    def refresh(self) -> None:
        try:
            self.read()
            if not self.is_over and self._has_died():
                self.read()  # it may have written its last words meanwhile
                self.is_over = True
        except PermissionError:  # another user's worker, of which only the silence tells
            with suppress(OSError):
                self.is_over = self._now() - os.stat(self.path).st_mtime > 2 * CLOCK_SLACK
        except (FileNotFoundError, KeyError):
            self.is_over = True
        except OSError:
            pass  # the next look may succeed

    def _has_died(self) -> bool:
        if self._about["machine"] == machine_id() and processes.HAS_PROC:
            mark = [self.name.partition("@")[0] + "."]
            self.is_swept = not processes.has_worker(mark) and processes.sweep(mark)
            return self.is_swept
        self._pulse = self._pulse or Pulse(self.path, self._about["heartbeat"], self._now())
        return self._pulse.has_stopped()

    def _take(self, message: Any) -> None:
        super()._take(message)
        self.has_missed_master |= message["op"] != "grant"
        if message["op"] == "grant":
            self._about = message
        elif message["op"] == "output":
            self.printed.setdefault(message["id"], []).append(message)

    @property
    def looks_alive(self) -> bool:
        """For someone who looks only once."""
        is_silent = self._pulse and self._pulse.silence > LOST_BEATS * self._about["heartbeat"] + CLOCK_SLACK
        return not (self.is_over or (is_silent and self.has_missed_master))


class LingeringAttempt:
    """An attempt of a dead run, for a make that cannot take it over, and that may be in another folder."""

    def __init__(self, lasting_id: str, receipt: str) -> None:
        """`receipt` is the path of that run's RECEIPT."""
        self._run, _, number = lasting_id.rpartition(".")
        self._id, self._folder = int(number), os.path.join(receipt.rsplit("/", 3)[0], LINGER)
        self._workers = [LingeringWorker(name, folder=self._folder) for name in granted(self._run, self._folder)]

    def may_run(self) -> bool:
        for worker in self._workers:
            worker.refresh()
        has_ended = any(self._id in worker.results for worker in self._workers)
        return not has_ended and any(worker.may_run(self._id) for worker in self._workers)

    def stop(self) -> None:
        """Returns when it has ended."""
        with suppress(OSError):
            ask_to_stop(self._run, self._id, self._folder)
        while self.may_run():
            time.sleep(0.05)
