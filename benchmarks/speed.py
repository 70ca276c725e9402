"""pwflow beside GNU make on the same graphs, with the journal on.

python -m benchmarks.speed [--repeats N] [CASE ...]
"""

import shutil
import tempfile
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, project, run_cases, timed


def build_anew(root: Path, name: str, text: str, command: list[str], outputs: int) -> Sample:
    # A new folder each time: ext4 is slow to reuse the inodes of files that were just deleted.
    folder = project(root, text, name)
    (folder / "out").mkdir()
    sample = timed(command, folder)
    if len(list((folder / "out").iterdir())) != outputs:
        raise SystemExit(f"{command[0]} did not make {outputs} files")
    return sample


def full_build(title: str, workflow: str, makefile: str, outputs: int, root: Path, repeats: int) -> None:
    compare(
        title,
        lambda: build_anew(root, "Workflowfile", workflow, [PWFLOW, "-j2"], outputs),
        lambda: build_anew(root, "Makefile", makefile, ["make", "-r", "-j2"], outputs),
        "make -r",
        repeats,
    )


def touch(root: Path, repeats: int, size: int = 5000) -> None:
    workflow = f'task("default", [file(f"out/{{i}}", run="touch {{output}}") for i in range({size})])'
    names = " ".join(f"out/{i}" for i in range(size))
    full_build(
        f"{size:,} touch tasks on 2 cores", workflow, f"all: {names}\n{names}:\n\ttouch $@\n", size, root, repeats
    )


def chain(root: Path, repeats: int, size: int = 1000) -> None:
    workflow = (
        f'for i in reversed(range({size})):\n    file(f"out/{{i}}", f"out/{{i - 1}}" if i else (), "touch {{output}}")'
    )
    makefile = "".join(f"out/{i}:{f' out/{i - 1}' * (i > 0)}\n\ttouch $@\n" for i in reversed(range(size)))
    full_build(f"a chain of {size:,}", workflow, makefile, size, root, repeats)


def up_to_date(root: Path, repeats: int, size: int = 100_000) -> None:
    """Each task copies a source of its own, so both programs look at 200,000 files; but for the last style."""
    folder = Path(tempfile.mkdtemp(dir=root))
    for side in ("in", "out"):
        (folder / side).mkdir()
        for i in range(size):
            (folder / side / f"{i}.txt").write_text(f"{i}\n")
    goal = "all: " + " ".join(f"out/{i}.txt" for i in range(size)) + "\n"
    styles = {
        "one rule": (
            'rule("out/{i}.txt", "in/{i}.txt", "cp {input} {output}")\n'
            f'task("default", [f"out/{{i}}.txt" for i in range({size})])',
            goal + "out/%.txt: in/%.txt\n\tcp $< $@\n",
        ),
        "a line each": (
            'copy = "cp {input} {output}"\n'
            f'task("default", [file(f"out/{{i}}.txt", f"in/{{i}}.txt", copy) for i in range({size})])',
            goal + "".join(f"out/{i}.txt: in/{i}.txt\n\tcp $< $@\n" for i in range(size)),
        ),
        "no sources": (
            f'task("default", [file(f"out/{{i}}.txt", run="touch {{output}}") for i in range({size})])',
            goal + "".join(f"out/{i}.txt:\n\ttouch $@\n" for i in range(size)),
        ),
    }
    for style, (workflow, makefile) in styles.items():
        (folder / "Workflowfile").write_text(workflow)
        (folder / "Makefile").write_text(makefile)
        shutil.rmtree(folder / ".pwflow", ignore_errors=True)
        for command in ([PWFLOW], [PWFLOW, "-q"], ["make", "-rq"]):  # the first run adopts the outputs
            timed(command, folder)
        ours, make = (lambda: timed([PWFLOW], folder)), (lambda: timed(["make", "-r"], folder))
        compare(f"{size:,} up to date, {style}", ours, make, "make -r", repeats)


CASES = {"touch": touch, "chain": chain, "up-to-date": up_to_date}


if __name__ == "__main__":
    run_cases(__doc__, CASES, "repeats", 7)
