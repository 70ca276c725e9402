"""Attempts, from the scheduler's Start to their end: the RunTask, the worker's answers, the records and the log.

A plain attempt passes through `start`, `send`, `began`, `on_result` and `accept`. No RunTask leaves before the start
of its attempt is on disk, and a worker is believed only about its own attempts, and only once.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, cast

from pwflow.cluster.validation import check_against
from pwflow.config.logins import URL_SECRET, hide_logins
from pwflow.errors import PwflowError, show_place
from pwflow.master.context import MasterContext
from pwflow.master.output import OutputRelay, Sink, Transcript, write_to_log
from pwflow.master.safeguards import Safeguards
from pwflow.master.tasks import USUAL_REASON, Tasks
from pwflow.model.frontend import Ending, PreparedAction, ResourceGrant
from pwflow.model.resources import CORE
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler import messages as m
from pwflow.state.folder import cannot_write

if TYPE_CHECKING:
    from pwflow.master.gangs import Gangs
    from pwflow.remote.wire import messages as wire
    from pwflow.software.builds import SoftwareReadiness
    from pwflow.state.events import ActionFields, AttemptEndedEvent, AttemptStartedEvent, FailureFields
    from pwflow.state.records import HandoverPart, Unfinished

_RESUME_LATER = 75
"""The exit status by which a task asks to be started again from its checkpoint."""
_MOST_RETURNS = 1000
_SHORTEST_SECRET = 3
_LONGEST_COMMAND = 30_000
_MOST_WORDS = 3000
_LONGEST_FAILED_COMMAND = 4000
_size_of = itemgetter(0)


class OpenAttempt:
    """An attempt whose start is recorded, and whose end is not. The defaults are those of a plain one."""

    has_lost_log = False
    taken_from: str | None = None  # its lasting id, if it is a dead master's

    # For a task that may have speculative copies:
    folders: list[str] | None = None
    """The private folders of all its task's attempts. They share this list."""
    has_asked = may_publish = False
    has_token = False  # True if it may come to its verdict without the master
    is_beaten = False
    """Another attempt has won, and may remove this one's files. So this one's output and failure would mislead."""

    def __init__(self, start: m.Start, host: str, prepared: PreparedAction, message: wire.RunTask) -> None:
        self.start = start
        self.host = host
        self.prepared = prepared
        self.message = message
        self.node = task.node if (task := start.task).kept else task.id
        self.result: wire.AttemptResult | None = None
        self.secrets: dict[str, str] | None = None
        """The values of its `env`, which the run log masks in its events."""


