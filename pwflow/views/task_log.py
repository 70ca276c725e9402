"""What `--log TASK` tells: each attempt of one task, with what it printed."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from pwflow.config.units import show_size
from pwflow.model.paths import show_name
from pwflow.remote.worker.spawning import THREAD_COUNTS
from pwflow.state.runlog import Event
from pwflow.state.runs import LogReader
from pwflow.views.failures import cause_of, failed_on, plain_text
from pwflow.views.progress import show_locality
from pwflow.views.status import show_seconds, show_time
from pwflow.views.tally import hosts_of

_ENDINGS = {"ok": "succeeded", "lost": "its host was lost", "cancelled": "it was stopped"}
_FIGURES = ("cores", "mem", "seconds", "status", "peak_mem", "read", "written", "input_bytes", "local_bytes")
# What is damaged has to raise when it is taken in, and not when it is shown.
_check_start = itemgetter("host", "attempt", "cores", "reason")
_check_piece = itemgetter("text")


def _check_end(attempt: Event) -> None:
    cause_of(attempt.get("failure", attempt))
    list(_rows(attempt))


def _join_output(pieces: list[Event], tail: str, was_cut: bool) -> str:
    """`was_cut`: the log took no more output before this attempt ended. A failure's `tail` is always there."""
    text = ""
    for piece in pieces:
        if "skipped" in piece:
            text += "\n" * (text[-1:] not in "\n") + f"[... {show_size(piece['skipped'])} left out ...]\n"
        text += piece["text"]
    if was_cut:
        return f"{text}[... the log of this run is full, and holds no more output ...]\n{tail}"
    return text or tail


class TaskLog:
    def __init__(self, run: str, names: set[str]) -> None:
        """`names` are the spellings of one task's name, or of one of its outputs."""
        self.run = run
        self._names = names
        self.task = self.place = ""
        self.attempts: dict[int, Event] = {}
        """The fields of each one's start and end together, with `output`."""
        self.failure: Event | None = None
        self.arguments: list[str] = []
        self.workdirs: dict[str, str] = {}
        """Of the hosts that work in the project's folder. A staged host's folder goes when the run ends."""
        self.others: set[str] = set()
        self._pieces: dict[int, list[Event]] = {}
        self._is_full = False
        self._places: dict[int, str] = {}
        self._rules: list[int | None] = []
        self.reader = LogReader(run, without=("located",))
        self.reader.read(self._take)
        for attempt in self.attempts.values():
            if "cause" not in attempt:
                self._finish(attempt)

    def _take(self, event: Event) -> None:
        kind = event["event"]
        if kind == "output":  # it may come before its attempt's start
            _check_piece(event)
            self._pieces.setdefault(event["id"], []).append(event)
        elif kind == "attempt_started":
            self._note_start(event)
        elif kind == "attempt_ended":
            if attempt := self.attempts.get(event["id"]):
                _check_end(attempt | event)
                attempt.update(event)
                self._finish(attempt)
            self._pieces.pop(event["id"], None)
        elif kind == "attempt_withdrawn":
            self.attempts.pop(event["id"], None)
        elif kind == "task_failed" and (event["task"] in self._names or event["task"] == self.task):
            self.task, self.place, self.failure = event["task"], event["place"], {"cause": None} | event
        elif kind == "output_full":
            self._is_full = True
        elif kind == "host_up" and not event.get("staged"):
            self.workdirs[event["host"]] = event["workdir"]
        elif kind == "run_started":
            self.arguments = event.get("arguments", [])
        elif kind == "rule":
            self._places[event["rule"]] = event["place"]
        elif kind == "tasks":
            self._rules += event["rules"]

    def _note_start(self, event: Event) -> None:
        outputs = (path.rstrip("/") for path in event.get("outputs", ()))
        if event["task"] in self._names or not self._names.isdisjoint(outputs):
            _check_start(event)
            self.task = event["task"]
            self.attempts[event["id"]] = {"mem": 0} | event | {"started": event["time"]}
            if "node" in event and (rule := self._rules[event["node"]]) is not None:
                self.place = self._places[rule]
        else:
            self.others.add(event["task"])

    def _finish(self, attempt: Event) -> None:
        tail = attempt.get("tail", "") if self._is_full or failed_on(attempt) == attempt["host"] else ""
        attempt["output"] = _join_output(self._pieces.get(attempt["id"], []), tail, self._is_full)
        for member, host in zip(attempt.get("ids", [])[1:], hosts_of(attempt)[1:], strict=False):
            if pieces := self._pieces.pop(member, None):
                attempt["output"] += "\n" * (attempt["output"][-1:] not in "\n") + f"[on {host}:]\n"
                attempt["output"] += _join_output(pieces, "", False)

    def lines(self, is_going: bool) -> Iterator[str]:
        yield f"{show_name(self.task)}{f' ({show_name(self.place)})' * bool(self.place)}, in run {self.run}"
        for attempt in self.attempts.values():
            yield ""
            where = ", ".join(hosts_of(attempt)) + " (a copy)" * ("copy" in attempt)
            yield f"attempt {attempt['attempt']} on {where}: {_ending(attempt, is_going)}"
            for label, text in _rows(attempt):
                yield f"  {label + ':':10}" + plain_text(text).replace("\n", "\n" + " " * 12)
            if attempt["output"]:
                yield "  output:"
                yield from ("    " + line for line in plain_text(attempt["output"]).splitlines())
        if self.failure and self.failure["cause"]:
            yield f"\nit failed: {plain_text(self.failure['cause'])}"

    def data(self, is_going: bool) -> dict[str, Any]:
        attempts = [
            {key: attempt[key] for key in ("attempt", "host", "started", "reason", "output")}
            | {key: attempt.get(key) for key in _FIGURES}
            | {"cpu": attempt["cpu_us"] / 1e6 if "cpu_us" in attempt else None, "command": command_of(attempt)}
            | {"cause": attempt.get("cause", "running" if is_going else "unfinished")}
            for attempt in self.attempts.values()
        ]
        failure = self.failure and self.failure["cause"]
        return {"run": self.run, "task": self.task, "place": self.place, "attempts": attempts, "failure": failure}


