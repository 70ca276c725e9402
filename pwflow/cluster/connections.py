"""The master's connection to each host: the setup message, the greeting, heartbeats, and the loss of the host.

A connection that has been opened ends with exactly one `host_lost`, unless the run closes it. Every message is
validated here before it is passed on.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from time import monotonic
from typing import TYPE_CHECKING, Protocol

from pwflow.cluster import validation
from pwflow.cluster.launchers.base import Connection, Launch, Launcher, Routes
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.config.settings import Settings
from pwflow.config.units import show_duration
from pwflow.errors import PwflowError
from pwflow.model.paths import show_name
from pwflow.remote.files.work_folder import attribute
from pwflow.remote.machine import raise_file_limit
from pwflow.remote.wire import protocol
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import Attachment, FromWorker, Hello, ToWorker, WorkerSetup

OF_ONE_MACHINE = (
    r"HOME|USER|LOGNAME|SHELL|MAIL|HOST|HOSTNAME|HOSTTYPE|MACHTYPE|OSTYPE|PWD|OLDPWD|SHLVL|_|TMPDIR|TMP|TEMP"
    r"|DISPLAY|WAYLAND_DISPLAY|XAUTHORITY|XDG_RUNTIME_DIR|XDG_SESSION_.*|DBUS_.*|SSH_.*|KRB5CCNAME|TMUX.*|STY"
    r"|GPG_TTY|GPG_AGENT_INFO|(CUDA|NVIDIA|ROCR|HIP)_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL"
    r"|SLURMD?_.*|PBS_.*|LSB_.*|PMIX?_.*|OMPI_COMM_WORLD_.*|PWFLOW_(MARK|JOB|POD.*)"
    r"|SGE_(O_|TASK_|STD|JOB_|HGR_|CWD_|BINDING|ACCOUNT).*|PE_HOSTFILE|_CONDOR_(.*_AD|SCRATCH_DIR|SLOT.*|JOB_.*)"
    + r"|JOB_(ID|NAME|SCRIPT)|N(SLOTS|HOSTS|QUEUES)|QUEUE|PE"
    * ("SGE_ROOT" in os.environ)  # else they are the user's
)
"""The variables that describe one machine, and are not passed to another. Bash reads this pattern too."""

# The variables by which a host finds programs, the network and services. The master's own values override them.
_OF_A_SITE = (
    r"PATH|MODULE(PATH|S).*|LMOD_.*|BASH_FUNC_(_?module(_raw)?|ml)\W*|(?i:(https?|ftp|all|no)_proxy)"
    r"|(DOCKER|CONTAINERS?|APPTAINER|SINGULARITY|XDG|GFARM)_.*|(LOCAL_?)?SCRATCH.*"
)
CLEARING = "clearing"  # stands in for the kind of storage when workers start only to clear mounts

_EXIT_PATIENCE = 5.0
_MOST_UNSENT = 1 << 20
_MANY_HOSTS = 200
_LOGIN_REFUSALS = ("permission denied", "host key", "authentication")


class HostObserver(Protocol):
    def host_up(self, index: int, hello: Hello) -> None: ...

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        """`safe_at` is when the host's tasks are sure to be paused, or None if they are known to be gone."""

    def heard(self, index: int, message: FromWorker) -> None:
        """May raise ProtocolError."""


class _Worker:
    """One connection to a host's worker. A host that is connected again gets a new one, with a new number."""

    def __init__(self, number: int, index: int, mark: str, connection: Connection) -> None:
        self.connection = connection
        self.number = number
        self.index = index
        self.mark = mark
        self.heard_at: float | None = None  # None until the worker has greeted
        self.echoed_at = 0.0
        self.swept = False  # True once none of its tasks' processes can be left on the host
        self.attachments: set[str] = set()
        self.is_suspended = False


