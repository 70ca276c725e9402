"""Each run's events, one JSON object a line. These logs are for people and reports: deleting them loses no work.

Text that comes from tasks, hosts or the user's code is stored without the values of the master's environment.
"""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.remote.protocol import to_json

if TYPE_CHECKING:
    from pwflow.store.masking import Mask

VERSION = 1

Event = dict[str, Any]

_FREE_TEXT = {
    "attempt_ended": ("command", "detail", "tail"),
    "task_failed": ("cause",),
    "host_lost": ("cause",),
    "warning": ("text",),
    "note": ("text",),
}


class RunLog:
    def __init__(self, folder: str, run: str, keep: int) -> None:
        folder = os.path.join(folder, "runs")
        os.makedirs(folder, exist_ok=True)
        earlier = sorted(name for name in os.listdir(folder) if name.endswith(".jsonl"))
        for name in earlier[: max(0, len(earlier) - keep + 1)]:
            with suppress(OSError):
                os.unlink(os.path.join(folder, name))
        self._file = open(os.path.join(folder, run + ".jsonl"), "wb", buffering=0)
        self._unwritten = [to_json({"event": "log", "format": VERSION, "run": run})]

    @cached_property
    def _mask(self) -> Mask:
        from pwflow.store.masking import Mask

        return Mask(os.environ)

    def write(self, event: Event) -> None:
        for key in _FREE_TEXT.get(event["event"], ()):
            if event.get(key):
                event = event | {key: self._mask.apply(event[key])}
        self._unwritten.append(to_json(event))

    def flush(self) -> None:
        if not self._unwritten:
            return
        data = ("\n".join(self._unwritten) + "\n").encode("ascii")
        self._unwritten = []
        if self._file.closed:
            return
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError:  # a full disk is for the journal to report; the log ends here, so that it has no gap
            with suppress(OSError):
                self._file.close()

    def close(self) -> None:
        self.flush()
        with suppress(OSError):
            self._file.close()
