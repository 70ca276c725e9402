"""What an earlier run's log says of its tasks, its hosts, and the time that went into neither."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.graph.frontend import Read
from pwflow.graph.resources import CORE, Request
from pwflow.hosts.spec import HostSpec
from pwflow.simulate.workload import Overheads, Task, Workload, without_last_groups
from pwflow.store.runlog import Event
from pwflow.store.runs import LogReader
from pwflow.views.estimate import inputs_first
from pwflow.views.history import History

_LEAST_SECONDS = 1e-4


class PastRun(History):
    def __init__(self, run: str) -> None:
        super().__init__(run)
        self._held = 0.0
        self._first_start = 0.0
        LogReader(run, without=("output",)).read(self.take)

    def take(self, event: Event) -> None:
        if event["event"] == "attempt_started":
            self._first_start = self._first_start or event["time"]
        elif event["event"] == "attempt_ended" and event["cause"] == "ok" and event["id"] in self.running:
            self._held += event["time"] - self.running[event["id"]]["time"] - event["seconds"]
        super().take(event)

    @property
    def overheads(self) -> Overheads:
        """A run's own clock starts before its log does."""
        done = sum(attempt.cause == "ok" for attempt in self.attempts.values())
        if not done:
            return Overheads()
        unlogged = max(0.0, self.end["seconds"] - self.seconds) if self.end else 0.0
        return Overheads(unlogged + self._first_start - self.began, max(0.0, self._held / done))

    @property
    def cluster(self) -> tuple[HostSpec, ...]:
        used = {host for attempt in self.attempts.values() for host in attempt.hosts}
        hosts = (
            host for host in self.hosts_by_name() if host.cores and (host.name in used or host.name != "localhost")
        )
        return tuple(HostSpec(host.name, host.cores, host.mem or None) for host in hosts)

    def workload(self) -> Workload:
        """Of the tasks that succeeded. The log does not say which are atomic, so any may be copied."""
        done = {attempt.node: attempt for attempt in self.attempts.values() if attempt.cause == "ok"}
        if not done:
            raise PwflowError(f"no task of run {self.run} has succeeded, so there is nothing to simulate")
        positions: dict[int, int] = {}
        offers: dict[int, list[Read]] = {}
        tasks: list[Task] = []
        for node in inputs_first(self.needs):
            needs = [need for need in self.needs[node] if need in positions]
            reads = list(dict.fromkeys(read for need in needs for read in offers[need]))
            task = Task(f"task {node}", None, 0.0, [positions[need] for need in needs])
            if attempt := done.get(node):
                request = Request(round(attempt.cores * CORE), attempt.mem or 0, nodes=len(attempt.hosts))
                made = attempt.task, attempt.output_bytes or 0
                seconds = max(attempt.seconds, _LEAST_SECONDS)
                task = Task(attempt.task, attempt.rule.label, seconds, task.needs, reads, [made], request)
            if attempt or needs:
                positions[node], offers[node] = len(tasks), [(*task.makes[0], None)] if attempt else reads
                tasks.append(task)
        return Workload(f"run {self.run}", without_last_groups(tasks), self.cluster, self.overheads)
