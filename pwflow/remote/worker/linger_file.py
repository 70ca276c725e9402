"""Reads the file of a worker that may outlive its master. `state/lingering.py` describes what it holds."""

from __future__ import annotations

import json
import os
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from pwflow.remote.wire.messages import AttemptResult


class LingerFile:
    """What a worker has written so far."""

    is_over = False  # True once none of its tasks can write any more, unless its master's lease still lasts
    is_swept = False  # True if they are known to be gone
    held: list[int] | None = None  # the attempts that it had when it lost its master for good
    touched = 0

    def __init__(self, path: str) -> None:
        self.path = path
        self._offset = 0
        self.results: dict[int, AttemptResult] = {}
        self.finished: dict[int, bool] = {}  # whether each rank 0 that waits for its partners has succeeded

    def read(self) -> None:
        """Take in what is new. Raises OSError."""
        with open(self.path, "rb") as file:
            self.touched = os.fstat(file.fileno()).st_mtime_ns
            file.seek(self._offset)
            lines = [line for line in file.readlines() if line.endswith(b"\n")]
        self._offset += sum(map(len, lines))
        for line in lines:
            with suppress(ValueError, LookupError, TypeError):
                self._take(json.loads(line))

    def _take(self, message: Any) -> None:
        if message["op"] == "ended":
            self.results[message["id"]] = message
        elif message["op"] == "finished":
            self.finished[message["id"]] = message["succeeded"]
        elif message["op"] == "left":
            self.held = list(message["ids"])
        elif message["op"] == "swept":
            self.is_over = self.is_swept = True

    def may_run(self, attempt: int) -> bool:
        return not (self.is_over or attempt in self.results) and (self.held is None or attempt in self.held)
