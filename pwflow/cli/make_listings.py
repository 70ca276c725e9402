"""Prints what a Makefile holds without making anything: -T, -P, --why and --graph, and make's own -p."""

from __future__ import annotations

from collections.abc import Iterator

from pwflow.cli.arguments import UserRequest
from pwflow.errors import show_place
from pwflow.frontends.makefile.expansion import Origin, Variable
from pwflow.frontends.makefile.loading import LoadedMakefiles
from pwflow.frontends.makefile.rules.database import NORMAL, ORDER_ONLY, MakeRecipe, Target
from pwflow.frontends.makefile.session import MakeBuild
from pwflow.frontends.makefile.text import fill, to_system


def show_listing(request: UserRequest, build: MakeBuild) -> int:
    """Print the listing that the request asks for, and return the exit status."""
    if request.mode == "tasks":
        print(*target_names(build.loaded), sep="\n")
        return 0
    reasons = build.list_stale()
    targets = _reached(build.goals())
    if request.mode == "graph":
        _draw(request, targets, reasons)
    elif request.mode == "prerequisites":
        for target in targets:
            if target.is_target:
                print(to_system(target.path), *(f"\n    {to_system(need.path)}" for need in _needs(target)), sep="")
    else:
        stale = [f"{target.name}: {reasons[target]}" for target in targets if target in reasons]
        print(to_system("\n".join(stale or [f"{goal.name} is up to date" for goal in build.goals()])))
    return build.remaker.status


def target_names(loaded: LoadedMakefiles) -> list[str]:
    targets = loaded.database.targets.values()
    return sorted(to_system(t.name) for t in targets if t.is_target and (t.name[0] != "." or "/" in t.name))


def _needs(target: Target) -> Iterator[Target]:
    return iter({need: None for entry in target.entries or [target] for need in entry.needs})


def _reached(goals: list[Target]) -> list[Target]:
    found = list(dict.fromkeys(goal.alias or goal for goal in goals))
    seen = set(found)
    for target in found:
        new = [need for need in _needs(target) if need not in seen]
        seen.update(new)
        found += new
    return found


def _draw(request: UserRequest, targets: list[Target], reasons: dict[Target, str]) -> None:
    from pwflow.cli.output import draw
    from pwflow.views.graph import FRESH, GROUP, SOURCE, STALE, Vertex

    numbers = {target: number for number, target in enumerate(targets)}
    vertices = []
    for target in targets:
        state = STALE if target in reasons else FRESH if target.recipe else GROUP if target.edges else SOURCE
        family = None if state == SOURCE else id(target.recipe or target)
        name, needs = to_system(target.path), [numbers[need] for need in _needs(target)]
        label = to_system(target.label or "") or name
        vertices.append(Vertex(name, family, label, state, reasons.get(target, ""), needs))
    draw(request.subject, vertices, request.fold)


def describe_database(loaded: LoadedMakefiles) -> Iterator[str]:
    """The lines of -p: the variables and rules, under the headings that completion scripts look for."""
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
        yield f"\n{' '.join(map('%'.join, rule.targets))}:{':' * rule.terminal}{_show_needs(needs)}"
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
    origin = "makefile" if variable.origin == Origin.FILE else variable.origin.describe()
    source = " (from '{}', line {})".format(*variable.place) if variable.place else ""
    yield f"# {origin}{' private' * variable.private}{source}"
    if variable.recursive and "\n" in variable.value:
        yield f"{owner}define {name}\n{variable.value}\nendef"
    elif variable.recursive:
        yield f"{owner}{name} {'+' * variable.appends}= {variable.value}"
    else:
        yield f"{owner}{name} := {variable.value.replace('$', '$$')}"


def _show_needs(needs: list[tuple[str, int]]) -> str:
    order_only = "".join(f" {name}" for name, kind in needs if kind == ORDER_ONLY)
    return "".join(f" {name}" for name, kind in needs if kind == NORMAL) + (order_only and " |" + order_only)


def _recipe(recipe: MakeRecipe | None) -> Iterator[str]:
    if recipe:
        yield f"#  recipe to execute ({f'from {show_place(recipe.place)}' if recipe.place else 'built-in'}):"
        yield from ("\t" + line.replace("\n", "\n\t") for line in recipe.lines)


def _target(target: Target) -> Iterator[str]:
    yield ""
    for name, variable in (target.variables or {}).items():
        yield from _variable(name, variable, f"{target.name}: ")
    if not target.is_target:
        yield "# Not a target:"
    needs = _show_needs([(need.name, kind) for need, kind in target.edges])
    yield f"{target.name}:{':' * bool(target.entry_of)}{needs}"
    if target.phony:
        yield "#  Phony target (prerequisite of .PHONY)."
    if target.precious:
        yield "#  Precious file (prerequisite of .PRECIOUS)."
    if target.intermediate:
        yield "#  File is an intermediate prerequisite."
    if target.stem is not None:
        yield f"#  Implicit/static pattern stem: '{target.stem}'"
    yield from _recipe(target.recipe)
