"""What the run log needs beyond the bare events: the graph, and each attempt's command and usage."""

from __future__ import annotations

import binascii
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol, cast

from pwflow.cluster.connections import Connections
from pwflow.cluster.spec import HostSpec
from pwflow.cluster.validation import Message
from pwflow.data.tracking import Data
from pwflow.errors import show_place
from pwflow.model.frontend import PreparedAction, TaskId, TaskSpec
from pwflow.model.grouping import Grouping
from pwflow.model.resources import CORE
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import OUTPUT_WINDOW, PIECE_COST, ProtocolError
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.software.readiness import SoftwareReadiness


_LONGEST_COMMAND = 30_000
_MOST_WORDS = 3000


class GraphRecorder:
    """It writes whole lists at a time, which costs a task far less than an event of its own."""

    def __init__(self, emit: Callable[..., object]) -> None:
        self._emit = emit
        self._grouping = Grouping()
        self._timed: list[bool] = []
        self._rules: list[int | None] = []
        self._seconds: dict[int | None, list[float]] = {}
        self._last_added = 0
        self.up_to_date: list[int] = []
        self.abandoned: list[int] = []

    def added(self, nodes: Sequence[TaskSpec]) -> None:
        self._last_added = len(nodes)
        if not nodes:
            return
        grouping = self._grouping
        actions = [node for node in nodes if not node.rule.group]
        numbers = grouping.add(
            [node.rule.family for node in actions], [node.rule.pattern or node.name for node in actions]
        )
        examples = dict(zip(numbers, actions, strict=True))
        for number in range(len(self._timed), len(grouping.labels)):
            task = examples[number]
            self._timed.append(task.rule.is_timed)
            place = "" if number in grouping.by_name else show_place(task.rule.place)
            self._emit("rule", rule=number, label=grouping.labels[number], place=place)
        in_turn = iter(numbers)
        rules = [None if node.rule.group else next(in_turn) for node in nodes]
        self._rules += rules
        needs = [node.deps for node in nodes]
        details: dict[str, Any] = {"first": nodes[0].id, "rules": rules, "needs": needs}
        if any(self._timed):
            details["expected_ms"] = [
                int(node.seconds * 1000) if rule is not None and self._timed[rule] else None
                for node, rule in zip(nodes, rules, strict=True)
            ]
        self._emit("tasks", **details)

    def grew(self, gate: TaskSpec, deps: Sequence[TaskId]) -> None:
        """Call after `added`."""
        self._emit("task_grew", node=gate.id, needs=list(deps), added=self._last_added)

    def took(self, node: TaskSpec, seconds: float) -> None:
        sums = self._seconds.get(self._rules[node.id]) or self._seconds.setdefault(self._rules[node.id], [0, 0])
        sums[0] += seconds
        sums[1] += 1

    def close(self) -> None:
        """Leaves each rule's mean time at the end of the log, where a later run finds it without reading the rest."""
        self.flush()
        labels = self._grouping.labels
        means = {labels[rule]: round(total / n, 4) for rule, (total, n) in self._seconds.items() if rule is not None}
        self._emit("rule_times", seconds=means)

    def flush(self) -> None:
        if self.up_to_date or self.abandoned:
            self._emit("tasks_settled", up_to_date=self.up_to_date, abandoned=self.abandoned)
            self.up_to_date, self.abandoned = [], []


def recipe_of(name: str, job: PreparedAction) -> dict[str, Any]:
    """What it takes to repeat an attempt by hand."""
    action, policy = job.work["action"], job.work["outputs"]
    if "function" in action:
        return {"action": job.show()[:_LONGEST_COMMAND]}
    command = action["command"]
    if "private" in policy:  # that folder will be gone
        private = policy["private"] + "/"
        command = command.replace(private, "") if type(command) is str else [w.replace(private, "") for w in command]
    if len(command) > (_MOST_WORDS if type(command) is list else _LONGEST_COMMAND):
        return {"action": "a command that is too long to keep"}
    recipe: dict[str, Any] = {"run": command}
    if "env" in action:
        recipe["env"] = action["env"]
    if "input_list" in action:
        recipe["input_list"] = action["input_list"]
    if len(outputs := policy["paths"]) > 1 or (outputs and outputs[0] != name):
        recipe["outputs"] = outputs
    return recipe


