"""Finds edits to files over `hash_limit` that keep their size, from the evidence that the journal holds for each."""

from __future__ import annotations

import os
from typing import NamedTuple

from pwflow.remote.evidence import evidence_of, folder_of
from pwflow.remote.stamps import same_time
from pwflow.store.journal import LARGE
from pwflow.store.records import Records


class Known(NamedTuple):
    """One file's entry in the journal. The middle four fields are its evidence, as `evidence_of` gives it."""

    size: str
    mtime: str
    ctime: str
    place: str
    attributes: str
    sample: str
    edit: str
    """The ctime of the last edit that kept the size and mtime, or 0. It is part of a source's version."""


class LargeFiles:
    def __init__(self, records: Records, hash_limit: int) -> None:
        self._journal = records.journal
        self._hash_limit = hash_limit
        self._unsaved: dict[str, Known] = {}
        """Files are examined on threads, which must not write to the journal."""
        self.trusts_ctime = True
        """False while a ctime may have moved because a task of this run linked to the file or set its mode."""

    def save(self) -> None:
        while self._unsaved:
            key, known = self._unsaved.popitem()
            self._journal.put(LARGE, key, " ".join(known))

    def _known(self, key: str) -> Known | None:
        fields = self._journal.tables[LARGE].get(key, "").split()
        return self._unsaved.get(key) or (Known(*fields) if fields else None)

    def _examine(self, key: str, size: int, mtime: int) -> Known | None:
        return _entry(size, mtime, evidence_of(key, self._hash_limit))

    def source_version(self, key: str, size: int, mtime: int, ctime: int) -> str:
        before = self._known(key)
        if before and (before.size, before.mtime) != (str(size), str(mtime)):
            before = None
        now = before if before and before.ctime == str(ctime) else self._examine(key, size, mtime)
        if now and now is not before:
            if before:
                now = now._replace(edit=now.ctime if self._was_edited(key, before, now) else before.edit)
            self._unsaved[key] = now
        return f"{size}:{mtime}" + (f":{now.edit}" if now and now.edit != "0" else "")

    def is_unaltered(self, key: str, size: int, mtime: int, made_at: int) -> bool:
        """Whether an output that has kept its size still holds what its task wrote, with the mtime `made_at`."""
        before, now = self._known(key), self._examine(key, size, mtime)
        has_its_time = same_time(made_at, mtime)
        if before is None or now is None or before.size != now.size or not same_time(int(before.mtime), made_at):
            is_same = has_its_time
        elif has_its_time:
            is_same = not self._was_edited(key, before, now)
        else:  # only a copy of its whole folder, as by `cp -r`, can explain the new mtime without reading all of it
            is_copy = before.place.split("/")[0] != now.place.split("/")[0]
            is_same = before.sample == now.sample and (is_copy or _is_whole(now))
        if is_same and now:
            self._unsaved[key] = now
        return is_same

    def note(self, key: str, size: int, mtime: int, evidence: str | None = None) -> bool | None:
        """Keep the evidence of a new output. Returns whether its sample is as before, or None if there was none."""
        before = self._known(key)
        now = self._examine(key, size, mtime) if evidence is None else _entry(size, mtime, evidence)
        if now is None:
            return None
        self._unsaved[key] = now
        return before.sample == now.sample if before and _are_comparable(before, now) else None

    def _was_edited(self, key: str, before: Known, now: Known) -> bool:
        """For a file with its old size and mtime."""
        if _are_comparable(before, now) and (before.sample != now.sample or _is_whole(now)):
            return before.sample != now.sample
        # The edit may lie outside the sample. Its trace is another file in the same folder, as `sed -i` leaves one,
        if before.place != now.place:
            return before.place.split("/")[0] == now.place.split("/")[0] and before.attributes == now.attributes
        # or a new ctime that nothing else explains.
        if not self.trusts_ctime or before.ctime == now.ctime or before.attributes != now.attributes:
            return False
        return not is_explained_by_folder(key, int(before.ctime), int(now.ctime))


def is_explained_by_folder(path: str, old_ctime: int, new_ctime: int) -> bool:
    """Whether the file's folder shows why its ctime moved: it was renamed there, or met by a `chmod -R`."""
    try:
        folder = os.stat(path if os.path.isdir(path) else folder_of(path))
    except OSError:
        return False
    if folder.st_ctime_ns == folder.st_mtime_ns:
        return folder.st_ctime_ns == new_ctime
    return folder.st_ctime_ns > old_ctime


def _entry(size: int, mtime: int, evidence: str) -> Known | None:
    fields = evidence.split()
    return Known._make([str(size), str(mtime), *fields, "0"]) if len(fields) == 4 and fields[0].isdigit() else None


def _is_whole(known: Known) -> bool:
    return known.sample.startswith("w")


def _are_comparable(one: Known, other: Known) -> bool:
    """Samples that were taken under different values of `hash_limit` cover different parts."""
    return one.sample.partition(":")[0][1:] == other.sample.partition(":")[0][1:]
