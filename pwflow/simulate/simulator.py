"""Runs the real scheduler on a workload, playing the master and all the workers, on a simulated clock.

A `Scenario` has the conditions of one run, and `Chance` its random draws. The readers of options raise ValueError.
"""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable
from heapq import heappop, heappush
from math import inf
from random import Random
from statistics import fmean
from typing import Any, NamedTuple

from pwflow.cluster.host_entries import MAX_GPUS
from pwflow.cluster.spec import HostSpec
from pwflow.config.copy_table import MOST_COPIES
from pwflow.config.settings import CHOICES, Settings, convert_setting, whole_number
from pwflow.config.units import parse_size
from pwflow.data.storage import Holdings, holdings_of
from pwflow.errors import PwflowError
from pwflow.model.frontend import RuleSpec, TaskId, TaskSpec
from pwflow.model.resources import CORE, Request
from pwflow.scheduler import messages as m
from pwflow.scheduler.messages import Policy, policy_of
from pwflow.scheduler.scheduler import OVER, Scheduler
from pwflow.simulate.workload import SimulatedTask, Workload, demands_of, earliest_ends, parts_of

_ENOUGH = 1 << 60  # of retries or of memory
_NO_HOLDINGS = Holdings({}, 0, False)
_MOST_HOSTS = 100_000
_MOST_SEEDS = 100_000
_SAMPLE = 20_000
_FORMS = {"pareto": "MIN,SHAPE", "lognormal": "SIGMA", "uniform": "LOW,HIGH", "hosts": "N,FACTOR"}


class Slowdown(NamedTuple):
    """What each attempt's time is multiplied by. With `hosts`, the factor goes by the host and not by chance."""

    kind: str = "uniform"
    first: float = 1.0
    second: float = 1.0

    def draw(self, random: Random) -> float:
        if self.kind == "pareto":
            return self.first * random.paretovariate(self.second)
        if self.kind == "lognormal":
            return random.lognormvariate(0, self.first)
        return 1.0 if self.kind == "hosts" else random.uniform(self.first, self.second)

    def on_host(self, number: int) -> float:
        return self.second if self.kind == "hosts" and number < self.first else 1.0

    @property
    def is_random(self) -> bool:
        return self.kind != "hosts" and self != Slowdown()


class Scenario(NamedTuple):
    hosts: tuple[HostSpec, ...]
    policy: Policy = Policy()
    bandwidth: float = math.inf
    failure_rate: float = 0.0
    slowdown: Slowdown = Slowdown()
    load: float | None = None
    """The share of the cores that arriving tasks would keep busy, or None if all tasks are there at the start."""
    partition: bool = False
    keeps_copies: bool = False  # True if a host keeps what it has read, as under staged storage
    knows_times: bool = True

    @property
    def is_random(self) -> bool:
        return bool(self.failure_rate or self.load or self.slowdown.is_random)

    @property
    def cores(self) -> int:
        return sum(host.cores or 0 for host in self.hosts)


def read_number(text: str, least: float, below: float) -> float:
    try:
        number = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        number = math.nan
    if not least <= number < below:
        raise ValueError(f"{text!r} is not a number from {least:g} to below {below:g}")
    return number


def read_slowdown(text: str) -> Slowdown:
    found = re.fullmatch(r"\s*(\w+)\s*[:(](.*?)\)?\s*", text.lower())
    kind, values = (found[1], found[2].split(",")) if found else ("", [])
    if kind not in _FORMS or len(values) != len(_FORMS[kind].split(",")):
        raise ValueError(f"{text!r} is not one of {', '.join(map(':'.join, _FORMS.items()))}")
    numbers = [read_number(value, 1e-3, 10 if kind == "lognormal" else 1e6) for value in values]
    if kind == "pareto" and numbers[1] <= 1:
        raise ValueError("a Pareto distribution has no mean unless its shape is over 1")
    return Slowdown(kind, *numbers)


def read_cluster(text: str) -> tuple[HostSpec, ...]:
    found = re.fullmatch(r"(\d+)[x*](\d+)(?::([^:]*)(?::(\d+))?)?", text.lower())
    if not found:
        raise ValueError(f"{text!r} is not HOSTSxCORES[:MEMORY[:GPUS]], like 8x16 or 8x16:64G:2")
    cores, mem = whole_number(found[2], 1, 1 << 20), parse_size(found[3]) if found[3] else None
    gpus = whole_number(found[4], 0, MAX_GPUS) if found[4] else None
    return tuple(HostSpec(f"host{n + 1}", cores, mem, gpus) for n in range(whole_number(found[1], 1, _MOST_HOSTS)))


