"""What a run knows of each file that tasks read: a size, an mtime, a version and a ctime, each found once.

A source is stamped here, before any reader starts. What a task made is known from that task's record, never from this
machine's view of the file, which may lag behind the host that wrote it.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, MutableMapping, Sequence
from itertools import filterfalse
from os.path import isdir
from time import time_ns
from typing import Any, NamedTuple

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.planning.lists import PerList, pieces_of
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.sources import times_in, token_of, token_of_made, token_of_source
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import parents_of, show_name
from pwflow.remote.files.stamps import (
    content_digest,
    digest,
    evidence_of,
    folder_of,
    same_time,
    stamp,
    stamp_directory,
    times_of,
    walk,
)
from pwflow.state.journal import LARGE
from pwflow.state.records import Input, Output, Records, Success

_SECOND = 1_000_000_000

State = tuple[int, int, str, int]
"""The size, mtime, version and ctime. Readers run again when the version changes."""
TO_BE_MADE: State = (0, 0, "?", 0)
ABSENT: State = (-1, 0, "", 0)


class StatCache:
    """The tokens that the digest test takes, and the states that records hold. A state may cost a read."""

    def __init__(self, plan: Plan, records: Records, hash_limit: int, tokens: MutableMapping[str, str]) -> None:
        self._plan = plan
        self._producers = plan.producers
        self._records = records
        self.hash_limit = hash_limit
        self.large = LargeFiles(records, hash_limit)
        self.tokens = tokens
        """For each key, text that changes whenever the file may have."""
        self.generation = 0
        """A number that rises whenever a token changes."""
        self.first_tokens: dict[str, str] = {}
        """For the sources that have changed during this run, the tokens that they had before."""
        self.fetched_at: dict[str, int] = {}
        """For outputs that came from staged hosts, the ctime here. Their records have that of the host's copy."""
        self._states: dict[str, State] = {}
        self.directories: set[str] = set()
        """The inputs that have turned out to be directories."""
        self.to_be_made: Collection[Task] = ()
        """In a preview, the tasks that would run."""
        self._long_tokens: PerList[str] = PerList()
        self._stored: PerList[str] = PerList()

    def is_source(self, key: str) -> bool:
        """Whether no record describes the file. That includes a file inside a directory output."""
        return self._made_as(key) is None

    def source_files(self) -> list[str]:
        """The keys of all sources that have a token, except directories."""
        others = self.directories.union(filter(self._made_as, filter(self._producers.get, self.tokens)))
        return list(filterfalse(others.__contains__, self.tokens) if others else self.tokens)

    def first_token(self, key: str) -> str | None:
        """The token that a source had when this run first looked at it. None for any other file."""
        return (self.first_tokens.get(key) or self.tokens.get(key)) if self.is_source(key) else None

    def _made_as(self, key: str) -> str | None:
        """The output whose record stands for this file, if any."""
        producer = self._producers.get(key)
        if producer is None:
            return None
        key = self._plan.aliases.get(key, key)
        if key in producer.makes:
            return key
        if key in self._plan.known.logs:
            return producer.name if producer in self.to_be_made else None
        # The file may not be there to look at.
        if producer.temps or producer in self.to_be_made or self._records.is_left(producer.name):
            return next(parent for parent in parents_of(key) if parent in producer.makes)
        return None

    def _awaits_writers(self, key: str) -> bool:
        """In a preview, whether a task that would run writes into this directory."""
        group = self._plan.directories.get(key) if self.to_be_made else None
        return group is not None and any(task in self.to_be_made for task in group.file_deps())

    def joint_token(self, reads: Sequence[str]) -> str:
        """One token for all of a task's inputs. Raises PwflowError for one that is gone."""
        if len(reads) < 2:
            return (self.tokens.get(reads[0]) or self._look(reads[0])) if reads else ""
        if len(reads) <= LONG_LIST:
            return "".join([self.tokens.get(key) or self._look(key) for key in reads])
        return "".join(self._long_tokens.each(reads, self._long_token))

    def _long_token(self, reads: Sequence[str]) -> str:
        tokens = self.tokens  # lists that differ in a few paths share the rest
        return digest("".join([tokens.get(key) or tokens.setdefault(key, self._look(key)) for key in reads]))

    def token_if_any(self, key: str) -> str:
        """The token of an undeclared file, or an empty string if it does not exist."""
        token = self.tokens.get(key)
        if token is not None:
            return token
        if producer := self._producers.get(key):
            if not (producer.name in self._records.done or producer in self.to_be_made):
                return ""
        if key not in self.directories and self.is_source(key) and isdir(key):
            return ""
        try:
            return self._look(key)
        except (PwflowError, OSError):
            return ""

    def _look(self, key: str) -> str:
        """The token of a path that planning has not stamped. A directory's writers are done by now."""
        made_as = self._made_as(key)
        producer = self._producers.get(key)
        if producer and made_as == key:
            return "\0?" if producer in self.to_be_made else token_of_made(key, self._records.versions(producer.name))
        if made_as:
            return f"\0{key}{self.tokens.get(made_as) or self._look(made_as)}"
        if self._awaits_writers(key):
            return "\0?"
        seen = times_of(key)
        if seen is None:
            maker = f", although {show_name(producer.name)}/ is built" if producer else " any more"
            raise PwflowError(f"its input {show_name(key)} does not exist{maker}")
        if isdir(key):
            self.directories.add(key)
        token = self.tokens[key] = (token_of if key in self.directories else token_of_source)(key, *seen)
        return token

    def state(self, key: str, recorded: Input | None = None) -> State:
        """Given what a reader has `recorded`, an untouched source need not be read."""
        state = self._states.get(key)
        if state is not None:
            return state
        if key in self._plan.known.url_tokens:
            return self._plan.known.urls.state(key)
        made_as = self._made_as(key)
        if made_as:
            if self._producers[key] in self.to_be_made:
                return TO_BE_MADE
            if made_as not in self._states:
                success = self._records.success([made_as])
                for output in success.outputs if success else ():
                    self._states[output.path] = output.size, output.mtime, output.version, output.ctime
            return self._states[made_as]
        if self._awaits_writers(key):
            return TO_BE_MADE
        size, mtime, ctime = times_in(self.tokens.get(key) or self._look(key))
        if ctime and not dependable_ctime(ctime):
            ctime, self.tokens[key] = 0, token_of(key, size, mtime, 0)
        if size > self.hash_limit:
            version = self.large.source_version(key, size, mtime, ctime)
        elif ctime and recorded and recorded[1:] == [size, mtime, recorded[3], ctime] and recorded[3].isalnum():
            version = recorded[3]
        elif key in self.directories:
            version = (stamp(key, self.hash_limit) or (0, 0, ""))[2]
        else:
            version = content_digest(key, size)
        return self._states.setdefault(key, (size, mtime, version or f"{size}:{mtime}", ctime))

    def state_if_any(self, key: str, recorded: Input | None = None) -> State:
        return self.state(key, recorded) if self.token_if_any(key) else ABSENT

    def note_changed(self, key: str, token: str) -> None:
        """A source has changed during the run. The readers that start from now on are recorded with what it now is."""
        self.first_tokens.setdefault(key, self.tokens.get(key, ""))
        self.tokens[key] = token
        self._states.pop(key, None)
        self.generation += 1

    def has_unread(self, reads: Sequence[str]) -> bool:
        """Whether finding the states of these files may take long."""
        if len(reads) > LONG_LIST:
            pieces = (piece for piece in pieces_of(reads) if piece not in self._stored)
            return any(key not in self._states and self.is_source(key) for piece in pieces for key in piece)
        for key in reads:
            if key not in self._states and self.is_source(key):
                if key not in self.tokens or times_in(self.tokens[key])[0] > self.hash_limit:
                    return True
        return False

    def read_sources(self, reads: Sequence[str]) -> None:
        """Find the states of the sources among these files now."""
        if len(reads) > LONG_LIST:
            reads = [key for piece in pieces_of(reads) if piece not in self._stored for key in piece]
        for key in reads:
            if key not in self._states and self.is_source(key):
                self.state(key)

    def stored_inputs(self, reads: Sequence[str]) -> list[Any]:
        """The inputs as a record holds them: one by one, or for a long list a reference for each piece."""
        if len(reads) <= LONG_LIST:
            return [[key, *self.state(key)] for key in reads]
        return self._stored.each(
            reads, lambda keys: self._records.store_inputs(keys, lambda key: [key, *self.state(key)])
        )

    def total_size(self, task: Task) -> int:
        return sum([self.state(key)[0] for key in task.reads[: len(task.input)]])

    def take_made_from(self, other: StatCache) -> None:
        """Learn what tasks have made in this run. An output that is stale but kept may have no record to tell it."""
        for key in filter(other._made_as, other._states.keys() & other.tokens.keys()):
            self._states[key], self.tokens[key] = other._states[key], other.tokens[key]

    def store(self, state: str, success: Success) -> None:
        """Write a success to the journal, with the evidence gathered so far, and tell readers of its outputs."""
        if self.large.unsaved:
            self.large.save()
        versions = self._records.put_success(state, success)
        self.generation += 1
        for output in success.outputs:  # what is not known yet is read from the record, if any task reads the file
            if output.path in self._states or output.path in self.tokens:
                return self.note_made(success.outputs, versions)

    def note_made(self, outputs: list[Output], versions: str) -> None:
        self.generation += 1
        for output in outputs:
            self.tokens[output.path] = f"\0{output.path}\0{versions}"  # as `token_of_made` gives it
            self._states[output.path] = output.size, output.mtime, output.version, output.ctime

    def has_same_content(self, made: Output, mtime: int) -> bool:
        """Whether an output that has kept its size, and now has this mtime, still holds what its task wrote."""
        if not made.content:
            return self.large.is_unaltered(made.path, made.size, mtime, made.mtime)
        content = (stamp(made.path, made.size) or (0, 0, ""))[2]
        return content == made.content if content else mtime == made.mtime  # it may have been made unreadable

    def has_changed(self, recorded: Input, state: State) -> bool:
        """Whether a reader that recorded this of an input has to run again."""
        key, size, mtime, version = recorded[:4]
        if version == state[2]:
            return False
        if not self.is_source(key):  # format 1 took a link to an output for a source
            return not (key in self._plan.aliases and len(recorded) == 4 and (size, mtime) == state[:2])
        if len(recorded) == 4 and key in self.directories:
            if is_as_in_format_1(key, size, mtime, version if version.isalnum() else ""):
                return False
        # A version of another kind means that `hash_limit` has changed, or that a task once made this source.
        is_other_kind = version.isalnum() != state[2].isalnum() or "-" in version
        return not (is_other_kind and (size, mtime) == state[:2] and state[2].count(":") < 2)


