"""The orders that a worker holds, and which of them may start. It mirrors the master's books, and does no I/O.

Attempts that ask for the same resources share a *lane*, and each order says how wide its lane may be. What does not
fit waits as a backlog, so that a short task needs no round trip before the next one starts. An order with `after`
waits for that attempt instead: it takes its place if it succeeds, and is dropped otherwise.
"""

from __future__ import annotations

from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.protocol import Message

_PLENTY = 4


class _Lane:
    def __init__(self) -> None:
        self.width = self.running = self.followers = 0
        self.backlog: deque[Message] = deque()


class Lanes:
    def __init__(self) -> None:
        self._lanes: dict[int, _Lane] = {}
        self._followers: dict[int, Message] = {}
        """By the id of the attempt that they wait for."""
        self._unended: set[int] = set()
        self._unsuccessful: set[int] = set()
        """For a follower that crosses the result of its attempt on the way."""

    def add(self, order: Message) -> None:
        after = order.get("after")
        if after in self._unsuccessful:
            self._unsuccessful.add(order["id"])
            return
        lane = self._lanes.get(order["lane"]) or self._lanes.setdefault(order["lane"], _Lane())
        lane.width = order["width"]
        self._unended.add(order["id"])
        if after in self._unended:
            self._followers[order["after"]] = order
            lane.followers += 1
        else:
            lane.backlog.append(order)

    @property
    def has_startable(self) -> bool:
        return self._startable() is not None

    def _startable(self) -> _Lane | None:
        for lane in self._lanes.values():
            if lane.backlog and lane.running < lane.width:
                return lane
        return None

    def start(self) -> Message:
        lane = self._startable()
        assert lane
        lane.running += 1
        return lane.backlog.popleft()

    def end(self, order: Message, succeeded: bool) -> bool:
        """Returns whether the lane still has plenty to do."""
        lane = self._lanes[order["lane"]]
        lane.running -= 1
        if not succeeded:
            self._drop(order, lane)
        else:
            self._unended.remove(order["id"])
            if order["id"] in self._followers:
                lane.backlog.appendleft(self._followers.pop(order["id"]))
                lane.followers -= 1
        self._close_if_empty(order["lane"])
        return len(lane.backlog) + lane.followers > _PLENTY * lane.width and bool(lane.backlog)

    def take_back(self, wanted: set[int] | None) -> list[int]:
        """Remove these orders if they have not started; with None, all that were sent ahead. Returns their ids."""
        taken = []
        waiting = [order for lane in self._lanes.values() for order in lane.backlog] + list(self._followers.values())
        for order in waiting:
            if order["id"] in self._unended and ("ahead" in order if wanted is None else order["id"] in wanted):
                lane = self._lanes[order["lane"]]
                if self._followers.pop(order.get("after", 0), None):
                    lane.followers -= 1
                else:
                    lane.backlog.remove(order)
                self._drop(order, lane)
                self._close_if_empty(order["lane"])
                taken.append(order["id"])
        return taken

    def _close_if_empty(self, number: int) -> None:
        if not self._lanes[number].running and not self._lanes[number].backlog:
            del self._lanes[number]

    def _drop(self, order: Message | None, lane: _Lane) -> None:
        """It has not succeeded, so nothing that follows it will start."""
        while order:
            self._unended.remove(order["id"])
            self._unsuccessful.add(order["id"])
            order = self._followers.pop(order["id"], None)
            lane.followers -= order is not None
