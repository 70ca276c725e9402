"""The attempts of a multi-node task, one on each host. They begin together, and end as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    from pwflow.core.host import Host
    from pwflow.core.state import Attempt

T = TypeVar("T")

_WEIGHTS = {"ok": 0, "returned": 1, "cancelled": 2, "lost": 4, "evicted": 5}
_OWN_FAULT = 3


class Gang:
    def __init__(self) -> None:
        self.members: list[Attempt] = []
        """By rank."""
        self.unended: dict[Attempt, None] = {}
        self.outcome = "ok"
        self.cause: Attempt | None = None
        """The member whose end decides the outcome, unless that is ok."""
        self.seconds = 0.0
        self.advanced: bool | None = None
        self.has_begun = True
        """False if its first member was handed back."""
        self.in_sight: set[Attempt] = set()
        """Members that were late, and whose hosts have seen the inputs since."""
        self.lost: dict[Host, float] = {}
        """Hosts that were lost under a member, each with when that is sure to be paused or dead."""

    def add(self, member: Attempt) -> None:
        self.members.append(member)
        self.unended[member] = None

    def note(self, member: Attempt, outcome: str) -> None:
        """The first failure counts, since the others tend to follow from it. But a host's end may be heard of late."""
        self.unended.pop(member, None)
        self.has_begun &= outcome != "returned" or member is not self.members[0]
        if _WEIGHTS.get(outcome, _OWN_FAULT) > _WEIGHTS.get(self.outcome, _OWN_FAULT):
            self.outcome, self.cause = outcome, member


def line_up(firsts: Sequence[T], others: Sequence[T], size: int) -> list[T] | None:
    """The earliest of `firsts` that leaves enough of `others`, followed by the earliest of those."""
    for first in firsts[:size]:
        rest = [other for other in others[:size] if other != first][: size - 1]
        if len(rest) == size - 1:
            return [first, *rest]
    return None
