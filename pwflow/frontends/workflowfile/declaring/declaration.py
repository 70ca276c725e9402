"""What `file`, `rule`, `task`, `later` and `optional` return, and how their arguments are read.

Whatever a user gives as inputs becomes a flat tuple of entries. An entry is a path or a task's name, a named task's
declaration, a `Later`, or an `Optional` of one entry. In a rule it may also be a `Pattern` or a function of the
wildcards. A mistake in an argument raises ValueError.
"""

from __future__ import annotations

import os
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from types import CodeType
from typing import Any

from pwflow.errors import Place, PwflowError, show_place, suggest
from pwflow.model.paths import with_home
from pwflow.model.resources import CORE, OTHER_TOOLS_NAMES, READERS, read_property
from pwflow.remote.patterns import Pattern
from pwflow.remote.view import Paths, Values

Action = str | Callable[..., object]
Entries = tuple[Any, ...]
Spans = dict[str, list[int]]
"""For paths that were given as a dict, each name's place among the entries: [index], or [start, stop] for a list."""
LONG_LIST = 16
"""The work on a list with more entries than this is shared by all the tasks that read it."""

COMPUTABLE = ("cores", "mem", "gpus", "time", "timeout")
"""The properties that may be a function of `t`."""
_FILE_PROPERTIES = ("temp", "keep", "atomic")


class Properties:
    """A declaration's keyword arguments, checked. An instance holds only those that were given."""

    params: Any = None
    needs: Any = ()
    after: Any = ()
    cores: Any = CORE
    mem: Any = 0
    gpus: Any = 0
    time: Any = None
    timeout: Any = None
    uses: tuple[tuple[str, int], ...] = ()
    exclusive = reserve = local = temp = keep = atomic = False
    steal = cache = True
    nodes: int | None = None
    replicas = False
    first: dict[str, Any] | None = None
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    untracked: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    retry: int | None = None
    priority: float = 0
    checkpoint: str | None = None
    log: str | None = None
    temp_at: tuple[int, ...] = ()
    """Where only some outputs are temporary, their positions. `temp` is then False."""
    env: dict[str, str] | None = None
    setup: str | None = None
    software: Any = None
    container: Any = None
    """`software` and `container` are False where a task opts out of the workflow's."""
    vertex: Any = None
    caches: tuple[tuple[str, str], ...] = ()
    desc: str | None = None
    name: str | None = None
    declared: Properties | None = None
    """Where the settings have changed some of these, the properties that the workflow gives."""

    def __init__(self, given: Mapping[str, Any], kind: str) -> None:
        for name, value in given.items():
            if name not in READERS:
                hint = suggest(OTHER_TOOLS_NAMES.get(name, name), [*READERS, "input", "output", "run"])
                raise ValueError(f"there is no property '{name}'{hint}")
            if value is not None:
                setattr(self, name, value if name in COMPUTABLE and callable(value) else read_property(name, value))
        if kind == "task":
            for name in _FILE_PROPERTIES:
                if getattr(self, name):
                    raise ValueError(f"'{name}' is about output files, and a named task has none")
        elif self.args:
            raise ValueError("only a named task takes 'args'")
        if self.nodes or self.replicas or self.first:
            self._check_nodes()
        if self.temp and self.keep:
            raise ValueError("an output cannot be both 'temp' and 'keep'")

    def _check_nodes(self) -> None:
        if self.nodes is None:
            name = "replicas" if self.replicas else "first"
            raise ValueError(f"'{name}' is about several hosts, so it needs nodes=N")
        if self.first and "run" in self.first and not self.replicas:
            raise ValueError(
                "first: a command of its own needs replicas=True; without that only the first host runs one"
            )
        if self.local and self.nodes > 1:
            raise ValueError("only one host is local; to put the first there, write first={'local': True}")

    @property
    def may_copy(self) -> bool:
        """True if speculation may run copies of the task."""
        return self.atomic and not (self.checkpoint or self.nodes)


DEFAULTS = Properties({}, "file")


def with_own_values(value: Any) -> Any:
    """Wrap a function so that it keeps the values of the loop that declares it. Other values are left as they are."""
    if not callable(value) or isinstance(value, Declaration):
        return value
    from pwflow.frontends.workflowfile.python.loop_values import Declared

    return value if isinstance(value, Declared) else Declared(value)


class ScriptCommand(str):
    """The command that starts a `script` which is not Python."""

    path: str
    interpreter: list[str]
    reads_list: bool


