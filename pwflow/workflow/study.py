"""A plan with its records: what every use of a workflow starts from, whether it builds, previews or cleans."""

from __future__ import annotations

from collections.abc import MutableMapping

from pwflow.errors import PwflowError, Warn
from pwflow.graph.paths import show_name, show_some
from pwflow.settings import Settings
from pwflow.store.records import Records
from pwflow.workflow.actions import Actions
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.freshness import Freshness
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.templates import Templates
from pwflow.workflow.validation import Validation


class Study:
    def __init__(self, plan: Plan, records: Records, settings: Settings, forcing: Forcing, warn: Warn) -> None:
        self.plan = plan
        self.records = records
        self.settings = settings
        self.forcing = forcing
        self.warn = warn
        self.templates = Templates()
        self.recipes = Recipes(plan, settings, self.templates, warn)
        self.freshness = self.new_freshness(plan.tokens)
        self.actions = Actions(plan, self.recipes, self.freshness.stock)
        self.validation = Validation(plan.root, self.actions, self.recipes, self.templates, warn)
        self.unsettled = self._settle(plan.tasks, plan.targets)
        """The tasks that may have to run, each after its inputs."""
        self.read_by_later: set[Task] = set()
        """What the functions that `expand_ahead` called have read. They read it in every run, so a temp must stay."""
        if forcing.unread and not plan.open_gates:
            warn(f"-W: no task reads {show_some(forcing.unread)}", None)
        self._warn_of_former_outputs()
        for attempt in records.all_unfinished():
            for key in attempt.outputs:
                if attempt.has_debris and key in plan.tokens and plan.producers[key] is None:
                    warn(f"{show_name(key)} is now a source, but it may be half written: its task did not finish", None)

    def _warn_of_former_outputs(self) -> None:
        while self.plan.source_targets:
            if self.records.success([key := self.plan.source_targets.pop()]):
                self.warn(f"{show_name(key)} was once made, but is taken for a source now: no task makes it", None)

    def new_freshness(self, tokens: MutableMapping[str, str]) -> Freshness:
        return Freshness(
            self.plan, self.records, self.recipes, self.forcing, self.settings.hash_limit, tokens, self.warn
        )

    def _settle(self, tasks: list[Task], wanted: list[Task]) -> list[Task]:
        unsettled = self.freshness.quick.settle(tasks, wanted)
        self.validation.check_all(tasks, unsettled)
        return unsettled

    def expand(self, gate: Task) -> tuple[list[Task], list[Task]]:
        """Returns the unsettled tasks that the gate adds, and all that it now waits for."""
        tasks, deps = self.plan.expand(gate)
        self.recipes.user_code_ran()
        self.forcing.note_expanded(gate)
        self._warn_of_former_outputs()
        try:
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
