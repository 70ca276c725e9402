"""Finds and reads run logs. It takes no lock and writes nothing, so it works beside a running master.

Events are handed on unchecked. One whose reader raises BAD_VALUE on it counts as a damaged line, and is passed over.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from pwflow.errors import PwflowError
from pwflow.remote.wire.protocol import to_json
from pwflow.state import FOLDER, LINGER, RECEIPT
from pwflow.state.lock import is_alive, locked_runs
from pwflow.state.runlog import VERSION
from pwflow.state.user_folder import project_logs

if TYPE_CHECKING:
    from pwflow.state.events import Emit, LogEvent, RunEndedEvent, RunStartedEvent
    from pwflow.state.lingering import LingeringWorker

_RUNS = os.path.join(FOLDER, "runs")
_ENDING = ".jsonl"
_END_SIZE = 1 << 20
_BATCH_SIZE = 1 << 16
_NO_EVENT = b'{"event":""}'
BAD_VALUE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)  # what a damaged event may raise


def list_runs() -> list[str]:
    """The runs that have a log, newest first. Logs that someone has given another name come last."""
    names = []
    for folder in (_RUNS, f"{project_logs()}/runs"):
        try:
            names += os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            raise PwflowError(f"cannot read {folder}: {error.strerror}") from None
    runs = {name.removesuffix(_ENDING) for name in names if name.endswith(_ENDING) and not name.startswith(".")}
    return sorted(runs, key=lambda run: (bool(re.fullmatch(r"\d{8}-\d{6}-\w+", run)), run), reverse=True)


def choose_run(word: str) -> str:
    """The run that `word` names: by its number in the list, counted from 1, or by the start of its name."""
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
    path = os.path.join(_RUNS, run + _ENDING)
    of_a_make = f"{project_logs()}/runs/{run}{_ENDING}"
    return of_a_make if os.path.exists(of_a_make) else path


def folder_of(run: str) -> str:
    """Where the run keeps its lock: beside the folder of its log, except for a make on a cluster."""
    return FOLDER if os.path.exists(RECEIPT.format(run)) else os.path.dirname(os.path.dirname(path_of(run)))


def is_going(run: str) -> bool:
    """Whether the run's master is alive. A silent one gets no benefit of the doubt if its workers have missed it."""
    folder = folder_of(run)
    return is_alive(folder, run) and (
        is_alive(folder, run, slack=0) or not any(worker.has_missed_master for worker in workers_of(run))
    )


def workers_of(run: str | None) -> list[LingeringWorker]:
    """The workers that may outlive the master of this run, or of any."""
    if not os.path.exists(LINGER):
        return []
    from pwflow.state.lingering import LingeringWorker, granted

    return list(map(LingeringWorker, granted(run)))


def going_runs() -> list[str]:
    """The runs whose masters are alive, newest first."""
    locked = sorted(locked_runs(FOLDER) + locked_runs(project_logs()), reverse=True)
    return [run for run in locked if is_going(run) and os.path.exists(path_of(run))]


def has_orphaned_recipes() -> bool:
    """Whether a detached make has died, and its recipes may still be running or have results to give."""
    from pwflow.state.lingering import granted, run_of

    runs = set(map(run_of, granted()))
    return any(os.path.exists(RECEIPT.format(run)) and not is_going(run) for run in runs)


def last_to_end(runs: list[str]) -> str:
    """Of runs that have shared the folder, that need not be the last to start."""

    def last_written(run: str) -> float:
        try:
            return os.path.getmtime(path_of(run))
        except OSError:
            return 0.0

    return max(runs, key=last_written)


def start_of(run: str) -> RunStartedEvent | None:
    return cast("RunStartedEvent | None", _first_event(run, "run_started"))


def end_of(run: str) -> RunEndedEvent | None:
    return cast("RunEndedEvent | None", _last_event(run, "run_ended"))


def signal_of(run: str) -> int | None:
    """The signal that first interrupted the run."""
    number = (_first_event(run, "interrupted") or {}).get("signal")
    return number if isinstance(number, int) else None


def has_event(run: str, kind: str) -> bool:
    return _first_event(run, kind) is not None


def rule_times_of(run: str) -> dict[str, float]:
    """The mean seconds of each rule, by its label. It is empty for a run that has not ended."""
    seconds = (_last_event(run, "rule_times") or {}).get("seconds")
    means = seconds.items() if isinstance(seconds, dict) else ()
    return {label: mean for label, mean in means if isinstance(mean, int | float)}


def _line_start(kind: str) -> bytes:
    return b'{"event":"%s"' % kind.encode()


def _first_event(run: str, kind: str) -> Any:
    start = _line_start(kind)
    with suppress(OSError, ValueError, RecursionError), open(path_of(run), "rb") as file:
        return json.loads(next((line for line in file if line.startswith(start)), b"null"))
    return None


def _last_event(run: str, kind: str) -> Any:
    """One of the events that close a log, found without reading the rest."""
    with suppress(OSError, ValueError, RecursionError), open(path_of(run), "rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _END_SIZE))
        _, found, rest = file.read().rpartition(b"\n" + _line_start(kind))
        return json.loads(found + rest.partition(b"\n")[0]) if found else None
    return None


def mentions(run: str, names: Iterable[str]) -> bool:
    """Whether a string in the run's log starts with one of the names. This is far quicker than parsing the log."""
    starts = [to_json(name)[:-1].encode() for name in names]
    with suppress(OSError), open(path_of(run), "rb") as file:
        while block := file.read(_END_SIZE) + file.readline():
            if any(start in block for start in starts):
                return True
    return False


class LogReader:
    """Each `read` gives the events that were added since the last. A line that is not yet whole waits."""

    def __init__(self, run: str, without: tuple[str, ...] = ()) -> None:
        """Events of the kinds in `without` are not even parsed."""
        self._run, self.path = run, path_of(run)
        self._unwanted = tuple(map(_line_start, without))
        self._offset = self._lines = 0
        self.damaged: list[int] = []  # the numbers of the lines that were passed over

    def read(self, take: Emit) -> None:
        try:
            with open(path_of(self._run), "rb") as file:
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

    def _pass_on(self, lines: list[bytes], take: Emit) -> None:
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
        """Raises PwflowError at the first impossible value. This is slow, so it only explains why a view has failed."""
        from pwflow.state.events import impossible_field

        def check(event: LogEvent) -> None:
            if field := impossible_field(event):
                message = f"this log is damaged: '{field}' has an impossible value; delete the line"
                raise PwflowError(message, (self.path, self._lines))

        self.read(check)


def _parse(lines: list[bytes]) -> list[Any]:
    """Each line's value, or None if it is not JSON. Parsing many lines at once takes half as long."""
    with suppress(ValueError, RecursionError):
        events: list[Any] = json.loads(b"[" + b",".join(lines) + b"]")
        if len(events) == len(lines):
            return events
    half = len(lines) // 2
    return _parse(lines[:half]) + _parse(lines[half:]) if half else [None]