def is_as_in_format_1(directory: str, size: int, mtime: int, content: str) -> bool:
    """Compare a directory with a record of format 1, whose stamps covered other files than today's do."""
    try:
        found = stamp_directory(directory, walk(directory, as_format_1=True), size if content else -1)
    except OSError:
        return False
    return found[0] == size and (found[2] == content if content else same_time(found[1], mtime))


def dependable_ctime(ctime: int) -> int:
    """The ctime, or 0 if it is in whole seconds and so recent that another edit could still be given the same one."""
    return 0 if not ctime % _SECOND and abs(time_ns() - ctime) < 3 * _SECOND else ctime


def ctime_shows_edit(
    path: str, old: int, new: int, *, is_excused: bool, is_replaced: bool = False, may_be_renamed: bool = False
) -> bool:
    """Whether a file that has its old size and mtime, and these two ctimes, was edited and had its mtime put back.

    A moved ctime counts as an edit unless something else explains it. The caller knows of a new mode, owner or hard
    link, and passes `is_excused`. The folder tells of a `chmod -R`, and of a rename inside it; but a rename is also how
    a backup is put back, so it explains only a file that `may_be_renamed`. Nothing in the folder explains a new inode.
    """
    if is_excused or old in (0, new):
        return False
    try:
        folder = os.stat(path if isdir(path) else folder_of(path))
    except OSError:
        return True
    if folder.st_ctime_ns == folder.st_mtime_ns:
        return not (may_be_renamed and folder.st_ctime_ns == new)
    # A copy gives a folder its times just after its files, which explains nothing that happens later.
    return is_replaced or folder.st_ctime_ns - old <= max(0, new - folder.st_ctime_ns)


