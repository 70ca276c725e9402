"""Lets the members of a multi-node task meet. `remote/member.py` has the order of their steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pwflow.core import messages as m
from pwflow.core.state import Attempt
from pwflow.hosts.spec import Cluster, HostSpec
from pwflow.master import mpi
from pwflow.master.reports import Message
from pwflow.remote.member import LAUNCHER, OPEN_MPI_HOSTS
from pwflow.remote.protocol import ProtocolError

_STAGES = ("here", "prepared", "succeeded", "failed")
_WHEREABOUTS = {"machine": r"\w[\w.:%-]{0,254}", "mark": r"[\w. -]{1,2000}", "job": r"\w{0,40}"}


class _Meeting:
    def __init__(self, members: list[Attempt]) -> None:
        self.members = members
        self.orders: dict[Attempt, Message] = {}
        self.whereabouts: dict[Attempt, Message] = {}
        self.stage = "here"
        """How far the first member has come."""
        self.stopped: set[Attempt] = set()
        """Those that were stopped because the first had finished. However they end is of no account."""


class Gangs:
    def __init__(
        self,
        cluster: Cluster,
        specs: Sequence[HostSpec],
        send: Callable[[Attempt, Message], object],
        cancel: Callable[[m.Cancel], object],
    ) -> None:
        """`specs` are by host id."""
        self._cluster = cluster
        self._specs = specs
        self._send = send
        self._cancel = cancel
        self._meetings: dict[Attempt, _Meeting] = {}
        """By their first members."""
        self._closing: dict[Attempt, None] = {}

    def add(self, attempt: Attempt, order: Message) -> None:
        members = members_of(attempt)
        meeting = self._meetings.get(members[0]) or self._meetings.setdefault(members[0], _Meeting(members))
        meeting.orders[attempt] = order
        order["member"].update(name=self._specs[attempt.host.id].machine, size=len(members))

    def remove(self, first: Attempt) -> None:
        self._meetings.pop(first, None)
        self._closing.pop(first, None)

    def was_stopped(self, attempt: Attempt) -> bool:
        meeting = self._meetings.get(members_of(attempt)[0])
        return meeting is not None and attempt in meeting.stopped

    def heard(self, attempt: Attempt, message: Message) -> None:
        """Raises ProtocolError."""
        first, stage = members_of(attempt)[0], message["stage"]
        meeting = self._meetings.get(first)
        if meeting is None or stage not in _STAGES:
            raise ProtocolError("a step of a multi-node task that it has no part in")
        if stage == "here" and attempt not in meeting.whereabouts:
            _check_whereabouts(message, attempt is first)
            meeting.whereabouts[attempt] = message
            if len(meeting.whereabouts) == len(meeting.members):
                self._start(meeting, first)
        elif (
            attempt is not first
            or meeting.stage not in _STAGES[:2]
            or _STAGES.index(stage) <= _STAGES.index(meeting.stage)
        ):
            raise ProtocolError("a step of a multi-node task out of turn")
        elif stage == "prepared":
            meeting.stage = stage
            for member in meeting.members[1:] if len(meeting.whereabouts) == len(meeting.members) else ():
                if not meeting.orders[member]["member"]["holds"]:
                    self._start(meeting, member)
        else:
            meeting.stage = stage
            self._closing[first] = None
            for member in meeting.members[1:]:
                if stage == "failed" or meeting.orders[member]["member"]["holds"]:
                    meeting.stopped.add(member)
                    self._cancel(m.Cancel(member, at_once=False))

    def review(self) -> None:
        """Call once the core has heard all that has happened."""
        for first in [first for first in self._closing if not first.gang or first.gang.unended.keys() <= {first}]:
            del self._closing[first]
            self._send(first, {"op": "go", "id": first.id, "alone": True})

    def _start(self, meeting: _Meeting, member: Attempt) -> None:
        sites = [self._site(meeting, each) for each in meeting.members]
        order, head = meeting.orders[member], meeting.whereabouts[meeting.members[0]]
        seat = order["member"]
        files = mpi.hostfiles(sites)
        variables = {"MASTER_ADDR": head["address"], "MASTER_PORT": str(head["port"])}
        variables["PWFLOW_HOSTFILE"] = f"{seat['folder']}/{OPEN_MPI_HOSTS}"
        if seat["replica"]:
            variables |= {"RANK": str(seat["rank"]), "WORLD_SIZE": str(len(sites)), "LOCAL_RANK": "0"}
        if not seat["rank"]:
            files[LAUNCHER] = mpi.launcher(sites, self._cluster)
            variables |= mpi.settings(sites, seat["folder"])
        variables = {name: value for name, value in variables.items() if name not in order.get("env", ())}
        self._send(member, {"op": "go", "id": member.id, "files": files, "variables": variables})

    def _site(self, meeting: _Meeting, member: Attempt) -> mpi.Site:
        said, order = meeting.whereabouts[member], meeting.orders[member]
        spec = self._specs[member.host.id]
        machine = said["machine"] if spec.machine == "localhost" else spec.machine
        gpus = order.get("env", {}).get("CUDA_VISIBLE_DEVICES")
        return mpi.Site(spec, machine, order["cores"], said["job"], said["mark"], gpus, said.get("prefix", ""))


def members_of(attempt: Attempt) -> list[Attempt]:
    """With nodes=1 the core needs no gang."""
    return attempt.gang.members if attempt.gang else [attempt]


def _check_whereabouts(message: Message, is_first: bool) -> None:
    patterns = _WHEREABOUTS | ({"address": _WHEREABOUTS["machine"]} if is_first else {})
    if not all(re.fullmatch(pattern, message.get(key, "\0"), re.ASCII) for key, pattern in patterns.items()) or (
        is_first and not 0 < message.get("port", 0) < 1 << 16
    ):
        raise ProtocolError("an impossible address for a multi-node task")
    if not re.fullmatch(r"(/[^\0\ud800-\udc7f\udd00-\udfff]{1,4096})?", message.get("prefix", "")):
        raise ProtocolError("an impossible path for a multi-node task's software")
