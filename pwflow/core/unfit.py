"""Why a request can never be met, in words."""

from __future__ import annotations

from pwflow.core.host import RETIRED, Host
from pwflow.core.pool import Pool
from pwflow.graph.resources import CORE, Request
from pwflow.units import count, show_size


def why_unfit(request: Request, pool: Pool, limits: dict[str, int]) -> str | None:
    """None if some host, present or expected, could run it."""
    for name, units in request.uses:
        if units > limits.get(name, units):
            return f"it uses {units} of '{name}', and the limit is {limits[name]}"
    if any(pool.able(request)):
        return None
    gone = [host for host in pool.hosts if not host.lacks(request)]
    if gone:
        listed = ", ".join(f"{host.name} ({'retired' if host.state == RETIRED else 'lost'})" for host in gone[:5])
        return f"no host that can run it is left: {listed}"
    by_lack: dict[str | None, list[Host]] = {}
    for host in pool.hosts:
        by_lack.setdefault(host.lacks(request), []).append(host)
    by_lack.pop("local", None)
    return "no host can run it: " + "; ".join(_explain(lack, request, these) for lack, these in by_lack.items())


def _explain(lack: str | None, request: Request, hosts: list[Host]) -> str:
    names = ", ".join(host.name for host in hosts[:3]) + (f" and {len(hosts) - 3} more" if len(hosts) > 3 else "")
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
