"""Records that are not under the name of a task of the plan: of a file that is spelled anew, or is now a source."""

from __future__ import annotations

from functools import cached_property

from pwflow.errors import PwflowError
from pwflow.graph.locations import folder_of, folders_of
from pwflow.graph.paths import show_name
from pwflow.remote.stamps import is_visible
from pwflow.store.records import DIGEST, Records
from pwflow.workflow.declaring.registry import claimed_twice
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task, upstream


class FormerOutputs:
    def __init__(self, plan: Plan, records: Records) -> None:
        self._plan = plan
        self._records = records

    def check_sources(self) -> None:
        """Refuse a source that may be half written, and a target that no task keeps up to date any more."""
        plan, records = self._plan, self._records
        for attempt in records.all_unfinished():
            for output in attempt.outputs if attempt.has_debris else ():
                is_as_before = output in attempt.before and is_visible(output, *attempt.before[output][:2])
                if not is_as_before and (key := self._as_source(output)):
                    raise PwflowError(
                        f"{show_name(key)} may be half written: its task did not finish, and no task makes it now. "
                        f"Delete it, or accept it with `pwflow -t {show_name(key)}`"
                    )
        for key in plan.source_targets:
            if key not in plan.directories and records.success([key]):
                raise PwflowError(f"you asked for '{show_name(key)}', which was once made, but no task makes it now")

    def _as_source(self, output: str) -> str | None:
        producers, locations = self._plan.producers, self._plan.locations
        if output in producers:
            return output if producers[output] is None else None
        folders = self._folders_of_plan.get(locations.of_folder(folder_of(output)), ())
        keys = (folder + output[len(folder_of(output)) :] for folder in folders)
        return next((key for key in keys if key in producers and producers[key] is None), None)

    def take_over(self, tasks: list[Task]) -> None:
        """Move to these tasks the records that their outputs have under other spellings."""
        records, locations = self._records, self._plan.locations
        for task in tasks:
            if task.makes and (records.started or task.name not in records.done):
                folder = folder_of(task.name)
                for other in self._folders_on_record.get(locations.of_folder(folder), ()):
                    if other != folder and records.knows(former := other + task.name[len(folder) :]):
                        self._move(former, task)
                if locations.is_link(task.name) and not records.knows(task.name):
                    self._refuse_link_to_output(task)

    def _refuse_link_to_output(self, task: Task) -> None:
        """It would be adopted, with the other task's content. A task may well link to what it is made from, though."""
        plan = self._plan
        for key in plan.locations.chain(task.name)[1:]:
            maker = plan.producers.get(key)
            other = maker.declaration if maker else plan.registry.files.get(key)
            if other and other.run is not None and maker not in upstream([task]):
                raise claimed_twice(f"{task.name}', a link to '{key}", task.declaration, other)

    def _move(self, former: str, task: Task) -> None:
        records, locate = self._records, self._plan.locations.of
        present = {locate(key): key for key in task.makes}

        def respelled(key: str) -> str:
            return present.get(locate(key), key)

        success, unfinished = records.success([former]), records.unfinished([former])
        own = records.unfinished(task.makes)
        records.forget([former, *[output.path for output in success.outputs]] if success else [former])
        if success and not records.success(task.makes):
            outputs = [output._replace(path=respelled(output.path)) for output in success.outputs]
            records.put_success("-" * DIGEST, success._replace(outputs=outputs))
        if unfinished := own or unfinished:
            before = {respelled(key): seen for key, seen in unfinished.before.items()}
            records.put_unfinished(unfinished._replace(outputs=[*map(respelled, unfinished.outputs)], before=before))

    @cached_property
    def _folders_on_record(self) -> dict[str, list[str]]:
        return self._by_location([*self._records.done, *self._records.started])

    @cached_property
    def _folders_of_plan(self) -> dict[str, list[str]]:
        return self._by_location(list(self._plan.producers))

    def _by_location(self, keys: list[str]) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for folder in folders_of(keys):
            found.setdefault(self._plan.locations.of_folder(folder), []).append(folder)
        return found
