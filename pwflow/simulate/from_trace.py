"""Reads a trace in WfCommons' WfFormat, from version 1.5 on."""

from __future__ import annotations

import json
import re
import reprlib
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from types import UnionType
from typing import Any

from pwflow.errors import PwflowError
from pwflow.graph.resources import CORE, Request
from pwflow.hosts.spec import HostSpec
from pwflow.simulate.workload import Task, Workload

_MOST = 1e18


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
        return _workload(path, _Entry(document, "the file"))
    except CycleError as error:
        problem = f"the task {error.args[1][0]} depends on itself"
    except ValueError as error:
        problem = str(error)
    raise PwflowError(f"this is not a trace in WfFormat 1.5: {problem}", (path, 0))


class _Entry:
    """An object of the trace. It raises ValueError, with the field and whose it is."""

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
            if 0 <= float(value) < _MOST:
                return float(value)
        raise self._wrong(key, value)

    def part(self, key: str, is_needed: bool = True) -> _Entry:
        return _Entry(
            self._get(key, dict, None if is_needed else {}), f"the {key}" + f" of {self._name}" * (not is_needed)
        )

    def parts(self, key: str, is_needed: bool = True) -> list[_Entry]:
        entries = self._get(key, list, None if is_needed else [])
        return [_Entry(entry, f"entry {n} in the {key} of {self._name}") for n, entry in enumerate(entries, 1)]

    def by_id(self, key: str, is_needed: bool = True) -> dict[str, _Entry]:
        found: dict[str, _Entry] = {}
        for entry in self.parts(key, is_needed):
            entry._name = name = entry.text("id")
            if found.setdefault(name, entry).fields != entry.fields:
                raise ValueError(f"two {key} of {self._name} have the id {name}")
        return found


def _show(value: object) -> str:
    return "missing" if value is None else reprlib.repr(value)


def _workload(path: str, document: _Entry) -> Workload:
    workflow = document.part("workflow")
    if "specification" not in workflow.fields and (version := document.fields.get("schemaVersion", "1.5")) != "1.5":
        raise ValueError(f"it has version {version}; convert it with WfCommons' tools")
    execution = workflow.part("execution")
    machines = execution.parts("machines", is_needed=False)
    cores = [int(machine.part("cpu", is_needed=False).amount("coreCount", 0)) for machine in machines]
    hosts = tuple(HostSpec(f"host{number}", each) for number, each in enumerate(cores, 1) if each)
    return Workload(path, _tasks(workflow.part("specification"), execution.by_id("tasks")), hosts)


def _tasks(specification: _Entry, runs: dict[str, _Entry]) -> list[Task]:
    files, described = specification.by_id("files", is_needed=False), specification.by_id("tasks")
    sizes = {name: int(file.amount("sizeInBytes")) for name, file in files.items()}
    parents = {name: task.texts("parents") for name, task in described.items()}
    for name, task in described.items():
        for child in task.texts("children"):
            parents.setdefault(child, []).append(name)
    positions: dict[str, int] = {}
    tasks: list[Task] = []
    for name in TopologicalSorter(parents).static_order():
        if name not in described or name not in runs:
            raise ValueError(
                f"the task {name} is not among those " + ("executed" if name in described else "specified")
            )
        task, run, positions[name] = described[name], runs[name], len(tasks)
        program = run.part("command", is_needed=False).text("program", "")
        # Whatever starts with a shell would otherwise pass for one kind of task.
        family = program if program not in ("", "bash", "sh") else re.sub(r"(_ID)?[0-9]+$", "", name)
        tasks.append(
            Task(
                task.text("name", name),
                family,
                round(run.amount("runtimeInSeconds"), 9),
                [positions[parent] for parent in dict.fromkeys(parents[name])],
                [(file, sizes.get(file, 0), None) for file in task.texts("inputFiles")],
                [(file, sizes.get(file, 0)) for file in task.texts("outputFiles")],
                Request(cores=round(run.amount("coreCount", 1) * CORE) or CORE),
            )
        )
    return tasks
