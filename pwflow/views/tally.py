"""How far a run is and how long it may still take, kept up from its events.

A tally forgets each attempt that has ended, so it stays small. An event that is damaged has to raise when it is taken
in, where the log's reader passes over it, and not later when it is shown.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from time import monotonic, thread_time
from typing import TYPE_CHECKING, Any

from pwflow.state.runs import list_runs, rule_times_of
from pwflow.views.failures import FailureGroups, failed_on

if TYPE_CHECKING:
    from pwflow.state import events

WAITING, RUNNING, DONE, FAILED, NOT_RUN, UP_TO_DATE = range(6)
_MOST_WARNINGS = 20
_MOST_INHERITED = 16
_check_start = itemgetter("time", "id", "task", "host", "attempt", "node")
_check_end = itemgetter("outcome", "seconds", "ran", "up_to_date", "not_run")

_EARLIER_RUNS = 5
_PRIOR_WEIGHT = 2  # what is known from earlier runs counts as this many tasks of the present one
_KEEP_FACTOR = 100  # an estimate is kept for this many times as long as it took to make
_NOISE = 1.0  # the seconds by which even equal tasks may differ
_LEAST_LEFT = 0.1  # an attempt that has outlasted what was expected is taken to need this share of its age


@dataclass(eq=False)
class RuleProgress:
    """How far the tasks of one rule are."""

    label: str
    place: str
    counts: list[int] = field(default_factory=lambda: [0] * 6)  # the number of its tasks in each state
    cores: float = 1.0
    most_running: int = 0
    seconds: float = 0.0  # for how long its done tasks held their cores
    expected_of_done: float = 0.0  # the seconds that were expected of them

    @property
    def total(self) -> int:
        return sum(self.counts[:UP_TO_DATE])


@dataclass
class HostProgress:
    """A host's state and counts. `--status --json` prints these fields."""

    name: str
    state: str = "starting"  # or up, draining, left, lost or retired
    cause: str = ""
    cores: int = 0
    mem: int = 0
    done: int = 0
    failed: int = 0

    @property
    def is_working(self) -> bool:
        return self.state in ("up", "draining")

    @property
    def is_down(self) -> bool:
        return self.state in ("lost", "retired")


def hosts_of(started: events.AttemptStartedEvent) -> Sequence[str]:
    return started.get("hosts") or [started["host"]]


def cores_of(started: events.AttemptStartedEvent) -> list[float]:
    """The attempt's cores on each of its hosts."""
    cores = started["host_cores"] if "hosts" in started else [started["cores"]]
    return [float(each) for each, _ in zip(cores, hosts_of(started), strict=True)]


