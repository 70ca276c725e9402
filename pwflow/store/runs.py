"""Finding and reading run logs. It takes no lock and writes nothing, so it works beside a running master."""

from __future__ import annotations

import json
import os
from collections.abc import Callable

from pwflow.errors import PwflowError
from pwflow.store.folder import FOLDER
from pwflow.store.lock import is_alive, machine_id
from pwflow.store.runlog import VERSION, Event

_RUNS = os.path.join(FOLDER, "runs")
_ENDING = ".jsonl"
_CLOCK_SLACK = 5
_END_SIZE = 1 << 20
_START = b'{"event":"'


def list_runs() -> list[str]:
    """The newest first."""
    try:
        names = os.listdir(_RUNS)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise PwflowError(f"cannot read {_RUNS}: {error.strerror}") from None
    return sorted((name.removesuffix(_ENDING) for name in names if name.endswith(_ENDING)), reverse=True)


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
    if not isinstance(start.get("pid"), int) or last_event(run, "run_ended"):
        return False
    if start.get("machine") != machine_id():
        return True  # there is no telling from here
    import psutil

    try:
        process = psutil.Process(start["pid"])
        return process.status() != psutil.STATUS_ZOMBIE and bool(process.create_time() < start["time"] + _CLOCK_SLACK)
    except psutil.Error:
        return False


def first_event(run: str, kind: str) -> Event | None:
    start = _START + kind.encode() + b'"'
    try:
        with open(path_of(run), "rb") as file:
            event: Event | None = json.loads(next((line for line in file if line.startswith(start)), b"null"))
    except (OSError, ValueError, RecursionError):
        return None
    return event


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
                for line in file:
                    if not line.endswith(b"\n"):
                        break
                    self._offset += len(line)
                    self._lines += 1
                    if not line.startswith(self._unwanted) and not line.isspace():
                        self._pass_on(line, take)
        except OSError as error:
            raise PwflowError(f"cannot read {self.path}: {error.strerror}") from None

    def _pass_on(self, line: bytes, take: Callable[[Event], object]) -> None:
        try:
            event = json.loads(line)
            if event["event"] == "log" and event["format"] != VERSION:
                message = f"this log has format {event['format']!r}, and only {VERSION} is known; use a newer pwflow"
                raise PwflowError(message, (self.path, self._lines))
            take(event)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            self.damaged.append(self._lines)
