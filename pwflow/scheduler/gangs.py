"""Finds the hosts of multi-node tasks: all that a task needs at once, or none.

Only one line of them holds hosts back at a time, so no two can wait for each other. It does so from when its turn
comes, and keeps the hosts that it has, so that single tasks cannot starve it. Lines take turns.
"""

from __future__ import annotations

from collections.abc import Callable

from pwflow.model.resources import Request
from pwflow.scheduler.accounting import Accounting
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.ready_queue import Line, ReadyQueue
from pwflow.scheduler.reservations import Chooser
from pwflow.scheduler.state import UP, Host, line_up

Shares = dict[Host, Request]


class GangScheduler:
    def __init__(
        self, pool: Pool, ready: ReadyQueue, chooser: Chooser, accounting: Accounting, wake: Callable[[Host], None]
    ) -> None:
        self._pool = pool
        self._ready = ready
        self._chooser = chooser
        self._accounting = accounting
        self._wake = wake

    def start(self, rival: float) -> None:
        """`rival` is minus the highest priority of a single task. A line below that may only reserve."""
        while self._start_one(rival):
            pass

    def _start_one(self, rival: float) -> bool:
        lines = sorted(
            self._ready.gangs.values(),
            key=lambda line: (line.head[0], not line.reserved_since, -line.passed_over, line.head),
        )
        holder = None
        for line in lines:
            if line.head[0] <= rival and self._chooser.places(line) and (shares := self._choose(line, now=True)):
                for other in lines:
                    other.passed_over += 1
                self._chooser.served(line)
                line.hosts_wasted = 0
                self._accounting.send_gang(self._ready.pop(line, line.head), shares)
                for host in shares:
                    self._wake(host)
                return True
            if holder is None and (shares := self._choose(line, now=False)):
                holder = line
                for other in lines:
                    if other.reserved_since and other is not line:
                        self._chooser.end_reservations(other)
                self._chooser.reserve_for_gang(line, shares)
            elif line.reserved_since:  # too few hosts are up, and holding some would only waste them
                self._chooser.end_reservations(line)
                return True
        return False

    def _choose(self, line: Line, now: bool) -> Shares | None:
        """The hosts to start on `now`, or else the ones to wait for."""
        request = line.request
        first, other = request.share(0), request.share(1)
        others = self._candidates(line, other, now)
        if len(others) < request.nodes - 1:
            return None
        hosts = line_up(self._candidates(line, first, now) if request.first else others, others, request.nodes)
        return {host: other if rank else first for rank, host in enumerate(hosts)} if hosts else None

    def _candidates(self, line: Line, share: Request, now: bool) -> list[Host]:
        """Best first."""
        hosts = [host for host in self._pool.able(share) if host.state == UP]
        trusted = [host for host in hosts if host.id not in line.avoid and not host.on_probation]
        # With a first member of another kind, leaving a host out might leave no way to seat them all.
        if len(trusted) >= share.nodes and not line.request.first:
            hosts = trusted
        roomy = {host: self._chooser.has_room(host, line, share) for host in hosts}
        held = line.shares or {}
        return sorted(
            (host for host in hosts if roomy[host] or not now),
            key=lambda host: (not roomy[host], host not in held, host.id in line.avoid, -host.free_cores),
        )