def _by_number(host: HostProgress) -> list[object]:
    """A sort key that puts node2 before node10."""
    return [(len(part), part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", host.name))]


def _check_numbers(numbers: Iterable[int], end: int) -> None:
    if max(numbers, default=0) >= end:
        raise ValueError("no such task")


class Tally:
    """The state of a run. `take` hands each event to the method named `_on_` and its kind, if there is one."""

    def __init__(self, run: str = "") -> None:
        self.run = run
        self.began = self.latest = 0.0
        self.targets: Sequence[str] = []
        self.host: str | None = None  # the master's machine, and its process there
        self.pid: int | None = None
        self.last_wait = ""  # the latest remark on a task that waits for another run
        self.is_planned = self.is_stopping = False
        self.is_open_ended = False  # True for a Makefile, whose tasks become known only when they can start
        self.total = 0  # how many tasks such a run has in all, once its make has counted them
        self.end: events.RunEndedEvent | None = None
        self.rules: dict[int, RuleProgress] = {}
        self.hosts: dict[str, HostProgress] = {}
        self.queued_jobs: set[tuple[str, str]] = set()  # the pool and id of each batch job that has not started
        self.building: dict[str, str] = {}  # the names of environments that are being built, by their keys
        self.running: dict[int, events.AttemptStartedEvent] = {}
        """The start of each attempt that has not ended, oldest first."""
        self.failures = FailureGroups()
        self.warnings: list[str] = []
        self.cached: dict[str, float] = {}  # the tasks that came from the cache, each with the seconds saved
        self.retries = self.input_bytes = self.local_bytes = self.copied_bytes = 0
        # For each task, by its number:
        self.rule_of: list[RuleProgress | None] = []
        self.needs: list[Sequence[int]] = []
        self.expected: list[float | None] = []
        self.states = bytearray()
        self._handlers: dict[str, Callable[[Any], None]] = {
            name[4:]: getattr(self, name) for name in dir(self) if name.startswith("_on_")
        }

    def take(self, event: events.LogEvent) -> None:
        if "time" in event:
            self.latest = float(event["time"])
            self.began = self.began or self.latest
        if handler := self._handlers.get(event["event"]):
            handler(event)

    @property
    def counts(self) -> list[int]:
        return [sum(rule.counts[state] for rule in self.rules.values()) for state in range(6)]

    @property
    def cores(self) -> int:
        return sum(host.cores for host in self.hosts.values() if host.is_working)

    def busy_cores(self) -> dict[str, float]:
        busy = dict.fromkeys(self.hosts, 0.0)
        for started in self.running.values():
            for host, cores in zip(hosts_of(started), cores_of(started), strict=True):
                busy[host] += cores
        return busy

    def hosts_by_name(self) -> list[HostProgress]:
        return sorted(self.hosts.values(), key=_by_number)

    def _host(self, name: str) -> HostProgress:
        return self.hosts.get(name) or self.hosts.setdefault(name, HostProgress(name))

    def _move(self, number: int, state: int) -> None:
        if rule := self.rule_of[number]:
            rule.counts[self.states[number]] -= 1
            rule.counts[state] += 1
        self.states[number] = state

    def _on_run_started(self, event: events.RunStartedEvent) -> None:
        self.targets, self.host, self.pid = event["targets"], event.get("host"), event.get("pid")

    def _on_task_waits(self, event: events.TaskWaitsEvent) -> None:
        self.last_wait = str(event["text"])

    @property
    def unlisted(self) -> int:
        """How many of a Makefile's `total` tasks are not in `counts` yet."""
        return 0 if self.end else max(0, self.total - len(self.states))

    def _on_planned(self, event: events.PlannedEvent) -> None:
        if self.is_open_ended:
            self.total = event["to_check"]
            return
        self.is_planned, self.is_open_ended = True, not event["to_check"]
        for name in event["hosts"] if event["to_check"] else ():
            self._host(name)

    def _on_rule(self, event: events.RuleEvent) -> None:
        self.rules[event["rule"]] = RuleProgress(event["label"], event["place"])

    def _on_tasks(self, event: events.TasksEvent) -> None:
        if event["first"] != len(self.states):
            raise ValueError("tasks out of turn")
        _check_numbers(chain.from_iterable(event["needs"]), len(self.states) + len(event["needs"]))
        rules = [None if rule is None else self.rules[rule] for rule in event["rules"]]
        expected = [ms if ms is None else ms / 1000 for ms in event.get("expected_ms") or [None] * len(rules)]
        if not len(rules) == len(event["needs"]) == len(expected):
            raise ValueError("lists of unequal length")
        self.rule_of += rules
        self.needs += [needs or () for needs in event["needs"]]  # an empty list takes 56 bytes
        self.expected += expected
        self.states += bytes(len(rules))
        for rule in filter(None, rules):
            rule.counts[WAITING] += 1

    def _on_task_grew(self, event: events.TaskGrewEvent) -> None:
        _check_numbers(event["needs"], len(self.states))
        earlier = self.needs[event["node"]]
        self.needs[event["node"]] = [*earlier, *event["needs"]]
        # The tasks that it declared could not start before its function had run.
        for number in range(len(self.needs) - event["added"], len(self.needs)):
            self.needs[number] = list({*self.needs[number], *earlier[-_MOST_INHERITED:]})

    def _on_tasks_settled(self, event: events.TasksSettledEvent) -> None:
        for numbers, state in ((event["up_to_date"], UP_TO_DATE), (event["abandoned"], NOT_RUN)):
            for number in numbers:
                if self.states[number] == WAITING:
                    self._move(number, state)

    def _on_attempt_started(self, event: events.AttemptStartedEvent) -> None:
        _check_start(event)
        number, cores = event["node"], sum(cores_of(event))
        for host in hosts_of(event):
            self._host(host)
        self._move(number, RUNNING)
        self.running[event["id"]] = event
        if rule := self.rule_of[number]:
            rule.cores = cores
            rule.most_running = max(rule.most_running, rule.counts[RUNNING])
        if "input_bytes" in event:
            self.input_bytes += event["input_bytes"]
            self.local_bytes += event["local_bytes"]

    def _on_attempt_ended(self, event: events.AttemptEndedEvent) -> None:
        started = self.running.pop(event["id"], None)
        if started is None:
            return
        number = started["node"]
        if event["cause"] == "ok":
            self._move(number, DONE)
            self._host(event["host"]).done += 1
            if rule := self.rule_of[number]:
                rule.seconds += event["time"] - started["time"]
                rule.expected_of_done += self.expected[number] or 0.0
            return
        self._put_back(number)
        self._host(failed_on(event)).failed += event["cause"] not in ("lost", "cancelled")
        self.retries += bool(event["again"]) and event["cause"] != "cancelled"
        self.failures.note_attempt(event)

    def _on_attempt_withdrawn(self, event: events.AttemptWithdrawnEvent) -> None:
        if started := self.running.pop(event["id"], None):
            self._put_back(started["node"])

    def _put_back(self, number: int) -> None:
        if self.states[number] == RUNNING and all(other["node"] != number for other in self.running.values()):
            self._move(number, WAITING)

    def _on_cached(self, event: events.CachedEvent) -> None:
        self.cached[event["task"]] = float(event["saved"])

    def _on_task_failed(self, event: events.TaskFailedEvent) -> None:
        self._move(event["node"], FAILED)
        self.failures.add(event)

    def _on_host_up(self, event: events.HostUpEvent) -> None:
        host = self._host(event["host"])
        host.state, host.cause, host.cores, host.mem = "up", "", int(event["cores"]), event["mem"]

    def _on_host_lost(self, event: events.HostLostEvent | events.HostLeftEvent) -> None:
        host = self._host(event["host"])
        if host.state != "retired":
            host.state, host.cause = event["event"].removeprefix("host_"), event["cause"]

    _on_host_left = _on_host_lost

    def _on_host_retired(self, event: events.HostRetiredEvent) -> None:
        host = self._host(event["host"])
        host.state, host.cause = "retired", f"{event['failures']} tasks in a row failed only there"

    def _on_host_draining(self, event: events.HostDrainingEvent) -> None:
        host = self._host(event["host"])
        if host.state == "up":
            host.state, host.cause = "draining", event["cause"]

    def _on_job_submitted(self, event: events.JobSubmittedEvent) -> None:
        self.queued_jobs.add((event["pool"], event["job"]))

    def _on_job_started(self, event: events.JobStartedEvent | events.JobEndedEvent) -> None:
        self.queued_jobs.discard((event["pool"], event["job"]))

    _on_job_ended = _on_job_started

    def _on_software(self, event: events.SoftwareEvent) -> None:
        if event["did"] == "building":
            self.building[event["key"]] = str(event["name"])
        else:
            self.building.pop(event["key"], None)

    def _on_staged(self, event: events.StagedEvent) -> None:
        self.copied_bytes += event["bytes"]

    def _on_warning(self, event: events.WarningEvent) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(event["text"])

    def _on_interrupted(self, event: events.InterruptedEvent) -> None:
        self.is_stopping = True

    def _on_run_ended(self, event: events.RunEndedEvent) -> None:
        _check_end(event)
        self.end = event
        self.close()

    def close(self) -> None:
        """The run is over, so what was waiting or running will not be done."""
        self.running.clear()
        self.queued_jobs.clear()
        self.building.clear()
        for rule in self.rules.values():
            rule.counts[NOT_RUN] += rule.counts[WAITING] + rule.counts[RUNNING]
            rule.counts[WAITING] = rule.counts[RUNNING] = 0


def inputs_first(needs: Sequence[Sequence[int]]) -> Iterator[int]:
    """The tasks' numbers, each after those it needs. Only a later() makes that differ from their own order."""
    seen = bytearray(len(needs))  # 1 once a task's needs are pending, and 2 once it is yielded
    for first, its_needs in enumerate(needs):
        if not its_needs and not seen[first]:
            seen[first] = 2
            yield first
            continue
        pending = [first]
        while pending:
            number = pending[-1]
            if not seen[number]:
                seen[number] = 1
                pending += [need for need in needs[number] if not seen[need]]
            elif seen[pending.pop()] == 1:
                seen[number] = 2
                yield number


class TimeLeft:
    """The time that a run has left: the longer of its remaining work spread over the cores, and its longest chain."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        # Each rule's mean seconds in the latest run that had it. The journal would forget them at `--clean`.
        self._earlier: dict[str, float] = {}
        for run in reversed([run for run in list_runs() if run < tally.run][:_EARLIER_RUNS]):
            self._earlier |= rule_times_of(run)
        self._ends_at: float | None = None
        self._rest_until = 0.0

    def seconds_left(self, now: float) -> float | None:
        """None while some rule has nothing to go by. An estimate looks at every task, so a large run gets few."""
        if self._tally.is_open_ended:
            return None
        if monotonic() >= self._rest_until:
            began = thread_time()
            left = self._work_out(now)
            self._ends_at = None if left is None else now + left
            self._rest_until = monotonic() + _KEEP_FACTOR * (thread_time() - began)
        return None if self._ends_at is None else max(0.0, self._ends_at - now)

    def _means(self, ages: dict[int, float]) -> dict[RuleProgress, float]:
        """For the rules that there is evidence for. `ages` are those of the running tasks."""
        means = {}
        for rule in self._tally.rules.values():
            earlier = self._earlier.get(rule.label)
            weight = 0 if earlier is None else _PRIOR_WEIGHT
            if rule.counts[DONE] + weight:
                means[rule] = (rule.seconds + (earlier or 0) * weight) / (rule.counts[DONE] + weight)
        # The quickest tasks end first, so they say little while as many others have already taken far longer.
        running = [(self._tally.rule_of[number], age) for number, age in ages.items()]
        overdue = Counter(rule for rule, age in running if rule and age > 2 * means.get(rule, age) + _NOISE)
        return {r: mean for r, mean in means.items() if r.label in self._earlier or r.counts[DONE] > overdue[r]}

    def _work_out(self, now: float) -> float | None:
        tally, cores = self._tally, self._tally.cores
        if not cores or not tally.rules:
            return None
        ages = {started["node"]: now - started["time"] for started in tally.running.values()}
        means, pace = self._means(ages), {rule: _pace(rule) for rule in tally.rules.values()}
        work = dict.fromkeys(pace, 0.0)
        chain = [0.0] * len(tally.states)
        for number in inputs_first(tally.needs):
            if tally.states[number] > RUNNING:
                continue
            left = 0.0
            if rule := tally.rule_of[number]:
                expected = tally.expected[number]
                if expected is None and rule not in means:
                    return None  # one rule's times say nothing about another's
                left = means[rule] if expected is None else expected * pace[rule]
                if number in ages:
                    left = max(left - ages[number], ages[number] * _LEAST_LEFT)
                work[rule] += left
            chain[number] = left + max(map(chain.__getitem__, needs)) if (needs := tally.needs[number]) else left
        # Memory or a limit may hold a rule to fewer tasks at once than there are cores.
        held = [left / r.most_running for r, left in work.items() if r.counts[DONE] > 2 * r.most_running > 0]
        return max(sum(left * rule.cores for rule, left in work.items()) / cores, *chain, *held, 0.0)


def _pace(rule: RuleProgress) -> float:
    """How the times of a rule's tasks in this run compare with what was expected of them."""
    if not rule.counts[DONE]:
        return 1.0
    ratio = rule.seconds / max(rule.expected_of_done, 0.001 * rule.counts[DONE])
    return (ratio * rule.counts[DONE] + _PRIOR_WEIGHT) / (rule.counts[DONE] + _PRIOR_WEIGHT)
