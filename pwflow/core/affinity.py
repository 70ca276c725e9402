"""Which task of a line a host takes: one whose inputs it holds, or nobody's, and only then another host's.

A host that runs dry waits before it steals, for a small share of the time that the run has taken. That bounds what
waiting can cost, and spares the many short tasks whose theft would move much and gain little. It also leaves a host's
last few tasks, and those of a host that is still logging in, alone for a moment: they are about to run at home.
"""

from __future__ import annotations

from pwflow.core.choice import Chooser
from pwflow.core.host import Host
from pwflow.core.line import Line
from pwflow.core.pool import Pool
from pwflow.core.shelves import Entry
from pwflow.core.state import Node
from pwflow.core.timetable import Timetable
from pwflow.graph.resources import Request

_SHARE_OF_THE_RUN, _SHARE_WITH_A_PARTITION = 0.02, 0.08
_LONGEST_PATIENCE = 120.0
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
        surplus = line.shelves.surplus()
        if surplus:
            entry = self._if_it_fits(surplus, line, host)
        if not any(self._pool.by_id[number].is_expected for number in entry[3].near):
            return entry
        if host.dry_since is None:
            host.dry_since = now
        since = max(host.dry_since, line.shelves.waiting_since(entry[3]))
        due = self._when_to_steal(entry[3], since, is_among_the_last=not surplus)
        if now >= due:
            return entry
        self.hesitant.add(host, due)
        return None

    def _when_to_steal(self, node: Node, since: float, is_among_the_last: bool) -> float:
        share = _SHARE_OF_THE_RUN if node.home is None else _SHARE_WITH_A_PARTITION
        patience = min(share * (since - self._pool.began_at), _LONGEST_PATIENCE)
        if is_among_the_last:
            is_awaited = any(self._pool.by_id[number].is_arriving for number in node.near)
            patience = max(patience, _PATIENCE_WITH_LOGINS if is_awaited else min(_PATIENCE, node.seconds))
        return since + patience
