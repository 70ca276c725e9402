"""What all attempts on a worker share: the working folder, the environment, the lease and the worker's services.

A service that only some workflows need is imported when it is first used, since a host compiles each module it imports.
"""

from __future__ import annotations

import os
import re
from functools import cached_property
from time import monotonic

from pwflow.remote import machine, processes
from pwflow.remote.files.stamps import is_visible
from pwflow.remote.worker.spawning import CORE_COUNTS, Relay, Spawner
from pwflow.remote.worker.watchdog import Lease

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.files.work_folder import HostStorage
    from pwflow.remote.python.pool import RunnerPool
    from pwflow.remote.software.activation import Activator
    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.messages import FromWorker, WorkerSetup, WrittenFile
    from pwflow.remote.worker.watchdog import Watchdog

_START_UP_FILES = (".bashrc", "bashrc", "bash.bashrc", ".bash_profile", ".profile")
_SCRATCH = "pwflow-scratch-"


class SetupError(Exception):
    """The host cannot run tasks, for the reason given."""


class WorkerContext:
    """Making one gives this process the folder and the environment that tasks inherit. Raises SetupError."""

    continued_at = float("-inf")
    """When the worker last had SIGCONT, which Slurm sends to all of a job's processes before it sends TERM to any."""

    def __init__(
        self, loop: Loop, send: Callable[[FromWorker], object], watchdog: Watchdog, mark: str, settings: WorkerSetup
    ) -> None:
        self.loop = loop
        self.send = send
        self._watchdog = watchdog
        self.mark = mark
        self.settings = settings
        self.job = machine.job_id()
        self.memory_kills = machine.memory_kills()
        bash = machine.find_program("bash")
        self._enter_workdir()
        if bash is None:
            raise SetupError("bash is not installed there")
        if settings["sweep"] and not processes.sweep(settings["sweep"]):
            raise SetupError("processes of an earlier attempt are stuck there and cannot be killed")
        os.umask(settings["umask"])
        scratch = os.path.expandvars(settings.get("scratch", ""))  # a login may set variables that tasks do not get
        self._set_environment()
        scratch = os.path.expanduser(os.path.expandvars(scratch)) or os.environ.get("TMPDIR") or "/tmp"
        self.scratch = os.path.abspath(f"{scratch}/{_SCRATCH}{os.urandom(4).hex()}/files")
        core_counts = CORE_COUNTS
        if settings["inherit"] and "SLURMD_NODENAME" in os.environ:
            # mpirun places its ranks by these, and a task has only its own cores, on this node.
            os.environ["SLURM_NODELIST"] = os.environ["SLURMD_NODENAME"]
            core_counts += ("SLURM_TASKS_PER_NODE",)
        if machine.batch_system() == "Grid Engine":
            core_counts += ("NSLOTS",)
        self.spawner = Spawner(loop, bash, mark, core_counts)
        self.relay = Relay(loop, send)
        self.late_files = LateFiles(loop, settings["file_wait"], send)
        self.lease = Lease(settings["heartbeat"], send)

    def _enter_workdir(self) -> None:
        try:
            workdir = self.storage.workdir if "storage" in self.settings else self.settings["workdir"]
        except OSError as error:
            raise SetupError(str(error)) from None
        if "volume" in self.settings:
            workdir = _find_project(self.settings["volume"], workdir, self.settings["witness"])
        try:
            os.chdir(os.path.expanduser(workdir))
        except OSError as error:
            raise SetupError(f"cannot enter the working folder {workdir}: {error.strerror}") from None

    def _set_environment(self) -> None:
        if not self.settings["inherit"]:
            os.environ.clear()
        elif kept := self.settings.get("kept"):
            _keep_only(kept)
        os.environ.update(self.settings["env"], PWD=os.getcwd())
        # These make bash read `.bashrc`. Unlike `--norc`, removing them also holds for each bash that a task starts.
        for name in ("SSH_CLIENT", "SSH2_CLIENT"):
            os.environ.pop(name, None)
        for name in ("BASH_ENV", "ENV"):
            if os.path.basename(os.environ.get(name, "")) in _START_UP_FILES:
                del os.environ[name]
        if self.job:
            os.environ["PWFLOW_JOB"] = self.job  # a pwflow that a task starts can tell that the job is not its own

    def make_scratch(self, folder: str) -> None:
        """Make an attempt's folder in `scratch`. The first call also makes `scratch` itself. Raises OSError."""
        if not os.path.isdir(self.scratch):
            from pwflow.remote.files.work_folder import make_own_folder

            parent, name = os.path.split(os.path.dirname(self.scratch))
            if "$" in parent and "$" in self.settings.get("scratch", ""):
                raise OSError(f"the scratch folder {parent} names a variable that is not set on this host")
            make_own_folder(parent, _SCRATCH, name, "scratch", self._watchdog.folder_cleanup_fd)
        os.mkdir(folder)

    def note_continued(self) -> None:
        self.continued_at = monotonic()

    @cached_property
    def storage(self) -> HostStorage:
        from pwflow.remote.files.work_folder import HostStorage

        return HostStorage(self.loop, self.settings, self.send, self._watchdog.folder_cleanup_fd)

    @cached_property
    def activator(self) -> Activator:
        from pwflow.remote.software.activation import Activator

        cleanup_fds = self._watchdog.container_cleanup_fds
        return Activator(self.loop, self.relay, self.spawner, self.mark, self.send, cleanup_fds)

    @cached_property
    def runners(self) -> RunnerPool:
        from pwflow.remote.python.pool import RunnerPool

        return RunnerPool(self.loop, self.spawner, self.relay)


