"""What `--log TASK` tells: each attempt of one task, what it printed, and a shell command that repeats it.

An event that is damaged has to raise when it is taken in, where the log's reader passes over it, and not when shown.
"""

from __future__ import annotations

import math
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING

from pwflow.config.units import show_size
from pwflow.model.paths import show_name
from pwflow.state.runs import LogReader
from pwflow.views.failures import cause_of, failed_on, labelled, plain_text, quote
from pwflow.views.progress import show_locality
from pwflow.views.status import show_seconds, show_time
from pwflow.views.tally import hosts_of

if TYPE_CHECKING:
    from pwflow.state import events

_ENDINGS = {"ok": "succeeded", "lost": "its host was lost", "cancelled": "it was stopped"}
_FIGURES = ("cores", "mem", "seconds", "status", "peak_mem", "read", "written", "input_bytes", "local_bytes")
_check_start = itemgetter("time", "host", "attempt", "cores", "reason")
_check_piece = itemgetter("text")


class TaskLog:
    """All that one run's log holds about one task."""

    def __init__(self, run: str, names: set[str]) -> None:
        """`names` are the spellings of the task's name, or of one of its outputs."""
        self.run = run
        self._names = names
        self.task = self.place = ""
        self.attempts: dict[int, LoggedAttempt] = {}
        self.has_failed = False
        self._failure: str | None = None  # why the task failed, unless its last attempt tells
        self.arguments: Sequence[str] = []
        self.workdirs: dict[str, str] = {}  # by host; a staged host has none, since its folder goes when the run ends
        self.others: set[str] = set()  # the names of the other tasks that were started
        self.of_rule: dict[str, bool] = {}
        """If a rule has that name, its tasks that were started, each with whether it has failed."""
        self._named_rules: set[int | None] = set()
        self._pieces: dict[int, list[events.OutputEvent]] = {}
        self._is_full = False
        self._places: dict[int, str] = {}
        self._rules: list[int | None] = []
        self.reader = LogReader(run, without=("located",))
        self.reader.read(self._take)
        for attempt in self.attempts.values():
            if attempt.ended is None:
                self._collect_output(attempt)

    def _take(self, event: events.LogEvent) -> None:
        if event["event"] == "output":  # it may come before its attempt's start
            _check_piece(event)
            self._pieces.setdefault(event["id"], []).append(event)
        elif event["event"] == "attempt_started":
            self._note_start(event)
        elif event["event"] == "attempt_ended":
            if event["id"] in self.attempts:
                attempt = LoggedAttempt(self.attempts[event["id"]].started, event)
                list(attempt.lines(False))  # this raises if the events are too damaged to be shown
                self._collect_output(attempt)
                self.attempts[event["id"]] = attempt
            self._pieces.pop(event["id"], None)
        elif event["event"] == "attempt_withdrawn":
            self.attempts.pop(event["id"], None)
        elif event["event"] == "task_failed" and (event["task"] in self._names or event["task"] == self.task):
            self.task, self.place, self._failure = event["task"], event["place"], event.get("cause")
            self.has_failed = True
        elif event["event"] == "task_failed" and event["task"] in self.of_rule:
            self.of_rule[event["task"]] = True
        elif event["event"] == "output_full":
            self._is_full = True
        elif event["event"] == "host_up" and not event.get("staged"):
            self.workdirs[event["host"]] = event["workdir"]
        elif event["event"] == "run_started":
            self.arguments = event["arguments"]
        elif event["event"] == "rule":
            self._places[event["rule"]] = event["place"]
            self._named_rules.update([event["rule"]] * (event["label"] in self._names))
        elif event["event"] == "tasks":
            self._rules += event["rules"]

    def _note_start(self, event: events.AttemptStartedEvent) -> None:
        outputs = (path.rstrip("/") for path in event.get("outputs", ()))
        if event["task"] in self._names or not self._names.isdisjoint(outputs):
            _check_start(event)
            self.task = event["task"]
            self.attempts[event["id"]] = LoggedAttempt(event, None)
            if (rule := self._rules[event["node"]]) is not None:
                self.place = self._places[rule]
        else:
            self.others.add(event["task"])
            if self._named_rules and self._rules[event["node"]] in self._named_rules:
                self.of_rule[event["task"]] = False

    def _collect_output(self, attempt: LoggedAttempt) -> None:
        started, ended = attempt.started, attempt.ended
        tail = ended.get("tail", "") if ended and (self._is_full or failed_on(ended) == started["host"]) else ""
        attempt.output = _join_output(self._pieces.get(started["id"], []), tail, self._is_full)
        for member, host in zip(started.get("ids", [])[1:], hosts_of(started)[1:], strict=False):
            if pieces := self._pieces.pop(member, None):
                attempt.output += "\n" * (attempt.output[-1:] not in "\n") + f"[on {host}:]\n"
                attempt.output += _join_output(pieces, "", False)

    def lines(self, is_going: bool) -> Iterator[str]:
        yield f"{show_name(self.task)}{f' ({show_name(self.place)})' * bool(self.place)}, in run {self.run}"
        for attempt in self.attempts.values():
            yield ""
            yield from attempt.lines(is_going)
        if self._failure:
            yield f"\nit failed: {plain_text(self._failure)}"

    def data(self, is_going: bool) -> dict[str, object]:
        """What `--json` prints."""
        attempts = [attempt.data(is_going) for attempt in self.attempts.values()]
        return {"run": self.run, "task": self.task, "place": self.place, "attempts": attempts, "failure": self._failure}


