"""The runs whose logs are kept."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pwflow.errors import PwflowError
from pwflow.graph.paths import show_name
from pwflow.store.runs import first_event, last_event
from pwflow.units import show_duration
from pwflow.views.status import Status, show_time
from pwflow.views.tally import Tally

_HEADINGS = ("#", "run", "started", "took", "state", "done", "failed", "targets")


def describe_run(run: str) -> dict[str, Any]:
    """A log that is complete need not be read through."""
    start, end = first_event(run, "run_started"), last_event(run, "run_ended")
    try:
        if start and end:
            tasks = {"waiting": 0, "running": 0, "done": int(end["ran"])}
            tasks |= {"failed": len(end["failed"] + end["optional_failed"])}
            tasks |= {key: end[key] for key in ("not_run", "up_to_date")}
            about = {"run": run, "state": str(end["outcome"]), "started": float(start["time"])}
            return about | {"seconds": float(end["seconds"]), "targets": start["targets"], "tasks": tasks}
    except (LookupError, TypeError, ValueError):
        pass  # reading it through passes over what is damaged
    try:
        return Status(Tally(run)).brief_data()
    except PwflowError:  # --status tells why; the other runs can still be listed
        return {"run": run, "state": "unreadable", "started": None, "seconds": None, "targets": [], "tasks": None}


def runs_table(runs: list[dict[str, Any]]) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    for number, run in enumerate(runs, 1):
        if not run["tasks"]:
            rows.append((str(number), show_name(run["run"]), "", "", run["state"], "", "", ""))
            continue
        targets = " ".join(map(show_name, run["targets"][:3])) + " ..." * (len(run["targets"]) > 3)
        figures = (f"{run['tasks'][key]:,}" for key in ("done", "failed"))
        started = show_time(run["started"])[5:16] if run["started"] else ""
        rows.append(
            (
                str(number),
                show_name(run["run"]),
                started,
                show_duration(run["seconds"]),
                run["state"],
                *figures,
                targets,
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
