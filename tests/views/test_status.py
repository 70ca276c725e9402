"""`--status`, `--watch`, `--runs` and the closing summary."""

import json
import random
import re
import time

import pytest

from pwflow.remote.wire.protocol import to_json
from pwflow.state.lock import Lock
from pwflow.state.runs import LogReader
from pwflow.views.exports import to_csv, to_trace, to_wfformat
from pwflow.views.history import History
from pwflow.views.report import Figures, findings
from pwflow.views.status import RunStatus
from pwflow.views.tally import Tally, TimeLeft
from tests.testbed.waiting import wait_for


def status(project, *args):
    return json.loads(project.run("--json", *args).out)


def test_like_failures_are_grouped(finished):
    assert finished.closing.count("declared:") == 3
    assert re.search(r"30 tasks from Workflowfile:7: exit status 3\n +> no sample \d+\n", finished.closing)
    assert "pwflow --log bad/" in finished.closing

    text = finished.run("--status").out
    assert "12 of 43 tasks done, 30 failed, 1 not run, 1 up to date" in text
    assert "30 tasks from Workflowfile:7: exit status 3" in text
    assert "\x1b" not in text
    data = status(finished)
    assert (data["state"], data["retries"], len(data["failures"][0]["tasks"])) == ("failed", 1, 30)
    assert {rule["label"]: rule["done"] for rule in data["rules"]}["part/{n}.txt"] == 5


def test_earlier_runs_are_listed_and_chosen(finished):
    runs = status(finished, "--runs")
    assert [(run["state"], run["tasks"]["done"]) for run in runs] == [("failed", 12), ("done", 1)]
    assert finished.run("--runs").out.splitlines()[2].split()[:2] == ["2", runs[1]["run"]]
    for word in ("2", runs[1]["run"][:-2]):
        assert status(finished, "--run", word)["targets"] == ["part/0.txt"]
    assert "there is no run '3'" in finished.run("--run", "3", status=2).err


def test_a_run_is_seen_while_it_lasts_and_once_it_is_killed(project):
    project.workflow('task("default", [file("a", [], "touch a"), file("b", "a", "echo begun; sleep 600")])')
    run = project.start()
    wait_for(lambda: run.events("output"), "b to print")
    project.write("Workflowfile", "raise SystemExit('looking must not load this')")
    data = status(project)
    assert (data["state"], [task["task"] for task in data["running"]]) == ("running", ["b"])
    assert data["hosts"][0]["busy_cores"] == 1
    assert re.search(r"(?s)on localhost: running.*output:\n    begun", project.run("--log", "b").out)

    watcher = project.start("--watch", "--json")
    wait_for(lambda: watcher.out.endswith("\n"), "the first line")
    run.process.kill()
    watcher.wait(status=2)
    assert [json.loads(line)["state"] for line in watcher.out.splitlines()] == ["running", "killed"]
    assert "1 task did not finish: b" in project.run("--status").out


def test_the_estimate_uses_earlier_runs_even_after_clean(project):
    project.workflow("""
        wait = "if [ -e hold ]; then sleep 600; fi; "
        file("first", [], wait + "touch {output}")
        file("slow", "first", "sleep 1; touch {output}")
        task("default", "slow")
    """)
    project.run()
    project.write("hold")
    project.run("--clean")
    run = project.start()
    wait_for(lambda: run.events("attempt_started"), "the first task")
    assert status(project)["seconds_left"] >= 1


def tally_of(needs, seconds, cores):
    tally = Tally()
    events = [
        {"event": "rule", "rule": 0, "label": "x", "place": ""},
        {"event": "tasks", "first": 0, "rules": [0] * len(needs), "needs": needs, "expected_ms": seconds},
        {"event": "host_up", "host": "h", "cores": cores, "mem": 0},
    ]
    for event in events:
        tally.take(event)
    return tally


def test_the_estimate_is_the_longer_of_the_work_and_the_chain(project, monkeypatch):
    monkeypatch.chdir(project.path)
    assert TimeLeft(tally_of([[]] * 8, [10_000] * 8, 4)).seconds_left(0) == 20
    assert TimeLeft(tally_of([[], *([n] for n in range(7))], [10_000] * 8, 4)).seconds_left(0) == 80
    assert TimeLeft(tally_of([[]] * 8, None, 4)).seconds_left(0) is None

    slower = tally_of([[]] * 9, [10_000] * 9, 4)
    attempt = {"id": 1, "node": 0, "task": "a", "host": "h", "attempt": 1, "cores": 1, "cause": "ok"}
    slower.take(attempt | {"event": "attempt_started", "time": 0})
    slower.take(attempt | {"event": "attempt_ended", "time": 40})
    assert TimeLeft(slower).seconds_left(40) == 40


