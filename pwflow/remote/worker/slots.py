"""The orders that a worker holds, and which of them may start. It mirrors the master's books, and does no I/O.

Attempts that ask for the same resources share a *lane*, and each order says how wide its lane may be. What does not
fit waits as a backlog, so that a short task needs no round trip before the next one starts. An order with `after`
waits for that attempt instead: it takes its place if it succeeds, and is dropped otherwise.
"""

from __future__ import annotations

from collections import deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from pwflow.remote.wire.protocol import Message

_PLENTY = 4


class _SlotGroup:
    def __init__(self) -> None:
        self.width = self.running = self.followers = 0
        self.backlog: deque[Message] = deque()


class SlotGroups:
    def __init__(self) -> None:
        self._slot_groups: dict[int, _SlotGroup] = {}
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
        slot_group = self._slot_groups.get(order["slot_group"]) or self._slot_groups.setdefault(
            order["slot_group"], _SlotGroup()
        )
        slot_group.width = order["width"]
        self._unended.add(order["id"])
        if after in self._unended:
            self._followers[order["after"]] = order
            slot_group.followers += 1
        else:
            slot_group.backlog.append(order)

    @property
    def has_startable(self) -> bool:
        return self._startable() is not None

    def _startable(self) -> _SlotGroup | None:
        for slot_group in self._slot_groups.values():
            if slot_group.backlog and slot_group.running < slot_group.width:
                return slot_group
        return None

    def start(self) -> Message:
        slot_group = self._startable()
        assert slot_group
        slot_group.running += 1
        return slot_group.backlog.popleft()

    def end(self, order: Message, succeeded: bool) -> bool:
        """Returns whether the lane still has plenty to do."""
        slot_group = self._slot_groups[order["slot_group"]]
        slot_group.running -= 1
        if not succeeded:
            self._drop(order, slot_group)
        else:
            self._unended.remove(order["id"])
            if order["id"] in self._followers:
                slot_group.backlog.appendleft(self._followers.pop(order["id"]))
                slot_group.followers -= 1
        self._close_if_empty(order["slot_group"])
        return len(slot_group.backlog) + slot_group.followers > _PLENTY * slot_group.width and bool(slot_group.backlog)

    def take_back(self, wanted: set[int] | None) -> list[int]:
        """Remove these orders if they have not started; with None, all that were sent ahead. Returns their ids."""
        taken = []
        waiting = [order for slot_group in self._slot_groups.values() for order in slot_group.backlog] + list(
            self._followers.values()
        )
        for order in waiting:
            if order["id"] in self._unended and ("ahead" in order if wanted is None else order["id"] in wanted):
                slot_group = self._slot_groups[order["slot_group"]]
                if self._followers.pop(order.get("after", 0), None):
                    slot_group.followers -= 1
                else:
                    slot_group.backlog.remove(order)
                self._drop(order, slot_group)
                self._close_if_empty(order["slot_group"])
                taken.append(order["id"])
        return taken

    def _close_if_empty(self, number: int) -> None:
        if not self._slot_groups[number].running and not self._slot_groups[number].backlog:
            del self._slot_groups[number]

    def _drop(self, order: Message | None, slot_group: _SlotGroup) -> None:
        """It has not succeeded, so nothing that follows it will start."""
        while order:
            self._unended.remove(order["id"])
            self._unsuccessful.add(order["id"])
            order = self._followers.pop(order["id"], None)
            slot_group.followers -= order is not None
