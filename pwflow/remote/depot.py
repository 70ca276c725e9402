"""One machine's end of all transfers. It reads and writes on a thread of its own, in the order asked.

Requests, by their `do`: `read` a piece of `size` bytes; `write` a piece; `close` a transfer; `remove` some `paths`;
`claim` some for an attempt's outputs. The first read or write of a transfer names its files. Each read and write gets
one answer, a `piece` message.
"""

from __future__ import annotations

import binascii
import threading
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from pwflow.remote.aside import remove
from pwflow.remote.file_stream import Unpacker, pack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from pwflow.remote.loop import Loop
    from pwflow.remote.protocol import Message
    from pwflow.remote.shelf import Shelf


class _Reader:
    def __init__(self, request: Message) -> None:
        self._blocks = pack(request["paths"], request["stamps"], request.get("may_lack", False), "follow" in request)
        self._buffer = bytearray()

    def read(self, size: int) -> tuple[bytearray, bool]:
        """A piece, and whether it is the last."""
        while len(self._buffer) <= size and (block := next(self._blocks, None)):
            self._buffer += block
        piece = self._buffer[:size]
        del self._buffer[:size]
        return piece, not self._buffer


class Depot:
    """The master's has no `shelf`."""

    def __init__(self, loop: Loop, answer: Callable[[Message], object], shelf: Shelf | None = None) -> None:
        self._shelf = shelf
        self._loop = loop
        self._answer = answer
        self._readers: dict[int, _Reader] = {}
        self._writers: dict[int, Unpacker] = {}
        self._jobs: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def ask(self, request: Message) -> None:
        self._jobs.put(partial(self._perform, request))

    def after_all(self, callback: Callable[[], object]) -> None:
        """Call back on the loop, once all that was asked so far is done."""
        self._jobs.put(partial(self._loop.post, callback))

    def close(self, patience: float) -> None:
        self._jobs.put(None)
        self._thread.join(patience)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
        for number in list(self._writers):
            self._forget(number)

    def _perform(self, request: Message) -> None:
        if request["do"] == "remove":
            for path in request["paths"]:
                with suppress(OSError, RecursionError):  # it goes with the work folder, then
                    self._take_over(path)
                    remove(path)
        elif request["do"] == "claim" and self._shelf:
            self._shelf.claim(request["paths"])
        elif request["do"] == "close":
            self._forget(request["id"])
        else:
            answer = {"op": "piece", "id": request["id"], "data": "", "last": False, "problem": ""}
            try:
                answer.update(self._read(request) if request["do"] == "read" else self._write(request))
            except Exception as error:  # whatever it is, the master must not be left waiting
                answer["problem"] = self._explain(request["id"], error)
                self._forget(request["id"])
            self._loop.post(partial(self._answer, answer))

    def _take_over(self, path: str) -> None:
        if self._shelf:
            self._shelf.disclaim(path)
            self._shelf.check_inside(path)

    def _read(self, request: Message) -> Message:
        if "paths" in request:
            self._readers[request["id"]] = _Reader(request)
        piece, is_last = self._readers[request["id"]].read(request["size"])
        return {"data": binascii.b2a_base64(piece, newline=False).decode("ascii"), "last": is_last}

    def _write(self, request: Message) -> Message:
        if "paths" in request:
            for path in request["paths"]:
                self._take_over(path)
            spares = self._shelf.is_claimed if self._shelf else None
            self._writers[request["id"]] = Unpacker(request["paths"], str(request["id"]), request.get("limit"), spares)
        writer = self._writers[request["id"]]
        writer.feed(binascii.a2b_base64(request["data"]))
        if request["last"]:
            writer.finish()
        return {}

    def _explain(self, number: int, error: Exception) -> str:
        if not (isinstance(error, OSError) and error.strerror):
            return str(error) or type(error).__name__
        return f"{error.filename}: {error.strerror}" if number in self._readers and error.filename else error.strerror

    def _forget(self, number: int) -> None:
        self._readers.pop(number, None)
        if number in self._writers:
            with suppress(OSError):
                self._writers.pop(number).close()
