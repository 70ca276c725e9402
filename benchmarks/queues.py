"""How near each queue comes to the least possible makespan, on traces whose times are known.

    python -m benchmarks.queues FOLDER [--host-cores N]

FOLDER holds traces in WfFormat 1.5. The real scheduler runs on a simulated clock, so the figures are the same on any
machine. The cores are on one host, or on hosts of N each with affinity on. Reading costs nothing.
"""

from __future__ import annotations

import argparse
import sys
from itertools import accumulate, product
from pathlib import Path
from statistics import fmean

from pwflow.errors import PwflowError
from pwflow.scheduler.messages import Policy
from pwflow.simulate.simulator import Scenario, Simulator, read_cluster
from pwflow.simulate.workload import SimulatedTask, read_trace

CORES = (16, 64, 256)
QUEUES = ("critical", "fifo", "lifo")


def least_span(jobs: list[tuple[float, float]], cores: int) -> float:
    """For jobs that each have an earliest start and a length. Those from any start on must all fit after it."""
    jobs = sorted(jobs, reverse=True)
    best = max((start + length for start, length in jobs), default=0.0)
    for number, work in enumerate(accumulate(length for _, length in jobs), 1):
        best = max(best, jobs[number - 1][0] + work / cores)
    # Of the longest k * cores + 1, some core has to run k + 1.
    for waves in range(1, (len(jobs) - 1) // cores + 1):
        longest = sorted(jobs, key=lambda job: -job[1])[: waves * cores + 1]
        best = max(best, min(longest)[0] + sum(length for _, length in longest[-waves - 1 :]))
    return best


def tighter_bound(tasks: list[SimulatedTask], cores: int) -> float:
    """A task cannot start before all the work that it depends on has fitted on the cores. For one-core tasks."""
    starts: list[float] = []
    ancestors: list[frozenset[int]] = []
    known: dict[frozenset[int], float] = {}
    for task in tasks:
        ancestors.append(before := frozenset(task.needs).union(*(ancestors[need] for need in task.needs)))
        if before not in known:
            known[before] = least_span([(starts[each], tasks[each].seconds) for each in before], cores)
        starts.append(known[before])
    return least_span([(start, task.seconds) for start, task in zip(starts, tasks, strict=True)], cores)


def backwards(tasks: list[SimulatedTask]) -> list[SimulatedTask]:
    """A schedule that is read from its end is one of this graph, so a bound for either holds for both."""
    needs: list[list[int]] = [[] for _ in tasks]
    for number, task in enumerate(tasks):
        for need in task.needs:
            needs[need].append(len(tasks) - 1 - number)
    return [task._replace(needs=its) for task, its in zip(tasks, needs, strict=True)][::-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--host-cores", type=int)
    options = parser.parse_args()
    rows = []
    print("| Trace | Cores | Makespan | / simple bound | / tighter bound | / fifo | / lifo |\n" + "|---" * 7 + "|")
    for path, cores in product(sorted(options.folder.glob("*.json")), CORES):
        try:
            trace, each = read_trace(str(path)), options.host_cores or cores
        except PwflowError as error:
            sys.exit(str(error))
        hosts = read_cluster(f"{cores // each}x{each}")
        ours, *others = (Simulator(trace, Scenario(hosts, Policy(queue)), 0).run() for queue in QUEUES)
        tighter = max(tighter_bound(tasks, cores) for tasks in (trace.tasks, backwards(trace.tasks)))
        rows.append([ours.makespan / peer for peer in (ours.bound, tighter, *(other.makespan for other in others))])
        print(f"| {path.stem} | {cores} | {ours.makespan:,.1f} s |", *(f"{ratio:.3f} |" for ratio in rows[-1]))
    for title, summary in (("Mean", fmean), ("Worst", max)):
        print(f"| {title} | | |", *(f"{summary(column):.3f} |" for column in zip(*rows, strict=True)))


if __name__ == "__main__":
    main()
