"""Tries each host as a run would, for `--check-hosts`."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from pwflow.cluster.choice import cluster_for
from pwflow.cluster.connections import CLEARING, Connections
from pwflow.cluster.registry import resources_of
from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.cluster.validation import Message
from pwflow.config.settings import Settings
from pwflow.errors import PwflowError
from pwflow.model.paths import show_name
from pwflow.remote.wire.loop import Loop


class Finding(NamedTuple):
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


class _Collector:
    def __init__(self, cluster: Cluster) -> None:
        self._specs = cluster.hosts
        self._is_staged = cluster.storage == "staged"
        self._began = time.monotonic()
        self.findings: dict[int, Finding] = {}

    def host_up(self, index: int, hello: Message) -> None:
        spec = self._specs[index]
        cores, mem, gpus = resources_of(spec, hello)
        self.findings[index] = Finding(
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
        self.findings[index] = Finding(self._specs[index], cause)

    def heard(self, index: int, message: Message) -> None:
        pass


def probe(cluster: Cluster, settings: Settings) -> list[Finding]:
    run = "check-" + os.urandom(6).hex()
    witness = f".pwflow-{run}"
    try:
        os.close(os.open(witness, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
    except OSError as error:
        raise PwflowError(f"cannot write in the working folder: {error.strerror}") from None
    loop, collector = Loop(), _Collector(cluster)
    connections = Connections(loop, cluster, settings, collector, run, witness)
    try:
        for index in range(len(cluster.hosts)):
            connections.connect(index)
        while len(collector.findings) < len(cluster.hosts):
            loop.turn()
    finally:
        os.unlink(witness)
        connections.close(sweep=False)
        loop.close()
    return [collector.findings[index] for index in range(len(cluster.hosts))]


# `--clear-mounts`: has each host unmount what workers that crashed there had mounted.


class _CollectorMounts:
    def __init__(self) -> None:
        self.lines: dict[int, list[str]] = {}
        self.all_is_well = True

    def host_up(self, index: int, hello: Message) -> None:
        pass

    def host_lost(self, index: int, cause: str, *_: object, **__: object) -> None:
        if index not in self.lines:
            self.lines[index] = ["FAILED: " + cause]
            self.all_is_well = False

    def heard(self, index: int, message: Message) -> None:
        if message["op"] == "mounts":
            lines = [f"cleared {show_name(path)}" for path in message["cleared"]]
            lines += [f"FAILED: cannot unmount {show_name(path)}" for path in message["stuck"]]
            self.lines[index] = lines or ["nothing to clear"]
            self.all_is_well &= not message["stuck"]


def clear_mounts(settings: Settings) -> tuple[list[str], bool]:
    """What to print, and whether every host is now clear."""
    cluster, loop, collector = cluster_for(settings), Loop(), _CollectorMounts()
    connections = Connections(
        loop, cluster._replace(storage=CLEARING), settings, collector, "clear-" + os.urandom(6).hex(), ""
    )
    try:
        for index in range(len(cluster.hosts)):
            connections.connect(index)
        while len(collector.lines) < len(cluster.hosts):
            loop.turn()
    finally:
        connections.close(sweep=False)
        loop.close()
    lines = [f"{spec.name}: {line}" for index, spec in enumerate(cluster.hosts) for line in collector.lines[index]]
    return lines, collector.all_is_well
