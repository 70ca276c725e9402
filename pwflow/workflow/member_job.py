"""An attempt of a multi-node task, on one of its hosts. The first keeps the records and looks after the outputs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pwflow.graph.frontend import Seat
from pwflow.remote.member import FOLDER_PREFIX
from pwflow.remote.spawning import THREAD_COUNTS
from pwflow.workflow.job import Job
from pwflow.workflow.planning.task import Task

if TYPE_CHECKING:
    from pwflow.workflow.build import Build

_FOR_EVER = ["sleep", str(2**31 - 1)]


class MemberJob(Job):
    def __init__(self, build: Build, task: Task, seat: Seat, timeout: float | None, same_again: bool) -> None:
        properties = task.declaration.properties
        folder = FOLDER_PREFIX + os.urandom(8).hex()
        self._hostfile = folder + "/hosts"
        self._is_first_command = not seat.rank and "run" in (properties.first or ())
        super().__init__(build, task, seat, timeout, same_again)
        holds = bool(seat.rank) and not properties.replicas
        order = self.order
        if holds:
            self.order = order = {key: order[key] for key in ("task", "try", "cores", "env", "outfit") if key in order}
            order["command"] = _FOR_EVER
            self.parcels = [parcel for parcel in self.parcels if parcel["id"] == order.get("outfit")]
        elif "command" in order and "mpirun" in build.recipes.template(task, self._is_first_command).uses:
            order["env"] = dict.fromkeys(THREAD_COUNTS, "1") | order.get("env", {})  # there is a rank on each core
        if seat.rank:
            order["out"] = []
            order.pop("private", None)
        order["member"] = {"rank": seat.rank, "folder": folder, "holds": holds, "replica": properties.replicas}

    def _prepare_checkpoint(self) -> None:
        if self._seat.rank:
            self.order["checkpoint"] = str(self._build.actions.checkpoint(self._task))
        else:
            super()._prepare_checkpoint()

    def _record_start(self) -> None:
        if not self._seat.rank:
            super()._record_start()
