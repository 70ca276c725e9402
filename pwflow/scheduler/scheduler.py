"""The scheduler's one entry point, `handle(event) -> actions`, and what it does about each event.

The scheduler makes every decision of a run, and is pure: it has no clock and does no I/O, so the same events always
give the same actions. Other packages see only this module and the messages, so they cannot change its state.

A task's way through this file is `_on_planned`, `_on_must_run`, `_enqueue`, `_on_tick` (which places it) and
`_on_ended`. A task whose host was lost is fenced until that host is swept or its lease has surely run out, so two
attempts never write one output at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import TYPE_CHECKING, Any, get_args

from pwflow.model.frontend import TaskId
from pwflow.model.paths import show_circle
from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.graph import CHECKING, DONE, FAILED, FENCED, READY, RUNNING, SKIPPED, WAITING, Graph, TaskState
from pwflow.scheduler.hosts import (
    LEAVING,
    LOST,
    UP,
    AttemptState,
    Gang,
    HostSet,
    HostState,
    Logins,
    Timetable,
    why_unfit,
)
from pwflow.scheduler.placement import Placement
from pwflow.scheduler.ready_queue import ReadyQueue
from pwflow.scheduler.retries import MOST_FALSE_STARTS, MOST_REMAKES, Fences, HostFailures, RetryBudgets

if TYPE_CHECKING:
    from pwflow.scheduler.autoscaling import Autoscaling
    from pwflow.scheduler.speculation import Speculation

WORKING, DRAINING, KILLING, OVER = "working", "draining", "killing", "over"

_MOST_WASTED_ROUNDS = 5  # a gang fails once this many times its hosts have come and gone unused


class Scheduler:
    """Outside this package, use only `handle`, `state`, and the read-only questions that follow `handle`."""

    def __init__(self, hosts: Sequence[m.HostShape], policy: m.Policy, stories: bool = False) -> None:
        """With `stories`, each task's changes of state are kept for `story`."""
        self.state = WORKING
        self.policy = policy
        self._actions: list[m.Action] = []
        self.hosts = HostSet(hosts)
        self.graph = Graph(self._actions, policy, stories)
        self.placement = Placement(self.hosts, self.graph, self._actions, policy)
        self.accounting = self.placement.accounting
        self.fences = Fences()
        # Attempts that did not see their inputs. Their tasks are fenced until their hosts do, or are gone.
        self.late: dict[m.AttemptId, AttemptState] = {}
        self.orphans: dict[str, m.Occupied] = {}  # the attempts of a dead master that still run
        self._tasks = self.graph.tasks
        self._logins = Logins(self.hosts.by_id, self._actions)
        self._ends: Timetable[HostState] = Timetable()
        self._new_hosts: list[HostState] = []  # a lifetime counts from the first Tick that can use the host
        self._failures = HostFailures(self.hosts.by_id, policy.host_failures)
        self._budgets = RetryBudgets(self.hosts, self._failures, policy.retries)
        self._more_to_come = self._ran_to_its_end = self._has_progressed = False
        self._autoscaling: Autoscaling | None = None
        self._speculation: Speculation | None = None
        if policy.speculate:
            from pwflow.scheduler import speculation

            self._speculation = speculation.Speculation(self.hosts, self.placement, self._actions, policy)
        self._handlers: dict[type, Callable[[Any], None]] = {
            m.Planned: self._on_planned,
            m.UpToDate: lambda event: self.graph.finish(self._tasks[event.task], event.present),
            m.MustRun: self._on_must_run,
            m.Grew: self._on_grew,
            m.CheckFailed: lambda event: self._fail(self._tasks[event.task], event.cause),
            m.Unwanted: self._on_unwanted,
            m.Moved: self._on_moved,
            m.Partitioned: self._on_partitioned,
            m.FilesLost: self._on_files_lost,
            m.Ended: self._on_ended,
            m.Finished: self._on_finished,
            m.Returned: self._on_returned,
            m.Preempted: self._on_preempted,
            m.Visible: self._on_visible,
            m.Expect: self._on_expect,
            m.Unexpect: self._on_unexpect,
            m.HostAdded: lambda event: self.hosts.add(*event),
            m.Occupied: self._on_occupied,
            m.Vacated: self._on_vacated,
            m.HostUp: self._on_host_up,
            m.Rescheduled: self._on_rescheduled,
            m.SoftwarePending: self._on_software_pending,
            m.Drain: self._on_drain,
            m.HostLost: self._on_host_lost,
            m.HostsWanted: self._on_hosts_wanted,
            m.Stop: self._on_stop,
            m.Tick: self._on_tick,
        }

    def handle(self, *events: m.Event) -> list[m.Action]:
        """Take in events in their order, and return what is to be done, in its order."""
        graph, handlers = self.graph, self._handlers
        for event in events:
            graph.cause = event
            (handlers.get(type(event)) or self._load_handler(event))(event)
            if graph.target_lost:
                self._stop_if_target_lost()
        actions = self._actions[:]
        self._actions.clear()
        return actions

    def deadline(self) -> float | None:
        """When the next Tick is due, if nothing happens before."""
        earliest = self._ends.earliest
        if self.state == WORKING:
            delays = self.placement.stealing.delays
            earliest = min(earliest, self._logins.earliest, self.fences.earliest, delays.earliest)
            if self._speculation:
                earliest = min(earliest, self._speculation.earliest)
        return earliest if earliest < inf and self.state != OVER else None

    @property
    def target_lost(self) -> bool:
        """Whether some target has failed, or needs a task that has."""
        return self.graph.target_lost

    def task_status(self, number: TaskId) -> m.TaskStatus:
        task = self._tasks[number]
        return m.TaskStatus(task.state == READY, task.state == DONE, task.wanted, task.pinned)

    def done_tasks(self) -> list[TaskId]:
        return [task.id for task in self._tasks if task.state == DONE]

    def check_of(self, number: TaskId) -> m.Check:
        """The request for the check that a task is waiting for."""
        task = self._tasks[number]
        return m.Check(task.spec, task.tries + 1, task.wanted)

    def request_of(self, number: TaskId) -> Request:
        return self._tasks[number].request

    def has_outputs(self, number: TaskId) -> bool:
        """False if the task is done, but its outputs have since been deleted or lost."""
        return self._tasks[number].present

    def host_status(self, number: m.HostId) -> m.HostStatus:
        host = self.hosts.by_id[number]
        return m.HostStatus(host.was_up, host.is_connected, bool(host.attempts), host.total_cores // CORE)

    def other_machines(self) -> dict[m.HostId, int]:
        """The cores of each host that takes work, but for those on the master's machine."""
        return {
            host.id: host.total_cores // CORE for host in self.hosts.present if host.state == UP and not host.is_local
        }

    def awaits_other_machines(self) -> bool:
        """Whether a host on another machine is on its first login, or a pool will bring one for the ready tasks."""
        pools = (pool for queue in self.placement.ready.all() for pool in self.hosts.prospects_for(queue.largest))
        return self.state == WORKING and (
            any(host.is_arriving and not host.is_local for host in self.hosts.present)
            or any(not pool.is_open for pool in pools)
        )

    def has_running_partners(self, number: m.AttemptId) -> bool:
        """Whether another member of this attempt's gang has yet to end."""
        attempt = self.accounting.attempts.get(number)
        return bool(attempt and attempt.gang and attempt.gang.unended.keys() - {attempt})

    def savings(self) -> m.Saving | None:
        """The time that speculative copies have saved, or None without speculation."""
        return self._speculation.savings.estimate() if self._speculation else None

    def why_unfit(self, request: Request) -> str | None:
        """Why no host, present or expected, could run a request, or None."""
        return why_unfit(request, self.hosts, self.placement.chooser.limits, in_time=False)

    def story(self, number: TaskId) -> list[str]:
        return (self.graph.stories or {}).get(number, [])

    def _load_handler(self, event: m.Event) -> Callable[[Any], None]:
        """Autoscaling and the planning of builds are loaded at their first event, since most runs need neither."""
        from pwflow.scheduler.provisioning_messages import BuildEvent, ScalingEvent

        if isinstance(event, m.AddPool | ScalingEvent):
            from pwflow.scheduler.autoscaling import Autoscaling

            self._autoscaling = Autoscaling(self.hosts, self.placement, self._actions)
            self._handlers |= dict.fromkeys(get_args(m.AddPool | ScalingEvent), self._autoscaling.handle)
        else:
            from pwflow.scheduler.builds import BuildPlanner

            self._handlers |= dict.fromkeys(get_args(BuildEvent), BuildPlanner(self._actions).handle)
        return self._handlers[type(event)]

    # A task's way from its plan to a ready queue

    def _on_planned(self, event: m.Planned) -> None:
        self.graph.add(self._create(event, None), [self._tasks[number] for number in event.targets])
        self._more_to_come = event.more

    def _on_grew(self, event: m.Grew) -> None:
        later = self._tasks[event.task]
        self.graph.grow(later, self._create(event, later), [self._tasks[number] for number in event.deps])

    def _create(self, event: m.Planned | m.Grew, asked_by: TaskState | None) -> list[TaskState]:
        tasks = self.graph.create(event.tasks, asked_by)
        if self._speculation:
            self._speculation.added(tasks)
        return tasks

    def _on_must_run(self, event: m.MustRun) -> None:
        number, request, seconds, fence, near, fresh, also_needs = event
        task = self._tasks[number]
        if request.local in self._logins.unused and self.state == WORKING:
            self._logins.begin(request.local)
        if task.needs_check:  # a plain task stores no such flag
            task.needs_check = False
        if task.home is not None and near:
            _follow_inputs(task, dict(near))
        if task.is_unwanted:
            self._fail(task, None)
        elif task.times_lost > MOST_REMAKES:
            self._fail(task, f"its files were lost {task.times_lost} times, each time with the only host that had them")
        elif fence:
            task.request = request
            self.graph.move(task, FENCED)
            self.fences.put_up(task, *fence)
        elif absent := (task.deps and self.graph.absent_inputs(task)) or [self._tasks[each] for each in also_needs]:
            self.graph.remake_inputs(task, absent)
            if task.avoid:  # a host that waits for this retry may be the only one that can remake the inputs
                self._failures.given_up(task)
                self.placement.reconsider()
        else:
            if seconds is not None:
                task.revise_rank(seconds)
                if task.may_copy and seconds:
                    task.seconds, task.is_timed = seconds, True
            if request.time or task.time:
                task.time = request.time
            if (near or task.home is not None or task.input_hosts) and self.policy.affinity:
                task.input_hosts = _best_holders(near) if task.home is None else (task.home,)
                task.fresh = fresh
            task.request = self._budgets.with_enough_memory(task, request) if task.mem_floor else request
            self.graph.move(task, READY)
            self._enqueue(task)

    def _enqueue(self, task: TaskState, in_time: bool = False) -> None:
        """Queue a ready task, or fail it if no host can run it. With `in_time`, a host must also have time for it."""
        if task.time or task.time_floor or task.request.time or task.input_hosts or task.near:
            self._adapt_request(task)
        request = task.request
        queue = self.placement.ready.find(request, task.avoid)
        is_new = queue is None or request.mem > queue.largest.mem or request.time > queue.largest.time
        if self.state == WORKING and (is_new or in_time):
            if self.hosts.is_exhausted and not request.local:
                self._give_up()
            elif cause := why_unfit(request, self.hosts, self.placement.chooser.limits, in_time):
                self._fail(task, cause)
                return
        self.placement.enqueue(task, queue)

    def _adapt_request(self, task: TaskState) -> None:
        """Bring into a task's request what depends on the hosts of the moment: its time, and where it must stay."""
        request, hosts = task.request, self.hosts
        time = max(0 if request.resumes else task.time, task.time_floor) if hosts.is_timed else 0
        if time != request.time or request.only:
            request = request._replace(time=time, only=())
        holders = map(hosts.by_id.__getitem__, task.input_hosts if not task.avoid and request.nodes == 1 else ())
        able = [host for host in holders if host.is_expected and not host.lacks(request)]
        task.near = tuple([host.id for host in able if hosts.has_time(host, request)])
        must_stay = task.near and not (task.spec.rule.steal and self.policy.steal)
        task.request = request._replace(only=task.near) if must_stay else request
        task.queued_at = hosts.now

    def _requeue(self, queues: Iterable[ReadyQueue], in_time: bool = False) -> None:
        for task in [task for queue in list(queues) for task in self.placement.dequeue_all(queue)]:
            self._enqueue(task, in_time)

    def _make_ready_again(self, task: TaskState) -> None:
        if task.needs_check or task.is_unwanted:
            self._check_again(task)
        else:
            self.graph.move(task, READY)
            self._enqueue(task)

    def _check_again(self, task: TaskState) -> None:
        if task.is_unwanted:
            self._fail(task, None)
        else:
            self.graph.check(task)

    def _fail(self, task: TaskState, cause: str | None) -> None:
        self.graph.move(task, SKIPPED if task.is_unwanted else FAILED)
        if task.avoid:
            self._failures.given_up(task)
            self.placement.reconsider()
        is_needed = self.graph.fail(task)
        if task.is_unwanted:
            return
        scaling = self._autoscaling if cause and self._has_progressed and not self.accounting.attempts else None
        if scaling and scaling.leave_to_next_job(task.request.time, self.hosts.now):
            return
        self._actions.append(m.Fail(task.spec, cause, not is_needed))

    def _on_unwanted(self, event: m.Unwanted) -> None:
        task = self._tasks[event.task]
        task.is_unwanted, task.sure_request = True, None
        if task.state == READY:
            self.placement.dequeue(task)
        elif task.state == FENCED:
            self.fences.discard(task)
            self.late = {number: attempt for number, attempt in self.late.items() if attempt.task is not task}
        if task.state in (WAITING, READY, FENCED):
            self._fail(task, None)
        elif task.tries:
            for attempt in [attempt for attempt in self.accounting.attempts.values() if attempt.task is task]:
                if event.kill:
                    self._actions.append(m.Cancel(attempt.start, at_once=False))
                elif attempt.follows:
                    self._actions.append(m.Recall(attempt.host.id, [attempt.id]))
                elif task.state != RUNNING:
                    self.accounting.recall(attempt.slot_group, [attempt])

    def _on_moved(self, event: m.Moved) -> None:
        task, holders = self._tasks[event.task], _best_holders(event.near)
        if task.state == READY and self.policy.affinity and task.home is None and holders != task.input_hosts:
            self.placement.dequeue(task)
            task.input_hosts = holders
            self._enqueue(task)

    def _on_partitioned(self, event: m.Partitioned) -> None:
        for number, host in event.homes.items():
            self._tasks[number].home = host
        for number, stake in event.stakes.items():
            self._tasks[number].stake = stake

    def _on_files_lost(self, event: m.FilesLost) -> None:
        for number in event.wanted:
            self._tasks[number].wanted = True
        named = [self._tasks[number] for number in dict.fromkeys(event.tasks)]
        lost = [task for task in named if task.state == DONE and task.present]
        if not lost:
            return
        for task in lost:
            task.times_lost += 1
        if self._ran_to_its_end:  # outputs may still be on their way to the master then
            self.state, self._ran_to_its_end = WORKING, False
        for reader in self.graph.lose(lost):
            reader.sure_request, reader.needs_check = None, True
            if reader.state == READY:
                self.placement.dequeue(reader)
                self._check_again(reader)

    # The ends of attempts

    def _on_ended(self, event: m.Ended) -> None:
        attempt = self.accounting.attempts.get(event.attempt)
        if attempt is None or attempt.task.state != RUNNING:
            return
        host = attempt.host
        outcome = "evicted" if host.is_evicted and event.outcome != "ok" else event.outcome
        host.written += event.written
        if gang := attempt.gang:
            if attempt in gang.unended:
                gang.seconds = max(gang.seconds, event.seconds)
                gang.advanced = gang.advanced or event.advanced
                self._member_ended(gang, attempt, outcome)
            return
        if not (attempt.copies and self._dismiss(attempt, outcome)):
            if outcome == "ok":
                self._succeeded(attempt, event.seconds)
            else:
                self.accounting.withdraw_followers(attempt)
                self._unsuccessful(attempt, attempt, outcome, event.advanced)
        if host.free_cores or host.state == LEAVING:  # else the slot has passed to a waiting attempt
            self._slot_freed(host)

    def _succeeded(self, attempt: AttemptState, seconds: float) -> None:
        task, host = attempt.task, attempt.host
        self._has_progressed = True
        self._actions.append(m.Accept(attempt.start, attempt.copies.saved if attempt.copies else 0.0))
        if attempt.gang:
            self._remove(attempt)
        else:
            self.accounting.remove(attempt)
        self.placement.observe(task, seconds)
        if self._speculation and task.may_copy:
            self._speculation.succeeded(attempt, seconds)
        self.graph.finish(task)
        host.losses = 0
        if task.avoid or host.is_suspect:
            for blamed, failures in self._failures.succeeded(task, host):
                if self._budgets.retire(blamed):
                    self._actions.append(m.Retire(blamed.id, failures))
                    self.accounting.recall_all(blamed)
                    self._host_changed(blamed)
            self.placement.reconsider()

    def _unsuccessful(self, attempt: AttemptState, cause: AttemptState, outcome: str, advanced: bool | None) -> None:
        """`cause` is the attempt itself, or the member of its gang that had this outcome."""
        task, budgets = attempt.task, self._budgets
        if outcome in ("late", "unfed"):
            task.false_starts += 1
            outcome = "failed" if task.false_starts > MOST_FALSE_STARTS else outcome
        if outcome == "late" and not task.is_unwanted:
            is_watched = cause.id in self.accounting.attempts and not (cause.gang and cause in cause.gang.see_inputs)
            self._withdraw(attempt)
            self.graph.move(task, FENCED)
            self.late[cause.id] = cause
            if not is_watched:
                self._stop_watching(cause.id)
            return
        was_stopped = outcome in ("cancelled", "evicted") and self.state == KILLING
        why = budgets.charge_eviction(cause, advanced) if outcome == "evicted" and not was_stopped else None
        is_free = outcome in ("advanced", "unfed", "evicted")
        again = not (was_stopped or why or task.is_unwanted) and (is_free or budgets.charge_failure(cause, outcome))
        self._reject(attempt, outcome, again)
        self._remove(attempt)
        if was_stopped:
            self._make_ready_again(task)
        elif again:
            self._check_again(task)
            self.placement.reconsider()
        else:
            self._fail(task, why)

    def _lost(self, attempt: AttemptState, cause: AttemptState, evicted: bool, host: int | None, until: float) -> None:
        """Fence the task of an attempt that went down with its host, or fail it if it has no budget left."""
        task, why = attempt.task, None
        if evicted:
            why = self._budgets.charge_eviction(cause, None) if task.state == RUNNING else None
        elif not self._budgets.charge_loss(cause):
            why = f"its host was lost {len(task.lost_on)} times while it ran; it may be what brings them down"
            why += f". The last time, {cause.host.why_gone}" * bool(cause.host.why_gone)
        self._reject(attempt, "lost", not (why or task.is_unwanted))
        self.graph.move(task, FENCED)
        if why or task.is_unwanted:
            self._fail(task, why)
        else:
            self.fences.put_up(task, host, until)

    def _on_preempted(self, event: m.Preempted) -> None:
        if attempt := self.accounting.attempts.get(event.attempt):
            attempt.task.sure_request, attempt.task.needs_check = None, True
            self._on_returned(m.Returned(event.attempt))

    def _on_returned(self, event: m.Returned) -> None:
        attempt = self.accounting.attempts.get(event.attempt)
        if attempt is None:
            return
        if attempt.gang:
            if attempt in attempt.gang.unended:
                self._member_ended(attempt.gang, attempt, "returned")
        elif self._dismiss(attempt, "returned"):
            self._slot_freed(attempt.host)
        elif attempt.follows:
            self.accounting.withdraw_followers(attempt.follows)
        else:
            self.accounting.withdraw_followers(attempt)
            self._withdraw(attempt)
            self._slot_freed(attempt.host)
            self._make_ready_again(attempt.task)

    def _member_ended(self, gang: Gang, member: AttemptState, outcome: str) -> None:
        """All members keep their slots until the last has ended."""
        was_well = gang.outcome == "ok"
        gang.note(member, outcome)
        if not gang.unended:
            self._gang_ended(gang)
        elif was_well and outcome != "ok":
            self._actions += (m.Cancel(other.start, at_once=False) for other in gang.unended)

    def _gang_ended(self, gang: Gang) -> None:
        first = gang.members[0]
        cause = gang.cause or first
        if gang.lost:
            self._remove(first)
            unswept = [host for host in gang.lost if not host.is_connected]
            until = max((gang.lost[host] for host in unswept), default=0)
            self._lost(first, cause, gang.outcome == "evicted", unswept[0].id if len(unswept) == 1 else None, until)
        elif gang.outcome == "ok":
            self._succeeded(first, gang.seconds)
        elif gang.outcome == "returned" or (gang.outcome == "cancelled" and self.state not in (WORKING, KILLING)):
            if gang.has_begun:
                self._reject(first, "cancelled", again=False)
                self._remove(first)
            else:
                self._withdraw(first)
            self._make_ready_again(first.task)
        else:
            self._unsuccessful(first, cause, gang.outcome, gang.advanced)
        for member in gang.members:
            self._slot_freed(member.host)

    def _on_finished(self, event: m.Finished) -> None:
        if self._speculation and (attempt := self.accounting.attempts.get(event.attempt)):
            self._speculation.give_verdicts(attempt, event.succeeded)

    def _on_visible(self, event: m.Visible) -> None:
        attempt = self.accounting.attempts.get(event.attempt)
        if attempt and attempt.gang:  # the other members are still being stopped
            attempt.gang.see_inputs.add(attempt)
        self._stop_watching(event.attempt)

    def _stop_watching(self, number: m.AttemptId) -> None:
        if attempt := self.late.pop(number, None):
            self._check_again(attempt.task)

    def _dismiss(self, attempt: AttemptState, outcome: str) -> bool:
        """True if the attempt's end does not count, since its task has another attempt."""
        return self._speculation is not None and self._speculation.dismiss(attempt, outcome)

    def _reject(self, attempt: AttemptState, outcome: str, again: bool) -> None:
        culprit = attempt.gang.cause if attempt.gang else None
        self._actions.append(m.Reject(attempt.start, outcome, again, culprit.start if culprit else None))

    def _withdraw(self, attempt: AttemptState) -> None:
        self._actions.append(m.Withdraw(attempt.start))
        self._remove(attempt)
        attempt.task.tries -= 1

    def _remove(self, attempt: AttemptState) -> None:
        """Take an attempt, or all of its gang, off the hosts that still have them."""
        for member in attempt.gang.members if attempt.gang else [attempt]:
            if member.id in self.accounting.attempts:
                self.accounting.remove(member)

    def _slot_freed(self, host: HostState) -> None:
        self.placement.wake(host)
        if host.state == LEAVING and not host.attempts:
            self._release_host(host)

    # Hosts that are expected, come, reach their end, are drained or are lost

    def _on_expect(self, event: m.Expect) -> None:
        expected = self.hosts.stand_in(event.prospect)
        if expected not in self.hosts.prospects:
            self.hosts.prospects.append(expected)
        if expected.lifetime < inf:
            self._start_timing()
        self.hosts.recount()

    def _on_unexpect(self, event: m.Unexpect) -> None:
        if (expected := self.hosts.stand_in(event.prospect)) in self.hosts.prospects:
            self.hosts.prospects.remove(expected)
            expected.why_gone = event.cause
            self._host_changed(None)

    def _on_occupied(self, event: m.Occupied) -> None:
        self.orphans[event.key] = event
        self.placement.chooser.count_units(event.request, -1)
        if event.host is not None:
            self.hosts.by_id[event.host].orphans[event.key] = event

    def _on_vacated(self, event: m.Vacated) -> None:
        if orphan := self.orphans.pop(event.key, None):
            self.placement.chooser.count_units(orphan.request, 1)
            if orphan.host is not None:
                host = self.hosts.by_id[orphan.host]
                del host.orphans[event.key]
                host.count_orphans()
                self.placement.wake(host)
            self.placement.reconsider()

    def _on_host_up(self, event: m.HostUp) -> None:
        host = self.hosts.by_id[event.host]
        if host.is_given_up:
            return
        host.come_up(event.cores, event.mem, list(event.gpus))
        for task in self.fences.take_swept(host.id):
            self._check_again(task)
        if host.origin or event.ends_at < inf:
            self._new_hosts.append(host)
        self._on_rescheduled(m.Rescheduled(host.id, event.ends_at))

    def _on_rescheduled(self, event: m.Rescheduled) -> None:
        host = self.hosts.by_id[event.host]
        if not host.is_connected or host.is_evicted:
            return
        host.ends_at = event.ends_at
        self._ends.discard(host)
        if event.ends_at < inf:
            self._ends.add(host, event.ends_at)
            self._start_timing()
        self._host_changed(host)

    def _start_timing(self) -> None:
        """Put tasks' times into their requests. Until some host has an end, those would only split the queues."""
        if not self.hosts.is_timed:
            self.hosts.is_timed = True
            self.hosts.recount()
            self.placement.reconsider()
            self._requeue(self.placement.ready.all())

    def _on_software_pending(self, event: m.SoftwarePending) -> None:
        host = self.hosts.by_id[event.host]
        host.awaited_software = event.software_envs
        self.placement.wake(host)
        self.placement.reconsider()

    def _on_drain(self, event: m.Drain) -> None:
        host = self.hosts.by_id[event.host]
        if host.is_given_up or host.is_evicted:
            return
        host.state = LEAVING
        self.accounting.recall_all(host)
        if event.evict:
            host.is_evicted = True
            self._actions += (m.Cancel(attempt.start, at_once=False) for attempt in reversed(host.attempts.values()))
        if host.attempts:
            self._host_changed(host)
        else:
            self._release_host(host)

    def _release_host(self, host: HostState) -> None:
        host.state, host.is_given_up = LOST, True
        self._logins.discard(host)
        self._actions.append(m.Drained(host.id))
        self._disconnected(host)
        self._host_changed(host)

    def _on_host_lost(self, event: m.HostLost) -> None:
        host = self.hosts.by_id[event.host]
        if host.is_given_up:
            return
        evicted, host.why_gone = event.evicted or host.is_evicted, event.cause
        self._logins.lost(host, event.now, event.for_good)
        self._disconnected(host)
        for attempt in list(host.attempts.values()):
            # Followers may have started, but need no fence of their own: they wait for a task that has one.
            for follower in self.accounting.cut_followers(attempt):
                follower.task.was_stranded = True
                self._reject(follower, "lost", again=True)
        for attempt in self.accounting.clear(host):
            if attempt.gang is None:
                if not self._dismiss(attempt, "lost"):
                    self._lost(attempt, attempt, evicted, host.id, event.safe_at)
            elif attempt in attempt.gang.unended:
                attempt.gang.lost[host] = event.safe_at
                self._member_ended(attempt.gang, attempt, "evicted" if evicted else "lost")
        self._host_changed(host)

    def _disconnected(self, host: HostState) -> None:
        host.is_connected = False
        self._ends.discard(host)
        for number in [number for number, attempt in self.late.items() if attempt.host is host]:
            self._stop_watching(number)
        if host.is_given_up and host.is_added:
            self.hosts.forget(host)
            if host.origin and host.was_up and not (host.has_worked or host.origin.is_open) and self.state == WORKING:
                self._count_wasted_host(host)

    def _count_wasted_host(self, host: HostState) -> None:
        """Fail a gang whose hosts keep missing each other, as when jobs are queued for longer than they last."""
        for queue in list(self.placement.ready.gangs.values()):
            nodes = queue.request.nodes
            queue.hosts_wasted += not host.lacks(queue.request.share(1))
            if queue.hosts_wasted > _MOST_WASTED_ROUNDS * nodes:
                cause = (
                    f"it needs {nodes} hosts at once, and {queue.hosts_wasted} have come and gone without ever being"
                    f" there together for long enough; give the pool nodes: {nodes}, or more time"
                )
                for task in self.placement.dequeue_all(queue):
                    self._fail(task, cause)

    def _host_changed(self, host: HostState | None) -> None:
        """Look again at what can run where. With None, it is the prospects that have changed."""
        self.hosts.recount()
        if host:
            self.placement.wake(host)
        self.placement.reconsider()
        if self.state != WORKING:
            return
        if self.hosts.is_exhausted and any(not task.request.local for task in self.fences.times):
            self._give_up()
        for queue in self.placement.ready.all():
            if self.state == WORKING and not self.hosts.can_run(queue.largest, in_time=False):
                self._requeue([queue])

    # The run as a whole

    def _on_tick(self, event: m.Tick) -> None:
        hosts, now = self.hosts, event.now
        hosts.now = now
        if hosts.began_at == inf:
            hosts.began_at = now
        if self._new_hosts or self._ends.earliest <= now:
            self._follow_lifetimes(now)
        if self.state == WORKING:
            if self.fences.earliest <= now:
                for task in self.fences.take_due(now):
                    self._check_again(task)
            if self._logins.earliest <= now:
                self._logins.try_again(now)
            if hosts.is_timed:
                self.placement.notice_time()
                bound = [each for each in self.placement.ready.singles.values() if each.largest.only]
                self._requeue(each for each in bound if each.largest.time and not hosts.can_run(each.largest))
        if self.state == WORKING:
            self.placement.dispatch()
            if self._speculation:
                self._speculation.start_copies()
        if hosts.is_timed and not self.accounting.attempts:
            self._fail_tasks_out_of_time()
        if not self.accounting.attempts:
            self._end_if_nothing_is_left()
        if self._autoscaling:
            self._autoscaling.tick(now, self.state == WORKING)

    def _follow_lifetimes(self, now: float) -> None:
        for host in self._new_hosts:
            host.lifetime = host.ends_at - now
            if host.origin:
                host.origin.samples.append(host)
        if self._new_hosts:
            self._new_hosts.clear()
            self._host_changed(None)
        for host in self._ends.take_due(now):
            self._on_drain(m.Drain(host.id, evict=True))
        self._stop_if_target_lost()

    def _fail_tasks_out_of_time(self) -> None:
        """Fail the tasks that no host has time for. They are kept until now so that the time left is still used."""
        count = self.graph.count
        while self.state == WORKING and not (self.accounting.attempts or count[CHECKING] or count[FENCED]):
            too_long = [queue for queue in self.placement.ready.all() if not self.hosts.can_run(queue.request)]
            if not too_long:
                return
            self._requeue(too_long, in_time=True)
            self._stop_if_target_lost()
            if self.state == WORKING:
                self.placement.dispatch()

    def _end_if_nothing_is_left(self) -> None:
        count = self.graph.count
        while self.state == WORKING:
            if count[CHECKING] or count[READY] or count[FENCED]:
                return
            if not count[WAITING]:
                if self._more_to_come:
                    return
                self._ran_to_its_end = True
                break
            cycle = self.graph.find_cycle()
            self._fail(cycle[0], "it depends on itself: " + show_circle([task.spec.name for task in cycle + cycle[:1]]))
        self.state = OVER

    def _on_hosts_wanted(self, _: m.HostsWanted) -> None:
        if self.state == WORKING and not all(host.is_local for host in self._logins.unused.get(False, ())):
            self._logins.begin(False)

    def _on_stop(self, event: m.Stop) -> None:
        self._ran_to_its_end = False
        self._stop(event.how)

    def _stop_if_target_lost(self) -> None:
        if self.graph.target_lost and self.state == WORKING and self.policy.on_failure != "continue":
            self._stop(self.policy.on_failure)

    def _give_up(self) -> None:
        self._actions.append(m.GiveUp())
        self._stop("wait")

    def _stop(self, how: str) -> None:
        if how == "wait":
            if self.state == WORKING:
                self.state = DRAINING
                for host in self.hosts.present:
                    self.accounting.recall_all(host)
        elif self.state != OVER and (self.state != KILLING or how == "now"):
            self.state = KILLING
            # Backlogs are cancelled first, or the end of a running attempt would start one of their attempts.
            for attempt in reversed(self.accounting.attempts.values()):
                self._actions.append(m.Cancel(attempt.start, at_once=how == "now"))


def _best_holders(near: m.InputBytes) -> tuple[m.HostId, ...]:
    """The hosts with at least half as many bytes as the one that has most."""
    most = max((size for _, size in near), default=0)
    return tuple(sorted({host for host, size in near if 2 * size >= most > 0}))


def _follow_inputs(task: TaskState, by_host: dict[m.HostId, int]) -> None:
    """Move a task's home to the host with most of its input bytes, if that outweighs what the partition planned.

    The plan is worth nothing once a dependency has left its own home, since this task's was chosen to match that one.
    """
    stake = 0 if any(dep.left_home for dep in task.deps) else task.stake
    best = max(by_host, key=by_host.__getitem__)
    if task.home is not None and by_host[best] > by_host.get(task.home, 0) + stake:
        task.home, task.left_home = best, True
