"""`--report`: one HTML file that needs nothing else, made from the template and scripts in page/.

It holds the sums for each rule and host, the few findings that are worth acting on, and every attempt, packed for the
page's scripts. This module imports jinja2, which is slow, so import it late.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import importlib.util
import json
import math
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple, TypeVar

import jinja2

from pwflow.config.units import count, show_duration, show_size
from pwflow.errors import PwflowError
from pwflow.model.paths import show_name
from pwflow.version import __version__
from pwflow.views.failures import one_line, plain_text
from pwflow.views.history import History, Span, TimedAttempt
from pwflow.views.status import RunStatus, show_seconds, show_time
from pwflow.views.tally import DONE, FAILED, NOT_RUN, RuleProgress

_FOLDER = Path(__file__).with_name("page")
_DATA_BYTES = 7_000_000  # with plotly.js and the tables, a page then stays under 10 MB
_LOG_SIZE = 1500  # the characters that are kept of an attempt's output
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
K = TypeVar("K", bound=Hashable)
_MOST_FINDINGS = 6
_SMALL_SHARE = 0.02  # of the core time
_LONG_ENOUGH = 0.2  # in a task of fewer seconds than this, starting the program is most of what is measured
_LONG_STALL = 0.1  # as a share of the run
_MUCH_MEMORY = 256 << 20
_TROUBLE = 2  # A finding's weight is the share of the run that is at stake. From this weight on, something went wrong.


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
    return (_FOLDER / name).read_text("utf-8")


def _plotly() -> bytes:
    """The copy of plotly.js in the package plotly, found without that package's slow import."""
    spec = importlib.util.find_spec("plotly")
    try:
        return (Path((spec and spec.origin) or "").parent / "package_data/plotly.min.js").read_bytes()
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
        "down": [(time - history.began, hosts[name]) for time, name, _, _ in history.hosts_down],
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


class Figures:
    """All that the report shows of one run."""

    def __init__(self, history: History, status: RunStatus) -> None:
        self.history = history
        self.status = status
        self.all = Sums(list(history.attempts.values()))
        # A dismissed attempt held its host's cores, but says nothing of what its rule's tasks take.
        self.rules = _sums_by(self.all.attempts, lambda attempt: [] if attempt.is_dismissed else [attempt.rule])
        self.hosts = _sums_by(self.all.attempts, lambda attempt: attempt.hosts)
        self.path = history.critical_path()
        self.path_seconds = sum(attempt.seconds for attempt in self.path)
        self.busy = _ratio(self.all.core_seconds, history.core_seconds())
        """The share of the hosts' cores that tasks held."""
        self.most_cores = max((cores for _, cores in history.capacity), default=0)


class Sums:
    """Totals and averages over some attempts. A figure that none of them has is None."""

    def __init__(self, attempts: list[TimedAttempt]) -> None:
        self.attempts = attempts
        self.done = [attempt for attempt in attempts if attempt.cause == "ok"]
        self.failed = sum(attempt.has_failed for attempt in attempts)
        self.retried = [attempt for attempt in attempts if attempt.again and attempt.has_failed]
        self.seconds = sum(attempt.seconds for attempt in attempts)
        self.core_seconds = sum(attempt.seconds * attempt.all_cores for attempt in attempts)
        self.median = median(attempt.seconds for attempt in self.done) if self.done else None
        self.slowest = max(attempts, key=lambda attempt: attempt.seconds, default=None)
        self.cores = _ratio(self.core_seconds, self.seconds)
        # Of a task on several hosts, only the first host's processes are seen.
        measured = [attempt for attempt in attempts if attempt.cpu is not None and len(attempt.hosts) == 1]
        cpu = sum(attempt.cpu or 0 for attempt in measured)
        self.cores_used = _ratio(cpu, sum(attempt.seconds for attempt in measured))
        self.efficiency = _ratio(cpu, sum(attempt.seconds * attempt.cores for attempt in measured))
        self.mem = max((attempt.mem for attempt in attempts if attempt.mem), default=None)
        self.peak_mem = max((attempt.peak_mem for attempt in attempts if attempt.peak_mem), default=None)
        self.read = _total(attempt.read for attempt in attempts)
        self.written = _total(attempt.written for attempt in attempts)
        self.input_bytes = _total(attempt.input_bytes for attempt in attempts) or 0
        self.local = _ratio(_total(attempt.local_bytes for attempt in attempts) or 0, self.input_bytes)


def _sums_by(attempts: Iterable[TimedAttempt], keys: Callable[[TimedAttempt], Iterable[K]]) -> dict[K, Sums]:
    """The sums for each key that the attempts have, with the most core time first."""
    members: dict[K, list[TimedAttempt]] = {}
    for attempt in attempts:
        for key in keys(attempt):
            members.setdefault(key, []).append(attempt)
    sums = {key: Sums(some) for key, some in members.items()}
    return dict(sorted(sums.items(), key=lambda item: -item[1].core_seconds))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _total(figures: Iterable[int | None]) -> int | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) if known else None


