"""A failed attempt, in words."""

from __future__ import annotations

import os
import re
import signal

from pwflow.graph.paths import show_name
from pwflow.store.runlog import Event
from pwflow.units import show_duration, show_size

_TAIL_LINES = 15
_STATUSES = {
    126: "a program could not be run",
    127: "a program was not found",
    141: "SIGPIPE: a command wrote to a pipe whose reader had ended, as `head` does. "
    "Commands run with pipefail; if this is meant, start with `set +o pipefail;`",
}


def cause_of(attempt: Event) -> str:
    cause, status, detail = attempt["cause"], attempt.get("status", 0), attempt.get("detail")
    if cause == "timeout":
        return f"it timed out after {show_duration(attempt['timeout'] or 0)}"
    if cause == "memory":
        if detail:
            text = f"it ran out of memory: {detail}"
        elif attempt.get("confirmed"):
            text = "it was killed for using too much memory"
        else:
            text = "it was killed by SIGKILL, most likely for using too much memory"
        return text + (f" (mem={show_size(attempt['mem'])})" if attempt["mem"] else "")
    if cause == "too_long" or (status == 126 and "Argument list too long" in attempt.get("tail", "")):
        return (
            f"the command is over the system's limit of {os.sysconf('SC_ARG_MAX'):,} bytes, or 131,072 in one word; "
            "{input_list} names a file that lists the inputs"
        )
    if cause != "exit" or detail:
        return str(detail or cause)
    if status < 0:
        return f"it was killed by {_signal_name(-status)}" + (
            f" ({_STATUSES[141]})" if status == -signal.SIGPIPE else ""
        )
    meaning = _STATUSES.get(status) or (_signal_name(status - 128) if 128 < status < 160 else None)
    return f"exit status {status}" + (f" ({meaning})" if meaning else "")


def failed_on(attempt: Event) -> str:
    """For a task on several hosts, the one whose part failed."""
    return str(attempt.get("member", attempt["host"]))


def plain_text(printed: str) -> str:
    """What a task printed, as a terminal would leave it, but with nothing that would be obeyed or reorder it."""
    text = re.sub(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)", "", printed)
    if "\r" in text:
        text = "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return re.sub(
        "[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text
    )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def report(failure: Event, attempt: Event | None) -> str:
    """`attempt` is the task's last, if that is what it failed by."""
    verdict = "failed, and is left out as optional" if failure["optional"] else "failed"
    rows = [("declared", failure["place"])]
    if attempt:
        rows.append(("host", failed_on(attempt) + f", attempt {attempt['attempt']}" * (attempt["attempt"] > 1)))
        rows.append(("cause", cause_of(attempt)))
        rows.append(("command", attempt.get("command", "")))
        lines = attempt.get("tail", "").splitlines()[-_TAIL_LINES:]
        rows.append(("output", "\n".join(line if len(line) < 400 else "..." + line[-400:] for line in lines)))
    else:
        rows.append(("cause", failure["cause"] or "it was stopped"))
    body = "".join(f"\n  {label + ':':10}" + text.replace("\n", "\n" + " " * 12) for label, text in rows if text)
    return f"pwflow: {show_name(failure['task'])} {verdict}{body}"
