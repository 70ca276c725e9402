"""Watches for inputs that another host has written and this one does not see yet, so that no task has to.

An attempt that misses one gives its cores back, and the master is told when it is worth sending again. The wait for a
file is counted from when it was first missed here, whichever attempts came and went since.
"""

from __future__ import annotations

from time import monotonic

from pwflow.remote.files.stamps import is_visible

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from pwflow.remote.wire.loop import Loop
    from pwflow.remote.wire.protocol import Message

    File = tuple[Any, ...]


class LateFiles:
    """A file is given as its path, size and mtime."""

    def __init__(self, loop: Loop, patience: float, send: Callable[[Message], object]) -> None:
        self._loop = loop
        self._patience = patience
        self._send = send
        self._missed_at: dict[File, float] = {}
        self._watched: dict[int, list[File]] = {}
        self._is_looking = False

    def waited(self, files: list[Any]) -> float:
        """How long the last of these to be missed has been waited for."""
        now = monotonic()
        return now - max(self._missed_at.setdefault(tuple(file), now) for file in files)

    def watch(self, attempt: int, files: list[Any]) -> None:
        if not self._watched:
            self._loop.call_later(0, self._review)
        self._watched[attempt] = [tuple(file) for file in files]

    def _review(self) -> None:
        """It does not depend on the thread that looks, which a dead file server may hold up for ever."""
        shortest = self._patience
        for attempt, files in list(self._watched.items()):
            files[:] = [file for file in files if file in self._missed_at]
            if files and (waited := self.waited(files)) <= self._patience:
                shortest = min(shortest, waited)
            else:
                del self._watched[attempt]
                self._send({"op": "visible", "id": attempt})
        if not self._watched:
            return
        self._loop.call_later(min(0.01 + shortest / 4, 0.5), self._review)
        if not self._is_looking:
            self._is_looking = True
            wanted = {file for files in self._watched.values() for file in files}
            self._loop.in_thread(lambda: [file for file in wanted if is_visible(*file)], self._seen)

    def _seen(self, files: list[File] | None, _: Exception | None) -> None:
        self._is_looking = False
        for file in files or ():
            self._missed_at.pop(file, None)
