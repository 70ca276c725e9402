"""What must hold after every event, recomputed from scratch. For tests and simulations."""

from __future__ import annotations

from collections import Counter

from pwflow.core.host import RETIRED, UP, Host
from pwflow.core.scheduler import Scheduler
from pwflow.core.state import DONE, FENCED, READY, RECALLING, RUNNING, SENT, WAITING


def validate(core: Scheduler) -> None:
    """Raises AssertionError, naming what is wrong."""
    nodes = core.graph.nodes
    _expect(+Counter(core.states.count) == Counter(node.state for node in nodes), "the counts of states")
    attempts = list(core.placement.attempts.values())
    placed = sorted(node.id for node in nodes if node.state in (SENT, RECALLING, RUNNING))
    _expect(sorted(attempt.node.id for attempt in attempts) == placed, "one attempt for each placed task")
    _expect(sum(line.size for line in core.placement.ready.lines.values()) == core.states.count[READY], "the queue")
    _expect(set(core.fenced) == {node for node in nodes if node.state == FENCED}, "the fenced tasks")
    holders = Counter(dep for node in nodes if node.holding for dep in node.deps)
    gates = Counter(dep for node in nodes if node.open_gate or node.gates for dep in node.deps)
    waits = Counter(waiter for node in nodes for waiter in node.waiters)
    led = {attempt.node: attempt.follows.node for attempt in attempts if attempt.follows}
    for node in nodes:
        _expect((node.holders, node.gates) == (holders[node], gates[node]), f"the holders and gates of {node}")
        if node.state == WAITING:
            _expect(0 < node.unmet == waits[node], f"what {node} waits for")
        if node.state in (READY, SENT, RECALLING, RUNNING):
            _expect(all(dep.state == DONE or dep is led.get(node) for dep in node.deps), f"{node} follows its inputs")
            _expect(not core.graph.absent_inputs(node), f"{node} has its temps")
    for host in core.hosts:
        _validate_host(host)
    chooser = core.placement.chooser
    for name, limit in chooser.limits.items():
        used = sum(dict(attempt.request.uses).get(name, 0) for attempt in attempts if attempt.node.state == RUNNING)
        _expect(0 <= limit - used == chooser.free_units[name], f"the limit {name}")
    for host, line in chooser.reserved.items():
        _expect(host.state == UP and line.size > 0 and line.reserved_host is host, f"the reservation of {host}")


def _validate_host(host: Host) -> None:
    if host.state not in (UP, RETIRED):
        _expect(not host.attempts and not host.lanes, f"{host} has no attempts")
        return
    running = [attempt for attempt in host.attempts.values() if attempt.node.state == RUNNING]
    cores = sum(host.claim_of(attempt.request) for attempt in running)
    _expect(0 <= host.total_cores - cores == host.free_cores, f"the cores of {host}")
    _expect(0 <= (host.mem or 0) - sum(attempt.request.mem for attempt in running) == host.free_mem, f"{host}'s memory")
    gpus = host.free_gpus + [gpu for attempt in running for gpu in attempt.gpus]
    _expect(len(gpus) == len(set(gpus)) == host.gpu_count, f"the GPUs of {host}")
    for lane in host.lanes.values():
        _expect(0 < lane.running == sum(attempt.lane is lane for attempt in running), f"a lane of {host}")
        followers = sum(attempt.lane is lane and attempt.follows is not None for attempt in host.attempts.values())
        _expect(lane.followers == followers and not (followers and lane.backlog), f"the followers on {host}")
        recalled = sum(attempt.node.state == RECALLING for attempt in lane.backlog)
        _expect(lane.recalled == recalled, f"the recalls from {host}")


def _expect(holds: bool, what: str) -> None:
    if not holds:
        raise AssertionError(f"broken invariant: {what}")
