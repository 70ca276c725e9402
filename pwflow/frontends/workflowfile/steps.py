"""Work that goes back and forth between the master's loop and threads, written as one generator.

`result = yield function` calls the function on a thread, and raises here what it raises there.
`yield Wait(start)` holds no thread, and is only for a check.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple, TypeVar

from pwflow.errors import PwflowError, cannot_look
from pwflow.model.frontend import CheckResult, Deferred
from pwflow.remote.files.stamps import is_visible, stamp

_T = TypeVar("_T")
_PAUSE = 0.05
_LAST_WAIT = 1.0


class Wait(NamedTuple):
    start: Callable[[Callable[[], object]], object]
    """As `Deferred.wait`."""


Steps = Generator[Callable[[], Any] | Wait, Any, _T]


def _call(function: Callable[[], Any]) -> tuple[Any, Exception | None]:
    try:
        return function(), None
    except Exception as error:
        return None, error


def as_check(steps: Steps[CheckResult], value: Any = None, error: Exception | None = None) -> CheckResult:
    """Take the steps as far as they go without a thread."""
    try:
        function = steps.throw(error) if error else steps.send(value)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except OSError as problem:
        return cannot_look(problem)
    except PwflowError as problem:
        return problem
    if isinstance(function, Wait):
        return Deferred(lambda: as_check(steps), wait=function.start)
    outcome: list[Any] = []
    return Deferred(lambda: as_check(steps, *outcome), read=lambda: outcome.extend(_call(function)))


def run_now(steps: Steps[_T]) -> _T:
    """Take all the steps on this thread."""
    value, error = None, None
    try:
        while True:
            function = steps.throw(error) if error else steps.send(value)
            assert not isinstance(function, Wait)
            value, error = _call(function)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]


class Arrivals:
    """Lets a thread wait for files that another host has written, before it copies them to the cache or to a URL.

    A shared file system shows a file within `file_wait`. A staged one comes at any time until the master is done.
    """

    def __init__(self, file_wait: float, is_staged: bool) -> None:
        self._file_wait = file_wait
        self._is_staged = is_staged
        self._end = inf

    def await_files(self, stamps: Mapping[str, Sequence[int]]) -> bool:
        """Whether all have come, each with its size and mtime."""
        deadline = inf if self._is_staged else time.monotonic() + self._file_wait
        for path, (size, mtime) in stamps.items():
            while not is_visible(path, size, mtime):
                seen = None if os.path.isdir(path) else stamp(path, -1)
                if (seen and seen[1] > mtime) or time.monotonic() > min(deadline, self._end):
                    return False
                time.sleep(_PAUSE)
        return True

    def master_is_done(self) -> None:
        """It has waited for the run's results itself, so what is still missing was moved or lost."""
        self._end = time.monotonic() + _LAST_WAIT
