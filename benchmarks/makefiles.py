"""pwflow beside GNU make on the same Makefiles.

python -m benchmarks.makefiles [--repeats N] [CASE ...]
"""

from pathlib import Path

from benchmarks.measure import PWFLOW, compare, project, run_cases, timed
from benchmarks.speed import build_anew


def recipes(root: Path, repeats: int, size: int = 5000) -> None:
    names = " ".join(f"out/{i}" for i in range(size))
    makefile = f"all: {names}\n{names}:\n\ttouch $@\n"
    for title, flags in (("on 2 cores", ["-r", "-j2"]), ("one at a time", ["-r"])):
        compare(
            f"{size:,} recipes {title}",
            lambda flags=flags: build_anew(root, "Makefile", makefile, [PWFLOW, *flags], size),
            lambda flags=flags: build_anew(root, "Makefile", makefile, ["make", *flags], size),
            "make",
            repeats,
        )


def up_to_date(root: Path, repeats: int, size: int = 100_000) -> None:
    names = " ".join(f"out/{i}.txt" for i in range(size))
    folder = project(root, f"all: {names}\nout/%.txt: in/%.txt\n\tcp $< $@\n", "Makefile")
    for side in ("in", "out"):
        (folder / side).mkdir()
        for i in range(size):
            (folder / side / f"{i}.txt").touch()
    # With -q, a run that finds work ends with a status that stops the benchmark.
    for title, flags, times in (("built-in rules on", ["-q"], min(repeats, 3)), ("with -r", ["-qr"], repeats)):
        compare(
            f"{size:,} up to date, {title}",
            lambda flags=flags: timed([PWFLOW, *flags], folder),
            lambda flags=flags: timed(["make", *flags], folder),
            "make",
            times,
        )


def start(root: Path, repeats: int) -> None:
    """What each nested make costs."""
    folder = project(root, "all:\n", "Makefile")
    compare("one target up to date", lambda: timed([PWFLOW], folder), lambda: timed(["make"], folder), "make", repeats)


CASES = {"recipes": recipes, "up-to-date": up_to_date, "start": start}


if __name__ == "__main__":
    run_cases(__doc__, CASES, "repeats", 7)