class Attempts:
    def __init__(
        self,
        context: MasterContext,
        tasks: Tasks,
        safeguards: Safeguards,
        sink: Sink,
        software: Callable[[], SoftwareReadiness],
    ) -> None:
        self._context = context
        self._front, self._storage, self._emit = context.front, context.storage, context.emit
        self._hosts = context.registry.specs
        self._is_alone = context.registry.cluster.is_one_host
        self._tasks = tasks
        self._safeguards = safeguards
        self._software = software
        self._sink = sink
        self._relay = OutputRelay(context.connections, sink)
        self.transcript = Transcript(context.emit, context.clock)
        self._gangs: Gangs | None = None
        self.open: dict[int, OpenAttempt] = {}
        self._outbox: list[tuple[int, wire.ToWorker, Sequence[wire.Attachment]]] = []
        """Each message with its host, and with what that must have had before."""
        self._unsent: list[m.Start] = []
        self._preempted: set[int] = set()
        self._unlogged: dict[int, OpenAttempt] = {}
        """Attempts whose start is logged once their host has their software. Until then most are handed back."""
        self._returns: Counter[int | None] = Counter()
        """For each connection, how often it has handed attempts back since it last ran one."""
        self.ran: list[str] = []
        self.lost: list[tuple[float, int]] = []  # when each lost attempt was given up, and its id

    # Starting

    def start(self, starts: Iterable[m.Start]) -> None:
        """Have the front end prepare these attempts, and queue their messages. A copy never comes with its original."""
        if self._tasks.rivals:
            starts = [start for start in starts if not self._is_preempted(start)]
        hosts, scratch, is_alone = self._hosts, self._context.registry.scratch, self._is_alone
        granted, index = [], None
        for start in starts:
            self._unsent.append(start)
            if start.host != index:
                index = start.host
                host = hosts[index].name
                remote = "" if hosts[index].is_local else host
            cores = -(-start.cores // CORE)
            grant = ResourceGrant(
                start.id, start.number, host, remote, is_alone, cores, start.mem, start.gpus, scratch[start.host]
            )
            if start.gang:
                rank = [member.id for member in start.gang].index(start.id)
                others = () if rank else tuple(member.id for member in start.gang[1:])
                grant = grant._replace(attempt_id=start.gang[0].id, rank=rank, others=others)
            elif start.copy_of is not None:
                if start.copy_of not in self.open:
                    continue  # the first attempt could not be prepared, so the run is stopping
                grant = grant._replace(original=self.open[start.copy_of].prepared)
            granted.append((start, grant))
        prepared, errors = [], []
        with self._context.background:
            for start, grant in granted:
                try:
                    prepared.append((start, grant, self._front.action(start.task, grant)))
                except PwflowError as error:
                    errors.append(error)
        if errors:
            self._context.stop(errors[0])
        for start, grant, action in prepared:
            self._add(start, grant, action)

    def _is_preempted(self, start: m.Start) -> bool:
        """Hand a task back to the scheduler if another run has come between its check and now."""
        assert self._tasks.rivals
        is_member = start.gang and start.gang[0].id != start.id
        if not self._preempted.isdisjoint((start.follows, start.copy_of, start.gang[0].id if start.gang else None)):
            pass
        elif start.copy_of is not None or is_member or self._tasks.rivals.may_start(start.task):
            return False
        self._preempted.add(start.id)
        self._context.post(m.Preempted(start.id))
        return True

    def _add(self, start: m.Start, grant: ResourceGrant, prepared: PreparedAction) -> None:
        """The one place where a RunTask is made. Its optional parts are left out unless they apply."""
        work, name = prepared.work, start.task.name
        info: wire.AttemptInfo = {"id": start.id, "task": name, "number": start.number}
        slot: wire.WorkerSlot = {"group": start.slot_group, "width": start.width, "cores": grant.cores}
        if start.ahead:
            slot["ahead"] = True
        if start.follows is not None:
            slot["after"] = start.follows
        if ("awaited" in work or "software" in work) and start.may_defer:
            slot["may_defer"] = True
        message: wire.RunTask = {"op": "run", "attempt": info, "slot": slot, **work}  # type: ignore[typeddict-item]
        attempt = self.open[start.id] = OpenAttempt(start, grant.host, prepared, message)
        if name in self._safeguards.failed_copies and work["outputs"]["paths"]:
            message["outputs"] = {**work["outputs"], "failed_copies": self._safeguards.failed_marks(name)}
        if "awaited" in work and (replaced := self._safeguards.replaced(work["awaited"])):
            message["replaced"] = replaced
        if "env" in work["action"]:
            attempt.secrets = _secrets_in(work["action"]["env"], name)
        if start.may_copy:
            original = None if start.copy_of is None else self.open[start.copy_of]
            info["speculative"] = original.message["attempt"]["speculative"] if original else start.id
            attempt.folders = (original and original.folders) or []
            attempt.folders.append(message["outputs"]["private"])
        if self._storage.stages_files:
            message["staging"] = self._storage.stage_in(start, message["outputs"])
        if "software" in work:
            self._software().note_attempt(message, prepared.attachments)
        if "member" in work:
            message["gang"] = {"machine": self._hosts[start.host].machine, "size": len(start.gang) or 1}
            self._open_gangs().add(start, message)
        self._outbox.append((start.host, message, prepared.attachments))

    def _open_gangs(self) -> Gangs:
        if self._gangs is None:
            from pwflow.master.gangs import Gangs

            context = self._context
            cluster, has_running_partners = context.registry.cluster, context.scheduler.has_running_partners
            self._gangs = Gangs(cluster, self._hosts, self.queue, self.cancel, has_running_partners)
        return self._gangs

    def queue(self, host: int, message: wire.ToWorker) -> None:
        self._outbox.append((host, message, ()))

    def flush_journal(self) -> None:
        """Write the journal, and sync it if attempts are about to be sent. A failure stops the run."""
        folder = self._context.folder
        for start in () if folder.journal.backup else self._unsent:
            if start.id in self.open and self.open[start.id].message["outputs"]["paths"]:
                folder.back_up_starts()
                break
        try:
            folder.journal.flush(sync=bool(self._unsent))
        except OSError as error:
            self._context.stop(cannot_write(error))

    def hold_back(self) -> None:
        """Send none of the new attempts after all, and tell the scheduler so."""
        self._outbox = [entry for entry in self._outbox if entry[1]["op"] != "run"]
        while self._unsent:
            self._context.post(m.Returned(self._unsent.pop().id))

    def send(self) -> None:
        """Call after `flush_journal`."""
        if self._gangs:
            self._gangs.review()
        send = self._context.connections.send
        for host, message, attachments in self._outbox:
            send(host, message, attachments)
        self._outbox.clear()
        self._unsent.clear()

    def began(self, action: m.Began) -> None:
        attempt = self.open.get(action.start.id)
        if attempt is None:  # it could not be prepared
            return
        if "software" in attempt.message and not self._software().is_ready(action.start.host, attempt.message):
            self._unlogged[action.start.id] = attempt
        else:
            self._log_start(attempt)

    def on_software_ready(self, host: int) -> None:
        for attempt in list(self._unlogged.values()):
            if attempt.start.host == host and attempt.result is None:
                self.began(m.Began(self._unlogged.pop(attempt.start.id).start))

    # While an attempt is on its host

    def recall(self, action: m.Recall) -> None:
        self.queue(action.host, {"op": "recall", "ids": list(action.attempts)})

    def cancel(self, action: m.Cancel) -> None:
        grace = 0 if action.at_once else self._context.settings.grace
        self.queue(action.start.host, {"op": "cancel", "id": action.start.id, "grace": grace})

    def give_verdict(self, action: m.Verdict) -> None:
        start, may_publish, folders = action.start, action.may_publish, None
        if attempt := self.open.get(start.id):
            attempt.may_publish, attempt.is_beaten = may_publish, action.is_beaten
            folders = attempt.folders if may_publish else None
        if not may_publish:
            self._unlogged.pop(start.id, None)
        self.queue(start.host, {"op": "verdict", "id": start.id, "may_publish": may_publish, "folders": folders or []})

    def _running_on(self, host: int, number: int) -> OpenAttempt | None:
        attempt = self.open.get(number)
        return attempt if attempt and attempt.start.host == host and attempt.result is None else None

    def on_output(self, host: int, message: wire.TaskOutput) -> None:
        known = self.open.get(message["id"])
        if "offset" in message:
            return self._copy_to_log(host, message)
        shown = self._relay.show(host, message, is_muted=bool(known and known.is_beaten))
        if attempt := self._running_on(host, message["id"]):
            self.transcript.add(message["id"], shown, attempt.secrets)

    def _copy_to_log(self, host: int, message: wire.TaskOutput) -> None:
        self._relay.show(host, message, is_muted=True)  # this checks it, and returns its credit
        attempt = self._running_on(host, message["id"])
        if attempt and (log := attempt.message.get("log")) and "on_master" in log and not attempt.has_lost_log:
            try:
                write_to_log(log["shown"], message)
            except OSError as error:
                attempt.has_lost_log = True
                self._emit({"event": "warning", "text": f"cannot write the log {log['shown']}: {error.strerror}"})

    def on_publish_request(self, host: int, message: wire.PublishRequest) -> None:
        if attempt := self._running_on(host, message["id"]):
            if attempt.has_asked or not attempt.start.may_copy:
                raise ProtocolError("a wish to publish out of turn")
            attempt.has_asked = True
            self._context.post(m.Finished(message["id"], message["succeeded"]))

    def on_gang_progress(self, host: int, message: wire.GangProgress) -> None:
        if attempt := self._running_on(host, message["id"]):
            if self._gangs is None:
                raise ProtocolError("a step of a multi-node task, where there is none")
            self._gangs.heard(attempt.start, message)

    def on_returned(self, host: int, message: wire.AttemptsReturned) -> None:
        connection = self._context.connections.number_of(host)
        self._returns[connection] += 1
        if self._returns[connection] > _MOST_RETURNS:
            raise ProtocolError("every task back, and ran none")
        for number in reversed(message["ids"]):
            if self._running_on(host, number):
                self._context.post(m.Returned(number))

    def on_result(self, host: int, result: wire.AttemptResult) -> None:
        attempt = self._running_on(host, result["id"])
        if attempt is None:
            return
        check_against(attempt.message, result)
        cause = result["cause"]
        if cause == "ok" and attempt.start.may_copy and not (attempt.may_publish or attempt.has_token):
            raise ProtocolError("a result that it had no leave to publish")
        attempt.result = result
        if "is_proxy" in attempt.message["action"]:
            _unwrap_proxy_result(result)
        advanced = result.get("advanced", False)
        if self._gangs and self._gangs.was_stopped(attempt.start):
            outcome = "ok"
        elif advanced and (cause == "timeout" or (cause, result.get("status")) == ("exit", _RESUME_LATER)):
            outcome = "advanced"
        else:
            outcome = cause if cause in ("ok", "memory", "cancelled", "late") else "failed"
        written = sum(map(_size_of, result.get("stamps", ())))
        ended = m.Ended(result["id"], outcome, result["seconds"], written, advanced)
        if self._storage.stages_files:
            self._storage.stage_out(ended, result)
        else:
            self._context.post(ended)
        if self._returns:
            del self._returns[self._context.connections.number_of(host)]

    # Ending

    def accept(self, action: m.Accept) -> None:
        start = action.start
        attempt = self.open.pop(start.id)
        task, result = start.task, attempt.result
        assert result
        if "software" in attempt.message:
            self._end_with_software(attempt, is_clean=True)
        if self._gangs:
            self._close_gang(start)
        self._front.finished(attempt.prepared, "succeeded", result)
        if self._tasks.rivals:
            self._tasks.rivals.made(task)
        self._safeguards.accepted.append((start, attempt.message, result))
        if self._storage.stages_files:
            self._storage.accepted(start)
        else:
            self._storage.written.append((task.outputs, attempt.host))
        self.ran.append(task.name)
        self._tasks.reasons.pop(task.id, None)
        self._tasks.log.durations.append((attempt.node, result["seconds"]))
        event = self._end_event(attempt, "ok", result)
        if start.copy_of is not None:
            event["saved"] = round(action.saved, 3)
        self._emit(event)

    def reject(self, action: m.Reject) -> None:
        start, is_lost = action.start, action.outcome == "lost"
        attempt = self.open.pop(start.id)
        result = None if is_lost else attempt.result
        if is_lost:
            self.lost.append((self._context.clock(), start.id))
        if "software" in attempt.message:
            # An attempt that has chosen to go on later from its checkpoint has left no half-written file.
            has_chosen = action.outcome == "advanced" and result is not None and result["cause"] == "exit"
            self._end_with_software(attempt, is_clean=has_chosen)
        self._storage.given_up(start)
        is_cleared = result and result.get("cleared") and self._context.settings.failed_target != "leave"
        ending: Ending = "lost" if is_lost else "cleared" if is_cleared else "failed"
        self._front.finished(attempt.prepared, ending, None)
        if result and "failed_copies" in result:
            self._safeguards.note_failed_copies(attempt.message, result["failed_copies"])
        others = self._close_gang(start)
        self._log_rejection(action, attempt, others.get(action.culprit.id, attempt) if action.culprit else attempt)

    def withdraw(self, action: m.Withdraw) -> None:
        start = action.start
        self._storage.given_up(start)
        self._close_gang(start)
        if attempt := self.open.pop(start.id, None):
            self._front.finished(attempt.prepared, "withdrawn", None)
            self.transcript.close(start.id)
            if not self._unlogged.pop(start.id, None):
                self._emit({"event": "attempt_withdrawn", "id": start.id, "task": start.task.name})

    def dismiss(self, action: m.Dismiss) -> None:
        """The front end is not told, since all of a task's attempts share one record."""
        start = action.start
        self._storage.given_up(start)
        if attempt := self.open.pop(start.id, None):
            if "software" in attempt.message and action.outcome not in ("late", "returned"):
                self._software().attempt_ended(start.host, attempt.message, False)
            self._unlogged.pop(start.id, None)
            self._log_dismissal(action, attempt)

    def _end_with_software(self, attempt: OpenAttempt, is_clean: bool) -> None:
        if self._unlogged.pop(attempt.start.id, None):
            self._log_start(attempt)
        self._software().attempt_ended(attempt.start.host, attempt.message, is_clean)

    def _close_gang(self, first: m.Start) -> dict[int, OpenAttempt]:
        """Forget the other members of a multi-node task, and return them."""
        if self._gangs:
            self._gangs.remove(first)
        others = {member.id: self.open.pop(member.id) for member in first.gang[1:] if member.id in self.open}
        for number in others:
            self.transcript.close(number)
        return others

    # Attempts that have outlived their master. The scheduler knows of them only as tasks whose checks take long.

    def adopt(self, start: m.Start, prepared: PreparedAction, record: Unfinished) -> OpenAttempt:
        assert record.handover
        work = prepared.work.copy()
        work.pop("software", None)  # no host of this run has been asked for it
        attempt = OpenAttempt(start, record.handover["host"], prepared, cast("wire.RunTask", work))
        attempt.secrets = _secrets_in(work["action"].get("env", {}), start.task.name)
        attempt.taken_from = record.attempts[0]
        self._log_start(attempt, [record.handover, *record.handover.get("members", ())])
        return attempt

    def show_adopted(self, attempt: OpenAttempt, stream: int, data: bytes) -> None:
        self._sink.write(stream, data, (attempt.start.id, stream))
        self.transcript.add(attempt.start.id, data, attempt.secrets)

    def end_adopted(self, attempt: OpenAttempt, result: wire.AttemptResult | None, again: bool) -> None:
        """With no result, it was lost, or is of no use."""
        attempt.result, task = result, attempt.start.task
        if not (result and result["cause"] == "ok"):
            self._log_rejection(m.Reject(attempt.start, "failed" if result else "lost", again, None), attempt, attempt)
            return
        self._front.finished(attempt.prepared, "succeeded", result)
        self._context.folder.doubt_sync_of(task.name)
        if self._tasks.rivals:
            self._tasks.rivals.made(task)
        self.ran.append(task.name)
        self._emit(self._end_event(attempt, "ok", result))

    # The run log

    def _log_start(self, attempt: OpenAttempt, parts: Sequence[HandoverPart] = ()) -> None:
        """`parts` are the members of an adopted attempt."""
        start, task = attempt.start, attempt.start.task
        event: AttemptStartedEvent = {
            "event": "attempt_started",
            "id": start.id,
            "task": task.name,
            "host": attempt.host,
            "attempt": start.number,
            "cores": start.cores / CORE,
            "reason": self._tasks.reasons.get(task.id, USUAL_REASON),
            "total": self._tasks.due,
            "node": attempt.node,
            "mem": start.mem,
        }
        if attempt.taken_from:
            event["taken_from"], event["reason"] = attempt.taken_from, "it had outlived its master"
        elif self._storage.locates_inputs and (inputs := self._front.inputs(task)):
            event.update(self._storage.bytes_read(start, inputs))  # type: ignore[typeddict-item]
        action = _how_to_repeat(attempt)
        if "software" in attempt.message:
            action = self._software().in_log(start.host, attempt.message, action)
        event.update(action)  # type: ignore[typeddict-item]
        if "log" in attempt.message:
            event["log"] = attempt.message["log"]["shown"]
        if start.copy_of is not None:
            event["copy"] = True
        if start.gang:
            event["hosts"] = [self._hosts[member.host].name for member in start.gang]
            event["ids"] = [member.id for member in start.gang]
            event["host_cores"] = [member.cores / CORE for member in start.gang]
        elif len(parts) > 1:
            event["hosts"] = [part["host"] for part in parts]
            event["host_cores"] = [part["cores"] / CORE for part in parts]
        if attempt.secrets:
            event["secrets"] = attempt.secrets
        self._emit(event)

    def _end_event(self, attempt: OpenAttempt, cause: str, result: wire.AttemptResult | None) -> AttemptEndedEvent:
        """Log the rest of the attempt's output, and return the fields that every end has."""
        start = attempt.start
        if start.id in self.transcript.open:
            self.transcript.close(start.id)
        event: AttemptEndedEvent = {
            "event": "attempt_ended",
            "id": start.id,
            "task": start.task.name,
            "host": attempt.host,
            "attempt": start.number,
            "cause": cause,
        }
        if attempt.secrets:
            event["secrets"] = attempt.secrets
        if result is None:
            return event
        event["seconds"] = result["seconds"]
        if "kept" in result:
            event["kept"] = result["kept"]
        if "stragglers" in result:
            event["stragglers"] = result["stragglers"]
        if "usage" in result:
            event["clock_us"], event["cpu_us"], peak, read, written = result["usage"]
            if peak:
                event["peak_mem"] = peak
            if read >= 0:
                event["read"], event["written"] = read, written
        if result.get("stamps"):
            event["output_bytes"] = sum(map(_size_of, result["stamps"]))
        return event

    def _log_rejection(self, action: m.Reject, attempt: OpenAttempt, culprit: OpenAttempt) -> None:
        """`culprit` is the attempt itself, or the member of its gang whose end decided the outcome."""
        own, result = (None, None) if action.outcome == "lost" else (attempt.result, culprit.result)
        cause = "cancelled" if action.outcome == "evicted" else result["cause"] if result else "lost"
        event = self._end_event(attempt, cause, result)
        if own:  # the first member of a gang looks after its outputs, and runs for as long as it does
            event["seconds"] = own["seconds"]
            if "kept" in own:
                event["kept"] = own["kept"]
        event["again"] = action.again
        if action.culprit:
            event["member"] = self._hosts[action.culprit.host].name
        if action.outcome == "evicted":
            event["evicted"] = True
        if result and cause != "cancelled":
            event.update(_failure(culprit, result, attempt.start.mem))  # type: ignore[typeddict-item]
            if "tail" in result:
                event["tail"] = result["tail"]
            if "log" in attempt.message:
                event["log"] = attempt.message["log"]["shown"]
            command = hide_logins(culprit.prepared.show(), URL_SECRET)
            event["place"] = show_place(attempt.start.task.rule.place)
            event["command"] = command[:_LONGEST_FAILED_COMMAND] + " ..." * (len(command) > _LONGEST_FAILED_COMMAND)
            event["advanced"] = action.outcome == "advanced"
        self._emit(event)

    def _log_dismissal(self, action: m.Dismiss, attempt: OpenAttempt) -> None:
        start, result, has_failed = action.start, attempt.result, action.outcome in ("failed", "memory")
        event = self._end_event(attempt, "cancelled", result)
        event["again"] = False
        event["dismissed"] = "cancelled" if has_failed and attempt.is_beaten else action.outcome
        if result and has_failed and not attempt.is_beaten:
            event["failure"] = _failure(attempt, result, start.mem)
        until_lost = self._context.clock() - action.began_at if action.outcome == "lost" else 0
        event["wasted"] = round((result["seconds"] if result else until_lost) * start.cores / CORE, 3)
        self._emit(event)


def _unwrap_proxy_result(result: wire.AttemptResult) -> None:
    """Turn a Vertex AI proxy's result into its job's: the usage goes, and the last line printed is the cause."""
    result.pop("usage", None)
    if result["cause"] == "exit" and result.get("status", 0) > 0:
        result["tail"], _, result["detail"] = result.get("tail", "").rstrip().rpartition("\n")


def _secrets_in(env: dict[str, str], task: str) -> dict[str, str]:
    """A task's name is logged as it is, so a part of that name, such as a wildcard's value, cannot be hidden."""
    return {
        name: value
        for name, value in env.items()
        if len(value) >= _SHORTEST_SECRET and value not in task and name != "CUDA_VISIBLE_DEVICES"
    }


def _how_to_repeat(attempt: OpenAttempt) -> ActionFields:
    """What the run log needs so that the user can repeat an attempt by hand."""
    action, policy = attempt.message["action"], attempt.message["outputs"]
    if "function" in action or "is_proxy" in action:
        return {"action": attempt.prepared.show()[:_LONGEST_COMMAND]}
    command = action["command"]
    if "private" in policy:  # that folder will be gone
        private = policy["private"] + "/"
        command = command.replace(private, "") if type(command) is str else [w.replace(private, "") for w in command]
    if len(command) > (_MOST_WORDS if type(command) is list else _LONGEST_COMMAND):
        return {"action": "a command that is too long to keep"}
    fields: ActionFields = {"run": command}
    if "env" in action:
        fields["env"] = action["env"]
    if "scratch" in attempt.message:
        fields["scratch"] = attempt.message["scratch"]
    if "input_list" in action:
        fields["input_list"] = action["input_list"]
    if len(paths := policy["paths"]) > 1 or (paths and paths[0] != attempt.start.task.name):
        fields["outputs"] = paths
    return fields


def _failure(attempt: OpenAttempt, result: wire.AttemptResult, mem: int) -> FailureFields:
    fields: FailureFields = {"cause": result["cause"]}
    for key in ("status", "detail", "confirmed"):
        if key in result:
            fields[key] = result[key]
    fields["mem"], fields["timeout"] = mem, attempt.message["action"].get("timeout")
    return fields
