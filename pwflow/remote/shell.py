"""`sh`: run a command from Python, and fail the task if the command fails."""

from __future__ import annotations

import errno
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from typing import Any

    CommandLike = str | os.PathLike[str] | Sequence[object]


_BASH = ["bash", "-e", "-o", "pipefail"]
_LONGEST_ARGUMENT = 100_000  # Linux refuses a single argument of 128 KiB
_LONGEST_SHOWN = 200
_MEANINGS = {
    126: "a program could not be executed; check its permissions",
    127: "a program was not found; check its name, and PATH on this host",
    137: "killed by SIGKILL, often for lack of memory",
    139: "a segmentation fault",
    141: "a program wrote to a pipe whose reader, such as `head`, had finished; "
    "if that is meant, start the command with `set +o pipefail;`",
}


class CommandError(Exception):
    """A command failed. `status` is as a shell gives it, and `output` is what was captured."""

    def __init__(self, command: str, status: int, output: str = "", cause: str = "") -> None:
        super().__init__(command, status, output, cause)
        self.command = command
        self.status = status
        self.output = output
        self._cause = cause or _MEANINGS.get(status) or (f"signal {status - 128}" if 128 < status < 160 else "")

    def __str__(self) -> str:
        shown = " ".join(self.command.split())
        if len(shown) > _LONGEST_SHOWN:
            shown = shown[:_LONGEST_SHOWN] + "..."
        return f"`{shown}` failed with status {self.status}" + (f" ({self._cause})" if self._cause else "")


def sh(command: CommandLike, capture: bool = False) -> str:
    """Run a string under `bash -e -o pipefail`, or a list of arguments directly. Raise CommandError if it fails.

    With `capture`, return its standard output, with the last newline still on. Otherwise return "".
    """
    if isinstance(command, str):
        if "<(" in command or ">(" in command:
            return _run_with_substitutions(command, capture)
        return _run_script(command, command, capture)
    import shlex

    arguments = list(_words(command))
    if not arguments:
        raise ValueError("sh was given an empty list")
    return _run(arguments, shlex.join(arguments), capture)


def _words(item: Any) -> Iterator[str]:
    if isinstance(item, (list, tuple)):
        for each in item:
            yield from _words(each)
    elif isinstance(item, (str, bytes, os.PathLike)):
        yield os.fsdecode(item)
    elif hasattr(item, "__float__"):
        yield str(item)
    else:
        raise TypeError(f"sh takes strings, paths, numbers and lists of them, not {item!r}")


def _run_with_substitutions(script: str, capture: bool) -> str:
    import time

    from pwflow.remote.substitutions import Substitutions

    substitutions = Substitutions(script)
    output = ""
    try:
        try:
            output = _run_script(substitutions.script, script, capture)
        except CommandError as error:
            if not substitutions.failure():
                raise
            output = error.output
        while not substitutions.failure() and substitutions.is_reading():
            time.sleep(0.01)
        if failure := substitutions.failure():
            raise CommandError(script, failure[0], output, cause=failure[1])
        return output
    finally:
        os.remove(substitutions.notes)


def _run_script(script: str, shown: str, capture: bool) -> str:
    sys.audit("pwflow.sh", shown)
    encoded = os.fsencode(script)
    if len(encoded) <= _LONGEST_ARGUMENT:
        return _run(_BASH + ["-c", "--", script], shown, capture)
    import tempfile

    with tempfile.NamedTemporaryFile(prefix="pwflow-", suffix=".sh") as file:
        file.write(encoded)
        file.flush()
        return _run(_BASH + [file.name], shown, capture)


def _run(arguments: list[str], shown: str, capture: bool) -> str:
    import subprocess

    # What was printed before the command comes out before it.
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", True):
            stream.flush()
    try:
        done = subprocess.run(arguments, stdout=subprocess.PIPE if capture else None)
    except OSError as error:
        if error.errno == errno.ENOENT:
            raise CommandError(shown, 127, cause=f"{arguments[0]} was not found; check PATH on this host") from None
        advice = "; write the paths to a file instead" if error.errno == errno.E2BIG else ""
        raise CommandError(shown, 126, cause=f"{error.strerror}{advice}") from None
    output = done.stdout.decode("utf-8", "surrogateescape") if capture else ""
    if done.returncode:
        raise CommandError(shown, done.returncode if done.returncode > 0 else 128 - done.returncode, output)
    return output
