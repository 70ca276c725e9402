"""Puts failures into words, and groups those that are alike. Text from a task never reaches a terminal as it is."""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pwflow.config.units import count, show_duration, show_size
from pwflow.model.paths import show_first, show_name

if TYPE_CHECKING:
    from pwflow.state import events

_TAIL_LINES = 15
_MOST_GROUPS_PER_CAUSE = 5
_MOST_EXAMPLES = 3
_MAKE_ERROR_LINE = r"\S+: \*\*\* \[.*\] Error \d+"  # the line that make adds after what a failed recipe printed
_PARTICULAR = r"""\S*[\d/]\S*|'[^']*'|"[^"]*\""""
_CONTROLS = "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
_STATUSES = {
    126: "a program could not be run",
    127: "a program was not found",
    141: "SIGPIPE: a command wrote to a pipe whose reader had ended, as `head` does. "
    "Commands run with pipefail; if this is meant, start with `set +o pipefail;`",
}


def cause_of(attempt: events.FailureFields) -> str:
    cause, status, detail = attempt["cause"], attempt.get("status") or 0, attempt.get("detail")
    if cause == "timeout":
        return f"it timed out after {show_duration(attempt['timeout'] or 0)}"
    if cause == "memory":
        if detail:
            text = f"it ran out of memory: {detail}"
        elif attempt.get("confirmed"):
            text = "it was killed for using too much memory"
        else:
            text = "it was killed by SIGKILL, most likely for using too much memory"
        return text + (f" (mem={show_size(attempt['mem'])})" if attempt.get("mem") else "")
    if cause == "too_long" or (status == 126 and "Argument list too long" in attempt.get("tail", "")):
        return (
            f"the command is over the system's limit of {os.sysconf('SC_ARG_MAX'):,} bytes, or 131,072 in one word; "
            "{input_list} names a file that lists the inputs"
        )
    if cause != "exit" or detail:
        return str(detail or cause)
    if status < 0:
        return f"it was killed by {_signal_name(-status)}" + f" ({_STATUSES[141]})" * (status == -signal.SIGPIPE)
    meaning = _STATUSES.get(status) or (_signal_name(status - 128) if 128 < status < 160 else None)
    return f"exit status {status}" + (f" ({meaning})" if meaning else "")


def failed_on(attempt: events.AttemptEndedEvent) -> str:
    """The attempt's host or, for a task on several hosts, the one whose part failed."""
    return attempt.get("member", attempt["host"])


def plain_text(printed: str) -> str:
    """What a task printed, as a terminal would leave it, but with nothing that would be obeyed or reorder it."""
    text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)", "", printed)
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return re.sub(_CONTROLS, "\N{REPLACEMENT CHARACTER}", text)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def report(failure: events.TaskFailedEvent, attempt: events.AttemptEndedEvent | None, rule: str = "") -> str:
    """The full account of a failed task. `attempt` is the task's last, if that is what it failed by."""
    verdict = "failed, and is left out as optional" if failure["optional"] else "failed"
    rows = [("rule", rule), ("declared", failure["place"])]
    if attempt:
        rows.append(("host", failed_on(attempt) + f", attempt {attempt['attempt']}" * (attempt["attempt"] > 1)))
        rows.append(("cause", cause_of(attempt)))
        rows.append(("command", attempt.get("command", "")))
        rows.append(("log", show_name(attempt["log"]) if "log" in attempt else ""))
        lines = attempt.get("tail", "").splitlines()[-_TAIL_LINES:]
        rows.append(("output", "\n".join(line if len(line) < 400 else "..." + line[-400:] for line in lines)))
    else:
        rows.append(("cause", failure["cause"] or "it was stopped"))
    body = [labelled(label, text) for label, text in rows if text]
    return "\n".join([f"pwflow: {show_name(failure['task'])} {verdict}", *body])


def labelled(label: str, text: str) -> str:
    return f"  {label + ':':10}" + text.replace("\n", "\n" + " " * 12)


class FailureGroup:
    """Failures that are alike: from one line of the workflow, for one cause, and with the same last line."""

    def __init__(
        self, failure: events.TaskFailedEvent, cause: str, last_line: str, attempt: events.AttemptEndedEvent | None
    ) -> None:
        self.place, self.optional = failure["place"], failure["optional"]
        self.cause = cause
        self.last_line = last_line
        self.attempt = attempt  # the first task's last
        self.tasks: list[str] = []
        self.hosts: Counter[str] = Counter()


