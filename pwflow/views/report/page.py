"""Renders the report: fills page.html, and packs every attempt into it for the page's scripts."""

from __future__ import annotations

import base64
import gzip
import hashlib
import importlib.util
import json
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import jinja2

from pwflow.config.units import count, show_size
from pwflow.errors import PwflowError
from pwflow.model.paths import show_name
from pwflow.version import __version__
from pwflow.views.failures import plain_text
from pwflow.views.history import History
from pwflow.views.report.findings import Figures, Sums, findings, merged
from pwflow.views.status import RunStatus, show_seconds, show_time
from pwflow.views.tally import DONE, FAILED, NOT_RUN

_FOLDER = os.path.dirname(__file__)
_DATA_BYTES = 7_000_000
"""With plotly.js and the tables, a page then stays under 10 MB."""
_LOG_SIZE = 1500
_MOST_SPANS = 2000
_FILTERS: dict[str, Callable[..., object]] = {
    "name": show_name,
    "plain": plain_text,
    "when": show_time,
    "counted": count,
    "seconds": show_seconds,
    "size": show_size,
    "share": "{:.0%}".format,
    "number": lambda number: f"{round(number, 2):,.10g}",
    "change": lambda change: f"{change:+.0%}" if abs(change) > 0.005 else "0%",
}


def render(this: tuple[History, RunStatus], other: tuple[History, RunStatus] | None) -> str:
    """The page of one run, with another beside it if `other` is given."""
    runs = [Figures(*run) for run in (this, other) if run]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FOLDER),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(_FILTERS)
    plotly, script = _plotly(), "".join(_read(name) for name in ("tables.js", "charts.js", "main.js"))
    return environment.get_template("page.html").render(
        project=os.path.basename(os.getcwd()),
        version=__version__,
        runs=runs,
        run=runs[0],
        findings=findings(runs[0]),
        retries=Counter((attempt.rule, attempt.why) for attempt in runs[0].all.retried).most_common(50),
        paired=_paired(runs) if other else [],
        states={"done": DONE, "failed": FAILED, "not run": NOT_RUN},
        data=[pack_run(run, _DATA_BYTES // len(runs)) for run in runs],
        plotly=_compressed(plotly),
        style=_read("page.css"),
        script=script,
        # The browser then runs these two scripts and no other, whatever a name or a log may hold.
        hashes=[base64.b64encode(hashlib.sha256(code).digest()).decode() for code in (script.encode(), plotly)],
    )


def _read(name: str) -> str:
    with open(os.path.join(_FOLDER, name), encoding="utf-8") as file:
        return file.read()


def _plotly() -> bytes:
    """The copy of plotly.js in the package plotly, found without that package's slow import."""
    spec = importlib.util.find_spec("plotly")
    folder = os.path.dirname((spec and spec.origin) or "")
    try:
        with open(os.path.join(folder, "package_data/plotly.min.js"), "rb") as file:
            return file.read()
    except OSError:
        raise PwflowError("a report needs the package plotly: pip install plotly") from None


def _paired(runs: list[Figures]) -> list[tuple[str, list[Sums | None]]]:
    """Each rule's sums in both runs. Rules are matched by label, since their lines move as a workflow is edited."""
    by_label: list[dict[str, list[Any]]] = [{}, {}]
    for run, attempts in zip(runs, by_label, strict=True):
        for rule, sums in run.rules.items():
            attempts.setdefault(rule.label, []).extend(sums.attempts)
    labels = by_label[0] | by_label[1]
    return [(label, [Sums(side[label]) if label in side else None for side in by_label]) for label in labels]


def _compressed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


def _rounded(size: int | None) -> int | None:
    """Rounds to the precision that a table shows, which compresses far better."""
    if size is None or size < 1024:
        return size
    spare = int(size).bit_length() - 8
    return (int(size) + (1 << spare >> 1)) >> spare << spare


def pack_run(run: Figures, most_bytes: int) -> str:
    """Every attempt, in columns, rounded and compressed.

    If that would be too large, the least telling attempts lose their logs and then their names.
    """
    history = run.history
    attempts = sorted(run.all.attempts, key=lambda attempt: attempt.start)
    every_rule = dict.fromkeys([*run.rules, *(attempt.rule for attempt in attempts)])  # some have only dismissed ones
    rules = {rule: number for number, rule in enumerate(every_rule)}
    hosts = {host.name: number for number, host in enumerate(history.hosts_by_name())}
    places = {attempt.id: number for number, attempt in enumerate(attempts)}
    ticks = [round((attempt.start - history.began) * 1e4) for attempt in attempts]
    data: dict[str, Any] = {
        "seconds": history.seconds,
        "rules": [show_name(rule.label) for rule in rules],
        "hosts": [show_name(name) for name in hosts],
        "capacity": [(time - history.began, cores) for time, cores in history.capacity],
        "down": [(time - history.began, hosts[name]) for time, name, _, _ in history.host_events],
        "path": [places[attempt.id] for attempt in run.path],
        # Times are in tenths of a millisecond.
        "gap": [now - before for before, now in zip([0, *ticks], ticks, strict=False)],
        "took": [round(attempt.seconds * 1e4) for attempt in attempts],
        "cpu": [None if attempt.cpu is None else _rounded(round(attempt.cpu * 1e4)) for attempt in attempts],
        "rule": [rules[attempt.rule] for attempt in attempts],
        "host": [hosts[attempt.host] for attempt in attempts],
        "lane": [attempt.lanes[0] for attempt in attempts],
        # The host and lane of each further part of a task on several hosts.
        "parts": {
            place: [(hosts[name], lane) for name, lane in zip(attempt.hosts[1:], attempt.lanes[1:], strict=True)]
            for place, attempt in enumerate(attempts)
            if len(attempt.hosts) > 1
        },
    }
    for name, spans in (("queued", history.queue_waits), ("copying", history.transfers)):
        data[name] = [[time - history.began for time in span] for span in merged(spans, history.seconds / _MOST_SPANS)]
    for name in ("number", "cores", "all_cores", "cause", "status"):
        data[name] = [getattr(attempt, name) for attempt in attempts]
    for name in ("mem", "peak_mem", "read", "written"):
        data[name] = [_rounded(getattr(attempt, name)) for attempt in attempts]
    data["local"] = [round((a.local_bytes or 0) / a.input_bytes, 2) if a.input_bytes else None for a in attempts]
    telling = sorted(attempts, key=lambda attempt: (not attempt.has_failed, -attempt.seconds))
    logs = [attempt for attempt in telling if attempt.tail]
    while True:
        named = {attempt.id for attempt in telling}
        data["task"] = [show_name(attempt.task) if attempt.id in named else "" for attempt in attempts]
        data["logs"] = {places[attempt.id]: plain_text(attempt.tail)[-_LOG_SIZE:] for attempt in logs}
        packed = _compressed(json.dumps(data, separators=(",", ":")).encode())
        if len(packed) <= most_bytes or not telling:
            return packed
        if len(logs) > 200:
            logs = logs[: max(200, len(logs) // 4)]
        else:
            telling = telling[: len(telling) // 2 if len(telling) > 2000 else 0]
