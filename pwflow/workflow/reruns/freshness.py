"""Whether a file task has to run, and why. One that need not has its record renewed, or gets its first."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, MutableMapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from pwflow.errors import Warn
from pwflow.graph.paths import show_name, show_some
from pwflow.remote.stamps import digest, last_written, link_target, times_of
from pwflow.store.records import NEVER_FRESH, Output, Records, Success, digest_versions
from pwflow.workflow.declaring.entries import LONG_LIST
from pwflow.workflow.planning.plan import Plan
from pwflow.workflow.planning.task import Task
from pwflow.workflow.reruns.alterations import Alterations
from pwflow.workflow.reruns.changes import WILL_BE_REMADE, Changes, InputChanges
from pwflow.workflow.reruns.forcing import Forcing
from pwflow.workflow.reruns.quick import QuickCheck
from pwflow.workflow.reruns.recipes import Recipes
from pwflow.workflow.reruns.stock import Stock
from pwflow.workflow.reruns.times import changed_at, is_newer
from pwflow.workflow.reruns.vanished import vanished_inputs

if TYPE_CHECKING:
    from pwflow.remote.stamps import Times
    from pwflow.workflow.reruns.listings import Listings
    from pwflow.workflow.reruns.mentions import Mentions
    from pwflow.workflow.reruns.undeclared import Undeclared

ALWAYS_RUNS = "it is a named task"
_UNFINISHED = "its last attempt did not finish"


class Verdict(NamedTuple):
    reasons: list[str]
    """Empty if the task is up to date."""
    present: bool = True
    same_again: bool = False
    """It is a temp that is made only because it is gone. If it comes out as before, its other readers do not rerun."""
    recipe_only: bool = False
    changed: Sequence[str] = ()
    """The inputs and outputs that no longer hold what the task read or wrote."""


_MISSING = Verdict(["it is missing"])  # shared by the many tasks of a first run


class Freshness:
    def __init__(
        self,
        plan: Plan,
        records: Records,
        recipes: Recipes,
        forcing: Forcing,
        hash_limit: int,
        tokens: MutableMapping[str, str],
        mentions: Callable[[], Mentions],
        warn: Warn,
    ) -> None:
        self._plan = plan
        self._records = records
        self._recipes = recipes
        self._forcing = forcing
        self._mentions = mentions
        self._warn = warn
        self.stock = Stock(plan, records, hash_limit, tokens)
        self.quick = QuickCheck(plan, records, recipes, self.stock, forcing, lambda to: self.undeclared.token(to))
        self._alterations = Alterations(self.stock.large, hash_limit)
        self._changes = Changes(records, recipes, self.stock)
        self.remade: set[Task] = set()
        """Tasks that have run in this run, or in a preview would."""
        self.revived: set[Task] = set()
        """Temps that this run makes only because they are gone."""
        self.spares_kept = True
        """Whether a stale `keep` passes for up to date, with a warning."""
        self.listings: Listings | None = None
        self.stamped: dict[Task, list[Times | None]] = {}
        """Outputs that were stamped ahead of the check."""
        self.trusted: Collection[Task] = ()
        """Tasks whose outputs are taken from their records, without a look at the files."""
        self.irreplaceable: set[Task] = set()
        """Tasks that have lost a whole kind of their inputs, so that their old outputs must be kept."""
        self.tampered: dict[str, int] = {}
        """Outputs that were found altered, and when that was done."""

    @cached_property
    def undeclared(self) -> Undeclared:
        from pwflow.workflow.reruns.undeclared import Undeclared

        return Undeclared(self._plan, self._records, self.stock, self._mentions(), self._recipes.portable)

    def judge(self, task: Task, wanted: bool) -> Verdict:
        """For a flattened task whose inputs are done. A temp that is gone has to run only if it is `wanted`."""
        properties = task.declaration.properties
        forced = self._forcing.reason(task) if self._forcing.is_active and task not in self.remade else None
        stamps = self.stamped.pop(task, None)
        if len(task.makes) == 1 and not (forced or stamps or properties.temp or self._records.knows(task.name)):
            if self.listings and self.listings.surely_lack(task.name):
                return _MISSING
            stamps = [times_of(task.name)]
            if stamps[0] is None:
                return _MISSING
        if not (forced or stamps or self.tampered) and self.quick.passes(task):
            return _gone(task, list(task.makes), wanted) if properties.temp else Verdict([])
        unfinished = self._records.unfinished(task.makes)
        record = self._records.success(task.makes)
        if record and task in self.trusted:
            stamps = [(made.size, made.mtime, made.ctime) for made in record.outputs]
        stamps = stamps or [times_of(key) for key in task.makes]
        missing = [key for key, seen in zip(task.makes, stamps, strict=True) if seen is None]
        reasons = [forced] if forced else []
        if unfinished:
            reasons.append(_UNFINISHED)
        elif missing and not properties.temp:
            reasons.append(_missing(task, missing))
        may_stand = not reasons
        unaltered = self._unaltered(record, task, stamps) if record and not unfinished else {}
        recipe: list[str] = []
        changed: list[str] = []
        if record is None:
            reasons = reasons or self._older_than_inputs(task, stamps)
        else:
            if [output.path for output in record.outputs] != list(task.makes):
                reasons.append("its list of outputs changed")
            elif not unfinished and (changed := self._altered(record, stamps, unaltered)):
                reasons.append(f"its output {show_some(changed)} was altered")
            inputs = self._changes.in_inputs(task, record)
            inputs = inputs if inputs.reasons else self._read_while_altered(task, record)
            undeclared, variables = self._in_undeclared(task, record, stamps, inputs.changed)
            recipe = self._changes.in_recipe(task, record, bool(inputs.reasons)) + variables
            reasons += inputs.reasons + undeclared.reasons + recipe
            changed += inputs.changed + undeclared.changed
        if not reasons:
            self._accept(task, record, stamps, unaltered)
            return _gone(task, missing, wanted) if missing else Verdict([])
        if properties.keep and may_stand and self.spares_kept:
            self._warn(f"{show_some(task.makes)} is kept although {reasons[0]}; --force remakes it", task.place)
            self._keep_stale(task, record, stamps, unaltered)
            return Verdict([])
        if record and inputs.reasons and not (missing or recipe or forced):
            self._guard_result(task, record)
        same_again = properties.temp and record is not None and reasons == [_UNFINISHED]
        recipe_only = bool(recipe) and all(reason in recipe or reason.endswith(WILL_BE_REMADE) for reason in reasons)
        return Verdict(reasons, same_again=same_again, recipe_only=recipe_only, changed=changed)

    def _guard_result(self, task: Task, record: Success) -> None:
        if len(task.reads) <= LONG_LIST and vanished_inputs(
            task, self._records.load_inputs(record.inputs), self.stock, self._records.knows
        ):
            self.irreplaceable.add(task)

    def _unaltered(self, record: Success, task: Task, stamps: list[Times | None]) -> dict[str, Output]:
        """The outputs that hold what the task wrote, each as it should be recorded now."""
        seen_of = dict(zip(task.makes, stamps, strict=True))
        renewed = (
            self._alterations.renewed(made, seen, is_format_1=record.undeclared is None)
            for made in record.outputs
            if (seen := seen_of.get(made.path))
        )
        return {output.path: output for output in renewed if output}

    def _altered(self, record: Success, stamps: list[Times | None], unaltered: dict[str, Output]) -> list[str]:
        altered = []
        for made, seen in zip(record.outputs, stamps, strict=True):
            if seen and made.path not in unaltered and not (made.link and made.link == link_target(made.path)):
                altered.append(made.path)
                written, changed = last_written(made.path), changed_at(made.path)
                is_directory = written != seen[1]  # its stamp holds no time to compare with
                self.tampered[made.path] = written if is_directory or made.mtime < written <= changed else changed
        return altered

    def _read_while_altered(self, task: Task, record: Success) -> InputChanges:
        """An altered input may have been remade as it was, but a reader that ended after the edit may have seen it."""
        keys = [key for key in task.reads if key in self.tampered] if self.tampered else []
        if keys:
            made = record.outputs[0]
            ended = changed_at(made.path) or (0 if task.output[0][-1] == "/" else made.mtime)
            keys = [key for key in keys if self.tampered[key] < ended]
        return InputChanges([f"its input {show_some(keys)} was altered before it ended"] if keys else [], keys)

    def _in_undeclared(
        self, task: Task, record: Success, stamps: list[Times | None], already_named: list[str]
    ) -> tuple[InputChanges, list[str]]:
        """The changes in its undeclared files, and the reasons that variables give. Format 1 recorded neither."""
        if record.undeclared is None:
            return InputChanges([], []), []
        changed, to_be_made, variables = self.undeclared.differences(task, record)
        if not changed and all(stamps):  # these were `untracked`, or out of the scanner's sight, when it ran
            changed = self._newer(self.undeclared.unrecorded(task, record), task.makes)
        changed = [key for key in changed if key not in already_named]
        reasons = [f"its input {show_some(changed)} changed"] if changed else []
        if to_be_made:
            reasons.append(f"its input {show_some(to_be_made)} {WILL_BE_REMADE}")
        return InputChanges(reasons, changed), [f"${name} changed" for name in variables[:4]]

    def _newer(self, sources: list[str], outputs: Sequence[str]) -> list[str]:
        if not (sources and outputs):
            return []
        made, changed = min(map(last_written, outputs)), min(map(changed_at, outputs))
        return [key for key in sources if is_newer(key, made, changed)]

    def _older_than_inputs(self, task: Task, stamps: list[Times | None]) -> list[str]:
        """With no record, mtimes decide. A temp that is gone is as new as what it would be made from."""
        present = [key for key, seen in zip(task.makes, stamps, strict=True) if seen]
        if any(map(self._records.journal.may_have_lost, present)):
            return ["its record may have been lost when the journal was damaged"]
        made = min(map(last_written, present), default=None)
        changed = min(map(changed_at, present), default=0)
        pending, seen = [task], {task}
        while pending:
            reader = pending.pop()
            for key in (*reader.reads, *self.undeclared.unrecorded(reader, None)):
                producer = self._plan.producers.get(key)
                if producer in self.remade:
                    return [f"it has no record, and its input {show_name(key)} is made anew"]
                if made is None:
                    continue
                if producer and producer.is_temp and (producer in self.revived or not os.path.exists(key)):
                    if producer not in seen:
                        seen.add(producer)
                        pending.append(producer)
                elif os.path.exists(key) and is_newer(key, made, changed):
                    return [f"it has no record, and its input {show_name(key)} is newer"]
        return []

    def accept_existing(self, task: Task) -> None:
        """Record the outputs as up to date, whatever they hold."""
        record, stamps = self._records.success(task.makes), [times_of(key) for key in task.makes]
        self._accept(task, record, stamps, self._unaltered(record, task, stamps) if record else {})

    def _accept(
        self, task: Task, record: Success | None, stamps: list[Times | None], unaltered: dict[str, Output]
    ) -> None:
        success = self.success(task, self._as_they_are(task, record, stamps, unaltered))
        if record:
            success = record._replace(
                action=success.action, settings=success.settings, inputs=success.inputs, outputs=success.outputs
            )
        self.quick.record(task, success._replace(undeclared=self.undeclared.store_again(task, record)))

    def _keep_stale(
        self, task: Task, record: Success | None, stamps: list[Times | None], unaltered: dict[str, Output]
    ) -> None:
        """Tell readers of the outputs as they are. The reasons to run the task stay for the next check."""
        outputs = self._as_they_are(task, record, stamps, unaltered)
        if record:
            self.stock.large.save()
            self.stock.note_made(outputs, self._records.put_success(NEVER_FRESH, record._replace(outputs=outputs)))
        else:
            self.stock.note_made(outputs, digest_versions(outputs))

    def _as_they_are(
        self, task: Task, record: Success | None, stamps: list[Times | None], unaltered: dict[str, Output]
    ) -> list[Output]:
        made = {output.path: output for output in record.outputs} if record else {}
        return [
            (unaltered.get(key) or self._alterations.as_found(key, made.get(key), seen))
            if seen
            else (made.get(key) or self._never_made(task, key))
            for key, seen in zip(task.makes, stamps, strict=True)
        ]

    def success(self, task: Task, outputs: list[Output]) -> Success:
        """A record of the task's present action and inputs, with nothing of how it ran."""
        action, settings = self._recipes.action(task), self._recipes.settings(task)
        if not isinstance(task.declaration.run, str):
            action = self._records.share(self._recipes.fingerprint(task).parts, action)[1:]
            settings |= self._recipes.orders(task)
        return Success(action, settings, self.stock.stored_inputs(task.reads), outputs, {}, None, None)

    def basis(self, task: Task) -> str:
        """A digest of all that a task declares and its result follows from."""
        versions = [(key, self.stock.state(key)[2]) for key in task.reads]
        return digest(f"{self._recipes.action(task)}{sorted(self._recipes.settings(task).items())}{versions}")

    def _never_made(self, task: Task, key: str) -> Output:
        """For a temp that is gone and has no record. Its readers still have to notice a change to what is behind it."""
        return Output(key, 0, 0, "", "", self.basis(task), False)


def _missing(task: Task, keys: list[str]) -> str:
    return "it is missing" if len(task.makes) == 1 else f"its output {show_some(keys)} is missing"


def _gone(task: Task, missing: list[str], wanted: bool) -> Verdict:
    return Verdict([_missing(task, missing)], same_again=True) if wanted else Verdict([], present=False)
