"""`--clear-mounts`: has each host unmount what workers that crashed there had mounted."""

from __future__ import annotations

import os

from pwflow.graph.paths import show_name
from pwflow.hosts.choice import cluster_for
from pwflow.master.fleet import Fleet
from pwflow.master.reports import Message
from pwflow.master.storage import CLEARING
from pwflow.remote.loop import Loop
from pwflow.settings import Settings


class _Collector:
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
    cluster, loop, collector = cluster_for(settings), Loop(), _Collector()
    fleet = Fleet(loop, cluster._replace(storage=CLEARING), settings, collector, "clear-" + os.urandom(6).hex(), "")
    try:
        for index in range(len(cluster.hosts)):
            fleet.connect(index)
        while len(collector.lines) < len(cluster.hosts):
            loop.turn()
    finally:
        fleet.close(sweep=False)
        loop.close()
    lines = [f"{spec.name}: {line}" for index, spec in enumerate(cluster.hosts) for line in collector.lines[index]]
    return lines, collector.all_is_well
