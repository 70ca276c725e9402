"""Times pwflow beside a peer: alternating runs in one sitting, reported as a ratio with its spread."""

import argparse
import compileall
import os
import statistics
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pwflow

PWFLOW = str(Path(sysconfig.get_path("scripts")) / "pwflow")


def precompile() -> None:
    """As an installation does. A checkout may have no bytecode, and compiling it is no part of a run."""
    compileall.compile_dir(Path(pwflow.__file__).parent, quiet=1)


class Sample(NamedTuple):
    seconds: float
    megabytes: float
    """Peak memory of the largest process."""
    cpu_seconds: float = 0.0


def timed(command: Sequence[str], folder: Path, status: int = 0) -> Sample:
    os.sync()  # or one program would pay for writing out what the other left in the cache
    began = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, code, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - began
    process.returncode = os.waitstatus_to_exitcode(code)
    if process.returncode != status:
        raise SystemExit(f"{' '.join(command)} in {folder} ended with status {process.returncode}")
    return Sample(seconds, usage.ru_maxrss / 1024, usage.ru_utime + usage.ru_stime)


def compare(name: str, ours: Callable[[], Sample], peer: Callable[[], Sample], peer_name: str, repeats: int) -> None:
    show_ratio(name, [(ours(), peer()) for _ in range(repeats)], peer_name)


def show_ratio(name: str, pairs: Sequence[tuple[Sample, Sample]], peer_name: str) -> None:
    ratios = sorted(mine.seconds / theirs.seconds for mine, theirs in pairs)
    mine, theirs = (statistics.median(pair[side].seconds for pair in pairs) for side in (0, 1))
    print(
        f"{name:36} {statistics.median(ratios):5.2f}x ({ratios[0]:.2f}-{ratios[-1]:.2f})  "
        f"pwflow {mine:.3g} s, {max(pair[0].megabytes for pair in pairs):.0f} MB; {peer_name} {theirs:.3g} s",
        flush=True,
    )


def read_options(description: str, cases: Collection[str], **numbers: int) -> argparse.Namespace:
    """The cases to run, all by default, and an option for each of `numbers` with that default."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    for name, default in numbers.items():
        parser.add_argument("--" + name.replace("_", "-"), type=int, default=default)
    options = parser.parse_args()
    if unknown := set(options.cases).difference(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    options.cases = options.cases or list(cases)
    return options


def run_cases(description: str, cases: Mapping[str, Callable[[Path, int], None]], option: str, default: int) -> None:
    """Give each chosen case a scratch folder and the value of the one option."""
    options = read_options(description, cases, **{option: default})
    precompile()
    with tempfile.TemporaryDirectory(prefix="pwflow-benchmark-") as root:
        for name in options.cases:
            cases[name](Path(root), getattr(options, option))


def project(root: Path, text: str, name: str = "Workflowfile") -> Path:
    """A new folder that holds just this file."""
    folder = Path(tempfile.mkdtemp(dir=root))
    (folder / name).write_text(text)
    return folder
