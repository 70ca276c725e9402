"""For `-n`: the tasks that no host or pool could run, as far as that is known with no login."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from pwflow.cluster.choice import cluster_for
from pwflow.cluster.registry import HostRegistry, prospect_of
from pwflow.config.units import count
from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import Task
from pwflow.master.policy import policy_of
from pwflow.model.paths import show_name
from pwflow.model.resources import Request
from pwflow.remote.machine import usable_cores, usable_gpus, usable_memory
from pwflow.scheduler import messages as m
from pwflow.scheduler.scheduler import Scheduler


def unmet_requests(loaded: LoadedWorkflow, tasks: list[Task]) -> Iterator[str]:
    """A line for each cause, in the words with which a run would fail those tasks."""
    asking: dict[Request, list[Task]] = {}
    for task in tasks:
        loaded.plan.flatten(task)
        with suppress(PwflowError, OSError):  # a function may compute it from an input that is still to be made
            asking.setdefault(loaded.actions.request(task, 1), []).append(task)
    try:
        scheduler = _scheduler(loaded, any(request.gpus for request in asking))
    except PwflowError as error:
        yield f"a run would stop, since {error}"
        return
    unfit: dict[str, list[Task]] = {}
    for request, alike in asking.items():
        if cause := scheduler.why_unfit(request):
            unfit.setdefault(cause, []).extend(alike)
    for cause, (first, *others) in unfit.items():
        more = f" and {count(len(others), 'other task')}" if others else ""
        yield f"{show_name(first.name)}{more} would fail: {cause}"


def _scheduler(loaded: LoadedWorkflow, counts_gpus: bool) -> Scheduler:
    """One that knows this machine's size, and what is declared of the other hosts."""
    settings = loaded.settings
    cluster = cluster_for(settings)
    registry = HostRegistry(cluster, lambda event: None, lambda event: None)
    shapes = registry.shapes
    for index, spec in enumerate(registry.specs):
        if spec.is_local:
            gpus = len(usable_gpus()) if counts_gpus and spec.gpus is None else spec.gpus
            cores, mem = spec.cores or usable_cores(), spec.mem or usable_memory()
            shapes[index] = shapes[index]._replace(cores=cores, mem=mem, gpus=gpus)
    scheduler = Scheduler(shapes, policy_of(settings))
    for pool in cluster.pools:  # a pool may start hosts for whichever image a task has
        scheduler.handle(m.Expect(prospect_of(pool, 0)._replace(images=None)))
    if settings.listen:
        scheduler.handle(m.Expect(m.Prospect("joiners", is_open=True)))
    return scheduler
