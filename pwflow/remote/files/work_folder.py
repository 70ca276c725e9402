"""A worker's side of storage that is more than a shared folder: a work folder with staged files, or a Gfarm mount.

Both last only as long as the worker, however that ends. The master imports this module too, to tell a Gfarm folder, so
the slow imports are late.
"""

from __future__ import annotations

import os
from stat import S_ISREG
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    import subprocess
    from collections.abc import Callable

    from pwflow.remote.files.transfer import TransferEndpoint
    from pwflow.remote.wire import messages as w
    from pwflow.remote.wire.loop import Loop, Stepper, Steps

_SEARCH_TIME = 2.0  # the master waits only a few seconds for a worker to exit
_MOST_NAMED = 10


class HostStorage:
    """Provides `workdir`, where tasks run, and the host's end of all transfers. Creating it may raise OSError."""

    def __init__(
        self, loop: Loop, settings: w.WorkerSetup, send: Callable[[w.FromWorker], object], janitor_fd: int
    ) -> None:
        self._loop = loop
        self._send = send
        self._setup = setup = settings.get("storage", {})
        self._endpoint: TransferEndpoint | None = None
        self._guard = _CopyGuard()
        self._released: dict[int, w.ReleaseAttempt] = {}
        self._waiting: dict[int, Callable[[], object]] = {}
        self.accounted: set[str] = set()
        """The paths in a work folder that were declared, sent or fetched."""
        self.workdir = os.path.expanduser(settings["workdir"])
        if "gfarm" in setup and not os.path.exists(os.path.join(self.workdir, settings["witness"])):
            self.workdir = _mount_gfarm(self.workdir, setup["gfarm"], {**os.environ, **settings["env"]}, janitor_fd)
        elif "staged" in setup:
            self.workdir = _make_work_folder(setup["staged"], janitor_fd)
        # The names are read now, while the environment is still the login's.
        self._names = [os.uname().nodename, *os.environ.get("SSH_CONNECTION", "").split()[2:3]]
        self._mounts = _clear_mounts() if "clear_mounts" in setup else None

    def greet(self) -> None:
        if "tell_names" in self._setup:
            self._send({"op": "names", "names": self._names})
        if self._mounts:
            self._send({"op": "mounts", "cleared": self._mounts[0], "stuck": self._mounts[1]})

    def obey(self, request: w.StageRequest) -> None:
        if self._endpoint is None:
            from pwflow.remote.files.transfer import TransferEndpoint

            self._endpoint = TransferEndpoint(self._loop, self._send, self._guard.take_over, self._guard.is_claimed)
        if request["do"] == "release":
            self.accounted.update(request["outputs"])
        elif (request["do"] == "read" or request["do"] == "write") and (files := request["files"]):
            self.accounted.update(files["paths"])
        if request["do"] != "release":
            return self._endpoint.ask(request)

        def claim(release: w.ReleaseAttempt = request) -> None:
            self._guard.claim(release["outputs"])
            self._loop.post(lambda: self._release(release))

        self._endpoint.in_turn(claim)  # or a removal that was asked for earlier could hit what the attempt writes

    def report_stranded(self) -> None:
        """Tells the master of the files that tasks have written in the work folder, and that nobody has fetched."""
        from pwflow.remote.finding import is_set_aside

        found: list[str] = []
        deadline = monotonic() + _SEARCH_TIME
        for folder, folders, files in os.walk("."):
            inside = (folder + "/")[2:]
            for names in (folders, files):
                names[:] = [
                    name
                    for name in names
                    if not (inside + name in self.accounted or is_set_aside(name))
                    and not name.startswith((".pwflow", "__pycache__"))
                ]
            folders[:] = [name for name in folders if not os.path.ismount(inside + name)]
            found += [inside + name for name in files]
            if monotonic() > deadline:
                break
        if found:
            self._send({"op": "stranded", "paths": sorted(found)[:_MOST_NAMED], "count": len(found)})

    def _release(self, release: w.ReleaseAttempt) -> None:
        self._released[release["id"]] = release
        if release["id"] in self._waiting:
            self._waiting[release["id"]]()

    def await_inputs(self, attempt: int, stepper: Stepper, is_stopped: Callable[[], object]) -> Steps:
        """Yields until the attempt's inputs are here. Raises OSError if they will not come, or have been changed."""
        self._waiting[attempt] = stepper.wake
        while attempt not in self._released and not is_stopped():
            yield
        del self._waiting[attempt]
        if release := self._released.pop(attempt, None):
            if release["problem"]:
                raise OSError(release["problem"])
            inputs = release["inputs"]
            may_be_large = any(map(os.path.isdir, inputs))
            yield from stepper.do(lambda: self._guard.check_unchanged(inputs), slow=may_be_large)


