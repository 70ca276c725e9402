"""What must hold of the scheduler's state after every event, recomputed from scratch. Only tests call this."""

from __future__ import annotations

from typing import NoReturn

from pwflow.scheduler.graph import DONE, FENCED, READY, RECALLING, RUNNING, SENT, WAITING, TaskState
from pwflow.scheduler.scheduler import WORKING, Scheduler
from pwflow.scheduler.state import LEAVING, RETIRED, UP, CopySet, Gang, HostState

_PLACED = frozenset((SENT, RECALLING, RUNNING))


def validate(scheduler: Scheduler) -> None:
    """Raises AssertionError, naming what is wrong."""
    _validate_graph(scheduler)
    for host in scheduler.hosts.by_id:
        _validate_host(scheduler, host)
    _validate_queue(scheduler)


def _validate_graph(scheduler: Scheduler) -> None:
    tasks = scheduler.graph.tasks
    count = dict.fromkeys(scheduler.graph.count, 0)
    holders, unexpanded, waits = [0] * len(tasks), [0] * len(tasks), [0] * len(tasks)
    for task in tasks:
        count[task.state] += 1
        if task.deps:
            if task.holding:
                for dep in task.deps:
                    holders[dep.id] += 1
            if task.awaits_expansion or task.unexpanded:
                for dep in task.deps:
                    unexpanded[dep.id] += 1
        for waiter in task.waiters:
            waits[waiter.id] += 1
    if count != scheduler.graph.count:
        _broken("the counts of states")
    on_hosts = scheduler.accounting.attempts
    placed = [each for each in on_hosts.values() if not each.copies or each in each.copies.candidates]
    attempts = {attempt.task: attempt for attempt in placed}
    gangs = {attempt.gang for attempt in placed if attempt.gang}
    copy_sets = {attempt.copies for attempt in placed if attempt.copies}
    alone = sum(not (attempt.gang or attempt.copies) for attempt in placed)
    if not len(attempts) == alone + len(gangs) + len(copy_sets) == count[SENT] + count[RECALLING] + count[RUNNING]:
        _broken("one attempt, gang or set of copies for each placed task")
    for gang in gangs:
        _validate_gang(scheduler, gang)
    for copies in copy_sets:
        _validate_copies(scheduler, copies)
    fenced = [*scheduler.fences.times, *(attempt.task for attempt in scheduler.late.values())]
    if len(fenced) != count[FENCED] or any(task.state != FENCED for task in fenced):
        _broken("the fenced tasks")
    for task in tasks:
        state = task.state
        if task.holders != holders[task.id] or task.unexpanded != unexpanded[task.id]:
            _broken(f"the holders and unexpanded readers of {task}")
        if state == WAITING:
            if not 0 < task.unmet == waits[task.id]:
                _broken(f"what {task} waits for")
        elif state in _PLACED:
            if task not in attempts:
                _broken(f"{task} has an attempt")
            if task.deps and not task.lost_input:
                leader = attempts[task].follows
                _validate_inputs(scheduler, task, leader.task if leader else None)
        elif state == READY and task.deps:
            _validate_inputs(scheduler, task, None)


def _validate_gang(scheduler: Scheduler, gang: Gang) -> None:
    task = gang.members[0].task
    if task.state != RUNNING or len({member.host for member in gang.members}) != task.request.nodes:
        _broken(f"{task} has all its hosts")
    if not gang.unended or any(member.id not in scheduler.accounting.attempts for member in gang.unended):
        _broken(f"the members of {task}")


def _validate_copies(scheduler: Scheduler, copies: CopySet) -> None:
    if (
        len(set(copies.hosts)) < len(copies.hosts)
        or (copies.is_decided and len(copies.candidates) > 1)
        or not all(each.id in scheduler.accounting.attempts and each.task.may_copy for each in copies.candidates)
    ):
        _broken(f"the copies of {copies.candidates[0].task}")


