"""A plan with its records: what every use of a workflow starts from, whether it builds, previews or cleans.

Loading settles the plan. Tasks that are plainly up to date are marked, and mistakes in the others are raised before
anything runs. A run with nothing to do ends there, so whatever only a stale task needs is imported late.
"""

from __future__ import annotations

import os
import re
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

from pwflow.config.settings import Settings
from pwflow.config.units import count, show_duration
from pwflow.errors import PwflowError, Warn
from pwflow.frontends.workflowfile.commands.command import Templates
from pwflow.frontends.workflowfile.commands.filling import refuse_unfilled
from pwflow.frontends.workflowfile.declaring.declaration import CallSite
from pwflow.frontends.workflowfile.declaring.registry import claimed_twice
from pwflow.frontends.workflowfile.freshness.check import Freshness
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.freshness.stat_cache import StatCache
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.task import FILE, Task, upstream
from pwflow.model.paths import folder_of, folders_of, key_of, show_name, show_some
from pwflow.remote.files.stamps import is_as_made, is_visible, stamp
from pwflow.state.records import COMPANIONS, NEVER_FRESH, Records

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.actions import Actions
    from pwflow.frontends.workflowfile.freshness.ordering import UndeclaredOrder
    from pwflow.frontends.workflowfile.vertex import VertexJob
    from pwflow.state.folder import StateFolder

_MOST_SITES = 2000
_MOST_PASSES_AFTER_EDITS = 3


class LoadedWorkflow:
    """The parts of the front end for one plan. Making one raises PwflowError for a mistake in the workflow."""

    def __init__(
        self,
        plan: Plan,
        records: Records,
        settings: Settings,
        forcing: Forcing,
        warn: Warn,
        passes: Passes | None = None,
    ) -> None:
        self.plan = plan
        self.records = records
        self.settings = settings
        self.forcing = forcing
        self.warn = warn
        self._overrides = None
        if settings.rules:
            from pwflow.frontends.workflowfile.declaring.overrides import Overrides

            self._overrides = Overrides(settings.rules, plan.registry, warn)
        self.templates = Templates(plan.registry.rules.all)
        self.recipes = Recipes(plan, settings, self.templates)
        self.stat_cache = StatCache(plan, records, settings.hash_limit, plan.tokens)
        self.freshness = Freshness(plan, records, self.recipes, forcing, self.stat_cache, warn)
        self.read_by_later: set[Task] = set()
        """What the functions that `expand_ahead` called have read. They read it in every run, so a temp must stay."""
        self.passes = passes or Passes()
        self._checked_sites: set[CallSite] = set()
        self._former = FormerOutputs(plan, records)
        forcing.undeclared_files = lambda task: self.freshness.undeclared.expected(task, records.success(task.makes))
        self.unsettled = self._settle(plan.tasks, plan.targets)
        """The tasks that may have to run, each after its inputs."""
        self._refuse_unread()

    @cached_property
    def actions(self) -> Actions:
        from pwflow.frontends.workflowfile.actions import Actions

        return Actions(self.plan, self.recipes, self.stat_cache)

    @cached_property
    def _order(self) -> UndeclaredOrder:
        from pwflow.frontends.workflowfile.freshness.ordering import UndeclaredOrder

        return UndeclaredOrder(self.plan, self.records, self.freshness.mentions, self.freshness.undeclared)

    def vertex_job(self, task: Task, token: str = "ATTEMPT", attempt: int = 1) -> VertexJob | None:
        if not (task.has_action and (service := self.recipes.service_of(task))):
            return None
        from pwflow.frontends.workflowfile.vertex import VertexJob

        return VertexJob(self, service, task, token, attempt)

    def _settle(self, tasks: list[Task], wanted: list[Task]) -> list[Task]:
        """Outputs that the tasks name without declaring them may add more tasks, and change their order."""
        while True:
            if self.records.has_undeclared_outputs():
                while (grown := self._order.wait_for_recorded(tasks)) is not tasks:
                    tasks = grown
            if self._overrides:
                self._overrides.apply(task.declaration for task in tasks)
            self._former.check_sources()
            self._ask_for_logs(tasks)
            unsettled = self.freshness.settle(tasks, wanted, self.passes.have_run)
            self._former.take_over(unsettled)
            self._check_each_line(tasks)
            if not unsettled:
                break
            self.actions.validate_all(unsettled)
            for task in unsettled if self.plan.registry.part_of else ():
                self._refuse_unprefixed(task)
            if self.plan.registry.uses_vertex:  # one task of each declaration, since a request is slow to make
                for task in {task.declaration: task for task in unsettled if not task.parts}.values():
                    self.vertex_job(task)
            if (grown := self._order.wait_for_named(tasks, unsettled)) is tasks:
                if not (self._ask_for_logs(tasks) or self.freshness.ask_for_side_files(tasks, unsettled)):
                    break
            tasks = grown
        for task in tasks if unsettled or self.plan.unexpanded else ():
            if task.role is FILE and callable(task.declaration.run):
                self.freshness.mentions.modules.of(task)  # notes the files as they were when they were fingerprinted
        return unsettled

    def _ask_for_logs(self, tasks: list[Task]) -> bool:
        """A log that is read must be there, and of the attempt that made its task's outputs. The cache holds none."""
        is_asked, logs = False, self.plan.known.logs
        listed = set(tasks) if logs else ()
        for key, task in logs.items():
            if task in listed and (record := self.records.success(task.makes)):
                if not os.path.exists(key) or (record.how or {}).get("cached"):
                    is_asked |= self.forcing.ask_again(task, key)
        return is_asked

    def _refuse_unprefixed(self, task: Task) -> None:
        """A part's commands are not rewritten, so one that spells out its own file would read the top-level one."""
        part, mentions = self.plan.registry.part_of.get(task.declaration), self.freshness.mentions
        if not (part and task.has_action):
            return
        named = mentions.of(task)
        for key in sorted(named.files.difference(named.written, task.reads, task.makes, mentions.listed.paths)):
            own = key_of(part.locate(key), self.plan.root)
            are_both_there = own != key and all(os.path.isfile(each) or mentions.is_made(each) for each in (key, own))
            if are_both_there and not mentions.is_untracked(task, key):
                cause = f"this task names {show_name(key)}, which is the top-level file and not {show_name(own)}"
                raise PwflowError(f"{cause}; declare it as an input and use {{input}}", task.place)

    def refuse_stale_tables(self) -> None:
        """The workflow is read only once, so its other tasks would be made from a table's former rows."""
        makers = {self.plan.producers.get(key): key for key, is_early in self.plan.registry.tables.items() if is_early}
        if any(makers) and not all(target in makers for target in self.plan.targets):
            for task in filter(makers.__contains__, self.unsettled):
                if task.has_action:
                    cause = f"`table` has read {makers[task]}, which this task may now remake"
                    raise PwflowError(f"{cause}; build that file first, or read it in a `later` function", task.place)

    def _check_each_line(self, tasks: list[Task]) -> None:
        """Raise for a mistake in one task of each line of the workflow, even if that task is up to date."""
        last, checked = None, self._checked_sites
        for task in tasks:
            site = task.declaration.site
            if site is not last and site not in checked and len(checked) < _MOST_SITES and task.has_action:
                checked.add(last := site)
                refuse_unfilled(task)
                if isinstance(task.declaration.run, str):
                    self.templates.of(task)
                elif task.role is FILE:
                    self.recipes.fingerprint(task)

    def _refuse_unread(self) -> None:
        if not self.plan.unexpanded and (unread := self.forcing.unread):
            raise PwflowError(f"-W: no task reads {show_some(unread)}")

    def expand(self, later: Task) -> tuple[list[Task], list[Task]]:
        """Call a `later`. Returns the unsettled tasks that it adds, and all that it now waits for."""
        tasks, deps = self.plan.expand(later)
        self.recipes.user_code_ran()
        self.forcing.note_expanded(later)
        try:
            self._refuse_unread()
            return self._settle(tasks, deps), deps
        except PwflowError:
            self.plan.unlist(tasks)
            raise

    def expand_ahead(self, later: Task) -> bool:
        """Expand a `later` before the master starts. A failure is kept, so that the master meets the same error."""
        deps, read = later.deps, later.file_deps()
        try:
            self.expand(later)
        except PwflowError as error:
            later.deps = deps
            self.plan.fail_again(later, error)
            return False
        self.read_by_later.update(read)
        return True


