"""What a worker may say about its part in a multi-node task. It ends up in a script that another host runs."""

import pytest

from pwflow.cluster.spec import Cluster, HostSpec
from pwflow.master.gangs import Gangs
from pwflow.remote.wire.protocol import ProtocolError
from tests.scheduler.driver import Driver, asks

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
    run = Driver(1, 1)
    run.task("gang", request=asks(nodes=2))
    run.start()
    members, specs = run.running["gang"].gang.members, (HostSpec("h0"), HostSpec("h1"))
    gangs = Gangs(Cluster(specs), specs, lambda *_: None, lambda _: None)
    for rank, member in enumerate(members):
        gangs.add(member, {"cores": 1, "member": {"rank": rank, "folder": "/x", "holds": False, "replica": True}})
    *fine, (rank, last) = said
    for earlier, message in fine:
        gangs.heard(members[earlier], message)
    with pytest.raises(ProtocolError):
        gangs.heard(members[rank], last)