def test_there_is_no_estimate_without_evidence_for_each_rule(project, monkeypatch):
    monkeypatch.chdir(project.path)
    tally = tally_of([[]] * 4, None, 4)
    attempts = [{"id": n, "node": n, "task": "a", "host": "h", "attempt": 1, "cores": 1} for n in range(4)]
    for attempt in attempts:
        tally.take(attempt | {"event": "attempt_started", "time": 0})
    tally.take(attempts[0] | {"event": "attempt_ended", "time": 10, "cause": "ok"})
    assert TimeLeft(tally).seconds_left(10) == 1
    assert TimeLeft(tally).seconds_left(60) is None  # the one that is done was no typical one

    tally.take({"event": "rule", "rule": 1, "label": "y", "place": ""})
    tally.take({"event": "tasks", "first": 4, "rules": [1], "needs": [[0]]})
    assert TimeLeft(tally).seconds_left(10) is None


def test_released_logs_open_in_every_view(released):
    assert [run["state"] for run in status(released, "--runs")] == ["killed", "failed"]
    assert "1 task did not finish: unfinished" in released.run("--status").out
    assert "9 of 10 tasks done, 1 failed" in released.run("--watch", "--run", "2", status=2).out
    assert re.search("(?s)exit status 3.*complaint.*-c 'echo complaint", released.run("--log", "broken").out)
    for name in ("a.csv", "a.trace.json", "a.wf.json"):
        released.run("--export", name, "--run", "2")
        assert "pair.a" in released.read(name)


def test_a_damaged_log_is_read_as_far_as_it_goes(finished):
    log = finished.logs()[-1]
    lines = log.read_text().splitlines(keepends=True)
    log.write_text("".join([*lines[:3], "\0garbage\n", *lines[3:-1], lines[-1][:20]]))
    looked = finished.run("--status")
    assert f"{log.name}:4: passed over 1 line" in looked.err
    assert re.search(r"(?s)killed.*12 of 43 tasks done", looked.out)
    log.write_text('{"event":"log","format":2}\n')
    assert "use a newer pwflow" in finished.run("--status", status=2).err


def test_no_lost_line_or_field_breaks_a_view(finished, monkeypatch):
    monkeypatch.chdir(finished.path)
    log, chance = finished.logs()[-1], random.Random(0)
    whole = [json.loads(line) for line in log.read_text().splitlines()]
    for _ in range(60):
        events = [dict(event) for event in whole[: chance.randint(0, 2 * len(whole))] if chance.random() > 0.03]
        for event in chance.sample(events, len(events) // 10):
            del event[chance.choice(list(event))]
        log.write_text("".join(json.dumps(event) + "\n" for event in events))
        history = History(log.stem)
        seen = RunStatus(history)
        history.finish(None)
        assert json.dumps(seen.data()) and seen.lines(80) and to_trace(history) and to_wfformat(history)
        assert to_csv(history).count("\r\n") == len(history.by_start) + 1
        assert len(findings(Figures(history, seen))) <= 6


def test_a_run_shows_hosts_that_come_and_go(project):
    events = [
        {"event": "run_started", "targets": []},
        {"event": "planned", "to_check": 1, "hosts": []},
        *({"event": "job_submitted", "pool": "p", "job": job} for job in "12"),
        {"event": "job_started", "pool": "p", "job": "1"},
        *({"event": "host_up", "host": host, "cores": 4, "mem": 0} for host in ("stays", "goes", "went")),
        {"event": "host_draining", "host": "goes", "cause": "its job is ending"},
        {"event": "host_left", "host": "went", "cause": "it is idle"},
        {"event": "rule", "rule": 0, "label": "%.o", "place": ""},
        {"event": "tasks", "first": 0, "rules": [0], "needs": [[]]},
        {"event": "attempt_started", "id": 1, "node": 0, "task": "a.o", "host": "stays", "attempt": 1, "cores": 1},
    ]
    project.write(".pwflow/runs/r.jsonl", "".join(to_json(event | {"time": time.time()}) + "\n" for event in events))
    lock = Lock(str(project / ".pwflow"), "r", 15)
    lock.announce()
    text = project.run("--status").out
    lock.release()
    assert re.search(r"(?s)running since.*goes +\S+ draining +stays \S+ 1/4 cores\n.*1 job queued", text)
    assert status(project)["state"] == "killed"


def test_a_half_written_line_waits_for_its_end(project, monkeypatch):
    monkeypatch.chdir(project.path)
    log, reader, events = project.write(".pwflow/runs/r.jsonl", '{"event":"a"}\n{"eve'), LogReader("r"), []
    reader.read(events.append)
    log.write_text('{"event":"a"}\n{"event":"b"}\n')
    reader.read(events.append)
    assert (events, reader.damaged) == ([{"event": "a"}, {"event": "b"}], [])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("--status", "no run has left a log"),
        ("--status all", "takes no target"),
        ("-n --json", "--json goes only with --how, --status"),
        ("--compare 2", "--compare goes only with --report"),
    ],
)
def test_mistakes(project, line, cause):
    assert cause in project.run(*line.split(), status=2).err
    assert not (project / ".pwflow").exists()
