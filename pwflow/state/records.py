"""What the journal's values mean: the record of a task's last success, and of an attempt that has not finished.

A success is stored as two digests and a JSON object. The first digest covers all that makes the task fresh, and the
second the versions of its outputs, so that a run with nothing to do parses no JSON. Long input lists are stored in
chunks that tasks share.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from pwflow.remote.files.stamps import digest
from pwflow.remote.wire.protocol import to_json
from pwflow.state.journal import ALIAS, CHECKPOINT, DONE, LARGE, LOCATION, SHARED, STARTED, Journal

DIGEST = 16
"""Characters in each of the two digests."""
NEVER_FRESH = "-" * DIGEST
"""In place of the first digest, for a task that is known to be stale."""
DISTURBED = "changed while it ran: "
"""With an input's path, a key of `Success.settings` that makes the task stale."""
_CHUNK = 64

Input = list[Any]
"""[path, size, mtime, version, ctime]; format 1 has no ctime."""
NOTHING_UNDECLARED = ',""]'
"""How a success ends that refers to no undeclared inputs."""


class Output(NamedTuple):
    path: str
    size: int
    mtime: int
    content: str
    link: str
    version: str
    """Changes exactly when readers have to run again."""
    ours: bool
    """A task made it, as it now is. Nothing else is ever deleted."""
    ctime: int = 0

    @property
    def as_made(self) -> list[Any]:
        return [self.size, self.mtime, self.content, self.link]


class Success(NamedTuple):
    action: str
    settings: dict[str, str]
    """A digest for each other thing that the result depends on, by its name in messages."""
    inputs: list[Any]
    """As stored; see `Records.store_inputs`."""
    outputs: list[Output]
    side_files: dict[str, list[Any]]
    seconds: float | None
    host: str | None
    written: Sequence[str] = ()
    """The undeclared files that the task wrote, such as a log."""
    undeclared: str | None = None
    """A reference to the undeclared files and variables that it read. Empty for none, and None in format 1."""

    @property
    def made_files(self) -> dict[str, list[Any]]:
        """The only files that may be deleted, each with its stamp as it was made."""
        return {output.path: output.as_made for output in self.outputs if output.ours} | self.side_files


class Unfinished(NamedTuple):
    run: str
    host: str
    """Empty for the master's machine. Those of a race have commas between them."""
    outputs: Sequence[str]
    before: dict[str, list[int]]
    """The size and mtime of what lay at the outputs' paths before: that is not the attempt's doing."""
    private: list[str]
    state: str
    """started; ended, when its processes are known to be gone; or cleared, when what it wrote is gone too."""
    sources: Sequence[Sequence[Any]] = ()
    """For an atomic attempt, the path and size of each input that it may have moved into a private folder."""

    @property
    def has_partial_outputs(self) -> bool:
        """What lies at the outputs' paths may be half written."""
        return self.state != "cleared"


def digest_versions(outputs: list[Output]) -> str:
    return digest(" ".join([output.version for output in outputs]))


