"""Lets the members of a multi-node task meet, and holds them to the order of steps in `remote/worker/member.py`.

Each member says where it is. Then rank 0 is told to start, and the others once it has prepared the outputs. When rank 0
has ended, the members that only hold cores are stopped, and rank 0 reports its result when it is alone.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.master.mpi import MemberSite, hostfiles, login_script, mpi_variables
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.remote.worker.member import LAUNCHER, OPEN_MPI_HOSTS
from pwflow.scheduler import messages as m

if TYPE_CHECKING:
    from pwflow.remote.wire.messages import GangProceed, GangProgress, RunTask

_NEXT_STAGES = {"here": ("prepared", "succeeded", "failed"), "prepared": ("succeeded", "failed")}
_MACHINE = r"\w[\w.:%-]{0,254}"


class _Member:
    def __init__(self, start: m.Start, message: RunTask) -> None:
        self.start = start
        self.message = message
        self.site: MemberSite | None = None
        """None until the member has said where it is."""
        self.was_stopped = False
        """True if it was stopped because rank 0 had ended. However it ends then does not count."""


class _Meeting:
    def __init__(self, size: int) -> None:
        self.size = size
        self.members: dict[int, _Member] = {}
        """By their attempts' ids, in the order of their ranks."""
        self.stage = "here"
        """How far rank 0 has come."""
        self.rendezvous: dict[str, str] = {}
        """The variables that name rank 0's address and a free port there."""

    @property
    def sites(self) -> list[MemberSite]:
        """Empty until all members have said where they are."""
        sites = [member.site for member in self.members.values() if member.site]
        return sites if len(sites) == self.size else []


class Gangs:
    def __init__(
        self,
        cluster: Cluster,
        hosts: Sequence[HostSpec],
        send: Callable[[int, GangProceed], object],
        cancel: Callable[[m.Cancel], object],
        has_running_partners: Callable[[int], bool],
    ) -> None:
        self._cluster = cluster
        self._hosts = hosts
        self._send = send
        self._cancel = cancel
        self._has_running_partners = has_running_partners
        self._meetings: dict[int, _Meeting] = {}
        """By the id of rank 0."""
        self._closing: dict[int, m.Start] = {}
        """The ranks 0 that have ended, and wait to be alone."""

    def add(self, start: m.Start, message: RunTask) -> None:
        meeting = self._meetings.setdefault(_first_of(start), _Meeting(len(start.gang) or 1))
        meeting.members[start.id] = _Member(start, message)

    def remove(self, first: m.Start) -> None:
        self._meetings.pop(first.id, None)
        self._closing.pop(first.id, None)

    def was_stopped(self, start: m.Start) -> bool:
        meeting = self._meetings.get(_first_of(start))
        return meeting is not None and meeting.members[start.id].was_stopped

    def heard(self, start: m.Start, progress: GangProgress) -> None:
        """Raises ProtocolError."""
        meeting, stage = self._meetings.get(_first_of(start)), progress["stage"]
        if meeting is None:
            raise ProtocolError("a step of a multi-node task that it has no part in")
        member, (first, *others) = meeting.members[start.id], meeting.members.values()
        if stage == "here" and member.site is None:
            member.site = self._site(member, progress)
            if member is first:
                meeting.rendezvous = _rendezvous(progress)
            if meeting.sites:
                self._let_start(meeting, first)
            return
        if member is not first or stage not in _NEXT_STAGES.get(meeting.stage, ()):
            raise ProtocolError("a step of a multi-node task out of turn")
        meeting.stage = stage
        if stage == "prepared":
            for other in others if meeting.sites else ():
                if not other.message["member"]["holds"]:
                    self._let_start(meeting, other)
        else:
            self._closing[start.id] = start
            for other in others:
                if stage == "failed" or other.message["member"]["holds"]:
                    other.was_stopped = True
                    self._cancel(m.Cancel(other.start, at_once=False))

    def review(self) -> None:
        """Tell each rank 0 that waits for it that it is alone. Call once the scheduler has heard of all results."""
        for first in [start for start in self._closing.values() if not self._has_running_partners(start.id)]:
            del self._closing[first.id]
            self._send(first.host, {"op": "go", "id": first.id, "alone": True})

    def _site(self, member: _Member, said: GangProgress) -> MemberSite:
        """What a worker says ends up in scripts for other hosts, so it is checked strictly."""
        machine, mark, job, prefix = (
            said.get("machine", ""),
            said.get("mark", ""),
            said.get("job", "\0"),
            said.get("prefix", ""),
        )
        patterns = ((_MACHINE, machine), (r"[\w. -]{1,2000}", mark), (r"\w{0,40}", job))
        if not all(re.fullmatch(pattern, text, re.ASCII) for pattern, text in patterns):
            raise ProtocolError("an impossible address for a multi-node task")
        if not re.fullmatch(r"(/[^\0\ud800-\udc7f\udd00-\udfff]{1,4096})?", prefix):
            raise ProtocolError("an impossible path for a multi-node task's software")
        host, message = self._hosts[member.start.host], member.message
        gpus = message["action"].get("env", {}).get("CUDA_VISIBLE_DEVICES")
        name = machine if host.machine == "localhost" else host.machine
        return MemberSite(host, name, message["slot"]["cores"], job, mark, gpus, prefix)

    def _let_start(self, meeting: _Meeting, member: _Member) -> None:
        sites, role = meeting.sites, member.message["member"]
        files = hostfiles(sites)
        variables = meeting.rendezvous | {"PWFLOW_HOSTFILE": f"{role['folder']}/{OPEN_MPI_HOSTS}"}
        if role["replica"]:
            variables |= {"RANK": str(role["rank"]), "WORLD_SIZE": str(len(sites)), "LOCAL_RANK": "0"}
        if not role["rank"]:
            files[LAUNCHER] = login_script(sites, self._cluster)
            variables |= mpi_variables(sites, role["folder"])
        own = member.message["action"].get("env", {})
        variables = {name: value for name, value in variables.items() if name not in own}
        self._send(member.start.host, {"op": "go", "id": member.start.id, "files": files, "variables": variables})


def _first_of(start: m.Start) -> int:
    """The id of rank 0. With nodes=1 the scheduler forms no gang."""
    return start.gang[0].id if start.gang else start.id


def _rendezvous(said: GangProgress) -> dict[str, str]:
    address, port = said.get("address", ""), said.get("port", 0)
    if not (re.fullmatch(_MACHINE, address, re.ASCII) and 0 < port < 1 << 16):
        raise ProtocolError("an impossible address for a multi-node task")
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}