class Connections:
    """Hosts are known by their index in `cluster.hosts`. Hosts that are added later get the next indexes."""

    def __init__(
        self,
        loop: Loop,
        cluster: Cluster,
        settings: Settings,
        observer: HostObserver,
        run: str,
        witness: str,
        dead_runs: Sequence[str] = (),
        launcher: Callable[[Routes], Launcher] | None = None,
        clock: Callable[[], float] = monotonic,
    ) -> None:
        """`witness` is a new file in the working folder, by which a host shows that it shares the folder.

        `launcher` makes the launcher for every host, in place of the one that its spec names.
        """
        self.clock = clock
        self.loop = loop
        self._specs = list(cluster.hosts)
        self.settings = settings
        self._observer = observer
        self.run = run
        self.witness = witness
        self.routes = Routes(loop, cluster, settings, self._on_line, self._on_end)
        self._launcher = launcher and launcher(self.routes)
        self._by_number: dict[int, _Worker] = {}
        self._by_index: dict[int, _Worker] = {}
        self._dead_marks = [run + "." for run in dead_runs]
        # For each host, the marks of lost workers and dead runs whose processes its next worker has to end.
        self._to_sweep = [list(self._dead_marks) for _ in cluster.hosts]
        self._greeted: set[int] = set()
        self.is_closing = False
        self._checked_at = self._excused_until = self.clock()
        if len(cluster.hosts) > _MANY_HOSTS or cluster.pools:
            raise_file_limit()
        self._check_heartbeats()

    @property
    def may_have_orphans(self) -> bool:
        return any(mark.startswith(self.run) for marks in self._to_sweep for mark in marks)

    def add(self, spec: HostSpec) -> None:
        """Adds a host, and connects it at once."""
        self._specs.append(spec)
        self._to_sweep.append(list(self._dead_marks))
        self.connect(len(self._specs) - 1)

    def release(self, index: int) -> None:
        """Lets the worker of a host without tasks exit. Its end is reported like any other."""
        if worker := self._by_index.get(index):
            worker.swept = True
            self.send(index, {"op": "bye", "sweep": False})
            patience = 0 if worker.heard_at is None else _EXIT_PATIENCE
            self.loop.call_later(patience, lambda: self._drop(worker, "it was let go"))

    def excuse(self, index: int, is_suspended: bool) -> None:
        """A host whose job is suspended is silent, but not lost. Its silence counts from when it is resumed."""
        if (worker := self._by_index.get(index)) and worker.heard_at is not None:
            worker.is_suspended, worker.heard_at = is_suspended, self.clock()

    def connect(self, index: int) -> None:
        host, number = self._specs[index], next(self.routes.numbers)
        launcher, mark = self._launcher or self.routes.launcher_for(host), f"{self.run}.{number}."
        connection = launcher.connect(host, Launch(number, protocol.encode(self._setup(index, launcher)), mark))
        self._by_number[number] = self._by_index[index] = _Worker(number, index, mark, connection)
        self.loop.call_later(0, validation.declared_fields)  # it is slow, so it overlaps with the worker's start

    def _setup(self, index: int, launcher: Launcher) -> WorkerSetup:
        host, settings, cluster, root = self._specs[index], self.settings, self.routes.cluster, self.routes.root
        setup: WorkerSetup = {
            "op": "setup",
            "workdir": host.workdir or root,
            "witness": self.witness,
            "env": _passed_variables(settings.pass_env, host.is_local) | {"PWFLOW_HOST": host.name},
            "inherit": not host.is_local,
            "kept": _kept_login_variables(host, settings) if launcher.reads_bashrc else None,
            "umask": _umask(),
            "sweep": self._to_sweep[index],
            "heartbeat": settings.heartbeat,
            "grace": settings.grace,
            "file_wait": settings.file_wait,
            "hash_limit": settings.hash_limit,
            "failed_target": settings.failed_target,
        }
        if host.job or settings.hosts is not None or not cluster.is_one_host:
            setup["env"]["CUDA_VISIBLE_DEVICES"] = ""  # a task that has leased GPUs is given its own value
        if host.launcher == "pod":
            setup["env"] = _for_image(setup["env"], settings.pass_env or ())
        elif host.images:  # proxies need the user's credentials, and pass on only what their tasks name
            setup["env"] = _passed_variables(None, is_local=True)
        if host.volume:
            setup["volume"] = host.volume
        if host.scratch:
            setup["scratch"] = host.scratch
        if cluster.storage == CLEARING:
            setup["workdir"], setup["storage"] = "/", {"clear_mounts": True}
        elif cluster.storage == "staged" and host.is_local:
            setup["workdir"], setup["storage"] = root, {}
        elif cluster.storage == "staged":
            setup["storage"] = {"staged": host.workdir}
            setup["failed_target"] = "rename"  # the master fetches the renamed outputs, and then applies the setting
        elif (path := gfarm_path(cluster)) is not None:
            setup["storage"] = {"gfarm": path, "tell_names": True}
        elif cluster.locality.command:
            setup["storage"] = {"tell_names": True}
        return setup

    def send(self, index: int, message: ToWorker, attachments: Sequence[Attachment] = ()) -> None:
        """Drops the message unless the host is up. Each attachment is sent once on a connection."""
        worker = self._by_index.get(index)
        if worker and worker.heard_at is not None:
            for attachment in attachments:
                if attachment["id"] not in worker.attachments:
                    worker.attachments.add(attachment["id"])
                    worker.connection.send(protocol.encode(attachment))
            worker.connection.send(protocol.encode(message))

    def number_of(self, index: int) -> int | None:
        """The number of the host's present connection, which tells it from the host's earlier ones."""
        worker = self._by_index.get(index)
        return worker.number if worker else None

    def greeted_number_of(self, index: int) -> int | None:
        """The same, but None until the worker has greeted."""
        worker = self._by_index.get(index)
        return worker.number if worker and worker.heard_at is not None else None

    def index_of(self, number: int) -> int | None:
        worker = self._by_number.get(number)
        return worker.index if worker else None

    def _on_line(self, number: int, line: bytes) -> None:
        worker = self._by_number.get(number)
        if worker is None:
            self.routes.relay(number, line)
            return
        try:
            message: FromWorker = protocol.decode(line)
            validation.check(message)
            if worker.heard_at is None:
                self._on_greeting(worker, message)
                return
            worker.heard_at = self.clock()
            if message["op"] == "beat":
                self._echo(worker, message["at"])
            elif message["op"] == "swept":
                worker.swept = True
                if not self.is_closing:  # at the end of a run, the worker still has to remove its work folder
                    self._drop(worker, message.get("cause", "its worker was killed")[:500])
            else:
                self._observer.heard(worker.index, message)
        except protocol.ProtocolError as error:
            self._drop(worker, f"its worker sent {error}")

    def _echo(self, worker: _Worker, at: float) -> None:
        # A worker that sends beats but reads nothing must not make the echoes pile up.
        is_due = self.clock() - worker.echoed_at > self.settings.heartbeat / 2
        if is_due or worker.connection.backlog() < _MOST_UNSENT:
            worker.echoed_at = self.clock()
            worker.connection.send(protocol.encode({"op": "echo", "at": at}))

    def _on_greeting(self, worker: _Worker, message: FromWorker) -> None:
        if message["op"] == "refuse":
            self._drop(worker, message["cause"][:500], for_good=worker.index not in self._greeted)
        elif message["op"] != "hello" or message["protocol"] != protocol.VERSION:
            raise protocol.ProtocolError("something other than a greeting")
        elif self.routes.cluster.must_share and not message["shared"]:
            self._drop(worker, f"{show_name(message['workdir'])} there is not the master's working folder")
        else:
            worker.heard_at = self.clock()
            self._greeted.add(worker.index)
            self._to_sweep[worker.index] = []
            self._observer.host_up(worker.index, message)

    def _drop(self, worker: _Worker, cause: str, for_good: bool = False) -> None:
        self._on_end(worker.number, cause, for_good)
        worker.connection.drop(cause)

    def _on_end(self, number: int, cause: str, for_good: bool = False) -> None:
        worker = self._by_number.pop(number, None)
        if worker is None:
            return
        index = worker.index
        del self._by_index[index]
        if self.is_closing:
            return
        safe_at = None
        if worker.heard_at is None:
            # Trying a refused login again and again gets accounts locked.
            for_good |= any(sign in cause.lower() for sign in _LOGIN_REFUSALS)
            for_good |= "Python did not start" in cause and index not in self._greeted
        elif not worker.swept:
            self._to_sweep[index].append(worker.mark)
            safe_at = worker.heard_at + protocol.LOST_BEATS * self.settings.heartbeat
        self._observer.host_lost(index, cause, safe_at, for_good)

    def _check_heartbeats(self) -> None:
        now, beat = self.clock(), self.settings.heartbeat
        patience = protocol.LOST_BEATS * beat
        if now - self._checked_at > 2 * beat:  # the master itself was stopped, as by Ctrl-Z
            self._excused_until = now + patience
        self._checked_at = now
        if now > self._excused_until:
            cause, since = f"no sign of life for {show_duration(patience)}", now - patience
            self.routes.drop_gateways(cause, since)
            for worker in list(self._by_number.values()):
                if worker.heard_at is not None and worker.heard_at < since and not worker.is_suspended:
                    # A branch that has stopped may have had its last beat a little after this worker's.
                    self.routes.drop_gateways(cause, since + 2 * beat, worker.number)
                    self._drop(worker, cause)
        self.loop.call_later(beat / 2, self._check_heartbeats)

    def drop_all(self, cause: str) -> None:
        for worker in list(self._by_number.values()):
            self._drop(worker, cause)
        self.routes.drop_gateways(cause)

    def close(self, sweep: bool) -> None:
        """Lets the workers exit. With `sweep`, they also end the processes that tasks have detached."""
        self.is_closing = True
        for worker in list(self._by_number.values()):
            if worker.heard_at is None:
                self._drop(worker, "the run is over")
            else:
                self.send(worker.index, {"op": "bye", "sweep": sweep})
        deadline = self.clock() + min(_EXIT_PATIENCE, protocol.LOST_BEATS * self.settings.heartbeat)
        while self._by_number and self.clock() < deadline:
            self.loop.turn(0.1)
        self.drop_all("the run is over")
        self.routes.close("the run is over")
        while not self.routes.is_closed and self.clock() < deadline + _EXIT_PATIENCE:
            self.loop.turn(0.1)


