"""Chooses the storage of a run. Only the one that is chosen is imported."""

from __future__ import annotations

from pwflow.cluster.connections import gfarm_path
from pwflow.data.shared import SharedStorage
from pwflow.data.storage import Storage, StorageContext


def open_storage(context: StorageContext) -> Storage:
    """Raises PwflowError."""
    cluster = context.cluster
    if cluster.storage == "staged" and context.files:
        from pwflow.data.staged import StagedStorage

        return StagedStorage(context, context.files.staged_paths())
    if (cluster.locality.provider != "writer" and gfarm_path(cluster) is not None) or cluster.locality.command:
        from pwflow.data.located import LocatedStorage

        return LocatedStorage(context)
    return SharedStorage(context)
