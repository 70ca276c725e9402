"""How many intermediate bytes are read from other hosts, and how long a run takes, under each way of placing tasks.

    python -m benchmarks.locality FOLDER [--match 'montage*'] [--hosts 8] [--cores 4 48] [--bandwidth 125] [--copies]

FOLDER holds traces in WfFormat 1.5, such as those of the WfInstances project. The real core, partitioner and tally of
bytes run on a pretend clock, so the figures are the same on any machine. A file lies on the host that wrote it, and
reading makes no copy unless --copies is given.
A task takes its traced time, plus its remote intermediate bytes over the bandwidth.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections import deque
from graphlib import TopologicalSorter
from heapq import heappop, heappush
from itertools import product
from math import inf
from pathlib import Path
from typing import NamedTuple

from pwflow.core import messages as m
from pwflow.core.host import Host
from pwflow.core.scheduler import OVER, Policy, Scheduler
from pwflow.core.state import Attempt, Node
from pwflow.errors import PwflowError
from pwflow.graph.resources import Request
from pwflow.locality.metis import Metis
from pwflow.locality.nearness import Strays, Tally, tally
from pwflow.locality.partition import partition

MODES = ("--no-affinity", "affinity", "--partition", "--partition --no-steal")
_MEMORY = 64 << 30


class Traced(NamedTuple):
    name: str
    program: str
    seconds: float
    parents: list[str]
    inputs: dict[str, int]
    makes: dict[str, int]


class Figures(NamedTuple):
    remote_share: float
    makespan: float


def read_trace(path: Path) -> list[Traced]:
    """Its tasks, each after its parents."""
    workflow = json.loads(path.read_text())["workflow"]
    sizes = {file["id"]: file["sizeInBytes"] for file in workflow["specification"]["files"]}
    runs = {run["id"]: run for run in workflow["execution"]["tasks"]}
    tasks = {
        task["id"]: Traced(
            task["id"],
            runs[task["id"]].get("command", {}).get("program", task["name"]),
            float(runs[task["id"]]["runtimeInSeconds"]),
            task["parents"],
            {name: sizes[name] for name in task.get("inputFiles", ())},
            {name: sizes[name] for name in task.get("outputFiles", ())},
        )
        for task in workflow["specification"]["tasks"]
    }
    order = TopologicalSorter({name: task.parents for name, task in tasks.items()}).static_order()
    return [tasks[name] for name in order]


class Replay:
    """With `is_known`, pwflow has the times and sizes that an earlier run would have recorded. Else it has none."""

    def __init__(
        self, trace: list[Traced], mode: str, hosts: int, cores: int, bandwidth: float, copies: bool, is_known: bool
    ) -> None:
        self._cores = cores
        self._bandwidth = bandwidth
        self._copies = copies
        policy = Policy(affinity="--no-affinity" not in mode, steal="--no-steal" not in mode)
        self._core = Scheduler([Host(number, f"host{number}", cores) for number in range(hosts)], policy)
        by_name: dict[str, Node] = {}
        for task in trace:
            node = by_name[task.name] = Node(len(by_name), task.name, [by_name[name] for name in task.parents], task)
            node.family, node.seconds = task.program, max(task.seconds, 1e-4) if is_known else 1.0
        self.nodes = list(by_name.values())
        if "--partition" in mode:
            sizes = [sum(task.makes.values()) if is_known else None for task in trace]
            for node, host in partition(self.nodes, sizes, [cores] * hosts, Metis()).items():
                node.home = host
        self._stored_on: dict[str, tuple[int, ...]] = {}
        self._events: deque[m.Event] = deque([m.Planned(self.nodes, self.nodes)])
        self._ends: list[tuple[float, int, m.Ended]] = []
        self._now = 0.0
        self._strays = Strays()
        self._read = self._read_remotely = 0

    def run(self) -> Figures:
        while self._core.state != OVER:
            while self._events:
                self._handle(self._events.popleft())
            self._handle(m.Tick(self._now))
            if not self._events and self._core.state != OVER:
                self._now = max(self._now, min(self._ends[0][0] if self._ends else inf, self._core.deadline() or inf))
                assert self._now < inf, "the core waits for nothing"
                while self._ends and self._ends[0][0] <= self._now:
                    self._events.append(heappop(self._ends)[2])
        return Figures(self._read_remotely / max(self._read, 1), self._now)

    def _tally(self, node: Node) -> Tally:
        reads = [(path, size, None) for path, size in node.task.inputs.items()]
        return tally(reads, lambda path, _: self._stored_on.get(path), self._stored_on)

    def _handle(self, event: m.Event) -> None:
        for action in self._core.handle(event):
            if isinstance(action, m.Check):
                found = self._tally(action.node)
                self._strays.follow(action.node, found.by_host)
                near = tuple(found.by_host.items())
                self._events.append(m.Stale(action.node, Request(), near=near, fresh=found.is_fresh))
            elif isinstance(action, m.Connect):
                self._events.append(m.HostUp(action.host, self._cores, _MEMORY, []))
            elif isinstance(action, m.Began):
                self._begin(action.attempt)
            elif isinstance(action, m.Recall):
                self._events.extend(map(m.Returned, action.attempts))
            elif isinstance(action, m.Accept):
                self._stored_on |= dict.fromkeys(action.attempt.node.task.makes, (action.attempt.host.id,))
            elif isinstance(action, m.Fail | m.GiveUp):
                raise AssertionError(action)

    def _begin(self, attempt: Attempt) -> None:
        task, found = attempt.node.task, self._tally(attempt.node)
        self._strays.ran_on(attempt.node, attempt.host.id)
        remote = found.known - found.by_host.get(attempt.host.id, 0)
        for path in task.inputs if self._copies else ():
            if attempt.host.id not in self._stored_on.get(path, [attempt.host.id]):
                self._stored_on[path] += (attempt.host.id,)
        self._read += found.known
        self._read_remotely += remote
        seconds = task.seconds + remote / self._bandwidth
        ended = m.Ended(attempt.id, "ok", seconds, written=sum(task.makes.values()))
        heappush(self._ends, (self._now + seconds, attempt.id, ended))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--match", default="*", help="a pattern for the traces' names")
    parser.add_argument("--hosts", type=int, default=8)
    parser.add_argument("--cores", type=int, nargs="+", default=[4], help="on each host")
    parser.add_argument("--bandwidth", type=float, default=125, help="of a remote read, in MB/s")
    parser.add_argument("--copies", action="store_true", help="a host keeps what it has read, as with staged storage")
    options = parser.parse_args()
    paths = sorted(path for path in options.folder.glob(options.match) if path.suffix == ".json")
    if not paths:
        sys.exit(f"there are no traces in {options.folder}")
    print(f"| Trace | Cores | Run | {' | '.join(MODES)} |\n{'|---' * (3 + len(MODES))}|")
    for path in paths:
        try:
            trace = read_trace(path)
        except (OSError, ValueError, LookupError, TypeError) as error:
            sys.exit(f"{path} is not a trace in WfFormat 1.5: {error!r}")
        for cores, run in product(options.cores, ("first", "later")):
            shape = options.hosts, cores, options.bandwidth * 1e6, options.copies
            try:
                results = [Replay(trace, mode, *shape, is_known=run == "later").run() for mode in MODES]
            except PwflowError as error:
                sys.exit(str(error))
            cells = " | ".join(f"{share:.1%}, {makespan:,.1f} s" for share, makespan in results)
            print(f"| {path.stem} | {cores} | {run} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
