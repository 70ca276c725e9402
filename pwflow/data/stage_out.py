"""The outputs of tasks that succeeded on hosts, until they are in the master's folder, deleted, or lost."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from stat import S_IMODE, S_IRWXU
from typing import TYPE_CHECKING

from pwflow.cluster.validation import Message
from pwflow.data.stage_in import Copies, Delivery, File
from pwflow.data.transfers import HOME, Failure, Transfer, Transfers
from pwflow.errors import PwflowError
from pwflow.model.frontend import StagedFile, TaskId, TaskSpec
from pwflow.model.paths import show_name
from pwflow.remote.files.aside import FAILED, copy_name, make_folders, remove, set_aside
from pwflow.remote.files.outputs import Outputs
from pwflow.remote.files.stamps import digest
from pwflow.remote.wire.loop import Loop
from pwflow.scheduler import messages as m
from pwflow.state.folder import INCOMING

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import FilesToRead, FilesToWrite, OutputPolicy

# Brings files from a host into the master's folder. Only the master says where they go, and they appear only whole.
#
# What lay at an output is set aside before the task's success is recorded. So if the master is killed with the output
# still on its way, the next run finds it missing, and never takes the old one for it.


def outputs_at_home(policy: OutputPolicy, failed_target: str) -> Outputs:
    """The care of an attempt's outputs in the master's folder, as a worker would take it in a shared one."""
    at_home: OutputPolicy = {**policy, "sources": ()}
    at_home.pop("private", None)
    return Outputs(at_home, 0, failed_target)


class StageOut:
    """Calls `on_end` with None once the files have arrived, else with a failure. `publish` then puts them in place.

    With no `stamps`, the host need not have the files. `limit` bounds their size.
    """

    def __init__(
        self,
        transfers: Transfers,
        host: int,
        files: list[StagedFile],
        stamps: list[list[int] | None] | None,
        limit: int | None,
        on_end: Callable[[Failure | None], object],
    ) -> None:
        """Raises OSError."""
        self._transfers = transfers
        self._paths = [file.path for file in files]
        self._stamps = stamps
        self._spools = [_spool_for(path) for path in self._paths]
        reading: FilesToRead = {
            "paths": [file.name for file in files],
            "stamps": stamps or [None] * len(files),
            "may_lack": stamps is None,
            "follow": False,
        }
        writing: FilesToWrite = {"paths": self._spools, "limit": limit, "in_store": False}
        size = sum(file.size for file in files)
        self.transfer = Transfer(host, HOME, reading, writing, size, on_end)
        self._clear()
        transfers.start(self.transfer)

    def abort(self) -> None:
        self._transfers.abort(self.transfer)
        self._clear()

    def _clear(self) -> None:
        self._transfers.remove(HOME, [*map(os.path.dirname, self._spools)])

    def publish(self, replace: bool = False) -> None:
        """Raises OSError. What has appeared at a path meanwhile is set aside, unless `replace`."""
        for spool, made in zip(self._spools, self._stamps or (), strict=False):
            if made and not (os.path.isdir(spool) or (os.path.isfile(spool) and os.path.getsize(spool) == made[0])):
                raise OSError("its host sent something other than what the task had made")
        for spool, path in zip(self._spools, self._paths, strict=True):
            if os.path.lexists(spool):
                copy = os.path.lexists(path) and set_aside(path)
                _move(spool, path)
                if copy and replace:
                    remove(copy)


def _spool_for(path: str) -> str:
    """On the file system of `path`, so that a rename ends the journey. The next try clears what a kill leaves."""
    folder = os.path.dirname(path) or "."
    make_folders(folder)
    make_folders(INCOMING)
    if os.stat(folder).st_dev == os.stat(INCOMING).st_dev:
        return os.path.join(INCOMING, os.urandom(8).hex(), "file")
    return os.path.join(folder, f".pwflow-incoming-{digest(path)}", "file")


def _move(spool: str, path: str) -> None:
    mode = S_IMODE(os.stat(spool).st_mode)
    is_closed = os.path.isdir(spool) and mode & S_IRWXU != S_IRWXU
    if is_closed:  # moving a directory writes to it
        os.chmod(spool, mode | S_IRWXU)
    os.rename(spool, path)
    if is_closed:
        os.chmod(path, mode)
    with suppress(OSError):
        os.rmdir(os.path.dirname(spool))


_EVACUATION_PAUSE = 0.1


class _Result:
    def __init__(self, node: TaskSpec, files: list[File], care: Outputs) -> None:
        self.node = node
        self.files = files
        self.care = care
        self.stage_out: StageOut | None = None

    @property
    def holders(self) -> set[int]:
        return set.intersection(*(file.holders for file in self.files))


class Results:
    """A task's outputs travel together, and are lost together."""

    def __init__(
        self,
        loop: Loop,
        transfers: Transfers,
        copies: Copies,
        name_of: Callable[[int], str],
        on_sent: Callable[[Transfer, Sequence[File]], object],
        stop: Callable[[PwflowError], object],
        status: Callable[[TaskId], m.TaskStatus],
    ) -> None:
        self._loop = loop
        self._status = status
        self._transfers = transfers
        self._copies = copies
        self._name_of = name_of
        self._on_sent = on_sent
        self._stop = stop
        self.away: dict[str, _Result] = {}
        """By each of their paths."""
        self.lost: dict[str, TaskSpec] = {}
        self.unfinished = 0
        """Homecomings, and removals of the copies that they replace."""
        self._watchers: dict[str, list[Callable[[bool], object]]] = {}

    def made(
        self, node: TaskSpec, outputs: list[StagedFile], host: int, stamps: list[list[int]], care: Outputs
    ) -> None:
        files = [self._copies.add(staged_file, host) for staged_file in outputs]
        result = _Result(node, files, care)
        for file, stamp in zip(files, stamps, strict=True):
            file.stamp = stamp[:2]
            self.lost.pop(file.path, None)
            self.away[file.path] = result
        if not node.temp or self._status(node.id).is_pinned or any(file.path in self._watchers for file in files):
            self.fetch(files[0].path)
        else:
            self._drop_old_copies(result)

    def made_at_home(self, outputs: list[StagedFile]) -> None:
        for staged_file in outputs:
            self._copies.add(staged_file, HOME)
            self.lost.pop(staged_file.path, None)
            self._tell_watchers(staged_file.path, True)

    def watch(self, path: str, callback: Callable[[bool], object]) -> None:
        """Call back with whether a file that is away or lost has come, or never will."""
        self._watchers.setdefault(path, []).append(callback)
        if path in self.away:
            self.fetch(path)

    def is_watched(self, task: TaskSpec) -> bool:
        return any(path in self._watchers for path in task.outputs)

    def give_up(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._tell_watchers(path, False)

    def _tell_watchers(self, path: str, has_come: bool) -> None:
        for callback in self._watchers.pop(path, ()):
            callback(has_come)

    def fetch(self, path: str) -> None:
        result = self.away[path]
        if result.stage_out:
            return
        files = [StagedFile(file.path, file.name, file.size) for file in result.files]
        stamps, limit = [file.stamp for file in result.files], sum(file.size for file in files)
        try:
            on_end = partial(self._arrived, result)
            result.stage_out = StageOut(self._transfers, min(result.holders), files, stamps, limit, on_end)
        except OSError as error:
            self._fail(result, (HOME, error.strerror or str(error)))
        else:
            self._set_coming(result, True)

    def fetch_pinned(self) -> None:
        """Temps that a target has come to need since they were made."""
        for path in [path for path, result in self.away.items() if self._status(result.node.id).is_pinned]:
            if path in self.away:
                self.fetch(path)

    def _set_coming(self, result: _Result, is_coming: bool) -> None:
        self.unfinished += 1 if is_coming else -1
        for file in result.files:
            file.is_coming_home = is_coming
        if not is_coming:
            result.stage_out = None

    def _arrived(self, result: _Result, failure: Failure | None) -> None:
        stage_out = result.stage_out
        assert stage_out
        try:
            if failure is None:
                stage_out.publish()
        except OSError as error:
            failure = HOME, error.strerror or str(error)
        if failure:
            self._fail(result, failure)
            return
        self._set_coming(result, False)
        self._on_sent(stage_out.transfer, result.files)
        self._drop_old_copies(result)
        for file in result.files:
            file.holders.add(HOME)
            del self.away[file.path]
            self._tell_watchers(file.path, True)
        self._copies.supply(each for file in result.files for each in (file, *file.inner))

    def _fail(self, result: _Result, failure: Failure) -> None:
        where = "written on the master" if failure[0] == HOME else f"read on {self._name_of(failure[0])}"
        name = show_name(result.node.name)
        self._stop(PwflowError(f"{name} was made, but cannot be {where}: {failure[1]}"))
        self._lose(result)

    def _drop_old_copies(self, result: _Result) -> None:
        def done(*_: object) -> None:  # a copy that cannot be removed does no harm
            self.unfinished -= 1

        if result.care.replaces_any:
            self.unfinished += 1
            self._loop.in_thread(result.care.drop_old_copies, done)

    def discard(self, paths: Sequence[str]) -> None:
        """They are deleted or made anew."""
        for path in paths:
            result = self.away.pop(path, None)
            if result and result.stage_out:
                result.stage_out.abort()
                self._set_coming(result, False)

    def _lose(self, result: _Result) -> None:
        self.discard([file.path for file in result.files])
        for file in result.files:
            self.lost[file.path] = result.node
            self._copies.forget(file.name)

    def evacuate(self, host: int, then: Callable[[], object]) -> None:
        """Call back when all that is away on this host has come home, or is gone."""
        for path in [path for path, result in self.away.items() if host in result.holders]:
            if path in self.away:
                self.fetch(path)
        if any(host in result.holders for result in self.away.values()):
            self._loop.call_later(_EVACUATION_PAUSE, lambda: self.evacuate(host, then))
        else:
            then()

    def host_lost(self, host: int) -> list[TaskSpec]:
        """Call after `Copies.host_lost`. Returns the tasks whose outputs went with it."""
        nodes = []
        for result in dict.fromkeys(self.away.values()):
            if not result.holders:
                self._lose(result)
                nodes.append(result.node)
            elif result.stage_out and result.stage_out.transfer.source == host:
                result.stage_out.abort()
                self._set_coming(result, False)
                self.fetch(result.files[0].path)
        return nodes


# Brings home what an attempt that has not succeeded leaves on its host.


_LARGEST_FAILED = 64 << 20


class FailedStageOut:
    """The checkpoint, so that any host can resume; and half-made outputs, if they are small, for the user to see."""

    def __init__(
        self,
        transfers: Transfers,
        delivery: Delivery,
        outputs: list[StagedFile],
        result: Message,
        warn: Callable[[str], object],
        on_over: Callable[[], object],
    ) -> None:
        self._transfers = transfers
        self._delivery = delivery
        self._result = result
        result.pop("failed_copies", None)  # those are on the host
        self._warn = warn
        self._on_over = on_over
        self._stage_outs: dict[bool, StageOut] = {}
        """By whether it is the checkpoint's."""
        if delivery.checkpoint and result.get("advanced"):
            self._fetch(True, [delivery.checkpoint._replace(size=max(delivery.checkpoint.size, 0))], None)
        if delivery.care and outputs:
            self._fetch(
                False,
                [staged_file._replace(name=copy_name(staged_file.name, FAILED)) for staged_file in outputs],
                _LARGEST_FAILED,
            )
        elif delivery.care:
            result["cleared"] = True

    @property
    def is_over(self) -> bool:
        return not self._stage_outs

    def abort(self) -> None:
        for stage_out in self._stage_outs.values():
            stage_out.abort()

    def _fetch(self, is_checkpoint: bool, files: list[StagedFile], limit: int | None) -> None:
        try:
            self._stage_outs[is_checkpoint] = StageOut(
                self._transfers, self._delivery.place, files, None, limit, lambda end: self._arrived(is_checkpoint, end)
            )
        except OSError as error:
            self._complain(is_checkpoint, str(error))

    def _arrived(self, is_checkpoint: bool, failure: Failure | None) -> None:
        stage_out = self._stage_outs.pop(is_checkpoint)
        try:
            if failure:
                raise OSError(failure[1])
            stage_out.publish(replace=is_checkpoint)
            if self._delivery.care and not is_checkpoint:
                self._result.update(self._delivery.care.reject())
        except OSError as error:
            self._complain(is_checkpoint, str(error))
        stage_out.abort()
        self._on_over()

    def _complain(self, is_checkpoint: bool, cause: str) -> None:
        what = "the checkpoint" if is_checkpoint else "the unfinished output"
        self._warn(f"{what} of {show_name(self._delivery.attempt.task.name)} is not brought to the master: {cause}")
