"""With a cache, a random workflow's results are those of the oracle, through edits, trims and new copies of it."""

import os
from random import Random

import pytest

from pwflow.data.result_cache import ResultCache
from tests.frontends.workflowfile.random_graphs import Graph, file_of
from tests.frontends.workflowfile.rerun_oracle import Oracle
from tests.frontends.workflowfile.test_random_edits import SEEDS, build, contents, listed, write


@pytest.mark.parametrize("seed", range(SEEDS // 4))
def test_results_with_a_cache_are_those_of_a_build_from_scratch(seed, tmp_path, monkeypatch):
    random, cache = Random(seed), str(tmp_path / "cache")
    graph = Graph(random, str(tmp_path), is_plain=True)
    texts = {path: [text, graph.source_text()] for path, text in graph.sources.items()}
    results = [output for step in graph.steps if not step.temp for output in step.outputs]
    print(*graph.steps, sep="\n")
    for number in range(10):
        (folder := tmp_path / random.choice("abc")).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)
        kind = random.choice(["source", "command", "trim", "nothing", "nothing"])
        if kind == "source":
            path = random.choice(list(texts))
            graph.sources[path] = random.choice(texts[path])
        elif kind == "command":
            random.choice(graph.steps).salt ^= 1
        elif kind == "trim":
            ResultCache(cache).trim(random.randrange(3000), dry=False)
        for path, text in graph.sources.items():
            if not os.path.exists(path) or contents([path]) != {path: text}:
                write(path, text)
        targets = random.sample(results, 1) if random.random() < 0.6 else results
        has_cache = not number or random.random() < 0.8
        print(folder.name, kind, targets, has_cache)
        build(graph, targets, cache=cache if has_cache else None)
        (oracle := Oracle(graph)).build(targets)
        assert contents(targets) == {path: oracle.texts[file_of(path)] for path in targets}
        assert listed(graph, targets) == (set(), set())
