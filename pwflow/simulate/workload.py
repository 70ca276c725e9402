"""The tasks that are simulated, and the least time that they could take.

They are read from an earlier run's log, from a trace in WfFormat, or from the current workflow.
"""

from __future__ import annotations

import json
import re
import reprlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from types import UnionType
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.cluster.choice import cluster_for
from pwflow.cluster.spec import HostSpec
from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration
from pwflow.errors import PwflowError, cannot_look
from pwflow.frontends.workflowfile.building.durations import Durations
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import FILE
from pwflow.frontends.workflowfile.planning.task import Task as Planned
from pwflow.frontends.workflowfile.preview import Preview
from pwflow.model.frontend import Read
from pwflow.model.resources import CORE, Request
from pwflow.remote.machine import usable_cores, usable_memory
from pwflow.state.runs import LogReader, has_event, list_runs
from pwflow.views.history import History
from pwflow.views.tally import inputs_first

if TYPE_CHECKING:
    from pwflow.state.events import LogEvent


_LEAST_SECONDS = 1e-4
_LARGEST_AMOUNT = 1e18


class SimulatedTask(NamedTuple):
    name: str
    family: Hashable
    seconds: float  # 0 for a group, which only stands for its inputs
    needs: Sequence[int]  # the positions of its dependencies, which come earlier in the workload
    reads: Sequence[Read] = ()
    makes: Sequence[tuple[str, int]] = ()
    request: Request = Request()
    may_copy: bool = True
    temp: bool = False
    priority: float = 0
    steal: bool = True


class Overheads(NamedTuple):
    start: float = 0.0  # the seconds before the first task begins
    task: float = 0.0  # the seconds for which each attempt holds its cores beyond its own time


class Workload(NamedTuple):
    origin: str
    tasks: list[SimulatedTask]
    hosts: tuple[HostSpec, ...] = ()  # the hosts that the tasks ran on, or would run on
    overheads: Overheads = Overheads()


def _cores_of(request: Request, smallest_host: int) -> float:
    """The fewest cores that a task takes on all its hosts together."""
    shares = [request.share(0), *[request.share(1)] * (request.nodes - 1)] if request.nodes > 1 else [request]
    whole = smallest_host * CORE
    return sum(whole if s.exclusive else s.cores if s.cores > 0 else max(CORE, whole + s.cores) for s in shares) / CORE


def demands_of(tasks: Sequence[SimulatedTask], seconds: Sequence[float], hosts: Sequence[HostSpec]) -> list[float]:
    """Each task's core seconds."""
    smallest = min(host.cores or 1 for host in hosts)
    cores = {request: _cores_of(request, smallest) for request in {task.request for task in tasks}}
    return [cores[task.request] * its for task, its in zip(tasks, seconds, strict=True)]


def earliest_ends(tasks: Sequence[SimulatedTask], seconds: Sequence[float], arrivals: Sequence[float]) -> list[float]:
    """When each task would end on a cluster with no limits."""
    ends: list[float] = []
    for number, task in enumerate(tasks):
        ready = max(map(ends.__getitem__, task.needs), default=arrivals[number])
        ends.append(ready + seconds[number])
    return ends


def parts_of(tasks: Sequence[SimulatedTask]) -> list[list[int]]:
    """The sets of tasks that have nothing to do with each other, in order."""
    leaders = list(range(len(tasks)))

    def leader(number: int) -> int:
        while leaders[number] != number:
            leaders[number] = number = leaders[leaders[number]]
        return number

    for number, task in enumerate(tasks):
        for need in task.needs:
            leaders[leader(need)] = leader(number)
    parts: dict[int, list[int]] = {}
    for number in range(len(tasks)):
        parts.setdefault(leader(number), []).append(number)
    return list(parts.values())


def without_last_groups(tasks: list[SimulatedTask]) -> list[SimulatedTask]:
    """Leave out targets such as `default`, which no work waits for, since they would join independent parts."""
    kept: set[int] = set()
    for number in reversed(range(len(tasks))):
        if tasks[number].seconds or number in kept:
            kept.update((number, *tasks[number].needs))
    positions = {number: position for position, number in enumerate(sorted(kept))}
    return [tasks[number]._replace(needs=[positions[need] for need in tasks[number].needs]) for number in positions]