class FailureGroups:
    """Sorts a run's failed tasks into groups. It has to be told of each attempt's end before the task's failure."""

    def __init__(self) -> None:
        self._last_attempt: dict[str, events.AttemptEndedEvent] = {}
        self._groups: dict[tuple[object, ...], dict[str | None, FailureGroup]] = {}

    def note_attempt(self, ended: events.AttemptEndedEvent) -> None:
        if ended["cause"] not in ("ok", "lost", "cancelled") and not ended["again"]:
            self._last_attempt[ended["task"]] = ended

    def add(self, failure: events.TaskFailedEvent) -> tuple[FailureGroup, events.AttemptEndedEvent | None]:
        """Returns the failure's group, and the attempt that it failed by."""
        task = failure["task"]
        attempt = self._last_attempt.pop(task, None)
        cause = cause_of(attempt) if attempt else failure["cause"] or "it was stopped"
        line = _last_line(attempt.get("tail", "")) if attempt else ""
        kind = attempt and (attempt["cause"], attempt.get("status"))
        alike = self._groups.setdefault((failure["place"], failure["optional"], kind), {})
        key: str | None = _likeness(f"{cause}\n{line}", task)
        if key not in alike and len(alike) >= _MOST_GROUPS_PER_CAUSE:
            key, line = None, "(various)"
        group = alike[key] = alike.get(key) or FailureGroup(failure, cause, line, attempt)
        group.tasks.append(task)
        if attempt:
            group.hosts[failed_on(attempt)] += 1
        return group, attempt

    def largest_first(self) -> list[FailureGroup]:
        groups = [group for alike in self._groups.values() for group in alike.values()]
        return sorted(groups, key=lambda group: (group.optional, -len(group.tasks)))

    def lines(self, most: int, name_hosts: bool) -> Iterator[str]:
        groups = self.largest_first()
        for group in groups[:most]:
            size = count(len(group.tasks), "optional task" if group.optional else "task")
            is_on_one_host = len(group.hosts) == 1 and len(group.tasks) > 1
            where = f", all on {next(iter(group.hosts))}" if name_hosts and is_on_one_host else ""
            yield f"{size} from {show_name(group.place)}{where}: {one_line(group.cause)}"
            if group.last_line:
                yield f"  > {group.last_line}"
            log = f" (see {show_name(group.attempt['log'])})" if group.attempt and "log" in group.attempt else ""
            yield f"  {show_first(group.tasks, _MOST_EXAMPLES)}{log}"
        if rest := groups[most:]:
            yield f"and {count(sum(len(group.tasks) for group in rest), 'task')} in {count(len(rest), 'more group')}"


def one_line(text: str) -> str:
    text = " ".join(plain_text(text).split())
    return text if len(text) <= 200 else text[:197] + "..."


def _last_line(tail: str) -> str:
    before, _, last = plain_text(tail).rstrip().rpartition("\n")
    return one_line(before.rstrip().rpartition("\n")[2] if re.fullmatch(_MAKE_ERROR_LINE, last) else last)


def _likeness(text: str, task: str) -> str:
    """The text without numbers, paths, quotations and the words of the task's own name."""
    own = set(re.findall(r"[^\W_]+", task))
    return " ".join("#" if word in own else word for word in re.findall(r"[^\W_]+|#", re.sub(_PARTICULAR, "#", text)))


def quote(word: str) -> str:
    """Quotes a logged word for bash. Each masked value is taken from the shell into which the word is pasted."""
    pieces = enumerate(word.split("\0"))
    return "".join(f'"${{{piece}?}}"' if n % 2 else _quote_text(piece) for n, piece in pieces if piece) or "''"


def _quote_text(text: str) -> str:
    if text.replace("\n", "").isprintable():
        return shlex.quote(text)
    data = text.encode("utf-8", "surrogateescape")
    return "$'" + "".join(chr(b) if 32 <= b < 127 and b not in b"'\\" else f"\\x{b:02x}" for b in data) + "'"