def members_in_log(members: Sequence[m.GangMember], hosts: Sequence[HostSpec]) -> dict[str, Any]:
    """For a task on several hosts."""
    return {
        "hosts": [hosts[member.host].name for member in members],
        "ids": [member.id for member in members],
        "host_cores": [member.cores / CORE for member in members],
    }


def add_usage(details: dict[str, Any], result: dict[str, Any]) -> None:
    if "usage" in result:
        details["clock_us"], details["cpu_us"], peak, read, written = result["usage"]
        if peak:
            details["peak_mem"] = peak
        if read >= 0:
            details["read"], details["written"] = read, written
    if stamps := result.get("stamps"):
        details["output_bytes"] = stamps[0][0] if len(stamps) == 1 else sum(stamp[0] for stamp in stamps)


# Puts what tasks print into the run log, within bounds: an attempt's start, its end, and glimpses between.


_HEAD = 32 << 10
_TAIL = 16 << 10
_EVENT_COST = 64
_RUN_LIMIT = 128 << 20
_PLAIN = bytes(range(32, 127)) + b"\n\t"
_FIRST_GLIMPSE = 2.0
_GLIMPSE_SHARE = 0.05
"""Glimpses grow rarer with an attempt's age, so a week of printing leaves about 250."""


class _Printed:
    def __init__(self) -> None:
        self.room = _HEAD
        self.tail = b""
        self.skipped = 0
        self.began = self.glimpsed = monotonic()


class Transcript:
    def __init__(self, emit: Callable[..., object]) -> None:
        self._emit = emit
        self._printed: dict[int, _Printed] = {}
        self._room = _RUN_LIMIT

    def add(self, attempt_id: int, data: bytes) -> None:
        if self._room <= 0:
            return
        printed = self._printed.get(attempt_id) or self._printed.setdefault(attempt_id, _Printed())
        if printed.room > 0:
            # The head ends with a whole line, so that no secret is cut in two.
            size = len(data) if len(data) <= printed.room else data.rfind(b"\n", 0, printed.room) + 1
            printed.room = printed.room - size - _EVENT_COST if size == len(data) else 0
            self._write(attempt_id, data[:size], 0)
            data = data[size:]
        printed.skipped += max(0, len(printed.tail) + len(data) - _TAIL)
        printed.tail = (printed.tail + data[-_TAIL:])[-_TAIL:]

    def flush(self) -> None:
        now = monotonic()
        for attempt_id, printed in self._printed.items():
            if printed.tail and now - printed.glimpsed > max(_FIRST_GLIMPSE, (now - printed.began) * _GLIMPSE_SHARE):
                self._write(attempt_id, printed.tail, printed.skipped)
                printed.tail, printed.skipped, printed.glimpsed = b"", 0, now

    def close(self, attempt_id: int) -> None:
        if printed := self._printed.pop(attempt_id, None):
            self._write(attempt_id, printed.tail, printed.skipped)

    def _write(self, attempt_id: int, data: bytes, skipped: int) -> None:
        if not data or self._room <= 0:
            return
        text = data.decode("utf-8", "replace")
        self._emit("output", id=attempt_id, text=text, **({"skipped": skipped} if skipped else {}))
        # As JSON, a control character or a stray byte takes six.
        self._room -= _EVENT_COST + len(data) + 5 * len(data.translate(None, _PLAIN))
        if self._room <= 0:
            self._emit("output_full")


# The run log's events for each attempt: its start, and its end or withdrawal.


_LONGEST_COMMAND_ATTEMPT_LOG = 4000
_SHORTEST_SECRET = 3
_FAILURES = ("failed", "memory")


