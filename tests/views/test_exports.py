"""`--export`."""

import csv
import io
import json
import re
from itertools import pairwise

import pytest


def export(project, name):
    project.run("--export", name)
    return project.read(name)


def test_csv_has_each_attempt_and_no_formula(finished):
    rows = list(csv.DictReader(io.StringIO(export(finished, "run.csv"))))
    assert len(rows) == 43
    assert '\'=HYPERLINK("x")' in {row["task"] for row in rows}
    assert not [cell for row in rows for cell in row.values() if cell.startswith(("=", "+", "-", "@"))]
    [wide] = [row for row in rows if row["task"] == "wide"]
    assert (wide["cores"], wide["mem"], wide["cause"], wide["output_bytes"]) == ("4.0", str(1 << 30), "ok", "12")
    assert float(wide["cpu"]) < 0.6 <= float(wide["seconds"])


def test_no_slices_of_a_trace_overlap_on_a_thread(finished):
    slices = [event for event in json.loads(export(finished, "trace.json"))["traceEvents"] if event["ph"] == "X"]
    threads = {event["tid"] for event in slices}
    assert len(slices) == 43
    assert 1 < len(threads) <= 4
    for thread in threads:
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(e for e in slices if e["tid"] == thread))


def test_wfformat_has_the_graph_of_what_succeeded(finished):
    workflow = json.loads(export(finished, "run.wf.json"))["workflow"]
    tasks = {task["name"]: task for task in workflow["specification"]["tasks"]}
    assert len(tasks) == len({task["id"] for task in workflow["execution"]["tasks"]}) == 12
    assert len(tasks["wide"]["parents"]) == 5
    assert (tasks["wide"]["children"], tasks["last"]["inputFiles"]) == ([tasks["last"]["id"]], ["wide"])
    assert all(re.fullmatch(r"[0-9a-zA-Z_./:#-]+", file["id"]) for file in workflow["specification"]["files"])


def test_a_run_with_nothing_to_do_is_passed_over(finished):
    finished.run("part/0.txt")
    assert "the last run started no task" in finished.run("--export", "new/run.csv").err
    assert "wide" in finished.read("new/run.csv")


@pytest.mark.parametrize(("flag", "name"), [("--export", "a.csv"), ("--export", "a.wf.json"), ("--graph", "a.json")])
def test_only_a_file_of_pwflows_is_written_over(finished, flag, name):
    finished.run(flag, name)
    finished.run(flag, name)
    finished.write(name, "precious")
    assert "pwflow did not write it" in finished.run(flag, name, status=2).err
    assert finished.read(name) == "precious"


def test_an_unknown_ending_or_a_bad_path_is_refused(finished):
    assert "must end in one of .csv, trace.json" in finished.run("--export", "a.json", status=2).err
    assert "cannot write wide/a.csv" in finished.run("--export", "wide/a.csv", status=2).err
