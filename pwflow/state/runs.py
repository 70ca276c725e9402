"""Finding and reading run logs. It takes no lock and writes nothing, so it works beside a running master."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from pwflow.errors import PwflowError
from pwflow.remote.wire.protocol import to_json
from pwflow.state.folder import FOLDER
from pwflow.state.lock import is_alive, machine_id
from pwflow.state.runlog import VERSION, Event

_RUNS = os.path.join(FOLDER, "runs")
_ENDING = ".jsonl"
_CLOCK_SLACK = 5
_END_SIZE = 1 << 20
_BATCH_SIZE = 1 << 16
_START = b'{"event":"'
_NO_EVENT = b'{"event":""}'
BAD_VALUE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What a damaged event may raise."""


def list_runs() -> list[str]:
    """The newest first, and then any that someone has given another name."""
    try:
        names = os.listdir(_RUNS)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise PwflowError(f"cannot read {_RUNS}: {error.strerror}") from None
    runs = (name.removesuffix(_ENDING) for name in names if name.endswith(_ENDING) and not name.startswith("."))
    return sorted(runs, key=lambda run: (bool(re.fullmatch(r"\d{8}-\d{6}-\w+", run)), run), reverse=True)


def choose_run(word: str) -> str:
    """By its number in the list, counted from 1, or by the start of its name."""
    runs = list_runs()
    if word.isascii() and word.isdigit() and len(word) < 8:
        found = runs[int(word) - 1 : int(word)] if int(word) else []
    else:
        found = [run for run in runs if word and run.startswith(word)]
    if len(found) != 1:
        problem = f"{len(found)} runs start with '{word}'" if found else f"there is no run '{word}'"
        raise PwflowError(f"{problem}; --runs lists them")
    return found[0]


def path_of(run: str) -> str:
    return os.path.join(_RUNS, run + _ENDING)


def is_going(run: str) -> bool:
    """Whether its master is still there. One that holds no lock, as for a Makefile, names its process in the log."""
    if is_alive(FOLDER, run):
        return True
    start = first_event(run, "run_started") or {}
    if not (isinstance(start.get("pid"), int) and "time" in start) or last_event(run, "run_ended"):
        return False
    if start.get("machine") != machine_id():
        return True  # there is no telling from here
    import psutil

    try:
        process = psutil.Process(start["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and bool(process.create_time() < start["time"] + _CLOCK_SLACK)
    except (psutil.Error, *BAD_VALUE):
        return False


def first_event(run: str, kind: str) -> Event | None:
    start = _START + kind.encode() + b'"'
    try:
        with open(path_of(run), "rb") as file:
            event: Event | None = json.loads(next((line for line in file if line.startswith(start)), b"null"))
    except (OSError, ValueError, RecursionError):
        return None
    return event


def mentions(run: str, names: Iterable[str]) -> bool:
    """Whether a text in its log starts with one of these. It is far quicker than reading the events."""
    starts = [to_json(name)[:-1].encode() for name in names]
    with suppress(OSError), open(path_of(run), "rb") as file:
        while block := file.read(_END_SIZE) + file.readline():
            if any(start in block for start in starts):
                return True
    return False


def last_event(run: str, kind: str) -> Event | None:
    """One of the events that close a log, found without reading the rest."""
    try:
        with open(path_of(run), "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _END_SIZE))
            _, found, rest = file.read().rpartition(b"\n" + _START + kind.encode() + b'"')
        event: Event | None = json.loads(found + rest.partition(b"\n")[0]) if found else None
    except (OSError, ValueError, RecursionError):
        return None
    return event


class LogReader:
    """Each `read` gives the events that were added since the last. A line that is not yet whole waits."""

    def __init__(self, run: str, without: tuple[str, ...] = ()) -> None:
        """Events of the kinds in `without` are not even parsed."""
        self.path = path_of(run)
        self._unwanted = tuple(_START + kind.encode() + b'"' for kind in without)
        self._offset = self._lines = 0
        self.damaged: list[int] = []
        """The numbers of the lines that were passed over."""

    def read(self, take: Callable[[Event], object]) -> None:
        try:
            with open(self.path, "rb") as file:
                file.seek(self._offset)
                while lines := file.readlines(_BATCH_SIZE):
                    is_cut = not lines[-1].endswith(b"\n")
                    self._pass_on(lines[:-1] if is_cut else lines, take)
                    if is_cut:
                        break
        except OSError as error:
            raise PwflowError(f"cannot read {self.path}: {error.strerror}") from None
        if len(self.damaged) == self._lines > 0:
            raise PwflowError(f"{self.path} is not a run log of pwflow; move it away, or choose another with --run")

    def _pass_on(self, lines: list[bytes], take: Callable[[Event], object]) -> None:
        self._offset += sum(map(len, lines))
        events = _parse([_NO_EVENT if line.startswith(self._unwanted) or line.isspace() else line for line in lines])
        for event in events:
            self._lines += 1
            try:
                if event["event"] == "log" and event["format"] != VERSION:
                    message = (
                        f"this log has format {event['format']!r}, and only {VERSION} is known; use a newer pwflow"
                    )
                    raise PwflowError(message, (self.path, self._lines))
                take(event)
            except BAD_VALUE:
                self.damaged.append(self._lines)

    def check_fields(self) -> None:
        """Raises PwflowError at the first impossible value."""

        def check(event: Event) -> None:
            if field := impossible_field(event):
                message = f"this log is damaged: '{field}' has an impossible value; delete the line"
                raise PwflowError(message, (self.path, self._lines))

        self.read(check)


def _parse(lines: list[bytes]) -> list[Any]:
    """None for a line that is not JSON. Parsing many at once takes half as long."""
    with suppress(ValueError, RecursionError):
        events: list[Any] = json.loads(b"[" + b",".join(lines) + b"]")
        if len(events) == len(lines):
            return events
    half = len(lines) // 2
    return _parse(lines[:half]) + _parse(lines[half:]) if half else [None]


# Finds an impossible value in a run log. That is too slow for every read, so it serves to explain a failed one.


_LATEST = 1e11


def _is_text(value: object) -> bool:
    return isinstance(value, str)


def _is_amount(value: object, most: float = 1e24) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < most


def _all(is_fit: Callable[[object], bool]) -> Callable[[object], bool]:
    return lambda value: isinstance(value, list) and all(map(is_fit, value))


_CHECKS: dict[str, Callable[[object], bool]] = {
    "task host member label place reason text tail command action workdir outcome": _is_text,
    "id attempt cores mem cpu_us clock_us peak_mem read written input_bytes local_bytes output_bytes bytes": _is_amount,
    "time seconds": lambda value: _is_amount(value, _LATEST) or isinstance(value, dict),
    "targets arguments outputs hosts": _all(_is_text),
    "ids host_cores": _all(_is_amount),
    "run": lambda value: _is_text(value) or _all(_is_text)(value),
    "cause detail": lambda value: value is None or _is_text(value),
    "env": lambda value: isinstance(value, dict) and all(map(_is_text, value.values())),
    "up_to_date": lambda value: _is_amount(value) or _all(_is_amount)(value),
}
_BY_FIELD = {field: is_fit for fields, is_fit in _CHECKS.items() for field in fields.split()}


def impossible_field(event: Event) -> str | None:
    return next((field for field, value in event.items() if field in _BY_FIELD and not _BY_FIELD[field](value)), None)
