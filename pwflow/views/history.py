"""A whole run, with every attempt placed in time. Reports, exports and replays are made from it."""

from __future__ import annotations

import heapq
import marshal
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.views.failures import cause_of, one_line
from pwflow.views.tally import RuleProgress, Tally, cores_of, hosts_of, inputs_first

if TYPE_CHECKING:
    from pwflow.state import events

Span = tuple[float, float]

_OVERLAP = 0.0003  # times are rounded, so attempts that overlap by this much still followed each other
_NO_FAILURE = ("ok", "running", "unfinished", "cancelled")
_NO_RULE = RuleProgress("", "")


class TimedAttempt(NamedTuple):
    """One attempt, from the events of its start and its end. A figure that was not measured is None."""

    row: int  # its place among all attempts, in the order of the log
    start: float
    lanes: Sequence[int]  # its lane in the timeline of each of its hosts
    rule: RuleProgress
    # From its start:
    node: int
    task: str
    hosts: Sequence[str]
    number: int
    cores: float  # on its first host, which is the only one that is measured
    all_cores: float
    mem: int | None
    run: str | list[str] | None
    input_bytes: int | None
    local_bytes: int | None
    # From its end:
    cause: str  # how it ended, else "running", or "unfinished" if the run is over
    seconds: float
    status: int | None
    cpu: float | None
    peak_mem: int | None
    read: int | None
    written: int | None
    output_bytes: int | None
    again: bool
    is_dismissed: bool
    tail: str
    why: str

    @property
    def host(self) -> str:
        return self.hosts[0]

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def has_failed(self) -> bool:
        return self.cause not in _NO_FAILURE


def _of_start(started: events.AttemptStartedEvent, with_command: bool) -> tuple[object, ...]:
    which = started["node"], started["task"], hosts_of(started), started["attempt"]
    held = float(started["cores"]), sum(cores_of(started)), started.get("mem") or None
    command = started.get("run") if with_command else None
    return *which, *held, command, started.get("input_bytes"), started.get("local_bytes")


def _of_end(ended: Any, seconds: float) -> tuple[object, ...]:
    cause, get = ended["cause"], ended.get
    outcome = cause, seconds, get("status", 0 if cause == "ok" else None)
    cpu = ended["cpu_us"] / 1e6 if "cpu_us" in ended else None
    usage = cpu, get("peak_mem") or None, get("read"), get("written"), get("output_bytes")
    why = "" if cause in _NO_FAILURE else "its host was lost" if cause == "lost" else one_line(cause_of(ended))
    return *outcome, *usage, get("again", False), "dismissed" in ended, get("tail", ""), why


