"""The run log's events for each attempt: its start, and its end or withdrawal."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.core import messages as m
from pwflow.core.state import Attempt, Node
from pwflow.errors import show_place
from pwflow.graph.frontend import Job
from pwflow.graph.resources import CORE
from pwflow.master.data import Data
from pwflow.master.races import of_a_win
from pwflow.master.recording import add_usage, members_in_log, recipe_of
from pwflow.master.reports import Message
from pwflow.master.transcript import Transcript

if TYPE_CHECKING:
    from pwflow.master.software.outfitting import Outfitting

_LONGEST_COMMAND = 4000
_SHORTEST_SECRET = 3
_FAILURES = ("failed", "memory")


class AttemptLog:
    def __init__(self, emit: Callable[..., object], data: Data, software: Callable[[], Outfitting]) -> None:
        self._emit_plain = emit
        self.secrets: dict[int, dict[str, str]] = {}
        """The `env` of each attempt that has one. It goes with the attempt's events, for the run log to mask."""
        self._data = data
        self._software = software
        self.untold: dict[int, tuple[Attempt, Job]] = {}
        """Their start is told once their host has their software, since most of them are handed back until then."""
        self.transcript = Transcript(self._emit)
        self.reasons: dict[Node, str] = {}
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

    def began(self, attempt: Attempt, job: Job | None) -> None:
        if job and "outfit" in job.order and not self._software().is_ready(attempt.host.id, job.order):
            self.untold[attempt.id] = attempt, job
        else:
            self._tell_start(attempt, job)

    def _tell_start(self, attempt: Attempt, job: Job | None) -> None:
        node = attempt.node
        details = recipe_of(job) if job else {}
        if job and "outfit" in job.order:
            details = self._software().in_log(attempt.host.id, job.order, details)
        if attempt.is_copy:
            details["copy"] = True
        if attempt.gang:
            details |= members_in_log(attempt.gang.members)
        self._emit(
            "attempt_started",
            id=attempt.id,
            task=node.name,
            host=attempt.host.name,
            attempt=attempt.number,
            cores=attempt.cores / CORE,
            reason=self.reasons.get(node, "it is missing"),
            total=self.total,
            node=node.id,
            mem=attempt.request.mem,
            **self._data.bytes_read(attempt),
            **details,
        )

    def tell_start_now(self, attempt: Attempt) -> None:
        """It has ended, so its software is waited for no longer."""
        if untold := self.untold.pop(attempt.id, None):
            self._tell_start(*untold)

    def accepted(self, attempt: Attempt, result: Message) -> None:
        self.reasons.pop(attempt.node, None)
        details = self._describe(attempt, result)
        self._emit("attempt_ended", **(details | of_a_win(attempt) if attempt.race else details))

    def rejected(self, action: m.Reject, job: Job, result: Message) -> None:
        """For a gang, `job` and `result` are those of the member that ended it."""
        attempt = action.attempt
        if action.outcome == "evicted":  # however it took that
            result = result | {"cause": "cancelled"}
        details = self._describe(attempt, result) | {"again": action.again}
        if attempt.gang and attempt.gang.cause:
            details["member"] = attempt.gang.cause.host.name
        if action.outcome == "evicted":
            details["evicted"] = True
        if result["cause"] not in ("lost", "cancelled"):
            command = job.show()
            details |= {key: result[key] for key in ("status", "detail", "tail", "confirmed") if key in result}
            details |= {
                "place": show_place(attempt.node.task.place),
                "command": command[:_LONGEST_COMMAND] + " ..." * (len(command) > _LONGEST_COMMAND),
                "advanced": action.outcome == "advanced",
                "mem": attempt.request.mem,
                "timeout": job.order.get("timeout"),
            }
        self._emit("attempt_ended", **details)

    def dismissed(self, action: m.Dismiss, job: Job, result: Message, was_beaten: bool) -> None:
        attempt = action.attempt
        self.untold.pop(attempt.id, None)
        outcome = "cancelled" if was_beaten and action.outcome in _FAILURES else action.outcome
        details = self._describe(attempt, result) | {"cause": "cancelled", "again": False, "dismissed": outcome}
        if outcome in _FAILURES:
            own = {key: result[key] for key in ("cause", "status", "detail", "confirmed") if key in result}
            details["failure"] = own | {"mem": attempt.request.mem, "timeout": job.order.get("timeout")}
        seconds = result.get("seconds", monotonic() - attempt.began_at if action.outcome == "lost" else 0)
        self._emit("attempt_ended", **details, wasted=round(seconds * attempt.cores / CORE, 3))

    def withdrawn(self, attempt: Attempt) -> None:
        self.transcript.close(attempt.id)
        if not self.untold.pop(attempt.id, None):
            self._emit("attempt_withdrawn", id=attempt.id, task=attempt.node.name)

    def _describe(self, attempt: Attempt, result: Message) -> dict[str, Any]:
        self.transcript.close(attempt.id)
        details = {"id": attempt.id, "task": attempt.node.name, "host": attempt.host.name, "attempt": attempt.number}
        for key in ("cause", "seconds", "kept", "stragglers"):
            if key in result:
                details[key] = result[key]
        add_usage(details, result)
        return details
