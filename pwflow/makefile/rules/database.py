"""All that the makefiles have said about targets."""

from __future__ import annotations

from typing import NamedTuple

from pwflow.errors import Place
from pwflow.makefile.language.assignments import Assignment
from pwflow.makefile.names import split_names
from pwflow.makefile.rules.targets import EXTRA, NORMAL, ORDER_ONLY, Edge, PatternRule, Target
from pwflow.makefile.text import Pattern, find_unescaped


class PatternVariable(NamedTuple):
    pattern: tuple[str, str]
    assignment: Assignment
    """A simple one holds its value expanded already."""
    place: Place | None


class Database:
    def __init__(self) -> None:
        self.targets: dict[str, Target] = {}
        self.pattern_rules: dict[object, PatternRule] = {}
        self.pattern_variables: list[PatternVariable] = []
        self.search_paths: list[tuple[Pattern, list[str]]] = []
        self.extra_edges: list[Edge] = []
        """From the global .EXTRA_PREREQS."""
        self.is_closed = False
        """Building has begun, so no rule can be added."""
        self.posix = self.second_expansion = self.one_shell = False
        self.serial = self.delete_on_error = self.all_silent = self.all_ignore_errors = self.all_secondary = False

    def enter(self, name: str) -> Target:
        target = self.targets.get(name)
        if target is None:
            target = self.targets[name] = Target(name)
        return target

    def edges_to(self, needs: list[tuple[str, int]]) -> list[Edge]:
        known = self.targets.get
        return [(known(name) or self.enter(name), kind) for name, kind in needs]

    def add_extra_edges(self, target: Target) -> None:
        if (target, EXTRA) not in self.extra_edges and ".EXTRA_PREREQS" not in (target.variables or ()):
            target.edges = target.edges + self.extra_edges

    def add_pattern_rule(self, rule: PatternRule, replace: bool) -> None:
        """It replaces a rule with the same prerequisites and one of its targets, but never one with several."""
        for target in rule.targets if replace else ():
            self.pattern_rules.pop(((target,), rule.sources), None)
        self.pattern_rules.setdefault((tuple(rule.targets), rule.sources), rule)

    def prerequisites_of(self, special: str) -> list[Target] | None:
        """None unless that special target has a rule."""
        target = self.targets.get(special)
        if target is None or not target.is_target:
            return None
        return [need for entry in target.entries or [target] for need, _ in entry.edges]


def parse_needs(text: str) -> list[tuple[str, int]]:
    """The names in a list of prerequisites, each with its kind."""
    text, bar = find_unescaped(text, "|") if "|" in text else (text, -1)
    if bar < 0:
        return [(name, NORMAL) for name in split_names(text)]
    normal, order_only = split_names(text[:bar]), split_names(text[bar + 1 :])
    return [(name, NORMAL) for name in normal] + [(name, ORDER_ONLY) for name in order_only]
