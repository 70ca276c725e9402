"""What the user wants redone whether or not it is stale: -B, --force and -W."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property

from pwflow.errors import PwflowError
from pwflow.frontends.workflowfile.declaring.registry import claimed_twice
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import FILE, GROUP, Task, upstream
from pwflow.model.paths import folder_of, folders_of, key_of, parents_of, show_name, show_some
from pwflow.remote.files.stamps import is_visible
from pwflow.state.records import DIGEST, Records


class Forcing:
    def __init__(self, plan: Plan, always: bool = False, force: bool = False, what_if: Sequence[str] = ()) -> None:
        self._always = always
        self._plan = plan
        self._what_if = {path: self._names_of(key_of(path, plan.root)) if path else set() for path in what_if}
        self._changed: set[str] = set().union(*self._what_if.values())
        self._holding_changed = self._changed.union(*map(parents_of, self._changed))
        self._named = set(plan.targets) if plan.targets_were_named and (force or always) else set()
        self.undeclared_files: Callable[[Task], Sequence[str]] = lambda task: ()
        """What a flattened file task depends on without declaring it. The study sets this."""
        self._forced: set[Task] = set()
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
            for key in (*task.reads, *(self.undeclared_files(task) if task.role is FILE else ())):
                for name in self._names_of(key):
                    if name in self._holding_changed or not self._changed.isdisjoint(parents_of(name)):
                        return f"its input {show_name(key)} is taken as changed"
        return None


# Records that are not under the name of a task of the plan: of a file that is spelled anew, or is now a source.


class FormerOutputs:
    def __init__(self, plan: Plan, records: Records) -> None:
        self._plan = plan
        self._records = records

    def check_sources(self) -> None:
        """Refuse a source that may be half written, and a target that no task keeps up to date any more."""
        plan, records = self._plan, self._records
        for attempt in records.all_unfinished():
            for output in attempt.outputs if attempt.has_partial_outputs else ():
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
