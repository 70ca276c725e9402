"""How far a run is, kept up from its events. It forgets each attempt that has ended, so it stays small."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import itemgetter
from time import monotonic, thread_time

from pwflow.state.runlog import Event
from pwflow.state.runs import last_event, list_runs
from pwflow.views.failures import FailureGroups, failed_on

WAITING, RUNNING, DONE, FAILED, NOT_RUN, UP_TO_DATE = range(6)
_MOST_WARNINGS = 20
_MOST_INHERITED = 16
_NO_LABEL = "(tasks)"
_check_start = itemgetter("time", "id", "task", "host", "attempt")
"""What is damaged has to raise when it is taken in, and not when it is shown."""


class Rule:
    def __init__(self, label: str, place: str) -> None:
        self.label = label
        self.place = place
        self.counts = [0] * 6
        """Its tasks in each state."""
        self.cores = 1.0
        self.most_running = 0
        self.seconds = 0.0
        """For how long its done tasks held their cores."""
        self.expected_of_done = 0.0

    @property
    def total(self) -> int:
        return sum(self.counts[:UP_TO_DATE])


class Host:
    def __init__(self, name: str) -> None:
        self.name = name
        self.state = "starting"
        """Or up, draining, left, lost or retired."""
        self.cause = ""
        self.cores = self.mem = 0
        self.done = self.failed = 0

    @property
    def is_working(self) -> bool:
        return self.state in ("up", "draining")


def hosts_of(started: Event) -> list[str]:
    hosts: list[str] = started.get("hosts") or [started["host"]]
    return hosts


def cores_of(started: Event) -> list[float]:
    """On each of its hosts."""
    if "hosts" not in started:
        return [float(started["cores"])]
    cores = started.get("host_cores") or [started["cores"]] * len(hosts_of(started))
    return [float(each) for each, _ in zip(cores, hosts_of(started), strict=True)]


def _by_number(host: Host) -> list[object]:
    """Puts node2 before node10."""
    return [(len(part), part) if n % 2 else part for n, part in enumerate(re.split("([0-9]+)", host.name))]


def _check_numbers(numbers: Iterable[int], end: int) -> None:
    if max(numbers, default=0) >= end:
        raise ValueError("no such task")


class Tally:
    def __init__(self, run: str = "") -> None:
        self.run = run
        self.began = self.latest = 0.0
        self.targets: list[str] = []
        self.is_planned = self.is_stopping = False
        self.is_open_ended = False
        """As for a Makefile, whose tasks become known only when they can start."""
        self.end: Event | None = None
        self.rules: dict[int | str, Rule] = {}
        self.has_graph = False
        self.hosts: dict[str, Host] = {}
        self.queued_jobs: set[tuple[str, str]] = set()
        """Batch jobs that were asked for and have not started, each with its pool."""
        self.building: dict[str, str] = {}
        """The names of environments that are being built, by their keys."""
        self.running: dict[int, Event] = {}
        """The start of each attempt that has not ended, oldest first."""
        self.failures = FailureGroups()
        self.warnings: list[str] = []
        self.retries = self.input_bytes = self.local_bytes = self.copied_bytes = 0
        # For each task, by its number:
        self.rule_of: list[Rule | None] = []
        self.needs: list[list[int]] = []
        self.expected: list[float | None] = []
        self.states = bytearray()
        self._numbers: dict[str, int] = {}
        self._handlers: dict[str, Callable[[Event], object]] = {
            name[4:]: getattr(self, name) for name in dir(self) if name.startswith("_on_")
        }

    def take(self, event: Event) -> None:
        if "time" in event:
            self.latest = float(event["time"])
            self.began = self.began or self.latest
        if handler := self._handlers.get(event["event"]):
            handler(event)

    @property
    def counts(self) -> list[int]:
        return [sum(rule.counts[state] for rule in self.rules.values()) for state in range(6)]

    def busy_cores(self) -> dict[str, float]:
        busy = dict.fromkeys(self.hosts, 0.0)
        for started in self.running.values():
            for host, cores in zip(hosts_of(started), cores_of(started), strict=True):
                busy[host] += cores
        return busy

    def hosts_by_name(self) -> list[Host]:
        return sorted(self.hosts.values(), key=_by_number)

    def due_rules(self) -> Iterator[Rule]:
        return (rule for rule in self.rules.values() if rule.total)

    def _host(self, name: str) -> Host:
        return self.hosts.get(name) or self.hosts.setdefault(name, Host(name))

    def _move(self, number: int, state: int) -> None:
        if rule := self.rule_of[number]:
            rule.counts[self.states[number]] -= 1
            rule.counts[state] += 1
        self.states[number] = state

    def number_of(self, event: Event) -> int:
        """In a log with no graph, tasks are numbered as they turn up, and share one rule."""
        number: int = event.get("node", len(self.states))
        if number < len(self.states):
            return number
        if event["task"] not in self._numbers:
            rule = self.rules.get(_NO_LABEL) or self.rules.setdefault(_NO_LABEL, Rule(_NO_LABEL, ""))
            unseen = event.get("total", 0) - len(self.states) if len(self.rules) == 1 else 0
            rule.counts[WAITING] = max(1, unseen)
            self._numbers[event["task"]] = len(self.states)
            self._add([rule], [[]], [None])
        return self._numbers[event["task"]]

    def _add(self, rules: list[Rule | None], needs: list[list[int]], expected: list[float | None]) -> None:
        if not len(rules) == len(needs) == len(expected):
            raise ValueError("lists of unequal length")
        self.rule_of += rules
        self.needs += needs
        self.expected += expected
        self.states += bytes(len(rules))

    def _on_run_started(self, event: Event) -> None:
        self.targets = event["targets"]

    def _on_planned(self, event: Event) -> None:
        self.is_planned, self.is_open_ended = True, not event["to_check"]
        for name in event["hosts"] if event["to_check"] else ():
            self._host(name)

    def _on_rule(self, event: Event) -> None:
        self.rules[event["rule"]] = Rule(event["label"], event["place"])

    def _on_tasks(self, event: Event) -> None:
        if event["first"] != len(self.states):
            raise ValueError("tasks out of turn")
        _check_numbers(chain.from_iterable(event["needs"]), len(self.states) + len(event["needs"]))
        rules = [None if rule is None else self.rules[rule] for rule in event["rules"]]
        expected = [ms if ms is None else ms / 1000 for ms in event.get("expected_ms") or [None] * len(rules)]
        self._add(rules, event["needs"], expected)
        self.has_graph = True
        for rule in filter(None, rules):
            rule.counts[WAITING] += 1

    def _on_task_grew(self, event: Event) -> None:
        _check_numbers(event["needs"], len(self.states))
        earlier = self.needs[event["node"]]
        self.needs[event["node"]] = [*earlier, *event["needs"]]
        # The tasks that it declared could not start before it was asked.
        for number in range(len(self.needs) - event["added"], len(self.needs)):
            self.needs[number] = list({*self.needs[number], *earlier[-_MOST_INHERITED:]})

    def _on_tasks_settled(self, event: Event) -> None:
        for key, state in (("up_to_date", UP_TO_DATE), ("abandoned", NOT_RUN)):
            for number in event[key]:
                if self.states[number] == WAITING:
                    self._move(number, state)

    def _on_attempt_started(self, event: Event) -> None:
        _check_start(event)
        number, cores = self.number_of(event), sum(cores_of(event))
        for host in hosts_of(event):
            self._host(host)
        self.running[event["id"]] = event
        self._move(number, RUNNING)
        if rule := self.rule_of[number]:
            rule.cores = cores
            rule.most_running = max(rule.most_running, rule.counts[RUNNING])
        if "input_bytes" in event:
            self.input_bytes += event["input_bytes"]
            self.local_bytes += event["local_bytes"]

    def _on_attempt_ended(self, event: Event) -> None:
        started = self.running.pop(event["id"], None)
        if started is None:
            return
        number = self.number_of(started)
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

    def _on_attempt_withdrawn(self, event: Event) -> None:
        if started := self.running.pop(event["id"], None):
            self._put_back(self.number_of(started))

    def _put_back(self, number: int) -> None:
        if self.states[number] == RUNNING and all(other.get("node") != number for other in self.running.values()):
            self._move(number, WAITING)

    def _on_task_failed(self, event: Event) -> None:
        self._move(self.number_of(event), FAILED)
        self.failures.add(event)

    def _on_host_up(self, event: Event) -> None:
        host = self._host(event["host"])
        host.state, host.cause, host.cores, host.mem = "up", "", int(event["cores"]), event["mem"]

    def _on_host_lost(self, event: Event) -> None:
        host = self._host(event["host"])
        if host.state != "retired":
            host.state, host.cause = "lost", event["cause"]

    def _on_host_retired(self, event: Event) -> None:
        host = self._host(event["host"])
        host.state, host.cause = "retired", f"{event['failures']} tasks in a row failed only there"

    def _on_host_draining(self, event: Event) -> None:
        host = self._host(event["host"])
        if host.state == "up":
            host.state, host.cause = "draining", event["cause"]

    def _on_host_left(self, event: Event) -> None:
        host = self._host(event["host"])
        if host.state != "retired":
            host.state, host.cause = "left", event["cause"]

    def _on_job_submitted(self, event: Event) -> None:
        self.queued_jobs.add((event["pool"], event["job"]))

    def _on_job_started(self, event: Event) -> None:
        self.queued_jobs.discard((event["pool"], event["job"]))

    _on_job_ended = _on_job_started

    def _on_software(self, event: Event) -> None:
        if event["did"] == "building":
            self.building[event["key"]] = str(event["name"])
        else:
            self.building.pop(event["key"], None)

    def _on_staged(self, event: Event) -> None:
        self.copied_bytes += event["bytes"]

    def _on_warning(self, event: Event) -> None:
        if len(self.warnings) < _MOST_WARNINGS:
            self.warnings.append(event["text"])

    def _on_interrupted(self, event: Event) -> None:
        self.is_stopping = True

    def _on_run_ended(self, event: Event) -> None:
        self.end = {key: event[key] for key in ("outcome", "seconds", "ran", "up_to_date", "not_run")}
        self.close()

    def close(self) -> None:
        """The run is over, so what was waiting or running will not be done."""
        self.running.clear()
        self.queued_jobs.clear()
        self.building.clear()
        for rule in self.rules.values():
            rule.counts[NOT_RUN] += rule.counts[WAITING] + rule.counts[RUNNING]
            rule.counts[WAITING] = rule.counts[RUNNING] = 0


# The time that a run has left: the longer of its remaining work spread over the cores, and its longest chain.


_EARLIER_RUNS = 5
_PRIOR_WEIGHT = 2
"""What is known from before counts as this many tasks of the present run."""
_REST = 100
_LEAST_LEFT = 0.1
"""Of its time so far, for an attempt that has outlasted what was expected."""


def earlier_means(run: str) -> dict[str, float]:
    """Each rule's mean seconds in the latest run that had it. The journal forgets them at `--clean`."""
    means: dict[str, float] = {}
    for earlier in [name for name in list_runs() if name < run][:_EARLIER_RUNS][::-1]:
        seconds = (last_event(earlier, "rule_times") or {}).get("seconds")
        if isinstance(seconds, dict):
            means |= {label: mean for label, mean in seconds.items() if isinstance(mean, int | float)}
    return means


