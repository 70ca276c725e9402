"""All that the master does about where files are: it locates them, keeps tasks near them, and stages them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING

from pwflow.core import messages as m
from pwflow.core.state import Attempt, Node
from pwflow.errors import PwflowError
from pwflow.graph.frontend import FrontEnd, MustRun
from pwflow.graph.resources import CORE
from pwflow.hosts.spec import Cluster
from pwflow.master import storage
from pwflow.master.locating import Locating
from pwflow.master.reports import Message
from pwflow.master.roster import Roster
from pwflow.remote.loop import Loop
from pwflow.remote.protocol import ProtocolError
from pwflow.settings import Settings
from pwflow.store.journal import Journal

if TYPE_CHECKING:
    from pwflow.master.affinity import Affinity, Near
    from pwflow.master.partitioning import Partitioning
    from pwflow.master.staging.staging import Staging

_MOST_NAMES = 8
_LONGEST_NAME = 255


class Data:
    """On one host it only records who wrote what. The other parts are loaded when a run has a use for them."""

    def __init__(
        self,
        loop: Loop,
        front: FrontEnd,
        cluster: Cluster,
        roster: Roster,
        settings: Settings,
        journal: Journal,
        send: Callable[[int, Message], object],
        stop: Callable[[PwflowError], object],
    ) -> None:
        post, emit = roster.post, roster.emit
        self._hosts = roster.hosts
        self._changes: list[tuple[int, bool]] = []
        """Hosts that have come up or gone since `catch_up`."""
        roster.on_up.append(lambda index: self._changes.append((index, True)))
        roster.on_gone.append(lambda index, _: self._changes.append((index, False)))
        self._front = front
        self._post = post
        self._places_by_data = settings.affinity
        self._affinity: Affinity | None = None
        self._partitioning: Partitioning | None = None
        self.staging: Staging | None = None
        self._found_local: dict[int, Message] = {}
        self._have_told_names: set[int] = set()
        is_gfarm = cluster.locality.provider != "writer" and storage.gfarm_path(cluster) is not None
        self._locating = Locating(loop, cluster.locality, is_gfarm, roster.specs, journal, emit, self._files_moved)
        self.inquiry = self._locating.inquiry
        if settings.partition and settings.affinity:
            from pwflow.master import partitioning

            self._partitioning = partitioning.Partitioning(loop, front, cluster.hosts, emit, self._weigh_sources)
        if cluster.storage == "staged":
            from pwflow.master.staging import staging

            shipping = front.shipping()
            self.staging = staging.Staging(
                loop, shipping, roster.hosts, settings, send, post, emit, stop, self._files_moved
            )
        if not cluster.is_one_host or self.staging or self._locating.knows_sources:
            from pwflow.master import affinity

            may_change = settings.affinity and bool(self.staging or self._locating.knows_sources)
            self._affinity = affinity.Affinity(front, self._hosts_of, may_change, loop.call_later, post)

    def _hosts_of(self, path: str, writer: str | None) -> Collection[int] | None:
        return self.staging.places(path) if self.staging else self._locating.hosts_of(path, writer)

    def _weigh_sources(self, stakes: dict[Node, float]) -> None:
        """Not under staged storage, where the first host to get a common input would draw all its readers."""
        if self._affinity and not self.staging:
            self._affinity.strays.stakes = stakes

    def _files_moved(self, paths: list[str] | None) -> None:
        if self._affinity:
            self._affinity.files_moved(paths)

    def added(self, nodes: Sequence[Node]) -> None:
        if self._partitioning and not self._partitioning.is_done:
            self._partitioning.nodes += nodes
        for node in nodes if self.staging else ():
            node.sure_request = None  # an order cannot be sent before its inputs are known

    @property
    def holds_tasks(self) -> bool:
        """Whether a task that has to run may have to wait for `when_placeable`."""
        return self._locating.knows_sources or bool(self._partitioning and not self._partitioning.is_done)

    def when_placeable(self, node: Node, outcome: MustRun, then: Callable[[], object]) -> None:
        if self._partitioning:
            then = partial(self._partitioning.when_done, outcome.request.local, then)
        if self._locating.knows_sources:
            self._locating.when_located(self._front.reads(node.task), then)
        else:
            then()

    def refusal(self, outcome: MustRun) -> PwflowError | None:
        if self.staging and outcome.request.nodes > 1:
            return PwflowError("a task on several `nodes` needs a shared file system, and storage is staged")
        return None

    def nearness(self, node: Node) -> tuple[Near, bool]:
        return self._affinity.of(node) if self._affinity and self._places_by_data else ((), False)

    def start(self, attempt: Attempt, order: Message) -> Message:
        """The order as its host is to get it."""
        if not self.staging:
            return order
        self._found_local[attempt.id] = self.bytes_read(attempt)  # before its inputs are sent
        return self.staging.start(attempt, order)

    def bytes_read(self, attempt: Attempt) -> Message:
        """What the run log says of an attempt's inputs."""
        if not self._affinity or attempt.id in self._found_local:
            return self._found_local.pop(attempt.id, {})
        self._affinity.started(attempt.node, attempt.host.id)
        found = self._affinity.tally(attempt.node)
        place = self.staging.place_of(attempt.host) if self.staging else attempt.host.id
        return {"input_bytes": found.known, "local_bytes": found.by_host.get(place, 0)} if found.known else {}

    def ended(self, event: m.Ended, result: Message) -> None:
        self.staging.ended(event, result) if self.staging else self._post(event)

    def accepted(self, attempt: Attempt) -> None:
        paths = attempt.node.task.makes
        if self._affinity:
            self._affinity.new_files.update(paths)
        if self.staging:
            self.staging.accepted(attempt)
        else:
            self._locating.written(paths, attempt.host.name, remember=self._affinity is not None)

    def given_up(self, attempt: Attempt) -> None:
        if self.staging:
            self._found_local.pop(attempt.id, None)
            self.staging.given_up(attempt)

    def abandoned(self, node: Node) -> None:
        if self.staging:
            self.staging.results.give_up(node.task.makes)

    def catch_up(self) -> list[Node]:
        """Call once the core has heard all that has happened. Returns the tasks whose outputs went with a host."""
        lost = []
        while self._changes:
            index, is_up = self._changes.pop(0)
            if self._partitioning:
                self._partitioning.host_answered(index, self._hosts[index].total_cores // CORE if is_up else None)
            if self.staging and not is_up:
                lost += self.staging.host_lost(index)
                self._files_moved(None)
        return lost

    def heard(self, index: int, message: Message) -> None:
        """Raises ProtocolError."""
        if message["op"] == "piece" and self.staging:
            self.staging.transfers.heard(index, message)
        elif message["op"] != "names":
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
