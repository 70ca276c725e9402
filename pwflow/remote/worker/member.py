"""One host's part in a multi-node task. The members meet through the master, so that they act in this order:

1. All see their inputs, and say how they can be reached.
2. The first puts old outputs aside. Only then does any command start.
3. The first looks after the new outputs, once every process on the other hosts is gone.

From the run message: `member`, which has its `rank`, the `size`, the `name` of its machine, a `folder` for its
files, and `holds` if it only keeps a place for processes that the first one starts there.
"""

from __future__ import annotations

import os
import socket

from pwflow.remote.files.aside import remove
from pwflow.remote.processes import MARK

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from pwflow.remote.wire.protocol import Message

# Open MPI cuts the path of its launcher at spaces and colons, which the project's folder may have.
FOLDER_PREFIX = "/tmp/pwflow-"
OPEN_MPI_HOSTS, HYDRA_HOSTS, LAUNCHER = "hosts", "hydra-hosts", "launch"
"""The files in that folder."""


class Member:
    def __init__(self, order: Message, send: Callable[[Message], object], is_stopped: Callable[[], object]) -> None:
        self._order = order
        self._grant: Message = order["member"]
        self._send = send
        self._is_stopped = is_stopped
        self.is_first = not self._grant["rank"]
        self.has_company: bool = self._grant["size"] > 1
        self.signal: Message | None = None
        """The master's word to go on."""
        self._has_folder = False

    def whereabouts(self, variables: dict[str, str]) -> Message:
        """It may wait for a name server."""
        name = self._grant["name"]
        name = socket.gethostname() if name == "localhost" else name
        found: dict[str, Any] = {"machine": name, "mark": variables[MARK], "job": os.environ.get("SLURM_JOB_ID", "")}
        if self.is_first:
            with socket.socket() as probe:
                probe.bind(("", 0))
                found.update(address=_address(name), port=probe.getsockname()[1])
        return found

    def assemble(self, whereabouts: Message) -> Iterator[None]:
        self._say("here", **whereabouts)
        while not (self._grant["holds"] or self.signal or self._is_stopped()):
            yield
        signal, self.signal = self.signal, None
        if signal and "files" in signal:
            self._order["variables"] = signal["variables"]
            os.mkdir(self._grant["folder"], 0o700)
            self._has_folder = True
            own_mark = whereabouts["mark"].split()[-1]  # by which `clear_folders` finds it
            for name, text in {own_mark: "", **signal["files"]}.items():
                with open(os.path.join(self._grant["folder"], name), "wb") as file:
                    file.write(os.fsencode(text))
                    if name == LAUNCHER:
                        os.fchmod(file.fileno(), 0o700)

    def prepared(self) -> None:
        if self.is_first:
            self._say("prepared")

    def outlast_the_others(self, succeeded: bool) -> Iterator[None]:
        if self.is_first:
            self._say("succeeded" if succeeded else "failed")
            while not (self.signal and self.signal.get("alone")):
                yield

    def clean_up(self) -> None:
        if self._has_folder:
            _discard(self._grant["folder"])

    def _say(self, stage: str, **details: object) -> None:
        self._send({"op": "member", "id": self._order["id"], "stage": stage, **details})


def clear_folders(mark: str) -> None:
    """Those that the worker with this mark did not live to remove."""
    import glob

    for path in glob.glob(f"{FOLDER_PREFIX}{'[0-9a-f]' * 16}/{glob.escape(mark)}*"):
        _discard(os.path.dirname(path))


def _discard(folder: str) -> None:
    try:
        remove(folder)
    except OSError:
        pass  # a few small files in /tmp


def _address(name: str) -> str:
    """The name in the hosts file may be one that only ssh's config knows."""
    try:
        socket.getaddrinfo(name, None)
    except (OSError, UnicodeError):
        login = os.environ.get("SSH_CONNECTION", "").split()
        return login[2] if len(login) == 4 else socket.gethostname()
    return name
