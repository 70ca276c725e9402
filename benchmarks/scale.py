"""How pwflow's cost grows with the size of a workflow. Times are CPU seconds, which other load disturbs least.

python -m benchmarks.scale [--shrink N] [CASE ...]
"""

import resource
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, project, run_cases, timed


def cpu_timed(folder: Path, *args: str, status: int = 0) -> Sample:
    """The time is that of pwflow and all that it starts."""

    def used() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    sample = timed([PWFLOW, *args], folder, status)
    return Sample(used() - before, sample.megabytes)


def make_files(folder: Path, count: int) -> None:
    folder.mkdir()
    for i in range(count):
        (folder / str(i)).write_text(f"{i}\n")


def show_growth(title: str, unit: str, samples: dict[int, Sample], floor: Sample) -> None:
    """Each size's cost for one unit, less that of starting up, against the smallest size's. Linear growth gives 1."""
    print(title)
    first = None
    for size, sample in samples.items():
        seconds, megabytes = (sample.seconds - floor.seconds) / size, (sample.megabytes - floor.megabytes) / size
        first = first or (seconds, megabytes)
        # The smallest size may cost no more than starting up does.
        by_time, by_memory = (
            f"{now / then:.2f}x" if then > 0 else "no ratio"
            for now, then in zip((seconds, megabytes), first, strict=True)
        )
        print(
            f"  {size:>9,}  {sample.seconds:6.2f} s {sample.megabytes:6.0f} MB   for each {unit}: "
            f"{seconds * 1e6:6.1f} µs ({by_time}), {megabytes * 1024:.2f} kB ({by_memory})",
            flush=True,
        )


def start_up(root: Path, *args: str) -> Sample:
    return min(cpu_timed(project(root, 'file("out", run="touch {output}")'), *args) for _ in range(3))


