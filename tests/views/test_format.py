"""The run log is as docs/state.md says, and one that is not does no harm."""

import json
import os
import random
import shutil
from contextlib import suppress

import pytest

from pwflow.cli.arguments import parse_arguments
from pwflow.cli.run_modes import look
from pwflow.errors import PwflowError
from tests.checkout import FIXTURES
from tests.views.formats import undocumented


def test_a_real_run_and_the_first_release_write_what_is_declared(finished):
    logs = [*finished.logs(), *FIXTURES.glob("runs-1/*")]
    assert undocumented([json.loads(line) for log in logs for line in log.read_text().splitlines()]) == set()


def test_an_impossible_value_is_named_with_its_line(finished):
    log = finished.logs()[-1]
    log.write_text(log.read_text().replace('"targets":["default"]', '"targets":[5]'))
    err = finished.run("--report", "report.html", status=2).err
    assert f"{log.name}:2: this log is damaged: 'targets' has an impossible value" in err


def test_other_files_among_the_logs_are_neither_taken_for_the_last_run_nor_removed(finished):
    finished.write(".pwflow/runs/notes.jsonl", '{"some": "thing"}\n[1]\n')
    finished.write(".pwflow/runs/0-empty.jsonl")
    assert "12 of 43 tasks done" in finished.run("--status").out
    assert [line.split()[-1] for line in finished.run("--runs").out.splitlines()[2:4]] == ["part/0.txt", "unreadable"]
    assert "notes.jsonl is not a run log" in finished.run("--run", "notes", status=2).err
    assert "no task started" in finished.run("--run", "0-").out
    finished.run("--keep-runs", "1", "part/0.txt")
    assert [log.name[:2] for log in finished.logs()] == ["0-", "20", "no"]


@pytest.mark.parametrize("line", ["--status", "--runs", "--log flaky", "--log bad/0 --json", "--export a.csv"])
def test_no_flipped_bit_or_wrong_value_ends_in_a_traceback(finished, monkeypatch, line):
    monkeypatch.chdir(finished.path)
    monkeypatch.setattr("gc.disable", lambda: None)
    log, chance, shown = finished.logs()[-1], random.Random(0), 0
    whole = log.read_bytes()
    for turn in range(20):
        if turn % 2:
            events = [json.loads(line) for line in whole.splitlines()]
            for event in chance.sample(events[1:], 40):
                event[chance.choice(list(event))] = chance.choice([None, -1, 1e300, "x", [], {}])
            log.write_text("".join(json.dumps(event, separators=(",", ":")) + "\n" for event in events))
        else:
            flipped = bytearray(whole)
            for _ in range(100):
                flipped[chance.randrange(100, len(whole))] ^= 1 << chance.randrange(8)
            log.write_bytes(flipped)
        with suppress(PwflowError):
            shown += look(parse_arguments(line.split())) == 0
    assert shown >= 5


def test_a_folder_that_cannot_be_written_can_be_looked_at(finished):
    # Root obeys permissions only without its capabilities.
    prefix = [shutil.which("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    folders = [finished.path, finished / ".pwflow", finished / ".pwflow/runs"]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert "12 of 43 tasks done" in finished.run("--status", prefix=prefix).out
        finished.run("--export", finished.scratch / "a.csv", prefix=prefix)
        assert "cannot write a.csv: Permission denied" in finished.run("--export", "a.csv", prefix=prefix, status=2).err
    finally:
        for folder in folders:
            folder.chmod(0o755)
