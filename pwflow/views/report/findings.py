"""Analyses a run for its report: the sums for each rule and host, and the few findings that are worth acting on."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from statistics import median
from typing import NamedTuple, TypeVar

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.paths import show_name
from pwflow.views.failures import one_line
from pwflow.views.history import History, Span, TimedAttempt
from pwflow.views.status import RunStatus
from pwflow.views.tally import NOT_RUN, RuleProgress

K = TypeVar("K", bound=Hashable)
_MOST = 6
_SMALL_SHARE = 0.02
_LONG_ENOUGH = 0.2
"""In a task of fewer seconds than this, starting the program is most of what is measured."""
_LONG_STALL = 0.1
_MUCH_MEMORY = 256 << 20
_TROUBLE = 2
"""A finding's weight is the share of the run that is at stake. From this weight on, something went wrong."""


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


class ReportFinding(NamedTuple):
    """Something worth acting on, with what to do about it and the page's section that shows it."""

    weight: float
    what: str
    advice: str
    section: str

    @property
    def is_trouble(self) -> bool:
        return self.weight >= _TROUBLE


def findings(run: Figures) -> list[ReportFinding]:
    found = [*_failures(run), *_hosts(run), *_pace(run), *_stalls(run), *_waste(run)]
    for rule, sums in run.rules.items():
        share = sums.core_seconds / (run.all.core_seconds or 1)
        found += [*_cores(rule, sums, share), *_memory(rule, sums, share)]
    found += sorted(finding for sums in run.rules.values() for finding in _straggler(sums, run))[-1:]
    return sorted(found, key=lambda finding: -finding.weight)[:_MOST]


def _name(rule: RuleProgress) -> str:
    return show_name(rule.label) + f" ({show_name(rule.place)})" * bool(rule.place)


def _failures(run: Figures) -> Iterator[ReportFinding]:
    if run.status.state == "killed":
        yield ReportFinding(
            5, "The master was killed before the run ended.", "The same command resumes it.", "timeline"
        )
    if groups := run.history.failures.largest_first():
        total, first, held = sum(len(group.tasks) for group in groups), groups[0], run.history.counts[NOT_RUN]
        what = f"{count(total, 'task')} failed" + f", and {held:,} did not run" * bool(held) + "."
        which = f"{len(first.tasks):,} of them, from" if len(groups) > 1 else "From"
        words = f" \N{EM DASH} {first.last_line}" * bool(first.last_line)
        yield ReportFinding(4, what, f"{which} {show_name(first.place)}: {one_line(first.cause)}{words}", "failures")


def _hosts(run: Figures) -> Iterator[ReportFinding]:
    if events := run.history.host_events:
        names = list(dict.fromkeys(name for _, name, _, _ in events))
        _, name, state, cause = events[0]
        others = f", as were {count(len(names) - 1, 'other')}" * (len(names) > 1)
        yield ReportFinding(3, f"{name} was {state}{others}.", f"Look at that host: {one_line(cause)}.", "hosts")
    for name, sums in run.hosts.items() if len(run.hosts) > 2 else ():
        took, usual = sum(a.seconds for a in sums.done), sum(run.rules[a.rule].median or 0 for a in sums.done)
        if len(sums.done) >= 10 and took > 1.8 * usual > _LONG_ENOUGH * len(sums.done):
            what = f"Tasks took {took / usual:.1f} times as long on {name} as is usual for their rules."
            advice = "It may be slower, or busy with other work."
            yield ReportFinding(0.3 + (took - usual) / run.all.seconds, what, advice, "hosts")


def _pace(run: Figures) -> Iterator[ReportFinding]:
    whole, chain = run.history.seconds, run.path_seconds
    if run.busy is None or not run.path or run.status.is_going or whole < 1:
        return
    if chain > 0.6 * whole:
        rule, sums = next(iter(_sums_by(run.path, lambda attempt: [attempt.rule]).items()))
        tasks = count(len({attempt.node for attempt in run.path}), "task")
        what = f"A chain of {tasks} took {chain / whole:.0%} of the run, so more cores would gain little."
        yield ReportFinding(0.5, what, f"Speed up or split {_name(rule)}: {show_duration(sums.seconds)} of it.", "path")
    elif len(run.all.done) >= 1000 and (run.all.median or 0) < 0.02:
        what = f"Half of the tasks took under {max(1, math.ceil((run.all.median or 0) * 1000))} ms."
        yield ReportFinding(0.4, what, "Handing them out costs about as much. Do several in one task.", "rules")
    elif run.busy > 0.75:
        advice = f"More cores would shorten the run: its longest chain of tasks took only {show_duration(chain)}."
        yield ReportFinding(0.2, f"Tasks held the cores for {run.busy:.0%} of the run.", advice, "timeline")
    else:
        advice = "The timeline shows when. Logins, narrow stages, limits and memory requests all leave cores idle."
        yield ReportFinding(0.3, f"The cores were idle for {1 - run.busy:.0%} of the run.", advice, "timeline")


