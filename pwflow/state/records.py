"""What the journal's values mean: the record of a task's last success, and of an attempt that has not finished.

A success is stored as two digests and a JSON object. The first digest covers all that makes the task fresh, and the
second the versions of its outputs, so that a run with nothing to do parses no JSON. Long input lists are stored in
chunks that tasks share.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from pwflow.remote.files.aside import remove
from pwflow.remote.files.stamps import digest, is_as_made, new_short_hasher
from pwflow.remote.wire.protocol import to_json
from pwflow.state.journal import ALIAS, CHECKPOINT, DIGESTS, DONE, LARGE, LOCATION, SHARED, STARTED, Journal

if TYPE_CHECKING:
    from typing_extensions import NotRequired

DIGEST = 16  # characters in each of the two digests
NEVER_FRESH = "-" * DIGEST  # in place of the first digest, for a task that is known to be stale
DISTURBED = "changed while it ran: "  # with an input's path, a key of `Success.settings` that makes the task stale
LEFT = -1  # the mtime of an output that was left in the result cache. Its `content` is its digest, however large.
COMPANIONS = "~"  # in an output's version, comes before a digest of the files that go with it
_CHUNK = 64
_version_of = attrgetter("version")

Input = list[Any]  # [path, size, mtime, version, ctime]; format 1 has no ctime


class Label:
    """The keys of `Success.settings` and of an action's parts. Those that end in a space or a dot take a name.

    These words are stored and hashed, so rewording one would rerun users' finished work. To change what a message
    says, change the explainer's text for the label.
    """

    CODE = "its code"
    ARGUMENTS = "its arguments"
    OBJECT = "its object"
    DECORATOR = "its decorator"
    CLASS = "the class "
    MODULE = "the module "
    FUNCTION = "the function "
    IMPORT = "the import "
    VALUE = "the value "
    TEXT = "the text of "  # follows ORDER in the key of a class's source, so that a record without that key stays valid
    ORDER = "the order of the keys in "
    PARAMS = "params"
    PARAM = "params."
    ENV = "env."
    SETUP = "its setup"
    REPLICAS = "its replicas"
    WILDCARD = "the wildcard "
    SHAPE = "the names of its inputs and outputs"
    SOFTWARE = "its software"
    PACKAGE_VERSIONS = "the versions of its packages"
    CONTAINER = "its container"
    IMAGE = "its image"
    WORKER_POOLS = "its worker_pool_specs"


class Output(NamedTuple):
    """One output, as its task left it."""

    path: str
    size: int
    mtime: int
    content: str  # a digest, or empty for a large file
    link: str  # where it leads, if it is a symbolic link
    version: str  # text that changes exactly when readers have to run again
    ours: bool  # True if a task made the file as it now is. No other file is ever deleted.
    ctime: int = 0

    @property
    def as_made(self) -> list[Any]:
        return [self.size, self.mtime, self.content, self.link]


class SharedProvenance(TypedDict, total=False):
    """What the tasks of one rule have in common in one run. Secrets are masked, here and in `Provenance`."""

    run: str  # this comes first, so that these values can be found without parsing the others
    pwflow: str  # its version
    workflow: str  # the path of the Workflowfile, or of the program
    targets: list[str]  # those that the run was asked for by name
    parameters: Any  # what `param` returned
    given: list[str]  # the names of those that were given a value
    rule: str
    place: str
    function: str
    source: str
    software: Any


class Provenance(TypedDict, total=False):
    """How a task was run, for people to read. It has no part in whether the task runs again."""

    shared: str  # a reference to its `SharedProvenance`
    ended: int
    command: str
    wildcards: dict[str, str]  # only for a Python action
    params: Any  # or a reference to them
    env: list[str]  # only the names
    setup: str
    cores: int
    keep: bool
    cached: bool
    accepted: int  # when -t last accepted the result
    was: list[Any]  # the task's `inputs`, `outputs` and `undeclared` as it ran, if the record has others by now


class Success(NamedTuple):
    """The record of a task's last successful attempt."""

    action: str  # a digest of the command or the Python function
    settings: dict[str, str]  # a digest for each other thing that the result depends on, by its `Label`
    inputs: list[Any]  # each an `Input`, or for a long list a reference to more of these; see `Records.load_inputs`
    outputs: list[Output]
    side_files: dict[str, Sequence[Any]]
    seconds: float | None
    host: str | None
    written: dict[str, str] = {}  # noqa: RUF012 (a default of a named tuple, never changed)
    """The undeclared files that the task wrote, each with the size and mtime that it left, or "log"."""
    undeclared: str | None = None
    """A reference to the undeclared files and variables that it read. Empty for none, and None in format 1."""
    how: Provenance | None = None
    """None for an adopted file, and in older records. It is stored first, since the last fields are read unparsed."""

    @staticmethod
    def parse(value: str) -> Success:
        fields = json.loads(value[2 * DIGEST :])
        how = fields.pop(0) if type(fields[0]) is dict else None
        fields[3] = [Output(*output) for output in fields[3]]
        return Success(*fields, how=how)  # type: ignore[misc]

    def how_as_run(self) -> Provenance:
        """The provenance for a record that takes other files than the task read or left."""
        return {"was": [self.inputs, self.outputs, self.undeclared], **(self.how or {})}

    @property
    def made_files(self) -> dict[str, Sequence[Any]]:
        """The only files that may be deleted, each with its stamp as it was made."""
        return {**{output.path: output.as_made for output in self.outputs if output.ours}, **self.side_files}

    def delete_files(self, only: Sequence[str] = ()) -> None:
        """Delete the files that the task made, or `only` these of them, except those that were altered since."""
        for path, made in self.made_files.items():
            if (path in only or not only) and is_as_made(path, made):
                remove(path)