class Finding(NamedTuple):
    """Something worth acting on, with what to do about it and the page's section that shows it."""

    weight: float
    what: str
    advice: str
    section: str

    @property
    def is_trouble(self) -> bool:
        return self.weight >= _TROUBLE


def findings(run: Figures) -> list[Finding]:
    found = [*_failures(run), *_hosts(run), *_pace(run), *_stalls(run), *_waste(run)]
    for rule, sums in run.rules.items():
        share = sums.core_seconds / (run.all.core_seconds or 1)
        found += [*_cores(rule, sums, share), *_memory(rule, sums, share)]
    found += sorted(finding for sums in run.rules.values() for finding in _straggler(sums, run))[-1:]
    return sorted(found, key=lambda finding: -finding.weight)[:_MOST_FINDINGS]


def _name(rule: RuleProgress) -> str:
    return show_name(rule.label) + f" ({show_name(rule.place)})" * bool(rule.place)


def _failures(run: Figures) -> Iterator[Finding]:
    if run.status.state == "killed":
        yield Finding(5, "The master was killed before the run ended.", "The same command resumes it.", "timeline")
    if groups := run.history.failures.largest_first():
        total, first, held = sum(len(group.tasks) for group in groups), groups[0], run.history.counts[NOT_RUN]
        what = f"{count(total, 'task')} failed" + f", and {held:,} did not run" * bool(held) + "."
        which = f"{len(first.tasks):,} of them, from" if len(groups) > 1 else "From"
        words = f" \N{EM DASH} {first.last_line}" * bool(first.last_line)
        yield Finding(4, what, f"{which} {show_name(first.place)}: {one_line(first.cause)}{words}", "failures")


def _hosts(run: Figures) -> Iterator[Finding]:
    if events := run.history.hosts_down:
        names = list(dict.fromkeys(name for _, name, _, _ in events))
        _, name, state, cause = events[0]
        others = f", as were {count(len(names) - 1, 'other')}" * (len(names) > 1)
        yield Finding(3, f"{name} was {state}{others}.", f"Look at that host: {one_line(cause)}.", "hosts")
    for name, sums in run.hosts.items() if len(run.hosts) > 2 else ():
        took, usual = sum(a.seconds for a in sums.done), sum(run.rules[a.rule].median or 0 for a in sums.done)
        if len(sums.done) >= 10 and took > 1.8 * usual > _LONG_ENOUGH * len(sums.done):
            what = f"Tasks took {took / usual:.1f} times as long on {name} as is usual for their rules."
            advice = "It may be slower, or busy with other work."
            yield Finding(0.3 + (took - usual) / run.all.seconds, what, advice, "hosts")


def _pace(run: Figures) -> Iterator[Finding]:
    whole, chain = run.history.seconds, run.path_seconds
    if run.busy is None or not run.path or run.status.is_going or whole < 1:
        return
    if chain > 0.6 * whole:
        rule, sums = next(iter(_sums_by(run.path, lambda attempt: [attempt.rule]).items()))
        tasks = count(len({attempt.node for attempt in run.path}), "task")
        what = f"A chain of {tasks} took {chain / whole:.0%} of the run, so more cores would gain little."
        yield Finding(0.5, what, f"Speed up or split {_name(rule)}: {show_duration(sums.seconds)} of it.", "path")
    elif len(run.all.done) >= 1000 and (run.all.median or 0) < 0.02:
        what = f"Half of the tasks took under {max(1, math.ceil((run.all.median or 0) * 1000))} ms."
        yield Finding(0.4, what, "Handing them out costs about as much. Do several in one task.", "rules")
    elif run.busy > 0.75:
        advice = f"More cores would shorten the run: its longest chain of tasks took only {show_duration(chain)}."
        yield Finding(0.2, f"Tasks held the cores for {run.busy:.0%} of the run.", advice, "timeline")
    else:
        advice = "The timeline shows when. Logins, narrow stages, limits and memory requests all leave cores idle."
        yield Finding(0.3, f"The cores were idle for {1 - run.busy:.0%} of the run.", advice, "timeline")


