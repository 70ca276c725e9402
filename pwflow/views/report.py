"""`--report`: one HTML file that needs nothing else, made from the template and scripts in page/.

It holds the sums for each rule and host, the few findings that are worth acting on, and every attempt, packed for the
page's scripts. This module imports jinja2, which is slow, so import it late.
"""

from __future__ import annotations

import base64
import gzip
import hashlib
import heapq
import importlib.util
import json
import math
import os
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from operator import attrgetter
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
_BATCH = 5000  # attempts that are unpacked at a time
_MOST_OF_PATH = 50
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
        retries=runs[0].all.retries.most_common(50),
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
    counted = ((attempt for attempt in run.history.attempts() if not attempt.is_dismissed) for run in runs)
    sides = [_sums_by(attempts, attrgetter("rule.label")) for attempts in counted]
    return [(label, [side.get(label) for side in sides]) for label in sides[0] | sides[1]]


def _compressed(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


def _rounded(size: int | None) -> int | None:
    """Rounds to the precision that a table shows, which compresses far better."""
    if size is None or size < 1024:
        return size
    spare = int(size).bit_length() - 8
    return (int(size) + (1 << spare >> 1)) >> spare << spare


def _json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _columns(run: Figures, rules: dict[RuleProgress, int], hosts: dict[str, int]) -> Iterator[bytes]:
    """Pieces of JSON, with a member for each figure of the attempts. Times are in tenths of a millisecond."""
    history, last_tick = run.history, 0

    def gap(attempt: TimedAttempt) -> int:
        nonlocal last_tick
        before, last_tick = last_tick, round((attempt.start - history.began) * 1e4)
        return last_tick - before

    columns: dict[str, Callable[[TimedAttempt], object]] = {
        "gap": gap,
        "took": lambda attempt: round(attempt.seconds * 1e4),
        "cpu": lambda attempt: None if attempt.cpu is None else _rounded(round(attempt.cpu * 1e4)),
        "rule": lambda attempt: rules[attempt.rule],
        "host": lambda attempt: hosts[attempt.host],
        "lane": lambda attempt: attempt.lanes[0],
        "mem": lambda attempt: _rounded(attempt.mem),
        "peak_mem": lambda attempt: _rounded(attempt.peak_mem),
        "read": lambda attempt: _rounded(attempt.read),
        "written": lambda attempt: _rounded(attempt.written),
        "local": lambda a: round((a.local_bytes or 0) / a.input_bytes, 2) if a.input_bytes else None,
        **{name: attrgetter(name) for name in ("number", "cores", "all_cores", "cause", "status")},
    }
    pieces: dict[str, list[bytes]] = {name: [] for name in columns}
    for first in range(0, len(history.by_start), _BATCH):
        attempts = list(history.attempts(history.by_start[first : first + _BATCH]))
        for name, figure in columns.items():
            pieces[name].append(zlib.compress(b"," * bool(first) + _json(list(map(figure, attempts)))[1:-1], 1))
    for name in columns:
        yield from chain([b",%s:[" % _json(name)], map(zlib.decompress, pieces.pop(name)), [b"]"])


def pack_run(run: Figures, most_bytes: int) -> str:
    """Every attempt, in columns, rounded and compressed.

    If that would be too large, the least telling attempts lose their logs and then their names.
    """
    history, rows = run.history, run.history.by_start
    rules = {rule: number for number, rule in enumerate(run.rules)}
    hosts = {host.name: number for number, host in enumerate(history.hosts_by_name())}
    weights, has_log = array("d"), bytearray()
    parts = {}  # the host and lane of each further part of a task on several hosts
    for place, attempt in enumerate(history.attempts(rows)):
        rules.setdefault(attempt.rule, len(rules))  # some have only dismissed attempts
        weights.append(attempt.seconds + attempt.has_failed * (run.all.seconds + 1))
        has_log.append(bool(attempt.tail))
        if len(attempt.hosts) > 1:
            parts[place] = [(hosts[name], lane) for name, lane in zip(attempt.hosts, attempt.lanes, strict=True)][1:]
    on_path = set(run.path)
    data: dict[str, Any] = {
        "seconds": history.seconds,
        "rules": [show_name(rule.label) for rule in rules],
        "hosts": [show_name(name) for name in hosts],
        "capacity": [(time - history.began, cores) for time, cores in history.capacity],
        "down": [(time - history.began, hosts[name]) for time, name, _, _ in history.hosts_down],
        "path": [place for place, row in enumerate(rows) if row in on_path],
        "parts": parts,
    }
    for name, spans in (("queued", history.queue_waits), ("copying", history.transfers)):
        joined = _merged(sorted(spans), history.seconds / _MOST_SPANS)
        data[name] = [[time - history.began for time in span] for span in joined]
    telling = array("i", sorted(range(len(rows)), key=weights.__getitem__, reverse=True))
    logs = [place for place in telling if has_log[place]]

    def names_and_logs() -> Iterator[bytes]:
        is_named = bytearray(len(rows))
        for place in telling:
            is_named[place] = True
        yield b',"task":['
        for first in range(0, len(rows), _BATCH):
            places = range(first, min(first + _BATCH, len(rows)))
            names = [show_name(history.attempt(rows[place]).task) if is_named[place] else "" for place in places]
            yield b"," * bool(first) + _json(names)[1:-1]
        yield b'],"logs":{'
        for place in logs:
            text = plain_text(history.attempt(rows[place]).tail)[-_LOG_SIZE:]
            yield b"," * (place != logs[0]) + b'"%d":%s' % (place, _json(text))
        yield b"}}"

    after_figures = zlib.compressobj(6, wbits=31)  # as gzip
    figures = b"".join(map(after_figures.compress, chain([_json(data)[:-1]], _columns(run, rules, hosts))))
    most = most_bytes * 3 // 4  # before base64
    while True:
        stream, packed = after_figures.copy(), bytearray(figures)
        for piece in names_and_logs():
            packed += stream.compress(piece)
            if len(packed) > most and telling:
                break
        packed += stream.flush()
        if len(packed) <= most or not telling:
            return base64.b64encode(packed).decode()
        if len(logs) > 200:
            logs = logs[: max(200, len(logs) // 4)]
        else:
            telling = telling[: len(telling) // 2 if len(telling) > 2000 else 0]


class Figures:
    """All that the report shows of one run."""

    def __init__(self, history: History, status: RunStatus) -> None:
        self.history = history
        self.status = status
        self.all = Sums()
        rules: dict[RuleProgress, Sums] = defaultdict(Sums)
        hosts: dict[str, Sums] = defaultdict(Sums)
        for attempt in history.attempts():
            self.all.add(attempt)
            if not attempt.is_dismissed:  # such a one held its host's cores, but says nothing of what its rule takes
                rules[attempt.rule].add(attempt)
            for host in attempt.hosts:
                hosts[host].add(attempt)
        self.rules, self.hosts = _largest_first(rules), _largest_first(hosts)
        self.path = history.critical_path()
        self.path_seconds = sum(attempt.seconds for attempt in history.attempts(self.path))
        self.busy = _ratio(self.all.core_seconds, history.core_seconds())
        """The share of the hosts' cores that tasks held."""
        self.most_cores = max((cores for _, cores in history.capacity), default=0)

    def longest_of_path(self) -> list[tuple[TimedAttempt, float]]:
        """In their order, each with the seconds that it waited after the one before it on the path."""
        ends = chain([self.history.began], (attempt.end for attempt in self.history.attempts(self.path)))
        steps = (
            (each, max(0, each.start - end)) for each, end in zip(self.history.attempts(self.path), ends, strict=False)
        )
        longest = heapq.nlargest(_MOST_OF_PATH, steps, key=lambda step: step[0].seconds)
        return sorted(longest, key=lambda step: step[0].start)


class Sums:
    """Totals and averages over some attempts. A figure that none of them has is None."""

    def __init__(self) -> None:
        self.attempts = self.failed = self.out_of_memory = self.input_bytes = self._local_bytes = 0
        self.done = array("d")  # the seconds of each success
        self.done_by_rule: dict[RuleProgress, int] = defaultdict(int)
        self.with_peak = 0  # the successes whose peak of memory is known
        self.retries: Counter[tuple[RuleProgress, str]] = Counter()  # by rule and cause
        self.seconds = self.core_seconds = self.retried_core_seconds = self.longest = 0.0
        self._cpu = self._measured_seconds = self._measured_core_seconds = 0.0
        self.slowest_done: TimedAttempt | None = None
        self.mem: int | None = None
        self.peak_mem: int | None = None
        self.read: int | None = None
        self.written: int | None = None

    def add(self, attempt: TimedAttempt) -> None:
        seconds = attempt.seconds
        is_seen_whole = len(attempt.hosts) == 1  # of a task on several hosts, only the first host's processes are seen
        self.attempts += 1
        self.seconds += seconds
        self.core_seconds += seconds * attempt.all_cores
        self.longest = max(self.longest, seconds)
        if attempt.cause == "ok":
            self.done.append(seconds)
            self.done_by_rule[attempt.rule] += 1
            self.with_peak += is_seen_whole and bool(attempt.peak_mem)
            if not self.slowest_done or seconds > self.slowest_done.seconds:
                self.slowest_done = attempt
        elif attempt.has_failed:
            self.failed += 1
            self.out_of_memory += attempt.cause == "memory"
            if attempt.again:
                self.retries[attempt.rule, attempt.why] += 1
                self.retried_core_seconds += seconds * attempt.all_cores
        if attempt.cpu is not None and is_seen_whole:
            self._cpu += attempt.cpu
            self._measured_seconds += seconds
            self._measured_core_seconds += seconds * attempt.cores
        if attempt.mem:
            self.mem = max(self.mem or 0, attempt.mem)
        if attempt.peak_mem:
            self.peak_mem = max(self.peak_mem or 0, attempt.peak_mem)
        if attempt.read is not None:
            self.read = (self.read or 0) + attempt.read
        if attempt.written is not None:
            self.written = (self.written or 0) + attempt.written
        self.input_bytes += attempt.input_bytes or 0
        self._local_bytes += attempt.local_bytes or 0

    @cached_property
    def median(self) -> float | None:
        return median(self.done) if self.done else None

    @property
    def cores(self) -> float | None:
        return _ratio(self.core_seconds, self.seconds)

    @property
    def cores_used(self) -> float | None:
        return _ratio(self._cpu, self._measured_seconds)

    @property
    def efficiency(self) -> float | None:
        return _ratio(self._cpu, self._measured_core_seconds)

    @property
    def local(self) -> float | None:
        return _ratio(self._local_bytes, self.input_bytes)


def _sums_by(attempts: Iterable[TimedAttempt], key: Callable[[TimedAttempt], K]) -> dict[K, Sums]:
    sums: dict[K, Sums] = defaultdict(Sums)
    for attempt in attempts:
        sums[key(attempt)].add(attempt)
    return _largest_first(sums)


def _largest_first(sums: dict[K, Sums]) -> dict[K, Sums]:
    return dict(sorted(sums.items(), key=lambda item: -item[1].core_seconds))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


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
        took = sum(sums.done)
        usual = sum((run.rules[rule].median or 0) * done for rule, done in sums.done_by_rule.items())
        if len(sums.done) >= 10 and took > 1.8 * usual > _LONG_ENOUGH * len(sums.done):
            what = f"Tasks took {took / usual:.1f} times as long on {name} as is usual for their rules."
            advice = "It may be slower, or busy with other work."
            yield Finding(0.3 + (took - usual) / run.all.seconds, what, advice, "hosts")


def _pace(run: Figures) -> Iterator[Finding]:
    whole, longest = run.history.seconds, run.path_seconds
    if run.busy is None or not run.path or run.status.is_going or whole < 1:
        return
    if longest > 0.6 * whole:
        rule, sums = next(iter(_sums_by(run.history.attempts(run.path), attrgetter("rule")).items()))
        tasks = count(len({attempt.node for attempt in run.history.attempts(run.path)}), "task")
        what = f"A chain of {tasks} took {longest / whole:.0%} of the run, so more cores would gain little."
        yield Finding(0.5, what, f"Speed up or split {_name(rule)}: {show_duration(sums.seconds)} of it.", "path")
    elif len(run.all.done) >= 1000 and (run.all.median or 0) < 0.02:
        what = f"Half of the tasks took under {max(1, math.ceil((run.all.median or 0) * 1000))} ms."
        yield Finding(0.4, what, "Handing them out costs about as much. Do several in one task.", "rules")
    elif run.busy > 0.75:
        advice = f"More cores would shorten the run: its longest chain of tasks took only {show_duration(longest)}."
        yield Finding(0.2, f"Tasks held the cores for {run.busy:.0%} of the run.", advice, "timeline")
    else:
        advice = "The timeline shows when. Logins, narrow stages, limits and memory requests all leave cores idle."
        yield Finding(0.3, f"The cores were idle for {1 - run.busy:.0%} of the run.", advice, "timeline")


def _stalls(run: Figures) -> Iterator[Finding]:
    history = run.history
    on_queues = "Ask for smaller or shorter jobs, or raise the pool's idle to keep them between stages."
    on_copies = "Give intermediate files temp=True, so that they stay on the hosts."
    stalls = (
        (history.queue_waits, "batch jobs were queued", on_queues),
        (history.transfers, "files were copied", on_copies),
    )
    for waits, why, advice in stalls:
        seconds = _length(history, waits) - _length(history, []) if waits else 0.0  # the waiting outside the work
        if seconds > max(1, _LONG_STALL * history.seconds):
            share = min(1, seconds / (history.seconds or 1))
            what = f"For {show_duration(seconds)}, {share:.0%} of the run, no task ran while {why}."
            yield Finding(0.3 + share, what, advice, "timeline")


def _waste(run: Figures) -> Iterator[Finding]:
    if (share := run.all.retried_core_seconds / (run.all.core_seconds or 1)) > _SMALL_SHARE:
        what = (
            f"{count(run.all.retries.total(), 'attempt')} had to be repeated, which took {share:.0%} of the core time."
        )
        yield Finding(share, what, "Their causes are listed below.", "retries")
    if run.all.local is not None and run.all.local < 0.5 and run.all.input_bytes > 1 << 30:
        size = show_size(run.all.input_bytes)
        what = f"Only {run.all.local:.0%} of {size} of inputs were on the host that read them."
        yield Finding(0.25, what, "--partition or --no-steal keep more tasks near their data.", "hosts")


def _cores(rule: RuleProgress, sums: Sums, share: float) -> Iterator[Finding]:
    asked, used = sums.cores, sums.cores_used
    if asked is None or used is None or share < _SMALL_SHARE or sums.seconds < _LONG_ENOUGH * sums.attempts:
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
    if killed := sums.out_of_memory:
        what = f"{count(killed, 'attempt')} of {_name(rule)} ran out of memory."
        yield Finding(_TROUBLE, what, "Raise its mem, so that fewer tasks share a host with it.", "rules")
    elif sums.mem and sums.peak_mem and sums.done and max(sums.mem, sums.peak_mem) >= _MUCH_MEMORY:
        what = f"{_name(rule)} asks for {show_size(sums.mem)} of memory and uses at most {show_size(sums.peak_mem)}."
        enough = f'mem="{math.ceil(sums.peak_mem * 1.25 / (64 << 20)) * 64}M"'
        if sums.peak_mem > 1.1 * sums.mem:
            yield Finding(0.6 + share / 2, what, f"A full host may run out. Set {enough}.", "rules")
        elif sums.peak_mem < sums.mem / 3 and share >= _SMALL_SHARE and 2 * sums.with_peak > len(sums.done):
            yield Finding(0.2 + share / 2, what, f"With {enough}, more tasks fit on a host.", "rules")


def _straggler(sums: Sums, run: Figures) -> Iterator[Finding]:
    slowest, usual = sums.slowest_done, sums.median
    if slowest and usual and len(sums.done) >= 5 and slowest.seconds > max(5 * usual, 1, 0.15 * run.history.seconds):
        what = f"{show_name(slowest.task)} took {show_duration(slowest.seconds)} on {slowest.host}."
        advice = f"Its rule's median is {show_duration(usual)}. If that is its nature, a priority starts it early."
        yield Finding(slowest.seconds / run.history.seconds / 2, what, advice, "attempts")


def _merged(spans: Iterable[Span], gap: float = 0.0) -> Iterator[Span]:
    """Of spans that come in order, those that overlap, or are at most `gap` apart, become one."""
    joined: Span | None = None
    for start, end in spans:
        if joined and start > joined[1] + gap:
            yield joined
            joined = None
        joined = (joined[0], max(end, joined[1])) if joined else (start, end)
    if joined:
        yield joined


def _length(history: History, waits: list[Span]) -> float:
    """The time in which an attempt ran, or one of these waits lasted."""
    work = ((attempt.start, attempt.end) for attempt in history.attempts(history.by_start))
    return sum(end - start for start, end in _merged(heapq.merge(work, sorted(waits))))