class HandoverPart(TypedDict):
    """Where an attempt of a detached run is, and what it takes there."""

    worker: str  # the name of its worker's file
    host: str
    id: int
    cores: int  # as the scheduler counts them
    mem: int
    gpus: Sequence[str]


class Handover(HandoverPart):
    """What a later master needs in order to take over an attempt of a detached run."""

    number: int
    uses: Sequence[tuple[str, int]]
    basis: list[Any]  # the front end's own
    members: NotRequired[list[HandoverPart]]  # the rest of a multi-node task
    copies: NotRequired[list[HandoverPart]]


class Unfinished(NamedTuple):
    """The start record of an attempt. It stays until the task succeeds."""

    run: str
    host: str  # Empty for the master's machine. The hosts of speculative attempts have commas between them.
    outputs: Sequence[str]
    before: dict[str, list[int]]
    """The size and mtime of what lay at the outputs' paths before: that is not the attempt's doing."""
    private: list[str]
    state: str  # started; ended, when its processes are known to be gone; or cleared, when what it wrote is gone too
    sources: Sequence[Sequence[Any]] = ()
    """For an atomic attempt, the path and size of each input that it may have moved into a private folder."""
    attempts: Sequence[str] = ()
    """The attempt's lasting id, followed by those of its speculative copies or other members. See `lasting_id`."""
    handover: Handover | None = None

    @property
    def has_partial_outputs(self) -> bool:
        """Whether what lies at the outputs' paths may be half written."""
        return self.state != "cleared"


lasting_id = "{}.{}".format
"""From a run's id and an attempt's id in that run's log, makes an id that no attempt of any run shares."""


def digest_versions(outputs: list[Output]) -> str:
    hasher = new_short_hasher()
    hasher.update(" ".join(map(_version_of, outputs)).encode("utf-8", "surrogatepass"))
    return hasher.hexdigest()