def read_seeds(text: str) -> range:
    first, dash, last = text.partition("-")
    start = whole_number(first, 0) if dash else 1
    seeds = range(start, whole_number(last if dash else first, start) + 1)
    if len(seeds) > _MOST_SEEDS:
        raise ValueError(f"that is over the limit of {_MOST_SEEDS:,} seeds")
    return seeds


def read_policy(text: str, settings: Settings) -> Policy:
    """Read a queue, a kind of speculation, or both joined by `+`. What is left out is as in the settings."""
    queue, speculate = settings.queue, settings.speculate
    for part in filter(None, text.split("+", 1)):
        if part.lower() in CHOICES["queue"]:
            queue = part.lower()
            continue
        try:
            value = convert_setting("speculate", part)[1]
        except ValueError as error:
            raise ValueError(f"{error}, nor of {', '.join(CHOICES['queue'])}") from None
        speculate = value if isinstance(value, str) else None
    return policy_of(settings._replace(queue=queue, speculate=speculate))


class Chance:
    """All that a seed decides. It does not depend on the policy, so policies meet the same luck and can be compared."""

    def __init__(self, workload: Workload, scenario: Scenario, seed: int) -> None:
        self._workload = workload
        self._scenario = scenario
        self._seed = seed
        self._rounds: list[list[tuple[float, float | None]]] = []

    def draw(self, task: int, attempt: int) -> tuple[float, float | None]:
        """An attempt's slowdown, and the share of its time after which it fails, if it does."""
        scenario = self._scenario
        if not (scenario.failure_rate or scenario.slowdown.is_random):
            return 1.0, None
        while attempt >= len(self._rounds):
            random, rate = Random(f"{self._seed} {len(self._rounds)}"), scenario.failure_rate
            draws = ((scenario.slowdown.draw(random), random.random()) for _ in self._workload.tasks)
            self._rounds.append([(factor, point / rate if point < rate else None) for factor, point in draws])
        return self._rounds[attempt][task]

    def best_luck(self, task: int) -> float:
        """The least slowdown among a task's first attempt and all the copies that it could get."""
        return min(self.draw(task, attempt)[0] for attempt in range(1 + MOST_COPIES))

    def arrivals(self) -> list[tuple[float, list[int]]]:
        """When each set of tasks comes. With no copies and no failures, they would keep the load's share busy."""
        scenario, tasks = self._scenario, self._workload.tasks
        if not scenario.load:
            return [(0.0, list(range(len(tasks))))]
        parts, sample = parts_of(tasks), Random(0)
        slowdown = fmean(scenario.slowdown.draw(sample) for _ in range(_SAMPLE))
        work = sum(demands_of(tasks, [task.seconds * slowdown for task in tasks], scenario.hosts))
        rate = scenario.load * scenario.cores * len(parts) / work
        random, now, arrivals = Random(f"{self._seed} arrivals"), 0.0, []
        for part in random.sample(parts, len(parts)):
            arrivals.append((now, part))
            now += random.expovariate(rate)
        return arrivals


class Metrics(NamedTuple):
    """What one simulated run comes to."""

    makespan: float
    bound: float  # the longest path, or all work spread evenly, at the best luck that copies could have
    use: float  # the share of the cores' time that attempts held
    slowdown: float  # the mean over the tasks of the time from ready to done, as a multiple of the task's own time
    slowdown_deviation: float
    wasted: float  # the share of the held time that went into attempts that failed or were beaten
    remote: float  # the share of the bytes from other tasks that were read from another host