def inputs_first(needs: Sequence[Sequence[int]]) -> Iterator[int]:
    """Tasks are numbered so already, but for those that a `later` added to the needs of an earlier one."""
    seen = bytearray(len(needs))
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


class Estimate:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._earlier = earlier_means(tally.run)
        self._ends_at: float | None = None
        self._rest_until = 0.0

    def seconds_left(self, now: float) -> float | None:
        """None while there is nothing to go by. It looks at every task, so in a large run it does that seldom."""
        if self._tally.is_open_ended:
            return None
        if monotonic() >= self._rest_until:
            began = thread_time()
            left = self._work_out(now)
            self._ends_at = None if left is None else now + left
            self._rest_until = monotonic() + _REST * (thread_time() - began)
        return None if self._ends_at is None else max(0.0, self._ends_at - now)

    def _means(self) -> dict[Rule, float]:
        means = {}
        for rule in self._tally.rules.values():
            earlier = self._earlier.get(rule.label)
            weight = 0 if earlier is None else _PRIOR_WEIGHT
            if rule.counts[DONE] + weight:
                means[rule] = (rule.seconds + (earlier or 0) * weight) / (rule.counts[DONE] + weight)
        return means

    def _work_out(self, now: float) -> float | None:
        tally, means = self._tally, self._means()
        cores = sum(host.cores for host in tally.hosts.values() if host.is_working)
        known = [(mean, rule.counts[DONE] or 1) for rule, mean in means.items()]
        known = known or [(seconds, 1) for seconds in tally.expected if seconds is not None]
        if not cores or not known:
            return None
        usual = sum(mean * tasks for mean, tasks in known) / sum(tasks for _, tasks in known)
        pace = {rule: _pace(rule) for rule in tally.rules.values()}
        ages = {tally.number_of(started): now - started["time"] for started in tally.running.values()}
        work = dict.fromkeys(pace, 0.0)
        chain = [0.0] * len(tally.states)
        for number in inputs_first(tally.needs):
            if tally.states[number] > RUNNING:
                continue
            left = 0.0
            if rule := tally.rule_of[number]:
                expected = tally.expected[number]
                left = means.get(rule, usual) if expected is None else expected * pace[rule]
                if number in ages:
                    left = max(left - ages[number], ages[number] * _LEAST_LEFT)
                work[rule] += left
            chain[number] = left + max(map(chain.__getitem__, needs)) if (needs := tally.needs[number]) else left
        # Memory or a limit may hold a rule to fewer tasks at once than there are cores.
        held = [left / r.most_running for r, left in work.items() if r.counts[DONE] > 2 * r.most_running > 0]
        return max(sum(left * rule.cores for rule, left in work.items()) / cores, *chain, *held, 0.0)


def _pace(rule: Rule) -> float:
    """How its tasks' times in this run compare with what was expected of them."""
    if not rule.counts[DONE]:
        return 1.0
    ratio = rule.seconds / max(rule.expected_of_done, 0.001 * rule.counts[DONE])
    return (ratio * rule.counts[DONE] + _PRIOR_WEIGHT) / (rule.counts[DONE] + _PRIOR_WEIGHT)
