"""A detached run's provision for its master's death: workers may linger, and start records say all that an heir needs.

It is loaded when the run is found to be detached. `takeover.py` is the heir's side.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import cast

from pwflow.master.attempts import Attempts, OpenAttempt
from pwflow.master.context import MasterContext
from pwflow.model.frontend import TaskSpec
from pwflow.remote.wire.protocol import LOST_BEATS
from pwflow.remote.worker.partners import Token
from pwflow.scheduler import messages as m
from pwflow.state import LINGER, lingering
from pwflow.state.records import Handover, HandoverPart, Unfinished, lasting_id

NAMED = "task:"  # starts the key of a named task's start record, since it has no output to go by


def named_key(task: TaskSpec, run: str) -> str:
    return f"{NAMED}{run}:{task.name}"


class Handovers:
    def __init__(self, context: MasterContext, attempts: Attempts) -> None:
        self._context, self._open, self._queue = context, attempts.open, attempts.queue
        self._records, self._run = context.folder.records, context.folder.run
        self._grants: dict[int, str] = {}  # the name of each host's file
        self._described: dict[int, str | None] = {}  # the open attempts that are dealt with, and named ones' keys
        self._tokens: dict[int, tuple[Token, set[int]]] = {}  # by the first attempt's id, with the ids that share each
        context.folder.open_run(context.front.command())
        context.registry.on_up.append(self._grant)
        for host in range(len(context.registry.specs)):
            self._grant(host)

    def _grant(self, host: int) -> None:
        context = self._context
        spec, number = context.registry.specs[host], context.connections.greeted_number_of(host)
        # The process that joined ends its worker when the master goes, and nobody would be left to delete a pod.
        if number is None or spec.launcher in ("joined", "pod"):
            return
        name = f"{self._run}.{number}" + (f"@{spec.job}" if spec.job else "")
        try:
            path = lingering.grant(name, context.settings.heartbeat, spec.is_local)
        except OSError as error:
            context.emit({"event": "warning", "text": f"tasks on {spec.name} cannot outlive the master: {error}"})
            return
        self._grants[host] = name
        context.connections.send(host, {"op": "linger", "path": path, "seconds": context.settings.linger})

    def revoke(self, host: int, safe_at: float | None) -> float | None:
        """For a lost host, returns when its tasks are sure to be paused. It may have kept its lease until just now."""
        if host not in self._grants:
            return safe_at
        lingering.revoke(self._grants.pop(host))
        return safe_at and self._context.clock() + LOST_BEATS * self._context.settings.heartbeat

    def close(self) -> None:
        for host in list(self._grants):
            self.revoke(host, None)

    def update(self) -> None:
        """Call before the journal is flushed."""
        for number in self._described.keys() - self._open.keys():
            if key := self._described.pop(number):
                self._records.withdraw(key)
        for first in [first for first, (_, ids) in self._tokens.items() if self._open.keys().isdisjoint(ids)]:
            token, ids = self._tokens.pop(first)
            lingering.remove_token(token, ids)
        for number in sorted(self._open.keys() - self._described.keys()):
            self._describe(self._open[number])

    def _describe(self, attempt: OpenAttempt) -> None:
        start, front = attempt.start, self._context.front
        if first := attempt.message["attempt"].get("speculative"):
            group = [each for each in self._open.values() if each.folders is attempt.folders]
        else:
            group = [self._open[each.id] for each in start.gang or [start] if each.id in self._open]
        record = self._record_of(attempt, group)
        if record and (basis := front.basis_of(group[0].prepared)) is None:
            return  # it follows an attempt that has not ended
        self._described[start.id] = None
        if first and (record or first in self._tokens):
            self._share_token(first, group)
        if not record:
            return
        own, *others = [self._part_of(each.start) for each in group]
        uses = self._context.scheduler.request_of(start.task.id).uses
        handover = cast(Handover, {**own, "number": start.number, "uses": uses, "basis": basis})
        if first:
            handover["copies"] = others
        elif "member" in attempt.message:
            handover["members"] = others
            for member in group:
                partners = [(part["worker"], part["id"]) for part in (others if member is attempt else [own])]
                self._queue(member.start.host, {"op": "partners", "id": member.start.id, "partners": partners})
        self._records.put_unfinished(record._replace(handover=handover))
        if not front.record_keys(start.task):
            self._described[start.id] = record.outputs[0]

    def _record_of(self, attempt: OpenAttempt, group: list[OpenAttempt]) -> Unfinished | None:
        """The start record to complete, if the attempt can outlive this master together with the rest of its group."""
        start = attempt.start
        if len(group) < len(start.gang) or not all(each.start.host in self._grants for each in group):
            return None
        if start.gang and attempt is not group[0]:
            return None
        if keys := self._context.front.record_keys(start.task):
            record = self._records.unfinished(keys)  # that of a beaten copy may be gone, or another attempt's by now
            return record if record and lasting_id(self._run, start.id) in record.attempts else None
        host, ids = self._context.registry.specs[start.host], [lasting_id(self._run, each.start.id) for each in group]
        key = named_key(start.task, self._run)
        return Unfinished(self._run, "" if host.is_local else host.name, [key], {}, [], "started", (), ids)

    def _part_of(self, start: m.Start) -> HandoverPart:
        worker, host = self._grants[start.host], self._context.registry.specs[start.host].name
        return HandoverPart(worker=worker, host=host, id=start.id, cores=start.cores, mem=start.mem, gpus=start.gpus)

    def _share_token(self, first: int, group: list[OpenAttempt]) -> None:
        """Make the token of a task's speculative attempts, or add a new one's folder."""
        token, ids = self._tokens.get(first) or (Token(LINGER, self._run, first), set())
        holder = next((each.start.id for each in group if each.may_publish), 0)
        try:
            lingering.write_token(token.path(holder), group[0].folders or [], is_new=not ids)
        except OSError:  # unless it is new, it has been taken
            if not ids:
                return
        self._tokens[first] = token, ids | {each.start.id for each in group}
        for each in group:
            each.has_token = True

    def with_tokens(self, events: list[m.Event]) -> Iterator[m.Event]:
        """The events, each after the news that it needs of attempts that have taken a token for themselves."""
        for event in events:
            if isinstance(event, m.Finished) and event.succeeded and (token := self._token_of(event.attempt)):
                holder = None
                with suppress(OSError):
                    holder = token.take(event.attempt)
                # Without the token, an attempt may publish only as the last one left, as one that has failed does.
                yield m.Finished(holder, True) if holder else m.Finished(event.attempt, False)
            elif isinstance(event, m.HostLost) and self._tokens:
                names = lingering.names()
                yield from (m.Finished(won, True) for token, _ in self._tokens.values() if (won := token.holder(names)))
            yield event

    def _token_of(self, number: int) -> Token | None:
        attempt = self._open.get(number)
        return self._tokens[attempt.message["attempt"]["speculative"]][0] if attempt and attempt.has_token else None
