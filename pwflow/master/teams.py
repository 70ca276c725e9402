"""Lets the members of a multi-node task meet. `remote/member.py` has the order of their steps."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from pwflow.core import messages as m
from pwflow.core.state import Attempt
from pwflow.hosts.spec import Cluster, HostSpec
from pwflow.master import mpi
from pwflow.master.reports import Message
from pwflow.remote.protocol import ProtocolError

_STAGES = ("here", "prepared", "succeeded", "failed")
_WHEREABOUTS = {"machine": r"\w[\w.:%-]{0,254}", "mark": r"[\w. -]{1,2000}", "job": r"\w{0,40}"}


class _Team:
    def __init__(self, members: list[Attempt]) -> None:
        self.members = members
        self.orders: dict[Attempt, Message] = {}
        self.whereabouts: dict[Attempt, Message] = {}
        self.stage = "here"
        """How far the first member has come."""
        self.stopped: set[Attempt] = set()
        """Those that were stopped because the first had finished. However they end is of no account."""


class Teams:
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
        self._teams: dict[Attempt, _Team] = {}
        """By their first members."""
        self._closing: dict[Attempt, None] = {}

    def add(self, attempt: Attempt, order: Message) -> None:
        members = members_of(attempt)
        team = self._teams.get(members[0]) or self._teams.setdefault(members[0], _Team(members))
        team.orders[attempt] = order
        order["member"].update(name=self._specs[attempt.host.id].machine, size=len(members))

    def remove(self, first: Attempt) -> None:
        self._teams.pop(first, None)
        self._closing.pop(first, None)

    def was_dismissed(self, attempt: Attempt) -> bool:
        team = self._teams.get(members_of(attempt)[0])
        return team is not None and attempt in team.stopped

    def heard(self, attempt: Attempt, message: Message) -> None:
        """Raises ProtocolError."""
        first, stage = members_of(attempt)[0], message["stage"]
        team = self._teams.get(first)
        if team is None or stage not in _STAGES:
            raise ProtocolError("a step of a multi-node task that it has no part in")
        if stage == "here" and attempt not in team.whereabouts:
            _check_whereabouts(message, attempt is first)
            team.whereabouts[attempt] = message
            if len(team.whereabouts) == len(team.members):
                self._start(team, first)
        elif attempt is not first or team.stage not in _STAGES[:2] or _STAGES.index(stage) <= _STAGES.index(team.stage):
            raise ProtocolError("a step of a multi-node task out of turn")
        elif stage == "prepared":
            team.stage = stage
            for member in team.members[1:] if len(team.whereabouts) == len(team.members) else ():
                if not team.orders[member]["member"]["holds"]:
                    self._start(team, member)
        else:
            team.stage = stage
            self._closing[first] = None
            for member in team.members[1:]:
                if stage == "failed" or team.orders[member]["member"]["holds"]:
                    team.stopped.add(member)
                    self._cancel(m.Cancel(member, at_once=False))

    def review(self) -> None:
        """Call once the core has heard all that has happened."""
        for first in [first for first in self._closing if not first.gang or first.gang.unended.keys() <= {first}]:
            del self._closing[first]
            self._send(first, {"op": "go", "id": first.id, "alone": True})

    def _start(self, team: _Team, member: Attempt) -> None:
        places = [self._place(team, each) for each in team.members]
        order, head = team.orders[member], team.whereabouts[team.members[0]]
        seat = order["member"]
        files = {"hosts": mpi.hostfile(places)}
        variables = {"MASTER_ADDR": head["address"], "MASTER_PORT": str(head["port"])}
        variables["PWFLOW_HOSTFILE"] = hostfile = seat["folder"] + "/hosts"
        if seat["replica"]:
            variables |= {"RANK": str(seat["rank"]), "WORLD_SIZE": str(len(places)), "LOCAL_RANK": "0"}
        if not seat["rank"]:
            files["launch"] = mpi.launcher(places, self._cluster)
            variables |= mpi.settings(hostfile, seat["folder"] + "/launch")
        variables = {name: value for name, value in variables.items() if name not in order.get("env", ())}
        self._send(member, {"op": "go", "id": member.id, "files": files, "variables": variables})

    def _place(self, team: _Team, member: Attempt) -> mpi.Place:
        said, order = team.whereabouts[member], team.orders[member]
        spec = self._specs[member.host.id]
        machine = said["machine"] if spec.machine == "localhost" else spec.machine
        gpus = order.get("env", {}).get("CUDA_VISIBLE_DEVICES")
        return mpi.Place(spec, machine, order["cores"], said["job"], said["mark"], gpus)


def members_of(attempt: Attempt) -> list[Attempt]:
    """With nodes=1 the core needs no gang."""
    return attempt.gang.members if attempt.gang else [attempt]


def _check_whereabouts(message: Message, is_first: bool) -> None:
    patterns = _WHEREABOUTS | ({"address": _WHEREABOUTS["machine"]} if is_first else {})
    if not all(re.fullmatch(pattern, message.get(key, "\0"), re.ASCII) for key, pattern in patterns.items()) or (
        is_first and not 0 < message.get("port", 0) < 1 << 16
    ):
        raise ProtocolError("an impossible address for a multi-node task")
