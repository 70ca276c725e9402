"""Makes tasks wait for the outputs that they read without declaring them. That may add the makers to the plan."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache

from pwflow.frontends.workflowfile.declaring.declaration import COMMAND_LINE
from pwflow.frontends.workflowfile.discovery.scanner import Keys
from pwflow.frontends.workflowfile.freshness.mentions import Mentions
from pwflow.frontends.workflowfile.freshness.undeclared import Undeclared
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import GROUP, Task, without_files
from pwflow.model.paths import show_some
from pwflow.state.records import Records


class UndeclaredOrder:
    def __init__(self, plan: Plan, records: Records, mentions: Mentions, undeclared: Undeclared) -> None:
        self._plan = plan
        self._records = records
        self._mentions = mentions
        self._undeclared = undeclared
        self._awaited: set[tuple[Task, str | Keys]] = set()
        self._group_for = cache(self._group_of_makers)

    def wait_for_recorded(self, tasks: list[Task]) -> list[Task]:
        """Make tasks wait for the outputs that their records name. Returns as `Plan.add_after` does."""
        undeclared = self._undeclared
        found = ((task, undeclared.load(to)) for task in tasks if (to := self._records.undeclared(task.name)))
        return self._wait(
            tasks, ((task, [entry[0] for entry in to.files], map(undeclared.keys_in, to.lists)) for task, to in found)
        )

    def wait_for_named(self, tasks: list[Task], unsettled: list[Task]) -> list[Task]:
        """The same for the outputs that the text of the unsettled tasks names."""
        of, plain = self._mentions.of, self._mentions.plain_rules
        found = (
            (task, of(task)) for task in unsettled if task.has_action and (task.reads or task.declaration not in plain)
        )
        return self._wait(
            tasks, ((task, to.files - to.written, to.lists) for task, to in found if to.files or to.lists)
        )

    def _wait(self, tasks: list[Task], named: Iterable[tuple[Task, Iterable[str], Iterable[Keys]]]) -> list[Task]:
        mentions, plan = self._mentions, self._plan
        wanted: dict[Task, list[tuple[Task, str | Keys]]] = {}
        """For each task, the makers to wait for, each with the name by which `comes_before` knows it."""
        for task, keys, lists in named:
            for key in filter(mentions.is_made, keys):
                is_declared = key in task.reads or key in task.makes
                is_declared = is_declared or task.name in plan.registry.outputs_with_log(key)
                if not (is_declared or (task, key) in self._awaited or mentions.is_untracked(task, key)):
                    self._awaited.add((task, key))
                    if maker := plan.maker_of(key):
                        wanted.setdefault(task, []).append((maker, maker.name))
            for each in self._undeclared.tracked(task, lists):
                if (task, each) not in self._awaited and (group := self._group_for(each)):
                    self._awaited.add((task, each))
                    wanted.setdefault(task, []).append((group, each))
        if not wanted:
            return tasks
        tasks = plan.add_after(tasks, {task: [maker for maker, _ in pairs] for task, pairs in wanted.items()})
        for task, pairs in wanted.items():
            deps = set(task.deps)
            for name in (name for maker, name in pairs if maker not in deps):
                mentions.comes_before.setdefault(name, set()).add(task.name)
        return tasks

    def _group_of_makers(self, keys: Keys) -> Task | None:
        """One task that stands for the makers of a list, so that its many readers do not each wait for all of them."""
        made = sorted(filter(self._mentions.is_made, keys))
        makers = [*dict.fromkeys(filter(None, map(self._plan.maker_of, made)))]
        return without_files(f"the makers of {show_some(made)}", GROUP, COMMAND_LINE, makers) if makers else None
