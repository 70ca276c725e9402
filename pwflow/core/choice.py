"""Which line a free host serves next, and the reservations that keep a wide task from starving.

A line that is passed over often enough reserves what it is short of: room on one host, or units of a named limit.
Others may still use the rest. A line that holds a reservation ignores those of others, so two cannot block each other.
"""

from __future__ import annotations

from pwflow.core.host import Host
from pwflow.core.ready import Entry, Line, ReadyQueue
from pwflow.graph.resources import CORE, Request

_PATIENCE_WHEN_OUTRANKED = 8


class Chooser:
    def __init__(self, hosts: list[Host], ready: ReadyQueue, limits: dict[str, int]) -> None:
        self._hosts = hosts
        self._ready = ready
        self.limits = limits
        self.free_units = dict(limits)
        self.reserved: dict[Host, Line] = {}
        self._reserved_units: dict[str, Line] = {}

    def admits(self, host: Host, request: Request, avoid: frozenset[int]) -> bool:
        if host.lacks(request) or (host.on_probation and not avoid):
            return False
        return host.id not in avoid or not self.has_alternative(request, avoid)

    def has_alternative(self, request: Request, avoid: frozenset[int]) -> bool:
        return any(host.is_expected and host.id not in avoid and not host.lacks(request) for host in self._hosts)

    def choose(self, host: Host, into: Request | None = None) -> Line | None:
        """The line to take a task from. With `into`, tasks that ask for that need no room: they join a backlog."""
        best: tuple[Entry, Line] | None = None
        blocked: list[tuple[Entry, Line]] = []
        for line in self._ready.lines.values():
            head = line.head()
            request = head[3].request
            if not self.admits(host, request, line.avoid):
                continue
            if not (request == into or self._fits(host, line, request)):
                blocked.append((head, line))
            elif line.reserved_host or line.reserves_limits:
                return line
            elif best is None or head < best[0]:
                best = head, line
        if best is None:
            return None
        if into is not None and any(head < best[0] for head, _ in blocked):
            return None
        for head, line in sorted(blocked, key=lambda pair: pair[0]):
            if self._pass_over(host, line, head, best[0]):
                return self.choose(host, into)
        return best[1]

    def _fits(self, host: Host, line: Line, request: Request) -> bool:
        privileged = line.reserved_host or line.reserves_limits
        for name, units in request.uses:
            if name in self.limits:
                rival = None if privileged else self._reserved_units.get(name)
                if units + (dict(rival.largest.uses)[name] if rival else 0) > self.free_units[name]:
                    return False
        rival = None if privileged else self.reserved.get(host)
        return host.has_room(request, rival.head()[3].request if rival else None)

    def _pass_over(self, host: Host, line: Line, head: Entry, winner: Entry) -> bool:
        """Count it against a line that the winner takes what the line is short of. True if it now reserves that."""
        request, taken = head[3].request, winner[3].request
        short = [name for name, units in request.uses if units > self.free_units.get(name, units)]
        if short:
            harmed = not line.reserves_limits and any(name in short for name, _ in taken.uses)
        elif line.reserved_host or host in self.reserved or host.has_room(request):
            harmed = False
        elif request.reserve:
            harmed = True
        elif request in host.lanes:
            harmed = False  # one of its own kind will leave just the room that it needs
        elif request.gpus > len(host.free_gpus):
            harmed = taken.gpus > 0
        else:
            harmed = request.mem <= host.free_mem or taken.mem > 0
        if not harmed or head[3].priority < winner[3].priority:
            return False
        line.passed_over += 1
        patience = host.total_cores // CORE * (1 if head < winner else _PATIENCE_WHEN_OUTRANKED)
        if line.passed_over <= patience and not request.reserve:
            return False
        if short:
            line.reserves_limits = True
            for name, _ in request.uses:
                self._reserved_units.setdefault(name, line)
        else:
            line.reserved_host = host
            self.reserved[host] = line
        return True

    def served(self, line: Line) -> bool:
        """End the line's reservations. True if it had any."""
        line.passed_over = 0
        if not (line.reserved_host or line.reserves_limits):
            return False
        if line.reserved_host:
            del self.reserved[line.reserved_host]
        self._reserved_units = {name: other for name, other in self._reserved_units.items() if other is not line}
        line.reserved_host, line.reserves_limits = None, False
        return True

    def count_units(self, request: Request, sign: int) -> None:
        for name, units in request.uses:
            if name in self.limits:
                self.free_units[name] += sign * units