class Passes:
    """What the passes of one run hand on to the next. A pass is added when results were outdated during the last."""

    def __init__(self) -> None:
        self.changed: set[str] = set()
        """The files for whose sake a pass has been added."""
        self._after_edits = 0
        self.have_run: set[str] = set()
        """The named tasks that have run."""
        self.held_temps: dict[str, tuple[str, ...]] = {}
        """Temps that were made again with other content. They stay until their other readers have caught up."""
        self.unneeded: dict[str, tuple[str, ...]] = {}
        """Those of them that would have been deleted by now, each with the argument for `delete_files`."""

    def add(self, outdated: list[Task], changed: list[str], records: Records, ask_over: float) -> str:
        """Returns the reason for one more pass. Raises PwflowError where that would not end, or would cost too much."""
        results = f"{count(len(outdated), 'result')} ({outdated[0].name})" if outdated else "the results made from it"
        place = outdated[0].place if outdated else None
        temps = {key for keys in self.held_temps.values() for key in keys}
        edited = [key for key in changed if key not in temps]
        self._after_edits += bool(edited)
        if self.changed.issuperset(changed) or self._after_edits > _MOST_PASSES_AFTER_EDITS:
            raise PwflowError(
                f"{show_some(changed)} changed again during the run, and outdated {results}. Repeat the command; "
                "if a task writes that file, declare it as an output or name it in `untracked`",
                place,
            )
        self.changed.update(changed)
        if not edited:
            return f"the temp {show_some(changed)} came out otherwise than before, so its other readers run again"
        # The user may be half way through an edit, and would not want days of work begun on it unasked.
        if (seconds := sum(records.seconds(task.name) or 0.0 for task in outdated)) > ask_over:
            raise PwflowError(
                f"{show_some(edited)} changed during the run, and outdated {results}. "
                f"Repeat the command to redo that work of {show_duration(seconds)}, or accept it with -t",
                place,
            )
        return f"{show_some(edited)} changed during the run, so what was made from it is checked again"

    def delete_held_temps(self, folder: StateFolder) -> None:
        """Call when no pass follows."""
        for name, only in self.unneeded.items():
            is_needed = folder.lock.rivals and folder.open_needs().are_needed(self.held_temps[name])
            if not is_needed and (record := folder.records.success(self.held_temps[name])):
                record.delete_files(only)


