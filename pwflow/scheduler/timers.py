"""What waits for a time to come: hosts that are to be tried again, and tasks that a lost attempt may still write."""

from __future__ import annotations

from math import inf
from typing import Generic, TypeVar

from pwflow.scheduler.messages import Action, Connect, HostLost
from pwflow.scheduler.state import LEAVING, LOST, RETIRED, STARTING, UNUSED, Host, Node

# Things that each wait for a time to come.


T = TypeVar("T")


class Timetable(Generic[T]):
    def __init__(self) -> None:
        self.times: dict[T, float] = {}
        self.earliest = inf

    def add(self, item: T, when: float) -> None:
        self.discard(item)
        self.times[item] = when
        self.earliest = min(self.earliest, when)

    def discard(self, item: T) -> None:
        if item in self.times:
            self.take([item])

    def take(self, items: list[T]) -> list[T]:
        if items:
            for item in items:
                del self.times[item]
            self.earliest = min(self.times.values(), default=inf)
        return items

    def take_due(self, now: float) -> list[T]:
        return self.take([item for item, when in self.times.items() if when <= now])


_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 300.0


class Fences(Timetable[Node]):
    """A task stays fenced until its last host is swept, or the lease there has surely run out."""

    def __init__(self) -> None:
        super().__init__()
        self._hosts: dict[Node, Host | None] = {}

    def put_up(self, node: Node, host: Host | None, until: float) -> None:
        self._hosts[node] = host
        self.add(node, until)

    def take_swept(self, host: Host) -> list[Node]:
        return self.take([node for node in self.times if self._hosts[node] is host])


class Logins(Timetable[Host]):
    def __init__(self, hosts: list[Host], actions: list[Action]) -> None:
        super().__init__()
        self._actions = actions
        self._unused = {
            True: [host for host in hosts if host.is_local],
            False: [host for host in hosts if not host.only_local_tasks],
        }

    def needed(self, local: bool) -> None:
        """No host is reached before there is work for it, so a run with nothing to do costs no login."""
        for host in self._unused.pop(local, ()):
            if host.state == UNUSED:
                self._connect(host)

    def lost(self, event: HostLost) -> None:
        host = event.host
        host.failed_logins += host.state == STARTING
        for_good = event.for_good or host.state == LEAVING
        if host.state == RETIRED:
            host.is_given_up = True
        else:
            host.state = LOST
            if for_good:
                self.discard(host)
                host.is_given_up = True
            else:
                self.add(host, event.now + min(_FIRST_PAUSE * 2 ** min(host.losses, 20), _LONGEST_PAUSE))
        host.losses += 1

    def try_again(self, now: float) -> None:
        for host in self.take_due(now):
            self._connect(host)

    def _connect(self, host: Host) -> None:
        host.state = STARTING
        self._actions.append(Connect(host))
