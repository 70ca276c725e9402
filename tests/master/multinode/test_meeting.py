"""What a worker may say about its part in a multi-node task. It ends up in a script that another host runs."""

import pytest

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.master.gangs import Gangs
from pwflow.model.resources import CORE
from pwflow.remote.wire.protocol import ProtocolError
from pwflow.scheduler.messages import GangMember, Start

HERE = {"stage": "here", "machine": "h0", "mark": "run.1.2.", "job": "", "address": "h0", "port": 4000}


@pytest.mark.parametrize(
    "said",
    [
        [(0, HERE | {"machine": "-oProxyCommand=x"})],
        [(0, HERE | {"address": "a\nb"})],
        [(1, HERE | {"job": "1; true"})],
        [(0, HERE | {"port": 0})],
        [(1, {"stage": "here"})],
        [(0, {"stage": "dancing"})],
        [(0, HERE), (0, HERE)],
        [(1, HERE), (1, {"stage": "succeeded"})],
        [(0, HERE), (1, HERE), (0, {"stage": "failed"}), (0, {"stage": "failed"})],
    ],
)
def test_nonsense_is_refused(said):
    specs, gang = (HostSpec("h0"), HostSpec("h1")), (GangMember(1, 0, CORE), GangMember(2, 1, CORE))
    blank = Start(*[None] * len(Start._fields))
    members = [blank._replace(id=member.id, host=member.host, gang=gang) for member in gang]
    gangs = Gangs(Cluster(specs), specs, lambda *_: None, lambda _: None, lambda _: True)
    for rank, member in enumerate(members):
        role = {"rank": rank, "folder": "/x", "holds": False, "replica": True}
        gangs.add(member, {"action": {"command": "true"}, "slot": {"cores": 1}, "member": role})
    *fine, (rank, last) = said
    for earlier, message in fine:
        gangs.heard(members[earlier], message)
    with pytest.raises(ProtocolError):
        gangs.heard(members[rank], last)
