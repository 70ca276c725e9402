"""Decides whether a file task has to run, and writes the record that lets the next run decide.

There is one test: a digest of the task's recipe, outputs and inputs as they are now, against the digest in its record.
A match proves the task up to date. After a mismatch `explain.py` looks for a reason to run. If it finds none, as for a
file that was only touched, the record is renewed, so that the test passes next time.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping, Sequence
from functools import cached_property
from itertools import compress, repeat
from stat import S_ISDIR
from time import time
from typing import TYPE_CHECKING, Any, NamedTuple

from pwflow.errors import PwflowError, Warn
from pwflow.frontends.workflowfile.declaring.declaration import DEFAULTS, LONG_LIST
from pwflow.frontends.workflowfile.freshness.forcing import Forcing
from pwflow.frontends.workflowfile.freshness.recipes import Recipes
from pwflow.frontends.workflowfile.freshness.stat_cache import StatCache
from pwflow.frontends.workflowfile.planning.plan import Plan
from pwflow.frontends.workflowfile.planning.sources import look_ahead, token_of, token_of_made
from pwflow.frontends.workflowfile.planning.task import DORMANT, FILE, FRESH, GROUP, OPTIONAL, UNSETTLED, Task
from pwflow.model.paths import addresses, show_some
from pwflow.remote.files.caching import CACHES_STAT, MAY_LAG
from pwflow.remote.files.stamps import digest, new_short_hasher, times_of
from pwflow.state.records import (
    DIGEST,
    DISTURBED,
    LEFT,
    NEVER_FRESH,
    Output,
    Provenance,
    Records,
    Success,
    digest_versions,
)

if TYPE_CHECKING:
    from pwflow.frontends.workflowfile.freshness.explain import Differences, Explainer
    from pwflow.frontends.workflowfile.freshness.mentions import Mentions
    from pwflow.frontends.workflowfile.freshness.temps import PartialTemps
    from pwflow.frontends.workflowfile.freshness.undeclared import Undeclared
    from pwflow.remote.files.stamps import Times


class Judgement(NamedTuple):
    """Whether a task has to run."""

    reasons: list[str]
    """Empty if the task is up to date."""
    present: bool = True
    """False for a temp that is up to date but deleted, and for outputs that were left in the cache."""
    same_again: bool = False
    """True for a temp that is made only because it is gone. If it comes out as before, its readers do not rerun."""
    recipe_only: bool = False
    """True if each reason is a changed action, parameter or variable, or an input that will be remade."""
    changed: Sequence[str] = ()
    """The inputs and outputs that no longer hold what the task read or wrote."""


UP_TO_DATE = Judgement([])
MISSING = Judgement(["it is missing"])
ALWAYS_RUNS = Judgement(["it is a named task"])

_NO_RUN = Success("", {}, [], [], {}, None, None, {}, "")
"""The facts of how a task ran, for outputs that pwflow has found and not made."""


class Freshness:
    """One view of the files and the records. Its methods take flattened file tasks whose inputs are done."""

    def __init__(
        self,
        plan: Plan,
        records: Records,
        recipes: Recipes,
        forcing: Forcing,
        stat_cache: StatCache,
        warn: Warn,
        origin: Freshness | None = None,
    ) -> None:
        self._plan = plan
        self._records = records
        self._recipes = recipes
        self._forcing = forcing
        self._warn = warn
        self._origin = origin
        self._has_dormant = self._has_work = False
        self._ahead: dict[str, str] = {}
        """The tokens of outputs that are known without a `stat`, only during a round of digest tests."""
        self.stat_cache = stat_cache
        self.remade: set[Task] = set()
        """Tasks that have run in this run, or in a preview would."""
        self.revived: set[Task] = set()
        """Temps that this run makes only because they are gone."""
        self.left: set[Task] = set()
        """Tasks other than temps whose outputs were left in the result cache, and are not here."""
        self.irreplaceable: set[Task] = set()
        """Tasks that have lost a whole kind of their inputs, so that their old outputs must be kept."""
        self.altered_at: dict[str, int] = {}
        """The outputs that were found altered, each with the time of the edit."""
        self.stamped: dict[Task, list[Times | None]] = {}
        """The stamps of outputs that a thread has taken ahead of the check."""
        self.trusted: Mapping[Task, object] = {}
        """True for the tasks whose outputs are taken from their records, without a look at the files."""
        self.spares_kept = True
        """Whether a stale `keep` passes for up to date, with a warning."""
        self.is_surely_missing: Callable[[str], bool] | None = None
        """A cheaper test than `stat`, for a preview."""

    def fork(self, tokens: MutableMapping[str, str], forcing: Forcing) -> Freshness:
        """Another view, which starts from these tokens and leaves this one as it is."""
        stat_cache = StatCache(self._plan, self._records, self.stat_cache.hash_limit, tokens)
        return Freshness(self._plan, self._records, self._recipes, forcing, stat_cache, self._warn, self)

    # A run in which every digest matches, and no task names anything undeclared, loads none of these three.

    @cached_property
    def mentions(self) -> Mentions:
        from pwflow.frontends.workflowfile.freshness.mentions import Mentions

        if self._origin:
            return self._origin.mentions
        return Mentions(self._plan, self._records, self._recipes, self.stat_cache.hash_limit)

    @cached_property
    def undeclared(self) -> Undeclared:
        from pwflow.frontends.workflowfile.freshness.undeclared import Undeclared

        return Undeclared(self._plan, self._records, self.stat_cache, self.mentions, self._recipes)

    @cached_property
    def _explainer(self) -> Explainer:
        from pwflow.frontends.workflowfile.freshness.explain import Explainer

        this_run = self.remade, self.revived, self.altered_at
        return Explainer(self._plan, self._records, self._recipes, self.stat_cache, self.undeclared, *this_run)

    @cached_property
    def partial_temps(self) -> PartialTemps:
        from pwflow.frontends.workflowfile.freshness.temps import PartialTemps

        return PartialTemps(self._plan, lambda task: self.undeclared.expected(task, self._records.success(task.makes)))

    @cached_property
    def _read_only_by_kept(self) -> Container[Task]:
        from pwflow.frontends.workflowfile.freshness.temps import read_only_by_kept

        return read_only_by_kept(
            self._plan, lambda task: self._forcing.reason(task) or self._records.unfinished(task.makes)
        )

    def passes(self, task: Task, record: str | None = None, inputs: str | None = None) -> bool:
        """The digest test. It is most of a run with nothing to do, so the usual task costs no further call.

        The caller may have looked up the task's `record`, and the token of its `inputs`.
        """
        records, declaration, reads = self._records, task.declaration, task.reads
        record = record or records.done.get(task.name)
        if record is None or task.name in records.started:
            return False
        text, run = None, declaration.run
        if not task.spans and (reads is task.input or len(reads) == len(task.input)):
            is_bare = declaration.properties is DEFAULTS and not (task.has_wildcards or declaration.output_spans)
            text = self._recipes.identities.get(run if is_bare and type(run) is str else declaration)
        text = text or self._recipes.identity(task)
        for key in task.makes:
            if key in self._ahead:
                text += self._ahead[key]
                continue
            try:
                status = os.stat(key)
                if S_ISDIR(status.st_mode) or (MAY_LAG and CACHES_STAT[status.st_dev]):
                    text += token_of(key, *(times_of(key) or (0, 0, 0)))
                else:
                    text += f"\0{key}\0{status.st_size} {(mtime := status.st_mtime_ns)} {status.st_ctime_ns - mtime}"
            except OSError:
                if not declaration.properties.temp and key not in task.temps:
                    if not records.is_left(task.name):
                        return False
                    self.left.add(task)
                text += token_of_made(key)
        if reads and not inputs:
            inputs = self.stat_cache.joint_token(reads)
        hasher = new_short_hasher()
        hasher.update(f"{text}\0\0\0{inputs or ''}".encode("utf-8", "surrogatepass"))
        if record[:DIGEST] == hasher.hexdigest():  # which it cannot, if the task has undeclared inputs
            return True
        if not (reference := records.undeclared(task.name)):
            return False
        hasher.update(self.undeclared.token(reference).encode())
        return record.startswith(hasher.hexdigest())

    def _passes_as_recorded(self, task: Task) -> bool:
        """The digest test for a task that has just run, if its outputs are as its record has them."""
        record = self._records.done.get(task.name)
        if record is None or task.name in self._records.started or record.startswith(NEVER_FRESH):
            return False
        if not (task.reads or self._records.undeclared(task.name)):
            return True  # it has nothing that could have changed
        for key in task.makes:
            size, mtime, _, ctime = self.stat_cache.state(key)
            self._ahead[key] = token_of_made(key) if key in task.temps else token_of(key, size, mtime, ctime)
        try:
            return self.passes(task)
        finally:
            for key in task.makes:
                del self._ahead[key]

    def record(
        self,
        task: Task,
        outputs: list[Output],
        side_files: dict[str, Sequence[Any]],
        seconds: float | None,
        host: str | None,
        written: dict[str, str],
        undeclared: str,
        how: Provenance | None,
        disturbed: Sequence[str] = (),
    ) -> None:
        """Record that the present recipe and inputs give these outputs, with the digest that `passes` will compute.

        The arguments are those of `Success`, and of `record_disturbed`.
        """
        declaration, reads, stat_cache = task.declaration, task.reads, self.stat_cache
        recipe = None if task.spans or len(reads) != len(task.input) else self._recipes.shared.get(declaration)
        text, action, settings = recipe or self._recipes.of(task)
        if type(declaration.run) is not str:
            self._records.share(self._recipes.fingerprint(task).parts, action)
        stored = stat_cache.stored_inputs(reads) if reads else []
        success = Success(action, settings, stored, outputs, side_files, seconds, host, written, undeclared, how)
        if outputs[0].mtime == LEFT and not declaration.properties.temp:
            self.left.add(task)
        elif self.left:
            self.left.discard(task)
        if disturbed:
            return self.record_disturbed(success, disturbed)
        temps = task.temps if declaration.properties.temp or declaration.properties.temp_at else ()
        for made in outputs:
            if made.path in temps or made.mtime == LEFT:  # a temp is most often tested once it is deleted
                text += token_of_made(made.path)
            else:
                text += f"\0{made.path}\0{made.size} {made.mtime} {made.ctime - made.mtime}"
        inputs = stat_cache.joint_token(reads) if reads else ""
        if undeclared:
            inputs += self.undeclared.token(undeclared)
        hasher = new_short_hasher()
        hasher.update(f"{text}\0\0\0{inputs}".encode("utf-8", "surrogatepass"))
        stat_cache.store(hasher.hexdigest(), success)

    def record_disturbed(self, success: Success, disturbed: Sequence[str]) -> None:
        """Record a result whose inputs changed while its task ran, so that the task has to run again."""
        settings = success.settings | {DISTURBED + key: "?" for key in disturbed}
        self.stat_cache.store(NEVER_FRESH, success._replace(settings=settings))

    def _look_ahead(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, str | None, str | None]]:
        """The arguments of `passes` for each task. Where `stat` is slow, threads also look at the outputs.

        A large table is quicker to read in one go, since calls of `stat` push it out of the processor's cache.
        """
        done, token = self._records.done, self.stat_cache.tokens.get
        if not done:
            return zip(tasks, repeat(None), repeat(None))
        records = [done.get(task.name) for task in tasks]
        if len(tasks) > LONG_LIST:
            look_ahead((key for task in compress(tasks, records) for key in task.makes), self._ahead)
        inputs = [token(task.reads[0]) if len(task.reads) == 1 and not task.parts else None for task in tasks]
        return zip(tasks, records, inputs, strict=True)

    def failing(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Those of the tasks that fail the digest test, except any of which a file cannot be looked at."""
        trusted, stat_cache, generation = self.trusted, self.stat_cache, self.stat_cache.generation
        to_look_at = self._look_ahead([task for task in tasks if not trusted.get(task)] if trusted else tasks)
        for task in tasks:
            try:
                if trusted and trusted.get(task):
                    passes = self._passes_as_recorded(task)
                else:  # the caller's judgement of an earlier task may have outdated what was looked up
                    looked_up = next(to_look_at)
                    passes = self.passes(*looked_up) if stat_cache.generation == generation else self.passes(task)
            except (OSError, PwflowError):
                continue
            if not passes:
                yield task

    def settle(self, tasks: list[Task], wanted: list[Task], have_run: Container[str]) -> list[Task]:
        """Mark the tasks that pass the digest test, and return the rest, each after its inputs.

        A temp that is gone is among the rest if it may have to be remade: for one of them, or for `wanted`. The named
        tasks that `have_run` in an earlier pass run again only after one of their inputs.
        """
        done, passes, left = self._records.done, self.passes, self.left
        forcing = self._forcing if self._forcing.is_active else None
        unsettled = []
        for task, record, inputs in self._look_ahead(tasks):
            status = FRESH
            if task.deps:  # even a loop over nothing has a cost
                for dep in task.deps:
                    if dep.status != FRESH:
                        status = DORMANT if dep.status == DORMANT else UNSETTLED
                        if status == UNSETTLED:
                            break
            if task.role is not FILE:
                if task.role is not GROUP and task.role is not OPTIONAL and task.name not in have_run:
                    status = UNSETTLED
            elif status != UNSETTLED:
                if task.parts:
                    self._plan.flatten(task)
                try:
                    is_fresh = done and passes(task, record, inputs) and not (forcing and forcing.reason(task))
                    status = FRESH if is_fresh else UNSETTLED
                except (OSError, PwflowError):
                    status = UNSETTLED  # `judge` will meet the same error, and report it
                if (task.declaration.properties.temp or (left and task in left)) and status == FRESH:
                    status, self._has_dormant = DORMANT, True
            if addresses and self._plan.unsent(task):
                status = UNSETTLED
            task.status = status
            if status == UNSETTLED:
                unsettled.append(task)
        self._ahead.clear()
        self._has_work |= bool(unsettled)
        is_asked = wanted is self._plan.targets
        if left and self._has_work:  # a task that runs may need any of them
            wanted = wanted + [task for task in tasks if task in left]
        if self._plan.registry.has_partial_temps:
            partly_temp = self.partial_temps.asked_for() if is_asked else _partly_temp(wanted)
            return _with_dormant(unsettled, wanted, partly_temp)
        return _with_dormant(unsettled, wanted) if self._has_dormant else unsettled

    def ask_for_side_files(self, tasks: list[Task], unsettled: list[Task]) -> bool:
        """Have a deleted side file made again if a task that names it may run. Returns whether any now is."""
        is_asked, listed = False, None
        for task in unsettled if self._records.done else ():
            if task.deps and task.has_action and (lost := self.undeclared.lost_side_files(task)):
                is_in_doubt = task.role is not FILE or any(dep.status == UNSETTLED for dep in task.deps)
                if is_in_doubt or self._explainer.compare(task, None, self._forcing.reason(task)).reasons:
                    listed = listed or set(tasks)
                    for key, maker in lost:
                        is_asked |= maker in listed and self._forcing.ask_again(maker, key)
        return is_asked

    def judge(self, task: Task, wanted: bool) -> Judgement:
        """Whether a task has to run. A temp that is gone has to only if it is `wanted`."""
        records, name, properties = self._records, task.name, task.declaration.properties
        is_temp = properties.temp or properties.temp_at
        forced = self._forcing.reason(task) if self._forcing.is_active and task not in self.remade else None
        stamps = self.stamped.pop(task, None)
        is_known = name in records.done or name in records.started or name in records.aliases
        if is_known and not (forced or stamps or self.altered_at) and self.passes(task):
            gone = task.makes if task in self.left else task.temps
            return self._deleted(task, gone, wanted) if gone else UP_TO_DATE
        if len(task.makes) == 1 and not (is_known or forced or stamps or is_temp):  # as nearly all of a first run
            if self.is_surely_missing and self.is_surely_missing(name):
                return MISSING
            try:
                os.stat(name)
            except (FileNotFoundError, NotADirectoryError):
                return MISSING
        if self.trusted.get(task) and (record := records.success(task.makes)):
            stamps = [(made.size, made.mtime, made.ctime) for made in record.outputs]
        return self._judge_differences(task, self._explainer.compare(task, stamps, forced), wanted)

    def _judge_differences(self, task: Task, found: Differences, wanted: bool) -> Judgement:
        properties = task.declaration.properties
        if not found.reasons:
            self._accept(task, found)
            return self._deleted(task, found.missing, wanted) if found.missing else UP_TO_DATE
        if properties.keep and found.is_usable and self.spares_kept:
            self._warn(f"{show_some(task.makes)} is kept although {found.reasons[0]}; --force remakes it", task.place)
            self._keep_stale(task, found)
            return UP_TO_DATE
        if properties.temp and found.is_usable and self.spares_kept and not (wanted or self._plan.unexpanded):
            if task in self._read_only_by_kept:
                kept = f"what is made from {show_some(task.makes)} is kept although {found.reasons[0]}"
                self._warn(kept + "; --force remakes it", task.place)
                self._keep_stale(task, found)
                return Judgement([], present=not found.missing)
        self._explainer.refuse_leftovers(task, found)
        if self._explainer.has_lost_inputs(task, found):
            self.irreplaceable.add(task)
        return Judgement(found.reasons, True, properties.temp and found.was_cut_short, found.recipe_only, found.changed)

    def _deleted(self, task: Task, missing: Sequence[str], wanted: bool) -> Judgement:
        """The judgement of a temp that is up to date, but of which some outputs are gone."""
        if not wanted:
            return Judgement([], present=False)
        return Judgement([self._explainer.missing_reason(task, missing)], same_again=True)

    def accept_existing(self, task: Task) -> None:
        """Record the outputs as up to date, whatever they hold."""
        found = self._explainer.look_at_outputs(task)
        if found.record and found.record.host:
            found.record = found.record._replace(how={**found.record.how_as_run(), "accepted": int(time())})
        self._accept(task, found)

    def _accept(self, task: Task, found: Differences) -> None:
        outputs = self._explainer.outputs_as_found(task, found, self.basis)
        old, written = found.record or _NO_RUN, self.undeclared.written_again(task, found.record)
        undeclared = self.undeclared.store_again(task, found.record)
        self.record(task, outputs, old.side_files, old.seconds, old.host, written, undeclared, old.how)

    def _keep_stale(self, task: Task, found: Differences) -> None:
        """Tell readers of the outputs as they are. The reasons to run the task stay for the next check."""
        outputs = self._explainer.outputs_as_found(task, found, self.basis)
        if found.record:
            how = found.record.how if outputs == found.record.outputs else found.record.how_as_run()
            self.stat_cache.store(NEVER_FRESH, found.record._replace(outputs=outputs, how=how))
        else:
            self.stat_cache.note_made(outputs, digest_versions(outputs))

    def basis(self, task: Task) -> str:
        """A digest of all that a task declares and its result follows from."""
        versions = [(key, self.stat_cache.state(key)[2]) for key in task.reads]
        return digest(f"{self._recipes.action(task)}{sorted(self._recipes.settings(task).items())}{versions}")


