"""Splitting graphs with the real METIS."""

import ctypes
import json
import subprocess
import sys
from collections import Counter
from random import Random

import pytest

from pwflow.data.partitioning import depths_of, partition, stakes_of
from pwflow.model.frontend import RuleSpec, TaskSpec
from tests.checkout import CHECKOUT


class Graph(list):
    def task(self, *deps):
        self.append(TaskSpec(len(self), str(len(self)), RuleSpec(("", 0), None), deps))
        return self[-1].id

    def split(self, cores, metis, size=None):
        return partition(self, [size] * len(self), cores, metis)

    def by_stage(self, parts):
        stages = {}
        for node, depth in enumerate(depths_of(self)):
            if node in parts:
                stages.setdefault(depth, Counter())[parts[node]] += 1
        return list(stages.values())


def mosaic(side):
    """Tiles, a task for each two that touch, one gather, and a correction for each tile."""
    graph = Graph()
    tiles = {(x, y): graph.task() for x in range(side) for y in range(side)}
    touching = [(tile, tiles.get(other)) for (x, y), tile in tiles.items() for other in ((x + 1, y), (x, y + 1))]
    model = graph.task(*[graph.task(tile, other) for tile, other in touching if other])
    for tile in tiles.values():
        graph.task(tile, model)
    return graph, model


def test_metis_heeds_every_weight(metis):
    """Two rings that share no edge. With one weight, each host would be given one of them."""
    neighbours = [{ring + (n + step) % 40: 1 for step in (-1, 1)} for ring in (0, 40) for n in range(40)]
    parts = metis.split(neighbours, [[1, 0]] * 40 + [[0, 1]] * 40, [1, 1], 1.03)
    assert (sum(parts[:40]), sum(parts[40:])) == (20, 20)
    assert sum(metis.split(neighbours, [[1]] * 80, [1, 1], 1.03)[:40]) in (0, 40)


