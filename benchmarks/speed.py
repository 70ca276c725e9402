"""pwflow beside its rivals on the same graphs, in turn, with the journal on.

python -m benchmarks.speed [--repeats N] [--slow-repeats N] [CASE ...]

A rival that is not on PATH is left out; for HyperQueue, the `python3` there must have its package.
doit and Snakemake take minutes, so they join only --slow-repeats rounds.
The case `master` also runs the checkout that PWFLOW_PEER names, if any.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import count
from multiprocessing import get_context
from pathlib import Path

from benchmarks import many_hosts
from benchmarks.graphs import TOOLS, Graph, is_installed, write
from benchmarks.measure import PWFLOW, Sample, compare, precompile, project, read_options, show_ratio, timed
from tests.testbed.ssh import loopback_hosts

_TOUCH = Graph(5000, "touch @")
_CHECKOUT = Path(__file__).parents[1]
_SLOW = ("doit", "snakemake")


class Suite:
    def __init__(self, root: Path, repeats: int, slow_repeats: int) -> None:
        self._root = root
        self._repeats = repeats
        self._slow_repeats = slow_repeats
        installed = [name for name in list(TOOLS)[1:] if is_installed(name) and (slow_repeats or name not in _SLOW)]
        self._rivals = [name for name in installed if name != "hyperqueue"]  # it knows nothing of files
        self._on_touch = installed

    def _contest(self, title: str, run: Callable[[str], Sample], rivals: list[str]) -> None:
        pairs: dict[str, list[tuple[Sample, Sample]]] = {rival: [] for rival in rivals}
        for round in range(self._repeats):
            ours = run("pwflow")
            for rival in rivals:
                if rival not in _SLOW or round < self._slow_repeats:
                    pairs[rival].append((ours, run(rival)))
        for rival in rivals:
            show_ratio(title, pairs[rival], rival)

    def _folder(self, tool: str, graph: Graph) -> Path:
        write(folder := Path(tempfile.mkdtemp(dir=self._root)), tool, graph)
        return folder

    def _build(self, graph: Graph, tool: str, *flags: str) -> Sample:
        return build_in(self._folder(tool, graph), [*TOOLS[tool].command, *flags], graph.size)

    def touch(self) -> None:
        self._contest("5,000 touch tasks", partial(self._build, _TOUCH), self._on_touch)

    def echo(self) -> None:
        self._contest("5,000 of echo i > out", partial(self._build, Graph(5000, "echo # > @")), self._rivals)

    def chain(self) -> None:
        self._contest("a chain of 1,000", partial(self._build, Graph(1000, "touch @", "out")), self._rivals)

    def python(self) -> None:
        text = 'rule("out/{i}", run=lambda t: open(t.output, "w").write(t.wildcards.i))\n'
        text += 'task("default", expand("out/{i}", i=range(5000)))'
        ours = partial(build_anew, self._root, "Workflowfile", text, [PWFLOW, "-j2"], 5000)
        compare("5,000 Python actions", ours, partial(self._build, _TOUCH, "make"), "make's touch", self._repeats)

    def ssh(self) -> None:
        with loopback_hosts() as hosts:
            flags = "-j", str(hosts.write_hosts(self._root, ["node1"], cores=2))
            ours, make = partial(self._build, _TOUCH, "pwflow", *flags), partial(self._build, _TOUCH, "make")
            compare("5,000 touch tasks over SSH", ours, make, "local make", self._repeats)

    def _finished(self, graph: Graph, tools: list[str]) -> Path:
        """A folder in which these find nothing to do. pwflow, make and Snakemake adopt what is there."""
        folder = self._folder("pwflow", graph)
        (folder / "in").mkdir()
        for side in ("in", "out") if graph.reads else ("out",):
            for number in range(graph.size):
                (folder / f"{side}/{number}").write_text(f"{number}\n")
        for tool in sorted(tools, key=lambda tool: tool != "ninja"):
            write(folder, tool, graph)
            if tool == "ninja":  # it wants its own log, or to be told that the rule needs none
                text = (folder / "build.ninja").read_text()
                (folder / "build.ninja").write_text(text.replace("rule step\n", "rule step\n  generator = 1\n"))
            timed(["doit", "reset-dep"] if tool == "doit" else TOOLS[tool].command, folder)
        timed([PWFLOW, "-q"], folder)
        timed(["make", "-rq"], folder)
        return folder

    def up_to_date(self) -> None:
        folder = self._finished(Graph(100_000, "cp < @", "in"), ["pwflow", *self._rivals])
        self._contest("100,000 up to date", lambda tool: timed(TOOLS[tool].command, folder), self._rivals)
        tasks = '[file(f"out/{i}", f"in/{i}", "cp {input} {output}") for i in range(100_000)]'
        (folder / "Workflowfile").write_text(f'task("default", {tasks})')
        rules = "".join(f"out/{i}: in/{i}\n\tcp $< $@\n" for i in range(100_000))
        (folder / "Makefile").write_text((folder / "Makefile").read_text().partition("out/%")[0] + rules)
        timed([PWFLOW], folder)
        self._contest("the same, declared one by one", lambda tool: timed(TOOLS[tool].command, folder), ["make"])

    def one_edited(self, size: int = 100_000) -> None:
        folder = self._finished(Graph(size, "cp < @", "in"), ["pwflow", "make"])
        source, output, edits = folder / f"in/{size // 2}", folder / f"out/{size // 2}", count(size)

        def run(tool: str) -> Sample:
            source.write_text(f"{next(edits)}\n")
            sample = timed(TOOLS[tool].command, folder)
            if output.read_text() != source.read_text():
                raise SystemExit(f"{tool} did not remake {output}")
            timed([PWFLOW], folder)  # or its next turn would find the output that make wrote
            return sample

        self._contest(f"{size:,}, with one source edited", run, ["make"])

    def pipeline(self) -> None:
        """examples/variant-calling, which needs the programs that its README names."""
        if not is_installed("snakemake"):
            return print("variant calling: left out, since snakemake is not on PATH")
        found = set()

        def run(tool: str, workflow: str) -> Sample:
            folder = project(self._root, (_CHECKOUT / workflow).read_text(), TOOLS[tool].file)
            sample = timed(TOOLS[tool].command, folder)
            calls = tuple(line for line in (folder / "calls.vcf").read_text().splitlines() if line[0] != "#")
            found.add(calls)
            if not calls or len(found) > 1:
                raise SystemExit(f"the calls of {tool} are missing, or differ from those of an earlier run")
            return sample

        ours = partial(run, "pwflow", "examples/variant-calling/Workflowfile")
        theirs = partial(run, "snakemake", "benchmarks/variant_calling.smk")
        compare("variant calling", ours, theirs, "snakemake", self._repeats)
        print(f"every run gave the same {len(found.pop())} calls")

    def dry_run(self) -> None:
        tools = ["pwflow", *(rival for rival in self._rivals if rival not in _SLOW)]
        folders = {tool: self._folder(tool, Graph(1_000_000, "touch @")) for tool in tools}

        def run(tool: str) -> Sample:
            return timed([TOOLS[tool].command[0], *["-r"] * (tool == "make"), TOOLS[tool].dry], folders[tool])

        self._contest("a dry run of 1,000,000", run, tools[1:])

    def start(self) -> None:
        folder = self._finished(Graph(1, "touch @"), ["pwflow", "make"])
        ours, python = partial(timed, [PWFLOW], folder), partial(timed, [sys.executable, "-c", "pass"], folder)
        compare("one task up to date", ours, python, "python -c pass", 5 * self._repeats)

    def master(self) -> None:
        many_hosts.master_alone(self._root)

    def logins(self) -> None:
        many_hosts.logins(self._root, min(3, self._repeats))

    def slow_stat(self) -> None:
        library = self._root / "slow_stat.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("slow_stat.c")], check=True)
        folder = self._finished(Graph(20_000, "touch @"), ["pwflow", "make"])
        ours, make = (["env", f"LD_PRELOAD={library}", *TOOLS[tool].command] for tool in ("pwflow", "make"))
        title = "20,000 up to date, a stat 1 ms"
        compare(title, partial(timed, ours, folder), partial(timed, make, folder), "make", min(3, self._repeats))


def build_in(folder: Path, command: list[str], outputs: int) -> Sample:
    sample = timed(command, folder)
    if len(list((folder / "out").iterdir())) != outputs:
        raise SystemExit(f"{command[0]} did not make {outputs} files")
    return sample


def build_anew(root: Path, name: str, text: str, command: list[str], outputs: int) -> Sample:
    # A new folder each time: ext4 is slow to reuse the inodes of files that were just deleted.
    ((folder := project(root, text, name)) / "out").mkdir()
    return build_in(folder, command, outputs)


CASES = {name.replace("_", "-"): case for name, case in vars(Suite).items() if name[0] != "_"}


if __name__ == "__main__":
    options = read_options(__doc__, CASES, repeats=7, slow_repeats=1)
    precompile()
    with tempfile.TemporaryDirectory(prefix="pwflow-benchmark-") as scratch:
        for name in options.cases:
            # A new process each, since a child starts with its parent's peak of memory.
            with ProcessPoolExecutor(1, get_context("fork")) as process:
                process.submit(CASES[name], Suite(Path(scratch), options.repeats, options.slow_repeats)).result()
