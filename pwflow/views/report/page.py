"""Fills the report's template."""

from __future__ import annotations

import base64
import hashlib
import importlib.util
import os
from collections import Counter
from collections.abc import Callable
from typing import Any

import jinja2

from pwflow.errors import PwflowError
from pwflow.graph.paths import show_name
from pwflow.units import count, show_size
from pwflow.views.failures import plain_text
from pwflow.views.history import History
from pwflow.views.report.figures import Figures, Sums
from pwflow.views.report.findings import findings
from pwflow.views.report.payload import pack, pack_run
from pwflow.views.status import Status, show_seconds, show_time
from pwflow.views.tally import DONE, FAILED, NOT_RUN

_FOLDER = os.path.dirname(__file__)
_DATA_BYTES = 7_000_000
"""With plotly.js and the tables, a page then stays under 10 MB."""


def render(project: str, version: str, this: tuple[History, Status], other: tuple[History, Status] | None) -> str:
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
        project=project,
        version=version,
        runs=runs,
        run=runs[0],
        findings=findings(runs[0]),
        retries=Counter((attempt.rule, attempt.why) for attempt in runs[0].all.retried).most_common(50),
        paired=_paired(runs) if other else [],
        states={"done": DONE, "failed": FAILED, "not run": NOT_RUN},
        data=[pack_run(run, _DATA_BYTES // len(runs)) for run in runs],
        plotly=pack(plotly),
        style=_read("page.css"),
        script=script,
        # The browser then runs these two scripts and no other, whatever a name or a log may hold.
        hashes=[base64.b64encode(hashlib.sha256(code).digest()).decode() for code in (script.encode(), plotly)],
    )


def _read(name: str) -> str:
    with open(os.path.join(_FOLDER, name), encoding="utf-8") as file:
        return file.read()


def _plotly() -> bytes:
    """The library's own copy, found without its slow import."""
    spec = importlib.util.find_spec("plotly")
    try:
        with open(
            os.path.join(os.path.dirname((spec and spec.origin) or ""), "package_data/plotly.min.js"), "rb"
        ) as file:
            return file.read()
    except OSError:
        raise PwflowError("a report needs the package plotly: pip install plotly") from None


def _paired(runs: list[Figures]) -> list[tuple[str, list[Sums | None]]]:
    """Rules are matched by their labels, since their lines move as a workflow is edited."""
    by_label: list[dict[str, list[Any]]] = [{}, {}]
    for run, attempts in zip(runs, by_label, strict=True):
        for rule, sums in run.rules.items():
            attempts.setdefault(rule.label, []).extend(sums.attempts)
    labels = by_label[0] | by_label[1]
    return [(label, [Sums(side[label]) if label in side else None for side in by_label]) for label in labels]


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
