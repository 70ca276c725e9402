"""--prune deletes what pwflow made for tasks that the workflow no longer has, and the copies that it has set aside.

The workflow has what its named tasks and declared files need, and what an earlier run was asked for by name, for as
long as a rule can make that. As with --clean, only a file that is still as a task left it is ever deleted.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.cleaning import KEPT, Verdicts, delete
from pwflow.frontends.workflowfile.declaring.declaration import COMMAND_LINE, Declaration
from pwflow.frontends.workflowfile.declaring.registry import Registry
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.refusals import Missing
from pwflow.frontends.workflowfile.planning.search import Search
from pwflow.frontends.workflowfile.planning.task import FILE
from pwflow.frontends.workflowfile.preview import Preview
from pwflow.model.paths import folder_of, key_of, parents_of, show_name
from pwflow.remote.files.aside import FAILED, OLD, copy_name, numbered
from pwflow.remote.files.outputs import mark_of_failed_copy
from pwflow.remote.files.stamps import is_as_made
from pwflow.state.journal import FAILED_COPIES, SHARED
from pwflow.state.records import Records, Success

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.planning.task import Task


def all_targets(registry: Registry, records: Records) -> list[object]:
    """The targets whose plan holds every task that the workflow has."""
    declared = [each for each in registry.named.values() if not each.properties.args]
    declared += [each for each in dict.fromkeys(registry.files.values()) if each.run is not None or each.input]
    runs = [json.loads(text) for text in records.journal.tables[SHARED].values() if text.startswith('{"run"')]
    targets: list[object] = [*declared]
    search = Search(registry)
    for word in dict.fromkeys(word for run in runs for word in run["targets"]):
        with suppress(PwflowError):
            found = search.resolve((word,), COMMAND_LINE)
            targets += [word] * (not isinstance(found, Missing) and bool(found[1]))
    return targets


class Pruner:
    """`loaded` is for the plan of `all_targets`, and `parameters` are what `param` has returned."""

    def __init__(self, loaded: LoadedWorkflow, parameters: Mapping[str, object]) -> None:
        self._loaded = loaded
        self._plan = plan = loaded.plan
        self._records = records = loaded.records
        self._parameters = parameters
        for task, later in Preview(loaded).unknown.items():  # this expands what `later` can
            if task is later and all(records.success(dep.makes) for dep in later.file_deps()):
                cause = f"what {later.name} adds is unknown while its input is not up to date; build that first"
                raise PwflowError(f"nothing is pruned: {cause}", later.place)
        tasks = [task for task in plan.tasks if task.role is FILE]
        self._live = {plan.locations.of(key): task for task in tasks for key in task.makes}
        self._rules_in_use = {task.declaration for task in tasks}
        used = {key for key, task in plan.producers.items() if task is None}.union(plan.registry.files)
        used.update(plan.registry.tables, (key_of(path, plan.root) for path in plan.registry.sources))
        for task in tasks:
            plan.flatten(task)
            record = records.success(task.makes)
            used.update(loaded.freshness.undeclared.expected(task, record))
            used.update(output.path for output in (record.outputs if record else ()) if output.link)
        self._used = {location for key in used for location in plan.locations.chain(key)}.union(self._live)
        self._holding_used = {parent for location in self._used for parent in parents_of(location)}

    def prune(self, dry: bool) -> Iterator[tuple[str, str | None]]:
        """Yields as `clean` does. All files are judged before the first is deleted."""
        records = self._records
        verdicts: list[tuple[list[str], Verdicts]] = []
        for name in dict.fromkeys([*records.done, *records.started]):
            record, unfinished = records.success([name]), records.unfinished([name])
            outputs = [made.path for made in record.outputs] if record else []
            outputs = list(dict.fromkeys([*outputs, *(unfinished.outputs if unfinished else ())]))
            if name.startswith("make:") or (record and self._is_of_another_workflow(record)):
                continue
            tasks = [self._live[at] for at in map(self._plan.locations.of, outputs) if at in self._live]
            reason = self._why_kept(record, tasks) if record else None
            files = dict(self._copies(name, outputs, record, reason))
            if record:
                files |= self._former_outputs(record, bool(tasks), reason)
            verdicts.append(([] if tasks else outputs, files))
        for outputs, files in verdicts:
            yield from delete(self._loaded, files, dry)
            if outputs and not (dry or any(files.values()) or any(map(os.path.lexists, outputs))):
                records.forget(outputs)
                records.journal.remove(FAILED_COPIES, outputs[0])

    def _shared(self, record: Success) -> dict[str, Any]:
        return (self._records.shared(record.how["shared"]) if record.how and "shared" in record.how else None) or {}

    def _is_of_another_workflow(self, record: Success) -> bool:
        """Several Workflowfiles and programs may share a folder, and so its journal."""
        path = self._shared(record).get("workflow")
        return bool(path and os.path.exists(path) and not os.path.samefile(path, self._plan.registry.sources[0]))

    def _why_kept(self, record: Success, tasks: list[Task]) -> str | None:
        if tasks:
            return KEPT if tasks[0].declaration.properties.keep else None
        rules = [rule.declaration for _, rule, _ in self._plan.registry.rules.matches(record.outputs[0].path)]
        if (record.how or {}).get("keep") or any(rule.properties.keep for rule in rules):
            return KEPT
        if rules and self._rules_in_use.isdisjoint(rules):
            self._refuse_if_data_is_away(record, rules[0])
        shared, given = self._shared(record), dict(self._loaded.settings.params)
        for name in shared.get("given", ()):
            if name in self._parameters and name not in given:
                return f"it was made with a value for the param '{name}', and none is given now"
        return None

    def _refuse_if_data_is_away(self, record: Success, rule: Declaration) -> None:
        """Where a data folder is not mounted, the workflow finds no samples, and so seems to have lost all tasks."""
        for key, *_ in self._records.load_inputs(record.inputs):
            folder = folder_of(key) or "."
            if not (self._records.knows(key) or (os.path.isdir(folder) and os.listdir(folder))):
                cause = f"this rule has no task left, and its inputs' folder {show_name(folder)} is missing or empty"
                raise PwflowError(f"nothing is pruned: {cause}; if that is meant, remove the rule", rule.site.place)

    def _former_outputs(self, record: Success, has_task: bool, reason: str | None) -> Verdicts:
        """A task that is still there may have lost one of its outputs. Its side files are its own affair."""
        made, files = record.made_files, Verdicts()
        for path in [*[output.path for output in record.outputs], *([] if has_task else record.side_files)]:
            location = self._plan.locations.of(key_of(path, self._plan.root))
            if location in self._live or not os.path.lexists(path):
                continue
            if location in self._holding_used or not self._used.isdisjoint([location, *parents_of(location)]):
                files[path] = "the workflow still uses it"
            elif path not in made:
                files[path] = "pwflow did not make it"
            else:
                files[path] = reason or (None if is_as_made(path, made[path]) else "it was altered after it was made")
        return files

    def _copies(
        self, name: str, outputs: list[str], record: Success | None, reason: str | None
    ) -> Iterator[tuple[str, str | None]]:
        made, doubt = record.made_files if record else {}, "it may hold what pwflow did not write"
        marks = json.loads(self._records.journal.tables[FAILED_COPIES].get(name, "{}"))
        for path in outputs:
            for copy in takewhile(os.path.lexists, numbered(copy_name(path, OLD))):
                yield copy, reason or (None if path in made and is_as_made(copy, made[path]) else doubt)
            for number, copy in enumerate(takewhile(os.path.lexists, numbered(copy_name(path, FAILED)))):
                limits = self._loaded.settings.hash_limit, 0  # staged storage marks a copy without reading it
                is_ours = not number and marks.get(path) in [mark_of_failed_copy(path, limit) for limit in limits]
                yield copy, None if is_ours else doubt
