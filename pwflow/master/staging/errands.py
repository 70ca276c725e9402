"""One attempt's wait for its inputs, and the bringing home of what it leaves if it does not succeed."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.core.state import Attempt
from pwflow.graph.frontend import Cargo
from pwflow.graph.paths import show_name
from pwflow.master.reports import Message
from pwflow.master.staging.copies import File
from pwflow.master.staging.homecoming import Homecoming
from pwflow.master.staging.transfers import HOME, Failure, Transfers
from pwflow.remote.aside import FAILED
from pwflow.remote.outputs import Outputs

_LARGEST_FAILED = 64 << 20


class Errand:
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


class Salvage:
    """The checkpoint, so that any host can resume; and half-made outputs, if they are small, for the user to see."""

    def __init__(
        self,
        transfers: Transfers,
        errand: Errand,
        outputs: list[Cargo],
        result: Message,
        warn: Callable[[str], object],
        on_over: Callable[[], object],
    ) -> None:
        self._transfers = transfers
        self._errand = errand
        self._result = result
        self._warn = warn
        self._on_over = on_over
        self._homecomings: dict[bool, Homecoming] = {}
        """By whether it is the checkpoint's."""
        if errand.checkpoint and result.get("advanced"):
            self._fetch(True, [errand.checkpoint._replace(size=max(errand.checkpoint.size, 0))], None)
        if errand.care and outputs:
            self._fetch(False, [cargo._replace(name=cargo.name + FAILED) for cargo in outputs], _LARGEST_FAILED)
        elif errand.care:
            result["cleared"] = True

    @property
    def is_over(self) -> bool:
        return not self._homecomings

    def abort(self) -> None:
        for homecoming in self._homecomings.values():
            homecoming.abort()

    def _fetch(self, is_checkpoint: bool, files: list[Cargo], limit: int | None) -> None:
        try:
            self._homecomings[is_checkpoint] = Homecoming(
                self._transfers, self._errand.place, files, None, limit, lambda end: self._arrived(is_checkpoint, end)
            )
        except OSError as error:
            self._complain(is_checkpoint, str(error))

    def _arrived(self, is_checkpoint: bool, failure: Failure | None) -> None:
        homecoming = self._homecomings.pop(is_checkpoint)
        try:
            if failure:
                raise OSError(failure[1])
            homecoming.publish(replace=is_checkpoint)
            if self._errand.care and not is_checkpoint:
                self._errand.care.reject()
                self._result["cleared"] = True
        except OSError as error:
            self._complain(is_checkpoint, str(error))
        homecoming.abort()
        self._on_over()

    def _complain(self, is_checkpoint: bool, cause: str) -> None:
        what = "the checkpoint" if is_checkpoint else "the unfinished output"
        self._warn(f"{what} of {show_name(self._errand.attempt.node.name)} is not brought to the master: {cause}")
