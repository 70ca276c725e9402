"""Turns the exception that ended an action into a reply, and prints the user's part of its traceback."""

from __future__ import annotations

import re
import sys

from pwflow.remote.rebuild_functions import carried_lines
from pwflow.remote.shell import CommandError
from pwflow.remote.unpacking import UnpackingError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

_LONGEST_CAUSE = 600
# What pickle says, from one version of Python to the next, of a class that did not travel with the action.
_LEFT_BEHIND = (
    r"Can't get attribute '(\w+)[\w.]*' on <module '__(?:workflow|main)__'"
    r"|module '__(?:workflow|main)__' has no attribute '(\w+)'|No module named '__workflow__'"
)


def report(error: BaseException) -> dict[str, Any]:
    if isinstance(error, SystemExit):
        return _exit(error.code)
    try:
        _print_traceback(error)
    except Exception:
        pass  # out of memory, or nobody reads; the reply still names the cause
    if isinstance(error, CommandError):
        return _failure(error.status, str(error), memory=error.status == 137)
    if isinstance(error, UnpackingError):
        return _failure(1, str(error))
    try:
        cause = str(error).strip()
    except Exception:
        cause = ""
    found = re.match(_LEFT_BEHIND, cause)
    if found:
        missing = found[1] or found[2] or "the class"
        cause += (
            "; an action gets only those of the Workflowfile's classes that it names, "
            f"so name {missing} in this action, or move it to a module"
        )
    name = type(error).__name__
    return _failure(1, f"{name}: {cause}" if cause else name, memory=isinstance(error, MemoryError))


def _exit(code: object) -> dict[str, Any]:
    if code is None or code == 0:
        return {"status": 0}
    if isinstance(code, int):
        return _failure(code % 256 or 1, f"the action called sys.exit({code})")
    print(code, file=sys.stderr)
    return _failure(1, f"SystemExit: {code}")


def _failure(status: int, cause: str, memory: bool = False) -> dict[str, Any]:
    line = cause.partition("\n")[0][:_LONGEST_CAUSE]
    return {"status": status, "error": line if line == cause else line + "...", "memory": memory}


def _print_traceback(error: BaseException) -> None:
    import traceback

    pending: list[Any] = [error]
    seen = set()
    while pending:
        each = pending.pop()
        if isinstance(each, BaseException) and id(each) not in seen:
            seen.add(id(each))
            each.__traceback__ = _users_frames(each.__traceback__)
            grouped = getattr(each, "exceptions", ())
            pending += [each.__cause__, each.__context__, *(grouped if isinstance(grouped, tuple) else ())]
    _register_source()
    traceback.print_exception(type(error), error, error.__traceback__)


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while entry:
        package = str(entry.tb_frame.f_globals.get("__name__")).partition(".")[0]
        if package != "pwflow" and (kept or package not in ("asyncio", "importlib")):
            kept.append(entry)
        entry = entry.tb_next
    for each in reversed(kept):
        each.tb_next, entry = entry, each
    return entry


def _register_source() -> None:
    import linecache

    for file, carried in carried_lines.items():
        lines = list(linecache.getlines(file))
        lines += ["\n"] * (max(carried) - len(lines))
        for number, text in carried.items():
            lines[number - 1] = text + "\n"
        linecache.cache[file] = (0, None, lines, file)
