"""Parses a line that is a rule or a target-specific variable, and enters it in the database.

Only as much is expanded as it takes to find the colon, since a variable's value must stay as it is written.
"""

from __future__ import annotations

import re
from bisect import insort
from typing import TYPE_CHECKING

from pwflow.errors import Place
from pwflow.frontends.makefile.language.assignments import VariableAssignment, assign, name_of, parse_with_modifiers
from pwflow.frontends.makefile.language.expansion import (
    COMMAND_LINE,
    DEFAULT,
    ENVIRONMENT_OVERRIDE,
    FILE,
    OVERRIDE,
    Expander,
    Scope,
)
from pwflow.frontends.makefile.names import split_names
from pwflow.frontends.makefile.output import MakeError
from pwflow.frontends.makefile.rules.builtin import POSIX_VARIABLES
from pwflow.frontends.makefile.rules.database import (
    DEFERRED,
    Edge,
    MakeRecipe,
    PatternRule,
    PatternVariable,
    RuleDatabase,
    Target,
    parse_needs,
)
from pwflow.frontends.makefile.text import (
    SPACE,
    Pattern,
    after_reference,
    fill,
    find_unescaped,
    joined,
    parse_pattern,
    stem_of,
)

if TYPE_CHECKING:
    from pwflow.frontends.makefile.reading.properties import RuleProperties

_word_end = re.compile(r"\\[:\\]|[$ \t]|:+").search


def read_rule_line(database: RuleDatabase, expander: Expander, line: str, recipe_prefix: str) -> OpenRule | None:
    """Returns the rule that the line opens, or None if it only sets a target's variable or expands to nothing."""
    posix = database.posix
    text, end = find_unescaped(line, ";#", outside_references=True) if ";" in line or "#" in line else (line, -1)
    command = text[end + 1 :] if end >= 0 and text[end] == ";" else None
    text = joined(text if end < 0 else text[:end], posix)
    if command is not None and not text.strip(SPACE):
        raise MakeError("missing rule before recipe", expander.place)
    head, colon, rest = _up_to_colon(expander, text)
    if colon < 0:
        if not head.strip(SPACE):
            return None
        hint = " (did you mean TAB instead of 8 spaces?)" * (recipe_prefix == "\t" and line[:8] == " " * 8)
        raise MakeError("missing separator" + hint, expander.place)
    grouped, double = head[colon - 1 : colon] == "&", head[colon + 1 : colon + 2] == ":"
    targets, expanded = split_names(head[: colon - grouped]), head[colon + 1 + double :]
    rule = OpenRule(database, expander, targets, double, grouped)
    if not targets:
        return rule
    if assignment := parse_with_modifiers(expanded + rest):
        if assignment.operator in ("define", "undefine"):
            raise MakeError("Malformed target-specific variable definition", expander.place)
        if command is not None:
            assignment = assignment._replace(value=f"{assignment.value};{joined(command, posix)}")
        _assign_for(database, expander, targets, assignment)
        return None
    needs = expanded + expander.expand(find_unescaped(rest, "=")[0] if "\\=" in rest else rest)
    if command is None and ";" in needs:
        needs, end = find_unescaped(needs, ";")
        needs, command = (needs, None) if end < 0 else (needs[:end], needs[end + 1 :])
    rule.set_needs(needs)
    if command is not None:
        rule.add_line(command.replace("\n" + recipe_prefix, "\n"), expander.place)
    return rule


def _up_to_colon(expander: Expander, text: str) -> tuple[str, int, str]:
    """Returns the expanded start of the line, the index of its colon or -1, and the rest as it was written."""
    colon = text.find(":")
    if colon >= 0 and "$" not in text[:colon] and "\\" not in text[:colon]:
        end = colon + 1 + (text[colon + 1 : colon + 2] == ":")
        return text[:end], colon, text[end:]
    head, start = "", 0
    while start < len(text):
        end, searched = _end_of_word(text, start), len(head)
        head, colon = find_unescaped(head + expander.expand(text[start:end]), ":", searched)
        if colon >= 0:
            return head, colon, text[end:]
        start = end
    return head, -1, ""


def _end_of_word(text: str, at: int) -> int:
    while found := _word_end(text, at):
        at = after_reference(text, found.start()) if found[0] == "$" else found.end()
        if found[0][0] not in "$\\":
            return at
    return len(text)