@pytest.mark.parametrize("cores", [[2, 2, 2, 2], [8, 4, 2, 2]])
def test_each_stage_is_shared_out_by_cores_and_few_edges_are_cut(metis, cores):
    graph, model = mosaic(8)
    parts = graph.split(cores, metis)
    assert set(range(len(graph))) - parts.keys() == {model}
    for stage in graph.by_stage(parts):
        shares = [stage.total() * each / sum(cores) for each in cores]
        assert all(0.7 * share <= stage[host] <= 1.1 * share for host, share in enumerate(shares)), stage
    edges = [parts[dep] != parts[node] for node in parts for dep in graph[node].deps if dep in parts]
    assert sum(edges) / len(edges) < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_every_stage_of_a_deep_and_tangled_graph_is_balanced(metis, seed, monkeypatch):
    monkeypatch.setattr("pwflow.data.partitioning._MOST_TRIES", 2)
    random, graph, layer = Random(seed), Graph(), []
    for _ in range(30):
        layer = [graph.task(*random.sample(layer, min(len(layer), 2))) for _ in range(random.randint(3, 12))]
    stages = graph.by_stage(graph.split([1, 1, 1], metis))
    assert len(stages) == 30
    assert all(max(stage.values()) <= max(-(-stage.total() // 3), 1.1 * stage.total() / 3) for stage in stages)


def test_a_tiny_graph_on_very_unequal_hosts(metis, capfd):
    graph = Graph()
    for _ in range(8):
        graph.task()
    assert sorted(graph.split([1, 1, 1, 1, 64, 1, 1, 1], metis).values()).count(4) >= 7
    ctypes.CDLL(None).fflush(None)
    assert capfd.readouterr() == ("", "")


def test_the_heavy_edges_are_the_ones_kept(metis):
    graph = Graph()
    small, large = [graph.task() for _ in range(8)], [graph.task() for _ in range(8)]
    readers = [graph.task(large[n], small[n], small[(n + 3) % 8], small[(n + 5) % 8]) for n in range(8)]
    parts = partition(graph, [1] * 8 + [10**12] * 8 + [0] * 8, [1, 1], metis)
    assert [parts[reader] for reader in readers] == [parts[node] for node in large]


def test_a_lone_first_task_joins_its_readers(metis):
    graph = Graph()
    firsts = [graph.task(), graph.task()]
    readers = [[graph.task(first) for _ in range(count)] for first, count in zip(firsts, (4, 8), strict=True)]
    parts = graph.split([1, 1, 1], metis)
    assert {parts[reader] for reader in readers[0]} == {parts[firsts[0]]}


@pytest.mark.parametrize("size", [None, 1], ids=["a first run", "a later one"])
def test_a_stage_is_spread_although_fewer_hosts_have_the_cores_for_it(metis, size):
    """Its tasks may take several cores each, or much memory."""
    graph = Graph()
    for _ in range(2):
        graph.task(*[graph.task() for _ in range(8)])
    assert graph.by_stage(graph.split([8] * 4, metis, size)) == [dict.fromkeys(range(4), 4)]


def test_a_first_task_has_at_stake_what_it_passes_on():
    graph = Graph()
    light, heavy, unknown, unread = [graph.task() for _ in range(4)]
    graph.task(light, heavy, unknown)
    stakes = stakes_of(graph, [99, 101, None, None, 1], range(5))
    assert stakes == {light: 99, heavy: 101, unknown: float("inf"), unread: 0}


@pytest.mark.parametrize("cores", [(2, 1, 1), (None,) * 3], ids=["given", "detected"])
def test_a_partitioned_run(project, ssh_hosts, metis, cores):
    project.workflow("""
        rule("a/{n}", [], "echo {n} > {output}")
        rule("b/{n}", lambda w: [f"a/{w.n}", f"a/{(int(w.n) + 12) % 24}"], "cat {input} > {output}")
        task("default", expand("b/{n}", n=range(24)))
    """)
    entries = [{"name": name, "cores": each} for name, each in zip(ssh_hosts.names, cores, strict=True)]
    run = project.run("-j", ssh_hosts.write_hosts(project.path, entries), "--partition", "--no-steal")
    started = run.events("attempt_started")
    expected = (12, 6, 6) if cores[0] else (8, 8, 8)
    for stage in "ab":
        hosts = Counter(event["host"] for event in started if event["task"][0] == stage)
        assert all(abs(hosts[name] - share) <= 2 for name, share in zip(ssh_hosts.names, expected, strict=True))
    local = sum(event.get("local_bytes", 0) for event in started)
    assert local >= 0.9 * sum(event.get("input_bytes", 0) for event in started) > 0


def test_without_metis(project):
    project.workflow('file("a", [], "touch a")')
    run = project.run("--partition", env={"PWFLOW_METIS": "/no/libmetis.so"}, status=2)
    assert "--partition needs the METIS 5 library" in run.err
    assert "libmetis5" in run.err
    assert project.files() == []


def test_the_benchmark(tmp_path, metis):
    graph, _ = mosaic(6)
    tasks = [
        {"id": node.name, "name": "x", "parents": (deps := [str(dep) for dep in node.deps])}
        | {"inputFiles": deps, "outputFiles": [node.name]}
        for node in graph
    ]
    files = [{"id": node.name, "sizeInBytes": 10 if node.deps else 10**7} for node in graph]
    runs = [{"id": node.name, "runtimeInSeconds": 1} for node in graph]
    workflow = {"specification": {"tasks": tasks, "files": files}, "execution": {"tasks": runs}}
    (tmp_path / "tiles.json").write_text(json.dumps({"workflow": workflow}))
    command = [sys.executable, "-m", "benchmarks.locality", tmp_path, "--hosts", "4", "--cores", "1"]
    row = subprocess.check_output(command, cwd=CHECKOUT, text=True).splitlines()[2].split("|")
    blind, near, split, _ = (float(cell.partition("%")[0]) for cell in row[4:8])
    assert split < near < blind
