"""What the views cost: the live display beside plain lines, and the report of a large run.

python -m benchmarks.views [--repeats N] [--tasks N] [--logged N] [CASE ...]

display  5,000 `touch` tasks on a pseudo-terminal, beside the same run with no display and with -s
report   runs that many tasks, of which 1 in 20 fails; then the report's size, and the time to write and to open it
memory   the memory for the report of --logged tasks, whose log is that of a real run of 2,000, repeated
"""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path

from benchmarks.measure import PWFLOW, Sample, compare, precompile, project, read_options, timed
from tests.views.browser import chromium, complaints, open_report

_TOUCH = 'task("default", [file(f"out/{i}", run="touch {output}") for i in range(5000)])'
_LARGE = """
from hashlib import sha256
names = [sha256(b"%d" % n).hexdigest()[:16] for n in range(param("tasks", 0) // 2)]
rule("trimmed/{sample}.fastq.gz", [], "touch {output}")
rule("aligned/{sample}.sorted.bam", "trimmed/{sample}.fastq.gz", "touch {output}")
rule("counted/{sample}.tsv", "trimmed/{sample}.fastq.gz", "ls {output}")
task("default", [f"aligned/{name}.sorted.bam" if n % 10 else f"counted/{name}.tsv" for n, name in enumerate(names)])
"""


def on_a_terminal(root: Path, term: str, *flags: str) -> Sample:
    folder = project(root, _TOUCH)
    ours, theirs = pty.openpty()
    os.sync()
    began, shown = time.perf_counter(), b""
    process = subprocess.Popen(
        [PWFLOW, "-j2", *flags], cwd=folder, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": term}
    )
    os.close(theirs)
    with suppress(OSError), open(ours, "rb", buffering=0) as screen:
        while data := screen.read(65536):
            shown += data
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = status
    if status or (b"so far" in shown) != (term != "dumb" and not flags):
        raise SystemExit(f"the run failed, or did not show what it should: {shown[-500:]!r}")
    return Sample(time.perf_counter() - began, usage.ru_maxrss / 1024)


def display(root: Path, repeats: int) -> None:
    live = partial(on_a_terminal, root, "xterm")
    compare("the display against plain lines", live, partial(on_a_terminal, root, "dumb"), "plain", repeats)
    compare("the display against -s", live, partial(on_a_terminal, root, "xterm", "-s"), "silent", repeats)


def report(root: Path, tasks: int) -> None:
    folder = project(root, _LARGE)
    print(f"running {tasks:,} tasks, which takes minutes")
    run = timed([PWFLOW, "-k", "-j2", f"tasks={tasks}"], folder, status=2)
    [log] = (folder / ".pwflow/runs").iterdir()
    print(f"{tasks:,} tasks ran in {run.seconds:.0f} s; their log has {log.stat().st_size / 1e6:.0f} MB")
    for flags in (["--status"], ["--report", "report.html"]):
        sample = timed([PWFLOW, *flags], folder)
        print(f"{flags[0]} takes {sample.seconds:.1f} s and {sample.megabytes:.0f} MB")
    page = folder / "report.html"
    print(f"the report has {page.stat().st_size / 1e6:.1f} MB")
    programs = [shutil.which(name) or sys.exit(f"{name} is not installed") for name in ("chromium", "chromedriver")]
    with chromium(*programs) as browser:
        for when in ("in a browser that is still starting", "again"):
            began = time.perf_counter()
            open_report(browser, page)
            print(f"it opens with its charts in {time.perf_counter() - began:.1f} s, {when}")
            if problems := complaints(browser):
                raise SystemExit(str(problems))


def _shifted(event: dict, copy: int, tasks: int, ids: int, seconds: float) -> dict:
    """The event as it is in a later copy of its run, whose tasks and attempts are numbered on."""
    steps = {"first": tasks, "node": tasks, "id": ids, "time": seconds, "clock_us": round(seconds * 1e6)}
    event = event | {key: event[key] + copy * step for key, step in steps.items() if key in event}
    if "task" in event:
        event["task"] = re.sub(
            "[0-9a-f]{16}", lambda name: sha256(f"{name[0]}{copy}".encode()).hexdigest()[:16], event["task"]
        )
    if event["event"] == "tasks":
        event["needs"] = [[copy * tasks + need for need in needs] for needs in event["needs"]]
    return event


def memory(root: Path, logged: int, real: int = 2000) -> None:
    folder = project(root, _LARGE)
    timed([PWFLOW, "-k", "-j2", f"tasks={real}"], folder, status=2)
    [log] = (folder / ".pwflow/runs").iterdir()
    *events, last = map(json.loads, log.read_text().splitlines())
    repeated = [
        event for event in events if event["event"].startswith(("attempt_", "task_")) or event["event"] == "tasks"
    ]
    tasks, copies = sum(len(event["rules"]) for event in events if event["event"] == "tasks"), logged // real
    ids = 1 + max(event.get("id", 0) for event in events)
    small = timed([PWFLOW, "--report", "report.html"], folder)
    with log.open("w") as file:
        later = (_shifted(event, copy, tasks, ids, last["seconds"]) for copy in range(1, copies) for event in repeated)
        ending = last | {"time": last["time"] + (copies - 1) * last["seconds"], "seconds": copies * last["seconds"]}
        file.writelines(json.dumps(event, separators=(",", ":")) + "\n" for event in chain(events, later, [ending]))
    counts = json.loads(subprocess.check_output([PWFLOW, "--status", "--json"], cwd=folder))["tasks"]
    if counts["done"] + counts["failed"] != copies * real:
        raise SystemExit(f"the log does not hold {copies * real:,} tasks that ran: {counts}")
    large = timed([PWFLOW, "--report", "report.html"], folder)
    each = (large.megabytes - small.megabytes) * 2**20 / ((copies - 1) * real)
    print(
        f"the report of {copies * real:,} tasks takes {large.megabytes:.0f} MB, {each:.0f} bytes a further task, "
        f"and {large.cpu_seconds:.1f} s of CPU; it has {(folder / 'report.html').stat().st_size / 1e6:.1f} MB"
    )


if __name__ == "__main__":
    options = read_options(__doc__, ("display", "report", "memory"), repeats=15, tasks=100_000, logged=1_000_000)
    precompile()
    sys.stdout.reconfigure(line_buffering=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # these would leave no word, and 100,000 files
        signal.signal(ending, lambda number, _: sys.exit(f"stopped by {signal.Signals(number).name}"))
    with tempfile.TemporaryDirectory(prefix="pwflow-benchmark-") as scratch:
        if "display" in options.cases:
            display(Path(scratch), options.repeats)
        if "report" in options.cases:
            report(Path(scratch), options.tasks)
        if "memory" in options.cases:
            memory(Path(scratch), options.logged)