class Evidence(NamedTuple):
    """One large file's entry in the journal. The middle four fields are as `evidence_of` gives them."""

    size: str
    mtime: str
    ctime: str
    place: str
    attributes: str
    sample: str
    edit: str
    """The ctime of the last edit that kept the size and mtime, or 0. It is part of a source's version."""


class LargeFiles:
    """Finds edits to files over `hash_limit` that keep their size, from the evidence that the journal holds."""

    def __init__(self, records: Records, hash_limit: int) -> None:
        self._journal = records.journal
        self._hash_limit = hash_limit
        self.unsaved: dict[str, Evidence] = {}
        """Files are examined on threads, which must not write to the journal."""
        self.excuses_ctime: Callable[[str], bool] = lambda key: False
        """Whether a file's ctime may have moved because a task of this run linked to it or set its mode."""

    def save(self) -> None:
        while self.unsaved:
            key, known = self.unsaved.popitem()
            self._journal.put(LARGE, key, " ".join(known))

    def _known(self, key: str) -> Evidence | None:
        fields = self._journal.tables[LARGE].get(key, "").split()
        return self.unsaved.get(key) or (Evidence(*fields) if fields else None)

    def _examine(self, key: str, size: int, mtime: int) -> Evidence | None:
        return _entry(size, mtime, evidence_of(key, self._hash_limit))

    def source_version(
        self, key: str, size: int, mtime: int, ctime: int, look: Callable[[], str] | None = None, is_read: bool = False
    ) -> str:
        """`look` stands in for `evidence_of`. For a file that `is_read` now, an edit counts even if it was put back."""
        before = self._known(key)
        if before and (before.size, before.mtime) != (str(size), str(mtime)):
            before = None
        now = before
        if not before or before.ctime != str(ctime):
            now = _entry(size, mtime, look() if look else evidence_of(key, self._hash_limit))
        if now and now is not before:
            if before:
                when = str(max(ctime, int(now.ctime)))  # a link may be newer than its file
                now = now._replace(edit=when if self._was_edited(key, before, now, is_read) else before.edit)
            self.unsaved[key] = now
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
            self.unsaved[key] = now
        return is_same

    def note(self, key: str, size: int, mtime: int, evidence: str | None = None) -> bool | None:
        """Keep the evidence of a new output. Returns whether its sample is as before, or None if there was none."""
        before = self._known(key)
        now = self._examine(key, size, mtime) if evidence is None else _entry(size, mtime, evidence)
        if now is None:
            return None
        self.unsaved[key] = now
        return before.sample == now.sample if before and _are_comparable(before, now) else None

    def _was_edited(self, key: str, before: Evidence, now: Evidence, is_read: bool = False) -> bool:
        """Whether a file that has its old size and mtime has other content."""
        if _are_comparable(before, now) and (before.sample != now.sample or (_is_whole(now) and not is_read)):
            return before.sample != now.sample
        # The edit may lie outside the sample. Its trace is another file in the same folder, as `sed -i` leaves one,
        if before.place != now.place:
            return before.place.split("/")[0] == now.place.split("/")[0] and before.attributes == now.attributes
        # or a new ctime that nothing else explains.
        is_excused = self.excuses_ctime(key) or before.attributes != now.attributes
        return ctime_shows_edit(key, int(before.ctime), int(now.ctime), is_excused=is_excused, may_be_renamed=True)


def _entry(size: int, mtime: int, evidence: str) -> Evidence | None:
    fields = evidence.split()
    return Evidence._make([str(size), str(mtime), *fields, "0"]) if len(fields) == 4 and fields[0].isdigit() else None


def _is_whole(known: Evidence) -> bool:
    return known.sample.startswith("w")


def _are_comparable(one: Evidence, other: Evidence) -> bool:
    """Samples that were taken under different values of `hash_limit` cover different parts."""
    return one.sample.partition(":")[0][1:] == other.sample.partition(":")[0][1:]
