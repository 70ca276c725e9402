"""State that pwflow once wrote stays readable. The samples are in tests/fixtures/."""

import json
import os
import re
import shutil

import pytest

from pwflow.state.journal import Journal
from pwflow.state.records import Records
from pwflow.views.console import Console
from pwflow.views.progress import Progress
from tests.checkout import CHECKOUT, FIXTURES


@pytest.fixture(params=["state-1", "state-2"])
def sample(request):
    return FIXTURES / request.param


def restore(project, sample):
    shutil.copy(sample / "Workflowfile", project.path)
    shutil.copytree(sample / "state", project / ".pwflow")
    for name, (text, mtime) in json.loads((sample / "files.json").read_text()).items():
        os.utime(project.write(name, text), ns=(mtime, mtime))
    for lock in project.path.glob(".pwflow/lock.*"):
        os.utime(lock, (0, 0))  # its owner has long been silent
    return project


@pytest.fixture
def restored(project, sample):
    return restore(project, sample)


def test_the_journal_opens_whole(sample):
    journal = Journal(str(sample / "state/journal"))
    kinds = "DSALKWR" if sample.name == "state-1" else journal.tables
    assert all(journal.tables[kind] for kind in kinds), "every kind of record of its format is there"
    records = Records(journal)
    successes = {name: records.success([name]) for name in records.done}
    assert len(successes) == 10
    assert [output.path for output in records.success(["pair.b"]).outputs] == ["pair.a", "pair.b"]
    assert [entry[0] for entry in records.load_inputs(successes["gathered"].inputs)] == [f"many/{n}" for n in range(70)]
    assert list(successes["indexed"].side_files) == ["indexed.idx"]
    assert [name for name, success in successes.items() if not success.outputs[0].ours] == ["adopted"]
    [attempt] = [attempt for attempt in records.all_unfinished() if attempt.has_partial_outputs]
    assert (attempt.outputs, attempt.state, attempt.run in journal.tables["R"]) == (["unfinished"], "started", True)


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


def test_every_kind_of_digest_of_format_1_still_matches(project):
    """The labels and spellings that enter digests are frozen: a change to one would redo users' finished work."""
    restore(project, FIXTURES / "digests-1")
    project.edit("SIZES = ", "SIZES = {}; OTHER = ")
    assert sorted(project.run("-n").reasons) == ["one.py.out", "partial"]
    project.edit("SIZES = {}; OTHER = ", "SIZES = ")
    assert project.run("-n").reasons == {}
    assert project.run().started == []


def test_after_the_upgrade_undeclared_inputs_are_followed_and_shared_logs_are_not(project):
    restore(project, FIXTURES / "digests-1").run()
    project.write("tool.sh", "echo edited")
    project.write("history.txt", "rotated")
    assert project.run().ran == ["one.sh.out"]
