"""Draws a run at one glance, as lines of styled text: for the live display, `--status` and `--watch`.

This module imports rich, which is slow, so import it late.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterable, Iterator
from itertools import islice

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from pwflow.config.units import count, show_duration
from pwflow.model.paths import show_name
from pwflow.views.tally import DONE, FAILED, NOT_RUN, RUNNING, WAITING, HostProgress, RuleProgress, Tally, hosts_of

_WIDEST = 110
_LONGEST_LISTED = 3
_LEAST_AGE = 1.0  # a younger attempt is not listed among the longest
_HOST_BAR_WIDTH = 8
_MOST_HOST_LINES = 12
_PARTS = ((DONE, "green"), (FAILED, "red"), (RUNNING, "cyan"), (NOT_RUN, "yellow"), (WAITING, "bright_black"))


class Painter:
    """Turns styled lines into what a terminal, or a pipe, is sent."""

    def __init__(self, is_terminal: bool) -> None:
        coloured = is_terminal and not os.environ.get("NO_COLOR")
        self._console = Console(
            file=io.StringIO(), force_terminal=coloured, color_system="standard" if coloured else None, no_color=False
        )

    def paint(self, lines: Iterable[Text], width: int | None = None) -> list[str]:
        """With a `width`, longer lines are cut."""
        kept = list(lines)
        for line in kept:
            line.rstrip()
            if width:
                line.truncate(width, overflow="ellipsis" if _has_unicode() else "crop")
        with self._console.capture() as captured:
            self._console.print(Text("\n").join(kept), soft_wrap=True)
        return captured.get().split("\n")[: len(kept)]


def _has_unicode() -> bool:
    locale = os.environ.get("LC_ALL") or os.environ.get("LC_CTYPE") or os.environ.get("LANG") or "utf"
    return "utf" in locale.lower()


def _bar(parts: list[float], width: int) -> Text:
    """A bar of `parts`, in the order of _PARTS. Each has a sign of its own, so that it can be read without colour."""
    total = sum(parts) or 1
    cells = [max(1, int(part * width / total)) if part > 0 else 0 for part in parts]
    cells[cells.index(max(cells)) if any(cells) else -1] += width - sum(cells)
    signs = "━✕╍·─" if _has_unicode() else "#x>-."
    return Text.assemble(*((sign * n, style) for sign, n, (_, style) in zip(signs, cells, _PARTS, strict=True) if n))


def _fit(name: str, width: int) -> str:
    """Pads or cuts a name to `width`. A path loses its start, since its end says more."""
    name = show_name(name)
    if cell_len(name) > width:
        name = name[-width:]
        while name and cell_len(name) > width - 3:
            name = name[1:]
        name = "..." + name
    return name + " " * (width - cell_len(name))


def panel(tally: Tally, now: float, left: float | None, width: int, height: int | None) -> list[Text]:
    """The rules, the hosts, the longest attempts and the totals. To fit `height`, what matters least is left out."""
    width = min(width, _WIDEST)
    room = 10_000 if height is None else height - 1
    hosts = list(_host_lines(tally, width, min(_MOST_HOST_LINES, max(1, room // 5)))) if room >= 4 else []
    longest = list(_longest_lines(tally, now, width, _LONGEST_LISTED if height else 10)) if room >= 9 else []
    rules = rule_lines(tally, width, room - len(hosts) - len(longest))
    return [*rules, *hosts, *longest, _total_line(tally, now, left)]


def rule_lines(tally: Tally, width: int, room: int) -> list[Text]:
    rules, width = [rule for rule in tally.rules.values() if rule.total], min(width, _WIDEST)
    if room < 1 or not rules:
        return []
    if len(rules) > room:
        shown = set(sorted(rules, key=_urgency)[: room - 1])
        rest = RuleProgress(f"({len(rules) - len(shown)} more)", "")
        rest.counts = [*map(sum, zip(*(rule.counts for rule in rules if rule not in shown), strict=True))]
        rules = [*(rule for rule in rules if rule in shown), rest]
    digits = len(f"{max(rule.total for rule in rules):,}")
    notes = [_notes(rule.counts) for rule in rules]
    # Room is kept for the notes even while there are none, or the bars would jump.
    free = width - (2 * digits + 4) - max(width * 3 // 10, *map(len, notes))
    names = max(6, min(max(cell_len(show_name(rule.label)) for rule in rules), free * 2 // 3))
    lines = []
    for rule, note in zip(rules, notes, strict=True):
        bar = _bar([rule.counts[state] for state, _ in _PARTS], max(5, min(30, free - names)))
        is_busy = rule.counts[RUNNING] or rule.counts[FAILED]
        figures = f" {rule.counts[DONE]:>{digits},}/{rule.total:<{digits},} "
        lines.append(Text.assemble((_fit(rule.label, names), "bold" if is_busy else ""), " ", bar, figures, note))
    return lines


def _urgency(rule: RuleProgress) -> tuple[bool, ...]:
    return not rule.counts[FAILED], not rule.counts[RUNNING], not rule.counts[WAITING]


def _notes(counts: list[int]) -> Text:
    kinds = ((RUNNING, "running", "cyan"), (FAILED, "failed", "red"), (NOT_RUN, "not run", "yellow"))
    return Text(", ").join([Text(f"{counts[s]:,} {word}", style) for s, word, style in kinds if counts[s]][:2])


def _host_lines(tally: Tally, width: int, room: int) -> Iterator[Text]:
    hosts, busy = [host for host in tally.hosts_by_name() if host.state != "left"], tally.busy_cores()
    if not hosts:
        return
    names = min(20, max(cell_len(show_name(host.name)) for host in hosts))
    figures = max(8, *(len(_load(host, busy)) for host in hosts))
    across = max(1, (width + 2) // (names + _HOST_BAR_WIDTH + figures + 4))
    rest: list[HostProgress] = []
    if len(hosts) > across * room:
        hosts.sort(key=lambda host: not host.is_down)
        hosts, rest = hosts[: across * (room - 1)], hosts[across * (room - 1) :]
    for first in range(0, len(hosts), across):
        yield Text("  ").join(_host_cell(host, busy, names, figures) for host in hosts[first : first + across])
    if rest:
        up = [host for host in rest if host.is_working]
        cores = f"{sum(busy[host.name] for host in rest):,.0f}/{sum(host.cores for host in up):,} cores in use"
        down = f", {len(rest) - len(up):,} not up" * (len(up) < len(rest))
        yield Text(f"{count(len(rest), 'more host' if hosts else 'host')}: {cores}{down}")


def _load(host: HostProgress, busy: dict[str, float]) -> str:
    return f"{round(busy[host.name], 1):g}/{count(host.cores, 'core')}" if host.state == "up" else host.state


def _host_cell(host: HostProgress, busy: dict[str, float], names: int, figures: int) -> Text:
    used = busy[host.name] if host.is_working else 0
    bar = _bar([0, 0, used, 0, host.cores - used], _HOST_BAR_WIDTH)
    style = "red" if host.is_down else ""
    return Text.assemble(_fit(host.name, names), " ", bar, " ", (_load(host, busy).ljust(figures), style))


def _longest_lines(tally: Tally, now: float, width: int, most: int) -> Iterator[Text]:
    oldest = [started for started in islice(tally.running.values(), most) if now - started["time"] >= _LEAST_AGE]
    for index, started in enumerate(oldest):
        where = f" on {show_name(started['host'])}" * (len(tally.hosts) > 1)
        where += f" and {len(hosts_of(started)) - 1} more" * (len(hosts_of(started)) > 1)
        where += f", attempt {started['attempt']}" * (started["attempt"] > 1)
        name = _fit(started["task"], max(10, width - 16 - len(where))).rstrip()
        age = f"{show_duration(round(now - started['time'])):>7} "
        yield Text.assemble((" " * 7 if index else "longest", "dim"), (age, "cyan"), name, (where, "dim"))


def _total_line(tally: Tally, now: float, left: float | None) -> Text:
    counts = tally.counts
    total, is_known = sum(counts[: NOT_RUN + 1]) + tally.unlisted, tally.total or not tally.is_open_ended
    done = Text(f"{counts[DONE]:,}/{total:,} done" if is_known else f"{counts[DONE]:,} done", "bold")
    parts = [done, *([Text(f"{counts[FAILED]:,} failed", "red")] if counts[FAILED] else [])]
    parts += [Text(f"{counts[RUNNING]:,} running", "cyan"), Text(f"{show_duration(round(now - tally.began))} so far")]
    if tally.queued_jobs:
        parts.append(Text(f"{count(len(tally.queued_jobs), 'job')} queued", "yellow"))
    if tally.is_stopping:
        parts.append(Text("stopping", "yellow"))
    elif tally.building:  # nothing tells how long a build takes, so there is no estimate
        parts.append(Text(f"building {count(len(tally.building), 'environment')}", "yellow"))
    elif left is not None:
        parts.append(Text(f"about {show_duration(_rounded(left))} left", "bold"))
    return Text(", ").join(parts)


def _rounded(seconds: float) -> float:
    step = 1 if seconds < 60 else 10 if seconds < 600 else 60
    return max(1, round(seconds / step) * step)
