"""What must hold of the scheduler's state after every event, recomputed from scratch."""

from __future__ import annotations

from pwflow.scheduler.graph import DONE, FENCED, READY, RECALLING, RUNNING, SENT, WAITING, TaskState
from pwflow.scheduler.hosts import LEAVING, RETIRED, UP, CopySet, Gang, HostState
from pwflow.scheduler.scheduler import WORKING, Scheduler

_PLACED = frozenset((SENT, RECALLING, RUNNING))


def validate(scheduler: Scheduler) -> None:
    """Raises AssertionError, naming the rule that is broken."""
    try:
        _validate_graph(scheduler)
        for host in scheduler.hosts.by_id:
            _validate_host(scheduler, host)
        _validate_queue(scheduler)
    except AssertionError as error:
        raise AssertionError(f"broken invariant: {error}") from None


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
    assert count == scheduler.graph.count, "the counts of states"
    on_hosts = scheduler.accounting.attempts
    placed = [each for each in on_hosts.values() if not each.copies or each in each.copies.candidates]
    attempts = {attempt.task: attempt for attempt in placed}
    gangs = {attempt.gang for attempt in placed if attempt.gang}
    copy_sets = {attempt.copies for attempt in placed if attempt.copies}
    alone = sum(not (attempt.gang or attempt.copies) for attempt in placed)
    placed_tasks = count[SENT] + count[RECALLING] + count[RUNNING]
    assert len(attempts) == alone + len(gangs) + len(copy_sets) == placed_tasks, "one attempt, gang or copy set a task"
    for gang in gangs:
        _validate_gang(scheduler, gang)
    for copies in copy_sets:
        _validate_copies(scheduler, copies)
    fenced = [*scheduler.fences.times, *(attempt.task for attempt in scheduler.late.values())]
    assert len(fenced) == count[FENCED] and all(task.state == FENCED for task in fenced), "the fenced tasks"
    for task in tasks:
        state = task.state
        assert task.holders == holders[task.id], f"the holders of {task}"
        assert task.unexpanded == unexpanded[task.id], f"the unexpanded readers of {task}"
        if state == WAITING:
            assert 0 < task.unmet == waits[task.id], f"what {task} waits for"
        elif state in _PLACED:
            assert task in attempts, f"{task} has an attempt"
            if task.deps and not task.needs_check:
                leader = attempts[task].follows
                _validate_inputs(scheduler, task, leader.task if leader else None)
        elif state == READY and task.deps:
            _validate_inputs(scheduler, task, None)


def _validate_gang(scheduler: Scheduler, gang: Gang) -> None:
    task, hosts = gang.members[0].task, {member.host for member in gang.members}
    assert task.state == RUNNING and len(hosts) == task.request.nodes, f"{task} has all its hosts"
    are_placed = all(member.id in scheduler.accounting.attempts for member in gang.unended)
    assert gang.unended and are_placed, f"the members of {task}"


def _validate_copies(scheduler: Scheduler, copies: CopySet) -> None:
    rule = f"the copies of {copies.candidates[0].task}"
    assert len(set(copies.hosts)) == len(copies.hosts), rule
    assert not copies.is_decided or len(copies.candidates) == 1, rule
    assert all(each.id in scheduler.accounting.attempts and each.task.may_copy for each in copies.candidates), rule


def _validate_inputs(scheduler: Scheduler, task: TaskState, leader: TaskState | None) -> None:
    for dep in task.deps:
        assert dep.state == DONE or dep is leader, f"{task} follows its inputs"
        assert dep.present and not (dep.covers_temps and scheduler.graph.absent_inputs(task)), f"{task} has its temps"


def _validate_host(scheduler: Scheduler, host: HostState) -> None:
    if host.state not in (UP, RETIRED, LEAVING):
        assert not (host.attempts or host.slot_groups), f"{host} has no attempts"
        return
    assert host.state != LEAVING or host.attempts, f"{host} is let go once it is empty"
    cores, mem, gpus = host.total_cores - host.lent[0], (host.mem or 0) - host.lent[1], host.free_gpus + host.lent[2]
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
    assert 0 <= cores == host.free_cores and 0 <= mem == host.free_mem, f"the cores and memory of {host}"
    assert len(gpus) == len(set(gpus)) == (host.gpu_count or 0), f"the GPUs of {host}"
    for group in host.slot_groups.values():
        assert 0 < group.running == running.count(group), f"a slot group of {host}"
        assert group.followers == following.count(group), f"the followers on {host}"
        assert not (group.followers and group.backlog), f"{host} has followers or a backlog"
        is_recallable = group in scheduler.accounting.recallable.get(group.request, ())
        assert group.recalled == recalled.count(group), f"the recalls from {host}"
        assert is_recallable == bool(group.backlog and not group.recalled), f"the recalls from {host}"


def _validate_queue(scheduler: Scheduler) -> None:
    placement = scheduler.placement
    ready, chooser = placement.ready, placement.chooser
    size = sum(queue.size for queue in ready.all())
    located = [queue for queue in ready.singles.values() if queue.locality]
    near = {(number, queue) for queue in located for entry in queue.entries() for number in entry[3].near}
    indexed = {(number, queue) for number, queues in ready.near.items() for queue in queues}
    assert near == indexed, "the index of tasks by the hosts of their inputs"
    assert sum(bool(queue.reserved_since) for queue in ready.gangs.values()) <= 1, "only one gang holds hosts back"
    for queue in ready.singles.values():
        if queue.largest.only and scheduler.state == WORKING:
            able = scheduler.hosts.able(queue.largest, in_time=False)
            assert any(able), f"{queue.head[3]} is not bound to hosts that are gone"
        if queue not in ready.announced:
            for host in placement.asleep:
                # A queue's tasks differ a little in memory, which only a host with nothing else to do must not miss.
                is_excused = host in chooser.released or host in placement.stealing.delays.times
                if not is_excused and not (queue.largest.mem and host.attempts):
                    fits = chooser.fits(host, queue) and scheduler.hosts.admits(host, queue.request, queue.avoid)
                    assert not fits, f"{host} does not sleep while {queue.head[3]} fits"
    unbound = [queue for queue in ready.singles.values() if not queue.largest.only]
    assert ready.unbound == sorted(unbound, key=lambda queue: queue.head), "the order of the queues"
    assert size == scheduler.graph.count[READY], "the queue"
    for name, limit in chooser.limits.items():
        running = (attempt for attempt in scheduler.accounting.attempts.values() if attempt.task.state == RUNNING)
        own = sum(dict(attempt.request.uses).get(name, 0) for attempt in running if attempt.request.uses)
        limit -= own + sum(dict(orphan.request.uses).get(name, 0) for orphan in scheduler.orphans.values())
        # Orphans alone may seem to exceed a limit: one that its master gave up counts until it is known to be over.
        assert limit == chooser.free_units[name] and (limit >= 0 or not own), f"the limit {name}"
    for host, queue in chooser.reserved.items():
        is_known = queue.reserved_host is host or host in (queue.shares or ())
        assert host.state == UP and queue.size > 0 and is_known, f"the reservation of {host}"
