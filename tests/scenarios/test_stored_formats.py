"""State that pwflow once wrote stays readable. The samples are in tests/fixtures/."""

import json
import os
import re
import shutil

import pytest

from pwflow.store.journal import Journal
from pwflow.store.records import Records
from pwflow.views.console import Console
from pwflow.views.progress import Progress
from tests.checkout import CHECKOUT, FIXTURES


@pytest.fixture(params=["state-1"])
def sample(request):
    return FIXTURES / request.param


@pytest.fixture
def restored(project, sample):
    shutil.copy(sample / "Workflowfile", project.path)
    shutil.copytree(sample / "state", project / ".pwflow")
    for name, (text, mtime) in json.loads((sample / "files.json").read_text()).items():
        os.utime(project.write(name, text), ns=(mtime, mtime))
    [lock] = project.path.glob(".pwflow/lock.*")
    os.utime(lock, (0, 0))  # its owner has long been silent
    return project


def test_the_journal_opens_whole(sample):
    journal = Journal(str(sample / "state/journal"))
    assert all(journal.tables[kind] for kind in "DSALKWR"), "every kind of record of format 1 is there"
    records = Records(journal)
    successes = {name: records.success([name]) for name in records.done}
    assert len(successes) == 10
    assert [output.path for output in records.success(["pair.b"]).outputs] == ["pair.a", "pair.b"]
    assert [entry[0] for entry in records.load_inputs(successes["gathered"].inputs)] == [f"many/{n}" for n in range(70)]
    assert list(successes["indexed"].side_files) == ["indexed.idx"]
    assert [name for name, success in successes.items() if not success.outputs[0].ours] == ["adopted"]
    [attempt] = records.all_unfinished()
    assert (attempt.outputs, attempt.state, [attempt.run]) == (["unfinished"], "started", list(journal.tables["R"]))


def test_the_run_logs_can_be_shown_again(sample, capsys):
    progress = Progress(Console(), silent=False)
    for log in sorted(sample.glob("state/runs/*")):
        header, *events = map(json.loads, log.read_text().splitlines())
        assert header == {"event": "log", "format": 1, "run": log.stem}
        for event in events:
            progress.show(event)
    assert re.search("(?s)exit status 3.*complaint.*1 failed: broken.*unfinished", capsys.readouterr().err)


def test_every_stored_event_and_field_is_documented(sample):
    page = (CHECKOUT / "docs/state.md").read_text()
    lines = [line for path in sample.glob("state/*/*.jsonl") for line in path.read_text().splitlines()]
    for stored in map(json.loads, [*lines, *(path.read_text() for path in sample.glob("state/lock.*"))]):
        for word in [*stored, stored.get("event", "format")]:
            assert f"`{word}`" in page


def test_a_restored_project_has_nothing_to_do_and_its_dead_lock_is_taken_over(restored):
    run = restored.run()
    said = [line for line in run.err.splitlines() if "to see whether it is alive" not in line]  # of another machine
    assert (run.started, said) == ([], ["pwflow: nothing to do"])
    assert not list(restored.path.glob(".pwflow/lock.*"))


def test_its_records_are_what_says_so(restored):
    """Without them, the outputs would be adopted by their mtimes, and no change noticed."""
    restored.edit("SCALE = 3", "SCALE = 4")
    restored.edit('"tag": "x"', '"tag": "y"')
    reasons = restored.run("-n").reasons
    assert "SCALE" in reasons["scaled"]
    assert len(reasons) == 3  # with the tagged file, and the temp that it reads


def test_its_unfinished_attempt_goes_on_from_the_checkpoint(restored):
    assert restored.run("unfinished").ran == ["unfinished"]
    assert restored.read("unfinished") == "saved\n"
