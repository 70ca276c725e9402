"""A detached run's provision for its master's death: workers may linger, and start records say all that an heir needs.

It is loaded when the run is found to be detached. `takeover.py` is the heir's side.
"""

from __future__ import annotations

from collections.abc import Mapping

from pwflow.master.attempts import OpenAttempt
from pwflow.master.context import MasterContext
from pwflow.model.frontend import TaskSpec
from pwflow.remote.wire.protocol import LOST_BEATS
from pwflow.state import lingering
from pwflow.state.records import Handover, Unfinished, lasting_id

NAMED = "task:"  # starts the key of a named task's start record, since it has no output to go by


def key_of(task: TaskSpec, run: str) -> str:
    return task.outputs[0] if task.outputs else f"{NAMED}{run}:{task.name}"


class Handovers:
    def __init__(self, context: MasterContext) -> None:
        self._context = context
        self._records, self._run = context.folder.records, context.folder.run
        self._grants: dict[int, str] = {}  # the name of each host's file
        self._described: dict[int, str | None] = {}  # the open attempts that are dealt with, and named ones' keys
        assert context.files
        context.folder.open_run(context.files.command())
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

    def update(self, attempts: Mapping[int, OpenAttempt]) -> None:
        """Call with all open attempts, before the journal is flushed."""
        for number in self._described.keys() - attempts.keys():
            if key := self._described.pop(number):
                self._records.withdraw(key)
        for number in attempts.keys() - self._described.keys():
            self._describe(attempts[number])

    def _describe(self, attempt: OpenAttempt) -> None:
        start, files = attempt.start, self._context.files
        assert files
        if start.host not in self._grants or start.may_copy or start.gang:
            self._described[start.id] = None
            return
        if (basis := files.basis_of(attempt.prepared)) is None:
            return  # it follows an attempt that has not ended
        key, host = key_of(start.task, self._run), self._context.registry.specs[start.host]
        ids, remote = [lasting_id(self._run, start.id)], "" if host.is_local else host.name
        record = self._records.unfinished([key]) or Unfinished(self._run, remote, [key], {}, [], "started", (), ids)
        handover: Handover = {
            "worker": self._grants[start.host],
            "host": host.name,
            "id": start.id,
            "number": start.number,
            "cores": start.cores,
            "mem": start.mem,
            "gpus": start.gpus,
            "uses": self._context.scheduler.request_of(start.task.id).uses,
            "basis": basis,
        }
        self._records.put_unfinished(record._replace(handover=handover))
        self._described[start.id] = None if start.task.outputs else key
