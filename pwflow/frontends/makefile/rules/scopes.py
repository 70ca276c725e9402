"""The variables that hold for one target: automatic ones, its own, its patterns', and those of what needs it."""

from __future__ import annotations

import re

from pwflow.frontends.makefile.expansion import Expander, Origin, Scope, Table, Variable
from pwflow.frontends.makefile.names import split_member
from pwflow.frontends.makefile.rules.database import (
    DEFERRED,
    NORMAL,
    ORDER_ONLY,
    Edge,
    RuleDatabase,
    Target,
    distinct_needs,
    parse_needs,
)
from pwflow.frontends.makefile.text import stem_of

_AUTOMATIC_NAMES = frozenset("@%<?^+|*")
_NONE: Table = {}


class AutomaticVariables:
    """`$@`, `$<` and their like for one target. Each is worked out only if it is used, since `$^` may be long."""

    def __init__(self, database: RuleDatabase, target: Target, newer: list[Target] | None = None) -> None:
        self._database = database
        self._target = target
        self._newer = newer or []
        self._known: Table = {}
        self.stem = target.stem

    def get(self, name: str, /) -> Variable | None:
        if name not in _AUTOMATIC_NAMES:
            return None
        if name not in self._known:
            self._known[name] = Variable(self._value(name), Origin.AUTOMATIC)
        return self._known[name]

    def _value(self, name: str) -> str:
        target = self._target
        member = split_member(target.path)
        if name in "@%":
            return (member or (target.path, ""))[name == "%"]
        if name == "*":
            return self._stem_by_suffix(member[1] if member else target.path) if self.stem is None else self.stem
        if name == "?":
            return _listed(self._newer)
        if name == "^":
            return _listed(distinct_needs(target.edges))
        normal = _of_kind(target.edges, NORMAL)
        if name == "<":
            default = self._database.targets.get(".DEFAULT")
            is_last_resort = default and target.recipe and target.recipe is default.recipe
            return target.path if is_last_resort else normal[0].path if normal else ""
        if name == "|":
            also_normal = set(normal)
            return _listed([t for t in dict.fromkeys(_of_kind(target.edges, ORDER_ONLY)) if t not in also_normal])
        return _listed(normal)

    def _stem_by_suffix(self, name: str) -> str:
        for suffix in self._database.suffixes():
            if name.endswith(suffix) and name != suffix:
                return name.removesuffix(suffix)
        return ""


def _of_kind(edges: list[Edge], wanted: int) -> list[Target]:
    return [target.alias or target for target, kind in edges if kind == wanted]


def _listed(targets: list[Target]) -> str:
    text = " ".join([target.path for target in targets])
    if ")" in text:
        return " ".join([(split_member(target.path) or ("", target.path))[1] for target in targets])
    return text


def with_stem(text: str, reference: str) -> str:
    """Put a reference to the stem in place of each word's first `%`, for the second expansion."""
    return re.sub(r"%(\S*)", lambda found: reference + found[1], text)


class TargetScopes:
    """Builds each target's scope, which inherits from that of the target that first needed it."""

    def __init__(self, database: RuleDatabase, expander: Expander) -> None:
        self.database = database
        self.expander = expander
        self.plain = Scope(_NONE, expander.variables.scope, inherits=True)  # for a target with only global variables

    def of(self, target: Target) -> Scope:
        if target.scope:
            return target.scope
        lineage = [target]
        while (parent := lineage[-1].parent) and parent.scope is None:
            lineage.append(parent)
        scope = (parent and parent.scope) or self.plain
        for member in reversed(lineage):
            scope = member.scope = self.within(scope, member)
        return scope

    def expand_needs(self, target: Target) -> None:
        """The second expansion of a target's prerequisites, which is put off until the target is needed."""
        database = self.database
        for deferred in [edge for edge in target.edges if edge[1] == DEFERRED]:
            text, stem = deferred[0].name, deferred[0].stem
            automatic = AutomaticVariables(database, target)
            if stem is not None:
                text, automatic.stem = with_stem(text, "$*"), stem
            scope, place = Scope(automatic, self.of(target)), target.recipe and target.recipe.place
            edges = database.edges_to(parse_needs(self.expander.expand_in(scope, text, place)))
            for need, _ in edges:
                need.is_implied = False
                need.intermediate |= database.all_secondary and need.mtime is None and not need.not_intermediate
            at = target.edges.index(deferred)
            target.edges[at : at + 1] = edges

    def within(self, outer: Scope, target: Target) -> Scope:
        if target.entry_of:
            return self.of(target.entry_of)
        scope = outer if outer.table is _NONE else Scope(_NONE, outer, inherits=True)
        if self.database.pattern_variables and (table := self._from_patterns(target.name)):
            scope = Scope(table, scope)
        return scope if target.variables is None else Scope(target.variables, scope)

    def _from_patterns(self, name: str) -> Table:
        """The pattern-specific variables of a name. Those of longer patterns come later, and so win."""
        expander, table = self.expander, Table()
        outer, expander.scope = expander.scope, Scope(table, self.plain.outer)
        try:
            for pattern, assignment, place in self.database.pattern_variables:
                if stem_of(name, pattern):
                    expander.assign(assignment, place, table)
        finally:
            expander.scope = outer
        return table
