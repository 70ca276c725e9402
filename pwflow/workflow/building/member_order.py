"""The order for one host of a multi-node task. The first looks after the outputs."""

from __future__ import annotations

import os
import re
import shlex

from pwflow.graph.frontend import Seat
from pwflow.remote.member import FOLDER_PREFIX, HYDRA_HOSTS, OPEN_MPI_HOSTS
from pwflow.remote.spawning import THREAD_COUNTS
from pwflow.workflow.building.order import Common, Order
from pwflow.workflow.filling import filled_setup
from pwflow.workflow.planning.task import Task

_FOR_EVER = ["sleep", str(2**31 - 1)]
_OF_A_HOLDER = ("task", "try", "cores", "env", "outfit")
_MPIRUN = re.compile(r"(?:\$\{\w+\}|[\w/.+$~-])*\bmpi(?:run|exec)(?:\.(?:mpich|hydra|openmpi))?(?=\s)")


class MemberOrder(Order):
    def __init__(self, common: Common, task: Task, seat: Seat, timeout: float | None) -> None:
        properties = task.declaration.properties
        folder = FOLDER_PREFIX + os.urandom(8).hex()
        self._hostfile = f"{folder}/{OPEN_MPI_HOSTS}"
        self._is_first_command = not seat.rank and "run" in (properties.first or ())
        super().__init__(common, task, seat, timeout)
        holds = bool(seat.rank) and not properties.replicas
        fields = self.fields
        if holds:
            self.fields = fields = {key: fields[key] for key in _OF_A_HOLDER if key in fields}
            fields["command"] = _FOR_EVER
            self.parcels = [parcel for parcel in self.parcels if parcel["id"] == fields.get("outfit")]
        elif "command" in fields:
            uses = common.study.templates.of(task, self._is_first_command).uses
            if "mpirun" in uses:  # there is a rank on each core
                fields["env"] = dict.fromkeys(THREAD_COUNTS, "1") | fields.get("env", {})
            if "mpirun" in uses or "hostfile" in uses:
                self._fit_hostfile(folder)
        if seat.rank:
            fields["out"] = []
            fields.pop("private", None)
        fields["member"] = {"rank": seat.rank, "folder": folder, "holds": holds, "replica": properties.replicas}

    def _fit_hostfile(self, folder: str) -> None:
        """Which MPI a command has is known only on its host, after its set-up lines."""
        command, setup = self.fields["command"], filled_setup(self.task)
        script = command if isinstance(command, str) else shlex.join(command)
        before = setup + "\n" if setup and script.startswith(setup + "\n") else ""
        script = script.removeprefix(before)
        mpirun = found[0] if (found := _MPIRUN.search(script)) else "mpirun"
        replace = f"cp {folder}/{HYDRA_HOSTS} {self._hostfile}"
        self.fields["command"] = f"{before}case $({mpirun} --version 2>&1) in *HYDRA*) {replace} ;; esac; {script}"