def _stalls(run: Figures) -> Iterator[Finding]:
    history, work = run.history, [(attempt.start, attempt.end) for attempt in run.all.attempts]
    on_queues = "Ask for smaller or shorter jobs, or raise the pool's idle to keep them between stages."
    on_copies = "Give intermediate files temp=True, so that they stay on the hosts."
    stalls = (
        (history.queue_waits, "batch jobs were queued", on_queues),
        (history.transfers, "files were copied", on_copies),
    )
    for waits, why, advice in stalls:
        seconds = _length(waits + work) - _length(work) if waits else 0.0  # the waiting that lies outside the work
        if seconds > max(1, _LONG_STALL * history.seconds):
            share = min(1, seconds / (history.seconds or 1))
            what = f"For {show_duration(seconds)}, {share:.0%} of the run, no task ran while {why}."
            yield Finding(0.3 + share, what, advice, "timeline")


def _waste(run: Figures) -> Iterator[Finding]:
    lost = Sums(run.all.retried).core_seconds
    if (share := lost / (run.all.core_seconds or 1)) > _SMALL_SHARE:
        what = f"{count(len(run.all.retried), 'attempt')} had to be repeated, which took {share:.0%} of the core time."
        yield Finding(share, what, "Their causes are listed below.", "retries")
    if run.all.local is not None and run.all.local < 0.5 and run.all.input_bytes > 1 << 30:
        size = show_size(run.all.input_bytes)
        what = f"Only {run.all.local:.0%} of {size} of inputs were on the host that read them."
        yield Finding(0.25, what, "--partition or --no-steal keep more tasks near their data.", "hosts")


def _cores(rule: RuleProgress, sums: Sums, share: float) -> Iterator[Finding]:
    asked, used = sums.cores, sums.cores_used
    if asked is None or used is None or share < _SMALL_SHARE or sums.seconds < _LONG_ENOUGH * len(sums.attempts):
        return
    shown = f"{used:.1f}" if used >= 0.1 else "under 0.1"
    what = f"{_name(rule)} asks for {asked:.3g} core{'s' * (asked != 1)} and uses {shown}."
    if asked >= 2 and used < 0.6 * asked:
        advice = f"Set cores={max(1, math.ceil(used - 0.1))}, or give its program more threads."
        yield Finding(0.5 + share * (1 - used / asked), what, advice, "rules")
    elif used > 1.5 * max(1, asked):
        advice = f"It slows its neighbours. Set cores={round(used)}, or give its program fewer threads."
        yield Finding(0.3 + share / 2, what, advice, "rules")
    elif asked >= 1 and used < 0.25 and share > 0.25:
        advice = "It mostly waits. Unless the host or its disk is overloaded, cores=0.25 runs more at once."
        yield Finding(share / 3, what, advice, "rules")


def _memory(rule: RuleProgress, sums: Sums, share: float) -> Iterator[Finding]:
    if killed := sum(attempt.cause == "memory" for attempt in sums.attempts):
        what = f"{count(killed, 'attempt')} of {_name(rule)} ran out of memory."
        yield Finding(_TROUBLE, what, "Raise its mem, so that fewer tasks share a host with it.", "rules")
    elif sums.mem and sums.peak_mem and sums.done and max(sums.mem, sums.peak_mem) >= _MUCH_MEMORY:
        what = f"{_name(rule)} asks for {show_size(sums.mem)} of memory and uses at most {show_size(sums.peak_mem)}."
        enough = f'mem="{math.ceil(sums.peak_mem * 1.25 / (64 << 20)) * 64}M"'
        if sums.peak_mem > 1.1 * sums.mem:
            yield Finding(0.6 + share / 2, what, f"A full host may run out. Set {enough}.", "rules")
        elif sums.peak_mem < sums.mem / 3 and share >= _SMALL_SHARE and _is_mostly_measured(sums):
            yield Finding(0.2 + share / 2, what, f"With {enough}, more tasks fit on a host.", "rules")


def _is_mostly_measured(sums: Sums) -> bool:
    """A very short attempt has no peak, and that of a task on several hosts is only its first host's."""
    return 2 * sum(bool(attempt.peak_mem) and len(attempt.hosts) == 1 for attempt in sums.done) > len(sums.done)


def _straggler(sums: Sums, run: Figures) -> Iterator[Finding]:
    slowest, usual = max(sums.done, key=lambda attempt: attempt.seconds, default=None), sums.median
    if slowest and usual and len(sums.done) >= 5 and slowest.seconds > max(5 * usual, 1, 0.15 * run.history.seconds):
        what = f"{show_name(slowest.task)} took {show_duration(slowest.seconds)} on {slowest.host}."
        advice = f"Its rule's median is {show_duration(usual)}. If that is its nature, a priority starts it early."
        yield Finding(slowest.seconds / run.history.seconds / 2, what, advice, "attempts")


def merged(spans: Iterable[Span], gap: float = 0.0) -> list[Span]:
    """The spans in order. Those that overlap, or are at most `gap` apart, become one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _length(spans: list[Span]) -> float:
    return sum(end - start for start, end in merged(spans))
