"""A shell command that repeats a logged attempt, with no pwflow in between."""

from __future__ import annotations

import os
import re
import shlex

from pwflow.remote.spawning import THREAD_COUNTS
from pwflow.store.runlog import Event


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