def _kept_login_variables(host: HostSpec, settings: Settings) -> str:
    """A pattern for the variables that a worker keeps of those that its login shell gave it.

    An SSH login has read the user's `.bashrc`, whose variables a task must not have on some hosts and lack on others.
    """
    asked_for = re.findall(r"(\w+)=", host.python) + re.findall(r"\$\{?(\w+)", settings.software_dir or "")
    return "|".join([OF_ONE_MACHINE, _OF_A_SITE, *asked_for])


def _passed_variables(pass_env: tuple[str, ...] | None, is_local: bool) -> dict[str, str]:
    """On the master's machine these are a task's whole environment. Elsewhere they go on top of the login's."""

    def passes(name: str) -> bool:
        if re.fullmatch(OF_ONE_MACHINE, name) and name != "SLURM_CONF":
            return is_local or name in (pass_env or ())
        return pass_env is None or (is_local and name == "PATH") or any(fnmatchcase(name, p) for p in pass_env)

    return {name: value for name, value in os.environ.items() if name and passes(name)}


def _for_image(variables: dict[str, str], named: tuple[str, ...]) -> dict[str, str]:
    """A pod finds its programs and its cluster by variables of its own."""
    from pwflow.remote.software.containers import is_system_variable

    own = [name for name in variables if is_system_variable(name) or name.startswith(("KUBE", "NVIDIA_"))]
    return {name: value for name, value in variables.items() if name in named or name not in own}


def _umask() -> int:
    mask = os.umask(0o077)
    os.umask(mask)
    return mask


def gfarm_path(cluster: Cluster) -> str | None:
    """Where the working folder lies in Gfarm, if it does and the hosts share it."""
    if cluster.storage != "shared":
        return None
    if (path := attribute(".", "path")) is None and cluster.locality.provider == "gfarm":
        raise PwflowError("the hosts file says 'locality: gfarm', but the working folder is not in a gfarm2fs mount")
    return path
