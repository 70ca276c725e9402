"""Each run's events, one JSON object a line. These logs are for people and reports: deleting them loses no work."""

from __future__ import annotations

import os
from typing import Any

from pwflow.remote.protocol import to_json

VERSION = 1

Event = dict[str, Any]


class RunLog:
    def __init__(self, folder: str, run: str, keep: int) -> None:
        folder = os.path.join(folder, "runs")
        os.makedirs(folder, exist_ok=True)
        earlier = sorted(name for name in os.listdir(folder) if name.endswith(".jsonl"))
        for name in earlier[: max(0, len(earlier) - keep + 1)]:
            os.unlink(os.path.join(folder, name))
        self._file = open(os.path.join(folder, run + ".jsonl"), "wb", buffering=0)
        self._unwritten = [to_json({"event": "log", "format": VERSION, "run": run})]

    def write(self, event: Event) -> None:
        self._unwritten.append(to_json(event))

    def flush(self) -> None:
        if self._unwritten:
            text, self._unwritten = "\n".join(self._unwritten) + "\n", []
            try:
                self._file.write(text.encode("ascii"))
            except OSError:
                pass  # a full disk is for the journal to report

    def close(self) -> None:
        self.flush()
        try:
            self._file.close()
        except OSError:
            pass
