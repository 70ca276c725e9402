"""Whether an output still holds what its task left there, and what its record should say of it now."""

from __future__ import annotations

from os.path import isdir
from typing import TYPE_CHECKING

from pwflow.remote.stamps import link_target, stamp
from pwflow.store.records import Output
from pwflow.workflow.reruns.large_files import LargeFiles
from pwflow.workflow.reruns.times import dependable_ctime

if TYPE_CHECKING:
    from pwflow.remote.stamps import Times


class Alterations:
    def __init__(self, large: LargeFiles, hash_limit: int) -> None:
        self._large = large
        self._hash_limit = hash_limit

    def renewed(self, made: Output, seen: Times, is_format_1: bool) -> Output | None:
        """The record of an unaltered output, with its present times. None if its content is another."""
        size, mtime, ctime = seen
        if seen == (made.size, made.mtime, made.ctime):
            return made
        if size == made.size and self._has_same_content(made, mtime):
            return made._replace(mtime=mtime, ctime=dependable_ctime(ctime))
        if is_format_1 and isdir(made.path):
            from pwflow.workflow.reruns.format_1 import is_directory_unchanged

            if is_directory_unchanged(made.path, made.size, made.mtime, made.content):
                return self.as_found(made.path, made, seen)._replace(version=made.version, ours=made.ours)
        return None

    def _has_same_content(self, made: Output, mtime: int) -> bool:
        if not made.content:
            return self._large.is_unaltered(made.path, made.size, mtime, made.mtime)
        content = (stamp(made.path, made.size) or (0, 0, ""))[2]
        return content == made.content if content else mtime == made.mtime  # it may have been made unreadable

    def as_found(self, key: str, made: Output | None, seen: Times) -> Output:
        """The record of a file that is taken as it is: adopted, accepted by -t, or changed behind its link."""
        size, mtime, content = stamp(key, self._hash_limit) or (*seen[:2], "")
        link = link_target(key)
        version = content or f"{size}:{mtime}"
        if not content:
            self._large.note(key, size, mtime)
            if made and (made.size, made.mtime) == (size, mtime):
                version += f":{seen[2]}"
        ours = bool(made and made.ours and link and link == made.link)
        return Output(key, size, mtime, content, link, version, ours, dependable_ctime(seen[2]))
