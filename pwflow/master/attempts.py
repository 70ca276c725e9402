"""Carries out the core's actions on attempts. No order leaves for a worker before its start is on disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pwflow.core import messages as m
from pwflow.core.state import Attempt, Node
from pwflow.errors import show_place
from pwflow.graph.frontend import FrontEnd, Job, Seat
from pwflow.graph.resources import CORE
from pwflow.graph.rounding import whole_cores
from pwflow.master.data import Data
from pwflow.master.fleet import Fleet
from pwflow.master.recording import add_usage, recipe_of
from pwflow.master.reports import Message, check_against
from pwflow.master.transcript import Transcript
from pwflow.settings import Settings

_RESUME_LATER = 75
_LONGEST_COMMAND = 4000


class Attempts:
    def __init__(
        self, front: FrontEnd, fleet: Fleet, data: Data, settings: Settings, is_alone: bool, emit: Callable[..., object]
    ) -> None:
        self._front = front
        self._fleet = fleet
        self._data = data
        self._settings = settings
        self._is_alone = is_alone
        self._emit = emit
        self._jobs: dict[int, tuple[Attempt, Job]] = {}
        self._results: dict[int, Message] = {}
        self._unsent: list[tuple[int, Message, Any]] = []
        self.unsynced: list[int] = []
        """Attempts whose start is recorded, but perhaps not yet on disk."""
        self.transcript = Transcript(emit)
        self.reasons: dict[Node, str] = {}
        self.ran: list[str] = []
        self.total = 0
        """Tasks that have run or may still have to."""

    def start(self, attempt: Attempt) -> None:
        host = attempt.host
        cores = whole_cores(attempt.cores)
        seat = Seat(
            attempt.id,
            attempt.number,
            host.name,
            host.is_local,
            self._is_alone,
            cores,
            attempt.request.mem,
            attempt.gpus,
        )
        self.unsynced.append(attempt.id)
        job = self._front.start(attempt.node.task, seat)
        self._jobs[attempt.id] = attempt, job
        order = job.order
        order.update(op="run", id=attempt.id, lane=attempt.lane.id, width=attempt.width)
        if attempt.ahead:
            order["ahead"] = True
        if attempt.follows:
            order["after"] = attempt.follows.id
        self._unsent.append((host.id, self._data.start(attempt, order), job.parcels))

    def send(self) -> None:
        for index, message, parcels in self._unsent:
            self._fleet.send(index, message, parcels)
        self._unsent.clear()
        self.unsynced.clear()

    def hold_back(self) -> list[int]:
        """Send none of the new orders after all. Returns their attempts."""
        self._unsent = [entry for entry in self._unsent if entry[1]["op"] != "run"]
        held, self.unsynced = self.unsynced, []
        return held[::-1]

    def recall(self, action: m.Recall) -> None:
        self._unsent.append((action.host.id, {"op": "recall", "ids": action.attempts}, ()))

    def cancel(self, action: m.Cancel) -> None:
        message = {"op": "cancel", "id": action.attempt.id, "grace": 0 if action.at_once else self._settings.grace}
        self._unsent.append((action.attempt.host.id, message, ()))

    def began(self, attempt: Attempt) -> None:
        entry = self._jobs.get(attempt.id)
        self._emit(
            "attempt_started",
            id=attempt.id,
            task=attempt.node.name,
            host=attempt.host.name,
            attempt=attempt.number,
            cores=attempt.cores / CORE,
            reason=self.reasons.get(attempt.node, "it is missing"),
            total=self.total,
            node=attempt.node.id,
            mem=attempt.request.mem,
            **self._data.bytes_read(attempt),
            **(recipe_of(entry[1]) if entry else {}),
        )

    def owned_by(self, attempt_id: int, index: int) -> bool:
        entry = self._jobs.get(attempt_id)
        return entry is not None and entry[0].host.id == index and attempt_id not in self._results

    def ended(self, result: Message) -> m.Ended:
        attempt, job = self._jobs[result["id"]]
        cause = result["cause"]
        check_against(job.order, result)
        self._results[attempt.id] = result
        if result.get("advanced") and (cause == "timeout" or (cause, result.get("status")) == ("exit", _RESUME_LATER)):
            outcome = "advanced"
        else:
            outcome = cause if cause in ("ok", "memory", "cancelled") else "failed"
        return m.Ended(attempt.id, outcome, result["seconds"], sum([stamp[0] for stamp in result.get("stamps", ())]))

    def accept(self, attempt: Attempt) -> float:
        """Returns the seconds that it took."""
        job, result = self._jobs.pop(attempt.id)[1], self._results.pop(attempt.id)
        job.accept(result)
        self._data.accepted(attempt)
        self.ran.append(attempt.node.name)
        self.reasons.pop(attempt.node, None)
        self._emit("attempt_ended", **self._describe(attempt, result))
        return float(result["seconds"])

    def reject(self, action: m.Reject) -> None:
        attempt = action.attempt
        self._data.given_up(attempt)
        job = self._jobs.pop(attempt.id)[1]
        result = self._results.pop(attempt.id, None)
        if result is None or action.outcome == "lost":
            result = {"cause": "lost"}
        cleared = result.get("cleared", False) and self._settings.failed_target != "leave"
        job.reject(gone=action.outcome != "lost", cleared=cleared)
        details = self._describe(attempt, result) | {"again": action.again}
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

    def withdraw(self, attempt: Attempt) -> None:
        self._data.given_up(attempt)
        self._results.pop(attempt.id, None)
        self.transcript.close(attempt.id)
        entry = self._jobs.pop(attempt.id, None)
        if entry:
            entry[1].withdraw()
        self._emit("attempt_withdrawn", id=attempt.id, task=attempt.node.name)

    def _describe(self, attempt: Attempt, result: Message) -> dict[str, Any]:
        self.transcript.close(attempt.id)
        details = {"id": attempt.id, "task": attempt.node.name, "host": attempt.host.name, "attempt": attempt.number}
        for key in ("cause", "seconds", "kept", "stragglers"):
            if key in result:
                details[key] = result[key]
        add_usage(details, result)
        return details
