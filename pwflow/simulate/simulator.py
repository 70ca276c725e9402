"""Plays the master and all the workers for the core, and keeps the clock."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from statistics import fmean
from typing import Any, NamedTuple

from pwflow.data.nearness import Holdings, Strays, tally
from pwflow.errors import PwflowError
from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import OVER, Scheduler
from pwflow.scheduler.state import Attempt, Host, Node
from pwflow.simulate.scenario import Chance, Scenario, Task, Workload, demands_of, earliest_ends

_ENOUGH = 1 << 60
_NO_HOLDINGS = Holdings({}, 0, False)


class Outcome(NamedTuple):
    makespan: float
    bound: float
    """The longest path, or all work spread evenly, at the best luck that copies could have."""
    use: float
    """The share of the cores' time that attempts held."""
    slowdown: float
    slowdown_deviation: float
    """These are over the tasks, of the time from ready to done as a multiple of the task's own."""
    wasted: float
    """The share of the held time that went into attempts that failed or were beaten."""
    remote: float
    """The share of the bytes from other tasks that were read from another host."""


class Simulator:
    def __init__(self, workload: Workload, scenario: Scenario, seed: int) -> None:
        self._workload, self._scenario = workload, scenario
        self._chance = Chance(workload, scenario, seed)
        hosts = [
            Host(n, spec.name, spec.cores, labels=spec.labels, is_local=spec.is_local)
            for n, spec in enumerate(scenario.hosts)
        ]
        self.core = Scheduler(hosts, scenario.policy)
        self._requests: dict[Request, Request] = {}
        self._nodes: list[Node] = []
        for task in workload.tasks:
            self._nodes.append(self._node(task))
        if scenario.partition:
            self._partition()
        self.now = 0.0
        self._events: deque[m.Event] = deque()
        self._ends: list[tuple[float, int, bool]] = []
        self._running: dict[int, Attempt] = {}
        self._ready_at: dict[int, float] = {}
        self._attempts = [0] * len(self._nodes)
        self._stored_on: dict[str, tuple[int, ...]] = {}
        self._strays = Strays()
        self._slowdowns: list[float] = []
        self._held = self._wasted = self._read = self._read_remotely = 0.0
        self._performers: dict[type, Callable[[Any], object]] = {
            m.Check: lambda action: self.check(action.node),
            m.Connect: self._connect,
            m.Began: lambda action: self.begin(action.attempt),
            m.Recall: lambda action: self._events.extend(map(m.Returned, action.attempts)),
            m.Cancel: lambda action: self._end(action.attempt, "cancelled"),
            m.Verdict: self._judged,
            m.Accept: lambda action: self.accept(action.attempt),
            m.Withdraw: lambda action: self._running.pop(action.attempt.id, None),
            m.Fail: _refuse,
        }

    def _node(self, task: Task) -> Node:
        node = Node(len(self._nodes), task.name, [self._nodes[need] for need in task.needs], task)
        node.family, node.priority, node.steal, node.retries = task.family, task.priority, task.steal, _ENOUGH
        node.seconds = task.seconds if self._scenario.knows_times or not task.seconds else 1.0
        if not task.seconds:
            node.group = node.stands_for_inputs = True
        elif self._scenario.policy.speculate and task.may_copy and task.request.nodes == 1:
            node.may_copy, node.is_timed = True, self._scenario.knows_times
        if task.temp:
            node.temp = node.wanted = True
        return node

    def _partition(self) -> None:
        from pwflow.data.metis import Metis
        from pwflow.data.partitioning import partition

        knows = self._scenario.knows_times
        sizes = [sum(size for _, size in task.makes) if knows else None for task in self._workload.tasks]
        cores = [host.cores or 1 for host in self._scenario.hosts]
        for node, host in partition(self._nodes, sizes, cores, Metis()).items():
            node.home = host

    def run(self) -> Outcome:
        arrivals, core, events = self._chance.arrivals(), self.core, self._events
        coming = deque(arrivals)
        while True:
            while coming and coming[0][0] <= self.now:
                nodes = [self._nodes[number] for number in coming.popleft()[1]]
                events.append(m.Planned(nodes, [node for node in nodes if not node.temp], more=bool(coming)))
            while events:
                self._handle(events.popleft())
            self._handle(m.Tick(self.now))
            if core.state == OVER:
                return self._outcome(arrivals)
            if not events:
                while self._ends and self._ends[0][1] not in self._running:
                    heappop(self._ends)
                deadline = core.deadline()
                soonest = min(self._ends[0][0] if self._ends else inf, coming[0][0] if coming else inf)
                self.advance(max(self.now, soonest if deadline is None else min(soonest, deadline)))

    def advance(self, now: float) -> None:
        assert now < inf, "the core waits for nothing"
        self.now = now
        while self._ends and self._ends[0][0] <= now:
            _, number, succeeded = heappop(self._ends)
            if (attempt := self._running.get(number)) and attempt.node.may_copy and succeeded:
                self._events.append(m.Finished(number, True))
            elif attempt:
                self._end(attempt, "ok" if succeeded else "failed")

    def _handle(self, event: m.Event) -> None:
        for action in self.core.handle(event):
            if perform := self._performers.get(type(action)):
                perform(action)

    def _connect(self, action: m.Connect) -> None:
        spec = self._scenario.hosts[action.host.id]
        gpus = list(map(str, range(spec.gpus or 0)))
        self._events.append(m.HostUp(action.host, spec.cores or 1, spec.mem or _ENOUGH, gpus))

    def _tally(self, task: Task) -> Holdings:
        return tally(task.reads, self._hosts_of, self._stored_on) if task.reads else _NO_HOLDINGS

    def _hosts_of(self, path: str, _: str | None) -> tuple[int, ...] | None:
        return self._stored_on.get(path)

    def check(self, node: Node) -> None:
        if node.group:
            self._events.append(m.Fresh(node))
            return
        self._ready_at.setdefault(node.id, self.now)
        found, request = self._tally(node.task), node.task.request
        self._strays.follow(node, found.by_host)
        if request not in self._requests:
            self._requests[request] = _within(request, self._scenario)
        near = tuple(found.by_host.items()) if len(self._scenario.hosts) > 1 else ()
        self._events.append(m.Stale(node, self._requests[request], near=near, fresh=found.is_fresh))

    def begin(self, attempt: Attempt) -> None:
        node, host, scenario = attempt.node, attempt.host.id, self._scenario
        found = self._tally(node.task)
        self._strays.ran_on(node, host)
        remote = found.known - found.by_host.get(host, 0)
        for path, _, _ in node.task.reads if scenario.keeps_copies else ():
            if host not in self._stored_on.get(path, [host]):
                self._stored_on[path] += (host,)
        self._read += found.known
        self._read_remotely += remote
        factor, fails_at = self._chance.fate(node.id, self._attempts[node.id])
        members = attempt.gang.members if attempt.gang else [attempt]
        self._attempts[node.id] += 1
        factor *= max(scenario.slowdown.on_host(member.host.id) for member in members)
        seconds = self.seconds_of(attempt, factor * (1 if fails_at is None else fails_at), remote)
        for member in members:
            self._running[member.id] = member
            heappush(self._ends, (self.now + seconds, member.id, fails_at is None))

    def seconds_of(self, attempt: Attempt, factor: float, remote_bytes: int) -> float:
        own: float = attempt.node.task.seconds * factor
        return own + remote_bytes / self._scenario.bandwidth + self._workload.overheads.task

    def _judged(self, action: m.Verdict) -> None:
        self._end(action.attempt, "ok" if action.may_publish else "cancelled")

    def _end(self, attempt: Attempt, outcome: str) -> None:
        if self._running.pop(attempt.id, None):
            seconds = self.now - attempt.began_at
            self.release(attempt, attempt.host.claim_of(attempt.request) / CORE, outcome)
            written = sum(size for _, size in attempt.node.task.makes) if outcome == "ok" else 0
            self._events.append(m.Ended(attempt.id, outcome, seconds - self._workload.overheads.task, written))

    def release(self, attempt: Attempt, cores: float, outcome: str) -> None:
        held = cores * (self.now - attempt.began_at)
        self._held += held
        self._wasted += held * (outcome != "ok")

    def accept(self, attempt: Attempt) -> None:
        node = attempt.node
        for path, _ in node.task.makes:
            self._stored_on[path] = (attempt.host.id,)
        self._slowdowns.append((self.now - self._ready_at[node.id]) / node.task.seconds)

    def _outcome(self, arrivals: list[tuple[float, list[int]]]) -> Outcome:
        (_, tasks, _, overheads), scenario = self._workload, self._scenario
        fastest = min(map(scenario.slowdown.on_host, range(len(scenario.hosts))))
        luck = self._chance.best_luck
        seconds = [t.seconds and t.seconds * luck(n) * fastest + overheads.task for n, t in enumerate(tasks)]
        came_at = {number: when for when, part in arrivals for number in part}
        path = max(earliest_ends(tasks, seconds, [came_at[number] for number in range(len(tasks))]))
        bound = max(path, sum(demands_of(tasks, seconds, scenario.hosts)) / scenario.cores)
        mean, makespan = fmean(self._slowdowns), overheads.start + self.now
        return Outcome(
            makespan,
            overheads.start + bound,
            self._held / (scenario.cores * makespan),
            mean,
            fmean([(each - mean) ** 2 for each in self._slowdowns]) ** 0.5,
            self._wasted / self._held,
            self._read_remotely / max(self._read, 1),
        )


def _within(request: Request, scenario: Scenario) -> Request:
    """Without what the pretend hosts say nothing about."""
    hosts = scenario.hosts
    if all(spec.gpus is None for spec in hosts):
        request = request._replace(gpus=0)
    if not any(spec.is_local for spec in hosts):
        request = request._replace(local=False)
    if all(spec.place is None for spec in hosts):  # they are not from a hosts file
        request = request._replace(allow=(), deny=(), labels=frozenset())
    return request._replace(first=_within(request.first, scenario)) if request.first else request


def _refuse(action: m.Fail) -> None:
    raise PwflowError(f"{action.node.name} could not run on that cluster: {action.cause}")
