"""Tries each host as a run would, for `--check-hosts`."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from pwflow.errors import PwflowError
from pwflow.hosts.spec import Cluster, HostSpec
from pwflow.master.fleet import Fleet
from pwflow.master.reports import Message
from pwflow.master.roster import resources_of
from pwflow.remote.loop import Loop
from pwflow.settings import Settings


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
    fleet = Fleet(loop, cluster, settings, collector, run, witness)
    try:
        for index in range(len(cluster.hosts)):
            fleet.connect(index)
        while len(collector.findings) < len(cluster.hosts):
            loop.turn()
    finally:
        os.unlink(witness)
        fleet.close(sweep=False)
        loop.close()
    return [collector.findings[index] for index in range(len(cluster.hosts))]
