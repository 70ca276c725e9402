"""All that the master does about where files are: it locates them, keeps tasks near them, and stages them."""

from __future__ import annotations

import json
import os
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from pwflow.cluster import connections as storage
from pwflow.cluster.registry import HostRegistry
from pwflow.cluster.spec import Cluster, HostSpec, Locality
from pwflow.cluster.validation import Message
from pwflow.config.settings import Settings
from pwflow.data.nearness import Holdings, HostsOf, tally
from pwflow.data.providers import Answers, Inquiry, WritingHost, choose_provider
from pwflow.errors import PwflowError
from pwflow.model.frontend import DeclaredFiles, FrontEnd, Read, Stale, TaskId, TaskSpec
from pwflow.remote.wire.loop import Loop, Timer
from pwflow.remote.wire.protocol import ProtocolError, to_json
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import Scheduler
from pwflow.state.journal import LOCATION, Journal

if TYPE_CHECKING:
    from pwflow.data.partitioning import Partitioning
    from pwflow.data.providers import HostNames
    from pwflow.data.staging import Staging
    from pwflow.data.transfers import Transfers
    from pwflow.remote.wire.messages import OutputPolicy, StagingPlan
    from pwflow.state.events import Emit


# Where the files of a shared folder are stored: first a guess, and then what the provider says.


_LONGEST_SILENCE = 5.0
_MOST_NAMES_LOCATING = 10_000


class Locating:
    """`on_news` is given the paths whose hosts may have changed, or None for all."""

    def __init__(
        self,
        loop: Loop,
        locality: Locality,
        is_gfarm: bool,
        specs: Sequence[HostSpec],
        journal: Journal,
        emit: Emit,
        on_news: Callable[[list[str] | None], object],
    ) -> None:
        self._loop = loop
        self._specs = specs
        self._journal = journal
        self._emit = emit
        self._on_news = on_news
        provider = choose_provider(locality.command, is_gfarm)
        self.knows_sources = not isinstance(provider, WritingHost)
        at_once = locality.processes if self.knows_sources else 1
        self.inquiry = Inquiry(loop, provider, self._answered, self._warn, at_once, locality.timeout)
        self._stored_on: dict[str, Sequence[str]] = {}
        self._unanswered: set[str] = set()
        self._held: deque[tuple[list[str], Callable[[], object]]] = deque()
        self._silence: Timer | None = None
        self._is_patient = True
        self._seen_names: set[str] = set()
        self._look_ups = self._hosts_named = 0

    @cached_property
    def _names(self) -> HostNames:
        from pwflow.data.providers import HostNames

        return HostNames()

    def _known_names(self) -> HostNames:
        for index, spec in enumerate(self._specs[self._hosts_named :], self._hosts_named):
            for name in {spec.name, spec.machine}:
                self._names.add(index, name, is_listed=True)
            if spec.is_local:
                self._names.add(index, os.uname().nodename, is_listed=False)
            self._hosts_named += 1
        return self._names

    def host_is_called(self, index: int, names: Iterable[str]) -> None:
        before = {name: self._names.match(name) for name in self._seen_names}
        for name in names:
            self._known_names().add(index, name, is_listed=False)
        if any(self._names.match(name) != hosts for name, hosts in before.items()):
            self._on_news(None)

    def hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        """None if that is not known. It is empty for a file that only other machines store."""
        names = self._stored_on.get(path)
        if not names:
            recorded = self._journal.tables[LOCATION].get(path) if self.knows_sources else None
            names = json.loads(recorded) if recorded else [writer] if writer else None
        if not names:
            return None
        match = (self._names if self._hosts_named == len(self._specs) else self._known_names()).match
        return match(names[0]) if len(names) == 1 else {host for name in names for host in match(name)}

    def written(self, paths: Sequence[str], host: str, remember: bool) -> None:
        for path in paths:
            self.inquiry.add(path, host)
            if remember:
                self._stored_on[path] = (host,)

    def when_located(self, reads: Sequence[Read], then: Callable[[], object]) -> None:
        """Call back once the provider has been heard on these files, or has been silent for too long."""
        new = [path for path, _, _ in reads if path not in self._stored_on and path not in self._unanswered]
        if new and not self.inquiry.is_closed:
            if not self._unanswered:
                self._loop.post(self.inquiry.ask)
            self._unanswered.update(new)
            for path in new:
                self.inquiry.add(path, "")
        awaited = [path for path, _, _ in reads if path in self._unanswered] if self._is_patient else None
        if not awaited:
            then()
            return
        self._held.append((awaited, then))
        self._silence = self._silence or self._loop.call_later(_LONGEST_SILENCE, self._lose_patience)

    def _answered(self, answers: Answers) -> None:
        for file, hosts in answers:
            self._unanswered.discard(file.path)
            if self.knows_sources and (hosts or file.path not in self._stored_on):
                self._stored_on[file.path] = hosts
            # A task's record names the host that wrote its outputs, so only another answer needs a line.
            if file.host and hosts in ([file.host], []):
                self._journal.remove(LOCATION, file.path)
            elif file.host:
                self._journal.put(LOCATION, file.path, to_json(hosts))
        self._emit({"event": "located", "files": {file.path: hosts for file, hosts in answers}})
        if self.knows_sources:
            self._look_up({name for _, hosts in answers for name in hosts} - self._seen_names)
            self._on_news([file.path for file, _ in answers])
            self._let_go()

    def _look_up(self, names: set[str]) -> None:
        from threading import Thread

        from pwflow.data.providers import look_up

        def found(addresses: dict[str, set[str]]) -> None:
            self._look_ups -= 1
            self._names.add_addresses(addresses)
            self._on_news(None)
            self._let_go()

        def resolve() -> None:
            addresses = look_up(unknown)
            self._loop.post(lambda: found(addresses))

        if len(self._seen_names) < _MOST_NAMES_LOCATING:
            self._seen_names |= names
            if unknown := self._known_names().to_look_up(sorted(names)):
                self._look_ups += 1
                Thread(target=resolve, daemon=True).start()

    def _let_go(self) -> None:
        while self._held and not (self._is_patient and self._look_ups):
            awaited, then = self._held[0]
            while awaited and not (self._is_patient and awaited[-1] in self._unanswered):
                awaited.pop()
            if awaited:
                break
            self._held.popleft()
            then()
        if self._silence:
            self._silence.cancel()
        self._silence = self._loop.call_later(_LONGEST_SILENCE, self._lose_patience) if self._held else None

    def _lose_patience(self) -> None:
        self._is_patient = False
        self._let_go()

    def _warn(self, text: str) -> None:
        self._emit({"event": "warning", "text": text})
        self._lose_patience()


