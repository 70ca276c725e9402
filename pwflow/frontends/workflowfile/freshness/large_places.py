"""Stamps the sources of a place that has too many to record one by one, as if they were one large directory."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from pwflow.frontends.workflowfile.freshness.stat_cache import LargeFiles, dependable_ctime
from pwflow.remote.files.stamps import digest, evidence_of_files, joint_ctime, stamp_directory
from pwflow.state.records import Records

if TYPE_CHECKING:
    from pwflow.remote.files.stamps import Entries, Times

MOST_LISTED = 10_000


class LargePlace(NamedTuple):
    name: str  # stands for it in the journal, spelled as a file in the folder that holds the sources
    keys: list[str]
    large: list[str]  # those of `keys` that are over `hash_limit`
    times: Times  # as a directory has them
    version: str  # its readers run again when this changes


class LargePlaces:
    def __init__(self, records: Records, hash_limit: int) -> None:
        self._hash_limit = hash_limit
        self.evidence = LargeFiles(records, hash_limit)
        self.seen: dict[str, str] = {}
        """The places that this pass has looked at, by their `LargePlace.name`."""

    def look(self, place: str, sources: Mapping[str, os.stat_result]) -> LargePlace:
        keys = sorted(sources)
        folder = os.path.commonpath([keys[0], keys[-1]])
        name = os.path.join(folder, ".pwflow-" + digest(place))
        entries: Entries = [(key[len(folder) :].lstrip("/"), sources[key]) for key in keys]
        size, mtime, _ = stamp_directory(folder, entries, -1)
        times = size, mtime, dependable_ctime(joint_ctime(entries))
        version = self.evidence.source_version(
            name, *times, lambda: evidence_of_files(folder or ".", entries, self._hash_limit), name in self.seen
        )
        self.evidence.save()
        self.seen[name] = place
        return LargePlace(name, keys, [key for key in keys if sources[key].st_size > self._hash_limit], times, version)