class FormerOutputs:
    """Deals with records that are under no task's name: of an output that is spelled anew, or is now a source."""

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
        for key in sorted(plan.tokens.keys() & records.done.keys()) if not plan.registry.has_later else ():
            if not plan.producers.get(key) and (changed := self._outdated_by(key)):
                raise PwflowError(
                    f"{show_name(key)} was made from {show_some(changed)}, which has changed, and no task makes it "
                    f"now. If it is meant as a source, accept it with `pwflow -t {show_name(key)}`"
                )

    def _outdated_by(self, key: str) -> list[str]:
        """The inputs that have changed since this workflow made a file, unless the user has replaced that file."""
        record = self._records.success([key])
        shared = self._records.shared(record.how.get("shared", "#")) if record and record.how else None
        if not (record and shared and [shared.get("workflow")] == self._plan.registry.sources[:1]):
            return []
        if not is_as_made(key, record.outputs[0].as_made):
            return []
        changed = []
        for path, size, mtime, version, *_ in self._records.load_inputs(record.inputs):
            content = version.partition(COMPANIONS)[0]
            if os.path.isfile(path) and not is_visible(path, size, mtime):
                now = stamp(path, size if content.isalnum() else -1)  # only a small file's version is its digest
                changed += [path] if now and (now[0] != size or now[2] not in ("", content)) else []
        return changed

    def _as_source(self, output: str) -> str | None:
        """The key under which the plan takes this former output for a source, if it does."""
        producers, locations = self._plan.producers, self._plan.locations
        if output in producers:
            return output if producers[output] is None else None
        folders = self._folders_of_plan.get(locations.of_folder(folder_of(output)), ())
        keys = (folder + output[len(folder_of(output)) :] for folder in folders)
        return next((key for key in keys if key in producers and producers[key] is None), None)

    def take_over(self, tasks: list[Task]) -> None:
        """Move to these tasks the records that their outputs have under other spellings."""
        records, locations = self._records, self._plan.locations
        by_folder: dict[str, list[Task]] = {}
        for task in tasks:
            if task.makes and (records.started or task.name not in records.done):
                by_folder.setdefault(task.name[: task.name.rfind("/") + 1], []).append(task)
        for folder, inside in by_folder.items():
            for other in self._folders_on_record.get(locations.of_folder(folder), ()):
                for task in inside if other != folder else ():
                    if records.knows(former := other + task.name[len(folder) :]):
                        self._move(former, task)
            links = locations.links_among(folder, [task.name for task in inside])
            for task in inside if links else ():
                if task.name in links and not records.knows(task.name):
                    self._refuse_link_to_output(task)

    def _refuse_link_to_output(self, task: Task) -> None:
        """Such a link would be adopted, with the other task's content. A task may link to what it is made from."""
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
            records.put_success(NEVER_FRESH, success._replace(outputs=outputs))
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
        """For each real folder, the ways in which these keys spell it."""
        found: dict[str, list[str]] = {}
        for folder in folders_of(keys):
            found.setdefault(self._plan.locations.of_folder(folder), []).append(folder)
        return found


_ASSIGNMENT = r"""(\w+)=(['"]?)([^\s'"$`;{]+)\2(?![^\s;])"""  # of a value that is spelled out


def secrets_of(plan: Plan) -> list[tuple[str, str]]:
    """A workflow's `env` values, and the passwords among its params and in its `setup`. Nothing stored holds them."""
    from pwflow.state.runlog import lasting_secrets

    all_properties = set(map(attrgetter("declaration.properties"), plan.tasks))
    secrets = lasting_secrets(properties.env for properties in all_properties if properties.env)
    setups = {properties.setup for properties in all_properties if properties.setup}
    assigned = [{name: value} for setup in setups for name, _, value in re.findall(_ASSIGNMENT, setup)]
    for values in filter(None, [*plan.registry.parameters.values(), *assigned]):
        from pwflow.frontends.workflowfile.discovery.process import credentials_in

        secrets += [pair for pair in credentials_in(values) if len(pair[1]) > len("False")]  # `use_auth` is a switch
    return sorted(secrets)