class Simulator:
    """Subclasses may observe a run by extending `advance`, `check`, `begin`, `seconds_of`, `release` and `accept`."""

    def __init__(self, workload: Workload, scenario: Scenario, seed: int) -> None:
        self._workload, self._scenario = workload, scenario
        self._chance = Chance(workload, scenario, seed)
        hosts = [m.HostShape(host.name, host.cores, None, None, host.labels, host.is_local) for host in scenario.hosts]
        self.scheduler = Scheduler(hosts, scenario.policy._replace(retries=_ENOUGH))
        self._arrivals = self._chance.arrivals()
        # Each task's place in the workload, by id. Ids go by the order of arrival.
        self._positions = [position for _, part in self._arrivals for position in part]
        self._ids = {position: number for number, position in enumerate(self._positions)}
        self.tasks = [workload.tasks[position] for position in self._positions]
        self._specs = [self._spec(number, task) for number, task in enumerate(self.tasks)]
        self._homes = self._partition() if scenario.partition else {}
        self._requests = {each: _within(each, scenario) for each in {task.request for task in self.tasks}}
        self.now = 0.0
        self._events: list[m.Event] = []
        self._ends: list[tuple[float, m.AttemptId, bool]] = []
        self._members: dict[m.AttemptId, m.Start] = {}  # the members of gangs that are about to begin
        self._running: dict[m.AttemptId, tuple[m.Start, float]] = {}  # each attempt that has begun, and when
        self._ready_at: dict[TaskId, float] = {}
        self._tries = [0] * len(self.tasks)
        self._stored_on: dict[str, tuple[m.HostId, ...]] = {}
        self._slowdowns: list[float] = []
        self._held = self._wasted = self._read = self._read_remotely = 0.0
        self._performers: dict[type, Callable[[Any], object]] = {
            m.Check: lambda action: self.check(action.task.id),
            m.Connect: self._connect,
            m.Start: lambda start: start.gang and self._members.setdefault(start.id, start),
            m.Began: lambda action: self.begin(action.start),
            m.Recall: lambda action: self._events.extend(map(m.Returned, action.attempts)),
            m.Cancel: lambda action: self._end(action.start.id, "cancelled"),
            m.Verdict: lambda action: self._end(action.start.id, "ok" if action.may_publish else "cancelled"),
            m.Accept: lambda action: self.accept(action.start),
            m.Withdraw: lambda action: self._running.pop(action.start.id, None),
            m.Fail: _refuse,
        }

    def _spec(self, number: TaskId, task: SimulatedTask) -> TaskSpec:
        is_group, knows_times = not task.seconds, self._scenario.knows_times
        rule = RuleSpec(
            ("", 0),
            task.family,
            group=is_group,
            stands_for_inputs=is_group,
            priority=task.priority,
            steal=task.steal,
            may_copy=task.may_copy and task.request.nodes == 1 and not is_group,
            is_timed=knows_times,
        )
        deps, seconds = [self._ids[need] for need in task.needs], task.seconds if knows_times or is_group else 1.0
        return TaskSpec(number, task.name, rule, deps, seconds=seconds, temp=task.temp, wanted=task.temp)

    def _partition(self) -> dict[TaskId, m.HostId]:
        from pwflow.data.partitioning import Metis, partition

        sizes = [sum(size for _, size in task.makes) if self._scenario.knows_times else None for task in self.tasks]
        return partition(self._specs, sizes, [host.cores or 1 for host in self._scenario.hosts], Metis())

    def run(self) -> Metrics:
        coming = deque(self._arrivals)
        while True:
            while coming and coming[0][0] <= self.now:
                specs = [self._specs[self._ids[position]] for position in coming.popleft()[1]]
                self._events.append(m.Planned(specs, [spec.id for spec in specs if not spec.temp], more=bool(coming)))
                if homes := {spec.id: self._homes[spec.id] for spec in specs if spec.id in self._homes}:
                    self._events.append(m.Partitioned(homes, {}))
            while self._events:
                events, self._events = self._events, []
                self._handle(*events)
            self._handle(m.Tick(self.now))
            if self.scheduler.state == OVER:
                return self._metrics()
            if not self._events:
                while self._ends and self._ends[0][1] not in self._running:
                    heappop(self._ends)
                deadline = self.scheduler.deadline()
                soonest = min(self._ends[0][0] if self._ends else inf, coming[0][0] if coming else inf)
                self.advance(max(self.now, soonest if deadline is None else min(soonest, deadline)))

    def advance(self, now: float) -> None:
        assert now < inf, "the scheduler waits for nothing"
        self.now = now
        while self._ends and self._ends[0][0] <= now:
            _, number, succeeded = heappop(self._ends)
            if succeeded and number in self._running and self._running[number][0].may_copy:
                self._events.append(m.Finished(number, True))
            else:
                self._end(number, "ok" if succeeded else "failed")

    def _handle(self, *events: m.Event) -> None:
        for action in self.scheduler.handle(*events):
            if perform := self._performers.get(type(action)):
                perform(action)

    def _connect(self, action: m.Connect) -> None:
        host = self._scenario.hosts[action.host]
        gpus = list(map(str, range(host.gpus or 0)))
        self._events.append(m.HostUp(action.host, host.cores or 1, host.mem or _ENOUGH, gpus))

    def _holdings(self, task: SimulatedTask) -> Holdings:
        if not task.reads:
            return _NO_HOLDINGS
        return holdings_of(task.reads, lambda path, _: self._stored_on.get(path), self._stored_on)

    def check(self, number: TaskId) -> None:
        task = self.tasks[number]
        if not task.seconds:
            self._events.append(m.UpToDate(number))
            return
        self._ready_at.setdefault(number, self.now)
        found = self._holdings(task)
        near = tuple(found.by_host.items()) if len(self._scenario.hosts) > 1 else ()
        self._events.append(m.MustRun(number, self._requests[task.request], near=near, fresh=found.is_fresh))

    def begin(self, start: m.Start) -> None:
        number, host, scenario = start.task.id, start.host, self._scenario
        found = self._holdings(self.tasks[number])
        remote = found.known - found.by_host.get(host, 0)
        for path, _, _ in self.tasks[number].reads if scenario.keeps_copies else ():
            if host not in self._stored_on.get(path, [host]):
                self._stored_on[path] += (host,)
        self._read += found.known
        self._read_remotely += remote
        factor, fails_at = self._chance.draw(self._positions[number], self._tries[number])
        self._tries[number] += 1
        members = [self._members.pop(member.id) for member in start.gang] or [start]
        factor *= max(scenario.slowdown.on_host(member.host) for member in members)
        seconds = self.seconds_of(number, factor * (1 if fails_at is None else fails_at), remote)
        for member in members:
            self._running[member.id] = member, self.now
            heappush(self._ends, (self.now + seconds, member.id, fails_at is None))

    def seconds_of(self, number: TaskId, factor: float, remote_bytes: int) -> float:
        own = self.tasks[number].seconds * factor
        return own + remote_bytes / self._scenario.bandwidth + self._workload.overheads.task

    def _end(self, number: m.AttemptId, outcome: str) -> None:
        if number not in self._running:
            return
        start, began_at = self._running.pop(number)
        task, seconds = self.tasks[start.task.id], self.now - began_at
        share = task.request.share(start.id != start.gang[0].id) if start.gang else task.request
        cores = (self._scenario.hosts[start.host].cores or 1) if share.exclusive else start.cores / CORE
        self._held += cores * seconds
        self._wasted += cores * seconds * (outcome != "ok")
        self.release(start, cores)
        written = sum(size for _, size in task.makes) if outcome == "ok" else 0
        self._events.append(m.Ended(number, outcome, seconds - self._workload.overheads.task, written))

    def release(self, start: m.Start, cores: float) -> None:
        """Called when an attempt that held so many cores has ended."""

    def accept(self, start: m.Start) -> None:
        task = self.tasks[start.task.id]
        for path, _ in task.makes:
            self._stored_on[path] = (start.host,)
        self._slowdowns.append((self.now - self._ready_at[start.task.id]) / task.seconds)

    def _metrics(self) -> Metrics:
        (_, tasks, _, overheads), scenario = self._workload, self._scenario
        fastest = min(map(scenario.slowdown.on_host, range(len(scenario.hosts))))
        luck = self._chance.best_luck
        seconds = [t.seconds and t.seconds * luck(n) * fastest + overheads.task for n, t in enumerate(tasks)]
        came_at = {number: when for when, part in self._arrivals for number in part}
        path = max(earliest_ends(tasks, seconds, [came_at[number] for number in range(len(tasks))]))
        bound = max(path, sum(demands_of(tasks, seconds, scenario.hosts)) / scenario.cores)
        mean, makespan = fmean(self._slowdowns), overheads.start + self.now
        return Metrics(
            makespan,
            overheads.start + bound,
            self._held / (scenario.cores * makespan),
            mean,
            fmean([(each - mean) ** 2 for each in self._slowdowns]) ** 0.5,
            self._wasted / self._held,
            self._read_remotely / max(self._read, 1),
        )


def _within(request: Request, scenario: Scenario) -> Request:
    """The request, without the properties that the simulated hosts say nothing about."""
    hosts = scenario.hosts
    if all(spec.gpus is None for spec in hosts):
        request = request._replace(gpus=0)
    if not any(spec.is_local for spec in hosts):
        request = request._replace(local=False)
    if all(spec.place is None for spec in hosts):  # the hosts are not from a hosts file
        request = request._replace(allow=(), deny=(), labels=frozenset())
    return request._replace(first=_within(request.first, scenario)) if request.first else request


def _refuse(action: m.Fail) -> None:
    raise PwflowError(f"{action.task.name} could not run on that cluster: {action.cause}")
