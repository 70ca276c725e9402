"""The master's lasting connection to each host: greetings, heartbeats, and the one event of its loss."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from pwflow.cluster import validation as reports
from pwflow.cluster.routes import Routes
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.cluster.validation import Message
from pwflow.config.settings import Settings
from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.remote.files.work_folder import attribute
from pwflow.remote.machine import raise_file_limit
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    from pwflow.cluster.autoscale.joining import ReceptionDoor as Reception


# The variables that a host's tasks inherit from the master.


OF_ONE_MACHINE = (
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|HOSTTYPE|MACHTYPE|OSTYPE|PWD|OLDPWD|SHLVL|_|TMPDIR|TMP|TEMP"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_.*|SSH_.*|KRB5CCNAME|TMUX.*|STY"
    r"|GPG_TTY|GPG_AGENT_INFO|(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|SLURMD?_.*|PBS_.*|LSB_.*|PMIX?_.*|OMPI_COMM_WORLD_.*|PWFLOW_(MARK|JOB)"
)
"""A pattern that bash reads too."""

# How a host finds programs, the network and its services. They serve only where the master passes none of its own.
_OF_A_SITE = (
    r"PATH|MODULE(PATH|S).*|LMOD_.*|BASH_FUNC_(_?module(_raw)?|ml)\W*|(?i:(https?|ftp|all|no)_proxy)"
    r"|(DOCKER|CONTAINERS?|APPTAINER|SINGULARITY|XDG|GFARM)_.*|(LOCAL_?)?SCRATCH.*"
)


def kept_of_the_login(spec: HostSpec, settings: Settings) -> str | None:
    """A pattern for the variables that a host keeps of those it starts with, or None for all.

    An SSH login has read the user's `.bashrc`, whose variables a task must not have on some hosts and lack on others.
    """
    if spec.is_local or spec.launcher not in ("ssh", "mpirun"):
        return None
    asked_for = re.findall(r"(\w+)=", spec.python) + re.findall(r"\$\{?(\w+)", settings.software_dir or "")
    return "|".join([OF_ONE_MACHINE, _OF_A_SITE, *asked_for])


def inherited(pass_env: tuple[str, ...] | None, is_local: bool) -> dict[str, str]:
    """For the master's own machine this is the whole environment; elsewhere it goes on top of what is kept."""

    def passes(name: str) -> bool:
        if re.fullmatch(OF_ONE_MACHINE, name) and name != "SLURM_CONF":
            return is_local or name in (pass_env or ())
        return pass_env is None or (is_local and name == "PATH") or any(fnmatchcase(name, p) for p in pass_env)

    return {name: value for name, value in os.environ.items() if name and passes(name)}


def umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


# What a worker is told about its storage when it starts.


CLEARING = "clearing"
"""In place of a kind of storage: workers start only to clear mounts."""


def gfarm_path(cluster: Cluster) -> str | None:
    """Where the working folder lies in Gfarm, if it does and the hosts share it."""
    path = attribute(".", "path") if cluster.storage == "shared" else None
    if path is None and cluster.storage == "shared" and cluster.locality.provider == "gfarm":
        raise PwflowError("the hosts file says 'locality: gfarm', but the working folder is not in a gfarm2fs mount")
    return path


def setup(cluster: Cluster, spec: HostSpec, root: str) -> Message:
    """Entries for the setup message. There are none for a plain shared folder."""
    if cluster.storage == CLEARING:
        return {"workdir": "/", "storage": {"clear_mounts": True}}
    if cluster.storage == "staged" and spec.is_local:
        return {"workdir": root, "storage": {}}
    if cluster.storage == "staged":  # the master fetches what failed by that name, and then applies the user's choice
        return {"storage": {"staged": spec.workdir}, "failed_target": "rename"}
    if (path := gfarm_path(cluster)) is not None:
        return {"storage": {"gfarm": path, "tell_names": True}}
    return {"storage": {"tell_names": True}} if cluster.locality.command else {}


_FAREWELL = 5.0
_MOST_UNSENT = 1 << 20
_MANY_HOSTS = 200
_TURNED_DOWN = ("permission denied", "host key", "authentication")


class Listener(Protocol):
    def host_up(self, index: int, hello: Message) -> None: ...

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        """`safe_at` is when its tasks are sure to be paused, or None if they are known to be gone."""

    def heard(self, index: int, message: Message) -> None:
        """May raise ProtocolError."""


