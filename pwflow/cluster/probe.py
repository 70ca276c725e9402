"""Connects to each host once, outside a run: for `--check-hosts`, which also tries the pools, and `--clear-mounts`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import suppress
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.backends.base import BackendError, backend_named
from pwflow.cluster.choice import cluster_for
from pwflow.cluster.connections import CLEARING, Connections
from pwflow.cluster.registry import resources_of
from pwflow.cluster.spec import Cluster, HostSpec, PoolSpec
from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration, show_size
from pwflow.errors import PwflowError
from pwflow.model.paths import show_name
from pwflow.remote.files.stamps import is_visible
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, FromWorker, Hello, RunTask, WrittenFile

_SECOND = 1_000_000_000
_SLOW = 2.0
_SKEW = 2.0
_TOUCHES = 20
_MOUNT_ADVICE = "mount NFS without nocto or with lookupcache=positive, and FUSE with shorter cache timeouts"


class HostFinding(NamedTuple):
    """What connecting to one host has shown."""

    spec: HostSpec
    problem: str | None
    seconds: float = 0.0
    python: str = ""
    cores: int = 0
    found_cores: int = 0
    mem: int = 0
    gpus: int = 0
    workdir: str = ""
    shared: bool = False
    clock_offset: float = 0.0


class _HostChecker:
    """A host's finding is entered when its trial of the folder has ended."""

    def __init__(self, cluster: Cluster, settings: Settings, run: str, witness: str) -> None:
        self.loop = Loop()
        self.connections = Connections(self.loop, cluster, settings, self, run, witness)
        self._witness, self._file_wait = witness, settings.file_wait
        self.trials: dict[int, FolderTrial] = {}
        self._specs = cluster.hosts
        self._is_staged = cluster.storage == "staged"
        self._began = time.monotonic()
        self.findings: dict[int, HostFinding] = {}

    def host_up(self, index: int, hello: Hello) -> None:
        spec = self._specs[index]
        cores, mem, gpus = resources_of(spec, hello)
        finding = HostFinding(
            spec,
            problem=None,
            seconds=time.monotonic() - self._began,
            python=hello["python"],
            cores=cores,
            found_cores=hello["cores"],
            mem=mem,
            gpus=len(gpus),
            workdir=hello["workdir"] + " (staged)" * (self._is_staged and not spec.is_local),
            shared=hello["shared"] or self._is_staged,
            clock_offset=hello["clock"] - time.time(),
        )
        if spec.is_local or self._is_staged or not finding.shared:
            self.findings[index] = finding
            return

        def enter() -> None:
            self.findings.setdefault(index, finding._replace(problem=self.trials[index].problem))

        send = partial(self.connections.send, index)
        self.trials[index] = FolderTrial(self.loop, f"{self._witness}-{index}", self._file_wait, send, enter)

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        self.findings[index] = HostFinding(self._specs[index], cause)

    def heard(self, index: int, message: FromWorker) -> None:
        if message["op"] == "ended" and index in self.trials:
            self.trials[index].heard(message)


