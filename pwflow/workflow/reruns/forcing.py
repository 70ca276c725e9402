"""What the user wants redone whether or not it is stale: -B, --force and -W."""

from __future__ import annotations

from collections.abc import Sequence

from pwflow.graph.paths import key_of, parents_of, show_name
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import FILE, Task


class Forcing:
    def __init__(self, plan: Plan, always: bool = False, force: bool = False, what_if: Sequence[str] = ()) -> None:
        self._always = always
        self._changed = {key_of(path, plan.root) for path in what_if if path}
        self._holding_changed = self._changed.union(*map(parents_of, self._changed))
        self._named = set(plan.targets) if plan.targets_were_named and (force or always) else set()
        self._plan = plan
        self._forced: set[Task] = set()
        self._force(list(self._named))
        self.is_active = bool(always or self._changed or self._forced)
        self.unread = [path for path in what_if if not (path and _is_read(key_of(path, plan.root), plan))]

    def _force(self, pending: list[Task]) -> None:
        """A task with no action passes the force on to those that it stands for."""
        while pending:
            task = pending.pop()
            self._forced.add(task)
            for item in task.parts.input + task.parts.needs if task.parts and not task.has_action else ():
                inner = self._plan.producers.get(key_of(item, self._plan.root)) if isinstance(item, str) else item
                if inner and inner not in self._forced:
                    pending.append(inner)

    def note_expanded(self, gate: Task) -> None:
        if gate in self._named:  # it stood for a target
            self._named.update(self._plan.targets)
        if gate in self._forced:
            self._force([gate])

    def reason(self, task: Task) -> str | None:
        """For a flattened task."""
        if task.role is FILE and task.declaration.properties.keep and task not in self._named:
            return None
        if self._always or task in self._forced:
            return "it is forced"
        if self._changed:
            for key in task.reads:
                if key in self._holding_changed or not self._changed.isdisjoint(parents_of(key)):
                    return f"its input {show_name(key)} is taken as changed"
        return None


def _is_read(key: str, plan: Plan) -> bool:
    """Itself, as part of a directory, or as the folder of an input."""
    if any(path in plan.producers for path in (key, *parents_of(key))):
        return True
    return any(path.startswith(key + "/") for path in plan.producers)
