"""A rule while its recipe is being read, and its entry into the database."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Any

from pwflow.errors import Place
from pwflow.makefile.language.variables import DEFAULT, FILE
from pwflow.makefile.names import split_names
from pwflow.makefile.rules.builtin import POSIX_VARIABLES
from pwflow.makefile.rules.database import parse_needs
from pwflow.makefile.rules.targets import DEFERRED, Edge, PatternRule, Recipe, Target
from pwflow.makefile.text import SPACE, Pattern, fill, find_unescaped, parse_pattern, stem_of
from pwflow.makefile.voice import Stop

if TYPE_CHECKING:
    from pwflow.makefile.reading.reader import Reader


class OpenRule:
    properties: Any = None
    _static: Pattern | None = None
    _needs = ""
    _recipe: Recipe | None = None

    def __init__(self, reader: Reader, targets: list[str], double_colon: bool, grouped: bool) -> None:
        self._database = reader.database
        self._expander = reader.expander
        self._place = reader.expander.place
        self._targets = targets
        self._double_colon = double_colon
        self._grouped = grouped

    @property
    def is_special(self) -> bool:
        """Whether it only says something of other targets, as `.PHONY` does."""
        return all(re.fullmatch(r"\.[A-Z_]{2,}", name) and name != ".DEFAULT" for name in self._targets)

    def set_needs(self, text: str) -> None:
        text, colon = find_unescaped(text, ":") if ":" in text else (text, -1)
        if colon >= 0:
            patterns = split_names(text[:colon], wildcards=False)
            if len(patterns) != 1:
                raise Stop("multiple target patterns" if patterns else "missing target pattern", self._place)
            self._static, text = parse_pattern(patterns[0]), text[colon + 1 :].replace("\\:", ":")
            if self._static[1] is None:
                raise Stop("target pattern contains no '%'", self._place)
        self._needs = text.strip(SPACE)

    def add_line(self, line: str, place: Place | None) -> None:
        if self._recipe is None:
            self._recipe = Recipe([], place or ("<eval>", 0))
        self._recipe.lines.append(line)

    def take_effect(self, sets_default: bool) -> None:
        """What holds from this very line on."""
        variables = self._expander.variables
        goal = variables.table.get(".DEFAULT_GOAL")
        sets_default &= not (goal and goal.value)
        for name in self._targets:
            if name == ".POSIX":
                self._database.posix = True
                for variable, value in POSIX_VARIABLES.items():
                    variables.define(variable, value, DEFAULT)
            self._database.second_expansion |= name == ".SECONDEXPANSION"
            if name == ".ONESHELL":
                self._database.one_shell = self._expander.one_shell = True
            sets_default &= "%" not in name
            if sets_default and (name[0] != "." or "/" in name) and not self._is_suffix_rule(name):
                variables.define(".DEFAULT_GOAL", name, FILE)
                sets_default = False

    def _is_suffix_rule(self, name: str) -> bool:
        suffixes = [suffix.name for suffix, _ in self._database.enter(".SUFFIXES").edges]
        return any(name.startswith(suffix) and name.removeprefix(suffix) in ("", *suffixes) for suffix in suffixes)

    @property
    def _is_deferred(self) -> bool:
        return self._database.second_expansion and "$" in self._needs

    def record(self) -> None:
        if not self._targets:
            return
        if self._database.is_closed:
            raise Stop("prerequisites cannot be defined in recipes", self._place)
        if self._grouped and not self._recipe:
            raise Stop("grouped targets must provide a recipe", self._place)
        if self.properties and self._recipe:
            self._recipe = self._recipe._replace(properties=self.properties)
        patterns = [parse_pattern(name) for name in self._targets]
        needs = parse_needs(self._needs) if self._needs and not self._is_deferred else []
        if patterns[0][1] is not None:
            self._record_pattern_rule(patterns, needs)
            return
        edges = [] if self._static else self._database.edges_to(needs)
        made = []
        for name, (literal, after) in zip(self._targets, patterns, strict=True):
            if after is not None:
                self._complain("*** mixed implicit and normal rules: deprecated syntax")
            made.append(target := self._target(literal if after is None else name))
            self._add_edges(target, self._static_edges(target, self._static, needs) if self._static else edges)
        for target in made if self._grouped else ():
            if target.siblings:
                self._complain(f"warning: overriding group membership for target '{target.name}'", self._recipe)
            target.siblings = [other for other in made if other is not target]

    def _record_pattern_rule(self, patterns: list[Pattern], needs: list[tuple[str, int]]) -> None:
        targets = [(before, after) for before, after in patterns if after is not None]
        if self.properties and not self._recipe:
            raise Stop("a 'pwflow:' comment above a pattern rule with no recipe would have no effect", self._place)
        if self._static:
            raise Stop("mixed implicit and static pattern rules", self._place)
        if len(targets) < len(patterns):
            raise Stop("mixed implicit and normal rules", self._place)
        rule = PatternRule(targets, needs, self._recipe, terminal=self._double_colon)
        if self._is_deferred:
            rule.deferred = self._needs
        self._database.add_pattern_rule(rule, replace=True)

    def _target(self, name: str) -> Target:
        target, recipe = self._database.enter(name), self._recipe
        if target.is_target and self._double_colon != (target.entries is not None):
            raise Stop(f"target file '{name}' has both : and :: entries", self._place)
        target.is_target = True
        if self._double_colon:
            head, target = target, Target(name)
            head.entries = [*(head.entries or ()), target]
            target.entry_of, target.is_target = head, True
        elif recipe and target.recipe is recipe:
            self._complain(f"target '{name}' given more than once in the same rule")
        elif recipe and target.recipe and target.recipe.place:
            self._complain(f"warning: overriding recipe for target '{name}'", recipe)
            self._complain(f"warning: ignoring old recipe for target '{name}'", target.recipe)
        elif name == ".DEFAULT" and not (recipe or self._needs):
            target.recipe = None
        elif name == ".SUFFIXES" and not self._needs:
            target.edges = []
        if recipe:
            target.recipe = recipe
        elif self.properties:
            target.properties = self.properties
        return target

    def _static_edges(self, target: Target, pattern: Pattern, needs: list[tuple[str, int]]) -> list[Edge] | None:
        stem = stem_of(target.name, pattern)
        if stem is None:
            self._complain(f"target '{target.name}' doesn't match the target pattern")
            target.stem = target.name
            return None
        target.stem, target.label = stem, fill(pattern, "%")
        named = [(fill(parse_pattern(name), stem), kind) for name, kind in needs]
        return self._database.edges_to([need for need in named if need[0]])

    def _add_edges(self, target: Target, edges: list[Edge] | None) -> None:
        if edges is None:
            return
        if self._is_deferred:
            edges = [(Target(self._needs), DEFERRED)]
            edges[0][0].stem = target.stem if self._static else None
        # Those of the rule with the recipe come first, so that `$<` is its own.
        if self._recipe:
            target.edges[:0] = edges
        else:
            target.edges += edges

    def _complain(self, text: str, recipe: Recipe | None = None) -> None:
        self._expander.voice.complain(text, recipe.place if recipe else self._place)
