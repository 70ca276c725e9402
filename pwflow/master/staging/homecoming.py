"""Brings files from a host into the master's folder. Only the master says where they go, and they appear only whole.

What lay at an output is set aside before the task's success is recorded. So if the master is killed with the output
still on its way, the next run finds it missing, and never takes the old one for it.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from stat import S_IMODE, S_IRWXU

from pwflow.graph.frontend import Cargo
from pwflow.master.reports import Message
from pwflow.master.staging.transfers import HOME, Failure, Transfer, Transfers
from pwflow.remote.aside import remove, set_aside
from pwflow.remote.outputs import Outputs
from pwflow.remote.sharing import make_folders
from pwflow.remote.stamps import digest
from pwflow.store.folder import INCOMING

_CARE = ("out", "ours", "debris", "litter", "failed_copies")


def outputs_at_home(order: Message, failed_target: str) -> Outputs:
    """The care of an attempt's outputs in the master's folder, as a worker would take it in a shared one."""
    return Outputs({key: order[key] for key in _CARE if key in order}, 0, failed_target)


class Homecoming:
    """Calls `on_end` with None once the files have arrived, else with a failure. `publish` then puts them in place.

    With no `stamps`, the host need not have the files. `limit` bounds their size.
    """

    def __init__(
        self,
        transfers: Transfers,
        host: int,
        files: list[Cargo],
        stamps: list[list[int] | None] | None,
        limit: int | None,
        on_end: Callable[[Failure | None], object],
    ) -> None:
        """Raises OSError."""
        self._transfers = transfers
        self._paths = [file.path for file in files]
        self._stamps = stamps
        self._spools = [_spool_for(path) for path in self._paths]
        reading = {
            "paths": [file.name for file in files],
            "stamps": stamps or [None] * len(files),
            "may_lack": stamps is None,
        }
        size = sum(file.size for file in files)
        self.transfer = Transfer(host, HOME, reading, {"paths": self._spools, "limit": limit}, size, on_end)
        self._clear()
        transfers.start(self.transfer)

    def abort(self) -> None:
        self._transfers.abort(self.transfer)
        self._clear()

    def _clear(self) -> None:
        self._transfers.tell(HOME, {"op": "stage", "do": "remove", "paths": [*map(os.path.dirname, self._spools)]})

    def publish(self, replace: bool = False) -> None:
        """Raises OSError. What has appeared at a path meanwhile is set aside, unless `replace`."""
        for spool, made in zip(self._spools, self._stamps or (), strict=False):
            if made and not (os.path.isdir(spool) or (os.path.isfile(spool) and os.path.getsize(spool) == made[0])):
                raise OSError("its host sent something other than what the task had made")
        for spool, path in zip(self._spools, self._paths, strict=True):
            if os.path.lexists(spool):
                copy = os.path.lexists(path) and set_aside(path)
                _move(spool, path)
                if copy and replace:
                    remove(copy)


def _spool_for(path: str) -> str:
    """On the file system of `path`, so that a rename ends the journey. The next try clears what a kill leaves."""
    folder = os.path.dirname(path) or "."
    make_folders(folder)
    make_folders(INCOMING)
    if os.stat(folder).st_dev == os.stat(INCOMING).st_dev:
        return os.path.join(INCOMING, os.urandom(8).hex(), "file")
    return os.path.join(folder, f".pwflow-incoming-{digest(path)}", "file")


def _move(spool: str, path: str) -> None:
    mode = S_IMODE(os.stat(spool).st_mode)
    is_closed = os.path.isdir(spool) and mode & S_IRWXU != S_IRWXU
    if is_closed:  # moving a directory writes to it
        os.chmod(spool, mode | S_IRWXU)
    os.rename(spool, path)
    if is_closed:
        os.chmod(path, mode)
    with suppress(OSError):
        os.rmdir(os.path.dirname(spool))
