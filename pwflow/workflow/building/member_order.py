"""The order for one host of a multi-node task. The first looks after the outputs."""

from __future__ import annotations

import os

from pwflow.graph.frontend import Seat
from pwflow.remote.member import FOLDER_PREFIX
from pwflow.remote.spawning import THREAD_COUNTS
from pwflow.workflow.building.order import Common, Order
from pwflow.workflow.planning.task import Task

_FOR_EVER = ["sleep", str(2**31 - 1)]
_OF_A_HOLDER = ("task", "try", "cores", "env", "outfit")


class MemberOrder(Order):
    def __init__(self, common: Common, task: Task, seat: Seat, timeout: float | None) -> None:
        properties = task.declaration.properties
        folder = FOLDER_PREFIX + os.urandom(8).hex()
        self._hostfile = folder + "/hosts"
        self._is_first_command = not seat.rank and "run" in (properties.first or ())
        super().__init__(common, task, seat, timeout)
        holds = bool(seat.rank) and not properties.replicas
        fields = self.fields
        if holds:
            self.fields = fields = {key: fields[key] for key in _OF_A_HOLDER if key in fields}
            fields["command"] = _FOR_EVER
            self.parcels = [parcel for parcel in self.parcels if parcel["id"] == fields.get("outfit")]
        elif "command" in fields and "mpirun" in common.study.templates.of(task, self._is_first_command).uses:
            fields["env"] = dict.fromkeys(THREAD_COUNTS, "1") | fields.get("env", {})  # there is a rank on each core
        if seat.rank:
            fields["out"] = []
            fields.pop("private", None)
        fields["member"] = {"rank": seat.rank, "folder": folder, "holds": holds, "replica": properties.replicas}
