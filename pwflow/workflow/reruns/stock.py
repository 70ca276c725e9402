"""What a run knows of each file that tasks read: a size, an mtime and a version, each found once.

A source is stamped here, before any reader starts. What a task made is known from that task's record, never from this
machine's view of the file, which may lag behind the host that wrote it.
"""

from __future__ import annotations

from collections.abc import Collection, MutableMapping
from typing import Any

from pwflow.errors import PwflowError
from pwflow.graph.paths import parents_of, show_name
from pwflow.remote.stamps import content_digest, digest, stamp
from pwflow.store.records import Input, Output, Records
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.planning.tokens import size_and_mtime, token_of, token_of_made

State = tuple[int, int, str]
TO_BE_MADE: State = (0, 0, "?")


def version_of(size: int, mtime: int, content: str) -> str:
    return content or f"{size}:{mtime}"


class Stock:
    def __init__(self, plan: Plan, records: Records, hash_limit: int, tokens: MutableMapping[str, str]) -> None:
        self._producers = plan.producers
        self._records = records
        self._hash_limit = hash_limit
        self.tokens = tokens
        """For each key, text that changes whenever the file may have."""
        self._states: dict[str, State] = {}
        self._directories: set[str] = set()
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
        if key in producer.makes:
            return key
        if producer.is_temp or producer in self.to_be_made:  # it may not be there to look at
            return next(parent for parent in parents_of(key) if parent in producer.makes)
        return None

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

    def _look(self, key: str) -> str:
        """For what is not a plain source. The tasks before its reader are done, so a directory can be stamped."""
        made_as = self._made_as(key)
        producer = self._producers.get(key)
        if producer and made_as == key:
            return "\0?" if producer in self.to_be_made else token_of_made(key, self._records.versions(producer.name))
        if made_as:
            return f"\0{key}{self.tokens.get(made_as) or self._look(made_as)}"
        seen = stamp(key, -1)
        if seen is None:
            maker = f", although {show_name(producer.name)}/ is built" if producer else " any more"
            raise PwflowError(f"its input {show_name(key)} does not exist{maker}")
        self._directories.add(key)
        token = self.tokens[key] = token_of(key, *seen[:2])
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
        size, mtime = size_and_mtime(self.tokens.get(key) or self._look(key))
        if recorded and recorded[1] == size and recorded[2] == mtime:
            version = recorded[3]
        elif size > self._hash_limit:
            version = version_of(size, mtime, "")
        elif key in self._directories:
            version = version_of(size, mtime, (stamp(key, self._hash_limit) or (0, 0, ""))[2])
        else:
            version = version_of(size, mtime, content_digest(key, size))
        return self._states.setdefault(key, (size, mtime, version))

    def has_unread(self, reads: tuple[str, ...]) -> bool:
        """Whether finding their states may take long."""
        if len(reads) > LONG_LIST:
            return id(reads) not in self._long_lists and any(k not in self._states and self.is_source(k) for k in reads)
        return any(key not in self.tokens and self.is_source(key) for key in reads)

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

    def note_made(self, outputs: list[Output], versions: str) -> None:
        self._note(outputs)
        for output in outputs:
            self.tokens[output.path] = token_of_made(output.path, versions)

    def _note(self, outputs: list[Output]) -> None:
        for output in outputs:
            self._states[output.path] = output.size, output.mtime, output.version
