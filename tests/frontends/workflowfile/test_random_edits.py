"""After random edits to a random workflow, a run does just what is needed, and ends as a build from scratch does.

PWFLOW_TEST_SEEDS=1000 tries more graphs, and `python -m benchmarks.histories --count 10000` more histories.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest

import pwflow
from pwflow.config.settings import make_settings
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.preview import Preview
from pwflow.state.folder import read_records
from tests.checkout import CHECKOUT
from tests.frontends.workflowfile.random_graphs import HASH_LIMIT, Graph, file_of
from tests.frontends.workflowfile.rerun_oracle import Oracle

SEEDS = int(os.environ.get("PWFLOW_TEST_SEEDS", "16"))
ROUNDS = 8


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def edit(random, graph, oracle):
    """Makes one edit, tells the oracle, and returns it in words."""
    kind = random.choice(["change", "change", "touch", "delete", "delete", "command", "add", "drop", "alter"])
    index = random.randrange(len(graph.steps))
    step, source = graph.steps[index], random.choice(list(graph.sources))
    output = random.choice(step.outputs)
    is_there = step.name in oracle.intact
    if kind == "change":
        graph.sources[source] = graph.source_text()
        write(source, graph.sources[source])
        if random.random() < 0.3:
            os.utime(source, (0, random.randrange(10**9)))
        oracle.written(source, graph.sources[source])
        return f"change {source}"
    if kind == "touch":
        path = file_of(output) if is_there and not step.temp and random.random() < 0.5 else source
        os.utime(path, (0, random.randrange(10**9)))
        oracle.touched(path)
        return f"touch {path}"
    if kind == "delete" and is_there:
        for path in step.outputs if step.temp else [output]:
            (shutil.rmtree if path.endswith("/") else os.unlink)(path)
        oracle.intact.remove(step.name)
    elif kind == "alter" and is_there and not step.temp:
        write(file_of(output), "written by hand\n")
        oracle.altered.add(step.name)
        oracle.intact.remove(step.name)
    elif kind == "command":
        step.salt += 1
    elif kind == "add":
        step.inputs.insert(random.randint(0, len(step.inputs)), graph.some_input(index))
    elif kind == "drop" and len(step.inputs) > 1:
        step.inputs.pop(random.randrange(len(step.inputs)))
    else:
        return "nothing"
    return f"{kind} {output}"


def workflow(graph):
    write("Workflowfile", graph.workflowfile())
    workflow = pwflow.Workflow()
    workflow.include("Workflowfile")
    return workflow


def listed(graph, targets):
    """What -n lists: the tasks that would run, and those that it marks as unknown."""
    plan = workflow(graph)._plan(targets)
    loaded = LoadedWorkflow(plan, read_records(), make_settings(hash_limit=HASH_LIMIT), Forcing(plan), lambda *_: None)
    preview = Preview(loaded)
    return tuple({task.name for task in tasks if task.has_action} for tasks in (preview.stale, preview.unknown))


def build(graph, targets, **settings):
    return workflow(graph).run(*targets, hash_limit=HASH_LIMIT, silent=True, jobs=3, **settings).ran


def contents(paths):
    return {path: Path(file_of(path)).read_text() for path in paths}


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_run_after_random_edits_does_just_what_is_needed(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random = Random(seed)
    graph = Graph(random, str(tmp_path), is_plain=True)
    oracle = Oracle(graph)
    for path, text in graph.sources.items():
        write(path, text)
    results = [output for step in graph.steps if not step.temp for output in step.outputs]
    print(*graph.steps, sep="\n")

    for number in range(ROUNDS):
        edits = [edit(random, graph, oracle) for _ in range(random.randint(1, 3) if number else 0)]
        targets = [random.choice(results)] if number < ROUNDS - 1 and random.random() < 0.25 else results
        print(edits, targets)
        foreseen = oracle.preview(targets)
        would_run, unknown = listed(graph, targets)
        assert (would_run, unknown) == (foreseen.ran, set(foreseen.unknown))

        left_over = {step.name for step in graph.steps if step.temp} & oracle.intact
        expected = oracle.build(targets)
        ran = build(graph, targets, ask_over=random.choice([0, 3600]))  # pricing a redo must not change it
        temps = {name for name, step in expected.seen.items() if step.temp}
        # A temp that was there may be deleted before a `later` turns out to need it.
        assert set(ran) - expected.ran <= (temps if unknown and left_over else set())
        assert expected.ran <= set(ran)
        assert all(ran.count(name) == 1 for name in set(ran) - temps)
        assert unknown or set(ran) <= would_run
        assert contents(targets) == {path: oracle.texts[file_of(path)] for path in targets}
        assert set(filter(os.path.exists, temps)) == temps & expected.read_by_later
        assert listed(graph, targets) == (set(), set())

    incremental = contents(results)
    (tmp_path / "clean").mkdir()
    monkeypatch.chdir(tmp_path / "clean")
    for path, text in graph.sources.items():
        write(path, text)
    build(graph, results)
    assert contents(results) == incremental


def test_each_run_that_succeeds_in_a_random_history_equals_a_build_from_scratch():
    command = [sys.executable, "-m", "benchmarks.histories", "--count", "40"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "40 histories, 0 failed" in done.stdout
