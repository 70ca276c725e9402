"""`--speculate` on three real SSH hosts, one of them 100 times slower, beside the two good ones alone.

python -m benchmarks.stragglers [--repeats N] [CASE ...]

The slow host logs in and answers as the others do. Only its tasks, which write a line and pause ten times, are slow.
"""

from functools import partial
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, project, run_cases, timed
from tests.testbed.ssh import loopback_hosts

_WORKFLOW = """
work = '''pause=0.1; [ $PWFLOW_HOST != node3 ] || pause=10
for n in 1 2 3 4 5 6 7 8 9 10; do echo $n >> {output}; sleep $pause; done'''
stage = []
for depth in range(param("stages", 1)):
    stage = [file(f"out/{depth}.{n}", stage, work, atomic=True) for n in range(param("width", 1))]
task("default", stage)
"""
_WHOLE = "".join(f"{n}\n" for n in range(1, 11))


def measure(stages: int, width: int, root: Path, repeats: int) -> None:
    def run(names: tuple[str, ...], *flags: str) -> Sample:
        folder = project(root, _WORKFLOW)
        shape = f"stages={stages}", f"width={width}"
        sample = timed([PWFLOW, "-j", str(hosts.write_hosts(folder, names, cores=2)), *flags, *shape], folder)
        if [path.is_file() and path.read_text() for path in (folder / "out").iterdir()] != [_WHOLE] * stages * width:
            raise SystemExit(f"in {folder}, an output is not whole, or something else is left")
        return sample

    with loopback_hosts() as hosts:
        ours, peer = partial(run, hosts.names, "--speculate"), partial(run, hosts.names[:2])
        compare(f"{stages} x {width} tasks of 1 s", ours, peer, "two good hosts", repeats)


CASES = {"flat": partial(measure, 1, 24), "stages": partial(measure, 4, 6), "chain": partial(measure, 6, 1)}


if __name__ == "__main__":
    run_cases(__doc__, CASES, "repeats", 3)
