"""Staged storage: the hosts share no folder, so each attempt's inputs are sent to it and its outputs fetched.

This module follows attempts, and `copies.py` follows files. Tasks on the master's own machine work in the master's
folder, and need only wait until their inputs have been fetched.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from pwflow.data.copies import Copies, FileVersion, RemoteOutputs, StageOut
from pwflow.data.storage import Storage, StorageContext
from pwflow.data.transfers import MASTER, Failure
from pwflow.errors import PwflowError
from pwflow.model.frontend import Read, StagedFile, StagedPaths, TaskId, TaskSpec
from pwflow.model.paths import parents_of, show_name
from pwflow.model.resources import Request
from pwflow.remote.files.aside import FAILED, copy_name
from pwflow.remote.files.outputs import OutputError, Outputs
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import AttemptResult, OutputPolicy, ReleaseAttempt, StagingPlan
    from pwflow.state.events import LocalityFields

_LARGEST_FAILED = 64 << 20


class _StagedAttempt:
    """One attempt, from the wait for its inputs until what it has left on its host is dealt with."""

    is_waiting = True
    is_unfed = False  # an input was lost before it came, which is no fault of the task's
    locality: LocalityFields  # how much of its inputs its host held before any was sent
    checkpoint: StagedFile | None = None
    on_master: Outputs | None = None  # its outputs in the master's folder, once what lay there has been set aside
    made: dict[str, Sequence[Any]]  # after a success on a host, the size and mtime of its outputs and side files

    def __init__(self, context: StorageContext, start: m.Start, policy: OutputPolicy) -> None:
        self._send = context.send
        self.start = start
        self.place = MASTER if context.registry.specs[start.host].is_local else start.host
        self.policy = policy
        self.outputs: list[str] = []  # their names in a work folder; a task on the master's machine has none
        self.awaited: list[FileVersion] = []  # the inputs that were not on its host yet
        self.stage_outs: list[StageOut] = []  # what is on its way to the master after a failure
        self._versions: dict[str, int] = {}
        self._missing = 0

    def expect(self, files: list[FileVersion]) -> None:
        if self.place != MASTER:
            self._versions = {file.name: file.version for file in files}
        self.awaited = [file for file in dict.fromkeys(files) if self.place not in file.places]
        for file in self.awaited:
            file.waiters.setdefault(self.place, []).append(self)
        self._missing = len(self.awaited)
        if not self._missing:
            self._release("")

    def got(self) -> None:
        self._missing -= 1
        if not self._missing:
            self._release("")

    def missed(self, problem: str | None) -> None:
        self.is_unfed |= self.is_waiting and problem is None
        self._release(problem or "one of its inputs was lost with another host")

    def _release(self, problem: str) -> None:
        if self.is_waiting:
            self.is_waiting = False
            release: ReleaseAttempt = {
                "op": "stage",
                "do": "release",
                "id": self.start.id,
                "problem": problem,
                "inputs": self._versions,
                "outputs": self.outputs,
            }
            self._send(self.start.host, release)


class StagedStorage(Storage):
    """A `place` is where an attempt's files are: its host's index, or MASTER on the master's machine."""

    stages_files = True

    def __init__(self, context: StorageContext, paths: StagedPaths) -> None:
        super().__init__(context, files_may_move=True)
        self._paths = paths
        self._copies = Copies(context, self._files_moved)
        self._remote = RemoteOutputs(context, self._copies, paths.arrived)
        self._attempts: dict[int, _StagedAttempt] = {}
        self._endings: dict[int, deque[tuple[m.Ended, _StagedAttempt]]] = {}
        """For each host, the endings that wait for a stage-out. The scheduler has to hear of them in order."""
        self._tried_on: dict[TaskId, set[int]] = {}  # the hosts where a task's attempts came to nothing
        self._gone_hosts: list[int] = []
        self._side_files: dict[TaskId, list[str]] = {}
        context.registry.on_gone.append(lambda host, _: self._gone_hosts.append(host))

    # Before an attempt

    def hold_check(self, task: TaskSpec, then: Callable[[PwflowError | None], object]) -> bool:
        remote = self._remote
        paths = self._paths.needed_on_master(task) if remote.away or remote.lost else []
        path = next((path for path in paths if path in remote.away or path in remote.lost), None)
        if path is None:
            return False
        for each in paths:
            remote.fetch(each)
        error = PwflowError(f"{show_name(path)} was lost with its host, and could not be made again")
        remote.watch(path, lambda has_come: then(None if has_come else error))
        if (maker := remote.lost.get(path)) and not self._context.scheduler.task_status(maker.id).is_wanted:
            self._post(m.FilesLost([maker.id], wanted=[maker.id]))
        return True

    def hold_placement(self, task: TaskSpec, request: Request, then: Callable[[], object]) -> bool:
        if request.nodes > 1:
            raise PwflowError("a task on several `nodes` needs a shared file system, and storage is staged")
        return super().hold_placement(task, request, then)

    def stage_in(self, start: m.Start, outputs: OutputPolicy) -> StagingPlan:
        attempt = self._attempts[start.id] = _StagedAttempt(self._context, start, outputs)
        task, place = start.task, attempt.place
        attempt.locality = self._bytes_at(place, task, self._context.front.inputs(task))
        needed = self._paths.inputs(task)
        plan: StagingPlan = {}
        if place != MASTER:
            attempt.outputs = [self._paths.name_on_hosts(path.rstrip("/")) for path in outputs["paths"]]
            pairs = zip(attempt.outputs, outputs["paths"], strict=True)
            plan["outputs"] = [name + "/" * path.endswith("/") for name, path in pairs]
            if checkpoint := self._paths.checkpoint(task):
                attempt.checkpoint = checkpoint
                self._remove_copies([checkpoint.path], also_on=[place])
                if checkpoint.size >= 0:  # else it does not exist yet
                    needed.append(checkpoint)
        lost = self._remote.lost
        if lost and any(path in lost for file in needed for path in (file.path, *parents_of(file.path))):
            attempt.missed(None)
            return plan
        attempt.expect([self._copies.find(file) for file in needed])
        self._copies.send_awaited(attempt.awaited)
        for file in attempt.awaited if place == MASTER else ():
            self._remote.fetch(file.whole.path)
        return plan

    def bytes_read(self, start: m.Start, inputs: Sequence[Read]) -> LocalityFields:
        return self._attempts[start.id].locality if start.id in self._attempts else {}

    # After an attempt

    def stage_out(self, ended: m.Ended, result: AttemptResult) -> None:
        attempt = self._attempts[ended.attempt]
        if attempt.is_unfed and ended.outcome == "failed":
            ended = ended._replace(outcome="unfed")
            result["cause"] = "lost"  # type: ignore[typeddict-item]  # only the master gives this cause
        elif attempt.place != MASTER and not self._context.scheduler.task_status(attempt.start.task.id).is_done:
            ended = self._settle(attempt, ended, result)
        self._endings.setdefault(attempt.start.host, deque()).append((ended, attempt))
        self._post_endings(attempt.start.host)

    def _settle(self, attempt: _StagedAttempt, ended: m.Ended, result: AttemptResult) -> m.Ended:
        """Does in the master's folder what the worker would have done in a shared one."""
        side_files = self._find_side_files(attempt.start.task, result) if ended.outcome == "ok" else {}
        result.pop("kept", None)
        has_run = result.pop("cleared", False)
        if ended.outcome == "ok" or (has_run and ended.outcome != "cancelled"):
            policy: OutputPolicy = {**attempt.policy, "sources": ()}
            policy.pop("private", None)
            if side_files:
                policy["ours"] = self._paths.replaceable(attempt.start.task) | policy.get("ours", {})
            attempt.on_master = on_master = Outputs(policy, 0, self._context.settings.failed_target)
            try:
                on_master.make_way(side_files)
            except (OSError, OutputError) as error:
                result["cause"], result["detail"] = "output" if isinstance(error, OutputError) else "error", str(error)
                return ended._replace(outcome="failed")
            if on_master.kept:
                result["kept"] = on_master.kept
        if ended.outcome == "ok":
            attempt.made = {**dict(zip(attempt.start.task.outputs, result["stamps"], strict=True)), **side_files}
        elif has_run:
            self._fetch_after_failure(attempt, result)
        return ended

    def _find_side_files(self, task: TaskSpec, result: AttemptResult) -> dict[str, Sequence[Any]]:
        """What the host has taken for new may also be an input that has just been sent for another task."""
        known, own = self._copies.files, self._side_files.get(task.id, ())
        paths = self._paths.side_files(task, result)
        paths = [path for path in paths if path in own or self._paths.name_on_hosts(path) not in known]
        if "beside" in result:
            result["beside"] = {path: result["beside"][path] for path in paths}
        return {**result.get("beside", {}), **result.get("side", {})}

    def _fetch_after_failure(self, attempt: _StagedAttempt, result: AttemptResult) -> None:
        """Fetches the checkpoint, so that any host can resume, and small partial outputs, for the user to see."""
        task, on_master, checkpoint = attempt.start.task, attempt.on_master, attempt.checkpoint
        result.pop("failed_copies", None)  # the worker means its own copies

        def fetch(what: str, files: list[StagedFile], limit: int | None, finish: Callable[[StageOut], object]) -> None:
            warn = partial(self._warn, f"{what} of {show_name(task.name)} is not brought to the master: ")

            def arrived(failure: Failure | None) -> None:
                try:
                    warn(failure[1]) if failure else finish(stage_out)
                except OSError as error:
                    warn(str(error))
                stage_out.abort()
                attempt.stage_outs.remove(stage_out)
                self._post_endings(attempt.start.host)

            try:
                stage_out = StageOut(self._copies.transfers, attempt.place, files, None, limit, arrived)
                attempt.stage_outs.append(stage_out)
            except OSError as error:
                warn(str(error))

        def put_away(stage_out: StageOut) -> None:
            assert on_master
            stage_out.publish()
            result.update(on_master.reject())  # type: ignore[typeddict-item]

        if checkpoint and result.get("advanced"):
            files = [checkpoint._replace(size=max(checkpoint.size, 0))]
            fetch("the checkpoint", files, None, partial(StageOut.publish, replace=True))
        if on_master and task.outputs and not (task.temp or self._context.settings.failed_target == "delete"):
            files = [StagedFile(path, copy_name(self._paths.name_on_hosts(path), FAILED), 0) for path in task.outputs]
            fetch("the unfinished output", files, _LARGEST_FAILED, put_away)
        elif on_master:
            result["cleared"] = True

    def _post_endings(self, host: int) -> None:
        endings = self._endings.get(host)
        while endings and not endings[0][1].stage_outs:
            self._post(endings.popleft()[0])

    def accepted(self, start: m.Start) -> None:
        attempt, task = self._attempts.pop(start.id), start.task
        if not task.outputs:
            return
        paths = list(attempt.made if attempt.on_master else task.outputs)
        earlier = [*paths, *self._side_files.pop(task.id, ())]
        if len(paths) > len(task.outputs):
            self._side_files[task.id] = paths[len(task.outputs) :]
        self._new_files.update(dict.fromkeys(paths, ""))
        self._remote.discard(earlier)
        self._remove_copies(earlier, also_on=self._tried_on.pop(task.id, ()), but_on=attempt.place)
        files = [StagedFile(path, self._paths.name_on_hosts(path), 0) for path in paths]
        if attempt.on_master:
            files = [file._replace(size=attempt.made[file.path][0]) for file in files]
            self._remote.made(
                task, files, attempt.place, [made[1] for made in attempt.made.values()], attempt.on_master
            )
        else:
            self._remote.made_on_master(files)

    def given_up(self, start: m.Start) -> None:
        if attempt := self._attempts.pop(start.id, None):
            attempt.is_waiting = False
            if attempt.outputs:
                self._tried_on.setdefault(start.task.id, set()).add(attempt.place)
            self._copies.drop_unwanted(attempt.awaited, attempt.place)

    def abandoned(self, task: TaskSpec) -> None:
        for path in task.outputs:
            self._remote.tell_watchers(path, False)

    def deleted(self, task: TaskSpec) -> None:
        if task.kept:
            paths = [path for path in task.outputs if path not in task.kept]
        else:
            paths = [*task.outputs, *self._side_files.pop(task.id, ())]
        self._remote.discard(paths)
        self._remove_copies(paths)

    def _remove_copies(self, paths: Sequence[str], also_on: Iterable[int] = (), but_on: int | None = None) -> None:
        for name in map(self._paths.name_on_hosts, paths):
            for host in self._copies.forget(name).union(also_on) - {but_on}:
                self._copies.transfers.remove(host, [name])

    # Hosts, and the end of the run

    def catch_up(self) -> m.FilesLost | None:
        super().catch_up()
        lost = []
        while self._gone_hosts:
            host = self._gone_hosts.pop(0)
            for _, attempt in self._endings.pop(host, ()):
                for stage_out in attempt.stage_outs:
                    stage_out.abort()
            lost += self._remote.host_lost(host)
            self._files_moved(None)
        awaited = [task.id for task in lost if self._remote.is_awaited(task)]
        return m.FilesLost([task.id for task in lost], awaited) if lost else None

    def stranded(self, host: int, paths: Sequence[str], count: int) -> None:
        names = ", ".join(map(show_name, paths)) + (f" and {count - len(paths):,} more" if count > len(paths) else "")
        self._warn(
            f"what tasks wrote to {names} on {self._context.registry.specs[host].name} is not brought to the master: ",
            "with staged storage, declare such a file as an output or a `log`",
        )

    def evacuate(self, host: int, then: Callable[[], object]) -> None:
        self._remote.evacuate(host, then)

    def has_work_left(self) -> bool:
        self._remote.fetch_pinned()
        return self._remote.unfinished > 0

    def close(self) -> None:
        self._remote.discard(list(self._remote.away))

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        return self._copies.places(self._paths.name_on_hosts(path))

    def _warn(self, *text: str) -> None:
        self._emit({"event": "warning", "text": "".join(text)})
