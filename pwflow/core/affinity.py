"""Which task of a line a host takes: one whose inputs it holds, or nobody's, and only then another host's.

A host that runs dry steals at once from a host with a long queue. It leaves a host's last few tasks, and those of a
host that is still logging in, alone for a moment, since these are about to run where their inputs are.
"""

from __future__ import annotations

from pwflow.core.choice import Chooser
from pwflow.core.host import Host
from pwflow.core.line import Line
from pwflow.core.pool import Pool
from pwflow.core.shelves import Entry
from pwflow.core.timetable import Timetable
from pwflow.graph.resources import Request

_PATIENCE = 3.0
_PATIENCE_WITH_LOGINS = 5.0


class Affinity:
    def __init__(self, pool: Pool, chooser: Chooser) -> None:
        self._pool = pool
        self._chooser = chooser
        self.hesitant: Timetable[Host] = Timetable()

    def pick(self, line: Line, host: Host, own_first: bool = False, into: Request | None = None) -> Entry:
        """From a line whose head fits."""
        return self._if_it_fits(line.shelves.pick(host, own_first), line, host, into) if line.shelves else line.head

    def _if_it_fits(self, entry: Entry, line: Line, host: Host, into: Request | None = None) -> Entry:
        """It may ask for a little more memory or time than the head."""
        request = entry[3].request
        if request == line.request or request == into:
            return entry
        fits = self._pool.admits(host, request, line.avoid) and self._chooser.has_room(host, line, request)
        return entry if fits else line.head

    def pick_or_steal(self, line: Line, host: Host) -> Entry | None:
        """None if the host is to wait a little."""
        entry = self.pick(line, host)
        node, now = entry[3], self._pool.now
        if not node.near or host.id in node.near or line.reserved_since or not line.shelves:
            return entry
        if surplus := line.shelves.surplus():
            return self._if_it_fits(surplus, line, host)
        if host.steals_from is None:
            is_awaited = any(self._pool.by_id[number].is_arriving for number in node.near)
            host.steals_from = now + (_PATIENCE_WITH_LOGINS if is_awaited else min(_PATIENCE, node.seconds))
        if now >= host.steals_from:
            return entry
        self.hesitant.add(host, host.steals_from)
        return None
