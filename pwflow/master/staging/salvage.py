"""Brings home what an attempt that has not succeeded leaves on its host."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.graph.frontend import Cargo
from pwflow.graph.paths import show_name
from pwflow.master.reports import Message
from pwflow.master.staging.delivery import Delivery
from pwflow.master.staging.homecoming import Homecoming
from pwflow.master.staging.transfers import Failure, Transfers
from pwflow.remote.aside import FAILED, copy_name

_LARGEST_FAILED = 64 << 20


class Salvage:
    """The checkpoint, so that any host can resume; and half-made outputs, if they are small, for the user to see."""

    def __init__(
        self,
        transfers: Transfers,
        delivery: Delivery,
        outputs: list[Cargo],
        result: Message,
        warn: Callable[[str], object],
        on_over: Callable[[], object],
    ) -> None:
        self._transfers = transfers
        self._delivery = delivery
        self._result = result
        result.pop("failed_copies", None)  # those are on the host
        self._warn = warn
        self._on_over = on_over
        self._homecomings: dict[bool, Homecoming] = {}
        """By whether it is the checkpoint's."""
        if delivery.checkpoint and result.get("advanced"):
            self._fetch(True, [delivery.checkpoint._replace(size=max(delivery.checkpoint.size, 0))], None)
        if delivery.care and outputs:
            self._fetch(
                False, [cargo._replace(name=copy_name(cargo.name, FAILED)) for cargo in outputs], _LARGEST_FAILED
            )
        elif delivery.care:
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
                self._transfers, self._delivery.place, files, None, limit, lambda end: self._arrived(is_checkpoint, end)
            )
        except OSError as error:
            self._complain(is_checkpoint, str(error))

    def _arrived(self, is_checkpoint: bool, failure: Failure | None) -> None:
        homecoming = self._homecomings.pop(is_checkpoint)
        try:
            if failure:
                raise OSError(failure[1])
            homecoming.publish(replace=is_checkpoint)
            if self._delivery.care and not is_checkpoint:
                self._result.update(self._delivery.care.reject())
        except OSError as error:
            self._complain(is_checkpoint, str(error))
        homecoming.abort()
        self._on_over()

    def _complain(self, is_checkpoint: bool, cause: str) -> None:
        what = "the checkpoint" if is_checkpoint else "the unfinished output"
        self._warn(f"{what} of {show_name(self._delivery.attempt.node.name)} is not brought to the master: {cause}")
