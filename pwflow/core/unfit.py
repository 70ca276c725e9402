"""Why a request can never be met, in words."""

from __future__ import annotations

from pwflow.core.host import LEAVING, RETIRED, Host, Prospect
from pwflow.core.pool import Pool
from pwflow.graph.resources import CORE, Request
from pwflow.units import count, show_duration, show_size


def why_unfit(request: Request, pool: Pool, limits: dict[str, int], in_time: bool) -> str | None:
    """None if some host, present or expected, could run it. Without `in_time`, their ends do not count."""
    for name, units in request.uses:
        if units > limits.get(name, units):
            return f"it uses {units} of '{name}', and the limit is {limits[name]}"
    if pool.can_run(request, in_time):
        return None
    if request.nodes == 1:
        return _why_no_host(request, pool)
    first, other = request.share(0), request.share(1)
    if not any(pool.seats(first)):
        return ("for its first member, " if request.first else "") + _why_no_host(first, pool)
    seats = len(list(pool.seats(other)))
    if request.first and seats == request.nodes - 1:
        return f"it needs {request.nodes} hosts at once, and the one that suits its first member is needed for another"
    found = f"it needs {request.nodes} hosts at once, and {count(seats, 'host')} can take part"
    reasons = _reasons(other, pool)
    return found + ": " * bool(reasons) + reasons


def _why_no_host(request: Request, pool: Pool) -> str:
    gone = [host for host in (*pool.hosts, *pool.departed) if not (host.lacks(request) or host.is_expected)]
    if gone and not (pool.prospects or any(pool.able(request, in_time=False))):
        return "no host that can run it is left: " + ", ".join(f"{host.name} ({_fate(host)})" for host in gone[:5])
    return "no host can run it: " + (_reasons(request, pool) or "none is left")


def _fate(host: Host) -> str:
    return "retired" if host.state == RETIRED else "leaving" if host.state == LEAVING else "lost"


def _reasons(request: Request, pool: Pool) -> str:
    by_lack: dict[str | None, list[Host]] = {}
    for host in (*pool.hosts, *pool.prospects):
        lack = host.lacks(request) or (
            "gone" if not host.is_expected else None if pool.has_time(host, request) else "end"
        )
        by_lack.setdefault(lack, []).append(host)
    return "; ".join(
        _explain(lack, request, these, pool.now) for lack, these in by_lack.items() if lack and lack != "local"
    )


def _examples(host: Host) -> list[Host]:
    return list(host.samples) if isinstance(host, Prospect) and host.samples else [host]


def _explain(lack: str, request: Request, hosts: list[Host], now: float) -> str:
    names = ", ".join(host.name for host in hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
    if lack == "gone":
        return f"{names} can no longer be used"
    if lack == "end":
        left = show_duration(max(0, max(host.ends_at for host in hosts) - now))
        return (
            f"it needs {show_duration(request.time)} and has no checkpoint, and the most time left on {names} is {left}"
        )
    if lack == "time":
        life = show_duration(max(host.longest_life for host in hosts if isinstance(host, Prospect)))
        return (
            f"it needs {show_duration(request.time)} and has no checkpoint, and an allocation of {names} gives {life}"
        )
    hosts = [sample for host in hosts for sample in _examples(host)]
    if lack == "allow":
        return f"allow={list(request.allow)} does not name {names}"
    if lack == "deny":
        return f"deny={list(request.deny)} names {names}"
    if lack == "labels":
        return f"it needs labels={sorted(request.labels)}, which is not true of {names}"
    if lack == "cores":
        asked, most = f"{request.cores / CORE:g} cores", str(max(host.cores or 0 for host in hosts) // CORE)
    elif lack == "mem":
        asked, most = f"{show_size(request.mem)} of memory", show_size(max(host.mem or 0 for host in hosts))
    else:
        asked, most = count(request.gpus, "GPU"), str(max(host.gpu_count or 0 for host in hosts))
    return f"it asks for {asked}, and the most on {names} is {most}"
