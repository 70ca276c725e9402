"""Work that goes back and forth between the master's loop and threads, written as one generator.

`result = yield function` calls the function on a thread, and raises here what it raises there.
`yield Wait(start)` holds no thread, and is only for a check.
"""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

from pwflow.errors import PwflowError, cannot_look
from pwflow.model.frontend import CheckResult, Deferred

_T = TypeVar("_T")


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
