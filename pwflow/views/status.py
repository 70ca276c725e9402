"""What `--status`, `--watch` and `--runs` tell, as text and as JSON."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from pwflow.config.units import count, show_duration, show_size
from pwflow.errors import PwflowError
from pwflow.model.paths import show_first, show_name
from pwflow.state.records import lasting_id
from pwflow.state.runs import LogReader, end_of, is_going, start_of, workers_of
from pwflow.views.failures import one_line, plain_text
from pwflow.views.history import History
from pwflow.views.progress import show_locality
from pwflow.views.tally import DONE, FAILED, NOT_RUN, UP_TO_DATE, Tally, TimeLeft

if TYPE_CHECKING:
    from rich.text import Text

    from pwflow.state.events import AttemptStartedEvent, LogEvent


_STATES = ("waiting", "running", "done", "failed", "not_run", "up_to_date")
_MOST_GROUPS = 8
_MOST_HOSTS_DOWN = 5
_MOST_UNSEEN = 200
_STYLES = {"done": "green", "running": "cyan", "planning": "cyan", "failed": "red", "killed": "red"}
_HEADINGS = ("#", "run", "started", "took", "state", "done", "failed", "targets")


class RunSummary(NamedTuple):
    """A run in brief. The fields are the keys of its JSON, and are None for a log that cannot be read."""

    run: str
    state: str
    started: float | None
    seconds: float | None
    targets: Sequence[str]
    tasks: dict[str, int] | None  # the number of tasks in each state


class RunStatus:
    """Reads a run's log into a tally, and tells whether the run still goes on, as of the last `refresh`."""

    def __init__(self, tally: Tally, is_over: bool = False) -> None:
        """With `is_over`, the caller has seen that the master is gone."""
        self.tally = tally
        self.is_over = is_over
        self.reader = LogReader(tally.run, without=("output", "located"))
        self._estimate: TimeLeft | None = None
        self.lingering: list[AttemptStartedEvent] = []  # the attempts that have outlived the master
        self.refresh()

    def refresh(self) -> None:
        tally = self.tally
        was_alive = not self.is_over and is_going(tally.run)  # first, since a master ends its log before it leaves
        self.reader.read(tally.take)
        self.now = time.time()
        self.is_going = was_alive and not tally.end
        if tally.end:
            self.state = tally.end["outcome"]
        elif was_alive:
            self.state = "stopping" if tally.is_stopping else "running" if tally.is_planned else "planning"
        else:
            self.state = "killed"
            self._note_what_is_left()
            tally.close()

    def _note_what_is_left(self) -> None:
        workers_by_run = cache(workers_of)
        self.unfinished: dict[str, None] = {}
        self.finished: dict[str, None] = {}
        self.lingering = []
        for started in self.tally.running.values():
            run, _, number = started.get("taken_from", lasting_id(self.tally.run, started["id"])).rpartition(".")
            workers = workers_by_run(run)
            if any(each.results.get(int(number), {"cause": ""})["cause"] == "ok" for each in workers):
                self.finished[started["task"]] = None
            elif any(each.looks_alive and each.may_run(int(number)) for each in workers):
                self.lingering.append(started)
            else:
                self.unfinished[started["task"]] = None

    @property
    def seconds(self) -> float:
        tally = self.tally
        return tally.end["seconds"] if tally.end else (self.now if self.is_going else tally.latest) - self.began

    @property
    def began(self) -> float:
        return self.tally.began or (self.now if self.is_going else 0.0)

    @property
    def seconds_left(self) -> float | None:
        if self.state != "running":
            return None
        self._estimate = self._estimate or TimeLeft(self.tally)
        return self._estimate.seconds_left(self.now)

    def summary(self) -> str:
        counts, end = self.tally.counts, self.tally.end
        parts = [f"{counts[DONE]:,} of {count(sum(counts[:UP_TO_DATE]) + self.tally.unlisted, 'task')} done"]
        if self.is_going and self.tally.is_open_ended and not self.tally.total:
            parts = [f"{count(counts[DONE], 'task')} done"]
        elif not sum(counts[:UP_TO_DATE]):
            parts = ["nothing to do" if self.state == "done" else "no task started"]
        figures = {"failed": counts[FAILED], "not run": counts[NOT_RUN], "up to date": end["up_to_date"] if end else 0}
        return ", ".join(parts + [f"{number:,} {words}" for words, number in figures.items() if number])

    def line(self) -> str:
        left = self.seconds_left
        estimate = "" if left is None else f", about {show_duration(max(1, round(left)))} left"
        return f"{show_time(self.now)} {self.state}: {self.summary()}, {len(self.tally.running):,} running{estimate}"

    def lines(self, width: int, height: int | None = None) -> list[Text]:
        from rich.text import Text

        from pwflow.views.panel import panel, rule_lines

        tally, state = self.tally, (self.state, "bold " + _STYLES.get(self.state, "yellow"))
        when = f" since {show_time(self.began)}" if self.is_going else f" after {show_duration(self.seconds)}"
        when += f", at {show_time(tally.latest)}" * (not self.is_going and bool(tally.latest))
        where = f"master: pid {tally.pid} on {show_name(tally.host)}" if tally.host and not tally.end else ""
        head = [Text.assemble(f"run {tally.run}: ", state, when), Text(where, "dim")]
        notes = list(self.notes(_MOST_GROUPS if height is None else 2))[: height and height // 3]
        foot = [Text(note) for note in ["", *notes] if notes]
        room = height and max(1, height - len(head) - len(foot))
        if self.state == "planning":
            return head[: 1 + bool(where)]
        if self.is_going:
            return head + panel(tally, self.now, self.seconds_left, width, room) + foot
        return [*head, *rule_lines(tally, width, room - 1 if room else 10_000), Text(self.summary(), "bold"), *foot]

    def notes(self, most_groups: int = _MOST_GROUPS) -> Iterator[str]:
        tally = self.tally
        if tally.end and "error" in tally.end:
            yield from map(one_line, tally.end["error"].splitlines())
        if tally.last_wait and self.is_going and not tally.running:
            yield one_line(tally.last_wait)
        if self.state == "killed":
            yield "The master is gone, and did not end its log. The same command resumes."
            groups = {
                "still running, which it takes over and --cancel ends": [each["task"] for each in self.lingering],
                "finished since": list(self.finished),
                "did not finish": list(self.unfinished),
            }
            for words, tasks in groups.items():
                yield from [f"{count(len(tasks), 'task')} {words}: {show_first(tasks, 3)}"] * bool(tasks)
        yield from tally.failures.lines(most_groups, len(tally.hosts) > 1)
        down = [host for host in tally.hosts.values() if host.is_down]
        for host in down[:_MOST_HOSTS_DOWN]:
            yield f"{show_name(host.name)} is {host.state}: {one_line(host.cause)}"
        if len(down) > _MOST_HOSTS_DOWN:
            yield f"and {count(len(down) - _MOST_HOSTS_DOWN, 'more host')}"
        yield from ("warning: " + one_line(text) for text in tally.warnings[-most_groups:])
        if tally.retries:
            yield f"{count(tally.retries, 'attempt')} had to be repeated"
        if tally.input_bytes:
            yield show_locality(tally.local_bytes, tally.input_bytes)
        if tally.copied_bytes:
            yield f"{show_size(tally.copied_bytes)} copied between hosts"

    def in_brief(self) -> RunSummary:
        tally = self.tally
        tasks = dict(zip(_STATES, tally.counts, strict=True))
        tasks["waiting"] += tally.unlisted
        if tally.end:
            tasks["up_to_date"] = tally.end["up_to_date"]
        return RunSummary(tally.run, self.state, self.began, round(self.seconds, 3), tally.targets, tasks)

    def data(self) -> dict[str, object]:
        """What `--json` prints."""
        tally, busy, left = self.tally, self.tally.busy_cores(), self.seconds_left
        return self.in_brief()._asdict() | {
            "host": tally.host,
            "pid": tally.pid,
            "error": tally.end.get("error") if tally.end else None,
            "seconds_left": None if left is None else round(left, 1),
            "retries": tally.retries,
            "queued_jobs": len(tally.queued_jobs),
            "input_bytes": tally.input_bytes,
            "local_bytes": tally.local_bytes,
            "copied_bytes": tally.copied_bytes,
            "rules": [
                {"label": rule.label, "place": rule.place, **dict(zip(_STATES, rule.counts, strict=True))}
                for rule in tally.rules.values()
            ],
            "hosts": [vars(host) | {"busy_cores": busy[name]} for name, host in tally.hosts.items()],
            "running": [
                {key: started[key] for key in ("task", "host", "attempt", "cores")}
                | {"seconds": round(self.now - started["time"], 3)}
                for started in [*tally.running.values(), *self.lingering]
            ],
            "failures": [
                {key: getattr(group, key) for key in ("place", "cause", "last_line", "optional", "tasks")}
                for group in tally.failures.largest_first()
            ],
            "warnings": tally.warnings,
        }


class UnseenOutput:
    """What a detached run's tasks have printed, as far as its log keeps that, and its own remarks."""

    def __init__(self, run: str) -> None:
        self._reader = LogReader(run, without=("tasks", "attempt_started", "attempt_ended", "located"))
        self._lines: deque[str] | None = None  # None until the run has no terminal

    def read(self) -> list[str]:
        """The latest of the lines that are new."""
        self._reader.read(self._take)
        lines = list(self._lines or ())
        if self._lines:
            self._lines.clear()
        return lines

    def _take(self, event: LogEvent) -> None:
        if event["event"] == "detached":
            self._lines = deque(maxlen=_MOST_UNSEEN)
        elif self._lines is not None and event["event"] == "output":
            self._lines += plain_text(event["text"]).splitlines()
        elif self._lines is not None and (event["event"] == "note" or event["event"] == "task_waits"):
            self._lines.append("pwflow: " + plain_text(event["text"]))


def read_history(run: str, with_commands: bool = False) -> tuple[History, RunStatus]:
    status = RunStatus(history := History(run, with_commands))
    history.finish(status.now if status.is_going else None)
    return history, status


def show_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def show_seconds(seconds: float) -> str:
    """A duration that may be very short."""
    return f"{seconds * 1000:.0f}ms" if seconds < 0.9995 else show_duration(seconds)


def describe_run(run: str) -> RunSummary:
    """A line of `--runs`. A log that is complete need not be read through."""
    start, end = start_of(run), end_of(run)
    with suppress(LookupError, TypeError, ValueError):  # reading it through passes over what is damaged
        if start and end:
            failed = len(end["failed"]) + len(end["optional_failed"])
            counts = 0, 0, int(end["ran"]), failed, end["not_run"], end["up_to_date"]
            state, started, seconds = str(end["outcome"]), float(start["time"]), float(end["seconds"])
            return RunSummary(run, state, started, seconds, start["targets"], dict(zip(_STATES, counts, strict=True)))
    try:
        return RunStatus(Tally(run)).in_brief()
    except PwflowError:  # --status tells why; the other runs can still be listed
        return RunSummary(run, "unreadable", None, None, [], None)


def runs_table(runs: list[RunSummary]) -> Iterator[str]:
    rows = [_HEADINGS]
    for number, run in enumerate(runs, 1):
        started = show_time(run.started)[5:16] if run.started else ""
        took = show_duration(run.seconds or 0) if run.tasks else ""
        done, failed = (f"{run.tasks[state]:,}" if run.tasks else "" for state in ("done", "failed"))
        targets = " ".join(map(show_name, run.targets[:3])) + " ..." * (len(run.targets) > 3)
        rows.append((str(number), show_name(run.run), started, took, run.state, done, failed, targets))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
