"""A token is spelled out in several places, for speed. If they disagreed, runs would be right but slow."""

from pathlib import Path

import pytest

from pwflow import Workflow
from pwflow.settings import make_settings
from pwflow.store.folder import read_records
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.quick import QuickCheck
from pwflow.workflow.study import Study


@pytest.mark.parametrize(("count", "sampled"), [(1, 0), (20, 9)], ids=["one by one", "in bulk"])
def test_what_is_up_to_date_is_settled_by_the_quickest_check_that_fits_it(tmp_path, monkeypatch, count, sampled):
    """Outputs that were sampled, to learn whether `stat` is slow, have their tokens already."""
    monkeypatch.setattr("pwflow.workflow.planning.ahead._SLOW_SECONDS", float("inf"))
    monkeypatch.chdir(tmp_path)
    for number in range(count):
        Path(f"{number}.in").touch()
    flow = Workflow()
    flow.rule("{n}.bare", "{n}.in", "cp {input} {output}")
    flow.file("lone", run="touch lone")
    flow.file("folder/", "lone", "touch folder/a", temp=True)
    flow.file(["a", "b"], ["folder/a", "0.in"], "touch a b")
    flow.task("default", flow.expand("{n}.bare", n=range(count)))
    flow.run("default", "a", silent=True)

    checked, passes = [], QuickCheck.passes
    monkeypatch.setattr(QuickCheck, "passes", lambda self, task: checked.append(task.name) or passes(self, task))
    plan = flow._plan(["default", "a"])
    study = Study(plan, read_records(), make_settings(), Forcing(plan), lambda *_: None)
    assert (study.unsettled, checked) == ([], [*(f"{number}.bare" for number in range(sampled)), "folder", "a"])
