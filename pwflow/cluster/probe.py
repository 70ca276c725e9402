"""Connects to each host once, outside a run: for `--check-hosts`, which also tries the pools, and `--clear-mounts`."""

from __future__ import annotations

import os
import time
from collections.abc import Sized
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.backends.base import BackendError, backend_named
from pwflow.cluster.choice import cluster_for
from pwflow.cluster.connections import CLEARING, Connections
from pwflow.cluster.folder_trial import FolderTrial, remarks
from pwflow.cluster.registry import resources_of
from pwflow.cluster.spec import Cluster, HostSpec, PoolSpec
from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration, show_size
from pwflow.errors import PwflowError
from pwflow.model.paths import show_name
from pwflow.remote.wire.loop import Loop

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import FromWorker, Hello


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
        lines = list(remarks(passed, witness))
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