def _assign_for(database: RuleDatabase, expander: Expander, targets: list[str], assignment: VariableAssignment) -> None:
    for name in targets:
        before, after = parse_pattern(name)
        outer = expander.scope
        if after is None:
            target = database.enter(before)
            target.variables = table = target.variables or {}
            expander.scope = Scope(table, outer, inherits=True)
        try:
            named = assignment._replace(name=name_of(expander, assignment.name))
            own = _unless_overridden(expander, named)
            if after is None:
                assign(expander, own, expander.place, table)
                continue
        finally:
            expander.scope = outer
        if named.operator == "+=":  # make then has the command line's value twice
            own = own._replace(operator="+=")
        if own.operator in (":=", "::="):
            own = own._replace(value=expander.expand(own.value).replace("$", "$$"))
        entry = PatternVariable((before, after), own, expander.place)
        insort(database.pattern_variables, entry, key=lambda entry: sum(map(len, entry.pattern)))


def _unless_overridden(expander: Expander, assignment: VariableAssignment) -> VariableAssignment:
    """The command line wins over a target's variable too."""
    given = expander.variables.table.get(assignment.name)
    if assignment.origin == OVERRIDE or not given or given.origin not in (COMMAND_LINE, ENVIRONMENT_OVERRIDE):
        return assignment
    if given.recursive:
        return assignment._replace(operator="=", value=given.value, origin=given.origin)
    return assignment._replace(operator=":=", value=given.value.replace("$", "$$"), origin=given.origin)


class OpenRule:
    """A rule whose recipe is still being read. `record` enters it in the database."""

    properties: RuleProperties | None = None
    _static: Pattern | None = None
    _needs = ""
    _recipe: MakeRecipe | None = None

    def __init__(
        self, database: RuleDatabase, expander: Expander, targets: list[str], double_colon: bool, grouped: bool
    ) -> None:
        self._database = database
        self._expander = expander
        self._place = expander.place
        self._targets = targets
        self._double_colon = double_colon
        self._grouped = grouped

    @property
    def is_special(self) -> bool:
        """Whether the rule only says something of other targets, as `.PHONY` does."""
        return all(re.fullmatch(r"\.[A-Z_]{2,}", name) and name != ".DEFAULT" for name in self._targets)

    def set_needs(self, text: str) -> None:
        text, colon = find_unescaped(text, ":") if ":" in text else (text, -1)
        if colon >= 0:
            patterns = split_names(text[:colon], wildcards=False)
            if len(patterns) != 1:
                raise MakeError("multiple target patterns" if patterns else "missing target pattern", self._place)
            self._static, text = parse_pattern(patterns[0]), text[colon + 1 :].replace("\\:", ":")
            if self._static[1] is None:
                raise MakeError("target pattern contains no '%'", self._place)
        self._needs = text.strip(SPACE)

    def add_line(self, line: str, place: Place | None) -> None:
        if self._recipe is None:
            self._recipe = MakeRecipe([], place or ("<eval>", 0))
        self._recipe.lines.append(line)

    def take_effect(self, sets_default: bool) -> None:
        """Apply what holds from the rule's first line on: some special targets, and the default goal."""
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
            raise MakeError("prerequisites cannot be defined in recipes", self._place)
        if self._grouped and not self._recipe:
            raise MakeError("grouped targets must provide a recipe", self._place)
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
            raise MakeError("a 'pwflow:' comment above a pattern rule with no recipe would have no effect", self._place)
        if self._static:
            raise MakeError("mixed implicit and static pattern rules", self._place)
        if len(targets) < len(patterns):
            raise MakeError("mixed implicit and normal rules", self._place)
        rule = PatternRule(targets, needs, self._recipe, terminal=self._double_colon)
        if self._is_deferred:
            rule.deferred = self._needs
        self._database.add_pattern_rule(rule, replace=True)

    def _target(self, name: str) -> Target:
        target, recipe = self._database.enter(name), self._recipe
        if target.is_target and self._double_colon != (target.entries is not None):
            raise MakeError(f"target file '{name}' has both : and :: entries", self._place)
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
        # The prerequisites of the rule with the recipe come first, so that `$<` is its own.
        if self._recipe:
            target.edges[:0] = edges
        else:
            target.edges += edges

    def _complain(self, text: str, recipe: MakeRecipe | None = None) -> None:
        self._expander.printer.complain(text, recipe.place if recipe else self._place)
