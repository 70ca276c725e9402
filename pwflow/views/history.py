"""A whole run, with every attempt: what reports and exports are made from."""

from __future__ import annotations

import heapq
from collections import Counter

from pwflow.state.runlog import Event
from pwflow.views.failures import cause_of, one_line
from pwflow.views.tally import Rule, Tally, cores_of, hosts_of, inputs_first

Span = tuple[float, float]

_OVERLAP = 0.0003
"""Times are rounded, so attempts that overlap by this much still followed each other."""


class Attempt:
    """A figure that its log lacks is None."""

    __slots__ = (
        "id", "task", "node", "rule", "hosts", "number", "cores", "mem", "run", "input_bytes", "local_bytes", "start",
        "seconds", "cause", "status", "cpu", "peak_mem", "read", "written", "output_bytes", "again", "lanes",
        "all_cores", "tail", "why", "is_dismissed",
    )  # fmt: skip

    def __init__(self, started: Event, node: int, rule: Rule) -> None:
        self.id: int = started["id"]
        self.task: str = started["task"]
        self.node = node
        self.rule = rule
        self.hosts = hosts_of(started)
        self.number: int = started["attempt"]
        self.cores = float(started["cores"])
        """On its first host, which is the one that is measured."""
        self.all_cores = sum(cores_of(started))
        self.mem: int | None = started.get("mem") or None
        self.run: str | list[str] | None = started.get("run")
        self.input_bytes: int | None = started.get("input_bytes")
        self.local_bytes: int | None = started.get("local_bytes")
        self.start = float(started["time"])
        self.lanes: list[int] = []
        """Its row on each of its hosts."""
        self.note_end({"cause": "running", "time": self.start})

    def note_end(self, ended: Event) -> None:
        self.cause: str = ended["cause"]
        self.seconds = float(ended.get("seconds", ended["time"] - self.start))
        self.status: int | None = ended.get("status", 0 if self.cause == "ok" else None)
        self.cpu: float | None = ended["cpu_us"] / 1e6 if "cpu_us" in ended else None
        self.peak_mem: int | None = ended.get("peak_mem") or None
        self.read: int | None = ended.get("read")
        self.written: int | None = ended.get("written")
        self.output_bytes: int | None = ended.get("output_bytes")
        self.again: bool = ended.get("again", False)
        self.is_dismissed = "dismissed" in ended
        """It lost a race, or dropped out of one."""
        self.tail: str = ended.get("tail", "")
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
    def __init__(self, run: str = "") -> None:
        super().__init__(run)
        self.attempts: dict[int, Attempt] = {}
        self.capacity: list[tuple[float, int]] = []
        """Each change in the number of cores that are up."""
        self.host_events: list[tuple[float, str, str, str]] = []
        """When a host was lost or retired: the time, its name, its state and the cause."""
        self.queue_waits: list[Span] = []
        self.transfers: list[Span] = []
        self._submitted: dict[tuple[str, str], float] = {}
        self._clocks: dict[str, list[tuple[Attempt, float, float]]] = {}

    def take(self, event: Event) -> None:
        super().take(event)
        kind = event["event"]
        if kind == "attempt_started":
            node = self.number_of(event)
            self.attempts[event["id"]] = Attempt(event, node, self.rule_of[node] or Rule("", ""))
        elif kind == "attempt_ended" and (attempt := self.attempts.get(event["id"])):
            attempt.note_end(event)
            if "clock_us" in event:
                self._clocks.setdefault(attempt.host, []).append((attempt, event["clock_us"] / 1e6, event["time"]))
            else:
                attempt.start = event["time"] - attempt.seconds
        elif kind == "attempt_withdrawn":
            self.attempts.pop(event["id"], None)
        elif kind == "staged":
            self.transfers.append((self.latest - event["seconds"], self.latest))
        elif kind == "job_submitted":
            self._submitted[event["pool"], event["job"]] = self.latest
        elif kind in ("job_started", "job_ended") and (job := (event["pool"], event["job"])) in self._submitted:
            self.queue_waits.append((self._submitted.pop(job), self.latest))
        elif kind in ("host_up", "host_lost", "host_retired", "host_left") and (host := self.hosts.get(event["host"])):
            self._set_clock(host.name)
            self.capacity.append((self.latest, sum(host.cores for host in self.hosts.values() if host.is_working)))
            if kind == "host_retired" or (kind == "host_lost" and not event["again"]):
                self.host_events.append((self.latest, host.name, host.state, host.cause))

    def _set_clock(self, host: str) -> None:
        """Results come in batches, so only a host's own clock tells when each attempt began.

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
                attempt.note_end({"cause": "running" if now else "unfinished", "time": self.latest})
            for host in attempt.hosts:
                busy, free = lanes.setdefault(host, ([], []))
                while busy and busy[0][0] <= attempt.start + _OVERLAP:
                    heapq.heappush(free, heapq.heappop(busy)[1])
                attempt.lanes.append(heapq.heappop(free) if free else len(busy))
                heapq.heappush(busy, (attempt.end, attempt.lanes[-1]))

    @property
    def seconds(self) -> float:
        return self.latest - self.began

    def core_seconds(self) -> float:
        """What the hosts offered."""
        ends = [time for time, _ in self.capacity[1:]] + [self.latest]
        return sum((end - time) * cores for (time, cores), end in zip(self.capacity, ends, strict=False))

    def critical_path(self) -> list[Attempt]:
        """The attempts of the longest chain of tasks that each need the one before. None without a graph."""
        if not self.has_graph or not self.attempts:
            return []
        took: Counter[int] = Counter()
        for attempt in self.attempts.values():
            if attempt.cause != "cancelled":
                took[attempt.node] += round(attempt.seconds * 1e6)
        chain = [0] * len(self.needs)
        for node in inputs_first(self.needs):
            chain[node] = took[node] + max(map(chain.__getitem__, self.needs[node]), default=0)
        path: set[int] = set()
        options: list[int] | range = range(len(chain))
        while options and (node := max(options, key=chain.__getitem__)) not in path:
            path.add(node)
            options = self.needs[node]
        found = [attempt for attempt in self.attempts.values() if attempt.node in path and attempt.cause != "cancelled"]
        return sorted(found, key=lambda attempt: attempt.start)
