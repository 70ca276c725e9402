"""Carries out the core's actions on attempts. No order leaves for a worker before its start is on disk."""

from __future__ import annotations

from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.core import messages as m
from pwflow.core.endings import MOST_FALSE_STARTS
from pwflow.core.state import Attempt, Node
from pwflow.errors import show_place
from pwflow.graph.frontend import FrontEnd, Job, Seat
from pwflow.graph.resources import CORE
from pwflow.graph.rounding import whole_cores
from pwflow.master.data import Data
from pwflow.master.fleet import Fleet
from pwflow.master.races import Entrants, of_a_win
from pwflow.master.recording import add_usage, members_in_log, recipe_of
from pwflow.master.reports import Message, check_against
from pwflow.master.roster import Roster
from pwflow.master.transcript import Transcript
from pwflow.remote.protocol import ProtocolError
from pwflow.settings import Settings

if TYPE_CHECKING:
    from pwflow.master.gangs import Gangs
    from pwflow.master.software.outfitting import Outfitting

_RESUME_LATER = 75
_LONGEST_COMMAND = 4000
_FAILURES = ("failed", "memory")


class Attempts:
    def __init__(
        self,
        front: FrontEnd,
        fleet: Fleet,
        data: Data,
        settings: Settings,
        emit: Callable[..., object],
        roster: Roster,
        software: Callable[[], Outfitting],
    ) -> None:
        self._front = front
        self._fleet = fleet
        self._data = data
        self._settings = settings
        self._is_alone = roster.cluster.is_one_host
        self._emit = emit
        self._roster = roster
        self._software = software
        self._unequipped: dict[int, Attempt] = {}
        """Their start is told once their host has their software, since most of them are handed back until then."""
        self.entrants = Entrants()
        self._gangs: Gangs | None = None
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
        if attempt.gang:
            first, *others = members = attempt.gang.members
            hosts = tuple(other.host.name for other in others) if attempt is first else ()
            seat = seat._replace(attempt_id=first.id, rank=members.index(attempt), others=hosts)
        elif attempt.race and attempt.is_copy:
            if not (rival := self._jobs.get(attempt.race.runners[0].id)):  # its order failed, so the run is stopping
                self.unsynced.append(attempt.id)
                return
            seat = seat._replace(rival=rival[1])
        self.unsynced.append(attempt.id)
        job = self._front.start(attempt.node.task, seat)
        self._jobs[attempt.id] = attempt, job
        order = job.order
        order.update(op="run", id=attempt.id, lane=attempt.lane.id, width=attempt.width)
        if attempt.ahead:
            order["ahead"] = True
        if attempt.follows:
            order["after"] = attempt.follows.id
        if attempt.node.may_copy:
            self.entrants.add(attempt, order)
        if "outfit" in order:
            self._software().note_order(order, job.parcels)
        if ("awaited" in order or "outfit" in order) and attempt.node.false_starts < MOST_FALSE_STARTS:
            order["may_leave"] = True
        if "member" in order:
            self._gangs = self._gangs or self._make_gangs()
            self._gangs.add(attempt, order)
        self._unsent.append((host.id, self._data.start(attempt, order), job.parcels))

    def _make_gangs(self) -> Gangs:
        from pwflow.master.gangs import Gangs

        def send(attempt: Attempt, message: Message) -> None:
            self._unsent.append((attempt.host.id, message, ()))

        return Gangs(self._roster.cluster, self._roster.specs, send, self.cancel)

    def member_said(self, message: Message) -> None:
        if not self._gangs:
            raise ProtocolError("a step of a multi-node task, where there is none")
        self._gangs.heard(self._jobs[message["id"]][0], message)

    def _disband(self, first: Attempt) -> dict[Attempt, tuple[Job, Message | None]]:
        """Forget the other members of a multi-node task. Returns their jobs and results."""
        if self._gangs:
            self._gangs.remove(first)
        others = [member for member in first.gang.members[1:] if member.id in self._jobs] if first.gang else []
        for member in others:
            self.transcript.close(member.id)
        return {member: (self._jobs.pop(member.id)[1], self._results.pop(member.id, None)) for member in others}

    def send(self) -> None:
        if self._gangs:
            self._gangs.review()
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

    def verdict(self, action: m.Verdict) -> None:
        if not action.may_publish:
            self._unequipped.pop(action.attempt.id, None)
        self._unsent.append((action.attempt.host.id, self.entrants.verdict(action), ()))

    def dismiss(self, action: m.Dismiss) -> None:
        attempt = action.attempt
        if attempt.id not in self._jobs:  # its order could not be made
            self.withdraw(attempt)
            return
        self._unequipped.pop(attempt.id, None)
        self._data.given_up(attempt)
        job, result = self._jobs.pop(attempt.id)[1], self._results.pop(attempt.id, {})
        if "outfit" in job.order and action.outcome not in ("late", "returned"):
            self._end_with_outfit(attempt, job, succeeded=False)
        outcome = action.outcome
        if outcome in _FAILURES and attempt.id in self.entrants.beaten:
            outcome = "cancelled"
        details = self._describe(attempt, result) | {"cause": "cancelled", "again": False, "dismissed": outcome}
        if outcome in _FAILURES:
            own = {key: result[key] for key in ("cause", "status", "detail", "confirmed") if key in result}
            details["failure"] = own | {"mem": attempt.request.mem, "timeout": job.order.get("timeout")}
        seconds = result.get("seconds", monotonic() - attempt.began_at if action.outcome == "lost" else 0)
        self._emit("attempt_ended", **details, wasted=round(seconds * attempt.cores / CORE, 3))

    def began(self, attempt: Attempt) -> None:
        entry = self._jobs.get(attempt.id)
        if entry and "outfit" in entry[1].order and not self._software().is_ready(attempt.host.id, entry[1].order):
            self._unequipped[attempt.id] = attempt
        else:
            self._tell_start(attempt, entry[1] if entry else None)

    def equipped(self, index: int) -> None:
        for attempt in list(self._unequipped.values()):
            if attempt.host.id == index and attempt.id not in self._results:
                self.began(self._unequipped.pop(attempt.id))

    def _tell_start(self, attempt: Attempt, job: Job | None) -> None:
        recipe = recipe_of(job) if job else {}
        if job and "outfit" in job.order:
            recipe = self._software().in_log(attempt.host.id, job.order, recipe)
        if attempt.is_copy:
            recipe["copy"] = True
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
            **(members_in_log(attempt.gang.members) if attempt.gang else {}),
            **recipe,
        )

    def owned_by(self, attempt_id: int, index: int) -> bool:
        entry = self._jobs.get(attempt_id)
        return entry is not None and entry[0].host.id == index and attempt_id not in self._results

    def ended(self, result: Message) -> m.Ended:
        attempt, job = self._jobs[result["id"]]
        cause = result["cause"]
        check_against(job.order, result)
        if "asks" in job.order:
            self.entrants.check_result(result)
        self._results[attempt.id] = result
        if result.get("advanced") and (cause == "timeout" or (cause, result.get("status")) == ("exit", _RESUME_LATER)):
            outcome = "advanced"
        else:
            outcome = cause if cause in ("ok", "memory", "cancelled", "late") else "failed"
        if self._gangs and self._gangs.was_stopped(attempt):
            outcome = "ok"
        written = sum([stamp[0] for stamp in result.get("stamps", ())])
        return m.Ended(attempt.id, outcome, result["seconds"], written, advanced=result.get("advanced", False))

    def accept(self, attempt: Attempt) -> float:
        """Returns the seconds that it took."""
        job, result = self._jobs.pop(attempt.id)[1], self._results.pop(attempt.id)
        if "outfit" in job.order:
            self._end_with_outfit(attempt, job, succeeded=True)
        if self._gangs:
            self._disband(attempt)
        job.accept(result)
        self._data.accepted(attempt)
        self.ran.append(attempt.node.name)
        self.reasons.pop(attempt.node, None)
        self._emit("attempt_ended", **self._describe(attempt, result), **of_a_win(attempt))
        return float(result["seconds"])

    def _end_with_outfit(self, attempt: Attempt, job: Job, succeeded: bool) -> None:
        if self._unequipped.pop(attempt.id, None):
            self._tell_start(attempt, job)
        self._software().attempt_ended(attempt.host.id, job.order, succeeded)

    def reject(self, action: m.Reject) -> None:
        attempt = action.attempt
        job = self._jobs.pop(attempt.id)[1]
        if "outfit" in job.order:
            # One that has chosen to go on later from its checkpoint has left no half-written file.
            has_paused = action.outcome == "advanced" and self._results.get(attempt.id, {}).get("cause") == "exit"
            self._end_with_outfit(attempt, job, succeeded=has_paused)
        self._data.given_up(attempt)
        result = self._results.pop(attempt.id, None)
        if result is None or action.outcome == "lost":
            result = {"cause": "lost"}
        cleared = result.get("cleared", False) and self._settings.failed_target != "leave"
        job.reject(gone=action.outcome != "lost", cleared=cleared)
        others, cause = self._disband(attempt), attempt.gang.cause if attempt.gang else None
        if cause in others:
            job, theirs = others[cause]
            own = {key: result[key] for key in ("kept", "seconds") if key in result}
            result = (theirs if theirs and action.outcome != "lost" else {"cause": "lost"}) | own
        if action.outcome == "evicted":  # however it took that
            result = result | {"cause": "cancelled"}
        details = self._describe(attempt, result) | {"again": action.again}
        if cause:
            details["member"] = cause.host.name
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

    def withdraw(self, attempt: Attempt) -> None:
        self._data.given_up(attempt)
        self._results.pop(attempt.id, None)
        self.transcript.close(attempt.id)
        self.entrants.forget(attempt)
        self._disband(attempt)
        entry = self._jobs.pop(attempt.id, None)
        if entry:
            entry[1].withdraw()
        if not self._unequipped.pop(attempt.id, None):
            self._emit("attempt_withdrawn", id=attempt.id, task=attempt.node.name)

    def _describe(self, attempt: Attempt, result: Message) -> dict[str, Any]:
        self.transcript.close(attempt.id)
        if attempt.race or attempt.node.may_copy:
            self.entrants.forget(attempt)
        details = {"id": attempt.id, "task": attempt.node.name, "host": attempt.host.name, "attempt": attempt.number}
        for key in ("cause", "seconds", "kept", "stragglers"):
            if key in result:
                details[key] = result[key]
        add_usage(details, result)
        return details
