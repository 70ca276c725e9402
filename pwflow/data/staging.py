"""Follows each attempt under staged storage: its inputs out to its host, and what it leaves back to the master."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.cluster.spec import HostSpec
from pwflow.cluster.validation import Message
from pwflow.config.settings import Settings
from pwflow.data.stage_in import Copies, Delivery, File
from pwflow.data.stage_out import FailedStageOut, Results, outputs_at_home
from pwflow.data.transfers import HOME, Transfer, Transfers
from pwflow.errors import PwflowError
from pwflow.model.frontend import StagedFile, StagedPaths, TaskId, TaskSpec
from pwflow.model.paths import parents_of, show_name
from pwflow.remote.files.outputs import OutputError
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import OutputPolicy, StagingPlan
    from pwflow.state.events import Emit

_ABOUT_THE_MASTERS_FILES = ("ours", "partial_outputs", "stale_folders", "awaited")


class Staging:
    """Tasks on the master's own machine work in its folder, and need only wait for their inputs to come home."""

    def __init__(
        self,
        loop: Loop,
        shipping: StagedPaths,
        hosts: Sequence[HostSpec],
        settings: Settings,
        transfers: Transfers,
        send: Callable[[int, Message], object],
        post: Callable[[m.Event], object],
        emit: Emit,
        stop: Callable[[PwflowError], object],
        on_copied: Callable[[list[str]], object],
        status: Callable[[TaskId], m.TaskStatus],
    ) -> None:
        self._status = status
        self._shipping = shipping
        self._hosts = hosts
        self._failed_target = settings.failed_target
        self._send = send
        self._post = post
        self._emit = emit
        self._on_copied = on_copied
        self.transfers = transfers
        self._copies = Copies(self.transfers, self._name_of, self._sent)
        self.results = Results(loop, self.transfers, self._copies, self._name_of, self._sent, stop, status)
        self._deliveries: dict[int, Delivery] = {}
        self._reports: dict[int, deque[tuple[m.Ended, FailedStageOut | None]]] = {}
        """For each host, results that wait for a salvage. The core has to hear of them in order."""
        self._tried_on: dict[TaskId, set[int]] = {}
        """The hosts where a task's attempts came to nothing."""
        self._has_warned = False

    def _name_of(self, index: int) -> str:
        return "" if index == HOME else self._hosts[index].name

    def _sent(self, transfer: Transfer, files: Sequence[File]) -> None:
        paths = [file.path for file in files]
        self._emit(
            {
                "event": "staged",
                "source": self._name_of(transfer.source),
                "target": self._name_of(transfer.target),
                "files": len(paths),
                "paths": paths[:10],
                "bytes": transfer.size,
                "seconds": round(monotonic() - transfer.began, 4),
            }
        )
        self._on_copied(paths)

    def place_of(self, host: int) -> int:
        return HOME if self._hosts[host].is_local else host

    def places(self, path: str) -> set[int]:
        return self._copies.places(self._shipping.name_on_hosts(path))

    def _staged_file(self, path: str, size: int = 0) -> StagedFile:
        return StagedFile(path, self._shipping.name_on_hosts(path), size)

    def start(self, attempt: m.Start, policy: OutputPolicy) -> StagingPlan:
        """Sends the inputs on their way."""
        host = attempt.host
        delivery = self._deliveries[attempt.id] = Delivery(attempt, self.place_of(host), policy, self._send)
        needed = self._shipping.inputs(attempt.task)
        plan: StagingPlan = {}
        if not self._hosts[host].is_local:
            names = [self._staged_file(path.rstrip("/")).name + "/" * path.endswith("/") for path in policy["paths"]]
            delivery.outputs = [name.rstrip("/") for name in names]
            plan["outputs"] = names
            if checkpoint := self._shipping.checkpoint(attempt.task):
                delivery.checkpoint = checkpoint
                self._remove([checkpoint.path], also_on=[host])
                needed += [checkpoint] * (checkpoint.size >= 0)
        if any(self._is_lost(staged_file) for staged_file in needed):
            delivery.missed(None)
        else:
            self._gather(delivery, needed)
        return plan

    def _is_lost(self, staged_file: StagedFile) -> bool:
        lost = self.results.lost
        return bool(lost) and any(path in lost for path in (staged_file.path, *parents_of(staged_file.path)))

    def _gather(self, delivery: Delivery, needed: list[StagedFile]) -> None:
        delivery.expect([self._copies.find(staged_file) for staged_file in needed])
        for file in delivery.files:
            self._copies.wait(file, delivery.place, delivery)
        self._copies.supply(delivery.files)
        for file in delivery.files if delivery.place == HOME else ():
            if file.whole.path in self.results.away:
                self.results.fetch(file.whole.path)

    def ended(self, event: m.Ended, result: Message) -> None:
        """Tells the core, once the master's folder is as the attempt would have left a shared one. Amends `result`."""
        delivery, failed_stage_out = self._deliveries[event.attempt], None
        if delivery.is_unfed and event.outcome == "failed":
            event, result["cause"] = event._replace(outcome="unfed"), "lost"
        elif delivery.place != HOME and not self._status(delivery.attempt.task.id).is_done:
            event, failed_stage_out = self._settle(delivery, event, result)
        host = delivery.attempt.host
        self._reports.setdefault(host, deque()).append((event, failed_stage_out))
        self._pass_reports_on(host)

    def _settle(self, delivery: Delivery, event: m.Ended, result: Message) -> tuple[m.Ended, FailedStageOut | None]:
        node = delivery.attempt.task
        self._leave_out_side_files(node, result)
        result.pop("kept", None)
        has_run = result.pop("cleared", False)
        care = delivery.care = outputs_at_home(delivery.policy, self._failed_target)
        try:
            if event.outcome == "ok" or (has_run and event.outcome != "cancelled"):
                care.make_way()
            else:
                delivery.care = None
        except (OSError, OutputError) as error:
            result.update(cause="output" if isinstance(error, OutputError) else "error", detail=str(error))
            return event._replace(outcome="failed"), None
        if care.kept:
            result["kept"] = care.kept
        if event.outcome == "ok":
            delivery.stamps = result["stamps"]
            return event, None
        if not has_run:
            return event, None
        outputs = [] if node.temp or self._failed_target == "delete" else [*map(self._staged_file, node.outputs)]
        host = delivery.attempt.host
        return event, FailedStageOut(
            self.transfers, delivery, outputs, result, self._warn, lambda: self._pass_reports_on(host)
        )

    def _leave_out_side_files(self, node: TaskSpec, result: Message) -> None:
        if (side_files := result.pop("side", None)) and not self._has_warned:
            self._has_warned = True
            self._warn(f"{show_name(node.name)} also made {show_name(min(side_files))}, which stays on its host: "
                       "staged storage moves only declared outputs")  # fmt: skip

    def _warn(self, text: str) -> None:
        self._emit({"event": "warning", "text": text})

    def _pass_reports_on(self, host: int) -> None:
        reports = self._reports.get(host)
        while reports and (reports[0][1] is None or reports[0][1].is_over):
            self._post(reports.popleft()[0])

    def accepted(self, attempt: m.Start) -> None:
        delivery, node = self._deliveries.pop(attempt.id), attempt.task
        if not node.outputs:
            return
        self.results.discard(node.outputs)
        self._remove(node.outputs, also_on=self._tried_on.pop(node.id, ()), but_on=delivery.place)
        if delivery.care:
            outputs = [
                self._staged_file(path, stamp[0]) for path, stamp in zip(node.outputs, delivery.stamps, strict=True)
            ]
            self.results.made(node, outputs, delivery.place, delivery.stamps, delivery.care)
        else:
            self.results.made_at_home([*map(self._staged_file, node.outputs)])

    def given_up(self, attempt: m.Start) -> None:
        if delivery := self._deliveries.pop(attempt.id, None):
            delivery.is_waiting = False
            if delivery.outputs:
                self._tried_on.setdefault(attempt.task.id, set()).add(delivery.place)
            self._copies.drop_unwanted(delivery.files, delivery.place)

    def deleted(self, node: TaskSpec) -> None:
        self.results.discard(node.outputs)
        self._remove(node.outputs)

    def _remove(self, paths: Sequence[str], also_on: Iterable[int] = (), but_on: int | None = None) -> None:
        """The hosts' copies."""
        for path in paths:
            name = self._shipping.name_on_hosts(path)
            for host in self._copies.forget(name).union(also_on):
                if host != but_on:
                    self.transfers.remove(host, [name])

    def host_lost(self, index: int) -> list[TaskSpec]:
        """Returns the tasks that have to run again."""
        for _, failed_stage_out in self._reports.pop(index, ()):
            if failed_stage_out:
                failed_stage_out.abort()
        self._copies.host_lost(index)
        return self.results.host_lost(index)

    def hold_check(self, node: TaskSpec, then: Callable[[PwflowError | None], object]) -> bool:
        """If the master has to look at files that are not here yet, get them first."""
        results = self.results
        if not (results.away or results.lost):
            return False
        paths = self._shipping.needed_at_home(node)
        path = next((path for path in paths if path in results.away or path in results.lost), None)
        if path is None:
            return False
        for other in paths:
            if other in results.away:
                results.fetch(other)
        error = PwflowError(f"{show_name(path)} was lost with its host, and could not be made again")
        results.watch(path, lambda has_come: then(None if has_come else error))
        if (maker := results.lost.get(path)) and not self._status(maker.id).is_wanted:
            self._post(m.FilesLost([maker.id], wanted=[maker.id]))
        return True

    def close(self) -> None:
        self.results.discard(list(self.results.away))
