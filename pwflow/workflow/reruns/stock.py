"""What a run knows of each file that tasks read: a size, an mtime, a version and a ctime, each found once.

A source is stamped here, before any reader starts. What a task made is known from that task's record, never from this
machine's view of the file, which may lag behind the host that wrote it.
"""

from __future__ import annotations

from collections.abc import Collection, MutableMapping
from os.path import isdir
from typing import Any

from pwflow.errors import PwflowError
from pwflow.graph.paths import parents_of, show_name
from pwflow.remote.stamps import content_digest, digest, stamp, times_of
from pwflow.store.records import Input, Output, Records
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.planning.tokens import times_in, token_of, token_of_made
from pwflow.workflow.reruns.large_files import LargeFiles
from pwflow.workflow.reruns.times import dependable_ctime

State = tuple[int, int, str, int]
"""The size, mtime, version and ctime. Readers run again when the version changes."""
TO_BE_MADE: State = (0, 0, "?", 0)
ABSENT: State = (-1, 0, "", 0)


class Stock:
    def __init__(self, plan: Plan, records: Records, hash_limit: int, tokens: MutableMapping[str, str]) -> None:
        self._plan = plan
        self._producers = plan.producers
        self._records = records
        self._hash_limit = hash_limit
        self.large = LargeFiles(records, hash_limit)
        self.tokens = tokens
        """For each key, text that changes whenever the file may have."""
        self.generation = 0
        """Rises whenever a token changes."""
        self.first_tokens: dict[str, str] = {}
        """For the sources that have changed during this run, the tokens that they had before."""
        self._states: dict[str, State] = {}
        self.directories: set[str] = set()
        self.to_be_made: Collection[Task] = ()
        """In a preview, the tasks that would run."""
        # By the id of a long list, which is kept beside the value so that the id stays its own.
        self._long_tokens: dict[int, tuple[object, str]] = {}
        self._long_lists: dict[int, tuple[object, list[Any]]] = {}

    def is_source(self, key: str) -> bool:
        """Also true of a file inside a directory output, which has no record of its own."""
        return self._made_as(key) is None

    def _made_as(self, key: str) -> str | None:
        producer = self._producers.get(key)
        if producer is None:
            return None
        key = self._plan.aliases.get(key, key)
        if key in producer.makes:
            return key
        if producer.is_temp or producer in self.to_be_made:  # it may not be there to look at
            return next(parent for parent in parents_of(key) if parent in producer.makes)
        return None

    def _awaits_writers(self, key: str) -> bool:
        """In a preview, whether a task that would run writes into this directory."""
        group = self._plan.directories.get(key) if self.to_be_made else None
        return group is not None and any(task in self.to_be_made for task in group.file_deps())

    def joint_token(self, reads: tuple[str, ...]) -> str:
        if len(reads) < 2:
            return (self.tokens.get(reads[0]) or self._look(reads[0])) if reads else ""
        if len(reads) <= LONG_LIST:
            return "".join([self.tokens.get(key) or self._look(key) for key in reads])
        if id(reads) not in self._long_tokens:
            tokens = self.tokens  # lists that differ in a few paths share the rest
            text = "".join([tokens.get(key) or tokens.setdefault(key, self._look(key)) for key in reads])
            self._long_tokens[id(reads)] = reads, digest(text)
        return self._long_tokens[id(reads)][1]

    def token_if_any(self, key: str) -> str:
        """For a file that no task has declared as an input, and that need not exist. Empty if it does not."""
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
        """For what is not a plain source. The tasks before its reader are done, so a directory can be stamped."""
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
        token = self.tokens[key] = token_of(key, *seen)
        return token

    def state(self, key: str, recorded: Input | None = None) -> State:
        """With what a reader has recorded, an untouched source need not be read."""
        state = self._states.get(key)
        if state is not None:
            return state
        made_as = self._made_as(key)
        if made_as:
            if self._producers[key] in self.to_be_made:
                return TO_BE_MADE
            if made_as not in self._states:
                success = self._records.success([made_as])
                self._note(success.outputs if success else [])
            return self._states[made_as]
        if self._awaits_writers(key):
            return TO_BE_MADE
        size, mtime, ctime = times_in(self.tokens.get(key) or self._look(key))
        if ctime and not dependable_ctime(ctime):
            ctime, self.tokens[key] = 0, token_of(key, size, mtime, 0)
        if size > self._hash_limit:
            version = self.large.source_version(key, size, mtime, ctime)
        elif ctime and recorded and recorded[1:] == [size, mtime, recorded[3], ctime] and recorded[3].isalnum():
            version = recorded[3]
        elif key in self.directories:
            version = (stamp(key, self._hash_limit) or (0, 0, ""))[2]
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

    def has_unread(self, reads: tuple[str, ...]) -> bool:
        """Whether finding their states may take long."""
        if len(reads) > LONG_LIST:
            return id(reads) not in self._long_lists and any(k not in self._states and self.is_source(k) for k in reads)
        for key in reads:
            if key not in self._states and self.is_source(key):
                if key not in self.tokens or times_in(self.tokens[key])[0] > self._hash_limit:
                    return True
        return False

    def read_sources(self, reads: tuple[str, ...]) -> None:
        """Call before a task starts, so that an edit made while it runs cannot pass for what it read."""
        if id(reads) not in self._long_lists:
            for key in reads:
                if key not in self._states and self.is_source(key):
                    self.state(key)

    def stored_inputs(self, reads: tuple[str, ...]) -> list[Any]:
        """The inputs as a record holds them."""
        if len(reads) <= LONG_LIST:
            return [[key, *self.state(key)] for key in reads]
        if id(reads) not in self._long_lists:
            self._long_lists[id(reads)] = reads, self._records.store_inputs(reads, lambda key: [key, *self.state(key)])
        return self._long_lists[id(reads)][1]

    def total_size(self, task: Task) -> int:
        return sum([self.state(key)[0] for key in task.reads[: len(task.input)]])

    def take_made_from(self, other: Stock) -> None:
        """Learn what tasks have made in this run. An output that is stale but kept may have no record to tell it."""
        for key, state in other._states.items():
            if key in other.tokens and not other.is_source(key):
                self._states[key], self.tokens[key] = state, other.tokens[key]

    def note_made(self, outputs: list[Output], versions: str) -> None:
        self._note(outputs)
        self.generation += 1
        for output in outputs:
            self.tokens[output.path] = token_of_made(output.path, versions)

    def _note(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._states[output.path] = output.size, output.mtime, output.version, output.ctime

    def has_changed(self, recorded: Input, state: State) -> bool:
        """Whether a reader that recorded this of an input has to run again."""
        key, size, mtime, version = recorded[:4]
        if version == state[2]:
            return False
        if not self.is_source(key):  # format 1 took a link to an output for a source
            return not (key in self._plan.aliases and len(recorded) == 4 and (size, mtime) == state[:2])
        if len(recorded) == 4 and key in self.directories and _is_as_in_format_1(key, size, mtime, version):
            return False
        # A version of another kind means that `hash_limit` has changed, or that a task once made this source.
        is_other_kind = version.isalnum() != state[2].isalnum() or "-" in version
        return not (is_other_kind and (size, mtime) == state[:2] and state[2].count(":") < 2)


def _is_as_in_format_1(key: str, size: int, mtime: int, version: str) -> bool:
    from pwflow.workflow.reruns.format_1 import is_directory_unchanged

    return is_directory_unchanged(key, size, mtime, version if version.isalnum() else "")
