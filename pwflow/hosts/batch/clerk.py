"""The process that submits and cancels a run's jobs. It outlives the master by as long as it takes to cancel the rest.

Since it does the submitting itself, there is no moment at which a job exists that it does not know of.
Orders, a JSON line each: submit, started, cancel. The end of its input means that the master is gone.
"""

from __future__ import annotations

import os
import re
import shutil
import signal
import sys
from contextlib import suppress

from pwflow.hosts.batch.commands import Refused, last_words, run
from pwflow.hosts.batch.submissions import cancel_all, fill
from pwflow.remote import protocol
from pwflow.remote.sharing import make_folders

_USED_SLURM = "slurm"


class Clerk:
    def __init__(self, folder: str) -> None:
        """`folder` is named after the run, and takes its jobs' scripts and logs."""
        self._folder = folder
        self._cancels: dict[str, str] = {}
        self._started: set[str] = set()

    def obey(self, order: protocol.Message) -> None:
        stem = order["stem"]
        if order["op"] == "submit":
            try:
                answer = {"op": "submitted", "stem": stem, "id": self._submit(order)}
            except (Refused, OSError) as error:
                answer = {"op": "refused", "stem": stem, "cause": str(error)}
            _write(1, protocol.encode(answer))
        elif order["op"] == "started":
            self._started.add(stem)
        elif stem in self._cancels:
            self._cancel(stem)

    def _submit(self, order: protocol.Message) -> str:
        make_folders(self._folder)
        if order["kind"] == "slurm":
            open(os.path.join(self._folder, _USED_SLURM), "w").close()
        with open(order["stem"] + ".sh", "wb", opener=lambda path, flags: os.open(path, flags, 0o700)) as file:
            file.write(os.fsencode(order["script"]))
        printed = run(order["command"], order["script"])[0]
        found = next(filter(None, (re.search(order["pattern"], line) for line in printed.splitlines()[::-1])), None)
        job = found and found[1 if found.lastindex else 0]
        if not job:
            raise Refused(f"no job id is in what the submit command printed: {last_words(printed)[:200]!r}")
        self.take_on(order["stem"], order["cancel"], job)
        return job

    def take_on(self, stem: str, cancel: str, job: str, has_started: bool = False) -> None:
        self._cancels[stem] = fill(cancel, id=job)
        if has_started:
            self._started.add(stem)

    def _cancel(self, stem: str) -> str | None:
        """What went wrong, if anything. A job that has started ends with its worker, and may be over already."""
        try:
            run(self._cancels[stem])
        except Refused as refusal:
            if stem not in self._started and not os.path.exists(stem + ".ended"):
                return f"`{self._cancels[stem]}` failed, so that job may still be queued: {refusal}"
        del self._cancels[stem]
        return None

    def clear_earlier_runs(self) -> None:
        """They died together with their clerks. The master holds the lock, so none of them is alive."""
        parent, ours = os.path.split(self._folder)
        with suppress(OSError):
            for name in set(os.listdir(parent)) - {ours}:
                _clear(os.path.join(parent, name))

    def finish(self) -> None:
        for stem in list(self._cancels):
            if problem := self._cancel(stem):
                _write(2, os.fsencode(f"pwflow: warning: {problem}\n"))
        _clear(self._folder)


def _clear(folder: str) -> None:
    """If Slurm does not answer, the folder stays for the next run to try again."""
    with suppress(Refused):
        if os.path.exists(os.path.join(folder, _USED_SLURM)):
            run(cancel_all(os.path.basename(folder)))
        shutil.rmtree(folder, ignore_errors=True)


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):  # the reader may be the dead master
        os.write(fd, data)


def main() -> None:
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # a scheduler that ends the master's job signals all its processes
    clerk = Clerk(sys.argv[1])
    clerk.clear_earlier_runs()
    try:
        for line in sys.stdin.buffer:
            if line.endswith(b"\n"):
                clerk.obey(protocol.decode(line[:-1]))
    finally:
        clerk.finish()
