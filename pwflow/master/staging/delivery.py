"""One attempt's wait for its inputs to reach its host."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.core.state import Attempt
from pwflow.graph.frontend import Cargo
from pwflow.master.reports import Message
from pwflow.master.staging.copies import File
from pwflow.master.staging.transfers import HOME
from pwflow.remote.outputs import Outputs


class Delivery:
    def __init__(self, attempt: Attempt, place: int, order: Message, send: Callable[[int, Message], object]) -> None:
        self.attempt = attempt
        self.order = order
        self._send = send
        self.place = place
        self.outputs: list[str] = []
        """Their names in a work folder. A task on the master's machine has none."""
        self._versions: dict[str, int] = {}
        self.files: list[File] = []
        """The inputs that were not there yet."""
        self._missing = 0
        self.is_waiting = True
        self.is_unfed = False
        """An input was lost before it came, which is no fault of the task's."""
        self.checkpoint: Cargo | None = None
        self.care: Outputs | None = None
        """Set once what lay at its outputs on the master has been set aside."""
        self.stamps: list[list[int]] = []

    def expect(self, files: list[File]) -> None:
        if self.place != HOME:
            self._versions = {file.name: file.version for file in files}
        self.files = [file for file in dict.fromkeys(files) if self.place not in file.places]
        self._missing = len(self.files) + 1
        self.got()

    def got(self) -> None:
        self._missing -= 1
        if not self._missing:
            self._release("")

    def missed(self, problem: str | None) -> None:
        self.is_unfed |= self.is_waiting and problem is None
        self._release(problem or "one of its inputs was lost with another host")

    def _release(self, problem: str) -> None:
        if self.is_waiting:
            self.is_waiting = False
            release = {"op": "stage", "do": "release", "id": self.attempt.id, "problem": problem}
            self._send(self.attempt.host.id, release | {"inputs": self._versions, "outputs": self.outputs})