def _make_work_folder(parent: str | None, janitor_fd: int) -> str:
    parent = os.path.expanduser(parent or os.environ.get("TMPDIR") or "/var/tmp")
    # With this name, `glob` and directory inputs skip it, should `parent` be in the project.
    return make_own_folder(parent, ".pwflow-work-", None, "work", janitor_fd)


def make_own_folder(parent: str, prefix: str, name: str | None, purpose: str, janitor_fd: int) -> str:
    """Returns a new folder that goes with this worker. `name` starts with `prefix`, and is random if it is None."""
    folders = _WorkerFolders(parent, prefix, _REMOVE.format(lock=_LOCK))
    try:
        folders.clear_abandoned()
        return folders.create(janitor_fd, name)
    except OSError as error:
        raise OSError(f"cannot make a {purpose} folder in {parent}: {error.strerror}") from None


class _CopyGuard:
    """Guards a work folder, where each file is a copy that many tasks and transfers share.

    Paths are relative to the work folder, which is the current one.
    """

    def __init__(self) -> None:
        self._outputs: set[str] = set()
        self._first_seen: dict[str, tuple[int, dict[str, tuple[int, int] | None]]] = {}
        """For each input, its version, and the size and mtime of it and of each file in it."""
        self._replaced: set[str] = set()  # what the master or a task's outputs have rightly written over

    def claim(self, outputs: list[str]) -> None:
        self._outputs.update(outputs)
        self._replaced.update(outputs)

    def take_over(self, path: str) -> None:
        """The master is about to write or remove `path`. Raises OSError if a link leads to the host's own files."""
        self._outputs.discard(path)
        self._replaced.add(path)
        if os.path.isdir(path):  # it is about to be sent again, with what the master has put into it since
            self._first_seen.pop(path, None)
        folder = os.path.realpath(os.path.dirname(path))
        if not os.path.join(folder, "").startswith(os.path.join(os.getcwd(), "")):
            raise OSError("a link leads out of the work folder")

    def is_claimed(self, path: str) -> bool:
        """Whether a task here makes `path`. The master's directory around it may hold an older version."""
        path = os.path.normpath(path)
        while path and path not in self._outputs:
            path = os.path.dirname(path)
        return bool(path)

    def check_unchanged(self, versions: dict[str, int]) -> None:
        """Raises OSError unless each file is as its first reader found it. The master cannot see such a change."""
        for path, version in versions.items():
            first = self._first_seen.get(path)
            if first is None or first[0] != version:
                inside = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
                self._first_seen[path] = version, {each: _state_of(each) for each in (path, *inside)}
                continue
            for each, seen in first[1].items():
                if _state_of(each) != seen and not self._is_excused(each, path):
                    raise OSError(
                        f"an earlier task has changed this host's copy of {each}; "
                        "with staged storage, no task may change an input that others read"
                    )

    def _is_excused(self, path: str, directory: str) -> bool:
        """Whether a file within an input may differ from what its first reader found."""
        while len(path) > len(directory) and path not in self._replaced and os.path.basename(path) != "__pycache__":
            path = os.path.dirname(path)
        return len(path) > len(directory)


def _state_of(path: str) -> tuple[int, int] | None:
    """Returns a file's size and mtime. A directory only has to be there, since outputs may be put in it."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return (status.st_size, status.st_mtime_ns) if S_ISREG(status.st_mode) else (0, 0)


# Gfarm

_MOUNTING_TIME = 45
# The unmount is lazy, since a killed task may not have let go yet. Only `rmdir` follows, so Gfarm can lose nothing.
_UNMOUNT = 'fusermount -u -z "$files" || fusermount3 -u -z "$files"; rmdir "$files"'


def attribute(path: str, name: str) -> str | None:
    """Returns a file's `path` or `url` in Gfarm, or None if the file is not in a working gfarm2fs mount."""
    try:
        return os.fsdecode(os.getxattr(path, "gfarm2fs." + name))
    except (OSError, AttributeError):  # only Linux has the function
        return None


def _mount_gfarm(workdir: str, inside: str, env: dict[str, str], janitor_fd: int) -> str:
    """Returns the working folder, whose path in Gfarm is `inside`. Mounts Gfarm unless the host has done so."""
    if attribute(workdir, "path") is not None:
        return workdir
    import subprocess

    mounts = _mount_folders()
    mounts.clear_abandoned()
    point = mounts.create(janitor_fd)
    try:
        done = subprocess.run(["gfarm2fs", point], env=env, cwd="/", capture_output=True, timeout=_MOUNTING_TIME)
    except FileNotFoundError:
        raise OSError("Gfarm is not mounted there, and gfarm2fs is not installed") from None
    except subprocess.TimeoutExpired:
        raise OSError(f"gfarm2fs did not mount within {_MOUNTING_TIME} s") from None
    if attribute(point, "path") is None:
        said = "; ".join(done.stderr.decode(errors="replace").strip().splitlines()[-2:])
        raise OSError(f"gfarm2fs did not mount: {said or f'it ended with status {done.returncode}'}")
    return os.path.join(point, inside.lstrip("/"))


