"""The outputs of tasks that succeeded on hosts, until they are in the master's folder, deleted, or lost."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from pwflow.core.state import Node
from pwflow.errors import PwflowError
from pwflow.graph.frontend import Cargo
from pwflow.graph.paths import show_name
from pwflow.master.staging.copies import Copies, File
from pwflow.master.staging.homecoming import Homecoming
from pwflow.master.staging.transfers import HOME, Failure, Transfer, Transfers
from pwflow.remote.loop import Loop
from pwflow.remote.outputs import Outputs

_EVACUATION_PAUSE = 0.1


class _Result:
    def __init__(self, node: Node, files: list[File], care: Outputs) -> None:
        self.node = node
        self.files = files
        self.care = care
        self.homecoming: Homecoming | None = None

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
    ) -> None:
        self._loop = loop
        self._transfers = transfers
        self._copies = copies
        self._name_of = name_of
        self._on_sent = on_sent
        self._stop = stop
        self.away: dict[str, _Result] = {}
        """By each of their paths."""
        self.lost: dict[str, Node] = {}
        self.unfinished = 0
        """Homecomings, and removals of the copies that they replace."""
        self._watchers: dict[str, list[Callable[[bool], object]]] = {}

    def made(self, node: Node, outputs: list[Cargo], host: int, stamps: list[list[int]], care: Outputs) -> None:
        files = [self._copies.add(cargo, host) for cargo in outputs]
        result = _Result(node, files, care)
        for file, stamp in zip(files, stamps, strict=True):
            file.stamp = stamp[:2]
            self.lost.pop(file.path, None)
            self.away[file.path] = result
        if not node.temp or node.pinned or any(file.path in self._watchers for file in files):
            self.fetch(files[0].path)
        else:
            self._drop_old_copies(result)

    def made_at_home(self, outputs: list[Cargo]) -> None:
        for cargo in outputs:
            self._copies.add(cargo, HOME)
            self.lost.pop(cargo.path, None)
            self._tell_watchers(cargo.path, True)

    def watch(self, path: str, callback: Callable[[bool], object]) -> None:
        """Call back with whether a file that is away or lost has come, or never will."""
        self._watchers.setdefault(path, []).append(callback)
        if path in self.away:
            self.fetch(path)

    def give_up(self, paths: Sequence[str]) -> None:
        for path in paths:
            self._tell_watchers(path, False)

    def _tell_watchers(self, path: str, has_come: bool) -> None:
        for callback in self._watchers.pop(path, ()):
            callback(has_come)

    def fetch(self, path: str) -> None:
        result = self.away[path]
        if result.homecoming:
            return
        files = [Cargo(file.path, file.name, file.size) for file in result.files]
        stamps, limit = [file.stamp for file in result.files], sum(file.size for file in files)
        try:
            on_end = partial(self._arrived, result)
            result.homecoming = Homecoming(self._transfers, min(result.holders), files, stamps, limit, on_end)
        except OSError as error:
            self._fail(result, (HOME, error.strerror or str(error)))
        else:
            self._set_coming(result, True)

    def fetch_pinned(self) -> None:
        """Temps that a target has come to need since they were made."""
        for path in [path for path, result in self.away.items() if result.node.pinned]:
            if path in self.away:
                self.fetch(path)

    def _set_coming(self, result: _Result, is_coming: bool) -> None:
        self.unfinished += 1 if is_coming else -1
        for file in result.files:
            file.is_coming_home = is_coming
        if not is_coming:
            result.homecoming = None

    def _arrived(self, result: _Result, failure: Failure | None) -> None:
        homecoming = result.homecoming
        assert homecoming
        try:
            if failure is None:
                homecoming.publish()
        except OSError as error:
            failure = HOME, error.strerror or str(error)
        if failure:
            self._fail(result, failure)
            return
        self._set_coming(result, False)
        self._on_sent(homecoming.transfer, result.files)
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
            if result and result.homecoming:
                result.homecoming.abort()
                self._set_coming(result, False)

    def _lose(self, result: _Result) -> None:
        self.discard([file.path for file in result.files])
        for file in result.files:
            self.lost[file.path] = result.node
            result.node.wanted |= file.path in self._watchers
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

    def host_lost(self, host: int) -> list[Node]:
        """Call after `Copies.host_lost`. Returns the tasks whose outputs went with it."""
        nodes = []
        for result in dict.fromkeys(self.away.values()):
            if not result.holders:
                self._lose(result)
                nodes.append(result.node)
            elif result.homecoming and result.homecoming.transfer.source == host:
                result.homecoming.abort()
                self._set_coming(result, False)
                self.fetch(result.files[0].path)
        return nodes
