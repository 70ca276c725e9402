"""Streams files between any two machines, through the master's memory and never its disk.

Staged files and software bundles both travel this way. The master asks the source for each piece and hands it to the
target, so it alone decides how much is on the way. Heartbeats queue behind pieces, so each route's window shrinks when
a piece takes over a quarter of a heartbeat.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from itertools import count
from time import monotonic
from typing import TYPE_CHECKING

from pwflow.remote.files.transfer import TransferEndpoint
from pwflow.remote.wire.loop import Loop
from pwflow.remote.wire.protocol import ProtocolError

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import FilesToRead, FilesToWrite, PieceDone, TransferRequest

MASTER = -1  # stands for the master's own folder where a host's index is expected

_LEAST_WINDOW = 32 << 10
_MOST_WINDOW = 4 << 20
_ALL_WINDOWS = 32 << 20
_LARGEST_PIECE = 256 << 10
_AT_ONCE = 8
_LONGEST_PROBLEM = 1000
_LAST_WRITES = 5.0

Failure = tuple[int, str]  # the machine that met a problem, and what that was


def files_to_read(
    paths: list[str], stamps: list[list[int] | None] | None = None, may_lack: bool = False, follow: bool = False
) -> FilesToRead:
    return {"paths": paths, "stamps": stamps or [None] * len(paths), "may_lack": may_lack, "follow": follow}


def files_to_write(paths: list[str], limit: int | None = None, in_store: bool = False) -> FilesToWrite:
    return {"paths": paths, "limit": limit, "in_store": in_store}


class Transfer:
    """One stream of files. `on_end` is called with a failure or None, unless the transfer is aborted."""

    def __init__(
        self,
        source: int,
        target: int,
        reading: FilesToRead,
        writing: FilesToWrite,
        size: int,
        on_end: Callable[[Failure | None], object],
    ) -> None:
        self.id = 0
        self.source = source
        self.target = target
        self.reading: FilesToRead | None = reading  # None once the source has been told
        self.writing: FilesToWrite | None = writing  # None once the target has been told
        self.size = size  # about how many bytes it has, or 0 if that is not known
        self.on_end = on_end
        self.began = 0.0
        self.asked = 0
        self.is_read = False
        self.reads: deque[tuple[int, float]] = deque()  # the size and start time of each piece that the source owes
        self.writes: deque[tuple[int, float]] = deque()  # likewise, each piece that the target has yet to confirm

    @property
    def wants_piece(self) -> bool:
        return not self.is_read and (not self.reads or self.asked <= self.size)


class _Route:
    """The transfers from one machine to another, which share a window of bytes on the way."""

    def __init__(self) -> None:
        self.window = _LEAST_WINDOW
        self.on_the_way = 0
        self.active: deque[Transfer] = deque()
        self.queued: dict[Transfer, None] = {}


class Transfers:
    """All transfers of a run, and the master's own end of them."""

    def __init__(self, loop: Loop, send: Callable[[int, TransferRequest], object], heartbeat: float) -> None:
        self._send = send
        self._endpoint = TransferEndpoint(loop, lambda piece: self.heard(MASTER, piece))
        self._longest_trip = heartbeat / 4
        self._numbers = count(1)
        self._routes: dict[tuple[int, int], _Route] = {}
        self._open: dict[int, Transfer] = {}
        self._busy_routes: set[_Route] = set()

    def start(self, transfer: Transfer) -> Transfer:
        route = self._routes.setdefault((transfer.source, transfer.target), _Route())
        route.queued[transfer] = None
        self._pump(route)
        return transfer

    def abort(self, transfer: Transfer) -> None:
        route = self._routes[transfer.source, transfer.target]
        route.queued.pop(transfer, None)
        if self._open.pop(transfer.id, None):
            route.active.remove(transfer)
            route.on_the_way -= sum(size for size, _ in (*transfer.reads, *transfer.writes))
            for end in (transfer.source, transfer.target):
                self._tell(end, {"op": "stage", "do": "close", "id": transfer.id})
            self._pump(route)

    def remove(self, machine: int, paths: list[str], in_store: bool = False) -> None:
        """Removes files, after all that their machine has been asked so far."""
        self._tell(machine, {"op": "stage", "do": "remove", "paths": paths, "in_store": in_store})

    def close(self) -> None:
        self._endpoint.close(_LAST_WRITES)

    def heard(self, sender: int, piece: PieceDone) -> None:
        """Raises ProtocolError."""
        transfer = self._open.get(piece["id"])
        if transfer is None:
            return
        owed = transfer.reads if sender == transfer.source else transfer.writes if sender == transfer.target else None
        if not owed:
            raise ProtocolError("a piece of a file that was not asked for")
        route = self._routes[transfer.source, transfer.target]
        if piece["problem"]:
            self._end(transfer, (sender, piece["problem"][:_LONGEST_PROBLEM]))
        elif sender == transfer.source:
            self._pass_on(route, transfer, piece)
        else:
            self._written(route, *transfer.writes.popleft())
            if transfer.is_read and not transfer.writes:
                self._end(transfer, None)
        self._pump(route)

    def _tell(self, machine: int, request: TransferRequest) -> None:
        if machine == MASTER:
            self._endpoint.ask(request)
        else:
            self._send(machine, request)

    def _end(self, transfer: Transfer, failure: Failure | None) -> None:
        self.abort(transfer)
        transfer.on_end(failure)

    def _pass_on(self, route: _Route, transfer: Transfer, piece: PieceDone) -> None:
        size = transfer.reads[0][0]
        encoded = 4 * -(-size // 3)
        if len(piece["data"]) > encoded or (len(piece["data"]) < encoded and not piece["last"]):
            raise ProtocolError("a piece of a file of the wrong size")
        if transfer.is_read:  # this piece was asked for before the end was known
            route.on_the_way -= transfer.reads.popleft()[0]
            return
        transfer.writes.append(transfer.reads.popleft())
        transfer.is_read = piece["last"]
        number, target, data, last = transfer.id, transfer.target, piece["data"], piece["last"]
        files, transfer.writing = transfer.writing, None
        self._tell(target, {"op": "stage", "do": "write", "id": number, "data": data, "last": last, "files": files})

    def _written(self, route: _Route, size: int, asked_at: float) -> None:
        route.on_the_way -= size
        trip = monotonic() - asked_at
        if trip > self._longest_trip:
            route.window -= size
        elif trip < self._longest_trip / 2 and size >= min(route.window // 8, _LARGEST_PIECE):
            route.window += size
        route.window = max(_LEAST_WINDOW, min(route.window, _MOST_WINDOW, _ALL_WINDOWS // len(self._busy_routes)))

    def _pump(self, route: _Route) -> None:
        while route.queued and len(route.active) < _AT_ONCE:
            transfer = next(iter(route.queued))
            del route.queued[transfer]
            transfer.id, transfer.began = next(self._numbers), monotonic()
            self._open[transfer.id] = transfer
            route.active.append(transfer)
        (self._busy_routes.add if route.active else self._busy_routes.discard)(route)
        passed_over = 0
        while route.on_the_way < route.window and passed_over < len(route.active):
            transfer = route.active[0]
            route.active.rotate(-1)
            passed_over = 0 if transfer.wants_piece else passed_over + 1
            if transfer.wants_piece:
                self._ask(route, transfer)

    def _ask(self, route: _Route, transfer: Transfer) -> None:
        # A small file says nothing of how fast the route is, so its piece is small too, and does not widen the window.
        size = min(route.window // 4, _LARGEST_PIECE, 4096 + max(transfer.size, transfer.asked))
        transfer.asked += size
        route.on_the_way += size
        transfer.reads.append((size, monotonic()))
        files, transfer.reading = transfer.reading, None
        self._tell(transfer.source, {"op": "stage", "do": "read", "id": transfer.id, "size": size, "files": files})