def _validate_inputs(scheduler: Scheduler, task: TaskState, leader: TaskState | None) -> None:
    for dep in task.deps:
        if dep.state != DONE and dep is not leader:
            _broken(f"{task} follows its inputs")
        if not dep.present or (dep.covers_temps and scheduler.graph.absent_inputs(task)):
            _broken(f"{task} has its temps")


def _validate_host(scheduler: Scheduler, host: HostState) -> None:
    if host.state not in (UP, RETIRED, LEAVING):
        if host.attempts or host.slot_groups:
            _broken(f"{host} has no attempts")
        return
    if host.state == LEAVING and not host.attempts:
        _broken(f"{host} is let go once it is empty")
    cores, mem, gpus = host.total_cores, host.mem or 0, host.free_gpus
    running, following, recalled = [], [], []
    for attempt in host.attempts.values():
        if attempt.task.state == RUNNING:
            running.append(attempt.slot_group)
            cores -= host.claim_of(attempt.request)
            mem -= attempt.request.mem
            gpus = [*gpus, *attempt.gpus]
        elif attempt.follows:
            following.append(attempt.slot_group)
        elif attempt.task.state == RECALLING:
            recalled.append(attempt.slot_group)
    if not (0 <= cores == host.free_cores and 0 <= mem == host.free_mem):
        _broken(f"the cores and memory of {host}")
    if (gpus or host.gpu_count) and not len(gpus) == len(set(gpus)) == host.gpu_count:
        _broken(f"the GPUs of {host}")
    for group in host.slot_groups.values():
        if not 0 < group.running == running.count(group):
            _broken(f"a slot group of {host}")
        if group.followers != following.count(group) or (group.followers and group.backlog):
            _broken(f"the followers on {host}")
        is_recallable = group in scheduler.accounting.recallable.get(group.request, ())
        if group.recalled != recalled.count(group) or is_recallable != bool(group.backlog and not group.recalled):
            _broken(f"the recalls from {host}")


def _validate_queue(scheduler: Scheduler) -> None:
    placement = scheduler.placement
    ready, chooser = placement.ready, placement.chooser
    size = sum(queue.size for queue in ready.all())
    near = {
        (number, queue)
        for queue in ready.singles.values()
        if queue.locality
        for entry in queue.entries()
        for number in entry[3].near
    }
    if near != {(number, queue) for number, queues in ready.near.items() for queue in queues}:
        _broken("the index of tasks by the hosts of their inputs")
    if sum(bool(queue.reserved_since) for queue in ready.gangs.values()) > 1:
        _broken("only one gang holds hosts back")
    for queue in ready.singles.values():
        is_bound = queue.largest.only and scheduler.state == WORKING
        if is_bound and not any(scheduler.hosts.able(queue.largest, in_time=False)):
            _broken(f"{queue.head[3]} is not bound to hosts that are gone")
        if queue not in ready.announced:
            for host in placement.asleep:
                # A queue's tasks differ a little in memory, which only a host with nothing else to do must not miss.
                is_excused = host in chooser.released or host in placement.stealing.delays.times
                if not is_excused and not (queue.largest.mem and host.attempts):
                    if chooser.fits(host, queue) and scheduler.hosts.admits(host, queue.request, queue.avoid):
                        _broken(f"{host} does not sleep while {queue.head[3]} fits")
    if size != scheduler.graph.count[READY]:
        _broken("the queue")
    for name, limit in chooser.limits.items():
        for attempt in scheduler.accounting.attempts.values():
            if attempt.request.uses and attempt.task.state == RUNNING:
                limit -= dict(attempt.request.uses).get(name, 0)
        if not 0 <= limit == chooser.free_units[name]:
            _broken(f"the limit {name}")
    for host, queue in chooser.reserved.items():
        if not (host.state == UP and queue.size > 0 and (queue.reserved_host is host or host in (queue.shares or ()))):
            _broken(f"the reservation of {host}")


def _broken(what: str) -> NoReturn:
    raise AssertionError(f"broken invariant: {what}")
