"""One host's part in a multi-node task. The members meet through the master, so that they act in this order:

1. All see their inputs, and say how they can be reached.
2. The first puts old outputs aside. Only then does any command start.
3. The first deals with the new outputs, once every process on the other hosts is gone.
"""

from __future__ import annotations

import glob
import os
import socket
from contextlib import suppress

from pwflow.remote.files.aside import remove

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.wire.loop import Steps
    from pwflow.remote.wire.messages import GangProceed, GangProgress, RunTask

# Open MPI cuts the path of its launcher at spaces and colons, which the project's folder may have.
FOLDER_PREFIX = "/tmp/pwflow-"
OPEN_MPI_HOSTS, HYDRA_HOSTS, LAUNCHER = "hosts", "hydra-hosts", "launch"
"""The files in a member's folder."""


class Member:
    proceed: GangProceed | None = None  # the master's latest message, until the member has acted on it
    is_assembled = _has_folder = False

    def __init__(self, task: RunTask, send: Callable[[GangProgress], object], is_stopped: Callable[[], object]) -> None:
        self._id = task["attempt"]["id"]
        self._role = task["member"]
        self._machine = task["gang"]["machine"]
        self._send = send
        self._is_stopped = is_stopped
        self.is_first = not self._role["rank"]
        self.has_others = task["gang"]["size"] > 1

    def locate(self, mark: str, prefix: str) -> GangProgress:
        """The message that says how to reach this member. Making it may wait for a name server."""
        name = socket.gethostname() if self._machine == "localhost" else self._machine
        here: GangProgress = {"op": "member", "id": self._id, "stage": "here", "machine": name, "mark": mark}
        here["job"], here["prefix"] = os.environ.get("SLURM_JOB_ID", ""), prefix
        if self.is_first:
            with socket.socket() as probe:
                probe.bind(("", 0))
                here["address"], here["port"] = _address(name), probe.getsockname()[1]
        return here

    def assemble(self, here: GangProgress) -> Steps:
        """Wait until this member may start, and write its host files. Returns the variables for its action."""
        self._send(here)
        while not (self._role["holds"] or self.proceed or self._is_stopped()):
            yield
        proceed, self.proceed, self.is_assembled = self.proceed, None, True
        if not (proceed and "files" in proceed):
            return {}
        os.mkdir(self._role["folder"], 0o700)
        self._has_folder = True
        own_mark = here["mark"].split()[-1]  # by which `clear_folders` finds the folder
        for name, text in {own_mark: "", **proceed["files"]}.items():
            with open(os.path.join(self._role["folder"], name), "wb") as file:
                file.write(os.fsencode(text))
                if name == LAUNCHER:
                    os.fchmod(file.fileno(), 0o700)
        return proceed["variables"]

    def prepared(self) -> None:
        if self.is_first:
            self._send({"op": "member", "id": self._id, "stage": "prepared"})

    def await_others(self, succeeded: bool) -> Steps:
        """For the first member: wait until no process of the task is left on another host."""
        self._send({"op": "member", "id": self._id, "stage": "succeeded" if succeeded else "failed"})
        while not (self.proceed and self.proceed.get("over")):
            yield

    def clean_up(self) -> None:
        if self._has_folder:
            with suppress(OSError):  # only a few small files stay in /tmp
                remove(self._role["folder"])


def clear_folders(mark: str) -> None:
    """Remove the members' folders that the worker with this mark did not live to remove."""
    for path in glob.glob(f"{FOLDER_PREFIX}{'[0-9a-f]' * 16}/{glob.escape(mark)}*"):
        with suppress(OSError):
            remove(os.path.dirname(path))


def _address(name: str) -> str:
    """A name for this host that others can resolve. The one in the hosts file may be known only to ssh's config."""
    try:
        socket.getaddrinfo(name, None)
    except (OSError, UnicodeError):
        login = os.environ.get("SSH_CONNECTION", "").split()
        return login[2] if len(login) == 4 else socket.gethostname()
    return name