class PastRun(History):
    """What an earlier run's log says of its tasks, its hosts, and the time that went into overheads."""

    def __init__(self, run: str) -> None:
        super().__init__(run)
        self._held = 0.0  # the seconds for which successes held their cores beyond their own time
        self._first_start = 0.0
        LogReader(run, without=("output",)).read(self.take)

    def take(self, event: LogEvent) -> None:
        if event["event"] == "attempt_started":
            self._first_start = self._first_start or event["time"]
        elif event["event"] == "attempt_ended" and event["cause"] == "ok" and event["id"] in self.running:
            self._held += event["time"] - self.running[event["id"]]["time"] - event["seconds"]
        super().take(event)

    @property
    def overheads(self) -> Overheads:
        """The start includes the time before the run's log began."""
        done = sum(attempt.cause == "ok" for attempt in self.attempts())
        if not done:
            return Overheads()
        unlogged = max(0.0, self.end["seconds"] - self.seconds) if self.end else 0.0
        return Overheads(unlogged + self._first_start - self.began, max(0.0, self._held / done))

    @property
    def cluster(self) -> tuple[HostSpec, ...]:
        used = {host for attempt in self.attempts() for host in attempt.hosts}
        hosts = [host for host in self.hosts_by_name() if host.name in used or host.name != "localhost"]
        return tuple(HostSpec(host.name, host.cores, host.mem or None) for host in hosts if host.cores)

    def workload(self) -> Workload:
        """The tasks that succeeded. The log does not say which are atomic, so any may be copied."""
        done = self.successes()
        if not done:
            raise PwflowError(f"no task of run {self.run} has succeeded, so there is nothing to simulate")
        positions: dict[int, int] = {}
        offers: dict[int, list[Read]] = {}
        tasks: list[SimulatedTask] = []
        for node in inputs_first(self.needs):
            needs = [need for need in self.needs[node] if need in positions]
            reads = list(dict.fromkeys(read for need in needs for read in offers[need]))
            task = SimulatedTask(f"task {node}", None, 0.0, [positions[need] for need in needs])
            if attempt := done.get(node):
                request = Request(round(attempt.cores * CORE), attempt.mem or 0, nodes=len(attempt.hosts))
                made = attempt.task, attempt.output_bytes or 0
                seconds = max(attempt.seconds, _LEAST_SECONDS)
                task = SimulatedTask(attempt.task, attempt.rule.label, seconds, task.needs, reads, [made], request)
            if attempt or needs:
                positions[node], offers[node] = len(tasks), [(*task.makes[0], None)] if attempt else reads
                tasks.append(task)
        return Workload(f"run {self.run}", without_last_groups(tasks), self.cluster, self.overheads)


def read_trace(path: str) -> Workload:
    """Read a trace in WfCommons' WfFormat."""
    try:
        with open(path, "rb") as file:
            document = json.load(file)
    except OSError as error:
        raise PwflowError(f"cannot read this file: {error.strerror}", (path, 0)) from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is not text")
        raise PwflowError(f"this is not JSON: {cause}", (path, getattr(error, "lineno", 0))) from None
    try:
        return _workload(path, _TraceObject(document, "the file"))
    except CycleError as error:
        problem = f"the task {error.args[1][0]} depends on itself"
    except ValueError as error:
        problem = str(error)
    raise PwflowError(f"this is not a trace in WfFormat 1.0 to 1.5: {problem}", (path, 0))