def _partly_temp(tasks: list[Task]) -> list[Task]:
    """Those with `temp=[names]` among the file tasks that these are, or stand for."""
    behind = (dep for task in tasks for dep in ([task] if task.role is FILE else task.file_deps()))
    return [task for task in behind if task.is_partly_temp]


def _with_dormant(unsettled: list[Task], wanted: list[Task], partly_temp: list[Task] | None = None) -> list[Task]:
    """Add the deleted temps that these tasks may need, each before its readers.

    A task with `temp=[names]` is FRESH without those outputs. `partly_temp` are the wanted ones, or else None.
    """
    ordered = []
    pending = [(task, False) for task in wanted if task.status == DORMANT]
    pending += [(task, False) for task in partly_temp or () if task.status == FRESH]
    pending += [(task, False) for task in reversed(unsettled)]
    seen = set()
    while pending:
        task, inputs_are_in = pending.pop()
        if inputs_are_in:
            task.status = UNSETTLED
            ordered.append(task)
        elif task not in seen:
            seen.add(task)
            pending.append((task, True))
            pending += [(dep, False) for dep in task.deps if dep.status == DORMANT]
            if partly_temp is not None and task.role is not GROUP:
                pending += [(dep, False) for dep in _partly_temp(task.deps) if dep.status == FRESH]
    return ordered
