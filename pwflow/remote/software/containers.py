"""One attempt in a container: what it mounts, which GPUs it gets, the command that starts it, and its removal."""

from __future__ import annotations

import glob
import os
import re
import shlex
import sys
from contextlib import suppress
from functools import lru_cache
from subprocess import DEVNULL, TimeoutExpired, run

from pwflow.remote.files.aside import make_folders
from pwflow.remote.machine import APPTAINERS, read_or_empty
from pwflow.remote.processes import MARK
from pwflow.remote.software.environments import SEARCH_PATHS, WITHOUT_USER_PACKAGES, unsetting
from pwflow.remote.wire import protocol
from pwflow.remote.wire.payload import build_payload, python_arguments, received_payload
from pwflow.remote.worker.spawning import CORE_COUNTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from pwflow.remote.python.pool import RunnerPool
    from pwflow.remote.software.activation import ActivatedEnv
    from pwflow.remote.wire.messages import ActionExit, Command, PythonCall


# The image has its own values for these variables, and the engine on the host needs the host's.
is_system_variable = re.compile(
    r"PATH|HOME|USER|SHELL|(OLD)?PWD|TMPDIR|HOSTNAME|BASH_ENV|(LD|XDG|CONDA)_.*|.*_(HOME|PREFIX)|VIRTUAL_ENV|"
    + "|".join(SEARCH_PATHS)
).fullmatch
_GPUS = "CUDA_VISIBLE_DEVICES"
_NUMBERING = "CUDA_DEVICE_ORDER"
_LONGEST_ARGUMENT = 20_000
_MOST_OUTPUTS = 100
_PATIENCE = 60
_NEEDS_PYTHON = 'command -v python3 >/dev/null || { echo "a Python action needs python3 in the image" >&2; exit 127; }'


class ContainerCall:
    """Turns an attempt's action into the `command` that runs it in a container.

    `own` has the attempt's own variables, and `paths` and `written` must be visible inside. Creating one may write
    files, whose paths it adds to `scratch`, and may raise OSError.
    """

    def __init__(
        self,
        activated: ActivatedEnv,
        runners: RunnerPool,
        umask: int,
        action: Command | PythonCall,
        own: dict[str, str],
        paths: list[str],
        written: list[str],
        scratch: list[str],
    ) -> None:
        assert activated.engine
        self._runners, self._activated, self._engine = runners, activated, activated.engine
        self._own, self._scratch = own, scratch
        self._exchange = ""
        given: dict[str, str] = dict(action.get("env", {}))
        gpus = given[_GPUS].split(",") if given.get(_GPUS) else []
        inside = {name: given.pop(name) for name in list(given) if is_system_variable(name)}
        numbering = given.get(_NUMBERING) or os.environ.get(_NUMBERING) or "FASTEST_FIRST"
        if gpus and self._engine.is_detached:  # the container has only the leased GPUs, and counts them from 0
            gpus = devices_for(self._engine.name, gpus, numbering)
            inside[_GPUS] = ",".join(map(str, range(len(gpus))))
        elif gpus:  # the container has all GPUs, so the image must not count them in an order of its own
            inside[_NUMBERING] = numbering
        body = self._call(action) if "function" in action else str(action["command"])
        named = [name for name in re.findall(r"\$\{?([A-Za-z_]\w*)", body) if not is_system_variable(name)]
        names = sorted({*CORE_COUNTS, "PWFLOW_HOST", *self._own, *given, *named})
        inner = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in inside.items())
        before = activated.setup
        if not self._engine.is_detached:  # Apptainer mounts the user's home, and passes in variables with its prefix
            inner += "".join(line + "\n" for line in WITHOUT_USER_PACKAGES.values())
            passed = [f"{engine.upper()}ENV_{name}" for engine in APPTAINERS for name in SEARCH_PATHS]
            before = unsetting(filter(os.environ.__contains__, passed), given) + before
        inner += f"umask {umask:03o}\n{activated.activation}{body}"
        if len(inner) > _LONGEST_ARGUMENT:
            inner = ". " + shlex.quote(self._write(".sh", os.fsencode(inner)))
        paths = [*paths, *written, *activated.folders]
        outputs = [os.path.realpath(path) for path in written] if len(written) <= _MOST_OUTPUTS else [os.getcwd()]
        script = self._engine.script(inner, self._own[MARK], names, mounts_for(paths), gpus, outputs)
        self.command: Command = {"command": before + script, "env": given}
        if "timeout" in action:
            self.command["timeout"] = action["timeout"]
        if "command" in action and "input_list" in action:
            self.command["input_list"] = action["input_list"]

    def _write(self, ending: str, data: bytes) -> str:
        path = os.path.abspath(os.path.join(self._activated.scratch_folder, self._own[MARK].split()[-1] + ending))
        make_folders(os.path.dirname(path))
        self._scratch.append(path)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        return path

    def _call(self, action: PythonCall) -> str:
        """Only Podman can pass a socket in, so the runner reads its one call from a file and appends its reply."""
        runners = self._runners
        call = protocol.encode({"op": "call", "action": action["function"], "env": self._own, "view": action["view"]})
        self._exchange = self._write("call", _payload() + runners.library + runners.actions[action["function"]] + call)
        self._reply_at = os.path.getsize(self._exchange)
        argv = ["python3", *python_arguments("runner", _payload(), fd=3)]
        return f"{_NEEDS_PYTHON}\n{shlex.join(argv)} 3<>{shlex.quote(self._exchange)}"

    def outcome(self, status: int) -> ActionExit:
        if status or not self._exchange:
            return {"status": status}
        try:
            with open(self._exchange, "rb") as file:
                file.seek(self._reply_at)
                reply: ActionExit = protocol.decode(file.readline(protocol.UPWARD_LIMIT).rstrip(b"\n"), "status", int)
        except (OSError, protocol.ProtocolError):
            return {"status": 1, "error": "Python ended before the action returned"}
        reply.pop("totals", None)
        return reply

    def remove(self) -> None:
        """Removes the container, which a killed engine may have left, or its daemon may just be starting."""
        argv = [*self._runners.spawner.bash, "-c", self._activated.setup + self._engine.removal(self._own[MARK])]
        with suppress(TimeoutExpired):  # its processes are still found by their mark
            run(argv, stdin=DEVNULL, capture_output=True, timeout=_PATIENCE)


