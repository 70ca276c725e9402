"""A whole run, with every attempt placed in time. Reports, exports and replays are made from it."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pwflow.views.failures import cause_of, one_line
from pwflow.views.tally import RuleProgress, Tally, cores_of, hosts_of, inputs_first

if TYPE_CHECKING:
    from pwflow.state import events

Span = tuple[float, float]

_OVERLAP = 0.0003  # times are rounded, so attempts that overlap by this much still followed each other


class TimedAttempt:
    """One attempt, from the events of its start and its end. A figure that was not measured is None."""

    def __init__(self, started: events.AttemptStartedEvent, rule: RuleProgress) -> None:
        self.id = started["id"]
        self.task = started["task"]
        self.node = started["node"]
        self.rule = rule
        self.hosts = hosts_of(started)
        self.number = started["attempt"]
        self.cores = float(started["cores"])  # on its first host, which is the only one that is measured
        self.all_cores = sum(cores_of(started))
        self.mem = started.get("mem") or None
        self.run = started.get("run")
        self.input_bytes = started.get("input_bytes")
        self.local_bytes = started.get("local_bytes")
        self.start = float(started["time"])
        self.lanes: list[int] = []  # its lane in the timeline of each of its hosts
        self.cause = "running"  # then how it ended, or "unfinished" if the run is over and the log holds no end
        self.seconds = 0.0
        self.cpu: float | None = None
        self.status: int | None = None
        self.peak_mem: int | None = None
        self.read: int | None = None
        self.written: int | None = None
        self.output_bytes: int | None = None
        self.again = self.is_dismissed = False
        self.tail = self.why = ""

    def note_end(self, ended: events.AttemptEndedEvent) -> None:
        self.cause = ended["cause"]
        self.seconds = float(ended.get("seconds", ended["time"] - self.start))
        self.status = ended.get("status", 0 if self.cause == "ok" else None)
        self.cpu = ended["cpu_us"] / 1e6 if "cpu_us" in ended else None
        self.peak_mem = ended.get("peak_mem") or None
        self.read = ended.get("read")
        self.written = ended.get("written")
        self.output_bytes = ended.get("output_bytes")
        self.again = ended.get("again", False)
        self.is_dismissed = "dismissed" in ended
        self.tail = ended.get("tail", "")
        self.why = "its host was lost" if self.cause == "lost" else one_line(cause_of(ended)) if self.has_failed else ""

    @property
    def host(self) -> str:
        return self.hosts[0]

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def has_failed(self) -> bool:
        return self.cause not in ("ok", "running", "unfinished", "cancelled")


class History(Tally):
    """A tally that keeps every attempt, and when hosts, batch jobs and transfers came and went."""

    def __init__(self, run: str = "") -> None:
        super().__init__(run)
        self.attempts: dict[int, TimedAttempt] = {}
        self.capacity: list[tuple[float, int]] = []  # each change in the number of cores that are up
        self.hosts_down: list[tuple[float, str, str, str]] = []  # each loss or retirement: time, host, state, cause
        self.queue_waits: list[Span] = []
        self.transfers: list[Span] = []
        self._submitted: dict[tuple[str, str], float] = {}
        self._clocks: dict[str, list[tuple[TimedAttempt, float, float]]] = {}

    def take(self, event: events.LogEvent) -> None:
        super().take(event)
        if event["event"] == "attempt_started":
            self.attempts[event["id"]] = TimedAttempt(event, self.rule_of[event["node"]] or RuleProgress("", ""))
        elif event["event"] == "attempt_ended" and (attempt := self.attempts.get(event["id"])):
            attempt.note_end(event)
            if "clock_us" in event:
                self._clocks.setdefault(attempt.host, []).append((attempt, event["clock_us"] / 1e6, event["time"]))
            else:
                attempt.start = event["time"] - attempt.seconds
        elif event["event"] == "attempt_withdrawn":
            self.attempts.pop(event["id"], None)
        elif event["event"] == "staged":
            self.transfers.append((self.latest - event["seconds"], self.latest))
        elif event["event"] == "job_submitted":
            self._submitted[event["pool"], event["job"]] = self.latest
        elif event["event"] == "job_started" or event["event"] == "job_ended":
            if (job := (event["pool"], event["job"])) in self._submitted:
                self.queue_waits.append((self._submitted.pop(job), self.latest))
        elif event["event"] == "host_up" or event["event"] == "host_left":
            self._host_changed(event["host"], is_trouble=False)
        elif event["event"] == "host_lost" or event["event"] == "host_retired":
            self._host_changed(event["host"], is_trouble=not event.get("again"))

    def _host_changed(self, name: str, is_trouble: bool) -> None:
        self._set_clock(name)
        self.capacity.append((self.latest, self.cores))
        if is_trouble:
            self.hosts_down.append((self.latest, name, self.hosts[name].state, self.hosts[name].cause))

    def _set_clock(self, host: str) -> None:
        """Corrects the starts of a host's attempts. Results come in batches, so only the host's clock tells them.

        That clock is matched to the master's by the result that came most quickly.
        """
        readings = self._clocks.pop(host, [])
        offset = min((heard - clock - attempt.seconds for attempt, clock, heard in readings), default=0.0)
        for attempt, clock, _ in readings:
            attempt.start = clock + offset

    def finish(self, now: float | None) -> None:
        """Call after the last event, with the time if the run is still going."""
        self.latest = max(self.latest, now or 0.0)
        self.queue_waits += [(since, self.latest) for since in self._submitted.values()]
        for host in list(self._clocks):
            self._set_clock(host)
        lanes: dict[str, tuple[list[tuple[float, int]], list[int]]] = {}
        for attempt in sorted(self.attempts.values(), key=lambda attempt: attempt.start):
            if attempt.cause == "running":
                attempt.cause, attempt.seconds = "running" if now else "unfinished", self.latest - attempt.start
            for host in attempt.hosts:
                busy, free = lanes.setdefault(host, ([], []))
                while busy and busy[0][0] <= attempt.start + _OVERLAP:
                    heapq.heappush(free, heapq.heappop(busy)[1])
                attempt.lanes.append(heapq.heappop(free) if free else len(busy))
                heapq.heappush(busy, (attempt.end, attempt.lanes[-1]))

    @property
    def seconds(self) -> float:
        return self.latest - self.began

    def successes(self) -> dict[int, TimedAttempt]:
        """By the numbers of their tasks."""
        return {attempt.node: attempt for attempt in self.attempts.values() if attempt.cause == "ok"}

    def core_seconds(self) -> float:
        """The core time that the hosts offered."""
        ends = [time for time, _ in self.capacity[1:]] + [self.latest]
        return sum((end - time) * cores for (time, cores), end in zip(self.capacity, ends, strict=False))

    def critical_path(self) -> list[TimedAttempt]:
        """The attempts of the longest chain of tasks that each need the one before."""
        if not self.attempts:
            return []
        took: Counter[int] = Counter()
        for attempt in self.attempts.values():
            if attempt.cause != "cancelled":
                took[attempt.node] += round(attempt.seconds * 1e6)
        chain = [0] * len(self.needs)
        for node in inputs_first(self.needs):
            chain[node] = took[node] + max(map(chain.__getitem__, self.needs[node]), default=0)
        path: set[int] = set()
        options: Sequence[int] = range(len(chain))
        while options and (node := max(options, key=chain.__getitem__)) not in path:
            path.add(node)
            options = self.needs[node]
        found = [attempt for attempt in self.attempts.values() if attempt.node in path and attempt.cause != "cancelled"]
        return sorted(found, key=lambda attempt: attempt.start)
