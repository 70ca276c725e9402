"""For -p: the variables and rules, under the headings that completion scripts look for."""

from __future__ import annotations

from collections.abc import Iterator

from pwflow.errors import show_place
from pwflow.frontends.makefile.language.variables import FILE, ORIGINS, Variable
from pwflow.frontends.makefile.loading import Loaded
from pwflow.frontends.makefile.rules.database import NORMAL, ORDER_ONLY, Recipe, Target
from pwflow.frontends.makefile.text import fill


def describe_database(loaded: Loaded) -> Iterator[str]:
    database = loaded.database
    yield "\n# Make data base, as pwflow has read it\n\n# Variables\n"
    for name, variable in loaded.variables.table.items():
        yield from _variable(name, variable)
    yield "\n# Pattern-specific Variable Values"
    for pattern, assignment, _ in database.pattern_variables:
        yield f"\n{'%'.join(pattern)} :\n# {assignment.name} {assignment.operator} {assignment.value}"
    yield "\n# Implicit Rules"
    for rule in database.pattern_rules.values():
        needs = [(rule.deferred, NORMAL)] if rule.deferred else rule.needs
        yield f"\n{' '.join(map('%'.join, rule.targets))}:{':' * rule.terminal}{_needs(needs)}"
        yield from _recipe(rule.recipe)
    yield "\n# Files"
    for target in database.targets.values():
        for entry in target.entries or [target]:
            yield from _target(entry)
    yield "\n# files hash-table stats:\n\n# VPATH Search Paths\n"
    for searched, folders in database.search_paths:
        yield f"vpath {fill(searched, '%')} {':'.join(folders)}"
    yield "\n# Finished Make data base\n"


def _variable(name: str, variable: Variable, owner: str = "") -> Iterator[str]:
    origin = "makefile" if variable.origin == FILE else ORIGINS[variable.origin]
    source = " (from '{}', line {})".format(*variable.place) if variable.place else ""
    yield f"# {origin}{' private' * variable.private}{source}"
    if variable.recursive and "\n" in variable.value:
        yield f"{owner}define {name}\n{variable.value}\nendef"
    elif variable.recursive:
        yield f"{owner}{name} {'+' * variable.appends}= {variable.value}"
    else:
        yield f"{owner}{name} := {variable.value.replace('$', '$$')}"


def _needs(needs: list[tuple[str, int]]) -> str:
    order_only = "".join(f" {name}" for name, kind in needs if kind == ORDER_ONLY)
    return "".join(f" {name}" for name, kind in needs if kind == NORMAL) + (order_only and " |" + order_only)


def _recipe(recipe: Recipe | None) -> Iterator[str]:
    if recipe:
        yield f"#  recipe to execute ({f'from {show_place(recipe.place)}' if recipe.place else 'built-in'}):"
        yield from ("\t" + line.replace("\n", "\n\t") for line in recipe.lines)


def _target(target: Target) -> Iterator[str]:
    yield ""
    for name, variable in (target.variables or {}).items():
        yield from _variable(name, variable, f"{target.name}: ")
    if not target.is_target:
        yield "# Not a target:"
    yield f"{target.name}:{':' * bool(target.entry_of)}{_needs([(need.name, kind) for need, kind in target.edges])}"
    if target.phony:
        yield "#  Phony target (prerequisite of .PHONY)."
    if target.precious:
        yield "#  Precious file (prerequisite of .PRECIOUS)."
    if target.intermediate:
        yield "#  File is an intermediate prerequisite."
    if target.stem is not None:
        yield f"#  Implicit/static pattern stem: '{target.stem}'"
    yield from _recipe(target.recipe)
