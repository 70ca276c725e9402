"""pwflow's own ways of looking at a workflow, for a Makefile: -T, -P, --why and --graph."""

from __future__ import annotations

from collections.abc import Iterator

from pwflow.cli.arguments import UserRequest
from pwflow.errors import PwflowError
from pwflow.frontends.makefile.loading import Loaded
from pwflow.frontends.makefile.rules.database import Target
from pwflow.frontends.makefile.session import Build
from pwflow.frontends.makefile.text import to_system


def look_at(request: UserRequest, loaded: Loaded, build: Build) -> int:
    if request.mode == "clean":
        raise PwflowError(
            "--clean is for Workflowfiles; a Makefile's files are removed by its own target, such as 'clean'"
        )
    if request.mode == "tasks":
        print(*target_names(loaded), sep="\n")
        return 0
    reasons = build.rehearse()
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


def target_names(loaded: Loaded) -> list[str]:
    targets = loaded.database.targets.values()
    return sorted(to_system(t.name) for t in targets if t.is_target and (t.name[0] != "." or "/" in t.name))


def _needs(target: Target) -> Iterator[Target]:
    return iter({need.alias or need: None for entry in target.entries or [target] for need, _ in entry.edges})


def _reached(goals: list[Target]) -> list[Target]:
    found = list(dict.fromkeys(goal.alias or goal for goal in goals))
    seen = set(found)
    for target in found:
        new = [need for need in _needs(target) if need not in seen]
        seen.update(new)
        found += new
    return found


def _draw(request: UserRequest, targets: list[Target], reasons: dict[Target, str]) -> None:
    from pwflow.cli.saving import draw
    from pwflow.views.graph import FRESH, GROUP, SOURCE, STALE, Vertex

    numbers = {target: number for number, target in enumerate(targets)}
    vertices = []
    for target in targets:
        state = STALE if target in reasons else FRESH if target.recipe else GROUP if target.edges else SOURCE
        family = None if state == SOURCE else id(target.recipe or target)
        name, needs = to_system(target.path), [numbers[need] for need in _needs(target)]
        vertices.append(
            Vertex(name, family, to_system(target.label or "") or name, state, reasons.get(target, ""), needs)
        )
    draw(request.subject, vertices, request.fold)
