"""What a Workflowfile's run tells its rivals and its heir: what it needs of each output, and how it makes it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import LONG_LIST
from pwflow.frontends.workflowfile.discovery.process import affects_result
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import DORMANT, FRESH, Task
from pwflow.model.frontend import NO_NEED, USES, WANTS, Need
from pwflow.remote.files.stamps import digest
from pwflow.state.folder import StateFolder
from pwflow.state.records import Label


def needs_of(loaded: LoadedWorkflow, tasks: list[Task]) -> Iterator[tuple[str, str, Need]]:
    for task in tasks:
        try:
            settings = loaded.recipes.settings(task)
            settings.pop(Label.SHAPE, None)  # it is not known until the task's inputs are
            recipe = digest(f"{loaded.recipes.action(task)}{sorted(settings.items())}")
        except PwflowError:
            continue  # its check reports that
        is_there = task.status == FRESH or (task.status == DORMANT and not task.is_temp)
        need: Need = USES if is_there else NO_NEED if task.status == DORMANT else WANTS
        yield from ((path, recipe, need) for path in task.makes)


def basis_of(loaded: LoadedWorkflow, task: Task) -> str:
    """A digest of the task's recipe and declared inputs. Mtimes count, as a file may have changed and back."""
    cache, recipes = loaded.stat_cache, loaded.recipes
    if len(task.reads) > LONG_LIST:
        inputs = cache.stored_inputs(task.reads)
    else:
        inputs = [(key, cache.state(key)[:3]) for key in task.reads]
    return digest(f"{recipes.action(task)}{sorted(recipes.settings(task).items())}{task.makes}{inputs}")


def has_same_variables(loaded: LoadedWorkflow, folder: StateFolder, run: str, task: Task, names: Iterable[str]) -> bool:
    """Whether those of the variables that count for the task are as they were in that dead run."""
    counts = loaded.freshness.undeclared.counts_variable
    return all(folder.had_variable(run, name) for name in names if affects_result(name) and counts(task, name))
