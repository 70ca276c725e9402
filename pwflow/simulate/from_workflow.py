"""The tasks of the current workflow that would run, with their declared or recorded times."""

from __future__ import annotations

from collections.abc import Callable

from pwflow.errors import cannot_look
from pwflow.hosts.choice import cluster_for
from pwflow.hosts.spec import HostSpec
from pwflow.remote.machine import usable_cores, usable_memory
from pwflow.settings import Settings
from pwflow.simulate.from_run import PastRun
from pwflow.simulate.workload import Overheads, Task, Workload, without_last_groups
from pwflow.store.runs import first_event, list_runs
from pwflow.units import count, show_duration
from pwflow.workflow.building.durations import Durations
from pwflow.workflow.planning.task import FILE
from pwflow.workflow.planning.task import Task as Planned
from pwflow.workflow.preview import Preview
from pwflow.workflow.study import Study


def read_workflow(study: Study, preview: Preview, warn: Callable[[str], object]) -> Workload:
    """If none would run, all of them."""
    plan, durations = study.plan, Durations(study)
    due = {task for task, _ in preview.steps() if task.has_action and task not in preview.unknown}
    order, origin = preview.order, "this workflow"
    if not any(task.role is FILE for task in due):
        order, origin = plan.tasks, "this workflow, which is up to date"
        due = {task for task in order if task.has_action and task not in preview.unknown}
    positions: dict[Planned, int] = {}
    sizes: dict[str, int] = {}
    tasks: list[Task] = []
    guessed = 0
    for planned in order:
        needs = [positions[dep] for dep in planned.deps if dep in positions]
        if planned in due:
            task = _task(study, planned, durations, sizes)._replace(needs=needs)
            guessed += not (durations.is_timed(planned) or callable(planned.declaration.properties.time))
            sizes.update(task.makes)
        elif needs:
            task = Task(planned.name, None, 0.0, needs)
        else:
            continue
        positions[planned] = len(tasks)
        tasks.append(task)
    if preview.unknown:
        warn("tasks that wait on a `later` are left out, since its input is not built; --run takes an earlier run")
    if guessed:
        guess = show_duration(durations.usual)
        warn(f"no `time` and no earlier run tells the time of {count(guessed, 'task')}; each is taken to last {guess}")
    last = next((PastRun(run) for run in list_runs() if first_event(run, "attempt_ended")), None)
    hosts = _hosts(study.settings, last.cluster if last else ())
    return Workload(origin, without_last_groups(tasks), hosts, last.overheads if last else Overheads())


def _task(study: Study, planned: Planned, durations: Durations, sizes: dict[str, int]) -> Task:
    study.plan.flatten(planned)
    properties, record = planned.declaration.properties, study.records.success(planned.makes)
    try:
        seconds = study.actions.computed(planned, "time", 1) or durations.expected(planned)
        request = study.actions.request(planned, 1)._replace(time=0)
    except OSError as error:
        raise cannot_look(error, planned.place) from None
    return Task(
        planned.name,
        planned.declaration.site,
        seconds,
        (),
        [(key, sizes[key], None) for key in planned.reads if key in sizes],
        [(output.path, output.size) for output in record.outputs] if record else (),
        request,
        properties.may_copy,
        planned.is_temp,
        properties.priority,
        properties.steal,
    )


def _hosts(settings: Settings, seen: tuple[HostSpec, ...]) -> tuple[HostSpec, ...]:
    """What the hosts file leaves out is as the last run found it. None, if that does not tell."""
    cluster, found = cluster_for(settings), {spec.name: spec for spec in seen}
    hosts = []
    for spec in cluster.hosts:
        known = HostSpec("", usable_cores(), usable_memory()) if spec.is_local else found.get(spec.name, spec)
        hosts.append(spec._replace(cores=spec.cores or known.cores, mem=spec.mem or known.mem))
    for pool in cluster.pools:
        names = (f"{pool.shape.name}{number}" for number in range(pool.max_jobs * pool.nodes))
        hosts += (pool.shape._replace(name=name) for name in names)
    return tuple(hosts) if all(spec.cores for spec in hosts) else ()