class CallSite:
    """A call in the user's code. Its line is looked up only when it is shown, since that is slow in a long file."""

    __slots__ = ("code", "offset")

    def __init__(self, code: CodeType, offset: int) -> None:
        self.code = code
        self.offset = offset

    @property
    def place(self) -> Place:
        lines = (line for start, end, line in self.code.co_lines() if start <= self.offset < end)
        return self.code.co_filename, next(lines, None) or self.code.co_firstlineno

    @property
    def start(self) -> tuple[int, int]:
        """The line and column at which the call begins. Python 3.10 knows no columns."""
        positions: Any = getattr(self.code, "co_positions", tuple)()
        return self.place[1], next(islice(positions, self.offset // 2, None), (0, 0, 0))[2] or 0


class Declaration:
    """A declared task. It can be the input of another, and a decorator while it has no action.

    `output` holds paths, patterns or a task's name. `scope` is the prefix of its namespace, such as "a:b:".
    """

    __slots__ = (
        "kind",
        "site",
        "scope",
        "output",
        "output_spans",
        "input",
        "input_spans",
        "run",
        "properties",
        "_decorated",
    )

    def __init__(
        self,
        kind: str,
        site: CallSite,
        scope: str,
        output: tuple[str, ...],
        output_spans: Spans | None,
        input: tuple[Any, ...],
        input_spans: Spans | None,
        run: Action | None,
        properties: Properties,
    ) -> None:
        self.kind = kind
        self.site = site
        self.scope = scope
        self.output = output
        self.output_spans = output_spans
        self.input = input
        self.input_spans = input_spans
        self.run = run
        self.properties = properties
        self._decorated = ""

    @staticmethod
    def empty(kind: str, site: CallSite, scope: str) -> Declaration:
        """A stand-in owner for entries that have no declaration: the command line's targets, or a `later`'s result."""
        return Declaration(kind, site, scope, (), None, (), None, None, DEFAULTS)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and callable(args[0]) and not keywords:
            if self.run is not None:
                raise PwflowError(f"{self} already has an action, from {show_place(self.site.place)}")
            self.run = args[0].run if isinstance(args[0], Declaration) else with_own_values(args[0])
            name = getattr(self.run, "__name__", "")
            self._decorated = name if name[:1].isalpha() and self.kind != "task" else ""  # neither `_` nor a lambda
            return self
        if not callable(self.run):
            raise TypeError(f"{self} is a declared task; it can decorate a function, but cannot be called")
        return self.run(*args, **keywords)

    def __str__(self) -> str:
        return " ".join(self.output)

    def __repr__(self) -> str:
        return f"<{self.kind} {self}>"

    def __fspath__(self) -> str:
        return Paths(self.output).__fspath__()

    def _fingerprint(self) -> object:
        """What an action gets if it mentions this declaration: the decorated function, else the outputs."""
        return getattr(self.run, "resolved", self.run) if callable(self.run) else Paths(self.output, self.output_spans)

    def __reduce__(self) -> tuple[Any, ...]:
        from operator import getitem

        return getitem, ([self._fingerprint()], 0)

    @property
    def name(self) -> str:
        """Its `name=`, else the name of the function that it decorates. Empty if it goes by its outputs."""
        name = self.properties.name or self._decorated
        return name and self.scope + name

    def is_called(self, word: str) -> bool:
        return word == self.name or word in self.output

    @property
    def description(self) -> str:
        text = self.properties.desc or (self.run.__doc__ if hasattr(self.run, "__code__") else None)
        return text.strip().partition("\n")[0] if text else ""


COMMAND_LINE = Declaration.empty("task", CallSite(compile("", "the command line", "exec"), 0), "")


class Later:
    """Inputs that are known only once `after` is built."""

    def __init__(self, site: CallSite, after: Any, function: Callable[..., Any]) -> None:
        self.site = site
        self.after = after
        self.function = function


class Optional:
    """Inputs that are each left out if their task fails."""

    def __init__(self, input: Any) -> None:
        self.input = input


def read_entries(value: Any, patterns: bool = False) -> tuple[Entries, Spans | None]:
    """Flatten what the user gave into entries. With `patterns`, text may hold wildcards and functions are allowed."""
    entries: list[Any] = []
    if not isinstance(value, Mapping):
        _gather(value, entries, patterns)
        return tuple(entries), None
    spans: Spans = {}
    for name, part in value.items():
        if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
            raise ValueError(f"{name!r} cannot name a path; use letters, digits and _, starting with a letter")
        start = len(entries)
        _gather(part, entries, patterns)
        is_list = isinstance(part, Iterable) and not isinstance(part, str) and not hasattr(part, "path")
        spans[name] = [start, len(entries)] if is_list or len(entries) != start + 1 else [start]
    return tuple(entries), spans or None


def _gather(value: Any, entries: list[Any], patterns: bool) -> None:
    if isinstance(value, str):
        if not value or "\0" in value:
            raise ValueError(f"{value!r} is not a path")
        if value[0] == "~":
            value = with_home(value)
        if patterns and ("{" in value or "}" in value):
            pattern = Pattern(value)
            entries.append(pattern if pattern.names else pattern.fill({}))
        else:
            entries.append(value if type(value) is str else str.__str__(value))
    elif isinstance(value, list | tuple):
        kinds = set() if patterns else set(map(type, value))  # long lists are nearly always of one of these two
        if kinds == {str} and all(value) and "\0" not in (text := "".join(value)) and "~" not in text:
            entries += value
        elif kinds == {Declaration} and {item.kind for item in value} == {"file"}:
            entries += [path for item in value for path in item.output]
        else:
            for item in value:
                _gather(item, entries, patterns)
    elif isinstance(value, Declaration):
        if value.kind == "rule" and not patterns:
            raise ValueError(f"the rule for {value} is no one file; name the paths that you want, with `expand`")
        if value.kind == "task":
            entries.append(value)
        else:
            _gather(value.output, entries, value.kind == "rule")
    elif isinstance(value, os.PathLike):
        _gather(os.fsdecode(value), entries, patterns)
    elif isinstance(value, Later):
        entries.append(Later(value.site, read_entries(value.after, patterns)[0], value.function))
    elif isinstance(value, Optional):
        entries += map(Optional, read_entries(value.input, patterns)[0])
    elif callable(value):
        if not patterns:
            raise ValueError("only a rule's input may be a function; for inputs that are known later, use `later`")
        entries.append(with_own_values(value))
    elif isinstance(value, set | frozenset):
        _gather(sorted(value, key=str), entries, patterns)  # a set's own order changes from run to run
    elif isinstance(value, Iterable) and not isinstance(value, bytes | Mapping):
        _gather(list(value), entries, patterns)
    else:
        raise ValueError(f"{value!r} is not a path, a task or a list of them")


def wildcards_in(entries: Entries) -> set[str]:
    names: set[str] = set()
    for entry in entries:
        if isinstance(entry, Pattern):
            names.update(entry.names)
        elif isinstance(entry, Later | Optional):
            names |= wildcards_in(entry.after if isinstance(entry, Later) else (entry.input,))
    return names


def fill(entries: Entries, spans: Spans | None, wildcards: dict[str, str]) -> tuple[Entries, Spans | None]:
    """Fill in a rule's entries for one task. This calls the user's input functions."""
    if spans is None and len(entries) == 1 and _is_function(entries[0]):
        return read_entries(entries[0](Values(wildcards)))
    parts = [_fill_one(entry, wildcards) for entry in entries]
    return tuple([entry for part in parts for entry in part]), respan(spans, enumerate(map(len, parts)))


def _fill_one(entry: Any, wildcards: dict[str, str]) -> Entries:
    if type(entry) is str:
        return (entry,)
    if type(entry) is Pattern:
        return (entry.fill(wildcards),)
    if isinstance(entry, Later):
        return (Later(entry.site, fill(entry.after, None, wildcards)[0], bound_to(entry.function, Values(wildcards))),)
    if isinstance(entry, Optional):
        return tuple(map(Optional, _fill_one(entry.input, wildcards)))
    return read_entries(entry(Values(wildcards)))[0] if _is_function(entry) else (entry,)


def _is_function(entry: object) -> bool:
    return callable(entry) and not isinstance(entry, Declaration)


def bound_to(function: Callable[..., Any], argument: object) -> Callable[[], Any]:
    """Bind a user's function to the argument, if it takes one."""
    code = getattr(function, "__code__", None)
    if code and not code.co_argcount and not code.co_flags & 0x04:  # no parameter, not even *args
        return function
    return lambda: function(argument)


def respan(spans: Spans | None, lengths: Iterable[tuple[int, int]]) -> Spans | None:
    """Move the spans after entries have been replaced. `lengths` has, in order, each one's index and new length."""
    if spans is None:
        return None
    indices, shifts = [], [0]
    for index, length in lengths:
        indices.append(index)
        shifts.append(shifts[-1] + length - 1)
    moved = {}
    for name, span in spans.items():
        ends = span if len(span) == 2 else (span[0], span[0] + 1)
        start, stop = (end + shifts[bisect_left(indices, end)] for end in ends)
        moved[name] = [start] if len(span) == 1 and stop == start + 1 else [start, stop]
    return moved
