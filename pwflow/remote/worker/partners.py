"""What the attempts of one task settle among themselves, through the shared folder, while their master is silent.

The members of a multi-node task read each other's workers' files, and do what `master/gangs.py` would have them do.

Speculative attempts have one *token*, a file that lists their private folders. It is named `RUN.FIRST.0.token` until
the attempt that may publish is chosen, by a rename that puts its id in place of the 0. A master chooses that way too,
so one that was only slow comes to the same verdict.
"""

from __future__ import annotations

import os
from contextlib import suppress
from time import monotonic

from pwflow.remote.wire.protocol import LOST_BEATS
from pwflow.remote.worker.linger_file import LingerFile

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from pwflow.remote.wire.messages import GangPartners
    from pwflow.remote.worker.attempt import RunningAttempt

TOKEN = ".token"
_COARSE_TICK = 2.0  # some mounts show only whole seconds


class Token:
    def __init__(self, folder: str, run: str, first: int) -> None:
        self._folder, self._stem = folder, f"{run}.{first}."

    def path(self, holder: int) -> str:
        return f"{self._folder}/{self._stem}{holder}{TOKEN}"

    def holder(self, names: Iterable[str]) -> int | None:
        """From the folder's listing. It is 0 while the token is free, and None if there is none."""
        found = [name for name in names if name.startswith(self._stem) and name.endswith(TOKEN)]
        return max((int(name.split(".")[2]) for name in found), default=None)

    def take(self, attempt: int) -> int | None:
        """Returns the holder, which may be another attempt. Raises OSError."""
        with suppress(OSError):
            os.rename(self.path(0), self.path(attempt))
            return attempt
        return self.holder(os.listdir(self._folder))


class Partners:
    """The other members of a multi-node task, for rank 0. For any other member, only rank 0."""

    def __init__(self, order: GangPartners, folder: str, heartbeat: float) -> None:
        self._id = order["id"]
        self._files = {number: LingerFile(f"{folder}/{name}") for name, number in order["partners"]}
        self._changed_at: dict[int, float] = {}
        self._patience = LOST_BEATS * heartbeat + _COARSE_TICK

    def follow(self, attempt: RunningAttempt, alone_since: float, grace: float) -> None:
        """Raises OSError."""
        running = [number for number in self._files if self._may_run(number, alone_since)]
        role = attempt.message["member"]
        has_failed = any(
            not file.finished.get(number, True)
            or (number not in running and file.results.get(number, {"cause": "lost"})["cause"] != "ok")
            for number, file in self._files.items()
        )
        if attempt.execution.stopped_for:
            pass
        elif has_failed:
            attempt.stop("cancelled", grace)
        elif role["holds"] and any(number in file.finished for number, file in self._files.items()):
            attempt.on_proceed({"op": "go", "id": self._id, "over": True})
        if not (role["rank"] or running or attempt.has_succeeded is None):
            attempt.on_proceed({"op": "go", "id": self._id, "over": True})

    def _may_run(self, number: int, alone_since: float) -> bool:
        """A worker that has long been silent has lost its lease. To be wrong about that only fails the task."""
        file = self._files[number]
        if file.may_run(number):
            touched = file.touched
            try:
                file.read()
            except FileNotFoundError:
                return False
            if file.touched != touched:
                self._changed_at[number] = monotonic()
        return file.may_run(number) and monotonic() < max(self._changed_at[number], alone_since) + self._patience
