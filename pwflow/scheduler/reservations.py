"""Which line a free host serves next, and the reservations that keep a wide task from starving.

A line that is passed over often enough reserves what it is short of: room on one host, or units of a named limit.
Others may still use the rest. A line ignores the reservations of a lower priority, and those that are younger than its
own, so one of them can always be met.
"""

from __future__ import annotations

from itertools import count
from math import inf

from pwflow.model.resources import CORE, Request
from pwflow.scheduler.hosts import Pool
from pwflow.scheduler.ready_queue import Entry, Line, ReadyQueue
from pwflow.scheduler.state import UP, Host

_PATIENCE_WHEN_OUTRANKED = 8


class Chooser:
    def __init__(self, pool: Pool, ready: ReadyQueue, limits: dict[str, int]) -> None:
        self._pool = pool
        self._ready = ready
        self.limits = limits
        self.free_units = dict(limits)
        self.reserved: dict[Host, Line] = {}
        self.reserving_limits: list[Line] = []
        self._seniority = count(1)
        self.released: list[Host] = []
        """Hosts whose reservation has ended, for the caller to wake."""

    def choose(self, host: Host, into: Request | None = None, own_first: bool = False) -> Line | None:
        """The line to take a task from. With `into`, tasks that ask for that need no room: they join a backlog.

        A task whose inputs the host holds goes before another host's, and with `own_first` before nobody's too.
        """
        while True:
            best, blocked = self._survey(host, into)
            if best and host.id in self._ready.near and (own_first or best.head[3].near):
                best = self._nearest(host, best, into)
            if best is None or best.reserved_since or not blocked:
                return best
            winner = best.head
            if into and any(line.head < winner and self._admits(host, line) for line in blocked):
                return None
            if not self._pass_over(host, blocked, winner):
                return best

    def _survey(self, host: Host, into: Request | None) -> tuple[Line | None, list[Line]]:
        """The best line that fits, and those that may not. Most are told apart without a call, as there can be many."""
        best: Line | None = None
        blocked: list[Line] = []
        cores, mem, top = host.free_cores, host.free_mem, -inf
        if rival := self.reserved.get(host):
            cores, mem, _ = host.room_beside(rival.wanted_of(host))
            top = rival.head[0]
        for line in self._ready.open_to(host):
            head = line.head
            request = head[3].request
            is_plain = not line.reserved_since and head[0] >= top
            if is_plain and (request.cores > cores or request.mem > mem) and request != into:
                blocked.append(line)
            elif is_plain and best and best.head < head:
                if request.gpus or request.uses or request.exclusive or request.cores <= 0:
                    blocked.append(line)
            elif self._pool.admits(host, request, line.avoid):
                if not (request == into or self.fits(host, line)):
                    blocked.append(line)
                elif best is None or (_standing(line), head) < (_standing(best), best.head):
                    best = line
        return best, blocked

    def _nearest(self, host: Host, best: Line, into: Request | None) -> Line:
        lines = self._ready.near[host.id]
        if best in lines or best.reserved_since or best.avoid:
            return best
        equals = (line for line in lines if line.head[0] == best.head[0] and self._admits(host, line))
        fitting = (line for line in equals if line.request == into or self.fits(host, line))
        return min(fitting, key=lambda line: line.head, default=best)

    def _admits(self, host: Host, line: Line) -> bool:
        return self._pool.admits(host, line.head[3].request, line.avoid)

    def fits(self, host: Host, line: Line) -> bool:
        request = line.head[3].request
        if request.uses and not self.places(line):
            return False
        return self.has_room(host, line, request)

    def has_room(self, host: Host, line: Line, request: Request) -> bool:
        rival = self.reserved.get(host)
        return host.has_room(request, rival.wanted_of(host) if rival and _yields(line, rival) else None)

    def places(self, line: Line) -> int:
        """How many of its tasks the named limits would let start."""
        places = line.size
        for name, units in line.largest.uses:
            if units and name in self.limits:
                rivals = [rival for rival in self.reserving_limits if _yields(line, rival)]
                held = max((dict(rival.largest.uses).get(name, 0) for rival in rivals), default=0)
                places = min(places, max(0, self.free_units[name] - held) // units)
        return places

    def _pass_over(self, host: Host, blocked: list[Line], winner: Entry) -> bool:
        """Count it against each line that the winner takes what it is short of. True if one now reserves that."""
        taken, cores = winner[3].request, host.total_cores // CORE
        has_reservation = host in self.reserved
        impatient: list[Line] = []
        for line in blocked:
            head = line.head
            request = head[3].request
            if head[0] > winner[0] or ((has_reservation or line.reserved_host) and not request.uses):
                continue
            if self._harms(host, line, request, taken) and self._pool.admits(host, request, line.avoid):
                line.passed_over += 1
                if request.reserve or line.passed_over > cores * (1 if head < winner else _PATIENCE_WHEN_OUTRANKED):
                    impatient.append(line)
        if not impatient:
            return False
        # The longest wait wins, or a stream of tasks that rank higher could have every reservation.
        line = min(impatient, key=lambda line: (line.head[0], -line.passed_over, line.head))
        line.reserved_since = line.reserved_since or next(self._seniority)
        if self.short_of(line.request):
            line.reserves_limits = True
            self.reserving_limits.append(line)
        else:
            line.reserved_host = host
            self.reserved[host] = line
        return True

    def reserve_for_gang(self, line: Line, shares: dict[Host, Request]) -> None:
        """In place of what it had. A host that another line holds is left to that line, until it is served."""
        shares = {host: share for host, share in shares.items() if self.reserved.get(host, line) is line}
        line.reserved_since = line.reserved_since or next(self._seniority)
        for host, share in (line.shares or {}).items():
            if shares.get(host) != share:
                del self.reserved[host]
                self.released.append(host)
        line.shares = shares
        self.reserved.update(dict.fromkeys(shares, line))
        if not line.reserves_limits and self.short_of(line.request):
            line.reserves_limits = True
            self.reserving_limits.append(line)

    def short_of(self, request: Request) -> list[str]:
        return [name for name, units in request.uses if units > self.free_units.get(name, units)]

    def _harms(self, host: Host, line: Line, request: Request, taken: Request) -> bool:
        if request.uses and (short := self.short_of(request)):
            return not line.reserves_limits and any(name in short for name, _ in taken.uses)
        if line.reserved_host or host in self.reserved or host.has_room(request):
            return False
        if request.reserve:
            return True
        if request in host.slot_groups:
            return False  # one of its own kind will leave just the room that it needs
        if request.gpus > len(host.free_gpus):
            return taken.gpus > 0
        return request.mem <= host.free_mem or taken.mem > 0

    def served(self, line: Line) -> None:
        line.passed_over = 0
        if line.reserved_since:
            self.end_reservations(line)

    def review(self, line: Line) -> None:
        """End a reservation that can no longer be met."""
        if line.shares is not None:
            if any(host.state != UP for host in line.shares):
                self.reserve_for_gang(line, {host: share for host, share in line.shares.items() if host.state == UP})
            return
        hosts = [line.reserved_host] if line.reserved_host else self._pool.suited(line.request)
        if not any(host.state == UP and self._admits(host, line) for host in hosts):
            self.end_reservations(line)

    def end_reservations(self, line: Line) -> None:
        for host in [line.reserved_host] if line.reserved_host else line.shares or ():
            del self.reserved[host]
            self.released.append(host)
        if line.reserves_limits:
            self.reserving_limits.remove(line)
            self._announce_units()
        line.reserved_since, line.reserved_host, line.shares, line.reserves_limits = 0, None, None, False

    def count_units(self, request: Request, sign: int) -> None:
        for name, units in request.uses:
            if name in self.limits:
                self.free_units[name] += sign * units
        if sign > 0:
            self._announce_units()

    def _announce_units(self) -> None:
        self._ready.news.update((line, None) for line in self._ready.lines.values() if line.largest.uses)


def _standing(line: Line) -> tuple[float, float]:
    """Lower goes first."""
    return line.head[0], line.reserved_since or inf


def _yields(line: Line, rival: Line) -> bool:
    return _standing(rival) < _standing(line)