def _stalls(run: Figures) -> Iterator[ReportFinding]:
    history, work = run.history, [(attempt.start, attempt.end) for attempt in run.all.attempts]
    for waits, why, advice in (
        (
            history.queue_waits,
            "batch jobs were queued",
            "Ask for smaller or shorter jobs, or raise the pool's idle to keep them between stages.",
        ),
        (history.transfers, "files were copied", "Give intermediate files temp=True, so that they stay on the hosts."),
    ):
        seconds = _seconds_stalled(waits, work)
        if seconds > max(1, _LONG_STALL * history.seconds):
            share = min(1, seconds / (history.seconds or 1))
            what = f"For {show_duration(seconds)}, {share:.0%} of the run, no task ran while {why}."
            yield ReportFinding(0.3 + share, what, advice, "timeline")


def _waste(run: Figures) -> Iterator[ReportFinding]:
    lost = Sums(run.all.retried).core_seconds
    if (share := lost / (run.all.core_seconds or 1)) > _SMALL_SHARE:
        what = f"{count(len(run.all.retried), 'attempt')} had to be repeated, which took {share:.0%} of the core time."
        yield ReportFinding(share, what, "Their causes are listed below.", "retries")
    if run.all.local is not None and run.all.local < 0.5 and run.all.input_bytes > 1 << 30:
        size = show_size(run.all.input_bytes)
        what = f"Only {run.all.local:.0%} of {size} of inputs were on the host that read them."
        yield ReportFinding(0.25, what, "--partition or --no-steal keep more tasks near their data.", "hosts")


def _cores(rule: RuleProgress, sums: Sums, share: float) -> Iterator[ReportFinding]:
    asked, used = sums.cores, sums.cores_used
    if asked is None or used is None or share < _SMALL_SHARE or sums.seconds < _LONG_ENOUGH * len(sums.attempts):
        return
    shown = f"{used:.1f}" if used >= 0.1 else "under 0.1"
    what = f"{_name(rule)} asks for {asked:.3g} core{'s' * (asked != 1)} and uses {shown}."
    if asked >= 2 and used < 0.6 * asked:
        advice = f"Set cores={max(1, math.ceil(used - 0.1))}, or give its program more threads."
        yield ReportFinding(0.5 + share * (1 - used / asked), what, advice, "rules")
    elif used > 1.5 * max(1, asked):
        advice = f"It slows its neighbours. Set cores={round(used)}, or give its program fewer threads."
        yield ReportFinding(0.3 + share / 2, what, advice, "rules")
    elif asked >= 1 and used < 0.25 and share > 0.25:
        advice = "It mostly waits. Unless the host or its disk is overloaded, cores=0.25 runs more at once."
        yield ReportFinding(share / 3, what, advice, "rules")


def _memory(rule: RuleProgress, sums: Sums, share: float) -> Iterator[ReportFinding]:
    if killed := sum(attempt.cause == "memory" for attempt in sums.attempts):
        what = f"{count(killed, 'attempt')} of {_name(rule)} ran out of memory."
        yield ReportFinding(_TROUBLE, what, "Raise its mem, so that fewer tasks share a host with it.", "rules")
    elif sums.mem and sums.peak_mem and sums.done and max(sums.mem, sums.peak_mem) >= _MUCH_MEMORY:
        what = f"{_name(rule)} asks for {show_size(sums.mem)} of memory and uses at most {show_size(sums.peak_mem)}."
        enough = f'mem="{math.ceil(sums.peak_mem * 1.25 / (64 << 20)) * 64}M"'
        if sums.peak_mem > 1.1 * sums.mem:
            yield ReportFinding(0.6 + share / 2, what, f"A full host may run out. Set {enough}.", "rules")
        elif sums.peak_mem < sums.mem / 3 and share >= _SMALL_SHARE and _is_mostly_measured(sums):
            yield ReportFinding(0.2 + share / 2, what, f"With {enough}, more tasks fit on a host.", "rules")


def _is_mostly_measured(sums: Sums) -> bool:
    """A very short attempt has no peak, and that of a task on several hosts is only its first host's."""
    return 2 * sum(bool(attempt.peak_mem) and len(attempt.hosts) == 1 for attempt in sums.done) > len(sums.done)


def _straggler(sums: Sums, run: Figures) -> Iterator[ReportFinding]:
    slowest, usual = max(sums.done, key=lambda attempt: attempt.seconds, default=None), sums.median
    if slowest and usual and len(sums.done) >= 5 and slowest.seconds > max(5 * usual, 1, 0.15 * run.history.seconds):
        what = f"{show_name(slowest.task)} took {show_duration(slowest.seconds)} on {slowest.host}."
        advice = f"Its rule's median is {show_duration(usual)}. If that is its nature, a priority starts it early."
        yield ReportFinding(slowest.seconds / run.history.seconds / 2, what, advice, "attempts")


def merged(spans: Iterable[Span], gap: float = 0.0) -> list[Span]:
    """The spans in order. Those that overlap, or are at most `gap` apart, become one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _seconds_stalled(waits: list[Span], work: list[Span]) -> float:
    """The time within `waits` that lies outside `work`."""
    return _length(waits + work) - _length(work) if waits else 0.0


def _length(spans: list[Span]) -> float:
    return sum(end - start for start, end in merged(spans))