_MOST_NAMES = 8
_LONGEST_NAME = 255


class Data:
    """On one host it only records who wrote what. The other parts are loaded when a run has a use for them."""

    def __init__(
        self,
        loop: Loop,
        front: FrontEnd,
        files: DeclaredFiles | None,
        cluster: Cluster,
        host_registry: HostRegistry,
        settings: Settings,
        journal: Journal,
        send: Callable[[int, Any], object],
        stop: Callable[[PwflowError], object],
        transfers: Callable[[], Transfers],
        scheduler: Scheduler,
    ) -> None:
        post, emit = host_registry.post, host_registry.emit
        self._hosts = host_registry.specs
        self._scheduler = scheduler
        self._changes: list[tuple[int, bool]] = []
        """Hosts that have come up or gone since `catch_up`."""
        host_registry.on_up.append(lambda index: self._changes.append((index, True)))
        host_registry.on_gone.append(lambda index, _: self._changes.append((index, False)))
        self._front = front
        self._post = post
        self._places_by_data = settings.affinity
        self._affinity: Affinity | None = None
        self._partitioning: Partitioning | None = None
        self.staging: Staging | None = None
        self._found_local: dict[int, Message] = {}
        self._have_told_names: set[int] = set()
        is_gfarm = cluster.locality.provider != "writer" and storage.gfarm_path(cluster) is not None
        self._locating = Locating(
            loop, cluster.locality, is_gfarm, host_registry.specs, journal, emit, self._files_moved
        )
        self.inquiry = self._locating.inquiry
        if files and settings.partition and settings.affinity:
            from pwflow.data import partitioning

            self._partitioning = partitioning.Partitioning(
                loop, files, cluster.hosts, emit, self._partitioned, scheduler.task_status
            )
        if files and cluster.storage == "staged":
            from pwflow.data import staging

            shipping = files.staged_paths()
            self.staging = staging.Staging(
                loop,
                shipping,
                host_registry.specs,
                settings,
                transfers(),
                send,
                post,
                emit,
                stop,
                self._files_moved,
                scheduler.task_status,
            )
        if not cluster.is_one_host or self.staging or self._locating.knows_sources:
            may_change = settings.affinity and bool(self.staging or self._locating.knows_sources)
            self._affinity = Affinity(front, self._hosts_of, may_change, loop.call_later, post, scheduler.task_status)

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        return self.staging.places(path) if self.staging else self._locating.hosts_of(path, writer)

    def _partitioned(self, event: m.Partitioned) -> None:
        """Under staged storage, stakes would let the first host to get a common input draw all its readers."""
        self._post(event._replace(stakes={}) if self.staging else event)

    def _files_moved(self, paths: list[str] | None) -> None:
        if self._affinity:
            self._affinity.files_moved(paths)

    def added(self, nodes: Sequence[TaskSpec]) -> None:
        if self._partitioning and not self._partitioning.is_done:
            self._partitioning.nodes += nodes

    @property
    def holds_tasks(self) -> bool:
        """Whether a task that has to run may have to wait for `when_placeable`."""
        return self._locating.knows_sources or bool(self._partitioning and not self._partitioning.is_done)

    def when_placeable(self, node: TaskSpec, outcome: Stale, then: Callable[[], object]) -> None:
        if self._partitioning:
            then = partial(self._partitioning.when_done, outcome.request.local, then)
        if self._locating.knows_sources:
            self._locating.when_located(self._front.inputs(node), then)
        else:
            then()

    def refusal(self, outcome: Stale) -> PwflowError | None:
        if self.staging and outcome.request.nodes > 1:
            return PwflowError("a task on several `nodes` needs a shared file system, and storage is staged")
        return None

    def nearness(self, node: TaskSpec) -> tuple[Near, bool]:
        return self._affinity.of(node) if self._affinity and self._places_by_data else ((), False)

    def start(self, attempt: m.Start, policy: OutputPolicy) -> StagingPlan | None:
        if not self.staging:
            return None
        self._found_local[attempt.id] = self.bytes_read(attempt)  # before its inputs are sent
        return self.staging.start(attempt, policy)

    def bytes_read(self, attempt: m.Start) -> Message:
        """What the run log says of an attempt's inputs."""
        if not self._affinity or attempt.id in self._found_local:
            return self._found_local.pop(attempt.id, {})
        self._affinity.started(attempt.task)
        found = self._affinity.tally(attempt.task)
        place = self.staging.place_of(attempt.host) if self.staging else attempt.host
        return {"input_bytes": found.known, "local_bytes": found.by_host.get(place, 0)} if found.known else {}

    def ended(self, event: m.Ended, result: Message) -> None:
        self.staging.ended(event, result) if self.staging else self._post(event)

    def accepted(self, attempt: m.Start) -> None:
        paths = attempt.task.outputs
        if self._affinity:
            self._affinity.new_files.update(paths)
        if self.staging:
            self.staging.accepted(attempt)
        else:
            self._locating.written(paths, self._hosts[attempt.host].name, remember=self._affinity is not None)

    def given_up(self, attempt: m.Start) -> None:
        if self.staging:
            self._found_local.pop(attempt.id, None)
            self.staging.given_up(attempt)

    def abandoned(self, node: TaskSpec) -> None:
        if self.staging:
            self.staging.results.give_up(node.outputs)

    def catch_up(self) -> m.FilesLost | None:
        """Call once the core has heard all that has happened. Returns the tasks whose outputs went with a host."""
        lost = []
        while self._changes:
            index, is_up = self._changes.pop(0)
            if self._partitioning:
                self._partitioning.host_answered(index, self._scheduler.host_status(index).cores if is_up else None)
            if self.staging and not is_up:
                lost += self.staging.host_lost(index)
                self._files_moved(None)
        if not (lost and self.staging):
            return None
        watched = filter(self.staging.results.is_watched, lost)
        return m.FilesLost([task.id for task in lost], [task.id for task in watched])

    def heard(self, index: int, message: Message) -> None:
        """Raises ProtocolError."""
        if message["op"] != "names":
            raise ProtocolError(f"{message['op']!r} out of turn")
        elif index not in self._have_told_names:
            self._have_told_names.add(index)
            self._locating.host_is_called(index, [name[:_LONGEST_NAME] for name in message["names"][:_MOST_NAMES]])

    def when_emptied(self, index: int, then: Callable[[], object]) -> None:
        """Call back once a host that is to leave holds the only copy of nothing."""
        self.staging.results.evacuate(index, then) if self.staging else then()

    def has_work_left(self) -> bool:
        """Ask once the core has none."""
        if not self.staging:
            return False
        self.staging.results.fetch_pinned()
        return self.staging.results.unfinished > 0

    def close(self) -> None:
        self.inquiry.close()
        if self.staging:
            self.staging.close()


