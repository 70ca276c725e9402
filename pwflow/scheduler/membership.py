"""Hosts that are expected, come, reach their end, are drained or are lost."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, inf

from pwflow.model.resources import Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.endings import Endings
from pwflow.scheduler.run import WORKING, Run
from pwflow.scheduler.state import LEAVING, LOST, STARTING, UP, Host, Prospect
from pwflow.scheduler.timers import Logins, Timetable

_MOST_WASTED_ROUNDS = 5


class Membership:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._pool = run.pool
        self.endings = Endings(run, self._let_go)
        self.logins = Logins(run.hosts, run.actions)
        self.ends: Timetable[Host] = Timetable()
        self.newcomers: list[Host] = []
        """Their lifetime counts from the first Tick, when they could first be given a task."""

    def expect(self, event: m.Expect) -> None:
        if event.prospect not in self._pool.prospects:
            self._pool.prospects.append(event.prospect)
        if event.prospect.lifetime < inf:
            self._start_timing()
        self._pool.recount()

    def unexpect(self, event: m.Unexpect) -> None:
        if event.prospect in self._pool.prospects:
            self._pool.prospects.remove(event.prospect)
            self._run.host_changed(None)

    def added(self, event: m.HostAdded) -> None:
        event.host.state = STARTING
        self._pool.add(event.host)
        self._pool.recount()

    def up(self, event: m.HostUp) -> None:
        run, host = self._run, event.host
        if host.is_given_up:
            return
        host.come_up(event.cores, event.mem, event.gpus)
        for node in run.fences.take_swept(host):
            run.check_again(node)
        if host.origin or event.ends_at < inf:
            self.newcomers.append(host)
        self.rescheduled(m.Rescheduled(host, event.ends_at))

    def rescheduled(self, event: m.Rescheduled) -> None:
        host = event.host
        if not host.is_connected or host.is_evicted:
            return
        host.ends_at = event.ends_at
        self.ends.discard(host)
        if event.ends_at < inf:
            self.ends.add(host, event.ends_at)
            self._start_timing()
        self._run.host_changed(host)

    def _start_timing(self) -> None:
        """Until now, times were left out of requests, where they would only have split the lines."""
        if not self._pool.is_timed:
            self._pool.is_timed = True
            self._pool.recount()
            self._run.placement.reconsider()
            self._run.offer_again(self._run.placement.ready.all_lines())

    def tick(self, now: float) -> None:
        for host in self.newcomers:
            host.lifetime = host.ends_at - now
            if host.origin:
                host.origin.samples.append(host)
        if self.newcomers:
            self.newcomers.clear()
            self._run.host_changed(None)
        for host in self.ends.take_due(now):
            self.drain(m.Drain(host, evict=True))

    def drain(self, event: m.Drain) -> None:
        run, host = self._run, event.host
        if host.is_given_up or host.is_evicted:
            return
        host.state = LEAVING
        run.accounting.recall_all(host)
        if event.evict:
            host.is_evicted = True
            run.actions += (m.Cancel(attempt, at_once=False) for attempt in reversed(host.attempts.values()))
        if host.attempts:
            run.host_changed(host)
        else:
            self._let_go(host)

    def _let_go(self, host: Host) -> None:
        host.state, host.is_given_up = LOST, True
        self.logins.discard(host)
        self._run.actions.append(m.Drained(host))
        self._disconnected(host)
        self._run.host_changed(host)

    def lost(self, event: m.HostLost) -> None:
        host = event.host
        if not host.is_given_up:
            self.logins.lost(event)
            self._disconnected(host)
            self.endings.host_lost(event)
            self._run.host_changed(host)

    def _disconnected(self, host: Host) -> None:
        host.is_connected = False
        self.ends.discard(host)
        for number in [number for number, attempt in self._run.late.items() if attempt.host is host]:
            self._run.stop_watching(number)
        if host.is_given_up and host.is_added:
            self._pool.forget(host)
            if host.origin and host.was_up and not (host.has_worked or host.origin.is_open):
                self._note_waste(host)

    def _note_waste(self, host: Host) -> None:
        """If jobs wait in the queue for longer than they last, a gang could use them up for ever and never start."""
        run = self._run
        for line in list(run.placement.ready.gangs.values()) if run.state == WORKING else ():
            nodes = line.request.nodes
            line.hosts_wasted += not host.lacks(line.request.share(1))
            if line.hosts_wasted > _MOST_WASTED_ROUNDS * nodes:
                cause = (
                    f"it needs {nodes} hosts at once, and {line.hosts_wasted} have come and gone without ever being"
                    f" there together for long enough; give the pool nodes: {nodes}, or more time"
                )
                for node in run.placement.withdraw(line):
                    run.fail(node, cause)

    @property
    def earliest(self) -> float:
        return min(self.ends.earliest, self.logins.earliest if self._run.state == WORKING else inf)


# How many hosts the waiting work could use, and which hosts have nothing to do. Neither looks at single tasks.


def demand(run: Run, prospect: Prospect, unless: Sequence[Prospect]) -> int:
    """How many more hosts would run at once all the ready tasks that have no place, and would fit."""
    hosts = 0.0
    for line in run.placement.ready.all_lines() if run.state == WORKING else ():
        request = line.request
        shares = [request.share(0), request.share(1)] if request.nodes > 1 else [request]
        fitting = [share for share in shares if not prospect.lacks(share)]
        if any(
            not any(map(other.lacks, shares)) and (other.most or request.nodes) >= request.nodes for other in unless
        ):
            continue
        waiting = run.placement.chooser.places(line) if fitting else 0
        if not waiting:
            continue
        if request.nodes == 1:
            hosts += waiting / _places(prospect, request)
            continue
        # Its members need a host each, and those that stand idle for it count.
        members = sum(request.nodes - 1 if rank else 1 for rank in (0, 1) if not prospect.lacks(shares[rank]))
        idle = sum(host.state == UP and not host.attempts for host in run.pool.able(fitting[-1]))
        hosts += max(1, members * ceil(waiting / _places(prospect, fitting[-1])) - idle)
    return max(ceil(hosts - 1e-9), 1) if hosts else 0


def _places(prospect: Prospect, request: Request) -> int:
    """How many such tasks one host would run. Of a size that is not known yet, one host is asked for at a time."""
    model = prospect.samples[-1] if prospect.samples else prospect
    if request.exclusive or request.cores <= 0:
        return 1
    sizes = (model.cores, request.cores), (model.mem, request.mem), (model.gpu_count, request.gpus)
    return max(1, min((has // asks for has, asks in sizes if has and asks), default=1 << 30))


def idle_hosts(run: Run) -> list[Host]:
    """Leaves out those that a waiting multi-node task could use, and those that are about to steal."""
    gangs = run.placement.ready.gangs.values() if run.state == WORKING else ()
    wanted = {host for line in gangs for rank in (0, 1) for host in _at_most(run, line.request.share(rank))}
    wanted.update(run.placement.affinity.hesitant.times if run.placement.ready.lines else ())
    return [host for host in run.pool.hosts if host.is_connected and not host.attempts and host not in wanted]


def _at_most(run: Run, share: Request) -> list[Host]:
    return sorted(run.pool.able(share), key=lambda host: (host.state != UP, bool(host.attempts)))[: share.nodes]
