"""A task's action and resources, filled in for one attempt."""

from __future__ import annotations

import os
import sys
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, Declaration, Properties, Site
from pwflow.frontends.workflowfile.declaring.user_code import explain
from pwflow.frontends.workflowfile.freshness.recipes import Recipes, Templates, refuse_unfilled
from pwflow.frontends.workflowfile.freshness.stat_cache import StatCache
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import key_of
from pwflow.model.resources import Request, read_property, whole_mib
from pwflow.remote.patterns import Pattern
from pwflow.remote.view import Paths, TaskView, Values

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.commands.command import Template
    from pwflow.frontends.workflowfile.python.packing import Packer


_ONE_CORE = Request()


def as_operands(paths: tuple[str, ...]) -> tuple[str, ...]:
    """With `./` before each that a program would read as an option. The same tuple, if there is none."""
    if "\0-" not in "\0" + "\0".join(paths):
        return paths
    return tuple(["./" + path if path[0] == "-" else path for path in paths])


class Actions:
    def __init__(self, plan: Plan, recipes: Recipes, stat_cache: StatCache) -> None:
        self._plan = plan
        self._recipes = recipes
        self._stat_cache = stat_cache
        self._requests: dict[Properties, Request] = {DEFAULTS: _ONE_CORE} if recipes.plain else {}

    @cached_property
    def packer(self) -> Packer:
        from pwflow.frontends.workflowfile.python.packing import Packer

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
            for name, text in task.wildcards.items():
                if text[:1] == "-" and text in (*task.input, *task.output):
                    values[name] = "./" + text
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
            elif self._recipes.may_have_software(task):  # which may depend on its wildcards
                software_env = self._recipes.software_envs.of(task)
                return request._replace(software_env=software_env.kind) if software_env else request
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
            self._stat_cache.total_size(task),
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


# Finds the mistakes in tasks' actions before anything runs.


_MOST_SITES = 2000


class Validation:
    def __init__(self, actions: Actions, recipes: Recipes, templates: Templates) -> None:
        self._actions = actions
        self._recipes = recipes
        self._templates = templates
        self._sites: set[Site] = set()

    def check_all(self, tasks: list[Task], unsettled: list[Task]) -> None:
        """Raise for a mistake in any task that may run, and in one task of each line of the workflow."""
        self._check_by_line(tasks)
        passed: dict[Declaration, int] = {}  # for a rule, the number of inputs with which any ASCII names will do
        for task in unsettled:
            declaration = task.declaration
            is_vouched_for = passed.get(declaration) == len(task.input) and not task.parts
            if task.has_action and not (is_vouched_for and "".join(task.input + task.output).isascii()):
                self.check(task, inputs_are_known=not task.parts)
                if task.wildcards and self._stands_for_its_rule(task):
                    passed[declaration] = len(task.input)

    def _check_by_line(self, tasks: list[Task]) -> None:
        last = None
        for task in tasks:
            site = task.declaration.site
            if site is not last and site not in self._sites and len(self._sites) < _MOST_SITES and task.has_action:
                self._sites.add(last := site)
                refuse_unfilled(task)
                if isinstance(task.declaration.run, str):
                    self._templates.of(task)  # raises for a mistake, even if the task is up to date
                elif task.role is FILE:
                    self._recipes.fingerprint(task)

    def _stands_for_its_rule(self, task: Task) -> bool:
        properties = task.declaration.properties
        if task.role is not FILE or task.parts or callable(task.declaration.run):
            return False
        if properties.checkpoint or properties.nodes or self._recipes.may_have_software(task):
            return False
        return bool(self._templates.of(task).show_plain(task.input, task.output, task.wildcards or {}))

    def check(self, task: Task, inputs_are_known: bool = True) -> None:
        run, properties = task.declaration.run, task.declaration.properties
        if properties.checkpoint:
            self._actions.checkpoint(task)
        if self._recipes.may_have_software(task):
            self._recipes.software_envs.check(task)
        if callable(run):
            try:
                self._actions.packer.pack(run)
                self._actions.packer.pack_values(self._recipes.params(task))
            except PwflowError as error:
                raise PwflowError(error.message, error.place or task.place) from None
        elif "{" in str(run) or properties.atomic:
            self._check_command(task, inputs_are_known)
        if properties.first and "run" in properties.first:
            self._check_command(task, inputs_are_known, first=True)

    def _check_command(self, task: Task, inputs_are_known: bool, first: bool = False) -> None:
        properties, template = task.declaration.properties, self._templates.of(task, first)
        if properties.atomic and "output" not in template.uses and (first or "run" not in (properties.first or ())):
            raise PwflowError("an atomic command must write to {output}, which names a private path", task.place)
        if "checkpoint" in template.uses and not properties.checkpoint:
            raise PwflowError("the command uses {checkpoint}, but the task has no checkpoint", task.place)
        if "mem_mb" in template.uses and not (properties.mem or (first and (properties.first or {}).get("mem"))):
            raise PwflowError("the command uses {mem_mb}, but the task has no mem", task.place)
        if inputs_are_known:
            if "input_list" in template.uses and any("\n" in path for path in task.input):
                raise PwflowError("{input_list} has a path a line, and an input's name holds a newline", task.place)
            try:
                template.check(self._actions.values(task, template, task.output, 1, 1, "list"))
            except ValueError as error:
                raise PwflowError(str(error), task.place) from None
