"""How many intermediate bytes are read from other hosts, and how long a run takes, under each way of placing tasks.

    python -m benchmarks.locality FOLDER [--match 'montage*'] [--hosts 8] [--cores 4 48] [--bandwidth 125] [--copies]

FOLDER holds traces in WfFormat 1.5, such as those of the WfInstances project. The real scheduler, partitioner and tally
of bytes run on a simulated clock, so the figures are the same on any machine. A file lies on the host that wrote it,
and reading makes no copy unless --copies is given.
A task takes its traced time, plus its remote intermediate bytes over the bandwidth.
"""

from __future__ import annotations

import argparse
import sys
from itertools import product
from pathlib import Path

from pwflow.errors import PwflowError
from pwflow.scheduler.messages import Policy
from pwflow.simulate.simulator import Metrics, Scenario, Simulator, read_cluster
from pwflow.simulate.workload import Workload, read_trace

MODES = ("--no-affinity", "affinity", "--partition", "--partition --no-steal")


def replay(trace: Workload, mode: str, cores: int, is_known: bool, options: argparse.Namespace) -> Metrics:
    """With `is_known`, pwflow has the times and sizes that an earlier run would have recorded. Else it has none."""
    scenario = Scenario(
        read_cluster(f"{options.hosts}x{cores}:64G"),
        Policy(affinity="--no-affinity" not in mode, steal="--no-steal" not in mode),
        options.bandwidth * 1e6,
        partition="--partition" in mode,
        keeps_copies=options.copies,
        knows_times=is_known,
    )
    return Simulator(trace, scenario, 0).run()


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
    for path, cores, run in product(paths, options.cores, ("first", "later")):
        try:
            results = [replay(read_trace(str(path)), mode, cores, run == "later", options) for mode in MODES]
        except PwflowError as error:
            sys.exit(str(error))
        cells = " | ".join(f"{result.remote:.1%}, {result.makespan:,.1f} s" for result in results)
        print(f"| {path.stem} | {cores} | {run} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
