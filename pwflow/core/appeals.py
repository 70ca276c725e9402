"""Tasks that are out of retries, but whose host may yet be retired, which refunds the attempt.

Nothing runs again without that proof, so a real failure is only reported a little later.
"""

from __future__ import annotations

from math import inf

from pwflow.core.host import RETIRED, UP, Host
from pwflow.core.state import Node
from pwflow.core.timetable import Timetable

_PATIENCE = 5.0
"""A host that fails everything at once is on probation long before this, and is then waited for."""


class Appeals(Timetable[Node]):
    def __init__(self) -> None:
        super().__init__()
        self.hosts: dict[Node, Host] = {}

    def lodge(self, node: Node, host: Host) -> None:
        """Its wait counts from the next Tick, since the last may be long ago."""
        self.hosts[node] = host
        self.add(node, inf)

    def withdraw(self, node: Node) -> None:
        self.hosts.pop(node, None)
        self.discard(node)

    def take_decided(self, now: float, may_wait: bool) -> list[tuple[Node, bool]]:
        """Each with whether it gets another attempt."""
        for node in [node for node, when in self.times.items() if when == inf]:
            self.add(node, now + _PATIENCE)
        self.take_due(now)
        decided = [
            (node, host.state == RETIRED and node.failures <= node.retries)
            for node, host in self.hosts.items()
            if not (may_wait and host.state == UP and (host.is_suspect if node in self.times else host.on_probation))
        ]
        for node, _ in decided:
            self.withdraw(node)
        return decided
