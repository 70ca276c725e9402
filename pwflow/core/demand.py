"""How many hosts the waiting work could use, and which hosts have nothing to do. Neither looks at single tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from pwflow.core.host import UP, Host, Prospect
from pwflow.core.run import WORKING, Run
from pwflow.graph.resources import Request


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
