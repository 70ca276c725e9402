"""Drives one attempt's steps: a generator that yields whenever it has to wait."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator
    from typing import Any

    from pwflow.remote.loop import Loop, Timer

    Steps = Generator[None, None, Any]


class Pace:
    steps: Steps

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._timers: list[Timer] = []

    def wake(self) -> None:
        """Makes the steps look again."""
        next(self.steps, None)

    def after(self, delay: float, callback: Callable[[], object]) -> None:
        self._timers.append(self._loop.call_later(delay, callback))

    def cancel_timers(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def do(self, work: Callable[[], Any], slow: bool) -> Steps:
        if not slow:
            return work()
        outcome: list[Any] = []

        def done(value: Any, error: Exception | None) -> None:
            outcome.extend((value, error))
            self.wake()

        self._loop.in_thread(work, done)
        while not outcome:
            yield
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def sleep(self, seconds: float) -> Steps:
        timer = self._loop.call_later(seconds, self.wake)
        yield
        timer.cancel()
