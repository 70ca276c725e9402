"""What happens between reading and building: the second expansion, special targets, and suffix rules."""

from __future__ import annotations

from pwflow.frontends.makefile.language.expansion import Expander
from pwflow.frontends.makefile.language.variables import Scope, Variable
from pwflow.frontends.makefile.rules import builtin
from pwflow.frontends.makefile.rules.database import (
    DEFERRED,
    EXTRA,
    NORMAL,
    Database,
    PatternRule,
    Recipe,
    Target,
    parse_needs,
)
from pwflow.frontends.makefile.rules.scopes import Automatic, Scopes

_MARKS = {
    ".PRECIOUS": {"precious": True},
    ".LOW_RESOLUTION_TIME": {"low_resolution": True},
    ".PHONY": {"phony": True, "is_target": True},
    ".INTERMEDIATE": {"intermediate": True},
    ".SECONDARY": {"intermediate": True, "secondary": True},
    ".IGNORE": {"ignores_errors": True},
    ".SILENT": {"silent": True},
}


def close(database: Database, expander: Expander, scopes: Scopes, builtin_rules: bool) -> None:
    database.is_closed = True
    if database.second_expansion:
        for target in list(database.targets.values()):
            for entry in target.entries or [target]:
                _expand_again(database, expander, scopes, entry)
    _apply_special_targets(database, expander)
    _add_extra_prerequisites(database, expander)
    _convert_suffix_rules(database, expander)
    if builtin_rules:
        builtin.add_pattern_rules(database)


def _expand_again(database: Database, expander: Expander, scopes: Scopes, target: Target) -> None:
    for deferred in [edge for edge in target.edges if edge[1] == DEFERRED]:
        text, stem = deferred[0].name, deferred[0].stem
        automatic = Automatic(database, target)
        if stem is not None:
            text, automatic.stem = text.replace("%", "$*"), stem
        scope = Scope(automatic, scopes.within(scopes.plain, target.entry_of or target))
        text = expander.expand_in(scope, text, target.recipe and target.recipe.place)
        at = target.edges.index(deferred)
        target.edges[at : at + 1] = database.edges_to(parse_needs(text))


def _apply_special_targets(database: Database, expander: Expander) -> None:
    for special, marks in _MARKS.items():
        for target in database.prerequisites_of(special) or ():
            for marked in (target, *(target.entries or ())):
                vars(marked).update(marks)
    database.all_secondary = database.prerequisites_of(".SECONDARY") == []
    database.all_silent = database.prerequisites_of(".SILENT") == []
    database.all_ignore_errors = database.prerequisites_of(".IGNORE") == []
    database.serial = database.prerequisites_of(".NOTPARALLEL") is not None
    database.delete_on_error = database.prerequisites_of(".DELETE_ON_ERROR") is not None
    if database.prerequisites_of(".EXPORT_ALL_VARIABLES") is not None:
        expander.variables.export_all = True
    if database.all_secondary:
        for target in database.targets.values():
            target.intermediate = True


def _add_extra_prerequisites(database: Database, expander: Expander) -> None:
    def edges_in(variable: Variable) -> list[tuple[Target, int]]:
        return database.edges_to([(name, EXTRA) for name, _ in parse_needs(expander.expand(variable.value))])

    variable = expander.variables.table.get(".EXTRA_PREREQS")
    database.extra_edges = edges_in(variable) if variable else []
    for target in list(database.targets.values()):
        if target.variables and ".EXTRA_PREREQS" in target.variables:
            target.edges += [edge for edge in edges_in(target.variables[".EXTRA_PREREQS"]) if edge[0] is not target]
        elif variable and target.is_target:
            database.add_extra_edges(target)


def _convert_suffix_rules(database: Database, expander: Expander) -> None:
    def add(target: tuple[str, str], source: str | None, recipe: Recipe | None) -> None:
        needs = [("%" + source, NORMAL)] if source else []
        database.add_pattern_rule(PatternRule([target], needs, recipe, terminal=False), replace=False)

    suffixes = [suffix for suffix, _ in database.enter(".SUFFIXES").edges]
    for source in suffixes:
        add(("", source.name), None, None)  # it keeps the rules that fit any name away from such files
        if source.recipe:
            add(("", ""), source.name, source.recipe)
        for result in suffixes:
            rule = database.targets.get(source.name + result.name)
            if result is source or not (rule and rule.recipe) or (rule.edges and database.posix):
                continue
            if rule.edges:
                expander.voice.complain("warning: ignoring prerequisites on suffix rule definition", rule.recipe.place)
            if result.name == ".a":
                add(("(", ".o)"), source.name, rule.recipe)
            add(("", result.name), source.name, rule.recipe)
