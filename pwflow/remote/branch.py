"""A branch launches workers and carries their lines. One lives in the master, and one on each gateway.

Logins overlap up to a cap, time out, and are tried again while a busy server turns them away.
"""

from __future__ import annotations

import os
from collections import deque

from pwflow.remote.link import Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.loop import Loop, Timer

_TURNED_AWAY = ("exchange_identification", "Connection reset", "Connection closed by", "protocol banner")
_TRIES = 12
_SLOW_LOGIN = 5.0
_MIN_LAUNCHES = 8


class _Launch:
    def __init__(self, number: int, argv: list[str], payload: bytes | None, greeting: bytes) -> None:
        self.number = number
        self.argv = argv
        self.payload = payload
        self.greeting = greeting
        self.link: Link | None = None
        self.answered = False
        self.tries = 0
        self.timers: list[Timer] = []


class Branch:
    """Each launch is known by its number, and ends with exactly one call of `on_end(number, cause)`."""

    def __init__(
        self,
        loop: Loop,
        launches: int,
        timeout: float,
        on_line: Callable[[int, bytes], object],
        on_end: Callable[[int, str], object],
    ) -> None:
        self._loop = loop
        self._cap = launches
        self._timeout = timeout
        self._on_line = on_line
        self._on_end = on_end
        self._waiting: deque[_Launch] = deque()
        self._logging_in: set[int] = set()
        self.open: dict[int, _Launch] = {}

    def launch(self, number: int, argv: list[str], payload: bytes | None, greeting: bytes) -> None:
        self.open[number] = launch = _Launch(number, argv, payload, greeting)
        self._waiting.append(launch)
        self._loop.post(self._start_waiting)

    def send(self, number: int, data: bytes) -> None:
        launch = self.open.get(number)
        if launch and launch.link:
            launch.link.send(data)

    def backlog(self, number: int) -> int:
        launch = self.open.get(number)
        return launch.link.backlog if launch and launch.link else 0

    def pause(self, number: int, paused: bool) -> None:
        launch = self.open.get(number)
        if launch and launch.link:
            launch.link.pause(paused)

    def drop(self, number: int, cause: str) -> None:
        launch = self.open.get(number)
        if launch:
            launch.tries = _TRIES
            if launch.link:
                launch.link.drop(cause)
            else:
                self._ended(launch, cause)

    def _start_waiting(self) -> None:
        while self._waiting and len(self._logging_in) < self._cap:
            launch = self._waiting.popleft()
            if launch.number in self.open:
                self._logging_in.add(launch.number)
                self._start(launch)

    def _start(self, launch: _Launch) -> None:
        launch.tries += 1
        try:
            launch.link = Link(
                self._loop,
                launch.argv,
                launch.payload,
                launch.greeting,
                lambda line: self._heard(launch, line),
                lambda cause: self._ended(launch, cause),
            )
        except OSError as error:
            self._ended(launch, f"cannot run {launch.argv[0]}: {error.strerror}")
            return
        late = f"no answer within {self._timeout:g} s"
        launch.timers = [
            self._loop.call_later(self._timeout, lambda: self.drop(launch.number, late)),
            # Hosts that never answer must not keep the others waiting for their turn.
            self._loop.call_later(_SLOW_LOGIN, lambda: self._make_room(launch)),
        ]

    def _make_room(self, launch: _Launch) -> None:
        self._logging_in.discard(launch.number)
        if self._waiting:
            self._loop.post(self._start_waiting)

    def _heard(self, launch: _Launch, line: bytes) -> None:
        if not launch.answered:
            launch.answered = True
            for timer in launch.timers:
                timer.cancel()
            self._make_room(launch)
        self._on_line(launch.number, line)

    def _ended(self, launch: _Launch, cause: str) -> None:
        launch.link = None
        for timer in launch.timers:
            timer.cancel()
        if not launch.answered and launch.tries < _TRIES and any(sign in cause for sign in _TURNED_AWAY):
            if self._cap > _MIN_LAUNCHES:
                self._cap -= 1
            pause = min(0.1 * 1.5**launch.tries, 2.0) * (0.5 + os.urandom(1)[0] / 255)
            launch.timers = [self._loop.call_later(pause, lambda: self._start(launch))]
            return
        del self.open[launch.number]
        self._make_room(launch)
        self._on_end(launch.number, cause)
