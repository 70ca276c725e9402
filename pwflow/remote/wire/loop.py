"""The one event loop of each process: descriptors, timers, signals, and slow work on threads.

A turn flushes what was queued for writing, waits, reads, and only then fires timers. So a process that wakes from a
stall of its own has heard the others before it judges them.
"""

from __future__ import annotations

import heapq
import os
import selectors
from functools import partial
from itertools import count
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Generator
    from typing import Any

    Callback = Callable[[], object]
    Steps = Generator[None, None, Any]
else:
    import _signal as signal  # the wrapper raises and catches an error for each handler, which every forked make pays


_THREADS = 4


class Timer:
    __slots__ = ("callback",)

    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self._watched: dict[int, list[Callback | None]] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        """A heap by due time. A serial number settles a tie, so that comparing entries calls no Python code."""
        self._serials = count()
        self._tidy_at = 1024
        self._posted: list[Callback] = []
        self._jobs: Any = None
        self._old_handlers: dict[int, Any] = {}
        self._old_wakeup = -1
        self._wake_read, self._wake_write = os.pipe()
        os.set_blocking(self._wake_write, False)
        self.on_readable(self._wake_read, lambda: os.read(self._wake_read, 4096))
        self.before_waiting: list[Callback] = []

    def on_readable(self, fd: int, callback: Callback | None) -> None:
        """Start, or with None stop, calling back whenever `fd` can be read."""
        self._watch(fd, 0, callback)

    def on_writable(self, fd: int, callback: Callback | None) -> None:
        self._watch(fd, 1, callback)

    def _watch(self, fd: int, side: int, callback: Callback | None) -> None:
        pair = self._watched.pop(fd, None)
        if pair is None:
            pair = [None, None]
        else:
            self._selector.unregister(fd)
        pair[side] = callback
        events = (selectors.EVENT_READ if pair[0] else 0) | (selectors.EVENT_WRITE if pair[1] else 0)
        if events:
            self._watched[fd] = pair
            self._selector.register(fd, events, pair)

    def call_later(self, delay: float, callback: Callback) -> Timer:
        if len(self._timers) > self._tidy_at:
            # Cancelled timers would otherwise stay until they are due.
            self._timers = sorted([entry for entry in self._timers if entry[2].callback])
            self._tidy_at = 1024 + 2 * len(self._timers)
        timer = Timer(callback)
        heapq.heappush(self._timers, (monotonic() + delay, next(self._serials), timer))
        return timer

    def post(self, callback: Callback) -> None:
        """Have the loop call back soon. Any thread may call this."""
        self._posted.append(callback)
        try:
            os.write(self._wake_write, b"\0")
        except OSError:
            pass  # full, so the loop is about to wake anyway; or closed

    def in_thread(self, work: Callable[[], Any], done: Callable[[Any, Exception | None], object]) -> None:
        """Do `work` off the loop, then call `done(result, error)` on it."""
        if self._jobs is None:
            import queue
            import threading

            self._jobs = queue.SimpleQueue()
            for _ in range(_THREADS):
                threading.Thread(target=self._serve_jobs, daemon=True).start()
        self._jobs.put((work, done))

    def _serve_jobs(self) -> None:
        for work, done in iter(self._jobs.get, None):
            try:
                self.post(partial(done, work(), None))
            except Exception as error:
                self.post(partial(done, None, error))

    def on_signal(self, number: int, callback: Callback) -> None:
        """Call back from the loop after the signal. Raises ValueError off the main thread."""
        if not self._old_handlers:
            self._old_wakeup = signal.set_wakeup_fd(self._wake_write, warn_on_full_buffer=False)
        self._old_handlers[number] = signal.signal(number, lambda *_: self._posted.append(callback))

    def turn(self, timeout: float = 60.0) -> None:
        while self.before_waiting:
            self.before_waiting.pop()()
        timers = self._timers
        if self._posted:
            timeout = 0
        elif timers:
            timeout = min(timeout, timers[0][0] - monotonic())
        for key, events in self._selector.select(timeout):
            pair = key.data
            if events & selectors.EVENT_READ and pair[0]:
                pair[0]()
            if events & selectors.EVENT_WRITE and pair[1]:
                pair[1]()
        while self._posted:
            self._posted.pop(0)()
        now = monotonic()
        while self._timers and self._timers[0][0] <= now:
            callback = heapq.heappop(self._timers)[2].callback
            if callback:
                callback()

    def close(self) -> None:
        if self._old_handlers:
            signal.set_wakeup_fd(self._old_wakeup)
        for number, handler in self._old_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self._jobs is not None:
            for _ in range(_THREADS):
                self._jobs.put(None)
        self._selector.close()
        self._watched.clear()  # a channel may still be closed after this
        wake_write, self._wake_write = self._wake_write, -1
        os.close(wake_write)
        os.close(self._wake_read)


class Stepper:
    """Drives one attempt's steps: a generator that yields whenever it has to wait."""

    steps: Steps

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._timers: list[Timer] = []

    def wake(self) -> None:
        """Let the steps check whether they can go on."""
        next(self.steps, None)

    def after(self, delay: float, callback: Callback) -> None:
        self._timers.append(self._loop.call_later(delay, callback))

    def cancel_timers(self) -> None:
        for timer in self._timers:
            timer.cancel()

    def do(self, work: Callable[[], Any], slow: bool = True) -> Steps:
        """A step that returns what `work` does, which runs on a thread if it is `slow`."""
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
        """A step that lasts so long, or until the next `wake`."""
        timer = self._loop.call_later(seconds, self.wake)
        yield
        timer.cancel()
