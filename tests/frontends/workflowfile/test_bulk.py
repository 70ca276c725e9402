"""Planning a long list in bulk gives the plan, or the error, that the search gives path by path."""

import itertools
import os
import random
from pathlib import Path

import pytest

from pwflow import Workflow
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.planning import bulk, search

STAGES = ["raw/{s}.a", "mid/{s}.b", "{s}.c", "deep/{s}", "/absent/{s}.d", "out/{s}.e"]


def declare(chance):
    """Mostly plain stages, with a little of everything that is not plain."""
    flow, names = Workflow(), [f"s{number}" for number in range(30)]

    def odd(share=0.1):
        return chance.random() < share

    def path(stage, name):
        return "./" * (odd(0.02) and stage[0] != "/") + stage.format(s=name)

    stages = [STAGES[0], *chance.sample(STAGES[1:], 4)]
    for name in names:
        for stage in stages:
            if stage[0] != "/" and (not odd(0.005) if stage == stages[0] else odd()):
                Path(stage.format(s=name)).parent.mkdir(exist_ok=True)
                Path(stage.format(s=name)).touch()
    Path("folder").mkdir()
    for index, stage in enumerate(stages[1:], 1):
        inputs = chance.choices(stages if odd() else stages[:index], k=chance.randrange(4)) + ["folder"] * odd()
        properties = {"needs": "raw/s0.a"} if odd() else {"cores": 2} if odd() else {}
        if odd(0.3):
            for name in names:
                given = [path(each, name) for each in inputs] + ["named"] * odd(0.02) + [path(stage, "s0")] * odd(0.02)
                flow.file(path(stage, name), given, None if odd(0.02) else "true", **properties)
        else:
            flow.rule([stage, stage + ".side"] if odd() else stage, inputs, "true", **properties)
        if odd(0.2):
            flow.rule(stage.replace("{s}", chance.choice(["s1{s}", "s2"])), "raw/s3.a", "true")
    flow.task("named", run="true")
    targets = [path(stage, name) for stage in chance.sample(stages, 2) for name in names] + ["named"] * odd()
    if odd(0.5):
        chance.shuffle(targets)
    flow.task("default", targets)
    return flow


def planned(flow):
    try:
        with flow._active():
            plan = flow._plan(())
    except PwflowError as error:
        return str(error)
    for task in plan.tasks:
        plan.flatten(task)
    fields = "name", "role", "declaration", "wildcards", "output", "makes", "input", "spans", "reads"
    tasks = [
        ([getattr(task, name) for name in fields], [*dict.fromkeys(dep.name for dep in task.deps)])
        for task in plan.tasks
    ]
    return tasks, plan.tokens, set(plan.producers)


def test_bulk_and_full_search_agree(tmp_path, monkeypatch):
    seeds = int(os.environ.get("PWFLOW_TEST_SEEDS", "100"))
    made_in_bulk, plans = [], 0
    monkeypatch.setattr(search, "BATCH", 25)
    monkeypatch.setattr(bulk, "Task", lambda *fields: made_in_bulk.append(fields) or search.Task(*fields))
    for seed in range(seeds):
        (tmp_path / str(seed)).mkdir()
        monkeypatch.chdir(tmp_path / str(seed))
        flow = declare(random.Random(seed))
        quick = planned(flow)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(search.Search, "_without_plain", lambda self, entries, *_: entries)
            assert quick == planned(flow), seed
        plans += not isinstance(quick, str)
    assert seeds / 2 < plans < seeds
    assert len(made_in_bulk) > 5 * seeds


def test_the_index_of_rules_finds_what_trying_every_rule_finds():
    ends = itertools.product(["", "a/", "b/", "a/b"], ["", ".txt", "_a", *[f".{n}.txt" for n in range(12)]])
    workflow = Workflow()
    for prefix, suffix in ends:
        workflow.rule(prefix + "{x}" + suffix, run="true")
    rules = workflow._registry.rules
    keys = [a + b + c for a in ("", "a/", "c/") for b in ("b", "bb") for c in ("", ".txt", ".3.txt", ".11.txt", "_a")]
    for key in keys:
        fitting = [rule for rule in rules.all if rule.keys[0].match(key)]
        fitting.sort(key=lambda rule: -rule.keys[0].literal_count)
        assert [rule for _, rule, _ in rules.matches(key)] == fitting
        fits = rules.match_all([key])
        assert fits is None if len(fitting) > 1 else (list(fits[0]), fits[1]) == (fitting, [key] * (not fitting))


def test_a_rule_may_return_in_its_own_chain_for_a_longer_path_whose_inputs_are_sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("long_sample.bam").touch()
    flow = Workflow()
    flow.rule("{s}.bai", "{s}.bam", "true")
    flow.file("all.bam", "long_sample.bai", "true")
    assert [task.name for task in flow._plan(["all.bai"]).tasks] == ["long_sample.bai", "all.bam", "all.bai"]