class AttemptLog:
    def __init__(
        self,
        emit: Callable[..., object],
        hosts: Sequence[HostSpec],
        data: Data,
        software: Callable[[], SoftwareReadiness],
    ) -> None:
        self._hosts = hosts
        self._emit_plain = emit
        self.secrets: dict[int, dict[str, str]] = {}
        """The `env` of each attempt that has one. It goes with the attempt's events, for the run log to mask."""
        self._data = data
        self._software = software
        self.untold: dict[int, tuple[m.Start, PreparedAction]] = {}
        """Their start is told once their host has their software, since most of them are handed back until then."""
        self.transcript = Transcript(self._emit)
        self.reasons: dict[TaskId, str] = {}
        self.total = 0
        """Tasks that have run or may still have to."""

    def note_env(self, attempt_id: int, env: dict[str, str], task: str) -> None:
        """A task's name is logged as it is, so there is no hiding a part of that, such as a wildcard's value."""
        self.secrets[attempt_id] = {
            name: value
            for name, value in env.items()
            if len(value) >= _SHORTEST_SECRET and value not in task and name != "CUDA_VISIBLE_DEVICES"
        }

    def _emit(self, event: str, **details: Any) -> None:
        if self.secrets and details.get("id") in self.secrets:
            details["secrets"] = self.secrets[details["id"]]
            if event in ("attempt_ended", "attempt_withdrawn"):
                del self.secrets[details["id"]]
        self._emit_plain(event, **details)

    def began(self, attempt: m.Start, job: PreparedAction | None) -> None:
        if job and "software" in job.work and not self._software().is_ready(attempt.host, job.work):
            self.untold[attempt.id] = attempt, job
        else:
            self._tell_start(attempt, job)

    def _tell_start(self, attempt: m.Start, job: PreparedAction | None) -> None:
        node = attempt.task
        details = recipe_of(node.name, job) if job else {}
        if job and "software" in job.work:
            details = dict(self._software().in_log(attempt.host, job.work, cast(Any, details)))
        if attempt.copy_of:
            details["copy"] = True
        if attempt.gang:
            details |= members_in_log(attempt.gang, self._hosts)
        self._emit(
            "attempt_started",
            id=attempt.id,
            task=node.name,
            host=self._hosts[attempt.host].name,
            attempt=attempt.number,
            cores=attempt.cores / CORE,
            reason=self.reasons.get(node.id, "it is missing"),
            total=self.total,
            node=node.id,
            mem=attempt.mem,
            **self._data.bytes_read(attempt),
            **details,
        )

    def tell_start_now(self, attempt: m.Start) -> None:
        """It has ended, so its software is waited for no longer."""
        if untold := self.untold.pop(attempt.id, None):
            self._tell_start(*untold)

    def accepted(self, action: m.Accept, result: Message) -> None:
        attempt = action.start
        self.reasons.pop(attempt.task.id, None)
        details = self._describe(attempt, result)
        self._emit("attempt_ended", **(details | {"saved": round(action.saved, 3)} if attempt.copy_of else details))

    def rejected(self, action: m.Reject, job: PreparedAction, result: Message) -> None:
        """For a gang, `job` and `result` are those of the member that ended it."""
        attempt = action.start
        if action.outcome == "evicted":  # however it took that
            result = result | {"cause": "cancelled"}
        details = self._describe(attempt, result) | {"again": action.again}
        if action.culprit:
            details["member"] = self._hosts[action.culprit.host].name
        if action.outcome == "evicted":
            details["evicted"] = True
        if result["cause"] not in ("lost", "cancelled"):
            command = job.show()
            details |= {key: result[key] for key in ("status", "detail", "tail", "confirmed") if key in result}
            details |= {
                "place": show_place(attempt.task.rule.place),
                "command": command[:_LONGEST_COMMAND_ATTEMPT_LOG]
                + " ..." * (len(command) > _LONGEST_COMMAND_ATTEMPT_LOG),
                "advanced": action.outcome == "advanced",
                "mem": attempt.mem,
                "timeout": job.work["action"].get("timeout"),
            }
        self._emit("attempt_ended", **details)

    def dismissed(self, action: m.Dismiss, job: PreparedAction, result: Message, was_beaten: bool) -> None:
        attempt = action.start
        self.untold.pop(attempt.id, None)
        outcome = "cancelled" if was_beaten and action.outcome in _FAILURES else action.outcome
        details = self._describe(attempt, result) | {"cause": "cancelled", "again": False, "dismissed": outcome}
        if outcome in _FAILURES:
            own = {key: result[key] for key in ("cause", "status", "detail", "confirmed") if key in result}
            details["failure"] = own | {"mem": attempt.mem, "timeout": job.work["action"].get("timeout")}
        seconds = result.get("seconds", monotonic() - action.began_at if action.outcome == "lost" else 0)
        self._emit("attempt_ended", **details, wasted=round(seconds * attempt.cores / CORE, 3))

    def withdrawn(self, attempt: m.Start) -> None:
        self.transcript.close(attempt.id)
        if not self.untold.pop(attempt.id, None):
            self._emit("attempt_withdrawn", id=attempt.id, task=attempt.task.name)

    def _describe(self, attempt: m.Start, result: Message) -> dict[str, Any]:
        self.transcript.close(attempt.id)
        details = {
            "id": attempt.id,
            "task": attempt.task.name,
            "host": self._hosts[attempt.host].name,
            "attempt": attempt.number,
        }
        for key in ("cause", "seconds", "kept", "stragglers"):
            if key in result:
                details[key] = result[key]
        add_usage(details, result)
        return details


