"""The targets, recipes and pattern rules that the makefiles have declared, and each target's state in the walk."""

from __future__ import annotations

from itertools import repeat
from typing import Any, NamedTuple

from pwflow.errors import Place
from pwflow.frontends.makefile.expansion import Scope, Table, VariableAssignment
from pwflow.frontends.makefile.names import is_wild, split_names
from pwflow.frontends.makefile.text import Pattern, find_unescaped
from pwflow.model.paths import large_table

NORMAL, ORDER_ONLY, EXTRA, DEFERRED, WAIT = range(5)
"""Kinds of prerequisite. An extra one is in no automatic variable. A deferred one is text for the second expansion.
The last is the word `.WAIT`, which is no file."""

Comments = tuple[tuple[str, Place | None], ...]
"""What follows `# pwflow:` in a rule's comments, not yet expanded."""

MISSING, OLDEST, NEWEST = -(1 << 100), -(1 << 99), 1 << 100
"""The mtimes of a file that is missing, of one that -o names, and of one that -W names or -n pretends to make."""

UNVISITED, BUSY, FINISHED = range(3)

BUILT_IN = ("<builtin>", 0)


class MakeRecipe(NamedTuple):
    lines: list[str]
    place: Place | None  # None for a built-in recipe
    comments: Comments = ()

    def place_of(self, line: int) -> Place | None:
        return self.place and (self.place[0], self.place[1] + line)


class Target:
    """Any file that was named.

    What is read for every file has a slot, which is several times as quick. The rest has a default in the class, which
    costs neither time nor memory until it is set.
    """

    __slots__ = (
        "name", "edges", "recipe", "is_target", "phony", "intermediate", "low_resolution", "serial", "stem", "label",
        "siblings", "entries", "path", "searched", "is_implied", "alias", "state", "is_open", "failed",
        "failed_quietly", "mtime", "examined_after", "is_unfinished", "parent", "maker", "__dict__",
    )  # fmt: skip

    # Set by the makefiles.
    is_goal = precious = secondary = silent = ignores_errors = not_intermediate = is_grouped = False
    variables: Table | None = None
    comments: Comments = ()  # those of its rules that have no recipe
    entry_of: Target | None = None

    # Set by the walk.
    changed = was_made = False
    scope: Scope | None = None
    probe: Target | None = None  # stands in for an intermediate file, with the newest mtime of its sources
    waiters: list[Any] | None = None

    def __init__(self, name: str) -> None:
        # Set by the makefiles.
        self.name = name
        self.edges: list[Edge] = []
        self.recipe: MakeRecipe | None = None
        self.is_target = False  # True if some rule has the file as its target
        self.phony = self.intermediate = self.low_resolution = self.serial = False
        self.stem: str | None = None
        self.label: str | None = None  # the pattern of the rule that makes it
        self.siblings: list[Target] | None = None  # the other targets that the same run of its recipe makes
        self.entries: list[Target] | None = None  # one for each double-colon rule, with this as its `entry_of`

        # Set by the searches for rules and files.
        self.path = name  # where the file was found, which may be on a search path
        self.searched = False
        self.is_implied = False  # True if no makefile names it, and only a pattern rule has led to it
        self.alias: Target | None = None  # the other target as which this one was found on a search path

        # Set by the walk.
        self.state = UNVISITED
        self.is_open = False  # True while the walk is visiting its prerequisites, so that meeting it again is a cycle
        self.failed = self.failed_quietly = False
        self.mtime: int | None = None
        self.examined_after = 0  # how many recipes had begun when its mtime was looked up
        self.is_unfinished: bool | None = None  # a recipe has begun on its file and not succeeded; None until looked up
        self.parent: Target | None = None
        self.maker: Target | None = None  # the sibling whose job makes it

    @property
    def needs(self) -> list[Target]:
        return [need.alias or need for need, kind in self.edges if kind not in (DEFERRED, WAIT)]


Edge = tuple[Target, int]


