"""Finds the mistakes in tasks' actions before anything runs."""

from __future__ import annotations

from pwflow.errors import PwflowError
from pwflow.workflow.actions import Actions
from pwflow.workflow.declaring.declaration import Declaration, Site
from pwflow.workflow.filling import refuse_unfilled
from pwflow.workflow.planning.task import FILE, Task
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.templates import Templates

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
        if properties.checkpoint or properties.nodes or self._recipes.may_have_outfit(task):
            return False
        return bool(self._templates.of(task).show_plain(task.input, task.output, task.wildcards or {}))

    def check(self, task: Task, inputs_are_known: bool = True) -> None:
        run, properties = task.declaration.run, task.declaration.properties
        if properties.checkpoint:
            self._actions.checkpoint(task)
        if self._recipes.may_have_outfit(task):
            self._recipes.outfits.check(task)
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