class _TraceObject:
    """A JSON object of the trace. Its methods raise a ValueError that names the bad field and its owner."""

    def __init__(self, fields: object, name: str) -> None:
        if not isinstance(fields, dict):
            raise ValueError(f"{name} is {_show(fields)}, and not an object")
        self.fields: dict[str, Any] = fields
        self._name = name

    def _get(self, key: str, kinds: type | UnionType, default: object) -> Any:
        value = default if self.fields.get(key) is None else self.fields[key]
        if not isinstance(value, kinds):
            raise self._wrong(key, value)
        return value

    def _wrong(self, key: str, value: object) -> ValueError:
        return ValueError(f"the {key} of {self._name} is {_show(value)}")

    def text(self, key: str, default: str | None = None) -> str:
        return str(self._get(key, str | int, default))

    def texts(self, key: str) -> list[str]:
        values = self._get(key, list, [])
        if not all(isinstance(value, str | int) for value in values):
            raise self._wrong(key, values)
        return list(map(str, values))

    def amount(self, key: str, default: float | None = None) -> float:
        value = self._get(key, str | int | float, default)
        with suppress(ValueError, OverflowError):
            if 0 <= float(value) < _LARGEST_AMOUNT:
                return float(value)
        raise self._wrong(key, value)

    def part(self, key: str, is_needed: bool = True) -> _TraceObject:
        name = f"the {key}" if is_needed else f"the {key} of {self._name}"
        return _TraceObject(self._get(key, dict, None if is_needed else {}), name)

    def parts(self, key: str, is_needed: bool = True) -> list[_TraceObject]:
        entries = self._get(key, list, None if is_needed else [])
        return [_TraceObject(entry, f"entry {n} in the {key} of {self._name}") for n, entry in enumerate(entries, 1)]

    def by_id(self, key: str, is_needed: bool = True) -> dict[str, _TraceObject]:
        found: dict[str, _TraceObject] = {}
        for entry in self.parts(key, is_needed):
            entry._name = name = entry.text("id")
            if found.setdefault(name, entry).fields != entry.fields:
                raise ValueError(f"two {key} of {self._name} have the id {name}")
        return found


def _show(value: object) -> str:
    return "missing" if value is None else reprlib.repr(value)


def _workload(path: str, document: _TraceObject) -> Workload:
    workflow = document.part("workflow")
    if "specification" not in workflow.fields and workflow.fields.keys() & {"tasks", "jobs"}:
        workflow = _as_version_1_5(workflow)
    if "specification" in workflow.fields and "execution" not in workflow.fields:
        raise PwflowError("this workflow has no 'execution', so the times of its tasks are not known", (path, 0))
    execution = workflow.part("execution")
    machines = execution.parts("machines", is_needed=False)
    cores = [int(machine.part("cpu", is_needed=False).amount("coreCount", 0)) for machine in machines]
    hosts = tuple(HostSpec(f"host{number}", each) for number, each in enumerate(cores, 1) if each)
    return Workload(path, _tasks(workflow.part("specification"), execution.by_id("tasks")), hosts)


def _as_version_1_5(workflow: _TraceObject) -> _TraceObject:
    """Until 1.4, each task (a job, until 1.2) had its own times and files, and named its parents. `size` is in KB."""
    tasks, files = [], {}
    for task in workflow.parts("tasks" if "tasks" in workflow.fields else "jobs"):
        linked: dict[str, list[str]] = {"input": [], "output": []}
        for file in task.parts("files", is_needed=False):
            name = file.text("name")
            files[name] = {"id": name, "sizeInBytes": file.amount("sizeInBytes", file.amount("size", 0) * 1000)}
            linked.setdefault(file.text("link"), []).append(name)
        renamed = {"runtimeInSeconds": task.fields.get("runtime"), "coreCount": task.fields.get("cores")}
        own = {"id": task.text("name"), "children": [], "inputFiles": linked["input"], "outputFiles": linked["output"]}
        tasks.append(renamed | task.fields | own)
    cpus = [machine.part("cpu", is_needed=False) for machine in workflow.parts("machines", is_needed=False)]
    execution = {"tasks": tasks, "machines": [{"cpu": {"coreCount": cpu.amount("count", 0)}} for cpu in cpus]}
    return _TraceObject({"specification": {"tasks": tasks, "files": [*files.values()]}, "execution": execution}, "it")