# Hands tasks' output to the console, and gives each worker credit for what has really been written.


_FAR_OVER_THE_WINDOW = 256 * OUTPUT_WINDOW
_LEAST_CREDIT = OUTPUT_WINDOW // 4


class Sink(Protocol):
    def write(self, stream: int, data: bytes, source: object, done: Callable[[], object] | None = None) -> None:
        """Must not block. `done` may be called from any thread."""


class Output:
    def __init__(self, loop: Loop, connections: Connections, sink: Sink) -> None:
        self._loop = loop
        self._connections = connections
        self._sink = sink
        self._unwritten: Counter[int] = Counter()
        self._owed: dict[int, tuple[int | None, int]] = {}
        """For each host, the connection that has earned credit, and how much."""
        self._written: deque[tuple[int, int | None, int]] = deque()
        self._is_called = False

    def show(self, index: int, message: Message, is_muted: bool = False) -> bytes:
        """Returns what was shown."""
        try:
            data = binascii.a2b_base64(message["data"])
        except ValueError:
            raise ProtocolError("output that cannot be decoded") from None
        cost = len(data) + PIECE_COST
        if self._unwritten[index] + cost > _FAR_OVER_THE_WINDOW:
            raise ProtocolError("far more output than it had credit for")
        self._unwritten[index] += cost
        done = partial(self._note_written, index, self._connections.number_of(index), cost)
        if is_muted:
            done()
            return b""
        self._sink.write(message["stream"], data, (message["id"], message["stream"]), done)
        return data

    def _note_written(self, index: int, connection: int | None, cost: int) -> None:
        # On the console's thread. Each call to the loop gives up the interpreter, and waits long to get it back.
        self._written.append((index, connection, cost))
        if not self._is_called:
            self._is_called = True
            self._loop.post(self._settle)

    def _settle(self) -> None:
        self._is_called = False
        while self._written:
            self._give_credit(*self._written.popleft())

    def _give_credit(self, index: int, connection: int | None, cost: int) -> None:
        self._unwritten[index] -= cost
        if connection != self._connections.number_of(index):
            return
        earner, owed = self._owed.get(index, (None, 0))
        owed = cost + (owed if earner == connection else 0)
        # An answer to each piece would wake the worker as often, and pile up here if it reads nothing.
        if owed >= _LEAST_CREDIT:
            self._connections.send(index, {"op": "credit", "bytes": owed})
            owed = 0
        self._owed[index] = connection, owed
