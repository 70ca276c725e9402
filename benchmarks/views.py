"""What the views cost: the live display beside plain lines, and the report of a large run.

python -m benchmarks.views [--repeats N] [--tasks N] [CASE ...]

display  5,000 `touch` tasks on a pseudo-terminal, beside the same run with no display and with -s
report   runs that many tasks, of which 1 in 20 fails; then the report's size, and the time to write and to open it
"""

import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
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


if __name__ == "__main__":
    options = read_options(__doc__, ("display", "report"), repeats=15, tasks=100_000)
    precompile()
    sys.stdout.reconfigure(line_buffering=True)
    for ending in (signal.SIGTERM, signal.SIGHUP):  # these would leave no word, and 100,000 files
        signal.signal(ending, lambda number, _: sys.exit(f"stopped by {signal.Signals(number).name}"))
    with tempfile.TemporaryDirectory(prefix="pwflow-benchmark-") as scratch:
        if "display" in options.cases:
            display(Path(scratch), options.repeats)
        if "report" in options.cases:
            report(Path(scratch), options.tasks)