def samples(root: Path, shrink: int) -> None:
    """The samples are in folders of 1,000, which are all links to one: each is still looked at."""
    results = {}
    for size in (10_000 // shrink, 100_000 // shrink, 1_000_000 // shrink):
        folder = project(
            root,
            'rule("mid/{batch}/{i}", "in/{batch}/{i}", "sort {input} > {output}")\n'
            'rule("out/{batch}/{i}", "mid/{batch}/{i}", "uniq {input} > {output}")\n'
            f'task("default", [f"out/{{i // 1000}}/{{i % 1000}}" for i in range({size})])',
        )
        (folder / "in").mkdir()
        make_files(folder / "in/0", 1000)
        for batch in range(1, size // 1000 + 1):
            (folder / f"in/{batch}").symlink_to("0")
        results[size] = cpu_timed(folder, "-n")
    show_growth("-n for two chained rules", "sample", results, start_up(root, "-n"))


def shared(root: Path, shrink: int) -> None:
    size = 3000 // shrink
    print(f"{size:,} tasks that each read the same {size:,} files")
    styles = {
        "sources": ("SHARED", False),
        "made files": ("SHARED", True),
        "made files, through a group": ('"group"', True),
        "made files, and an input of its own": ('"in/{i}", needs=SHARED', True),
    }
    for style, (inputs, made) in styles.items():
        folder = project(
            root,
            f'SHARED = [f"in/{{i}}" for i in range({size})]\ntask("group", SHARED)\n'
            + 'rule("in/{i}", run="touch {output}")\n' * made
            + f'rule("out/{{i}}", {inputs}, run="touch {{output}}")\n'
            f'task("default", expand("out/{{i}}", i=range({size})))',
        )
        if not made:
            make_files(folder / "in", size)
        build, again = cpu_timed(folder, "-j2"), cpu_timed(folder)
        print(
            f"  {style:36} build {build.seconds:5.1f} s, {build.megabytes:3.0f} MB; "
            f"nothing to do {again.seconds:.2f} s; "
            f"journal {(folder / '.pwflow/journal').stat().st_size / 1e6:.1f} MB; "
            f"{stats_for_each_path(folder):.2f} stats a path",
            flush=True,
        )


_COUNT_STATS = """
import atexit, os
paths, stat = [], os.stat
def counting(path, **keywords):
    paths.append(str(path))
    return stat(path, **keywords)
os.stat = counting
def report():
    ours = [path for path in paths if path.startswith(("in/", "out/"))]
    with open("stats", "w") as out:
        print(len(ours) / len(set(ours)), file=out)
atexit.register(report)
include("Workflowfile")
"""


def stats_for_each_path(folder: Path) -> float:
    """In a run with nothing to do."""
    (folder / "Counting").write_text(_COUNT_STATS)
    timed([PWFLOW, "-f", "Counting"], folder)
    return float((folder / "stats").read_text())


def later(root: Path, shrink: int) -> None:
    workflows = {
        "side by side": (
            'rule("list/{i}", run="touch {output}")\n'
            'def grow(i):\n    return file(f"out/{i}", f"list/{i}", "touch {output}")\n'
            'file("all", [later(f"list/{i}", lambda i=i: grow(i)) for i in range(SIZE)], "touch {output}")'
        ),
        "each after the last": (
            'def grow(i):\n    made = file(f"out/{i}", f"out/{i - 1}" if i else (), "touch {output}")\n'
            "    return later(made, lambda: grow(i + 1)) if i < SIZE else made\n"
            'task("default", grow(0))'
        ),
        "side by side, with a Python action that reads a table": (
            'TABLE = {str(i): i for i in range(SIZE)}\nrule("list/{i}", run="touch {output}")\n'
            'rule("out/{i}", "list/{i}", lambda t: open(t.output, "w").write(str(TABLE[t.wildcards.i])))\n'
            'task("default", [later(f"list/{i}", lambda i=i: f"out/{i}") for i in range(SIZE)])'
        ),
    }
    floors = {"build": start_up(root, "-j2"), "nothing to do": start_up(root, "-n")}
    for shape, workflow in workflows.items():
        folders = {size: project(root, f"SIZE = {size}\n{workflow}") for size in (1000 // shrink, 10_000 // shrink)}
        for what, floor in floors.items():
            results = {size: cpu_timed(folder, "-j2") for size, folder in folders.items()}
            show_growth(f"later, {shape}: {what}", "expansion", results, floor)


def chain(root: Path, shrink: int) -> None:
    results = {}
    for size in (10_000 // shrink, 100_000 // shrink):
        workflow = f'for i in reversed(range({size})):\n    file(f"out/{{i}}", f"out/{{i - 1}}" if i else (), "false")'
        results[size] = cpu_timed(project(root, workflow), "-j2", status=2)
    show_growth("a chain whose first task fails", "task", results, start_up(root, "-j2"))


_SHAPES = {
    "a limit for each task": (
        'task("default", [file(f"o/{i}", run="touch {output}", uses={f"db{i}": 1}) for i in range(SIZE)])',
        "-j2",
    ),
    "a deny list for each task": (
        'task("default", [file(f"o/{i}", run="touch {output}", deny=[f"node{i}"]) for i in range(SIZE)])',
        "-j2",
    ),
    "a chain whose commands only name their inputs": (
        'task("default", [file(f"o/{i}", run=f"cat o/{i - 1} > {{output}}") for i in range(SIZE)])',
        "-n",
    ),
    "a glob for each sample, all in one folder": (
        'for i in range(SIZE):\n    open(f"{i}_1.fq", "a").close()\n'
        'rule("o/{i}", run="cat {i}_*.fq > {output}")\ntask("default", expand("o/{i}", i=range(SIZE)))',
        "-n",
    ),
    "a sheet of all samples' outputs, given to each sample's script": (
        'open("sheet.csv", "w").writelines(f"{i},o/{i}.txt\\n" for i in range(SIZE))\n'
        'rule("o/{i}.txt", run="touch {output}")\nrule("p/{i}", "o/{i}.txt", "env true sheet.csv > {output}")\n'
        'task("default", expand("p/{i}", i=range(SIZE)))',
        "-j2",
    ),
    "a glob for each sample, over the outputs of all": (
        'rule("o/x_{i}.txt", run="touch {output}")\nrule("p/{i}", run="cat o/*_{i}.txt > {output}")\n'
        'task("default", expand("o/x_{i}.txt", i=range(SIZE)), needs=expand("p/{i}", i=range(SIZE)))',
        "-n",
    ),
    "rules with one extension": (
        'for i in range(SIZE):\n    rule(f"o/{{x}}.v{i}.txt", run="touch {output}")\n'
        'task("default", [f"o/a.v{i}.txt" for i in range(SIZE)])',
        "-n",
    ),
    "a shuffle of SIZE files, scattered by one rule": (
        'N = round(SIZE ** 0.5)\nrule(expand("a/{i}/{j}.txt", j=range(N)), run="touch {output}")\n'
        'rule("b/{j}", expand("a/{i}/{j}.txt", i=range(N)), "cat {input} > {output}")\n'
        'task("default", expand("b/{j}", j=range(N)))',
        "-n",
    ),
    "readers of one group, each with an input of its own": (
        'rule("o/{i}", run="touch {output}")\ngroup = task("group", expand("o/{i}", i=range(SIZE)))\n'
        'rule("p/{i}", "o/{i}", "cp {input} {output}", needs=group)\n'
        'task("default", expand("p/{i}", i=range(SIZE)))',
        "-n",
    ),
    "the same, with optional members": (
        'rule("o/{i}", run="touch {output}")\ngroup = task("group", optional(expand("o/{i}", i=range(SIZE))))\n'
        'rule("p/{i}", "o/{i}", "cp {input} {output}", needs=group)\n'
        'task("default", expand("p/{i}", i=range(SIZE)))',
        "-n",
    ),
    "the same, built": (
        'rule("o/{i}", run="touch {output}")\ngroup = task("group", expand("o/{i}", i=range(SIZE)))\n'
        'rule("p/{i}", "o/{i}", "cp {input} {output}", needs=group)\n'
        'task("default", expand("p/{i}", i=range(SIZE)))',
        "-j2",
    ),
    "readers of one list, each with an input of its own": (
        'rule("o/{i}", run="touch {output}")\nevery = expand("o/{i}", i=range(SIZE))\n'
        'rule("p/{i}", ["o/{i}", every], "cp {input[0]} {output}")\n'
        'task("default", expand("p/{i}", i=range(SIZE)))',
        "-n",
    ),
    "the same, by names": (
        'rule("o/{i}", run="touch {output}")\nevery = expand("o/{i}", i=range(SIZE))\n'
        'rule("p/{i}", {"own": "o/{i}", "all": every}, "cp {input.own} {output}")\n'
        'task("default", expand("p/{i}", i=range(SIZE)))',
        "-n",
    ),
}


def shapes(root: Path, shrink: int) -> None:
    """Workflows that a careless planner or scheduler would take quadratic time for."""
    for shape, (workflow, flag) in _SHAPES.items():
        sizes = 1000 // shrink, 10_000 // shrink
        results = {size: cpu_timed(project(root, f"SIZE = {size}\n{workflow}"), flag) for size in sizes}
        show_growth(f"{shape}: {flag}", "of SIZE", results, start_up(root, flag))


CASES = {"samples": samples, "shared": shared, "later": later, "chain": chain, "shapes": shapes}


if __name__ == "__main__":
    run_cases(__doc__, CASES, "shrink", 1)
