"""A task's action and resources, filled in for one attempt."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError
from pwflow.graph.paths import key_of
from pwflow.graph.properties import read_property
from pwflow.graph.resources import Request
from pwflow.graph.rounding import whole_mib
from pwflow.remote.patterns import Pattern
from pwflow.remote.view import Paths, TaskView, Values
from pwflow.workflow.declaring.properties import DEFAULTS, Properties
from pwflow.workflow.declaring.user_code import explain
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.reruns.stock import Stock

if TYPE_CHECKING:
    from pwflow.workflow.commands.command import Template
    from pwflow.workflow.python.packing import Packer

_ONE_CORE = Request()


def as_operands(paths: tuple[str, ...]) -> tuple[str, ...]:
    """With `./` before each that a program would read as an option. The same tuple, if there is none."""
    if "\0-" not in "\0" + "\0".join(paths):
        return paths
    return tuple(["./" + path if path[0] == "-" else path for path in paths])


class Actions:
    def __init__(self, plan: Plan, recipes: Recipes, stock: Stock) -> None:
        self._plan = plan
        self._recipes = recipes
        self._stock = stock
        self._requests: dict[Properties, Request] = {DEFAULTS: _ONE_CORE} if recipes.plain else {}

    @cached_property
    def packer(self) -> Packer:
        from pwflow.workflow.python.packing import Packer

        installed = tuple({prefix + os.sep for prefix in (sys.prefix, sys.base_prefix)})
        folders = [os.path.abspath(folder) for folder in sys.path]
        own = [folder for folder in folders if not folder.startswith(installed) and "-packages" not in folder]
        search_path = [key_of(folder, self._plan.root) for folder in own if os.path.isdir(folder)]
        return Packer(search_path, self._plan.registry.sources)

    def values(
        self,
        task: Task,
        template: Template,
        output: tuple[str, ...],
        cores: int,
        mem: int,
        input_list: str,
        hostfile: str = "HOSTFILE",
    ) -> dict[str, object]:
        """What a command's placeholders stand for."""
        uses, output_spans = template.uses, task.declaration.output_spans
        input, output = as_operands(task.input), as_operands(output)
        values: dict[str, object] = {
            "input": Paths(input, task.spans) if task.spans and "input" in uses else input,
            "output": Paths(output, output_spans) if output_spans else output,
            "task": task.name,
            "cores": cores,
            "mem_mb": mem and whole_mib(mem),
            "input_list": input_list,
        }
        if task.declaration.properties.nodes:
            values.update(hostfile=hostfile, mpirun=["mpirun", "--hostfile", hostfile])
        if task.wildcards:
            values.update(task.wildcards)
        if "params" in uses:
            values["params"] = self._recipes.params(task)
        if "checkpoint" in uses:
            path = self.checkpoint(task)
            values["checkpoint"] = path and as_operands((path,))[0]
        return values

    def checkpoint(self, task: Task) -> str | None:
        text = task.declaration.properties.checkpoint
        if not text or not task.wildcards:
            path = text
        else:
            try:
                pattern = Pattern(text)
            except ValueError as error:
                raise PwflowError(f"checkpoint: {error}", task.place) from None
            if set(pattern.names) != set(task.wildcards):
                names = ", ".join(f"{{{name}}}" for name in task.wildcards)
                raise PwflowError(f"checkpoint: it must hold just {names}, so that each task has its own", task.place)
            path = pattern.fill(task.wildcards)
        if path and (key := key_of(path, self._plan.root)) and (key in self._plan.producers or key in (".", "/")):
            raise PwflowError(f"checkpoint: {path} is also an input or output; give it a path of its own", task.place)
        return path

    def request(self, task: Task, attempt: int) -> Request:
        properties = task.declaration.properties
        request = self._requests.get(properties)
        if request is None:
            request = Request(
                self.computed(task, "cores", attempt),
                self.computed(task, "mem", attempt),
                self.computed(task, "gpus", attempt),
                properties.uses,
                properties.exclusive,
                properties.reserve,
                properties.allow,
                properties.deny,
                frozenset(properties.labels),
                properties.local,
                time=0 if callable(properties.time) else properties.time or 0,
                resumes=bool(properties.checkpoint),
            )
            if properties.nodes:
                request = _on_nodes(request, properties.nodes, properties.first or {})
            elif self._recipes.may_have_outfit(task):  # which may depend on its wildcards
                outfit = self._recipes.outfits.of(task)
                return request._replace(outfit=outfit.kind) if outfit else request
            if task.wildcards and not any(map(callable, (properties.cores, properties.mem, properties.gpus))):
                self._requests[properties] = request
        return request

    def computed(self, task: Task, name: str, attempt: int) -> Any:
        """A property that may be a function of `t`."""
        declaration = task.declaration
        value = getattr(declaration.properties, name)
        if not callable(value):
            return value
        wildcards = Values(task.wildcards or {})
        view = TaskView(
            task.name,
            Paths(task.input, task.spans),
            Paths(task.output, declaration.output_spans),
            wildcards,
            Values(self._recipes.params(task)),
            wildcards if declaration.properties.args else Values(),
            self._stock.total_size(task),
            attempt,
        )
        try:
            result = value(view)
        except Exception as error:
            raise explain(error, f"while finding the {name} of {task.name}", task.place) from None
        try:
            return getattr(DEFAULTS, name) if result is None else read_property(name, result)
        except ValueError as error:
            raise PwflowError(str(error), task.place) from None


def _on_nodes(request: Request, nodes: int, first: dict[str, Any]) -> Request:
    own: dict[str, Any] = {name: frozenset(value) if name == "labels" else value for name, value in first.items()}
    own.pop("run", None)
    head = request._replace(**own)
    return head if nodes == 1 else request._replace(nodes=nodes, first=head._replace(time=0) if own else None)
