"""How well `--simulate` predicts a real run from the one before, and how long a large simulation takes.

python -m benchmarks.simulator [--repeats N] [CASE ...]
"""

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks.measure import PWFLOW, project, run_cases, timed
from tests.testbed.ssh import loopback_hosts

_STAGES = """
import random
chance, work = random.Random(1), param("work", "")
def step(name, inputs):
    return file(name, inputs, work.replace("SIZE", str(chance.randint(2, 9))) + " > {output}")
firsts = [step(f"a/{n}", []) for n in range(18)]
task("default", step("c", [step(f"b/{n}", chance.sample(firsts, 2)) for n in range(12)]))
"""
_SHORT = 'task("default", [file(f"out/{n}", run="touch {output}") for n in range(3000)])'
_LARGE = """
import random
chance, stage = random.Random(1), []
for depth in range(5):
    stage = [
        file(f"{depth}/{n}", stage and chance.sample(stage, 2), "date > {output}", time=10 + n % 90, atomic=True)
        for n in range(20_000)
    ]
task("default", stage)
"""
_COMPUTE = "work=awk 'BEGIN { for (i = 0; i < SIZE * 2e6; i++) s += i; print s }'"


def predict(title: str, root: Path, repeats: int, text: str, before: list[str], after: list[str], cluster: str) -> None:
    """The prediction is set against the time that the run itself reports."""
    errors = []
    for _ in range(repeats):
        timed([PWFLOW, *before], first := project(root, text))
        command = [PWFLOW, "-s", "--simulate", "--json", "--run", "1", "--cluster", cluster]
        [predicted] = json.loads(subprocess.check_output(command, cwd=first))
        timed([PWFLOW, *after], second := project(root, text))
        [log] = second.glob(".pwflow/runs/*")
        seconds = json.loads(log.read_text().splitlines()[-1])["seconds"]
        errors.append(predicted["makespan"] / seconds - 1)
    shown = ", ".join(f"{error:+.1%}" for error in errors)
    print(
        f"{title}: off by {statistics.median(map(abs, errors)):.1%} ({shown}); the run takes {seconds:.1f} s",
        flush=True,
    )


def prediction(root: Path, repeats: int) -> None:
    predict("computing, on 2 cores", root, repeats, _STAGES, ["-j2", _COMPUTE], ["-j2", _COMPUTE], "1x2")
    predict("computing, from 1 core to 2", root, repeats, _STAGES, ["-j1", _COMPUTE], ["-j2", _COMPUTE], "1x2")
    predict("3,000 touch tasks, on 2 cores", root, repeats, _SHORT, ["-j2"], ["-j2"], "1x2")
    with loopback_hosts() as hosts:
        one, three = (hosts.write_hosts(root / f"{n}.yml", hosts.names[:n], cores=2) for n in (1, 3))
        before, after = (["-j", str(path), "work=sleep 0.SIZE"] for path in (one, three))
        predict("waiting, from 1 SSH host to 3", root, repeats, _STAGES, before, after, "3x2")


def size(root: Path, repeats: int) -> None:
    folder = project(root, _LARGE)
    for flags in ([], ["--slowdown", "pareto:1,3", "--failure-rate", "1%", "--policy", "late", "--seeds", "1"]):
        sample = timed([PWFLOW, "--simulate", "--cluster", "1000x8", *flags], folder)
        print(f"100,000 tasks on 1000x8 {' '.join(flags)}: {sample.seconds:.0f} s, {sample.megabytes:.0f} MB")


if __name__ == "__main__":
    run_cases(__doc__, {"prediction": prediction, "size": size}, "repeats", 3)
