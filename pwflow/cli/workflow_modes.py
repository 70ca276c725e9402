"""The modes that load a Workflowfile: building it, looking at it, and tidying what it made.

A run with nothing to do passes through here, so whatever only another mode needs is imported late.
"""

from __future__ import annotations

import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import nullcontext, suppress

from pwflow.api import Workflow
from pwflow.cli.arguments import UserRequest
from pwflow.cli.output import say
from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS
from pwflow.frontends.workflowfile.declaring.loading import find_workflowfile
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.model.paths import show_name
from pwflow.running import Run, RunFailed, warning_once
from pwflow.state.folder import StateFolder, read_records
from pwflow.state.runlog import new_run_id
from pwflow.state.terminal import Terminal
from pwflow.views.console import Console, PlanningDisplay

_FAILED = 2
_LINES_AT_ONCE = 500
_kept: list[object] = []  # the process ends without freeing these, since a large graph is slow to free


def perform(request: UserRequest, settings: Settings) -> int:
    gc.disable()  # until there is work to do
    confirm = _confirm if sys.stdin and sys.stdin.isatty() else None
    run = None
    if request.mode == "run":
        terminal = Terminal()
        if request.detach and (status := terminal.fork(new_run_id())) is not None:
            return status
        terminal.outlast()
        run = Run(settings, confirm, terminal)
    planning = run.planning if run else PlanningDisplay(Console(), settings.silent or request.mode == "question")
    try:
        return _with_workflow(request, settings, run, planning)
    finally:
        planning.stop()


def target_names(settings: Settings) -> list[str]:
    """The targets and parameters that completion offers."""
    gc.disable()
    workflow = Workflow(dict(settings.params))
    workflow.include(find_workflowfile(settings.file))
    with workflow._active():
        names = [*workflow._registry.named, *workflow._registry.files]
        names += [name for name in workflow._registry.rule_names() if "{" not in name]
        with suppress(PwflowError):  # what rules make is known only from the plan of the default target, if it has one
            names += [key for task in workflow._plan(()).tasks for key in task.makes]
        return [*names, *(name + "=" for name in workflow._parameters.defaults)]


def _with_workflow(request: UserRequest, settings: Settings, run: Run | None, planning: PlanningDisplay) -> int:
    workflow = Workflow(dict(settings.params))
    planning.stage("reading the workflow", workflow._registry.files, "files declared")
    workflow.include(find_workflowfile(settings.file))
    if request.mode == "tasks":
        from pwflow.cli.listings import list_tasks

        planning.stop()
        workflow._parameters.check_all_read()
        _print(list_tasks(workflow._registry, workflow._parameters.defaults, request.targets))
        return 0
    with workflow._active():
        targets: list[object] = [*request.targets, *request.why]
        if request.mode == "prune":
            from pwflow.frontends.workflowfile import pruning

            targets = pruning.all_targets(workflow._registry, read_records())
        plan = workflow._plan(targets, lambda files: planning.stage("planning", files, "files found"))
        forcing = Forcing(plan, request.always, request.force, request.what_if)
        _kept.extend((plan, run))
        if run:
            try:
                run.build(plan, forcing, workflow._parameters.values)
            except RunFailed:
                return _FAILED  # the summary has named the failed tasks
            return 0
        planning.stage("checking what is up to date", plan.tasks, "tasks")
        warn = warning_once(lambda text: None if request.mode == "question" else planning.say("warning: " + text))
        changes_records = request.mode in ("clean", "touch", "prune") and not request.dry
        with StateFolder(settings.heartbeat, say) if changes_records else nullcontext() as folder:
            records = folder.records if folder else read_records()
            if request.mode == "touch":  # a former output that is named is accepted as a source
                records.forget(plan.source_targets)
            loaded = LoadedWorkflow(plan, records, settings, forcing, warn)
            if request.mode == "prune":
                planning.stop()
                pruner = pruning.Pruner(loaded, workflow._parameters.values)
                return _prune(pruner.prune(request.dry), request.dry, settings.silent)
            return _look(request, settings, loaded, planning)