def _clear_mounts() -> tuple[list[str], list[str]]:
    """Returns the mount points of dead workers: those that are now gone, and those that are stuck."""
    cleared: list[str] = []
    stuck: list[str] = []
    for folder, process in _mount_folders().clear_abandoned().items():
        process.wait()
        (stuck if os.path.lexists(folder) else cleared).append(os.path.join(folder, _INSIDE))
    return cleared, stuck


def _mount_folders() -> _WorkerFolders:
    return _WorkerFolders(os.environ.get("TMPDIR") or "/tmp", "pwflow-gfarm-", _UNMOUNT)


# Folders that go with their worker

# Tasks that are being killed may still write, and some tools leave read-only folders. What a task mounted is not ours.
_REMOVE = """for try in 1 2 3 4; do
    cd "$1" || exit
    find . -xdev -mindepth 1 ! -path ./{lock} -delete && break
    find . -xdev -type d ! -perm -700 -exec chmod u+rwx {{}} ';'
    case $try in 2 | 3) sleep 1 ;; esac
done
cd /"""
_LOCK = "pwflow.lock"
_INSIDE = "files"
# The janitor keeps the worker's stderr open, so that the login lasts, and the master waits, until the folder is gone.
_SCRIPT = """trap '' HUP INT TERM
exec 9>&2 2>/dev/null
read -r line
files="$1/{inside}"
{clear}
[ -e "$files" ] || [ -L "$files" ] || {{ rm -f "$1/{lock}" && rmdir "$1"; }}
"""


class _WorkerFolders:
    """Makes folders that last as long as their worker, and clears those of dead workers.

    A janitor, which is a small shell process, waits on a pipe from the worker and runs `clear` when the pipe closes.
    That shell code must get rid of the folder `$files`, which lies in `$1` beside a lock file. If the whole machine
    goes down, the lock file stays but is unlocked, which tells a later worker that it may clear the folder. The file
    names its machine, since a network file system may show other machines the file but not the lock.
    """

    def __init__(self, parent: str, prefix: str, clear: str) -> None:
        self._parent = os.path.abspath(parent)
        self._prefix = prefix
        self._script = _SCRIPT.format(inside=_INSIDE, lock=_LOCK, clear=clear)

    def create(self, janitor_fd: int, name: str | None = None) -> str:
        """Returns a new, empty folder. Its janitor keeps that descriptor open until it is done."""
        import fcntl

        os.makedirs(self._parent, exist_ok=True)
        folder = os.path.join(self._parent, name or self._prefix + os.urandom(4).hex())
        os.mkdir(folder, 0o700)
        self._janitor(folder, os.pipe()[0], janitor_fd)  # the other end stays open until this process ends
        # The file is locked before it has its name, or another worker could take the folder for a dead one's.
        fd = os.open(os.path.join(folder, "new"), os.O_CREAT | os.O_RDWR, 0o600)
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, _machine())
        os.rename(os.path.join(folder, "new"), os.path.join(folder, _LOCK))
        os.mkdir(os.path.join(folder, _INSIDE))
        return os.path.join(folder, _INSIDE)

    def clear_abandoned(self) -> dict[str, subprocess.Popen[bytes]]:
        """Starts a janitor on each folder of this user's whose worker is gone. Returns the janitors by folder."""
        import subprocess

        names = sorted(os.listdir(self._parent)) if os.path.isdir(self._parent) else []
        folders = [os.path.join(self._parent, name) for name in names if name.startswith(self._prefix)]
        return {folder: self._janitor(folder, subprocess.DEVNULL) for folder in folders if _is_abandoned(folder)}

    def _janitor(self, folder: str, stdin: int, *held: int) -> subprocess.Popen[bytes]:
        import subprocess

        argv = ["/bin/sh", "-c", self._script, "pwflow-janitor", folder]
        return subprocess.Popen(argv, stdin=stdin, pass_fds=held, cwd="/", start_new_session=True)


def _machine() -> bytes:
    return os.fsencode(os.uname().nodename)


def _is_abandoned(folder: str) -> bool:
    import fcntl

    try:
        if os.path.islink(folder) or os.stat(folder).st_uid != os.getuid():
            return False
        with open(os.path.join(folder, _LOCK), "r+b") as lock:
            if lock.read(1024) != _machine():
                return False
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
