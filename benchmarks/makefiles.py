"""pwflow beside GNU make on the same Makefiles.

python -m benchmarks.makefiles [--repeats N] [CASE ...]
"""

from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, project, run_cases, timed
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
    _nothing_to_do(f"{size:,} up to date, built-in rules on", folder, ["-q"], min(repeats, 3))
    _nothing_to_do(f"{size:,} up to date, with -r", folder, ["-qr"], repeats)
    rules = "".join(f"out/{i}.txt: in/{i}.txt\n\tcp $< $@\n" for i in range(size))
    (folder / "Makefile").write_text(f"all: {names}\n{rules}")
    _nothing_to_do("the same, by a rule each", folder, ["-qr"], repeats)


def nested(root: Path, repeats: int, size: int = 60) -> None:
    parts = " ".join(f"part{i}" for i in range(size))
    folder = project(root, f".PHONY: all {parts}\nall: {parts}\n{parts}: ; $(MAKE) -C $@\n", "Makefile")
    for part in map(folder.joinpath, parts.split()):
        part.mkdir()
        (part / "Makefile").write_text("all: $(patsubst %.in,%.out,$(wildcard *.in))\n%.out: %.in ; cp $< $@\n")
        for i in range(5):
            (part / f"{i}.in").touch()
    timed(["make"], folder)
    _nothing_to_do(f"{size} nested makes up to date", folder, [], repeats)


def cmake(root: Path, repeats: int, size: int = 20) -> None:
    libraries = "".join(f"add_library(l{i} f{i}.c)\n" for i in range(size))
    folder = project(root, f"cmake_minimum_required(VERSION 3.10)\nproject(p C)\n{libraries}", "CMakeLists.txt")
    for i in range(size):
        (folder / f"f{i}.c").write_text(f"int f{i};\n")
    for command in (["cmake", "-G", "Unix Makefiles", "."], ["make"], ["make"]):
        timed(command, folder)
    _nothing_to_do(f"{size} CMake libraries up to date", folder, [], repeats)


def start(root: Path, repeats: int) -> None:
    _nothing_to_do("one target up to date", project(root, "all:\n", "Makefile"), [], repeats)


def _nothing_to_do(title: str, folder: Path, flags: list[str], repeats: int) -> None:
    """Compares CPU time. With -q, a run that finds work ends with a status that stops the benchmark."""

    def cpu(program: str) -> Sample:
        sample = timed([program, *flags], folder)
        return sample._replace(seconds=sample.cpu_seconds)

    compare(title, lambda: cpu(PWFLOW), lambda: cpu("make"), "make", repeats)


CASES = {"recipes": recipes, "up-to-date": up_to_date, "nested": nested, "cmake": cmake, "start": start}


if __name__ == "__main__":
    run_cases(__doc__, CASES, "repeats", 7)