@lru_cache(maxsize=None)
def _payload() -> bytes:
    return received_payload() or build_payload()


# Mounts

_MOST_LINKS = 40
_KERNEL_FOLDERS = ("/dev/", "/proc/", "/sys/")
_IMAGES_OWN = ("/bin/", "/etc/", "/lib/", "/lib64/", "/sbin/", "/usr/")
_TOO_WIDE = ("/", "/opt", "/root", "/run", "/var")


def mounts_for(paths: Iterable[str]) -> list[tuple[str, str]]:
    """Returns what to mount so that `paths` lead to the same files in a container: each real path and the one inside.

    A file brings its whole folder, since an index may lie beside it, unless that would hide a part of the image.
    """
    top = os.getcwd()
    wanted: set[str] = set()
    for path in paths:
        path = os.path.abspath(path)
        for _ in range(_MOST_LINKS):
            if (path + "/").startswith(_KERNEL_FOLDERS) and not path.startswith("/dev/shm/"):
                break
            seen = top
            if not (path + "/").startswith(top + "/"):
                seen = path if os.path.isdir(path) else os.path.dirname(path)
                if seen in _TOO_WIDE or (seen + "/").startswith(_IMAGES_OWN):
                    seen = path
                wanted.add(seen)
            if (followed := _through_first_link(path, seen)) == path:
                break
            path = followed
    mounts: list[tuple[str, str]] = []
    for target in sorted(wanted | {top}, key=lambda path: path.split("/")):
        is_covered = mounts and target.startswith(mounts[-1][1] + "/")
        if target != "/" and not is_covered and os.path.exists(target):
            mounts.append((os.path.realpath(target), target))
    return mounts


def _through_first_link(path: str, mounted: str) -> str:
    """Returns `path` with the first link below the folder `mounted` replaced by its target."""
    parts = [part for part in path[len(mounted) :].split("/") if part]
    for depth in range(1, len(parts) + 1):
        link = os.path.join(mounted, *parts[:depth])
        if os.path.islink(link):
            return os.path.normpath(os.path.join(os.path.dirname(link), os.readlink(link), *parts[depth:]))
    return path


# GPUs. A lease is in CUDA's numbers, which put the fastest first and count only those that a job's cgroup allows.
# Podman and Docker count all of the machine's, by their slots. Only a UUID means the same to both.

_CDI_SPECS = ("/etc/cdi/*", "/var/run/cdi/*")
_CUDA_PATIENCE = 120
# This runs in a process of its own, since the driver reads its variables only once.
_ASK_CUDA = """
import ctypes, sys, uuid
cuda, device, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
if cuda.cuInit(0) == 0:
    for number in range(int(sys.argv[1])):
        if cuda.cuDeviceGet(ctypes.byref(device), number) == 0 and cuda.cuDeviceGetUuid(raw, device) == 0:
            print("GPU-" + str(uuid.UUID(bytes=raw.raw)))
"""
_uuids: dict[tuple[str, str], list[str]] = {}


def devices_for(engine: str, ids: list[str], numbering: str) -> list[str]:
    """Returns the GPUs' UUIDs, or `ids` where those will not do. `numbering` is CUDA_DEVICE_ORDER. Raises OSError."""
    leased = ",".join(ids)
    if "MIG-" in leased:  # CUDA would name the whole card, and not the slice
        return ids
    uuids = _uuids.get((leased, numbering)) or _ask_cuda(leased, numbering, len(ids))
    if len(uuids) != len(ids):
        return ids
    _uuids[leased, numbering] = uuids
    return uuids if engine == "docker" or _are_in_cdi(uuids) else ids


def _ask_cuda(leased: str, numbering: str, count: int) -> list[str]:
    argv = [sys.executable, "-I", "-S", "-c", _ASK_CUDA, str(count)]
    variables = {**os.environ, _GPUS: leased, _NUMBERING: numbering}
    try:
        answer = run(argv, env=variables, stdin=DEVNULL, capture_output=True, timeout=_CUDA_PATIENCE)
    except TimeoutExpired:
        raise OSError(f"CUDA's driver did not name GPU {leased} within {_CUDA_PATIENCE} s") from None
    return [line for line in os.fsdecode(answer.stdout).splitlines() if line.startswith("GPU-")]


def _are_in_cdi(uuids: list[str]) -> bool:
    """Specifications from older NVIDIA toolkits have only numbers."""
    paths = (path for pattern in _CDI_SPECS for path in glob.glob(pattern) if path.endswith((".json", ".yaml")))
    specs = "\n".join(map(read_or_empty, paths))
    return all(uuid in specs for uuid in uuids)
