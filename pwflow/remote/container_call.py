"""One attempt in a container: the order that starts it, how it ended, and its removal."""

from __future__ import annotations

import os
import re
import shlex
import subprocess
from functools import lru_cache

from pwflow.remote import protocol
from pwflow.remote.container_gpus import devices_for
from pwflow.remote.container_mounts import mounts_for
from pwflow.remote.engine_names import APPTAINERS
from pwflow.remote.environments import SEARCH_PATHS, WITHOUT_USER_PACKAGES, unsetting
from pwflow.remote.payload import build_payload, python_arguments, received_payload
from pwflow.remote.processes import MARK
from pwflow.remote.sharing import make_folders
from pwflow.remote.spawning import CORE_COUNTS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.outfitter import Gear
    from pwflow.remote.protocol import Message
    from pwflow.remote.worker import Worker

# The image has its own of these, and the engine on the host needs the host's.
_is_of_the_system = re.compile(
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
    """Making one looks at the task's files, and may write some, which are added to `scratch`."""

    def __init__(self, worker: Worker, gear: Gear, order: Message, written: list[str], scratch: list[str]) -> None:
        assert gear.engine
        self._worker, self._gear, self._engine = worker, gear, gear.engine
        self._order, self._scratch = order, scratch
        self._own = worker.spawner.own_variables(order)
        self._exchange = ""
        given: dict[str, str] = dict(order.get("env", {}))
        gpus = given[_GPUS].split(",") if given.get(_GPUS) else []
        inside = {name: given.pop(name) for name in list(given) if _is_of_the_system(name)}
        numbering = given.get(_NUMBERING) or os.environ.get(_NUMBERING) or "FASTEST_FIRST"
        if gpus and self._engine.is_detached:  # it has only the leased ones, and counts them from 0
            gpus = devices_for(self._engine.name, gpus, numbering)
            inside[_GPUS] = ",".join(map(str, range(len(gpus))))
        elif gpus:  # it has them all, so the image must not count them in an order of its own
            inside[_NUMBERING] = numbering
        body = self._call() if "action" in order else order["command"]
        named = [name for name in re.findall(r"\$\{?([A-Za-z_]\w*)", body) if not _is_of_the_system(name)]
        names = sorted({*CORE_COUNTS, "PWFLOW_HOST", *self._own, *given, *named})
        inner = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in inside.items())
        before = gear.setup
        if not self._engine.is_detached:  # Apptainer mounts the user's home, and passes in variables with its prefix
            inner += "".join(line + "\n" for line in WITHOUT_USER_PACKAGES.values())
            passed = [f"{engine.upper()}ENV_{name}" for engine in APPTAINERS for name in SEARCH_PATHS]
            before = unsetting(filter(os.environ.__contains__, passed), given) + before
        inner += f"umask {worker.settings['umask']:03o}\n{gear.activation}{body}"
        if len(inner) > _LONGEST_ARGUMENT:
            inner = ". " + shlex.quote(self._write(".sh", os.fsencode(inner)))
        paths = [*order["paths"], *written, *gear.folders]
        if "member" in order:
            paths.append(order["member"]["folder"])
        outputs = [os.path.realpath(path) for path in written] if len(written) <= _MOST_OUTPUTS else [os.getcwd()]
        script = self._engine.script(inner, self._own[MARK], names, mounts_for(paths), gpus, outputs)
        self.order = {key: value for key, value in order.items() if key != "action"}
        self.order.update(command=before + script, env=given)

    def _write(self, ending: str, data: bytes) -> str:
        path = os.path.abspath(os.path.join(self._gear.scratch_folder, self._own[MARK].split()[-1] + ending))
        make_folders(os.path.dirname(path))
        self._scratch.append(path)
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(data)
        return path

    def _call(self) -> str:
        """No engine but Podman passes a socket in. So a runner reads one call from a file, and adds its reply."""
        runners, order = self._worker.runners, self._order
        call = protocol.encode({"op": "call", "action": order["action"], "env": self._own, "view": order["view"]})
        self._exchange = self._write("call", _payload() + runners.library + runners.actions[order["action"]] + call)
        self._reply_at = os.path.getsize(self._exchange)
        argv = ["python3", *python_arguments("runner", _payload(), fd=3)]
        return f"{_NEEDS_PYTHON}\n{shlex.join(argv)} 3<>{shlex.quote(self._exchange)}"

    def outcome(self, status: int) -> Message:
        if status or not self._exchange:
            return {"status": status}
        try:
            with open(self._exchange, "rb") as file:
                file.seek(self._reply_at)
                reply = protocol.decode(file.readline(protocol.UPWARD_LIMIT).rstrip(b"\n"), "status", int)
        except (OSError, protocol.ProtocolError):
            return {"status": 1, "error": "Python ended before the action returned"}
        return {key: value for key, value in reply.items() if key != "totals"}

    def remove(self) -> None:
        """An engine that was killed may have left the container, or have had a daemon begin to start it."""
        argv = [*self._worker.spawner.bash, "-c", self._gear.setup + self._engine.removal(self._own[MARK])]
        try:
            subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
        except subprocess.TimeoutExpired:
            pass  # its processes are still found by their mark


@lru_cache(maxsize=None)
def _payload() -> bytes:
    return received_payload() or build_payload()
