"""Makes a task wait for the outputs of other tasks that it names without declaring them."""

from __future__ import annotations

from collections.abc import Iterable

from pwflow.store.records import Records
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.undeclared import Undeclared


class NamedOutputs:
    def __init__(self, plan: Plan, records: Records, undeclared: Undeclared) -> None:
        self._plan = plan
        self._records = records
        self._undeclared = undeclared
        self._asked: set[tuple[Task, str]] = set()

    def wait_for_recorded(self, tasks: list[Task]) -> list[Task]:
        """Goes by the tasks' records, so that no command has to be read. Returns as `Plan.add_after` does."""
        recorded, reference_of = self._undeclared.recorded, self._records.undeclared
        references = ((task, reference_of(task.name)) for task in tasks)
        return self._wait(tasks, ((task, [entry[0] for entry in recorded(to).files]) for task, to in references if to))

    def wait_for_named(self, tasks: list[Task], unsettled: list[Task]) -> list[Task]:
        """Goes by the text of those that may have to run."""
        of = self._undeclared.mentions.of
        found = ((task, of(task)) for task in unsettled if task.has_action)
        return self._wait(tasks, ((task, named.files - named.written) for task, named in found if named.files))

    def _wait(self, tasks: list[Task], named: Iterable[tuple[Task, Iterable[str]]]) -> list[Task]:
        mentions, producers = self._undeclared.mentions, self._plan.producers
        wanted: dict[Task, list[str]] = {}
        for task, keys in named:
            for key in filter(mentions.is_made, keys):
                is_declared = key in task.reads or key in task.makes
                if not (is_declared or (task, key) in self._asked or mentions.is_untracked(task, key)):
                    self._asked.add((task, key))
                    wanted.setdefault(task, []).append(key)
        if not wanted:
            return tasks
        tasks = self._plan.add_after(tasks, wanted)
        for task, keys in wanted.items():
            for producer in filter(None, map(producers.get, keys)):
                if producer not in task.deps:
                    mentions.comes_before.setdefault(producer.name, set()).add(task.name)
        return tasks
