"""One graph, written for pwflow and for each of its rivals."""

from __future__ import annotations

import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from benchmarks.measure import PWFLOW


class Graph(NamedTuple):
    """Task I makes `out/I`. In `command`, @ is that, < is its input, and # is I."""

    size: int
    command: str
    reads: str = ""
    """`in` for a source each, or `out` for the task before."""

    def input_of(self, number: int) -> str:
        return f"in/{number}" if self.reads == "in" else f"out/{number - 1}" if self.reads and number else ""

    def spelled(self, output: str, input: str, number: str) -> str:
        return self.command.replace("<", input).replace("@", output).replace("#", number)


class Tool(NamedTuple):
    file: str
    command: list[str]
    dry: str


# HyperQueue's server listens on every address, so it gets a network that has only loopback.
_WITHOUT_NETWORK = ["unshare", "-run", "sh", "-c", 'hostname localhost && ip link set lo up && exec "$@"', "sh"]

TOOLS = {
    "pwflow": Tool("Workflowfile", [PWFLOW, "-j2"], "-n"),
    "make": Tool("Makefile", ["make", "-r", "-j2"], "-n"),
    "ninja": Tool("build.ninja", ["ninja", "-j2"], "-n"),
    "doit": Tool("dodo.py", ["doit", "-n2"], ""),
    "snakemake": Tool("Snakefile", ["snakemake", "--cores", "2", "--scheduler", "greedy"], "-n"),
    "hyperqueue": Tool("submit.py", [*_WITHOUT_NETWORK, "python3", "submit.py"], ""),
}


def is_installed(tool: str) -> bool:
    if tool == "hyperqueue":
        return (
            subprocess.run([*_WITHOUT_NETWORK, "python3", "-c", "import hyperqueue"], capture_output=True).returncode
            == 0
        )
    return bool(shutil.which(tool))


def write(folder: Path, tool: str, graph: Graph) -> None:
    (folder / TOOLS[tool].file).write_text(_WRITERS[tool](graph))
    (folder / "out").mkdir(exist_ok=True)


def _workflowfile(graph: Graph) -> str:
    command, every = graph.spelled("{output}", "{input}", "{i}"), f"for i in range({graph.size})"
    if graph.reads == "out":
        return f'task("default", [file(f"out/{{i}}", f"out/{{i - 1}}" if i else (), {command!r}) {every}])'
    source = '"in/{i}"' if graph.reads else "()"
    return f'rule("out/{{i}}", {source}, {command!r})\ntask("default", [f"out/{{i}}" {every}])'


def _makefile(graph: Graph) -> str:
    goal, recipe = " ".join(f"out/{i}" for i in range(graph.size)), graph.spelled("$@", "$<", "$*")
    if graph.reads == "out":
        return f"all: {goal}\n" + "".join(f"out/{i}: {graph.input_of(i)}\n\t{recipe}\n" for i in range(graph.size))
    return f"all: {goal}\nout/%:{' in/%' * bool(graph.reads)}\n\t{recipe}\n"


def _ninja(graph: Graph) -> str:
    builds = (
        f"build out/{i}: step {graph.input_of(i)}\n" + f"  i = {i}\n" * ("#" in graph.command)
        for i in range(graph.size)
    )
    return f"rule step\n  command = {graph.spelled('$out', '$in', '$i')}\n{''.join(builds)}"


def _source(graph: Graph) -> str:
    """As an expression in `i`."""
    return {"": "[]", "in": '[f"in/{i}"]', "out": '[f"out/{int(i) - 1}"] * (int(i) > 0)'}[graph.reads]


def _dodo(graph: Graph) -> str:
    command = graph.spelled("%(targets)s", "%(dependencies)s", "{i}")
    fields = f'name=str(i), actions=[f{command!r}], targets=[f"out/{{i}}"], file_dep={_source(graph)}, uptodate=[True]'
    return f"def task_step():\n    for i in range({graph.size}):\n        yield dict({fields})\n"


def _snakefile(graph: Graph) -> str:
    return (
        f'rule all:\n    input: expand("out/{{i}}", i=range({graph.size}))\n'
        f'rule step:\n    input: lambda w: (lambda i: {_source(graph)})(w.i)\n    output: "out/{{i}}"\n'
        f"    shell: {graph.spelled('{output}', '{input}', '{wildcards.i}')!r}\n"
    )


def _hyperqueue(graph: Graph) -> str:
    """Only for independent commands that need no shell. It keeps no journal, and no files of the tasks' output."""
    return (
        "from hyperqueue import Job, LocalCluster\nfrom hyperqueue.cluster import WorkerConfig\n"
        f"job = Job()\nfor i in range({graph.size}):\n"
        f"    job.program(f{graph.spelled('out/{i}', '', '{i}')!r}.split(), stdout=None, stderr=None)\n"
        "with LocalCluster(worker_config=WorkerConfig(cores=2)) as cluster:\n"
        "    client = cluster.client()\n    client.wait_for_jobs([client.submit(job)])\n"
    )


_WRITERS = {
    "pwflow": _workflowfile,
    "make": _makefile,
    "ninja": _ninja,
    "doit": _dodo,
    "snakemake": _snakefile,
    "hyperqueue": _hyperqueue,
}
