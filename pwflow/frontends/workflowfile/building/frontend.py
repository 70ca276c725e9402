"""The Workflowfile front end as the master uses it: it checks tasks, and records the start and end of each attempt.

A task with a plain command passes through this module, `recording.py`, `actions.py`, `freshness/check.py` and
`stat_cache.py`. The other modules of this package are called only for the tasks and runs that need them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from pwflow.errors import Place, PwflowError, cannot_look
from pwflow.frontends.workflowfile.actions import TaskAction
from pwflow.frontends.workflowfile.building.durations import Durations
from pwflow.frontends.workflowfile.building.recording import ProvenanceWriter, RecordedAttempt
from pwflow.frontends.workflowfile.building.watch import InputWatch, recheck
from pwflow.frontends.workflowfile.declaring.declaration import COMPUTABLE, DEFAULTS, LONG_LIST, CallSite
from pwflow.frontends.workflowfile.discovery.process import affects_result
from pwflow.frontends.workflowfile.freshness.check import ALWAYS_RUNS
from pwflow.frontends.workflowfile.loaded import LoadedWorkflow
from pwflow.frontends.workflowfile.planning.task import ABANDONED, DORMANT, FILE, FRESH, NAMED, OPTIONAL, Task, upstream
from pwflow.model.frontend import (
    NO_NEED,
    USES,
    WANTS,
    CheckRequest,
    CheckResult,
    Deferred,
    Ending,
    Expanded,
    ExpectedFile,
    Fresh,
    Need,
    Read,
    ResourceGrant,
    RuleSpec,
    Stale,
    TaskBatch,
    TaskId,
    TaskSpec,
)
from pwflow.model.paths import addresses, key_of
from pwflow.model.resources import Request
from pwflow.remote.files.stamps import digest, times_of
from pwflow.state.folder import StateFolder
from pwflow.state.records import LEFT, Label, Output, Unfinished

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.building.housekeeping import StrayCopies, TempLinks, TempNodes
    from pwflow.frontends.workflowfile.building.multihost import InputLocations, StagedInputs, Visibility
    from pwflow.frontends.workflowfile.building.url_transfers import UrlTransfers
    from pwflow.frontends.workflowfile.caching.results import CachedResults
    from pwflow.frontends.workflowfile.steps import Steps
    from pwflow.remote.wire.messages import AttemptResult
    from pwflow.state.events import Emit

_PRESENT = Fresh(True)
_ANOTHER_RUN = "another run"  # stands in for the host of what a rival has made


class WorkflowFrontEnd:
    """Implements `FrontEnd` and `DeclaredFiles` for one pass of a run."""

    def __init__(
        self,
        loaded: LoadedWorkflow,
        folder: StateFolder,
        say: Callable[[str], object],
        parameters: Mapping[str, object],
        emit: Emit = lambda event: None,
        cache: CachedResults | None = None,
    ) -> None:
        self._loaded = loaded
        self._emit = emit
        self._cache = cache
        self._sure_inputs: set[Task] = set()
        """With a cache, the inputs of the tasks whose own outputs are missing."""
        self._cache_hits = 0  # an attempt that the cache stands in for has minus this number as its id
        self._folder = folder
        self._provenance = ProvenanceWriter(loaded, folder.run, parameters)
        self._say = say
        self._plan = loaded.plan
        self._records = loaded.records
        self._actions = loaded.actions
        self._freshness = loaded.freshness
        self._stat_cache = loaded.stat_cache
        self._durations = Durations(loaded)
        self._watch = InputWatch(loaded)
        self.tasks: list[Task] = []
        """The tasks that the master has been given, by their ids."""
        self._rules: dict[object, RuleSpec] = {}
        self._places: dict[CallSite, Place] = {}
        self._timeouts: dict[Task, float] = {}
        self._declared: set[Task] = set()
        self._to_be_read: set[Task] = set()
        """The stat cache is told of these tasks' outputs at once, which spares it reading their records."""
        self._temp_links: TempLinks | None = None
        """None until the plan has a temp."""
        self._visibility: Visibility | None = None
        """None until a task succeeds in a run that has another host."""
        self._staged: StagedInputs | None = None
        self._temp_nodes: TempNodes | None = None
        if self._plan.registry.has_partial_temps:
            from pwflow.frontends.workflowfile.building import housekeeping

            self._temp_nodes = housekeeping.TempNodes(loaded, self.tasks)
        for name in self._plan.sought:
            if key_of(name, self._plan.root) not in self._records.done:
                say(f"no task makes {name} yet, so each `later` is asked for it in turn")

    def plan(self) -> TaskBatch:
        specs, targets = self._specs(self._loaded.unsettled), _ids_of(self._plan.targets)
        return TaskBatch(specs, targets + self._temp_nodes.targets() if self._temp_nodes else targets)

    def _specs(self, tasks: Sequence[Task]) -> list[TaskSpec]:
        temps = {task for task in tasks if task.declaration.properties.temp and task.role is FILE}
        wanted = (
            self._prepare_for_temps(tasks) if temps or self._temp_links or self._cache or self._temp_nodes else set()
        )
        if self._cache:  # their readers may be in the cache, and then need nothing
            self._sure_inputs, wanted = self._sure_inputs | wanted, set()
        may_skip_checks = not (self._cache or self._freshness.left or addresses)
        if self._temp_nodes:
            self._temp_nodes.prepare(tasks)
        specs = []
        for task, seconds in zip(tasks, self._durations.expected(tasks), strict=True):
            declaration = task.declaration
            # The `file` declarations that one line makes in a loop count as one rule, unless they have properties.
            key = declaration if task.has_wildcards else declaration.site, declaration.properties, task.role
            spec = TaskSpec(
                len(self.tasks),
                task.name,
                self._rules.get(key) or self._rules.setdefault(key, self._rule(task)),
                _ids_of(task.deps) if task.deps else (),
                task.makes,
                seconds,
                self._sure_request(task) if task.deps and may_skip_checks else None,
                task in self._plan.unexpanded,
                task in temps and task not in self._loaded.read_by_later,
                task in wanted,
            )
            if task.deps and task.has_action:
                self._to_be_read.update(task.deps)
            task.id = spec.id
            self.tasks.append(task)
            if self._temp_nodes:
                specs += self._temp_nodes.specs_for(task, spec)
            else:
                specs.append(spec)
        return specs

    def _prepare_for_temps(self, tasks: Sequence[Task]) -> set[Task]:
        """Returns the tasks that are sure to be read. Such a temp need not wait for its reader's other inputs."""
        from pwflow.frontends.workflowfile.building.housekeeping import TempLinks
        from pwflow.frontends.workflowfile.preview import sure_readers

        self._temp_links = self._temp_links or TempLinks(self._loaded)
        return {dep for reader in sure_readers(tasks, self._freshness.left) for dep in reader.deps}

    def _rule(self, task: Task) -> RuleSpec:
        declaration, properties = task.declaration, task.declaration.properties
        place = self._places.get(declaration.site) or self._places.setdefault(declaration.site, task.place)
        for name, _ in properties.uses:
            if name not in dict(self._loaded.settings.limit):
                self._loaded.warn(f"'{name}' has no limit, so it holds nothing back; set --limit {name}=N", place)
        return RuleSpec(
            place,
            family=(declaration.site, declaration.name) if declaration.name else declaration.site,
            pattern=declaration.output[0] if task.has_wildcards and declaration.output else None,
            group=not task.has_action,
            stands_for_inputs=task.role is not FILE,
            tolerant=task.role is OPTIONAL,
            priority=properties.priority,
            retries=properties.retry,
            steal=properties.steal,
            may_copy=properties.may_copy,
            is_timed=self._durations.is_timed(task),
            name=declaration.name,
        )

    def _sure_request(self, task: Task) -> Request | None:
        """The request of a plain command whose output is missing, so that nothing depends on its inputs' content."""
        properties, producers = task.declaration.properties, self._plan.producers
        if self._folder.is_detached:  # a master that takes over could not tell what such an attempt was made from
            return None
        if task.role is not FILE or task.parts or len(task.reads) > LONG_LIST or callable(task.declaration.run):
            return None
        if properties is not DEFAULTS and (
            task.temps
            or properties.checkpoint
            or properties.timeout
            or properties.nodes
            or any(callable(getattr(properties, name)) for name in COMPUTABLE)
        ):
            return None
        if any(dep.role is not FILE or dep.temps for dep in task.deps):
            return None
        for key in task.reads:
            producer = producers.get(key)
            if key not in (producer.makes if producer else self._stat_cache.tokens):  # a directory, or a file in one
                return None
        if os.path.lexists(task.name) or (self._records.started and self._records.unfinished(task.makes)):
            return None
        return self._actions.request(task, 1)

    def check(self, requests: Sequence[CheckRequest], deadline: float) -> list[CheckResult]:
        results: list[CheckResult] = []
        for spec, attempt, wanted in requests:
            task = self.tasks[spec.id]
            if wanted and self._temp_nodes and task.is_partly_temp and not spec.kept:
                wanted = False  # it is a target, which says nothing of its temporary outputs
            if self._temp_nodes and (known := self._temp_nodes.check(spec, wanted, self._visibility)):
                results.append(known)
            elif addresses and (keys := [*filter(self._is_only_at_url, task.makes)]):
                results.append(_as_check(self._fetch_outputs(keys, task, attempt, wanted)))
            elif task.deps and self._visibility and (unseen := self._visibility.before_check(task)):
                results.append(Deferred(partial(self._read_and_check, task, attempt, wanted), unseen))
            elif task.reads or task.parts or task.output != task.makes:
                results.append(self._read_and_check(task, attempt, wanted))
            else:
                results.append(self._check(task, attempt, wanted))
            if monotonic() > deadline:
                break
        return results

    def _is_only_at_url(self, key: str) -> bool:
        return key in addresses and not self._loaded.forcing.is_active and self._plan.known.urls.can_come_back(key)

    def _fetch_outputs(self, keys: list[str], task: Task, attempt: int, wanted: bool) -> Steps[CheckResult]:
        """Outputs that are only at their URLs get local copies, and are then judged like any others."""
        yield from self._urls.fetch(keys)
        return self._read_and_check(task, attempt, wanted)

    def _read_and_check(self, task: Task, attempt: int, wanted: bool) -> CheckResult:
        """Leave the slow reads, of large sources and of directories, to a thread."""
        if task.parts and task.has_action:
            self._plan.flatten(task)
        has_directory = task.output != task.makes and any(path[-1] == "/" for path in task.output)
        if not (task.has_action and (has_directory or self._stat_cache.has_unread(task.reads))):
            return self._check(task, attempt, wanted)
        record = self._records.success(task.makes)
        recorded = {entry[0]: entry for entry in self._records.load_inputs(record.inputs)} if record else {}
        sources = [key for key in task.reads if self._stat_cache.is_source(key)]

        def read() -> None:
            for key in sources:
                self._stat_cache.state(key, recorded.get(key))
            if has_directory:
                self._freshness.stamped[task] = [times_of(key) for key in task.makes]

        return Deferred(partial(self._check, task, attempt, wanted), read=read)

    def _check(self, task: Task, attempt: int, wanted: bool) -> CheckResult:
        if task.deps and self._visibility:
            self._visibility.note_checked(task)
        try:
            if task in self._plan.unexpanded:
                tasks, deps = self._loaded.expand(task)
                specs, ids = self._specs(tasks), _ids_of(deps)
                return Expanded(specs, ids + self._temp_nodes.read_by(task) if self._temp_nodes else ids)
            if not task.has_action:
                return _PRESENT
            # Readers need the digest of a temp that was never made here, though perhaps not the file.
            is_new = task in self._sure_inputs and task.name not in self._records.done
            is_needed = wanted or (is_new and not task.is_partly_temp)
            judgement = self._freshness.judge(task, is_needed) if task.role is FILE else ALWAYS_RUNS
            if not judgement.reasons:
                if addresses and self._plan.unsent(task):
                    self._urls.send(task)
                return self._fresh(task, judgement.present)
            if judgement.same_again:
                self._freshness.revived.add(task)
            stale = self._stale(task, attempt, "; ".join(judgement.reasons))
            if self._cache or self._freshness.left or addresses:
                may_take = attempt == 1 and not (stale.orphan or self._folder.may_linger(task.makes))
                return _as_check(self._before_running(task, stale, may_take, wanted))
            return stale
        except OSError as error:
            return cannot_look(error)
        except PwflowError as error:
            return error

    def _before_running(self, task: Task, stale: Stale, may_take: bool, wanted: bool) -> Steps[CheckResult]:
        """Take a stale task from the cache, or else fetch what it reads from elsewhere."""
        urls = [key for key in task.reads if key in self._plan.known.url_tokens] if addresses else []
        if self._cache and self._cache.lookup.serves(task):
            if unknown := [key for key in urls if not self._plan.known.urls.is_pinned(key)]:
                yield from self._urls.fetch(unknown)
            if fresh := (yield from self._from_cache(self._cache, task, may_take, wanted)):
                return fresh
        if urls:
            yield from self._urls.fetch(urls)
        if addresses and task.role is NAMED:
            yield from self._urls.await_sent(task)
        # A program may open files from anywhere upstream, so what was left in the cache there is fetched too.
        left, named = self._freshness.left, self._freshness.mentions.of(task)
        has_leads = self._cache and self._cache.lookup.has_leads(task)
        if left and (named.is_opaque or named.globs or callable(task.declaration.run) or has_leads):
            needed = [dep for dep in upstream([task]) if dep in left and dep is not task and dep.status != ABANDONED]
            return stale._replace(also_needs=_ids_of(needed))
        return stale

    def _from_cache(self, cache: CachedResults, task: Task, may_take: bool, wanted: bool) -> Steps[Fresh | None]:
        """A result from the cache is recorded as an attempt on the master's machine would be."""
        hit = yield from cache.lookup.find(task, may_take)
        if hit is None or self._folder.rival_for(task.makes):
            return None
        # An output that the user has removed from the middle of a chain is wanted again.
        was_here = task.name in self._records.done and not (task.is_temp or self._records.is_left(task.name))
        is_left = not wanted and (task in self._sure_inputs or not was_here) and cache.may_leave(task, hit.entry)
        is_left = is_left and not task.is_partly_temp
        self._cache_hits += 1
        grant = ResourceGrant(-self._cache_hits, 1, "localhost", "", False, 1, 0, ())
        action = TaskAction(self._actions, task, grant, self._folder.run, None, None)
        action.work["outputs"].setdefault("private", f".pwflow-{action.token}")
        attempt = RecordedAttempt(self._loaded, self._watch, self._folder.run, action)
        result = yield from (cache.leave if is_left else cache.restore)(hit, attempt)
        if result is None:
            attempt.record_failure("withdrawn")
            return None
        self._succeeded(attempt, result)
        cache.note_taken(task, hit.entry, result)
        return Fresh(not is_left)

    def _fresh(self, task: Task, is_present: bool) -> Fresh:
        if self._temp_links and (record := self._records.success(task.makes)):
            if is_present:
                self._temp_links.note(task, record.outputs)
            elif len(task.makes) > 1:  # part of a temp is of no use
                record.delete_files(task.temps if task.is_partly_temp else ())
        if self._temp_nodes and task.is_partly_temp:
            self._temp_nodes.is_present[task] = is_present
            return _PRESENT
        return Fresh(is_present)

    def _stale(self, task: Task, attempt: int, reason: str) -> Stale:
        properties, orphan = task.declaration.properties, None
        if self._folder.dead_runs and (unfinished := self._records.unfinished(task.makes)):
            orphan = self._folder.orphan_of(unfinished)
        if task.reads:  # this stamps the inputs before the task starts, and raises for one that is gone
            self._stat_cache.joint_token(task.reads)
        if task.parts:
            self._actions.validate(task)
        if properties.timeout and (timeout := self._actions.computed(task, "timeout", attempt)):
            self._timeouts[task] = timeout
        seconds = properties.time and self._actions.computed(task, "time", attempt)
        request = self._actions.request(task, attempt)
        if seconds and seconds != request.time:  # `time` is a function of `t`
            request = request._replace(time=seconds)
        return Stale(reason, request, seconds, orphan)

    def action(self, spec: TaskSpec, grant: ResourceGrant) -> RecordedAttempt:
        task, run = self.tasks[spec.id], self._folder.run
        properties = task.declaration.properties
        kind = _member_action() if properties.nodes else TaskAction
        try:
            if properties.checkpoint and not grant.rank:
                from pwflow.frontends.workflowfile.building.housekeeping import prepare_checkpoint

                prepare_checkpoint(self._loaded, task, self._say)
            if properties.log:
                from pwflow.frontends.workflowfile.building.housekeeping import prepare_log

                prepare_log(self._loaded, task, self._say)
            if self._stat_cache.directories:
                self._stray_copies.clear_inputs(task)
            respell = self._staged.respell if self._staged and grant.remote_host else None
            action = kind(self._actions, task, grant, run, self._timeouts.get(task), respell)
            if properties.vertex is not None and (job := self._loaded.vertex_job(task, action.token, grant.number)):
                job.put_proxy_in(action)
            if self._cache and self._cache.lookup.serves(task) and not grant.rank:
                action.work["outputs"].update(self._cache.output_policy)
            elif addresses and task.name in addresses and not grant.rank:
                action.work["outputs"]["wants_side_files"] = True
            attempt = RecordedAttempt(self._loaded, self._watch, run, action)
        except OSError as error:
            raise PwflowError(f"cannot prepare {task.name}: {error}", task.place) from None
        if task.deps and self._visibility and (awaited := self._visibility.before_attempt(task, grant.remote_host)):
            attempt.work["awaited"] = awaited
        if grant.remote_host and not self._staged and (folders := attempt.folders_read()):
            attempt.work["folders"] = folders
        return attempt

    def finished(self, attempt: RecordedAttempt, ending: Ending, result: AttemptResult | None) -> None:
        if not attempt.started:
            return
        if result is None:
            return attempt.record_failure(ending)
        if "beside" in result:
            from pwflow.frontends.workflowfile.freshness.side_files import side_files_of

            is_staged = bool(self._staged and attempt.grant.remote_host)
            found, beside = side_files_of(self._loaded, attempt.task, result, is_staged), result["beside"]
            attempt.also_wrote = {path: f"{beside[path][0]} {beside[path][1]}" for path in found if found[path]}
            attempt.doubtful = [path for path in found if not found[path]]
        self._succeeded(attempt, result)
        if self._cache and "digests" in result:
            self._cache.store(attempt, result)

    def _succeeded(self, attempt: RecordedAttempt, result: AttemptResult) -> None:
        task, grant = attempt.task, attempt.grant
        outputs = attempt.record_success(result, self._provenance.of(attempt.action))
        if outputs[0].mtime == LEFT:
            return
        if task in self._to_be_read:
            self._stat_cache.note_made(outputs, self._records.versions(task.name))
        if addresses:
            self._urls.send(task, is_from_other_host=bool(grant.remote_host))
        self._note_made(task, outputs, grant.remote_host, grant.is_alone)

    def _note_made(self, task: Task, outputs: list[Output], remote_host: str, is_alone: bool) -> None:
        mentions = self._freshness.mentions
        for key in task.makes:
            if mentions.scanner.patterns or key in mentions.scanner.looked_at or key in mentions.listed.looked_at:
                mentions.forget(key)
        if self._temp_links:
            self._temp_links.note(task, outputs, is_from_other_host=bool(remote_host))
        if self._temp_nodes:
            self._temp_nodes.is_present[task] = True
        if self._visibility or remote_host or not is_alone:
            if not self._visibility:
                from pwflow.frontends.workflowfile.building.multihost import Visibility

                self._visibility = Visibility(self._loaded)
            self._visibility.note_written(task, remote_host)

    def needs(self) -> Iterator[tuple[str, str, Need]]:

        new = [task for task in self._plan.tasks if task.role is FILE and task not in self._declared]
        self._declared.update(new)
        recipes = self._loaded.recipes
        for task in new:
            try:
                settings = recipes.settings(task)
                settings.pop(Label.SHAPE, None)  # it is not known until the task's inputs are
                recipe = digest(f"{recipes.action(task)}{sorted(settings.items())}")
            except PwflowError:
                continue  # its check reports that
            is_there = task.status == FRESH or (task.status == DORMANT and not task.is_temp)
            need: Need = USES if is_there else NO_NEED if task.status == DORMANT else WANTS
            yield from ((path, recipe, need) for path in task.makes)

    def record_keys(self, spec: TaskSpec) -> Sequence[str]:
        return spec.outputs

    def may_want_more(self) -> bool:
        return False

    def command(self) -> str:
        return digest(str((self._loaded.settings.file, sorted(target.name for target in self._plan.targets))))

    def basis_of(self, attempt: RecordedAttempt) -> list[Any] | None:

        if any(dep.name in self._records.started for dep in attempt.task.deps if dep.status != ABANDONED):
            return None
        try:
            return [_basis(self._loaded, attempt.task), *attempt.saved()]
        except (OSError, PwflowError):
            return [""]

    def adopt(self, spec: TaskSpec, grant: ResourceGrant, record: Unfinished) -> RecordedAttempt | None:

        assert record.handover
        task, loaded, (basis, *saved) = self.tasks[spec.id], self._loaded, record.handover["basis"]
        try:
            named = self._freshness.mentions.of(task).variables
            if basis == _basis(loaded, task) and self._has_same_variables(record.run, task, named):
                kind = _member_action() if task.declaration.properties.nodes else TaskAction
                action = kind(self._actions, task, grant, record.run, self._timeouts.get(task), None)
                attempt = RecordedAttempt(loaded, self._watch, None, action)
                return attempt if attempt.resume(record, *saved) else None
        except (OSError, PwflowError):
            pass  # the task's own attempt will meet the same error
        return None

    def accepts(self, attempt: RecordedAttempt, result: AttemptResult, record: Unfinished) -> bool:

        names = set(result.get("variables", ()))
        if "commands" in result:
            names.update(self._freshness.mentions.of_commands(attempt.task, result["commands"]).variables)
        return self._has_same_variables(record.run, attempt.task, names)

    def _has_same_variables(self, run: str, task: Task, names: Iterable[str]) -> bool:
        """Whether those of the variables that count for the task are as they were in that dead run."""
        counts, had_variable = self._freshness.undeclared.counts_variable, self._folder.had_variable
        return all(had_variable(run, name) for name in names if affects_result(name) and counts(task, name))

    def recorded_elsewhere(self, keys: set[str]) -> None:
        made = keys & self._records.done.keys()
        if self._temp_links:
            self._temp_links.note_recorded(made)
        for task in set(map(self._plan.producers.get, made)):
            if task and task.name in keys and task.name not in self._records.started:
                record = self._records.success(task.makes)
                if record and tuple(output.path for output in record.outputs) == task.makes:
                    self._stat_cache.note_made(record.outputs, self._records.versions(task.name))
                    if record.outputs[0].mtime == LEFT:
                        continue
                    self._freshness.left.discard(task)
                    if task.id is not None and not task.is_temp:
                        self._note_made(task, record.outputs, _ANOTHER_RUN, False)

    def abandoned(self, spec: TaskSpec) -> None:
        self._plan.abandon(self.tasks[spec.id])

    def end_pass(self, done: list[Task], ran: Collection[str], has_succeeded: bool) -> str | None:
        """Look for results that were outdated during this pass, and return the reason for another pass, if any.

        `done` are the file tasks that ran or were up to date. Raises PwflowError as `Passes.add` does.
        """
        loaded, passes = self._loaded, self._loaded.passes
        if not self._folder.lock.has_turn:
            return None
        self._freshness.mentions.end_pass()
        if ran:
            writers = self._visibility.writers if self._visibility else {}
            outdated, changed = recheck(loaded, self._watch, done if has_succeeded else [], writers)
            if not has_succeeded:
                return None
            if changed:
                passes.have_run.update({task.name for task in self._plan.tasks if task.role is NAMED}.intersection(ran))
                return passes.add(outdated, changed, self._records, loaded.settings.ask_over)
        passes.delete_held_temps(self._folder)
        return None

    def deletion(self, spec: TaskSpec) -> Callable[[], object]:
        assert self._temp_links
        task, passes = self.tasks[spec.id], self._loaded.passes
        only = task.temps if spec.kept else ()
        if self._temp_nodes:
            self._temp_nodes.is_present[task] = False
        if task.name in passes.held_temps:
            return self._temp_links.unless_linked(task, lambda: passes.unneeded.update({task.name: only}))
        if self._visibility:
            self._visibility.note_deleted(task)
        record = self._records.success(task.makes)
        delete = self._temp_links.unless_linked(task, lambda: record and record.delete_files(only))
        return self._cache.after_storing(task, delete) if self._cache else delete

    def output_bytes(self, spec: TaskSpec) -> int | None:
        record = self._records.success(spec.outputs)
        return sum(output.size for output in record.outputs) if record else None

    def inputs(self, spec: TaskSpec) -> Sequence[Read]:
        task = self.tasks[spec.id]
        return self._locations.of(task) if task.reads else ()

    def unseen_results(self) -> list[ExpectedFile]:
        return self._visibility.results() if self._visibility else []

    def staged_paths(self) -> StagedInputs:
        from pwflow.frontends.workflowfile.building.multihost import StagedInputs

        self._staged = StagedInputs(self._loaded, self.tasks)
        return self._staged

    def finish_transfers(self, is_interrupted: bool) -> PwflowError | None:
        """Call when the master is done. Returns the error if an output has not reached its URL."""
        if self._cache:
            self._cache.finish(is_interrupted)
        return self._urls.finish(is_interrupted) if "_urls" in vars(self) else None

    @cached_property
    def _urls(self) -> UrlTransfers:
        from pwflow.frontends.workflowfile.building.url_transfers import UrlTransfers

        return UrlTransfers(self._loaded, self._emit, is_staged=self._staged is not None)

    @cached_property
    def _locations(self) -> InputLocations:
        from pwflow.frontends.workflowfile.building.multihost import InputLocations

        return InputLocations(self._loaded)

    @cached_property
    def _stray_copies(self) -> StrayCopies:
        from pwflow.frontends.workflowfile.building.housekeeping import StrayCopies

        return StrayCopies(self._loaded, self._say)


def _ids_of(tasks: Sequence[Task]) -> list[TaskId]:
    """Tasks that are plainly up to date have no id, and are left out."""
    return [task.id for task in tasks if task.id is not None]


def _member_action() -> type[TaskAction]:
    from pwflow.frontends.workflowfile.building.multihost import MemberAction

    return MemberAction


def _as_check(steps: Steps[CheckResult]) -> CheckResult:
    from pwflow.frontends.workflowfile.steps import as_check

    return as_check(steps)


def _basis(loaded: LoadedWorkflow, task: Task) -> str:
    """A digest of the task's recipe and declared inputs. Mtimes count, as a file may have changed and back."""
    cache, recipes = loaded.stat_cache, loaded.recipes
    if len(task.reads) > LONG_LIST:
        inputs = cache.stored_inputs(task.reads)
    else:
        inputs = [(key, cache.state(key)[:3]) for key in task.reads]
    named = loaded.freshness.mentions.of(task)
    inputs = (
        inputs + loaded.freshness.undeclared.store_lists(task, named.lists) + loaded.freshness.mentions.stamps(named)
    )
    return digest(f"{recipes.action(task)}{sorted(recipes.settings(task).items())}{task.makes}{inputs}")