def _tasks(specification: _TraceObject, runs: dict[str, _TraceObject]) -> list[SimulatedTask]:
    files, described = specification.by_id("files", is_needed=False), specification.by_id("tasks")
    sizes = {name: int(file.amount("sizeInBytes")) for name, file in files.items()}
    parents = {name: task.texts("parents") for name, task in described.items()}
    for name, task in described.items():
        for child in task.texts("children"):
            parents.setdefault(child, []).append(name)
    positions: dict[str, int] = {}
    tasks: list[SimulatedTask] = []
    for name in TopologicalSorter(parents).static_order():
        if name not in described or name not in runs:
            raise ValueError(f"the task {name} is not among those {'executed' if name in described else 'specified'}")
        task, run, positions[name] = described[name], runs[name], len(tasks)
        program = run.part("command", is_needed=False).text("program", "")
        # Whatever starts with a shell would otherwise pass for one kind of task.
        family = program if program not in ("", "bash", "sh") else re.sub(r"(_ID)?[0-9]+$", "", name)
        title, seconds = task.text("name", name), round(run.amount("runtimeInSeconds"), 9)
        needs = [positions[parent] for parent in dict.fromkeys(parents[name])]
        reads = [(file, sizes.get(file, 0), None) for file in task.texts("inputFiles")]
        makes = [(file, sizes.get(file, 0)) for file in task.texts("outputFiles")]
        request = Request(cores=round(run.amount("coreCount", 1) * CORE) or CORE)
        tasks.append(SimulatedTask(title, family, seconds, needs, reads, makes, request))
    return tasks


def read_workflow(loaded: LoadedWorkflow, preview: Preview, warn: Callable[[str], object]) -> Workload:
    """The tasks that would run, or all if none would, with their declared or recorded times."""
    plan, durations = loaded.plan, Durations(loaded)
    due = {task for task, _ in preview.steps() if task.has_action and task not in preview.unknown}
    order, origin = preview.order, "this workflow"
    if not any(task.role is FILE for task in due):
        order, origin = plan.tasks, "this workflow, which is up to date"
        due = {task for task in order if task.has_action and task not in preview.unknown}
    positions: dict[Planned, int] = {}
    sizes: dict[str, int] = {}
    tasks: list[SimulatedTask] = []
    guessed = 0
    for planned in order:
        needs = [positions[dep] for dep in planned.deps if dep in positions]
        if planned in due:
            task = _task(loaded, planned, durations, sizes)._replace(needs=needs)
            guessed += not (durations.is_timed(planned) or callable(planned.declaration.properties.time))
            sizes.update(task.makes)
        elif needs:
            task = SimulatedTask(planned.name, None, 0.0, needs)
        else:
            continue
        positions[planned] = len(tasks)
        tasks.append(task)
    if preview.unknown:
        warn("tasks that wait on a `later` are left out, since its input is not built; --run takes an earlier run")
    if guessed:
        guess = show_duration(durations.usual)
        warn(f"no `time` and no earlier run tells the time of {count(guessed, 'task')}; each is taken to last {guess}")
    last = next((PastRun(run) for run in list_runs() if has_event(run, "attempt_ended")), None)
    hosts = _hosts(loaded.settings, last.cluster if last else ())
    return Workload(origin, without_last_groups(tasks), hosts, last.overheads if last else Overheads())


def _task(loaded: LoadedWorkflow, planned: Planned, durations: Durations, sizes: dict[str, int]) -> SimulatedTask:
    loaded.plan.flatten(planned)
    properties, record = planned.declaration.properties, loaded.records.success(planned.makes)
    try:
        seconds = loaded.actions.computed(planned, "time", 1) or durations.expected([planned])[0]
        request = loaded.actions.request(planned, 1)._replace(time=0)
    except OSError as error:
        raise cannot_look(error, planned.place) from None
    return SimulatedTask(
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
    """The hosts file's hosts, with missing sizes as the last run found them. Empty if some cores stay unknown."""
    cluster, found = cluster_for(settings), {spec.name: spec for spec in seen}
    hosts = []
    for spec in cluster.hosts:
        known = HostSpec("", usable_cores(), usable_memory()) if spec.is_local else found.get(spec.name, spec)
        hosts.append(spec._replace(cores=spec.cores or known.cores, mem=spec.mem or known.mem))
    for pool in cluster.pools:
        names = (f"{pool.shape.name}{number}" for number in range(pool.max_jobs * pool.nodes))
        hosts += (pool.shape._replace(name=name) for name in names)
    return tuple(hosts) if all(spec.cores for spec in hosts) else ()
