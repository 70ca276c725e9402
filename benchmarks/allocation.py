"""Short tasks in one Slurm allocation: pwflow beside one `srun` for each.

python -m benchmarks.allocation [--tasks N] [--repeats N]

Inside a Slurm job it uses that job, and the current folder, which the nodes must share. Elsewhere it starts the tests'
own Slurm, which needs root.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import PWFLOW, compare, precompile, read_options
from benchmarks.speed import build_anew
from pwflow.cluster.backends.slurm import expand_counts


def in_allocation(root: Path, tasks: int, repeats: int) -> None:
    cpus = sum(expand_counts(os.environ["SLURM_JOB_CPUS_PER_NODE"]))
    workflow = f'task("default", [file(f"out/{{i}}", run="touch {{output}}") for i in range({tasks})])'
    names = "".join(f"out/{i}\n" for i in range(tasks))
    # With --overlap no step waits for the CPU of the last to be handed back, which is the quickest that srun gets.
    steps = ["xargs", "-a", "names", "-n1", f"-P{cpus}", "srun", "--overlap", "-N1", "-n1", "touch"]
    compare(
        f"{tasks:,} tasks in a job of {cpus} CPUs",
        lambda: build_anew(root, "Workflowfile", workflow, [PWFLOW], tasks),
        lambda: build_anew(root, "names", names, steps, tasks),
        "srun",
        repeats,
    )


def main() -> None:
    options = read_options(__doc__, ["touch"], tasks=1000, repeats=3)
    precompile()
    if "SLURM_JOB_ID" in os.environ:
        with tempfile.TemporaryDirectory(prefix="pwflow-benchmark-", dir=".") as root:
            in_allocation(Path(root).resolve(), options.tasks, options.repeats)
        return
    from tests.testbed.slurm import slurm_cluster

    with slurm_cluster() as slurm:
        again = [sys.executable, "-m", "benchmarks.allocation", *sys.argv[1:]]
        job = ["env", f"PYTHONPATH={Path(__file__).parents[1]}", "salloc", "--quiet", "-N3", "-n10"]
        sys.exit(subprocess.call([*slurm.prefix(), *job, *again], cwd=slurm.hosts.user_folder()))


if __name__ == "__main__":
    main()
