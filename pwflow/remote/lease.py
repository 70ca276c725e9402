"""A worker's leave to act. It lasts a few beats from the *sending* of a beat that the master has echoed.

So an echo that was held up on its way extends nothing, and the master, which counts from when it *received* that
beat, always waits longer than the lease. No two clocks have to agree.
"""

from __future__ import annotations

from time import monotonic

from pwflow.remote.protocol import LEASE_BEATS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from pwflow.remote.protocol import Message


class Lease:
    def __init__(self, heartbeat: float, send: Callable[[Message], object]) -> None:
        self._length = LEASE_BEATS * heartbeat
        self._send = send
        self._last_sent = self._last_echoed = self.until = monotonic()
        self._lapsed_for = 0.0

    @property
    def is_held(self) -> bool:
        return monotonic() < self.until

    def beat(self) -> None:
        self._last_sent = monotonic()
        self._send({"op": "beat", "at": self._last_sent})

    def echoed(self, sent_at: float) -> None:
        now = monotonic()
        if sent_at + self._length > now:
            self._lapsed_for += max(0.0, now - self.until)
            self._last_echoed = sent_at
            self.until = sent_at + self._length
        elif sent_at == self._last_sent:
            self.beat()

    def working_time(self) -> float:
        """A clock that stands still while tasks are paused."""
        return min(monotonic(), self.until) - self._lapsed_for

    def held(self) -> Iterator[None]:
        """Yields until the lease is held."""
        while monotonic() >= self.until:
            yield

    def renewed(self) -> Iterator[None]:
        """Yields until the master has answered anew: the clock of a host that was frozen may have stood still."""
        self.beat()
        asked = self._last_sent
        while self._last_echoed < asked or not self.is_held:
            yield
