"""Restoring an environment from its bundle, beside building it.

python -m benchmarks.software [--repeats N] [CASE ...]

It needs a package index for pip and uv, and conda-forge for micromamba. The installers' own download caches are warm.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, project, run_cases, timed

_PACKAGES = "numpy==2.2.6\nscipy==1.15.3\npandas==2.2.3\n"
_CONDA = "channels: [conda-forge, nodefaults]\ndependencies: [python=3.11, numpy, scipy, pandas]\n"


def measure(root: Path, repeats: int, title: str, name: str, text: str, programs: list[str | None]) -> None:
    if None in programs:
        raise SystemExit(f"{title} is not installed")
    tools, cache = (Path(tempfile.mkdtemp(dir=root)) for _ in range(2))
    (tools / "python3").symlink_to(Path(sys.executable).resolve())
    for program in filter(None, programs):
        (tools / os.path.basename(program)).symlink_to(program)

    def run(*flags: str) -> Sample:
        check = "python3 -c 'import numpy, scipy.linalg, pandas' && touch {output}"
        folder = project(root, f'file("out", run="{check}", software="{name}")')
        (folder / name).write_text(text)
        sample = timed(["env", f"PATH={tools}:/usr/bin:/bin", PWFLOW, *flags], folder)
        shutil.rmtree(folder)
        return sample

    first = run("--software-cache", str(cache))
    [bundle] = cache.iterdir()
    print(f"{title}: the first build and its bundle of {bundle.stat().st_size / 1e6:.0f} MB take {first.seconds:.0f} s")
    compare(f"restoring, against {title}", lambda: run("--software-cache", str(cache)), run, "building", repeats)


def pip(root: Path, repeats: int) -> None:
    measure(root, repeats, "pip", "requirements.txt", _PACKAGES, [])


def uv(root: Path, repeats: int) -> None:
    program = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    measure(root, repeats, "uv", "requirements.txt", _PACKAGES, [program])


def conda(root: Path, repeats: int) -> None:
    measure(root, repeats, "micromamba", "environment.yml", _CONDA, [shutil.which("micromamba")])


if __name__ == "__main__":
    run_cases(__doc__, {"pip": pip, "uv": uv, "conda": conda}, "repeats", 3)
