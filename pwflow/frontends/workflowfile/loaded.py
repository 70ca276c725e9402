"""A plan with its records: what every use of a workflow starts from, whether it builds, previews or cleans."""

from __future__ import annotations

from collections.abc import Container, MutableMapping
from functools import cached_property
from typing import TYPE_CHECKING

from pwflow.config.settings import Settings
from pwflow.errors import PwflowError, Warn
from pwflow.frontends.workflowfile.actions import Actions, Validation
from pwflow.frontends.workflowfile.freshness.check import Freshness
from pwflow.frontends.workflowfile.freshness.forcing import Forcing, FormerOutputs
from pwflow.frontends.workflowfile.freshness.recipes import Modules, Recipes, Templates
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import FILE, Task
from pwflow.model.paths import show_some
from pwflow.state.records import Records, Success

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.freshness.undeclared import Mentions, NamedOutputs


class LoadedWorkflow:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        settings: Settings,
        forcing: Forcing,
        warn: Warn,
        have_run: Container[str] = (),
    ) -> None:
        """`have_run` are the named tasks that an earlier pass of this run has done."""
        self.plan = plan
        self.records = records
        self.settings = settings
        self.forcing = forcing
        self.warn = warn
        self.templates = Templates(plan.registry.rules.all)
        self.recipes = Recipes(plan, settings, self.templates)
        self.freshness = self.new_freshness(plan.tokens, forcing)
        self.freshness.quick.have_run = have_run
        self.modules = Modules(plan.root, self.recipes)
        self.edited_by_tasks: set[str] = set()
        """Inputs that a task of this run plainly edits or moves by itself."""
        self.actions = Actions(plan, self.recipes, self.freshness.stat_cache)
        self.validation = Validation(self.actions, self.recipes, self.templates)
        self._former = FormerOutputs(plan, records)
        forcing.undeclared_files = lambda task: self.undeclared_files(task, records.success(task.makes))
        self.unsettled = self._settle(plan.tasks, plan.targets)
        """The tasks that may have to run, each after its inputs."""
        self.read_by_later: set[Task] = set()
        """What the functions that `expand_ahead` called have read. They read it in every run, so a temp must stay."""
        self._refuse_unread()

    def _refuse_unread(self) -> None:
        if not self.plan.open_gates and (unread := self.forcing.unread):
            raise PwflowError(f"-W: no task reads {show_some(unread)}")

    @cached_property
    def mentions(self) -> Mentions:
        from pwflow.frontends.workflowfile.freshness.undeclared import Mentions

        return Mentions(self.plan, self.records, self.recipes, self.templates)

    @cached_property
    def _named_outputs(self) -> NamedOutputs:
        from pwflow.frontends.workflowfile.freshness.undeclared import NamedOutputs

        return NamedOutputs(self.plan, self.records, self.freshness.undeclared)

    def new_freshness(self, tokens: MutableMapping[str, str], forcing: Forcing) -> Freshness:
        hash_limit = self.settings.hash_limit
        return Freshness(
            self.plan, self.records, self.recipes, forcing, hash_limit, tokens, lambda: self.mentions, self.warn
        )

    def undeclared_files(self, task: Task, record: Success | None) -> list[str]:
        """Those that a flattened task names, and those that its Python action opened last time. Some may not exist."""
        named, undeclared = self.mentions.of(task), self.freshness.undeclared
        recorded = undeclared.recorded(record.undeclared).files if record and callable(task.declaration.run) else []
        if not (named.files or named.globs or recorded):
            return []
        return undeclared.files(task, named, [entry[0] for entry in recorded])

    def undeclared_names(self, task: Task) -> list[str]:
        """For `--why`: the files that a task depends on without declaring them, then the variables with their `$`."""
        record, undeclared = self.records.success(task.makes), self.freshness.undeclared
        files = [key for key in self.undeclared_files(task, record) if self.freshness.stat_cache.token_if_any(key)]
        variables = {*self.mentions.of(task).variables, *undeclared.recorded(record and record.undeclared).variables}
        return [key for key in files if not undeclared.is_written(key)] + [
            "$" + name for name in sorted(variables) if undeclared.counts_variable(task, name)
        ]

    def _settle(self, tasks: list[Task], wanted: list[Task]) -> list[Task]:
        """Outputs that the tasks name without declaring them may add more tasks, and change their order."""
        while True:
            if self.records.has_undeclared_outputs():
                while (grown := self._named_outputs.wait_for_recorded(tasks)) is not tasks:
                    tasks = grown
            self._former.check_sources()
            unsettled = self.freshness.quick.settle(tasks, wanted)
            self._former.take_over(unsettled)
            self.validation.check_all(tasks, unsettled)
            if not unsettled or (grown := self._named_outputs.wait_for_named(tasks, unsettled)) is tasks:
                break
            tasks = grown
        for task in tasks if unsettled or self.plan.open_gates else ():
            if task.role is FILE and callable(task.declaration.run):
                self.modules.of(task)
        return unsettled

    def expand(self, gate: Task) -> tuple[list[Task], list[Task]]:
        """Returns the unsettled tasks that the gate adds, and all that it now waits for."""
        tasks, deps = self.plan.expand(gate)
        self.recipes.user_code_ran()
        self.forcing.note_expanded(gate)
        try:
            self._refuse_unread()
            return self._settle(tasks, deps), deps
        except PwflowError:
            self.plan.unlist(tasks)
            raise

    def expand_ahead(self, gate: Task) -> bool:
        """Expand a gate before the master starts. If that fails it stays open, and the master meets the error."""
        deps, read = gate.deps, gate.file_deps()
        try:
            self.expand(gate)
        except PwflowError as error:
            gate.deps = deps
            self.plan.fail_again(gate, error)
            return False
        self.read_by_later.update(read)
        return True
