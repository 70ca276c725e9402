"""A run's attempts in other programs' formats: CSV, Chrome's trace events, and WfCommons' WfFormat."""

from __future__ import annotations

import csv
import io
import json
import math
import os
import re
from datetime import datetime, timezone
from typing import Any

from pwflow.version import __version__
from pwflow.views.history import History, TimedAttempt
from pwflow.views.task_log import show_command

_FIGURES = ("cores", "mem", "cpu", "peak_mem", "read", "written", "input_bytes", "local_bytes", "output_bytes")
COLUMNS = ("task", "rule", "attempt", "host", "start", "end", "seconds", "cause", "status", *_FIGURES)


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, timezone.utc).isoformat(timespec="milliseconds")


def _as_text(cell: str) -> str:
    """A spreadsheet runs a cell that starts with one of these signs, unless an apostrophe comes first.

    Some spreadsheets split at semicolons and tabs, too. The apostrophe after those is taken for part of the text.
    """
    return re.sub(r"(^|[;\t\r\n])(?=[\s\"]*[-=+@＝＋－＠])|^(?=[\t\r'])", r"\1'", cell)  # noqa: RUF001


def to_csv(history: History) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for attempt in history.attempts():
        names = map(_as_text, (attempt.task, attempt.rule.label))
        times = _timestamp(attempt.start), _timestamp(attempt.end), round(attempt.seconds, 4)
        outcome = attempt.cause, attempt.status, *(getattr(attempt, name) for name in _FIGURES)
        writer.writerow([*names, attempt.number, _as_text(" ".join(attempt.hosts)), *times, *outcome])
    return text.getvalue()


def to_trace(history: History) -> str:
    """Each host is a process, with a thread for each attempt that it ran at once."""
    pids = {name: number for number, name in enumerate((host.name for host in history.hosts_by_name()), 1)}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for name, pid in pids.items()
    ]

    def microseconds(time: float) -> int:
        return max(0, round((time - history.began) * 1e6))

    last_on: dict[tuple[int, int], dict[str, Any]] = {}
    attempts = history.attempts(history.by_start)
    slices = ((each, *place) for each in attempts for place in zip(each.hosts, each.lanes, strict=True))
    for attempt, host, lane in slices:
        pid, start = pids[host], microseconds(attempt.start)
        tid = len(pids) + 1 + pid * 100_000 + lane  # as on Linux, no two processes share a thread's number
        if before := last_on.get((pid, tid)):  # viewers drop slices that overlap, by however little
            before["dur"] = min(before["dur"], start - before["ts"])
        else:
            name = {"name": f"slot {lane + 1}"}
            events.append({"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": name})
        names = ("cause", *_FIGURES) if host == attempt.host else ("cause",)
        figures = {name: value for name in names if (value := getattr(attempt, name)) is not None}
        event = {"ph": "X", "name": attempt.task, "cat": attempt.rule.label, "pid": pid, "tid": tid, "ts": start}
        last_on[pid, tid] = event | {"dur": round(attempt.seconds * 1e6), "args": {"attempt": attempt.number} | figures}
        events.append(last_on[pid, tid])
    for time, host, state, cause in history.hosts_down:
        mark = {"ph": "i", "s": "p", "name": state, "pid": pids[host], "ts": microseconds(time)}
        events.append(mark | {"args": {"cause": cause}})
    about = {"generator": "pwflow", "run": history.run}
    return json.dumps({"otherData": about, "displayTimeUnit": "ms", "traceEvents": events}, separators=(",", ":"))


def to_wfformat(history: History) -> str:
    """WfFormat 1.5, of the tasks that succeeded. One file stands for all the outputs of a task."""
    done = history.successes()
    ids = {node: f"{_kind(attempt)}_ID{node:06}" for node, attempt in done.items()}
    files = {node: _file_id(attempt.task) for node, attempt in done.items() if attempt.output_bytes is not None}
    parents = {node: _parents(node, history, done) for node in done}
    children: dict[int, list[int]] = {node: [] for node in done}
    for node, its_parents in parents.items():
        for parent in its_parents:
            children[parent].append(node)
    tasks = [
        {
            "name": attempt.task,
            "id": ids[node],
            "parents": [ids[parent] for parent in parents[node]],
            "children": [ids[child] for child in children[node]],
            "inputFiles": [files[parent] for parent in parents[node] if parent in files],
            "outputFiles": [files[node]] if node in files else [],
        }
        for node, attempt in done.items()
    ]
    machines = [
        {"nodeName": name, "cpu": {"coreCount": host.cores}} | ({"memoryInBytes": host.mem} if host.mem else {})
        for name, host in history.hosts.items()
        if host.cores
    ]
    execution = {
        "makespanInSeconds": round(history.seconds, 3),
        "executedAt": _timestamp(history.began),
        "tasks": [_execution(ids[node], attempt) for node, attempt in done.items()],
    }
    sizes = [{"id": name, "sizeInBytes": done[node].output_bytes} for node, name in files.items()]
    instance = {
        "runtimeSystem": {"name": "pwflow", "version": __version__},
        "name": os.path.basename(os.getcwd()) or "workflow",
        "description": f"Run {history.run}",
        "createdAt": _timestamp(history.latest),
        "schemaVersion": "1.5",
        "workflow": {
            "specification": {"tasks": tasks, "files": sizes},
            "execution": execution | ({"machines": machines} if machines else {}),
        },
    }
    return json.dumps(instance, separators=(",", ":"))


def _kind(attempt: TimedAttempt) -> str:
    return "-".join(re.findall("[0-9A-Za-z]+", attempt.rule.label)) or "task"


def _file_id(path: str) -> str:
    """WfFormat allows few characters in an id. Each other one is written as `#` and hex digits, to keep ids apart."""
    return re.sub("[^0-9A-Za-z_./:-]", lambda found: f"#{ord(found[0]):x}#", path)


def _parents(node: int, history: History, done: dict[int, TimedAttempt]) -> list[int]:
    """The done tasks that a task needs, also through tasks that did not run themselves, such as a group."""
    seen, pending = set(history.needs[node]), list(history.needs[node])
    while pending:
        if (need := pending.pop()) not in done:
            further = set(history.needs[need]) - seen
            seen |= further
            pending += further
    return sorted(need for need in seen if need in done)


def _execution(task_id: str, attempt: TimedAttempt) -> dict[str, Any]:
    words = ["bash", "-c", attempt.run] if attempt.run and isinstance(attempt.run, str) else attempt.run or []
    words = [show_command(word) for word in words if word.strip("\n")]
    details = {
        "id": task_id,
        "runtimeInSeconds": attempt.seconds,
        "executedAt": _timestamp(attempt.start),
        "command": {"program": words[0], "arguments": words[1:]} if words else None,
        "coreCount": max(1, math.ceil(attempt.all_cores)),
        "avgCPU": round(100 * attempt.cpu / attempt.seconds, 1) if attempt.cpu and attempt.seconds else None,
        "readBytes": attempt.read,
        "writtenBytes": attempt.written,
        "memoryInBytes": attempt.peak_mem,
        "machines": attempt.hosts,
    }
    return {key: value for key, value in details.items() if value is not None}


FORMATS = {".csv": to_csv, "trace.json": to_trace, "wf.json": to_wfformat, "wfformat.json": to_wfformat}
