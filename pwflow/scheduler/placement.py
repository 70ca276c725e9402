"""Puts ready tasks on hosts, and keeps account of what runs and waits there. A host never runs more than it has.

A dispatch costs by what has changed, and not by the number of hosts or tasks. To spare short tasks the round trip to
the master, some are sent ahead of their turn:

- A slot group gets a backlog of tasks that have proved short, if they are in surplus. An idle host has it recalled.
- When nothing else is ready, a chain of short tasks is sent, each to follow the one that makes its last input.
- With `lookahead`, one task waits in each slot group however long it is, so that its inputs can be sent meanwhile.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, count, islice
from math import ceil, inf

from pwflow.model.resources import CORE, Request
from pwflow.scheduler.graph import CHECKING, RECALLING, RUNNING, SENT, WAITING, Entry, Graph, TaskState
from pwflow.scheduler.hosts import UP, AttemptState, CopySet, Gang, HostSet, HostState, SlotGroup, Timetable
from pwflow.scheduler.messages import Action, AttemptId, Began, GangMember, HostId, Policy, Recall, Start, Withdraw
from pwflow.scheduler.ready_queue import GangScheduler, QueueChooser, ReadyQueue, ReadyQueues, Shares
from pwflow.scheduler.retries import MOST_FALSE_STARTS

_SHORT = 0.05
_SURPLUS = 16
_BACKLOG_SECONDS = 0.2
_BACKLOG_PER_SLOT = 256
_LARGEST_BACKLOG = 512
_ALL_BACKLOGS = 16_384  # more would only take the master's memory, since it could not keep up with them
_FEW_WAITERS = 4
_LONGEST_CHAIN = 32
_SHARE_OF_THE_RUN, _SHARE_WITH_A_PARTITION = 0.02, 0.08
_LONGEST_DELAY = 120.0
_DELAY_FOR_LAST_TASKS = 3.0
_DELAY_FOR_LOGINS = 5.0


class Placement:
    def __init__(self, hosts: HostSet, graph: Graph, actions: list[Action], policy: Policy) -> None:
        self._hosts = hosts
        self._graph = graph
        self._lookahead = policy.lookahead
        self.ready = ReadyQueues(policy.queue, hosts)
        self.chooser = QueueChooser(hosts, self.ready, dict(policy.limits))
        self.stealing = WorkStealing(hosts, self.chooser)
        self.accounting = Accounting(hosts, graph, actions, self.chooser)
        self._gang_scheduler = GangScheduler(hosts, self.ready, self.chooser)
        # Dicts serve as ordered sets: no decision may depend on the order of a set.
        self._awake: OrderedDict[HostState, None] = OrderedDict()  # have free cores, and have yet to look for a task
        self.asleep: OrderedDict[HostState, None] = OrderedDict()  # have free cores, but found no task to take
        self._durations: dict[object, float] = {}  # for each family, about the longest that its recent attempts took

    def enqueue(self, task: TaskState, queue: ReadyQueue | None) -> None:
        """`queue` is what `ready.find` returns for the task."""
        queue = self.ready.push(task, queue)
        if queue.reserved_since:
            self.chooser.review(queue)
        if self.stealing.delays.times and not task.near:
            self._end_steal_delays(inf)
        for number in task.near:
            if self._hosts.by_id[number] in self.asleep:
                self.wake(self._hosts.by_id[number])

    def _end_steal_delays(self, until: float) -> None:
        for host in self.stealing.delays.take_due(until):
            self.wake(host)

    def dequeue(self, task: TaskState) -> None:
        queue = self.ready.find(task.request, task.avoid)
        assert queue
        if queue.size == 1:
            self.chooser.served(queue)
        self.ready.pop(queue, task.entry)
        if queue.size:
            self.ready.announce(queue)
            if queue.reserved_since:
                self.chooser.review(queue)

    def dequeue_all(self, queue: ReadyQueue) -> list[TaskState]:
        self.chooser.served(queue)
        return [self.ready.pop(queue, queue.head) for _ in range(queue.size)]

    def wake(self, host: HostState) -> None:
        """Call when a host has more room, or another state."""
        self.asleep.pop(host, None)
        if host.state == UP and host.free_cores:
            self._awake[host] = None
        else:
            self._awake.pop(host, None)

    def hosts_with_room(self) -> Iterator[HostState]:
        """The hosts that are up and have free cores, the longest idle first."""
        return chain(self.asleep, self._awake)

    def reconsider(self) -> None:
        """Call when a change to some host may alter where any task is admitted."""
        for queue in self.ready.all():
            self.ready.find_head(queue)
            self.ready.announce(queue)
            if queue.reserved_since:
                self.chooser.review(queue)

    def notice_time(self) -> None:
        """A host may now end too soon for a task that has reserved it, or that counted on it for a retry."""
        for queue in self.ready.singles.values():
            if queue.largest.time and queue.reserved_since:
                self.chooser.review(queue)
            if queue.largest.time and queue.avoid:
                self.ready.announce(queue)

    def observe(self, task: TaskState, seconds: float) -> None:
        """One long attempt ends a family's backlogs at once; short ones win them back by degrees."""
        earlier = self._durations.get(task.family, 0.0) * 0.5
        self._durations[task.family] = seconds if seconds > earlier else earlier

    def dispatch(self) -> None:
        ready, accounting = self.ready, self.accounting
        if self.stealing.delays.earliest <= self._hosts.now:
            self._end_steal_delays(self._hosts.now)
        if ready.gangs:
            self._start_gangs(min((queue.head[0] for queue in ready.singles.values()), default=inf))
        self._fill_hosts()
        if ready.gangs:
            self._start_gangs(inf)
        begun, accounting.begun = accounting.begun, []
        looked_at = None
        for attempt in begun:
            group = attempt.slot_group
            if attempt.id not in accounting.attempts or attempt.host.state != UP or not group.takes_backlog:
                continue
            if ready.singles:
                if (group, attempt.task.family) != looked_at:
                    looked_at = group, attempt.task.family
                    self._fill_backlog(*looked_at)
            elif attempt.task.waiters and not (self._lookahead or self._graph.count[CHECKING]):
                self._send_followers(attempt)
        if ready.announced or self.chooser.released:
            self._fill_hosts()
        if accounting.recallable and (self._awake or self.asleep):
            self._rebalance()

    def _start_gangs(self, best_single: float) -> None:
        for task, shares in self._gang_scheduler.startable(best_single):
            self.accounting.send_gang(task, shares)
            for host in shares:
                self.wake(host)

    def _fill_hosts(self) -> None:
        """Hosts take one task each in turn, which spreads the work."""
        awake, ready, chooser = self._awake, self.ready, self.chooser
        while ready.singles:
            while chooser.released:
                self.wake(chooser.released.pop())
            if self.asleep:
                self._wake_for_announced()
            else:
                ready.announced.clear()
            if not awake:
                return
            if ready.near and len(awake) > 1:
                self._fill_with_local_tasks()
            while awake and ready.singles:
                host = awake.popitem(last=False)[0]
                queue = chooser.choose(host)
                if queue and (entry := self.stealing.pick_or_steal(queue, host) if queue.locality else queue.head):
                    self._send(queue, entry, host, ahead=False)
                    if host.free_cores:
                        awake[host] = None
                else:
                    self.asleep[host] = None

    def _fill_with_local_tasks(self) -> None:
        """Free hosts take the tasks whose inputs they hold, before any of them may steal."""
        awake, near = self._awake, self.ready.near
        turns = deque(awake if len(awake) < len(near) else map(self._hosts.by_id.__getitem__, near))
        while turns:
            host = turns.popleft()
            if host in awake and host.id in near and (queue := self.chooser.choose(host, own_first=True)):
                entry = self.stealing.pick(queue, host, own_first=True)
                if host.id in entry[3].near:
                    self._send(queue, entry, host, ahead=False)
                    self.wake(host)
                    turns.append(host)

    def _wake_for_announced(self) -> None:
        """Wake no more hosts for a queue than it has tasks. It stays announced until all hosts have been considered."""
        for queue in list(self.ready.announced):
            startable = self.chooser.startable(queue)
            sleepers, delayed = self._sleepers(queue.request, queue.avoid), self.stealing.delays.times
            takers = (host for host in sleepers if host not in delayed and self.chooser.fits(host, queue))
            woken = list(islice(takers, startable))
            for host in woken:
                self.wake(host)
            if not 0 < startable == len(woken):
                del self.ready.announced[queue]

    def _sleepers(self, request: Request, avoid: frozenset[HostId]) -> Iterator[HostState]:
        """The sleeping hosts that admit the request and are not plainly too full for it."""
        asleep, suited = self.asleep, self._hosts.suited(request)
        cores, mem, gpus = request.cores, request.mem, request.gpus
        for host in suited if len(suited) < len(asleep) else asleep:
            if host.free_cores >= cores and host.free_mem >= mem and (not gpus or host.free_gpus):
                if host in asleep and self._hosts.admits(host, request, avoid):
                    yield host

    def _send(self, queue: ReadyQueue, entry: Entry, host: HostState, ahead: bool) -> None:
        if queue.passed_over or queue.reserved_since:
            self.chooser.served(queue)
        if host.starved_since is not None and host.id in entry[3].near:
            host.starved_since = None
        request = entry[3].request
        if request.most_cores:
            request = request._replace(cores=self._cores_in_range(request, queue, host))
        self.accounting.send(self.ready.pop(queue, entry), host, ahead, request)

    def _cores_in_range(self, request: Request, own: ReadyQueue, host: HostState) -> int:
        """For `cores=(low, high)`: the cores that no ready task needs are shared among those that can use more."""
        if request.exclusive:
            return min(request.most_cores, host.total_cores)
        if host.free_cores < request.cores + CORE or host in self.chooser.reserved or self.ready.gangs:
            return request.cores
        free = 0
        for other in self._hosts.able(request):
            free += (other.cores or host.total_cores) if other.is_arriving else other.free_cores * (other.state == UP)
        spare, sharers = host.free_cores, 0
        for queue in self.ready.open_to(host, self.ready.unbound):
            asked = request if queue is own else queue.request
            if queue is own or self._hosts.admits(host, asked, queue.avoid):
                # Tasks that are being checked are likely to be ready in a moment.
                waiting = self.chooser.startable(queue) + (self._graph.count[CHECKING] if queue is own else 0)
                sizes = (host.free_mem, asked.mem), (len(host.free_gpus), asked.gpus)
                here = ceil(waiting * host.free_cores / max(free, host.free_cores))
                here = min([here, *[has // asks for has, asks in sizes if asks]])
                spare -= here * host.claim_of(asked)
                sharers += here if asked.most_cores else 0
        cores = (request.cores + spare // max(sharers, 1)) // CORE * CORE
        return max(request.cores, min(cores, request.most_cores))

    def _fill_backlog(self, group: SlotGroup, family: object) -> None:
        """`family` is that of an attempt which has just begun in the group."""
        per_slot = 1 + int(_BACKLOG_SECONDS / max(self._durations.get(family, _SHORT), 1e-6))
        per_slot = min(per_slot, _BACKLOG_PER_SLOT, 1 + _ALL_BACKLOGS // max(1, self._hosts.cores))
        depth = min(per_slot * group.running, _LARGEST_BACKLOG)
        # Topping up only a half-empty backlog lets one journal sync cover many starts.
        if len(group.backlog) > depth // 2 or group.recalled or group.followers:
            return
        host, request, reserved = group.host, group.request, self.chooser.reserved
        queue, has_turn = self.ready.find(request), False
        takes_next = self._lookahead and not request.time
        while queue and queue.size and len(group.backlog) < depth and host not in reserved:
            entry = self.stealing.pick(queue, host, into=request) if queue.locality else queue.head
            task = entry[3]
            if task.request != request or task.was_stranded or (task.near and host.id not in task.near):
                return
            is_next = takes_next and not group.backlog
            is_short = not task.temp and self._durations.get(task.family, _SHORT) < _SHORT
            if not (is_next or (is_short and queue.size > _SURPLUS)):
                return
            if not has_turn or len(self.ready.singles) > 1:  # only another queue can end this one's turn
                has_turn = self.chooser.choose(host, request) is queue and self._hosts.has_time(host, request)
            if not has_turn or host in reserved:
                return
            self._send(queue, entry, host, ahead=True)

    def _send_followers(self, first: AttemptState) -> None:
        host, group, last, length = first.host, first.slot_group, first, 0
        while last.follower:
            last, length = last.follower, length + 1
        if length > _LONGEST_CHAIN // 2 or group.backlog or host.on_probation or host in self.chooser.reserved:
            return
        while length < _LONGEST_CHAIN and len(last.task.waiters) <= _FEW_WAITERS:
            # Other readers may wait for more than this link, as does a target that names all the links.
            freed = [task for task in last.task.waiters if task.unmet <= 1]
            if len(freed) != 1 or freed[0].state != WAITING or not self._may_follow(freed[0], group):
                return
            last, length = self.accounting.send_follower(freed[0], last), length + 1

    def _may_follow(self, task: TaskState, group: SlotGroup) -> bool:
        request = task.sure_request
        if request and request.time:
            if self._hosts.is_timed:
                return False
            request = request._replace(time=0)
        return (
            request == group.request
            and self._durations.get(task.family, _SHORT) < _SHORT
            and not (task.temp or task.was_stranded)
            and task.spec.rule.steal
            and task.home in (None, group.host.id)
        )

    def _rebalance(self) -> None:
        """Recall half of each backlog that an idle host could take from."""
        self.asleep.update(self._awake)  # a host is still awake only if nothing is ready
        self._awake.clear()
        for request, groups in list(self.accounting.recallable.items()):
            idle = self._sleepers(request, frozenset())
            if any(host.has_room(request) and host not in self.chooser.reserved for host in idle):
                for group in list(groups):
                    self.accounting.recall(group, list(group.backlog)[len(group.backlog) // 2 :])


class WorkStealing:
    """Picks a host's task from a queue: one whose inputs it holds or that prefers no host, and only then another's.

    A host with no task of its own waits before it steals, for a small share of the run's time so far. That bounds what
    waiting can cost, and spares the many short tasks whose theft would move much and gain little. A host's last few
    tasks, and those of a host that is still logging in, are also left alone for a moment: they are about to run there.
    """

    def __init__(self, hosts: HostSet, chooser: QueueChooser) -> None:
        self._hosts = hosts
        self._chooser = chooser
        self.delays: Timetable[HostState] = Timetable()  # when each host that is waiting may steal

    def pick(self, queue: ReadyQueue, host: HostState, own_first: bool = False, into: Request | None = None) -> Entry:
        """The queue's head must fit the host. `own_first` and `into` are as for `QueueChooser.choose`."""
        if not queue.locality:
            return queue.head
        return self._if_it_fits(queue.locality.pick(host, own_first), queue, host, into)

    def _if_it_fits(self, entry: Entry, queue: ReadyQueue, host: HostState, into: Request | None = None) -> Entry:
        """The entry, or the head if the entry asks for a little more memory or time and so does not fit."""
        request = entry[3].request
        if request == queue.request or request == into:
            return entry
        fits = self._hosts.admits(host, request, queue.avoid) and self._chooser.has_room(host, queue, request)
        return entry if fits else queue.head

    def pick_or_steal(self, queue: ReadyQueue, host: HostState) -> Entry | None:
        """None if the host is to wait a little."""
        entry = self.pick(queue, host)
        task, now = entry[3], self._hosts.now
        if not task.near or host.id in task.near or queue.reserved_since or not queue.locality:
            return entry
        if surplus := queue.locality.surplus():
            entry = self._if_it_fits(surplus, queue, host)
        if not any(self._hosts.by_id[number].is_expected for number in entry[3].near):
            return entry
        if host.starved_since is None:
            host.starved_since = now
        since = max(host.starved_since, queue.locality.waiting_since(entry[3]))
        due = since + self._delay(entry[3], since, is_among_the_last=not surplus)
        if now >= due:
            return entry
        self.delays.add(host, due)
        return None

    def _delay(self, task: TaskState, since: float, is_among_the_last: bool) -> float:
        share = _SHARE_OF_THE_RUN if task.home is None else _SHARE_WITH_A_PARTITION
        delay = min(share * (since - self._hosts.began_at), _LONGEST_DELAY)
        if not is_among_the_last:
            return delay
        is_awaited = any(self._hosts.by_id[number].is_arriving for number in task.near)
        return max(delay, _DELAY_FOR_LOGINS if is_awaited else min(_DELAY_FOR_LAST_TASKS, task.seconds))


class Accounting:
    """Makes attempts, and counts what they take of their hosts.

    A worker starts a slot group's attempts in the order in which they were sent, each as soon as another ends. This
    class does the same on hearing of that end, so the two agree without a message for each start.
    """

    def __init__(self, hosts: HostSet, graph: Graph, actions: list[Action], chooser: QueueChooser) -> None:
        self._hosts = hosts
        self._graph = graph
        self._actions = actions
        self._chooser = chooser
        self._ids = count(1)
        self.attempts: dict[AttemptId, AttemptState] = {}
        self.begun: list[AttemptState] = []  # the attempts that have begun since the last dispatch
        self.copyable: list[AttemptState] = []  # the running attempts that speculation has yet to look at
        self.busy_cores = 0
        self.recallable: dict[Request, dict[SlotGroup, None]] = {}  # with a backlog, and no recall to answer

    def send(self, task: TaskState, host: HostState, ahead: bool, request: Request) -> None:
        task.tries += 1
        self._graph.move(task, SENT)
        attempt = self._new_attempt(task, host, request)
        backlog = attempt.slot_group.backlog
        backlog.append(attempt)
        if ahead:
            self._start(attempt, ahead)
            if len(backlog) == 1:
                self._note_recallable(attempt.slot_group)
        else:
            self._occupy(backlog[0])  # the worker gives the new slot to the attempt that has waited longest
            self._start(attempt, ahead)
            self._begin(backlog[0])

    def send_follower(self, task: TaskState, leader: AttemptState) -> AttemptState:
        task.tries += 1
        task.request = leader.request
        self._graph.move(task, SENT)
        leader.follower = attempt = self._new_attempt(task, leader.host, leader.request)
        attempt.follows = leader
        attempt.slot_group.followers += 1
        self._start(attempt, ahead=True)
        return attempt

    def send_gang(self, task: TaskState, shares: Shares) -> None:
        """All members begin at once; none is ever sent ahead."""
        task.tries += 1
        self._graph.move(task, SENT)
        self._graph.move(task, RUNNING)
        gang = Gang([self._new_attempt(task, host, share) for host, share in shares.items()])
        members = tuple(GangMember(each.id, each.host.id, each.slot_group.cores) for each in gang.members)
        for attempt in gang.members:
            attempt.gang, attempt.began_at = gang, self._hosts.now
            self._occupy(attempt)
            self._start(attempt, ahead=False, gang=members)
        self._actions.append(Began(gang.members[0].start))

    def send_copy(self, original: AttemptState, host: HostState) -> AttemptState:
        copy = self._new_attempt(original.task, host, original.request)
        copies = copy.copies = original.copies = original.copies or CopySet(original)
        copies.candidates.append(copy)
        copies.hosts.append(host)
        copy.is_copy, copy.began_at = True, self._hosts.now
        self._occupy(copy)
        self._start(copy, ahead=False, copy_of=copies.candidates[0].id)
        self._actions.append(Began(copy.start))
        return copy

    def _new_attempt(self, task: TaskState, host: HostState, request: Request) -> AttemptState:
        group = host.slot_groups.get(request)
        if group is None:
            group = host.slot_groups[request] = SlotGroup(next(self._ids), host, request)
        attempt = AttemptState()
        attempt.id, attempt.task, attempt.host = next(self._ids), task, host
        attempt.slot_group, attempt.request = group, request
        self.attempts[attempt.id] = host.attempts[attempt.id] = attempt
        return attempt

    def _start(
        self, attempt: AttemptState, ahead: bool, copy_of: AttemptId | None = None, gang: tuple[GangMember, ...] = ()
    ) -> None:
        task, group = attempt.task, attempt.slot_group
        if task.home is not None and task.home != attempt.host.id:
            task.left_home = True
        attempt.start = Start(
            attempt.id,
            task.spec,
            task.tries,
            attempt.host.id,
            group.cores,
            attempt.request.mem,
            attempt.gpus,
            group.id,
            group.running,
            ahead,
            attempt.follows.id if attempt.follows else None,
            task.false_starts < MOST_FALSE_STARTS,
            task.may_copy,
            copy_of,
            gang,
        )
        self._actions.append(attempt.start)

    def _occupy(self, attempt: AttemptState) -> None:
        attempt.slot_group.running += 1
        attempt.host.take(attempt)
        self.busy_cores += attempt.slot_group.cores
        if attempt.request.uses:
            self._chooser.count_units(attempt.request, -1)

    def _begin(self, attempt: AttemptState) -> None:
        """Call once a waiting attempt has a slot."""
        task = attempt.task
        self._stop_waiting(attempt)
        attempt.began_at = self._hosts.now
        self._graph.move(task, RUNNING)
        self._actions.append(Began(attempt.start))
        self.begun.append(attempt)
        if task.may_copy:
            self.copyable.append(attempt)

    def _stop_waiting(self, attempt: AttemptState) -> None:
        group = attempt.slot_group
        if attempt.follows:
            attempt.follows.follower = None
            attempt.follows = None
            group.followers -= 1
            return
        group.backlog.remove(attempt)
        if attempt.task.state == RECALLING:
            group.recalled -= 1
            self._note_recallable(group)
        elif self.recallable and not group.backlog:
            self._note_recallable(group)

    def _note_recallable(self, group: SlotGroup) -> None:
        if group.backlog and not group.recalled:
            self.recallable.setdefault(group.request, {})[group] = None
        elif group in self.recallable.get(group.request, ()):
            del self.recallable[group.request][group]
            if not self.recallable[group.request]:
                del self.recallable[group.request]

    def remove(self, attempt: AttemptState) -> None:
        """A running attempt's slot passes to its follower, or else to the first of the backlog, or else is freed."""
        host, group = attempt.host, attempt.slot_group
        del self.attempts[attempt.id], host.attempts[attempt.id]
        if attempt.task.state != RUNNING:
            self._stop_waiting(attempt)
        elif attempt.follower:
            attempt.follower.task.unmet = 0
            self._begin(attempt.follower)
        elif group.backlog:
            self._begin(group.backlog[0])
        else:
            group.running -= 1
            host.release(attempt)
            self.busy_cores -= group.cores
            if group.request.uses:
                self._chooser.count_units(group.request, 1)
            if not group.running:
                del host.slot_groups[group.request]

    def cut_followers(self, attempt: AttemptState) -> list[AttemptState]:
        """Put the tasks that were to follow an attempt back to waiting for their inputs, and return their attempts."""
        cut = []
        while attempt.follower:
            attempt = attempt.follower
            cut.append(attempt)
            self.remove(attempt)
            self._graph.move(attempt.task, WAITING)
            attempt.task.tries -= 1
        return cut

    def withdraw_followers(self, attempt: AttemptState) -> None:
        self._actions += [Withdraw(follower.start) for follower in self.cut_followers(attempt)]

    def clear(self, host: HostState) -> list[AttemptState]:
        """Take the attempts off a lost host whose followers are cut: the backlog first, so that none of it begins."""
        attempts = sorted(host.attempts.values(), key=lambda attempt: attempt.task.state == RUNNING)
        for attempt in attempts:
            self.remove(attempt)
        return attempts

    def recall(self, group: SlotGroup, backlog: list[AttemptState]) -> None:
        """A recall only asks. Each attempt stays here until the worker returns it, or it turns out to have begun."""
        attempts = [attempt for attempt in backlog if attempt.task.state == SENT]
        for attempt in attempts:
            self._graph.move(attempt.task, RECALLING)
        group.recalled += len(attempts)
        self._note_recallable(group)
        if attempts:
            self._actions.append(Recall(group.host.id, [attempt.id for attempt in attempts]))

    def recall_all(self, host: HostState) -> None:
        for group in host.slot_groups.values():
            self.recall(group, list(group.backlog))
        if followers := [attempt.id for attempt in host.attempts.values() if attempt.follows]:
            self._actions.append(Recall(host.id, followers))