class PatternRule:
    __slots__ = (
        "targets",
        "labels",
        "needs",
        "templates",
        "recipe",
        "terminal",
        "in_use",
        "deferred",
        "key",
        "fits_anything",
    )

    def __init__(
        self,
        targets: list[tuple[str, str]],
        needs: list[tuple[str, int]],
        recipe: MakeRecipe | None,
        terminal: bool = False,
        deferred: str | None = None,
    ) -> None:
        self.targets = targets
        self.labels = {pattern: "%".join(pattern) for pattern in targets}
        self.fits_anything = ("", "") in targets
        self.needs = needs
        self.templates = [(*name.partition("%"), bool(is_wild(name)), kind) for name, kind in needs]
        """Each prerequisite split at its `%`, with whether it has wildcards, and its kind."""
        self.recipe = recipe
        self.terminal = terminal
        self.in_use = False  # True while it is part of the chain being tried, which may use each rule only once
        self.deferred = deferred  # the prerequisites as text, if they await the second expansion
        self.key = tuple(targets), deferred or tuple([name for name, _ in needs])  # no two rules have the same


def distinct_needs(edges: list[Edge]) -> list[Target]:
    """The normal prerequisites, each where it is first named, even if that is as an order-only one."""
    normal = dict.fromkeys([need.alias or need for need, kind in edges if kind == NORMAL])
    if len(normal) == len(edges):
        return list(normal)
    named = dict.fromkeys([need.alias or need for need, kind in edges if kind in (NORMAL, ORDER_ONLY)])
    return [need for need in named if need in normal]


class PatternVariable(NamedTuple):
    pattern: tuple[str, str]
    assignment: VariableAssignment  # the value of a `:=` is already expanded
    place: Place | None


class RuleDatabase:
    def __init__(self) -> None:
        self.targets: dict[str, Target] = large_table()
        self.pattern_rules: dict[object, PatternRule] = {}
        self.pattern_variables: list[PatternVariable] = []
        self.search_paths: list[tuple[Pattern, list[str]]] = []
        self.extra_edges: list[Edge] = []  # the prerequisites from the global .EXTRA_PREREQS
        self.is_closed = False  # True once building has begun, after which no rule can be added
        self.posix = self.second_expansion = self.one_shell = False
        self.names_software = False  # True if any `# pwflow:` comment names an environment or a container
        self.leases_gpus = False  # True if any `# pwflow:` comment asks for GPUs
        self.serial = self.delete_on_error = self.all_silent = self.all_ignore_errors = self.all_secondary = False
        self.no_intermediates = False

    def enter(self, name: str) -> Target:
        """The target of this name, which is created if it is new."""
        target = self.targets.get(name)
        if target is None:
            target = self.targets[name] = Target(name)
        return target

    def suffixes(self) -> list[str]:
        return [suffix.name for suffix, _ in self.enter(".SUFFIXES").edges]

    def edges_to(self, needs: list[tuple[str, int]]) -> list[Edge]:
        known, add = self.targets.get, self.targets.setdefault
        return [(known(name) or add(name, Target(name)), kind) for name, kind in needs]

    def add_extra_edges(self, target: Target) -> None:
        if (target, EXTRA) not in self.extra_edges and ".EXTRA_PREREQS" not in (target.variables or ()):
            target.edges = target.edges + self.extra_edges

    def add_pattern_rule(self, rule: PatternRule, replace: bool) -> None:
        """With `replace`, the rule replaces one with the same prerequisites whose only target is among its own."""
        for target in rule.targets if replace else ():
            self.pattern_rules.pop(((target,), rule.key[1]), None)
        self.pattern_rules.setdefault(rule.key, rule)

    def prerequisites_of(self, special: str) -> list[Target] | None:
        """The prerequisites of a special target, or None if it has no rule."""
        target = self.targets.get(special)
        if target is None or not target.is_target:
            return None
        return [need for entry in target.entries or [target] for need, _ in entry.edges]


def parse_needs(text: str) -> list[tuple[str, int]]:
    """The names in a list of prerequisites, each with its kind."""
    text, bar = find_unescaped(text, "|") if "|" in text else (text, -1)
    needs = list(zip(split_names(text if bar < 0 else text[:bar]), repeat(NORMAL)))
    if bar >= 0:
        needs += zip(split_names(text[bar + 1 :]), repeat(ORDER_ONLY))
    return [(name, WAIT if name == ".WAIT" else kind) for name, kind in needs] if ".WAIT" in text else needs
