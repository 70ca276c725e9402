"""Targets, recipes and pattern rules."""

from __future__ import annotations

from typing import Any, NamedTuple

from pwflow.errors import Place
from pwflow.makefile.language.variables import Scope, Table

NORMAL, ORDER_ONLY, EXTRA, DEFERRED = range(4)
"""Kinds of prerequisite. An extra one is in no automatic variable. A deferred one is text for the second expansion."""

MISSING, OLDEST, NEWEST = -(1 << 100), -(1 << 99), 1 << 100
"""Stand-ins for an mtime."""

UNVISITED, BUSY, FINISHED = range(3)

BUILT_IN = ("<builtin>", 0)


class Recipe(NamedTuple):
    lines: list[str]
    place: Place | None
    """None if it is built in."""
    properties: Any = None
    """From a `# pwflow:` comment above its rule."""

    def place_of(self, line: int) -> Place | None:
        return self.place and (self.place[0], self.place[1] + line)


class Target:
    """Any file that was named. The defaults are class attributes, so a plain source file stores little."""

    # As the makefiles say.
    recipe: Recipe | None = None
    is_target = False
    """A rule is for it."""
    is_goal = phony = precious = intermediate = secondary = silent = ignores_errors = low_resolution = False
    stem: str | None = None
    label: str | None = None
    """The pattern of the rule that makes it."""
    siblings: list[Target] | None = None
    """What the same run of its recipe makes as well."""
    variables: Table | None = None
    properties: Any = None
    entries: list[Target] | None = None
    """One for each of its double-colon rules."""
    entry_of: Target | None = None

    # As the searches have found.
    searched = False
    alias: Target | None = None
    """It was found on a search path, as this other target."""

    # As the walk goes.
    state = UNVISITED
    is_open = False
    """The walk is somewhere below it."""
    failed = failed_quietly = False
    mtime: int | None = None
    examined_after = 0
    """How many recipes had begun when its mtime was looked up."""
    is_unfinished: bool | None = None
    """A recipe has begun on its file and not succeeded. None until that has been looked up."""
    changed = False
    was_made = False
    parent: Target | None = None
    scope: Scope | None = None
    maker: Target | None = None
    """The sibling whose job makes it."""
    probe: Target | None = None
    """For an intermediate file: its mtime is the newest of all that this file would be made from."""
    waiters: list[Any] | None = None

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = name
        """Where it was found."""
        self.edges: list[Edge] = []

    def __repr__(self) -> str:
        return f"<{self.name}>"


Edge = tuple[Target, int]


class PatternRule:
    in_use = False
    """A chain of rules has each only once."""
    deferred: str | None = None
    """Its prerequisites as text for the second expansion."""

    def __init__(
        self, targets: list[tuple[str, str]], needs: list[tuple[str, int]], recipe: Recipe | None, terminal: bool
    ) -> None:
        self.targets = targets
        self.needs = needs
        self.recipe = recipe
        self.terminal = terminal

    @property
    def sources(self) -> object:
        return self.deferred or tuple(name for name, _ in self.needs)


def distinct_needs(edges: list[Edge]) -> list[Target]:
    """The normal prerequisites, each where it is first named, even if that is as an order-only one."""
    normal = dict.fromkeys([need.alias or need for need, kind in edges if kind == NORMAL])
    if len(normal) == len(edges):
        return list(normal)
    named = dict.fromkeys([need.alias or need for need, kind in edges if kind in (NORMAL, ORDER_ONLY)])
    return [need for need in named if need in normal]
