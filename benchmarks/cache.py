"""What the result cache saves, and what it costs.

python -m benchmarks.cache [--repeats N] [CASE ...]

`variants` needs the programs and reads of examples/variant-calling.
"""

import tempfile
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, project, run_cases, timed

_EXAMPLE = Path(__file__).parents[1] / "examples/variant-calling/Workflowfile"
_TINY = """
task("default", expand("out/{n}.txt", n=range(2000)))
rule("out/{n}.txt", run="echo {n} > {output}")
"""


def _measure(root: Path, repeats: int, name: str, workflow: str) -> None:
    def run(*flags: str) -> Sample:
        return timed([PWFLOW, "-s", *flags], project(root, workflow))

    cache = tempfile.mkdtemp(dir=root)
    run("--cache", cache)
    compare(f"{name}, a second copy", lambda: run("--cache", cache), run, "no cache", repeats)
    compare(f"{name}, filling a cache", lambda: run("--cache", tempfile.mkdtemp(dir=root)), run, "no cache", repeats)


def variants(root: Path, repeats: int) -> None:
    _measure(root, repeats, "variant calling", _EXAMPLE.read_text())


def tiny(root: Path, repeats: int) -> None:
    _measure(root, repeats, "2,000 tiny tasks", _TINY)


if __name__ == "__main__":
    run_cases(__doc__, {"variants": variants, "tiny": tiny}, "repeats", 5)
