"""What the user wants redone whether or not it is stale: -B, --force and -W."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import FILE, GROUP, Task
from pwflow.model.paths import key_of, parents_of, show_name, show_some


class Forcing:
    """The tasks that the command line forces. Making one raises PwflowError if a source is named to be remade."""

    def __init__(self, plan: Plan, always: bool = False, force: bool = False, what_if: Sequence[str] = ()) -> None:
        self._always = always
        self._plan = plan
        self._what_if = {path: self._names_of(key_of(path, plan.root)) if path else set() for path in what_if}
        self._changed: set[str] = set().union(*self._what_if.values())
        self._holding_changed = self._changed.union(*map(parents_of, self._changed))
        self._named = set(plan.targets) if plan.targets_were_named and (force or always) else set()
        self.undeclared_files: Callable[[Task], Sequence[str]] = lambda task: ()
        """What a flattened file task depends on without declaring it. `LoadedWorkflow` sets this."""
        self._forced: set[Task] = set()
        self._needed_from: dict[Task, str] = {}
        self._force(list(self._named))
        self.is_active = bool(always or self._changed or self._forced)
        sources = [key for key in plan.source_targets if not (key in plan.directories and plan.directories[key].deps)]
        if (force or always) and sources:
            raise PwflowError(f"no task makes {show_some(sources)}, so it cannot be remade")

    @property
    def unread(self) -> list[str]:
        """The paths of -W that no task reads: itself, as part of a directory, or as the folder of an input."""
        if not self._what_if:
            return []
        keys = set(self._plan.producers)
        for task in self._plan.tasks:
            if task.role is FILE:
                self._plan.flatten(task)
                keys.update(self.undeclared_files(task))
        read = {name for key in keys for name in self._names_of(key)}
        holding = read.union(*map(parents_of, read))
        return [
            path
            for path, names in self._what_if.items()
            if not any(name in holding or not read.isdisjoint(parents_of(name)) for name in names)
        ]

    def _names_of(self, key: str) -> set[str]:
        """The key, and each location on the way through its links."""
        return {key, *self._plan.locations.chain(key)}

    def _force(self, pending: list[Task]) -> None:
        """A task with no action passes the force on to those that it stands for."""
        while pending:
            task = pending.pop()
            self._forced.add(task)
            if task.role is GROUP and not task.parts:  # it stands for the writers of a directory
                pending += task.deps
            for item in task.parts.input + task.parts.needs if task.parts and not task.has_action else ():
                inner = self._plan.producers.get(key_of(item, self._plan.root)) if isinstance(item, str) else item
                if inner and inner not in self._forced:
                    pending.append(inner)

    def ask_again(self, task: Task, key: str) -> bool:
        """Have a task run for a log or side file that another needs. Returns False if that was asked before."""
        is_new, self.is_active = task not in self._needed_from, True
        self._needed_from.setdefault(task, key)
        return is_new

    def note_expanded(self, later: Task) -> None:
        if later in self._named:  # it stood for a target
            self._named.update(self._plan.targets)
        if later in self._forced:
            self._force([later])

    def reason(self, task: Task) -> str | None:
        """Why a flattened task is forced, if it is."""
        if task.role is FILE and task.declaration.properties.keep and task not in self._named:
            return None
        if self._always or task in self._forced:
            return "it is forced"
        if task in self._needed_from:
            return f"another task needs {show_name(self._needed_from[task])} from it"
        if self._changed:
            for key in (*task.reads, *(self.undeclared_files(task) if task.role is FILE else ())):
                for name in self._names_of(key):
                    if name in self._holding_changed or not self._changed.isdisjoint(parents_of(name)):
                        return f"its input {show_name(key)} is taken as changed"
        return None