def _ending(attempt: Event, is_going: bool) -> str:
    if "cause" not in attempt:
        return "running" if is_going else "it did not finish"
    where = f" on {failed_on(attempt)}" * ("hosts" in attempt)
    if attempt.get("dismissed") == "lost":
        return _ENDINGS["lost"]
    own = attempt.get("failure", attempt)
    return _ENDINGS.get(own["cause"]) or f"failed{where}: " + plain_text(cause_of(own))


def show_command(run: str | list[str]) -> str:
    """With `${NAME}` for each value of the environment that the log leaves out."""
    import shlex

    pieces = (run if isinstance(run, str) else shlex.join(run)).split("\0")
    return "".join("${" + piece.rstrip("*") + "}" if n % 2 else piece for n, piece in enumerate(pieces)).strip("\n")


def command_of(attempt: Event) -> str | None:
    return show_command(attempt["run"]) if "run" in attempt else attempt.get("command") or attempt.get("action")


def _rows(attempt: Event) -> Iterator[tuple[str, str]]:
    took = f", and took {show_seconds(attempt['seconds'])}" if "seconds" in attempt else ""
    yield "started", show_time(attempt["started"]) + took
    yield "because", attempt["reason"]
    if "cpu_us" in attempt and "hosts" in attempt:
        yield "usage", f"only of {attempt['host']}"
    if "cpu_us" in attempt:
        cpu = attempt["cpu_us"] / 1e6
        share = cpu / max(attempt["seconds"] * attempt["cores"], cpu / 1000, 1e-4)
        yield "cpu", f"{show_seconds(cpu)}, {share:.0%} of {attempt['cores']:g} core{'s' * (attempt['cores'] != 1)}"
    if attempt.get("peak_mem"):
        asked = f", of {show_size(attempt['mem'])} asked for" if attempt["mem"] else ""
        yield "memory", f"{show_size(attempt['peak_mem'])} at the peak{asked}"
    if "read" in attempt:
        yield "i/o", f"{show_size(attempt['read'])} read, {show_size(attempt['written'])} written"
    if attempt.get("input_bytes") and "local_bytes" in attempt:
        yield "inputs", show_locality(attempt["local_bytes"], attempt["input_bytes"])
    if command := command_of(attempt):
        yield "command", command


# A shell command that repeats a logged attempt, with no pwflow in between.


def repeat_command(attempt: Event, workdir: str) -> str | None:
    """None if the log does not hold enough, as for a Python action or a task on several hosts."""
    run = attempt.get("run") or _older_command(attempt)
    given: dict[str, str] = attempt.get("env", {})
    if (
        not run
        or "hosts" in attempt
        or any(map(_is_beyond_repair, [*given.values(), *([run] if isinstance(run, str) else run)]))
    ):
        return None
    cores = str(-int(-attempt["cores"] // 1))
    variables = dict.fromkeys(("PWFLOW_CORES", *THREAD_COUNTS), cores)
    variables |= {"PWFLOW_HOST": attempt["host"], "PWFLOW_TASK": attempt["task"]}
    variables |= {"PWFLOW_ATTEMPT": str(attempt["attempt"])} | given
    outputs = attempt.get("outputs", [attempt["task"]] if "run" in attempt else [])
    steps = [f"cd {quote(workdir)}"]
    listing, inputs = attempt.get("input_list", ("", []))
    if folders := sorted({os.path.dirname(path) for path in [*outputs, listing]} - {""}):
        steps.append("mkdir -p -- " + " ".join(map(quote, folders)))
    if listing:
        lines = "printf '%s\\n' " + " ".join(map(quote, inputs)) if inputs else ":"
        steps.append(f"{lines} > {quote(listing)}")
    words = ["bash", "-e", "-o", "pipefail", "-c", run] if isinstance(run, str) else run
    settings = _wrap([quote(f"{name}={value}") for name, value in variables.items()])
    steps.append(f"env {settings} \\\n  {' '.join(map(quote, words))} < /dev/null")
    return "(" + " &&\n ".join(steps) + ")"


def variables_in(command: str) -> list[str]:
    return list(dict.fromkeys(re.findall(r'"\$\{(\w+)\?\}"', command)))


def _older_command(attempt: Event) -> str | None:
    """An older log has the command of a failure only, and a value that it left out cannot be told from a variable."""
    command: str = attempt.get("command", "")
    is_whole = not (command.endswith(" ...") or command.startswith("the Python function ") or "${" in command)
    return command if is_whole and "node" not in attempt else None


def _is_beyond_repair(text: str) -> bool:
    return not all(name.isascii() and name.isidentifier() for name in text.split("\0")[1::2])


def quote(word: str) -> str:
    """Each value that the log left out is taken from the shell into which the command is pasted."""
    pieces = enumerate(word.split("\0"))
    return "".join(f'"${{{piece}?}}"' if n % 2 else _quote_text(piece) for n, piece in pieces if piece) or "''"


def _quote_text(text: str) -> str:
    if text.replace("\n", "").isprintable():
        return shlex.quote(text)
    data = text.encode("utf-8", "surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"


def _wrap(words: list[str]) -> str:
    lines = [""]
    for word in words:
        if lines[-1] and len(lines[-1]) + len(word) > 72:
            lines.append("")
        lines[-1] = f"{lines[-1]} {word}".lstrip(" ")
    return " \\\n  ".join(lines)