def _find_project(volume: str, workdir: str, witness: str) -> str:
    """The project's folder in a pod, which holds `witness`. The volume may start there or at any folder above."""
    parts = workdir.split("/")
    for folder in (workdir, *(os.path.join(volume, *parts[depth:]) for depth in range(len(parts), 0, -1))):
        if os.path.exists(os.path.join(folder, witness)):
            return folder
    raise SetupError(f"the project's folder is not on a volume at {volume}")


def _keep_only(pattern: str) -> None:
    """Remove the variables that do not match, but keep the library folders that this Python needs as a runner."""
    maps = machine.read_or_empty("/proc/self/maps")
    loaded = {os.path.dirname(line.split(None, 5)[-1]) for line in maps.splitlines()}
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    needed = [folder for folder in folders if folder and os.path.realpath(folder) in loaded]
    for name in [name for name in os.environ if name and not re.fullmatch(pattern + "|PYTHONHOME", name)]:
        del os.environ[name]
    if needed:
        os.environ["LD_LIBRARY_PATH"] = ":".join(needed)


class LateFiles:
    """Watches the inputs that deferred attempts have missed, and tells the master when to send those again.

    The wait for a file counts from when it was first missed on this host, whichever attempts came and went since.
    """

    def __init__(self, loop: Loop, patience: float, send: Callable[[FromWorker], object]) -> None:
        self._loop = loop
        self._patience = patience
        self._send = send
        self._missed_at: dict[WrittenFile, float] = {}
        self._watched: dict[int, list[WrittenFile]] = {}
        self._is_looking = False

    def waited(self, files: list[WrittenFile]) -> float:
        """How long the last of these files to be missed has been waited for."""
        now = monotonic()
        return now - max(self._missed_at.setdefault(file, now) for file in files)

    def watch(self, attempt: int, files: list[WrittenFile]) -> None:
        if not self._watched:
            self._loop.call_later(0, self._review)
        self._watched[attempt] = list(files)

    def _review(self) -> None:
        """The deadline does not depend on the thread that looks, which a dead file server may hold up for ever."""
        shortest = self._patience
        for attempt, files in list(self._watched.items()):
            files[:] = [file for file in files if file in self._missed_at]
            if files and (waited := self.waited(files)) <= self._patience:
                shortest = min(shortest, waited)
            else:
                del self._watched[attempt]
                self._send({"op": "visible", "id": attempt})
        if not self._watched:
            return
        self._loop.call_later(min(0.01 + shortest / 4, 0.5), self._review)
        if not self._is_looking:
            self._is_looking = True
            wanted = {file for files in self._watched.values() for file in files}
            self._loop.in_thread(lambda: [file for file in wanted if is_visible(*file)], self._on_seen)

    def _on_seen(self, files: list[WrittenFile] | None, _: Exception | None) -> None:
        self._is_looking = False
        for file in files or ():
            self._missed_at.pop(file, None)
