"""Tokens are made in several places. If they disagreed, runs would be right but slow."""

from pathlib import Path

import pytest

from pwflow import Workflow
from pwflow.config.settings import make_settings
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.state.folder import read_records


@pytest.mark.parametrize("count", [1, 20], ids=["one by one", "in bulk"])
def test_what_is_up_to_date_is_settled_by_the_digest_test(tmp_path, monkeypatch, count):
    monkeypatch.setattr("pwflow.frontends.workflowfile.planning.sources._SLOW_SECONDS", float("inf"))
    monkeypatch.chdir(tmp_path)
    for number in range(count):
        Path(f"{number}.in").touch()
    flow = Workflow()
    flow.rule("{n}.bare", "{n}.in", "cp {input} {output}")
    Path("tool.sh").write_text(". ./missing.sh || echo $WORD")
    flow.file("lone", run="bash tool.sh > lone")
    flow.file("folder/", "lone", "touch folder/a", temp=True)
    flow.file(["a", "b"], ["folder/a", "0.in"], "touch a b")
    flow.task("default", flow.expand("{n}.bare", n=range(count)))
    flow.run("default", "a", silent=True)

    plan = flow._plan(["default", "a"])
    loaded = LoadedWorkflow(plan, read_records(), make_settings(), Forcing(plan), lambda *_: None)
    assert loaded.unsettled == []


@pytest.mark.parametrize("has_run", [False, True], ids=["first run", "nothing to do"])
def test_a_plain_task_loads_nothing_that_only_other_tasks_need(project, has_run):
    project.workflow("""
        import atexit, sys
        atexit.register(lambda: open("modules", "w").write(" ".join(sys.modules)))
        file("out", run="touch {output}")
    """)
    for _ in range(1 + has_run):
        project.run()
    loaded = {name.removeprefix("pwflow.frontends.workflowfile.") for name in project.read("modules").split()}
    assert "freshness.check" in loaded
    assert loaded.isdisjoint({"freshness.explain", "building.housekeeping", "building.multihost", "software"})
    assert {"actions", "freshness.mentions", "building.frontend"}.isdisjoint(loaded) == has_run
