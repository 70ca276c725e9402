"""Reads a trace in WfCommons' WfFormat, from version 1.5 on."""

from __future__ import annotations

import json
import math
import re
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pwflow.errors import PwflowError
from pwflow.graph.resources import CORE, Request
from pwflow.hosts.spec import HostSpec
from pwflow.simulate.workload import Task, Workload


def read_trace(path: str) -> Workload:
    try:
        with open(path, "rb") as file:
            document = json.load(file)
    except OSError as error:
        raise PwflowError(f"cannot read this file: {error.strerror}", (path, 0)) from None
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is not text")
        raise PwflowError(f"this is not JSON: {cause}", (path, getattr(error, "lineno", 0))) from None
    try:
        workflow = document["workflow"]
        if "specification" not in workflow and "schemaVersion" in document:
            raise ValueError(f"it has version {document['schemaVersion']}; convert it with WfCommons' tools")
        machines = workflow["execution"].get("machines") or ()
        cores = [int(_amount(machine.get("cpu", {}), "coreCount", "a machine", 0)) for machine in machines]
        hosts = tuple(HostSpec(f"host{number}", each) for number, each in enumerate(cores, 1) if each)
        return Workload(path, _tasks(workflow["specification"], workflow["execution"]["tasks"]), hosts)
    except CycleError as error:
        problem = f"the task {error.args[1][0]} depends on itself"
    except KeyError as error:
        problem = f"{error} is missing"
    except (ValueError, TypeError, AttributeError) as error:
        problem = str(error) if type(error) is ValueError else f"a value has the wrong type ({error})"
    raise PwflowError(f"this is not a trace in WfFormat 1.5: {problem}", (path, 0))


def _tasks(specification: dict[str, Any], executions: list[dict[str, Any]]) -> list[Task]:
    sizes = {file["id"]: int(_amount(file, "sizeInBytes", file["id"])) for file in specification.get("files", ())}
    runs = {run["id"]: run for run in executions}
    described = {task["id"]: task for task in specification["tasks"]}
    if len(described) < len(specification["tasks"]):
        raise ValueError("two tasks have the same id")
    parents = {name: list(task.get("parents", ())) for name, task in described.items()}
    for name, task in described.items():
        for child in task.get("children", ()):
            parents.setdefault(child, []).append(name)
    positions: dict[str, int] = {}
    tasks: list[Task] = []
    for name in TopologicalSorter(parents).static_order():
        if name not in described or name not in runs:
            raise ValueError(
                f"the task {name} is not among those " + ("executed" if name in described else "specified")
            )
        task, run, positions[name] = described[name], runs[name], len(tasks)
        program = (run.get("command") or {}).get("program")
        # Whatever starts with a shell would otherwise pass for one kind of task.
        family = program if program not in (None, "bash", "sh") else re.sub(r"(_ID)?[0-9]+$", "", str(name))
        tasks.append(
            Task(
                str(task.get("name", name)),
                family,
                _amount(run, "runtimeInSeconds", name),
                [positions[parent] for parent in dict.fromkeys(parents[name])],
                [(file, sizes.get(file, 0), None) for file in task.get("inputFiles", ())],
                [(file, sizes.get(file, 0)) for file in task.get("outputFiles", ())],
                Request(cores=round(_amount(run, "coreCount", name, 1) * CORE) or CORE),
            )
        )
    return tasks


def _amount(entry: dict[str, Any], key: str, owner: str, default: float | None = None) -> float:
    value: Any = default if entry.get(key) is None else entry[key]
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"the {key} of {owner} is {'missing' if value is None else repr(value)}")