class Records:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.done = journal.tables[DONE]
        self.started = journal.tables[STARTED]
        self._aliases = journal.tables[ALIAS]
        self._chunks: dict[tuple[str, ...], str] = {}

    def _name_in(self, table: dict[str, str], outputs: Sequence[str]) -> str | None:
        """A task's records are under its first output, but that may have been another when they were written."""
        for path in outputs:
            if path in table:
                return path
            if path in self._aliases and (name := json.loads(self._aliases[path])) in table:
                return str(name)
        return None

    def knows(self, path: str) -> bool:
        return path in self.done or path in self.started or path in self._aliases

    def success(self, outputs: Sequence[str]) -> Success | None:
        name = self._name_in(self.done, outputs)
        if name is None:
            return None
        action, settings, inputs, made, *rest = json.loads(self.done[name][2 * DIGEST :])
        return Success(action, settings, inputs, [Output(*output) for output in made], *rest)

    def seconds(self, name: str) -> float | None:
        """How long the task with this first output took, if that is on record."""
        value = self.done.get(name)
        return None if value is None else Success(*json.loads(value[2 * DIGEST :])).seconds

    def all_seconds(self) -> Iterator[float]:
        """How long each recorded success took."""
        return (self.seconds(name) or 0.0 for name in self.done)

    def undeclared(self, name: str) -> str:
        """`Success.undeclared`, read without parsing the record."""
        value = self.done.get(name, "")
        return value[-DIGEST - 3 : -2] if value[-DIGEST - 4 : -DIGEST - 2] == '"#' else ""

    def has_undeclared_outputs(self) -> bool:
        """Whether any task is on record as reading, without declaring it, what another task makes."""
        return any(value.startswith('{"made"') for value in self.journal.tables[SHARED].values())

    def writers(self) -> dict[str, list[str]]:
        """For each undeclared file that tasks have written, those tasks."""
        writers: dict[str, list[str]] = {}
        for name, value in self.done.items():
            if value[: value.rfind(",")].endswith('"]'):
                for key in Success(*json.loads(value[2 * DIGEST :])).written:
                    writers.setdefault(key, []).append(name)
        return writers

    def versions(self, name: str) -> str:
        return self.done[name][DIGEST : 2 * DIGEST]

    def put_success(self, quick: str, success: Success) -> str:
        """Returns the digest of the outputs' versions."""
        versions = digest_versions(success.outputs)
        if len(success.outputs) > 1 or self._aliases:
            self._claim([output.path for output in success.outputs])
        self.journal.put(DONE, success.outputs[0].path, quick + versions + to_json(success))
        return versions

    def unfinished(self, outputs: Sequence[str]) -> Unfinished | None:
        name = self._name_in(self.started, outputs)
        return None if name is None else Unfinished(*json.loads(self.started[name]))

    def all_unfinished(self) -> list[Unfinished]:
        return [Unfinished(*json.loads(value)) for value in self.started.values()]

    def put_unfinished(self, attempt: Unfinished) -> None:
        self.journal.put(STARTED, attempt.outputs[0], to_json(attempt))
        if len(attempt.outputs) > 1:
            self._claim(attempt.outputs)

    def _claim(self, outputs: Sequence[str]) -> None:
        self.journal.remove(ALIAS, outputs[0])
        name = to_json(outputs[0])
        for path in outputs[1:]:
            if self._aliases.get(path) != name:
                self.journal.put(ALIAS, path, name)
                self.journal.remove(DONE, path)
                self.journal.remove(STARTED, path)

    def checkpoint(self, name: str) -> tuple[str, bool]:
        """A digest of what the task's checkpoint follows from, if any, and whether the task made that file."""
        basis, _, origin = self.journal.tables[CHECKPOINT].get(name, "").partition(" ")
        return basis, origin == "ours"

    def put_checkpoint(self, name: str, basis: str, ours: bool) -> None:
        self.journal.put(CHECKPOINT, name, basis + (" ours" if ours else " found"))

    def withdraw(self, name: str) -> None:
        self.journal.remove(STARTED, name)

    def forget(self, outputs: Sequence[str]) -> None:
        for path in outputs:
            for kind in (DONE, STARTED, ALIAS, CHECKPOINT, LOCATION, LARGE):
                self.journal.remove(kind, path)

    def share(self, value: object, key: str | None = None) -> str:
        """Store a value once, however many records refer to it, and return the reference."""
        text = to_json(value)
        key = key or digest(text)
        if key not in self.journal.tables[SHARED]:
            self.journal.put(SHARED, key, text)
        return "#" + key

    def shared(self, reference: str) -> Any:
        return json.loads(self.journal.tables[SHARED].get(reference[1:], "null"))

    def store_inputs(self, keys: tuple[str, ...], describe: Callable[[str], Input]) -> list[Any]:
        """For a long list. `describe` must say the same of a key for as long as these records are open."""
        chunks = [keys[start : start + _CHUNK] for start in range(0, len(keys), _CHUNK)]
        for chunk in chunks:
            if chunk not in self._chunks:
                self._chunks[chunk] = self.share([describe(key) for key in chunk])
        return [self._chunks[chunk] for chunk in chunks]

    def load_inputs(self, stored: list[Any]) -> list[Input]:
        if stored and type(stored[0]) is str:
            return [entry for reference in stored for entry in self.shared(reference) or ()]
        return stored
