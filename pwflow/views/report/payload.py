"""Every attempt, packed for the page's script: in columns, rounded, and compressed."""

from __future__ import annotations

import base64
import gzip
import json
from typing import Any

from pwflow.graph.paths import show_name
from pwflow.views.failures import plain_text
from pwflow.views.report.figures import Figures
from pwflow.views.report.stalls import merged

_LOG_SIZE = 1500
_MOST_SPANS = 2000


def pack(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


def _rounded(size: int | None) -> int | None:
    """To what a table shows, which packs far better."""
    if size is None or size < 1024:
        return size
    spare = int(size).bit_length() - 8
    return (int(size) + (1 << spare >> 1)) >> spare << spare


def pack_run(run: Figures, most_bytes: int) -> str:
    """If it would be too large, the least telling attempts lose their logs and then their names."""
    history = run.history
    attempts = sorted(run.all.attempts, key=lambda attempt: attempt.start)
    every_rule = dict.fromkeys([*run.rules, *(attempt.rule for attempt in attempts)])  # one may have only beaten ones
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
        packed = pack(json.dumps(data, separators=(",", ":")).encode())
        if len(packed) <= most_bytes or not telling:
            return packed
        if len(logs) > 200:
            logs = logs[: max(200, len(logs) // 4)]
        else:
            telling = telling[: len(telling) // 2 if len(telling) > 2000 else 0]
