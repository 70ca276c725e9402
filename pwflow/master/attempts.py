"""Carries out the core's actions on attempts. No order leaves for a worker before its start is on disk."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from pwflow.cluster.connections import Connections
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.validation import Message, check_against
from pwflow.config.settings import Settings
from pwflow.data.tracking import Data
from pwflow.master.checks import BackgroundLoop
from pwflow.master.races import SpeculativeAttempts
from pwflow.master.recording import AttemptLog
from pwflow.master.safeguards import Safeguards
from pwflow.model.frontend import FrontEnd, PreparedAction, ResourceGrant
from pwflow.model.resources import whole_cores
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.master.gangs import Gangs
    from pwflow.remote.wire.messages import RunTask, WorkerSlot
    from pwflow.software.readiness import SoftwareReadiness

_RESUME_LATER = 75


class Attempts:
    def __init__(
        self,
        front: FrontEnd,
        connections: Connections,
        data: Data,
        settings: Settings,
        log: AttemptLog,
        host_registry: HostRegistry,
        software: Callable[[], SoftwareReadiness],
        safeguards: Safeguards,
        background: BackgroundLoop,
        has_running_partners: Callable[[int], bool],
    ) -> None:
        self._has_running_partners = has_running_partners
        self._front = front
        self._connections = connections
        self._data = data
        self._settings = settings
        self._is_alone = host_registry.cluster.is_one_host
        self.log = log
        self._host_registry = host_registry
        self._software = software
        self._safeguards = safeguards
        self._background = background
        self.speculative = SpeculativeAttempts()
        self._gangs: Gangs | None = None
        self._jobs: dict[int, tuple[m.Start, PreparedAction]] = {}
        self._tasks: dict[int, RunTask] = {}
        self._results: dict[int, Message] = {}
        self._unsent: list[tuple[int, Any, Any]] = []
        self.unsynced: list[int] = []
        """Attempts whose start is recorded, but perhaps not yet on disk."""
        self.ran: list[str] = []

    def start(self, attempt: m.Start) -> None:
        specs = self._host_registry.specs
        host = specs[attempt.host]
        cores = whole_cores(attempt.cores)
        grant = ResourceGrant(
            attempt.id,
            attempt.number,
            host.name,
            "" if host.is_local else host.name,
            self._is_alone,
            cores,
            attempt.mem,
            list(attempt.gpus),
        )
        if attempt.gang:
            first, *others = members = attempt.gang
            hosts = tuple(specs[other.host].name for other in others) if attempt.id == first.id else ()
            rank = [member.id for member in members].index(attempt.id)
            grant = grant._replace(attempt_id=first.id, rank=rank, others=hosts)
        elif attempt.copy_of:
            if not (rival := self._jobs.get(attempt.copy_of)):  # its order failed, so the run is stopping
                self.unsynced.append(attempt.id)
                return
            grant = grant._replace(rival=rival[1])
        self.unsynced.append(attempt.id)
        with self._background:
            job = self._front.action(attempt.task, grant)
        self._jobs[attempt.id] = attempt, job
        work = job.work
        slot: WorkerSlot = {"group": attempt.slot_group, "width": attempt.width, "cores": cores}
        if attempt.ahead:
            slot["ahead"] = True
        if attempt.follows:
            slot["after"] = attempt.follows
        if ("awaited" in work or "software" in work) and attempt.may_defer:
            slot["may_defer"] = True
        name = attempt.task.name
        task: RunTask = {
            "op": "run",
            "attempt": {"id": attempt.id, "task": name, "number": attempt.number},
            "slot": slot,
            **work,  # type: ignore[typeddict-item]
        }
        if "awaited" in work and (replaced := self._safeguards.replaced(work)):
            task["replaced"] = replaced
        if copies := self._safeguards.starting(name, work):
            task["outputs"] = {**work["outputs"], "failed_copies": copies}
        if "env" in work["action"]:
            self.log.note_env(attempt.id, work["action"]["env"], name)
        if attempt.may_copy:
            task["attempt"]["speculative"] = True
            self.speculative.add(attempt, work["outputs"]["private"])
        if "software" in work:
            self._software().note_order(task, job.attachments)
        if "member" in work:
            self._gangs = self._gangs or self._make_gangs()
            task["gang"] = self._gangs.add(attempt, task)
        if (staging := self._data.start(attempt, task["outputs"])) is not None:
            task["staging"] = staging
        self._tasks[attempt.id] = task
        self._unsent.append((attempt.host, task, job.attachments))

    def _make_gangs(self) -> Gangs:
        from pwflow.master.gangs import Gangs

        def send(attempt: m.Start, message: Message) -> None:
            self._unsent.append((attempt.host, message, ()))

        return Gangs(
            self._host_registry.cluster, self._host_registry.specs, send, self.cancel, self._has_running_partners
        )

    def member_said(self, message: Message) -> None:
        if not self._gangs:
            raise ProtocolError("a step of a multi-node task, where there is none")
        self._gangs.heard(self._jobs[message["id"]][0], message)

    def _disband(self, first: m.Start) -> dict[int, tuple[PreparedAction, Message | None]]:
        """Forget the other members of a multi-node task. Returns their jobs and results."""
        if self._gangs:
            self._gangs.remove(first)
        others = [self._jobs[member.id][0] for member in first.gang[1:] if member.id in self._jobs]
        for member in others:
            self.log.transcript.close(member.id)
            self.log.secrets.pop(member.id, None)
        return {member.id: self._take(member) for member in others}

    def send(self) -> None:
        if self._gangs:
            self._gangs.review()
        for index, message, attachments in self._unsent:
            self._connections.send(index, message, attachments)
        self._unsent.clear()
        self.unsynced.clear()

    def hold_back(self) -> list[int]:
        """Send none of the new orders after all. Returns their attempts."""
        self._unsent = [entry for entry in self._unsent if entry[1]["op"] != "run"]
        held, self.unsynced = self.unsynced, []
        return held[::-1]

    def recall(self, action: m.Recall) -> None:
        self._unsent.append((action.host, {"op": "recall", "ids": action.attempts}, ()))

    def cancel(self, action: m.Cancel) -> None:
        message = {"op": "cancel", "id": action.start.id, "grace": 0 if action.at_once else self._settings.grace}
        self._unsent.append((action.start.host, message, ()))

    def verdict(self, action: m.Verdict) -> None:
        if not action.may_publish:
            self.log.untold.pop(action.start.id, None)
        self._unsent.append((action.start.host, self.speculative.verdict(action), ()))

    def dismiss(self, action: m.Dismiss) -> None:
        attempt = action.start
        if attempt.id not in self._jobs:  # its order could not be made
            self.withdraw(attempt)
            return
        job, result = self._take(attempt)
        self._data.given_up(attempt)
        if "software" in job.work and action.outcome not in ("late", "returned"):
            self._software().attempt_ended(attempt.host, job.work, False)
        self.log.dismissed(action, job, result or {}, attempt.id in self.speculative.beaten)
        self.speculative.forget(attempt)

    def began(self, attempt: m.Start) -> None:
        entry = self._jobs.get(attempt.id)
        self.log.began(attempt, entry[1] if entry else None)

    def on_software_ready(self, index: int) -> None:
        for attempt, _ in list(self.log.untold.values()):
            if attempt.host == index and attempt.id not in self._results:
                self.log.began(*self.log.untold.pop(attempt.id))

    def owned_by(self, attempt_id: int, index: int) -> bool:
        entry = self._jobs.get(attempt_id)
        return entry is not None and entry[0].host == index and attempt_id not in self._results

    def ended(self, result: Any) -> m.Ended:
        attempt = self._jobs[result["id"]][0]
        cause = result["cause"]
        check_against(self._tasks[attempt.id], result)
        if "speculative" in self._tasks[attempt.id]["attempt"]:
            self.speculative.check_result(result)
        self._results[attempt.id] = result
        if result.get("advanced") and (cause == "timeout" or (cause, result.get("status")) == ("exit", _RESUME_LATER)):
            outcome = "advanced"
        else:
            outcome = cause if cause in ("ok", "memory", "cancelled", "late") else "failed"
        if self._gangs and self._gangs.was_stopped(attempt):
            outcome = "ok"
        written = sum([stamp[0] for stamp in result.get("stamps", ())])
        return m.Ended(attempt.id, outcome, result["seconds"], written, advanced=result.get("advanced", False))

    def _take(self, attempt: m.Start) -> tuple[PreparedAction, Message | None]:
        self._tasks.pop(attempt.id, None)
        return self._jobs.pop(attempt.id)[1], self._results.pop(attempt.id, None)

    def accept(self, action: m.Accept) -> float:
        """Returns the seconds that it took."""
        attempt = action.start
        job, result = self._jobs.pop(attempt.id)[1], self._results.pop(attempt.id)
        if "software" in job.work:
            self._end_with_software(attempt, job, succeeded=True)
        if self._gangs:
            self._disband(attempt)
        if attempt.may_copy:
            self.speculative.forget(attempt)
        self._front.finished(job, "succeeded", result)
        self._safeguards.succeeded(attempt, self._tasks.pop(attempt.id), result)
        self._data.accepted(attempt)
        self.ran.append(attempt.task.name)
        self.log.accepted(action, result)
        return float(result["seconds"])

    def _end_with_software(self, attempt: m.Start, job: PreparedAction, succeeded: bool) -> None:
        self.log.tell_start_now(attempt)
        self._software().attempt_ended(attempt.host, job.work, succeeded)

    def reject(self, action: m.Reject) -> None:
        attempt, is_lost = action.start, action.outcome == "lost"
        job, result = self._take(attempt)
        if result is None or is_lost:
            result = {"cause": "lost"}
        if "software" in job.work:
            # One that has chosen to go on later from its checkpoint has left no half-written file.
            self._end_with_software(attempt, job, succeeded=action.outcome == "advanced" and result["cause"] == "exit")
        self._data.given_up(attempt)
        self.speculative.forget(attempt)
        is_cleared = result.get("cleared", False) and self._settings.failed_target != "leave"
        self._front.finished(job, "lost" if is_lost else "cleared" if is_cleared else "failed", None)
        if "failed_copies" in result:
            self._safeguards.failed(attempt.task.name, job.work, result)
        others = self._disband(attempt)
        if action.culprit and action.culprit.id in others:
            job, theirs = others[action.culprit.id]
            own = {key: result[key] for key in ("kept", "seconds") if key in result}
            result = (theirs if theirs and not is_lost else {"cause": "lost"}) | own
        self.log.rejected(action, job, result)

    def withdraw(self, attempt: m.Start) -> None:
        self._data.given_up(attempt)
        self.speculative.forget(attempt)
        self._disband(attempt)
        if attempt.id in self._jobs:
            self._front.finished(self._take(attempt)[0], "withdrawn", None)
        self.log.withdrawn(attempt)