class History(Tally):
    """A tally that keeps every attempt, and when hosts, batch jobs and transfers came and went.

    An attempt is kept marshalled, in a fifth of the memory that its object takes, and is unpacked at each look.
    """

    def __init__(self, run: str = "", with_commands: bool = False) -> None:
        super().__init__(run)
        self.by_start: Sequence[int] = ()  # the attempts' rows, once `finish` has been called
        self.capacity: list[tuple[float, int]] = []  # each change in the number of cores that are up
        self.hosts_down: list[tuple[float, str, str, str]] = []  # each loss or retirement: time, host, state, cause
        self.queue_waits: list[Span] = []
        self.transfers: list[Span] = []
        self._submitted: dict[tuple[str, str], float] = {}
        self._with_commands = with_commands
        self._open: dict[int, tuple[int, tuple[object, ...]]] = {}  # by id, the row and fields of each unended one
        self._packed = bytearray()
        # For each row:
        self._spans = array("q")  # where its fields begin and end in `_packed`; two zeros if it was withdrawn
        self._starts = array("d")
        self._lanes = array("i")
        self._several_lanes: dict[int, list[int]] = {}
        # For each host, the rows whose starts are still by its clock, and how far that is behind the master's:
        self._on_own_clock: dict[str, array[int]] = {}
        self._lags: dict[str, float] = {}

    def attempt(self, row: int) -> TimedAttempt:
        fields = marshal.loads(self._packed[self._spans[2 * row] : self._spans[2 * row + 1]])
        lanes = self._several_lanes.get(row) or (self._lanes[row],)
        return TimedAttempt._make((row, self._starts[row], lanes, self.rule_of[fields[0]] or _NO_RULE, *fields))

    def attempts(self, rows: Iterable[int] | None = None) -> Iterator[TimedAttempt]:
        """Those in these rows, or all in the order of the log."""
        return map(self.attempt, self._rows() if rows is None else rows)

    def _rows(self) -> Iterator[int]:
        return (row for row in range(len(self._starts)) if self._spans[2 * row + 1])

    def take(self, event: events.LogEvent) -> None:
        super().take(event)
        if event["event"] == "attempt_started":
            self._open[event["id"]] = len(self._starts), _of_start(event, self._with_commands)
            self._starts.append(self.latest)
            self._spans.extend((0, 0))
            self._lanes.append(0)
        elif event["event"] == "attempt_ended" and event["id"] in self._open:
            self._note_end(event)
        elif event["event"] == "attempt_withdrawn":
            self._open.pop(event["id"], None)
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

    def _note_end(self, ended: events.AttemptEndedEvent) -> None:
        row, fields = self._open[ended["id"]]
        seconds = float(ended.get("seconds", ended["time"] - self._starts[row]))
        host = ended["host"]
        self._keep(row, fields + _of_end(ended, seconds))
        del self._open[ended["id"]]
        self._starts[row] = ended["time"] - seconds
        if "clock_us" in ended:
            clock = ended["clock_us"] / 1e6
            lag, self._starts[row] = self._starts[row] - clock, clock
            self._lags[host] = min(lag, self._lags.get(host, lag))
            self._on_own_clock.setdefault(host, array("i")).append(row)

    def _keep(self, row: int, fields: tuple[Any, ...]) -> None:
        self._spans[2 * row] = len(self._packed)
        self._packed += marshal.dumps(fields)
        self._spans[2 * row + 1] = len(self._packed)

    def _host_changed(self, name: str, is_trouble: bool) -> None:
        self._set_clock(name)
        self.capacity.append((self.latest, self.cores))
        if is_trouble:
            self.hosts_down.append((self.latest, name, self.hosts[name].state, self.hosts[name].cause))

    def _set_clock(self, host: str) -> None:
        """Corrects the starts of a host's attempts. Results come in batches, so only the host's clock tells them.

        That clock is matched to the master's by the result that came most quickly.
        """
        lag = self._lags.pop(host, 0.0)
        for row in self._on_own_clock.pop(host, ()):
            self._starts[row] += lag

    def finish(self, now: float | None) -> None:
        """Call after the last event, with the time if the run is still going."""
        self.latest = max(self.latest, now or 0.0)
        self.queue_waits += [(since, self.latest) for since in self._submitted.values()]
        for host in list(self._lags):
            self._set_clock(host)
        for row, fields in self._open.values():
            ending = {"cause": "running" if now else "unfinished"}
            self._keep(row, fields + _of_end(ending, self.latest - self._starts[row]))
        self.by_start = array("i", sorted(self._rows(), key=self._starts.__getitem__))
        lanes: dict[str, tuple[list[tuple[float, int]], list[int]]] = {}
        for attempt in self.attempts(self.by_start):
            taken = []
            for host in attempt.hosts:
                busy, free = lanes.setdefault(host, ([], []))
                while busy and busy[0][0] <= attempt.start + _OVERLAP:
                    heapq.heappush(free, heapq.heappop(busy)[1])
                taken.append(heapq.heappop(free) if free else len(busy))
                heapq.heappush(busy, (attempt.end, taken[-1]))
            self._lanes[attempt.row] = taken[0]
            if taken[1:]:
                self._several_lanes[attempt.row] = taken

    @property
    def seconds(self) -> float:
        return self.latest - self.began

    def successes(self) -> dict[int, TimedAttempt]:
        """By the numbers of their tasks."""
        return {attempt.node: attempt for attempt in self.attempts() if attempt.cause == "ok"}

    def core_seconds(self) -> float:
        """The core time that the hosts offered."""
        ends = [time for time, _ in self.capacity[1:]] + [self.latest]
        return sum((end - time) * cores for (time, cores), end in zip(self.capacity, ends, strict=False))

    def critical_path(self) -> Sequence[int]:
        """The rows of the longest chain of tasks that each need the one before, in the order of their starts."""
        chain = array("q", [0]) * len(self.needs)  # in microseconds
        nodes = array("i")
        for attempt in self.attempts(self.by_start):
            nodes.append(-1 if attempt.cause == "cancelled" else attempt.node)
            if attempt.cause != "cancelled":
                chain[attempt.node] += round(attempt.seconds * 1e6)
        for node in inputs_first(self.needs):
            chain[node] += max(map(chain.__getitem__, self.needs[node]), default=0)
        is_on_path = bytearray(len(chain))
        options: Sequence[int] = range(len(chain))
        while options and not is_on_path[node := max(options, key=chain.__getitem__)]:
            is_on_path[node] = True
            options = self.needs[node]
        return array(
            "i", (row for row, node in zip(self.by_start, nodes, strict=True) if node >= 0 and is_on_path[node])
        )
