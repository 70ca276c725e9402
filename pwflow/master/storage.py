"""What a worker is told about its storage when it starts."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.hosts.spec import Cluster, HostSpec
from pwflow.master.reports import Message
from pwflow.remote.gfarm import attribute

CLEARING = "clearing"
"""In place of a kind of storage: workers start only to clear mounts."""


def gfarm_path(cluster: Cluster) -> str | None:
    """Where the working folder lies in Gfarm, if it does and the hosts share it."""
    path = attribute(".", "path") if cluster.storage == "shared" else None
    if path is None and cluster.storage == "shared" and cluster.locality.provider == "gfarm":
        raise PwflowError("the hosts file says 'locality: gfarm', but the working folder is not in a gfarm2fs mount")
    return path


def setup(cluster: Cluster, spec: HostSpec, root: str) -> Message:
    """Entries for the setup message. There are none for a plain shared folder."""
    if cluster.storage == CLEARING:
        return {"workdir": "/", "storage": {"clear_mounts": True}}
    if cluster.storage == "staged" and spec.is_local:
        return {"workdir": root, "storage": {}}
    if cluster.storage == "staged":  # the master fetches what failed by that name, and then applies the user's choice
        return {"storage": {"staged": spec.workdir}, "failed_target": "rename"}
    if (path := gfarm_path(cluster)) is not None:
        return {"storage": {"gfarm": path, "tell_names": True}}
    return {"storage": {"tell_names": True}} if cluster.locality.command else {}