class Records:
    """The journal's tables, read and written as records. A task goes by the path of its first output."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.done = journal.tables[DONE]
        self.started = journal.tables[STARTED]
        self.aliases = journal.tables[ALIAS]
        self._chunks: dict[tuple[str, ...], str] = {}

    def _name_in(self, table: dict[str, str], outputs: Sequence[str]) -> str | None:
        """A task's records are under its first output, but that may have been another when they were written."""
        for path in outputs:
            if path in table:
                return path
            if path in self.aliases and (name := json.loads(self.aliases[path])) in table:
                return str(name)
        return None

    def knows(self, path: str) -> bool:
        return path in self.done or path in self.started or path in self.aliases

    def success(self, outputs: Sequence[str]) -> Success | None:
        name = self._name_in(self.done, outputs)
        return None if name is None else Success.parse(self.done[name])

    def has_adopted(self, outputs: Sequence[str]) -> bool:
        """Whether any output on record for this task is one that the task did not make."""
        if "false" not in self.done.get(outputs[0], ""):  # this spares parsing nearly all records
            return False
        record = self.success(outputs)
        return record is not None and not all(output.ours for output in record.outputs)

    def is_left(self, name: str) -> bool:
        """Whether the outputs of this task were left in the result cache. Like temps, they are made when needed."""
        record = self.success([name]) if f",{LEFT}," in self.done.get(name, "") else None
        return record is not None and record.outputs[0].mtime == LEFT

    def seconds(self, name: str) -> float | None:
        """How long the task with this first output took, if that is on record."""
        value = self.done.get(name)
        return None if value is None else Success.parse(value).seconds

    def undeclared(self, name: str) -> str:
        """`Success.undeclared`, read without parsing the record."""
        value = self.done.get(name, "")
        return value[-DIGEST - 3 : -2] if value[-DIGEST - 4 : -DIGEST - 2] == '"#' else ""

    def has_undeclared_outputs(self) -> bool:
        """Whether any task is on record as reading, without declaring it, what another task makes."""
        return any(value.startswith('{"made"') for value in self.journal.tables[SHARED].values())

    def writers(self) -> dict[str, dict[str, str]]:
        """For each undeclared file that tasks have written, those tasks and what each left."""
        writers: dict[str, dict[str, str]] = {}
        for name, value in self.done.items():
            if value[: value.rfind(",")].endswith('"}'):
                for key, left in Success.parse(value).written.items():
                    writers.setdefault(key, {})[name] = left
        return writers

    def versions(self, name: str) -> str:
        return self.done[name][DIGEST : 2 * DIGEST]

    def put_success(self, state: str, success: Success) -> str:
        """`state` is the digest that proves the task fresh. Returns the digest of the outputs' versions."""
        versions = digest_versions(success.outputs)
        if len(success.outputs) > 1 or self.aliases:
            self._claim([output.path for output in success.outputs])
        fields = (success.how, *success[:-1]) if success.how else success[:-1]
        self.journal.put(DONE, success.outputs[0].path, state + versions + to_json(fields))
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
        """Make the first output the name of the task that has all of them."""
        self.journal.remove(ALIAS, outputs[0])
        name = to_json(outputs[0])
        for path in outputs[1:]:
            if self.aliases.get(path) != name:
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
        """Remove the start record of an attempt that never began."""
        self.journal.remove(STARTED, name)

    def forget(self, outputs: Sequence[str]) -> None:
        for path in outputs:
            for kind in (DONE, STARTED, ALIAS, CHECKPOINT, LOCATION, LARGE, DIGESTS):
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

    def store_inputs(self, keys: Sequence[str], describe: Callable[[str], Input]) -> str:
        """Store a list in shared chunks, and return one reference. `describe` must always say the same of a key."""
        chunks = [tuple(keys[start : start + _CHUNK]) for start in range(0, len(keys), _CHUNK)]
        for chunk in chunks:
            if chunk not in self._chunks:
                self._chunks[chunk] = self.share([describe(key) for key in chunk])
        return self._chunks[chunks[0]] if len(chunks) == 1 else self.share([self._chunks[chunk] for chunk in chunks])

    def load_inputs(self, stored: list[Any]) -> list[Input]:
        if stored and type(stored[0]) is str:
            return [entry for reference in stored for entry in self.load_inputs(self.shared(reference) or [])]
        return stored
