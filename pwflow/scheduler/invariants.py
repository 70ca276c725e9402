"""What must hold after every event, recomputed from scratch. For tests and simulations."""

from __future__ import annotations

from typing import NoReturn

from pwflow.scheduler.scheduler import WORKING, Scheduler
from pwflow.scheduler.state import (
    DONE,
    FENCED,
    LEAVING,
    READY,
    RECALLING,
    RETIRED,
    RUNNING,
    SENT,
    UP,
    WAITING,
    Gang,
    Host,
    Node,
    Race,
)

_PLACED = frozenset((SENT, RECALLING, RUNNING))


def validate(core: Scheduler) -> None:
    """Raises AssertionError, naming what is wrong. Nodes must be numbered from 0, without gaps."""
    _validate_graph(core)
    for host in core.hosts:
        _validate_host(core, host)
    _validate_queue(core)


def _validate_graph(core: Scheduler) -> None:
    nodes = core.graph.nodes
    count = dict.fromkeys(core.states.count, 0)
    holders, gates, waits = [0] * len(nodes), [0] * len(nodes), [0] * len(nodes)
    for node in nodes:
        count[node.state] += 1
        if node.deps:
            if node.holding:
                for dep in node.deps:
                    holders[dep.id] += 1
            if node.awaits_expansion or node.gates:
                for dep in node.deps:
                    gates[dep.id] += 1
        for waiter in node.waiters:
            waits[waiter.id] += 1
    if count != core.states.count:
        _broken("the counts of states")
    placed = [
        attempt for attempt in core.accounting.attempts.values() if not attempt.race or attempt in attempt.race.runners
    ]
    attempts = {attempt.node: attempt for attempt in placed}
    gangs = {attempt.gang for attempt in placed if attempt.gang}
    races = {attempt.race for attempt in placed if attempt.race}
    alone = sum(not (attempt.gang or attempt.race) for attempt in placed)
    if not len(attempts) == alone + len(gangs) + len(races) == count[SENT] + count[RECALLING] + count[RUNNING]:
        _broken("one attempt, gang or race for each placed task")
    for gang in gangs:
        _validate_gang(core, gang)
    for race in races:
        _validate_race(core, race)
    fenced = [*core.fences.times, *(attempt.node for attempt in core.late.values())]
    if len(fenced) != count[FENCED] or any(node.state != FENCED for node in fenced):
        _broken("the fenced tasks")
    for node in nodes:
        state = node.state
        if node.holders != holders[node.id] or node.gates != gates[node.id]:
            _broken(f"the holders and gates of {node}")
        if state == WAITING:
            if not 0 < node.unmet == waits[node.id]:
                _broken(f"what {node} waits for")
        elif state in _PLACED:
            if node not in attempts:
                _broken(f"{node} has an attempt")
            if node.deps and not node.lost_input:
                leader = attempts[node].follows
                _validate_inputs(core, node, leader.node if leader else None)
        elif state == READY and node.deps:
            _validate_inputs(core, node, None)


def _validate_gang(core: Scheduler, gang: Gang) -> None:
    node = gang.members[0].node
    if node.state != RUNNING or len({member.host for member in gang.members}) != node.request.nodes:
        _broken(f"{node} has all its hosts")
    if not gang.unended or any(member.id not in core.accounting.attempts for member in gang.unended):
        _broken(f"the members of {node}")


def _validate_race(core: Scheduler, race: Race) -> None:
    if (
        len(set(race.hosts)) < len(race.hosts)
        or (race.is_decided and len(race.runners) > 1)
        or not all(runner.id in core.accounting.attempts and runner.node.may_copy for runner in race.runners)
    ):
        _broken(f"the copies of {race.runners[0].node}")


def _validate_inputs(core: Scheduler, node: Node, leader: Node | None) -> None:
    for dep in node.deps:
        if dep.state != DONE and dep is not leader:
            _broken(f"{node} follows its inputs")
        if not dep.present or (dep.covers_temps and core.graph.absent_inputs(node)):
            _broken(f"{node} has its temps")


def _validate_host(core: Scheduler, host: Host) -> None:
    if host.state not in (UP, RETIRED, LEAVING):
        if host.attempts or host.slot_groups:
            _broken(f"{host} has no attempts")
        return
    if host.state == LEAVING and not host.attempts:
        _broken(f"{host} is let go once it is empty")
    cores, mem, gpus = host.total_cores, host.mem or 0, host.free_gpus
    running, following, recalled = [], [], []
    for attempt in host.attempts.values():
        if attempt.node.state == RUNNING:
            running.append(attempt.slot_group)
            cores -= host.claim_of(attempt.request)
            mem -= attempt.request.mem
            gpus = gpus + attempt.gpus
        elif attempt.follows:
            following.append(attempt.slot_group)
        elif attempt.node.state == RECALLING:
            recalled.append(attempt.slot_group)
    if not (0 <= cores == host.free_cores and 0 <= mem == host.free_mem):
        _broken(f"the cores and memory of {host}")
    if (gpus or host.gpu_count) and not len(gpus) == len(set(gpus)) == host.gpu_count:
        _broken(f"the GPUs of {host}")
    for slot_group in host.slot_groups.values():
        if not 0 < slot_group.running == running.count(slot_group):
            _broken(f"a lane of {host}")
        if slot_group.followers != following.count(slot_group) or (slot_group.followers and slot_group.backlog):
            _broken(f"the followers on {host}")
        is_spare = slot_group in core.accounting.spare.get(slot_group.request, ())
        if slot_group.recalled != recalled.count(slot_group) or is_spare != bool(
            slot_group.backlog and not slot_group.recalled
        ):
            _broken(f"the recalls from {host}")


def _validate_queue(core: Scheduler) -> None:
    placement = core.placement
    ready, chooser = placement.ready, placement.chooser
    size = sum(line.size for line in ready.all_lines())
    near = {
        (number, line)
        for line in ready.lines.values()
        if line.locality_index
        for entry in line.entries()
        for number in entry[3].near
    }
    if near != {(number, line) for number, lines in ready.near.items() for line in lines}:
        _broken("the index of tasks by the hosts of their inputs")
    if sum(bool(line.reserved_since) for line in ready.gangs.values()) > 1:
        _broken("only one gang holds hosts back")
    for line in ready.lines.values():
        if line.largest.only and not any(core.pool.able(line.largest, in_time=False)) and core.state == WORKING:
            _broken(f"{line.head[3]} is not bound to hosts that are gone")
        if line not in ready.news:
            for host in placement.asleep:
                # A line's tasks differ a little in memory, which only a host with nothing else to do must not miss.
                is_excused = host in chooser.released or host in placement.affinity.hesitant.times
                if not is_excused and not (line.largest.mem and host.attempts):
                    if chooser.fits(host, line) and core.pool.admits(host, line.request, line.avoid):
                        _broken(f"{host} does not sleep while {line.head[3]} fits")
    if size != core.states.count[READY]:
        _broken("the queue")
    for name, limit in chooser.limits.items():
        for attempt in core.accounting.attempts.values():
            if attempt.request.uses and attempt.node.state == RUNNING:
                limit -= dict(attempt.request.uses).get(name, 0)
        if not 0 <= limit == chooser.free_units[name]:
            _broken(f"the limit {name}")
    for host, line in chooser.reserved.items():
        if not (host.state == UP and line.size > 0 and (line.reserved_host is host or host in (line.shares or ()))):
            _broken(f"the reservation of {host}")


def _broken(what: str) -> NoReturn:
    raise AssertionError(f"broken invariant: {what}")
