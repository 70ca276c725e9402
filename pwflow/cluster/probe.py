"""Connects to each host once, outside a run: for `--check-hosts`, which also tries the pools, and `--clear-mounts`."""

from __future__ import annotations

import os
import time
from collections.abc import Sized
from typing import TYPE_CHECKING, NamedTuple

from pwflow.cluster.backends.base import BackendError, backend_named
from pwflow.cluster.choice import cluster_for
from pwflow.cluster.connections import CLEARING, Connections, HostObserver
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
    def __init__(self, cluster: Cluster) -> None:
        self._specs = cluster.hosts
        self._is_staged = cluster.storage == "staged"
        self._began = time.monotonic()
        self.findings: dict[int, HostFinding] = {}

    def host_up(self, index: int, hello: Hello) -> None:
        spec = self._specs[index]
        cores, mem, gpus = resources_of(spec, hello)
        self.findings[index] = HostFinding(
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

    def host_lost(self, index: int, cause: str, safe_at: float | None, for_good: bool) -> None:
        self.findings[index] = HostFinding(self._specs[index], cause)

    def heard(self, index: int, message: FromWorker) -> None:
        pass


def probe(cluster: Cluster, settings: Settings) -> list[HostFinding]:
    run = "check-" + os.urandom(6).hex()
    witness = f".pwflow-{run}"
    try:
        os.close(os.open(witness, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    except OSError as error:
        raise PwflowError(f"cannot write in the working folder: {error.strerror}") from None
    checker = _HostChecker(cluster)
    try:
        _visit_hosts(cluster, settings, checker, checker.findings, run, witness)
    finally:
        os.unlink(witness)
    return [checker.findings[index] for index in range(len(cluster.hosts))]


def _visit_hosts(
    cluster: Cluster, settings: Settings, observer: HostObserver, results: Sized, run: str, witness: str = ""
) -> None:
    """Returns when the observer has put an entry for every host into `results`."""
    loop = Loop()
    connections = Connections(loop, cluster, settings, observer, run, witness)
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
    _visit_hosts(cluster, settings, clearer, clearer.lines, "clear-" + os.urandom(6).hex())
    lines = [f"{spec.name}: {line}" for index, spec in enumerate(cluster.hosts) for line in clearer.lines[index]]
    return lines, not any(line.startswith("FAILED") for own in clearer.lines.values() for line in own)
