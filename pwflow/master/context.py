"""What the parts of a master share, and all that they take from the machine they run on.

No other part of a master reads a clock, looks at an output or reaches a host by itself. So the fault simulation can
run the real master, by giving it a `MasterIO` and a state folder of its own.
"""

from __future__ import annotations

import _thread
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.connections import gfarm_path
from pwflow.data.storage import SharedStorage
from pwflow.remote.files.stamps import is_as_made, is_visible, stamp
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from pwflow.cluster.backends.submitter import SubmitterProcess
    from pwflow.cluster.connections import Connections
    from pwflow.cluster.launchers.base import Launcher, Routes
    from pwflow.cluster.registry import HostRegistry
    from pwflow.config.settings import Settings
    from pwflow.data.storage import Storage, StorageContext
    from pwflow.errors import PwflowError
    from pwflow.model.frontend import DeclaredFiles, ExpectedFile, FrontEnd
    from pwflow.scheduler import messages as m
    from pwflow.state.events import Emit
    from pwflow.state.folder import StateFolder
    from pwflow.state.records import Output

_BACKGROUND_TURN = 0.05


class OutputDisk:
    """The master's view of tasks' outputs. A shared file system may keep that view behind a host's for a while."""

    def shows(self, file: ExpectedFile) -> bool:
        return is_visible(*file)

    def differs(self, output: Output) -> bool:
        """Whether the file is there, but is not the one on record."""
        try:
            if not os.path.lexists(output.path):
                return False
            is_untouched = output.link or is_visible(output.path, output.size, output.mtime)
            return not (is_untouched and is_as_made(output.path, output.as_made))
        except OSError:
            return True

    def has_caught_up(self, output: Output) -> bool:
        """Whether the file is at least as new as the one on record, so that waiting would show nothing else."""
        seen = os.path.isfile(output.path) and stamp(output.path, -1)
        return bool(seen and seen[1] >= output.mtime)


class BackgroundLoop:
    """Turns the master's loop on a second thread while the first is held up in the front end, as by a slow later().

    Heartbeats are then still answered, and tasks' output is shown. Events only queue up, since the scheduler stays
    with the first thread. Enter this context manager for each call that may run the user's code.
    """

    def __init__(self, loop: Loop, heartbeat: float) -> None:
        self._loop = loop
        self._patience = min(heartbeat / 4, 1.0)
        self._calls = 0
        self._is_in_call = False
        self._error: BaseException | None = None
        self._owner = _thread.allocate_lock()
        """Held by the thread that may touch the loop."""
        self._stopped = _thread.allocate_lock()

    def start(self) -> None:
        self._owner.acquire()
        self._stopped.acquire()
        _thread.start_new_thread(self._serve, ())

    def stop(self) -> None:
        self._stopped.release()

    def __enter__(self) -> None:
        self._calls += 1
        self._is_in_call = True
        self._owner.release()

    def __exit__(self, *_: object) -> None:
        self._is_in_call = False
        self._owner.acquire()
        if self._error:
            raise self._error

    def _serve(self) -> None:
        seen = self._calls
        while not self._stopped.acquire(timeout=self._patience):
            while self._is_in_call and self._calls == seen and self._owner.acquire(blocking=False):
                try:
                    self._loop.turn(_BACKGROUND_TURN)
                except BaseException as error:
                    self._error = error
                    return
                finally:
                    self._owner.release()
            seen = self._calls


def open_storage(context: StorageContext) -> Storage:
    """Only the storage that is chosen is imported. Raises PwflowError."""
    cluster = context.cluster
    if cluster.storage == "staged" and context.files:
        from pwflow.data.staged import StagedStorage

        return StagedStorage(context, context.files.staged_paths())
    if (cluster.locality.provider != "writer" and gfarm_path(cluster) is not None) or cluster.locality.command:
        from pwflow.data.located import LocatedStorage

        return LocatedStorage(context)
    return SharedStorage(context)


class MasterIO(NamedTuple):
    """The master's ways to the outside. The defaults are the real ones."""

    clock: Callable[[], float] = monotonic
    make_loop: Callable[[], Loop] = Loop
    make_background: Callable[[Loop, float], BackgroundLoop] = BackgroundLoop
    disk: OutputDisk = OutputDisk()
    open_storage: Callable[[StorageContext], Storage] = open_storage
    make_launcher: Callable[[Routes], Launcher] | None = None
    """Makes one launcher for all hosts, in place of those that the hosts file names."""
    start_submitter: Callable[..., SubmitterProcess] | None = None
    """Starts what talks to batch systems, in place of the process that does so."""
    make_scheduler: Callable[[list[m.HostShape], m.Policy], Scheduler] = Scheduler
    """The simulation gives one that it can watch."""


class MasterContext(NamedTuple):
    """What `Master` gives each of its parts."""

    front: FrontEnd
    files: DeclaredFiles | None
    is_one_host: bool
    """The run has one host, not counting the master's machine if that takes only tasks with `local=True`."""
    settings: Settings
    folder: StateFolder
    clock: Callable[[], float]
    loop: Loop
    disk: OutputDisk
    background: AbstractContextManager[None]
    registry: HostRegistry
    connections: Connections
    storage: Storage
    scheduler: Scheduler
    """The parts only ask it questions. Their events go through `post`."""
    post: Callable[[m.Event], object]
    emit: Emit
    stop: Callable[[PwflowError], object]
    """Ends the run with this error, once the running attempts have ended."""