def _look(request: UserRequest, settings: Settings, loaded: LoadedWorkflow, planning: PlanningDisplay) -> int:
    from pwflow.cli import listings
    from pwflow.frontends.workflowfile.preview import Preview

    if request.mode in ("clean", "touch"):
        planning.stop()
        return (_clean if request.mode == "clean" else _touch)(loaded, request.dry, settings.silent)
    cache = None
    if settings.cache and request.mode in ("dry", "why"):
        from pwflow.frontends.workflowfile.caching.lookup import CacheLookup

        cache = CacheLookup(loaded)
    preview = Preview(loaded, in_cache=cache.foresee if cache else None)
    planning.stop()
    if request.mode == "question":
        return 1 if next(preview.steps(), None) else 0
    if request.mode in ("build_software", "clean_software"):
        from pwflow.cli.software_modes import build_software, clean_software

        return build_software(loaded) if request.mode == "build_software" else clean_software(loaded, request.dry)
    if request.mode == "simulate":
        from pwflow.cli.simulating import simulate

        return simulate(request, settings, (loaded, preview))
    if request.mode == "graph":
        listings.draw_graph(request.subject, loaded.plan, preview, request.fold)
    elif request.mode == "prerequisites":
        _print(listings.list_prerequisites(loaded.plan))
    elif request.mode == "why":
        _print(listings.explain(loaded, preview, request.why))
    else:
        _print(listings.list_steps(preview, with_commands=not settings.silent))
        if asking := [task for task in preview.order if task in preview.stale and _asks_for_more(task)]:
            _warn_of_unmet(loaded, asking)
        due = len(preview.stale) + sum(task.has_action for task in preview.unknown if task not in preview.stale)
        if named := Counter(filter(None, [task.declaration.name for task in preview.order if task in preview.stale])):
            say("by rule: " + ", ".join(f"{name} {tasks:,}" for name, tasks in named.items()))
        more = ", and `later` may add more" * bool(preview.unknown)
        if cached := preview.cached:
            due -= len(cached)
            more = f", {len(cached):,} would come from the cache (saving {show_duration(sum(cached.values()))}){more}"
        say(f"{count(due, 'task')} would run{more}" if due or more else "nothing to do")
    return 0


def _asks_for_more(task: Task) -> bool:
    return task.has_action and task.declaration.properties is not DEFAULTS


def _warn_of_unmet(loaded: LoadedWorkflow, tasks: list[Task]) -> None:
    from pwflow.cli.unmet_requests import warn_of_unmet

    asking = defaultdict(list)
    for task in tasks:
        loaded.plan.flatten(task)
        with suppress(PwflowError, OSError):  # a function may compute it from an input that is still to be made
            request = loaded.actions.request(task, 1)
            asking[request].append(task.name)
    warn_of_unmet(asking, loaded.settings)


def _clean(loaded: LoadedWorkflow, dry: bool, silent: bool) -> int:
    from pwflow.frontends.workflowfile.cleaning import KEPT, clean

    status, named = 0, {key for task in loaded.plan.targets if loaded.plan.targets_were_named for key in task.makes}
    for path, reason in clean(loaded, dry):
        _tell_removal(path, reason, dry, silent)
        if reason and (reason is not KEPT or path in named):
            status = _FAILED
    return 0 if dry else status


def _prune(verdicts: Iterator[tuple[str, str | None]], dry: bool, silent: bool) -> int:
    from pwflow.frontends.workflowfile.cleaning import STUCK

    reasons = []
    for path, reason in verdicts:
        _tell_removal(path, reason, dry, silent)
        reasons.append(reason)
    if None not in reasons and not silent:
        say("nothing to prune")
    return _FAILED if any(reason and reason.startswith(STUCK) for reason in reasons) else 0


def _tell_removal(path: str, reason: str | None, dry: bool, silent: bool) -> None:
    if reason:
        say(f"{show_name(path)} stays: {reason}")
    elif dry or not silent:
        print("would remove" if dry else "removed", show_name(path))


def _touch(loaded: LoadedWorkflow, dry: bool, silent: bool) -> int:
    from pwflow.frontends.workflowfile.cleaning import accept_existing

    accepted, refused = accept_existing(loaded)
    if not dry:
        loaded.recipes.save_versions()
    for task in accepted if dry or not silent else ():
        print("would accept" if dry else "accepted", show_name(task.name))
    for task, cause in refused:
        say(f"{show_name(task.name)} is not accepted: {cause}")
    return _FAILED if refused and not dry else 0


def _confirm() -> bool:
    print("pwflow: go on? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _print(lines: Iterator[str]) -> None:
    """Prints many lines at a time, even where Python is told not to buffer."""
    batch: list[str] = []
    try:
        for line in lines:
            batch.append(line)
            if len(batch) == _LINES_AT_ONCE:
                text, batch = "\n".join(batch), []
                sys.stdout.write(text + "\n")
    finally:
        sys.stdout.writelines(line + "\n" for line in batch)