def probe(cluster: Cluster, settings: Settings) -> tuple[list[HostFinding], list[str]]:
    """Returns each host's finding, and remarks on the working folder."""
    run = "check-" + os.urandom(6).hex()
    witness = f".pwflow-{run}"
    try:
        os.close(os.open(witness, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    except OSError as error:
        raise PwflowError(f"cannot write in the working folder: {error.strerror}") from None
    trials: dict[int, FolderTrial] = {}
    try:
        checker = _HostChecker(cluster, settings, run, witness)
        trials = checker.trials
        _visit_hosts(cluster, checker.loop, checker.connections, checker.findings)
        findings = [checker.findings[index] for index in range(len(cluster.hosts))]
        passed = {cluster.hosts[index].name: trial for index, trial in trials.items() if not findings[index].problem}
        lines = list(_remarks(passed, witness))
    finally:
        os.unlink(witness)
        for trial in trials.values():
            trial.clean_up()
    if any(not (finding.problem or finding.shared) for finding in findings):
        lines.append("where the folder is not shared, give the host's `workdir`, or set `storage: staged`")
    return findings, lines


def _visit_hosts(cluster: Cluster, loop: Loop, connections: Connections, results: Sized) -> None:
    """Returns when the connections' observer has put an entry for every host into `results`."""
    try:
        for index in range(len(cluster.hosts)):
            connections.connect(index)
        while len(results) < len(cluster.hosts):
            loop.turn()
    finally:
        connections.close(sweep=False)
        loop.close()


class FolderTrial:
    """One host's trial of the shared folder. `on_end` is called once, when `delay` or `problem` has been found.

    The master and the host each look in vain for a file that the other then writes, which is the worst case for a
    cache. They wait for it as a run does, so the delay is what each step between two machines would cost.
    """

    delay = 0.0
    problem: str | None = None
    has_whole_seconds = False

    def __init__(
        self, loop: Loop, stem: str, patience: float, send: Callable[[RunTask], object], on_end: Callable[[], object]
    ) -> None:
        self._loop, self._patience, self._send, self._on_end = loop, patience, send, on_end
        self._up, self._down = stem + "-up", stem + "-down"
        os.path.exists(self._up)
        self._run(1, f"[ -e {self._down} ] || echo > {self._up}", [self._up], [])

    def _run(self, number: int, command: str, outputs: list[str], awaited: list[WrittenFile]) -> None:
        self._began = time.monotonic()
        self._send(
            {
                "op": "run",
                "attempt": {"id": number, "task": "--check-hosts", "number": 1},
                "slot": {"group": 0, "width": 1, "cores": 1},
                "action": {"command": command},
                "outputs": {"paths": (), "watched": outputs},
                "awaited": awaited,
            }
        )

    def heard(self, result: AttemptResult) -> None:
        if result["id"] == 2:
            self.delay = max(self.delay, time.monotonic() - self._began - result["seconds"])
            self._end(None if result["cause"] == "ok" else self._too_late("the master", "there"))
        elif stamp := result.get("watched", {}).get(self._up):
            self.has_whole_seconds = not stamp[1] % _SECOND
            self._began = time.monotonic()
            self._await((self._up, stamp[0], stamp[1]))
        else:
            said = (result.get("detail") or result.get("tail", "")).strip().rpartition(": ")[2]
            self._end(f"it cannot write in the working folder: {said}; check the mount, and the user's id there")

    def _await(self, file: WrittenFile) -> None:
        self.delay = time.monotonic() - self._began
        if is_visible(*file):
            with open(self._down, "w") as down:
                down.write("\n")
            self._run(2, "true", [], [(self._down, 1, os.stat(self._down).st_mtime_ns)])
        elif self.delay > self._patience:
            self._end(self._too_late("it", "on the master"))
        else:
            self._loop.call_later(0.02, lambda: self._await(file))

    def _too_late(self, writer: str, where: str) -> str:
        wait = show_duration(self._patience)
        return f"a file that {writer} wrote did not show {where} within {wait}; raise file_wait, or {_MOUNT_ADVICE}"

    def _end(self, problem: str | None) -> None:
        self.problem = problem
        self._on_end()

    def clean_up(self) -> None:
        for path in (self._up, self._down):
            with suppress(OSError):
                os.unlink(path)


def _remarks(trials: dict[str, FolderTrial], own_file: str) -> Iterator[str]:
    """What the trials of these hosts and a file of the master's show of the folder, and what to change."""
    times = []
    for _ in range(_TOUCHES):
        time.sleep(0.001)
        os.utime(own_file)
        times.append(os.stat(own_file).st_mtime_ns)
    skew = times[-1] / _SECOND - time.time()
    is_coarse = not any(each % _SECOND for each in times) or any(trial.has_whole_seconds for trial in trials.values())
    step = min((later - earlier for earlier, later in pairwise(times) if later > earlier), default=_SECOND // 10)
    clock = "its clock counts whole seconds" if is_coarse else f"its clock tells {max(1, round(step / 1e6))} ms apart"
    slowest = max(trials, key=lambda name: trials[name].delay, default=None)
    if slowest is None:
        yield f"the working folder: {clock}"
    else:
        delay = trials[slowest].delay
        yield f"the shared folder: a new file shows within {max(delay, 0.1):.1f}s (slowest: {slowest}); {clock}"
        if delay > _SLOW:
            yield f"each step from one host to another may wait that long; {_MOUNT_ADVICE}"
    if is_coarse:
        yield "a Makefile may miss an edit made in the second of a build; use a finer file system, or a Workflowfile"
    if abs(skew) > _SKEW:
        side = "ahead of" if skew > 0 else "behind"
        yield f"the folder's clock is {show_duration(abs(skew))} {side} the master's; set both by NTP, for Makefiles"


class PoolTrial(NamedTuple):
    line: str
    is_usable: bool


def try_pool(pool: PoolSpec) -> PoolTrial:
    shape = pool.shape
    try:
        verdict = backend_named(pool.kind).dry_run(pool)
    except BackendError as error:
        return PoolTrial(f"pool {shape.name}: FAILED: {error}", False)
    parts = [
        pool.nodes > 1 and count(pool.nodes, "node"),
        shape.cores and count(shape.cores, "core"),
        shape.mem and show_size(shape.mem),
        shape.gpus and count(shape.gpus, "GPU"),
        pool.time and show_duration(pool.time),
    ]
    size = f" ({', '.join(part for part in parts if part)})" if any(parts) else ""
    return PoolTrial(f"pool {shape.name}: up to {count(pool.max_jobs, 'job')}{size}; {verdict}", True)


class _MountClearer:
    def __init__(self) -> None:
        self.lines: dict[int, list[str]] = {}

    def host_up(self, index: int, hello: Hello) -> None:
        pass

    def host_lost(self, index: int, cause: str, *_: object, **__: object) -> None:
        self.lines.setdefault(index, ["FAILED: " + cause])

    def heard(self, index: int, message: FromWorker) -> None:
        if message["op"] == "mounts":
            lines = [f"cleared {show_name(path)}" for path in message["cleared"]]
            lines += [f"FAILED: cannot unmount {show_name(path)}" for path in message["stuck"]]
            self.lines[index] = lines or ["nothing to clear"]


def clear_mounts(settings: Settings) -> tuple[list[str], bool]:
    """Has each host unmount what crashed workers left. Returns the lines to print, and whether all hosts are clear."""
    cluster, clearer = cluster_for(settings)._replace(storage=CLEARING), _MountClearer()
    connections = Connections(loop := Loop(), cluster, settings, clearer, "clear-" + os.urandom(6).hex(), "")
    _visit_hosts(cluster, loop, connections, clearer.lines)
    lines = [f"{spec.name}: {line}" for index, spec in enumerate(cluster.hosts) for line in clearer.lines[index]]
    return lines, not any(line.startswith("FAILED") for own in clearer.lines.values() for line in own)