class _Connection:
    def __init__(self, number: int, index: int, mark: str) -> None:
        self.number = number
        self.index = index
        self.mark = mark
        self.heard_at: float | None = None
        """None until it has greeted."""
        self.echoed_at = 0.0
        self.swept = False
        self.attachments: set[str] = set()


class Connections:
    """Hosts are known by their index in `cluster.hosts`. Those that are added follow."""

    def __init__(
        self,
        loop: Loop,
        cluster: Cluster,
        settings: Settings,
        listener: Listener,
        run: str,
        witness: str,
        dead_runs: Sequence[str] = (),
    ) -> None:
        """`witness` is a new file in the working folder, by which a host shows that it shares the folder."""
        self._loop = loop
        self._cluster = cluster
        self._specs = list(cluster.hosts)
        self._settings = settings
        self._listener = listener
        self.run = run
        self.witness = witness
        self._root = os.getcwd()
        self._routes = Routes(loop, cluster, settings, self._root, self._heard, self._ended)
        self._by_number: dict[int, _Connection] = {}
        self._by_index: dict[int, _Connection] = {}
        self._dead_marks = [run + "." for run in dead_runs]
        self._to_sweep = [list(self._dead_marks) for _ in cluster.hosts]
        self._greeted: set[int] = set()
        self.is_closing = False
        self._watched_at = self._excused_until = monotonic()
        if len(cluster.hosts) > _MANY_HOSTS or cluster.pools:
            raise_file_limit()
        self._watch()

    @property
    def may_have_orphans(self) -> bool:
        return any(mark.startswith(self.run) for marks in self._to_sweep for mark in marks)

    def open_door(self, reception: Reception) -> None:
        from pwflow.cluster.autoscale.joining import Door

        self._routes.door = Door(self._loop, self._settings, self.witness, reception, self._heard, self._ended)

    def add(self, spec: HostSpec) -> None:
        """One more host, which is connected at once."""
        self._specs.append(spec)
        self._to_sweep.append(list(self._dead_marks))
        self.connect(len(self._specs) - 1)

    def release(self, index: int) -> None:
        """Let the worker of a host go that has no task. Its end is reported as any other."""
        connection = self._by_index.get(index)
        if connection:
            connection.swept = True
            self.send(index, {"op": "bye", "sweep": False})
            patience = 0 if connection.heard_at is None else _FAREWELL
            self._loop.call_later(patience, lambda: self._drop(connection, "it was let go"))

    def connect(self, index: int) -> None:
        number = next(self._routes.numbers)
        connection = self._by_number[number] = self._by_index[index] = _Connection(
            number, index, f"{self.run}.{number}."
        )
        self._routes.launch(number, self._specs[index], connection.mark, protocol.encode(self._setup(index)))

    def _setup(self, index: int) -> Message:
        spec: HostSpec = self._specs[index]
        settings = self._settings
        return {
            "op": "setup",
            "workdir": spec.workdir or self._root,
            "witness": self.witness,
            "env": inherited(settings.pass_env, spec.is_local) | {"PWFLOW_HOST": spec.name},
            "inherit": not spec.is_local,
            "kept": kept_of_the_login(spec, settings),
            "umask": umask(),
            "sweep": self._to_sweep[index],
            "heartbeat": settings.heartbeat,
            "grace": settings.grace,
            "file_wait": settings.file_wait,
            "hash_limit": settings.hash_limit,
            "failed_target": settings.failed_target,
            **setup(self._cluster, spec, self._root),
        }

    def send(self, index: int, message: Message, attachments: Sequence[Message] = ()) -> None:
        connection = self._by_index.get(index)
        if connection and connection.heard_at is not None:
            for attachment in attachments:
                if attachment["id"] not in connection.attachments:
                    connection.attachments.add(attachment["id"])
                    self._routes.send(connection.number, protocol.encode(attachment))
            self._routes.send(connection.number, protocol.encode(message))

    def number_of(self, index: int) -> int | None:
        """Tells a host's present connection from its earlier ones."""
        connection = self._by_index.get(index)
        return connection.number if connection else None

    def index_of(self, number: int) -> int | None:
        connection = self._by_number.get(number)
        return connection.index if connection else None

    def _heard(self, number: int, line: bytes) -> None:
        connection = self._by_number.get(number)
        if connection is None:
            return
        try:
            message = protocol.decode(line)
            reports.check(message)
            if connection.heard_at is None:
                self._first_words(connection, message)
                return
            connection.heard_at = monotonic()
            if message["op"] == "beat":
                self._echo(connection, message["at"])
            elif message["op"] == "swept":
                connection.swept = True
                if not self.is_closing:  # else it has yet to remove its work folder
                    self._drop(connection, "its worker was killed")
            else:
                self._listener.heard(connection.index, message)
        except protocol.ProtocolError as error:
            self._drop(connection, f"its worker sent {error}")

    def _echo(self, connection: _Connection, at: float) -> None:
        # A worker that sends beats but reads nothing must not make the echoes pile up.
        is_due = monotonic() - connection.echoed_at > self._settings.heartbeat / 2
        if is_due or self._routes.backlog(connection.number) < _MOST_UNSENT:
            connection.echoed_at = monotonic()
            self._routes.send(connection.number, protocol.encode({"op": "echo", "at": at}))

    def _first_words(self, connection: _Connection, message: Message) -> None:
        if message["op"] == "refuse":
            self._drop(connection, message["cause"][:500], for_good=connection.index not in self._greeted)
        elif message["op"] != "hello" or message["protocol"] != protocol.VERSION:
            raise protocol.ProtocolError("something other than a greeting")
        else:
            connection.heard_at = monotonic()
            self._greeted.add(connection.index)
            self._to_sweep[connection.index] = []
            self._listener.host_up(connection.index, message)

    def _drop(self, connection: _Connection, cause: str, for_good: bool = False) -> None:
        self._ended(connection.number, cause, for_good)
        self._routes.drop(connection.number, cause)

    def _ended(self, number: int, cause: str, for_good: bool = False) -> None:
        connection = self._by_number.pop(number, None)
        if connection is None:
            return
        index = connection.index
        del self._by_index[index]
        if self.is_closing:
            return
        safe_at = None
        if connection.heard_at is None:
            # Trying a refused login again and again gets accounts locked.
            for_good |= any(sign in cause.lower() for sign in _TURNED_DOWN)
            for_good |= "Python did not start" in cause and index not in self._greeted
        elif not connection.swept:
            self._to_sweep[index].append(connection.mark)
            safe_at = connection.heard_at + protocol.LOST_BEATS * self._settings.heartbeat
        self._listener.host_lost(index, cause, safe_at, for_good)

    def _watch(self) -> None:
        now, beat = monotonic(), self._settings.heartbeat
        if now - self._watched_at > 2 * beat:  # it is we who were away, as after Ctrl-Z
            self._excused_until = now + protocol.LOST_BEATS * beat
        self._watched_at = now
        if now > self._excused_until:
            cause = f"no sign of life for {show_duration(protocol.LOST_BEATS * beat)}"
            since = now - protocol.LOST_BEATS * beat
            self._routes.drop_gateways(cause, since)
            for connection in list(self._by_number.values()):
                if connection.heard_at is not None and connection.heard_at < since:
                    # A branch that has stopped may have had its last beat a little after this worker's.
                    self._routes.drop_gateways(cause, since + 2 * beat, connection.number)
                    self._drop(connection, cause)
        self._loop.call_later(beat / 2, self._watch)

    def drop_all(self, cause: str) -> None:
        for connection in list(self._by_number.values()):
            self._drop(connection, cause)
        self._routes.drop_gateways(cause)

    def close(self, sweep: bool) -> None:
        """Let the workers go. With `sweep`, they also end the processes that tasks have set apart to outlive them."""
        self.is_closing = True
        for connection in list(self._by_number.values()):
            if connection.heard_at is None:
                self._drop(connection, "the run is over")
            else:
                self.send(connection.index, {"op": "bye", "sweep": sweep})
        deadline = monotonic() + min(_FAREWELL, protocol.LOST_BEATS * self._settings.heartbeat)
        while self._by_number and monotonic() < deadline:
            self._loop.turn(0.1)
        self.drop_all("the run is over")
        if self._routes.door:
            self._routes.door.close("the run is over")
        while not self._routes.is_closed and monotonic() < deadline + _FAREWELL:
            self._loop.turn(0.1)