@dataclass
class LoggedAttempt:
    """An attempt's start, its end if the log has one, and what it printed."""

    started: events.AttemptStartedEvent
    ended: events.AttemptEndedEvent | None
    output: str = ""

    def lines(self, is_going: bool) -> Iterator[str]:
        where = ", ".join(hosts_of(self.started)) + " (a copy)" * ("copy" in self.started)
        yield f"attempt {self.started['attempt']} on {where}: {self._ending(is_going)}"
        yield from (labelled(label, plain_text(text)) for label, text in self._rows())
        if self.output:
            yield "  output:"
            yield from ("    " + line for line in plain_text(self.output).splitlines())

    def data(self, is_going: bool) -> dict[str, object]:
        started, ended = self.started, self.ended
        fields: dict[str, object] = {"mem": 0, **started, **(ended or {})}
        return {
            "attempt": started["attempt"],
            "host": started["host"],
            "started": started["time"],
            "reason": started["reason"],
            "output": self.output,
            **{key: fields.get(key) for key in _FIGURES},
            "cpu": ended["cpu_us"] / 1e6 if ended and "cpu_us" in ended else None,
            "command": self._command(),
            "cause": ended["cause"] if ended else "running" if is_going else "unfinished",
        }

    def _ending(self, is_going: bool) -> str:
        if self.ended is None:
            return "running" if is_going else "it did not finish"
        if self.ended.get("dismissed") == "lost":
            return _ENDINGS["lost"]
        own = self.ended.get("failure", self.ended)
        where = f" on {failed_on(self.ended)}" if "hosts" in self.started else ""
        return _ENDINGS.get(own["cause"]) or f"failed{where}: " + plain_text(cause_of(own))

    def _command(self) -> str | None:
        if "run" in self.started:
            return show_command(self.started["run"])
        return (self.ended.get("command") if self.ended else None) or self.started.get("action")

    def _rows(self) -> Iterator[tuple[str, str]]:
        started, ended = self.started, self.ended
        took = f", and took {show_seconds(ended['seconds'])}" if ended and "seconds" in ended else ""
        yield "started", show_time(started["time"]) + took
        yield "because", started["reason"]
        if ended and "cpu_us" in ended:
            if "hosts" in started:
                yield "usage", f"only of {started['host']}"
            cpu, cores = ended["cpu_us"] / 1e6, started["cores"]
            share = cpu / max(ended["seconds"] * cores, cpu / 1000, 1e-4)
            yield "cpu", f"{show_seconds(cpu)}, {share:.0%} of {cores:g} core{'s' * (cores != 1)}"
        if ended and ended.get("peak_mem"):
            asked = f", of {show_size(started['mem'])} asked for" if started.get("mem") else ""
            yield "memory", f"{show_size(ended['peak_mem'])} at the peak{asked}"
        if ended and "read" in ended:
            yield "i/o", f"{show_size(ended['read'])} read, {show_size(ended['written'])} written"
        if started.get("input_bytes") and "local_bytes" in started:
            yield "inputs", show_locality(started["local_bytes"], started["input_bytes"])
        if command := self._command():
            yield "command", command
        if "log" in started:
            yield "log", started["log"]


