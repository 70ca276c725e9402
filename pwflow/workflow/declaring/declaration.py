"""What `file`, `rule`, `task`, `later` and `optional` return."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from types import CodeType
from typing import Any

from pwflow.errors import Place, PwflowError, show_place
from pwflow.remote.view import Paths
from pwflow.workflow.declaring.properties import DEFAULTS, Properties

Spans = dict[str, list[int]]
Action = str | Callable[..., object]


def with_own_values(value: Any) -> Any:
    """A function that is declared in a loop keeps that turn's values. Anything else is returned as it is."""
    if not callable(value) or isinstance(value, Declaration):
        return value
    from pwflow.workflow.python.declared import Declared

    return value if isinstance(value, Declared) else Declared(value)


class Site:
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

    `output` holds paths, patterns or a task's name. `input`, `needs` and `after` hold entries; see `entries.py`.
    """

    __slots__ = ("kind", "site", "scope", "output", "output_spans", "input", "input_spans", "run", "properties")

    def __init__(
        self,
        kind: str,
        site: Site,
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

    @staticmethod
    def empty(kind: str, site: Site, scope: str) -> Declaration:
        """An owner for what no declaration owns: the command line's targets, or what a `later` returns."""
        return Declaration(kind, site, scope, (), None, (), None, None, DEFAULTS)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if len(args) == 1 and callable(args[0]) and not keywords:
            if self.run is not None:
                raise PwflowError(f"{self} already has an action, from {show_place(self.site.place)}")
            self.run = args[0].run if isinstance(args[0], Declaration) else with_own_values(args[0])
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
        """What an action that mentions it gets: the decorated function, else the outputs."""
        return getattr(self.run, "resolved", self.run) if callable(self.run) else Paths(self.output, self.output_spans)

    def __reduce__(self) -> tuple[Any, ...]:
        from operator import getitem

        return getitem, ([self._fingerprint()], 0)

    @property
    def description(self) -> str:
        text = self.properties.desc or (self.run.__doc__ if hasattr(self.run, "__code__") else None)
        return text.strip().partition("\n")[0] if text else ""


COMMAND_LINE = Declaration.empty("task", Site(compile("", "the command line", "exec"), 0), "")


class Later:
    """Inputs that are known only once `after` is built."""

    def __init__(self, site: Site, after: Any, function: Callable[..., Any]) -> None:
        self.site = site
        self.after = after
        self.function = function


class Optional:
    """Inputs that are each left out if their task fails."""

    def __init__(self, input: Any) -> None:
        self.input = input
