"""The writer of run logs."""

import json

import pytest

from pwflow.state.runlog import RunLog


@pytest.fixture
def log(tmp_path):
    log = RunLog(str(tmp_path), "r", keep=20)
    yield log
    log.close()


def written(log, tmp_path):
    log.flush()
    return (tmp_path / "runs/r.jsonl").read_text().splitlines()[1:]


def test_each_event_of_a_batch_gets_one_line_whatever_its_text(log, tmp_path):
    texts = ['},{"event":"note"', "},{", "two\nlines\\", "é\udcff"]
    for text in texts:
        log.emit({"event": "output", "id": 1, "text": text})
    assert [json.loads(line)["text"] for line in written(log, tmp_path)] == texts


def test_a_line_starts_with_its_kind_and_an_event_keeps_its_own_time(log, tmp_path):
    log.emit({"id": 1, "task": "a", "time": 5, "event": "attempt_withdrawn"})
    assert written(log, tmp_path) == ['{"event":"attempt_withdrawn","time":5,"id":1,"task":"a"}']


def test_the_listener_sees_at_once_what_the_file_gets_masked(log, tmp_path):
    seen = []
    log.listener = seen.append
    log.emit({"event": "note", "text": "it is hunter2-hunter3", "secrets": {"DB_WORD": "hunter2-hunter3"}})
    [event] = seen
    [line] = written(log, tmp_path)
    assert json.loads(line) == {"event": "note", "time": event["time"], "text": "it is ${DB_WORD}"}
    assert event["text"] == "it is hunter2-hunter3"


def test_secrets_are_gathered_only_once_a_text_needs_them(log, tmp_path):
    asked = []
    log.secrets = lambda: asked.append(True) or [("DB_WORD", "hunter2-hunter3")]
    log.emit({"event": "run_started", "targets": ["all"], "arguments": []})
    log.emit({"event": "planned", "to_check": 0, "hosts": ["localhost"]})
    assert (len(written(log, tmp_path)), asked) == (2, [])
    log.emit({"event": "output", "id": 1, "text": "hunter2-hunter3"})
    assert json.loads(written(log, tmp_path)[-1])["text"] == "${DB_WORD}"