def _join_output(pieces: list[events.OutputEvent], tail: str, was_cut: bool) -> str:
    """`was_cut` says that the log was full before the attempt ended. A failure's `tail` is logged even then."""
    text = ""
    for piece in pieces:
        if "skipped" in piece:
            text += "\n" * (text[-1:] not in "\n") + f"[... {show_size(piece['skipped'])} left out ...]\n"
        text += piece["text"]
    if was_cut:
        return f"{text}[... the log of this run is full, and holds no more output ...]\n{tail}"
    return text or tail


def show_command(run: str | Sequence[str]) -> str:
    """A logged command as text, with `${NAME}` for each masked value."""
    pieces = (run if isinstance(run, str) else shlex.join(run)).split("\0")
    return "".join("${" + piece.rstrip("*") + "}" if n % 2 else piece for n, piece in enumerate(pieces)).strip("\n")


def repeat_command(attempt: events.AttemptStartedEvent, workdir: str) -> str | None:
    """A shell command that repeats an attempt without pwflow. None for a Python action or a task on several hosts."""
    from pwflow.remote.worker.spawning import THREAD_COUNTS

    run, given = attempt.get("run", ""), attempt.get("env", {})
    texts = [*given.values(), *([run] if isinstance(run, str) else run)]
    if not run or "hosts" in attempt or any(map(_is_beyond_repair, texts)):
        return None
    variables = dict.fromkeys(("PWFLOW_CORES", *THREAD_COUNTS), str(math.ceil(attempt["cores"])))
    variables |= {"PWFLOW_HOST": attempt["host"], "PWFLOW_TASK": attempt["task"]}
    variables |= {"PWFLOW_ATTEMPT": str(attempt["attempt"]), **given}
    outputs = attempt.get("outputs", [attempt["task"]])
    steps = [f"cd {quote(workdir)}"]
    listing, inputs = attempt.get("input_list", ("", []))
    own = attempt.get("log", ""), os.path.join(attempt.get("scratch", ""), "")
    if folders := sorted({os.path.dirname(path) for path in [*outputs, listing, *own]} - {""}):
        steps.append("mkdir -p -- " + " ".join(map(quote, folders)))
    if listing:
        lines = "printf '%s\\n' " + " ".join(map(quote, inputs)) if inputs else ":"
        steps.append(f"{lines} > {quote(listing)}")
    words = ["bash", "-e", "-o", "pipefail", "-c", run] if isinstance(run, str) else run
    settings = _wrap([quote(f"{name}={value}") for name, value in variables.items()])
    steps.append(f"env {settings} \\\n  {' '.join(map(quote, words))} < /dev/null")
    return "(" + " &&\n ".join(steps) + ")"


def _is_beyond_repair(text: str) -> bool:
    """Whether a masked value is only part of a variable's, or has a name that a shell cannot expand."""
    return not all(name.isascii() and name.isidentifier() for name in text.split("\0")[1::2])


def _wrap(words: list[str]) -> str:
    lines = [""]
    for word in words:
        if lines[-1] and len(lines[-1]) + len(word) > 72:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip(" ")
    return " \\\n  ".join(lines)
