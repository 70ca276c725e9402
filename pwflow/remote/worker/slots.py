"""The attempts that a worker has been sent, and which of them may start. It mirrors the scheduler, and does no I/O.

Attempts that ask for the same resources share a group of slots, whose width the master sets. What does not fit waits in
the group's backlog, so that a short task needs no round trip before the next one starts. A *follower* waits for one
particular attempt instead: it takes that attempt's slot if it succeeds, and is dropped otherwise.
"""

from __future__ import annotations

from collections import defaultdict, deque

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Container

    from pwflow.remote.wire.messages import RunTask

_PLENTY = 4  # a group has plenty to do while more than this many attempts wait for each slot


class _Group:
    def __init__(self) -> None:
        self.width = self.running = self.followers = 0
        self.backlog: deque[RunTask] = deque()

    def start(self) -> RunTask:
        self.running += 1
        return self.backlog.popleft()


class SlotGroups:
    def __init__(self) -> None:
        self._groups: dict[int, _Group] = defaultdict(_Group)
        self._followers: dict[int, RunTask] = {}  # by the id of the attempt that each waits for
        self._unended: set[int] = set()
        self._unsuccessful: set[int] = set()
        """Kept for a follower that was sent before the master had the result of the attempt that it follows."""

    def add(self, task: RunTask) -> None:
        slot = task["slot"]
        after = slot.get("after")
        if after in self._unsuccessful:
            self._unsuccessful.add(task["attempt"]["id"])
            return
        group = self._groups[slot["group"]]
        group.width = slot["width"]
        self._unended.add(task["attempt"]["id"])
        if after in self._unended:
            self._followers[slot["after"]] = task
            group.followers += 1
        else:
            group.backlog.append(task)

    def startable(self) -> _Group | None:
        """A group with a backlog and a free slot, whose `start` gives the attempt to run."""
        for group in self._groups.values():
            if group.backlog and group.running < group.width:
                return group
        return None

    def end(self, task: RunTask, succeeded: bool) -> bool:
        """Free the attempt's slot. Returns whether its group still has plenty to do."""
        attempt, group = task["attempt"]["id"], self._groups[task["slot"]["group"]]
        group.running -= 1
        if not succeeded:
            self._drop(task, group)
        else:
            self._unended.remove(attempt)
            if attempt in self._followers:
                group.backlog.appendleft(self._followers.pop(attempt))
                group.followers -= 1
        self._close_if_empty(task["slot"]["group"])
        return bool(group.backlog) and len(group.backlog) + group.followers > _PLENTY * group.width

    def take_back(self, wanted: Container[int] | None) -> list[int]:
        """Remove these attempts if they have not started; with None, all that were sent ahead. Returns their ids."""
        taken = []
        for task in [*(task for group in self._groups.values() for task in group.backlog), *self._followers.values()]:
            attempt, slot = task["attempt"]["id"], task["slot"]
            if attempt in self._unended and ("ahead" in slot if wanted is None else attempt in wanted):
                group = self._groups[slot["group"]]
                if self._followers.pop(slot.get("after", 0), None):
                    group.followers -= 1
                else:
                    group.backlog.remove(task)
                self._drop(task, group)
                self._close_if_empty(slot["group"])
                taken.append(attempt)
        return taken

    def _close_if_empty(self, number: int) -> None:
        if not self._groups[number].running and not self._groups[number].backlog:
            del self._groups[number]

    def _drop(self, task: RunTask | None, group: _Group) -> None:
        """Forget an attempt that has not succeeded, and the chain of its followers."""
        while task:
            attempt = task["attempt"]["id"]
            self._unended.remove(attempt)
            self._unsuccessful.add(attempt)
            task = self._followers.pop(attempt, None)
            group.followers -= task is not None
