"""How many hosts the waiting work could use, and which hosts have nothing to do. Neither looks at single tasks."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil

from pwflow.model.resources import Request
from pwflow.scheduler.hosts import HostSet
from pwflow.scheduler.messages import HostId
from pwflow.scheduler.placement import Placement
from pwflow.scheduler.state import UP, ExpectedHost


def hosts_wanted(
    host_set: HostSet, placement: Placement, prospect: ExpectedHost, unless: Sequence[ExpectedHost]
) -> int:
    """How many more hosts would run at once all the ready tasks that fit them, and that fit none of `unless`."""
    hosts = 0.0
    for queue in placement.ready.all():
        request = queue.request
        shares = [request.share(0), request.share(1)] if request.nodes > 1 else [request]
        fitting = [share for share in shares if not prospect.lacks(share)]
        if any(
            not any(map(other.lacks, shares)) and (other.most or request.nodes) >= request.nodes for other in unless
        ):
            continue
        waiting = placement.chooser.startable(queue) if fitting else 0
        if not waiting:
            continue
        if request.nodes == 1:
            hosts += waiting / _slots(prospect, request)
            continue
        # A gang's members need a host each, and those that stand idle for it count.
        members = sum(request.nodes - 1 if rank else 1 for rank in (0, 1) if not prospect.lacks(shares[rank]))
        idle = sum(host.state == UP and not host.attempts for host in host_set.able(fitting[-1]))
        hosts += max(1, members * ceil(waiting / _slots(prospect, fitting[-1])) - idle)
    return max(ceil(hosts - 1e-9), 1) if hosts else 0


def _slots(prospect: ExpectedHost, request: Request) -> int:
    """How many such tasks one host would run. Of a size that is not known yet, one host is asked for at a time."""
    model = prospect.samples[-1] if prospect.samples else prospect
    if request.exclusive or request.cores <= 0:
        return 1
    sizes = (model.cores, request.cores), (model.mem, request.mem), (model.gpu_count, request.gpus)
    return max(1, min((has // asks for has, asks in sizes if has and asks), default=1 << 30))


def idle_hosts(host_set: HostSet, placement: Placement, is_working: bool) -> list[HostId]:
    """The empty hosts, but for those that a waiting multi-node task could use and those that are about to steal."""
    wanted = set(placement.stealing.delays.times if placement.ready.singles else ())
    for queue in placement.ready.gangs.values() if is_working else ():
        for share in queue.request.share(0), queue.request.share(1):
            able = sorted(host_set.able(share), key=lambda host: (host.state != UP, bool(host.attempts)))
            wanted.update(able[: share.nodes])
    return [host.id for host in host_set.present if host.is_connected and not host.attempts and host not in wanted]
