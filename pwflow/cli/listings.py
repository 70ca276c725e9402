"""What -T, -P, -n, --why and --graph show of a Workflowfile. Nothing here changes a file of the project."""

from __future__ import annotations

from collections.abc import Iterator

from pwflow.cli.output import draw
from pwflow.errors import show_place
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import GROUP, LATER, Task
from pwflow.frontends.workflowfile.preview import Preview
from pwflow.model.paths import key_of, show_name

_FEW_FILES = 20
_MOST_CAUSES = 30


def list_tasks(registry: Registry, params: dict[str, object], words: list[str]) -> Iterator[str]:
    """The lines of -T. With `words`, only the tasks whose names hold one of them are listed."""
    files = list(dict.fromkeys(registry.files.values()))
    hidden = 0
    if len(files) > _FEW_FILES and not words:
        hidden = len(files)
        shown = {(file.site, file.name, file.description): file for file in files if file.name or file.description}
        files = list(shown.values())
        hidden -= len(files)
    sections = {
        "Tasks": list(registry.named.values()),
        "Files": files,
        "Rules": [r.declaration for r in registry.rules.all],
    }
    for heading, declarations in sections.items():
        rows = []
        for declaration in declarations:
            args = declaration.properties.args
            name = show_name(str(declaration)) + f"[{','.join(args)}]" * bool(args)
            name = f"{declaration.name}: {name}" if declaration.name and declaration.name != name else name
            if not words or any(word in name for word in words):
                rows.append((name, declaration.description))
        if heading == "Files" and hidden:
            rows.append((f"({hidden:,} more; -T WORD lists those that hold WORD)", ""))
        yield from _section(heading, rows)
    if not words:
        yield from _section("Params", [(f"{name}={default}", "") for name, default in params.items()])


def _section(heading: str, rows: list[tuple[str, str]]) -> Iterator[str]:
    if rows:
        yield heading + ":"
        width = min(40, max((len(name) for name, text in rows if text), default=0))
        yield from (f"  {name:{width}}  {text}".rstrip() for name, text in rows)


def list_prerequisites(plan: Plan) -> Iterator[str]:
    for task in reversed(plan.tasks):
        if task.has_action or (task.role is GROUP and task.parts):
            yield show_name(task.name)
            yield from (f"    {show_name(name)}" for name in dict.fromkeys(_prerequisites(task, plan)))


def _prerequisites(task: Task, plan: Plan) -> Iterator[str]:
    pending: list[str | Task] = list(task.parts.input + task.parts.needs if task.parts else task.reads)[::-1]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield key_of(item, plan.root)
        elif item.role is LATER and item not in plan.unexpanded and item.parts:
            pending += item.parts.input[::-1]
        else:
            yield item.name
    reads = set(task.reads)
    yield from (dep.name for dep in task.deps if dep.has_action and reads.isdisjoint(dep.makes))


def list_steps(preview: Preview, with_commands: bool) -> Iterator[str]:
    for task, reason in preview.steps():
        if with_commands and (command := preview.command(task)):
            reason += "\n    " + command.replace("\n", "\n    ")
        yield f"{show_name(task.name)}: {reason}"


def explain(loaded: LoadedWorkflow, preview: Preview, names: list[str]) -> Iterator[str]:
    """Each named task with its reason, and under it the tasks before it that would run too."""
    plan, reasons = loaded.plan, dict(preview.steps())
    for name, target in _explained(plan, names):
        if target is None:
            yield f"{show_name(name)}: it is a source file, which no task makes"
            continue
        causes, seen, pending = [], {target}, [target]
        while pending:
            for dep in pending.pop().deps:
                if dep not in seen and (dep in reasons or not dep.has_action):
                    seen.add(dep)
                    pending.append(dep)
                    causes += [dep] * (dep in reasons)
        verdict = reasons.get(target) or ("it needs tasks that would run" if causes else "it is up to date")
        rule = target.declaration.name and target.declaration.name + ", "
        yield f"{show_name(name)} ({rule}{show_place(target.place)}): {verdict}"
        if target.makes and (found := loaded.freshness.undeclared.names(target)):
            yield "  it also depends on " + ", ".join(map(show_name, found))
        if target.has_action and loaded.recipes.may_have_software(target):
            yield from ("  " + line for line in loaded.recipes.software_envs.explain(target))
        yield from (f"  {show_name(cause.name)}: {reasons[cause]}" for cause in causes[:_MOST_CAUSES])
        if len(causes) > _MOST_CAUSES:
            yield f"  and {len(causes) - _MOST_CAUSES:,} more; -n lists them all"


def _explained(plan: Plan, names: list[str]) -> Iterator[tuple[str, Task | None]]:
    for name in names:
        named = [task for task in plan.targets if task.name == name]
        if name in plan.selections:
            yield from ((task.name, task) for task in dict.fromkeys([*plan.selections[name].tasks, *named]))
        else:
            yield name, named[0] if named else plan.producers.get(key_of(name, plan.root))


def draw_graph(path: str, plan: Plan, preview: Preview, fold_over: int | None) -> None:
    """Draws the tasks, and the sources that they read."""
    from pwflow.views import graph

    reasons = dict(preview.steps())
    numbers = {task: number for number, task in enumerate(plan.tasks)}
    sources: dict[str, int] = {}
    vertices = []
    for task in plan.tasks:
        needs = [numbers[dep] for dep in task.deps if dep in numbers]
        needs += [sources.setdefault(key, len(numbers) + len(sources)) for key in _sources(task, plan)]
        settled = graph.FRESH if task.has_action else graph.GROUP
        state = graph.STALE if task in preview.stale else graph.UNKNOWN if task in reasons else settled
        label = task.declaration.output[0] if task.wildcards and task.has_action else task.name
        label = task.declaration.name or label
        family = task.declaration.site, task.declaration.name, task.role
        vertices.append(graph.Vertex(task.name, family, label, state, reasons.get(task, ""), needs))
    draw(path, vertices + [graph.Vertex(key, None, key, graph.SOURCE, "", ()) for key in sources], fold_over)


def _sources(task: Task, plan: Plan) -> list[str]:
    items = task.parts.input + task.parts.needs if task.parts else task.reads
    keys = (key_of(item, plan.root) for item in items if isinstance(item, str))
    return [key for key in keys if plan.producers.get(key) is None]