# Tells the core which hosts hold each ready task's inputs, and tells it again when that changes.


Near = tuple[tuple[int, int], ...]

_LONG_LIST = 256
_GATHERING = 0.02
_NO_INPUTS = Holdings({}, 0, False)


class Affinity:
    def __init__(
        self,
        front: FrontEnd,
        hosts_of: HostsOf,
        may_change: bool,
        later: Callable[[float, Callable[[], object]], object],
        post: Callable[[m.Event], object],
        status: Callable[[TaskId], m.TaskStatus],
    ) -> None:
        self._front = front
        self._status = status
        self._hosts_of = hosts_of
        self._may_change = may_change
        self._later = later
        self._post = post
        self.new_files: set[str] = set()
        self._told: dict[TaskId, tuple[TaskSpec, Near]] = {}
        """For the tasks that have yet to start."""
        self._readers: dict[str, list[TaskId]] = {}
        self._to_review: dict[TaskId, None] = {}
        self._long: dict[int, tuple[Sequence[Read], Holdings]] = {}
        """By the id of a list that many tasks share, which is kept so that the id stays its own."""

    def tally(self, node: TaskSpec) -> Holdings:
        reads = self._front.inputs(node)
        if len(reads) <= _LONG_LIST:
            return tally(reads, self._hosts_of, self.new_files) if reads else _NO_INPUTS
        if id(reads) not in self._long:
            if len(self._long) > _LONG_LIST:
                self._long.clear()
            self._long[id(reads)] = reads, tally(reads, self._hosts_of, self.new_files)
        return self._long[id(reads)][1]

    def of(self, node: TaskSpec) -> tuple[Near, bool]:
        """For a task that has to run: `near` and `fresh`, as the core takes them."""
        found = self.tally(node)
        near = _near(found) if found.by_host else ()
        if self._may_change and len(reads := self._front.inputs(node)) <= _LONG_LIST:
            self._told[node.id] = node, near
            for path, _, _ in reads:
                self._readers.setdefault(path, []).append(node.id)
        return near, found.is_fresh

    def started(self, node: TaskSpec) -> None:
        self._told.pop(node.id, None)

    def files_moved(self, paths: list[str] | None) -> None:
        """With None, any may have."""
        self._long.clear()
        was_due = bool(self._to_review)
        if paths is None:
            self._to_review = dict.fromkeys(self._told)
        for path in paths or ():
            if path in self._readers:
                self._readers[path] = [node for node in self._readers[path] if node in self._told]
                self._to_review.update(dict.fromkeys(self._readers[path]))
        if self._to_review and not was_due:
            self._later(_GATHERING, self._review)

    def _review(self) -> None:
        nodes, self._to_review = self._to_review, {}
        for node in nodes:
            if node in self._told and self._status(node).is_ready:
                task, told = self._told[node]
                if (near := _near(self.tally(task))) != told:
                    self._told[node] = task, near
                    self._post(m.Moved(node, near))


def _near(found: Holdings) -> Near:
    """The master's folder, under staged storage, is no host to prefer: every file comes to it in the end."""
    return tuple(sorted(pair for pair in found.by_host.items() if pair[0] >= 0))
