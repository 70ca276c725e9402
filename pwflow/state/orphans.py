"""Ends the recipes of a make that was killed. Nobody else would learn their status, and they may go on writing."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from time import monotonic, sleep

from pwflow.remote import processes
from pwflow.state.unfinished import ALIVE, listing, read_facts

_PATIENCE = 10.0
_WAIT_THEN_RUN = 'while read -r folder; do set -- "$@" "$folder"; done; exec "$@"'
_MAIN = "import sys; sys.path.append(sys.argv[1]); from pwflow.state.orphans import main; main(sys.argv[2:])"


def end_processes(word: str) -> None:
    """All on this machine that carry the mark."""
    deadline = monotonic() + _PATIENCE
    while word and (left := processes.find(word)) and monotonic() < deadline:
        processes.send(left, signal.SIGKILL)
        sleep(0.005)


class Watchdog:
    """A shell that waits for this process to die, and only then starts a Python, which runs `main`.

    A later make on this machine could end the recipes itself, but one on another machine or of another user could not.
    """

    def __init__(self) -> None:
        packages = os.path.abspath(__file__).rsplit("/", 3)[0]
        argv = ["/bin/sh", "-c", _WAIT_THEN_RUN, "watchdog", sys.executable, "-I", "-c", _MAIN, packages]
        theirs, self._pipe = os.pipe()
        actions = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        environment = {name: value for name, value in os.environ.items() if name != processes.MARK}
        try:
            self._pid = os.posix_spawn(
                argv[0], argv, environment, file_actions=[(os.POSIX_SPAWN_DUP2, theirs, 0), *actions], setsid=True
            )
        finally:
            os.close(theirs)

    def watch(self, folder: str) -> None:
        with suppress(OSError):
            os.write(self._pipe, os.fsencode(folder).hex().encode() + b"\n")

    def dismiss(self) -> None:
        with suppress(ChildProcessError):
            if os.waitpid(self._pid, os.WNOHANG)[0] == 0:
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        os.close(self._pipe)


def main(folders_in_hex: list[str]) -> None:
    folders = [os.fsdecode(bytes.fromhex(folder)) for folder in folders_in_hex]
    for folder in folders:
        for facts in [read_facts(f"{folder}/{name}") for name in listing(folder)]:
            if "record" not in facts:  # the dispatcher ends those on hosts
                end_processes(facts.get("mark", ""))
    for folder in folders:
        with suppress(OSError):
            os.unlink(f"{folder}/{ALIVE}")
